"""The rules of Kueue's validating webhooks for jobs. They apply only to a job that Kueue would manage."""

import re
from collections import defaultdict
from collections.abc import Iterator

from kueueui.cluster.validation.fields import FieldPath, Json, Violation, get_field, iter_fields
from kueueui.cluster.validation.kubernetes_rules import OBJECT_NAME_RULE
from kueueui.cluster.validation.pod_rules import LABEL_KEY_RULE, iter_pod_templates
from kueueui.records.base import KUEUE_PREFIX, POD_GROUP_NAME_KEY, QUEUE_LABEL
from kueueui.scheduler.label_matching import is_label_key, is_object_name
from kueueui.scheduler.releases import Feature

_LABELS, _ANNOTATIONS = ("metadata", "labels"), ("metadata", "annotations")
_ELASTIC = KUEUE_PREFIX + "elastic-job"
_MIN_PARALLELISM = KUEUE_PREFIX + "job-min-parallelism"
_EQUAL_COMPLETIONS = KUEUE_PREFIX + "job-completions-equal-parallelism"
_MAX_EXECUTION_TIME = KUEUE_PREFIX + "max-exec-time-seconds"
_GROUP_SIZE = KUEUE_PREFIX + "pod-group-total-count"
_REQUIRED, _PREFERRED, _UNCONSTRAINED, _SLICE_LEVEL = (
    f"{KUEUE_PREFIX}podset-{mode}-topology" for mode in ("required", "preferred", "unconstrained", "slice-required")
)
_SLICE_SIZE, _POD_SET_GROUP = KUEUE_PREFIX + "podset-slice-size", KUEUE_PREFIX + "podset-group-name"
_SLICE_CONSTRAINTS = _SLICE_LEVEL + "-constraints"
_TRUE_VALUES, _FALSE_VALUES = ("1", "t", "T", "true", "True", "TRUE"), ("0", "f", "F", "false", "False", "FALSE")
_RAY_CLUSTER_PATTERNS = {"RayCluster": "spec", "RayJob": "spec.rayClusterSpec", "RayService": "spec.rayClusterConfig"}
_INELASTIC_KINDS = ("Pod", "Deployment", "StatefulSet", "LeaderWorkerSet", "AppWrapper", "TrainJob", "JobSet")
_POSITIVE_INTEGER_RULE = "must be a positive integer"


def validate_webhook_rules(manifest: Json) -> Iterator[Violation]:
    kind = manifest["kind"]
    if kind == "CronJob":  # the webhook sees the Jobs that it creates
        path, job = ("spec", "jobTemplate"), get_field(manifest, "spec.jobTemplate", {}) | {"kind": "Job"}
        yield from (violation._replace(path=path + violation.path) for violation in validate_webhook_rules(job))
        return
    violations = [*_validate_job_metadata(manifest)]
    if kind == "Job":
        violations += _validate_batch_job(manifest)
    elif kind == "Pod":
        violations += _validate_pod_group(manifest)
    elif kind == "SparkApplication":
        violations += _validate_spark_application(manifest)
    elif kind in _RAY_CLUSTER_PATTERNS:
        violations += _validate_ray_object(manifest)
    violations += (
        item._replace(feature=item.feature or Feature.TOPOLOGY_AWARE_SCHEDULING)
        for item in _validate_topology(manifest)
    )
    yield from (violation._replace(source="kueue") for violation in violations)


def _get_metadata(owner: Json) -> tuple[Json, Json]:
    return get_field(owner, "metadata.labels", {}), get_field(owner, "metadata.annotations", {})


def _parse_positive_integer(text: str) -> int:
    """Return 0 for any other text."""
    return int(text) if re.fullmatch(r"\+?[0-9]{1,18}", text) else 0


def _is_elastic(manifest: Json) -> bool:
    return bool(_get_metadata(manifest)[1].get(_ELASTIC) == "true")


def _count_parallel_pods(spec: Json) -> int:
    parallelism: int = spec.get("parallelism", 1)
    return min(parallelism, int(spec.get("completions", parallelism)))


def _validate_job_metadata(manifest: Json) -> Iterator[Violation]:
    labels, _ = _get_metadata(manifest)
    if QUEUE_LABEL in labels and not is_object_name(labels[QUEUE_LABEL]):
        yield Violation((*_LABELS, QUEUE_LABEL), OBJECT_NAME_RULE)
    is_parent = manifest["kind"] in ("Deployment", "StatefulSet", "LeaderWorkerSet")
    if not is_parent and not _parse_positive_integer(labels.get(_MAX_EXECUTION_TIME, "1")):
        yield Violation((*_LABELS, _MAX_EXECUTION_TIME), f"{_POSITIVE_INTEGER_RULE} of seconds")
    if _is_elastic(manifest) and (
        manifest["kind"] in _INELASTIC_KINDS or manifest.get("apiVersion", "").startswith("kubeflow.org/")
    ):
        yield Violation((*_ANNOTATIONS, _ELASTIC), "is not supported for this kind", feature=Feature.ELASTIC_JOBS)


def _validate_batch_job(job: Json) -> Iterator[Violation]:
    (_, annotations), spec = _get_metadata(job), job.get("spec", {})
    if _MIN_PARALLELISM in annotations:
        path, pod_count = (*_ANNOTATIONS, _MIN_PARALLELISM), _count_parallel_pods(spec)
        if not 0 < _parse_positive_integer(annotations[_MIN_PARALLELISM]) < pod_count:
            yield Violation(path, f"{_POSITIVE_INTEGER_RULE} below the Job's pod count, {pod_count}")
        if _is_elastic(job):
            yield Violation(path, "cannot be used in an elastic job", feature=Feature.ELASTIC_JOBS)
    path, value = (*_ANNOTATIONS, _EQUAL_COMPLETIONS), annotations.get(_EQUAL_COMPLETIONS, "false")
    if value not in _TRUE_VALUES + _FALSE_VALUES:
        yield Violation(path, "must be true or false")
    elif value in _TRUE_VALUES and (
        spec.get("completionMode") != "Indexed" or spec.get("parallelism", 1) != spec.get("completions", 1)
    ):
        yield Violation(path, "requires completionMode: Indexed, and completions equal to parallelism")
    for template_path, template_annotations in iter_fields(job, "spec.template.metadata.annotations"):
        for key in (_REQUIRED, _PREFERRED):
            if key in template_annotations and _is_elastic(job):
                yield Violation((*template_path, key), "cannot be used in an elastic job", feature=Feature.ELASTIC_JOBS)


def _validate_pod_group(pod: Json) -> Iterator[Violation]:
    labels, annotations = _get_metadata(pod)
    path, name = (*_ANNOTATIONS, _GROUP_SIZE), labels.get(POD_GROUP_NAME_KEY) or annotations.get(POD_GROUP_NAME_KEY)
    if name and not is_object_name(name):
        yield Violation(
            (*(_LABELS if POD_GROUP_NAME_KEY in labels else _ANNOTATIONS), POD_GROUP_NAME_KEY), OBJECT_NAME_RULE
        )
    if name and not _parse_positive_integer(annotations.get(_GROUP_SIZE, "")):
        yield Violation(path, f"{_POSITIVE_INTEGER_RULE} in every pod of a group")
    elif not name and _GROUP_SIZE in annotations:
        yield Violation(path, f"requires the label {POD_GROUP_NAME_KEY}")


def _require_elastic(manifest: Json, path: FieldPath) -> Violation:
    message = f'requires the annotation {_ELASTIC}: "true" and the feature gate {Feature.ELASTIC_JOBS}'
    return Violation(path, message, unless_feature=Feature.ELASTIC_JOBS if _is_elastic(manifest) else "")


def _validate_spark_application(application: Json) -> Iterator[Violation]:
    if (get_field(application, "spec.mode") or "cluster") != "cluster":
        yield Violation(("spec", "mode"), "must be cluster")
    if get_field(application, "spec.dynamicAllocation.enabled") is True:
        yield _require_elastic(application, ("spec", "dynamicAllocation", "enabled"))


def _validate_ray_object(manifest: Json) -> Iterator[Violation]:
    spec = manifest.get("spec", {})
    if manifest["kind"] == "RayJob":
        if spec.get("clusterSelector"):
            if "rayClusterSpec" in spec:
                yield Violation(("spec", "clusterSelector"), "cannot be combined with rayClusterSpec")
            return
        if "rayClusterSpec" not in spec:
            yield Violation(("spec", "rayClusterSpec"), "is required")
        elif not spec.get("shutdownAfterJobFinishes"):
            yield Violation(("spec", "shutdownAfterJobFinishes"), "must be true, so that the job releases its quota")
    for path, cluster in iter_fields(manifest, _RAY_CLUSTER_PATTERNS[manifest["kind"]]):
        if cluster.get("enableInTreeAutoscaling"):
            yield _require_elastic(manifest, (*path, "enableInTreeAutoscaling"))
        for name_path, name in iter_fields(cluster, "workerGroupSpecs.*.groupName", path):
            if name == "head":
                yield Violation(name_path, 'must not be "head", which is reserved for the head group')


def _validate_topology(manifest: Json) -> Iterator[Violation]:
    groups: dict[str, list[tuple[FieldPath, Json]]] = defaultdict(list)
    for template_path, template in iter_pod_templates(manifest):
        path, (_, annotations) = (*template_path, *_ANNOTATIONS), _get_metadata(template)
        yield from _validate_topology_annotations(annotations, path)
        if _POD_SET_GROUP in annotations:
            groups[annotations[_POD_SET_GROUP]].append(((*path, _POD_SET_GROUP), annotations))
        slice_size = _parse_positive_integer(annotations.get(_SLICE_SIZE, ""))
        if (
            manifest["kind"] == "Job"
            and slice_size
            and slice_size > (pod_count := _count_parallel_pods(manifest["spec"]))
        ):
            yield Violation((*path, _SLICE_SIZE), f"must not exceed the pod count, {pod_count}")
    if manifest["kind"] in ("JobSet", "LeaderWorkerSet", "MPIJob", *_RAY_CLUSTER_PATTERNS):
        for members in groups.values():
            if len(members) != 2:
                yield Violation(members[0][0], f"must name a group of exactly 2 pod sets, not {len(members)}")
            elif len({(annotations.get(_REQUIRED), annotations.get(_PREFERRED)) for _, annotations in members}) > 1:
                yield Violation(members[1][0], "requires the same topology annotation in both pod sets")


def _validate_topology_annotations(annotations: Json, path: FieldPath) -> Iterator[Violation]:
    modes = [key for key in (_REQUIRED, _PREFERRED, _UNCONSTRAINED) if key in annotations]
    if len(modes) > 1:
        yield Violation((*path, modes[1]), f"cannot be combined with {modes[0]}")
    for key in (_REQUIRED, _PREFERRED, _SLICE_LEVEL):
        if key in annotations and not is_label_key(annotations[key]):
            yield Violation((*path, key), f"must be the key of a node label, which {LABEL_KEY_RULE}")
    if annotations.get(_UNCONSTRAINED, "true") not in _TRUE_VALUES + _FALSE_VALUES:
        yield Violation((*path, _UNCONSTRAINED), "must be true or false")
    if _SLICE_CONSTRAINTS in annotations:
        yield Violation(
            (*path, _SLICE_CONSTRAINTS),
            f"requires the feature gate {Feature.TAS_MULTI_LAYER}",
            feature=Feature.SLICE_CONSTRAINTS_ANNOTATION,
            unless_feature=Feature.TAS_MULTI_LAYER,
        )
    if not _parse_positive_integer(annotations.get(_SLICE_SIZE, "1")):
        yield Violation((*path, _SLICE_SIZE), _POSITIVE_INTEGER_RULE)
    for key, required_key in ((_SLICE_LEVEL, _SLICE_SIZE), (_SLICE_SIZE, _SLICE_LEVEL)):
        if key in annotations and required_key not in annotations:
            yield Violation((*path, key), f"requires the annotation {required_key}")
    if _POD_SET_GROUP in annotations and _REQUIRED not in annotations and _PREFERRED not in annotations:
        yield Violation((*path, _POD_SET_GROUP), f"requires the annotation {_REQUIRED} or {_PREFERRED}")

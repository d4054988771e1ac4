"""AppWrapper, whose components are objects of any kind, with the paths of their pod templates."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import force_setattr, replace

from kueueui.cluster.integrations.base import Integration, add_job_fields, build_job_kind
from kueueui.cluster.normalize.metadata import RecordFields
from kueueui.cluster.normalize.pods import build_pod_set
from kueueui.cluster.schema.base import ApiObject, ApiStruct, Int32
from kueueui.cluster.schema.decoding import decode_json
from kueueui.cluster.schema.pods import PodTemplate, ResourceRequirements
from kueueui.cluster.validation.fields import FieldPath, get_field, iter_fields, parse_path
from kueueui.records.jobs import Job

_RAY_TEMPLATES = ("headGroupSpec.template", "workerGroupSpecs.*.template")
# The pod templates that the AppWrapper library finds in a component without `podSets`, by apiVersion and kind.
_INFERRED_TEMPLATES = {
    ("v1", "Pod"): ("",),
    ("batch/v1", "Job"): ("spec.template",),
    ("apps/v1", "Deployment"): ("spec.template",),
    ("apps/v1", "StatefulSet"): ("spec.template",),
    ("jobset.x-k8s.io/v1alpha2", "JobSet"): ("spec.replicatedJobs.*.template.spec.template",),
    ("kubeflow.org/v1", "PyTorchJob"): ("spec.pytorchReplicaSpecs.Master|Worker.template",),
    ("ray.io/v1", "RayCluster"): tuple(f"spec.{pattern}" for pattern in _RAY_TEMPLATES),
    ("ray.io/v1", "RayJob"): tuple(f"spec.rayClusterSpec.{pattern}" for pattern in _RAY_TEMPLATES),
}
_MAX_POD_SETS_PER_COMPONENT = 100  # bounds the work for paths that all name one large template


class DeclaredPodSet(ApiStruct, frozen=True):
    path: str = ""
    replicas: Int32 = 1


class Component(ApiStruct, frozen=True):
    """After decoding, `template` has only the allowlisted pod templates, and `pod_sets` has their paths in it.

    If a declared path has no pod template, the component has one pod set and no template.
    """

    template: Any = None
    pod_sets: tuple[DeclaredPodSet, ...] = ()

    def __post_init__(self) -> None:
        if len(self.pod_sets) > _MAX_POD_SETS_PER_COMPONENT:
            raise ValueError(f"Expected at most {_MAX_POD_SETS_PER_COMPONENT} podSets")
        declared = [(parse_path(pod_set.path)[1:], pod_set.replicas) for pod_set in self.pod_sets]
        templates: list[PodTemplate] = []
        pod_sets: list[DeclaredPodSet] = []
        for index, (path, replicas) in enumerate(declared or _infer_pod_sets(self.template)):
            if not get_field(template := _get_value(self.template, path), "spec"):
                templates, pod_sets = [], [DeclaredPodSet()]
                break
            templates.append(decode_json(msgspec.json.encode(template), PodTemplate))
            pod_sets.append(DeclaredPodSet(f"template.podTemplates[{index}]", replicas))
        force_setattr(self, "template", {"podTemplates": templates})
        force_setattr(self, "pod_sets", tuple(pod_sets))


class AppWrapperSpec(ApiStruct, frozen=True):
    components: tuple[Component, ...] = ()
    suspend: bool = False
    managed_by: str = ""


class AppWrapperStatus(ApiStruct, frozen=True):
    phase: str = ""


class AppWrapper(ApiObject, frozen=True):
    spec: AppWrapperSpec = AppWrapperSpec()
    status: AppWrapperStatus = AppWrapperStatus()


class _PodCounts(ApiStruct, frozen=True):
    replicas: Int32 = 1
    parallelism: Int32 = 1
    completions: Int32 | None = None


def _get_value(value: Any, path: FieldPath) -> Any:
    try:
        for segment in path:
            value = value[segment]
    except LookupError, TypeError:
        return None
    return value


def _infer_pod_sets(component: Any) -> Iterator[tuple[FieldPath, int]]:
    """Yield each pod template's path and pod count. A CRD's defaults and Ray's numOfHosts do not apply."""

    def read_counts(path: FieldPath) -> _PodCounts:
        return decode_json(msgspec.json.encode(_get_value(component, path)), _PodCounts)

    kind = str(get_field(component, "kind"))
    for pattern in _INFERRED_TEMPLATES.get((str(get_field(component, "apiVersion")), kind), ()):
        for path, _ in iter_fields(component, pattern):
            counts = read_counts(path[:-1])
            job_pod_count = min(
                counts.parallelism, counts.parallelism if counts.completions is None else counts.completions
            )
            if kind == "JobSet":
                yield path, read_counts(path[:-3]).replicas * job_pod_count
            elif kind == "Job":
                yield path, job_pod_count
            else:
                yield path, 1 if "headGroupSpec" in path else counts.replicas


def _remove_uncopied_fields(template: PodTemplate) -> PodTemplate:
    """The AppWrapper library gives Kueue only some fields, so a sidecar counts as an ordinary init container."""
    spec = replace(
        template.spec,
        init_containers=tuple(replace(container, restart_policy="") for container in template.spec.init_containers),
        resources=ResourceRequirements(),
        runtime_class_name="",
        resource_claims=(),
    )
    return replace(template, spec=spec)


def normalize_app_wrapper(wrapper: AppWrapper, fields: RecordFields) -> Job:
    templates_and_counts = [
        (template, pod_set.replicas)
        for component in wrapper.spec.components
        for template, pod_set in zip(component.template["podTemplates"], component.pod_sets, strict=False)
    ]
    # If one component's size is unknown, the others alone would understate the job's requests.
    if any(component.pod_sets and not component.template["podTemplates"] for component in wrapper.spec.components):
        templates_and_counts = []
    phase = wrapper.status.phase
    return Job(
        **add_job_fields(wrapper, fields),
        suspended=wrapper.spec.suspend,
        managing_controller=wrapper.spec.managed_by,
        pod_sets=tuple(
            build_pod_set(f"{fields['name']}-{index}", _remove_uncopied_fields(template), count)
            for index, (template, count) in enumerate(templates_and_counts)
        ),
        outcome=phase if phase in ("Succeeded", "Failed") else "",
    )


INTEGRATIONS: tuple[Integration, ...] = (
    Integration(
        build_job_kind("AppWrapper", "workload.codeflare.dev", short_names=("aw",), creates_jobs=True),
        AppWrapper,
        normalize_app_wrapper,
    ),
)

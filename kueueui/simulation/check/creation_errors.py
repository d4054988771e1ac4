"""The causes for which a job or its pods would be rejected or held when they are created."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from kueueui.diagnosis.cause_factories import build_cause, build_record_ref, build_ref, build_resubmit_remedy
from kueueui.diagnosis.feasibility import get_created_pod_spec
from kueueui.diagnosis.render.kubectl import build_kubectl_command
from kueueui.diagnosis.render.suggestions import find_close_match
from kueueui.diagnosis.rules import priority
from kueueui.diagnosis.rules.resource_quotas import check_resource_quotas, check_total_usage
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.owner_graph import DiagnosisTarget
from kueueui.formatting import format_count, format_quoted_list, join_sentences
from kueueui.records.base import KUEUE_PREFIX, PRIORITY_LABEL, CreationError, ErrorSource, Record
from kueueui.records.cluster_config import Namespace, ResourceQuota, RuntimeClass
from kueueui.records.jobs import Job, Workload
from kueueui.records.pods import Pod, PodSet, PodSpec
from kueueui.records.queues import LocalQueue
from kueueui.records.training import TrainingOverrides
from kueueui.records.verdict import Cause, Note, Remedy
from kueueui.simulation.check.quota_ledger import QuotaLedger

_SEQUENTIAL_POD_KINDS = ("Job", "CronJob")  # their pods can run one by one
_SEQUENTIAL_POD_SET_KINDS = ("JobSet", "TrainJob", "AppWrapper")  # one pod set may start after another has ended
_JOB_CREATING_KINDS = ("CronJob", "JobSet", "TrainJob")  # they run their pods through batch Jobs
_JOB_COUNT_KEY = "count/jobs.batch"
_WORKLOAD_COUNT_KEY = "count/workloads.kueue.x-k8s.io"
_SUBJECTS: dict[ErrorSource, str] = {
    "api-server": "Kubernetes would reject it",
    "kueue": "Kueue's webhook would reject it",
    "pod-creation": "Kubernetes would reject its pods",
}


def list_applicable_errors(store: ObjectStore, record: Record, is_managed: bool) -> list[CreationError]:
    """Return the `creation_errors` that apply with this cluster's feature gates."""
    return [
        error
        for error in (record.creation_errors if isinstance(record, Job | Pod) else ())
        if (is_managed or error.source != "kueue")
        and (not error.feature or error.feature in store.features)
        and error.unless_feature not in store.features
    ]


def iter_invalid_manifest_causes(applicable_errors: Sequence[CreationError]) -> Iterator[Cause]:
    """Yield one cause for each source of the errors."""
    for source, subject in _SUBJECTS.items():
        if errors := [error for error in applicable_errors if error.source == source]:
            details = map(_format_error, errors)
            headline = f"{subject} (line {errors[0].line}: {errors[0].message})"
            message = join_sentences(f"{subject}.", *details)
            yield build_cause(
                "manifest-invalid", "submitter", headline, message, remedies=[Remedy("Correct the manifest.")]
            )


def _format_error(error: CreationError) -> str:
    ending = "" if error.message.endswith((".", "?")) else "."
    return f"In {error.file}, line {error.line}: {error.message}{ending}"


def check_namespace(store: ObjectStore, name: str, is_visible: Callable[[str], bool]) -> Cause | None:
    """Return a cause if the API server would refuse every new object in the namespace `name`."""
    namespace, coverage = store.get_object(Namespace, name), store.coverage
    objects, suggestion = [build_ref("Namespace", name)], ""
    if namespace:
        if not namespace.terminating:
            return None
        problem, remedy = "is being deleted", Remedy("Submit it to another namespace.")
    else:
        is_requested = coverage.read_as_user or coverage.namespaces is None or name in coverage.namespaces
        # A dump may have only some Namespaces. A LocalQueue that does not come from the input proves that one exists.
        has_queue = any(not queue.uid.startswith("sandbox/") for queue in store.list_objects(LocalQueue, name))
        if not is_requested or has_queue or name == "default" or store.get_coverage_gap("Namespace", name):
            return None
        if match := find_close_match(name, filter(is_visible, (item.name for item in store.list_objects(Namespace)))):
            objects.append(build_ref("Namespace", match))
            suggestion = f'Did you mean "{match}"?'
        problem, remedy = "does not exist", Remedy("Correct metadata.namespace, or create the namespace first.")
    reason = f'the namespace "{name}" {problem}'
    subject = _SUBJECTS["api-server"]
    message = join_sentences(f"{subject}: {reason}.", suggestion)
    return build_cause("manifest-invalid", "submitter", f"{subject} ({reason})", message, objects, [remedy])


def _build_object_count_cause(code: str, subject: str, quota: ResourceQuota, key: str) -> Cause:
    hard_count, resource = dict(quota.hard)[key] // 1000, key.removeprefix("count/")
    list_command = build_kubectl_command("get", resource, namespace=quota.namespace)
    return build_cause(
        code,
        "submitter" if hard_count else "admin",
        f'{subject} (the ResourceQuota "{quota.name}" allows no more {resource})',
        join_sentences(
            f'{subject}: the ResourceQuota "{quota.name}" of this namespace limits {key} to {hard_count:,}.',
            bool(hard_count) and "That is used up. An object counts until it is deleted, even if it has finished.",
        ),
        [build_record_ref(quota)],
        [Remedy("Delete those that are not needed.", list_command) if hard_count else None, _build_raise_remedy(quota)],
    )


def _build_raise_remedy(quota: ResourceQuota) -> Remedy:
    command = build_kubectl_command("edit", "resourcequota", quota.name, namespace=quota.namespace)
    return Remedy("An admin can raise the ResourceQuota.", command)


def reserve_object_counts(ledger: QuotaLedger, manifest: Job | Workload, is_queued: bool) -> Cause | None:
    """Add `manifest` and the objects that it needs to `ledger`. Return a cause for the first that a quota rejects."""
    job = manifest if isinstance(manifest, Job) else None
    own_key = f"count/{job.resource}.{job.api_version.partition('/')[0]}" if job else _WORKLOAD_COUNT_KEY
    # Each entry has a key, whether existing objects count, and the code and subject of the cause. Applying a parent
    # may be an update, which no quota rejects.
    entries = [(own_key, not (job and job.is_parent), "manifest-invalid", _SUBJECTS["api-server"])]
    if job and is_queued:
        entries.append((_WORKLOAD_COUNT_KEY, True, "workload-invalid", "Kubernetes would reject its Workload"))
    if manifest.kind in _JOB_CREATING_KINDS:
        entries.append((_JOB_COUNT_KEY, True, "pod-creation-forbidden", "Kubernetes would reject its Jobs"))
    for key, counts_existing, code, subject in entries:
        if quota := ledger.find_exhausted_quota(manifest.namespace, key, counts_existing):
            return _build_object_count_cause(code, subject, quota, key)
        ledger.add_object(manifest.namespace, key)
    return None


def reserve_pod(store: ObjectStore, ledger: QuotaLedger, pod: Pod, has_controller: bool) -> Cause | None:
    """Add `pod` to `ledger`, or return a cause if other pods leave no room. Only a controller would retry it."""
    spec = get_created_pod_spec(store, pod.namespace, pod.spec)
    cause = _find_temporary_cause(store, [(spec, 1)], ledger.list_quotas(pod.namespace))
    ledger.add_pods(pod.namespace, [(spec, 1)])
    if has_controller or not cause:
        return cause
    subject = _SUBJECTS["api-server"]
    remedies = [Remedy("Submit it once other pods of the namespace have ended."), *cause.remedies]
    headline, message = f"{subject} ({cause.headline})", f"{subject}. {cause.message}"
    return build_cause("manifest-invalid", "submitter", headline, message, cause.objects, remedies)


def iter_pod_admission_causes(store: ObjectStore, target: DiagnosisTarget, pod: Pod) -> Iterator[Cause]:
    """Yield what the API server checks when it creates `pod`, and the diagnosis of an existing pod therefore omits."""
    kind, class_name = priority.POD_PRIORITY_CLASS_KIND, pod.spec.priority_class
    if class_name and not (
        priority.find_priority_class(store, kind, class_name) or store.get_coverage_gap(kind, class_name)
    ):
        yield priority.build_pod_class_missing_cause(store, target, class_name, PRIORITY_LABEL not in pod.labels)
    yield from _check_runtime_classes(store, [pod.spec])
    spec = get_created_pod_spec(store, pod.namespace, pod.spec)
    yield from check_resource_quotas(store, spec, store.get_derived(("hard quotas", pod.namespace)) or (), 1)


def _check_runtime_classes(store: ObjectStore, specs: Sequence[PodSpec]) -> Iterator[Cause]:
    for name in dict.fromkeys(spec.runtime_class for spec in specs if spec.runtime_class):
        if not store.get_object(RuntimeClass, name) and not store.get_reference_gap("RuntimeClass", name):
            headline = f'there is no RuntimeClass "{name}"'
            message = f"Kubernetes would refuse to create its pods: {headline}."
            remedies = [build_resubmit_remedy("with a runtimeClassName that exists, or with none")]
            yield build_cause(
                "pod-creation-forbidden", "submitter", headline, message, [build_ref("RuntimeClass", name)], remedies
            )


def _list_pod_counts(store: ObjectStore, namespace: str, pod_sets: Sequence[PodSet]) -> list[tuple[PodSpec, int]]:
    return [(get_created_pod_spec(store, namespace, item.spec), item.count) for item in pod_sets if item.count]


def iter_job_pod_causes(store: ObjectStore, job: Job, pod_sets: Sequence[PodSet]) -> Iterator[Cause]:
    """Yield the causes for which the API server would refuse pods of `job` that a pending job's diagnosis omits."""
    pod_counts = _list_pod_counts(store, job.namespace, pod_sets)
    yield from _check_runtime_classes(store, [spec for spec, _ in pod_counts])
    if job.kind in _SEQUENTIAL_POD_KINDS or any(item.min_count for item in pod_sets):
        return
    gangs = [[item] for item in pod_counts] if job.kind in _SEQUENTIAL_POD_SET_KINDS else [pod_counts]
    for quota in store.list_objects(ResourceQuota, job.namespace):
        pod_causes = (cause for spec, _ in pod_counts for cause in check_resource_quotas(store, spec, [quota], 1))
        if not any(cause.blocks for cause in pod_causes):
            yield from islice(filter(None, (check_total_usage(store, gang, quota) for gang in gangs)), 1)


def _find_temporary_cause(
    store: ObjectStore, pod_counts: Sequence[tuple[PodSpec, int]], quotas: Sequence[ResourceQuota]
) -> Cause | None:
    causes = (cause for spec, count in pod_counts for cause in check_resource_quotas(store, spec, quotas, count))
    return next((cause for cause in causes if not cause.blocks), None)


def reserve_job_pods(
    store: ObjectStore, ledger: QuotaLedger, job: Job, pod_sets: Sequence[PodSet]
) -> Cause | Note | None:
    """Add the pods of a starting `job` to `ledger`.

    Return a cause if other pods leave no room for it to run, or a note if it would run with only some of its pods.
    """
    if not (quotas := ledger.list_quotas(job.namespace)):
        return None
    pod_counts = _list_pod_counts(store, job.namespace, pod_sets)
    cause = _find_temporary_cause(store, pod_counts, quotas)
    created_count, quota = ledger.add_pods(job.namespace, pod_counts)
    if cause or not quota:
        return cause
    message = (
        f'The ResourceQuota "{quota.name}" of this namespace has room for only {created_count:,} of its '
        f"{format_count(sum(count for _, count in pod_counts), 'pod')} now."
    )
    may_run_in_turn = job.kind in _SEQUENTIAL_POD_SET_KINDS and created_count >= pod_counts[0][1]
    if job.kind in _SEQUENTIAL_POD_KINDS or may_run_in_turn or any(item.min_count for item in pod_sets):
        return Note("pods-limited", f"{message} The others are created as pods end.")
    headline = f'the ResourceQuota "{quota.name}" of its namespace leaves no room for all of its pods'
    remedies = [_build_raise_remedy(quota)]
    return build_cause("pod-creation-forbidden", "nobody", headline, message, [build_record_ref(quota)], remedies)


def check_foreign_gates(pod_sets: Sequence[PodSet]) -> Cause | None:
    """Return a cause if the pods would have a scheduling gate that Kueue does not remove."""
    names = {gate for item in pod_sets if item.count for gate in item.spec.gates if not gate.startswith(KUEUE_PREFIX)}
    if not names:
        return None
    gates = format_quoted_list(sorted(names))
    return build_cause(
        "pods-gated",
        "nobody",
        f"its pods would be held by the scheduling gate {gates}",
        f"Its pods have the scheduling gate {gates}, which is not Kueue's. They get no node until the controller "
        "that owns the gate removes it, and the job holds any quota meanwhile.",
        remedies=[Remedy("If no controller owns the gate, remove it from schedulingGates.")],
    )


def build_runtime_missing_cause(store: ObjectStore, namespace: str, overrides: TrainingOverrides) -> Cause:
    kind, name = overrides.runtime_kind, overrides.runtime_name
    namespace = namespace if kind == "TrainingRuntime" else ""
    if gap := store.get_reference_gap(kind, name, namespace):
        message = f'Its pods are defined by the {kind} "{name}", which could not be read ({gap}).'
        remedy = Remedy("Add the runtime's manifest to the input.")
        return build_cause("unknown", "nobody", "its size is not known", message, remedies=[remedy])
    headline = f'the {kind} "{name}" does not exist'
    message = f"Kubeflow Trainer's webhook would reject it: {headline}."
    remedy = Remedy("Name an existing runtime in spec.runtimeRef.")
    return build_cause("manifest-invalid", "submitter", headline, message, [build_ref(kind, name, namespace)], [remedy])

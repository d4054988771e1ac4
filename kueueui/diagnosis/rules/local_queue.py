"""Rules for jobs that name no LocalQueue, one that does not exist, or another one than their Workload."""

from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from kueueui.diagnosis.cause_factories import build_cause, build_ref, build_relabel_remedy, find_deployment_name
from kueueui.diagnosis.feasibility import WorkloadShape, check_feasibility
from kueueui.diagnosis.render.kubectl import (
    WORKLOAD_RESOURCE,
    build_create_command,
    build_patch_command,
    join_commands,
)
from kueueui.diagnosis.render.suggestions import (
    find_close_match,
    find_misspelled_key,
    format_choices,
    sort_by_similarity,
)
from kueueui.diagnosis.rules.deployment_labels import add_scale_down
from kueueui.diagnosis.rules.queue_resolution import accepts_namespace, resolve_queue
from kueueui.diagnosis.rules.workload_creation import find_unmet_managed_requirements, is_integration_enabled
from kueueui.diagnosis.state.indexer import PARENT_KIND
from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.diagnosis.state.owner_graph import DiagnosisTarget, get_controller
from kueueui.formatting import join_sentences
from kueueui.records.base import QUEUE_LABEL, find_condition
from kueueui.records.jobs import Job, Workload
from kueueui.records.pods import Pod
from kueueui.records.queues import LocalQueue
from kueueui.records.verdict import Action, Cause, Note, Remedy
from kueueui.scheduler.label_matching import is_object_name
from kueueui.scheduler.releases import get_kueue_api_version

UNINHERITED_LABEL_MESSAGE = (
    f"The label {QUEUE_LABEL} is on the CronJob itself, and its Jobs do not inherit it: "
    "it belongs in spec.jobTemplate.metadata.labels."
)
_WORKLOAD_PATCH_HINT = (
    "The job was evicted, so its Workload must be changed directly, which may take an admin's rights."
)
_QUEUE_CONFIG_KINDS = ("ClusterQueue", "ResourceFlavor", "AdmissionCheck", "Topology")
_MAX_SUGGESTED_QUEUES = 3


def _build_workload_queue_command(workload: Workload, name: str) -> str | None:
    return build_patch_command(WORKLOAD_RESOURCE, workload.name, {"spec": {"queueName": name}}, workload.namespace)


def _ignores_queue_label(target: DiagnosisTarget) -> bool:
    """Return whether a change of the job's queue label would not reach its Workload.

    Kueue's job reconciler returns before that step while the Workload is evicted.
    """
    evicted = target.workload and find_condition(target.workload.conditions, "Evicted")
    return bool(evicted and evicted.status) and not target.parent and not find_deployment_name(target)


def _build_change_queue_remedy(store: ObjectStore, target: DiagnosisTarget, name: str, text: str) -> Remedy:
    record = target.record
    if isinstance(record, Workload) and not target.owner:
        parameters = {"namespace": record.namespace, "kind": "Workload", "name": record.name, "queue": name}
        return Remedy(text, _build_workload_queue_command(record, name), Action("change-queue", parameters))
    remedy = build_relabel_remedy(target, QUEUE_LABEL, name, text, "change-queue", "queue")
    if target.workload and _ignores_queue_label(target):
        # The label goes first, since it is immutable once the job has started.
        command = join_commands([remedy.command, _build_workload_queue_command(target.workload, name)])
        return replace(remedy, text=f"{text} {_WORKLOAD_PATCH_HINT}", command=command)
    return add_scale_down(store, target, QUEUE_LABEL, remedy)


def _can_admit(store: ObjectStore, name: str, shape: WorkloadShape) -> bool:
    """Return whether the LocalQueue `name` could admit a job with `shape`, as far as the readable objects show."""
    resolution = resolve_queue(store, shape.namespace, name)
    if resolution is None or any(map(store.get_coverage_gap, _QUEUE_CONFIG_KINDS)):
        return resolution is not None
    # The causes without a ClusterQueue come from the namespace's limits, and apply in every queue.
    return not resolution.causes and (
        check_feasibility(store, resolution.local_queue.cluster_queue, shape).causes
        == check_feasibility(store, "", shape).causes
    )


@memoize_rule
def _list_usable_queues(store: ObjectStore, requested_name: str, shape: WorkloadShape) -> tuple[str, ...]:
    """Return the names most similar to `requested_name`, of the LocalQueues that could admit a job with `shape`."""
    names = sort_by_similarity(requested_name, _list_queue_names(store, shape.namespace))
    return tuple(islice((name for name in names if _can_admit(store, name, shape)), _MAX_SUGGESTED_QUEUES))


def _list_queue_names(store: ObjectStore, namespace: str) -> list[str]:
    return [queue.name for queue in store.list_objects(LocalQueue, namespace)]


@memoize_rule
def _describe_available_queues(store: ObjectStore, namespace: str, requested_name: str) -> str:
    if store.get_coverage_gap("LocalQueue"):
        return ""
    if not (names := _list_queue_names(store, namespace)):
        return "This namespace has no queues."
    return f"This namespace has the {'queues' if len(names) > 1 else 'queue'} {format_choices(requested_name, names)}."


def _describe_unusable_queues(store: ObjectStore, namespace: str, candidates: Sequence[str]) -> str:
    has_only_unusable_queues = not candidates and store.list_objects(LocalQueue, namespace)
    return "No existing queue could start this job." if has_only_unusable_queues else ""


def _find_misplaced_label(store: ObjectStore, record: Job | Pod | Workload) -> tuple[str, str]:
    """Return the queue name in a misspelled or misplaced label and a description of the error, or two ""."""
    if key := find_misspelled_key(QUEUE_LABEL, record.labels):
        return record.labels[key], f"It has the label {key}, but Kueue reads only {QUEUE_LABEL}."
    if name := record.annotations.get(QUEUE_LABEL):
        return name, f"{QUEUE_LABEL} is among its annotations, but Kueue reads it only as a label."
    for pod_set in record.pod_sets if isinstance(record, Job) else ():
        if name := dict(pod_set.labels).get(QUEUE_LABEL):
            return name, f"The label {QUEUE_LABEL} is on its pod template, but it belongs on the {record.kind} itself."
    if isinstance(record, Job) and (cron_job := _find_cron_job(store, record)) and cron_job.uninherited_queue:
        return cron_job.uninherited_queue, UNINHERITED_LABEL_MESSAGE
    return "", ""


def _find_cron_job(store: ObjectStore, job: Job) -> Job | None:
    """Return the CronJob that created `job`. In a check, `job` is the CronJob itself."""
    if job.kind == "CronJob":
        return job
    owner = get_controller(job)
    return store.get_object(Job, f"{owner.kind}/{owner.name}", job.namespace, PARENT_KIND) if owner else None


def _explain_skipped_defaulting(store: ObjectStore, record: Job | Pod | Workload, default_queue: LocalQueue) -> str:
    """Explain why LocalQueueDefaulting did not assign `record` to `default_queue`."""
    prefix = 'The queue "default" takes jobs that name none, but'
    if (
        isinstance(record, Workload)
        or not is_integration_enabled(store, record)
        or getattr(record, "framework", None) == ""
    ):
        return f"{prefix} Kueue has no webhook that does so for a {record.kind}."
    if find_unmet_managed_requirements(store, record.namespace):
        return f"{prefix} only in a namespace that Kueue manages."
    if default_queue.created_at >= record.created_at:
        return f"{prefix} only as they are created, and this job came before that queue."
    return f"{prefix} it did not take this one: that feature (LocalQueueDefaulting) or Kueue's webhook was off."


def build_label_missing_cause(
    store: ObjectStore, target: DiagnosisTarget, record: Job | Pod | Workload, shape: WorkloadShape
) -> Cause:
    namespace = record.namespace
    intended_name, label_error = _find_misplaced_label(store, record)
    default_queue = store.get_object(LocalQueue, "default", namespace)
    candidates: Sequence[str]
    if _can_admit(store, intended_name, shape):
        candidates = [intended_name]
    elif _can_admit(store, "default", shape):
        candidates = ["default"]
    else:
        candidates = _list_usable_queues(store, intended_name, shape)
    field = "spec.queueName" if isinstance(record, Workload) and not target.owner else f"{QUEUE_LABEL} label"
    return build_cause(
        "queue-label-missing",
        "submitter" if candidates or store.get_coverage_gap("LocalQueue") else "admin",
        "it does not say which queue it belongs in",
        join_sentences(
            f"The job has no {field}, so it is in no queue.",
            label_error,
            _explain_skipped_defaulting(store, record, default_queue)
            if default_queue
            else _describe_available_queues(store, namespace, intended_name),
            _describe_unusable_queues(store, namespace, candidates),
        ),
        [build_ref("LocalQueue", name, namespace) for name in candidates],
        [_build_change_queue_remedy(store, target, name, f'Put it in the queue "{name}".') for name in candidates]
        or [Remedy(f"Ask for a LocalQueue in this namespace, then name it in the job's {field}.")],
    )


@memoize_rule
def _suggest_queue(store: ObjectStore, namespace: str, name: str) -> tuple[str, str]:
    """Return the name of the LocalQueue that was probably intended (or ""), and a hint for the message."""
    queues = store.list_objects(LocalQueue, namespace)
    if local_queue_name := next((queue.name for queue in queues if queue.cluster_queue == name), ""):
        return local_queue_name, (
            f'"{name}" is a ClusterQueue, which jobs cannot name directly; the queue "{local_queue_name}" leads to it.'
        )
    if close_match := find_close_match(name, (queue.name for queue in queues)):
        return close_match, f'Did you mean "{close_match}"?'
    cluster_queue_hint = (
        accepts_namespace(store, name, namespace) and f'"{name}" is a ClusterQueue, which jobs cannot name directly.'
    )
    return "", join_sentences(cluster_queue_hint, _describe_available_queues(store, namespace, name))


def build_create_queue_remedy(store: ObjectStore, namespace: str, name: str) -> Remedy | None:
    """Build a remedy that creates the LocalQueue, with a command if its ClusterQueue can be inferred."""
    if not is_object_name(name):
        return None
    used_cluster_queues = {queue.cluster_queue for queue in store.list_objects(LocalQueue, namespace)}
    cluster_queue = ""
    if accepts_namespace(store, name, namespace):
        cluster_queue = name
    elif len(used_cluster_queues) == 1:
        cluster_queue = used_cluster_queues.pop()
    action = Action("create-local-queue", {"namespace": namespace, "name": name, "cluster_queue": cluster_queue})
    if not cluster_queue:
        return Remedy(f'An admin can create the LocalQueue "{name}", leading to a ClusterQueue.', action=action)
    api_version = get_kueue_api_version(store.features)
    command = build_create_command(api_version, "LocalQueue", name, namespace, spec={"clusterQueue": cluster_queue})
    return Remedy(f'An admin can create the queue, leading to the ClusterQueue "{cluster_queue}".', command, action)


def build_queue_missing_cause(store: ObjectStore, target: DiagnosisTarget, name: str, shape: WorkloadShape) -> Cause:
    namespace = target.record.namespace
    intended_name, hint = _suggest_queue(store, namespace, name)
    is_intended_usable = _can_admit(store, intended_name, shape)
    candidates = [intended_name] if is_intended_usable else _list_usable_queues(store, name, shape)
    create_remedy = build_create_queue_remedy(store, namespace, name)
    if intended_name and create_remedy:
        create_remedy = replace(create_remedy, text=f'If "{name}" is not a mistake: {create_remedy.text}')
    return build_cause(
        "local-queue-missing",
        "submitter" if candidates else "admin",
        f'there is no queue named "{name}" in its namespace',
        join_sentences(
            f'The job asks for the queue "{name}", but "{namespace}" has no LocalQueue of that name.',
            hint,
            intended_name and not is_intended_usable and f'It could not start in "{intended_name}" either.',
            _describe_unusable_queues(store, namespace, candidates),
        ),
        [
            build_ref("LocalQueue", queue_name, namespace)
            for queue_name in (name, intended_name, *candidates)
            if queue_name
        ],
        [
            *(
                _build_change_queue_remedy(store, target, queue_name, f'Move it to the queue "{queue_name}".')
                for queue_name in candidates
            ),
            create_remedy,
        ],
    )


def _get_unapplied_queue_name(target: DiagnosisTarget, workload: Workload) -> str:
    """Return the job's queue label if it differs from the spec.queueName of `workload`, or else ""."""
    name = "" if target.record is workload or target.parent else target.record.labels.get(QUEUE_LABEL, "")
    return "" if name == workload.queue else name


def check_queue_label_applied(
    store: ObjectStore, target: DiagnosisTarget, workload: Workload, shape: WorkloadShape
) -> Cause | None:
    """Return a cause if the queue label of a pending job has changed, and Kueue will not copy it to `workload`."""
    name, namespace = _get_unapplied_queue_name(target, workload), workload.namespace
    if not name or not _ignores_queue_label(target):
        return None
    is_usable = _can_admit(store, name, shape)
    is_blocking = is_usable and not _can_admit(store, workload.queue, shape)
    if is_usable:
        parameters = {"namespace": namespace, "kind": target.ref.kind, "name": target.ref.name, "queue": name}
        text = f'Move its Workload to "{name}" too, which may take an admin\'s rights.'
        remedy = Remedy(text, _build_workload_queue_command(workload, name), Action("change-queue", parameters))
    else:
        text = f'Set the label back to "{workload.queue}".'
        remedy = replace(build_relabel_remedy(target, QUEUE_LABEL, workload.queue, text, "", ""), action=None)
    return build_cause(
        "queue-change-not-applied",
        "admin" if is_blocking else "nobody",
        f'its label names the queue "{name}", but its Workload is still in "{workload.queue}"',
        join_sentences(
            f'The label {QUEUE_LABEL} names "{name}", but Kueue does not copy that label to an evicted Workload,',
            f'so the job is still in the queue "{workload.queue}".',
            not is_usable and f'It could not start in "{name}" in any case.',
        ),
        [build_ref("LocalQueue", queue_name, namespace) for queue_name in (name, workload.queue)],
        [remedy],
    )


def build_queue_label_note(target: DiagnosisTarget, workload: Workload) -> Note | None:
    """Return a note if `workload` has reserved quota through another queue than the job's label names."""
    if not (name := _get_unapplied_queue_name(target, workload)):
        return None
    message = f'Its label names the queue "{name}", but it got its quota through "{workload.queue}", and stays there.'
    return Note("queue-label-ignored", message)

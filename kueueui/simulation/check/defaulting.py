"""Applies the defaults that the API server and Kueue's mutating webhooks set when a manifest is created."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple, TypeGuard

from msgspec.structs import replace

from kueueui.diagnosis.feasibility import get_effective_spec
from kueueui.diagnosis.job import get_job_pod_sets
from kueueui.diagnosis.multikueue.dispatchability import default_managed_by
from kueueui.diagnosis.rules import priority, workload_creation
from kueueui.diagnosis.rules.queue_name import get_queue_name
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.owner_graph import ADMISSION_GATE
from kueueui.formatting import format_resource_list
from kueueui.records.base import KUEUE_PREFIX, PRIORITY_LABEL, QUEUE_LABEL, Record
from kueueui.records.jobs import Job, Workload
from kueueui.records.pods import Container, Pod, PodSet, PodSpec
from kueueui.records.queues import LocalQueue
from kueueui.scheduler.pod_requests import compute_pod_requests, get_effective_requests
from kueueui.scheduler.releases import Feature
from kueueui.simulation.check.creation_errors import list_applicable_errors

type Submission = Job | Pod | Workload

MAX_REPLICAS = 50


class DefaultedObject(NamedTuple):
    record: Submission  # always in its suspended or gated form, so that the engine diagnoses it as pending
    suspended: bool  # False if the real object would run immediately, unmanaged by Kueue
    defaults: tuple[str, ...]  # one message per applied default
    parent: Job | None = None  # set if the results of several objects are combined into that of this job


def is_submission(record: Record) -> TypeGuard[Submission]:
    return isinstance(record, Job | Pod | Workload)


def count_queued_objects(manifest: Submission) -> int:
    """Return the number of Workloads that checking `manifest` creates, as far as the manifest alone determines it."""
    if not isinstance(manifest, Job):
        return 1
    # With zero replicas, check the pod or group that scaling up would create.
    if manifest.queued_unit == "Pod" or (QUEUE_LABEL not in manifest.labels and _has_labelled_template(manifest)):
        return min(max(sum(pod_set.count for pod_set in manifest.pod_sets), 1), MAX_REPLICAS)
    return min(max(manifest.group_count, 1), MAX_REPLICAS)


def _has_labelled_template(job: Job) -> bool:
    return any(key == QUEUE_LABEL for pod_set in job.pod_sets for key, _ in pod_set.labels)


class Defaulter:
    """Converts manifests to the records that creating them would produce, with unique names and UIDs."""

    def __init__(self, store: ObjectStore) -> None:
        self._store = store
        self._sequence, self._name_suffixes = count(1), count(1)

    def apply_defaults(self, manifest: Submission) -> list[DefaultedObject]:
        """Return one object for `manifest`, or one for each pod or group that Kueue would queue separately."""
        if isinstance(manifest, Job) and manifest.queued_unit == "Job":
            manifest = replace(manifest, is_parent=False, framework="batch/job", suspended=False)
        defaulted = self._build_object(manifest)
        job = defaulted.record
        if not isinstance(job, Job) or list_applicable_errors(self._store, job, defaulted.suspended):
            return [defaulted]
        if not defaulted.suspended:
            # The pod integration queues the pods of a job that Kueue does not manage, such as by their own label.
            parent = None if job.queued_unit == "Pod" else job
            pods = [self._build_object(pod)._replace(parent=parent) for pod in _iter_pods(job, inherited_labels={})]
            return pods if any(pod.suspended for pod in pods) else [defaulted]
        if job.queued_unit == "Pod" and workload_creation.is_integration_enabled(self._store, job):
            labels = {key: value for key, value in job.labels.items() if key in (QUEUE_LABEL, PRIORITY_LABEL)}
            pods = [self._build_object(pod, is_suspended_by_parent=True) for pod in _iter_pods(job, labels)]
            return [pod._replace(defaults=tuple(dict.fromkeys(defaulted.defaults + pod.defaults))) for pod in pods]
        if job.group_count > 1:
            numbers = range(1, count_queued_objects(job))
            groups = (self._build_object(replace(manifest, name=f"{job.name}-{number}")) for number in numbers)
            return [group._replace(parent=job) for group in (defaulted, *groups)]
        return [defaulted]

    def _build_object(self, manifest: Submission, is_suspended_by_parent: bool = False) -> DefaultedObject:
        store, sequence_number = self._store, next(self._sequence)
        is_generated = manifest.name == manifest.generate_name
        record = replace(
            manifest,
            name=f"{manifest.name}{next(self._name_suffixes)}" if is_generated else manifest.name,
            uid=f"sandbox-{sequence_number}",
            created_at=store.dependencies.now,
            terminating=False,
            owners=(),
        )
        if isinstance(record, Workload):
            resource_defaults = tuple(self._describe_resource_defaults(record.namespace, record.pod_sets))
            return DefaultedObject(_reset_workload(record), suspended=True, defaults=resource_defaults)

        defaults = []
        is_managed = self._is_managed(record)
        if is_managed and isinstance(record, Pod) and not is_suspended_by_parent:
            is_managed = not workload_creation.is_excluded_by_pod_options(store, record)
        if is_managed and (isinstance(record, Pod) or record.framework):  # Kueue has no webhook for a custom kind
            for label, message in self._iter_label_defaults(record):
                record = replace(record, labels=record.labels | {label: "default"})
                defaults.append(message)
        queue_name = get_queue_name(store, record)
        webhook_suspends = is_managed and bool(queue_name or store.config.manage_unlabelled)
        if isinstance(record, Pod):
            suspended = ADMISSION_GATE in record.spec.gates or webhook_suspends
            spec = _default_requests_to_limits(record.spec)
            spec = replace(spec, gates=(*spec.gates, ADMISSION_GATE))
            record = replace(
                record, spec=spec, node="", phase="Pending", ready=False, scheduled=None, waiting_containers=()
            )
            pod_sets: tuple[PodSet, ...] = (PodSet("main", spec),)
        else:
            suspended = record.suspended or webhook_suspends or bool(queue_name and self._can_be_managed(record))
            record = replace(
                record,
                is_parent=False,
                suspended=True,
                has_cluster_selector=record.has_cluster_selector and suspended,
                outcome="",
                started_at=None,
                finished_at=None,
                active_pods=0,
                ready_pods=0,
            )
            if is_managed:
                record = default_managed_by(store, record)
            pod_sets = get_job_pod_sets(store, record)
        defaults += self._describe_priority_default(record, pod_sets)
        defaults += self._describe_resource_defaults(record.namespace, pod_sets)
        return DefaultedObject(record, suspended, tuple(defaults))

    def _is_managed(self, record: Job | Pod) -> bool:
        """Return whether Kueue's configuration enables the kind of `record` and selects its namespace."""
        if not workload_creation.is_integration_enabled(self._store, record):
            return False
        return not workload_creation.find_unmet_managed_requirements(self._store, record.namespace)

    def _can_be_managed(self, job: Job) -> bool:
        """Return whether Kueue might manage a `job` that has a queue label although `_is_managed` is false.

        Older releases manage a labelled job in any namespace, and the configuration or Namespaces may be unreadable.
        """
        store = self._store
        if not workload_creation.is_integration_enabled(store, job):
            return not store.get_derived("config") and not job.is_parent
        respects_selector = Feature.NAMESPACE_SELECTOR_ALWAYS_RESPECTED in store.features
        return not respects_selector or bool(store.get_coverage_gap("Namespace"))

    def _iter_label_defaults(self, record: Job | Pod) -> Iterator[tuple[str, str]]:
        """Yield each label that Kueue's webhook would set to "default", with a message for the user."""
        store = self._store
        if (
            not get_queue_name(store, record)
            and Feature.LOCAL_QUEUE_DEFAULTING in store.features
            and store.get_object(LocalQueue, "default", record.namespace)
        ):
            yield QUEUE_LABEL, 'It names no queue, so Kueue would put it in the queue "default".'
        if (
            not record.labels.get(PRIORITY_LABEL)
            and Feature.PRIORITY_CLASS_DEFAULTING in store.features
            and priority.find_priority_class(store, priority.WORKLOAD_PRIORITY_CLASS_KIND, "default")
        ):
            yield PRIORITY_LABEL, 'It names no priority class, so Kueue would give it the class "default".'

    def _describe_priority_default(self, record: Job | Pod, pod_sets: tuple[PodSet, ...]) -> Iterator[str]:
        class_names = (
            record.labels.get(PRIORITY_LABEL),
            getattr(record, "scheduling_class", ""),
            *(pod_set.spec.priority_class for pod_set in pod_sets),
        )
        if not any(class_names) and (default_name := priority.resolve_priority(self._store, record, pod_sets).name):
            yield f'It names no priority class, so it would get the cluster\'s default, "{default_name}".'

    def _describe_resource_defaults(self, namespace: str, pod_sets: tuple[PodSet, ...]) -> Iterator[str]:
        for pod_set in pod_sets:
            declared = compute_pod_requests(pod_set.spec)
            effective = compute_pod_requests(get_effective_spec(self._store, namespace, pod_set.spec))
            changed = tuple((name, value) for name, value in sorted(effective.items()) if declared.get(name) != value)
            if changed:
                pods = f'each pod of "{pod_set.name}"' if len(pod_sets) > 1 else "each pod"
                requests = format_resource_list(changed)
                yield f"With LimitRange defaults and any runtime overhead, {pods} asks for {requests}."


def _iter_pods(job: Job, inherited_labels: dict[str, str]) -> Iterator[Pod]:
    """Yield about MAX_REPLICAS pods at most, with some of each pod set."""
    numbers, max_count = count(1), max(1, MAX_REPLICAS // max(len(job.pod_sets), 1))
    for pod_set in job.pod_sets:
        # With zero replicas, check the pod that scaling up would create.
        for _ in range(min(pod_set.count or int(job.queued_unit == "Pod"), max_count)):
            yield Pod(
                kind="Pod",
                api_version="v1",
                name=f"{job.name}-{next(numbers)}",
                namespace=job.namespace,
                uid="",
                spec=replace(pod_set.spec, restarts_always=job.long_running),
                labels=dict(pod_set.labels) | inherited_labels,
                annotations=dict(pod_set.annotations),
                topology=pod_set.topology,
            )


def _default_requests_to_limits(spec: PodSpec) -> PodSpec:
    """Copy limits to unset requests. The API server does this before LimitRanges, for a Pod but not a template."""

    def fill_requests(container: Container) -> Container:
        return replace(container, requests=tuple(sorted(get_effective_requests(container).items())))

    return replace(
        spec,
        containers=tuple(map(fill_requests, spec.containers)),
        init_containers=tuple(map(fill_requests, spec.init_containers)),
    )


def _reset_workload(workload: Workload) -> Workload:
    """Clear an exported Workload's status, and the metadata that links it to a job, which may be another tenant's."""
    uid_label, group_annotation = KUEUE_PREFIX + "job-uid", KUEUE_PREFIX + "is-group-workload"
    return replace(
        workload,
        labels={key: value for key, value in workload.labels.items() if key != uid_label},
        annotations={key: value for key, value in workload.annotations.items() if key != group_annotation},
        conditions=(),
        admission=None,
        checks=(),
        requests=(),
        reclaimable=(),
        requeue_count=0,
        requeue_at=None,
        past_execution_seconds=0,
        evictions=(),
        worker_cluster="",
    )

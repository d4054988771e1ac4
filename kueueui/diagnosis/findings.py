"""Findings: cluster configuration errors, reported whether or not a job is blocked by them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter

from kueueui.diagnosis.cause_factories import build_deactivate_remedy, build_record_ref, build_ref
from kueueui.diagnosis.multikueue.findings import compare_worker_quotas, list_multikueue_findings
from kueueui.diagnosis.render.kubectl import build_kubectl_command, build_patch_command
from kueueui.diagnosis.render.suggestions import find_close_match
from kueueui.diagnosis.rules import queue_resolution
from kueueui.diagnosis.rules.devices import get_extended_resource_classes
from kueueui.diagnosis.rules.local_queue import UNINHERITED_LABEL_MESSAGE, build_create_queue_remedy
from kueueui.diagnosis.rules.priority import (
    POD_PRIORITY_CLASS_KIND,
    WORKLOAD_PRIORITY_CLASS_KIND,
    build_create_class_remedy,
)
from kueueui.diagnosis.state.indexer import PARENT_KIND
from kueueui.diagnosis.state.node_capacity import find_quota_excess, list_flavor_nodes
from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.formatting import format_amount, format_resource_amount, format_resource_list, join_sentences
from kueueui.records.base import PRIORITY_LABEL, QUEUE_LABEL
from kueueui.records.cluster_config import PriorityClass
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.jobs import Job
from kueueui.records.pods import Node
from kueueui.records.queue_state import Catalog, StalledJobs
from kueueui.records.queues import ClusterQueue, Cohort, LocalQueue, ResourceFlavor
from kueueui.records.verdict import Cause, Finding, Ref, Remedy
from kueueui.scheduler.resource_node import get_cohort_path

_PRIORITY_CLASS_KINDS = (WORKLOAD_PRIORITY_CLASS_KIND, POD_PRIORITY_CLASS_KIND)


@memoize_rule
def build_catalog(store: ObjectStore) -> Catalog:
    classes = tuple(record for kind in _PRIORITY_CLASS_KINDS for record in store.list_objects(PriorityClass, kind=kind))
    return Catalog(
        classes,
        tuple(store.list_in_all_namespaces(LocalQueue)),
        (*_list_local_findings(store), *list_multikueue_findings(store)),
        store.release_rules.release,
        worker_quotas=compare_worker_quotas(store),
    )


@memoize_rule
def _list_local_findings(store: ObjectStore) -> tuple[Finding, ...]:
    """Memoized separately, since a change on a MultiKueue worker cannot affect these."""
    return (
        *_find_broken_references(store),
        *_find_cohort_cycles(store),
        *_find_parent_errors(store),
        *_find_overcommitted_flavors(store),
    )


def _build_finding(cause: Cause, subject: Ref) -> Finding:
    return Finding(cause.code, cause.message, subject, cause.objects, cause.remedies)


def _is_covered(store: ObjectStore, ref: Ref | None) -> bool:
    """Return whether `ref` has no coverage gap, so that a missing record proves that the object does not exist."""
    return ref is None or not store.get_coverage_gap(ref.kind, ref.name, ref.namespace or "")


def _find_broken_references(store: ObjectStore) -> Iterator[Finding]:
    for local_queue in store.list_in_all_namespaces(LocalQueue):
        if not store.get_object(ClusterQueue, local_queue.cluster_queue) and _is_covered(
            store, build_ref("ClusterQueue", local_queue.cluster_queue)
        ):
            yield _build_finding(
                queue_resolution.build_cluster_queue_missing_cause(store, local_queue), build_record_ref(local_queue)
            )
    for queue in store.list_objects(ClusterQueue):
        for cause in queue_resolution.check_cluster_queue(store, queue.name):
            if cause.code not in ("cluster-queue-stopped", "cohort-cycle", "unknown") and _is_covered(
                store, cause.culprit
            ):
                yield _build_finding(cause, build_record_ref(queue))


def _find_cohort_cycles(store: ObjectStore) -> Iterator[Finding]:
    cohorts = {cohort.name: cohort for cohort in store.list_objects(Cohort)}
    for cycle in sorted({get_cohort_path(name, cohorts)[1] for name in cohorts} - {()}):
        yield _build_finding(queue_resolution.build_cohort_cycle_cause(store, cycle), build_ref("Cohort", cycle[0]))


def get_child_labels(parent: Job) -> dict[str, str]:
    """Return the labels that Kueue will read on the jobs or pods that `parent` creates."""
    pod_labels = {key: value for pod_set in parent.pod_sets for key, value in pod_set.labels}
    return parent.labels if parent.queued_unit == "Job" else pod_labels | parent.labels


def _find_parent_errors(store: ObjectStore) -> Iterator[Finding]:
    """Yield findings for CronJobs, Deployments and other parents that name a missing queue or priority class."""
    for parent in store.list_in_all_namespaces(Job, PARENT_KIND):
        kind, _, name = parent.name.partition("/")
        labels = get_child_labels(parent)
        queue_name = labels.get(QUEUE_LABEL, "")
        if parent.uninherited_queue:
            yield _build_uninherited_label_finding(parent, build_ref(kind, name, parent.namespace))
        if not queue_name and not store.get_object(LocalQueue, "default", parent.namespace):
            continue
        references = [
            ("local-queue-missing", build_ref("LocalQueue", queue_name, parent.namespace)),
            (
                "workload-priority-class-missing",
                build_ref(WORKLOAD_PRIORITY_CLASS_KIND, labels.get(PRIORITY_LABEL, "")),
            ),
        ]
        references += [
            ("priority-class-missing", build_ref(POD_PRIORITY_CLASS_KIND, pod_set.spec.priority_class))
            for pod_set in parent.pod_sets
        ]
        for code, ref in dict.fromkeys(references):
            if finding := _check_parent_reference(store, build_ref(kind, name, parent.namespace), ref, code):
                yield finding


def _build_uninherited_label_finding(cron_job: Job, ref: Ref) -> Finding:
    queue_name = cron_job.uninherited_queue
    # A Job without labels takes those of its pod template, and would lose them with a label of its own.
    patch = {"spec": {"jobTemplate": {"metadata": {"labels": cron_job.labels | {QUEUE_LABEL: queue_name}}}}}
    command = build_patch_command("cronjob", ref.name, patch, cron_job.namespace)
    return Finding(
        "queue-label-missing",
        f'The Jobs of the CronJob "{ref.name}" do not go to the queue "{queue_name}". {UNINHERITED_LABEL_MESSAGE}',
        ref,
        remedies=(Remedy("Label the Job template. This applies to the Jobs that it creates from now on.", command),),
    )


def _check_parent_reference(store: ObjectStore, parent: Ref, ref: Ref, code: str) -> Finding | None:
    """Return a finding with `code` if the LocalQueue or priority class `ref` does not exist."""
    namespace, is_queue = parent.namespace or "", ref.kind == "LocalQueue"
    if is_queue:
        names = [queue.name for queue in store.list_objects(LocalQueue, namespace)]
    else:
        names = [priority_class.name for priority_class in store.list_objects(PriorityClass, kind=ref.kind)]
    if not ref.name or ref.name in names or not _is_covered(store, ref):
        return None
    close_match = find_close_match(ref.name, names)
    message = join_sentences(
        f'The {parent.kind} "{parent.name}" names the {ref.kind} "{ref.name}", which does not exist, so the next',
        f"{'job' if parent.kind == 'CronJob' else 'pod'} that it makes will not start.",
        close_match and f'Was "{close_match}" meant?',
    )
    edit_command = build_kubectl_command("edit", parent.kind.lower(), parent.name, namespace=namespace)
    edit_remedy = Remedy(f"Correct the {parent.kind}.", edit_command)
    if is_queue:
        create_remedy = build_create_queue_remedy(store, namespace, ref.name)
    else:
        create_remedy = build_create_class_remedy(store, ref.kind, ref.name)
    remedies = (edit_remedy, create_remedy) if close_match else (create_remedy, edit_remedy)
    return Finding(code, message, parent, (ref,), tuple(filter(None, remedies)))


def _find_overcommitted_flavors(store: ObjectStore) -> Iterator[Finding]:
    """Yield a finding for each flavor whose total nominal quota exceeds what its nodes can allocate."""
    if store.get_coverage_gap("Node") or not store.list_objects(Node):
        return
    synthetic_resources = {
        output for transformation in store.config.transformations for output, _ in transformation.outputs
    }
    # Devices are in ResourceSlices, and not in a node's allocatable resources.
    synthetic_resources |= {mapping.resource for mapping in store.config.device_mappings}
    synthetic_resources |= get_extended_resource_classes(store).keys()
    for flavor in store.list_objects(ResourceFlavor):
        nodes = list_flavor_nodes(store, flavor)
        excess_texts = [
            f"{format_resource_amount(resource, quota)} where its nodes have {format_amount(resource, allocatable)}"
            for resource, (quota, allocatable) in find_quota_excess(store, flavor.name).items()
            if resource not in synthetic_resources
        ]
        if excess_texts:
            message = join_sentences(
                f'The quotas for the flavor "{flavor.name}" add up to {"; ".join(excess_texts)}.'
                if nodes
                else f'The flavor "{flavor.name}" has quota, but no node has its labels.',
                "Unless an autoscaler adds nodes, Kueue can admit jobs whose pods are then unschedulable.",
            )
            yield Finding(
                "quota-above-nodes",
                message,
                build_record_ref(flavor),
                remedies=(Remedy("Lower the quotas or add nodes."),),
            )


def find_idle_holders(holders: Iterable[JobDiagnosis]) -> Iterator[Finding]:
    """Yield a finding for each Workload that reserves quota but has no owner or no pods."""
    idle_holders = (holder for holder in holders if holder.orphan or holder.has_no_pods)
    for diagnosis in sorted(idle_holders, key=attrgetter("namespace", "name", "key")):
        problem = "has no job behind it" if diagnosis.orphan else "has no pods"
        message = (
            f'The {diagnosis.kind} "{diagnosis.name}" holds {format_resource_list(diagnosis.requests)} of the '
            "ClusterQueue "
            f'"{diagnosis.cluster_queue}", but {problem}.'
        )
        remedy = build_deactivate_remedy(diagnosis.namespace, diagnosis.workload, "Deactivate it to free the quota.")
        subject = build_ref(diagnosis.kind, diagnosis.name, diagnosis.namespace)
        queue = build_ref("ClusterQueue", diagnosis.cluster_queue)
        yield Finding("quota-held-idle", message, subject, (queue,), (remedy,))


def count_stalled_jobs(diagnoses: Iterable[JobDiagnosis]) -> tuple[StalledJobs, ...]:
    """Group the jobs that should have been admitted. A refusal shows a rule of Kueue's that the diagnosis lacks."""
    groups: dict[tuple[str, str, bool, str], list[Ref]] = defaultdict(list)
    for job in diagnoses:
        if job.stall in ("refused", "silent"):
            groups[job.cluster_queue, job.causes[0].code, job.stall == "refused", job.namespace].append(job.ref)
    return tuple(
        StalledJobs(queue, code, is_refused, len(refs), min(refs, key=lambda ref: (ref.name, ref.kind)))
        for (queue, code, is_refused, _), refs in sorted(groups.items())
    )

"""An elastic job that grows gets a new Workload slice, which Kueue charges only the difference from the old one."""

from msgspec.structs import replace

from kueueui.diagnosis.builder import DiagnosisBuilder
from kueueui.diagnosis.feasibility import WorkloadShape, check_feasibility
from kueueui.diagnosis.render.redaction import redact_other_namespaces
from kueueui.diagnosis.rules.queue_resolution import resolve_queue
from kueueui.diagnosis.state.owner_graph import SLICE_REPLACEMENT_KEY, is_finished, is_workload_slice
from kueueui.formatting import format_count, format_resource_list, join_sentences
from kueueui.records.base import find_condition
from kueueui.records.job_diagnosis import ScaleUp, WorkloadRequest
from kueueui.records.jobs import Workload
from kueueui.records.verdict import Note


def diagnose_scale_up(builder: DiagnosisBuilder, workload: Workload) -> None:
    """Set `scale_up` and add its note, if the job has pods that `workload`, which holds quota, does not admit."""
    if builder.evicting:
        return
    slices = (item for item in builder.owner_graph.list_workloads(builder.target) if is_workload_slice(item))
    pending = [item for item in slices if not (item.admission or is_finished(item))]
    if pending:
        _diagnose_pending_slice(builder, workload, max(pending, key=lambda item: (item.created_at, item.uid)))
    elif _awaits_checks_while_running(builder, workload):
        message = join_sentences(
            "It runs, and the pods that it has added wait.", *(item.message for item in builder.causes)
        )
        builder.notes.append(Note("scale-up-waiting", message))
        builder.causes = []


def _awaits_checks_while_running(builder: DiagnosisBuilder, workload: Workload) -> bool:
    """A slice replaces its predecessor as soon as it has quota, before its admission checks have passed."""
    if SLICE_REPLACEMENT_KEY not in workload.annotations or builder.get_true_condition("Admitted"):
        return False
    return any(pod.ready and not pod.terminating for pod in builder.owner_graph.list_pods(builder.target))


def _diagnose_pending_slice(builder: DiagnosisBuilder, running: Workload, pending: Workload) -> None:
    store, queue_name = builder.store, builder.cluster_queue
    running_counts = {pod_set.name: pod_set.count for pod_set in running.pod_sets}
    added_pod_sets = tuple(
        replace(pod_set, count=max(0, pod_set.count - running_counts.get(pod_set.name, 0)), min_count=None)
        for pod_set in pending.pod_sets
    )
    added_count = sum(pod_set.count for pod_set in added_pod_sets)
    growth = check_feasibility(store, queue_name, WorkloadShape(pending.namespace, added_pod_sets))
    total = check_feasibility(store, queue_name, WorkloadShape(pending.namespace, pending.pod_sets))
    resolution = resolve_queue(store, pending.namespace, pending.queue)
    reserved = find_condition(pending.conditions, "QuotaReserved")
    is_queued = pending.active and resolution and resolution.local_queue.stop_policy == "None"
    if growth.workload_request and is_queued:
        request = _pin_flavors(growth.workload_request, running)
        builder.scale_up = ScaleUp(
            pending.name, pending.uid, pending.created_at, added_count, growth.requests, request, bool(reserved)
        )
    causes = (*(resolution.causes if resolution else ()), *total.causes)
    blocking_cause = next((cause for cause in causes if cause.blocks), None)
    reported = redact_other_namespaces(reserved.message, pending.namespace) if reserved else ""
    message = join_sentences(
        f"It has quota for {format_count(sum(running_counts.values()), 'pod')}, and waits for {added_count:,} more",
        f"({format_resource_list(growth.requests) or 'no quota'}).",
        not pending.active and f'Their Workload "{pending.name}" is deactivated.',
        blocking_cause and f"Those will not start until someone acts. {blocking_cause.message}",
        reported and not blocking_cause and f"Kueue says: {reported}",
    )
    builder.notes.append(Note("scale-up-waiting", message))


def _pin_flavors(request: WorkloadRequest, running: Workload) -> WorkloadRequest:
    """A slice must keep the flavors of the one that it replaces."""
    assignments = running.admission.assignments if running.admission else ()
    flavors = {(item.pod_set, resource): flavor for item in assignments for (flavor, resource), _ in item.usage}
    groups = []
    for group in request.groups:
        assigned = {flavors.get((group.pod_set, resource)) for resource, _ in group.requests} - {None}
        groups.append(replace(group, flavors=tuple(name for name in group.flavors if name in assigned or not assigned)))
    return replace(request, groups=tuple(groups))

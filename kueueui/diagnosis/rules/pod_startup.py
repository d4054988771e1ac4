"""Follows a job from its admission until its pods run. Each step that is normal for a while has a timeout."""

from collections.abc import Iterator, Sequence

from kueueui.diagnosis.builder import DiagnosisBuilder
from kueueui.diagnosis.cause_factories import (
    build_cause,
    build_describe_pod_remedy,
    build_describe_remedy,
    build_kueue_log_remedy,
    build_record_ref,
    build_touch_remedy,
    build_unknown_cause,
)
from kueueui.diagnosis.coverage import build_read_remedy
from kueueui.diagnosis.rules.containers import check_containers, check_failed_pods
from kueueui.diagnosis.rules.pod_creation import check_pod_creation, check_spec_rejection
from kueueui.diagnosis.rules.timeouts import GATE_TIMEOUT_SECONDS
from kueueui.diagnosis.rules.transient_waits import KUEUE_RESPONSE_SECONDS
from kueueui.diagnosis.rules.unready_nodes import check_unready_nodes, find_unready_node
from kueueui.diagnosis.rules.unschedulable_pods import check_unscheduled_pods
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.owner_graph import ADMISSION_GATE, DiagnosisTarget, has_ended
from kueueui.formatting import format_list, format_quoted_list, format_timestamp, join_sentences
from kueueui.records.base import KUEUE_PREFIX, Timestamp
from kueueui.records.pods import Pod
from kueueui.records.verdict import Cause

_START_GATES = frozenset({ADMISSION_GATE, KUEUE_PREFIX + "topology"})
_POD_CREATION_TIMEOUT_SECONDS = 300
_POD_REPLACEMENT_TIMEOUT_SECONDS = 660  # the Job controller's backoff is at most 10 minutes
_SCHEDULING_TIMEOUT_SECONDS = 300
_CONTAINER_START_TIMEOUT_SECONDS = 1200  # allows for pulling a large image


def check_pod_startup(builder: DiagnosisBuilder, pods: Sequence[Pod], started_at: Timestamp) -> list[Cause]:
    """Return the causes that delay or block the job's `pods`, or an empty list if the job is running normally."""
    store, target, job = builder.store, builder.target, builder.target.job
    active_pods = [pod for pod in pods if not has_ended(pod) and not pod.terminating]
    is_ready = bool(builder.get_true_condition("PodsReady") or (job and job.ready_pods))
    has_started = is_ready or any(pod.phase in ("Running", "Succeeded") for pod in pods)
    if builder.workload and (cause := _check_started_by_kueue(builder, active_pods, started_at, has_started)):
        return [cause]
    causes = list(_check_active_pods(builder, active_pods, pods, started_at))
    failed_pods = [
        pod for pod in pods if pod.phase == "Failed" and max(pod.created_at, pod.finished_at or 0) >= started_at
    ]
    if failed_pods and not causes and not any(pod.phase == "Succeeded" for pod in pods):
        causes += filter(None, [check_failed_pods(builder, failed_pods, active_pods)])
    is_idle = not active_pods and not has_started
    missing_count = sum(pod_set.count for pod_set in builder.pod_sets) - len(active_pods)
    if job and is_idle and (cause := check_spec_rejection(target, job, builder.owner_graph.list_events(target))):
        causes.append(cause)
    elif job and missing_count > 0:
        last_progress_at = max([started_at, *(pod.created_at for pod in pods)])
        causes += check_pod_creation(builder, last_progress_at, missing_count, is_idle)
    is_scaled_to_zero = builder.pod_sets and not any(pod_set.count for pod_set in builder.pod_sets)
    if causes or has_started or is_scaled_to_zero:
        return causes
    if active_pods:
        message = "The job has its quota, and its pods are being placed on nodes and started."
        return [build_cause("pods-starting", "nobody", "its pods are starting", message)]
    if failed_pods:
        return [_build_replacement_cause(store, target, failed_pods)]
    return [_build_no_pods_cause(store, target, started_at)]


def _check_started_by_kueue(
    builder: DiagnosisBuilder, pods: Sequence[Pod], admitted_at: Timestamp, has_started: bool
) -> Cause | None:
    """Return a cause if Kueue has admitted the job, but has not unsuspended it or ungated its `pods`."""
    store, target, job = builder.store, builder.target, builder.target.job
    gated_pods = [pod for pod in pods if not _START_GATES.isdisjoint(pod.spec.gates)]
    if job and job.suspended and not has_started:
        problem, since = "is still suspended", admitted_at
    elif gated_pods:
        gates = sorted(_START_GATES.intersection(gated_pods[0].spec.gates))
        problem = f"has pods that still carry the scheduling gate {format_quoted_list(gates)}"
        since = max(admitted_at, min(pod.created_at for pod in gated_pods))
    else:
        return None
    is_explained = store.kueue_down_since or builder.causes
    if is_explained or not store.dependencies.has_passed(since + KUEUE_RESPONSE_SECONDS):
        return None
    if job and (cause := check_spec_rejection(target, job, builder.owner_graph.list_events(target))):
        return cause
    message = (
        f"Kueue admitted the job at {format_timestamp(admitted_at)}, but it {problem}, and holds its quota meanwhile. "
        "Most often an admission policy or webhook refuses Kueue's update. Only Kueue's log has the error."
    )
    remedies = [
        build_kueue_log_remedy(store.config.namespace),
        build_touch_remedy(target, "Once that error is fixed, make Kueue try again now."),
    ]
    headline = "Kueue has admitted it, but has not been able to start it"
    return build_cause("admitted-not-started", "admin", headline, message, map(build_record_ref, gated_pods), remedies)


def _check_active_pods(
    builder: DiagnosisBuilder, pods: Sequence[Pod], all_pods: Sequence[Pod], started_at: Timestamp
) -> Iterator[Cause]:
    unscheduled_pods = [pod for pod in pods if not pod.node and not pod.spec.gates and pod.phase == "Pending"]
    scheduling_cause = check_unscheduled_pods(builder, unscheduled_pods, all_pods)
    reachable_pods = [pod for pod in pods if not find_unready_node(builder.store, pod)]  # others have a stale status
    causes = [*filter(None, [scheduling_cause]), *check_containers(builder, reachable_pods)]
    if (node_cause := check_unready_nodes(builder, all_pods)) and all(item.code != node_cause.code for item in causes):
        causes.append(node_cause)
    yield from causes
    for pod in () if causes else pods:
        if (
            pod.phase == "Pending"
            and not pod.spec.gates
            and (cause := _check_pod_overdue(builder.store, pod, started_at))
        ):
            yield cause
            break
    yield from _check_foreign_gates(builder, pods, started_at)


def _check_foreign_gates(builder: DiagnosisBuilder, pods: Sequence[Pod], started_at: Timestamp) -> Iterator[Cause]:
    gated = [(pod, gate) for pod in pods for gate in pod.spec.gates if not gate.startswith(KUEUE_PREFIX)]
    if not gated:
        return
    gates = format_quoted_list(sorted({gate for _, gate in gated}))
    yield build_cause(
        "pods-gated",
        "nobody",
        f"its pods are held by the scheduling gate {gates}",
        f"The job has its quota, but its pods carry the scheduling gate {gates}, "
        "which is not Kueue's. They get a node once the controller that owns the gate removes it.",
        remedies=[build_describe_remedy(builder.target, "If this lasts, find out which controller owns the gate.")],
    )
    since = max(started_at, min(pod.created_at for pod, _ in gated))
    if builder.store.dependencies.has_passed(since + GATE_TIMEOUT_SECONDS):
        yield build_unknown_cause(
            f"the scheduling gate {gates} has held its pods for over an hour",
            f"Its pods have been gated since {format_timestamp(since)}, while the job holds its quota.",
            "An admin should check the controller that owns the gate.",
        )


def _check_pod_overdue(store: ObjectStore, pod: Pod, started_at: Timestamp) -> Cause | None:
    """Return a cause if `pod`, for which nothing reports an error, has been Pending for too long."""
    since = max(started_at, pod.started_at or pod.created_at)
    timeout = _CONTAINER_START_TIMEOUT_SECONDS if pod.node else _SCHEDULING_TIMEOUT_SECONDS
    if not store.dependencies.has_passed(since + timeout):
        return None
    if not pod.node:
        headline, state = "no scheduler has looked at its pods", "has had no answer from a scheduler"
        advice = "An admin should check that the scheduler in its schedulerName is running."
    elif pod.running_init_container:
        headline, state = "its pods are still initializing", "has been initializing"
        advice = f'Its submitter should read the log of the init container "{pod.running_init_container}".'
    else:
        headline, state = "its containers have not started", f'has been waiting for its containers on "{pod.node}"'
        advice = "An admin should look for a slow image pull, a volume that does not mount, or a faulty node."
    reasons = dict.fromkeys(container.reason for container in pod.waiting_containers if container.reason)
    evidence = join_sentences(
        f'The job has its quota, but the pod "{pod.name}" {state} since {format_timestamp(since)}.',
        bool(reasons) and f"The node reports {format_quoted_list(reasons)}.",
    )
    remedies = [build_describe_pod_remedy(pod, "Look at the pod's events.")]
    return build_unknown_cause(headline, evidence, advice, remedies, [build_record_ref(pod)])


def _build_replacement_cause(store: ObjectStore, target: DiagnosisTarget, failed_pods: Sequence[Pod]) -> Cause:
    failed_at = max(pod.finished_at or pod.created_at for pod in failed_pods)
    if store.dependencies.has_passed(failed_at + _POD_REPLACEMENT_TIMEOUT_SECONDS):
        evidence = f"The job's last pod failed at {format_timestamp(failed_at)}, and has not been replaced."
        remedies = [build_describe_remedy(target, "Look at the job's events.")]
        return build_unknown_cause("its failed pods are not replaced", evidence, "Its submitter should look.", remedies)
    reasons = {failure.reason for pod in failed_pods for failure in pod.failures} | {pod.reason for pod in failed_pods}
    detail = f" ({format_list(sorted(reasons - {''}))})" if any(reasons) else ""
    message = f"The job has its quota, but its pods have failed{detail}. Its controller makes new ones after a pause."
    remedy = build_describe_remedy(target, "If this repeats, look at why they fail.")
    return build_cause("pods-starting", "nobody", "its pods failed and will be made again", message, remedies=[remedy])


def _build_no_pods_cause(store: ObjectStore, target: DiagnosisTarget, started_at: Timestamp) -> Cause:
    if coverage_gap := store.get_coverage_gap("Pod"):
        message = join_sentences(
            "The job has its quota, and nothing says that its pods are ready.",
            f"What they are doing is not known, since Pods could not be read ({coverage_gap}).",
        )
        remedies = [build_read_remedy(store, ["Pod"]), build_describe_remedy(target, "Look at the job.")]
        return build_cause(
            "unknown", "nobody", "it was admitted, but its pods could not be read", message, (), remedies
        )
    if store.dependencies.has_passed(started_at + _POD_CREATION_TIMEOUT_SECONDS):
        return build_unknown_cause(
            "it was admitted but has made no pods",
            f"The job got its quota at {format_timestamp(started_at)} but has no pods, "
            "and no event says that any were refused.",
            f"An admin should check the controller that runs each {target.ref.kind}, which may be down.",
            [build_describe_remedy(target, "Look at the job's events.")],
        )
    message = "The job has its quota, and its pods are about to be created."
    return build_cause("pods-starting", "nobody", "its pods are about to be created", message)

"""Timeouts for the waits that another controller should end. Past its timeout, a wait gets an `unknown` cause too."""

from collections.abc import Sequence

from kueueui.diagnosis.cause_factories import (
    build_describe_pod_remedy,
    build_describe_remedy,
    build_record_ref,
    build_ref,
    build_unknown_cause,
)
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.owner_graph import DiagnosisTarget, has_ended
from kueueui.formatting import format_count, format_timestamp, join_sentences
from kueueui.records.base import Condition, find_condition
from kueueui.records.jobs import Workload
from kueueui.records.pods import Pod
from kueueui.records.verdict import Cause

GATE_TIMEOUT_SECONDS = 3600
EVICTION_TIMEOUT_SECONDS = 600
_SILENT_CHECK_TIMEOUT_SECONDS = 1800
_REPORTING_CHECK_TIMEOUT_SECONDS = 24 * 3600  # a cloud can queue a request for nodes for many hours
_CONTROLLER_TIMEOUT_SECONDS = 600


def check_gate_overdue(store: ObjectStore, target: DiagnosisTarget, workload: Workload) -> Cause | None:
    reserved = find_condition(workload.conditions, "QuotaReserved")
    gated_at = reserved.transitioned_at if reserved else workload.created_at
    if not store.dependencies.has_passed(gated_at + GATE_TIMEOUT_SECONDS):
        return None
    return build_unknown_cause(
        "another controller has held it out of the queue for over an hour",
        f"The job has been held out of the queue since {format_timestamp(gated_at)}.",
        "An admin should check the controller that holds it.",
        [build_describe_remedy(target, "Look at the job's events.")],
    )


def check_admission_checks_overdue(store: ObjectStore, workload: Workload) -> Cause | None:
    """Return a cause if a check has stayed Pending for too long, or is still Retry after its delay."""
    reserved = find_condition(workload.conditions, "QuotaReserved")
    for state in workload.checks:
        since = max(state.transitioned_at, reserved.transitioned_at if reserved else 0)
        if state.state == "Retry":
            deadline = max(since + (state.retry_after_seconds or 0), workload.requeue_at or 0)
            deadline += _CONTROLLER_TIMEOUT_SECONDS
        elif state.state == "Pending" and workload.admission:
            deadline = since + (_REPORTING_CHECK_TIMEOUT_SECONDS if state.message else _SILENT_CHECK_TIMEOUT_SECONDS)
        else:
            continue
        if store.dependencies.has_passed(deadline):
            return build_unknown_cause(
                f'the check "{state.name}" is overdue',
                f'The check "{state.name}" has been in the state {state.state} since {format_timestamp(since)}.',
                "An admin should check its controller.",
                objects=[build_ref("AdmissionCheck", state.name)],
            )
    return None


def check_eviction_overdue(store: ObjectStore, evicted: Condition, pods: Sequence[Pod]) -> Cause | None:
    """Return a cause if an evicted job has kept its quota for longer than pods normally take to stop."""
    if not store.dependencies.has_passed(evicted.transitioned_at + EVICTION_TIMEOUT_SECONDS):
        return None
    active_pods = [pod for pod in pods if not has_ended(pod)]
    evidence = join_sentences(
        f"Kueue evicted the job at {format_timestamp(evicted.transitioned_at)}, and it still holds its quota.",
        bool(active_pods) and f"It still has {format_count(len(active_pods), 'pod')}.",
    )
    advice = "An admin should look for a long grace period, a finalizer, a lost node or a stopped operator."
    remedies = [build_describe_pod_remedy(pod, "Look at a pod that has not stopped.") for pod in active_pods[:1]]
    objects = map(build_record_ref, active_pods)
    return build_unknown_cause("its eviction has not completed", evidence, advice, remedies, objects)


def check_replacement_overdue(store: ObjectStore, target: DiagnosisTarget, missing_pods: Cause) -> Cause | None:
    """Return a cause if the controller that should replace a pod group's `missing_pods` has not done so."""
    condition = find_condition(target.workload.conditions, "WaitingForReplacementPods") if target.workload else None
    if missing_pods.blocks or not condition:
        return None
    if not store.dependencies.has_passed(condition.transitioned_at + _CONTROLLER_TIMEOUT_SECONDS):
        return None
    evidence = f"The group has lacked pods since {format_timestamp(condition.transitioned_at)}."
    advice = "Its submitter should look at the events of the pods' controller."
    return build_unknown_cause("its controller has not replaced its pods", evidence, advice)

"""Rules for Workloads that are deactivated, or that Kueue finished because the job failed to start."""

import re

from kueueui.diagnosis.cause_factories import build_cause, build_describe_remedy, build_record_ref, build_ref
from kueueui.diagnosis.reactivation import build_reactivation_patches, get_deactivation_reason
from kueueui.diagnosis.render.kubectl import WORKLOAD_RESOURCE, build_patch_command, join_commands
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.owner_graph import DiagnosisTarget
from kueueui.formatting import format_duration, format_quoted_list, join_sentences
from kueueui.records.base import Condition, find_condition
from kueueui.records.jobs import Workload
from kueueui.records.verdict import Action, Cause, Remedy


def _build_reactivate_remedy(workload: Workload, by_kueue: bool) -> Remedy:
    commands = (
        build_patch_command(WORKLOAD_RESOURCE, workload.name, patch, workload.namespace, is_status_patch)
        for patch, is_status_patch in build_reactivation_patches(workload)
    )
    text = "Reactivate it. Setting spec.active alone is not enough, and the other steps take an admin's rights."
    action = Action("reactivate", {"namespace": workload.namespace, "workload": workload.name})
    return Remedy(text if by_kueue else "Reactivate it.", join_commands(commands), action)


def _find_rejecting_checks(workload: Workload, message: str) -> list[str]:
    """Return the names of the checks that rejected `workload`, or else of those that `message` mentions."""
    names = [check.name for check in workload.checks if "Rejected" in (check.state, check.message.rpartition(" ")[2])]
    return names or [check.name for check in workload.checks if check.name in message]


def _has_overwritten_rejection(workload: Workload) -> bool:
    """When Kueue 0.10 starts, it admits inactive Workloads and evicts them again, with no underlying reason."""
    requeued, evicted = (find_condition(workload.conditions, type_) for type_ in ("Requeued", "Evicted"))
    if not (requeued and evicted) or requeued.status or requeued.transitioned_at >= evicted.transitioned_at:
        return False
    return any(check.message.endswith("Previously: Rejected") for check in workload.checks)


def check_deactivation(store: ObjectStore, workload: Workload) -> Cause | None:
    """Return a cause if `workload` is deactivated, about to be deactivated, or only partly reactivated."""
    reason, reported_message = get_deactivation_reason(workload)
    is_rejected = any(check_state.state == "Rejected" for check_state in workload.checks)
    deactivation_target = find_condition(workload.conditions, "DeactivationTarget")
    reactivate_remedies = (
        [_build_reactivate_remedy(workload, by_kueue=bool(reason))] if reason or not workload.active else []
    )
    if workload.active and not is_rejected and not (deactivation_target and deactivation_target.status):
        requeued = find_condition(workload.conditions, "Requeued")
        if not (reason and requeued and requeued.status is False):
            return None
        message = (
            "Kueue deactivated the job, and someone has since set spec.active back to true. That is not enough: its "
            f"Requeued condition is still False, so Kueue never looks at it. Kueue's reason was: {reported_message}"
        )
        return build_cause(
            "reactivation-stalled",
            "admin",
            "it was only partly reactivated",
            message,
            [build_record_ref(workload)],
            reactivate_remedies,
        )
    retention_warning = store.config.deletes_deactivated_jobs and "Kueue is set up to delete such jobs after a while."
    if not reason and _has_overwritten_rejection(workload):
        reason, reported_message = "AdmissionCheck", ""
    if reason == "AdmissionCheck" or is_rejected:
        check_names = _find_rejecting_checks(workload, reported_message)
        check_text = f"the check {format_quoted_list(check_names)}" if check_names else "an admission check"
        reported_message = (
            next((check_state.message for check_state in workload.checks if check_state.state == "Rejected"), "")
            or reported_message
        )
        rejection_reason = match[1] if (match := re.search(r'" \((.*)\)$', reported_message)) else reported_message
        message = join_sentences(
            f"Kueue deactivated the job because {check_text} rejected it.",
            rejection_reason and f"The reason given: {rejection_reason.rstrip('.')}.",
            retention_warning,
        )
        prerequisite = Remedy("Fix what the check objected to, or it will reject the job again.")
        objects = [build_ref("AdmissionCheck", name) for name in check_names]
        return build_cause(
            "admission-check-rejected",
            "admin",
            f"{check_text} rejected it",
            message,
            objects,
            [prerequisite, *reactivate_remedies],
        )
    if reason == "RequeuingLimitExceeded":
        policy = store.config.pods_ready
        message = join_sentences(
            "Kueue started the job several times, and each time its pods were not all running within",
            f"{format_duration(policy.timeout_seconds)}." if policy else "the time allowed.",
            "It has no retries left, so Kueue deactivated it.",
            retention_warning,
        )
        prerequisite = Remedy("Find why the pods did not start (its events tell), or the same will happen again.")
        headline = "its pods never became ready, and it has no retries left"
        return build_cause(
            "requeue-limit-exceeded",
            "admin",
            headline,
            message,
            [build_record_ref(workload)],
            [prerequisite, *reactivate_remedies],
        )
    if reason == "MaximumExecutionTimeExceeded":
        limit_text = f" of {format_duration(workload.max_execution_seconds)}" if workload.max_execution_seconds else ""
        message = join_sentences(
            f"The job used up its time limit{limit_text}, so Kueue evicted and deactivated it.", retention_warning
        )
        resubmit = Remedy("Submit it again with a larger kueue.x-k8s.io/max-exec-time-seconds label.")
        headline = f"it ran past its time limit{limit_text}"
        return build_cause(
            "execution-time-exceeded",
            "submitter",
            headline,
            message,
            [build_record_ref(workload)],
            [resubmit, *reactivate_remedies],
        )
    message = (
        f"Kueue deactivated the job ({reason}): {reported_message}"
        if reason
        else "Someone deactivated the job by setting spec.active to false on its Workload. It is in no queue now."
    )
    return build_cause(
        "deactivated", "admin", "it has been deactivated", message, [build_record_ref(workload)], reactivate_remedies
    )


def build_failed_to_start_cause(target: DiagnosisTarget, finished: Condition) -> Cause:
    return build_cause(
        "failed-to-start",
        "submitter",
        "Kueue could not start it and has given up",
        f"Kueue could not start the job and will not try again ({finished.reason}). It says: {finished.message}",
        remedies=[build_describe_remedy(target, "Correct what Kueue names, then delete the job and submit it again.")],
    )

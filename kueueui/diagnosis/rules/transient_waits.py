"""Rules for temporary waits: admission gates, requeue backoff, admission checks, evictions and Kueue downtime."""

import re
from collections.abc import Iterator

from kueueui.diagnosis.cause_factories import (
    build_cause,
    build_kueue_log_remedy,
    build_ref,
    build_touch_remedy,
    build_unknown_cause,
    quote_message,
)
from kueueui.diagnosis.render.kubectl import WORKLOAD_RESOURCE, build_kubectl_command
from kueueui.diagnosis.rules.workload_creation import NAMESPACE_NAME_LABEL
from kueueui.diagnosis.state.object_store import ASSUMED_CONFIG, ObjectStore, memoize_rule
from kueueui.diagnosis.state.owner_graph import DiagnosisTarget
from kueueui.formatting import format_count, format_duration, format_quoted_list, format_timestamp, join_sentences
from kueueui.records.base import KUEUE_PREFIX, Condition, find_condition
from kueueui.records.cluster_config import PriorityClass
from kueueui.records.jobs import AdmissionCheckState, Workload
from kueueui.records.queues import PROVISIONING_CONTROLLER, AdmissionCheck
from kueueui.records.verdict import Cause, Remedy
from kueueui.scheduler.releases import Feature

GATED_BY_ANNOTATION = KUEUE_PREFIX + "admission-gated-by"
# Kueue normally reacts to a change within a second or two.
KUEUE_RESPONSE_SECONDS = 60
# Allows for a backlog or a restart, where Kueue has not said that it refuses the job.
KUEUE_SILENCE_TIMEOUT_SECONDS = 300
# The cap of controller-runtime's exponential backoff for a failed reconcile.
MAX_RECONCILE_BACKOFF_SECONDS = 1000
# Captures each name and message of: Evicted due to AdmissionChecks in Retry state: "a" (message); "b"
_RETRY_REPORT_PATTERN = re.compile(r'(?:in Retry state:|;) "([\w.-]+)"(?: \((.*?)\))?(?=; "|$)')


def check_admission_gate(store: ObjectStore, target: DiagnosisTarget) -> Cause | None:
    record = target.workload or target.record
    gates = getattr(record, "annotations", {}).get(GATED_BY_ANNOTATION)
    if not gates or not store.has_feature(Feature.ADMISSION_GATED_BY):
        return None
    controllers = format_quoted_list(gates.split(","))
    command = build_kubectl_command(
        "annotate", *target.annotated_object, options=[f"{GATED_BY_ANNOTATION}-"], namespace=record.namespace
    )
    return build_cause(
        "admission-gated",
        "nobody",
        f"{controllers} is holding it back",
        f"The controller {controllers} is holding the job out of the queue (the annotation {GATED_BY_ANNOTATION}). "
        "It joins the queue when that controller removes the annotation.",
        remedies=[Remedy("Only if that controller is gone for good, remove the gate.", command)],
    )


def check_on_hold(workload: Workload) -> Cause | None:
    reserved = find_condition(workload.conditions, "QuotaReserved")
    if not reserved or reserved.reason != "OnHold":
        return None
    message = f"The job's own controller has taken it out of the queue for now. Kueue says: {reserved.message}"
    return build_cause("admission-gated", "nobody", "its own controller is holding it back", message)


def format_remaining_retries(store: ObjectStore, workload: Workload) -> str:
    """Describe how many waitForPodsReady requeues remain, or return "" if there is no limit."""
    policy = store.config.pods_ready
    if not policy or policy.retry_limit is None:
        return ""
    remaining_count = max(0, policy.retry_limit - workload.requeue_count)
    if not remaining_count:
        return "If that happens again, Kueue deactivates it."
    return f"It can be retried {format_count(remaining_count, 'more time')} before Kueue deactivates it."


def _parse_retry_messages(workload: Workload, evicted: Condition) -> dict[str, str]:
    """Return the message of each check that caused the eviction, which has since reset all checks to Pending."""
    if reports := _RETRY_REPORT_PATTERN.findall(evicted.message):
        return dict(reports)
    reset_checks = [check for check in workload.checks if check.message.endswith("Previously: Retry")]
    return {check.name: check.message for check in reset_checks or workload.checks}


def check_requeue_backoff(store: ObjectStore, workload: Workload) -> Cause | None:
    """Return a cause while `workload` is in backoff after an admission check's Retry or a PodsReady timeout."""
    retrying_checks = [check for check in workload.checks if check.state == "Retry"]
    requeue_at = workload.requeue_at
    if not retrying_checks and (requeue_at is None or store.dependencies.has_passed(requeue_at)):
        return None
    time_text = f"at {format_timestamp(requeue_at)}" if requeue_at else "shortly"
    evicted = find_condition(workload.conditions, "Evicted")
    if retrying_checks or (evicted and evicted.reason == "AdmissionCheck"):
        messages_by_check = {check.name: check.message for check in retrying_checks}
        if not messages_by_check and evicted:
            messages_by_check = _parse_retry_messages(workload, evicted)
        check_messages = "; ".join(filter(None, messages_by_check.values()))
        explanation = join_sentences(
            f"The check {format_quoted_list(messages_by_check)} asked Kueue to try again later.",
            check_messages and f"It says: {check_messages.rstrip('.')}.",
        )
        objects = [build_ref("AdmissionCheck", name) for name in messages_by_check]
        headline = "a check asked to try again later"
    else:
        policy, attempt_count = store.config.pods_ready, max(1, workload.requeue_count)
        explanation = join_sentences(
            f"The job was started{f' {attempt_count} times' if attempt_count > 1 else ''}, "
            "but its pods were not all running within",
            f"{format_duration(policy.timeout_seconds) if policy else 'the time allowed'}, so Kueue evicted it.",
            format_remaining_retries(store, workload),
        )
        objects, headline = [], "its pods were not ready in time"
    message = f"{explanation} It goes back in the queue {time_text}."
    return build_cause(
        "requeue-backoff", "nobody", f"{headline}, and Kueue will retry it {time_text}", message, objects
    )


def find_pending_checks(store: ObjectStore, workload: Workload) -> Iterator[Cause]:
    for state in workload.checks:
        if state.state not in ("Ready", "Retry", "Rejected"):
            yield _build_pending_check_cause(store.get_object(AdmissionCheck, state.name), state, workload)


def _build_pending_check_cause(check: AdmissionCheck | None, state: AdmissionCheckState, workload: Workload) -> Cause:
    controller = check.controller if check else ""
    if controller == PROVISIONING_CONTROLLER and state.message.startswith("Error creating "):
        return _build_provisioning_error_cause(state, workload)
    if controller == PROVISIONING_CONTROLLER:
        headline = "new nodes are being provisioned for it"
        detail = f'the check "{state.name}" is waiting for the autoscaler to provide nodes'
    else:
        headline, detail = f'the check "{state.name}" has not answered', f'it must pass the check "{state.name}" first'
    message = join_sentences(
        f"The job has its quota, but {detail}.", state.message and f"The check says: {state.message}"
    )
    return build_cause(
        "admission-check-pending", "nobody", headline, message, [build_ref("AdmissionCheck", state.name)]
    )


def _build_provisioning_error_cause(state: AdmissionCheckState, workload: Workload) -> Cause:
    """Kueue leaves the check Pending when the API server refuses its ProvisioningRequest or PodTemplate."""
    message = join_sentences(
        "The job has its quota, but no node is coming, because Kueue could not create its request for nodes.",
        quote_message(f'The check "{state.name}"', state.message),
    )
    command = build_kubectl_command("describe", WORKLOAD_RESOURCE, workload.name, namespace=workload.namespace)
    remedy = Remedy("Fix what refuses the request, such as a webhook or a ResourceQuota. Kueue keeps trying.", command)
    objects = [build_ref("AdmissionCheck", state.name)]
    headline = "its request for nodes could not be created"
    return build_cause("admission-check-pending", "admin", headline, message, objects, [remedy])


def build_admission_wait_cause(store: ObjectStore, workload: Workload) -> Cause:
    """Build the cause for a Workload that has quota and has passed its checks, but is not admitted."""
    times = [item.transitioned_at for item in workload.checks] + [item.transitioned_at for item in workload.conditions]
    ready_at = max(times, default=workload.created_at)
    if not store.dependencies.has_passed(ready_at + KUEUE_SILENCE_TIMEOUT_SECONDS):
        message = "The job has its quota and has passed its checks. Kueue has yet to admit it."
        return build_cause("awaiting-kueue", "nobody", "Kueue is about to admit it", message)
    admitted = find_condition(workload.conditions, "Admitted")
    evidence = join_sentences(
        f"The job has had its quota and passed its checks since {format_timestamp(ready_at)}, and is not admitted.",
        admitted and quote_message("Kueue", admitted.message),
    )
    remedies = [build_kueue_log_remedy(store.config.namespace)]
    return build_unknown_cause("Kueue has not admitted it", evidence, "An admin should look.", remedies)


def build_eviction_cause(evicted: Condition) -> Cause:
    requeue_text = "It releases its quota once its pods have stopped, and then waits in the queue again."
    if evicted.reason == "Preempted":
        message = f"The job is being preempted. {requeue_text}"
        return build_cause("preemption-in-progress", "nobody", "it is being preempted", message)
    message = f"Kueue is evicting the job ({evicted.reason}): {evicted.message.rstrip('.')}. {requeue_text}"
    return build_cause("requeue-backoff", "nobody", "Kueue is evicting it and will queue it again", message)


@memoize_rule
def check_kueue_running(store: ObjectStore) -> Cause | None:
    """Return a cause if Kueue has stopped renewing its leader election Lease."""
    if (down_since := store.kueue_down_since) is None:
        return None
    config = store.config
    return build_cause(
        "kueue-not-running",
        "admin",
        "Kueue itself is not running",
        "Kueue, which starts the jobs in every queue, "
        f"last renewed its Lease at {format_timestamp(down_since)}. "
        "No job will start until it is back.",
        [build_ref("Lease", config.lease_name, config.namespace)],
        [
            Remedy(
                "See why Kueue's pods are not running.",
                build_kubectl_command("get", "pods", namespace=config.namespace),
            )
        ],
    )


def _describe_unread_input(store: ObjectStore, target: DiagnosisTarget) -> str:
    """Return a sentence if an object that decides whether Kueue manages the job was not read, or else ""."""
    if store.config is ASSUMED_CONFIG:
        return "Kueue's configuration was not read."
    has_label_selector = any(item.key != NAMESPACE_NAME_LABEL for item in store.config.namespace_selector or ())
    if has_label_selector and (gap := store.get_coverage_gap("Namespace", target.record.namespace)):
        return f"Kueue manages only namespaces with certain labels, and Namespaces could not be read ({gap})."
    return ""


def check_workload_overdue(
    store: ObjectStore, target: DiagnosisTarget, priority_class: PriorityClass | None
) -> Cause | None:
    """Return a cause if the Workload's creation is overdue, for a job with no Workload and no blocking cause.

    `priority_class` is the class that the job names. If it is newer than the job, Kueue may still be in backoff.
    """
    created_at = target.record.created_at
    retry_deadline = (priority_class.created_at if priority_class else 0) + MAX_RECONCILE_BACKOFF_SECONDS
    touch_remedy = build_touch_remedy(target, "Make Kueue retry the job now.")
    if (
        priority_class
        and priority_class.created_at > created_at
        and not store.dependencies.has_passed(retry_deadline + KUEUE_RESPONSE_SECONDS)
    ):
        message = (
            f'The {priority_class.kind} "{priority_class.name}" exists now, but Kueue does not notice new classes. '
            f"It retries the job at growing intervals, and will have done so by {format_timestamp(retry_deadline)}."
        )
        headline = "its priority class now exists, and Kueue has not retried it yet"
        return build_cause("awaiting-kueue", "nobody", headline, message, remedies=[touch_remedy])
    if not store.dependencies.has_passed(created_at + KUEUE_RESPONSE_SECONDS):
        return None
    remedies = [touch_remedy, build_kueue_log_remedy(store.config.namespace)]
    if unread_input := _describe_unread_input(store, target):
        evidence = f"Kueue has not queued the job, which normally takes seconds. {unread_input}"
        advice = f"An admin should check that Kueue manages each {target.ref.kind} of this namespace."
        return build_unknown_cause("Kueue has not queued it, and may not manage it", evidence, advice, remedies)
    changed_at = max(created_at, store.config.created_at)  # Kueue reconciles every job when it restarts
    if store.dependencies.has_passed(changed_at + MAX_RECONCILE_BACKOFF_SECONDS + KUEUE_RESPONSE_SECONDS):
        evidence = (
            f"Kueue has made no Workload for the job since {format_timestamp(created_at)}, which normally takes "
            "seconds. Nothing is wrong with its labels, its class or its queue."
        )
        return build_unknown_cause("Kueue has not queued it", evidence, "An admin should look.", remedies)
    headline = "Kueue has not put it in a queue, though nothing is in the way"
    message = join_sentences(
        "Kueue has not queued the job, which normally takes seconds.",
        "Nothing is wrong with its labels, its class or its queue.",
        "After a recent fix, Kueue can take 17 minutes to retry.",
    )
    return build_cause("awaiting-kueue", "nobody", headline, message, remedies=remedies)

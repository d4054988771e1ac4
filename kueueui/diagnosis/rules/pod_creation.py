"""Rules for a started job whose pods are not created: the API server refuses them, or its operator refuses its spec."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from kueueui.diagnosis.builder import DiagnosisBuilder
from kueueui.diagnosis.cause_factories import (
    build_cause,
    build_describe_remedy,
    build_ref,
    build_resubmit_remedy,
    build_touch_remedy,
    quote_message,
)
from kueueui.diagnosis.feasibility import get_created_pod_spec
from kueueui.diagnosis.render.kubectl import build_create_command
from kueueui.diagnosis.rules.priority import Priority, check_pod_classes, check_workload_class
from kueueui.diagnosis.rules.resource_quotas import check_resource_quotas, check_total_usage
from kueueui.diagnosis.state.event_reasons import POD_CREATION_FAILURE_REASONS, SPEC_REJECTION_REASONS
from kueueui.diagnosis.state.owner_graph import DiagnosisTarget, OwnerGraph
from kueueui.formatting import join_sentences
from kueueui.records.base import Timestamp
from kueueui.records.cluster_config import ResourceQuota
from kueueui.records.jobs import Event, Job
from kueueui.records.verdict import Cause, Remedy, Who

_QUOTA_NAME = re.compile(r"(?:exceeded|failed) quota: ([-.a-z0-9]+)")
# An operator also creates Jobs, Services and so on, whose quota usage is not computed here.
_OTHER_OBJECT_REQUEST = re.compile(
    r"requested: \S*(count/(?!pods=)|services|secrets|configmaps|persistentvolumeclaims|requests\.storage)"
)
_MISSING_OBJECT = re.compile(r'(serviceaccount|RuntimeClass) "([-.a-z0-9]+)" not found')


def check_spec_rejection(target: DiagnosisTarget, job: Job, events: Sequence[Event]) -> Cause | None:
    """Return a cause if the status or the `events` of a job without pods show that its operator refused it."""
    event = next((event for event in reversed(events) if event.reason in SPEC_REJECTION_REASONS), None)
    if not (event or job.is_spec_rejected):
        return None
    message = join_sentences(
        f"The {job.kind}'s own operator has refused its spec ({event.reason if event else 'ValidationFailed'}),",
        "and creates no pods.",
        event and quote_message("The operator", event.message),
    )
    remedies = [build_describe_remedy(target, "See the operator's reason."), build_resubmit_remedy("with that fixed")]
    return build_cause("failed-to-start", "submitter", "its operator has refused its spec", message, remedies=remedies)


def check_suspended_job(owner_graph: OwnerGraph, target: DiagnosisTarget) -> Cause | None:
    """Like `check_spec_rejection`, before admission. Once the job has a Workload, an Event alone is no evidence."""
    job = target.job
    if job is None or (target.workload and not job.is_spec_rejected):
        return None
    return check_spec_rejection(target, job, owner_graph.list_object_events(job.uid))


def check_pod_creation(
    builder: DiagnosisBuilder, last_progress_at: Timestamp, missing_count: int, is_idle: bool
) -> list[Cause]:
    """Return the causes for which the API server rejects the job's `missing_count` pods.

    `is_idle` means that the job has no active pods and has not started; it is then checked even without an event.
    """
    store, target, namespace = builder.store, builder.target, builder.record.namespace
    failure_events = [
        event
        for event in builder.owner_graph.list_events(target)
        if event.reason in POD_CREATION_FAILURE_REASONS and event.last_seen >= last_progress_at
    ]
    if not failure_events and not is_idle:
        return []
    causes = list(filter(None, [check_workload_class(store, target)]))
    causes += check_pod_classes(store, target, builder.pod_sets, Priority(None))
    quotas = store.list_objects(ResourceQuota, namespace)
    pod_counts = [(get_created_pod_spec(store, namespace, item.spec), item.count) for item in builder.pod_sets]
    for spec, count in pod_counts:
        if pod_count := min(count, missing_count):
            causes += check_resource_quotas(store, spec, quotas, pod_count)
    # The pods of a batch Job can end one by one. Those of other kinds hold the ResourceQuota while they wait.
    if causes and target.ref.kind != "Job" and not any(cause.blocks for cause in causes):
        causes = list(filter(None, (check_total_usage(store, pod_counts, quota) for quota in quotas))) or causes
    if causes or not failure_events:
        return causes
    error = failure_events[-1].message.removeprefix("Error creating: ")
    quota_match = _QUOTA_NAME.search(error)
    quota = store.get_object(ResourceQuota, quota_match[1], namespace) if quota_match else None
    # The checks above used current objects, so they take precedence over an event that may be stale.
    quota_deleted = (
        quota_match
        and not quota
        and not store.get_coverage_gap("ResourceQuota")
        and (quotas or not store.coverage.from_file)
    )
    is_class_checked = "no PriorityClass with name" in error and not store.get_coverage_gap("PriorityClass")
    is_quota_checked = quota and not quota.scoped and "exceeded" in error and not _OTHER_OBJECT_REQUEST.search(error)
    if quota_deleted or is_quota_checked or is_class_checked:
        return []
    return [_build_refusal_cause(target, re.sub(r'^pods "[^"]*" is forbidden: ', "", error))]


def _build_refusal_cause(target: DiagnosisTarget, error: str) -> Cause:
    namespace = target.record.namespace
    who: Who = "submitter"
    headline, culprit = "Kubernetes refuses to create its pods", None
    remedies = [build_describe_remedy(target, "Fix what the refusal names; the job's controller keeps trying.")]
    if match := _QUOTA_NAME.search(error):
        culprit = build_ref("ResourceQuota", match[1], namespace)
    elif (match := _MISSING_OBJECT.search(error)) and match[1] == "RuntimeClass":
        culprit, headline = build_ref("RuntimeClass", match[2]), f'there is no RuntimeClass "{match[2]}"'
    elif match:
        culprit, headline = build_ref("ServiceAccount", match[2], namespace), f'there is no ServiceAccount "{match[2]}"'
        remedies = [
            Remedy("Create the ServiceAccount.", build_create_command("v1", "ServiceAccount", match[2], namespace)),
            build_touch_remedy(target, "Then make the job's controller try again now."),
            build_resubmit_remedy("with a ServiceAccount that exists"),
        ]
    elif "violates PodSecurity" in error:
        culprit, headline = build_ref("Namespace", namespace), "its pods violate the namespace's Pod Security level"
    elif "failed calling webhook" in error:
        who, headline = "admin", "an admission webhook for pods does not answer"
    message = f"The job has its quota, but Kubernetes refused to create its pods{f': {error}' if error else '.'}"
    return replace(build_cause("pod-creation-forbidden", who, headline, message, [culprit], remedies), culprit=culprit)

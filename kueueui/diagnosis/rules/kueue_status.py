"""Causes parsed from a Workload's QuotaReserved condition, where objects are unread or Kueue disagrees."""

import re

from msgspec.structs import replace

from kueueui.diagnosis.cause_factories import (
    build_cause,
    build_kueue_log_remedy,
    build_ref,
    build_unknown_cause,
    quote_message,
)
from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.diagnosis.rules.topology import check_unread_nodes
from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.formatting import join_sentences
from kueueui.records.base import Condition, find_condition
from kueueui.records.job_diagnosis import Stall, WorkloadRequest
from kueueui.records.jobs import Workload
from kueueui.records.verdict import Cause, Who

# (pattern, code, who, headline). Order matters: insufficient quota in one flavor is temporary, so it takes precedence
# over whatever rejects the other flavors.
_MESSAGE_PATTERNS: tuple[tuple[str, str, Who, str], ...] = (
    (r"LocalQueue (?P<LocalQueue>\S+) doesn't exist", "local-queue-missing", "submitter", "its queue does not exist"),
    (r"LocalQueue (?P<LocalQueue>\S+) is inactive", "local-queue-stopped", "admin", "its queue is on hold"),
    (
        r"ClusterQueue (?P<ClusterQueue>\S+) (?:doesn't exist|not found)",
        "cluster-queue-missing",
        "admin",
        "its ClusterQueue does not exist",
    ),
    (
        r"ClusterQueue (?P<ClusterQueue>\S+) is inactive",
        "cluster-queue-inactive",
        "admin",
        "its queue is not taking jobs",
    ),
    (r"namespace doesn't match", "namespace-not-allowed", "admin", "its queue does not take jobs from its namespace"),
    (r"satisfy LimitRange", "limit-range-violated", "submitter", "it is outside its namespace's limits"),
    (r"must not exceed its limits", "requests-exceed-limits", "submitter", "it requests more than its own limit"),
    (r"unavailable in ClusterQueue", "resource-not-covered", "admin", "its queue has no quota for a resource it needs"),
    (r"Pending the preemption", "preemption-in-progress", "nobody", "other jobs are being preempted to make room"),
    (r"overlapping preemption targets", "preemption-in-progress", "nobody", "it waits for other preemptions"),
    (r"insufficient unused quota", "quota-in-use", "nobody", "the quota that it needs is in use"),
    (r"no longer fits after processing", "quota-in-use", "nobody", "another job is ahead of it for the quota"),
    (
        r"allows? to fit(?!.*resource \").*excluded: ",
        "topology-no-fit",
        "submitter",
        "its node selector or its tolerations exclude the nodes that it needs",
    ),
    (r"allows? to fit", "topology-no-fit", "nobody", "its queue's nodes have no room for it, and may be too small"),
    (r"> maximum capacity", "exceeds-max-quota", "submitter", "it needs more than its queue can ever give"),
    (r"flavor (?P<ResourceFlavor>\S+) not found", "flavor-missing", "admin", "a flavor of its queue does not exist"),
    (r"no topology domains", "topology-no-fit", "admin", "no usable node has the labels of its queue's Topology"),
    (
        r"supports only TopologyAware|does not contain the requested level|TAS flavor assigned",
        "topology-no-fit",
        "submitter",
        "its topology request does not suit its queue's flavors",
    ),
    (r"untolerated taint", "flavor-taint-untolerated", "submitter", "it does not tolerate its queue's nodes"),
    (
        r"match node affinity",
        "flavor-selector-mismatch",
        "submitter",
        "it asks for nodes that its queue does not offer",
    ),
    (r"does not support TopologyAware", "topology-no-fit", "submitter", "no flavor of its queue has a Topology"),
    (r"be in PodsReady condition", "waiting-for-pods-ready", "nobody", "Kueue is waiting for another job's pods"),
)
_COMPILED_PATTERNS = [(re.compile(pattern), code, who, headline) for pattern, code, who, headline in _MESSAGE_PATTERNS]
_KNOWN_REASONS = re.compile(
    "|Pending(Evaluation)?|Inadmissible|Waiting(For(Quota|PreemptedWorkloads|PodsReady))?|AdmissionGated|OnHold"
    "|ExceedsMaxQuota|NoMatchingFlavor|TopologyPlacementFailed|Misconfigured|Suspended|Deactivated"
)


def _find_failed_reservation(workload: Workload) -> Condition | None:
    """Return the QuotaReserved condition if its status is False."""
    condition = find_condition(workload.conditions, "QuotaReserved")
    return condition if condition and condition.status is False else None


def quote_refusal(workload: Workload | None) -> str:
    """Return a sentence with the reason for which Kueue last refused `workload`, or "" if it has given none."""
    condition = _find_failed_reservation(workload) if workload else None
    return quote_message("Kueue", condition.message) if condition else ""


def parse_reported_cause(workload: Workload | None, comment: str = "") -> Cause | None:
    """Return the cause that Kueue last reported for `workload`, if its message matches a known pattern."""
    if workload is None or not (condition := _find_failed_reservation(workload)):
        return None
    for pattern, code, who, headline in _COMPILED_PATTERNS:
        if match := pattern.search(condition.message):
            objects = [
                build_ref(kind, name, workload.namespace if kind == "LocalQueue" else "")
                for kind, name in match.groupdict().items()
            ]
            message = join_sentences(
                f"When Kueue last looked, {headline}.", comment, f"Kueue says: {condition.message}"
            )
            return build_cause(code, who, headline, message, objects)
    return None


@memoize_rule
def _list_unverifiable_patterns(store: ObjectStore) -> list[re.Pattern[str]]:
    """Return the patterns of the causes whose rules need a kind that was not read."""
    unread_kinds = store.coverage.unread.keys()
    return [
        pattern
        for pattern, code, _, _ in _COMPILED_PATTERNS
        if not unread_kinds.isdisjoint(CAUSE_REGISTRY[code].required_kinds)
    ]


def find_unverifiable_cause(store: ObjectStore, workload: Workload) -> Cause | None:
    """Return Kueue's reported cause if it is unrecognized or depends on an unread kind.

    Call this only for a Workload for which no rule found a cause.
    """
    condition = _find_failed_reservation(workload)
    if condition is None:
        return None
    is_rejected = condition.reason in ("Inadmissible", "Misconfigured") and "Queue " not in condition.message
    if (is_rejected or not _KNOWN_REASONS.fullmatch(condition.reason)) and not parse_reported_cause(workload):
        message = f"Kueue gives a reason that cannot be checked here ({condition.reason}): {condition.message}"
        return build_cause("unknown", "nobody", f"Kueue gives the reason {condition.reason}", message)
    # Few messages match these patterns, which spares most jobs the search through all of them.
    may_be_unverifiable = any(pattern.search(condition.message) for pattern in _list_unverifiable_patterns(store))
    cause = parse_reported_cause(workload) if may_be_unverifiable else None
    if cause and any(map(store.get_coverage_gap, CAUSE_REGISTRY[cause.code].required_kinds)):
        return cause
    return None


def build_stall_cause(store: ObjectStore, workload: Workload, request: WorkloadRequest | None, stall: Stall) -> Cause:
    """Build the cause for a job that no rule holds back and that Kueue has not admitted. Kueue's own comes first."""
    remedy = build_kueue_log_remedy(store.config.namespace)
    if stall == "preempting":
        evidence = "The jobs that it preempted were evicted over 10 minutes ago, and still hold their quota."
        return build_unknown_cause("the jobs that it preempted do not stop", evidence, "An admin should look at them.")
    requests = [(group, flavor) for group in (request.groups if request else ()) for flavor in group.flavors]
    if stall == "unread-nodes" and (cause := check_unread_nodes(store, requests)):
        return cause
    disagreement = "The objects that were read do not explain that, but Kueue has kept refusing the job."
    if stall == "refused" and (cause := parse_reported_cause(workload, disagreement)):
        return replace(cause, remedies=(remedy,))
    evidence = join_sentences(
        "The job fits in its queue's free quota, but Kueue has not admitted it, which normally takes seconds.",
        quote_refusal(workload),
    )
    return build_unknown_cause(
        "it seems to fit, but Kueue has not admitted it", evidence, "An admin should look.", [remedy]
    )

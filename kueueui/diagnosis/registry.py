"""The registry of cause codes.

To add a cause, write its rule, name it in a new entry of `_DEFINITIONS` and describe the code in docs/causes.md. The
diagnosis, filters, triage, charts and timelines all read the registry.
"""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, get_args

from kueueui.records.verdict import Cause, Stage

# Lazy, and so used only in lambdas, because the rules import this module.
lazy from kueueui.diagnosis.builder import DiagnosisBuilder
lazy from kueueui.diagnosis.rules import pod_creation, priority, validation

# no-workload: suspended, and Kueue has created no Workload. pending: its Workload has no quota reservation.
# reserved: it has one, and awaits admission checks. admitted: its pods may run on this cluster.
type RulePhase = Literal["no-workload", "pending", "reserved", "admitted"]
type Rule = Callable[[DiagnosisBuilder], Cause | Iterable[Cause] | None]


class CauseDefinition(NamedTuple):
    """The properties of a cause code that do not depend on the job."""

    code: str
    stage: Stage
    title: str
    # Completes "3 jobs in team-a ..." in triage. Starts with a plural verb, and may contain {culprit}.
    group_summary: str
    # The cause reports that its culprit does not exist, so it is unverified while the culprit's kind is unread.
    culprit_is_missing: bool = False
    # The kinds that the rule needs. While one is unread, rules.kueue_status may report the cause instead.
    required_kinds: tuple[str, ...] = ()
    # Runs for every job in one of `phases`. None if the rule depends on other rules' results, and is called with them.
    rule: Rule | None = None
    phases: tuple[RulePhase, ...] = ()


# In the order in which causes should be fixed. A verdict lists its blocking causes in this order, then the others.
_DEFINITIONS = (
    CauseDefinition("manifest-invalid", "workload", "Invalid manifest", "would be rejected"),
    CauseDefinition("kueue-not-running", "workload", "Kueue is not running", "wait for Kueue, which is not running"),
    CauseDefinition(
        "integration-disabled",
        "workload",
        "Kueue ignores this kind",
        "are of a kind that Kueue is not set up to manage",
    ),
    CauseDefinition(
        "namespace-not-managed", "workload", "Kueue ignores the namespace", "are in a namespace that Kueue ignores"
    ),
    CauseDefinition(
        "gated-but-unmanaged", "workload", "Held but not managed", "are held by Kueue, which then skips them"
    ),
    CauseDefinition("workload-name-taken", "workload", "Workload name taken", "need a Workload name that is taken"),
    CauseDefinition("queue-label-missing", "workload", "No queue named", "name no queue"),
    CauseDefinition(
        "workload-priority-class-missing",
        "workload",
        "Priority class missing",
        "need the missing priority class {culprit}",
        culprit_is_missing=True,
        rule=lambda job: priority.check_workload_class(job.store, job.target),
        phases=("no-workload", "pending", "reserved"),
    ),
    CauseDefinition(
        "prebuilt-workload-missing",
        "workload",
        "Prebuilt Workload missing",
        "need the missing Workload {culprit}",
        culprit_is_missing=True,
    ),
    CauseDefinition("pod-group-incomplete", "workload", "Pod group incomplete", "lack some pods of the group"),
    CauseDefinition(
        "workload-invalid",
        "workload",
        "Invalid Workload",
        "cannot be made into a valid Workload",
        rule=lambda job: validation.check_workload_valid(job.store, job.target, job.pod_sets),
        phases=("no-workload", "pending"),
    ),
    CauseDefinition(
        "priority-class-missing",
        "workload",
        "Pod priority class missing",
        "need the missing pod priority class {culprit}",
        culprit_is_missing=True,
        rule=lambda job: priority.check_pod_classes(job.store, job.target, job.pod_sets, job.priority),
        phases=("no-workload", "pending", "reserved"),
    ),
    CauseDefinition(
        "kind-not-dispatchable",
        "checks",
        "MultiKueue cannot dispatch it",
        "are of a kind that MultiKueue cannot dispatch",
    ),
    CauseDefinition(
        "managed-by-mismatch",
        "checks",
        "Created for another queue",
        "have the wrong managedBy for the ClusterQueue {culprit}",
    ),
    CauseDefinition(
        "worker-unreachable", "queue", "Worker unreachable", "need the worker cluster {culprit}, which is unreachable"
    ),
    CauseDefinition(
        "worker-namespace-missing", "queue", "Namespace missing on a worker", "need the missing namespace {culprit}"
    ),
    CauseDefinition("scaled-to-zero", "pods", "No pods requested", "ask for no pods"),
    CauseDefinition(
        "queue-change-not-applied", "queue", "Queue change not applied", "have not moved to the LocalQueue {culprit}"
    ),
    CauseDefinition(
        "local-queue-missing",
        "queue",
        "LocalQueue missing",
        "need the missing LocalQueue {culprit}",
        culprit_is_missing=True,
    ),
    CauseDefinition(
        "local-queue-stopped", "queue", "LocalQueue on hold", "are in the LocalQueue {culprit}, which is on hold"
    ),
    CauseDefinition(
        "cluster-queue-missing",
        "queue",
        "ClusterQueue missing",
        "need the missing ClusterQueue {culprit}",
        culprit_is_missing=True,
    ),
    CauseDefinition(
        "cluster-queue-stopped", "queue", "ClusterQueue on hold", "are in the ClusterQueue {culprit}, which is on hold"
    ),
    CauseDefinition(
        "cluster-queue-inactive", "queue", "ClusterQueue inactive", "are in the inactive ClusterQueue {culprit}"
    ),
    CauseDefinition(
        "flavor-missing", "queue", "Flavor missing", "need the missing flavor {culprit}", culprit_is_missing=True
    ),
    CauseDefinition(
        "admission-check-missing",
        "queue",
        "Admission check missing",
        "need the missing admission check {culprit}",
        culprit_is_missing=True,
    ),
    CauseDefinition(
        "admission-check-inactive",
        "queue",
        "Admission check inactive",
        "need the admission check {culprit}, which is not working",
    ),
    CauseDefinition(
        "topology-missing", "queue", "Topology missing", "need the missing Topology {culprit}", culprit_is_missing=True
    ),
    CauseDefinition(
        "cohort-cycle", "queue", "Cohorts form a cycle", "are under the Cohort {culprit}, which is its own ancestor"
    ),
    CauseDefinition(
        "namespace-not-allowed", "queue", "Namespace not allowed", "are not allowed into the ClusterQueue {culprit}"
    ),
    CauseDefinition(
        "failed-to-start",
        "pods",
        "Failed to start",
        "failed to start",
        rule=lambda job: pod_creation.check_suspended_job(job.owner_graph, job.target),
        phases=("no-workload", "pending"),
    ),
    CauseDefinition("reactivation-stalled", "queue", "Reactivation stalled", "are only partly reactivated"),
    CauseDefinition(
        "admission-check-rejected", "checks", "Rejected by a check", "failed the admission check {culprit}"
    ),
    CauseDefinition("requeue-limit-exceeded", "pods", "Out of retries", "ran out of retries"),
    CauseDefinition("execution-time-exceeded", "running", "Out of time", "ran out of time"),
    CauseDefinition("deactivated", "queue", "Deactivated", "are deactivated"),
    CauseDefinition(
        "limit-range-violated",
        "quota",
        "Outside the namespace's limits",
        "are outside the LimitRange {culprit}",
        required_kinds=("LimitRange",),
    ),
    CauseDefinition(
        "requests-exceed-limits",
        "quota",
        "Request above its limit",
        "have a request above its limit",
        required_kinds=("LimitRange",),
    ),
    CauseDefinition("claim-template-missing", "quota", "Claim template missing", "name a missing claim template"),
    CauseDefinition(
        "device-claim-unsupported", "quota", "Device claim not supported", "claim devices in a way that Kueue refuses"
    ),
    CauseDefinition(
        "device-class-unmapped", "quota", "Device class not mapped", "claim the unmapped device class {culprit}"
    ),
    CauseDefinition("devices-unavailable", "quota", "No matching devices", "claim devices that no node publishes"),
    CauseDefinition(
        "resource-not-covered", "quota", "No quota for a resource", "need a resource for which {culprit} has no quota"
    ),
    CauseDefinition(
        "exceeds-max-quota",
        "quota",
        "Too big for the queue",
        "are too big for the ClusterQueue {culprit}",
        required_kinds=("ResourceFlavor",),
    ),
    CauseDefinition(
        "flavor-taint-untolerated",
        "quota",
        "Taint not tolerated",
        "cannot tolerate a taint of the flavor {culprit}",
        required_kinds=("ResourceFlavor",),
    ),
    CauseDefinition(
        "flavor-selector-mismatch",
        "quota",
        "No flavor matches",
        "need nodes that no flavor offers",
        required_kinds=("ResourceFlavor",),
    ),
    CauseDefinition(
        "topology-no-fit",
        "quota",
        "No room in the topology",
        "have no room in the topology",
        required_kinds=("Node", "ResourceFlavor", "Topology"),
    ),
    CauseDefinition("admitted-not-started", "pods", "Admitted but not started", "were admitted, but not started"),
    CauseDefinition("pod-creation-forbidden", "pods", "Pods forbidden", "may not create pods"),
    CauseDefinition("pods-unschedulable", "pods", "No node fits", "have pods that fit no node"),
    CauseDefinition("image-pull-failing", "pods", "Image cannot be pulled", "cannot pull an image"),
    CauseDefinition("container-cannot-start", "pods", "Container cannot start", "have a container that cannot start"),
    CauseDefinition("container-crashing", "pods", "Container crashing", "have a container that keeps crashing"),
    CauseDefinition("unknown", "queue", "Not known", "are pending for an unknown reason"),
    CauseDefinition("admission-gated", "queue", "Held by a gate", "are held by a gate"),
    CauseDefinition("requeue-backoff", "queue", "Requeue backoff", "wait to be retried"),
    CauseDefinition("preemption-in-progress", "quota", "Preemption under way", "wait for a preemption to end"),
    CauseDefinition(
        "behind-queue-head",
        "quota",
        "Behind the head of the queue",
        "are behind the head of the ClusterQueue {culprit}",
    ),
    CauseDefinition(
        "quota-in-use",
        "quota",
        "Quota in use",
        "wait for quota in the ClusterQueue {culprit}",
        required_kinds=("ResourceFlavor",),
    ),
    CauseDefinition("waiting-for-pods-ready", "quota", "Another job's pods not ready", "wait for another job's pods"),
    CauseDefinition(
        "admission-check-pending", "checks", "Admission check pending", "wait for the admission check {culprit}"
    ),
    CauseDefinition("pods-gated", "pods", "Pods held by a gate", "have pods held by a gate"),
    CauseDefinition("pods-starting", "pods", "Pods starting", "are starting pods"),
    CauseDefinition("awaiting-kueue", "quota", "Kueue has yet to act", "wait for Kueue to act"),
)

CAUSE_REGISTRY = {definition.code: definition for definition in _DEFINITIONS}
CAUSE_ORDER = {code: index for index, code in enumerate(CAUSE_REGISTRY)}
RULES_BY_PHASE: dict[RulePhase, list[Rule]] = {
    phase: [definition.rule for definition in _DEFINITIONS if definition.rule and phase in definition.phases]
    for phase in get_args(RulePhase.__value__)
}

"""The messages with which Kueue reports the scheduler's decisions."""

from kueueui.formatting import format_quantity
from kueueui.sample.generator.cluster_config import PARENT_COHORTS, TOPOLOGY
from kueueui.sample.generator.jobs import JobSpec
from kueueui.scheduler.cycle import Entry
from kueueui.scheduler.snapshot import Snapshot, WorkloadInfo

NO_FLAVOR_PREFIX = "couldn't assign flavors to pod set main: "
_PREEMPTION_REASONS = {
    "InClusterQueue": "prioritization in the ClusterQueue",
    "InCohortReclamation": "reclamation within the cohort",
    "InCohortFairSharing": "Fair Sharing within the cohort",
}


def describe_refusal(snapshot: Snapshot, entry: Entry) -> str:
    """Return why the single pod set of `entry` cannot be admitted in `snapshot`, or "" if it can."""
    assert entry.workload.request is not None
    [group] = entry.workload.request.groups
    [flavor], tree = group.flavors, snapshot.tree
    queue = tree.queues[entry.workload.cluster_queue]
    reasons = [
        f"insufficient unused quota for {resource} in flavor {flavor}, "
        f"{format_quantity(resource, shortfall)} more needed"
        for resource, amount in group.requests
        if (shortfall := amount - tree.get_available_quota(queue, (flavor, resource))) > 0
    ]
    if not reasons and snapshot.topology and (placement := group.placement):
        fitting_count = snapshot.topology.get_max_pod_count(flavor, placement)
        if fitting_count >= placement.count:
            return ""
        extent = f"allows to fit only {fitting_count} out" if fitting_count else "doesn't allow to fit any"
        reasons = [f'topology "{TOPOLOGY}" {extent} of {placement.count} pod(s)']
    if not reasons:
        return ""
    other_flavors = {name for name, _ in queue.quotas} - {flavor}
    mismatch = "does not support" if group.placement else "supports only"
    reasons += (f'Flavor "{name}" {mismatch} TopologyAwareScheduling' for name in other_flavors)
    return NO_FLAVOR_PREFIX + ", ".join(sorted(reasons))


def describe_preemption(entry: Entry, preemptor: JobSpec, target: WorkloadInfo) -> tuple[str, str]:
    """Return the reason and the message of the Preempted condition of `target`."""
    queue = entry.workload.cluster_queue
    reason = "InCohortFairSharing" if entry.assignment.borrowing else "InCohortReclamation"
    if target.cluster_queue == queue:
        reason = "InClusterQueue"
    return reason, (
        f"Preempted to accommodate a workload (UID: {preemptor.workload_uid}, JobUID: {preemptor.uid}) "
        f"due to {_PREEMPTION_REASONS[reason]}; "
        f"preemptor path: {_get_path(queue)}; preemptee path: {_get_path(target.cluster_queue)}"
    )


def _get_path(name: str) -> str:
    return f"{_get_path(PARENT_COHORTS[name]) if name in PARENT_COHORTS else ''}/{name}"

"""Asks the scheduler whether a request fits a ClusterQueue's quota when nothing else runs in its cohort."""

from collections.abc import Iterable

from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.records.job_diagnosis import ResourceGroupRequest, WorkloadRequest
from kueueui.records.queues import ClusterQueue
from kueueui.scheduler.flavor_assigner import get_final_assignment
from kueueui.scheduler.quota_bounds import may_fit
from kueueui.scheduler.resource_node import build_standalone_tree
from kueueui.scheduler.snapshot import SchedulerConfig, Snapshot, WorkloadInfo


def fits_max_quota(store: ObjectStore, queue: ClusterQueue, groups: Iterable[ResourceGroupRequest]) -> bool:
    """Return whether Kueue would find flavors for `groups`. The capacity of nodes is not considered."""
    request = WorkloadRequest(tuple(groups))
    if len(request.groups) == 1:  # no other group competes for its flavor, so the bound is exact
        return may_fit(request, store.get_potential_available(queue.name))
    workload = WorkloadInfo("", "", queue.name, priority=0, queued_at=0, request=request)
    return get_final_assignment(_get_idle_snapshot(store, queue.name), workload).is_admissible


@memoize_rule
def _get_idle_snapshot(store: ObjectStore, queue_name: str) -> Snapshot:
    """Model the queue alone, owning all that it could borrow, so that the result depends on no other queue's spec."""
    queue, maximum = store.get_object(ClusterQueue, queue_name), store.get_potential_available(queue_name)
    if queue is None:
        raise ValueError(f"ClusterQueue {queue_name!r} is not in the store")
    return Snapshot(build_standalone_tree(queue, maximum), (), SchedulerConfig(store.features))

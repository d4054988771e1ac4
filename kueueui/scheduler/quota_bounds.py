"""Comparisons of a request with quota that need no flavor assignment.

The bounds are necessary conditions, which spare callers most calls of the scheduler. They never decide an admission.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from operator import le

from kueueui.records.base import FlavorResource, MilliQuantity
from kueueui.records.job_diagnosis import ResourceGroupRequest, WorkloadRequest
from kueueui.records.queues import PreemptionPolicy
from kueueui.scheduler.preemption import can_preempt
from kueueui.scheduler.snapshot import Snapshot

type Quantities = Mapping[FlavorResource, MilliQuantity]

EMPTY_REQUEST = ResourceGroupRequest("", (), ())
_NO_USAGE: Quantities = {}


def may_fit(request: WorkloadRequest, available: Quantities) -> bool:
    """Return False if some resource group of `request`, even on its own, fits none of its flavors."""
    for group in request.min_groups or request.groups:  # noqa: SIM110 (a generator would double the time)
        if _find_flavor(group, available, _NO_USAGE) is None:
            return False
    return True


def get_min_preemptor_priority(policy: PreemptionPolicy, lowest_admitted_priority: float) -> float:
    """Return the priority below which a Workload has no preemption candidates."""
    if policy.reclaim_within_cohort == "Any":
        return -math.inf
    return lowest_admitted_priority + (policy.within_cluster_queue != "LowerOrNewerEqualPriority")


def find_min_preemptor_priority(snapshot: Snapshot, queue_name: str) -> float:
    """Return the priority below which a Workload of ClusterQueue `queue_name` has no candidates in `snapshot`."""
    policy = snapshot.tree.specs[queue_name].preemption
    if not can_preempt(policy):
        return math.inf
    queue_names = [queue_name] if policy.reclaim_within_cohort == "Never" else snapshot.workloads
    priorities = [holder.priority for name in queue_names for holder in snapshot.workloads[name].values()]
    return get_min_preemptor_priority(policy, min(priorities, default=math.inf))


def find_smallest_groups(requests: Iterable[WorkloadRequest]) -> list[ResourceGroupRequest]:
    """Return the first group of each of `requests`, except those that have at least another's quantities."""
    groups_by_shape: dict[tuple[tuple[str, ...], ...], dict[tuple[MilliQuantity, ...], ResourceGroupRequest]] = {}
    for request in requests:
        group = next(iter(request.min_groups or request.groups), EMPTY_REQUEST)
        resources, quantities = zip(*group.requests, strict=True) if group.requests else ((), ())
        groups_by_shape.setdefault((group.flavors, resources), {})[quantities] = group
    smallest_groups: list[ResourceGroupRequest] = []
    for groups in groups_by_shape.values():
        smallest: list[tuple[MilliQuantity, ...]] = []
        for quantities in sorted(groups):  # so only an earlier one can be smaller
            if not any(all(map(le, other, quantities, strict=True)) for other in smallest):
                smallest.append(quantities)
        smallest_groups += map(groups.__getitem__, smallest)
    return smallest_groups


def find_shortfalls(
    groups: Sequence[ResourceGroupRequest], available: Quantities
) -> list[tuple[ResourceGroupRequest, FlavorResource, MilliQuantity]]:
    """Return (group, flavor resource, requested quantity) wherever a group that fits no flavor exceeds `available`.

    The requested quantity includes the usage of earlier groups. Unlike Kueue, this continues after the first failure.
    """
    usage: dict[FlavorResource, MilliQuantity] = {}
    shortfalls = []
    for group in groups:
        if fitting_flavor := _find_flavor(group, available, usage):
            _add_group_usage(group, fitting_flavor, usage)
            continue
        for flavor in group.flavors:
            for resource, quantity in group.requests:
                requested = quantity + usage.get((flavor, resource), 0)
                if requested > available.get((flavor, resource), 0):
                    shortfalls.append((group, (flavor, resource), requested))
        if len(group.flavors) == 1:
            _add_group_usage(group, group.flavors[0], usage)
    return shortfalls


def sum_requests_by_flavor(groups: Sequence[ResourceGroupRequest]) -> dict[FlavorResource, MilliQuantity]:
    """Return each flavor's usage if every group that is eligible for the flavor were assigned to it."""
    usage: dict[FlavorResource, MilliQuantity] = {}
    for group in groups:
        for flavor in group.flavors:
            _add_group_usage(group, flavor, usage)
    return usage


def _find_flavor(group: ResourceGroupRequest, available: Quantities, usage: Quantities) -> str | None:
    for flavor in group.flavors:
        for resource, quantity in group.requests:
            flavor_resource = flavor, resource
            if (quantity + usage.get(flavor_resource, 0) if usage else quantity) > available.get(flavor_resource, 0):
                break
        else:
            return flavor
    return None


def _add_group_usage(group: ResourceGroupRequest, flavor: str, usage: dict[FlavorResource, MilliQuantity]) -> None:
    for resource, quantity in group.requests:
        usage[flavor, resource] = usage.get((flavor, resource), 0) + quantity

"""Searches for the largest jobs that would start in one flavor of one LocalQueue."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from kueueui.diagnosis.feasibility import WorkloadShape, check_feasibility, get_created_pod_spec
from kueueui.diagnosis.state.node_capacity import count_fitting_pods
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.records.base import MilliQuantity, ResourceList
from kueueui.records.capacity import OfferMode
from kueueui.records.pods import Container, PodSet, PodSpec, Toleration, TopologyRequest
from kueueui.records.queues import LocalQueue, ResourceFlavor
from kueueui.scheduler.label_matching import find_untolerated_taints
from kueueui.scheduler.pod_requests import compute_pod_requests
from kueueui.scheduler.snapshot import WorkloadInfo
from kueueui.simulation.capacity.node_loads import NodeLoad
from kueueui.simulation.capacity.trial_scheduler import TrialScheduler, TrialStart

_TRIAL_KEY = "/trial"
_MAX_UNITS = 1_000_000  # bounds a search that neither quota nor nodes bound


class JobSize(NamedTuple):
    pod_count: int
    pod_size: int  # in whole units
    topology_level: str = ""


def list_tolerations(flavor: ResourceFlavor, resource: str) -> tuple[Toleration, ...]:
    """Tolerate the flavor's taints, and the taint that conventionally guards the nodes with `resource`."""
    keys = dict.fromkeys([*(taint.key for taint in flavor.taints), *([resource] if "/" in resource else [])])
    return tuple(Toleration(key, "Exists") for key in keys)


class NodeFit:
    """Whether pods would find nodes in a flavor for which Kueue does not check that."""

    def __init__(self, loads: Collection[NodeLoad], tolerations: tuple[Toleration, ...]) -> None:
        usable = (load for load in loads if not find_untolerated_taints(load.node.taints, tolerations))
        self._loads = [load for load in usable if load.is_schedulable]
        self._free_resources = [load.compute_free_resources() for load in self._loads]
        self._counts: dict[ResourceList, list[int]] = {}
        self._indexes_by_job: dict[str, list[int]] = defaultdict(list)
        for index, load in enumerate(self._loads):
            for key in load.usage_by_job:
                self._indexes_by_job[key].append(index)

    def count_pods(self, requests: ResourceList, victim_keys: Collection[str]) -> int:
        if (counts := self._counts.get(requests)) is None:
            counts = self._counts[requests] = [count_fitting_pods(requests, free) for free in self._free_resources]
        freed_indexes = {index for key in victim_keys for index in self._indexes_by_job.get(key, ())}
        return sum(counts) + sum(
            count_fitting_pods(requests, self._loads[index].compute_free_resources(victim_keys)) - counts[index]
            for index in freed_indexes
        )


class FlavorSearch:
    def __init__(
        self,
        store: ObjectStore,
        scheduler: TrialScheduler,
        queue: LocalQueue,
        flavor: ResourceFlavor,
        resource: str,
        *,
        levels: tuple[str, ...],
        node_sizes: Mapping[MilliQuantity, int],
        get_node_fit: Callable[[], NodeFit] | None,
    ) -> None:
        """`levels` are those of the flavor's Topology. `node_sizes` counts the nodes by their allocatable `resource`,
        and is empty if nodes set no limit. `get_node_fit` loads all pods, so only a job that gets quota calls it.
        """
        self._store, self._scheduler, self._queue = store, scheduler, queue
        self._flavor, self._resource = flavor, resource
        self._levels, self._node_sizes, self._get_node_fit = levels, node_sizes, get_node_fit
        self._starts: dict[tuple[JobSize, int, bool], TrialStart | None] = {}

    def find_largest_pod(self, mode: OfferMode, priority: int) -> int:
        upper_bound = min(self._get_quota_bound(mode), max(self._node_sizes, default=_MAX_UNITS * 1000) // 1000)
        return self._find_largest(lambda pod_size: JobSize(1, pod_size), upper_bound, mode, priority)

    def find_largest_gang(self, mode: OfferMode, priority: int, pod_size: int, level: str) -> int:
        upper_bound = self._get_quota_bound(mode) // pod_size
        if self._node_sizes:
            idle_counts = (size // (pod_size * 1000) * node_count for size, node_count in self._node_sizes.items())
            upper_bound = min(upper_bound, sum(idle_counts))
        return self._find_largest(lambda pod_count: JobSize(pod_count, pod_size, level), upper_bound, mode, priority)

    def _get_quota_bound(self, mode: OfferMode) -> int:
        tree, name = self._scheduler.snapshot.tree, self._queue.cluster_queue
        key = self._flavor.name, self._resource
        if key not in tree.queues[name].quotas:  # a transformation charges it under another name
            return _MAX_UNITS
        bound = (tree.get_potential_available(name) if mode == "preempting" else tree.get_available(name))[key]
        if mode == "own-quota":
            bound = min(bound, tree.get_unused_quota(tree.queues[name], key))
        return min(bound // 1000, _MAX_UNITS)

    def _find_largest(
        self, get_size: Callable[[int], JobSize], upper_bound: int, mode: OfferMode, priority: int
    ) -> int:
        def can_start(value: int, is_alone: bool = False) -> bool:
            key = get_size(value), priority, is_alone
            if key not in self._starts:
                self._starts[key] = self._try_job(*key)
            if (start := self._starts[key]) is None:
                return False
            return mode == "preempting" or not (
                start.victim_keys or (mode == "own-quota" and start.assignment.borrowing)
            )

        largest = _find_boundary(lambda value: can_start(value, is_alone=True), upper_bound)
        return _find_boundary(can_start, largest)

    def _try_job(self, size: JobSize, priority: int, is_alone: bool) -> TrialStart | None:
        store, queue, flavor = self._store, self._queue, self._flavor
        requests = ((self._resource, size.pod_size * 1000),)
        spec = PodSpec(
            containers=(Container("main", requests=requests, limits=requests),),
            node_selector=flavor.node_labels,
            tolerations=list_tolerations(flavor, self._resource),
        )
        topology = None
        if self._levels:  # a preferred level is only a preference, and every release understands it
            level = size.topology_level
            topology = TopologyRequest(required=level) if level else TopologyRequest(preferred=self._levels[-1])
        shape = WorkloadShape(queue.namespace, (PodSet("main", spec, size.pod_count, topology=topology),))
        feasibility = check_feasibility(store, queue.cluster_queue, shape)
        if feasibility.causes or not (request := feasibility.workload_request):
            return None
        if not any(flavor.name in group.flavors for group in request.groups):
            return None
        groups = (
            replace(item, flavors=(flavor.name,)) if flavor.name in item.flavors else item for item in request.groups
        )
        request = replace(request, groups=tuple(groups))
        queued_at, local_queue = store.dependencies.now + 1, (queue.namespace, queue.name)
        workload = WorkloadInfo(
            _TRIAL_KEY, "", queue.cluster_queue, priority, queued_at, request, local_queue=local_queue
        )
        start = (self._scheduler.assign_alone if is_alone else self._scheduler.submit_workload)(workload)
        if start and self._get_node_fit:
            pod_requests = compute_pod_requests(get_created_pod_spec(store, queue.namespace, spec))
            if self._get_node_fit().count_pods(tuple(pod_requests.items()), start.victim_keys) < size.pod_count:
                return None
        return start


def _find_boundary(is_true: Callable[[int], bool], upper_bound: int) -> int:
    """Return 0 or a true value, whose successor is false or above `upper_bound`, even if `is_true` is not monotonic."""
    if upper_bound <= 0 or is_true(upper_bound):
        return max(0, upper_bound)
    low, high = 0, upper_bound
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if is_true(middle) else (low, middle)
    return low

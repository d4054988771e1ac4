"""How many pods of one shape fit in each domain, as in Kueue's `fillInCounts`."""

from collections.abc import Collection
from typing import NamedTuple

from kueueui.records.base import MilliQuantity, ResourceList
from kueueui.records.job_diagnosis import PodPlacement
from kueueui.records.pods import PodSpec, TopologyRequest
from kueueui.scheduler.topology.capacity_index import FreeCapacity
from kueueui.scheduler.topology.tree import TopologyTree


class PodShape(NamedTuple):
    """The fields of a PodPlacement that the counts depend on, with levels resolved to indexes."""

    spec: PodSpec
    leader_requests: ResourceList | None
    slice_level: int
    slice_size: int
    inner_slice_sizes: tuple[int, ...]  # by level: the multiple in which a domain below `slice_level` takes pods


def resolve_pod_shape(tree: TopologyTree, placement: PodPlacement) -> PodShape | None:
    """Return None if Kueue rejects the slices: each layer must be on a lower level, and divide the layer above."""
    request = placement.topology or TopologyRequest()
    leader_requests = placement.leader_requests if placement.leader_pod_set else None
    inner_sizes = [1] * len(tree.levels)
    if not request.slice_level:
        return PodShape(placement.spec, leader_requests, tree.leaf_level, 1, tuple(inner_sizes))
    if request.slice_level not in tree.levels or request.slice_size <= 0:
        return None
    slice_level = outer_level = tree.levels.index(request.slice_level)
    outer_size = request.slice_size
    for label, size in request.inner_slices:
        if label not in tree.levels[outer_level + 1 :] or size <= 0 or outer_size % size:
            return None
        level = tree.levels.index(label)
        inner_sizes[outer_level + 1 : level + 1] = [size] * (level - outer_level)
        outer_level, outer_size = level, size
    return PodShape(placement.spec, leader_requests, slice_level, request.slice_size, tuple(inner_sizes))


def add_pod_resource(requests: ResourceList) -> dict[str, MilliQuantity]:
    """Return one pod's nonzero `requests`, with the unit of `pods` that it takes of a node."""
    return {resource: amount for resource, amount in requests if amount > 0} | {"pods": 1000}


def count_pods(
    free: FreeCapacity, leaves: Collection[int], requests: ResourceList, reserved: ResourceList | None = None
) -> list[int]:
    """Count the pods of `requests` that fit on each of `leaves`, beside one pod of `reserved`."""
    offsets = {} if reserved is None else add_pod_resource(reserved)
    quotients = []
    for resource, amount in add_pod_resource(requests).items():
        if (column := free.get(resource)) is None:
            return [0] * len(leaves)
        offset = offsets.get(resource, 0)
        quotients.append([(column[leaf] - offset) // amount for leaf in leaves])
    return [count if count > 0 else 0 for count in map(min, zip(*quotients, strict=True))]


class DomainCounts:
    """Kueue's `domainState` of every domain. Each attribute is indexed by level, and then by domain.

    Kueue recounts all domains for each request. Here only changed leaves and their ancestors are recounted.
    """

    def __init__(self, tree: TopologyTree, shape: PodShape) -> None:
        """Every count is 0 until `recount_leaves` is called."""
        self.tree, self.shape = tree, shape
        self._matching_leaves = tree.get_matching_leaves(shape.spec).indexes

        def allocate_counts() -> list[list[int]]:
            return [[0] * len(domains) for domains in tree.values]

        self.has_leader = shape.leader_requests is not None
        self.pods, self.slices = allocate_counts(), allocate_counts()
        self.pods_with_leader = allocate_counts() if self.has_leader else self.pods
        self.slices_with_leader = allocate_counts() if self.has_leader else self.slices
        self.leaders = allocate_counts()  # 1 where the leader fits

    def recount_leaves(self, changed_leaves: Collection[int], free: FreeCapacity) -> None:
        domains: Collection[int] = list(self._matching_leaves.intersection(changed_leaves))
        self._count_leaves(domains, free)
        for level in reversed(range(self.tree.leaf_level)):
            domains = set(map(self.tree.parents[level + 1].__getitem__, domains))
            for index in domains:
                self._sum_children(level, index)

    def _count_leaves(self, leaves: Collection[int], free: FreeCapacity) -> None:
        shape, pods, slices = self.shape, self.pods[-1], self.slices[-1]
        is_slice_level = shape.slice_level == self.tree.leaf_level
        for leaf, count in zip(leaves, count_pods(free, leaves, shape.spec.requests), strict=True):
            pods[leaf] = count
            slices[leaf] = count // shape.slice_size if is_slice_level else 0
        if shape.leader_requests is None:
            return
        leader_counts = count_pods(free, leaves, shape.leader_requests)
        worker_counts = count_pods(free, leaves, shape.spec.requests, shape.leader_requests)
        for leaf, leader_count, worker_count in zip(leaves, leader_counts, worker_counts, strict=True):
            self.leaders[-1][leaf] = min(leader_count, 1)
            count = self.pods_with_leader[-1][leaf] = worker_count if leader_count else pods[leaf]
            self.slices_with_leader[-1][leaf] = count // shape.slice_size if is_slice_level else 0

    def _sum_children(self, level: int, index: int) -> None:
        shape, child_level, children = self.shape, level + 1, self.tree.children[level][index]
        size, is_slice_level = shape.inner_slice_sizes[child_level], level == shape.slice_level
        child_pods = self.pods[child_level][children.start : children.stop]
        pod_count = sum(child_pods) if size == 1 else sum(count // size for count in child_pods) * size
        slice_count = sum(self.slices[child_level][children.start : children.stop])
        self.pods[level][index] = pod_count
        self.slices[level][index] = pod_count // shape.slice_size if is_slice_level else slice_count
        if not self.has_leader:
            return
        # The leader is assumed to go to the child where it displaces the fewest workers.
        eligible = [child for child in children if self.leaders[child_level][child]]
        pods, pods_with_leader = self.pods[child_level], self.pods_with_leader[child_level]
        slices, slices_with_leader = self.slices[child_level], self.slices_with_leader[child_level]
        pod_losses = [(pods[child] // size - pods_with_leader[child] // size) * size for child in eligible]
        pod_count -= min(pod_losses, default=pod_count)
        slice_count -= min([slices[child] - slices_with_leader[child] for child in eligible], default=slice_count)
        self.leaders[level][index] = int(bool(eligible))
        self.pods_with_leader[level][index] = pod_count
        self.slices_with_leader[level][index] = pod_count // shape.slice_size if is_slice_level else slice_count

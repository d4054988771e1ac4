"""The free capacity of one flavor's nodes, as in Kueue's `TASFlavorSnapshot`."""

from collections.abc import Collection, Iterable, Mapping

from kueueui.records.base import MilliQuantity
from kueueui.records.job_diagnosis import PodPlacement, PodSetUsage
from kueueui.records.pods import PodSpec
from kueueui.scheduler.topology.capacity_index import CapacityIndex, FreeCapacity, LeafSet, build_leaf_set, list_leaves
from kueueui.scheduler.topology.domain_counts import (
    DomainCounts,
    PodShape,
    add_pod_resource,
    count_pods,
    resolve_pod_shape,
)
from kueueui.scheduler.topology.tree import Resources, TopologyTree

# Both limits bound memory use. Exceeding one costs a full recount of each shape that is requested again.
_MAX_CACHED_SHAPES = 128
_MAX_LOGGED_CHANGES = 100_000
# Each query counts these leaves one by one. With more, building a new index costs less.
_MAX_UNINDEXED_LEAVES = 128


class FlavorSnapshot:
    def __init__(self, tree: TopologyTree, free: FreeCapacity | None = None) -> None:
        """`free` defaults to the nodes' allocatable resources. It is copied on the first write."""
        self.tree = tree
        self._free: FreeCapacity = tree.allocatable if free is None else free
        self._own_free: dict[str, list[MilliQuantity]] | None = None  # `_free`, while no copy shares it
        self._changed_leaves: list[int] = []
        self._counts: dict[PodShape, tuple[DomainCounts, int]] = {}  # with the length of `_changed_leaves` it covers
        self._index = CapacityIndex(self._free)  # shared with copies
        self._unindexed_leaves: set[int] = set()  # those that have changed since `_index` was created

    def copy(self) -> FlavorSnapshot:
        self._limit_unindexed_leaves()
        self._own_free = None
        duplicate = FlavorSnapshot(self.tree, self._free)
        duplicate._index, duplicate._unindexed_leaves = self._index, self._unindexed_leaves.copy()
        return duplicate

    def subtract_node_usage(self, usage: Mapping[str, Resources]) -> None:
        """Subtract the requests of pods, given by node name."""
        leaf_nodes = enumerate(self.tree.leaf_nodes)
        self._subtract_totals(
            [(leaf, usage[node.name]) for leaf, nodes in leaf_nodes for node in nodes if node.name in usage], 1
        )

    def _subtract_totals(self, totals: list[tuple[int, Resources]], sign: int) -> None:
        """Like `subtract_resources`, but faster where most leaves change."""
        if not totals:
            return
        free = {resource: list(column) for resource, column in self._free.items()}
        for resource, column in free.items():
            for leaf, resources in totals:
                column[leaf] -= resources.get(resource, 0) * sign
        self._free, self._changed_leaves, self._counts = free, [], {}
        self._reset_index()

    def update_usage(self, usage: PodSetUsage, sign: int) -> None:
        """Add (`sign` 1) or remove (-1) `usage`, ignoring domains that are not in the tree."""
        requests, indexes = add_pod_resource(usage.requests), self.tree.leaf_indexes
        self.subtract_resources(
            (indexes[leaf_id], requests, sign * count) for leaf_id, count in usage.domains if leaf_id in indexes
        )

    def subtract_resources(self, changes: Iterable[tuple[int, Resources, int]]) -> None:
        """Each of `changes` is a leaf, the resources to subtract from it, and their multiplier."""
        for leaf, resources, multiplier in changes:
            if self._own_free is None:
                self._free = self._own_free = {resource: list(column) for resource, column in self._free.items()}
            for resource, amount in resources.items():
                if column := self._own_free.get(resource):
                    column[leaf] -= amount * multiplier
            self._unindexed_leaves.add(leaf)
            if self._counts:
                self._changed_leaves.append(leaf)
        if len(self._changed_leaves) > _MAX_LOGGED_CHANGES:
            self._changed_leaves, self._counts = [], {}

    def can_fit(self, usage: PodSetUsage) -> bool:
        """Kueue's `Fits`: whether the domains that were assigned earlier still have the capacity."""
        leaves = [self.tree.leaf_indexes[leaf_id] for leaf_id, _ in usage.domains]
        available = count_pods(self._free, leaves, usage.requests)
        return all(count <= limit for (_, count), limit in zip(usage.domains, available, strict=True))

    def has_leaf_for(self, placement: PodPlacement) -> bool:
        """Return whether a single leaf can hold all workers of `placement`."""
        indexed, unindexed = self._split_matching_leaves(placement.spec)
        requests, pod_count = placement.spec.requests, placement.count
        if self._index.filter_leaves(indexed, add_pod_resource(requests), pod_count):
            return True
        return max(count_pods(self._free, unindexed, requests), default=0) >= pod_count

    def find_tightest_leaf(self, placement: PodPlacement) -> int | None:
        """Of the leaves that can each hold all workers of `placement`, return the first that holds the fewest."""
        indexed, unindexed = self._split_matching_leaves(placement.spec)
        requests, pod_count = placement.spec.requests, placement.count
        counts = zip(count_pods(self._free, unindexed, requests), unindexed, strict=True) if unindexed else ()
        candidates = [(count, leaf) for count, leaf in counts if count >= pod_count]
        if tightest := self._index.find_tightest_leaf(indexed, add_pod_resource(requests), pod_count):
            candidates.append(tightest)
        return min(candidates)[1] if candidates else None

    def get_counts(self, placement: PodPlacement) -> DomainCounts | None:
        """Return counts that are valid until the next change, or None if the slices of `placement` are invalid."""
        if (shape := resolve_pod_shape(self.tree, placement)) is None:
            return None
        if cached := self._counts.pop(shape, None):
            counts, position = cached
            if changed_leaves := self._changed_leaves[position:]:
                counts.recount_leaves(changed_leaves, self._free)
        else:
            counts = DomainCounts(self.tree, shape)
            counts.recount_leaves(self._list_usable_leaves(shape), self._free)
            if len(self._counts) >= _MAX_CACHED_SHAPES:
                del self._counts[next(iter(self._counts))]
        self._counts[shape] = counts, len(self._changed_leaves)
        return counts

    def _list_usable_leaves(self, shape: PodShape) -> Collection[int]:
        """Return at least the leaves that can hold a pod of `shape`. On busy nodes, that is few."""
        if shape.leader_requests is not None:
            return range(len(self.tree.leaf_ids))
        indexed, unindexed = self._split_matching_leaves(shape.spec)
        return list_leaves(self._index.filter_leaves(indexed, add_pod_resource(shape.spec.requests), 1)) + unindexed

    def _split_matching_leaves(self, spec: PodSpec) -> tuple[LeafSet, list[int]]:
        """Return the leaves that match `spec` and for which `_index` is current, and the other matching ones."""
        self._limit_unindexed_leaves()
        matching, leaf_set = self.tree.get_matching_leaves(spec)
        unindexed = list(matching & self._unindexed_leaves)
        return leaf_set ^ build_leaf_set(unindexed), unindexed

    def _limit_unindexed_leaves(self) -> None:
        if len(self._unindexed_leaves) > _MAX_UNINDEXED_LEAVES:
            self._reset_index()

    def _reset_index(self) -> None:
        self._own_free, self._index, self._unindexed_leaves = None, CapacityIndex(self._free), set()

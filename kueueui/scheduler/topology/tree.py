"""The domains of one flavor's nodes, as in Kueue's `topologyTree`."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from kueueui.records.base import MilliQuantity, Selector, StringPairs
from kueueui.records.pods import HOSTNAME_LABEL, DomainId, Node, PodSpec, Toleration
from kueueui.scheduler.label_matching import find_unmet_node_requirements, find_untolerated_taints
from kueueui.scheduler.topology.capacity_index import LeafSet, build_leaf_set

type Resources = Mapping[str, MilliQuantity]

UNLIMITED_PODS: MilliQuantity = 1 << 40  # for a Node whose allocatable omits `pods`


class MatchingLeaves(NamedTuple):
    indexes: frozenset[int]
    leaf_set: LeafSet  # the same leaves


class TopologyTree:
    """Immutable. A domain is a level and an index, and each level is sorted by label values.

    So index order is Kueue's last tie-break, and the children of a domain are a contiguous range.
    """

    def __init__(self, levels: tuple[str, ...], nodes: Iterable[Node], tolerations: tuple[Toleration, ...]) -> None:
        """`nodes` are those with the flavor's labels, and `tolerations` are the flavor's."""
        self.levels, self._tolerations = levels, tolerations
        self.leaf_level = len(levels) - 1
        self.has_node_leaves = levels[-1] == HOSTNAME_LABEL
        nodes_by_id: dict[DomainId, list[Node]] = {}
        values_by_id: dict[DomainId, tuple[str, ...]] = {}
        for node in nodes:
            if node.ready and not node.unschedulable and all(level in node.labels for level in levels):
                leaf_id = self.get_leaf_id(node)
                values_by_id.setdefault(leaf_id, tuple([node.labels[level] for level in levels]))
                nodes_by_id.setdefault(leaf_id, []).append(node)
        self.leaf_ids = sorted(values_by_id, key=values_by_id.__getitem__)
        self.leaf_indexes = {leaf_id: index for index, leaf_id in enumerate(self.leaf_ids)}
        self.leaf_nodes = [nodes_by_id[leaf_id] for leaf_id in self.leaf_ids]
        # These three are indexed by level, and then by domain. Roots have no parents, and leaves no children.
        self.values: list[list[tuple[str, ...]]] = [[values_by_id[leaf_id] for leaf_id in self.leaf_ids]]
        self.children: list[list[range]] = []
        self.parents: list[list[int]] = [[]]
        for _ in range(self.leaf_level):
            sizes = {key: len(list(group)) for key, group in groupby(values[:-1] for values in self.values[0])}
            self.values.insert(0, list(sizes))
            self.children.insert(0, [range(*bounds) for bounds in pairwise(accumulate(sizes.values(), initial=0))])
            self.parents.insert(1, [index for index, children in enumerate(self.children[0]) for _ in children])
        self.allocatable = self._sum_allocatable()
        self._get_cached_matches = lru_cache(maxsize=256)(self._find_matching_leaves)

    def get_matching_leaves(self, spec: PodSpec) -> MatchingLeaves:
        """Return the leaves that a pod with `spec` may use, whatever it requests."""
        return self._get_cached_matches(spec.node_selector, spec.node_affinity, spec.tolerations)

    def get_leaf_id(self, node: Node) -> DomainId:
        return tuple(
            [node.labels.get(level, "") for level in (self.levels[-1:] if self.has_node_leaves else self.levels)]
        )

    def get_leaves(self, level: int, index: int) -> range:
        """Return the indexes of the leaves beneath a domain."""
        domains = range(index, index + 1)
        for children in self.children[level:]:
            domains = range(children[domains[0]].start, children[domains[-1]].stop)
        return domains

    def _sum_allocatable(self) -> dict[str, list[MilliQuantity]]:
        allocatable: dict[str, list[MilliQuantity]] = {}
        for index, nodes in enumerate(self.leaf_nodes):
            for node in nodes:
                for resource, amount in {"pods": UNLIMITED_PODS, **dict(node.allocatable)}.items():
                    if resource not in allocatable:
                        allocatable[resource] = [0] * len(self.leaf_ids)
                    allocatable[resource][index] += amount
        return allocatable

    def _find_matching_leaves(
        self, node_selector: StringPairs, node_affinity: tuple[Selector, ...], tolerations: tuple[Toleration, ...]
    ) -> MatchingLeaves:
        """Kueue checks taints, `node_selector` and `node_affinity` only if the leaves are single nodes."""
        spec = PodSpec(node_selector=node_selector, node_affinity=node_affinity)
        tolerations += self._tolerations

        def is_match(node: Node) -> bool:
            if node.taints and find_untolerated_taints(node.taints, tolerations):
                return False
            return not ((node_selector or node_affinity) and find_unmet_node_requirements(spec, node.labels))

        leaves = [leaf for leaf, nodes in enumerate(self.leaf_nodes) if not self.has_node_leaves or is_match(nodes[0])]
        return MatchingLeaves(frozenset(leaves), build_leaf_set(leaves))

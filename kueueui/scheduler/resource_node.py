"""Quota in a cohort tree, as in Kueue's `resource_node.go`. docs/design.md gives the formulas."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from msgspec.structs import replace

from kueueui.records.base import FlavorResource, FlavorResourceQuantities, MilliQuantity
from kueueui.records.queues import ClusterQueue, Cohort, PreemptionPolicy, Quota, ResourceGroup
from kueueui.scheduler.pod_requests import round_up_quantity

type TreeMembers = tuple[tuple[ClusterQueue, ...], tuple[Cohort, ...]]
type _Usage = defaultdict[_NodeQuota, MilliQuantity]


MAX_COHORT_DEPTH = 64  # every quota operation takes time in proportion to the depth
_NO_PREEMPTION = PreemptionPolicy()


def get_resource_quotas(groups: Iterable[ResourceGroup]) -> dict[FlavorResource, Quota]:
    def round_quota(quota: Quota) -> Quota:
        limits = (quota.borrowing_limit, quota.lending_limit)
        borrowing, lending = (None if limit is None else round_up_quantity(quota.resource, limit) for limit in limits)
        return Quota(quota.resource, round_up_quantity(quota.resource, quota.nominal), borrowing, lending)

    flavors = (flavor for group in groups for flavor in group.flavors)
    return {(flavor.flavor, quota.resource): round_quota(quota) for flavor in flavors for quota in flavor.quotas}


def get_cohort_path(cohort: str, cohorts: Mapping[str, Cohort]) -> tuple[list[str], tuple[str, ...]]:
    """Return the cohorts from `cohort` to its root and no cycle, or no path and the cycle that the path reaches.

    Returns neither if the path is longer than MAX_COHORT_DEPTH.
    """
    path: list[str] = []
    while cohort:
        if cohort in path:
            return [], tuple(sorted(path[path.index(cohort) :]))
        if len(path) == MAX_COHORT_DEPTH:
            return [], ()
        path.append(cohort)
        cohort = cohorts[cohort].parent if cohort in cohorts else ""
    return path, ()


def find_queues_in_deep_trees(queues: Iterable[ClusterQueue], cohorts: Mapping[str, Cohort]) -> set[str]:
    """Return the names of the `queues` whose cohort tree is deeper than MAX_COHORT_DEPTH, in any of its branches."""
    parent_paths = (get_cohort_path(cohort.parent, cohorts)[0] for cohort in cohorts.values())
    deep_roots = {path[-1] for path in parent_paths if len(path) == MAX_COHORT_DEPTH}
    names = set()
    for queue in queues:
        path, cycle = get_cohort_path(queue.cohort, cohorts)
        if path[-1] in deep_roots if path else queue.cohort and not cycle:
            names.add(queue.name)
    return names


class _NodeQuota:
    """One flavor resource of one node. A walk to the root follows `parent`, since hashing a tuple takes far longer."""

    __slots__ = ("height", "local", "max_usage", "parent", "subtree")

    def __init__(self, node: ResourceNode, flavor_resource: FlavorResource) -> None:
        quota = node.quotas.get(flavor_resource)
        self.parent: _NodeQuota | None = node.parent.get_quota(flavor_resource) if node.parent else None
        self.height = node.height
        self.subtree = node.subtree_quota.get(flavor_resource, 0)
        self.local = node.local_quota.get(flavor_resource, 0)
        self.max_usage = None if not quota or quota.borrowing_limit is None else self.subtree + quota.borrowing_limit


class ResourceNode:
    """The quotas of a ClusterQueue or a cohort. Its usage is in the CohortTree."""

    __slots__ = (
        *("fair_weight", "height", "index", "is_queue", "last_flavors", "local_quota"),
        *("name", "node_quotas", "parent", "quotas", "subtree_quota", "subtree_quota_items"),
    )

    def __init__(self, name: str, spec: ClusterQueue | Cohort | None, parent: ResourceNode | None) -> None:
        """`spec` is None for a cohort that is named but has no object."""
        groups = spec.groups if spec else ()
        self.name, self.parent, self.is_queue = name, parent, isinstance(spec, ClusterQueue)
        self.fair_weight = spec.fair_weight if spec else 1.0
        self.height = 0  # of its subtree
        self.index = 0  # among its parent's children
        self.last_flavors = {group.flavors[-1].flavor for group in groups if group.flavors}  # of each resource group
        self.quotas = get_resource_quotas(groups)
        self.subtree_quota = {flavor_resource: quota.nominal for flavor_resource, quota in self.quotas.items()}
        self.local_quota: dict[FlavorResource, MilliQuantity] = {}  # what its lending limit keeps from its parent
        self.node_quotas: dict[FlavorResource, _NodeQuota] = {}  # the cache of `get_quota`
        self.subtree_quota_items: list[tuple[FlavorResource, _NodeQuota]] = []  # that of `list_subtree_quotas`

    def get_quota(self, flavor_resource: FlavorResource) -> _NodeQuota:
        """Call it only once the tree is complete, since the result is cached."""
        if (quota := self.node_quotas.get(flavor_resource)) is None:
            quota = self.node_quotas[flavor_resource] = _NodeQuota(self, flavor_resource)
        return quota

    def list_subtree_quotas(self) -> list[tuple[FlavorResource, _NodeQuota]]:
        if not self.subtree_quota_items:
            self.subtree_quota_items = [(item, self.get_quota(item)) for item in self.subtree_quota]
        return self.subtree_quota_items

    def iter_path_to_root(self) -> Iterator[ResourceNode]:
        node: ResourceNode | None = self
        while node:
            yield node
            node = node.parent


class CohortTree:
    """The ClusterQueues that can borrow from each other, and their usage."""

    def __init__(self, queues: Iterable[ClusterQueue], cohorts: Iterable[Cohort] = ()) -> None:
        self.specs = {queue.name: queue for queue in queues}
        self.queues: dict[str, ResourceNode] = {}
        self.cohorts: dict[str, ResourceNode] = {}
        # Kept here, since parent and child pointers in the nodes would make every tree a reference cycle.
        self.children: dict[ResourceNode, list[ResourceNode]] = defaultdict(list)
        cohort_specs = {cohort.name: cohort for cohort in cohorts}
        for name in cohort_specs:
            self._add_cohort(name, cohort_specs)
        for queue in self.specs.values():
            self.queues[queue.name] = ResourceNode(queue.name, queue, self._add_cohort(queue.cohort, cohort_specs))
        nodes = [*self.cohorts.values(), *self.queues.values()]
        for node in nodes:
            if node.parent:
                node.index = len(self.children[node.parent])
                self.children[node.parent].append(node)
        # Parents were created before their children, so the reverse order sums from the leaves.
        for node in reversed(nodes):
            if parent := node.parent:
                parent.height = max(parent.height, node.height + 1)
            for flavor_resource, total in node.subtree_quota.items():
                limit = node.quotas[flavor_resource].lending_limit if flavor_resource in node.quotas else None
                local = node.local_quota[flavor_resource] = 0 if limit is None else max(0, total - limit)
                if parent:
                    parent.subtree_quota[flavor_resource] = parent.subtree_quota.get(flavor_resource, 0) + total - local
        self._usage: _Usage = defaultdict(int)
        self.share_cache: dict[ResourceNode, Any] = {}  # for `fair_sharing`, until the node's usage changes
        # These do not depend on usage, so copies share them.
        self._paths = {name: tuple(node.iter_path_to_root()) for name, node in self.queues.items()}
        self.flavor_names = tuple(dict.fromkeys(flavor for node in self.queues.values() for flavor, _ in node.quotas))
        self._potential_available: dict[str, dict[FlavorResource, MilliQuantity]] = {}
        self._no_usage: _Usage = defaultdict(int)
        self._lendable: dict[ResourceNode, dict[str, MilliQuantity]] = {}

    def _add_cohort(self, name: str, specs: Mapping[str, Cohort]) -> ResourceNode | None:
        node = None
        for ancestor in reversed(get_cohort_path(name, specs)[0]):
            if ancestor not in self.cohorts:
                self.cohorts[ancestor] = ResourceNode(ancestor, specs.get(ancestor), node)
            node = self.cohorts[ancestor]
        return node

    def copy(self) -> Self:
        """Return a tree whose usage changes independently of this one's."""
        duplicate = copy.copy(self)
        duplicate._usage, duplicate.share_cache = self._usage.copy(), self.share_cache.copy()
        return duplicate

    def add_usage(self, queue: str, usage: Iterable[tuple[FlavorResource, MilliQuantity]], sign: int = 1) -> None:
        node, totals = self.queues[queue], self._usage
        if share_cache := self.share_cache:
            for ancestor in self._paths[queue]:
                share_cache.pop(ancestor, None)
        for flavor_resource, amount in usage:
            delta = sign * amount
            quota: _NodeQuota | None = node.node_quotas.get(flavor_resource) or node.get_quota(flavor_resource)
            while quota is not None:
                previous = totals[quota]
                total = totals[quota] = previous + delta
                # Usage is negative while a release before CREDIT_TARGET_QUEUES simulates a preemption.
                if quota.local or previous < 0 or total < 0:
                    delta = max(0, total - quota.local) - max(0, previous - quota.local)
                quota = quota.parent

    def remove_usage(self, queue: str, usage: Iterable[tuple[FlavorResource, MilliQuantity]]) -> None:
        self.add_usage(queue, usage, -1)

    def get_usage(self, node: ResourceNode, flavor_resource: FlavorResource) -> MilliQuantity:
        return self._usage[node.get_quota(flavor_resource)]

    def get_borrowed(
        self, node: ResourceNode, queue: str = "", usage: FlavorResourceQuantities = (), sign: int = 1
    ) -> dict[FlavorResource, MilliQuantity]:
        """Return the usage of `node` above its subtree quota, as it would be after `add_usage(queue, usage, sign)`."""
        totals = self._usage
        deltas: dict[_NodeQuota, MilliQuantity] = {}
        for item, amount in usage:
            delta, quota = sign * amount, self.queues[queue].get_quota(item)
            while quota.height < node.height and quota.parent:
                if quota.local:
                    delta = max(0, totals[quota] + delta - quota.local) - max(0, totals[quota] - quota.local)
                quota = quota.parent
            deltas[quota] = deltas.get(quota, 0) + delta
        return {
            item: excess
            for item, quota in node.list_subtree_quotas()
            if (excess := totals[quota] + deltas.get(quota, 0) - quota.subtree) > 0
        }

    def get_unused_quota(self, node: ResourceNode, flavor_resource: FlavorResource) -> MilliQuantity:
        """Return the subtree quota of `node` less its usage, which is negative while it borrows."""
        quota = node.node_quotas.get(flavor_resource) or node.get_quota(flavor_resource)
        return quota.subtree - self._usage[quota]

    def get_local_available(self, node: ResourceNode, flavor_resource: FlavorResource) -> MilliQuantity:
        """Return the unused part of the quota that `node` does not lend."""
        quota = node.get_quota(flavor_resource)
        return max(0, quota.local - self._usage[quota])

    def find_lowest_subtree(
        self, node: ResourceNode, flavor_resource: FlavorResource, amount: MilliQuantity
    ) -> tuple[int, bool]:
        """Kueue's `FindHeightOfLowestSubtreeThatFits`: its height, and whether it is below the root."""
        quota, totals = node.node_quotas.get(flavor_resource) or node.get_quota(flavor_resource), self._usage
        while (parent := quota.parent) is not None:
            used = totals[quota]
            if amount + used <= quota.subtree:
                return quota.height, True
            if quota.local > used:
                amount -= quota.local - used
            quota = parent
        return quota.height, False

    def get_available_quota(self, node: ResourceNode, flavor_resource: FlavorResource) -> MilliQuantity:
        """Return how much `node` could reserve now, borrowing included."""
        quota = node.node_quotas.get(flavor_resource) or node.get_quota(flavor_resource)
        available = _compute_available(quota, self._usage)
        return available if available > 0 else 0

    def is_overcommitted(self, node: ResourceNode, flavor_resource: FlavorResource) -> bool:
        """Return whether the usage of `node` exceeds what it could reserve, given the usage of the other nodes."""
        return _compute_available(node.get_quota(flavor_resource), self._usage) < 0

    def get_available(self, queue: str) -> dict[FlavorResource, MilliQuantity]:
        node = self.queues[queue]
        return {flavor_resource: self.get_available_quota(node, flavor_resource) for flavor_resource in node.quotas}

    def list_deficits(self, queue: str) -> FlavorResourceQuantities:
        """Return the usage that must be released before `queue` has any available quota, as after a quota decrease."""
        node = self.queues[queue]
        amounts = ((item, _compute_available(node.get_quota(item), self._usage)) for item in node.quotas)
        return tuple([(item, -available) for item, available in amounts if available < 0])

    def get_available_by_queue(self) -> dict[str, tuple[MilliQuantity, ...]]:
        """Return the values of `get_available` for every queue."""
        return {
            name: tuple([self.get_available_quota(node, item) for item in node.quotas])
            for name, node in self.queues.items()
        }

    def get_potential_available(self, queue: str) -> dict[FlavorResource, MilliQuantity]:
        """Return what a ClusterQueue could reserve in an idle cohort. The result is cached: do not mutate it."""
        if (potential := self._potential_available.get(queue)) is None:
            node = self.queues[queue]
            potential = self._potential_available[queue] = {
                item: self._get_idle_available(node, item) for item in node.quotas
            }
        return potential

    def get_potential_without_borrowing_limit(self, queue: str) -> dict[FlavorResource, MilliQuantity]:
        """Return what a ClusterQueue could reserve in an idle cohort if it had no borrowing limit."""
        node = self.queues[queue]
        if node.parent is None:
            return dict(node.subtree_quota)
        return {item: node.local_quota[item] + self._get_idle_available(node.parent, item) for item in node.quotas}

    def get_lendable(self, cohort: ResourceNode) -> dict[str, MilliQuantity]:
        """Kueue's `calculateLendable`: by resource, what `cohort` could reserve over all flavors in an idle tree."""
        if (lendable := self._lendable.get(cohort)) is None:
            *_, root = cohort.iter_path_to_root()
            lendable = self._lendable[cohort] = {}
            for flavor, resource in root.subtree_quota:
                lendable[resource] = lendable.get(resource, 0) + self._get_idle_available(cohort, (flavor, resource))
        return lendable

    def _get_idle_available(self, node: ResourceNode, flavor_resource: FlavorResource) -> MilliQuantity:
        return _compute_available(node.get_quota(flavor_resource), self._no_usage)


def _compute_available(quota: _NodeQuota, totals: _Usage) -> MilliQuantity:
    """The result is negative if the node is overcommitted."""
    unused_local, limit = 0, None  # of the nodes below `quota`: what they do not lend, and their tightest limit
    while (parent := quota.parent) is not None:
        used = totals[quota]
        if quota.max_usage is not None and (limit is None or unused_local + quota.max_usage - used < limit):
            limit = unused_local + quota.max_usage - used
        if quota.local > used:
            unused_local += quota.local - used
        quota = parent
    available = unused_local + quota.subtree - totals[quota]
    return available if limit is None or available < limit else limit


def build_standalone_tree(queue: ClusterQueue, nominal: Mapping[FlavorResource, MilliQuantity]) -> CohortTree:
    """Return an idle tree of `queue` alone, with `nominal` as its quota. It neither borrows nor preempts."""
    tree = CohortTree([replace(queue, cohort="", groups=(), preemption=_NO_PREEMPTION)])
    # Each scan builds such a tree, so the quota is set on its only node, and not in a copy of the spec.
    node = tree.queues[queue.name]
    for group in queue.groups:
        for flavor in group.flavors:
            for item in flavor.quotas:
                key = flavor.flavor, item.resource
                quantity = node.subtree_quota[key] = round_up_quantity(item.resource, nominal.get(key, 0))
                node.quotas[key] = Quota(item.resource, quantity)
        node.last_flavors.update([flavor.flavor for flavor in group.flavors[-1:]])
    tree.flavor_names = tuple(dict.fromkeys([flavor for flavor, _ in node.quotas]))
    return tree


def group_by_cohort_tree(queues: Iterable[ClusterQueue], cohorts: Mapping[str, Cohort]) -> dict[str, TreeMembers]:
    """Return the queues and cohorts of each tree, by its name. A queue beneath a cycle is a tree of its own."""
    tree_queues: dict[str, list[ClusterQueue]] = defaultdict(list)
    for queue in queues:
        path, _ = get_cohort_path(queue.cohort, cohorts)
        tree_queues[f"Cohort/{path[-1]}" if path else f"ClusterQueue/{queue.name}"].append(queue)
    tree_cohorts: dict[str, list[Cohort]] = defaultdict(list)
    for name, cohort in cohorts.items():
        if path := get_cohort_path(name, cohorts)[0]:
            tree_cohorts[f"Cohort/{path[-1]}"].append(cohort)
    return {name: (tuple(tree_queues[name]), tuple(tree_cohorts[name])) for name in tree_queues}

"""The node capacity of several flavors, as in the topology methods of Kueue's `ClusterQueueSnapshot`."""

from collections.abc import Mapping, Sequence
from operator import itemgetter

from msgspec.structs import replace

from kueueui.records.job_diagnosis import PodPlacement, PodSetUsage, ResourceGroupRequest, TopologyUsage
from kueueui.scheduler.releases import Feature, Features
from kueueui.scheduler.topology.domain_search import DomainAssignment, DomainSearch, takes_tightest_leaf
from kueueui.scheduler.topology.flavor_snapshot import FlavorSnapshot

type TopologyRequests = Sequence[tuple[ResourceGroupRequest, str]]  # each with its assigned flavor
type Placements = tuple[tuple[str, str, PodPlacement], ...]  # each with its flavor and pod set

_MAX_CACHED_RESULTS = 4096


def _round_up_requests(placement: PodPlacement) -> PodPlacement:
    """Round CPU and memory up to a power of 4. Other resources have few distinct quantities."""
    requests = tuple(
        (name, 1 << (amount.bit_length() + 1) // 2 * 2 if name in ("cpu", "memory") and amount > 0 else amount)
        for name, amount in placement.spec.requests
    )
    return replace(placement, spec=replace(placement.spec, requests=requests))


class TopologySnapshot:
    """The free capacity of the flavors that have a Topology. Requests for any other flavor always fit."""

    def __init__(
        self, flavors: Mapping[str, FlavorSnapshot], features: Features, empty: TopologySnapshot | None = None
    ) -> None:
        """`flavors` are copied. `empty` lacks the usage of Workloads, and defaults to the state of `flavors`."""
        self.flavors = {name: flavor.copy() for name, flavor in flavors.items()}
        self._features = features
        self._empty = empty or {name: flavor.copy() for name, flavor in flavors.items()}
        self._assignments: dict[Placements, TopologyUsage | None] = {}  # valid until the usage changes
        self._rounded_results: dict[tuple[str, PodPlacement], bool] = {}  # likewise, for `has_idle_capacity`

    @property
    def empty(self) -> TopologySnapshot:
        """The snapshot without the usage of Workloads, which copies share. Copy it before changing its usage."""
        if isinstance(self._empty, dict):
            self._empty = TopologySnapshot(self._empty, self._features)
        return self._empty

    def copy(self) -> TopologySnapshot:
        """Return an independent snapshot, in a time that does not depend on the number of nodes."""
        return TopologySnapshot(self.flavors, self._features, self.empty)

    def add_usage(self, usage: TopologyUsage) -> None:
        self._assignments.clear()
        self._rounded_results.clear()
        self._update_usage(usage, 1)

    def remove_usage(self, usage: TopologyUsage) -> None:
        self._assignments.clear()
        self._rounded_results.clear()
        self._update_usage(usage, -1)

    def can_fit(self, usage: TopologyUsage) -> bool:
        """Return whether a result of `find_assignment` is still free."""
        return all(self.flavors[item.flavor].can_fit(item) for item in usage)

    def find_assignment(self, requests: TopologyRequests, simulate_empty: bool = False) -> TopologyUsage | None:
        """Place all of `requests` together, or return None. `simulate_empty` ignores the usage of Workloads."""
        if simulate_empty:
            return self.empty.find_assignment(requests)
        placements = self.list_placements(requests)
        if placements not in self._assignments:
            if len(self._assignments) >= _MAX_CACHED_RESULTS:
                self._assignments.clear()
            self._assignments[placements] = self._assign_placements(placements)
        return self._assignments[placements]

    def has_capacity(self, requests: TopologyRequests) -> bool:
        """Return whether `find_assignment` would succeed. For a single pod set, no domains are chosen."""
        placements = self.list_placements(requests)
        return self._can_place_each(placements) and (len(placements) < 2 or self.find_assignment(requests) is not None)

    def has_idle_capacity(self, requests: TopologyRequests) -> bool:
        """Like `has_capacity`, but faster where most requests fit.

        A larger pod size, which many requests share, is tried first.
        """
        placements = self.list_placements(requests)
        if len(placements) == 1 and not placements[0][2].leader_pod_set:
            [(flavor, _, placement)] = placements
            key = flavor, _round_up_requests(placement)
            if (fits := self._rounded_results.get(key)) is None:
                if len(self._rounded_results) >= _MAX_CACHED_RESULTS:
                    self._rounded_results.clear()
                fits = self._rounded_results[key] = self._can_place(*key)
            if fits:
                return True
        return self.has_capacity(requests)

    def get_max_pod_count(self, flavor: str, placement: PodPlacement) -> int:
        search = self.create_search(flavor, placement)
        return search.get_max_pod_count() if search else 0

    def list_placements(self, requests: TopologyRequests) -> Placements:
        """Kueue's `WorkloadsTopologyRequests`, in the order of placement: by flavor name, and then by pod set."""
        placements = [
            (flavor, group.pod_set, placement)
            for group, flavor in requests
            if (placement := group.placement) and placement.count
            if flavor in self.flavors and flavor not in placement.delayed_flavors
        ]
        return tuple(sorted(placements, key=itemgetter(0)))

    def create_search(self, flavor: str, placement: PodPlacement) -> DomainSearch | None:
        counts = self.flavors[flavor].get_counts(placement)
        return DomainSearch(counts, placement, self._features) if counts else None

    def _can_place_each(self, placements: Placements) -> bool:
        return all(self._can_place(flavor, placement) for flavor, _, placement in placements)

    def _can_place(self, flavor: str, placement: PodPlacement) -> bool:
        nodes = self.flavors[flavor]
        if takes_tightest_leaf(nodes.tree, placement, self._features) and nodes.has_leaf_for(placement):
            return True
        search = self.create_search(flavor, placement)
        return search is not None and search.has_capacity()

    def _assign_leaves(self, flavor: str, placement: PodPlacement) -> list[DomainAssignment] | None:
        nodes = self.flavors[flavor]
        is_leaf_request = takes_tightest_leaf(nodes.tree, placement, self._features)
        if is_leaf_request and (leaf := nodes.find_tightest_leaf(placement)) is not None:
            return [DomainAssignment(leaf, placement.count, has_leader=False)]
        search = self.create_search(flavor, placement)
        return search.assign_leaves() if search else None

    def _assign_placements(self, placements: Placements) -> TopologyUsage | None:
        # Kueue rejects a pod set whose resource groups are assigned several flavors with a Topology.
        if len({pod_set for _, pod_set, _ in placements}) < len(placements):
            return None
        assumed: TopologyUsage = ()
        latest: TopologyUsage | None = ()
        for flavor, pod_set, placement in placements:
            self._update_usage(latest or (), 1)
            assumed += latest or ()
            if (latest := self._assign_placement(flavor, pod_set, placement)) is None:
                break
        self._update_usage(assumed, -1)
        return None if latest is None else assumed + latest

    def _assign_placement(self, flavor: str, pod_set: str, placement: PodPlacement) -> TopologyUsage | None:
        if (assigned := self._assign_leaves(flavor, placement)) is None:
            return None
        leaf_ids = self.flavors[flavor].tree.leaf_ids
        domains = tuple([(leaf_ids[item.domain], item.pod_count) for item in assigned if item.pod_count])
        workers = PodSetUsage(placement.worker_pod_set or pod_set, flavor, placement.spec.requests, domains)
        if not placement.leader_pod_set:
            return (workers,)
        domains = tuple([(leaf_ids[item.domain], 1) for item in assigned if item.has_leader])
        return workers, PodSetUsage(placement.leader_pod_set, flavor, placement.leader_requests, domains)

    def _update_usage(self, usage: TopologyUsage, sign: int) -> None:
        handles_overlap = Feature.TAS_HANDLE_OVERLAPPING_FLAVORS in self._features
        for item in usage:
            for name, flavor in self.flavors.items():
                if name == item.flavor or (handles_overlap and flavor.tree.has_node_leaves):
                    flavor.update_usage(item, sign)

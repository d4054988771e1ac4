"""The choice of domains for one pod set or pod-set group, as in Kueue's `findTopologyAssignment`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kueueui.records.job_diagnosis import PodPlacement
from kueueui.records.pods import TopologyRequest
from kueueui.scheduler.releases import Feature, Features
from kueueui.scheduler.topology.domain_counts import DomainCounts
from kueueui.scheduler.topology.tree import TopologyTree

type _Counts = Sequence[int] | Mapping[int, int]  # by domain index

_NO_REQUEST = TopologyRequest()


class DomainAssignment(NamedTuple):
    domain: int
    pod_count: int
    has_leader: bool


class _LevelCapacity(NamedTuple):
    """What the domains of one level can take, in slices of `slice_size` pods."""

    slice_size: int
    slices: _Counts
    slices_with_leader: _Counts
    leaders: _Counts


def _is_unconstrained(request: TopologyRequest) -> bool:
    return request.unconstrained or not (request.required or request.preferred)


def _uses_least_free(request: TopologyRequest, features: Features) -> bool:
    return _is_unconstrained(request) and Feature.TAS_PROFILE_MIXED in features


def takes_tightest_leaf(tree: TopologyTree, placement: PodPlacement, features: Features) -> bool:
    """Return whether DomainSearch would choose the tightest leaf that holds all pods of `placement`, if any does."""
    request = placement.topology or _NO_REQUEST
    label = request.required or request.preferred
    if placement.leader_pod_set or request.slice_level:
        return False
    return label in ("", tree.levels[-1]) and (Feature.TAS_BEST_FIT in features or _uses_least_free(request, features))


class DomainSearch:
    def __init__(self, counts: DomainCounts, placement: PodPlacement, features: Features) -> None:
        self._counts, self._tree, self._shape = counts, counts.tree, counts.shape
        self._slice_count = placement.count // counts.shape.slice_size
        request, levels = placement.topology or _NO_REQUEST, counts.tree.levels
        label = request.required or request.preferred or levels[0 if request.slice_level else -1]
        self._level = levels.index(label) if label in levels[: counts.shape.slice_level + 1] else None
        self._is_required = bool(request.required)
        self._is_unconstrained = _is_unconstrained(request)
        self._uses_least_free = _uses_least_free(request, features)
        self._uses_best_fit = not self._uses_least_free and Feature.TAS_BEST_FIT in features

    def get_max_pod_count(self) -> int:
        """Return the most workers that the request can place, beside its leader if that must share their domain."""
        if self._level is None:
            return 0
        if self._is_required:
            return max(self._counts.slices_with_leader[self._level], default=0) * self._shape.slice_size
        return sum(self._counts.slices[0]) * self._shape.slice_size

    def list_required_domains(self) -> list[tuple[int, int]]:
        """Return the level and index of each domain that can hold a required request by itself."""
        if (level := self._level) is None or not self._is_required:
            return []
        domains = list(range(len(self._tree.values[level])))
        fitting = _filter_fitting(self._get_capacity(level), domains, self._slice_count, self._counts.has_leader)
        return [(level, domain) for domain in fitting]

    def has_capacity(self) -> bool:
        """Return whether `assign_leaves` would succeed. Without a leader, this sorts nothing."""
        return self._has_worker_capacity() and (not self._counts.has_leader or self._find_fit_domains() is not None)

    def assign_leaves(self) -> list[DomainAssignment] | None:
        if not self._has_worker_capacity() or (found := self._find_fit_domains()) is None:
            return None
        (fit_level, domains), tree, shape, has_leader = found, self._tree, self._shape, self._counts.has_leader
        assigned = self._distribute_slices(self._get_capacity(fit_level), domains, self._slice_count, has_leader)
        # Down to the slice level, the children of all chosen domains compete for all slices.
        for level in range(fit_level + 1, shape.slice_level + 1):
            children = [child for parent in assigned for child in tree.children[level - 1][parent.domain]]
            domains = self._sort_domains(level, children)
            assigned = self._distribute_slices(self._get_capacity(level), domains, self._slice_count, has_leader)
        # Below it, each domain keeps its pods.
        for level in range(shape.slice_level + 1, tree.leaf_level + 1):
            assigned = [child for parent in assigned for child in self._distribute_to_children(level, parent)]
        return sorted(assigned)

    def _has_worker_capacity(self) -> bool:
        has_domains = self._level is not None and bool(self._tree.leaf_ids)
        return has_domains and self.get_max_pod_count() >= self._slice_count * self._shape.slice_size

    def _get_capacity(self, level: int) -> _LevelCapacity:
        counts = self._counts
        return _LevelCapacity(
            self._shape.slice_size, counts.slices[level], counts.slices_with_leader[level], counts.leaders[level]
        )

    def _sort_domains(self, level: int, domains: Iterable[int], with_leader: bool = False) -> list[int]:
        """Kueue's `sortedDomains` and `sortedDomainsWithLeader`, as stable sorts from the last key to the first."""
        counts = self._counts
        pods = (counts.pods_with_leader if with_leader else counts.pods)[level]
        slices = (counts.slices_with_leader if with_leader else counts.slices)[level]
        # A domain without capacity for a worker matters only if it can be chosen for something else.
        ordered = sorted(domains if counts.has_leader or not self._slice_count else filter(pods.__getitem__, domains))
        ordered.sort(key=pods.__getitem__)
        ordered.sort(key=slices.__getitem__, reverse=not self._uses_least_free)
        if with_leader:
            ordered.sort(key=counts.leaders[level].__getitem__, reverse=True)
        return ordered

    def _find_fit_domains(self) -> tuple[int, list[int]] | None:
        """Kueue's `findLevelWithFitDomains`: one domain if possible, at a higher level for a preferred request."""
        if self._level is None:
            return None
        level, has_leader = self._level, self._counts.has_leader
        while True:
            capacity = self._get_capacity(level)
            domains = self._sort_domains(level, range(len(capacity.slices)), has_leader)
            if fitting := _filter_fitting(capacity, domains, self._slice_count, has_leader):
                return level, [self._select_domain(capacity, fitting, has_leader)]
            if self._is_required:
                return None
            if level == 0 or self._is_unconstrained:
                spread = self._select_several_domains(level, domains)
                return None if spread is None else (level, spread)
            level -= 1

    def _select_domain(self, capacity: _LevelCapacity, fitting: Sequence[int], with_leader: bool) -> int:
        """Kueue's `findBestFitDomain`: the smallest of the `fitting` domains under BestFit, else the first."""
        slices = capacity.slices_with_leader if with_leader else capacity.slices
        return min(fitting, key=slices.__getitem__) if self._uses_best_fit else fitting[0]

    def _select_several_domains(self, level: int, domains: list[int]) -> list[int] | None:
        capacity, remaining, selected = self._get_capacity(level), self._slice_count, []
        if self._counts.has_leader:
            leader_domain, *domains = _prioritize_leader_domain(capacity, domains, remaining)
            if not capacity.leaders[leader_domain]:
                return None
            selected.append(leader_domain)
            remaining -= capacity.slices_with_leader[leader_domain]
            domains = self._sort_domains(level, domains)
        assigned = self._distribute_slices(capacity, domains, remaining, False)
        if sum(item.pod_count for item in assigned) < remaining * capacity.slice_size:
            return None
        return selected + [item.domain for item in assigned]

    def _distribute_to_children(self, level: int, parent: DomainAssignment) -> list[DomainAssignment]:
        counts, size = self._counts, self._shape.inner_slice_sizes[level]
        domains = self._sort_domains(level, self._tree.children[level - 1][parent.domain])
        slices = {domain: counts.pods[level][domain] // size for domain in domains}
        slices_with_leader = {domain: counts.pods_with_leader[level][domain] // size for domain in domains}
        capacity = _LevelCapacity(size, slices, slices_with_leader, counts.leaders[level])
        return self._distribute_slices(capacity, domains, parent.pod_count // size, parent.has_leader)

    def _distribute_slices(
        self, capacity: _LevelCapacity, domains: list[int], slice_count: int, needs_leader: bool
    ) -> list[DomainAssignment]:
        """Kueue's `updateCountsToMinimumGeneric`: fill `domains` in order, and select one for the remainder."""
        if needs_leader:
            domains = _prioritize_leader_domain(capacity, domains, slice_count)
        assigned = []
        for position, domain in enumerate(domains):
            if slice_count <= 0 and not needs_leader:
                break
            if _filter_fitting(capacity, [domain], slice_count, needs_leader):
                fitting = _filter_fitting(capacity, domains[position:], slice_count, needs_leader)
                last_domain = self._select_domain(capacity, fitting, needs_leader)
                assigned.append(DomainAssignment(last_domain, slice_count * capacity.slice_size, needs_leader))
                break
            count = min(slice_count, (capacity.slices_with_leader if needs_leader else capacity.slices)[domain])
            has_leader = needs_leader and bool(capacity.leaders[domain])
            assigned.append(DomainAssignment(domain, count * capacity.slice_size, has_leader))
            slice_count, needs_leader = slice_count - count, needs_leader and not has_leader
        return assigned


def _filter_fitting(capacity: _LevelCapacity, domains: list[int], slice_count: int, with_leader: bool) -> list[int]:
    """Return the `domains` that can each take all of `slice_count` slices."""
    if with_leader:
        slices, leaders = capacity.slices_with_leader, capacity.leaders
        return [domain for domain in domains if leaders[domain] and slices[domain] >= slice_count]
    slices = capacity.slices
    return [domain for domain in domains if slices[domain] >= slice_count]


def _prioritize_leader_domain(capacity: _LevelCapacity, domains: list[int], slice_count: int) -> list[int]:
    """Move to the front the first domain in which the leader leaves capacity for `slice_count` slices overall."""
    surplus = sum(capacity.slices[domain] for domain in domains) - slice_count
    for position, domain in enumerate(domains):
        if capacity.leaders[domain] and capacity.slices[domain] - capacity.slices_with_leader[domain] <= surplus:
            return [domain, *domains[:position], *domains[position + 1 :]]
    return domains

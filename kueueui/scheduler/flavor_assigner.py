"""The flavor assignment of one Workload, as in Kueue's `flavorassigner` and `Scheduler.getAssignments`."""

from bisect import bisect_left
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from kueueui.records.base import FlavorResource, MilliQuantity
from kueueui.records.job_diagnosis import ResourceGroupRequest, WorkloadRequest
from kueueui.scheduler.preemption import PreemptionResult, get_targets
from kueueui.scheduler.releases import Feature
from kueueui.scheduler.snapshot import Snapshot, Usage, WorkloadInfo
from kueueui.scheduler.topology.snapshot import TopologyRequests


class Mode(IntEnum):
    NO_FIT = 0
    PREEMPT = 1
    FIT = 2


class Assignment(NamedTuple):
    mode: Mode
    groups: Sequence[ResourceGroupRequest]  # the request, at the pod count that was assigned
    flavors: tuple[str, ...] = ()  # of each of `groups`; for NO_FIT, of those before the first that has none
    usage: Usage = Usage()
    borrowing: int = 0  # the height of the lowest cohort whose quota covers the usage; 0 within nominal quota
    next_flavor_indexes: tuple[int, ...] = ()  # where each group's search resumes on a retry; empty to start over
    contested: frozenset[FlavorResource] = frozenset()  # what needs preemption
    preemption: PreemptionResult = PreemptionResult()
    pod_reduction: int = 0  # the pods that partial admission leaves out
    lacks_topology: bool = False  # the pods cannot be placed now; with NO_FIT, not on empty nodes either

    @property
    def is_admissible(self) -> bool:
        """Whether the Workload is admitted, at once or after its preemption targets have stopped."""
        return self.mode == Mode.FIT or bool(self.preemption.targets)

    @property
    def topology_requests(self) -> TopologyRequests:
        groups = self.groups  # `zip` with `strict` takes twice as long
        return [(groups[index], flavor) for index, flavor in enumerate(self.flavors) if groups[index].placement]


# Kueue's `preemptionMode`, worst first. They are plain integers, since enum lookups dominate the innermost loop.
_NO_FIT, _NO_CANDIDATES, _PREEMPT, _RECLAIM, _FIT = range(5)


class _FlavorFit(NamedTuple):
    mode: int  # the worst of the flavor's resources
    borrowing: int  # of that worst resource
    max_borrowing: int = 0
    contested: tuple[FlavorResource, ...] = ()


def get_assignment(snapshot: Snapshot, workload: WorkloadInfo, first_flavor_indexes: Sequence[int] = ()) -> Assignment:
    """Assign flavors to `workload`, and find its preemption targets if it needs any. `snapshot` is unchanged.

    `first_flavor_indexes` is the `next_flavor_indexes` of the previous attempt. A Workload that is not admissible is
    not placed on nodes: see `reserve_topology`.
    """
    assignment = _assign_workload(snapshot, workload, first_flavor_indexes)
    return reserve_topology(snapshot, assignment) if assignment.preemption.targets else assignment


def _assign_workload(snapshot: Snapshot, workload: WorkloadInfo, first_flavor_indexes: Sequence[int]) -> Assignment:
    request = workload.request
    if request is None:
        return Assignment(Mode.NO_FIT, ())
    assigner = _FlavorAssigner(snapshot, workload, first_flavor_indexes)
    assignment = assigner.assign_with_targets(request.groups)
    if (
        not assignment.is_admissible
        and request.max_pod_reduction
        and Feature.PARTIAL_ADMISSION in snapshot.config.features
    ):

        @cache
        def assign_reduced(pod_reduction: int) -> Assignment:
            return assigner.assign_with_targets(reduce_request(request, pod_reduction))

        reductions = range(request.max_pod_reduction + 1)
        pod_reduction = bisect_left(reductions, True, key=lambda count: assign_reduced(count).is_admissible)
        if pod_reduction in reductions:
            assignment = assign_reduced(pod_reduction)._replace(pod_reduction=pod_reduction)
    return assignment


def get_final_assignment(snapshot: Snapshot, workload: WorkloadInfo) -> Assignment:
    """Repeat `get_assignment` as Kueue does while untried flavors remain. If every attempt fails, return the first.

    Only a Workload that fits is placed on nodes.
    """

    def attempt_assignment(first_flavor_indexes: Sequence[int]) -> Assignment:
        result = _assign_workload(snapshot, workload, first_flavor_indexes)
        # The cycle would skip a nominee that lacks quota.
        return result._replace(mode=Mode.PREEMPT) if result.mode == Mode.FIT and result.contested else result

    first = assignment = attempt_assignment(())
    tried_indexes: set[tuple[int, ...]] = {()}
    while not assignment.is_admissible:
        if assignment.next_flavor_indexes in tried_indexes:
            return first
        tried_indexes.add(assignment.next_flavor_indexes)
        assignment = attempt_assignment(assignment.next_flavor_indexes)
    return assignment


def reduce_request(request: WorkloadRequest, pod_reduction: int) -> Sequence[ResourceGroupRequest]:
    """Interpolate between `groups` and `min_groups`. That is exact, since only one pod set may have a `minCount`."""
    groups = []
    for group, min_group in zip(request.groups, request.min_groups, strict=True):
        minimums = dict(min_group.requests)
        requests = tuple(
            (resource, amount - (amount - minimums.get(resource, 0)) * pod_reduction // request.max_pod_reduction)
            for resource, amount in group.requests
        )
        placement = group.placement
        if placement and placement != min_group.placement:
            placement = replace(placement, count=placement.count - pod_reduction)
        groups.append(replace(group, requests=requests, placement=placement))
    return groups


def reserve_topology(snapshot: Snapshot, assignment: Assignment) -> Assignment:
    """Kueue's `updateAssignmentForTAS`: place a preemptor, so that later heads of the cycle cannot take its nodes."""
    if not (requests := assignment.topology_requests):
        return assignment
    targets = assignment.preemption.targets
    with snapshot.simulate_removal(targets):
        topology_usage = snapshot.find_topology_assignment(requests, simulate_empty=not targets)
    return assignment._replace(usage=Usage(assignment.usage.quota, topology_usage or ()))


class _FlavorAssigner:
    def __init__(self, snapshot: Snapshot, workload: WorkloadInfo, first_flavor_indexes: Sequence[int]) -> None:
        self._snapshot, self._tree, self._workload = snapshot, snapshot.tree, workload
        self._queue = self._tree.queues[workload.cluster_queue]
        self._spec = self._tree.specs[workload.cluster_queue]
        self._first_flavor_indexes = first_flavor_indexes
        self._features = snapshot.config.features
        self._potential_available = self._tree.get_potential_available(workload.cluster_queue)

    def assign_with_targets(self, groups: Sequence[ResourceGroupRequest]) -> Assignment:
        assignment = self._assign_flavors(groups)
        if assignment.mode != Mode.NO_FIT and assignment.topology_requests:
            assignment = self._assign_topology(assignment)
        if assignment.mode != Mode.PREEMPT:
            return assignment
        quota = tuple([item for item in assignment.usage.quota if item[1]])
        result = get_targets(self._snapshot, self._workload, quota, assignment.contested, assignment.topology_requests)
        return assignment._replace(preemption=result)

    def _assign_flavors(self, groups: Sequence[ResourceGroupRequest]) -> Assignment:
        """Choose greedily: a group's flavor is not reconsidered for the sake of a later group."""
        usage: dict[FlavorResource, MilliQuantity] = {}
        flavors: list[str] = []
        next_indexes: list[int] = []
        contested: list[FlavorResource] = []
        borrowing, mode = 0, Mode.FIT
        for index, group in enumerate(groups):
            first_index = self._first_flavor_indexes[index] if index < len(self._first_flavor_indexes) else 0
            found = self._find_flavor(group, first_index, usage)
            if found is None:
                # Kueue keeps nothing of a pod set that failed, not even its other groups' progress.
                kept_count = next(position for position, other in enumerate(groups) if other.pod_set == group.pod_set)
                del next_indexes[kept_count:]
                mode = Mode.NO_FIT
                break
            flavor, fit, next_index = found
            flavors.append(flavor)
            next_indexes.append(next_index)
            contested += fit.contested
            borrowing = max(borrowing, fit.max_borrowing)
            # When borrowing ranks first, a resource that fits by borrowing hides one that needs preemption. Kueue
            # then nominates the Workload as fitting, preempts nothing, and skips it in every cycle.
            if fit.mode != _FIT:
                mode = Mode.PREEMPT
            for resource, amount in group.requests:
                usage[flavor, resource] = usage.get((flavor, resource), 0) + amount
        next_flavor_indexes = tuple(next_indexes) if any(next_indexes) else ()
        quota = Usage(tuple(usage.items()))
        return Assignment(mode, groups, tuple(flavors), quota, borrowing, next_flavor_indexes, frozenset(contested))

    def _assign_topology(self, assignment: Assignment) -> Assignment:
        requests, fits_quota = assignment.topology_requests, assignment.mode == Mode.FIT
        if fits_quota and (topology_usage := self._snapshot.find_topology_assignment(requests)) is not None:
            return assignment._replace(usage=Usage(assignment.usage.quota, topology_usage))
        if Feature.TAS_PREEMPTION not in self._features:  # only a Workload that fits its quota is placed
            return assignment._replace(mode=Mode.NO_FIT, lacks_topology=True) if fits_quota else assignment
        if (topology := self._snapshot.topology) and not topology.empty.has_idle_capacity(requests):
            return assignment._replace(mode=Mode.NO_FIT, lacks_topology=True)
        # Kueue contests every resource of a pod set that it places now, since any holder of one may use its nodes.
        pod_sets = {group.pod_set for group, flavor in requests if group.is_placed_in(flavor)}
        placed = {
            (flavor, resource)
            for group, flavor in zip(assignment.groups, assignment.flavors, strict=True)
            if group.pod_set in pod_sets
            for resource, _ in group.requests
        }
        return assignment._replace(
            mode=Mode.PREEMPT, contested=assignment.contested | placed, lacks_topology=fits_quota
        )

    def _find_flavor(
        self, group: ResourceGroupRequest, first_index: int, usage: dict[FlavorResource, MilliQuantity]
    ) -> tuple[str, _FlavorFit, int] | None:
        """Kueue's `findFlavorForPodSets`. Return the flavor, its fit, and the index at which a retry resumes."""
        best: tuple[str, _FlavorFit] | None = None
        for index in range(first_index, len(group.flavors)):
            flavor = group.flavors[index]
            fit = self._fit_flavor(group, flavor, usage)
            if fit is None:
                continue
            if Feature.FLAVOR_FUNGIBILITY not in self._features:
                if fit.mode == _FIT:
                    return flavor, fit, 0
            elif not self._should_try_next_flavor(fit):
                return flavor, fit, 0 if flavor in self._queue.last_flavors else index + 1
            if best is None or self._rank_fit(fit.mode, fit.borrowing) > self._rank_fit(
                best[1].mode, best[1].borrowing
            ):
                best = flavor, fit
        return (*best, 0) if best else None

    def _fit_flavor(
        self, group: ResourceGroupRequest, flavor: str, usage: dict[FlavorResource, MilliQuantity]
    ) -> _FlavorFit | None:
        worst_mode, worst_borrowing, max_borrowing = _FIT, 0, 0
        worst_rank = None
        contested = []
        for resource, amount in group.requests:
            flavor_resource = flavor, resource
            mode, borrowing = self._fit_resource(flavor_resource, amount + usage.get(flavor_resource, 0))
            if mode == _NO_FIT:
                return None
            if mode != _FIT:
                contested.append(flavor_resource)
            elif not borrowing or (worst_mode == _FIT and borrowing == worst_borrowing):  # it cannot rank worse
                continue
            max_borrowing = max(max_borrowing, borrowing)
            if (rank := self._rank_fit(mode, borrowing)) < (worst_rank or self._rank_fit(_FIT, 0)):
                worst_mode, worst_borrowing, worst_rank = mode, borrowing, rank
        if Feature.RANK_FLAVORS_BY_BORROWING not in self._features:
            worst_borrowing = max_borrowing
        return _FlavorFit(worst_mode, worst_borrowing, max_borrowing, tuple(contested))

    def _fit_resource(self, flavor_resource: FlavorResource, amount: MilliQuantity) -> tuple[int, int]:
        """Kueue's `fitsResourceQuota`. Return the mode and the borrowing level."""
        tree, queue = self._tree, self._queue
        if amount > self._potential_available.get(flavor_resource, 0):
            return _NO_FIT, 0
        borrowing, may_reclaim = self._find_lowest_subtree(flavor_resource, amount)
        if amount <= tree.get_available_quota(queue, flavor_resource):
            return _FIT, borrowing
        if amount <= queue.subtree_quota[flavor_resource] or may_reclaim or self._can_preempt_while_borrowing():
            return self._simulate_preemption(flavor_resource, amount, borrowing)
        if (
            Feature.ORACLE_TRIES_WITHIN_QUEUE in self._features
            and self._spec.preemption.within_cluster_queue != "Never"
        ):
            mode, borrowing = self._simulate_preemption(flavor_resource, amount, borrowing)
            if mode != _NO_CANDIDATES:
                return mode, borrowing
        return _NO_FIT, 0

    def _simulate_preemption(
        self, flavor_resource: FlavorResource, amount: MilliQuantity, borrowing: int
    ) -> tuple[int, int]:
        """Kueue's preemption oracle. Return the mode, and the borrowing level once the targets have stopped."""
        snapshot, queue_name = self._snapshot, self._queue.name
        finds_no_candidates = Feature.ORACLE_FINDS_NO_CANDIDATES in self._features
        if not finds_no_candidates and amount > self._tree.get_unused_quota(self._queue, flavor_resource):
            return _PREEMPT, borrowing
        quota = ((flavor_resource, amount),)
        targets = get_targets(snapshot, self._workload, quota, (flavor_resource,), explains_failure=False).targets
        if finds_no_candidates and not targets:
            return _NO_CANDIDATES, borrowing
        if targets and Feature.RANK_FLAVORS_BY_BORROWING in self._features:
            with snapshot.simulate_target_removal(targets, queue_name, with_topology=False):
                borrowing, _ = self._find_lowest_subtree(flavor_resource, amount)
        return _PREEMPT if any(target.cluster_queue == queue_name for target in targets) else _RECLAIM, borrowing

    def _find_lowest_subtree(self, flavor_resource: FlavorResource, amount: MilliQuantity) -> tuple[int, bool]:
        height, is_below_root = self._tree.find_lowest_subtree(self._queue, flavor_resource, amount)
        return (1, False) if height and Feature.HIERARCHICAL_RECLAIM not in self._features else (height, is_below_root)

    def _can_preempt_while_borrowing(self) -> bool:
        policy = self._spec.preemption
        is_fair_sharing = bool(self._snapshot.config.fair_sharing_strategies)
        return policy.borrow_within_cohort != "Never" or (is_fair_sharing and policy.reclaim_within_cohort != "Never")

    def _should_try_next_flavor(self, fit: _FlavorFit) -> bool:
        return (
            fit.mode == _NO_CANDIDATES
            or (fit.mode != _FIT and not self._spec.prefers_preempting)
            or (fit.borrowing > 0 and self._spec.avoids_borrowing)
        )

    def _rank_fit(self, mode: int, borrowing: int) -> tuple[bool, int, int]:
        """The order of Kueue's `isPreferred`: higher is better."""
        features = self._features
        if Feature.RANK_FLAVORS_BY_BORROWING not in features or Feature.FLAVOR_FUNGIBILITY not in features:
            return True, mode, 0
        if Feature.RANK_FLAVORS_BY_BORROWING_HEIGHT not in features:
            borrowing = min(borrowing, 1)
        is_viable = mode != _NO_CANDIDATES or Feature.RANK_NO_CANDIDATES_LAST not in features
        return (is_viable, -borrowing, mode) if self._ranks_borrowing_first() else (is_viable, mode, -borrowing)

    def _ranks_borrowing_first(self) -> bool:
        if preference := self._spec.flavor_preference:
            return (preference == "PreemptionOverBorrowing") == (Feature.UNSWAPPED_FLAVOR_PREFERENCE in self._features)
        return self._spec.avoids_borrowing and Feature.IMPLICIT_FLAVOR_PREFERENCE in self._features

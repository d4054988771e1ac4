"""Queries on a ClusterQueue's shared state: its available quota and who holds the rest."""

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter

from kueueui.records.base import FlavorResource, MilliQuantity
from kueueui.records.job_diagnosis import WorkloadRequest
from kueueui.records.queue_state import CohortState, Holders, JobSummary, SharedState
from kueueui.records.verdict import MAX_OBJECTS, Ref
from kueueui.scheduler.quota_bounds import find_shortfalls, sum_requests_by_flavor

# The flavor resources that a job competes for, each with whether its request exceeds the queue's nominal quota.
type ContestedResources = tuple[tuple[FlavorResource, bool], ...]
type _HolderShare = tuple[float, JobSummary, str, MilliQuantity]  # fraction of quota, holder, resource, quantity


def _get_holders(summaries: Sequence[Holders], flavor_resource: FlavorResource) -> Holders:
    """Return the summary for `flavor_resource`, or an empty one."""
    for summary in summaries:
        if summary.flavor_resource == flavor_resource:
            return summary
    return Holders(flavor_resource)


def _select_largest_shares(shares: list[_HolderShare]) -> Iterable[_HolderShare]:
    """Return the largest share of each of the MAX_OBJECTS largest holders."""
    largest: dict[Ref, _HolderShare] = {}
    for share in sorted(shares, key=itemgetter(0), reverse=True):
        largest.setdefault(share[1].job, share)
        if len(largest) == MAX_OBJECTS:
            break
    return largest.values()


class QuotaAvailability:
    """The quota of one ClusterQueue, used to render the verdicts of its pending jobs."""

    def __init__(self, shared_state: SharedState, queue: str) -> None:
        self.name = queue
        self.queue_state = shared_state.queues[queue]
        tree_name = self.queue_state.cohort_tree
        self.cohort_state = shared_state.cohort_trees.get(tree_name) or CohortState(tree_name)
        self.quotas = {quota.flavor_resource: quota for quota in self.queue_state.quotas}
        self.available = dict.fromkeys(self.quotas, 0) | shared_state.get_available(queue)
        self.deficits = dict(self.cohort_state.deficits.get(queue, ()))
        # Negative where usage exceeds the quota.
        self.net_available = self.available | {key: -deficit for key, deficit in self.deficits.items()}
        self.has_several_flavors = self.queue_state.queue.has_several_flavors
        # The flavor resources of whose nominal quota other ClusterQueues use a part.
        self.lent_resources = {
            key for key, quota in self.quotas.items() if quota.used + self.available[key] < quota.nominal
        }
        self._shares_by_item: dict[tuple[FlavorResource, bool], list[_HolderShare]] = {}

    def get_shortfalls(self, request: WorkloadRequest) -> dict[FlavorResource, MilliQuantity]:
        """Return the requested quantity of each flavor resource whose available quota is insufficient.

        Flavors whose maximum quota is also insufficient are omitted, unless no other flavor remains.
        """
        shortfalls, infeasible_flavors = {}, set()
        for _, flavor_resource, requested in find_shortfalls(request.min_groups or request.groups, self.available):
            if quota := self.quotas.get(flavor_resource):
                shortfalls[flavor_resource] = requested
                if requested > quota.maximum:
                    infeasible_flavors.add(flavor_resource[0])
        if not infeasible_flavors:
            return shortfalls
        feasible_shortfalls = {
            (flavor, resource): requested
            for (flavor, resource), requested in shortfalls.items()
            if flavor not in infeasible_flavors
        }
        return feasible_shortfalls or shortfalls

    def get_contested_resources(
        self, request: WorkloadRequest, shortfalls: Mapping[FlavorResource, MilliQuantity]
    ) -> ContestedResources:
        """Return the flavor resources in `shortfalls`, or else the one with the largest requested/available ratio."""
        contested = shortfalls
        if not contested:
            requests = [
                (flavor_resource, requested)
                for flavor_resource, requested in sum_requests_by_flavor(request.groups).items()
                if requested and flavor_resource in self.quotas
            ]
            requests.sort(key=lambda item: item[1] / (self.available[item[0]] or 1))
            contested = dict(requests[-1:])
        return tuple(
            [
                (flavor_resource, requested > self.quotas[flavor_resource].nominal)
                for flavor_resource, requested in contested.items()
            ]
        )

    def list_largest_holders(self, contested: ContestedResources) -> list[tuple[JobSummary, str, MilliQuantity]]:
        """Return (holder, resource, quantity) for the jobs that would release `contested` quota, largest first."""
        shares = [share for item in contested for share in self._list_holder_shares(item)]
        return [share[1:] for share in _select_largest_shares(shares)]

    def _list_holder_shares(self, item: tuple[FlavorResource, bool]) -> list[_HolderShare]:
        if (shares := self._shares_by_item.get(item)) is None:
            flavor_resource, must_borrow = item
            _, resource = flavor_resource
            entries = _get_holders(self.queue_state.holders, flavor_resource).largest
            entries += _get_holders(self.cohort_state.borrowers, flavor_resource).largest
            if must_borrow or not entries:
                entries += _get_holders(self.cohort_state.holders, flavor_resource).largest
            # Different resources are compared as fractions of their maximum quota.
            maximum = max([quota.maximum for quota in self.queue_state.quotas if quota.flavor_resource[1] == resource])
            shares = [(quantity / (maximum or 1), holder, resource, quantity) for quantity, holder in entries]
            self._shares_by_item[item] = shares = sorted(shares, key=itemgetter(0), reverse=True)
        return shares

    def list_borrowing_queues(self, contested: ContestedResources) -> list[str]:
        """Return the other ClusterQueues that borrow a `contested` resource which this queue has lent."""
        names = dict.fromkeys(
            holder.cluster_queue
            for flavor_resource, _ in contested
            if flavor_resource in self.lent_resources
            for _, holder in _get_holders(self.cohort_state.borrowers, flavor_resource).largest
        )
        return [name for name in names if name != self.name]

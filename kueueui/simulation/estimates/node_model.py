"""The nodes of one cohort tree's flavors that have a Topology, as the input of the forecasts."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from kueueui.records.base import FlavorResourceQuantities
from kueueui.records.job_diagnosis import PodPlacement, WorkloadRequest
from kueueui.records.pods import PodSpec
from kueueui.scheduler.releases import Features
from kueueui.scheduler.topology.flavor_snapshot import FlavorSnapshot
from kueueui.scheduler.topology.snapshot import TopologySnapshot
from kueueui.simulation.estimates.simulated_jobs import SimulatedJob, get_workload_request

type EmptyFlavors = Mapping[str, FlavorSnapshot]  # by name: the capacity that pods outside Kueue leave


def list_overlapping_flavors(flavors: EmptyFlavors, names: Collection[str]) -> set[str]:
    """Return the `flavors` that have a domain in common with one of `names`."""
    leaf_ids = {leaf_id for name in names if name in flavors for leaf_id in flavors[name].tree.leaf_ids}
    return {name for name, flavor in flavors.items() if not leaf_ids.isdisjoint(flavor.tree.leaf_ids)}


class NodeModel:
    def __init__(self, flavors: EmptyFlavors, features: Features, holders: Iterable[SimulatedJob]) -> None:
        """`holders` are those of every cohort tree that uses these nodes."""
        self.holders = sorted((job for job in holders if job.topology_usage), key=lambda job: job.key)
        self.leaf_count = sum(len(flavor.tree.leaf_ids) for flavor in flavors.values())
        self.current = TopologySnapshot(flavors, features)
        self.long_running = self.current.copy()  # has only the usage of the jobs that do not end
        for holder in self.holders:
            self.current.add_usage(holder.topology_usage)
            if holder.never_ends:
                self.long_running.add_usage(holder.topology_usage)
        self._max_allocatable: dict[str, dict[str, int]] = defaultdict(dict)  # by flavor and resource
        for name, flavor in flavors.items():
            self._max_allocatable[name] = {
                resource: max(column) for resource, column in flavor.tree.allocatable.items()
            }
        self._requests: dict[tuple[FlavorResourceQuantities, int], WorkloadRequest] = {}

    def attach_placement(self, job: SimulatedJob) -> SimulatedJob:
        """Give a job that has had quota a request for nodes, which it makes when it is requeued or replayed.

        Its pod sets are not stored, so its usage is divided into equal pods that may go to any domain.
        """
        key = job.usage, max(1, job.pod_count)
        if key not in self._requests:
            groups = []
            for group in get_workload_request(job).groups:
                maximums = self._max_allocatable[group.flavors[0]]
                requests = tuple(
                    (resource, min(amount // key[1], maximums[resource]))
                    for resource, amount in group.requests
                    if resource in maximums and resource != "pods"
                )
                placement = PodPlacement(key[1], PodSpec(requests=requests)) if requests else None
                groups.append(replace(group, pod_set=group.flavors[0], placement=placement))
            self._requests[key] = WorkloadRequest(tuple(groups))
        return replace(job, workload_request=self._requests[key])

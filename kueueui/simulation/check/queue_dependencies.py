"""Determines which objects can affect the jobs of some ClusterQueues, so that callers can skip reading the rest."""

from collections.abc import Collection, Sequence

from kueueui.diagnosis.rules.queue_resolution import list_flavor_names
from kueueui.records.base import Record
from kueueui.records.cluster_config import KueueConfig
from kueueui.records.queues import ClusterQueue, Cohort, ResourceFlavor
from kueueui.scheduler.resource_node import group_by_cohort_tree


class QueueDependencies:
    """The dependencies of the ClusterQueues in `queue_names`, derived from the cluster's `config_records`."""

    def __init__(self, config_records: Sequence[Record], queue_names: Collection[str]) -> None:
        all_queues = [record for record in config_records if isinstance(record, ClusterQueue)]
        cohorts = {record.name: record for record in config_records if isinstance(record, Cohort)}
        self.queues = [queue for queue in all_queues if queue.name in queue_names]
        # `self.queues` and every queue that they can borrow from, or with which they can share a Topology's nodes.
        self.cohort_queue_names: set[str] = set()
        for tree_queues, _ in group_by_cohort_tree(all_queues, cohorts).values():
            if any(queue.name in queue_names for queue in tree_queues):
                self.cohort_queue_names.update(queue.name for queue in tree_queues)
        flavors = {record.name for record in config_records if isinstance(record, ResourceFlavor) and record.topology}
        topology_queue_names = {queue.name for queue in all_queues if flavors.intersection(list_flavor_names(queue))}
        # With topology-aware scheduling, admission depends on node capacity, and therefore on every pod.
        self.uses_topology = not topology_queue_names.isdisjoint(self.cohort_queue_names)
        if self.uses_topology:
            self.cohort_queue_names |= topology_queue_names
        # With waitForPodsReady.blockAdmission, a job in any queue can block admission in every other queue.
        self.blocks_admission = any(
            isinstance(record, KueueConfig) and record.pods_ready and record.pods_ready.block_admission
            for record in config_records
        )

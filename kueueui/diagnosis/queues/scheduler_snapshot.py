"""Builds the scheduler's Snapshot of one cohort tree from the diagnosis's state."""

from collections.abc import Mapping

from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.topology_cache import build_topology_snapshot
from kueueui.records.queue_state import ClusterState
from kueueui.scheduler.quota_bounds import Quantities
from kueueui.scheduler.releases import Feature
from kueueui.scheduler.resource_node import CohortTree, build_standalone_tree
from kueueui.scheduler.snapshot import SchedulerConfig, Snapshot, WorkloadInfo, build_scheduler_config
from kueueui.scheduler.usage_ledger import UsageLedger


def restore_scheduler_config(cluster: ClusterState) -> SchedulerConfig:
    features = frozenset(feature for feature in Feature if feature in cluster.features)
    return SchedulerConfig(features, cluster.fair_sharing_strategies)


def build_snapshot(
    store: ObjectStore,
    tree: CohortTree,
    holders: Mapping[str, dict[str, WorkloadInfo]] | None,
    ledger: UsageLedger | None = None,
) -> Snapshot:
    """Return a Snapshot that the caller may mutate. `tree` must include the usage of `holders`.

    `holders` is by ClusterQueue and key. If it is None, no job preempts.
    """
    snapshot = _build_empty_snapshot(store, tree.copy(), ledger)
    if holders is not None:
        snapshot.workloads = {name: workloads.copy() for name, workloads in holders.items()}
        snapshot.has_candidates = True
    return snapshot


def build_scan_snapshot(store: ObjectStore, tree: CohortTree, queue_name: str, available: Quantities) -> Snapshot:
    """Unless borrowing decides the flavor, the `available` quota stands in for the cohort, which is much faster."""
    queue = tree.specs[queue_name]
    private_tree = tree.copy() if queue.avoids_borrowing else build_standalone_tree(queue, available)
    return _build_empty_snapshot(store, private_tree)


def _build_empty_snapshot(store: ObjectStore, tree: CohortTree, ledger: UsageLedger | None = None) -> Snapshot:
    config = build_scheduler_config(store.config, store.features)
    snapshot = Snapshot(tree, (), config, build_topology_snapshot(store, tree.flavor_names), ledger)
    snapshot.has_candidates = False
    return snapshot

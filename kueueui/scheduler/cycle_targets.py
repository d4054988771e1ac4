"""The preemption targets of one cycle, as in Kueue's `PreemptedWorkloads`."""

from collections.abc import Collection, Iterable
from contextlib import nullcontext

from kueueui.scheduler.releases import Feature
from kueueui.scheduler.snapshot import Snapshot, Usage, WorkloadInfo

_NO_REMOVAL = nullcontext()


class CycleTargets:
    """Kueue removes and restores all targets for each entry. This keeps a second snapshot without them instead."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.workloads: dict[str, WorkloadInfo] = {}  # by key
        self._snapshot = snapshot
        self._projected: Snapshot | None = None  # once there are targets, if their removal is the same for each entry

    def has_any(self, targets: Iterable[WorkloadInfo]) -> bool:
        return any(target.key in self.workloads for target in targets)

    def add_targets(self, targets: Iterable[WorkloadInfo]) -> None:
        for target in targets:
            self.workloads[target.key] = target
            if Feature.CREDIT_TARGET_QUEUES in self._snapshot.config.features:
                self._projected = self._projected or self._snapshot.copy_usage()
                self._projected.remove_usage(target.cluster_queue, target.usage)

    def add_usage(self, queue: str, usage: Usage) -> None:
        """Add `usage` to the snapshot, from which the caller must remove it after the cycle."""
        self._snapshot.add_usage(queue, usage)
        if self._projected:
            self._projected.add_usage(queue, usage)

    def check_fit(self, queue: str, usage: Usage, own_targets: Collection[WorkloadInfo]) -> tuple[bool, bool]:
        """Return whether the quota, and whether the nodes, are free once these and `own_targets` have stopped."""
        snapshot = self._projected or self._snapshot
        targets = [target for target in own_targets if target.key not in self.workloads]
        if not self._projected and Feature.SIMULATE_TARGET_REMOVAL in snapshot.config.features:
            targets += self.workloads.values()
        # Most entries have no targets, and a generator's context manager would cost more than their test.
        with snapshot.simulate_target_removal(targets, queue, bool(usage.topology)) if targets else _NO_REMOVAL:
            has_nodes = not (usage.topology and snapshot.topology) or snapshot.topology.can_fit(usage.topology)
            return snapshot.has_quota_for(queue, usage.quota), has_nodes

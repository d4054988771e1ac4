"""Compares the flavor assignment of one Workload across Kueue releases."""

from collections.abc import Sequence
from dataclasses import replace

from kueueui.scheduler.flavor_assigner import get_assignment
from kueueui.scheduler.releases import Features
from kueueui.scheduler.snapshot import Snapshot, WorkloadInfo


def depends_on_release(snapshot: Snapshot, workload: WorkloadInfo, feature_sets: Sequence[Features]) -> bool:
    """Return whether the admission, flavors or preemption targets of `workload` differ between `feature_sets`."""
    if len(feature_sets) < 2:
        return False
    config, outcomes = snapshot.config, set()
    try:
        for features in feature_sets:
            snapshot.config = replace(config, features=features)
            assignment = get_assignment(snapshot, workload)
            target_keys = frozenset(target.key for target in assignment.preemption.targets)
            outcome = assignment.flavors, assignment.pod_reduction, target_keys
            outcomes.add(outcome if assignment.is_admissible else None)
    finally:
        snapshot.config = config
    return len(outcomes) > 1

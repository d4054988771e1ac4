"""Brings the shared state and the wait reasons up to date with the jobs.

One admission affects the other jobs of its ClusterQueue and cohort. The JobTable therefore only marks queues as dirty,
and `reconcile_queues` recomputes each affected queue and cohort tree once per batch.

A pass scans the outdated queues, resolves their contention and reports the shared state. In a large tree it takes long
enough to delay the next change, so it can run in slices, between which the jobs that changed themselves are reported.
A scan that such a change outdates is repeated in the next pass, so that each pass ends under any rate of change.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice

from kueueui.diagnosis.queues.job_table import JobTable
from kueueui.diagnosis.queues.state_updater import StateUpdater
from kueueui.diagnosis.queues.wait_updater import WaitUpdater
from kueueui.diagnosis.state.indexer import Indexer

_MIN_QUEUES_FOR_SLICING = 32  # in the affected cohort trees


@dataclass
class ChangedKeys:
    """The keys that one batch changed. A key that is no longer in the engine's state was removed."""

    diagnoses: set[str] = field(default_factory=set)
    queues: set[str] = field(default_factory=set)
    cohort_trees: set[str] = field(default_factory=set)
    pending_queues: set[str] = field(default_factory=set)

    def add_keys(self, other: ChangedKeys) -> None:
        for name, keys in vars(other).items():
            getattr(self, name).update(keys)


class QueueTracker:
    def __init__(self, indexer: Indexer, jobs: JobTable, pause: Callable[[], None]) -> None:
        self.states = StateUpdater(indexer, jobs)
        self.waits = WaitUpdater(indexer, jobs, self.states, pause)
        self.defers_scans = False  # while true, only the order of the pending jobs is updated in step 4
        self.has_unfinished_pass = False  # the shared state is then incomplete, and its changes are not yet reported
        self._indexer, self._jobs, self._pause = indexer, jobs, pause
        self._queues_to_scan: set[str] = set()
        self._remaining_queues: set[str] | None = None  # those that the pass has yet to scan, once it has begun
        # Since the previous pass finished.
        self._scanned_queues: set[str] = set()
        self._dirty_trees: set[str] = set()
        self._dirty_queues: set[str] = set()

    @property
    def has_outdated_scans(self) -> bool:
        return bool(self._queues_to_scan) and not self.defers_scans

    @property
    def has_deferred_work(self) -> bool:
        return self.has_unfinished_pass or self.has_outdated_scans or self.waits.deferred.has_outdated

    def invalidate_scan(self, name: str) -> None:
        """Scan ClusterQueue `name` again, because a value that its scan or its forecasts read has changed."""
        self._queues_to_scan.add(name)
        self._dirty_queues.add(name)

    def reconcile_queues(self, max_scans: int | None = None) -> ChangedKeys:
        """Update the shared state and wait reasons, and return everything that changed since the previous call.

        With `max_scans`, a long pass advances by one slice, unless a changed job's wait reasons depend on its result.
        """
        tree_names, jobs, states, waits = self._indexer.tree_names, self._jobs, self.states, self.waits
        queues_to_scan = self._queues_to_scan

        # 1. Update the cluster state. A change in blockAdmission affects every queue.
        if states.update_cluster_state():
            queues_to_scan.update(tree_names)
            max_scans = None

        # 2. Update the state and usage of each dirty queue.
        dirty_trees = set(states.shared_state.cohort_trees) - set(self._indexer.trees)
        changed_queues = jobs.dirty_queues | states.update_victims()
        for name in tuple(changed_queues):
            if name not in tree_names:
                for part in (states, waits, jobs):
                    part.remove_queue(name)
                for names in (changed_queues, queues_to_scan, self._remaining_queues or set(), self._scanned_queues):
                    names.discard(name)
                continue
            queues_to_scan.add(name)
            self._pause()
            if states.update_queue_state(name):
                dirty_trees.add(tree_names[name])

        # 3. Update the available quota of each affected cohort tree.
        for tree_name in dirty_trees:
            queue_names = states.update_available_quota(tree_name) - queues_to_scan
            queues_to_scan.update(name for name in queue_names if not waits.is_scan_valid(name))

        # 4. Update the wait reasons.
        self._dirty_trees |= dirty_trees
        self._dirty_queues |= jobs.dirty_queues
        if self.defers_scans:
            for name in queues_to_scan:
                waits.update_order(name)
            return self._pop_changed_keys()
        if max_scans is not None and self._is_pass_long():
            self._scan_queues(changed_queues)
            waits.apply_scan_updates(changed_queues)
            if all(map(waits.is_final, filter(None, map(jobs.diagnoses.get, jobs.changed_keys)))):
                return self._advance_pass(max_scans)
        self._scan_queues(queues_to_scan)
        return self._finish_pass()

    def _is_pass_long(self) -> bool:
        if self.has_unfinished_pass or self.waits.deferred.has_outdated:
            return True
        trees = self._indexer.trees
        tree_names = self._dirty_trees.union(map(self._indexer.tree_names.__getitem__, self._queues_to_scan))
        return sum(len(trees[name].queues) for name in tree_names if name in trees) >= _MIN_QUEUES_FOR_SLICING

    def _scan_queues(self, names: Iterable[str]) -> None:
        names = set(names)
        self.waits.scan_queues(names)
        self._scanned_queues |= names
        self._queues_to_scan -= names
        if self._remaining_queues:
            self._remaining_queues -= names

    def _advance_pass(self, max_scans: int) -> ChangedKeys:
        """Run up to `max_scans` of the pass's scans, or finish the pass if none remains."""
        if max_scans:
            if self._remaining_queues is None:
                self._remaining_queues = self._queues_to_scan.copy()
            if not self._remaining_queues:
                return self._finish_pass()
            self._scan_queues(islice(self._remaining_queues, max_scans))
        self.has_unfinished_pass = True
        return self._pop_changed_jobs()

    def _finish_pass(self) -> ChangedKeys:
        self.waits.apply_scan_updates(self._scanned_queues)
        self.waits.resolve_contention(self._scanned_queues, self._dirty_trees)
        self.waits.update_deferred_forecasts(self._dirty_queues)
        self._scanned_queues, self._dirty_trees, self._dirty_queues = set(), set(), set()
        self._remaining_queues, self.has_unfinished_pass = None, False
        return self._pop_changed_keys()

    def _pop_changed_jobs(self) -> ChangedKeys:
        changed = ChangedKeys(self._jobs.changed_keys, pending_queues=self.waits.reordered_queues)
        self._jobs.changed_keys, self._jobs.dirty_queues, self.waits.reordered_queues = set(), set(), set()
        return changed

    def _pop_changed_keys(self) -> ChangedKeys:
        changed = self._pop_changed_jobs()
        previous_states, changed.cohort_trees = self.states.pop_changes()
        changed.queues.update(previous_states)
        for name, previous in previous_states.items():
            state = self.states.shared_state.queues.get(name)
            if not previous or not state or previous.ordered != state.ordered:
                changed.pending_queues.add(name)
        return changed

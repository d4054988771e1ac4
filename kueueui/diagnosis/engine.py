"""The incremental diagnosis engine.

The result depends only on the current records, their coverage and the time, and not on the order of the changes.
The one exception is the start of a timeout after `observe_changes`.
While `has_deferred_work` is true, a large cohort tree's preemption forecasts lag, and with `max_scans` also its scans.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter

from msgspec.structs import force_setattr, replace

from kueueui.diagnosis.builder import TARGET_PREFIX
from kueueui.diagnosis.findings import build_catalog, count_stalled_jobs, find_idle_holders
from kueueui.diagnosis.job import diagnose_job, get_target_pod_sets
from kueueui.diagnosis.preemption_loops import find_preemption_loops
from kueueui.diagnosis.queues.job_table import JobTable
from kueueui.diagnosis.queues.scan import get_interned_reasons
from kueueui.diagnosis.queues.state_updater import QUEUE_STATE_PREFIX
from kueueui.diagnosis.queues.tracker import ChangedKeys, QueueTracker
from kueueui.diagnosis.queues.wait_updater import QUEUE_SCAN_PREFIX
from kueueui.diagnosis.render.verdict import VerdictRenderer
from kueueui.diagnosis.stall_detector import StallDetector
from kueueui.diagnosis.state.indexer import Indexer
from kueueui.diagnosis.state.owner_graph import DiagnosisTarget
from kueueui.records.base import Record, Timestamp
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.pods import PodSet
from kueueui.records.queue_state import Catalog, SharedState
from kueueui.records.snapshot import Changes, Snapshot
from kueueui.records.verdict import Verdict
from kueueui.scheduler.resource_node import CohortTree
from kueueui.scheduler.snapshot import Snapshot as SchedulerSnapshot

__all__ = ["ChangedKeys", "Engine", "diagnose_snapshot"]

# Retains the memoized parts of the catalog, so that a change recomputes only those that it invalidates.
_CATALOG_DEPENDENT = ("catalog",)


def diagnose_snapshot(snapshot: Snapshot) -> Engine:
    """Return a new Engine that has diagnosed all records in `snapshot`."""
    engine = Engine()
    engine.apply_changes(Changes(snapshot.now, snapshot.coverage, snapshot.records))
    while engine.has_deferred_work:
        engine.apply_changes(Changes(snapshot.now, snapshot.coverage))
    return engine


class Engine:
    """Maintains a JobDiagnosis for each job, and the SharedState, as records change.

    `pause` is called between ClusterQueues, and may raise to abort.
    """

    def __init__(self, pause: Callable[[], None] = lambda: None) -> None:
        self._indexer = Indexer()
        self._jobs = JobTable(self._indexer)
        self._tracker = QueueTracker(self._indexer, self._jobs, pause)
        self._stall_detector = StallDetector(self._indexer, self._jobs)
        self._loop_victims: dict[str, JobDiagnosis] = {}  # by key: the jobs that are preempted repeatedly
        self._keys_changed_in_pass: set[str] = set()
        self._preloaded: dict[str, Record] = {}  # by UID, until the first `apply_changes`
        self._postponed_keys: set[str] = set()  # the dirty keys that `preload_records` has not diagnosed
        self.store = self._indexer.store
        self.diagnoses = self._jobs.diagnoses
        self.pending_queues = self._jobs.pending_queues

    @property
    def now(self) -> Timestamp:
        return self.store.dependencies.now

    @property
    def shared_state(self) -> SharedState:
        return self._tracker.states.shared_state

    @property
    def has_deferred_work(self) -> bool:
        """Whether a large cohort tree's scans or preemption forecasts need another call of `apply_changes`."""
        return self._tracker.has_deferred_work

    @property
    def wake_at(self) -> Timestamp | None:
        """The next time at which a verdict may change although no record does."""
        if self.has_deferred_work:
            return self.now
        deadlines = self.store.dependencies.next_deadline, self._stall_detector.next_deadline
        return min(filter(None, (*deadlines, self._indexer.lease_expires_at)), default=None)

    def preload_records(self, changes: Changes) -> None:
        """Before the first `apply_changes`, index some of its records, and diagnose each job that has its Workload.

        This does not alter the result of that call, which skips the records that it is given as the same objects.
        """
        self._preloaded |= {record.uid: record for record in changes.changed}
        for key in self._index_changes(changes):
            target = None if key in self.diagnoses else self.get_target(key)
            if target and target.job and target.workload:
                self._postponed_keys.discard(key)
                self._diagnose_job(key)
            else:
                self._postponed_keys.add(key)

    def apply_changes(self, changes: Changes, max_scans: int | None = None) -> ChangedKeys:
        """Apply `changes`, recompute only the results that they invalidate, and return the keys that changed.

        With `max_scans`, it scans at most that many of a large cohort tree's queues whose own jobs are unchanged, and
        defers the rest. The result then has only diagnoses and pending queues, which agree with the shared state that
        was last reported. A call with 0 does no deferred work.
        """
        tracker = self._tracker

        # 1. Index the records.
        if self._preloaded:
            new_records = [record for record in changes.changed if self._preloaded.get(record.uid) is not record]
            changes = replace(changes, changed=new_records)
        dirty_keys = self._index_changes(changes) | self._postponed_keys
        self._preloaded, self._postponed_keys = {}, set()

        # 2. Diagnose the jobs whose own records changed, and the jobs that read them.
        self._diagnose_jobs(dirty_keys)

        # 3. Update the queue states and wait reasons.
        has_changed_stalled_job = not self._jobs.changed_keys.isdisjoint(self._stall_detector.stalls)
        changed = tracker.reconcile_queues(None if has_changed_stalled_job else max_scans)

        # 4. Diagnose again the jobs whose wait has outlasted its timeout, or no longer has.
        self._keys_changed_in_pass |= changed.diagnoses
        if not tracker.has_unfinished_pass:
            self._apply_stalls(changed)
        self._update_loop_victims(changed.diagnoses)
        return changed

    def _index_changes(self, changes: Changes) -> set[str]:
        """Return the keys of the jobs whose own records changed, and invalidate the jobs that read them."""
        owner_graph = self._indexer.owner_graph
        self._jobs.dirty_queues |= self._indexer.apply_changes(changes)
        dirty_keys, owner_graph.dirty_keys = owner_graph.dirty_keys, set()
        for key in dirty_keys:
            self.store.dependencies.invalidate_key((TARGET_PREFIX, key))
        return dirty_keys

    def _apply_stalls(self, changed: ChangedKeys) -> None:
        """Diagnose the jobs whose stall has changed, and add what that changes to `changed`."""
        keys, self._keys_changed_in_pass = self._keys_changed_in_pass, set()
        stalled_keys = self._stall_detector.update_stalls(keys)
        if stalled_keys and self._tracker.has_outdated_scans:  # a job stalls only if it fits now
            changed.add_keys(rescanned := self._tracker.reconcile_queues())
            stalled_keys |= self._stall_detector.update_stalls(rescanned.diagnoses)
        if stalled_keys := set(filter(self._indexer.owner_graph.get_target, stalled_keys)):
            self._diagnose_jobs(stalled_keys)
            changed.add_keys(self._tracker.reconcile_queues())

    @contextmanager
    def defer_wait_reasons(self) -> Iterator[None]:
        """Update wait reasons, heads and forecasts only once, at the end of a block that applies several batches."""
        was_deferring, self._tracker.defers_scans = self._tracker.defers_scans, True
        yield
        self._tracker.defers_scans = was_deferring
        self.apply_changes(Changes(self.now, self.store.coverage))

    def _update_loop_victims(self, changed_keys: set[str]) -> None:
        for key in changed_keys:
            job = self.diagnoses.get(key)
            if job and job.evictions and job.evictions.recent_preemptor_uids:
                self._loop_victims[key] = job
            elif self._loop_victims:
                self._loop_victims.pop(key, None)

    def observe_changes(self) -> None:
        """Declare that later changes happen at the time at which they are applied, so that they restart timeouts."""
        self._stall_detector.observe_changes()

    def _diagnose_jobs(self, dirty_keys: set[str]) -> None:
        """Diagnose the jobs with `dirty_keys` and those whose dependencies changed, and mark such queues as dirty.

        This repeats, because a job's `topology_usage` is a dependency of the jobs that wait for nodes.
        """
        while True:
            for dependent in self.store.dependencies.pop_invalidated():
                if isinstance(dependent, str):
                    dirty_keys.add(dependent)
                elif isinstance(dependent, tuple) and dependent[0] == QUEUE_STATE_PREFIX:
                    self._jobs.dirty_queues.add(dependent[1])
                elif isinstance(dependent, tuple) and dependent[0] == QUEUE_SCAN_PREFIX:
                    self._tracker.invalidate_scan(dependent[1])
            if not dirty_keys:
                return
            for key in dirty_keys:
                self._diagnose_job(key)
            dirty_keys = set()

    def _diagnose_job(self, key: str) -> None:
        dependencies, owner_graph = self.store.dependencies, self._indexer.owner_graph
        if target := owner_graph.get_target(key):
            stall = self._stall_detector.stalls.get(key)
            diagnosis = dependencies.track_reads(key, diagnose_job, self.store, owner_graph, target, stall)
            self._jobs.set_diagnosis(key, diagnosis)
        else:
            dependencies.remove_dependent(key)
            self._jobs.set_diagnosis(key, None)

    def pin_release(self) -> None:
        """Keep the release and its gates, whatever records are applied later: a manifest does not restart Kueue."""
        self._indexer.is_release_pinned = True

    def set_diagnoses(self, diagnoses: Mapping[str, JobDiagnosis | None]) -> None:
        """Set or delete diagnoses from another engine, by key. They compete for quota, but are not diagnosed here."""
        self._tracker.waits.discard_deferred_forecasts()
        self.replace_diagnoses(diagnoses)
        self._diagnose_jobs(set())
        self._update_loop_victims(self._tracker.reconcile_queues().diagnoses)
        self._stall_detector = StallDetector(self._indexer, self._jobs)  # the other engine has applied the timeouts

    def replace_diagnoses(self, diagnoses: Mapping[str, JobDiagnosis | None]) -> None:
        """Set or delete the diagnoses of jobs that have no records. The next `apply_changes` updates their queues."""
        for key, diagnosis in diagnoses.items():
            if diagnosis:  # Otherwise the first scan could skip no job, and would replace each.
                force_setattr(diagnosis, "wait_reasons", get_interned_reasons(diagnosis.wait_reasons))
            self._jobs.set_diagnosis(key, diagnosis)

    def get_cohort_tree(self, queue: str) -> CohortTree:
        """Return the tree that contains ClusterQueue `queue`. Callers must copy it before changing its usage."""
        return self._indexer.trees[self._indexer.tree_names[queue]]

    def build_snapshot(self, queue: str) -> SchedulerSnapshot:
        """Return a private copy of the scheduler's state for the cohort tree that contains `queue`."""
        return self._tracker.waits.build_snapshot(self.get_cohort_tree(queue))

    def find_key(self, uid: str) -> str | None:
        """Return the key of the diagnosis that covers the job, Workload or pod with `uid`."""
        return self._jobs.find_key(uid)

    def get_target(self, key: str) -> DiagnosisTarget | None:
        """Return the records that the job with `key` is diagnosed from. None for one from `set_diagnoses`."""
        return self._indexer.owner_graph.get_target(key)

    def get_pod_sets(self, key: str) -> tuple[PodSet, ...]:
        target = self.get_target(key)
        return get_target_pod_sets(self.store, target) if target else ()

    def build_catalog(self) -> Catalog:
        catalog = self.store.dependencies.track_reads(_CATALOG_DEPENDENT, build_catalog, self.store)
        loops = find_preemption_loops(
            self._loop_victims.values(),
            lambda uid: self.diagnoses.get(self.find_key(uid) or ""),
            self._indexer.tree_names,
        )
        return replace(
            catalog,
            findings=(*loops, *catalog.findings, *find_idle_holders(self._jobs.notable_holders.values())),
            stalled_jobs=count_stalled_jobs(self.diagnoses[key] for key in self._stall_detector.stalls),
        )

    def get_pending_keys(self, queue: str) -> list[str]:
        """Return the keys of the pending jobs in `queue`, head first, or an empty list if their order is unknown.

        "" is at the position of an unread Workload, or of an elastic job's growth.
        """
        state, scale_ups = self.shared_state.queues.get(queue), self.diagnoses.scale_ups
        keys = self.pending_queues[queue].keys if state and state.ordered else []
        return ["" if key in scale_ups else key for key in keys] if scale_ups else keys

    def get_positions(self) -> dict[str, int]:
        """Return the 1-based queue position of every pending job whose position is known, by key."""
        return {
            key: position
            for queue in self.shared_state.queues
            for position, key in enumerate(self.get_pending_keys(queue), 1)
        }

    def get_position(self, key: str) -> int | None:
        diagnosis = self.diagnoses[key]
        pending_keys = self.get_pending_keys(diagnosis.cluster_queue) if diagnosis.phase == "queued" else []
        return pending_keys.index(key) + 1 if pending_keys else None

    def render_verdict(self, key: str, renderer: VerdictRenderer | None = None) -> Verdict:
        renderer = renderer or VerdictRenderer(self.shared_state)
        return renderer.render_verdict(self.diagnoses[key], self.get_position(key))

    def iter_diagnoses_with_verdicts(self) -> Iterator[tuple[JobDiagnosis, Verdict]]:
        """Yield every diagnosis with its verdict, sorted by namespace, name and kind."""
        renderer = VerdictRenderer(self.shared_state)
        positions = self.get_positions()
        for diagnosis in sorted(self.diagnoses.values(), key=attrgetter("namespace", "name", "kind", "key")):
            yield diagnosis, renderer.render_verdict(diagnosis, positions.get(diagnosis.key))

    def iter_verdicts(self) -> Iterator[Verdict]:
        return (verdict for _, verdict in self.iter_diagnoses_with_verdicts())

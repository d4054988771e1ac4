"""The diagnose step, which keeps the stored verdicts in sync with the mirror."""

import time
from collections.abc import Callable

from django.db import transaction
from msgspec.structs import replace

from kueueui.cluster.kinds import get_all_kinds
from kueueui.diagnosis.state.worker_index import add_restart_grace
from kueueui.mirror.change_stream import ChangeStream, CursorExpiredError, Delta
from kueueui.mirror.lease import LeaseHandle
from kueueui.mirror.models import MirrorState
from kueueui.mirror.status import HEARTBEAT_SECONDS, Status, build_status, read_mirror_state
from kueueui.mirror.watch_state import WatchState
from kueueui.polling import precompile_query
from kueueui.records.base import Timestamp
from kueueui.records.snapshot import Changes, Coverage
from kueueui.verdicts.store.history_sampler import find_last_sample_time
from kueueui.verdicts.store.job_updates import MAX_OBSERVATION_DELAY_SECONDS, Observation
from kueueui.verdicts.store.writer import VerdictWriter

IDLE_POLL_SECONDS = 0.1
ACTIVE_POLL_SECONDS = 0.025  # for ACTIVE_SECONDS after a change, since more are then likely
ACTIVE_SECONDS = 0.5
SCANS_PER_SLICE = 64  # between two polls of the mirror

_fetch_version_row = precompile_query(MirrorState.objects.values_list("heartbeat_at", "sequence"))


class VerdictSynchronizer:
    """Applies the mirror's change stream to one VerdictWriter. Discard the instance after any exception.

    With `is_sliced`, each call stores the changed jobs first, and then does one slice of a large cohort tree's scans.
    """

    def __init__(self, guard: Callable[[], None], is_sliced: bool = False) -> None:
        self._guard = guard
        self._is_sliced = is_sliced
        self._writer = VerdictWriter(guard)
        self._previous_read_at: Timestamp | None = None
        self._change_stream = ChangeStream()
        self._applied_context: tuple[Coverage, Timestamp | None] | None = None

    @property
    def has_deferred_work(self) -> bool:
        return self._writer.engine.has_deferred_work

    def is_due(self, now: Timestamp) -> bool:
        """Return whether a time-dependent diagnosis has expired at `now`."""
        wake_at = self._writer.wake_at
        return wake_at is not None and wake_at <= now

    def preload_records(self, mirror_state: MirrorState, status: Status) -> None:
        """While the first lists of jobs are running, diagnose in memory those that have arrived."""
        starting = [watch for watch in status.starting if not watch.optional]
        # Every job depends on the configuration, so diagnosing it earlier would only be repeated.
        if self._applied_context or not (starting and all(map(_is_first_job_list, starting))):
            return
        starting_kinds = {watch.kind for watch in starting}
        unread = {kind: reason for kind, reason in status.coverage.unread.items() if kind not in starting_kinds}
        records = self._change_stream.preload_records(mirror_state)
        expected_coverage = replace(status.coverage, unread=unread)
        self._writer.engine.preload_records(
            Changes(status.now, expected_coverage, records, lease_checked_at=mirror_state.lease_checked_at)
        )

    def apply_mirror_changes(self, mirror_state: MirrorState, status: Status) -> None:
        """Update the verdicts from the rows that changed since the previous call.

        The caller reads `mirror_state` before the rows, so `status.coverage` never claims more than the rows contain.
        """
        context = status.coverage, mirror_state.lease_checked_at
        deltas, workload_versions, deleted_uids, pruned_uids = self._change_stream.read_changes(mirror_state)
        if self._applied_context is None and any(delta.changed for delta in deltas[1:]):
            self._writer = VerdictWriter(self._guard)  # a preloaded object may be the successor of one in deltas[0]
        previous_read_at = self._previous_read_at or mirror_state.diagnosed_at or find_last_sample_time()
        gap = status.find_gap(previous_read_at, MAX_OBSERVATION_DELAY_SECONDS)
        observation = Observation(workload_versions, deleted_uids, pruned_uids, previous_read_at, gap)
        if not deltas and (context != self._applied_context or self.is_due(status.now)):
            deltas = [Delta(changed=[], removed=[])]
        for changed, removed in deltas:
            if self._applied_context is None:
                changed = add_restart_grace(changed, status.now)
            changes = Changes(status.now, status.coverage, changed, removed, mirror_state.lease_checked_at)
            self._writer.apply(changes, observation, max_scans=0 if self._is_sliced else None)
        if deleted_uids or workload_versions:
            with transaction.atomic():
                self._guard()
                MirrorState.objects.update(diagnosed_sequence=self._change_stream.sequence)
        if self._is_sliced and self.has_deferred_work:
            no_changes = Changes(status.now, status.coverage, lease_checked_at=mirror_state.lease_checked_at)
            self._writer.apply(no_changes, Observation(previous_read_at=previous_read_at), SCANS_PER_SLICE)
        self._previous_read_at = status.coverage.stale.get("Workload", status.now)
        self._applied_context = context
        self._writer.engine.observe_changes()  # only the first call loads changes of unknown age


def run_diagnose_step(lease: LeaseHandle) -> None:
    """Poll the mirror and apply its changes, until `lease` is inactive or the change stream expires."""
    synchronizer = VerdictSynchronizer(lease.verify_ownership, is_sliced=True)
    # Wait for a new heartbeat, so that the previous run's rows are not diagnosed just before the mirror step resumes.
    initial_heartbeat, _ = last_version = _read_mirror_version()
    reported_at = 0.0
    clock_offset = 0.0  # the cluster's time minus time.monotonic()
    active_until = next_poll_at = 0.0
    # The interval includes the diagnosis, so the changes that arrive during a long one do not wait any further.
    while lease.sleep_while_active(max(0, next_poll_at - time.monotonic())):
        polled_at = time.monotonic()
        next_poll_at = polled_at + (ACTIVE_POLL_SECONDS if polled_at < active_until else IDLE_POLL_SECONDS)
        heartbeat, sequence = version = _read_mirror_version()
        is_due = synchronizer.is_due(time.monotonic() + clock_offset)
        if heartbeat == initial_heartbeat or (version == last_version and not is_due):
            continue
        has_changed_rows = sequence != last_version[1]
        last_version = version
        mirror_state = read_mirror_state()
        status = build_status(mirror_state)
        clock_offset = status.now - time.monotonic()
        try:
            if not status.can_diagnose:
                synchronizer.preload_records(mirror_state, status)
                continue  # the stored verdicts remain, and become stale
            synchronizer.apply_mirror_changes(mirror_state, status)
        except CursorExpiredError:
            return
        if has_changed_rows or synchronizer.has_deferred_work:
            active_until = time.monotonic() + ACTIVE_SECONDS
            next_poll_at = polled_at + (0 if synchronizer.has_deferred_work else ACTIVE_POLL_SECONDS)
        if abs(status.now - reported_at) >= HEARTBEAT_SECONDS / 2:
            with transaction.atomic():
                lease.verify_ownership()
                MirrorState.objects.update(diagnosed_at=status.now)
            reported_at = status.now


def _is_first_job_list(watch: WatchState) -> bool:
    return watch.listed_at is None and any(kind.name == watch.kind and kind.has_history for kind in get_all_kinds())


def _read_mirror_version() -> tuple[Timestamp | None, int | None]:
    """Return the mirror step's heartbeat and the sequence, which a MultiKueue worker's step also advances."""
    return _fetch_version_row() or (None, None)

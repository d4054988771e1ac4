"""Replays a file through the same mirror and steps as a live cluster, using the file's timestamps as the clock."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from kueueui.cluster import kinds
from kueueui.mirror import store
from kueueui.mirror.lease import LeaseHandle
from kueueui.mirror.status import build_status
from kueueui.mirror.watch_state import WatchState, encode_watch_states
from kueueui.records.base import Record, Timestamp
from kueueui.records.jobs import Workload
from kueueui.records.snapshot import Coverage
from kueueui.sync.diagnose import VerdictSynchronizer
from kueueui.sync.registry import get_enabled_steps

type Change = Record | str  # a new version of an object, or the UID of a deleted one
type TimedChange = tuple[Timestamp | None, Change]  # None if the file has no timestamp for the change

DEFAULT_BATCH_COUNT = 300


class _ReplayLease(LeaseHandle):
    """A lease without a database row. No other process uses a replay's database, so fencing is unnecessary."""

    def verify_ownership(self) -> None:
        pass


def replay_history(
    history: Iterable[TimedChange],
    coverage: Coverage,
    end: Timestamp,
    batch_count: int = DEFAULT_BATCH_COUNT,
    step_intervals: Mapping[str, float] | None = None,
) -> None:
    """Apply `history` to the mirror, the verdicts and the `runs_in_replay` steps, and freeze the clock at `end`.

    The changes are grouped into about `batch_count` batches, with one diagnosis each, which bounds the run time.
    `step_intervals` overrides the `interval_seconds` of steps, by name. Every step also runs after the last batch.
    """
    lease = _ReplayLease("replay")
    synchronizer = VerdictSynchronizer(lease.verify_ownership)
    last_run_times = {step: float("-inf") for step in get_enabled_steps() if step.runs_in_replay}
    for now, changes, is_last in _group_changes(history, end, batch_count):
        with store.open_batch() as batch:
            batch.upsert_records(change for change in changes if isinstance(change, Record))
            # Only the last change of each UID decides whether the object is deleted.
            is_deleted_by_uid = {_get_uid(change): isinstance(change, str) for change in changes}
            batch.delete_records([uid for uid, is_deleted in is_deleted_by_uid.items() if is_deleted])
            mirror_state = batch.mirror_state
            mirror_state.watch_states = encode_watch_states(
                _build_watch_state(kind.name, coverage, now) for kind in kinds.get_all_kinds()
            )
            mirror_state.namespaces = coverage.namespaces
            mirror_state.heartbeat_at = mirror_state.diagnosed_at = mirror_state.stopped_at = now
        changes.clear()  # frees the records; the synchronizer decodes its own copies from the mirror
        synchronizer.apply_mirror_changes(mirror_state, build_status(mirror_state))
        while is_last and synchronizer.has_deferred_work:
            synchronizer.apply_mirror_changes(mirror_state, build_status(mirror_state))
        lease.approximate = not is_last
        for step, last_run_at in last_run_times.items():
            if is_last or now - last_run_at >= (step_intervals or {}).get(step.name, step.interval_seconds):
                step.function(lease)
                last_run_times[step] = now


def _group_changes(
    history: Iterable[TimedChange], end: Timestamp, batch_count: int
) -> Iterator[tuple[Timestamp, list[Change], bool]]:
    """Yield (timestamp, changes, is_last) for each batch."""
    batch_started_at = None
    now = end
    max_batch_seconds = 0.0
    changes: list[Change] = []
    for timestamp, change in history:
        if timestamp is not None:
            if batch_started_at is None:
                batch_started_at = now = timestamp
                max_batch_seconds = (end - timestamp) / batch_count
            elif timestamp > now:
                if timestamp - batch_started_at > max_batch_seconds:
                    yield now, changes, False
                    changes = []
                    batch_started_at = timestamp
                now = timestamp
        final_version = changes[-1] if changes else None
        if isinstance(final_version, Workload) and final_version.uid == change and timestamp is not None:
            # Without a deletionTimestamp, the event's time is still more precise than that of the batch.
            changes[-1] = replace(final_version, deleted_at=final_version.deleted_at or timestamp)
        changes.append(change)
    if now < end:
        yield now, changes, False
        changes = []
    yield end, changes, True


def _get_uid(change: Change) -> str:
    return change if isinstance(change, str) else change.uid


def _build_watch_state(kind: str, coverage: Coverage, now: Timestamp) -> WatchState:
    if kind in coverage.unread:
        return WatchState(kind, state="unread", problem=coverage.unread[kind])
    is_assumed_empty = kind == "Event" and coverage.lacks_events
    return WatchState(kind, state="current", listed_at=now, current_at=now, is_assumed_empty=is_assumed_empty)

"""Diagnoses a worker's changes, and writes what the manager needs of the result to the database."""

from collections.abc import Callable, Collection

from msgspec.structs import replace

from kueueui.diagnosis.engine import Engine
from kueueui.diagnosis.multikueue import export
from kueueui.mirror import store
from kueueui.mirror.queries import find_record, get_live_objects
from kueueui.mirror.status import get_current_time
from kueueui.mirror.watch_state import WatchState
from kueueui.records.base import Record
from kueueui.records.multikueue import WORKER_RECORD_KINDS, WorkerStatus
from kueueui.records.snapshot import Changes
from kueueui.sync.workers.progress import ProgressPublisher


class MirrorResetError(Exception):
    """The manager's mirror was reset, which deleted this worker's records."""


def report_problem(worker: str, problem: str, guard: Callable[[], None]) -> None:
    """Store why `worker` cannot be read. Its other records remain, and are ignored once they are stale."""
    with store.open_batch(guard) as batch:
        previous = find_record("WorkerStatus", "", worker)
        status = previous if isinstance(previous, WorkerStatus) else export.build_empty_status(worker)
        batch.upsert_records([replace(status, problem=problem)], WatchState(status.kind, worker).key)


class WorkerPublisher:
    """The first `apply_changes` call must contain every record. Discard the instance after an exception."""

    def __init__(self, worker: str, guard: Callable[[], None]) -> None:
        self.engine = Engine()
        self._worker, self._guard = worker, guard
        self.progress = ProgressPublisher(worker, self.engine, guard)
        self._copies: dict[str, Record] = {}  # the published RemoteWorkloads, by diagnosis key
        self._object_uids: set[str] = set()  # of the worker's records that are published as WorkerObjects
        self._is_initialized = False

    def apply_changes(self, changes: Changes, data_age: float, problem: str, is_heartbeat: bool) -> None:
        """The status has the usage of every ClusterQueue, so it waits for a heartbeat unless Kueue stops or starts."""
        previous_down_since = self.engine.store.kueue_down_since
        changed_keys = self.engine.apply_changes(changes)
        records, deleted_uids = self._export_copies(changed_keys.diagnoses)
        for record in changes.changed:
            if exported := export.build_worker_object(self._worker, record):
                self._object_uids.add(record.uid)
                records.append(exported)
        removed_uids = self._object_uids.intersection(changes.removed)
        self._object_uids -= removed_uids
        deleted_uids += [export.build_exported_uid(self._worker, uid) for uid in removed_uids]
        self.progress.publish_orders(changed_keys.diagnoses, changed_keys.pending_queues)
        if is_heartbeat or not self._is_initialized or self.engine.store.kueue_down_since != previous_down_since:
            read_at = get_current_time() - data_age  # by the manager's clock
            records.append(export.build_worker_status(self._worker, self.engine, read_at, problem))
        if records or deleted_uids:
            self._write_records(records, deleted_uids)
        self._is_initialized = True

    def _export_copies(self, keys: Collection[str]) -> tuple[list[Record], list[str]]:
        """Return the RemoteWorkloads that changed with the diagnoses of `keys`, and the UIDs of the deleted ones."""
        changed: dict[str, Record] = {}
        deleted_uids = set()
        for key in keys:
            diagnosis, previous = self.engine.diagnoses.get(key), self._copies.pop(key, None)
            copy = export.build_remote_workload(self._worker, diagnosis) if diagnosis else None
            if copy:
                self._copies[key] = copy
                if copy != previous:
                    changed[copy.uid] = copy
            if previous and not (copy and copy.uid == previous.uid):
                deleted_uids.add(previous.uid)
        # A copy's key changes when its job adopts it, but its UID does not.
        return list(changed.values()), list(deleted_uids - changed.keys())

    def _write_records(self, records: list[Record], deleted_uids: list[str]) -> None:
        with store.open_batch(self._guard) as batch:
            status_rows = get_live_objects().filter(uid=export.build_empty_status(self._worker).uid)
            if self._is_initialized and not status_rows.exists():
                raise MirrorResetError
            for kind in WORKER_RECORD_KINDS:
                watch = WatchState(kind, self._worker)
                kind_records = [record for record in records if record.kind == kind]
                batch.upsert_records(kind_records, watch.key)
                if not self._is_initialized:
                    batch.prune_records(watch, {record.uid for record in kind_records})
            batch.delete_records(deleted_uids)

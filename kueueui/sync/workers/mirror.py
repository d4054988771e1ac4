"""Mirrors a worker cluster in memory, with the same readers as the manager's mirror."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

from kueueui.cluster.client import Client
from kueueui.cluster.kueue_config import KueueConfigReader
from kueueui.mirror.clock import get_database_time
from kueueui.mirror.models import MirrorState
from kueueui.mirror.schema_version import get_schema_version
from kueueui.mirror.status import Status, build_status
from kueueui.mirror.watch_state import REVIEW_KINDS, encode_watch_states
from kueueui.records.base import Record, Timestamp
from kueueui.records.jobs import Job, Workload
from kueueui.sync.mirror.base import MirrorSession, Update
from kueueui.sync.mirror.batch_writer import create_readers, get_mirrored_namespaces
from kueueui.sync.mirror.references import REFERENCED_KINDS, Reference

# The manager deletes a copy as soon as it ends, so the run times for estimates come from these.
_MAX_DELETED_RECORDS = 4000


class _WorkerSession(MirrorSession):
    def verify_cluster_identity(self) -> None:
        """A worker may be rebuilt under the same name: no stored history is bound to its UID."""
        self.cluster_uid = self.discovery.get_cluster_uid()


class WorkerMirror:
    def __init__(self, client: Client) -> None:
        self.session = _WorkerSession(client, MirrorState())
        self.deleted_records: deque[Record] = deque(maxlen=_MAX_DELETED_RECORDS)
        self.lease_checked_at: Timestamp | None = None
        readers = create_readers(self.session, KueueConfigReader(client, is_worker=True), self._list_cluster_queues)
        # Users sign in on the manager only.
        self._readers = [reader for reader in readers if reader.watch_state.kind not in REVIEW_KINDS]
        self._watch_states = {reader.watch_state.key: reader.watch_state for reader in self._readers}
        self._records: dict[str, dict[str, Record]] = defaultdict(dict)  # by watch key, then UID
        self._pending: dict[str, Record | None] = {}  # by UID, since the last `pop_changes`; None if it was deleted
        self._cluster_queues: list[Record] = []

    @contextmanager
    def run_readers(self) -> Iterator[None]:
        try:
            for reader in self._readers:
                threading.Thread(target=reader.run, name=f"worker {reader.watch_state.key}", daemon=True).start()
            yield
        finally:
            self.session.stopped.set()

    def drain_readers(self) -> None:
        """Apply the updates that the readers have queued."""
        self.session.updates_available.clear()
        updates = [update for reader in self._readers for update in reader.dequeue_updates(lambda _: True)]
        resized_kinds = {update.watch_state.kind for update in updates if self._apply_update(update)}
        if not resized_kinds.isdisjoint(REFERENCED_KINDS):
            records = (record for kind in REFERENCED_KINDS for record in self._iter_records(kind))
            self.session.reference_barrier.set_stored_names(
                {Reference(record.kind, record.namespace, record.name) for record in records}
            )
        if any(update.watch_state.kind == "ClusterQueue" and update.records for update in updates):
            self._cluster_queues = list(self._iter_records("ClusterQueue"))

    def pop_changes(self) -> tuple[list[Record], list[str]]:
        """Return the changed records and the deleted UIDs since the previous call."""
        pending, self._pending = self._pending, {}
        return [*filter(None, pending.values())], [uid for uid, record in pending.items() if record is None]

    def build_status(self) -> Status:
        """Return the freshness and coverage of the drained records, by the worker's clock."""
        now = self.session.clock.get_time()
        return build_status(
            MirrorState(
                schema_version=get_schema_version(),
                watch_states=encode_watch_states(self._watch_states.values()),
                namespaces=get_mirrored_namespaces() or None,
                heartbeat_at=now,
                diagnosed_at=now,
                clock_offset=now - get_database_time(),
            )
        )

    def _list_cluster_queues(self) -> list[Record]:
        """Called from a reader's thread."""
        return self._cluster_queues

    def _iter_records(self, kind: str) -> Iterator[Record]:
        for key, watch in self._watch_states.items():
            if watch.kind == kind:
                yield from self._records[key].values()

    def _apply_update(self, update: Update) -> bool:
        """Return whether `update` adds or deletes an object."""
        self._watch_states[update.watch_state.key] = update.watch_state
        self.lease_checked_at = update.lease_checked_at or self.lease_checked_at
        records = self._records[update.watch_state.key]
        previous_count = len(records)
        for record in update.records:
            if records.get(record.uid) != record:
                records[record.uid] = self._pending[record.uid] = record
        has_additions = len(records) > previous_count
        deleted_uids = records.keys() & update.deleted_uids
        if update.retained_uids is not None:
            deleted_uids |= records.keys() - update.retained_uids
        for uid in deleted_uids:
            self._pending[uid] = None
            if isinstance(record := records.pop(uid), Job | Workload):
                self.deleted_records.append(record)
        return has_additions or bool(deleted_uids)

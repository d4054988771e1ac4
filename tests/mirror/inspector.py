"""Reads a running dashboard's database directly, and compares it with the cluster."""

import sqlite3
import time
from collections import Counter, defaultdict
from contextlib import closing
from itertools import pairwise

import msgspec
import psycopg

from kueueui.cluster import kinds
from kueueui.cluster.normalize import normalize_object
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.mirror.models import MirrorState
from kueueui.mirror.queries import decode_record
from kueueui.mirror.status import Status, build_status
from kueueui.mirror.watch_state import WatchState
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.jobs import Event
from kueueui.records.snapshot import Snapshot
from kueueui.verdicts.store.queue_state import PENDING_QUEUE_PREFIX, StoredPendingQueue
from tests.harness import wait_until

_MIRROR_STATE_COLUMNS = (
    "schema_version",
    "watch_states",
    "heartbeat_at",
    "diagnosed_at",
    "stopped_at",
    "server",
    "sequence",
    "lease_checked_at",
)


class DatabaseInspector:
    def __init__(self, dashboard, cluster) -> None:
        self.dashboard = dashboard
        self.cluster = cluster

    def execute_sql(self, statement: str) -> list[tuple]:
        if url := self.dashboard.env.get("DATABASE_URL"):
            connection = psycopg.connect(url, autocommit=True)
        else:
            [path] = self.dashboard.data_dir.glob("*.sqlite3")
            connection = sqlite3.connect(path, timeout=30, isolation_level=None)
        with closing(connection):
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def read_mirror_state(self) -> MirrorState:
        [row] = self.execute_sql(f"SELECT {', '.join(_MIRROR_STATE_COLUMNS)} FROM mirror_mirrorstate") or [()]
        return MirrorState(**dict(zip(_MIRROR_STATE_COLUMNS, row, strict=False)))

    def read_status(self) -> Status:
        return build_status(self.read_mirror_state())

    def read_watch_state(self, kind: str) -> WatchState:
        return next(watch for watch in self.read_status().kinds if watch.kind == kind)

    def read_records(self, kind: str = "") -> dict:
        """Return the live records of `kind`, or of every kind, by UID."""
        rows = self.execute_sql("SELECT uid, kind, record FROM mirror_mirroredobject WHERE deleted_at IS NULL")
        return {uid: decode_record(record_json) for uid, row_kind, record_json in rows if kind in ("", row_kind)}

    def read_cause_codes(self, namespace: str, name: str) -> list[str] | None:
        """Return the job's stored cause codes, or None if it has not been diagnosed."""
        rows = self.execute_sql("SELECT namespace, name, causes FROM verdicts_job WHERE deleted_at IS NULL")
        return next((causes.strip(",").split(",") for *names, causes in rows if names == [namespace, name]), None)

    def wait_until_consistent(self, timeout: float = 60) -> None:
        """Wait until the mirror, verdicts and timelines match the cluster, which must have stopped changing."""
        wait_until(self._assert_consistent, timeout, interval=0.3)

    def _assert_consistent(self) -> bool:
        status = self.read_status()
        assert status.synced and not status.stale and not status.coverage.stale and not status.starting
        records = self._list_cluster_records(status)
        assert self.read_records() == records
        engine = diagnose_snapshot(Snapshot(list(records.values()), time.time(), status.coverage))
        rows = self.execute_sql("SELECT id, key, diagnosis FROM verdicts_job WHERE deleted_at IS NULL")
        stored = {key: msgspec.json.decode(encoded, type=JobDiagnosis) for _, key, encoded in rows}
        assert stored.keys() == engine.diagnoses.keys()
        for key, diagnosis in engine.diagnoses.items():
            # The store adds the run time of earlier admissions that it observed and the cluster no longer shows.
            past_run_seconds = max(stored[key].past_run_seconds, diagnosis.past_run_seconds)
            assert stored[key] == msgspec.structs.replace(diagnosis, past_run_seconds=past_run_seconds)
        live_keys_by_id = {job_id: key for job_id, key, _ in rows}
        documents = dict(self.execute_sql("SELECT key, body FROM verdicts_shareddocument"))
        for queue in engine.shared_state.queues:
            stored_queue = StoredPendingQueue(documents.get(PENDING_QUEUE_PREFIX + queue, b""))
            assert [live_keys_by_id.get(job_id) for job_id in stored_queue.ids] == engine.get_pending_keys(queue)
        events = [record for record in records.values() if isinstance(record, Event)]
        self._assert_timelines_consistent(live_keys_by_id, events)
        return True

    def _list_cluster_records(self, status: Status) -> dict:
        records = {}
        for watch in status.kinds:
            if watch.api_version:
                kind = kinds.get_kind(watch.kind)
                for item in self.cluster.list_objects(watch.api_version, watch.kind):
                    if record := normalize_object(kind, msgspec.json.encode(item), watch.api_version):
                        records[record.uid] = record
        records |= self.read_records("ConfigMap") | self.read_records("Lease")  # polled by name, so not listed above
        return records

    def _assert_timelines_consistent(self, live_keys_by_id: dict[int, str], events: list[Event]) -> None:
        """Assert that no timeline entry is missing or duplicated."""
        verdict_entries, entry_counts = defaultdict(list), Counter()
        query = "SELECT job_id, type, source, state, code, message FROM verdicts_timelineentry ORDER BY id"
        for job_id, entry_type, source, *verdict_fields in self.execute_sql(query):
            if entry_type == "verdict":
                verdict_entries[job_id].append(verdict_fields)
            else:
                entry_counts[job_id, source if entry_type == "event" else entry_type] += 1
        jobs = self.execute_sql("SELECT id, key, state, cause FROM verdicts_job")
        assert len({key for _, key, *_ in jobs}) == len(jobs)
        for job_id, _, state, cause in jobs:
            is_deleted = job_id not in live_keys_by_id
            assert all(before != after for before, after in pairwise(verdict_entries[job_id]))
            assert entry_counts[job_id, "deletion"] == is_deleted
            assert is_deleted or verdict_entries[job_id][-1][:2] == [state, cause]
        job_ids_by_key = {key: job_id for job_id, key in live_keys_by_id.items()}
        for event in events:
            involved = event.involved_object
            if involved.uid in job_ids_by_key and involved.kind != "Pod" and event.reporter != "kueueui":
                assert entry_counts[job_ids_by_key[involved.uid], f"event/{event.uid}"] == 1

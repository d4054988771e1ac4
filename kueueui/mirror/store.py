"""Transactional writes to the mirror."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import batched

import msgspec
from django.db import transaction
from django.db.models import Max

from kueueui.bulk_insert import insert_values
from kueueui.mirror.index_keys import get_index_key
from kueueui.mirror.models import MirroredObject, MirrorState, WorkloadVersion
from kueueui.mirror.queries import decode_records, get_live_objects
from kueueui.mirror.schema_version import get_schema_version
from kueueui.mirror.watch_state import WatchState
from kueueui.records.base import Record, find_condition
from kueueui.records.jobs import Workload
from kueueui.records.pods import OtherPod, Pod

ROWS_PER_STATEMENT = 500
TOMBSTONE_SECONDS = 3600

_encode_record = msgspec.json.Encoder(order="deterministic").encode
# Raw SQL, because bulk_create cannot skip unchanged rows and is several times slower.
_TABLE = "mirror_mirroredobject"
_COLUMNS = (
    "uid",
    "watch_key",
    "kind",
    "namespace",
    "name",
    "index_key",
    "node",
    "sequence",
    "written_sequence",
    "record",
)
_UPSERT_CLAUSE = f"""
    ON CONFLICT (uid) DO UPDATE SET
        watch_key = excluded.watch_key, namespace = excluded.namespace, name = excluded.name,
        index_key = excluded.index_key, node = excluded.node, record = excluded.record, sequence = excluded.sequence,
        written_sequence = excluded.written_sequence, deleted_at = NULL, is_pruned = FALSE
    WHERE {_TABLE}.record <> excluded.record OR {_TABLE}.watch_key <> excluded.watch_key
        OR {_TABLE}.deleted_at IS NOT NULL
"""


class Batch:
    """Changes that commit together, under one sequence number."""

    def __init__(self, mirror_state: MirrorState) -> None:
        self.mirror_state = mirror_state
        self._sequence = mirror_state.sequence + 1

    def upsert_records(self, records: Iterable[Record], watch_key: str = "") -> None:
        """Store the last record of each UID in `records`, skipping those that equal the stored row."""
        sequence = self._sequence
        records = list(records)
        self._save_released_versions([record for record in records if isinstance(record, Workload)])
        records_by_uid = {record.uid: record for record in records}
        rows = [
            (
                uid,
                watch_key,
                record.kind,
                record.namespace,
                record.name,
                get_index_key(record),
                (record.node or None) if isinstance(record, (Pod, OtherPod)) else None,
                sequence,
                sequence,
                _encode_record(record).decode(),
            )
            for uid, record in records_by_uid.items()
        ]
        self._advance_sequence(insert_values(_TABLE, _COLUMNS, rows, _UPSERT_CLAUSE).row_count)

    def _save_released_versions(self, workloads: list[Workload]) -> None:
        """Store the versions before and after each release of quota in `workloads`, which are in watch order."""
        evicted_uids = {workload.uid for workload in workloads if find_condition(workload.conditions, "Evicted")}
        latest_versions = {
            record.uid: record
            for chunk in batched(evicted_uids, ROWS_PER_STATEMENT, strict=False)
            for record in decode_records(MirroredObject.objects.filter(uid__in=chunk))
            if isinstance(record, Workload)
        }
        versions: list[Workload] = []
        for workload in workloads:
            previous = latest_versions.get(workload.uid)
            if previous and previous.admission and previous.reserved_at != workload.reserved_at:
                versions += previous, workload
            latest_versions[workload.uid] = workload
        WorkloadVersion.objects.bulk_create(
            WorkloadVersion(sequence=self._sequence, written_at=time.time(), record=_encode_record(version).decode())
            for version in versions
        )
        self._advance_sequence(len(versions))

    def delete_records(self, uids: Collection[str], is_pruned: bool = False) -> None:
        """Replace the live rows with these `uids` by tombstones."""
        for chunk in batched(uids, ROWS_PER_STATEMENT, strict=False):
            rows = get_live_objects().filter(uid__in=chunk)
            self._advance_sequence(rows.update(deleted_at=time.time(), sequence=self._sequence, is_pruned=is_pruned))

    def prune_records(self, watch: WatchState, retained_uids: Collection[str]) -> None:
        """Delete the records that `watch` wrote, except for `retained_uids`."""
        stored_uids = get_live_objects().filter(kind=watch.kind, watch_key=watch.key).values_list("uid", flat=True)
        self.delete_records([uid for uid in stored_uids if uid not in retained_uids], is_pruned=True)

    def reset_mirror(self) -> None:
        """Delete all rows and watch cursors, which forces a relist and expires every ChangeStream."""
        MirroredObject.objects.all().delete()
        WorkloadVersion.objects.all().delete()
        self.mirror_state.sequence = self.mirror_state.compacted_sequence = self._sequence
        self.mirror_state.schema_version = get_schema_version()
        self.mirror_state.watch_states = "[]"

    def drop_tombstones(self) -> None:
        """Delete the tombstones and the diagnosed Workload versions that are older than TOMBSTONE_SECONDS."""
        cutoff = time.time() - TOMBSTONE_SECONDS
        diagnosed_versions = WorkloadVersion.objects.filter(sequence__lte=self.mirror_state.diagnosed_sequence)
        diagnosed_versions.filter(written_at__lt=cutoff).delete()
        expired = MirroredObject.objects.filter(deleted_at__lt=cutoff)
        if max_sequence := expired.aggregate(max_sequence=Max("sequence"))["max_sequence"]:
            self.mirror_state.compacted_sequence = max(self.mirror_state.compacted_sequence, max_sequence)
            expired.delete()

    def _advance_sequence(self, changed_row_count: int) -> None:
        """Use this batch's sequence number only if a row changed, so that a no-op batch causes no reads."""
        if changed_row_count:
            self.mirror_state.sequence = self._sequence


@contextmanager
def open_batch(guard: Callable[[], None] = lambda: None) -> Iterator[Batch]:
    """Open a write transaction, and call `guard` first to verify the caller's lease.

    The MirrorState row is locked until the commit, so batches become visible in sequence order.
    """
    with transaction.atomic():
        guard()
        mirror_state, _ = MirrorState.objects.select_for_update().get_or_create(
            pk=1, defaults={"schema_version": get_schema_version()}
        )
        yield Batch(mirror_state)
        mirror_state.save()


def put_records(records: Iterable[Record]) -> None:
    with open_batch() as batch:
        batch.upsert_records(records)

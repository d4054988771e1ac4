"""Incremental reads of the mirror, in sequence order.

A deleted object's row remains as a tombstone with its final record. A stream that polls after both the last update and
the deletion can therefore still report them in order, so that a job that finished and was deleted between two polls is
recorded as finished.
"""

from collections import defaultdict
from collections.abc import Sequence, Set
from itertools import batched
from operator import attrgetter
from typing import NamedTuple

from django.db.models import Q, QuerySet

from kueueui.mirror.models import MirroredObject, MirrorState, WorkloadVersion
from kueueui.mirror.queries import decode_record, get_live_objects
from kueueui.mirror.store import ROWS_PER_STATEMENT
from kueueui.records.base import Record
from kueueui.records.interning import Interner
from kueueui.records.jobs import Workload
from kueueui.streaming import stream_rows

_MAX_INTERNED_VALUES = 50_000


class CursorExpiredError(Exception):
    """Tombstones that the stream has not read were dropped. The consumer must start a new stream."""


class Delta(NamedTuple):
    changed: list[Record]
    removed: list[str]  # UIDs; applied before `changed`


class ChangeSet(NamedTuple):
    """The result of one read."""

    deltas: list[Delta]
    workload_versions: Sequence[Workload] = ()  # those before and after each release of quota, oldest first
    deleted_uids: Set[str] = frozenset()  # all that `deltas` remove
    pruned_uids: Set[str] = frozenset()  # those of `deleted_uids` whose final version may have been missed


class ChangeStream:
    """One consumer's cursor in the mirror's sequence.

    The first read has every live record, and also the objects that were deleted after `diagnosed_sequence`.
    """

    def __init__(self) -> None:
        self.sequence: int | None = None
        self._interner = Interner()
        self._preloaded: dict[str, Record] = {}  # by UID, until the first read
        self._preloaded_sequence: int | None = None

    def preload_records(self, mirror_state: MirrorState) -> list[Record]:
        """Before the first read, return the live records that were written since the previous call.

        The first read has those that are unchanged by then again, as the same objects.
        """
        _check_cursor(self._preloaded_sequence, mirror_state)
        rows = get_live_objects().filter(sequence__gt=self._preloaded_sequence or 0)
        records: list[Record] = []
        last_sequence = max(mirror_state.sequence, self._preloaded_sequence or 0)
        for sequence, record_json in stream_rows(rows.values_list("sequence", "record")):
            records.append(self._interner.intern_record(decode_record(record_json)))
            last_sequence = max(last_sequence, sequence)
        self._preloaded |= {record.uid: record for record in records}
        self._preloaded_sequence = last_sequence
        return records

    def read_changes(self, mirror_state: MirrorState) -> ChangeSet:
        """Return the changes since the previous call, up to at least `mirror_state.sequence`.

        One SQL statement reads the rows, so the result never contains part of a batch.
        """
        if self.sequence is None:
            cursor = mirror_state.diagnosed_sequence
            rows = MirroredObject.objects.filter(Q(deleted_at=None) | Q(sequence__gt=cursor))
            if self._preloaded_sequence is not None:
                _check_cursor(self._preloaded_sequence, mirror_state)
                rows = rows.exclude(deleted_at=None, sequence__lte=self._preloaded_sequence)
            return self._read_rows(rows, cursor, mirror_state, is_initial=True)
        _check_cursor(self.sequence, mirror_state)
        if mirror_state.sequence <= self.sequence:
            return ChangeSet([])
        return self._read_rows(MirroredObject.objects.filter(sequence__gt=self.sequence), self.sequence, mirror_state)

    def _read_rows(
        self, rows: QuerySet[MirroredObject], cursor: int, mirror_state: MirrorState, is_initial: bool = False
    ) -> ChangeSet:
        unchanged, self._preloaded = self._preloaded, {}
        last_sequence = max(mirror_state.sequence, self._preloaded_sequence or 0)
        live: list[Record] = []
        deleted: list[Record] = []
        final_versions: list[Record] = []  # of the deleted objects, unless the consumer has them already
        pruned_uids = set()
        columns = rows.values_list("sequence", "written_sequence", "deleted_at", "is_pruned", "record")
        for sequence, written_sequence, deleted_at, is_pruned, record_json in (
            stream_rows(columns) if is_initial else columns
        ):
            record = self._interner.intern_record(decode_record(record_json))
            unchanged.pop(record.uid, None)
            last_sequence = max(last_sequence, sequence)
            if deleted_at is None:
                live.append(record)
                continue
            deleted.append(record)
            if is_initial or written_sequence > cursor:
                final_versions.append(record)
            if is_pruned:
                pruned_uids.add(record.uid)
        live += unchanged.values()
        if is_initial or len(self._interner) > _MAX_INTERNED_VALUES:
            self._interner = Interner()
        self.sequence = last_sequence
        versions = WorkloadVersion.objects.filter(sequence__gt=cursor, sequence__lte=last_sequence).order_by(
            "sequence", "id"
        )
        version_records = map(decode_record, versions.values_list("record", flat=True))
        return ChangeSet(
            _order_changes(live, deleted, _exclude_orphans(final_versions, cursor)),
            [record for record in version_records if isinstance(record, Workload)],
            {record.uid for record in deleted},
            pruned_uids,
        )


def _check_cursor(sequence: int | None, mirror_state: MirrorState) -> None:
    if sequence is not None and mirror_state.compacted_sequence > sequence:
        raise CursorExpiredError(f"Sequence {sequence} precedes compacted_sequence {mirror_state.compacted_sequence}.")


def _order_changes(live: list[Record], deleted: list[Record], final_versions: list[Record]) -> list[Delta]:
    """Report `final_versions` before their deletion, but never let two objects with the same name coexist."""
    if not final_versions:
        return [Delta(live, [record.uid for record in deleted])]
    # The objects that had one name are successive generations. Each is removed in the delta that adds the next.
    records_by_name = defaultdict(list)
    for record in sorted(deleted, key=attrgetter("created_at")):
        records_by_name[_get_name_key(record)].append(record)
    for record in live:
        if (name_key := _get_name_key(record)) in records_by_name:
            records_by_name[name_key].append(record)
    generations = {record.uid: index for records in records_by_name.values() for index, record in enumerate(records)}
    deltas = [Delta([], []) for _ in range(max(generations.values()) + 2)]
    for record in live + final_versions:
        generation = generations.get(record.uid, 0)
        if isinstance(record, Workload) and len(records_by_name.get(_get_name_key(record), ())) < 2:
            generation = max((generations.get(owner.uid, 0) for owner in record.owners), default=0)
        deltas[generation].changed.append(record)
    for record in deleted:
        has_successor = records_by_name[_get_name_key(record)][-1] is not record
        deltas[generations[record.uid] + 1 if has_successor else -1].removed.append(record.uid)
    return [delta for delta in deltas if delta.changed or delta.removed]


def _exclude_orphans(records: list[Record], cursor: int) -> list[Record]:
    """Drop the records that have an owner whose deletion is at or before `cursor`, except admitted Workloads.

    A lagging watch can deliver a Workload's creation and deletion after its job's deletion, which would recreate the
    job's diagnosis. That is only useful if the Workload shows an admission.
    """
    owner_uids = {
        record.uid: {owner.uid for owner in getattr(record, "owners", ())}
        for record in records
        if not (isinstance(record, Workload) and record.admission)
    }
    deleted_owner_uids: set[str] = set()
    for chunk in batched(set().union(*owner_uids.values()), ROWS_PER_STATEMENT, strict=False):
        tombstones = MirroredObject.objects.filter(uid__in=chunk, deleted_at__isnull=False, sequence__lte=cursor)
        deleted_owner_uids.update(tombstones.values_list("uid", flat=True))
    return [record for record in records if deleted_owner_uids.isdisjoint(owner_uids.get(record.uid, ()))]


def _get_name_key(record: Record) -> tuple[str, str, str]:
    return record.kind, record.namespace, record.name or record.uid

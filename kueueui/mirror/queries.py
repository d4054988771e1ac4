"""Record lookups in the mirror. These functions do not apply a tenant scope."""

from collections.abc import Collection, Iterable, Iterator
from itertools import batched

import msgspec
from django.db.models import QuerySet

from kueueui.mirror.models import MirroredObject
from kueueui.polling import precompile_lookup
from kueueui.records.base import Record
from kueueui.records.snapshot import AnyRecord

_BATCH_SIZE = 500

decode_record = msgspec.json.Decoder(AnyRecord).decode


def get_live_objects() -> QuerySet[MirroredObject]:
    return MirroredObject.objects.filter(deleted_at=None)


def load_records(kinds: Collection[str] | None = None, namespaces: Collection[str] | None = None) -> list[Record]:
    """Return the live records of `kinds` in `namespaces`, plus cluster-scoped ones. None disables a filter."""
    rows = get_live_objects()
    if kinds is not None:
        rows = rows.filter(kind__in=kinds)
    if namespaces is not None:
        rows = rows.filter(namespace__in=["", *namespaces])
    return decode_records(rows)


def decode_records(rows: QuerySet[MirroredObject]) -> list[Record]:
    return [decode_record(record_json) for record_json in rows.values_list("record", flat=True)]


def load_records_by_uid(uids: Collection[str]) -> list[Record]:
    batches = batched(uids, _BATCH_SIZE, strict=False)
    return [record for batch in batches for record in decode_records(get_live_objects().filter(uid__in=batch))]


_fetch_pod_rows = precompile_lookup(lambda *names: get_live_objects().filter(node__in=names).values_list("record"))


def iter_pod_bodies(node_names: Iterable[str]) -> Iterator[str]:
    """Yield the JSON of each Pod and OtherPod that is bound to one of `node_names`."""
    batches = batched(node_names, _BATCH_SIZE, strict=False)
    return (body for batch in batches for (body,) in _fetch_pod_rows(*batch))


def find_record(kind: str, namespace: str, name: str) -> Record | None:
    # During a relist, a recreated object can be stored before its predecessor is pruned, so return the newest.
    records = decode_records(get_live_objects().filter(kind=kind, namespace=namespace, name=name))
    return max(records, key=lambda record: record.created_at, default=None)


def find_record_by_uid(uid: str) -> Record | None:
    return next(iter(decode_records(get_live_objects().filter(uid=uid))), None)

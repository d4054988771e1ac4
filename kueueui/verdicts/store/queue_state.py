"""Keys and loaders of the shared documents: queue, cohort and cluster state, pending queues and the catalog."""

from array import array
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import msgspec
from django.db import connection
from django.db.models import Func, QuerySet, TextField, Value

from kueueui.polling import precompile_lookup
from kueueui.records.queue_state import Catalog, ClusterState, CohortState, QueueState, SharedState
from kueueui.verdicts.models import SharedDocument

CLUSTER_KEY = "cluster"
CATALOG_KEY = "catalog"
QUEUE_PREFIX = "queue/"
COHORT_PREFIX = "cohort-tree/"
PENDING_QUEUE_PREFIX = "pending/"

_ID_BYTES = 8
_MAX_LOOKUPS_WITHOUT_INDEX = 200
_MAX_CACHED_DOCUMENTS = 4096
_decode_cache: dict[str, tuple[bytes | str, Any]] = {}  # document key -> (body, decoded value)


def _select_json_bodies(**lookup: Any) -> QuerySet[Any, Any]:
    # PostgreSQL would send a binary column in hexadecimal, which takes three times as long.
    text = Func("body", Value("UTF8"), function="convert_from", output_field=TextField())
    return SharedDocument.objects.filter(**lookup).values_list(
        "key", text if connection.vendor == "postgresql" else "body"
    )


_fetch_documents = precompile_lookup(
    lambda *keys: SharedDocument.objects.filter(key__in=keys).values_list("key", "body")
)
_fetch_json_documents = precompile_lookup(lambda *keys: _select_json_bodies(key__in=keys))
_fetch_queue_documents = precompile_lookup(lambda: _select_json_bodies(key__startswith=QUEUE_PREFIX))


class StoredPendingQueue:
    """The row ids of a ClusterQueue's pending jobs, head first. The id of a job that is not mirrored is 0."""

    def __init__(self, body: bytes = b"") -> None:
        self._body = body
        self._positions_by_id: dict[int, int] | None = None
        self._lookup_count = 0

    @staticmethod
    def encode_ids(ids: Iterable[int]) -> bytes:
        return array("q", ids).tobytes()

    @property
    def ids(self) -> list[int]:
        return array("q", self._body).tolist()

    def __iter__(self) -> Iterator[int]:
        return iter(memoryview(self._body).cast("q"))

    def __len__(self) -> int:
        return len(self._body) // _ID_BYTES

    def get_position(self, row_id: int) -> int | None:
        """Return the 1-based position of `row_id`, or None if the job is not in the queue."""
        # A byte search is much faster for one page of jobs; building an index is worthwhile only for an export.
        self._lookup_count += 1
        if self._positions_by_id is None and self._lookup_count > _MAX_LOOKUPS_WITHOUT_INDEX:
            self._positions_by_id = {job_id: position for position, job_id in enumerate(self.ids, 1)}
        if self._positions_by_id is not None:
            return self._positions_by_id.get(row_id)
        encoded_id = self.encode_ids([row_id])
        offset = self._body.find(encoded_id)
        while offset > 0 and offset % _ID_BYTES:  # an unaligned match spans two ids
            offset = self._body.find(encoded_id, offset + 1)
        return None if offset < 0 else offset // _ID_BYTES + 1


def _decode_cached[ValueT](key: str, body: bytes | str, value_type: type[ValueT]) -> ValueT:
    cached = _decode_cache.get(key)
    if cached is None or cached[0] != body:
        if len(_decode_cache) >= _MAX_CACHED_DOCUMENTS:
            _decode_cache.clear()
        cached = _decode_cache[key] = body, msgspec.json.decode(body, type=value_type)
    value: ValueT = cached[1]
    return value


def load_document_bodies(keys: Collection[str]) -> dict[str, bytes]:
    return {key: bytes(body) for key, body in _fetch_documents(*keys)} if keys else {}


def load_shared_state(queues: Collection[str] | None = None) -> SharedState:
    """Load the state of the ClusterQueues `queues` (all if None) and their cohort trees. It names any tenant's jobs."""
    if queues is None:
        bodies = dict(_fetch_queue_documents())
    else:
        bodies = dict(_fetch_json_documents(*(QUEUE_PREFIX + name for name in queues))) if queues else {}
    queue_states = {
        key.removeprefix(QUEUE_PREFIX): _decode_cached(key, body, QueueState) for key, body in sorted(bodies.items())
    }
    cohort_keys = {COHORT_PREFIX + state.cohort_tree for state in queue_states.values()}
    bodies = dict(_fetch_json_documents(CLUSTER_KEY, *cohort_keys))
    cluster_state = _decode_cached(CLUSTER_KEY, bodies.pop(CLUSTER_KEY, b"{}"), ClusterState)
    cohort_states = {
        key.removeprefix(COHORT_PREFIX): _decode_cached(key, body, CohortState) for key, body in bodies.items()
    }
    return SharedState(cluster_state, queue_states, cohort_states)


def load_pending_queues(queues: Collection[str]) -> dict[str, StoredPendingQueue]:
    """Load the pending queue of each ClusterQueue in `queues`. A queue whose order is unknown is empty."""
    bodies = load_document_bodies([PENDING_QUEUE_PREFIX + name for name in queues])
    return {name: StoredPendingQueue(bodies.get(PENDING_QUEUE_PREFIX + name, b"")) for name in queues}


def load_catalog() -> Catalog:
    """Load the priority classes, and the LocalQueues and findings of all tenants."""
    return _decode_cached(CATALOG_KEY, dict(_fetch_json_documents(CATALOG_KEY)).get(CATALOG_KEY, b"{}"), Catalog)

"""Indexes the configuration of each MultiKueue worker in an ObjectStore of its own, inside the manager's engine."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import msgspec
from msgspec.structs import replace

from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.scoped_tracker import ScopedTracker
from kueueui.records.base import Record, Timestamp
from kueueui.records.interning import Interner
from kueueui.records.multikueue import WorkerObject, WorkerStatus
from kueueui.records.snapshot import AnyRecord, Changes, Coverage

# A worker's records are ignored once they are this old.
STALE_SECONDS = 30
# After a restart, each worker is listed again. Its previous records apply meanwhile, unless they are too old.
RESTART_GRACE_SECONDS = 120
_MAX_RESTART_AGE_SECONDS = 900
_VIEW_KEY = "worker view"
_STORE_KEY = "worker store"

decode_record = msgspec.json.Decoder(AnyRecord).decode


class WorkerView(NamedTuple):
    """The part of a WorkerStatus that diagnoses depend on. It is unchanged by a heartbeat."""

    store: ObjectStore  # a read from it is a dependency in the manager's tracker
    coverage: Coverage
    is_stale: bool
    stale_since: Timestamp | None  # None if the worker is current, or has never been read
    kueue_down_since: Timestamp | None
    has_problem: bool  # reading fails now, although the records may not be stale yet


class ConfigIndexer(Protocol):
    store: ObjectStore

    def apply_changes(self, changes: Changes) -> object: ...


def get_worker_view(store: ObjectStore, worker: str) -> WorkerView | None:
    """Return None if the dashboard has no access to `worker`."""
    view: WorkerView | None = store.get_derived((_VIEW_KEY, worker))
    return view


def get_worker_store(store: ObjectStore, worker: str) -> ObjectStore | None:
    """Return the store of the worker's view, without a dependency on whether its records are current."""
    worker_store: ObjectStore | None = store.get_derived((_STORE_KEY, worker))
    return worker_store


def list_read_workers(store: ObjectStore) -> tuple[str, ...]:
    return store.get_derived(_VIEW_KEY) or ()


def is_stale(status: WorkerStatus, now: Timestamp) -> bool:
    return not status.is_static and now >= _get_expiry_time(status)


def _get_expiry_time(status: WorkerStatus) -> Timestamp:
    return max(status.read_at + STALE_SECONDS, status.grace_ends_at or 0) if status.read_at else 0


def add_restart_grace(records: Sequence[Record], now: Timestamp) -> list[Record]:
    """Return the `records` that a diagnosis loads at its start, with a grace period on each recent WorkerStatus.

    Otherwise every restart would change each dispatched job's verdict to `unknown` and back.
    """
    oldest_read_at = now - _MAX_RESTART_AGE_SECONDS
    return [
        replace(record, grace_ends_at=now + RESTART_GRACE_SECONDS)
        if isinstance(record, WorkerStatus) and not record.problem and (record.read_at or 0) > oldest_read_at
        else record
        for record in records
    ]


def build_config_coverage(status: WorkerStatus) -> Coverage:
    # A worker's nodes are not exported, so its topologies must not count as empty.
    unread = dict(status.unread) | dict.fromkeys(("Node", "ResourceSlice"), "they are on a worker")
    return Coverage(unread, namespaces=status.namespaces, from_file=status.from_file)


class WorkerIndex:
    def __init__(self, store: ObjectStore, create_indexer: Callable[[], ConfigIndexer]) -> None:
        def create_scoped_indexer() -> ConfigIndexer:
            indexer = create_indexer()
            indexer.store.dependencies = ScopedTracker(store.dependencies)
            return indexer

        self._store = store
        self._indexers: dict[str, ConfigIndexer] = defaultdict(create_scoped_indexer)  # by worker
        self._origins: dict[str, tuple[str, str]] = {}  # by a WorkerObject's UID: its worker, and the UID there

    def __bool__(self) -> bool:
        return bool(self._indexers)

    def apply_changes(self, changes: Changes) -> None:
        """Call this after `changes` have been applied to the manager's store."""
        store, (changed, removed) = self._store, self._split_by_worker(changes)
        statuses = {status.name: status for status in store.list_objects(WorkerStatus)}
        for worker in self._indexers.keys() | statuses.keys() | changed.keys():
            indexer, status = self._indexers[worker], statuses.get(worker)
            coverage = build_config_coverage(status) if status else Coverage()
            indexer.apply_changes(Changes(changes.now, coverage, changed[worker], removed[worker]))
            view = None
            if status:
                indexer.store.set_derived("kueue down since", status.kueue_down_since)
                stale = is_stale(status, changes.now)
                if not (stale or status.is_static):
                    store.dependencies.has_passed(_get_expiry_time(status))  # schedules the engine's `wake_at`
                stale_since = status.read_at if stale else None
                view = WorkerView(
                    indexer.store, coverage, stale, stale_since, status.kueue_down_since, bool(status.problem)
                )
            store.set_derived((_VIEW_KEY, worker), view)
            store.set_derived((_STORE_KEY, worker), view and view.store)
        store.set_derived(_VIEW_KEY, tuple(statuses) or None)

    def _split_by_worker(self, changes: Changes) -> tuple[dict[str, list[Record]], dict[str, list[str]]]:
        """Unwrap the changed and removed WorkerObjects."""
        changed: dict[str, list[Record]] = defaultdict(list)
        removed: dict[str, list[str]] = defaultdict(list)
        for worker, uid in filter(None, (self._origins.pop(uid, None) for uid in changes.removed)):
            removed[worker].append(uid)
        interner = Interner()  # workers have mostly the same names and labels
        for item in changes.changed:
            if isinstance(item, WorkerObject):
                record = interner.intern_record(decode_record(item.encoded_record))
                self._origins[item.uid] = item.cluster, record.uid
                changed[item.cluster].append(record)
        return changed, removed

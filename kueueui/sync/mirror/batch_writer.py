"""Starts one reader thread per watch, and commits the readers' updates in batches.

A single thread writes, so concurrent updates share one transaction and one sequence number. Each batch also stores the
watch cursors, so a restart resumes exactly where the stored rows end.
"""

import dataclasses
import logging
import threading
import time
from collections.abc import Iterator, Sequence

from django.conf import settings

from kueueui.bulk_insert import tune_connection_for_writes
from kueueui.cluster import kinds, visibility
from kueueui.cluster.client_factory import get_configured_client
from kueueui.cluster.kueue_config import KueueConfigReader
from kueueui.mirror import store
from kueueui.mirror.clock import get_cluster_time, get_database_time
from kueueui.mirror.lease import LeaseHandle
from kueueui.mirror.models import MirroredObject
from kueueui.mirror.queries import get_live_objects, load_records
from kueueui.mirror.schema_version import get_schema_version
from kueueui.mirror.status import HEARTBEAT_SECONDS
from kueueui.mirror.watch_state import REVIEW_KINDS, WatchState, decode_watch_states, encode_watch_states
from kueueui.records.base import Record
from kueueui.records.cluster_config import INSTALLATION_KIND
from kueueui.records.jobs import Event
from kueueui.records.multikueue import WORKER_RECORD_KINDS
from kueueui.sync.mirror.base import MirrorSession, ResourceReader, Update
from kueueui.sync.mirror.pollers import (
    ConfigPoller,
    InstallationPoller,
    LeasePoller,
    NamespacePoller,
    PendingOrderPoller,
    QueueLoader,
    ReviewPermissionPoller,
    load_usage_based_queues,
)
from kueueui.sync.mirror.references import REFERENCED_KINDS
from kueueui.sync.mirror.reflector import Reflector
from kueueui.verdicts.store.worker_progress import delete_other_workers

logger = logging.getLogger(__name__)

BATCH_DELAY_SECONDS = 0.025  # updates that arrive within this delay share a transaction
POD_LAG_SECONDS = 0.5  # how far the Pod watch may lag behind the Event watch


def run_mirror_step(lease: LeaseHandle) -> None:
    """Mirror the cluster until `lease` is inactive."""
    client = get_configured_client()
    tune_connection_for_writes()
    with store.open_batch(lease.verify_ownership) as batch:
        if batch.mirror_state.schema_version != get_schema_version():
            batch.reset_mirror()
        # The stored offset applies until the next response, which an outage may delay.
        client.clock.offset = get_cluster_time(batch.mirror_state) - time.time()
        session = MirrorSession(client, batch.mirror_state)
        config_reader = KueueConfigReader(client, settings.KUEUEUI_KUEUE_NAMESPACE, settings.KUEUEUI_KUEUE_CONFIGMAP)
        config_reader.last_config = next(iter(load_records(["ConfigMap"])), None)
        readers = list(create_readers(session, config_reader, load_usage_based_queues))
        _restore_watch_states(batch, readers)
        _delete_removed_workers(batch)
        session.reference_barrier.load_stored_names()
    try:
        for reader in readers:
            threading.Thread(target=reader.run, name=reader.watch_state.key, daemon=True).start()
        _BatchWriter(lease, session, readers).run()
    finally:
        session.stopped.set()


def get_mirrored_namespaces() -> list[str]:
    return sorted(set(settings.KUEUEUI_NAMESPACES))


def create_readers(
    session: MirrorSession, config_reader: KueueConfigReader, load_queues: QueueLoader
) -> Iterator[ResourceReader]:
    """Yield a reader for each kind, or for each kind and namespace if KUEUEUI_NAMESPACES is set."""
    namespaces = get_mirrored_namespaces()
    for kind in kinds.get_all_kinds():
        if kind.name == "ConfigMap":
            yield ConfigPoller(session, WatchState(kind.name), config_reader)
        elif kind.name == "Lease":
            yield LeasePoller(session, WatchState(kind.name), config_reader)
        elif kind.name == "Namespace" and namespaces:
            yield from (NamespacePoller(session, WatchState(kind.name, namespace)) for namespace in namespaces)
        elif kind.namespaced and namespaces:
            yield from (Reflector(session, WatchState(kind.name, namespace), kind) for namespace in namespaces)
        else:
            yield Reflector(session, WatchState(kind.name, optional=kind.is_optional), kind)
    yield InstallationPoller(session, WatchState(INSTALLATION_KIND), config_reader)
    yield PendingOrderPoller(session, WatchState(visibility.KIND), load_queues)
    yield from (ReviewPermissionPoller(session, WatchState(kind)) for kind in REVIEW_KINDS)


def _restore_watch_states(batch: store.Batch, readers: Sequence[ResourceReader]) -> None:
    """Give each reader its state from the previous run, and delete the records of watches that have no reader."""
    mirror_state = batch.mirror_state
    stored_states = {watch.key: watch for watch in decode_watch_states(mirror_state.watch_states)}
    for reader in readers:
        if previous := stored_states.pop(reader.watch_state.key, None):
            reader.watch_state = previous
            current_at = mirror_state.heartbeat_at if previous.healthy else previous.current_at
            reader.update_state(state="starting", problem="", rbac_rule="", current_at=current_at)
    for obsolete_watch in stored_states.values():
        batch.prune_records(obsolete_watch, retained_uids=())
    mirror_state.watch_states = encode_watch_states(reader.watch_state for reader in readers)
    mirror_state.namespaces = get_mirrored_namespaces() or None
    mirror_state.heartbeat_at = get_cluster_time(mirror_state)


def _delete_removed_workers(batch: store.Batch) -> None:
    """Delete what was published for the MultiKueue workers that KUEUEUI_WORKERS no longer names."""
    watch_keys = [WatchState(kind, name).key for kind in WORKER_RECORD_KINDS for name in settings.KUEUEUI_WORKERS]
    rows = get_live_objects().filter(kind__in=WORKER_RECORD_KINDS).exclude(watch_key__in=watch_keys)
    batch.delete_records(list(rows.values_list("uid", flat=True)))
    delete_other_workers(settings.KUEUEUI_WORKERS)


class _BatchWriter:
    """Drains the readers' queues into the database."""

    def __init__(self, lease: LeaseHandle, session: MirrorSession, readers: Sequence[ResourceReader]) -> None:
        self._lease = lease
        self._session = session
        self._readers = readers
        self._stored_states = {reader.watch_state.key: reader.watch_state for reader in readers}
        self._logged_problems: dict[str, str] = {}

    def run(self) -> None:
        pending_updates: list[Update] = []
        written_at = time.monotonic()
        while self._lease.active:
            if self._session.updates_available.wait(POD_LAG_SECONDS):
                self._lease.sleep_while_active(BATCH_DELAY_SECONDS)
                self._session.updates_available.clear()
            for reader in self._readers:
                pending_updates += reader.dequeue_updates(self._is_ready)
            is_heartbeat_due = time.monotonic() - written_at >= HEARTBEAT_SECONDS
            if is_heartbeat_due or any(map(self._should_write_immediately, pending_updates)):
                self._write_batch(pending_updates)
                pending_updates = []
                written_at = time.monotonic()

    def _should_write_immediately(self, update: Update) -> bool:
        """Return False if `update` only advances a cursor, which can wait for the next heartbeat."""
        watch = update.watch_state
        stored = self._stored_states[watch.key]
        state_changed = (watch.state, watch.received_count) != (stored.state, stored.received_count)
        return state_changed or bool(update.records or update.deleted_uids) or update.retained_uids is not None

    def _is_ready(self, update: Update) -> bool:
        """Delay Pod Events until the Pod watch has caught up, since such an Event is stored only if its Pod is."""
        watch = update.watch_state
        if watch.kind != "Event" or not _map_events_to_pod_uids(update.records):
            return True
        pod_watch_state = self._stored_states[WatchState("Pod", watch.namespace).key].state
        if pod_watch_state in ("starting", "syncing"):
            return False
        # Wait for a failing Pod watch too, except at startup, where that would block the first diagnosis.
        if pod_watch_state == "failing" and self._stored_states[watch.key].state != "starting":
            return False
        return time.monotonic() - update.enqueued_at >= POD_LAG_SECONDS

    def _write_batch(self, updates: list[Update]) -> None:
        with store.open_batch(self._lease.verify_ownership) as batch:
            mirror_state = batch.mirror_state
            for update in _coalesce_updates(updates):
                watch = update.watch_state
                excluded_uids = _find_unrelated_pod_events(update.records)
                records = (record for record in update.records if record.uid not in excluded_uids)
                batch.upsert_records(records, watch.key)
                batch.delete_records(update.deleted_uids)
                if update.retained_uids is not None:
                    batch.prune_records(watch, update.retained_uids)
                mirror_state.lease_checked_at = update.lease_checked_at or mirror_state.lease_checked_at
                self._stored_states[watch.key] = watch
            mirror_state.watch_states = encode_watch_states(self._stored_states.values())
            mirror_state.cluster_uid = self._session.cluster_uid
            mirror_state.server = self._session.server
            mirror_state.heartbeat_at = self._session.clock.get_time()
            mirror_state.clock_offset = mirror_state.heartbeat_at - get_database_time()
        if any(map(self._changes_referenced_names, updates)):
            self._session.reference_barrier.load_stored_names()
        self._log_problems()

    def _changes_referenced_names(self, update: Update) -> bool:
        if update.watch_state.kind not in REFERENCED_KINDS:
            return False
        has_deletions = bool(update.deleted_uids) or update.retained_uids is not None
        return has_deletions or self._session.reference_barrier.has_new_names(update.records)

    def _log_problems(self) -> None:
        """Log each new error message once, even if several kinds report it."""
        kinds_by_problem = {
            watch.problem: watch.kind
            for watch in self._stored_states.values()
            if watch.state in ("forbidden", "failing")
        }
        for problem in kinds_by_problem.keys() - self._logged_problems.keys():
            logger.warning("%s (while reading %s)", problem, kinds_by_problem[problem])
        if self._logged_problems and not kinds_by_problem:
            logger.info("All watches have recovered.")
        self._logged_problems = kinds_by_problem


def _coalesce_updates(updates: list[Update]) -> Iterator[Update]:
    """Merge consecutive updates of the same watch, so that a busy watch needs few SQL statements."""
    records: list[Record] = []
    deleted_uids: set[str] = set()
    for update, next_update in zip(updates, [*updates[1:], None], strict=False):
        records += update.records
        deleted_uids.difference_update(record.uid for record in update.records)
        deleted_uids.update(update.deleted_uids)
        is_last_of_watch = next_update is None or next_update.watch_state.key != update.watch_state.key
        if is_last_of_watch or update.retained_uids is not None or update.lease_checked_at:
            yield dataclasses.replace(update, records=records, deleted_uids=deleted_uids)
            records, deleted_uids = [], set()


def _map_events_to_pod_uids(records: Sequence[Record]) -> dict[str, str]:
    """Return {Event UID: Pod UID} for the Events in `records` whose involved object is a Pod."""
    return {
        record.uid: record.involved_object.uid
        for record in records
        if isinstance(record, Event) and record.involved_object.kind == "Pod"
    }


def _find_unrelated_pod_events(records: Sequence[Record]) -> set[str]:
    """Return the UIDs of the Events in `records` that involve a Pod that belongs to no job."""
    pod_uids_by_event = _map_events_to_pod_uids(records)
    if not pod_uids_by_event:
        return set()
    # Include tombstones, since an Event can arrive after its Pod's deletion. Pods of no job are stored without a name.
    job_pods = MirroredObject.objects.filter(uid__in=set(pod_uids_by_event.values())).exclude(name="")
    job_pod_uids = set(job_pods.values_list("uid", flat=True))
    return {event_uid for event_uid, pod_uid in pod_uids_by_event.items() if pod_uid not in job_pod_uids}

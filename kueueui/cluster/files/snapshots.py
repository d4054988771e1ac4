"""Reads the input of `--from`: cluster snapshots and watch streams."""

import gc
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from kueueui.cluster import kinds
from kueueui.cluster.files.decoder import InputError, InputFile, SnapshotHeader, open_files
from kueueui.cluster.files.single_cluster import MixedClustersError, are_from_different_clusters
from kueueui.cluster.installation import (
    EMPTY_INSTALLATION,
    apply_override,
    build_installation,
    get_replica_start_time,
    is_kueue_deployment,
)
from kueueui.cluster.normalize import normalize_object
from kueueui.cluster.normalize.cluster_config import keep_edit_time
from kueueui.cluster.normalize.metadata import build_record_fields, convert_time
from kueueui.cluster.schema import pods as pod_schema
from kueueui.cluster.schema.base import ApiObject
from kueueui.cluster.schema.decoding import decode_json
from kueueui.cluster.schema.installation import Deployment
from kueueui.records.base import Record, Timestamp, find_condition
from kueueui.records.cluster_config import KueueConfig, KueueInstallation, Lease
from kueueui.records.jobs import Event, Job, Workload
from kueueui.records.pods import Node, OtherPod, Pod
from kueueui.records.queues import AdmissionCheck, ClusterQueue, LocalQueue
from kueueui.records.snapshot import Coverage, Snapshot

# These kinds count as unread if the input has no object of them. Other absent kinds count as empty.
_UNREAD_IF_ABSENT = (
    *("Namespace", "ClusterQueue", "LocalQueue", "ResourceFlavor", "Topology", "AdmissionCheck"),
    *("WorkloadPriorityClass", "PriorityClass", "Workload", "Pod", "Node"),
    *("DeviceClass", "ResourceClaimTemplate", "ResourceSlice"),
    *("PersistentVolumeClaim", "PersistentVolume"),
)
# `kubectl cluster-info dump` always writes a list of this kind, and never a Job or an object of Kueue's.
_CLUSTER_INFO_LIST = "ReplicationControllerList"
_CLUSTER_INFO_CAUSE = (
    "the input looks like the output of `kubectl cluster-info dump`, which omits Jobs and Kueue's objects; "
    "save the cluster with `kueueui snapshot`"
)
# The time of a change, if the file has it, and the new record or the UID of the deleted one.
type HistoryEntry = tuple[Timestamp | None, Record | str]


class _SnapshotBuilder:
    """Accumulates the cluster state from files. An object replaces a previous one with the same kind and name."""

    def __init__(self, is_worker: bool = False, default_namespace: str = "default") -> None:
        self._default_namespace = default_namespace
        self._is_worker = is_worker  # the release settings describe the manager
        self.records: dict[str, Record] = {}
        self.deleted_records: list[Record] = []
        self.headers: list[SnapshotHeader] = []
        self.listed_kinds: set[str] = set()
        self.last_event_at: Timestamp = 0
        self.has_cluster_info_list = False
        self._truncated_kinds: set[str] = set()  # their latest list page has a continue token
        self._installation: KueueInstallation | None = None  # without the overrides
        self._replica_start_times: dict[str, Timestamp] = {}
        self._uids_by_name: dict[tuple[str, str, str], str] = {}

    def read_files(self, paths: Sequence[str | Path]) -> Iterator[HistoryEntry]:
        """Apply each object in `paths`, and yield the resulting changes."""
        yield from self._set_installation(None, None)
        for file in open_files(paths):
            try:
                yield from self._read_file(file)
            except MixedClustersError:
                raise
            except InputError:
                if not file.is_in_directory and _CLUSTER_INFO_LIST.encode() in file.data:
                    raise InputError(file.name, _CLUSTER_INFO_CAUSE) from None
                if not file.is_foreign():
                    raise

    def _read_file(self, file: InputFile) -> Iterator[HistoryEntry]:
        records, uids_by_name = self.records, self._uids_by_name
        for batch in file.iter_batches():
            timestamp, deleted = batch.timestamp, batch.event_type == "DELETED"
            self.last_event_at = max(self.last_event_at, timestamp or 0)
            self.has_cluster_info_list |= f"{batch.item_type[1]}List" == _CLUSTER_INFO_LIST
            if batch.header:
                self.headers.append(batch.header)
                self.listed_kinds.update(batch.header.listed)
                if kueue := batch.header.kueue:
                    self._replica_start_times |= kueue.replica_start_times
                    fields = {"version": kueue.version, "source": kueue.source, "gates": kueue.feature_gates}
                    yield from self._set_installation(timestamp, replace(EMPTY_INSTALLATION, **fields))
            item_kind = kinds.find_kind(*batch.item_type)
            batch_kinds = {item_kind.name} if item_kind else set()
            for kind, api_version, _, item in file.iter_typed_items(batch):
                if not kind:
                    continue
                batch_kinds.add(kind.name)
                record = normalize_object(kind, item, api_version, self._default_namespace)
                if record is None:  # no longer mirrored, such as an OtherPod that has terminated
                    if kind.name == "Pod":
                        metadata = decode_json(item, ApiObject).metadata
                        uid = build_record_fields(kind, metadata, api_version, self._default_namespace)["uid"]
                        yield from self._remove_record(timestamp, uid)
                elif deleted:
                    records[record.uid] = record
                    yield timestamp, record  # only this event may have the final status
                    yield from self._remove_record(timestamp, record.uid)
                else:
                    uid = record.uid
                    previous_uid = uids_by_name.setdefault((kind.name, record.namespace, record.name or uid), uid)
                    if previous_uid != uid:
                        if (previous := records.get(previous_uid)) and are_from_different_clusters(previous, record):
                            raise MixedClustersError(file.name)
                        uids_by_name[kind.name, record.namespace, record.name] = uid
                        yield from self._remove_record(timestamp, previous_uid)
                    if isinstance(record, KueueConfig):
                        record = keep_edit_time(record, records.get(uid))
                    records[uid] = record
                    yield timestamp, record
                    if isinstance(record, OtherPod) and "controller-manager" in record.pod_name:
                        self._replica_start_times |= get_replica_start_time(decode_json(item, pod_schema.Pod))
                        yield from self._set_installation(timestamp, self._installation)
                    # The Deployment in a snapshot has no arguments, so the header takes precedence.
                    is_deployment = kind.name == "Deployment" and not (batch.header and batch.header.kueue)
                    if is_deployment and isinstance(record, Job) and is_kueue_deployment(record.labels):
                        with suppress(msgspec.DecodeError):
                            installation = build_installation(decode_json(item, Deployment))
                            yield from self._set_installation(timestamp, installation)
            self.listed_kinds |= batch_kinds
            if batch.is_truncated:
                self._truncated_kinds |= batch_kinds
            elif batch.item_type[0]:  # a list without a continue token is the last page
                self._truncated_kinds -= batch_kinds

    def _set_installation(self, timestamp: Timestamp | None, found: KueueInstallation | None) -> Iterator[HistoryEntry]:
        self._installation = found = found and replace(found, replica_start_times=self._replica_start_times.copy())
        if installation := found if self._is_worker else apply_override(found):
            self.records[installation.uid] = installation
            yield timestamp, installation

    def _remove_record(self, timestamp: Timestamp | None, uid: str) -> Iterator[HistoryEntry]:
        if record := self.records.pop(uid, None):
            if isinstance(record, Job | Workload):
                self.deleted_records.append(record)
            yield timestamp, uid

    def build_coverage(self) -> Coverage:
        owners = {
            (owner.api_version, owner.kind)
            for record in self.records.values()
            if isinstance(record, Workload)
            for owner in record.owners
        }
        expected_kinds = [
            *_UNREAD_IF_ABSENT,
            *sorted(kind.name for owner in owners if (kind := kinds.find_kind(*owner))),
        ]
        if any(map(_quotes_limit_range, self.records.values())):
            expected_kinds.append("LimitRange")
        unread = dict.fromkeys(expected_kinds, "the file holds none")
        for header in self.headers:
            unread |= header.unread
        scopes = [header.namespaces for header in self.headers]
        is_limited = scopes and None not in scopes
        return Coverage(
            unread={kind: reason for kind, reason in unread.items() if kind not in self.listed_kinds}
            | dict.fromkeys(sorted(self._truncated_kinds), "the file holds only the first page of their list"),
            namespaces=tuple(sorted({name for scope in scopes for name in scope or ()})) if is_limited else None,
            from_file=True,
            lacks_events="Event" not in self.listed_kinds
            and not any(isinstance(record, Event) for record in self.records.values()),
        )

    def infer_current_time(self) -> Timestamp:
        """Return the latest time in the input, or the system time if the input has none."""
        snapshot_times = (convert_time(header.taken_at) or 0 for header in self.headers)
        return max(self.last_event_at, *snapshot_times, _find_latest_timestamp(self.records.values()), 0) or time.time()


def _quotes_limit_range(record: Record) -> bool:
    reserved = find_condition(record.conditions, "QuotaReserved") if isinstance(record, Workload) else None
    return reserved is not None and "LimitRange" in reserved.message


def _find_latest_timestamp(records: Iterable[Record]) -> Timestamp:
    """Return the latest timestamp of a past event in `records`. Deadlines such as requeueAt are excluded."""
    timestamps: set[Timestamp | None] = set()
    for record in records:
        timestamps.add(record.created_at)
        if isinstance(record, Workload):
            timestamps.update([condition.transitioned_at for condition in record.conditions])
            timestamps.update([check.transitioned_at for check in record.checks])
        elif isinstance(record, Job):
            timestamps.update((record.started_at, record.finished_at))
        elif isinstance(record, Event):
            timestamps.add(record.last_seen)
        elif isinstance(record, Pod):
            timestamps.update((record.finished_at, record.scheduled.transitioned_at if record.scheduled else None))
            timestamps.update([failure.finished_at for failure in record.failures])
        elif isinstance(record, Node):
            timestamps.add(record.unready_since)
        elif isinstance(record, Lease):
            timestamps.add(record.renewed_at)
        elif isinstance(record, ClusterQueue | LocalQueue | AdmissionCheck) and record.active:
            timestamps.add(record.active.transitioned_at)
    return max(filter(None, timestamps), default=0)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic collector: records have no cycles, and scanning them would double a large file's read time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_history(
    paths: Sequence[str | Path], at: Timestamp | None = None, is_worker: bool = False, namespace: str = "default"
) -> tuple[Snapshot, list[HistoryEntry]]:
    """Return the final snapshot and the list of changes in `paths`, which are files, directories or "-".

    `at` overrides the snapshot's current time, and `namespace` is the default for objects without one.
    Raises InputError.
    """
    builder = _SnapshotBuilder(is_worker, namespace)
    with pause_garbage_collection():
        history = list(builder.read_files(paths))
        names = ", ".join(map(str, paths))
        source = "standard input" if names == "-" else names
        if builder.has_cluster_info_list and builder.listed_kinds.isdisjoint(("Job", "Workload", "ClusterQueue")):
            raise InputError(source, _CLUSTER_INFO_CAUSE)
        if not builder.listed_kinds:
            raise InputError(source, "the input contains no job, queue or related object")
        now = builder.infer_current_time() if at is None else at
        return Snapshot(list(builder.records.values()), now, builder.build_coverage(), builder.deleted_records), history


def read_snapshot(
    paths: Sequence[str | Path], at: Timestamp | None = None, is_worker: bool = False, namespace: str = "default"
) -> Snapshot:
    return read_history(paths, at, is_worker, namespace)[0]

"""One-time, read-only snapshot of a cluster for the CLI: all of it, or only the objects relevant to some jobs."""

from collections.abc import Callable, Collection, Container, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from operator import attrgetter

import msgspec

from kueueui.cluster import kinds, visibility
from kueueui.cluster.client import Client, Query
from kueueui.cluster.discovery import Discovery
from kueueui.cluster.errors import ClusterError
from kueueui.cluster.files.decoder import InstallationHeader, SnapshotHeader
from kueueui.cluster.kueue_config import KueueConfigReader, fetch_object
from kueueui.cluster.normalize import encode_allowlisted, normalize_object
from kueueui.cluster.pager import convert_all_items, count_items
from kueueui.records.base import Record, Timestamp
from kueueui.records.cluster_config import KueueInstallation
from kueueui.records.pods import Node
from kueueui.records.queues import ClusterQueue
from kueueui.records.snapshot import Coverage, Snapshot

ALL_NAMESPACES = ""
_THREAD_COUNT = 8
_KINDS_FETCHED_BY_NAME = ("ConfigMap", "Lease")
_NUMEROUS_KINDS = ("Workload", "Job", "Pod", "Node", "Namespace", "LocalQueue", "ClusterQueue")
# A larger collection is listed from the watch cache. From etcd, the API server decodes every object, even those that
# a selector rejects, which takes six times as long.
_MAX_UNCACHED_OBJECTS = 400
type _Task = Callable[[], object]


class _Metadata(msgspec.Struct):
    namespace: str = ""


class _NamespacedObject(msgspec.Struct):
    metadata: _Metadata


_decode_namespaced_object = msgspec.json.Decoder(_NamespacedObject).decode


class SnapshotReader:
    """Accumulates records over several reads. A kind that cannot be read is marked unread, never treated as empty."""

    def __init__(self, client: Client, config_reader: KueueConfigReader, keep_objects: bool = False) -> None:
        self.client, self._config_reader = client, config_reader
        self._discovery = Discovery(client)
        self._discovery.require_kueue()
        self.records: dict[str, Record] = {}
        self.object_count = 0  # for progress, so it includes the lists that are still being read
        self.unread: dict[str, str] = {}
        self.namespaces: tuple[str, ...] | None = None  # the namespaces that were read in full; None means all
        # Whether every Workload that shares quota with the selected jobs was read, in other namespaces too.
        self.has_competing_workloads = False
        self._objects: dict[str, bytes] | None = {} if keep_objects else None
        self._object_counts: dict[tuple[str, str], int] = {}  # by kind and namespace
        self._installation: KueueInstallation | None = None
        self._now: Timestamp = client.clock.get_time()

    def run_concurrently(self, tasks: Iterable[_Task]) -> bool:
        """Run `tasks` concurrently, and return False if any returned False.

        The first runs in the calling thread, where Ctrl-C interrupts it, so pass the slowest task first.
        """
        tasks, pool = list(tasks), ThreadPoolExecutor(_THREAD_COUNT)
        try:
            futures = [pool.submit(task) for task in tasks[1:]]
            return False not in [*(task() for task in tasks[:1]), *(future.result() for future in futures)]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def read_kind(
        self,
        name: str,
        namespace: str = ALL_NAMESPACES,
        query: Query | None = None,
        required: bool = True,
        namespaces: Container[str] | None = None,
    ) -> bool:
        """List the kind `name`. On failure return False, and mark the kind unread if `required`.

        If `namespaces` is given, the objects of all others are dropped.
        """
        kind = kinds.get_kind(name)

        def convert_item(api_version: str, raw: msgspec.Raw) -> tuple[Record | None, bytes | None]:
            self.object_count += 1
            if namespaces is not None and _decode_namespaced_object(raw).metadata.namespace not in namespaces:
                return None, None
            record = normalize_object(kind, raw, api_version)
            return record, self._encode_object(kind, record, raw)

        def list_objects() -> None:
            if resource := self._discovery.find_resource(kind.group, kind.plural):
                path, convert = resource.build_path(namespace), partial(convert_item, resource.api_version)
                is_lookup = str((query or {}).get("fieldSelector")).startswith("metadata.name=")
                may_be_large = name in _NUMEROUS_KINDS and not is_lookup
                from_cache = may_be_large and self.count_objects(name, namespace) > _MAX_UNCACHED_OBJECTS
                for record, encoded in convert_all_items(self.client, path, query, convert, from_cache):
                    self._store_record(record, encoded)

        return self._try_read(name if required else "", list_objects)

    def count_objects(self, name: str, namespace: str = ALL_NAMESPACES) -> int:
        """Return the number of objects of the kind `name`, or 0 if they cannot be listed."""
        kind = kinds.get_kind(name)
        if (name, namespace) not in self._object_counts:
            with suppress(ClusterError):
                if resource := self._discovery.find_resource(kind.group, kind.plural):
                    self._object_counts[name, namespace] = count_items(self.client, resource.build_path(namespace))
        return self._object_counts.get((name, namespace), 0)

    def list_records[RecordT: Record](self, type_: type[RecordT]) -> list[RecordT]:
        return [record for record in self.records.values() if isinstance(record, type_)]

    def read_namespace(self, name: str, required: bool = True) -> None:
        """Fetch one Namespace by name: a RoleBinding can grant get on it, but not list."""
        kind = kinds.get_kind("Namespace")

        def fetch_namespace() -> None:
            result = fetch_object(self.client, kind, "v1", namespace="", name=name)
            self._add_record(kind, result.record, result.raw)

        self._try_read(kind.name if required else "", fetch_namespace)

    def has_unready_node(self, names: Iterable[str]) -> bool:
        """Fetch the Nodes `names`, without keeping them: a part of the Nodes would pass for all. Ignores failures."""
        nodes: list[Record | None] = []

        def fetch_node(name: str) -> None:
            nodes.append(fetch_object(self.client, kinds.get_kind("Node"), "v1", "", name).record)

        self.run_concurrently(partial(self._try_read, "", partial(fetch_node, name)) for name in names)
        return any(isinstance(node, Node) and not node.ready for node in nodes)

    def read_kueue_config(self) -> None:
        """Read Kueue's version and ConfigMap, then the Lease that the ConfigMap names."""

        def read_installation() -> None:
            self._installation = self._config_reader.fetch_installation()

        def read_config() -> None:
            record, raw, _ = self._config_reader.fetch_config()
            if record is None:
                self.unread["ConfigMap"] = "Kueue's was not found"
            else:
                self._add_record(kinds.get_kind("ConfigMap"), record, raw)

        def read_lease() -> None:
            # Use the server's time, so that a fast local clock does not make the Lease appear expired.
            record, raw, self._now = self._config_reader.fetch_lease()
            self._add_record(kinds.get_kind("Lease"), record, raw)

        self._try_read("", read_installation)
        self._try_read("ConfigMap", read_config)
        self._try_read("Lease", read_lease)

    def read_pending_orders(self, queues: Iterable[ClusterQueue]) -> None:
        """Read the pending order of `queues` from Kueue's visibility API. Failures are ignored."""

        def read_order(queue: ClusterQueue) -> None:
            # fetch_pending_orders skips queues that are not usage-based.
            usage_based = msgspec.structs.replace(queue, usage_based_order=True)
            orders = visibility.fetch_pending_orders(self.client, self._discovery, [usage_based])
            self.records |= {order.uid: order for order in orders}

        self.run_concurrently(partial(self._try_read, "", partial(read_order, queue)) for queue in queues)

    def read_all_kinds(self, namespaces: Collection[str] | None = None) -> None:
        """Read every kind in `namespaces` or, if that is None, in the whole cluster."""
        self.namespaces = None if namespaces is None else tuple(sorted(namespaces))
        self.unread.clear()
        self.run_concurrently(self.build_read_tasks(namespaces))

    def build_read_tasks(self, namespaces: Collection[str] | None, excluded_kinds: Collection[str] = ()) -> list[_Task]:
        """Return the tasks of `read_all_kinds` for every kind except `excluded_kinds`."""
        tasks: list[_Task] = [self.read_kueue_config]
        for kind in kinds.get_all_kinds():
            if kind.name == "Namespace" and namespaces is not None:
                tasks += [partial(self.read_namespace, name) for name in namespaces]
            elif kind.name not in (*_KINDS_FETCHED_BY_NAME, *excluded_kinds):
                scopes = namespaces if namespaces is not None and kind.namespaced else [ALL_NAMESPACES]
                tasks += [partial(self.read_kind, kind.name, scope) for scope in scopes]
        return tasks

    def build_snapshot(self) -> Snapshot:
        records = (*self.records.values(), *filter(None, [self._installation]))
        coverage = Coverage(
            dict(self.unread),
            {},
            self.namespaces,
            read_as_user=True,
            has_competing_workloads=self.has_competing_workloads,
        )
        return Snapshot(records, self._now, coverage)

    def encode_snapshot(self) -> bytes:
        """Encode the allowlisted objects as a JSON List, one per line, with a SnapshotHeader."""
        listed = tuple(kind.name for kind in kinds.get_all_kinds() if kind.name not in self.unread)
        found = self._installation
        kueue = (
            InstallationHeader(found.version, found.source, found.gates, found.replica_start_times) if found else None
        )
        header = SnapshotHeader(datetime.fromtimestamp(self._now, UTC), listed, self.unread, self.namespaces, kueue)
        objects = self._objects or {}
        records = sorted((self.records[uid] for uid in objects), key=attrgetter("kind", "namespace", "name", "uid"))
        opening = b'{"apiVersion":"v1","kind":"List","kueueui":%b,"items":[\n' % msgspec.json.encode(header)
        return opening + b",\n".join(objects[record.uid] for record in records) + b"\n]}\n"

    def _add_record(self, kind: kinds.Kind, record: Record | None, raw: bytes | msgspec.Raw) -> None:
        self._store_record(record, self._encode_object(kind, record, raw))

    def _encode_object(self, kind: kinds.Kind, record: Record | None, raw: bytes | msgspec.Raw) -> bytes | None:
        if record is None or self._objects is None:
            return None
        return encode_allowlisted(kind, raw, record.api_version or "v1")

    def _store_record(self, record: Record | None, encoded: bytes | None) -> None:
        if record:
            self.records[record.uid] = record
            if self._objects is not None and encoded:
                self._objects[record.uid] = encoded

    def _try_read(self, required_kind: str, read: _Task) -> bool:
        """Call `read` and return whether it succeeded. A failure marks `required_kind` unread, unless that is empty."""
        try:
            read()
        except ClusterError as error:
            if required_kind and error.status in (0, 401):  # every other kind would fail too
                raise
            if required_kind:
                reason = "reading them is forbidden" if error.status == 403 else "they could not be listed"
                self.unread[required_kind] = reason
            return False
        return True

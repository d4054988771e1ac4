"""Delays a record until the objects that it references are mirrored, if they exist in the cluster.

Each kind has its own watch, and a silent connection looks like an idle one. Without this check, a job that arrives
before its new priority class or queue would be diagnosed as referencing a missing object.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from kueueui.mirror.queries import get_live_objects
from kueueui.records.base import PRIORITY_LABEL, QUEUE_LABEL, Record
from kueueui.records.jobs import Job, Workload
from kueueui.records.pods import Pod
from kueueui.records.queues import ClusterQueue, LocalQueue, ResourceFlavor

REFERENCED_KINDS = (
    *("WorkloadPriorityClass", "PriorityClass", "Namespace", "LocalQueue", "ClusterQueue"),
    *("ResourceFlavor", "AdmissionCheck", "Topology"),
)
WATCH_LAG_SECONDS = 1  # a watch that takes longer to deliver an existing object is reconnected
RECONNECT_TIMEOUT_SECONDS = 5  # after this the record is stored regardless, and the lagging kind is stale
MAX_CHECKED_REFERENCES = 100_000


class Reference(NamedTuple):
    kind: str
    namespace: str
    name: str


class ReferencedWatch(Protocol):
    def fetch_exists(self, namespace: str, name: str) -> bool: ...

    def abort_watch(self) -> None: ...


class ReferenceBarrier:
    """Reader threads call wait_for_references(). Only the batch writer's thread queries the database."""

    def __init__(self) -> None:
        self.watches: dict[tuple[str, str], ReferencedWatch] = {}  # by kind and namespace; "" is all namespaces
        self._stored: set[Reference] = set()
        self._stored_changed = threading.Condition()
        self._checked: set[tuple[str, Reference]] = set()  # with the UID of the referencing record

    def load_stored_names(self) -> None:
        rows = get_live_objects().filter(kind__in=REFERENCED_KINDS).values_list(*Reference._fields)
        self.set_stored_names(set(map(Reference._make, rows)))

    def set_stored_names(self, stored: set[Reference]) -> None:
        with self._stored_changed:
            self._stored = stored
            self._stored_changed.notify_all()

    def has_new_names(self, records: Iterable[Record]) -> bool:
        return any((record.kind, record.namespace, record.name) not in self._stored for record in records)

    def wait_for_references(self, records: Sequence[Record]) -> None:
        """Fetch each object that `records` newly reference and the mirror lacks. Block until those found are stored."""
        unchecked = {
            (record.uid, reference)
            for record in records
            for reference in _iter_references(record)
            if reference.name and reference not in self._stored and (record.uid, reference) not in self._checked
        }
        if len(self._checked) > MAX_CHECKED_REFERENCES:
            self._checked = set()
        self._checked.update(unchecked)
        timed_out_watches = []
        for reference in {reference for _, reference in unchecked}:
            kind, namespace, name = reference
            watch = self.watches.get((kind, namespace)) or self.watches.get((kind, ""))
            if watch is None or watch in timed_out_watches or reference in self._stored:
                continue
            if watch.fetch_exists(namespace, name) and not self._wait_until_stored(reference, WATCH_LAG_SECONDS):
                watch.abort_watch()
                if not self._wait_until_stored(reference, RECONNECT_TIMEOUT_SECONDS):
                    timed_out_watches.append(watch)

    def _wait_until_stored(self, reference: Reference, timeout: float) -> bool:
        with self._stored_changed:
            return self._stored_changed.wait_for(lambda: reference in self._stored, timeout)


def _iter_references(record: Record) -> Iterator[Reference]:
    match record:
        case Job() | Pod():
            yield Reference("Namespace", "", record.namespace)
            yield Reference("LocalQueue", record.namespace, record.labels.get(QUEUE_LABEL, ""))
            yield Reference("WorkloadPriorityClass", "", record.labels.get(PRIORITY_LABEL, ""))
            if isinstance(record, Job):
                yield Reference("PriorityClass", "", record.scheduling_class)
                yield from (Reference("PriorityClass", "", pod_set.spec.priority_class) for pod_set in record.pod_sets)
        case Workload():
            yield Reference("LocalQueue", record.namespace, record.queue)
        case LocalQueue():
            yield Reference("ClusterQueue", "", record.cluster_queue)
        case ClusterQueue():
            yield from (Reference("AdmissionCheck", "", check.name) for check in record.checks)
            for group in record.groups:
                yield from (Reference("ResourceFlavor", "", quotas.flavor) for quotas in group.flavors)
        case ResourceFlavor():
            yield Reference("Topology", "", record.topology)

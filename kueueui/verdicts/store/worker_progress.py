"""The order and start estimates of the dispatched copies in each ClusterQueue of each MultiKueue worker.

One admission on a worker changes them for every copy behind it. They are therefore shared documents, which are joined
with a verdict when it is read, and not part of the records that the manager's engine diagnoses.
"""

from collections.abc import Callable, Iterable, Mapping

import msgspec
from django.db import transaction
from django.db.models import F

from kueueui.records.multikueue import CopyEstimate
from kueueui.records.verdict import WorkerVerdict
from kueueui.verdicts.models import Progress, SharedDocument
from kueueui.verdicts.store.queue_state import StoredPendingQueue, load_document_bodies
from kueueui.verdicts.store.serialization import compute_fingerprint

_PREFIX = "worker/"
_decode_estimates = msgspec.msgpack.Decoder(dict[int, msgspec.Raw]).decode
_decode_estimate = msgspec.msgpack.Decoder(CopyEstimate).decode


def compute_copy_id(namespace: str, workload: str) -> int:
    return compute_fingerprint(f"{namespace}/{workload}".encode())


def _build_key(worker: str, document_type: str, queue: str) -> str:
    return f"{_PREFIX}{worker}/{document_type}/{queue}"


def delete_other_workers(workers: Iterable[str]) -> None:
    documents = SharedDocument.objects.filter(key__startswith=_PREFIX)
    for worker in workers:
        documents = documents.exclude(key__startswith=f"{_PREFIX}{worker}/")
    documents.delete()


class WorkerProgressWriter:
    """Writes the documents of one worker. Discard the instance after an exception."""

    def __init__(self, worker: str, guard: Callable[[], None]) -> None:
        self._worker, self._guard = worker, guard
        stored = SharedDocument.objects.filter(key__startswith=f"{_PREFIX}{worker}/").values_list("key", "body")
        self._bodies = {key: bytes(body) for key, body in stored}

    def list_queues(self) -> set[str]:
        """Return the ClusterQueues that have a document."""
        return {key.rpartition("/")[2] for key in self._bodies}

    def write_orders(self, ids_by_queue: Mapping[str, list[int]]) -> None:
        """Each list has a ClusterQueue's pending jobs, head first, with 0 for one that is not a copy."""
        self._write_documents(
            {
                _build_key(self._worker, "order", queue): StoredPendingQueue.encode_ids(ids) if any(ids) else b""
                for queue, ids in ids_by_queue.items()
            }
        )

    def write_estimates(self, estimates_by_queue: Mapping[str, Mapping[int, CopyEstimate]]) -> None:
        self._write_documents(
            {
                _build_key(self._worker, "estimates", queue): msgspec.msgpack.encode(estimates) if estimates else b""
                for queue, estimates in estimates_by_queue.items()
            }
        )

    def _write_documents(self, bodies: dict[str, bytes]) -> None:
        """An empty body deletes its document."""
        if not (changed := {key: body for key, body in bodies.items() if body != self._bodies.get(key, b"")}):
            return
        with transaction.atomic():
            self._guard()
            Progress.objects.update(revision=F("revision") + 1)
            SharedDocument.objects.filter(key__in=changed).delete()
            SharedDocument.objects.bulk_create(
                SharedDocument(key=key, revision=0, body=body) for key, body in changed.items() if body
            )
        self._bodies = {key: body for key, body in (self._bodies | changed).items() if body}


class WorkerProgressReader:
    """Loads each queue's documents once. Use one per request."""

    def __init__(self) -> None:
        self._queues: dict[tuple[str, str], tuple[StoredPendingQueue, dict[int, msgspec.Raw]]] = {}

    def load_queues(self, rows: Iterable[WorkerVerdict]) -> None:
        """Load, with one query, the documents that `find_progress` needs for `rows` and that are not cached yet."""
        queues = {(row.cluster, row.cluster_queue) for row in rows if row.cluster_queue}
        keys_by_queue = {
            (worker, queue): [_build_key(worker, name, queue) for name in ("order", "estimates")]
            for worker, queue in queues - self._queues.keys()
        }
        bodies = load_document_bodies([key for keys in keys_by_queue.values() for key in keys])
        for worker_queue, (order_key, estimates_key) in keys_by_queue.items():
            estimates = _decode_estimates(bodies[estimates_key]) if estimates_key in bodies else {}
            self._queues[worker_queue] = StoredPendingQueue(bodies.get(order_key, b"")), estimates

    def find_progress(
        self, row: WorkerVerdict, namespace: str, workload: str
    ) -> tuple[int | None, CopyEstimate | None]:
        if not row.cluster_queue:
            return None, None
        if (row.cluster, row.cluster_queue) not in self._queues:
            self.load_queues([row])
        order, estimates = self._queues[row.cluster, row.cluster_queue]
        copy_id = compute_copy_id(namespace, workload)
        return order.get_position(copy_id), _decode_estimate(estimates[copy_id]) if copy_id in estimates else None

"""Publishes the positions and start estimates of the dispatched copies that are pending on a worker."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from kueueui.diagnosis.engine import Engine
from kueueui.diagnosis.render.verdict import VerdictRenderer
from kueueui.records.base import Record
from kueueui.records.multikueue import ORIGIN_LABEL, CopyEstimate
from kueueui.simulation.estimates.estimator import Estimator
from kueueui.verdicts.store.worker_progress import WorkerProgressWriter, compute_copy_id

MAX_ESTIMATES_PER_QUEUE = 500


class ProgressPublisher:
    def __init__(self, worker: str, engine: Engine, guard: Callable[[], None]) -> None:
        self._engine = engine
        self._writer = WorkerProgressWriter(worker, guard)
        self._copy_ids: dict[str, int] = {}  # of the pending copies, by diagnosis key
        self._stored_queues = self._writer.list_queues()  # from the previous run; they may no longer exist

    def publish_orders(self, changed_keys: Iterable[str], changed_queues: Iterable[str]) -> None:
        """The first call must have the key of every diagnosis."""
        engine, copy_ids = self._engine, self._copy_ids
        for key in changed_keys:
            diagnosis = engine.diagnoses.get(key)
            if diagnosis and diagnosis.phase == "queued" and ORIGIN_LABEL in diagnosis.labels:
                copy_ids[key] = compute_copy_id(diagnosis.namespace, diagnosis.workload)
            else:
                copy_ids.pop(key, None)
        queues, self._stored_queues = self._stored_queues.union(changed_queues), set()
        self._writer.write_orders(
            {queue: [copy_ids.get(key, 0) for key in engine.get_pending_keys(queue)] for queue in queues}
        )

    def publish_estimates(self, deleted_records: Sequence[Record]) -> None:
        engine = self._engine
        estimator, renderer = Estimator(engine, deleted_records), VerdictRenderer(engine.shared_state, is_brief=True)
        estimates: dict[str, dict[int, CopyEstimate]] = {queue: {} for queue in self._writer.list_queues()}
        for queue in engine.shared_state.queues:
            keys = (key for key in engine.pending_queues[queue].keys if key in self._copy_ids)
            for key in islice(keys, MAX_ESTIMATES_PER_QUEUE):
                diagnosis = engine.diagnoses[key]
                verdict = estimator.attach_estimate(diagnosis, renderer.render_verdict(diagnosis))
                estimate = CopyEstimate(verdict.start_estimate, verdict.estimate_basis)
                estimates.setdefault(queue, {})[self._copy_ids[key]] = estimate
        self._writer.write_estimates(estimates)


def publish_progress(worker: str, engine: Engine, deleted_records: Sequence[Record]) -> None:
    """Publish once, for a worker that is replayed from a file."""
    publisher = ProgressPublisher(worker, engine, guard=lambda: None)
    publisher.publish_orders(engine.diagnoses, engine.shared_state.queues)
    publisher.publish_estimates(deleted_records)

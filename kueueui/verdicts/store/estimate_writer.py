"""Keeps the stored start estimates current. Its input is the stored verdicts, so it never delays writing them."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import msgspec
from django.db import transaction
from django.db.models import F, Q

from kueueui.mirror import status
from kueueui.records.base import Timestamp
from kueueui.records.estimate import Forecast
from kueueui.simulation.estimates.accuracy import AccuracyTracker
from kueueui.simulation.estimates.cohort_state import ClusterModel
from kueueui.simulation.estimates.forecast import (
    MAX_SIMULATIONS,
    MIN_SIMULATIONS,
    STEPS_PER_TREE,
    compute_forecasts,
    compute_step_budget,
)
from kueueui.simulation.estimates.job_index import SimulatedJobIndex
from kueueui.simulation.estimates.messages import FITS_BASIS
from kueueui.simulation.estimates.simulated_jobs import build_simulated_job, can_be_estimated
from kueueui.verdicts.models import Job, Progress, SharedDocument
from kueueui.verdicts.revision import read_complete_revision
from kueueui.verdicts.store.estimates import (
    FORECASTS_PREFIX,
    SCORES_PREFIX,
    StoredForecasts,
    iter_job_rows,
    list_latest_run_ids,
    load_empty_flavors,
    select_unfinished_jobs,
)
from kueueui.verdicts.store.queue_state import QUEUE_PREFIX, load_shared_state
from kueueui.verdicts.store.serialization import compute_fingerprint, decode_diagnosis

TOTAL_STEP_BUDGET = 9 * STEPS_PER_TREE
# The minimum delay between throttled refreshes, as a multiple of the previous refresh's CPU time.
CHANGE_DELAY_FACTOR = 10  # when verdicts have changed
EXPIRY_DELAY_FACTOR = 200  # when estimates have only expired
MAX_CHANGE_DELAY_SECONDS = 35


class EstimateWriter:
    """Recomputes the forecasts of the cohort trees whose jobs changed, and scores past forecasts.

    `guard` is called at the start of each transaction, and `pause` after every few microseconds of work. After an
    exception, discard the instance and create a new one.
    """

    def __init__(self, guard: Callable[[], None] = lambda: None, pause: Callable[[], None] = lambda: None) -> None:
        self._guard = guard
        self._pause = pause
        self._job_index = SimulatedJobIndex()
        self._revision: int | None = None
        self._dirty_queues: set[str] = set()  # ClusterQueues whose estimates are out of date
        self._deferred_queues: set[str] = set()  # dirty queues that a `scoring_only` refresh left for a full one
        self._expiry_by_queue: dict[str, Timestamp] = {}
        self._trackers: dict[str, AccuracyTracker] = defaultdict(AccuracyTracker)  # by ClusterQueue
        self._document_fingerprints: dict[str, int] = {}
        self._last_finished_at = -math.inf  # on the monotonic clock
        self._last_cpu_seconds = 0.0

    def refresh(self, scoring_only: bool = False, throttled: bool = False) -> None:
        """Update the estimates that are out of date.

        With `scoring_only`, compute only the estimates that accuracy scoring lacks, at low precision. With `throttled`,
        do nothing until the minimum delay since the previous refresh has passed.
        """
        idle_seconds = time.monotonic() - self._last_finished_at if throttled else math.inf
        if idle_seconds < min(CHANGE_DELAY_FACTOR * self._last_cpu_seconds, MAX_CHANGE_DELAY_SECONDS):
            return
        if (revision := read_complete_revision()) is None:
            return
        if revision != self._revision:
            self._load_changes(revision)
        if not scoring_only:
            self._dirty_queues |= self._deferred_queues
            self._deferred_queues = set()
        if self._expiry_by_queue and idle_seconds > EXPIRY_DELAY_FACTOR * self._last_cpu_seconds:
            now = status.get_current_time()
            self._dirty_queues.update(queue for queue, expiry in self._expiry_by_queue.items() if expiry < now)
        # A stale mirror shows finished jobs as still running, so let the previous estimates expire instead.
        if self._dirty_queues and not (mirror := status.get_current_status()).stale:
            cpu_time_at_start = time.thread_time()
            is_partial = mirror.coverage.namespaces is not None
            load_flavors = partial(load_empty_flavors, mirror.coverage, self._pause)
            model = ClusterModel(load_shared_state(), mirror.now, self._job_index.iter_jobs, is_partial, load_flavors)
            self._estimate_dirty_queues(model, scoring_only)
            self._last_finished_at = time.monotonic()
            self._last_cpu_seconds = time.thread_time() - cpu_time_at_start

    def _load_changes(self, revision: int) -> None:
        """Index the jobs that changed up to `revision`, mark their queues dirty and resolve their predictions."""
        documents = SharedDocument.objects.filter(key__startswith=QUEUE_PREFIX)
        if self._revision is not None:
            documents = documents.filter(revision__gt=self._revision)
        queues = [key.removeprefix(QUEUE_PREFIX) for key in documents.values_list("key", flat=True)]
        if self._revision is None:
            self._load_stored_state()
            row_ids = {*select_unfinished_jobs(queues).values_list("id", flat=True), *list_latest_run_ids(queues)}
            row_ids.update(row_id for tracker in self._trackers.values() for row_id in tracker.predictions)
        else:
            row_ids = set(Job.objects.filter(revision__gt=self._revision).values_list("id", flat=True))
        self._dirty_queues.update(queues)
        self._revision = revision

        predicted_queues = {
            row_id: queue for queue, tracker in self._trackers.items() for row_id in tracker.predictions
        }
        for row in iter_job_rows(sorted(row_ids)):
            self._pause()
            diagnosis = decode_diagnosis(row)
            self._dirty_queues |= self._job_index.put_job(row.id, build_simulated_job(diagnosis, row.deleted_at))
            if queue := predicted_queues.get(row.id):
                is_same_queue = diagnosis.cluster_queue == queue
                is_next = diagnosis.wait_reasons.preempting or diagnosis.wait_reasons.waiting_for_pods_ready
                can_start = can_be_estimated(diagnosis) or is_next or diagnosis.phase == "reserved"
                if diagnosis.started_at or not (is_same_queue and can_start):
                    self._trackers[queue].resolve_prediction(row.id, diagnosis.started_at if is_same_queue else None)
                    self._dirty_queues.add(queue)

    def _load_stored_state(self) -> None:
        documents = SharedDocument.objects.filter(
            Q(key__startswith=FORECASTS_PREFIX) | Q(key__startswith=SCORES_PREFIX)
        )
        for key, body in documents.values_list("key", "body"):
            self._document_fingerprints[key] = compute_fingerprint(bytes(body))
            if key.startswith(SCORES_PREFIX):
                self._trackers[key.removeprefix(SCORES_PREFIX)] = msgspec.msgpack.decode(body, type=AccuracyTracker)

    def _estimate_dirty_queues(self, model: ClusterModel, scoring_only: bool) -> None:
        queue_states = model.shared_state.queues
        dirty_queues, self._dirty_queues = self._dirty_queues, set()
        # Remove the documents and the state of deleted ClusterQueues.
        self._write_documents(
            {key: None for key in self._document_fingerprints if key.partition("/")[2] not in queue_states}
        )
        for queue in (self._trackers.keys() | self._expiry_by_queue.keys()) - queue_states.keys():
            self._trackers.pop(queue, None)
            self._expiry_by_queue.pop(queue, None)

        busy_queue_counts = Counter(
            state.cohort_tree for queue, state in queue_states.items() if self._has_waiting_jobs([queue])
        )
        for tree in sorted({queue_states[queue].cohort_tree for queue in dirty_queues if queue in queue_states}):
            queues = model.queues_by_tree[tree]
            forecasts: dict[str, Forecast] = {}
            step_budget = compute_step_budget(busy_queue_counts[tree], busy_queue_counts.total(), TOTAL_STEP_BUDGET)
            if scoring_only:
                self._deferred_queues.update(queues)
                if self._has_waiting_jobs(queues, untracked_only=True):
                    step_budget = min(step_budget, STEPS_PER_TREE) // 8
                    forecasts = compute_forecasts(
                        model.build_cohort_model(tree), step_budget, MIN_SIMULATIONS, self._pause
                    )
            elif tree in busy_queue_counts:
                forecasts = compute_forecasts(model.build_cohort_model(tree), step_budget, MAX_SIMULATIONS, self._pause)
            bodies: dict[str, bytes | None] = {}
            for queue in queues:
                bodies |= self._record_forecasts(queue, forecasts, model.now)
            self._write_documents(bodies)

    def _has_waiting_jobs(self, queues: Sequence[str], untracked_only: bool = False) -> bool:
        return any(
            job.needs_estimate and (not untracked_only or self._trackers[queue].should_track(row_id, job))
            for queue in queues
            for row_id, job in self._job_index.unfinished[queue].items()
        )

    def _record_forecasts(self, queue: str, forecasts: dict[str, Forecast], now: Timestamp) -> dict[str, bytes | None]:
        """Update the accuracy tracker and expiry time of `queue`, and return the bodies of its two documents."""
        self._pause()
        jobs, tracker = self._job_index.unfinished[queue], self._trackers[queue]
        forecasts_by_id = {row_id: forecasts[job.key] for row_id, job in jobs.items() if job.key in forecasts}
        for row_id in sorted(forecasts_by_id, key=lambda row_id: jobs[row_id].order):
            if tracker.should_track(row_id, jobs[row_id]):
                tracker.record_prediction(row_id, forecasts_by_id[row_id], now)
        # A forecast expires at its likely start. For a job that fits, that is now, so use its latest start instead.
        expiry_times = [
            forecast.times[2 if forecast.basis == FITS_BASIS else 1]
            for forecast in forecasts_by_id.values()
            if forecast.times
        ]
        self._expiry_by_queue.pop(queue, None)
        if expiry_times:
            self._expiry_by_queue[queue] = min(expiry_times)
        return {
            FORECASTS_PREFIX + queue: StoredForecasts.encode_forecasts(forecasts_by_id) if forecasts_by_id else None,
            SCORES_PREFIX + queue: msgspec.msgpack.encode(tracker) if tracker.predictions or tracker.results else None,
        }

    def _write_documents(self, bodies: dict[str, bytes | None]) -> None:
        """Write the `bodies` that differ from the stored documents. A body of None deletes its document."""
        fingerprints = {key: compute_fingerprint(body) for key, body in bodies.items() if body}
        changed_bodies = {
            key: body for key, body in bodies.items() if fingerprints.get(key) != self._document_fingerprints.get(key)
        }
        if not changed_bodies:
            return
        with transaction.atomic():
            self._guard()
            Progress.objects.update(revision=F("revision") + 1)
            revision = Progress.objects.get().revision
            SharedDocument.objects.filter(key__in=changed_bodies).delete()
            SharedDocument.objects.bulk_create(
                SharedDocument(key=key, revision=revision, body=body) for key, body in changed_bodies.items() if body
            )
        for key in changed_bodies:
            self._document_fingerprints.pop(key, None)
        self._document_fingerprints |= fingerprints

"""Renders stored job rows as verdicts for one scope, and reads findings and the diagnosis progress."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from django.conf import settings
from django.db.models import F, QuerySet
from msgspec.structs import replace

from kueueui.diagnosis.render.redaction import redact_queue_suggestion
from kueueui.diagnosis.render.verdict import VerdictRenderer, to_datetime
from kueueui.mirror import status
from kueueui.records.base import Timestamp
from kueueui.records.estimate import Forecast
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.queue_state import Catalog, SharedState
from kueueui.records.verdict import Finding, Verdict
from kueueui.simulation.estimates import messages
from kueueui.simulation.estimates.simulated_jobs import can_be_estimated
from kueueui.simulation.estimates.workers import attach_worker_progress
from kueueui.verdicts.models import Job, Progress
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.store.estimates import StoredForecasts, load_forecasts
from kueueui.verdicts.store.queue_state import StoredPendingQueue, load_catalog, load_pending_queues, load_shared_state
from kueueui.verdicts.store.serialization import decode_diagnosis
from kueueui.verdicts.store.worker_progress import WorkerProgressReader

# Estimates from a live cluster are rounded, since a response that changed with the clock would never match its ETag.
_LIVE_ESTIMATE_RESOLUTION_SECONDS = 10


type DiagnosisProgress = Progress


class RenderedJob(NamedTuple):
    row: Job
    diagnosis: JobDiagnosis  # not redacted: `preemptor` may be another tenant's job
    verdict: Verdict


class VerdictReader:
    """Joins job rows with their queues' state, order and forecasts. Use one per request: it caches each queue.

    See `VerdictRenderer` for `is_brief`. Without `has_estimates`, a verdict has no start estimate and no positions on
    MultiKueue workers, whose documents take longest to load.
    """

    def __init__(self, scope: Scope, is_brief: bool = False, has_estimates: bool = True) -> None:
        self.scope = scope
        self._has_estimates = has_estimates
        self.renderer = VerdictRenderer(SharedState(), scope.can_see, is_brief)
        self.pending_queues: dict[str, StoredPendingQueue] = {}
        self._forecasts: dict[str, StoredForecasts] = {}
        self._worker_progress = WorkerProgressReader()
        self._now: Timestamp = 0
        self._resolution_seconds = _LIVE_ESTIMATE_RESOLUTION_SECONDS if settings.KUEUEUI_SOURCE == "cluster" else 0

    def render_jobs(self, rows: Iterable[Job]) -> list[RenderedJob]:
        """Render `rows`, which must come from a scoped query. Only `id`, `diagnosis` and `deleted_at` are read."""
        rows = list(rows)
        decoded = zip(rows, self._load_diagnoses(rows), strict=True)
        return [RenderedJob(row, diagnosis, self._render_verdict(row, diagnosis)) for row, diagnosis in decoded]

    def render_verdicts(self, rows: Sequence[Job]) -> list[Verdict]:
        """Like `render_jobs`, for a caller that needs only the verdicts."""
        return list(map(self._render_verdict, rows, self._load_diagnoses(rows), strict=True))

    def _load_diagnoses(self, rows: Sequence[Job]) -> list[JobDiagnosis]:
        """Decode the diagnoses of `rows`, and load the queues that rendering them needs."""
        diagnoses = list(map(decode_diagnosis, rows))
        self.load_queues({item.cluster_queue for item in diagnoses if item.phase in ("unqueued", "queued")})
        if self._has_estimates:
            workers = (worker for item in diagnoses if not item.started_at for worker in item.workers)
            self._worker_progress.load_queues(worker for worker in workers if worker.nominated)
        return diagnoses

    def load_queues(self, queues: set[str]) -> None:
        """Load the state, pending queue and forecasts of the ClusterQueues in `queues` that are not cached yet."""
        if uncached_queues := queues - self.pending_queues.keys() - {""}:
            cached, loaded = self.renderer.shared_state, load_shared_state(uncached_queues)
            self.renderer.shared_state = SharedState(
                loaded.cluster, cached.queues | loaded.queues, cached.cohort_trees | loaded.cohort_trees
            )
            self.pending_queues |= load_pending_queues(uncached_queues)
            if self._has_estimates:
                self._forecasts |= load_forecasts(uncached_queues)
            self._now = self._now or status.get_current_time()

    def _render_verdict(self, row: Job, diagnosis: JobDiagnosis) -> Verdict:
        queue = diagnosis.cluster_queue
        position = self.pending_queues[queue].get_position(row.id) if diagnosis.phase == "queued" else None
        verdict = self.renderer.render_verdict(diagnosis, position)
        if self._has_estimates:
            verdict = self._attach_estimates(verdict, row.id, diagnosis)
        return verdict if row.deleted_at is None else replace(verdict, deleted_at=to_datetime(row.deleted_at))

    def _attach_estimates(self, verdict: Verdict, row_id: int, diagnosis: JobDiagnosis) -> Verdict:
        forecast: Forecast | None
        if can_be_estimated(diagnosis):
            forecast = self._forecasts[diagnosis.cluster_queue].get_forecast(row_id) or messages.NOT_COMPUTED_YET
        else:
            forecast = messages.explain_missing_estimate(diagnosis)
        verdict = messages.attach_forecast(verdict, forecast, self._now, self._resolution_seconds)
        return attach_worker_progress(verdict, self._worker_progress.find_progress) if verdict.workers else verdict


def find_job(scope: Scope, namespace: str, kind: str, name: str, uid: str = "") -> Job | None:
    """Return the job with this name and `uid`. Without `uid`, the existing one, or else the most recently deleted."""
    if "\0" in namespace + kind + name + uid:  # PostgreSQL rejects NUL in text
        return None
    matches = select_jobs_with_name(scope, namespace, kind, name)
    if not uid:
        return matches.first()
    return next((row for row in matches.filter(diagnosis__contains=uid) if decode_diagnosis(row).uid == uid), None)


def select_jobs_with_name(scope: Scope, namespace: str, kind: str, name: str) -> QuerySet[Job]:
    """Select the jobs that have had this name: the existing one first, then the most recently deleted."""
    matches = Job.objects.visible_to(scope).filter(name=name, namespace=namespace, kind=kind.lower())
    return matches.order_by(F("deleted_at").desc(nulls_first=True), "-id")


def list_visible_findings(scope: Scope) -> list[Finding]:
    """List the findings in `scope`. Findings about cluster-scoped objects require a cluster-wide scope."""
    return list(load_visible_catalog(scope).findings)


def load_visible_catalog(scope: Scope) -> Catalog:
    """Load the priority classes, and the LocalQueues and findings in `scope`."""
    catalog = load_catalog()
    findings = [finding for finding in catalog.findings if scope.can_see(finding.subject.namespace or "")]
    return replace(
        catalog,
        stalled_jobs=tuple(jobs for jobs in catalog.stalled_jobs if scope.can_see(jobs.example.namespace or "")),
        local_queues=tuple(queue for queue in catalog.local_queues if scope.can_see(queue.namespace)),
        findings=tuple(findings if scope.is_cluster_wide else map(redact_queue_suggestion, findings)),
    )


def get_progress() -> DiagnosisProgress:
    """Return the revision and completeness of the stored verdicts. The row has no tenant data."""
    return Progress.objects.first() or Progress()

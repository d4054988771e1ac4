"""The progress of a run, and its effect on the affected jobs as observed in the mirror."""

import time
from collections import Counter
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import Case, Count, F, Q, QuerySet, When

from kueueui.accounts.actor import Actor
from kueueui.actions import audit
from kueueui.actions.action_request import ACTIONS
from kueueui.actions.handlers.touch import Touch
from kueueui.actions.models import AffectedJob, AuditEntry, Run
from kueueui.actions.summary import DELETED, NOT_OBSERVED, JobOutcome, classify_job, summarize_outcomes
from kueueui.diagnosis.render.verdict import to_datetime
from kueueui.formatting import format_count, join_sentences
from kueueui.mirror import status
from kueueui.records.verdict import ResponseStruct, Verdict
from kueueui.verdicts.queries.jobs import JobQuerySet, decode_diagnosis, select_job_rows
from kueueui.verdicts.queries.verdicts import VerdictReader
from kueueui.verdicts.scope import ALL_NAMESPACES, Scope

MAX_LISTED_ITEMS = 100
# The mirror's `as_of` timestamp can be this far ahead of the events that a watch has delivered.
WATCH_LAG_SECONDS = 2
POLL_INTERVAL_SECONDS = 0.15
Result = AuditEntry.Result


class RunOutcome(ResponseStruct, frozen=True, kw_only=True, tag="outcome"):
    """The audit log has every entry of a large run, and the job list every job."""

    dry_run: bool = False
    id: UUID
    action: str
    title: str
    actor: str
    at: datetime | None
    finished: bool  # every audit entry has a final result
    settled: bool  # finished, and the mirror has observed the effect on every job; Kueue may not have reconciled yet
    summary: str
    warnings: list[str]
    total: int
    counts: dict[str, int]  # number of audit entries per result
    results: list[audit.Audited]  # refused and failed entries first
    total_jobs: int
    jobs: list[Verdict]  # current verdicts
    preempted_jobs: list[Verdict]  # the visible jobs that Kueue preempted for those, until they are admitted again


def find_run(scope: Scope, actor: Actor, run_id: UUID) -> Run | None:
    runs = Run.objects.filter(id=run_id)
    return (runs if scope.is_cluster_wide else runs.filter(actor=actor.name)).first()


def count_results(run_id: UUID) -> dict[str, int]:
    return dict(AuditEntry.objects.filter(run=run_id).values_list("result").annotate(Count("id")).order_by("result"))


def build_outcome(scope: Scope, actor: Actor, run: Run) -> RunOutcome:
    counts = count_results(run.id)
    finished = not counts.keys() & {Result.PENDING, Result.SENDING}
    applied_links = AffectedJob.objects.filter(entry__run=run, entry__result__in=[Result.DONE, Result.UNCHANGED])
    affected_job_ids = applied_links.values("job")
    jobs = select_job_rows(scope).filter(id__in=affected_job_ids)
    job_outcomes = _count_job_outcomes(jobs, applied_links)
    hidden_count = 0 if scope.is_cluster_wide else affected_job_ids.distinct().count() - job_outcomes.total()
    victims = _list_preempted_jobs(run, affected_job_ids)
    visible_victims = select_job_rows(scope).filter(id__in=victims).order_by("id")[:MAX_LISTED_ITEMS]
    entries = audit.select_entries(scope, actor, {}).filter(run=run)
    errors_first = Case(When(message="", then=1), default=0)
    # The title and the warnings name objects, and the actor may have lost access to them since the run.
    has_visible_entries = entries.filter(depends_on=None).exists()
    return RunOutcome(
        id=run.id,
        action=run.action,
        title=run.title if has_visible_entries else ACTIONS[run.action].title,
        actor=run.actor,
        at=to_datetime(run.at),
        finished=finished,
        settled=finished and NOT_OBSERVED not in job_outcomes,
        summary=join_sentences(
            summarize_outcomes(job_outcomes) or _summarize_result_counts(counts, finished),
            hidden_count > 0 and f"It also concerns {format_count(hidden_count, 'job')} in other namespaces.",
            bool(victims) and f"Kueue preempted {format_count(len(victims), 'other job')} to make room.",
            _summarize_errors(run),
            Result.CANCELLED in counts and f"Cancelled for {format_count(counts[Result.CANCELLED], 'object')}.",
        ),
        warnings=run.warnings if has_visible_entries else [],
        total=sum(counts.values()),
        counts=counts,
        results=[audit.serialize_entry(entry) for entry in entries.order_by(errors_first, "id")[:MAX_LISTED_ITEMS]],
        total_jobs=job_outcomes.total() + hidden_count,
        jobs=[job.verdict for job in VerdictReader(scope).render_jobs(jobs.order_by("id")[:MAX_LISTED_ITEMS])],
        preempted_jobs=[job.verdict for job in VerdictReader(scope).render_jobs(visible_victims)],
    )


def wait_for_outcome(scope: Scope, actor: Actor, run: Run, timeout: float) -> RunOutcome:
    """Poll for up to `timeout` seconds, until the mirror has observed the writes and Kueue has reconciled them."""
    deadline = time.monotonic() + timeout
    while True:
        outcome = build_outcome(scope, actor, run)
        awaits_kueue = any(cause.code == "awaiting-kueue" for job in outcome.jobs for cause in job.causes)
        is_final = outcome.settled and not awaits_kueue
        if is_final or not outcome.finished or time.monotonic() > deadline or not status.get_current_status().polling:
            return outcome
        time.sleep(POLL_INTERVAL_SECONDS)


def _list_preempted_jobs(run: Run, affected_job_ids: QuerySet[AffectedJob, Any]) -> list[int]:
    """Return the row ids of the jobs, of any tenant, that were preempted for an affected job after `run` started."""
    all_jobs = select_job_rows(ALL_NAMESPACES)
    candidates = all_jobs.filter(changed_at__gte=run.at - 1, diagnosis__contains='"preemptor":').only("diagnosis")
    preemptors = {
        row.id: (diagnosis.preemptor.namespace, diagnosis.preemptor.kind.lower(), diagnosis.preemptor.name)
        for row in candidates.exclude(id__in=affected_job_ids)
        # Condition times are truncated to seconds.
        if (diagnosis := decode_diagnosis(row)).preemptor and (diagnosis.preempted_at or 0) >= run.at - 1
    }
    affected_jobs = all_jobs.filter(id__in=affected_job_ids).values_list("namespace", "kind", "name")
    affected_names = set(affected_jobs) if preemptors else set()
    return [row_id for row_id, preemptor in preemptors.items() if preemptor in affected_names]


def _count_job_outcomes(jobs: JobQuerySet, applied_links: QuerySet[AffectedJob]) -> Counter[JobOutcome]:
    """Count `jobs` by outcome. A verdict that predates the action is NOT_OBSERVED until the mirror catches up."""
    observed_until = (status.get_current_status().as_of or 0) - WATCH_LAG_SECONDS
    # `reactivation-stalled` is an intermediate state between the writes of a reactivation.
    has_stale_verdict = Q(job__changed_at__lt=F("entry__at")) | Q(job__cause="reactivation-stalled")
    unobserved_links = applied_links.filter(
        has_stale_verdict, entry__result=Result.DONE, entry__finished_at__gt=observed_until
    )
    # A job that ended and was then removed, as by ttlSecondsAfterFinished, counts as ended.
    was_deleted_early = Q(deleted_at__isnull=False, diagnosis__contains='"outcome":"Deleted"')
    annotated_jobs = jobs.annotate(is_unobserved=Q(id__in=unobserved_links.values("job")), is_deleted=was_deleted_early)
    rows = annotated_jobs.values_list("state", "cause", "is_unobserved", "is_deleted").annotate(Count("id"))
    job_outcomes = Counter[JobOutcome]()
    for state, cause, is_unobserved, is_deleted, job_count in rows:
        if is_unobserved:
            outcome = NOT_OBSERVED
        elif is_deleted:
            outcome = DELETED
        else:
            outcome = classify_job(state, cause)
        job_outcomes[outcome] += job_count
    return job_outcomes


def _summarize_result_counts(counts: dict[str, int], finished: bool) -> str:
    """Return the summary of a run that affects no visible job."""
    if not finished:
        return "It is being sent."
    if Result.DONE in counts:
        return "Done. No job that you may see was waiting for it."
    if Result.UNCHANGED in counts:
        return "It was already in the requested state, so nothing was written."
    return "" if Result.CANCELLED in counts else "Nothing was done."


def _summarize_errors(run: Run) -> str:
    # Exclude the follow-ups that were skipped because their dependency failed.
    failed_entries = run.entries.exclude(code="").filter(Q(depends_on=None) | Q(depends_on__code=""))
    touch_count = failed_entries.filter(action=Touch.slug).count()
    object_count = failed_entries.exclude(action=Touch.slug).count()
    return join_sentences(
        object_count > 0 and f"{format_count(object_count, 'object')} could not be changed.",
        touch_count > 0
        and f"{format_count(touch_count, 'job')} could not be touched, so Kueue may not retry for 17 minutes.",
    )

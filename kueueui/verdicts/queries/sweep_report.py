"""What the page of a sweep shows: its counts, the causes of its pending jobs, and when it is likely to be done."""

from typing import NamedTuple

from django.db.models import Count, Min

from kueueui.formatting import format_count, join_sentences
from kueueui.records.base import Timestamp
from kueueui.records.verdict import Cause, StartEstimate, Verdict
from kueueui.simulation.estimates.run_times import MAX_RUNS_PER_GROUP, MIN_FAMILY_RUNS, fit_family_distribution
from kueueui.simulation.estimates.sweep_finish import UnfinishedJob, estimate_last_finish
from kueueui.verdicts.queries.filters import build_cause_filters
from kueueui.verdicts.queries.jobs import JobQuerySet, decode_diagnosis, load_job_rows
from kueueui.verdicts.queries.sweeps import (
    SweepCounts,
    SweepKey,
    count_sweep_jobs,
    list_sweep_runs,
    select_sweep_jobs,
)
from kueueui.verdicts.queries.triage import STUCK_STATES
from kueueui.verdicts.queries.verdicts import VerdictReader

MAX_CAUSES = 10
# The last job to finish is almost always among the last to start, so only that many of each state are simulated.
MAX_SIMULATED_JOBS = 50


class SweepCause(NamedTuple):
    job_count: int
    filters: dict[str, str]  # the job list filters that select these jobs
    example: Verdict
    cause: Cause


class FinishForecast(NamedTuple):
    basis: str  # what the estimate rests on, or why there is none
    estimate: StartEstimate | None = None


class SweepReport(NamedTuple):
    counts: SweepCounts
    causes: list[SweepCause]
    forecast: FinishForecast | None  # None if every job has finished


def build_sweep_report(reader: VerdictReader, key: SweepKey, now: Timestamp) -> SweepReport:
    """Report on the sweep's existing jobs, and on the deleted jobs of its latest run, which a TTL may have removed."""
    jobs = select_sweep_jobs(reader.scope, key)
    job_ids = {job_id for job_id, deleted_at in jobs.values_list("id", "deleted_at") if deleted_at is None}
    job_ids.update(job_id for run in list_sweep_runs(reader.scope, key)[-1:] for job_id in run.job_ids)
    counts = count_sweep_jobs(reader.scope, list(job_ids))
    forecast = _forecast_finish(reader, jobs, counts, now) if counts.finished_count < counts.job_count else None
    return SweepReport(counts, _list_causes(reader, jobs, key), forecast)


def _list_causes(reader: VerdictReader, jobs: JobQuerySet, key: SweepKey) -> list[SweepCause]:
    groups = jobs.filter(state__in=STUCK_STATES).values_list("state", "cause", "culprit")
    totals = groups.annotate(job_count=Count("id"), example=Min("id")).order_by("state", "-job_count", "example")
    totals_by_id = {example_id: group for *group, example_id in totals[:MAX_CAUSES]}
    causes = []
    for row, _, verdict in reader.render_jobs(load_job_rows(reader.scope, list(totals_by_id))):
        state, code, culprit, job_count = totals_by_id[row.id]
        filters = key.filters | build_cause_filters(state, code, culprit)
        causes += [SweepCause(job_count, filters, verdict, cause) for cause in verdict.causes[:1]]
    return causes


def _forecast_finish(reader: VerdictReader, jobs: JobQuerySet, counts: SweepCounts, now: Timestamp) -> FinishForecast:
    if not (counts.running or counts.waiting):
        return FinishForecast("It will not finish until someone acts.")
    run_times = _list_run_times(jobs)
    if len(run_times) < MIN_FAMILY_RUNS:
        return FinishForecast(f"There is no estimate of its end until {MIN_FAMILY_RUNS} of its jobs have succeeded.")
    unfinished_jobs = []
    for _, diagnosis, verdict in reader.render_jobs(load_job_rows(reader.scope, _list_last_job_ids(reader, jobs))):
        start = verdict.start_estimate or (None if diagnosis.evicting else diagnosis.started_at)
        if diagnosis.long_running:
            return FinishForecast("Some of its jobs run until they are deleted.")
        if not start:
            return FinishForecast("There is no estimate of its end, since a waiting job has none of its start.")
        unfinished_jobs.append(UnfinishedJob(start, diagnosis.time_limit))
    if not unfinished_jobs:  # they finished after `counts` was read
        return FinishForecast("")
    basis = join_sentences(
        f"This is based on the run times of {format_count(len(run_times), 'job')} of this sweep.",
        counts.blocked and f"It leaves out {format_count(counts.blocked, 'blocked job')}.",
    )
    return FinishForecast(basis, estimate_last_finish(unfinished_jobs, fit_family_distribution(run_times), now))


def _list_run_times(jobs: JobQuerySet) -> list[float]:
    """List the durations of the latest jobs that succeeded. A failure says little about the length of a whole run."""
    finished = jobs.filter(state="finished", started_at__isnull=False, finished_at__isnull=False)
    latest_rows = finished.order_by("-finished_at").only("diagnosis")[:MAX_RUNS_PER_GROUP]
    diagnoses = (diagnosis for diagnosis in map(decode_diagnosis, latest_rows) if diagnosis.outcome == "Succeeded")
    return [(diagnosis.finished_at or 0) - (diagnosis.started_at or 0) for diagnosis in diagnoses]


def _list_last_job_ids(reader: VerdictReader, jobs: JobQuerySet) -> list[int]:
    """List the running jobs that started last, and the waiting jobs that are last in each of their queues."""
    running_ids = jobs.filter(state="running").order_by("-started_at").values_list("id", flat=True)
    job_ids = list(running_ids[:MAX_SIMULATED_JOBS])
    queues_by_id = dict(jobs.filter(state="waiting").values_list("id", "cluster_queue"))
    reader.load_queues(set(queues_by_id.values()))
    queued_ids: set[int] = set()
    for queue in set(queues_by_id.values()) - {""}:
        own_ids = [job_id for job_id in reader.pending_queues[queue].ids if job_id in queues_by_id]
        job_ids += own_ids[-MAX_SIMULATED_JOBS:]
        queued_ids.update(own_ids)
    return job_ids + sorted(queues_by_id.keys() - queued_ids)[-MAX_SIMULATED_JOBS:]

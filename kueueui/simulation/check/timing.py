"""Finds the jobs whose outcome depends on a race within Kueue, by repeating a SchedulerRun in other orders."""

from collections.abc import Callable

from kueueui.records.check_result import JobOutcome
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.simulation.check.event_order import OTHER_ORDERS
from kueueui.simulation.check.sandbox import Sandbox
from kueueui.simulation.check.scheduler_run import SchedulerRun

_MAX_REPEATED_COST = 2500  # of one run, in attempts; all repetitions together take about half a second


def compare_event_orders(
    sandbox: Sandbox, usual_run: SchedulerRun, run_scheduler: Callable[[SchedulerRun], None]
) -> dict[str, tuple[JobOutcome, ...]] | None:
    """Return by job key the distinct outcomes of each job that has several, beginning with that of `usual_run`.

    `run_scheduler` has been applied to `usual_run`, which is not yet committed. Returns None if it cost too much.
    """
    has_scan_positions = any(len(cycle) > 1 for cycle in usual_run.retried_heads.values())
    if not (usual_run.admitted or usual_run.preemptor_keys or has_scan_positions):
        return {}
    if usual_run.estimate_cost() > _MAX_REPEATED_COST:
        return None
    runs = [usual_run]
    for order in OTHER_ORDERS:
        runs.append(SchedulerRun(sandbox, order=order, retried_heads=usual_run.retried_heads))
        run_scheduler(runs[-1])
    keys = {key for run in runs for key in (*run.admitted, *run.preemptor_keys)}
    jobs = (job for job in map(sandbox.engine.diagnoses.__getitem__, keys) if not job.evicting)
    outcomes = {job.key: tuple(dict.fromkeys(_get_outcome(run, job) for run in runs)) for job in jobs}
    return {key: distinct for key, distinct in outcomes.items() if len(distinct) > 1}


def _get_outcome(run: SchedulerRun, job: JobDiagnosis) -> JobOutcome:
    is_admitted = job.key in run.admitted
    if job.phase != "reserved":
        return "starts" if is_admitted else "waits"
    if job.key not in run.preemptor_keys:
        return "runs"
    return "restarts" if is_admitted else "stops"

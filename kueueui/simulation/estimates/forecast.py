"""Computes the forecasts for the pending jobs of one cohort tree.

Each job gets the first of these that applies:

1. A direct forecast, if the job fits now or no estimate is possible.
2. Percentiles of its start times in Monte Carlo simulations (`simulator.py`), if the step budget reaches it.
3. The analytical estimate of `throughput.py`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from random import Random
from statistics import quantiles
from typing import NamedTuple

from kueueui.diagnosis.rules.transient_waits import KUEUE_RESPONSE_SECONDS
from kueueui.records.base import Timestamp
from kueueui.records.estimate import Forecast
from kueueui.records.job_diagnosis import WorkloadRequest
from kueueui.scheduler.flavor_assigner import Mode, get_final_assignment
from kueueui.scheduler.preemption import can_preempt
from kueueui.scheduler.quota_bounds import may_fit
from kueueui.scheduler.snapshot import Snapshot
from kueueui.simulation.estimates import messages
from kueueui.simulation.estimates.arrivals import REPLAY_COUNT
from kueueui.simulation.estimates.cohort_state import CohortModel
from kueueui.simulation.estimates.run_times import MIN_QUEUE_RUNS, TIMESTAMP_RESOLUTION
from kueueui.simulation.estimates.simulated_jobs import (
    SimulatedJob,
    build_admitted_info,
    build_pending_info,
    get_workload_request,
)
from kueueui.simulation.estimates.simulator import STEPS_PER_JOB, STEPS_PER_SCAN, InitialState, Simulation
from kueueui.simulation.estimates.throughput import estimate_waits

MIN_SIMULATIONS = 20
MAX_SIMULATIONS = 200
STEPS_PER_TREE = 250_000
_MIN_STARTS_PER_QUEUE = 8  # simulation is skipped if the budget would start fewer jobs than this
_QUEUES_PER_BUDGET = 8  # a tree with more queues gets a multiple of STEPS_PER_TREE
_MAX_PLACEMENT_CHECKS = 100  # distinct requests in a queue; each costs milliseconds on thousands of nodes
_WAIT_BUCKET_RATIO = 1.05  # analytical waits within this ratio share one Forecast
_MAX_WAIT_SECONDS = 10 * 365 * 86_400  # keeps timestamps within the range of datetime
_NORMAL_P90 = 1.2816  # the 90th percentile of the standard normal distribution
_ANALYTICAL_CAVEAT = "It is a rough figure, from the amount of work ahead."
_FAIR_SHARING_CAVEAT = "It is a rough figure, from the amount of work ahead, and fair sharing may change it."

type _Percentiles = tuple[Timestamp, Timestamp, Timestamp]  # the 10th, 50th and 90th


class _SimulationResults(NamedTuple):
    start_percentiles: dict[str, _Percentiles]  # by key, for jobs that started in at least 90% of the simulations
    starved_keys: set[str]  # jobs that were still pending with no events left in over 10% of the simulations
    simulated_until: Timestamp  # the earliest time at which a simulation stopped
    queue_count: int = 0  # the number of ClusterQueues simulated together


def compute_step_budget(queue_count: int, total_queue_count: int, total_steps: int) -> int:
    """Return a tree's part of `total_steps`, given that it has `queue_count` of the queues with pending jobs."""
    queue_count = max(1, queue_count)
    max_steps = STEPS_PER_TREE * math.ceil(queue_count / _QUEUES_PER_BUDGET)
    return min(max_steps, total_steps * queue_count // max(1, total_queue_count))


def compute_forecasts(
    cohort: CohortModel,
    step_budget: int = STEPS_PER_TREE,
    max_simulations: int = MAX_SIMULATIONS,
    pause: Callable[[], None] = lambda: None,
    target: SimulatedJob | None = None,
) -> dict[str, Forecast]:
    """Return a forecast, by key, for `target`, or else for each job in `cohort` that has `needs_estimate` set.

    `pause` is called frequently, so that the caller can yield to other threads.
    """
    forecasts: dict[str, Forecast] = {}
    targets_by_queue = cohort.pending_queues
    if target:
        targets_by_queue = {queue: [target] for queue in targets_by_queue if queue == target.cluster_queue}
    for queue in targets_by_queue:
        pause()
        forecasts |= _iter_direct_forecasts(cohort, queue, pause, target)
    remaining_keys = {
        queue: keys
        for queue, jobs in targets_by_queue.items()
        if (keys := {job.key for job in jobs if job.needs_estimate and job.key not in forecasts})
    }
    results_by_queue: dict[str, _SimulationResults] = {}
    for state, state_budget in _plan_simulations(cohort, remaining_keys, step_budget):
        results = _run_simulations(state, state_budget, max_simulations, pause)
        results_by_queue |= dict.fromkeys(state.pending_queues, results)
    for queue, keys in remaining_keys.items():
        results = results_by_queue.get(queue) or _SimulationResults({}, set(), cohort.now)
        forecasts |= _compute_queue_forecasts(cohort, queue, keys, results, pause)
    return forecasts | dict.fromkeys(_iter_serialized_keys(cohort, forecasts), messages.ADMISSIONS_SERIALIZED)


def _iter_serialized_keys(cohort: CohortModel, forecasts: dict[str, Forecast]) -> Iterator[str]:
    """Yield the keys of the jobs that blockAdmission can delay beyond the likely start in `forecasts`."""
    if not (block := cohort.admission_block):
        return
    for jobs in cohort.pending_queues.values():
        for position, job in enumerate(jobs, 1):
            times = forecasts[job.key].times if job.key in forecasts else None
            if times and block.get_max_delay(position) > max(0, times[1] - cohort.now):
                yield job.key


def _compute_queue_forecasts(
    cohort: CohortModel, queue: str, keys: set[str], results: _SimulationResults, pause: Callable[[], None]
) -> dict[str, Forecast]:
    """Return forecasts for `keys`: from `results` for the jobs that they cover, and analytically for the rest."""
    percentiles_by_key = results.start_percentiles
    # Simulated arrivals end at `horizon`. A job that starts later might be starved if they continued.
    horizon = cohort.now + REPLAY_COUNT * cohort.get_arrivals(queue).window_seconds
    uncertain_keys = {key for key in keys if key not in percentiles_by_key or percentiles_by_key[key][1] > horizon}
    forecasts: dict[str, Forecast] = {}
    if uncertain_keys:
        forecasts |= _iter_analytical_forecasts(cohort, queue, uncertain_keys, results.simulated_until, pause)
    if not (percentiles_by_key or results.starved_keys):
        return forecasts
    for job in cohort.pending_queues[queue]:
        if (percentiles := percentiles_by_key.get(job.key)) and forecasts.get(job.key) is not messages.SATURATED:
            forecasts[job.key] = _build_simulated_forecast(cohort, job, percentiles)
        elif job.key in results.starved_keys:
            if not cohort.history.get_tree_distribution():
                forecasts[job.key] = messages.INSUFFICIENT_HISTORY
            elif results.queue_count < len(cohort.tree.queues):
                forecasts[job.key] = messages.EXCEEDS_SHARE
            else:
                forecasts[job.key] = messages.NODES_HELD_INDEFINITELY if cohort.nodes else messages.HELD_INDEFINITELY
    return forecasts


def _iter_direct_forecasts(
    cohort: CohortModel, queue: str, pause: Callable[[], None], target: SimulatedJob | None
) -> Iterator[tuple[str, Forecast]]:
    """Yield (key, forecast) for the jobs in `queue` that fit now or for which no estimate is possible.

    With a `target`, the other jobs are left out.
    """
    jobs, queue_state = cohort.pending_queues[queue], cohort.shared_state.queues[queue]
    spec = queue_state.queue
    lacks_usage = spec.usage_based_order and not queue_state.local_queue_usages
    no_estimate = None  # once set, applies to all remaining jobs
    if cohort.is_partial:
        no_estimate = messages.PARTIAL_COVERAGE
    elif cohort.shared_state.cluster.has_unapplied_config:
        no_estimate = messages.CONFIG_NOT_APPLIED
    elif not queue_state.ordered or (lacks_usage and len({job.local_queue_key for job in jobs}) > 1):
        no_estimate = messages.ORDER_UNKNOWN
    lacks_history = cohort.has_unpredictable_holder or not all(map(cohort.has_known_end, cohort.holders[queue]))
    # The cohort once every job that can end has ended.
    long_running = Snapshot(
        cohort.long_running_tree.copy(),
        map(build_admitted_info, cohort.long_running_holders),
        cohort.config,
        cohort.nodes.long_running.copy() if cohort.nodes else None,
        inactive_queues=cohort.inactive_queues,
    )
    placement_forecasts: dict[tuple[WorkloadRequest, int], Forecast | None] = {}  # by request and priority
    long_running_tree = long_running.tree
    # The quota that long-running jobs leave available, or None while there are no such jobs.
    max_available = long_running_tree.get_available(queue) if cohort.long_running_holders else None
    for job in jobs:
        forecast, request = no_estimate, get_workload_request(job)
        is_needed = target is None or job is target
        if not (is_needed or spec.strict_fifo):
            pass  # it delays the target only by the quota that it takes
        elif job.fits_now and not no_estimate:
            forecast = _build_immediate_forecast(cohort, job)
        elif (
            max_available is not None
            and not no_estimate
            and not may_fit(request, max_available)
            and not (
                can_preempt(spec.preemption)
                and get_final_assignment(long_running, build_pending_info(job, request)).is_admissible
            )
        ):
            forecast = messages.HELD_INDEFINITELY
        elif job.waits_for_nodes and not no_estimate:
            shape = request, job.priority
            if shape not in placement_forecasts and len(placement_forecasts) < _MAX_PLACEMENT_CHECKS:
                pause()
                placement_forecasts[shape] = _check_final_placement(long_running, job)
            forecast = placement_forecasts.get(shape, messages.TOO_MANY_PLACEMENTS)
        if forecast and spec.strict_fifo and not (no_estimate or job.fits_now or job.retry_at):
            is_held = forecast in (messages.HELD_INDEFINITELY, messages.NODES_HELD_INDEFINITELY)
            no_estimate = messages.HEAD_HELD_INDEFINITELY if is_held else forecast
        if lacks_history and not forecast:
            forecast = messages.INSUFFICIENT_HISTORY
        if job.needs_estimate and forecast and is_needed:
            yield job.key, forecast
        if job is target:
            return
        if job.never_ends and (max_available is None or may_fit(request, max_available)):
            assignment = get_final_assignment(long_running, build_pending_info(job, request))
            if assignment.mode == Mode.FIT:
                long_running.add_usage(queue, assignment.usage)
                max_available = long_running_tree.get_available(queue)
                placement_forecasts = {shape: result for shape, result in placement_forecasts.items() if result}
        if not lacks_history:
            lacks_history = cohort.history.count_runs(queue) < MIN_QUEUE_RUNS and not cohort.has_known_end(job)


def _check_final_placement(long_running: Snapshot, job: SimulatedJob) -> Forecast | None:
    """Return why `job` gets no estimate, unless it can be placed once every job that can end has ended."""
    if long_running.topology is None:
        return messages.NODES_UNKNOWN
    assignment = get_final_assignment(long_running, build_pending_info(job, get_workload_request(job)))
    return None if assignment.is_admissible else messages.NODES_HELD_INDEFINITELY


def _get_admission_timeout(cohort: CohortModel) -> float:
    """Return the seconds after which a job that fits but is not admitted counts as overdue."""
    return max(KUEUE_RESPONSE_SECONDS, 10 * cohort.admission_delay)


def _build_immediate_forecast(cohort: CohortModel, job: SimulatedJob) -> Forecast:
    """Return the forecast for a job that fits now, and so waits only for Kueue and any admission checks."""
    fits_since = max(cohort.last_event_at, job.retry_at or 0) if job.queued_at else cohort.now
    deadline = fits_since + _get_admission_timeout(cohort)
    if deadline < cohort.now:
        return messages.OVERDUE
    check_p10 = check_p50 = check_p90 = 0.0
    if cohort.tree.specs[job.cluster_queue].checks:
        check_durations = cohort.check_durations.get(job.cluster_queue, ())
        if len(check_durations) < MIN_QUEUE_RUNS:
            return messages.INSUFFICIENT_HISTORY
        check_p10, check_p50, check_p90 = _compute_percentiles(check_durations)
    reserved_at = max(cohort.now, fits_since + cohort.admission_delay)
    percentiles = cohort.now + check_p10, reserved_at + check_p50, deadline + check_p90
    return _build_forecast(cohort, messages.FITS_BASIS, percentiles)


def _plan_simulations(
    cohort: CohortModel, keys_by_queue: dict[str, set[str]], step_budget: int
) -> Iterator[tuple[InitialState, int]]:
    """Yield (initial state, step budget) for the whole tree or, if that is too expensive, for each queue."""
    if not keys_by_queue:
        return
    holder_count = sum(map(len, cohort.holders.values()))
    steps_per_start = STEPS_PER_JOB + STEPS_PER_SCAN * 2 * len(cohort.pending_queues)
    tree_steps = STEPS_PER_JOB * holder_count + _MIN_STARTS_PER_QUEUE * len(keys_by_queue) * steps_per_start
    if len(cohort.tree.queues) == 1 or tree_steps < step_budget / MIN_SIMULATIONS:
        yield cohort.build_tree_state(key for keys in keys_by_queue.values() for key in keys), step_budget
        return
    queue_budget = step_budget // len(keys_by_queue)
    for queue, keys in keys_by_queue.items():
        queue_steps = STEPS_PER_JOB * (len(cohort.holders[queue]) + _MIN_STARTS_PER_QUEUE)
        if queue_steps < queue_budget / MIN_SIMULATIONS:
            yield cohort.build_single_queue_state(queue, keys), queue_budget


def _run_simulations(
    state: InitialState, step_budget: int, max_simulations: int, pause: Callable[[], None]
) -> _SimulationResults:
    """Run simulations from `state` with fixed seeds, until `step_budget` or `max_simulations` is reached."""
    start_times: dict[str, list[Timestamp]] = defaultdict(list)
    starved_counts: Counter[str] = Counter()
    stop_times: list[Timestamp] = []
    remaining_steps, random = step_budget, Random(0)
    while len(stop_times) < max_simulations and remaining_steps > 0:
        simulation = Simulation(state, seed=len(stop_times))
        simulation.run_until_started(step_budget // MIN_SIMULATIONS, pause)
        remaining_steps -= simulation.steps
        stop_times.append(simulation.now)
        for key, started_at in simulation.start_times.items():
            start_times[key].append(started_at + TIMESTAMP_RESOLUTION * random.random())
        if len(stop_times) == 3 and not start_times and simulation.now < math.inf:
            break  # the budget is too small to start even the first target job
        if simulation.now == math.inf:
            for jobs in simulation.iter_queue_fronts():
                starved_counts.update(job.key for job in jobs if job.key in state.target_keys)
    simulation_count = len(stop_times)
    return _SimulationResults(
        start_percentiles={
            # A simulation in which the job did not start counts as its latest observed start.
            key: _compute_percentiles(samples + [max(samples)] * (simulation_count - len(samples)))
            for key, samples in start_times.items()
            if len(samples) >= 0.9 * simulation_count >= MIN_SIMULATIONS / 2
        },
        starved_keys={key for key, count in starved_counts.items() if count > 0.1 * simulation_count},
        simulated_until=min((time for time in stop_times if time < math.inf), default=state.now),
        queue_count=len(state.tree.queues),
    )


def _compute_percentiles(values: Sequence[float]) -> _Percentiles:
    deciles = quantiles(values, n=10)
    return max(deciles[0], min(values)), deciles[4], min(deciles[8], max(values))


def _build_forecast(cohort: CohortModel, basis: str, percentiles: _Percentiles) -> Forecast:
    earliest, likely, latest = percentiles
    if latest > cohort.now + _MAX_WAIT_SECONDS:
        return messages.BEYOND_MAX_WAIT
    return Forecast(basis, (math.floor(earliest), round(likely), math.ceil(latest)))


def _describe_basis(cohort: CohortModel, job: SimulatedJob, is_analytical: bool, preempts: bool = False) -> str:
    queue = job.cluster_queue
    wait_reason = messages.format_wait_reason(
        has_other_holders=cohort.has_other_holders(queue),
        in_backoff=(job.retry_at or 0) > cohort.now,
        preempts=preempts,
    )
    uses_fair_sharing = cohort.shared_state.cluster.fair_sharing and len(cohort.tree.queues) > 1
    caveat = _FAIR_SHARING_CAVEAT if uses_fair_sharing else _ANALYTICAL_CAVEAT
    return messages.format_basis(
        wait_reason,
        has_higher_priority_arrivals=cohort.get_arrivals(queue).max_priority > job.priority,
        run_count=len(cohort.history.runs),
        caveat=caveat if is_analytical else "",
    )


def _build_simulated_forecast(cohort: CohortModel, job: SimulatedJob, percentiles: _Percentiles) -> Forecast:
    earliest, likely, latest = percentiles
    starts_immediately = latest <= cohort.now + cohort.admission_delay + TIMESTAMP_RESOLUTION
    preempts = starts_immediately and can_preempt(cohort.tree.specs[job.cluster_queue].preemption)
    if starts_immediately:
        latest = max(latest, cohort.now + _get_admission_timeout(cohort))
    basis = _describe_basis(cohort, job, is_analytical=False, preempts=preempts)
    return _build_forecast(cohort, basis, (earliest, likely, latest))


def _iter_analytical_forecasts(
    cohort: CohortModel, queue: str, keys: set[str], not_before: Timestamp, pause: Callable[[], None]
) -> Iterator[tuple[str, Forecast]]:
    """Yield (key, forecast) for `keys` from the throughput model, with no likely start earlier than `not_before`."""
    quota_share, now = cohort.get_quota_share(queue), cohort.now
    is_strict_fifo = cohort.tree.specs[queue].strict_fifo
    forecasts_by_bucket: dict[tuple[int, int, int, bool], Forecast] = {}
    no_estimate = None
    waits = estimate_waits(
        pending_jobs=cohort.pending_queues[queue],
        holders=cohort.holders[queue],
        quota_share=quota_share,
        arrivals=cohort.get_arrivals(queue),
        get_distribution=cohort.get_distribution,
        now=now,
    )
    remaining_count = len(keys)
    for job, wait in waits:
        # With StrictFIFO, the first unbounded wait applies to every job behind it.
        if wait.seconds == math.inf and not (is_strict_fifo and no_estimate):
            fits_share = may_fit(get_workload_request(job), quota_share)
            no_estimate = messages.SATURATED if fits_share else messages.EXCEEDS_SHARE
        if not remaining_count:
            return
        if job.key not in keys:
            continue
        pause()
        remaining_count -= 1
        if no_estimate and (is_strict_fifo or wait.seconds == math.inf):
            yield job.key, no_estimate
            continue
        seconds = max(wait.seconds, not_before - now, (job.retry_at or now) - now, TIMESTAMP_RESOLUTION)
        wait_bucket = round(math.log(seconds, _WAIT_BUCKET_RATIO))
        bucket = wait_bucket, round(wait.log_stddev * 20), job.priority, not job.retry_at
        if bucket not in forecasts_by_bucket:
            factor = math.exp(_NORMAL_P90 * wait.log_stddev)
            percentiles = now + seconds / factor, now + seconds, now + seconds * factor
            basis = _describe_basis(cohort, job, is_analytical=True)
            forecasts_by_bucket[bucket] = _build_forecast(cohort, basis, percentiles)
        yield job.key, forecasts_by_bucket[bucket]

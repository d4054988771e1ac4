"""Replays recorded jobs under the present setup and the changed one, and compares both with the record."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial

from kueueui.formatting import format_count, format_duration
from kueueui.records.replay import QueueComparison, QueueOutcome, ReplayResult
from kueueui.scheduler.snapshot import WorkloadInfo
from kueueui.simulation.replay.outcomes import summarize_trace
from kueueui.simulation.replay.recorded_jobs import RecordedJob, ReplayInput, Trace
from kueueui.simulation.replay.setups import Setup
from kueueui.simulation.replay.simulator import ReplaySimulation

TOLERANCE = 0.2  # of the recorded median wait
TOLERANCE_SECONDS = 2  # the cluster's timestamps have whole seconds, and evictions take no time here

type ProgressCallback = Callable[[float], None]
type Outcomes = dict[str, QueueOutcome]  # by ClusterQueue
type SetupRun = Callable[[ProgressCallback], Outcomes]


def run_in_sequence(runs: Sequence[SetupRun], report_progress: ProgressCallback) -> list[Outcomes]:
    def report_run_progress(index: int, fraction: float) -> None:
        report_progress((index + fraction) / len(runs))

    return [run(partial(report_run_progress, index)) for index, run in enumerate(runs)]


def run_replay(
    replay_input: ReplayInput,
    report_progress: ProgressCallback = lambda fraction: None,
    run_setups: Callable[[Sequence[SetupRun], ProgressCallback], list[Outcomes]] = run_in_sequence,
) -> ReplayResult:
    jobs, present = replay_input.jobs, Setup(replay_input)
    setups = [present, *([Setup(replay_input, replay_input.manifests)] if replay_input.manifests else [])]
    # A job that ran although the present setup rules that out is replayed in the flavors that it had.
    is_pinned = [
        bool(job.spans) and not (job.pod_sets and present.build_request(job, present.resolve_queue(job)[0]))
        for job in jobs
    ]
    run_seconds = _list_run_seconds(jobs)
    recorded_trace = Trace([job.cluster_queue for job in jobs], [job.spans for job in jobs])
    runs = [partial(_simulate_setup, replay_input, setup, is_pinned, run_seconds) for setup in setups]
    outcomes = [summarize_trace(replay_input, recorded_trace, present.queue_states), *run_setups(runs, report_progress)]
    queues = [
        _compare_outcomes(name, *(by_queue[name] for by_queue in outcomes))
        for name in sorted(replay_input.queue_names)
        if any(by_queue[name].job_count or by_queue[name].hours or by_queue[name].idle_hours for by_queue in outcomes)
    ]
    return ReplayResult(
        start=datetime.fromtimestamp(replay_input.start, UTC),
        end=datetime.fromtimestamp(replay_input.end, UTC),
        job_count=sum(job.is_submission for job in jobs),
        accuracy=_describe_accuracy(queues),
        queues=tuple(queues),
        notes=tuple(_iter_notes(replay_input, sum(is_pinned))),
    )


def _list_run_seconds(jobs: Sequence[RecordedJob]) -> list[float]:
    """A job that never completed a run gets its queue's median, unless it has already run for longer."""
    known: dict[str | None, list[float]] = defaultdict(list)
    for job in jobs:
        if job.run_seconds is not None and job.run_seconds < math.inf:
            known[job.cluster_queue].append(job.run_seconds)
            known[None].append(job.run_seconds)
    medians = {queue: statistics.median(values) for queue, values in known.items()}

    def estimate_run_seconds(job: RecordedJob) -> float:
        median = medians.get(job.cluster_queue, medians.get(None, math.inf))
        return max([median, *(span.end - span.start for span in job.spans)])

    return [estimate_run_seconds(job) if job.run_seconds is None else job.run_seconds for job in jobs]


def _simulate_setup(
    replay_input: ReplayInput,
    setup: Setup,
    is_pinned: Sequence[bool],
    run_seconds: Sequence[float],
    report_progress: ProgressCallback,
) -> Outcomes:
    queue_names: list[str] = []
    workloads: list[WorkloadInfo | None] = []
    for index, job in enumerate(replay_input.jobs):
        queue, is_attempted = setup.resolve_queue(job)
        queue_names.append(queue)
        workload = WorkloadInfo(
            key=str(index),
            uid=f"{index:09}",  # the jobs are in order of arrival, which breaks ties within a second
            cluster_queue=queue,
            priority=setup.get_priority(job),
            queued_at=job.queued_at,
            request=setup.build_request(job, queue, is_pinned[index]),
            local_queue=(job.namespace, job.local_queue),
        )
        # A job that can never fit matters only where it blocks the others.
        competes = is_attempted and (workload.request or setup.queue_states[queue].queue.strict_fifo)
        workloads.append(workload if competes else None)
    simulation = ReplaySimulation(replay_input, setup.build_snapshots(), workloads, run_seconds)
    simulation.run_to_end(report_progress)
    return summarize_trace(replay_input, Trace(queue_names, simulation.spans), setup.queue_states)


def _compare_outcomes(
    name: str, recorded: QueueOutcome, unchanged: QueueOutcome, changed: QueueOutcome | None = None
) -> QueueComparison:
    if recorded.median_wait is None or unchanged.median_wait is None:
        return QueueComparison(name, recorded, unchanged, changed, None, recorded.job_count == unchanged.job_count)
    difference = unchanged.median_wait - recorded.median_wait
    # Where most jobs start at once, both medians are 0 whatever happens to the others.
    waits = (recorded.median_wait, unchanged.median_wait), (recorded.p90_wait or 0, unchanged.p90_wait or 0)
    is_accurate = all(abs(replayed - real) <= max(TOLERANCE_SECONDS, TOLERANCE * real) for real, replayed in waits)
    error = difference / recorded.median_wait if recorded.median_wait else None if difference else 0
    return QueueComparison(name, recorded, unchanged, changed, error, is_accurate)


def _describe_accuracy(queues: Sequence[QueueComparison]) -> str:
    measured = [queue for queue in queues if queue.recorded.job_count]
    if not measured:
        return "No job was submitted in the period, so there are no waits to compare."
    accurate_count = sum(queue.is_accurate for queue in measured)
    summary = (
        f"Without any change, the replay gives the real median and 90th percentile waits to within {TOLERANCE:.0%} or "
        f"{format_duration(TOLERANCE_SECONDS)} in {accurate_count:,} of {format_count(len(measured), 'queue')}."
    )
    if accurate_count == len(measured):
        return summary
    return f"{summary} Where it does not, the setup may have changed, or jobs waited for more than quota."


def _iter_notes(replay_input: ReplayInput, pinned_count: int) -> Iterator[str]:
    if pinned_count:
        yield (
            f"For {format_count(pinned_count, 'job')}, only the flavors that they had are considered: their pod "
            "templates were not recorded, or the present setup could not run them."
        )
    if unknown_count := sum(job.run_seconds is None for job in replay_input.jobs):
        yield f"The queue's median run time is assumed for {format_count(unknown_count, 'job')} with no complete run."
    if replay_input.coverage.namespaces is not None:
        yield "Only some namespaces are mirrored, so the jobs of the others do not compete in the replay."

"""Random traffic and a reference scheduler for backtests. The scheduler shares no code with the estimator."""

from dataclasses import dataclass
from random import Random
from statistics import median
from typing import NamedTuple

from tests.builders import build_local_queue, build_object
from tests.estimates.builders import (
    build_gpu_queue,
    build_pending_workload,
    build_running_workload,
    estimate_objects,
    get_wait_seconds,
)


class QueueSpec(NamedTuple):
    gpu_quota: int
    cohort: str = ""
    strict_fifo: bool = False


QUEUES = {
    "wide": QueueSpec(16),
    "strict": QueueSpec(8, strict_fifo=True),
    "left": QueueSpec(8, cohort="shared"),
    "right": QueueSpec(8, cohort="shared"),
}


@dataclass
class Run:
    name: str
    queue: str
    gpu_count: int
    priority: int
    queued_at: float
    duration: float
    started_at: float | None = None

    @property
    def finished_at(self):
        return self.started_at + self.duration


class BacktestResult(NamedTuple):
    error: float  # the absolute error of the likely start
    baseline_error: float  # the same for a prediction from the median of earlier waits
    is_within_range: bool


def generate_submissions(random, seconds, load):
    """Yield `seconds` of submissions at a mean utilization of `load`. Each queue gets bursts of three job families."""
    for queue, spec in QUEUES.items():
        families = [
            (f"{queue}-{task}", random.choice((1, 2, 2, 4)), random.choice((100, 100, 1000)), random.uniform(8, 25))
            for task in ("train", "score", "embed")
        ]
        burst_start, sequence_number = random.uniform(0, 5), 0
        while burst_start < seconds:
            name_prefix, gpu_count, priority, median_duration = random.choice(families)
            burst_size = random.choice((1, 2, 4, 8, 12))
            for index in range(burst_size):
                sequence_number += 1
                yield Run(
                    name=f"{name_prefix}-{sequence_number}",
                    queue=queue,
                    gpu_count=gpu_count,
                    priority=priority,
                    queued_at=burst_start + index / 3,
                    duration=median_duration * random.lognormvariate(0, 0.22),
                )
            # The divisor is the GPU-seconds of a typical burst: 5.4 jobs of 2.25 GPUs for 16 seconds.
            burst_start += random.expovariate(load * spec.gpu_quota / (5.4 * 2.25 * 16))


def simulate_traffic(seed, seconds=420, load=0.8):
    """Return random runs, with `started_at` set by the reference scheduler."""
    runs = sorted(generate_submissions(Random(seed), seconds, load), key=lambda run: run.queued_at)
    future, pending, active = runs[::-1], [], []
    while future or pending:
        now = min([run.finished_at for run in active] + [run.queued_at for run in future[-1:]])
        active = [run for run in active if run.finished_at > now]
        while future and future[-1].queued_at <= now:
            pending.append(future.pop())
        while run := _select_next_run(pending, active):
            run.started_at = now
            pending.remove(run)
            active.append(run)
    return runs


def _select_next_run(pending, active):
    def count_free_gpus(queues):
        used = sum(run.gpu_count for run in active if run.queue in queues)
        return sum(QUEUES[queue].gpu_quota for queue in queues) - used

    def get_admission_order(run):
        borrows = run.gpu_count > count_free_gpus([run.queue])
        return borrows, -run.priority, run.queued_at

    nominated = []
    for queue, spec in QUEUES.items():
        cohort_queues = [name for name in QUEUES if QUEUES[name].cohort == spec.cohort] if spec.cohort else [queue]
        available = count_free_gpus(cohort_queues)
        ordered = sorted((run for run in pending if run.queue == queue), key=lambda run: (-run.priority, run.queued_at))
        candidates = ordered[:1] if spec.strict_fifo else ordered
        nominated += [run for run in candidates if run.gpu_count <= available][:1]
    return min(nominated, key=get_admission_order, default=None)


def build_cluster_objects(runs, now, time_scale=1):
    """Return the queues and Workloads as they are at `now`, with ages multiplied by `time_scale`."""
    objects = []
    for queue, spec in QUEUES.items():
        strategy = "StrictFIFO" if spec.strict_fifo else "BestEffortFIFO"
        objects.append(build_gpu_queue(spec.gpu_quota, queue, cohortName=spec.cohort, queueingStrategy=strategy))
        objects.append(build_object("Namespace", queue))
        objects.append(build_local_queue(cluster_queue=queue, namespace=queue))
    for run in runs:
        queued_age, admitted_age, finished_age = (
            (now - time) * time_scale for time in (run.queued_at, run.started_at, run.finished_at)
        )
        fields = {"gpu": run.gpu_count, "priority": run.priority, "namespace": run.queue}
        if admitted_age >= 0:
            fields |= {"queued_age": queued_age, "finished_age": finished_age if finished_age >= 0 else None}
            objects.append(build_running_workload(run.name, admitted_age, queue=run.queue, **fields))
        elif queued_age >= 0:
            objects.append(build_pending_workload(run.name, age=queued_age, **fields))
    return objects


def backtest_runs(runs, timestamps, time_scale=1):
    """Yield a BacktestResult for each run that is pending at each of `timestamps`."""
    for now in timestamps:
        verdicts = estimate_objects(*build_cluster_objects(runs, now, time_scale))
        for run in runs:
            if not run.queued_at + 2 < now < run.started_at - 2:
                continue
            earlier_runs = [other for other in runs if other.queue == run.queue and other.started_at <= now]
            median_wait = median([other.started_at - other.queued_at for other in earlier_runs] or [0])
            baseline_error = abs(max(now, run.queued_at + median_wait) - run.started_at)
            if verdicts[run.name].start_estimate:
                earliest, likely, latest = (now + wait / time_scale for wait in get_wait_seconds(verdicts[run.name]))
                yield BacktestResult(abs(likely - run.started_at), baseline_error, earliest <= run.started_at <= latest)
            else:
                yield BacktestResult(float("inf"), baseline_error, is_within_range=False)


def compute_metrics(results):
    """Return the median error relative to the baseline's, and the fraction of starts within the estimated range."""
    errors, baseline_errors, within_range = zip(*results, strict=True)
    return median(errors) / median(baseline_errors), sum(within_range) / len(within_range)

"""Learns run-time distributions from finished jobs.

Durations are modelled as logarithms, so the same parameters work for jobs that run for seconds or for days.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from random import Random
from statistics import fmean

from kueueui.records.base import Timestamp
from kueueui.simulation.estimates.simulated_jobs import JobFamily, SimulatedJob

MAX_RUNS_PER_QUEUE = 500
MAX_RUNS_PER_GROUP = 100
MIN_FAMILY_RUNS = 2  # required to predict from a job's own family alone
MIN_QUEUE_RUNS = 5  # required to predict from other families
TIMESTAMP_RESOLUTION = 1.0  # Kubernetes truncates timestamps to whole seconds
_PRIOR_LOG_STDDEV = 0.5  # the prior standard deviation of log(duration) within one family
_PRIOR_WEIGHT = 2  # the weight of a prior, as a number of runs
_MAX_SAMPLE_ATTEMPTS = 8
_IQR_PER_STDDEV = 1.35  # for a normal distribution


class RunTimeDistribution:
    """An empirical distribution of log(duration), from a job's own family or else from other families."""

    def __init__(self, log_durations: Sequence[float], log_stddev: float, is_family_specific: bool) -> None:
        self.log_durations = sorted(log_durations)
        self.log_stddev = log_stddev
        self.is_family_specific = is_family_specific
        self.median = math.exp(self.log_durations[len(log_durations) // 2])
        self.mean = fmean(map(math.exp, log_durations))
        # The uncertainty of the family's mean log(duration).
        if is_family_specific:
            self.standard_error = log_stddev / math.sqrt(len(log_durations))
        else:
            self.standard_error = math.hypot(log_stddev, _PRIOR_LOG_STDDEV)


class RunTimeSampler:
    """Draws one family's durations in one simulation, from a kernel density estimate with a random bias.

    The bias is drawn once, from the standard error, so a small sample makes simulations differ and widens the range.
    """

    def __init__(self, distribution: RunTimeDistribution, random: Random) -> None:
        self._random = random
        if distribution.is_family_specific:
            self._log_durations = list(distribution.log_durations)
        else:  # a family with no history can resemble any one of the observed runs
            self._log_durations = [random.choice(distribution.log_durations)]
        self._bias = random.gauss(0, distribution.standard_error)
        self._bandwidth = distribution.log_stddev * len(self._log_durations) ** (-1 / 3)

    def sample_duration(self) -> float:
        return math.exp(self._random.choice(self._log_durations) + self._bias + self._random.gauss(0, self._bandwidth))

    def sample_duration_beyond(self, elapsed: float) -> float:
        """Draw the total duration of a job that has already run for `elapsed` seconds.

        The result is added to the sample, because finished jobs under-represent long runs.
        """
        random, log_durations, bandwidth = self._random, self._log_durations, self._bandwidth
        lower_bound = math.log(max(elapsed, TIMESTAMP_RESOLUTION)) - self._bias
        candidates = log_durations[bisect.bisect(log_durations, lower_bound - 2 * bandwidth) :]
        for _ in range(_MAX_SAMPLE_ATTEMPTS if candidates else 0):
            if (log_duration := random.choice(candidates) + random.gauss(0, bandwidth)) > lower_bound:
                break
        else:
            # `elapsed` exceeds the observed durations. Use an exponential tail that widens with the excess.
            tail_scale = min(1, max(bandwidth, lower_bound - log_durations[-1]))
            log_duration = lower_bound + random.expovariate(1) * tail_scale
        bisect.insort(log_durations, log_duration)
        return math.exp(log_duration + self._bias)


def _to_log_duration(seconds: float) -> float:
    return math.log(max(seconds, TIMESTAMP_RESOLUTION / 2))


def fit_family_distribution(durations: Sequence[float]) -> RunTimeDistribution:
    """Fit a distribution to the `durations`, in seconds, of jobs that are known to be alike."""
    log_durations = list(map(_to_log_duration, durations))
    variance = _compute_pooled_variance([log_durations], prior=_PRIOR_LOG_STDDEV**2)
    return RunTimeDistribution(log_durations, math.sqrt(variance), is_family_specific=True)


def _get_end_order(run: SimulatedJob) -> tuple[Timestamp, str]:
    return run.ended_at or 0, run.key


def select_latest_runs(runs: Iterable[SimulatedJob]) -> list[SimulatedJob]:
    """Return the last MAX_RUNS_PER_QUEUE of `runs` to end, oldest first."""
    return sorted(runs, key=_get_end_order)[-MAX_RUNS_PER_QUEUE:]


class RunHistory:
    """The finished jobs of one cohort tree, grouped at several levels of similarity."""

    def __init__(self, runs: Iterable[SimulatedJob]) -> None:
        self.runs = sorted(runs, key=_get_end_order)
        # Log durations by group. The key None is the whole tree.
        self._groups: dict[Hashable, list[float]] = defaultdict(list)
        for run in self.runs:
            log_duration = _to_log_duration((run.ended_at or 0) - (run.reserved_at or 0))
            family, queue = run.family, run.cluster_queue
            name_key, shape_key = (family.namespace, family.name_prefix), (queue, family.image, family.requests)
            for key in (family, name_key, shape_key, queue, None):
                self._groups[key].append(log_duration)
        families = [group for key, group in self._groups.items() if isinstance(key, JobFamily) and len(group) > 1]
        self._family_variance = _compute_pooled_variance(families, prior=_PRIOR_LOG_STDDEV**2)
        self._distributions: dict[Hashable, RunTimeDistribution] = {}

    def count_runs(self, queue: str) -> int:
        return len(self._groups.get(queue, ()))

    def get_distribution(self, job: SimulatedJob) -> RunTimeDistribution | None:
        """Return the distribution of the most specific group of `job` that has enough runs, if any.

        The groups are: its family; its namespace and name prefix; its queue, image and requests; its queue.
        """
        family, queue, groups = job.family, job.cluster_queue, self._groups
        min_runs = 1 if len(groups.get(queue, ())) >= MIN_QUEUE_RUNS else MIN_FAMILY_RUNS
        for family_key in (family, (family.namespace, family.name_prefix)):
            if len(groups.get(family_key, ())) >= min_runs:
                return self._distributions.get(family_key) or self._fit_group(family_key, is_family_specific=True)
        for queue_key in ((queue, family.image, family.requests), queue):
            if len(groups.get(queue_key, ())) >= MIN_QUEUE_RUNS:
                return self._distributions.get(queue_key) or self._fit_group(queue_key, is_family_specific=False)
        return None

    def get_tree_distribution(self) -> RunTimeDistribution | None:
        """Return the distribution of all runs, the fallback for jobs of a queue that has no history."""
        if len(self.runs) < MIN_QUEUE_RUNS:
            return None
        return self._distributions.get(None) or self._fit_group(None, is_family_specific=False)

    def _fit_group(self, key: Hashable, is_family_specific: bool) -> RunTimeDistribution:
        log_durations = self._groups[key][-MAX_RUNS_PER_GROUP:]
        variance = self._family_variance
        if is_family_specific:
            variance = _compute_pooled_variance([log_durations], prior=variance)
        self._distributions[key] = RunTimeDistribution(log_durations, math.sqrt(variance), is_family_specific)
        return self._distributions[key]

    def compute_admission_delay(self) -> float:
        """Return the mean seconds from one job's end to the quota reservation of a job that was already pending."""
        end_times = [run.ended_at or 0 for run in self.runs]
        delays = []
        for run in self.runs:
            index = bisect.bisect(end_times, run.reserved_at or 0)
            if index and run.queued_at and run.queued_at < end_times[index - 1]:
                delays.append((run.reserved_at or 0) - end_times[index - 1])
        # Trim the longest 10%, which typically follow the end of a job that is missing from the history.
        return fmean(sorted(delays)[: math.ceil(0.9 * len(delays))]) if delays else 0

    def collect_check_durations(self) -> dict[str, list[float]]:
        """Return, by ClusterQueue, the seconds that each run spent on admission checks after reserving quota."""
        durations = defaultdict(list)
        for run in self.runs:
            if run.started_at and run.reserved_at:
                durations[run.cluster_queue].append(max(0, run.started_at - run.reserved_at))
        return durations


def _compute_robust_variance(values: Sequence[float]) -> float:
    """Return the sample variance, capped by the interquartile estimate because immediate failures are outliers."""
    mean, count = fmean(values), len(values)
    variance = sum((value - mean) ** 2 for value in values) / max(1, count - 1)
    if count < 8:
        return variance
    ordered = sorted(values)
    interquartile_range = ordered[-1 - count // 4] - ordered[count // 4]
    return min(variance, (interquartile_range / _IQR_PER_STDDEV) ** 2)


def _compute_pooled_variance(groups: Sequence[Sequence[float]], prior: float) -> float:
    """Return the within-group variance of `groups`, shrunk towards `prior` when they are small."""
    sum_of_squares = sum((len(group) - 1) * _compute_robust_variance(group) for group in groups)
    degrees_of_freedom = sum(len(group) - 1 for group in groups)
    return (sum_of_squares + _PRIOR_WEIGHT * prior) / (degrees_of_freedom + _PRIOR_WEIGHT)

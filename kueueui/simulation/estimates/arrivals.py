"""Models future submissions to a ClusterQueue by resampling its past submissions."""

import bisect
import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from random import Random

from kueueui.records.base import Timestamp
from kueueui.simulation.estimates.simulated_jobs import SimulatedJob

# How many times the observed window is replayed. It cannot be extrapolated to much more than its own length.
REPLAY_COUNT = 2
# A backlog follows a period of above-average load, so a short window overestimates the arrival rate. The rate is
# discounted as if the window also contained idle time equal to this many inter-burst intervals.
_PRIOR_IDLE_BURSTS = 12
# The minimum standard deviation of log(rate) for any window length, to cover daily cycles and deadline peaks.
_RATE_LOG_STDDEV = 0.5


class ArrivalModel:
    """The jobs queued in [`since`, `now`), replayed with their original bursts, priorities and requests."""

    def __init__(self, jobs: Iterable[SimulatedJob], since: Timestamp, now: Timestamp) -> None:
        self.now = now
        self.window_seconds = now - since
        observed = (job for job in jobs if job.queued_at and since <= job.queued_at < now and not job.long_running)
        self.jobs = sorted(observed, key=lambda job: (job.queued_at, job.key))
        self._offsets = [(job.queued_at or 0) - since for job in self.jobs]
        mean_gap = self.window_seconds / max(1, len(self.jobs))
        self._burst_count = 1 + sum(later - earlier > 0.9 * mean_gap for earlier, later in pairwise(self._offsets))
        # The expected arrival rate divided by the observed rate.
        self.rate_factor = self._burst_count / (self._burst_count + _PRIOR_IDLE_BURSTS)
        self.max_priority = max((job.priority for job in self.jobs), default=-math.inf)

    def sample_arrivals(self, random: Random) -> Iterator[tuple[Timestamp, SimulatedJob]]:
        """Yield (arrival time, job), cycling through the window from a random offset at a randomly scaled rate."""
        start_offset = random.uniform(0, self.window_seconds)
        rate = self.rate_factor * random.lognormvariate(0, math.sqrt(_RATE_LOG_STDDEV**2 + 1 / self._burst_count))
        start_index, job_count = bisect.bisect(self._offsets, start_offset), len(self.jobs)
        for sequence_number in range(start_index, start_index + REPLAY_COUNT * job_count):
            cycle, index = divmod(sequence_number, job_count)
            offset = cycle * self.window_seconds + self._offsets[index] - start_offset
            yield self.now + offset / rate, self.jobs[index]

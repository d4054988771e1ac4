"""Bounds the delay from waitForPodsReady.blockAdmission, with which Kueue admits one job at a time in the cluster.

The simulations admit jobs concurrently, so a forecast holds only if the admissions before it can finish in time.
"""

import math
from collections import Counter
from collections.abc import Iterable
from statistics import median

from kueueui.simulation.estimates.simulated_jobs import SimulatedJob


class AdmissionBlock:
    def __init__(self, jobs: Iterable[SimulatedJob], unready_count: int) -> None:
        """`jobs` are those of every cohort tree."""
        self._unready_count = unready_count
        self._has_failing_startup = False
        queue_lengths: Counter[str] = Counter()
        startup_durations = []
        for job in jobs:
            if job.phase == "pending":
                queue_lengths[job.cluster_queue] += 1
            elif job.startup_seconds is not None:
                startup_durations.append(job.startup_seconds)
            elif job.phase == "reserved" and job.readiness_deadline:
                self._has_failing_startup = True
        self._queue_lengths = list(queue_lengths.values())
        self._startup_seconds = median(startup_durations) if startup_durations else math.inf
        self._delays: dict[int, float] = {}  # by position

    def get_max_delay(self, position: int) -> float:
        """Return the seconds that the startups before the job at `position`, from 1, can take together."""
        if self._has_failing_startup:
            return math.inf
        if position not in self._delays:
            # Each scheduling cycle takes one job from every ClusterQueue.
            ahead_count = self._unready_count + sum(min(length, position) for length in self._queue_lengths) - 1
            self._delays[position] = ahead_count * self._startup_seconds if ahead_count > 0 else 0
        return self._delays[position]

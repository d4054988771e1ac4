"""Estimates when the last of several jobs will finish, from their start estimates and their siblings' run times."""

from collections.abc import Sequence
from datetime import UTC, datetime
from random import Random
from statistics import NormalDist, quantiles
from typing import NamedTuple

from kueueui.records.base import Timestamp
from kueueui.records.verdict import StartEstimate
from kueueui.simulation.estimates.run_times import RunTimeDistribution, RunTimeSampler

SIMULATION_COUNT = 60
_Z_SCORE_OF_90TH_PERCENTILE = NormalDist().inv_cdf(0.9)


class UnfinishedJob(NamedTuple):
    start: Timestamp | StartEstimate  # a timestamp if the job has started
    time_limit: float | None = None


def estimate_last_finish(
    jobs: Sequence[UnfinishedJob], distribution: RunTimeDistribution, now: Timestamp
) -> StartEstimate:
    """Return the 10th, 50th and 90th percentile of the latest finish time among `jobs`, which must not be empty."""
    random = Random(0)  # so that a page does not change between renders of the same state
    finish_times = []
    for index in range(SIMULATION_COUNT):
        sampler = RunTimeSampler(distribution, random)
        # The jobs wait in one queue, so they are all early or all late.
        z_score = NormalDist().inv_cdf((index + 0.5) / SIMULATION_COUNT)
        finish_times.append(max(now, *(_sample_finish_time(job, sampler, z_score, now) for job in jobs)))
    deciles = quantiles(finish_times, n=10, method="inclusive")
    return StartEstimate(*(datetime.fromtimestamp(deciles[index], UTC) for index in (0, 4, 8)))


def _sample_finish_time(job: UnfinishedJob, sampler: RunTimeSampler, z_score: float, now: Timestamp) -> Timestamp:
    if isinstance(job.start, StartEstimate):
        likely, bound = job.start.likely, job.start.latest if z_score > 0 else job.start.earliest
        offset = (bound - likely).total_seconds() * abs(z_score) / _Z_SCORE_OF_90TH_PERCENTILE
        started_at, duration = max(now, likely.timestamp() + offset), sampler.sample_duration()
    else:
        started_at, duration = job.start, sampler.sample_duration_beyond(now - job.start)
    return started_at + min(duration, job.time_limit or duration)

"""A queue's history, aggregated into equal time steps for one scope.

A sample is stored only when a series changes, so a step's value is a time-weighted mean. The weights count only the
time covered by a `SamplingInterval`, and a step with no such time is None instead of zero. Old samples are downsampled,
so a range with finer steps than theirs is computed from admissions and waits instead.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import accumulate
from typing import NamedTuple

from django.conf import settings
from django.db.models import OuterRef, Q, QuerySet, Subquery

from kueueui.mirror import status
from kueueui.records.base import Timestamp
from kueueui.records.verdict import ResponseStruct
from kueueui.time_ranges import DAY, HOUR, InvalidTime, parse_time_range
from kueueui.verdicts.models import Sample, SamplingInterval, Series
from kueueui.verdicts.queries.admissions import build_queue_lookup, select_admissions
from kueueui.verdicts.queries.cluster_events import HistoryEvent, list_queue_events
from kueueui.verdicts.queries.moments import count_waits
from kueueui.verdicts.scope import ALL_NAMESPACES, Scope
from kueueui.verdicts.store.admissions import list_usage_steps
from kueueui.verdicts.store.samples import (
    PENDING_PREFIX,
    QUOTA_PREFIX,
    RANGES,
    SAMPLE_INTERVAL_SECONDS,
    SHARE_KEY,
    USED_PREFIX,
    Levels,
    RangeName,
    decode_levels,
    get_retention_cutoff,
)
from kueueui.verdicts.store.transitions import UNOBSERVED_CAUSE
from kueueui.verdicts.store.wait_distribution import get_percentile_indexes

__all__ = [
    "RANGES",
    "UNOBSERVED_CAUSE",
    "Bounds",
    "History",
    "RangeName",
    "UseHistory",
    "Values",
    "Waits",
    "get_default_range",
    "get_history",
    "parse_bounds",
]

type Values = list[float | None]  # one item per step
type _Delta = tuple[Timestamp, str, float]  # a time, a key of Levels, and the change to its value

MAX_STEP_COUNT = 120
_STEP_CHOICES = (10, 30, 60, 120, 300, 900, 1800, HOUR, 2 * HOUR, 6 * HOUR, 12 * HOUR)


class Bounds(NamedTuple):
    start: Timestamp
    end: Timestamp


class UseHistory(ResponseStruct, frozen=True):
    flavor: str
    resource: str
    used: Values  # by the jobs in the scope
    used_by_all: Values  # by all jobs of the ClusterQueue
    nominal: Values


class Waits(ResponseStruct, frozen=True):
    """Seconds before each start, from the submission or from the eviction that preceded it."""

    started: int
    median: float | None
    p90: float | None


class History(ResponseStruct, frozen=True):
    """Each list has an item for each step. Use and pending jobs are means, and null while nothing was recorded."""

    start: datetime
    step_seconds: int
    recorded: list[bool]
    use: list[UseHistory]
    pending: dict[str, Values]  # by the code of the first cause
    waits: list[Waits]
    overall_waits: Waits
    preemptions: list[int]
    share: Values | None = None  # the ClusterQueue's fair share; null if it was 0 throughout
    events: list[HistoryEvent] = []  # oldest first; not by step


def get_default_range(now: Timestamp) -> RangeName:
    """Return "day", or "hour" if sampling started less than an hour before `now`."""
    return "day" if SamplingInterval.objects.filter(start__lt=now - HOUR).exists() else "hour"


def parse_bounds(start_text: str, end_text: str, now: Timestamp) -> Bounds | None:
    """Parse the parameters `from` and `to`. `to` defaults to `now`, and `from` to a day before `to`."""
    start, end = parse_time_range(start_text, end_text, now)
    if start is None and end is None:
        return None
    end = now if end is None else min(end, now)
    if start is not None and start >= end:
        raise InvalidTime('"from" must be in the past.')
    return Bounds(max(0, end - DAY) if start is None else start, end)


class _TimeWindow:
    """The steps of a time range. For a named range, the last step contains `now`."""

    def __init__(self, selection: RangeName | Bounds, now: Timestamp) -> None:
        if isinstance(selection, Bounds):
            min_step = (selection.end - selection.start) / MAX_STEP_COUNT
            self.step_seconds = next(
                (step for step in _STEP_CHOICES if step >= min_step), math.ceil(min_step / DAY) * DAY
            )
            self.start = selection.start // self.step_seconds * self.step_seconds
            self.step_count = max(1, math.ceil((selection.end - self.start) / self.step_seconds))
            # The samples of each named range are downsampled to its steps once they are older than the shorter ones.
            sampled_range = next(
                (value for value in RANGES.values() if now - self.start <= value.seconds), RANGES["month"]
            )
            self.is_finer_than_samples = self.step_seconds < sampled_range.step_seconds
        else:
            self.step_seconds = RANGES[selection].step_seconds
            self.step_count = RANGES[selection].seconds // self.step_seconds
            self.start = (now // self.step_seconds + 1 - self.step_count) * self.step_seconds
            self.is_finer_than_samples = False
        self.is_finer_than_samples |= settings.KUEUEUI_SOURCE != "cluster"  # a file is sampled only once per batch
        earliest = max(self.start, get_retention_cutoff(now))
        self.bounds = Bounds(earliest, min(now, math.nextafter(self.start + self.step_count * self.step_seconds, 0)))
        intervals = SamplingInterval.objects.filter(end__gte=earliest).values_list("start", "end")
        self._intervals = [(max(start, earliest), end + SAMPLE_INTERVAL_SECONDS) for start, end in intervals]
        self.sampled_seconds = [
            self._count_sampled_seconds(self.start + index * self.step_seconds) for index in range(self.step_count)
        ]

    def __contains__(self, timestamp: Timestamp) -> bool:
        return self.bounds.start <= timestamp <= self.bounds.end

    def get_step_index(self, timestamp: Timestamp) -> int:
        return int((timestamp - self.start) // self.step_seconds)

    def _count_sampled_seconds(self, timestamp: Timestamp) -> float:
        """Count the sampled seconds between `timestamp` and the end of its step."""
        step_end = self.start + (self.get_step_index(timestamp) + 1) * self.step_seconds
        return sum(max(0, min(end, step_end) - max(start, timestamp)) for start, end in self._intervals)

    def compute_means(self, deltas: Iterable[_Delta]) -> dict[str, Values]:
        """Return the mean per step of each level. A delta before the window counts from the window's start."""
        # A change counts in its own step for the fraction of the step that remains, and in full in all later steps.
        partial_deltas: dict[str, list[float]] = defaultdict(lambda: [0.0] * self.step_count)
        full_deltas: dict[str, list[float]] = defaultdict(lambda: [0.0] * (self.step_count + 1))
        weighted_at, index, weight = -1.0, 0, 0.0
        for timestamp, key, delta in deltas:
            if timestamp > self.bounds.end:
                continue
            if timestamp != weighted_at:
                weighted_at, index = timestamp, self.get_step_index(max(timestamp, self.start))
                weight = self._count_sampled_seconds(max(timestamp, self.start)) / (self.sampled_seconds[index] or 1)
            partial_deltas[key][index] += delta * weight
            full_deltas[key][index + 1] += delta
        means: dict[str, Values] = {}
        for key in sorted(partial_deltas):
            steps = zip(accumulate(full_deltas[key]), partial_deltas[key], self.sampled_seconds, strict=False)
            means[key] = [max(0.0, round(level + delta, 3)) if seconds else None for level, delta, seconds in steps]
        return means

    def iter_sampled_deltas(self, series: QuerySet[Series]) -> Iterator[_Delta]:
        """Yield the changes of `series`, starting with each one's value at the window's start."""
        earlier_samples = Sample.objects.filter(series=OuterRef("id"), at__lt=self.bounds.start).order_by("-at", "-id")
        initial_levels = series.values_list("id", Subquery(earlier_samples.values("levels")[:1]))
        samples = Sample.objects.filter(series__in=series, at__range=self.bounds).order_by("series", "at", "id")
        rows = [(series_id, self.start, levels_json) for series_id, levels_json in initial_levels if levels_json]
        rows += samples.values_list("series", "at", "levels")
        latest_levels: dict[int, Levels] = {}
        for series_id, timestamp, levels_json in rows:
            previous = latest_levels.get(series_id, {})
            current = latest_levels[series_id] = decode_levels(levels_json)
            for key in previous.keys() | current.keys():
                if delta := current.get(key, 0) - previous.get(key, 0):
                    yield timestamp, key, delta

    def iter_recorded_deltas(self, scope: Scope, queue_lookup: dict[str, str]) -> Iterator[_Delta]:
        """Yield the changes of the usage and the pending jobs, from the admissions and waits in `scope`."""
        admissions = select_admissions(scope, *self.bounds).filter(**queue_lookup)
        for ended_at, reserved_at, usage_json, resizes in admissions.values_list(
            "ended_at", "reserved_at", "usage", "resizes"
        ):
            steps = list_usage_steps(reserved_at, usage_json, resizes)
            step_ends = [*(timestamp for timestamp, _ in steps[1:]), math.inf]
            for (start, usage), end in zip(steps, step_ends, strict=True):
                for (flavor, resource), quantity in usage:
                    key = f"{USED_PREFIX}{flavor}/{resource}"
                    yield min(start, ended_at or math.inf), key, quantity / 1000
                    yield min(end, ended_at or math.inf), key, -quantity / 1000
        for cause, wait_start, wait_end, wait_count in count_waits(scope, *self.bounds, self.start, queue_lookup):
            if wait_start != wait_end:
                key = PENDING_PREFIX + (cause or UNOBSERVED_CAUSE)
                yield wait_start, key, wait_count
                yield wait_end or math.inf, key, -wait_count


def summarize_waits(wait_seconds: Iterable[float]) -> Waits:
    waits = sorted(wait_seconds)
    if not waits:
        return Waits(started=0, median=None, p90=None)
    lower, upper, p90 = (waits[index] for index in get_percentile_indexes(len(waits)))
    return Waits(started=len(waits), median=(lower + upper) / 2, p90=p90)


def _compute_levels(
    window: _TimeWindow, scope: Scope, queue_lookup: dict[str, str]
) -> tuple[dict[str, Values], dict[str, Values]]:
    """Return the means of the whole ClusterQueue, and those of the jobs in `scope` that match `queue_lookup`."""
    whole_queue = {"cluster_queue": queue_lookup["cluster_queue"]}
    queue_means = window.compute_means(window.iter_sampled_deltas(Series.objects.filter(tenant="", **whole_queue)))
    if window.is_finer_than_samples:
        # If some Workloads are not read, only the samples have the whole usage, from the ClusterQueue's status.
        has_all_workloads = status.get_current_status().has_all_workloads
        replaced = (PENDING_PREFIX, USED_PREFIX) if has_all_workloads else PENDING_PREFIX
        queue_means = {key: values for key, values in queue_means.items() if not key.startswith(replaced)}
        queue_means = window.compute_means(window.iter_recorded_deltas(ALL_NAMESPACES, whole_queue)) | queue_means
    if scope.is_cluster_wide:
        return queue_means, queue_means
    if window.is_finer_than_samples:
        return queue_means, window.compute_means(window.iter_recorded_deltas(scope, queue_lookup))
    series = Series.objects.visible_to(scope).filter(**queue_lookup)
    return queue_means, window.compute_means(window.iter_sampled_deltas(series))


def get_history(
    scope: Scope, selection: RangeName | Bounds, now: Timestamp, cluster_queue: str, local_queue: str = ""
) -> History:
    """Return the history of the jobs in `scope`. With `local_queue`, `scope` must be only that queue's namespace.

    The ClusterQueue's quota and total usage are returned for any scope, so first check that the user may see the queue.
    """
    window = _TimeWindow(selection, now)
    queue_lookup = build_queue_lookup(cluster_queue, local_queue)
    queue_means, scoped_means = _compute_levels(window, scope, queue_lookup)

    admissions = select_admissions(scope, *window.bounds).filter(**queue_lookup)
    is_in_range = Q(started_at__range=window.bounds) | Q(evicted_at__range=window.bounds)
    rows = admissions.filter(is_in_range).values_list("queued_at", "started_at", "evicted_at", "eviction_reason")
    waits_by_step, preemption_counts = defaultdict(list), Counter[int]()
    for queued_at, started_at, evicted_at, eviction_reason in rows:
        if started_at is not None and started_at in window:
            waits_by_step[window.get_step_index(started_at)].append(max(0, started_at - queued_at))
        if eviction_reason == "Preempted" and evicted_at is not None and evicted_at in window:
            preemption_counts[window.get_step_index(evicted_at)] += 1

    zeros: Values = [0.0 if seconds else None for seconds in window.sampled_seconds]
    flavor_resources = sorted(
        {key.split("/", 1)[1] for key in (*queue_means, *scoped_means) if key.startswith((USED_PREFIX, QUOTA_PREFIX))}
    )
    return History(
        start=datetime.fromtimestamp(window.start, UTC),
        step_seconds=window.step_seconds,
        recorded=[seconds > 0 for seconds in window.sampled_seconds],
        use=[
            UseHistory(
                flavor=flavor_resource.split("/", 1)[0],
                resource=flavor_resource.split("/", 1)[1],
                used=scoped_means.get(USED_PREFIX + flavor_resource, zeros),
                used_by_all=queue_means.get(USED_PREFIX + flavor_resource, zeros),
                nominal=queue_means.get(QUOTA_PREFIX + flavor_resource, zeros),
            )
            for flavor_resource in flavor_resources
        ],
        pending={
            key.removeprefix(PENDING_PREFIX): values
            for key, values in scoped_means.items()
            if key.startswith(PENDING_PREFIX)
        },
        waits=[summarize_waits(waits_by_step.get(index, ())) for index in range(window.step_count)],
        overall_waits=summarize_waits(seconds for waits in waits_by_step.values() for seconds in waits),
        preemptions=[preemption_counts[index] for index in range(window.step_count)],
        share=queue_means.get(SHARE_KEY),
        events=list_queue_events(scope, *window.bounds, cluster_queue, local_queue),
    )

"""Computes the usage totals of a time range from admissions, waits and quota versions."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from django.db.models import Q, Sum, Value
from django.db.models.functions import Greatest, Least

from kueueui.formatting import is_gpu
from kueueui.records.base import FlavorResource, Timestamp
from kueueui.streaming import stream_rows
from kueueui.verdicts.models import Admission, Job, QuotaVersion, TimelineEntry
from kueueui.verdicts.models.jobs import IS_UNFINISHED
from kueueui.verdicts.store import usage_totals
from kueueui.verdicts.store.admissions import decode_usage, list_usage_steps
from kueueui.verdicts.store.transitions import PENDING_STATES
from kueueui.verdicts.store.usage_totals import DIMENSIONS, PeriodTables, Projection, Totals, join_key
from kueueui.verdicts.store.wait_distribution import encode_wait

_GROUP_COLUMNS = ("tenant", "namespace", "cluster_queue", "priority_class", "owner")
_COLUMNS_BY_DIMENSION = {
    **{column: column for column in _GROUP_COLUMNS if column in DIMENSIONS},
    "queue": "cluster_queue",
    "cohort": "cluster_queue",
}
_ADMISSION_COLUMNS = (
    *_GROUP_COLUMNS,
    *("usage", "resizes", "is_first", "queued_at", "reserved_at", "started_at", "ended_at", "ending", "is_estimated"),
)
_VERSION_COLUMNS = ("cluster_queue", "at", "cohort", "nominal")
_EVICTED = Admission.Ending.EVICTED.value

# A constant amount of one resource, held for an interval: its start, end, units, group key and `is_estimated`.
# The key is None for a job that the projection omits, which still counts towards its queue's borrowing.
type _Holding = tuple[Timestamp, Timestamp, float, str | None, bool]


class ComputedTotals(NamedTuple):
    groups: Totals
    idle: Totals


class _QuotaHistory:
    """One ClusterQueue's versions, oldest first. The first also applies to the time before it was recorded."""

    def __init__(self, versions: Sequence[tuple[Timestamp, str, str]] = ()) -> None:
        """Each of `versions` has the columns `at`, `cohort` and `nominal`."""
        self.timestamps = [at for at, _, _ in versions]
        self._cohorts = [cohort for _, cohort, _ in versions] or [""]
        self._nominal = [dict(decode_usage(nominal or "[]")) for _, _, nominal in versions]
        self._cohort_changes = [at for (_, old, _), (at, new, _) in pairwise(versions) if old != new]
        self.flavor_resources = {flavor_resource for nominal in self._nominal for flavor_resource in nominal}

    def _get_index(self, timestamp: Timestamp) -> int:
        return (bisect_right(self.timestamps, timestamp) or 1) - 1

    def get_cohort(self, timestamp: Timestamp) -> str:
        return self._cohorts[self._get_index(timestamp)]

    def get_nominal(self, flavor_resource: FlavorResource, timestamp: Timestamp) -> float:
        """Return the nominal quota in units. It is infinite for a queue that was never read, which borrows nothing."""
        return self._nominal[self._get_index(timestamp)].get(flavor_resource, 0) / 1000 if self._nominal else math.inf

    def split_by_cohort(self, start: Timestamp, end: Timestamp) -> Iterable[tuple[Timestamp, Timestamp, str]]:
        """Return the parts of the interval from `start` until `end`, each with the queue's cohort."""
        if not self._cohort_changes:
            return [(start, end, self._cohorts[0])]
        boundaries = [start, *(change for change in self._cohort_changes if start < change < end), end]
        return [(left, right, self.get_cohort(left)) for left, right in pairwise(boundaries)]


class _TotalsBuilder:
    def __init__(self, start: Timestamp, end: Timestamp, projection: Projection) -> None:
        self._start, self._end, self._project_values = start, end, projection.project_values
        self._groups, self._idle = Totals(), Totals()
        self._added_queues: set[str] = set()
        versions_by_queue = defaultdict(list)
        for queue, at, cohort, nominal in QuotaVersion.objects.order_by("at", "id").values_list(*_VERSION_COLUMNS):
            versions_by_queue[queue].append((at, cohort, nominal))
        self._histories: dict[str, _QuotaHistory] = defaultdict(_QuotaHistory)
        self._histories.update({queue: _QuotaHistory(versions) for queue, versions in versions_by_queue.items()})

    def add_queue(self, queue: str, rows: Iterable[Any]) -> None:
        """Add all admissions of ClusterQueue `queue`, as `rows` with _ADMISSION_COLUMNS, and its idle quota."""
        self._added_queues.add(queue)
        history = self._histories[queue]
        holdings: dict[FlavorResource, list[_Holding]] = defaultdict(list)
        for row in rows:
            self._add_admission(row, holdings)
        inner_timestamps = (timestamp for timestamp in history.timestamps if self._start < timestamp < self._end)
        boundaries = dict.fromkeys((self._start, *inner_timestamps, self._end), 0.0)
        for flavor_resource in history.flavor_resources | holdings.keys():
            self._add_holdings(queue, flavor_resource, holdings[flavor_resource], boundaries.copy())

    def _add_admission(self, row: Any, holdings: dict[FlavorResource, list[_Holding]]) -> None:
        start, end, history = self._start, self._end, self._histories[row.cluster_queue]
        sums = self._groups.sums
        steps = list_usage_steps(row.reserved_at, row.usage, row.resizes)
        ended_at = math.inf if row.ended_at is None else row.ended_at
        # Lost work counts at the eviction, so that an eviction never changes the totals of earlier days.
        is_lost = row.ending == _EVICTED and start <= ended_at < end
        for next_index, (step_start, usage) in enumerate(steps, 1):
            step_end = min(steps[next_index][0], ended_at) if next_index < len(steps) else ended_at
            held_from, held_until = max(step_start, start), min(step_end, end)
            for left, right, cohort in history.split_by_cohort(held_from, held_until) if held_from < held_until else ():
                flavor = key = None
                for flavor_resource, quantity in usage:
                    if flavor != flavor_resource[0]:
                        key = self._build_key(row, cohort, flavor := flavor_resource[0])
                    if quantity:
                        holdings[flavor_resource].append((left, right, quantity / 1000, key, row.is_estimated))
            if is_lost and step_start < step_end:
                for (flavor, resource), quantity in usage:
                    if quantity and (key := self._build_key(row, history.get_cohort(ended_at), flavor)) is not None:
                        sums[usage_totals.EVICTED_PREFIX + resource][key] += quantity / 1000 * (step_end - step_start)
        if row.started_at is not None and start <= row.started_at < end:
            # A job with several flavors counts once, under that of its GPUs.
            flavor = max(steps[0][1], key=lambda pair: is_gpu(pair[0][1]), default=(("", ""), 0))[0][0]
            if (key := self._build_key(row, history.get_cohort(row.started_at), flavor)) is not None:
                sums[usage_totals.JOB_COUNT][key] += row.is_first
                self._groups.waits[key].append(encode_wait(row.started_at - row.queued_at))

    def add_waits(self, rows: Iterable[Sequence[Any]]) -> None:
        """Add the rows of `_iter_waits`."""
        sums = self._groups.sums
        cohorts = {queue: history.get_cohort(self._end) for queue, history in self._histories.items()}
        for row in rows:
            *_, queue, _, _, cause, seconds = row
            if seconds > 0 and (key := self._build_key(row, cohorts.get(queue, ""), "")) is not None:
                sums[usage_totals.WAIT_PREFIX + cause][key] += seconds

    def _build_key(self, row: Sequence[Any], cohort: str, flavor: str) -> str | None:
        """Return the key of the sum for `row`, which starts with _GROUP_COLUMNS."""
        return self._project_values((row[0], row[1], row[2], cohort, flavor, row[3], row[4]))

    def build_totals(self, queues: Collection[str] | None) -> ComputedTotals:
        """`queues` are the ClusterQueues whose admissions were added, or None for every queue."""
        for queue in sorted(set(self._histories if queues is None else queues) - self._added_queues):
            self.add_queue(queue, ())
        return ComputedTotals(self._groups, self._idle)

    def _add_holdings(
        self, queue: str, flavor_resource: FlavorResource, holdings: list[_Holding], deltas: dict[Timestamp, float]
    ) -> None:
        """Add `holdings`, which are all of one quota, to their groups, and add the idle part of that quota.

        `deltas` has 0 for the bounds of the range and for each change of the quota within it.
        Kueue does not say which job borrows, so a queue's jobs share its borrowing in proportion to their amounts.
        """
        history = self._histories[queue]
        for start, end, units, _, _ in holdings:
            deltas[start] = deltas.get(start, 0) + units
            deltas[end] = deltas.get(end, 0) - units
        recorded_since = history.timestamps[0] if history.timestamps else math.inf
        borrowed_seconds = {self._start: 0.0}  # the integral of the borrowed fraction of the usage
        used = nominal_total = idle_total = 0.0
        for left, right in pairwise(sorted(deltas)):
            used = round((used + deltas[left]) * 1000) / 1000
            nominal = history.get_nominal(flavor_resource, left)
            borrowed_fraction = 1 - nominal / used if used > nominal else 0
            borrowed_seconds[right] = borrowed_seconds[left] + borrowed_fraction * (right - left)
            if left >= recorded_since:  # earlier jobs may have been deleted unseen
                nominal_total += nominal * (right - left)
                idle_total += max(0, nominal - used) * (right - left)
        flavor, resource = flavor_resource
        sums = self._groups.sums
        held, borrowed = sums[usage_totals.HELD_PREFIX + resource], sums[usage_totals.BORROWED_PREFIX + resource]
        for start, end, units, key, is_estimated in holdings:
            if key is None:
                continue
            held[key] += units * (end - start)
            if seconds := borrowed_seconds[end] - borrowed_seconds[start]:
                borrowed[key] += units * seconds
            if is_estimated:
                sums[usage_totals.ESTIMATED_PREFIX + resource][key] += units * (end - start)
        if nominal_total:
            quota_key = join_key((queue, flavor))
            self._idle.sums[usage_totals.NOMINAL_PREFIX + resource][quota_key] = nominal_total
            self._idle.sums[usage_totals.IDLE_PREFIX + resource][quota_key] = idle_total


def _build_filter(projection: Projection, prefix: str = "") -> Q:
    """Return the condition for the rows that `projection` includes. `prefix` is the path to their job's columns."""
    allowed_values = projection.allowed_values.items()
    return Q(**{f"{prefix}{_COLUMNS_BY_DIMENSION[name]}__in": list(values) for name, values in allowed_values})


def _iter_waits(start: Timestamp, end: Timestamp, projection: Projection) -> Iterator[tuple[Any, ...]]:
    """Yield _GROUP_COLUMNS, a cause and the seconds that those jobs waited for it between `start` and `end`.

    The columns that `projection` does not use are empty, so that the database sorts less and returns fewer groups.
    """
    used_columns = {_COLUMNS_BY_DIMENSION.get(name) for name in projection.used_dimensions}
    columns = [column for column in _GROUP_COLUMNS if column in used_columns]
    # An unused column takes the empty string that is appended to each row.
    get_values = itemgetter(*(columns.index(name) if name in columns else -1 for name in _GROUP_COLUMNS), -3, -2)
    ended_waits = (
        TimelineEntry.objects.filter(type__in=[TimelineEntry.Type.VERDICT, TimelineEntry.Type.DELETION])
        .filter(_build_filter(projection, "job__"), at__gt=start, wait_started_at__lt=end)
        .values_list(*(f"job__{column}" for column in columns), "wait_cause")
        .annotate(seconds=Sum(Least("at", Value(end)) - Greatest("wait_started_at", Value(start))))
    )
    current_waits = (
        Job.objects.filter(IS_UNFINISHED, _build_filter(projection), state__in=PENDING_STATES, changed_at__lt=end)
        .values_list(*columns, "cause")  # SQLite sorts faster if the first column has many values
        .annotate(seconds=Sum(Value(end) - Greatest("changed_at", Value(start))))
    )
    # One statement, so that a wait that ends meanwhile counts exactly once.
    return (get_values((*row, "")) for row in ended_waits.union(current_waits, all=True))


def compute_totals(
    start: Timestamp,
    end: Timestamp,
    projection: Projection,
    idle_queues: Collection[str] | None = None,
    has_waits: bool = True,
) -> ComputedTotals:
    """Compute the sums of `projection` from `start` until `end`, which must not be in the future.

    The idle quota is that of `idle_queues`, or of every ClusterQueue if that is None. It may include other queues.
    """
    start, end = float(start), float(end)
    admissions = Admission.objects.filter(Q(ended_at=None) | Q(ended_at__gte=start), reserved_at__lt=end)
    queues = None
    if projection.allowed_values and idle_queues is not None:  # what a job borrowed depends on all jobs of its queue
        used_queues = admissions.filter(_build_filter(projection)).values_list("cluster_queue", flat=True)
        queues = {*used_queues.distinct(), *idle_queues}
        admissions = admissions.filter(cluster_queue__in=queues)
    builder = _TotalsBuilder(start, end, projection)
    # One ClusterQueue at a time, since a busy day's admissions would take hundreds of MiB.
    rows = stream_rows(admissions.order_by("cluster_queue").values_list(*_ADMISSION_COLUMNS, named=True))
    for queue, queue_rows in groupby(rows, attrgetter("cluster_queue")):
        builder.add_queue(queue, queue_rows)
    if has_waits:
        builder.add_waits(_iter_waits(start, end, projection))
    return builder.build_totals(queues)


def compute_tables(start: Timestamp, end: Timestamp) -> PeriodTables:
    """Compute the totals of a stored period, which have every group and every dimension."""
    groups, idle = compute_totals(start, end, Projection(DIMENSIONS))
    return PeriodTables(groups.build_table(), idle.build_table())

"""The usage report: stored totals where they fit the requested range, and totals computed from records elsewhere."""

import math
from collections.abc import Buffer, Callable, Collection, Iterable, Sequence
from datetime import UTC, datetime
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from django.db.models import Min
from msgspec.structs import replace

from kueueui.mirror.status import Status
from kueueui.records.base import Timestamp
from kueueui.records.usage import USAGE_KEYS, Gap, UsageReport
from kueueui.time_ranges import DAY, get_day_start, get_month_start
from kueueui.verdicts.models import ClusterEvent, QuotaVersion, UsagePeriod
from kueueui.verdicts.queries.filters import InvalidFilter
from kueueui.verdicts.queries.queues import list_reachable_queues
from kueueui.verdicts.queries.usage_rows import UsageGroups, build_idle_rows
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.store import usage_periods, usage_totals
from kueueui.verdicts.store.samples import get_retention_cutoff
from kueueui.verdicts.store.usage_computation import ComputedTotals, compute_totals
from kueueui.verdicts.store.usage_totals import (
    DIMENSIONS,
    SUMMARY_DIMENSIONS,
    KeyedTable,
    PeriodSummary,
    Projection,
    Table,
    Totals,
    split_key,
)

MAX_DAILY_GROUP_COUNT = 200_000
MAX_TENANT_DAY_COUNT = 94  # a tenant may read this many days, however many totals they have
_KEY_ALIASES = {"cluster_queue": "queue", "class": "priority_class", "priorityclass": "priority_class"}


class UsageQuery(NamedTuple):
    by: Sequence[str]  # from `parse_keys`
    start: Timestamp | None = None
    end: Timestamp | None = None
    namespace: str = ""
    queue: str = ""


class UsageSums(NamedTuple):
    """A report whose rows are yet to be built."""

    report: UsageReport  # without `results` and `idle`
    groups_by_date: list[UsageGroups]
    idle: Totals
    parts: list[_Part]


class _Part(NamedTuple):
    """A part of the requested range, with its stored period if it has one."""

    start: Timestamp
    end: Timestamp
    period: UsagePeriod | None


type _DateKeys = tuple[tuple[str, str], ...]


def parse_keys(values: Iterable[str]) -> list[str]:
    """Parse the values of the parameter `by`, each of which may be a comma-separated list."""
    names = (name.strip().lower().replace("-", "_").replace(" ", "_") for value in values for name in value.split(","))
    keys = list(dict.fromkeys(_KEY_ALIASES.get(name, name) for name in names if name))
    if unknown_keys := [key for key in keys if key not in USAGE_KEYS]:
        raise InvalidFilter(f'"by" cannot be "{unknown_keys[0]}". It takes {", ".join(USAGE_KEYS)}.')
    return keys or ["namespace"]


class UsageReader:
    """Sums the usage that one query selects in one scope. Use one per request: it caches what it loads."""

    def __init__(self, scope: Scope, mirror: Status, query: UsageQuery) -> None:
        self._scope, self._query = scope, query
        self._allowed_values = {
            "tenant": scope.tenant_ids,
            "namespace": [query.namespace] if query.namespace else None,
            "queue": [query.queue] if query.queue else None,
        }
        self._dimensions = [key for key in query.by if key in DIMENSIONS]
        self._idle_queues = _list_idle_queues(scope, mirror, query.queue)
        # While the mirror is stale, an admission without an end may have ended.
        self._now = mirror.as_of if mirror.stale and mirror.as_of else mirror.now
        oldest_kept = usage_periods.get_totals_cutoff(self._now, get_retention_cutoff(self._now))
        earliest = max(usage_periods.find_earliest_time() or self._now, oldest_kept)
        latest = math.nextafter(self._now, math.inf)  # includes what happened at the present, as at the end of a file
        self._end = latest if query.end is None else min(query.end, latest)
        self._start = min(max(query.start or 0, earliest), self._end)
        self._summaries: dict[int, PeriodSummary] = {}  # by period id
        self._bodies: dict[int, Table] = {}
        self._computed_totals: dict[_Part, ComputedTotals] = {}  # by the query's dimensions

    def build_report(self) -> UsageReport:
        """Raises InvalidFilter if the report would be too large."""
        report, groups_by_date, idle, _ = self.sum_usage()
        results = [row for groups in groups_by_date for row in groups.iter_rows()]
        return replace(report, results=results, idle=build_idle_rows(idle))

    def sum_usage(self) -> UsageSums:
        """Raises InvalidFilter if the report would be too large."""
        by, projection = self._query.by, Projection(self._dimensions, **self._allowed_values)
        parts = self._load_parts(by, projection)
        for part in parts:
            if not part.period:
                self._computed_totals[part] = compute_totals(part.start, part.end, projection, self._idle_queues)
        totals_by_date = self._sum_parts(parts, by, projection, lambda part: self._computed_totals[part].groups)
        start = min((part.start for part in parts), default=self._start)
        end = min(max(part.end for part in parts), self._now) if parts else self._end
        recorded_since = QuotaVersion.objects.aggregate(earliest=Min("at"))["earliest"]
        gaps = ClusterEvent.objects.filter(type=ClusterEvent.Type.GAP, at__lt=end, ended_at__gt=start).order_by("at")
        report = UsageReport(
            start=_to_whole_seconds(start),
            end=_to_whole_seconds(end),
            by=list(by),
            recorded_since=recorded_since and _to_whole_seconds(recorded_since),
            gaps=[Gap(_to_whole_seconds(gap.at), _to_whole_seconds(gap.ended_at or end)) for gap in gaps],
            results=[],
            idle=[],
        )
        groups = [UsageGroups(totals, self._dimensions, dict(keys)) for keys, totals in totals_by_date.items()]
        # Idle quota has no date key, so months can replace the days.
        return UsageSums(report, groups, self._sum_idle_quota(self._load_parts(()) if "day" in by else parts), parts)

    def merge_groups(self, sums: UsageSums) -> UsageGroups:
        """Return all usage in `sums`, which are from `sum_usage`, as at most one group."""
        totals, projection = Totals(), Projection((), **self._allowed_values)
        if projection.used_dimensions:
            for groups in sums.groups_by_date:
                totals.add_totals(groups.totals.merge_groups())
        else:  # each period has this total, with its waits already merged
            totals = self._sum_parts(sums.parts, (), projection, self._merge_computed_groups).get((), totals)
        return UsageGroups(totals, (), {})

    def sum_hours_by_date(self, date_key: str) -> dict[str, UsageGroups]:
        """Return the hours of all groups together, without their waits, by each value of "day" or "month".

        Raises InvalidFilter if that would read too many totals.
        """
        by, projection = [date_key], Projection((), **self._allowed_values)
        totals_by_date = self._sum_parts(self._load_parts(by, projection), by, projection, self._merge_computed_groups)
        for totals in totals_by_date.values():
            totals.waits.clear()
        return {keys[0][1]: UsageGroups(totals, (), dict(keys)) for keys, totals in totals_by_date.items()}

    def _sum_parts(
        self, parts: list[_Part], by: Collection[str], projection: Projection, get_computed: Callable[[_Part], Totals]
    ) -> dict[_DateKeys, Totals]:
        """Sum `parts` by the date keys in `by`. `get_computed` returns the sums of a part without a stored period."""
        totals_by_date = {}
        for date_keys, date_parts in groupby(parts, lambda part: _format_date_keys(part.start, by)):
            totals = totals_by_date[date_keys] = Totals()
            tables: list[KeyedTable] = []
            for part in date_parts:
                if part.period:
                    table = self._get_groups_table(part.period.id, projection)
                    tables.append((table, projection.project_keys(table.keys)))
                else:
                    totals.add_totals(get_computed(part))
            totals.add_tables(tables)
        return totals_by_date

    def _load_parts(self, by: Collection[str], projection: Projection | None = None) -> list[_Part]:
        """Cover the range with parts for the date keys in `by`, and load what `projection` needs of the stored ones."""
        needs_body = projection is not None and _needs_body(projection)
        while True:
            parts = _plan_parts(self._start, self._end, by)
            if "day" in by and needs_body:
                _check_size(parts, self._scope)
            period_ids = {part.period.id for part in parts if part.period}
            has_summaries = _load_column(self._summaries, period_ids, "summary", usage_totals.decode_summary)
            has_bodies = not needs_body or _load_column(self._bodies, period_ids, "body", usage_totals.decode_table)
            if has_summaries and has_bodies:  # otherwise the retention step has just replaced a period
                return parts

    def _get_groups_table(self, period_id: int, projection: Projection) -> Table:
        """Return the period's smallest table that has the dimensions of `projection`."""
        if _needs_body(projection):
            return self._bodies[period_id]
        summary = self._summaries[period_id]
        return usage_totals.decode_table(summary.groups if projection.used_dimensions else summary.overall)

    def _merge_computed_groups(self, part: _Part) -> Totals:
        return self._get_computed_totals(part).groups.merge_groups()

    def _get_computed_totals(self, part: _Part) -> ComputedTotals:
        """Return the hours and the idle quota of a `part` without a stored period, by any dimensions."""
        if computed := self._computed_totals.get(part):
            return computed
        projection = Projection((), **self._allowed_values)
        return compute_totals(part.start, part.end, projection, self._idle_queues, has_waits=False)

    def _sum_idle_quota(self, parts: list[_Part]) -> Totals:
        totals, queues = Totals(), self._idle_queues
        tables: list[KeyedTable] = []
        for part in parts if queues is None or queues else ():
            if part.period:
                table = usage_totals.decode_table(self._summaries[part.period.id].idle)
            else:
                table = self._get_computed_totals(part).idle.build_table()
            keys = (
                table.keys if queues is None else [key if split_key(key)[0] in queues else None for key in table.keys]
            )
            tables.append((table, keys))
        totals.add_tables(tables)
        return totals


def _needs_body(projection: Projection) -> bool:
    return not projection.used_dimensions <= set(SUMMARY_DIMENSIONS)


def _load_column[ValueT](
    values_by_id: dict[int, ValueT], period_ids: set[int], column: str, decode: Callable[[Buffer], ValueT]
) -> bool:
    """Add the decoded `column` of each period that `values_by_id` lacks. Return whether all `period_ids` exist."""
    rows = UsagePeriod.objects.filter(id__in=period_ids - values_by_id.keys()).values_list("id", column)
    values_by_id.update({period_id: decode(value) for period_id, value in rows})
    return period_ids <= values_by_id.keys()


def _list_idle_queues(scope: Scope, mirror: Status, selected_queue: str) -> set[str] | None:
    """Return the ClusterQueues whose idle quota is reported, or None for all."""
    if not mirror.has_all_workloads:
        return set()
    if (queues := list_reachable_queues(scope)) is None:
        return {selected_queue} if selected_queue else None
    return queues & {selected_queue} if selected_queue else queues


def _plan_parts(start: Timestamp, end: Timestamp, by: Collection[str]) -> list[_Part]:
    """Cover the range with the longest periods that fit, and never span two values of a date key in `by`.

    The range is extended to the bounds of a final period that it cuts, since that period's records are deleted.
    """
    periods = list(usage_periods.select_valid_periods().order_by("end"))
    for period in filter(attrgetter("is_final"), periods):
        if start < end and period.start < start < period.end:
            start = period.start
        if start < end and period.start < end < period.end:
            end = period.end
    first_day = min((period.start for period in periods if not period.is_month), default=start)
    longest_by_start = {}
    for period in periods:
        if period.end <= end and not (period.is_month and "day" in by):
            longest_by_start[max(period.start, first_day)] = period  # the first month has no days before `first_day`
    parts = []
    while start < end:
        if stored_period := longest_by_start.get(start):
            parts.append(_Part(start, stored_period.end, stored_period))
        else:
            limits = [end, *(period_start for period_start in longest_by_start if period_start > start)]
            limits += [get_day_start(start) + DAY] * ("day" in by) + [get_month_start(start, 1)] * ("month" in by)
            parts.append(_Part(start, min(limits), None))
        start = parts[-1].end
    return parts


def _check_size(parts: list[_Part], scope: Scope) -> None:
    group_count = sum(part.period.group_count or 0 for part in parts if part.period)
    if group_count <= MAX_DAILY_GROUP_COUNT:
        return
    if scope.is_cluster_wide:
        raise InvalidFilter(
            f"This report would read {group_count:,} daily totals, and the limit is {MAX_DAILY_GROUP_COUNT:,}. "
            'Shorten the range, or use "month" instead of "day".'
        )
    if len(parts) > MAX_TENANT_DAY_COUNT:  # `group_count` includes other tenants, so the message omits it
        raise InvalidFilter(f'This report is too large. Give at most {MAX_TENANT_DAY_COUNT} days, or use "month".')


def _format_date_keys(timestamp: Timestamp, by: Collection[str]) -> _DateKeys:
    date = datetime.fromtimestamp(timestamp, UTC)
    return tuple((key, f"{date:{pattern}}") for key, pattern in (("day", "%F"), ("month", "%Y-%m")) if key in by)


def _to_whole_seconds(timestamp: Timestamp) -> datetime:
    return datetime.fromtimestamp(timestamp // 1, UTC)

"""Keeps the stored usage totals consistent with the records that they are computed from.

A period is inserted before its records are read, and gets its totals afterwards. The verdict writer marks it as stale
if it writes a record that is dated within it, so totals that missed a record are never used.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

from django.db import transaction
from django.db.models import Exists, Min, OuterRef, QuerySet

from kueueui.records.base import Timestamp
from kueueui.time_ranges import DAY, HOUR, get_day_start, get_month_start
from kueueui.verdicts.models import Admission, ClusterEvent, Progress, QuotaVersion, UsagePeriod
from kueueui.verdicts.store.usage_computation import compute_tables
from kueueui.verdicts.store.usage_totals import PeriodTables, decode_summary, decode_table, encode_tables, merge_tables

# No period ends within this time of the present, so a change that is recorded promptly never invalidates one.
SETTLE_SECONDS = 30
RECENT_PERIOD_STEP_SECONDS = 120  # the period of the present hour is extended this often
RETENTION_MONTHS = 13
BLOCK_DAY_COUNT = 8  # a past month also has totals of this many days, for a range that covers only a part of it

type Guard = Callable[[], None]


def invalidate_totals(changed_at: Timestamp, now: Timestamp) -> None:
    """Mark as stale the totals that a record dated `changed_at` can affect. Call it in the record's transaction."""
    if changed_at < now - SETTLE_SECONDS / 2:
        UsagePeriod.objects.filter(end__gt=changed_at, is_stale=False, is_final=False).update(is_stale=True)


def select_valid_periods() -> QuerySet[UsagePeriod]:
    """Select the periods whose totals are current, without loading those."""
    return UsagePeriod.objects.filter(is_stale=False, group_count__isnull=False).defer("summary", "body")


def find_earliest_time() -> Timestamp | None:
    """Return the start of the first day with any usage or quota, or None if nothing has been recorded."""
    timestamps = (
        Admission.objects.aggregate(earliest=Min("queued_at"))["earliest"],
        QuotaVersion.objects.aggregate(earliest=Min("at"))["earliest"],
        UsagePeriod.objects.filter(is_month=False).aggregate(earliest=Min("start"))["earliest"],
    )
    earliest = min((timestamp for timestamp in timestamps if timestamp is not None), default=None)
    return None if earliest is None else get_day_start(earliest)


def get_totals_cutoff(now: Timestamp, retention_cutoff: Timestamp) -> Timestamp:
    """Return the time before which no totals are kept."""
    return min(get_month_start(now, -RETENTION_MONTHS), get_month_start(max(0, retention_cutoff)))


def update_totals(now: Timestamp, retention_cutoff: Timestamp, guard: Guard = lambda: None) -> Timestamp:
    """Store the totals that are missing or stale. The records must be current at `now`.

    Returns the time, at most `retention_cutoff`, before which `finalize_totals` may be applied.
    """
    start = max(find_earliest_time() or get_day_start(now), get_totals_cutoff(now, retention_cutoff))
    settled_at = now - SETTLE_SECONDS
    end = max(settled_at // HOUR * HOUR, min(retention_cutoff, settled_at))
    recent_start = _update_days(start, end, guard)
    _update_months(start, get_day_start(end), guard)
    # The present hour is a period of its own, so that neither extending it nor a late record recomputes the day.
    _update_days(recent_start, settled_at // RECENT_PERIOD_STEP_SECONDS * RECENT_PERIOD_STEP_SECONDS, guard)
    return min(retention_cutoff, end)


def finalize_totals(now: Timestamp, retention_cutoff: Timestamp, cutoff: Timestamp, guard: Guard) -> Timestamp:
    """Mark as final the days that start before `cutoff`, which is from `update_totals`, and delete expired totals.

    Returns the time, at most `cutoff`, before which records may be deleted without affecting any total.
    """
    totals_cutoff = get_totals_cutoff(now, retention_cutoff)
    with _lock_verdicts(guard):
        stale_days = UsagePeriod.objects.filter(is_month=False, is_stale=True)
        cutoff = min([cutoff, *stale_days.values_list("start", flat=True)])
        UsagePeriod.objects.filter(is_month=False, is_final=False, start__lt=cutoff).update(is_final=True)
        UsagePeriod.objects.filter(end__lte=totals_cutoff).delete()
        ClusterEvent.objects.filter(ended_at__lt=totals_cutoff).delete()
        old_versions = QuotaVersion.objects.filter(at__lt=totals_cutoff)
        later_versions = old_versions.filter(cluster_queue=OuterRef("cluster_queue"), at__gt=OuterRef("at"))
        old_versions.filter(Exists(later_versions)).delete()
    return cutoff


def _update_days(start: Timestamp, end: Timestamp, guard: Guard) -> Timestamp:
    """Cover the range from `start` until `end` with valid periods, and return the end of the last."""
    periods_by_start = {period.start: period for period in select_valid_periods().filter(is_month=False)}
    while start < end:
        period, period_end = periods_by_start.get(start), min(get_day_start(start) + DAY, end)
        if period and (period.is_final or period.end >= period_end):
            period_end = period.end  # under a retention of less than a day, a day has several final periods
        else:
            _store_period(start, period_end, False, partial(compute_tables, start, period_end), guard)
        start = period_end
    return start


def _update_months(start: Timestamp, end: Timestamp, guard: Guard) -> None:
    """Store each month from `start` until `end`, and then the blocks of the complete ones."""
    months, blocks = [], []
    while start < end:
        month_start, month_end = get_month_start(start), get_month_start(start, 1)
        months.append((month_start, min(month_end, end)))
        if month_end <= end:
            # A period replaces those that start within it, so a month's first days cannot be a block.
            block_starts = range(int(month_start), int(month_end), BLOCK_DAY_COUNT * DAY)[1:]
            blocks += [block for block in pairwise([*block_starts, month_end]) if block[0] >= start]
        start = month_end
    for ranges in months, blocks:
        stored_ranges = set(select_valid_periods().filter(is_month=True).values_list("start", "end"))
        for bounds in ranges:
            if bounds not in stored_ranges:
                _store_period(*bounds, True, partial(_merge_days, *bounds), guard)


def _merge_days(start: Timestamp, end: Timestamp) -> PeriodTables | None:
    """Return the sum of the days from `start` until `end`, or None if one of them is stale."""
    days = list(UsagePeriod.objects.filter(is_month=False, start__gte=start, end__lte=end, group_count__isnull=False))
    if any(day.is_stale for day in days):
        return None
    columns = [day.body for day in days], [decode_summary(day.summary).idle for day in days]
    return PeriodTables(
        *(merge_tables((table, table.keys) for table in map(decode_table, column)) for column in columns)
    )


def _store_period(
    start: Timestamp, end: Timestamp, is_month: bool, compute: Callable[[], PeriodTables | None], guard: Guard
) -> None:
    with _lock_verdicts(guard):
        period = UsagePeriod.objects.create(start=start, end=end, is_month=is_month)
    if (tables := compute()) is None:
        return
    summary, body = encode_tables(tables)
    with _lock_verdicts(guard):
        covered_periods = UsagePeriod.objects.filter(start__gte=start, start__lt=end, is_month=is_month)
        covered_periods.exclude(id=period.id).delete()
        covered_periods.update(summary=summary, body=body, group_count=len(tables.groups.keys))


@contextmanager
def _lock_verdicts(guard: Guard) -> Iterator[None]:
    """Open a guarded transaction that cannot overlap one of the verdict writer."""
    with transaction.atomic():
        guard()
        Progress.objects.select_for_update().first()
        yield

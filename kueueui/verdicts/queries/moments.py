"""What held a queue's quota at a past moment, and what waited and why."""

from collections import Counter
from datetime import UTC, datetime
from operator import itemgetter
from typing import Any, NamedTuple

from django.db.models import Count, F, FloatField, Value
from django.db.models.functions import Greatest
from msgspec.structs import replace

from kueueui.diagnosis.render.verdict import to_datetime
from kueueui.formatting import is_gpu
from kueueui.records.base import FlavorResource, FlavorResourceQuantities, MilliQuantity, Timestamp
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.verdict import Ref, ResponseStruct
from kueueui.verdicts.models import ClusterEvent, Job, QuotaVersion, TimelineEntry
from kueueui.verdicts.queries.admissions import FlavorUsage, build_queue_lookup, list_flavor_usage, select_admissions
from kueueui.verdicts.queries.jobs import load_job_rows, select_unfinished_rows
from kueueui.verdicts.scope import ALL_NAMESPACES, Scope
from kueueui.verdicts.store.admissions import list_usage_steps
from kueueui.verdicts.store.samples import get_retention_cutoff
from kueueui.verdicts.store.serialization import decode_diagnosis
from kueueui.verdicts.store.transitions import PENDING_STATES, UNOBSERVED_CAUSE

MAX_LISTED_JOBS = 100


class PastHolder(ResponseStruct, frozen=True):
    job: Ref | None  # null, like `uid` and `owner`, if the caller may not see it
    uid: str | None
    owner: str | None
    usage: list[FlavorUsage]
    since: datetime | None


class PastWaiter(ResponseStruct, frozen=True):
    job: Ref
    uid: str
    cause: str | None  # the code of its first cause; null if that was not observed
    since: datetime | None  # when that became its first cause


class Moment(ResponseStruct, frozen=True):
    at: datetime
    complete: bool  # false before recording began, in a gap, and beyond the retention period
    used: list[FlavorUsage]
    holder_count: int
    holders: list[PastHolder]  # the largest
    waiting_by_cause: dict[str, int]
    waiting: list[PastWaiter]  # those submitted first


class Wait(NamedTuple):
    """A job's wait since `start` with one first cause, which is empty if it was not observed."""

    job_id: int
    cause: str
    start: Timestamp


class _Holding(NamedTuple):
    """The columns of an Admission that a moment needs."""

    id: int
    job_id: int
    owner: str
    reserved_at: Timestamp
    usage: str
    resizes: str


def _select_waits(scope: Scope, start: Timestamp, end: Timestamp, job_lookup: dict[str, str]) -> list[Any]:
    """Select the ended and the current waits that overlap the range. Both have `end` and the fields of `Wait`."""
    entries = TimelineEntry.objects.visible_to(scope).filter(
        type__in=[TimelineEntry.Type.VERDICT, TimelineEntry.Type.DELETION],
        at__gt=start,
        wait_started_at__lte=end,
        job__in=Job.objects.filter(**job_lookup).values("id"),  # a join would read each entry's wide job row
    )
    jobs = select_unfinished_rows(scope).filter(state__in=PENDING_STATES, changed_at__lte=end, **job_lookup)
    return [
        entries.annotate(cause=F("wait_cause"), start=F("wait_started_at"), end=F("at")),
        jobs.annotate(job_id=F("id"), start=F("changed_at"), end=Value(None, FloatField())),
    ]


def count_waits(
    scope: Scope, start: Timestamp, end: Timestamp, origin: Timestamp, job_lookup: dict[str, str]
) -> list[tuple[str, Timestamp, Timestamp | None, int]]:
    """Count the waits that overlap the range by cause, start and end. A start before `origin` counts as `origin`."""
    ended, current = (
        waits.values_list("cause", Greatest("start", Value(float(origin))), "end").annotate(wait_count=Count("*"))
        for waits in _select_waits(scope, start, end, job_lookup)
    )
    return list(ended.union(current, all=True))


def _summarize_waits(scope: Scope, timestamp: Timestamp, job_lookup: dict[str, str]) -> tuple[list[Wait], Counter[str]]:
    """Return the waits at `timestamp` of the first MAX_LISTED_JOBS jobs, and the counts of all waits by cause."""
    ended, current = _select_waits(scope, timestamp, timestamp, job_lookup)
    # One statement, so that a wait that ends meanwhile counts exactly once.
    rows = ended.values_list(*Wait._fields).union(current.values_list(*Wait._fields), all=True)
    # Row ids follow the order of submission. `most_common` keeps this order among equal counts.
    waits = sorted(rows, key=itemgetter(0))
    counts = Counter([cause or UNOBSERVED_CAUSE for _, cause, _ in waits])
    return list(map(Wait._make, waits[:MAX_LISTED_JOBS])), counts


def get_moment(scope: Scope, timestamp: Timestamp, now: Timestamp, cluster_queue: str, local_queue: str = "") -> Moment:
    """Describe `cluster_queue` at `timestamp`. With `local_queue`, `scope` must be only that queue's namespace.

    Other tenants' holders are listed without their names, so first check that the user may see the queue.
    """
    queue_lookup = build_queue_lookup(cluster_queue, local_queue)
    admissions = select_admissions(scope if local_queue else ALL_NAMESPACES, timestamp, timestamp)
    rows = admissions.filter(**queue_lookup).exclude(ended_at=timestamp).values_list(*_Holding._fields)
    holders = [(_get_usage_at(row, timestamp), row) for row in map(_Holding._make, rows)]
    holders.sort(key=lambda holder: (_get_size_order(holder[0]), holder[1].id))
    used: dict[FlavorResource, MilliQuantity] = {}
    for usage, _ in holders:
        for flavor_resource, quantity in usage:
            used[flavor_resource] = used.get(flavor_resource, 0) + quantity
    waits, wait_counts = _summarize_waits(scope, timestamp, queue_lookup)
    listed_ids = [row.job_id for _, row in holders[:MAX_LISTED_JOBS]] + [wait.job_id for wait in waits]
    jobs = {row.id: decode_diagnosis(row) for row in load_job_rows(scope, listed_ids)}
    return Moment(
        at=datetime.fromtimestamp(timestamp, UTC),
        complete=_is_recorded(timestamp, now),
        used=list_flavor_usage(tuple(sorted(used.items()))),
        holder_count=len(holders),
        holders=[_build_holder(row, usage, jobs.get(row.job_id)) for usage, row in holders[:MAX_LISTED_JOBS]],
        waiting_by_cause=dict(wait_counts.most_common()),
        waiting=[
            PastWaiter(job.ref, job.uid, wait.cause or None, to_datetime(wait.start))
            for wait in waits
            if (job := jobs.get(wait.job_id))
        ],
    )


def _build_holder(row: _Holding, usage: FlavorResourceQuantities, visible_job: JobDiagnosis | None) -> PastHolder:
    holder = PastHolder(None, None, None, list_flavor_usage(usage), to_datetime(row.reserved_at))
    return replace(holder, job=visible_job.ref, uid=visible_job.uid, owner=row.owner or None) if visible_job else holder


def _get_usage_at(row: _Holding, timestamp: Timestamp) -> FlavorResourceQuantities:
    steps = list_usage_steps(row.reserved_at, row.usage, row.resizes)
    return next(usage for step_start, usage in reversed(steps) if step_start <= timestamp)


def _get_size_order(usage: FlavorResourceQuantities) -> tuple[int, int]:
    gpus = sum([quantity for (_, resource), quantity in usage if is_gpu(resource)])
    return -gpus, -sum([quantity for (_, resource), quantity in usage if resource == "cpu"])


def _is_recorded(timestamp: Timestamp, now: Timestamp) -> bool:
    gaps = ClusterEvent.objects.filter(type=ClusterEvent.Type.GAP, at__lt=timestamp, ended_at__gt=timestamp)
    has_begun = QuotaVersion.objects.filter(at__lte=timestamp).exists()
    return has_begun and timestamp >= get_retention_cutoff(now) and not gaps.exists()

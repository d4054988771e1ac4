"""The usage report, as the CLI and the REST API give it. docs/usage.md describes each field."""

from datetime import datetime

import msgspec
from msgspec import UNSET, UnsetType

from kueueui.records.verdict import ResponseStruct

USAGE_KEYS = ("day", "month", "namespace", "cohort", "queue", "flavor", "priority_class", "owner")

type Key = str | UnsetType | None  # absent unless it is in `by`; null for jobs that have no such value


class UsageRow(ResponseStruct, frozen=True, kw_only=True):
    """One resource of one group. The fields from `jobs` on describe the group, so each of its rows repeats them."""

    day: Key = UNSET
    month: Key = UNSET
    namespace: Key = UNSET
    cohort: Key = UNSET
    queue: Key = UNSET
    flavor: Key = UNSET
    priority_class: Key = UNSET
    owner: Key = UNSET
    resource: str | None  # null for a group that only waited
    hours: float  # core-hours, byte-hours or unit-hours
    within_quota_hours: float
    borrowed_hours: float
    evicted_hours: float  # all hours of the admissions that were evicted in the range
    estimated_hours: float  # the part of `hours` from admissions whose end was not observed
    jobs: int  # that started for the first time
    median_wait_seconds: float | None
    p90_wait_seconds: float | None
    wait_hours_by_cause: dict[str, float]


class IdleRow(ResponseStruct, frozen=True):
    queue: str
    flavor: str
    resource: str
    nominal_hours: float
    idle_hours: float  # not used by the queue's own jobs, whether or not it was lent


class Gap(ResponseStruct, frozen=True):
    """An interval in which a job could have come and gone without being recorded."""

    start: datetime = msgspec.field(name="from")
    end: datetime = msgspec.field(name="to")


class UsageReport(ResponseStruct, frozen=True, kw_only=True):
    start: datetime = msgspec.field(name="from")
    end: datetime = msgspec.field(name="to")
    by: list[str]
    recorded_since: datetime | None  # before this, only the jobs that still existed then are counted
    gaps: list[Gap]
    results: list[UsageRow]
    idle: list[IdleRow]

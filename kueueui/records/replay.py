"""The result of replaying recorded jobs. docs/replay.md describes each field."""

from datetime import datetime
from typing import Literal

from kueueui.records.verdict import ResponseStruct

type ReplayState = Literal["queued", "running", "succeeded", "failed"]


class QueueOutcome(ResponseStruct, frozen=True):
    """Waits are in seconds. A job that had not started at the end counts with its wait until then."""

    job_count: int  # submitted in the period
    unstarted_count: int
    median_wait: float | None
    p90_wait: float | None
    preemption_count: int
    hours: dict[str, float]  # held, by resource: GPUs and CPU
    idle_hours: dict[str, float]  # of its nominal quota that neither it nor a borrower held


class QueueComparison(ResponseStruct, frozen=True):
    cluster_queue: str
    recorded: QueueOutcome
    unchanged: QueueOutcome
    changed: QueueOutcome | None  # null if no change was given
    median_wait_error: float | None  # of `unchanged`, as a fraction of `recorded`
    is_accurate: bool


class ReplayResult(ResponseStruct, frozen=True):
    start: datetime
    end: datetime
    job_count: int
    accuracy: str  # how closely the unchanged replay matches the record, in a sentence
    queues: tuple[QueueComparison, ...]
    notes: tuple[str, ...] = ()


class ReplayStatus(ResponseStruct, frozen=True):
    id: int
    state: ReplayState
    progress: float  # from 0 to 1
    created_at: datetime
    period_seconds: float
    changed_objects: tuple[str, ...]  # as "Kind/name"
    result: ReplayResult | None
    error: str | None

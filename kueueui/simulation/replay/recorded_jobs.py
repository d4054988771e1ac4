"""The input of a replay, and the trace of admissions that both the record and a replay are reduced to."""

import math
from collections.abc import Sequence

import msgspec

from kueueui.records.base import FlavorResourceQuantities, Record, Timestamp
from kueueui.records.pods import PodSet
from kueueui.records.snapshot import Coverage


class Span(msgspec.Struct, gc=False):
    """One interval in which a job held quota."""

    cluster_queue: str
    usage: FlavorResourceQuantities
    start: Timestamp
    end: Timestamp = math.inf
    is_preempted: bool = False


class RecordedJob(msgspec.Struct, frozen=True, gc=False):
    """One run that a job asked for. After an eviction other than a preemption, the job is another RecordedJob."""

    namespace: str
    local_queue: str
    cluster_queue: str
    priority: int
    priority_class: str
    pod_sets: tuple[PodSet, ...]  # empty if they were not recorded
    queued_at: Timestamp
    run_seconds: float | None  # infinite while it runs; None if it never completed a run
    spans: tuple[Span, ...] = ()  # all but the last ended in a preemption
    withdrawn_at: Timestamp = math.inf  # when it was deleted while pending
    is_submission: bool = True  # false for a later run of a job, whose wait is not counted


class ReplayInput(msgspec.Struct, frozen=True):
    start: Timestamp
    end: Timestamp
    config: Sequence[Record]  # the present setup, with the nodes and the pods that Kueue does not manage
    coverage: Coverage
    manifests: Sequence[Record]  # the change
    queue_names: frozenset[str]  # whole cohort trees, before and after the change
    jobs: Sequence[RecordedJob]


class Trace(msgspec.Struct, frozen=True):
    """What became of each of `ReplayInput.jobs`, by index."""

    cluster_queues: Sequence[str]
    spans: Sequence[Sequence[Span]]

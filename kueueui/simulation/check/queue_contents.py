"""Works out where Kueue's queue manager holds each pending job, which no object shows."""

from collections.abc import Container, Iterable
from enum import Enum, auto
from typing import NamedTuple

from kueueui.records.job_diagnosis import JobDiagnosis, WaitReasons, WorkloadRequest

_NO_WAIT_REASONS = WaitReasons()


class Retry(Enum):
    """When Kueue attempts the inadmissible jobs again."""

    NEVER = auto()  # no queue was updated
    AT_ONCE = auto()
    BATCHED = auto()  # a second after the update


class QueueContents(NamedTuple):
    """Each list is in queue order."""

    heap: list[JobDiagnosis]
    drained: list[JobDiagnosis]  # these join the heap after the Workload controller has updated them
    inadmissible: list[JobDiagnosis]


def partition_jobs(
    jobs: Iterable[JobDiagnosis], retry: Retry, strict_fifo: bool, is_resumed: bool, active_keys: Container[str]
) -> QueueContents:
    """`is_resumed` says that the update makes the ClusterQueue active. An inactive one has no inadmissible jobs.

    Kueue attempts the Workloads with `active_keys` without waiting for a retry.
    """
    contents = QueueContents([], [], [])
    if is_resumed:
        for job in jobs:
            (contents.drained if _was_drained(job) else contents.heap).append(job)
    elif strict_fifo or retry is Retry.AT_ONCE:
        contents.heap.extend(jobs)
    elif retry is Retry.NEVER:
        for job in jobs:
            awaits_attempt = _is_in_heap(job) or job.wait_reasons == _NO_WAIT_REASONS or job.key in active_keys
            (contents.heap if awaits_attempt else contents.inadmissible).append(job)
    else:
        # Kueue does not attempt a job that equals an inadmissible one, so such a job has no condition.
        failed_shapes: set[tuple[WorkloadRequest | None, int | None]] = set()
        hashed_count = 0  # hashing is slow, and most queues have no job that needs it
        for job in jobs:
            if is_in_heap := _is_in_heap(job) or job.key in active_keys:
                failed_shapes.update(
                    (item.workload_request, item.priority) for item in contents.inadmissible[hashed_count:]
                )
                hashed_count = len(contents.inadmissible)
                is_in_heap = (job.workload_request, job.priority) not in failed_shapes
            (contents.heap if is_in_heap else contents.inadmissible).append(job)
    return contents


def _is_in_heap(job: JobDiagnosis) -> bool:
    """Return whether the job is new, is preempting, or was drained from a queue that has just been resumed."""
    is_attempted = is_evicted = False
    for condition in job.conditions:
        if condition.type == "QuotaReserved":
            is_attempted = True
        elif condition.type == "Evicted":
            is_evicted = True
    return not is_attempted or job.wait_reasons.preempting or (is_evicted and _was_drained(job))


def _was_drained(job: JobDiagnosis) -> bool:
    """A WhatIf removes the Requeued condition from such a job."""
    types = [condition.type for condition in job.conditions]
    return "Evicted" in types and "Requeued" not in types

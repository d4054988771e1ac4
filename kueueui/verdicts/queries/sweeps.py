"""Sweeps: the jobs with one namespace, sweep name and owner."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched
from math import inf
from typing import NamedTuple

import msgspec

from kueueui.formatting import format_list
from kueueui.records.base import Timestamp
from kueueui.records.snapshot import classify_outcome
from kueueui.verdicts.models import Job
from kueueui.verdicts.queries.jobs import JobQuerySet
from kueueui.verdicts.scope import Scope

# A job that is created longer than this after all of its siblings have ended begins a new run of the sweep.
SWEEP_IDLE_SECONDS = 15
_BATCH_SIZE = 1000


class SweepKey(NamedTuple):
    namespace: str
    name: str
    owner: str

    @property
    def filters(self) -> dict[str, str]:
        """The job list filters that select this sweep."""
        return {"namespace": self.namespace, "sweep": self.name, "owner": self.owner or "none"}


@dataclass
class SweepRun:
    """Jobs of one sweep whose lifetimes overlap, such as one submission of a name that is reused every day."""

    job_ids: list[int] = field(default_factory=list)
    began_at: Timestamp = inf  # when the first job ran
    ended_at: Timestamp = 0  # infinite while a job is unfinished

    def is_complete(self, now: Timestamp) -> bool:
        return now > self.ended_at + SWEEP_IDLE_SECONDS


class SweepCounts(NamedTuple):
    """Job counts by state, or by outcome for finished jobs. Jobs that were deleted before they ended are left out."""

    succeeded: int = 0
    failed: int = 0
    unknown: int = 0
    running: int = 0
    waiting: int = 0
    blocked: int = 0

    @property
    def job_count(self) -> int:
        return sum(self)

    @property
    def finished_count(self) -> int:
        return self.succeeded + self.failed + self.unknown

    @property
    def summary(self) -> str:
        """The non-zero counts, such as "3 succeeded, 2 running and 35 waiting"."""
        counts = {
            "ended with an unknown outcome" if name == "unknown" else name: n for name, n in self._asdict().items()
        }
        return format_list((f"{count:,} {label}" for label, count in counts.items() if count), max_items=len(counts))


class _StoredOutcome(msgspec.Struct):
    outcome: str = ""


_decode_outcome = msgspec.json.Decoder(_StoredOutcome).decode


def select_sweep_jobs(scope: Scope, key: SweepKey) -> JobQuerySet:
    """Select the jobs of the sweep that are in `scope`, including deleted ones."""
    return Job.objects.visible_to(scope).filter(sweep=key.name, namespace=key.namespace, owner=key.owner)


def list_sweep_runs(scope: Scope, key: SweepKey) -> list[SweepRun]:
    """List the runs of the sweep, oldest first."""
    columns = ("created_at", "id", "state", "changed_at", "started_at", "finished_at")
    runs: list[SweepRun] = []
    for created_at, job_id, state, changed_at, started_at, finished_at in sorted(
        select_sweep_jobs(scope, key).values_list(*columns)
    ):
        if not runs or runs[-1].is_complete(created_at):
            runs.append(SweepRun())
        run = runs[-1]
        run.job_ids.append(job_id)
        run.ended_at = max(run.ended_at, (finished_at or changed_at) if state == "finished" else inf)
        if state == "running":
            run.began_at = min(run.began_at, changed_at)
        elif state == "finished" and started_at:
            run.began_at = min(run.began_at, started_at)
    return runs


def count_sweep_jobs(scope: Scope, job_ids: Sequence[int]) -> SweepCounts:
    counts = Counter[str]()
    for batch in batched(job_ids, _BATCH_SIZE, strict=False):
        jobs = Job.objects.visible_to(scope).filter(id__in=batch)
        states = dict(jobs.values_list("id", "state"))
        counts.update(state for state in states.values() if state != "finished")
        finished_jobs = Job.objects.filter(id__in=[job_id for job_id, state in states.items() if state == "finished"])
        for body in finished_jobs.values_list("diagnosis", flat=True):
            counts[classify_outcome(_decode_outcome(body).outcome) or "unknown"] += 1
    return SweepCounts(*(counts[name] for name in SweepCounts._fields))

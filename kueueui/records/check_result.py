"""The result of checking manifests before they are applied. docs/check.md describes each field."""

from datetime import datetime
from typing import Literal

from kueueui.records.replay import ReplayResult
from kueueui.records.verdict import Finding, Ref, ResponseStruct, Verdict

type Outlook = Literal["starts", "waits", "never", "unknown"]
# Of an existing job after a change. The last three are for a job that holds quota.
type JobOutcome = Literal["starts", "waits", "runs", "stops", "restarts"]

INCOMPLETE_MESSAGE = "The cohort tree is too large to simulate in full, so more jobs may start or stop."


class Trial(Verdict, frozen=True, kw_only=True):
    """The verdict that a job would have once all of the input is applied."""

    outlook: Outlook
    flavors: dict[str, tuple[str, ...]]  # by pod set: those that it would get, or that it could use while it waits
    defaults: tuple[str, ...]  # the defaults that the cluster would apply, one sentence each
    ahead: tuple[Ref, ...]  # the first few pending jobs ahead of it that the user may see
    preempts: tuple[Ref, ...]  # likewise, those that Kueue would stop for it
    error_line: int | None = None  # of the first validation error in its manifest


class Change(ResponseStruct, frozen=True):
    """An existing job that the queues and classes of the input would affect."""

    before: Verdict
    after: Verdict | None  # None if Kueue would no longer manage the job


class EvictedJob(Ref, frozen=True):
    """An existing job that would lose its quota."""

    reason: Literal["preempted", "queue-stopped"]
    requests: dict[str, float]  # in cores, bytes or units
    run_seconds: float  # since its admission: the work that is lost unless it has a checkpoint


class TimingDependentJob(Ref, frozen=True):
    """An existing job whose outcome depends on the order of concurrent events within Kueue."""

    expected: JobOutcome  # in the usual order, which the other fields of a CheckResult assume
    possible: tuple[JobOutcome, ...]  # in other orders


class QuotaBounds(ResponseStruct, frozen=True):
    """In cores, bytes or units."""

    nominal: float
    guarantee: float  # the part of `nominal` that is never lent, or that can always be reclaimed
    maximum: float


class QuotaChange(ResponseStruct, frozen=True):
    cluster_queue: str
    flavor: str
    resource: str
    before: QuotaBounds
    after: QuotaBounds


class RejectedObject(Ref, frozen=True):
    """One error in an object of the input that is therefore left out."""

    file: str  # "", with the line 0, if the cluster does not serve the object's apiVersion
    line: int
    message: str


class CheckResult(ResponseStruct, frozen=True):
    as_of: datetime
    jobs: tuple[Trial, ...] = ()
    changed: tuple[Change, ...] = ()  # the first 1,000
    changed_count: int = 0
    skipped: tuple[str, ...] = ()  # the input's kinds that do not affect admission
    rejected: tuple[RejectedObject, ...] = ()
    not_checked: tuple[str, ...] = ()  # what could still prevent a start, as noun phrases; empty if the check fails
    would_start: tuple[Ref, ...] = ()
    would_stop: tuple[EvictedJob, ...] = ()
    would_restart: tuple[EvictedJob, ...] = ()  # evicted, and admitted again
    preemption_loop: tuple[Ref, ...] = ()  # the jobs that would evict each other indefinitely
    timing_dependent: tuple[TimingDependentJob, ...] = ()
    new_findings: tuple[Finding, ...] = ()
    cleared_findings: tuple[Finding, ...] = ()
    quota_changes: tuple[QuotaChange, ...] = ()
    failures: tuple[str, ...] = ()  # why the check fails, one sentence each; counts include hidden jobs
    is_complete: bool = True  # False if a configuration change may start or stop more jobs than are listed
    uncertainties: tuple[str, ...] = ()  # why the effect of a configuration change is not known
    replay: ReplayResult | None = None  # only from `kueueui check --replay`

    @property
    def is_inconclusive(self) -> bool:
        return not self.is_complete or bool(self.uncertainties) or any(job.outlook == "unknown" for job in self.jobs)

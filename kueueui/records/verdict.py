"""The verdict, as the CLI and the REST API give it. docs/verdicts.md describes each field."""

from datetime import datetime
from typing import Literal

import msgspec

type State = Literal["blocked", "waiting", "running", "finished"]
type Who = Literal["submitter", "admin", "nobody"]
type WorkerState = Literal["blocked", "waiting", "running", "unknown"]
type Outcome = Literal["succeeded", "failed", "deleted", "unknown"]
type Stage = Literal["submitted", "workload", "queue", "quota", "checks", "pods", "running"]
MAX_OBJECTS = 20


class ResponseStruct(msgspec.Struct, frozen=True, gc=False):
    """A value whose JSON always has every field."""


class Ref(ResponseStruct, frozen=True):
    kind: str
    namespace: str | None
    name: str


class Action(ResponseStruct, frozen=True):
    """The console action that carries out a remedy, with what is known of its parameters."""

    name: str
    parameters: dict[str, str]


class Remedy(ResponseStruct, frozen=True):
    text: str
    command: str | None = None
    action: Action | None = None


class Cause(ResponseStruct, frozen=True):
    code: str
    message: str
    who: Who
    objects: tuple[Ref, ...] = ()
    remedies: tuple[Remedy, ...] = ()
    blocks: bool = True  # waiting does not clear the cause
    headline: str = ""  # the cause in one lower-case clause, naming no other job
    culprit: Ref | None = None  # jobs with one code and one culprit share a fix
    cluster: str | None = None  # the MultiKueue worker on which it holds; null for the job's own cluster


class Note(ResponseStruct, frozen=True):
    code: str
    message: str


class QuotaRow(ResponseStruct, frozen=True):
    flavor: str
    resource: str
    requested: float
    available: float
    maximum: float


class RuledOut(ResponseStruct, frozen=True):
    flavor: str
    reason: str


class KueueSays(ResponseStruct, frozen=True):
    type: str
    status: str
    reason: str
    message: str
    since: datetime | None


class StartEstimate(ResponseStruct, frozen=True):
    earliest: datetime
    likely: datetime
    latest: datetime


class WorkerVerdict(ResponseStruct, frozen=True):
    """A job's state on one MultiKueue worker that has taken it, or could."""

    cluster: str
    state: WorkerState
    nominated: bool  # the manager offers the job to this worker now
    causes: tuple[Cause, ...] = ()
    cluster_queue: str | None = None  # the worker's
    position: int | None = None
    start_estimate: StartEstimate | None = None


class Verdict(ResponseStruct, frozen=True, kw_only=True):
    kind: str
    namespace: str
    name: str
    workload: str | None
    state: State
    summary: str
    causes: tuple[Cause, ...]
    notes: tuple[Note, ...]
    position: int | None
    quota: tuple[QuotaRow, ...]
    preempts: tuple[Ref, ...] = ()  # the jobs that Kueue will stop for it, of those that the user may see
    start_estimate: StartEstimate | None = None
    estimate_basis: str | None = None  # what the estimate waits on, or why there is none
    uid: str
    who: Who
    stage: Stage  # the first stage that is not complete
    owner: str | None = None
    sweep: str | None = None
    local_queue: str | None
    cluster_queue: str | None
    priority: int | None
    priority_class: str | None
    requests: dict[str, float]
    flavors_ruled_out: tuple[RuledOut, ...]
    kueue_says: tuple[KueueSays, ...]
    created_at: datetime | None
    started_at: datetime | None
    finished_at: datetime | None
    outcome: Outcome | None = None  # null until the job ends
    evictions: int = 0
    lost_seconds: float = 0  # the length of the runs that ended in an eviction
    wait_seconds: float | None = None  # from its submission to its latest start, without the time that it ran
    deleted_at: datetime | None = None
    cluster: str | None = None  # the MultiKueue worker that has taken it
    workers: tuple[WorkerVerdict, ...] = ()


class Finding(ResponseStruct, frozen=True):
    """A fault in the cluster's setup, whether or not a job is blocked by it."""

    code: str
    message: str
    subject: Ref  # whoever may see its namespace may see the finding
    objects: tuple[Ref, ...] = ()
    remedies: tuple[Remedy, ...] = ()

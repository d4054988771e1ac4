"""SimulatedJob: the fields of a JobDiagnosis that the estimates use."""

from functools import lru_cache
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from kueueui.diagnosis.attribution import strip_run_suffix
from kueueui.diagnosis.queues.scale_ups import build_scale_up_entry
from kueueui.records.base import FlavorResourceQuantities, MilliQuantity, ResourceList, Timestamp, find_condition
from kueueui.records.cluster_config import PodsReadyPolicy
from kueueui.records.job_diagnosis import (
    JobDiagnosis,
    ReadinessDeadline,
    ResourceGroupRequest,
    TopologyUsage,
    WorkloadRequest,
)
from kueueui.records.snapshot import NOT_MIRRORED_OUTCOME, UNKNOWN_OUTCOME
from kueueui.scheduler.queue_order import QueueOrder, get_queue_order
from kueueui.scheduler.snapshot import Usage, WorkloadInfo
from kueueui.scheduler.usage_ledger import LocalQueueKey

type SimulatedPhase = Literal["pending", "reserved", "finished"]
# The defaults of waitForPodsReady.requeuingStrategy.
_BACKOFF_BASE_SECONDS = 60
_MAX_BACKOFF_SECONDS = 3600


class JobFamily(NamedTuple):
    """The key that groups jobs with similar expected run times."""

    namespace: str
    name_prefix: str
    image: str
    requests: ResourceList


class SimulatedJob(msgspec.Struct, frozen=True, gc=False):
    """One job in the estimates."""

    key: str
    phase: SimulatedPhase
    cluster_queue: str
    local_queue: str
    family: JobFamily
    priority: int
    queued_at: Timestamp | None  # None until the job has a Workload
    order: QueueOrder
    workload_request: WorkloadRequest | None
    usage: FlavorResourceQuantities
    reserved_at: Timestamp | None
    started_at: Timestamp | None
    ended_at: Timestamp | None
    retry_at: Timestamp | None
    time_limit: float | None
    long_running: bool  # a service or a blocked job, which is not expected to release its quota
    evicting: bool  # about to release its quota
    requeues: bool  # returns to the pending queue immediately after an eviction
    fits_now: bool  # waits only for Kueue's next scheduling cycle
    needs_estimate: bool
    pod_count: int
    topology_usage: TopologyUsage
    waits_for_nodes: bool  # free quota will not be enough to start it
    scale_up: SimulatedJob | None = None  # the pending growth of an elastic job
    startup_seconds: float | None = None  # from its quota reservation until its pods were ready
    readiness_deadline: ReadinessDeadline | None = None
    times_out: bool = False  # `time_limit` is its `readiness_deadline`, after which Kueue requeues it

    @property
    def never_ends(self) -> bool:
        return self.long_running and not (self.time_limit or self.evicting)

    @property
    def local_queue_key(self) -> LocalQueueKey:
        return self.family.namespace, self.local_queue


def is_blocked(diagnosis: JobDiagnosis) -> bool:
    return diagnosis.wait_reasons.head_blocked or any(cause.blocks for cause in diagnosis.causes)


def _waits_for_nodes(diagnosis: JobDiagnosis) -> bool:
    """Return whether the job cannot start now, and requires one domain: free quota will then not imply free nodes."""
    reasons, request = diagnosis.wait_reasons, diagnosis.workload_request
    if reasons.topology_full or not request or not (reasons.insufficient_quota or reasons.behind_head):
        return reasons.topology_full
    topologies = (group.placement.topology for group in request.groups if group.placement)
    return any(topology and (topology.required or topology.slice_level) for topology in topologies)


def can_be_estimated(diagnosis: JobDiagnosis) -> bool:
    """Return whether the job waits only for quota or nodes that other jobs hold, or for a requeue backoff."""
    reasons = diagnosis.wait_reasons
    return (
        diagnosis.phase in ("queued", "unqueued")
        and diagnosis.workload_request is not None
        and not (diagnosis.outcome or reasons.head_blocked or reasons.preempting or reasons.waiting_for_pods_ready)
        and not reasons.has_looping_head
        and (not diagnosis.causes or (diagnosis.retry_at is not None and not is_blocked(diagnosis)))
    )


def build_simulated_job(diagnosis: JobDiagnosis, deleted_at: Timestamp | None = None) -> SimulatedJob | None:
    """Convert `diagnosis`. Return None if the job neither competes for quota nor provides a run-time sample."""
    phase: SimulatedPhase
    needs_estimate = can_be_estimated(diagnosis)
    request, reasons = diagnosis.workload_request, diagnosis.wait_reasons
    reserved_at, ended_at = diagnosis.reserved_at or diagnosis.started_at, diagnosis.finished_at
    if diagnosis.phase == "reserved":
        phase = "reserved"
    elif diagnosis.phase == "finished":
        phase = "finished"
        if not (ended_at or diagnosis.evicting or diagnosis.outcome in (UNKNOWN_OUTCOME, NOT_MIRRORED_OUTCOME)):
            ended_at = deleted_at  # deleting a running job also releases its quota
        if not (ended_at and reserved_at) or diagnosis.long_running:
            return None
    elif needs_estimate or (
        diagnosis.phase == "queued" and request and request.feasible and not diagnosis.inadmissible
    ):
        phase = "pending"
    else:
        return None
    name_prefix = strip_run_suffix(diagnosis.controller or diagnosis.generate_name or diagnosis.name)
    must_wait = reasons.insufficient_quota or reasons.behind_head or diagnosis.causes
    is_stuck = phase == "reserved" and diagnosis.orphan and bool(diagnosis.outcome)  # its deletion does not complete
    is_last_run = diagnosis.outcome or diagnosis.is_deleted_by_eviction
    job = SimulatedJob(
        key=diagnosis.key,
        phase=phase,
        cluster_queue=diagnosis.cluster_queue,
        local_queue=diagnosis.local_queue,
        family=JobFamily(diagnosis.namespace, name_prefix, diagnosis.image, diagnosis.requests),
        priority=diagnosis.priority or 0,
        queued_at=diagnosis.queued_at,
        order=get_queue_order(diagnosis),
        workload_request=request,
        usage=diagnosis.usage,
        reserved_at=reserved_at,
        started_at=diagnosis.started_at,
        ended_at=ended_at,
        retry_at=diagnosis.retry_at,
        time_limit=diagnosis.time_limit,
        long_running=diagnosis.long_running or is_stuck or (bool(diagnosis.causes) and is_blocked(diagnosis)),
        evicting=phase == "reserved" and (diagnosis.evicting or bool(diagnosis.outcome)) and not is_stuck,
        requeues=not is_last_run and (not diagnosis.evicting or diagnosis.preempted_at is not None),
        fits_now=needs_estimate and not (must_wait or reasons.topology_full),
        needs_estimate=needs_estimate,
        pod_count=diagnosis.pod_count,
        topology_usage=diagnosis.topology_usage,
        waits_for_nodes=_waits_for_nodes(diagnosis),
        scale_up=_build_scale_up(diagnosis) if phase == "reserved" else None,
        startup_seconds=_measure_startup(diagnosis) if reserved_at else None,
        readiness_deadline=diagnosis.readiness_deadline,
    )
    return assume_readiness_timeout(job) if job.readiness_deadline and is_blocked(diagnosis) else job


def _measure_startup(diagnosis: JobDiagnosis) -> float | None:
    ready = find_condition(diagnosis.conditions, "PodsReady")
    if ready and ready.status and diagnosis.reserved_at:
        return max(0, ready.transitioned_at - diagnosis.reserved_at)
    return None


def assume_readiness_timeout(job: SimulatedJob) -> SimulatedJob:
    """Return `job` as if its pods never became ready, so that it holds its quota until its `readiness_deadline`."""
    if not (job.readiness_deadline and job.reserved_at):
        return job
    hold_seconds = job.readiness_deadline.evicts_at - job.reserved_at
    if job.time_limit and job.time_limit < hold_seconds:
        return replace(job, long_running=True)
    return replace(job, long_running=True, time_limit=hold_seconds, times_out=True)


def build_timed_out_job(job: SimulatedJob, policy: PodsReadyPolicy, now: Timestamp) -> SimulatedJob | None:
    """Return `job` as Kueue requeues it after its timeout at `now`, or None if it has no retries left."""
    requeue_count = job.readiness_deadline.requeue_count if job.readiness_deadline else 0
    if policy.retry_limit is not None and requeue_count >= policy.retry_limit:
        return None
    priority, queued_at, uid, key = job.order
    return replace(
        job,
        order=(priority, queued_at if policy.requeues_by_creation_time else now, uid, key),
        retry_at=now + min(_BACKOFF_BASE_SECONDS << min(requeue_count, 10), _MAX_BACKOFF_SECONDS),
        time_limit=policy.timeout_seconds,
        readiness_deadline=ReadinessDeadline(now, requeue_count + 1),
    )


def _build_scale_up(diagnosis: JobDiagnosis) -> SimulatedJob | None:
    entry = build_scale_up_entry(diagnosis)
    job = build_simulated_job(entry) if entry else None
    return job and replace(job, needs_estimate=False, fits_now=False)


def build_pending_info(job: SimulatedJob, request: WorkloadRequest) -> WorkloadInfo:
    _, queued_at, uid, _ = job.order
    return WorkloadInfo(
        job.key, uid, job.cluster_queue, job.priority, queued_at, request, local_queue=job.local_queue_key
    )


def build_admitted_info(job: SimulatedJob) -> WorkloadInfo:
    _, queued_at, uid, _ = job.order
    return WorkloadInfo(
        job.key,
        uid,
        job.cluster_queue,
        job.priority,
        queued_at,
        usage=Usage(job.usage, job.topology_usage),
        reserved_at=job.reserved_at or 0,
        evicted=job.evicting,
        local_queue=job.local_queue_key,
    )


def get_workload_request(job: SimulatedJob) -> WorkloadRequest:
    """Return the request of `job`. A job that has reserved quota is assumed to request the same flavors again."""
    return job.workload_request or build_request_from_usage(job.usage)


@lru_cache(maxsize=4096)
def build_request_from_usage(usage: FlavorResourceQuantities) -> WorkloadRequest:
    by_flavor: dict[str, list[tuple[str, MilliQuantity]]] = {}
    for (flavor, resource), amount in usage:
        by_flavor.setdefault(flavor, []).append((resource, amount))
    return WorkloadRequest(
        tuple(ResourceGroupRequest("", tuple(requests), (flavor,)) for flavor, requests in by_flavor.items())
    )

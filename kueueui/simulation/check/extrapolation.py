"""Provisional diagnoses, for a change that affects thousands of stored jobs of which a report shows few.

One job of each group is loaded and diagnosed. The others get the fields that queues read and that the report counts,
and are diagnosed only if they are rendered. Their messages are therefore never shown.
"""

from collections.abc import Callable, Hashable, Mapping
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from kueueui.diagnosis.rules.queue_resolution import resolve_queue
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.records.base import Timestamp
from kueueui.records.job_diagnosis import JobDiagnosis, WaitReasons
from kueueui.records.queue_state import QueueState
from kueueui.records.queues import ClusterQueue
from kueueui.scheduler.pod_requests import sum_usage_by_resource
from kueueui.scheduler.snapshot import Usage
from kueueui.simulation.estimates.simulated_jobs import build_request_from_usage

_NO_WAIT_REASONS = WaitReasons()


class Extrapolation(NamedTuple):
    get_group: Callable[[JobDiagnosis], Hashable | None]  # None for a job that must be diagnosed
    # Takes a job and the new diagnosis of its group's first job. Returns None if that is not the expected one.
    extrapolate_diagnosis: Callable[[JobDiagnosis, JobDiagnosis], JobDiagnosis | None]


def build_priority_extrapolation() -> Extrapolation:
    """For the jobs whose Workloads get a new value of their priority class."""

    def extrapolate_diagnosis(job: JobDiagnosis, sample: JobDiagnosis) -> JobDiagnosis | None:
        return replace(job, priority=sample.priority)

    return Extrapolation(attrgetter("priority_class"), extrapolate_diagnosis)


def build_eviction_extrapolation(store: ObjectStore, queue_states: Mapping[str, QueueState]) -> Extrapolation:
    """For the jobs that return to a ClusterQueue that has faults, which block them whatever they request.

    Each is assumed to request its former flavors, which can change only the secondary causes of the jobs behind it.
    """

    def get_group(job: JobDiagnosis) -> Hashable | None:
        state, resolution = queue_states.get(job.cluster_queue), resolve_queue(store, job.namespace, job.local_queue)
        returns_to_queue = resolution and resolution.local_queue.cluster_queue == job.cluster_queue
        if not (state and state.faults and resolution and returns_to_queue and resolution.causes == state.faults):
            return None
        return None if job.scale_up else (job.cluster_queue, job.kind, job.orphan)

    def extrapolate_diagnosis(job: JobDiagnosis, sample: JobDiagnosis) -> JobDiagnosis | None:
        faults = queue_states[job.cluster_queue].faults
        # A rule can replace a fault, as when the objects that it concerns could not be read.
        if not (sample.phase == "queued" and faults[0].blocks and faults[0] in sample.causes):
            return None
        return replace(
            job,
            phase="queued",
            causes=faults,
            conditions=(),
            workload_request=build_request_from_usage(job.usage),
            usage=(),
            topology_usage=(),
            reserved_at=None,
            started_at=None,
            orphan=False,
        )

    return Extrapolation(get_group, extrapolate_diagnosis)


def build_admission_extrapolation(
    store: ObjectStore, admissions: Mapping[str, tuple[Usage, Timestamp]]
) -> Extrapolation:
    """For the jobs that start without a cause or an admission check. `admissions` is by key."""

    def get_group(job: JobDiagnosis) -> Hashable | None:
        queue = store.get_object(ClusterQueue, job.cluster_queue)
        return None if job.causes or job.notes or not queue or queue.checks else job.kind

    def extrapolate_diagnosis(job: JobDiagnosis, sample: JobDiagnosis) -> JobDiagnosis | None:
        if sample.phase != "reserved" or any(cause.blocks for cause in sample.causes):
            return None
        usage, admitted_at = admissions[job.key]
        return replace(
            job,
            phase="reserved",
            causes=sample.causes,
            conditions=(),
            requests=sum_usage_by_resource(usage.quota),
            workload_request=None,
            usage=tuple(sorted(usage.quota)),
            topology_usage=usage.topology,
            wait_reasons=_NO_WAIT_REASONS,
            reserved_at=admitted_at,
            started_at=admitted_at,
            pods_ready=sample.pods_ready,
            orphan=sample.orphan,
            preempted_at=None,
            preemptor_uid="",
            preemptor=None,
        )

    return Extrapolation(get_group, extrapolate_diagnosis)

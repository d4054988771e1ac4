"""JobSet."""

from kueueui.cluster.integrations.base import Integration, JobObject, add_job_and_status_fields, build_job_kind
from kueueui.cluster.integrations.batch import JobTemplate, count_parallel_pods
from kueueui.cluster.normalize.metadata import RecordFields
from kueueui.cluster.normalize.pods import build_pod_set
from kueueui.cluster.schema.base import ApiStruct, Int32
from kueueui.records.jobs import Job
from kueueui.records.pods import PodSet


class ReplicatedJob(ApiStruct, frozen=True):
    name: str = ""
    replicas: Int32 = 1
    template: JobTemplate = JobTemplate()


class JobSetSpec(ApiStruct, frozen=True):
    replicated_jobs: tuple[ReplicatedJob, ...] = ()
    suspend: bool = False
    managed_by: str = ""


class JobSet(JobObject, frozen=True):
    spec: JobSetSpec = JobSetSpec()


def build_pod_sets(spec: JobSetSpec) -> tuple[PodSet, ...]:
    pod_sets = []
    for replicated_job in spec.replicated_jobs:
        job_spec = replicated_job.template.spec
        pod_count = replicated_job.replicas * count_parallel_pods(job_spec)
        pod_sets.append(build_pod_set(replicated_job.name.lower(), job_spec.template, pod_count))
    return tuple(pod_sets)


def normalize_job_set(job_set: JobSet, fields: RecordFields) -> Job:
    spec = job_set.spec
    return Job(
        **add_job_and_status_fields(job_set, fields),
        suspended=spec.suspend,
        managing_controller=spec.managed_by,
        pod_sets=build_pod_sets(spec),
    )


INTEGRATIONS: tuple[Integration, ...] = (
    Integration(build_job_kind("JobSet", "jobset.x-k8s.io", creates_jobs=True), JobSet, normalize_job_set),
)

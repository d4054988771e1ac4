"""Job and CronJob, of the API group batch."""

from kueueui.cluster.integrations.base import (
    Integration,
    JobObject,
    add_job_and_status_fields,
    add_job_fields,
    build_job_kind,
)
from kueueui.cluster.normalize.metadata import RecordFields, filter_kueue_annotations
from kueueui.cluster.normalize.pods import build_pod_set, parse_integer
from kueueui.cluster.schema.base import ApiObject, ApiStruct, Int32, Int64, TemplateMeta
from kueueui.cluster.schema.pods import PodTemplate
from kueueui.records.base import KUEUE_PREFIX, QUEUE_LABEL
from kueueui.records.jobs import Job
from kueueui.records.pods import PodSet

_MIN_PARALLELISM_ANNOTATION = KUEUE_PREFIX + "job-min-parallelism"


class JobSpec(ApiStruct, frozen=True):
    template: PodTemplate = PodTemplate()
    parallelism: Int32 = 1
    completions: Int32 | None = None
    suspend: bool = False
    active_deadline_seconds: Int64 | None = None
    managed_by: str = ""
    backoff_limit: Int32 | None = None
    pod_replacement_policy: str = ""


class BatchJob(JobObject, frozen=True):
    spec: JobSpec = JobSpec()


class JobTemplate(ApiStruct, frozen=True):
    metadata: TemplateMeta = TemplateMeta()
    spec: JobSpec = JobSpec()


class CronJobSpec(ApiStruct, frozen=True):
    job_template: JobTemplate = JobTemplate()
    suspend: bool = False


class CronJob(ApiObject, frozen=True):
    spec: CronJobSpec = CronJobSpec()


def count_parallel_pods(spec: JobSpec) -> int:
    return spec.parallelism if spec.completions is None else min(spec.parallelism, spec.completions)


def build_pod_sets(spec: JobSpec, annotations: dict[str, str]) -> tuple[PodSet]:
    min_count = parse_integer(annotations.get(_MIN_PARALLELISM_ANNOTATION)) if annotations else None
    return (build_pod_set("main", spec.template, count_parallel_pods(spec), min_count),)


def normalize_job(job: BatchJob, fields: RecordFields) -> Job:
    spec, metadata = job.spec, job.metadata
    add_job_and_status_fields(job, fields)
    if not metadata.labels:  # the API server defaults a Job's labels to those of its pod template
        fields["labels"] = spec.template.metadata.labels
    return Job(
        **fields,
        suspended=spec.suspend,
        pod_sets=build_pod_sets(spec, metadata.annotations),
        completions=spec.completions,
        awaits_pod_termination=spec.pod_replacement_policy == "Failed",
        fails_with_first_pod=spec.backoff_limit == 0,
        managing_controller=spec.managed_by,
        deadline_seconds=spec.active_deadline_seconds,
    )


def normalize_cron_job(cron_job: CronJob, fields: RecordFields) -> Job:
    """The record has the labels, annotations and pod sets of the Jobs that `cron_job` creates."""
    spec, metadata = cron_job.spec.job_template.spec, cron_job.spec.job_template.metadata
    add_job_fields(cron_job, fields)
    fields["labels"] = metadata.labels or spec.template.metadata.labels
    fields["annotations"] = filter_kueue_annotations(metadata.annotations)
    return Job(
        **fields,
        suspended=cron_job.spec.suspend,
        completions=spec.completions,
        managing_controller=spec.managed_by,
        uninherited_queue="" if QUEUE_LABEL in fields["labels"] else cron_job.metadata.labels.get(QUEUE_LABEL, ""),
        pod_sets=build_pod_sets(spec, metadata.annotations),
        deadline_seconds=spec.active_deadline_seconds,
    )


JOB: Integration = Integration(build_job_kind("Job", "batch"), BatchJob, normalize_job)
CRON_JOB: Integration = Integration(
    build_job_kind("CronJob", "batch", framework="", short_names=("cj",), queued_unit="Job"),
    CronJob,
    normalize_cron_job,
)

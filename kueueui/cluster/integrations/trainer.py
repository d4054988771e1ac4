"""Kubeflow Trainer's TrainJob. Its pod sets depend on a runtime, so `diagnosis.train_jobs` derives them."""

from collections.abc import Iterator

from kueueui.cluster.integrations.base import Integration, JobObject, add_job_and_status_fields, build_job_kind
from kueueui.cluster.normalize.metadata import RecordFields
from kueueui.cluster.normalize.pods import build_pod_set
from kueueui.cluster.normalize.quantities import convert_quantities
from kueueui.cluster.schema.base import ApiStruct, Int32, Int64, LocalObjectReference
from kueueui.cluster.schema.pods import PodSpec, PodTemplate, ResourceRequirements
from kueueui.cluster.schema.training import TrainingRuntimeSpec
from kueueui.records.jobs import Job
from kueueui.records.pods import PodSet
from kueueui.records.training import TrainingOverrides


class RuntimeRef(ApiStruct, frozen=True):
    name: str = ""
    kind: str = "ClusterTrainingRuntime"


class Trainer(ApiStruct, frozen=True):
    num_nodes: Int32 | None = None
    resources_per_node: ResourceRequirements = ResourceRequirements()


class RuntimePatch(ApiStruct, frozen=True):
    training_runtime_spec: TrainingRuntimeSpec = TrainingRuntimeSpec()


class PodTemplateOverride(PodTemplate, frozen=True):
    target_jobs: tuple[LocalObjectReference, ...] = ()


class PodSpecOverride(PodSpec, frozen=True):
    target_jobs: tuple[LocalObjectReference, ...] = ()


class TrainJobSpec(ApiStruct, frozen=True):
    runtime_ref: RuntimeRef = RuntimeRef()
    trainer: Trainer = Trainer()
    runtime_patches: tuple[RuntimePatch, ...] = ()  # from Trainer 2.2
    pod_template_overrides: tuple[PodTemplateOverride, ...] = ()  # Trainer 2.1
    pod_spec_overrides: tuple[PodSpecOverride, ...] = ()  # Trainer 2.0
    active_deadline_seconds: Int64 | None = None
    suspend: bool = False
    managed_by: str = ""


class TrainJob(JobObject, frozen=True):
    spec: TrainJobSpec = TrainJobSpec()


def _iter_patches(spec: TrainJobSpec) -> Iterator[PodSet]:
    for pod_spec in spec.pod_spec_overrides:
        yield from (build_pod_set(job.name, PodTemplate(spec=pod_spec)) for job in pod_spec.target_jobs)
    for template in spec.pod_template_overrides:
        yield from (build_pod_set(job.name, template) for job in template.target_jobs)
    for patch in spec.runtime_patches:
        jobs = patch.training_runtime_spec.template.spec.replicated_jobs
        yield from (build_pod_set(job.name, job.template.spec.template) for job in jobs)


def normalize_train_job(job: TrainJob, fields: RecordFields) -> Job:
    spec, resources = job.spec, job.spec.trainer.resources_per_node
    overrides = TrainingOverrides(
        runtime_kind=spec.runtime_ref.kind,
        runtime_name=spec.runtime_ref.name,
        node_count=spec.trainer.num_nodes,
        requests=convert_quantities(resources.requests),
        limits=convert_quantities(resources.limits),
        patches=tuple(_iter_patches(spec)),
    )
    return Job(
        **add_job_and_status_fields(job, fields),
        suspended=spec.suspend,
        managing_controller=spec.managed_by,
        deadline_seconds=spec.active_deadline_seconds,
        training=overrides,
    )


INTEGRATIONS: tuple[Integration, ...] = (
    Integration(build_job_kind("TrainJob", "trainer.kubeflow.org", creates_jobs=True), TrainJob, normalize_train_job),
)

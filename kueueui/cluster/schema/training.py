"""Schemas of Kubeflow Trainer's TrainingRuntime and ClusterTrainingRuntime."""

from kueueui.cluster.schema.base import ApiObject, ApiStruct, Int32, TemplateMeta
from kueueui.cluster.schema.pods import PodTemplate


class JobSpec(ApiStruct, frozen=True):
    parallelism: Int32 = 1
    template: PodTemplate = PodTemplate()


class JobTemplate(ApiStruct, frozen=True):
    metadata: TemplateMeta = TemplateMeta()
    spec: JobSpec = JobSpec()


class ReplicatedJob(ApiStruct, frozen=True):
    name: str = ""
    replicas: Int32 = 1
    template: JobTemplate = JobTemplate()


class JobSetSpec(ApiStruct, frozen=True):
    replicated_jobs: tuple[ReplicatedJob, ...] = ()


class JobSetTemplate(ApiStruct, frozen=True):
    spec: JobSetSpec = JobSetSpec()


class MpiPolicy(ApiStruct, frozen=True):
    run_launcher_as_node: bool = False


class MlPolicy(ApiStruct, frozen=True):
    num_nodes: Int32 = 1
    mpi: MpiPolicy | None = None


class TrainingRuntimeSpec(ApiStruct, frozen=True):
    ml_policy: MlPolicy | None = None
    template: JobSetTemplate = JobSetTemplate()


class TrainingRuntime(ApiObject, frozen=True):
    spec: TrainingRuntimeSpec = TrainingRuntimeSpec()

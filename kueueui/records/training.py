"""Kubeflow Trainer's runtimes, and what a TrainJob overrides in them."""

from kueueui.records.base import FrozenStruct, Record, ResourceList
from kueueui.records.pods import PodSet

TRAINER_STEP = "trainer"


class RuntimeJob(FrozenStruct, frozen=True):
    """One of the replicatedJobs of a runtime's JobSet."""

    pod_set: PodSet  # of one Job
    replicas: int = 1
    step: str = ""  # the label trainer.kubeflow.org/trainjob-ancestor-step


class TrainingRuntime(Record, frozen=True, kw_only=True):
    """A TrainingRuntime or a ClusterTrainingRuntime, as `kind` says."""

    jobs: tuple[RuntimeJob, ...] = ()
    uses_mpi: bool = False
    runs_launcher_as_node: bool = False


class TrainingOverrides(FrozenStruct, frozen=True):
    runtime_kind: str
    runtime_name: str
    node_count: int | None = None
    requests: ResourceList = ()  # of resourcesPerNode
    limits: ResourceList = ()
    patches: tuple[PodSet, ...] = ()  # in order; each has the name of a runtime's job, and only the fields that it sets

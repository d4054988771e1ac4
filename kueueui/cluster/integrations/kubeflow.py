"""Kubeflow's training jobs: MPIJob, PyTorchJob, TFJob, XGBoostJob, PaddleJob and JAXJob."""

from kueueui.cluster.integrations.base import (
    Integration,
    JobObject,
    ReplicaSpec,
    add_job_and_status_fields,
    build_job_kind,
)
from kueueui.cluster.normalize.metadata import RecordFields
from kueueui.cluster.normalize.pods import build_pod_set
from kueueui.cluster.schema.base import ApiStruct, Int64
from kueueui.records.jobs import Job
from kueueui.records.pods import PodSet

# Kind name -> (the KubeflowSpec field with its replica specs, the replica types that Kueue counts, in Kueue's order).
_REPLICA_TYPES = {
    "MPIJob": ("mpi_replica_specs", ("Launcher", "Worker")),
    "PyTorchJob": ("pytorch_replica_specs", ("Master", "Worker")),
    "TFJob": ("tf_replica_specs", ("Chief", "Master", "PS", "Worker", "Evaluator")),
    "XGBoostJob": ("xgb_replica_specs", ("Master", "Worker")),
    "PaddleJob": ("paddle_replica_specs", ("Master", "Worker")),
    "JAXJob": ("jax_replica_specs", ("Worker",)),
}


class SchedulingPolicy(ApiStruct, frozen=True):
    priority_class: str = ""


class RunPolicy(ApiStruct, frozen=True):
    suspend: bool = False
    active_deadline_seconds: Int64 | None = None
    scheduling_policy: SchedulingPolicy = SchedulingPolicy()
    managed_by: str = ""


class KubeflowSpec(ApiStruct, frozen=True):
    run_policy: RunPolicy = RunPolicy()
    mpi_replica_specs: dict[str, ReplicaSpec] = {}
    pytorch_replica_specs: dict[str, ReplicaSpec] = {}
    tf_replica_specs: dict[str, ReplicaSpec] = {}
    xgb_replica_specs: dict[str, ReplicaSpec] = {}
    paddle_replica_specs: dict[str, ReplicaSpec] = {}
    jax_replica_specs: dict[str, ReplicaSpec] = {}


class KubeflowJob(JobObject, frozen=True):
    spec: KubeflowSpec = KubeflowSpec()


def build_pod_sets(kind_name: str, spec: KubeflowSpec) -> tuple[PodSet, ...]:
    field_name, replica_types = _REPLICA_TYPES[kind_name]
    replica_specs: dict[str, ReplicaSpec] = getattr(spec, field_name)
    return tuple(
        build_pod_set(replica_type.lower(), replica_spec.template, replica_spec.replicas)
        for replica_type in replica_types
        if (replica_spec := replica_specs.get(replica_type))
    )


def normalize_kubeflow_job(job: KubeflowJob, fields: RecordFields) -> Job:
    run_policy = job.spec.run_policy
    return Job(
        **add_job_and_status_fields(job, fields),
        suspended=run_policy.suspend,
        managing_controller=run_policy.managed_by,
        pod_sets=build_pod_sets(fields["kind"], job.spec),
        scheduling_class=run_policy.scheduling_policy.priority_class,
        deadline_seconds=run_policy.active_deadline_seconds,
    )


INTEGRATIONS: tuple[Integration, ...] = tuple(
    # An MPIJob runs its launcher as a batch Job.
    Integration(
        build_job_kind(name, "kubeflow.org", creates_jobs=name == "MPIJob"), KubeflowJob, normalize_kubeflow_job
    )
    for name in _REPLICA_TYPES
)

"""Converts Kubeflow Trainer's runtimes to records."""

from kueueui.cluster.normalize.metadata import RecordFields
from kueueui.cluster.normalize.pods import build_pod_set
from kueueui.cluster.schema import training as schema
from kueueui.records.training import TRAINER_STEP, RuntimeJob, TrainingRuntime

_STEP_LABEL = "trainer.kubeflow.org/trainjob-ancestor-step"
# Trainer runs one Job for each of these steps, whatever its replicas.
_SINGLE_JOB_STEPS = (TRAINER_STEP, "dataset-initializer", "model-initializer")


def normalize_training_runtime(runtime: schema.TrainingRuntime, fields: RecordFields) -> TrainingRuntime:
    policy, jobs = runtime.spec.ml_policy, []
    for job in runtime.spec.template.spec.replicated_jobs:
        step, spec = job.template.metadata.labels.get(_STEP_LABEL, ""), job.template.spec
        pod_count = policy.num_nodes if policy and step == TRAINER_STEP else spec.parallelism
        pod_set = build_pod_set(job.name, spec.template, max(pod_count, 1))
        jobs.append(RuntimeJob(pod_set, 1 if step in _SINGLE_JOB_STEPS else job.replicas, step))
    mpi = policy.mpi if policy else None
    return TrainingRuntime(
        **fields,
        jobs=tuple(jobs),
        uses_mpi=mpi is not None,
        runs_launcher_as_node=bool(mpi and mpi.run_launcher_as_node),
    )

"""Derives a TrainJob's pod sets from its runtime and its overrides, as Kubeflow Trainer does for Kueue."""

from msgspec.structs import replace

from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.records.pods import PodSet
from kueueui.records.training import TRAINER_STEP, RuntimeJob, TrainingOverrides, TrainingRuntime

_NODE = "node"  # the name of the trainer's container, and of an MPI runtime's job of workers


def find_runtime(store: ObjectStore, namespace: str, overrides: TrainingOverrides) -> TrainingRuntime | None:
    kind = overrides.runtime_kind
    return store.get_object(
        TrainingRuntime, overrides.runtime_name, namespace if kind == "TrainingRuntime" else "", kind
    )


@memoize_rule
def build_train_job_pod_sets(store: ObjectStore, namespace: str, overrides: TrainingOverrides) -> tuple[PodSet, ...]:
    """Return no pod sets if the runtime is not among the records."""
    runtime = find_runtime(store, namespace, overrides)
    return tuple(_build_pod_set(runtime, job, overrides) for job in runtime.jobs) if runtime else ()


def _build_pod_set(runtime: TrainingRuntime, job: RuntimeJob, overrides: TrainingOverrides) -> PodSet:
    pod_set = job.pod_set
    for patch in overrides.patches:
        if patch.name == pod_set.name:
            pod_set = _apply_patch(pod_set, patch)
    is_trainer, is_mpi_node = job.step == TRAINER_STEP, runtime.uses_mpi and pod_set.name == _NODE
    pod_count, spec = pod_set.count, pod_set.spec
    if overrides.node_count is not None and (is_mpi_node if runtime.uses_mpi else is_trainer):
        pod_count = max(overrides.node_count - 1, 1) if runtime.runs_launcher_as_node else overrides.node_count
    if (overrides.requests or overrides.limits) and (is_trainer or (is_mpi_node and runtime.runs_launcher_as_node)):
        containers = (
            replace(container, requests=overrides.requests, limits=overrides.limits)
            if container.name == _NODE
            else container
            for container in spec.containers
        )
        spec = replace(spec, containers=tuple(containers))
    return replace(pod_set, name=pod_set.name.lower(), spec=spec, count=job.replicas * pod_count)


def _apply_patch(pod_set: PodSet, patch: PodSet) -> PodSet:
    """Apply a strategic merge patch: mappings and gates are merged, and other lists are replaced."""
    spec = replace(
        pod_set.spec,
        node_selector=tuple(sorted(dict(pod_set.spec.node_selector + patch.spec.node_selector).items())),
        node_affinity=patch.spec.node_affinity or pod_set.spec.node_affinity,
        tolerations=patch.spec.tolerations or pod_set.spec.tolerations,
        gates=tuple(dict.fromkeys(patch.spec.gates + pod_set.spec.gates)),
    )
    return replace(
        pod_set,
        spec=spec,
        topology=patch.topology or pod_set.topology,
        labels=tuple(sorted(dict(pod_set.labels + patch.labels).items())),
        annotations=tuple(sorted(dict(pod_set.annotations + patch.annotations).items())),
    )

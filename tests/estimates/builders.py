"""Builders for pending, running and finished Workloads. Ages are in seconds before NOW."""

from kueueui.simulation.estimates.estimator import Estimator
from tests.builders import (
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_engine,
    build_pod_set,
    build_resource_group,
    build_workload,
)


def build_gpu_queue(gpu_count, name="pool", **spec):
    return build_cluster_queue(name, build_resource_group(standard={"gpu": gpu_count}), **spec)


def build_pending_workload(name, gpu=8, age=5, **fields):
    return build_workload(name, build_pod_set(gpu=gpu), age=age, **fields)


def build_running_workload(
    name, admitted_age, gpu=8, queue="pool", queued_age=None, finished_age=None, spec=None, **metadata
):
    conditions = [
        build_condition(condition_type, age=admitted_age)
        for condition_type in ("QuotaReserved", "Admitted", "PodsReady")
    ]
    if finished_age is not None:
        conditions.append(build_condition("Finished", reason="Succeeded", age=finished_age))
    workload = build_admitted_workload(
        name, queue, spec=spec, meta={"age": queued_age or admitted_age, **metadata}, gpu=gpu
    )
    workload["status"]["conditions"] = conditions
    return workload


def build_finished_workloads(name_prefix, durations, admitted_age=1_000_000, **fields):
    """Return one Workload per duration. The default `admitted_age` makes the observed arrival rate negligible."""
    return [
        build_running_workload(f"{name_prefix}-{index}", admitted_age, finished_age=admitted_age - duration, **fields)
        for index, duration in enumerate(durations)
    ]


def estimate_objects(*objects, **coverage):
    """Return verdicts with estimates by job name. The ClusterQueue has 8 GPUs unless `objects` replace it."""
    engine = build_engine(build_gpu_queue(8), *objects, **coverage)
    estimator = Estimator(engine)
    return {
        diagnosis.name: estimator.attach_estimate(diagnosis, verdict)
        for diagnosis, verdict in engine.iter_diagnoses_with_verdicts()
    }


def get_wait_seconds(verdict):
    """Return the seconds from NOW to the earliest, likely and latest start in `verdict`."""
    estimate = verdict.start_estimate
    assert estimate, verdict.estimate_basis
    return [time.timestamp() - NOW for time in (estimate.earliest, estimate.likely, estimate.latest)]

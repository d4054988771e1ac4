"""Finds changes that would start a pending job sooner: fewer GPUs, another flavor, or another LocalQueue."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import filterfalse, islice
from typing import NamedTuple

from msgspec.structs import replace

from kueueui.diagnosis.engine import Engine
from kueueui.diagnosis.feasibility import WorkloadShape, check_feasibility, has_node_providing_check
from kueueui.diagnosis.multikueue.dispatchability import check_dispatchability
from kueueui.diagnosis.rules.queue_resolution import resolve_queue
from kueueui.formatting import format_count, is_gpu
from kueueui.records.base import ResourceList
from kueueui.records.estimate import Forecast, Sooner
from kueueui.records.job_diagnosis import JobDiagnosis, ResourceGroupRequest, WaitReasons, WorkloadRequest
from kueueui.records.queues import ClusterQueue, LocalQueue
from kueueui.scheduler.flavor_assigner import Mode, get_final_assignment
from kueueui.scheduler.snapshot import Snapshot
from kueueui.simulation.check.node_matching import exceeds_flavor_nodes
from kueueui.simulation.estimates.cohort_state import ClusterModel
from kueueui.simulation.estimates.forecast import STEPS_PER_TREE, compute_forecasts
from kueueui.simulation.estimates.messages import build_start_estimate
from kueueui.simulation.estimates.simulated_jobs import (
    SimulatedJob,
    build_pending_info,
    build_simulated_job,
    get_workload_request,
)

MAX_VARIANTS_PER_KIND = 3
MAX_WAIT_RATIO = 0.8  # a variant is reported only if its wait is below this fraction of the current wait
_STEP_BUDGET = STEPS_PER_TREE // 4
_MAX_SIMULATIONS = 60


class JobVariant(NamedTuple):
    text: str  # describes the change to the user
    cluster_queue: str
    workload_request: WorkloadRequest


def _iter_queue_variants(engine: Engine, diagnosis: JobDiagnosis) -> Iterator[JobVariant]:
    """Yield a variant for each other ClusterQueue that could admit the job through a LocalQueue of its namespace.

    `engine` needs no namespaced objects other than those of the job's namespace.
    """
    if diagnosis.key not in engine.diagnoses:
        return
    store, namespace = engine.store, diagnosis.namespace
    target = engine.get_target(diagnosis.key)
    visited_queues = {diagnosis.cluster_queue}
    for local_queue in store.list_objects(LocalQueue, namespace):
        resolution = resolve_queue(store, namespace, local_queue.name)
        if not (resolution and resolution.cluster_queue) or resolution.causes:
            continue
        queue_name = resolution.cluster_queue.name
        if queue_name in visited_queues or (target and check_dispatchability(store, target, resolution.cluster_queue)):
            continue
        visited_queues.add(queue_name)
        shape = WorkloadShape(namespace, engine.get_pod_sets(diagnosis.key))
        feasibility = check_feasibility(store, queue_name, shape)
        if feasibility.workload_request and not feasibility.causes:
            yield JobVariant(f'In the queue "{local_queue.name}"', queue_name, feasibility.workload_request)


def _count_gpus(request: WorkloadRequest) -> int:
    return sum(amount for group in request.groups for resource, amount in group.requests if is_gpu(resource)) // 1000


def _halve_gpu_requests(requests: ResourceList) -> ResourceList:
    """Halve each request for two or more GPUs, rounding down to whole GPUs."""
    return tuple(
        (resource, amount // 2000 * 1000 if is_gpu(resource) and amount >= 2000 else amount)
        for resource, amount in requests
    )


def _halve_gpus(group: ResourceGroupRequest) -> ResourceGroupRequest:
    requests, placement = _halve_gpu_requests(group.requests), group.placement
    if placement and requests != group.requests:
        if placement.count > 1:
            placement = replace(placement, count=math.ceil(placement.count / 2))
        else:
            spec = replace(placement.spec, requests=_halve_gpu_requests(placement.spec.requests))
            placement = replace(placement, spec=spec)
    return replace(group, requests=requests, placement=placement)


def _iter_gpu_variants(queue_name: str, request: WorkloadRequest) -> Iterator[JobVariant]:
    """Yield variants with half of the GPUs in `request`, then a quarter, and so on."""
    original_count = previous_count = _count_gpus(request)
    while True:
        request = WorkloadRequest(tuple(map(_halve_gpus, request.groups)))
        gpu_count = _count_gpus(request)
        if gpu_count == previous_count:
            return
        yield JobVariant(f"With {format_count(gpu_count, 'GPU')} instead of {original_count:,}", queue_name, request)
        previous_count = gpu_count


def _iter_flavor_variants(queue: ClusterQueue, request: WorkloadRequest) -> Iterator[JobVariant]:
    """Yield a variant for each flavor in `request.ruled_out`, with that flavor made eligible."""
    flavor_sets = [{quotas.flavor for quotas in group.flavors} for group in queue.groups]
    for flavor in dict.fromkeys(exclusion.flavor for exclusion in request.ruled_out):
        group_flavors = next((names for names in flavor_sets if flavor in names), set())
        groups = tuple(
            replace(group, flavors=(*group.flavors, flavor)) if group_flavors.intersection(group.flavors) else group
            for group in request.groups
        )
        yield JobVariant(f'If it could use the flavor "{flavor}"', queue.name, WorkloadRequest(groups))


def _exceeds_new_nodes(engine: Engine, diagnosis: JobDiagnosis, variant: JobVariant) -> bool:
    """Return whether `variant` adds a flavor whose nodes are too small for a pod. Kueue would admit it regardless."""
    store, request = engine.store, diagnosis.workload_request
    queue = store.get_object(ClusterQueue, variant.cluster_queue)
    if not (queue and request) or diagnosis.key not in engine.diagnoses or has_node_providing_check(store, queue):
        return False
    present_flavors = {(group.pod_set, flavor) for group in request.groups for flavor in group.flavors}
    specs = {pod_set.name: pod_set.spec for pod_set in engine.get_pod_sets(diagnosis.key)}
    return any(
        exceeds_flavor_nodes(store, diagnosis.namespace, specs[group.pod_set], flavor)
        for group in variant.workload_request.groups
        for flavor in group.flavors
        if group.pod_set in specs and (group.pod_set, flavor) not in present_flavors
    )


def find_alternatives(
    engine: Engine,
    cluster: ClusterModel,
    diagnosis: JobDiagnosis,
    get_current_forecast: Callable[[], Forecast | None],
    pause: Callable[[], None],
) -> tuple[Sooner, ...]:
    """Return the GPU, flavor and queue variants that shorten the job's wait, earliest start first.

    `get_current_forecast` returns the result of `forecast_job` for the unchanged job. `pause` is called frequently, and
    may raise to abort the search.
    """
    job, request = build_simulated_job(diagnosis), diagnosis.workload_request
    queue_state = cluster.shared_state.queues.get(diagnosis.cluster_queue)
    if not (job and queue_state and request) or job.fits_now:
        return ()

    def get_wait_seconds(forecast: Forecast | None) -> float:
        estimate = forecast and build_start_estimate(forecast, cluster.now)
        return estimate.likely.timestamp() - cluster.now if estimate else math.inf

    gpu_variants = _iter_gpu_variants(diagnosis.cluster_queue, request)
    flavor_variants = _iter_flavor_variants(queue_state.queue, request)
    alternatives = []
    for variants in (gpu_variants, flavor_variants, _iter_queue_variants(engine, diagnosis)):
        baseline = None
        for variant in islice(
            filterfalse(partial(_exceeds_new_nodes, engine, diagnosis), variants), MAX_VARIANTS_PER_KIND
        ):
            forecast = _forecast_variant(cluster, diagnosis, variant, pause)
            if not (forecast and (estimate := build_start_estimate(forecast, cluster.now))):
                continue
            if get_wait_seconds(forecast) < MAX_WAIT_RATIO * get_wait_seconds(baseline or get_current_forecast()):
                alternatives.append(Sooner(variant.text, estimate))
                if variants is gpu_variants:  # each further halving must improve on the previous one
                    baseline = forecast
    return tuple(sorted(alternatives, key=lambda alternative: alternative.estimate.likely))


def _forecast_variant(
    cluster: ClusterModel, diagnosis: JobDiagnosis, variant: JobVariant, pause: Callable[[], None]
) -> Forecast | None:
    """Estimate the start of the job if resubmitted as `variant`, which queues it behind jobs of equal priority."""
    if variant.cluster_queue not in cluster.shared_state.queues:
        return None
    resubmitted = replace(
        diagnosis,
        cluster_queue=variant.cluster_queue,
        workload_request=variant.workload_request,
        queued_at=None,
        retry_at=None,
        causes=(),
        wait_reasons=WaitReasons(insufficient_quota=True),
    )
    job = build_simulated_job(resubmitted)
    return forecast_job(cluster, job, pause) if job else None


def forecast_job(cluster: ClusterModel, job: SimulatedJob, pause: Callable[[], None]) -> Forecast | None:
    """Estimate the start of `job` alone. It replaces any job in `cluster` that has the same key."""
    queue_state = cluster.shared_state.queues[job.cluster_queue]
    cohort = cluster.build_model_with_job(job)
    jobs_ahead = (other for other in cohort.pending_queues.get(job.cluster_queue, ()) if other.order < job.order)
    if job.queued_at is None and not any(other.fits_now or queue_state.queue.strict_fifo for other in jobs_ahead):
        snapshot = Snapshot(cohort.tree, (), cohort.config, cohort.nodes.current if cohort.nodes else None)
        assignment = get_final_assignment(snapshot, build_pending_info(job, get_workload_request(job)))
        if job.fits_now != (assignment.mode == Mode.FIT):
            job = replace(job, fits_now=not job.fits_now)
            cohort = cluster.build_model_with_job(job)
    return compute_forecasts(cohort, _STEP_BUDGET, _MAX_SIMULATIONS, pause, target=job).get(job.key)

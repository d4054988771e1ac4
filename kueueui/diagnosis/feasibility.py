"""Computes a job's WorkloadRequest, and the causes that prevent its admission even in an idle cohort.

The result depends only on the ClusterQueue and the WorkloadShape, so jobs with equal shapes share it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kueueui.diagnosis.idle_fit import fits_max_quota
from kueueui.diagnosis.rules import max_quota, topology
from kueueui.diagnosis.rules.device_supply import find_device_shortage
from kueueui.diagnosis.rules.devices import (
    build_overlooked_resource_note,
    compute_device_charge,
    get_extended_resource_classes,
)
from kueueui.diagnosis.rules.flavors import (
    FlavorRejection,
    NodeConstraints,
    apply_fixes,
    build_rejection_causes,
    check_topology_flavors,
    find_eligible_flavors,
)
from kueueui.diagnosis.rules.limit_ranges import check_limit_ranges, check_requests_within_limits
from kueueui.diagnosis.rules.max_quota import PodSetResources
from kueueui.diagnosis.rules.queue_resolution import is_topology_enabled
from kueueui.diagnosis.rules.resource_quotas import check_resource_quotas
from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.formatting import format_amount, format_resource_amount
from kueueui.records.base import ResourceList
from kueueui.records.cluster_config import LimitRange, RuntimeClass
from kueueui.records.job_diagnosis import PodPlacement, ResourceGroupRequest, WorkloadRequest
from kueueui.records.multikueue import MULTIKUEUE_CONTROLLER
from kueueui.records.pods import PodSet, PodSpec
from kueueui.records.queues import PROVISIONING_CONTROLLER, AdmissionCheck, ClusterQueue, ResourceFlavor, ResourceGroup
from kueueui.records.verdict import Cause, Note, RuledOut
from kueueui.scheduler.pod_requests import (
    apply_defaults,
    compute_pod_requests,
    compute_quota_requests,
    intern_resources,
    replace_requests,
    sum_resources,
)
from kueueui.scheduler.quota_bounds import find_shortfalls
from kueueui.scheduler.releases import Feature


class WorkloadShape(NamedTuple):
    """The fields of a job that determine its feasibility."""

    namespace: str
    pod_sets: tuple[PodSet, ...]
    reclaimable: tuple[tuple[str, int], ...] = ()  # pod counts, by pod set
    # Totals by pod set from the Workload's status, which override computed requests that may be incomplete.
    reported_requests: tuple[tuple[str, ResourceList], ...] = ()


class Feasibility(NamedTuple):
    """The result of `check_feasibility`."""

    requests: ResourceList
    workload_request: WorkloadRequest | None
    causes: tuple[Cause, ...]
    notes: tuple[Note, ...] = ()


@memoize_rule
def list_limit_ranges(store: ObjectStore, namespace: str) -> list[LimitRange]:
    return store.list_objects(LimitRange, namespace)


def get_effective_spec(store: ObjectStore, namespace: str, spec: PodSpec) -> PodSpec:
    """Return `spec` as Kueue evaluates it: with LimitRange defaults and RuntimeClass overhead applied."""
    runtime_class = store.get_object(RuntimeClass, spec.runtime_class) if spec.runtime_class else None
    return apply_defaults(spec, list_limit_ranges(store, namespace), runtime_class.overhead if runtime_class else ())


def get_created_pod_spec(store: ObjectStore, namespace: str, spec: PodSpec) -> PodSpec:
    """Return `spec` as the API server defaults it.

    Unlike Kueue, the API server prefers a container's own limit to a LimitRange's default request.
    """
    spec = replace_requests(spec, lambda container: container.limits + container.requests)
    return get_effective_spec(store, namespace, spec)


def _compute_pod_set_resources(
    store: ObjectStore, shape: WorkloadShape, use_min_count: bool = False
) -> list[PodSetResources]:
    reclaimable_counts, reported_requests = dict(shape.reclaimable), dict(shape.reported_requests)
    results = []
    for pod_set in shape.pod_sets:
        spec = get_effective_spec(store, shape.namespace, pod_set.spec)
        pod_count = max(0, pod_set.count - reclaimable_counts.get(pod_set.name, 0))
        pod_level = not (spec.requests or spec.limits) or store.has_feature(Feature.POD_LEVEL_RESOURCES)
        per_pod = compute_quota_requests(compute_pod_requests(spec, pod_level), store.config)
        per_pod = compute_device_charge(store, shape.namespace, spec, shape.pod_sets).apply_to(per_pod)
        if pod_set.name in reported_requests and pod_count:
            per_pod = tuple((resource, quantity // pod_count) for resource, quantity in reported_requests[pod_set.name])
        if use_min_count and pod_set.min_count:
            pod_count = min(pod_count, pod_set.min_count)
        total = tuple((resource, quantity * pod_count) for resource, quantity in per_pod)
        results.append(PodSetResources(pod_set, spec, pod_count, per_pod, total))
    return results


def compute_feasibility(store: ObjectStore, queue_name: str, shape: WorkloadShape) -> Feasibility:
    """Check `shape` against its namespace's limits and, if ClusterQueue `queue_name` exists, its maximum quota."""
    pod_sets = _compute_pod_set_resources(store, shape)
    requests = intern_resources(sum_resources(resources.total for resources in pod_sets))

    # 1. Check the LimitRanges and ResourceQuotas. Only the former, and refused devices, prevent admission.
    limit_ranges = list_limit_ranges(store, shape.namespace)
    namespace_causes: list[Cause] = []
    for resources in pod_sets:
        namespace_causes += check_requests_within_limits(resources.pod_set.spec, resources.spec, limit_ranges)
        namespace_causes += check_limit_ranges(resources.spec, limit_ranges)
        if not shape.reported_requests:
            namespace_causes += compute_device_charge(store, shape.namespace, resources.spec, shape.pod_sets).causes
    is_within_limits = not any(cause.blocks for cause in namespace_causes)
    if resource_quotas := store.get_derived(("hard quotas", shape.namespace)):
        for resources in pod_sets:
            if resources.pod_count:
                pod_spec = get_created_pod_spec(store, shape.namespace, resources.pod_set.spec)
                namespace_causes += check_resource_quotas(store, pod_spec, resource_quotas, resources.pod_count)
    queue = store.get_object(ClusterQueue, queue_name) if queue_name else None
    if queue is None or not pod_sets:
        return Feasibility(requests, None, tuple(namespace_causes))

    # 2. Split the requests by resource group. With partial admission, feasibility is decided at minCount.
    groups, rejections_by_group, uncovered = _build_group_requests(store, queue, pod_sets)
    min_groups: tuple[ResourceGroupRequest, ...] = ()
    pod_count = sum(resources.pod_count for resources in pod_sets)  # without the reclaimable pods
    if any(resources.pod_set.min_count for resources in pod_sets):
        pod_sets = _compute_pod_set_resources(store, shape, use_min_count=True)
        min_groups, _, _ = _build_group_requests(store, queue, pod_sets)

    # 3. Check the ClusterQueue's resources, flavors and maximum quota.
    queue_causes: list[Cause] = []
    if uncovered:
        queue_causes.append(max_quota.build_not_covered_cause(store, queue, uncovered, groups, pod_sets, limit_ranges))
    queue_causes += check_topology_flavors(store, queue_name, pod_sets, groups)
    # The maximum quota is undefined below a cohort cycle.
    if not store.get_cohort_cycle(queue_name):
        queue_causes += _check_idle_fit(store, queue, min_groups or groups, rejections_by_group, pod_sets, limit_ranges)
    elif not fits_max_quota(store, queue, min_groups or groups):
        return Feasibility(requests, None, (*namespace_causes, *queue_causes))

    ruled_out = dict.fromkeys(
        RuledOut(rejection.flavor, f"It {rejection.reason}.")
        for rejections in rejections_by_group
        for rejection in rejections
    )
    request = WorkloadRequest(
        groups,
        min_groups,
        feasible=is_within_limits and not queue_causes,
        ruled_out=tuple(ruled_out),
        max_pod_reduction=pod_count - sum(resources.pod_count for resources in pod_sets),
    )
    notes = _build_oversized_pod_notes(store, queue, pod_sets) + _build_device_notes(store, queue, shape)
    if overlooked_note := build_overlooked_resource_note(store, shape.pod_sets):
        notes += (overlooked_note,)
    return Feasibility(requests, request, (*namespace_causes, *queue_causes), notes)


check_feasibility = memoize_rule(compute_feasibility)


def _build_group_requests(
    store: ObjectStore, queue: ClusterQueue, pod_sets: Sequence[PodSetResources]
) -> tuple[tuple[ResourceGroupRequest, ...], list[tuple[FlavorRejection, ...]], ResourceList]:
    """Return the requests per resource group, the flavor rejections of each, and the requests that no group covers."""
    groups, rejections_by_group, uncovered = [], [], []
    for members in topology.group_pod_sets(store, pod_sets):
        remaining = dict(sum_resources(member.total for member in members))
        constraints = tuple(NodeConstraints.from_spec(member.spec, member.pod_set.topology) for member in members)
        for index, resource_group in enumerate(queue.groups):
            if "pods" in resource_group.resources:
                remaining["pods"] = 1000 * sum(member.pod_count for member in members)
            requests = intern_resources(
                [(name, remaining.pop(name)) for name in resource_group.resources if name in remaining]
            )
            if not requests:
                continue
            topology_optional = _is_topology_optional(store, resource_group, members)
            flavors, rejections, has_topology = find_eligible_flavors(
                store, queue.name, index, constraints, topology_optional
            )
            placement = _build_placement(store, queue, members, flavors) if has_topology else None
            groups.append(ResourceGroupRequest(members[0].pod_set.name, requests, flavors, placement))
            rejections_by_group.append(rejections)
        if not store.config.ignore_undeclared:
            ignores_zero = all(remaining.values()) or store.has_feature(Feature.IGNORE_UNCOVERED_ZERO_REQUESTS)
            uncovered.append(tuple((name, amount) for name, amount in remaining.items() if amount or not ignores_zero))
    return tuple(groups), rejections_by_group, sum_resources(uncovered)


def _is_topology_optional(
    store: ObjectStore, resource_group: ResourceGroup, pod_sets: Sequence[PodSetResources]
) -> bool:
    """Return whether pod sets with a topology request may use flavors of `resource_group` that have no Topology.

    They may if nodes provide none of the group's resources, as for credits that a transformation generates.
    """
    specs = [resources.spec for resources in pod_sets if resources.pod_set.topology]
    if not specs:
        return False
    is_quota_only = all(compute_pod_requests(spec).keys().isdisjoint(resource_group.resources) for spec in specs)
    return is_quota_only and store.has_feature(Feature.TAS_QUOTA_ONLY_FLAVORS)


def _build_oversized_pod_notes(
    store: ObjectStore, queue: ClusterQueue, pod_sets: Sequence[PodSetResources]
) -> tuple[Note, ...]:
    """Return a note if a pod exceeds every node. This is not a cause, because an autoscaler may add a larger node."""
    max_allocatable = store.get_derived("max allocatable") or {}
    oversized = [
        (resource, quantity)
        for resources in pod_sets
        if resources.pod_count
        for resource, quantity in resources.per_pod
        if quantity > max_allocatable.get(resource, quantity)
    ]
    if not oversized or store.config.transformations or has_node_providing_check(store, queue):
        return ()
    resource, quantity = oversized[0]
    message = (
        f"One of its pods needs {format_resource_amount(resource, quantity)}, "
        f"and the largest node has {format_amount(resource, max_allocatable[resource])}. "
        "Unless the cluster adds a larger node, the pod will be unschedulable once the job is admitted."
    )
    return (Note("pod-larger-than-nodes", message),)


def _build_device_notes(store: ObjectStore, queue: ClusterQueue, shape: WorkloadShape) -> tuple[Note, ...]:
    """Like `_build_oversized_pod_notes`, for devices. Kueue admits a job whether or not they exist."""
    if not (get_extended_resource_classes(store) or any(pod_set.spec.claim_templates for pod_set in shape.pod_sets)):
        return ()
    shortages = (find_device_shortage(store, shape.namespace, pod_set.spec) for pod_set in shape.pod_sets)
    shortage = next(filter(None, shortages), None)
    if shortage is None or has_node_providing_check(store, queue):
        return ()
    message = f"{shortage.explanation} Unless that changes, the pod will be unschedulable once the job is admitted."
    return (Note("devices-not-published", message),)


def get_check_controllers(store: ObjectStore, queue: ClusterQueue) -> set[str]:
    """Return the controller names of the AdmissionChecks of `queue`."""
    return {check.controller for rule in queue.checks if (check := store.get_object(AdmissionCheck, rule.name))}


def has_node_providing_check(store: ObjectStore, queue: ClusterQueue) -> bool:
    """Return whether an AdmissionCheck of `queue` provisions nodes or dispatches to another cluster."""
    return bool(get_check_controllers(store, queue) & {MULTIKUEUE_CONTROLLER, PROVISIONING_CONTROLLER})


def _build_placement(
    store: ObjectStore, queue: ClusterQueue, pod_sets: Sequence[PodSetResources], flavors: tuple[str, ...]
) -> PodPlacement | None:
    """Return the placement of a pod-set group, or None if Kueue delays the topology assignment in all of `flavors`."""
    delayed: set[str] = set()
    for rule in queue.checks:
        check = store.get_object(AdmissionCheck, rule.name)
        if check and check.controller == MULTIKUEUE_CONTROLLER:
            return None
        if check and check.controller == PROVISIONING_CONTROLLER:
            delayed.update(rule.flavors or flavors)
    if delayed.issuperset(flavors):
        return None
    return topology.build_placement(pod_sets, tuple(flavor for flavor in flavors if flavor in delayed))


def _find_unplaceable_flavors(
    store: ObjectStore,
    queue: ClusterQueue,
    group: ResourceGroupRequest,
    pod_sets: Sequence[PodSetResources],
    rejections: Sequence[FlavorRejection],
) -> dict[str, PodPlacement]:
    """Return the rejected flavors whose Topology could not hold `group` even with `rejections` fixed.

    Each value is the placement after that fix.
    """
    unplaceable = {}
    for name in dict.fromkeys(rejection.flavor for rejection in rejections):
        flavor = store.get_object(ResourceFlavor, name)
        if not flavor or not flavor.topology or not is_topology_enabled(store):
            continue
        members = next(
            item for item in topology.group_pod_sets(store, pod_sets) if item[0].pod_set.name == group.pod_set
        )
        if placement := _build_placement(store, queue, members, (name,)):
            placement = apply_fixes(placement, flavor, {item.code for item in rejections if item.flavor == name})
            if not topology.can_place_when_idle(store, [(replace(group, flavors=(name,), placement=placement), name)]):
                unplaceable[name] = placement
    return unplaceable


def _check_idle_fit(
    store: ObjectStore,
    queue: ClusterQueue,
    groups: Sequence[ResourceGroupRequest],
    rejections_by_group: Sequence[tuple[FlavorRejection, ...]],
    pod_sets: Sequence[PodSetResources],
    limit_ranges: Sequence[LimitRange],
) -> list[Cause]:
    """Return the causes for which `groups` do not fit even in an idle cohort with empty nodes."""
    potential_available = store.get_potential_available(queue.name)

    def has_idle_capacity(group: ResourceGroupRequest, flavor: str) -> bool:
        return topology.can_place_when_idle(store, [(group, flavor)])

    def has_enough_quota(group: ResourceGroupRequest, flavor: str) -> bool:
        return not find_shortfalls([replace(group, flavors=(flavor,))], potential_available)

    placeable_groups = (
        replace(group, flavors=tuple(flavor for flavor in group.flavors if has_idle_capacity(group, flavor)))
        if group.placement
        else group
        for group in groups
    )
    if fits_max_quota(store, queue, placeable_groups):
        joint_cause = topology.check_joint_placement(store, groups)
        return [joint_cause] if joint_cause else []
    causes: list[Cause] = []
    shortfalls = []
    if not fits_max_quota(store, queue, (group for group in groups if group.flavors)):
        shortfalls = find_shortfalls(groups, potential_available)
    rejection_causes: list[Cause] = []
    for group, rejections in zip(groups, rejections_by_group, strict=True):
        rejections_with_quota = [rejection for rejection in rejections if has_enough_quota(group, rejection.flavor)]
        unplaceable = _find_unplaceable_flavors(store, queue, group, pod_sets, rejections_with_quota)
        usable_rejections = [rejection for rejection in rejections_with_quota if rejection.flavor not in unplaceable]
        if not group.flavors:
            closest_causes = build_rejection_causes(
                queue.name, usable_rejections or rejections_with_quota or rejections
            )
            rejection_causes += closest_causes
            if unplaceable and not usable_rejections:
                name = closest_causes[0].objects[0].name
                rejection_causes.append(topology.build_topology_too_small_cause(store, unplaceable[name], [name]))
            if not rejections_with_quota:
                rejected_flavors = tuple(dict.fromkeys(rejection.flavor for rejection in rejections))
                shortfalls += find_shortfalls([replace(group, flavors=rejected_flavors)], potential_available)
        elif any(shortfall_group is group for shortfall_group, _, _ in shortfalls):
            rejection_causes += build_rejection_causes(queue.name, usable_rejections)
        elif placement := group.placement:
            flavors = [flavor for flavor in group.flavors if has_enough_quota(group, flavor)]
            if not any(has_idle_capacity(group, flavor) for flavor in flavors):
                causes.append(topology.build_topology_too_small_cause(store, placement, flavors))
    if shortfalls:
        causes.append(max_quota.build_exceeds_max_quota_cause(store, queue, shortfalls, pod_sets, limit_ranges))
    return causes + rejection_causes

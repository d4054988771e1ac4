"""Converts Kueue's kinds, in any API version, to records."""

from collections.abc import Iterator
from sys import intern

from msgspec.structs import replace

from kueueui.cluster.normalize.metadata import (
    RecordFields,
    add_metadata_fields,
    convert_condition,
    convert_selector,
    convert_time,
    find_active_condition,
    sort_pairs,
)
from kueueui.cluster.normalize.multikueue import find_assigned_cluster, infer_expected_job
from kueueui.cluster.normalize.pods import build_pod_set, convert_taint, convert_toleration
from kueueui.cluster.normalize.quantities import convert_quantities, convert_quantity, parse_quantity
from kueueui.cluster.schema import kueue as schema
from kueueui.cluster.schema.base import Quantity
from kueueui.records import jobs, queues
from kueueui.records.base import KUEUE_PREFIX, MilliQuantity
from kueueui.records.multikueue import ORIGIN_LABEL
from kueueui.records.pods import HOSTNAME_LABEL, DomainPodCounts, PodSet, TopologyRequest

_EMPTY_TOPOLOGY_REQUEST = schema.TopologyRequest()
_EMPTY_REQUEUE_STATE = schema.RequeueState()


def _convert_pod_set(pod_set: schema.PodSet) -> PodSet:
    converted = build_pod_set(pod_set.name, pod_set.template, pod_set.count, pod_set.min_count)
    request = pod_set.topology_request
    if request is None or request == _EMPTY_TOPOLOGY_REQUEST:
        # Kueue schedules a Workload by topologyRequest alone, and ignores the template's annotations.
        return replace(converted, topology=None) if converted.topology else converted
    if request.podset_slice_required_topology_constraints:
        constraint = request.podset_slice_required_topology_constraints[0]
    else:
        constraint = schema.SliceConstraint(request.pod_set_slice_required_topology, request.pod_set_slice_size)
    topology = TopologyRequest(
        required=request.required,
        preferred=request.preferred,
        unconstrained=request.unconstrained,
        slice_level=constraint.topology,
        slice_size=constraint.size,
        group=request.pod_set_group_name,
        inner_slices=tuple(
            (layer.topology, layer.size) for layer in request.podset_slice_required_topology_constraints[1:]
        ),
    )
    return replace(converted, topology=topology)


def _expand_slice(item: schema.AssignmentSlice) -> Iterator[schema.DomainAssignment]:
    for index in range(item.domain_count):
        values = [
            f"{parts.prefix}{parts.roots[index]}{parts.suffix}" if (parts := level.individual) else level.universal
            for level in item.values_per_level
        ]
        counts = item.pod_counts
        yield schema.DomainAssignment(
            tuple(values), counts.individual[index] if counts.individual else counts.universal
        )


def _convert_topology_assignment(assignment: schema.TopologyAssignment) -> DomainPodCounts:
    domains = assignment.domains or [domain for item in assignment.slices for domain in _expand_slice(item)]
    first_level = -1 if assignment.levels[-1:] == (HOSTNAME_LABEL,) else 0
    return tuple([(domain.values[first_level:], domain.count) for domain in domains if domain.count > 0])


def _convert_assignment(assignment: schema.PodSetAssignment) -> jobs.PodSetAssignment:
    usage = [
        ((assignment.flavors[resource], resource), quantity)
        for resource, quantity in convert_quantities(assignment.resource_usage)
        if resource in assignment.flavors
    ]
    topology = assignment.topology_assignment
    return jobs.PodSetAssignment(
        pod_set=assignment.name,
        usage=tuple(sorted(usage)),
        count=assignment.count,
        domains=_convert_topology_assignment(topology) if topology else (),
        is_topology_delayed=not topology and assignment.delayed_topology_request == "Pending",
    )


def _convert_check_state(check: schema.AdmissionCheckState) -> jobs.AdmissionCheckState:
    return jobs.AdmissionCheckState(
        name=check.name,
        state=check.state,
        message=check.message,
        transitioned_at=convert_time(check.last_transition_time) or 0,
        retry_after_seconds=check.requeue_after_seconds,
        pod_set_updates=tuple(
            jobs.PodSetUpdate(
                update.name, sort_pairs(update.node_selector), tuple(map(convert_toleration, update.tolerations))
            )
            for update in check.pod_set_updates
        ),
    )


def normalize_workload(workload: schema.Workload, fields: RecordFields) -> jobs.Workload:
    spec, status = workload.spec, workload.status
    # Most Workloads are pending and have none of these fields, so each is converted only if it is set.
    if reference := spec.priority_class_ref:
        fields["priority_class"] = intern(reference.name)
        fields["priority_class_kind"] = intern(reference.kind)
    elif spec.priority_class_name:
        is_kueue_class = spec.priority_class_source.startswith(KUEUE_PREFIX)
        fields["priority_class"] = spec.priority_class_name
        fields["priority_class_kind"] = "WorkloadPriorityClass" if is_kueue_class else "PriorityClass"
    if admission := status.admission:
        assignments = tuple(map(_convert_assignment, admission.pod_set_assignments))
        fields["admission"] = jobs.Admission(admission.cluster_queue, assignments)
    if status.admission_checks:
        fields["checks"] = tuple(map(_convert_check_state, status.admission_checks))
    if requests := status.resource_requests:
        fields["requests"] = tuple([(request.name, convert_quantities(request.resources)) for request in requests])
    if status.reclaimable_pods:
        fields["reclaimable"] = tuple((pod_set.name, pod_set.count) for pod_set in status.reclaimable_pods)
    if (requeue_state := status.requeue_state) != _EMPTY_REQUEUE_STATE:
        fields["requeue_count"] = requeue_state.count
        fields["requeue_at"] = convert_time(requeue_state.requeue_at)
    if evictions := status.scheduling_stats.evictions:
        fields["evictions"] = tuple(
            jobs.EvictionCount(eviction.reason, eviction.count, eviction.underlying_cause) for eviction in evictions
        )
    if seconds := status.accumulated_past_execution_time_seconds or status.accumulated_past_exexcution_time_seconds:
        fields["past_execution_seconds"] = seconds
    if status.cluster_name or status.nominated_cluster_names or status.admission_checks:
        fields["worker_cluster"] = find_assigned_cluster(status)
        fields["nominated_clusters"] = status.nominated_cluster_names
    if ORIGIN_LABEL in workload.metadata.labels:
        fields["expected_job"] = infer_expected_job(workload.metadata)
    if workload.metadata.deletion_timestamp:
        fields["deleted_at"] = convert_time(workload.metadata.deletion_timestamp)
    return jobs.Workload(
        **add_metadata_fields(workload.metadata, fields),
        queue=intern(spec.queue_name),
        pod_sets=tuple(map(_convert_pod_set, spec.pod_sets)),
        active=spec.active,
        priority=spec.priority,
        max_execution_seconds=spec.maximum_execution_time_seconds,
        conditions=tuple(map(convert_condition, status.conditions)),
    )


def _convert_quota(quota: schema.ResourceQuota) -> queues.Quota:
    def convert_limit(limit: Quantity | None) -> MilliQuantity | None:
        return None if limit is None else convert_quantity(quota.name, limit)

    return queues.Quota(
        resource=quota.name,
        nominal=convert_quantity(quota.name, quota.nominal_quota),
        borrowing_limit=convert_limit(quota.borrowing_limit),
        lending_limit=convert_limit(quota.lending_limit),
    )


def _convert_resource_group(group: schema.ResourceGroup) -> queues.ResourceGroup:
    flavors = (
        queues.FlavorQuotas(flavor.name, tuple(map(_convert_quota, flavor.resources))) for flavor in group.flavors
    )
    return queues.ResourceGroup(group.covered_resources, tuple(flavors))


def _convert_reported_usage(status: schema.ClusterQueueStatus) -> queues.ReportedUsage:
    reserved = [
        ((flavor.name, usage.name), quantity)
        for flavor in status.flavors_reservation
        for usage in flavor.resources
        if (quantity := convert_quantity(usage.name, usage.total))
    ]
    return queues.ReportedUsage(tuple(sorted(reserved)), status.pending_workloads)


def _convert_weight(fair_sharing: schema.FairSharing) -> float:
    return float(parse_quantity(fair_sharing.weight, "fairSharing.weight"))


def normalize_cluster_queue(queue: schema.ClusterQueue, fields: RecordFields) -> queues.ClusterQueue:
    spec, preemption = queue.spec, queue.spec.preemption
    check_rules = spec.admission_checks_strategy.admission_checks
    return queues.ClusterQueue(
        **fields,
        cohort=spec.cohort_name or spec.cohort,
        groups=tuple(map(_convert_resource_group, spec.resource_groups)),
        strict_fifo=spec.queueing_strategy == "StrictFIFO",
        namespace_selector=convert_selector(spec.namespace_selector) if spec.namespace_selector else None,
        stop_policy=spec.stop_policy,
        preemption=queues.PreemptionPolicy(
            within_cluster_queue=preemption.within_cluster_queue,
            reclaim_within_cohort=preemption.reclaim_within_cohort,
            borrow_within_cohort=preemption.borrow_within_cohort.policy,
            max_priority_threshold=preemption.borrow_within_cohort.max_priority_threshold,
        ),
        checks=(
            *map(queues.AdmissionCheckRule, spec.admission_checks),
            *(queues.AdmissionCheckRule(rule.name, rule.on_flavors) for rule in check_rules),
        ),
        avoids_borrowing=spec.flavor_fungibility.when_can_borrow == "TryNextFlavor",
        prefers_preempting=spec.flavor_fungibility.when_can_preempt in ("Preempt", "MayStopSearch"),
        flavor_preference=spec.flavor_fungibility.preference,
        fair_weight=_convert_weight(spec.fair_sharing),
        usage_based_order=spec.admission_scope.admission_mode == "UsageBasedAdmissionFairSharing",
        active=find_active_condition(queue.status) if queue.status else None,
        reported_usage=_convert_reported_usage(queue.status) if queue.status else None,
    )


def normalize_cohort(cohort: schema.Cohort, fields: RecordFields) -> queues.Cohort:
    spec = cohort.spec
    groups = tuple(map(_convert_resource_group, spec.resource_groups))
    return queues.Cohort(
        **fields, parent=spec.parent_name or spec.parent, groups=groups, fair_weight=_convert_weight(spec.fair_sharing)
    )


def _convert_consumed_usage(status: schema.AdmissionFairSharingStatus) -> queues.ConsumedUsage:
    resources = (
        queues.ResourceAmount(resource, float(parse_quantity(quantity, resource)))
        for resource, quantity in sorted((status.consumed_resources or {}).items())
    )
    return queues.ConsumedUsage(tuple(resources), convert_time(status.last_update) or 0)


def normalize_local_queue(queue: schema.LocalQueue, fields: RecordFields) -> queues.LocalQueue:
    usage_status = queue.status.fair_sharing.admission_fair_sharing_status
    return queues.LocalQueue(
        **fields,
        cluster_queue=queue.spec.cluster_queue,
        stop_policy=queue.spec.stop_policy,
        active=find_active_condition(queue.status),
        fair_weight=_convert_weight(queue.spec.fair_sharing),
        consumed=_convert_consumed_usage(usage_status) if usage_status else None,
    )


def normalize_resource_flavor(flavor: schema.ResourceFlavor, fields: RecordFields) -> queues.ResourceFlavor:
    return queues.ResourceFlavor(
        **fields,
        node_labels=sort_pairs(flavor.spec.node_labels),
        taints=tuple(map(convert_taint, flavor.spec.node_taints)),
        tolerations=tuple(map(convert_toleration, flavor.spec.tolerations)),
        topology=flavor.spec.topology_name,
        is_edited=flavor.metadata.generation > 1,
    )


def normalize_topology(topology: schema.Topology, fields: RecordFields) -> queues.Topology:
    return queues.Topology(**fields, levels=tuple(level.node_label for level in topology.spec.levels))


def normalize_admission_check(check: schema.AdmissionCheck, fields: RecordFields) -> queues.AdmissionCheck:
    return queues.AdmissionCheck(
        **fields,
        controller=check.spec.controller_name,
        parameters_kind=check.spec.parameters.kind,
        parameters_name=check.spec.parameters.name,
        active=find_active_condition(check.status),
    )


def normalize_provisioning_config(
    config: schema.ProvisioningRequestConfig, fields: RecordFields
) -> queues.ProvisioningRequestConfig:
    return queues.ProvisioningRequestConfig(**fields, managed_resources=config.spec.managed_resources)

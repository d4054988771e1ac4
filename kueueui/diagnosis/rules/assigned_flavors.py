"""The flavors that Kueue gave an admitted job, and another one whose nodes could run its pods."""

from collections.abc import Sequence

from msgspec.structs import replace

from kueueui.diagnosis.builder import DiagnosisBuilder
from kueueui.diagnosis.cause_factories import (
    build_record_ref,
    build_resubmit_remedy,
)
from kueueui.diagnosis.rules import node_filters, storage
from kueueui.diagnosis.rules.flavors import has_topology_request
from kueueui.diagnosis.rules.topology import can_place_when_idle, get_node_requests
from kueueui.formatting import (
    format_labels,
    join_sentences,
)
from kueueui.records.job_diagnosis import PodPlacement, ResourceGroupRequest
from kueueui.records.pods import Pod, PodSpec
from kueueui.records.queues import ClusterQueue, ResourceFlavor
from kueueui.records.verdict import MAX_OBJECTS, Cause, Remedy
from kueueui.scheduler.label_matching import find_untolerated_taints


def list_assigned_flavors(builder: DiagnosisBuilder) -> list[ResourceFlavor]:
    flavors = (builder.store.get_object(ResourceFlavor, name) for (name, _), _ in builder.usage)
    return list(dict.fromkeys(filter(None, flavors)))


def get_submitted_spec(builder: DiagnosisBuilder, spec: PodSpec) -> PodSpec:
    """Return a pod's `spec` without the selectors that Kueue added for its flavors and topology domain."""
    flavors = list_assigned_flavors(builder)
    submitted = {pair for pod_set in builder.pod_sets for pair in pod_set.spec.node_selector}
    added = {pair for flavor in flavors for pair in flavor.node_labels}
    has_topology = any(flavor.topology for flavor in flavors)
    selector = (pair for pair in spec.node_selector if pair in submitted or not (has_topology or pair in added))
    return replace(spec, node_selector=tuple(selector))


def suggest_idle_flavor(builder: DiagnosisBuilder, pods: Sequence[Pod], cause: Cause) -> Cause:
    """Add to `cause` another flavor that has the quota, and a node with room for `pods`, which have equal specs."""
    store, flavors = builder.store, list_assigned_flavors(builder)
    queue = store.get_object(ClusterQueue, builder.cluster_queue)
    scheduler_message = node_filters.get_scheduler_message(pods[0])
    if not queue or store.get_coverage_gap("Node") or node_filters.find_late_rejection(scheduler_message):
        return cause
    maximum = store.get_potential_available(queue.name)
    for assigned in flavors:
        usage = [(resource, value) for (name, resource), value in builder.usage if name == assigned.name]
        groups = ([quotas.flavor for quotas in group.flavors] for group in queue.groups)
        for name in next((names for names in groups if assigned.name in names), ()):
            other = store.get_object(ResourceFlavor, name)
            has_quota = all(value <= maximum.get((name, resource), 0) for resource, value in usage)
            if other and other not in flavors and has_quota and _can_use_flavor(builder, pods, other):
                return _add_suggestion(cause, assigned, other)
    return cause


def _can_use_flavor(builder: DiagnosisBuilder, pods: Sequence[Pod], flavor: ResourceFlavor) -> bool:
    """Return whether `flavor` has a node with room for the pod, and its Topology, if any, holds the pod set."""
    store, spec = builder.store, get_submitted_spec(builder, pods[0].spec)
    spec = replace(
        spec,
        node_selector=tuple(sorted({*spec.node_selector, *flavor.node_labels})),
        tolerations=spec.tolerations + flavor.tolerations,
    )
    is_tolerated = not find_untolerated_taints(flavor.taints, spec.tolerations)
    volumes = tuple(storage.iter_bound_volumes(store, pods[0]))
    if not is_tolerated or not node_filters.list_free_nodes(store, spec, volumes):
        return False
    pod_sets = (item for item in builder.pod_sets if get_node_requests(item.spec) == get_node_requests(spec))
    pod_set = next(pod_sets, None)
    pod_count, topology = (pod_set.count, pod_set.topology) if pod_set else (len(pods), None)
    if not flavor.topology:
        return not has_topology_request(topology)
    placement_spec = PodSpec(
        requests=get_node_requests(spec),
        node_selector=spec.node_selector,
        node_affinity=spec.node_affinity,
        tolerations=spec.tolerations,
    )
    group = ResourceGroupRequest(
        "", (), (flavor.name,), PodPlacement(count=pod_count, spec=placement_spec, topology=topology)
    )
    return can_place_when_idle(store, [(group, flavor.name)])


def _add_suggestion(cause: Cause, assigned: ResourceFlavor, other: ResourceFlavor) -> Cause:
    # Only a selector that contradicts the assigned flavor's labels makes Kueue skip that flavor.
    labels = dict(assigned.node_labels)
    if selector := tuple((key, value) for key, value in other.node_labels if labels.get(key, value) != value):
        remedy = build_resubmit_remedy(f'with {format_labels(selector)} in its nodeSelector, to use "{other.name}"')
    else:
        remedy = Remedy(f'An admin can list "{other.name}" first in the ClusterQueue. Then submit the job again.')
    sentence = f'The flavor "{other.name}" has a node with room, but Kueue chooses a flavor by quota alone.'
    objects = dict.fromkeys([build_record_ref(assigned), build_record_ref(other), *cause.objects])
    return replace(
        cause,
        message=join_sentences(cause.message, sentence),
        objects=tuple(objects)[:MAX_OBJECTS],
        remedies=(remedy, *cause.remedies),
    )

"""The topology assignment of a Workload with a quota reservation: its node usage, or why it has none yet."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from kueueui.diagnosis.builder import DiagnosisBuilder
from kueueui.diagnosis.cause_factories import build_cause, build_ref, convert_to_unknown
from kueueui.diagnosis.feasibility import get_effective_spec
from kueueui.diagnosis.rules import topology
from kueueui.diagnosis.rules.max_quota import PodSetResources
from kueueui.diagnosis.state.node_usage import get_pod_category
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.owner_graph import has_ended
from kueueui.diagnosis.state.topology_cache import get_current_snapshot, get_topology_tree
from kueueui.formatting import format_quoted_list
from kueueui.records.base import ResourceList
from kueueui.records.job_diagnosis import PodSetUsage, ResourceGroupRequest, TopologyUsage
from kueueui.records.jobs import PodSetAssignment, Workload
from kueueui.records.pods import DomainId, Node, PodSet, PodSpec
from kueueui.records.queues import ResourceFlavor
from kueueui.records.verdict import Cause
from kueueui.scheduler.releases import Feature

# New nodes can take this long after their ProvisioningRequest to become Ready and to advertise their devices.
_NODE_STARTUP_SECONDS = 600


def read_topology_usage(builder: DiagnosisBuilder, workload: Workload) -> None:
    usage = _compute_topology_usage(builder.store, workload)
    builder.topology_usage = usage or _infer_topology_usage(builder, workload)


def _compute_topology_usage(store: ObjectStore, workload: Workload) -> TopologyUsage:
    """Kueue's `TASUsage`. Unlike quota, it is not reduced by reclaimable pods."""
    usage = []
    for pod_set, assignment in _iter_assignments(workload):
        if assignment.domains:
            requests = topology.get_node_requests(get_effective_spec(store, workload.namespace, pod_set.spec))
            usage.append(
                PodSetUsage(pod_set.name, _find_topology_flavor(store, assignment), requests, assignment.domains)
            )
    return tuple(usage)


def apply_node_replacement(builder: DiagnosisBuilder, cause: Cause) -> Cause:
    """Make `cause` `unknown` if it blames a node that is not ready, and that Kueue assigned to the job by name."""
    if not cause.blocks or cause.code not in ("pods-unschedulable", "container-cannot-start"):
        return cause
    store = builder.store
    assigned_names = {name for usage in builder.topology_usage for domain, _ in usage.domains for name in domain[-1:]}
    nodes = (store.get_object(Node, ref.name) for ref in cause.objects if ref.kind == "Node")
    has_failed_node = any(node and not node.ready and node.name in assigned_names for node in nodes)
    if not (has_failed_node and store.has_feature(Feature.TAS_FAILED_NODE_REPLACEMENT)):
        return cause
    message = (
        f"{cause.message} Once the job's pods on that node have been terminated, which can take 5 minutes, Kueue "
        "assigns another node or evicts the job and queues it again. If this lasts longer, an admin should look."
    )
    return convert_to_unknown(replace(cause, message=message))


def _infer_topology_usage(builder: DiagnosisBuilder, workload: Workload) -> TopologyUsage:
    """Rebuild from the bound pods a topologyAssignment that Kueue must have made, but that the input omits.

    Kueue assigns domains on every admission to a flavor with a Topology. An edited flavor may have got its Topology
    since. Then the Workload truly has none, and Kueue gains no node capacity by preempting it.
    """
    store, assignments = builder.store, workload.admission.assignments if workload.admission else ()
    names = {_find_topology_flavor(store, assignment) for assignment in assignments} - {""}
    flavor = store.get_object(ResourceFlavor, names.pop()) if len(names) == 1 else None
    if not flavor or flavor.is_edited or flavor.created_at > (builder.started_at or 0):
        return ()
    if Feature.TOPOLOGY_AWARE_SCHEDULING not in store.features or not (tree := get_topology_tree(store, flavor.name)):
        return ()
    counts: dict[tuple[ResourceList, bool], Counter[DomainId]] = defaultdict(Counter)
    for pod in builder.owner_graph.list_pods(builder.target):
        node = None if has_ended(pod) else store.get_object(Node, pod.node)
        if node and (leaf_id := tree.get_leaf_id(node)) in tree.leaf_indexes:
            counts[topology.get_node_requests(pod.spec), get_pod_category(pod) == "other pods"][leaf_id] += 1
    return tuple(
        PodSetUsage("", flavor.name, requests, tuple(sorted(domains.items())), is_from_other_pods)
        for (requests, is_from_other_pods), domains in counts.items()
    )


def check_second_pass(store: ObjectStore, workload: Workload) -> Cause | None:
    """Return why Kueue cannot place the delayed pod sets of `workload`, whose admission checks are all Ready."""
    requests = list(_iter_delayed_requests(store, workload))
    flavor_names = tuple(sorted({flavor for _, flavor in requests}))
    if not requests or get_current_snapshot(store, flavor_names).has_capacity(requests):
        return None
    prefix = "The job has its quota and has passed its checks"
    flavors_text = format_quoted_list(flavor_names)
    objects = [build_ref("ResourceFlavor", name) for name in flavor_names]
    if topology.can_place_when_idle(store, requests):
        message = (
            f"{prefix}, but other pods leave no room for all of its pods on the nodes of {flavors_text}. "
            "Kueue keeps the quota reserved and tries again."
        )
        return build_cause("topology-no-fit", "nobody", "other jobs fill the nodes that it needs", message, objects)
    ready_at = max((check.transitioned_at for check in workload.checks), default=0)
    if not store.dependencies.has_passed(ready_at + _NODE_STARTUP_SECONDS):
        message = (
            f"{prefix}, but the nodes of {flavors_text} that are ready cannot hold its pods. More may be starting."
        )
        return build_cause("topology-no-fit", "nobody", "the nodes that it needs are not ready", message, objects)
    for group, flavor in requests:
        if group.placement and not topology.can_place_when_idle(store, [(group, flavor)]):
            cause: Cause | None = topology.build_topology_too_small_cause(store, group.placement, [flavor])
            break
    else:
        cause = topology.check_joint_placement(store, [group for group, _ in requests])
    return cause and replace(cause, message=f"{prefix}, but Kueue cannot place its pods. {cause.message}")


def _iter_assignments(workload: Workload) -> Iterator[tuple[PodSet, PodSetAssignment]]:
    for assignment in workload.admission.assignments if workload.admission else ():
        if assignment.domains or assignment.is_topology_delayed:
            yield from ((pod_set, assignment) for pod_set in workload.pod_sets if pod_set.name == assignment.pod_set)


def _find_topology_flavor(store: ObjectStore, assignment: PodSetAssignment) -> str:
    """Return the assigned flavor that has a Topology, or "" if there is none."""
    flavors = (store.get_object(ResourceFlavor, name) for (name, _), _ in assignment.usage)
    return next((flavor.name for flavor in flavors if flavor and flavor.topology), "")


def _iter_delayed_requests(store: ObjectStore, workload: Workload) -> Iterator[tuple[ResourceGroupRequest, str]]:
    pod_sets, flavors = [], {}
    for pod_set, assignment in _iter_assignments(workload):
        if assignment.is_topology_delayed:
            spec = _apply_pod_set_updates(
                workload, pod_set, get_effective_spec(store, workload.namespace, pod_set.spec)
            )
            count = pod_set.count if assignment.count is None else assignment.count
            pod_sets.append(PodSetResources(pod_set, spec, count, (), ()))
            flavors[pod_set.name] = _find_topology_flavor(store, assignment)
    for members in topology.group_pod_sets(store, pod_sets):
        if flavor := max(flavors[member.pod_set.name] for member in members):
            name = members[0].pod_set.name
            yield ResourceGroupRequest(name, (), (flavor,), topology.build_placement(members)), flavor


def _apply_pod_set_updates(workload: Workload, pod_set: PodSet, spec: PodSpec) -> PodSpec:
    """A provisioning check typically adds a node selector for the nodes that it has created."""
    for update in (update for check in workload.checks for update in check.pod_set_updates):
        if update.pod_set == pod_set.name:
            spec = replace(
                spec,
                node_selector=tuple(sorted({*spec.node_selector, *update.node_selector})),
                tolerations=spec.tolerations + update.tolerations,
            )
    return spec

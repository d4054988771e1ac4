"""Finds pods that Kueue would admit although no present node could run them."""

from collections.abc import Mapping, Sequence

from kueueui.diagnosis.feasibility import get_created_pod_spec
from kueueui.diagnosis.state.node_capacity import count_fitting_pods, list_flavor_nodes
from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.formatting import format_resource_list
from kueueui.records.base import ResourceList
from kueueui.records.devices import DeviceClass
from kueueui.records.pods import Node, PodSet, PodSpec
from kueueui.records.queues import ResourceFlavor
from kueueui.records.verdict import Note
from kueueui.scheduler.label_matching import find_unmet_node_requirements, find_untolerated_taints
from kueueui.scheduler.pod_requests import compute_pod_requests


def has_nodes(store: ObjectStore) -> bool:
    return not store.get_coverage_gap("Node") and bool(store.list_objects(Node))


def build_no_matching_node_note(
    store: ObjectStore, namespace: str, pod_sets: Sequence[PodSet], flavors: Mapping[str, tuple[str, ...]]
) -> Note | None:
    """`flavors` has the assigned flavors by pod set. This is not a cause, because an autoscaler may add a node."""
    if not has_nodes(store):
        return None
    for pod_set in pod_sets:
        if pod_set.count and (
            mismatch := _find_mismatch(store, namespace, pod_set.spec, flavors.get(pod_set.name, ()))
        ):
            pods = f'its pods of "{pod_set.name}"' if len(pod_sets) > 1 else "its pods"
            message = f"No present node can run {pods}: {mismatch}. They stay Pending until such a node is added."
            return Note("no-matching-node", message)
    return None


@memoize_rule
def _find_mismatch(store: ObjectStore, namespace: str, spec: PodSpec, flavor_names: tuple[str, ...]) -> str:
    """Return the first filter that leaves no node, as a clause, or "" if a node passes all of them."""
    spec = get_created_pod_spec(store, namespace, spec)
    flavors = [flavor for name in flavor_names if (flavor := store.get_object(ResourceFlavor, name))]
    flavor_labels = {pair for flavor in flavors for pair in flavor.node_labels}
    tolerations = [*spec.tolerations, *(toleration for flavor in flavors for toleration in flavor.tolerations)]
    nodes = store.list_objects(Node)
    if not (nodes := [node for node in nodes if node.labels.items() >= flavor_labels]):
        return "none has the node labels of its flavor"
    if not (nodes := [node for node in nodes if not find_unmet_node_requirements(spec, node.labels)]):
        return "none matches its node selector and affinity" + " and its flavor" * bool(flavor_labels)
    if not (nodes := [node for node in nodes if node.ready and not node.unschedulable]):
        return "every matching node is cordoned or not ready"
    if not (nodes := [node for node in nodes if not find_untolerated_taints(node.taints, tolerations)]):
        return "every matching node has a taint that it does not tolerate"
    if not _fits_any_node(requests := _get_node_requests(store, spec), nodes):
        return f"no matching node has {format_resource_list(requests)}"
    return ""


def exceeds_flavor_nodes(store: ObjectStore, namespace: str, spec: PodSpec, flavor_name: str) -> bool:
    """Return whether the flavor has nodes, and a pod with `spec` is too large for each of them."""
    flavor = store.get_object(ResourceFlavor, flavor_name)
    nodes = list_flavor_nodes(store, flavor) if flavor and flavor.node_labels else []
    requests = _get_node_requests(store, get_created_pod_spec(store, namespace, spec))
    return bool(nodes) and not _fits_any_node(requests, nodes)


def _get_node_requests(store: ObjectStore, spec: PodSpec) -> ResourceList:
    """A device that DRA provides is not among a node's allocatable resources, so it is omitted."""
    device_resources = {device_class.extended_resource for device_class in store.list_objects(DeviceClass)}
    requests = compute_pod_requests(spec).items()
    return tuple(sorted((name, quantity) for name, quantity in requests if quantity and name not in device_resources))


def _fits_any_node(requests: ResourceList, nodes: Sequence[Node]) -> bool:
    return any(count_fitting_pods(requests, dict(node.allocatable)) for node in nodes)

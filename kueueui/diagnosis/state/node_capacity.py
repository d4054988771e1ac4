"""Dependency-tracked queries for node capacity and usage."""

from collections import Counter

from kueueui.diagnosis.multikueue.connections import list_local_quota_owners
from kueueui.diagnosis.state.node_usage import PodCategory, get_node_usage
from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.records.base import FlavorResource, MilliQuantity, ResourceList
from kueueui.records.pods import Node
from kueueui.records.queues import ResourceFlavor
from kueueui.scheduler.pod_requests import sum_resources
from kueueui.scheduler.resource_node import get_resource_quotas
from kueueui.scheduler.topology.domain_counts import count_pods
from kueueui.scheduler.topology.tree import UNLIMITED_PODS, Resources


def get_free_capacity(store: ObjectStore, node: Node, category: PodCategory = "all pods") -> dict[str, MilliQuantity]:
    """Return the allocatable resources of `node`, minus the requests of its bound pods of `category`."""
    usage = get_node_usage(store).get_pod_usage(category).get(node.name, {})
    return {resource: max(0, quantity - usage.get(resource, 0)) for resource, quantity in node.allocatable}


def count_fitting_pods(requests: ResourceList, capacity: Resources) -> int:
    """Return how many pods with `requests` fit in one node's `capacity`."""
    columns = {resource: [quantity] for resource, quantity in {"pods": UNLIMITED_PODS, **capacity}.items()}
    return count_pods(columns, [0], requests)[0]


@memoize_rule
def list_flavor_nodes(store: ObjectStore, flavor: ResourceFlavor) -> list[Node]:
    """Return the nodes that have all of the flavor's nodeLabels."""
    return [
        node
        for node in store.list_objects(Node)
        if all(node.labels.get(key) == value for key, value in flavor.node_labels)
    ]


@memoize_rule
def _sum_nominal_quotas(store: ObjectStore) -> Counter[FlavorResource]:
    totals: Counter[FlavorResource] = Counter()
    for owner in list_local_quota_owners(store):
        totals.update({key: quota.nominal for key, quota in get_resource_quotas(owner.groups).items()})
    return totals


@memoize_rule
def find_quota_excess(store: ObjectStore, flavor_name: str) -> dict[str, tuple[MilliQuantity, MilliQuantity]]:
    """Return the total nominal quota and the total allocatable quantity of each resource whose quota is larger."""
    flavor = store.get_object(ResourceFlavor, flavor_name)
    if flavor is None:
        return {}
    allocatable = dict(sum_resources(node.allocatable for node in list_flavor_nodes(store, flavor)))
    return {
        resource: (quota, allocatable.get(resource, 0))
        for (name, resource), quota in sorted(_sum_nominal_quotas(store).items())
        if name == flavor_name and quota > allocatable.get(resource, 0)
    }


def get_max_allocatable(store: ObjectStore) -> dict[str, MilliQuantity]:
    """Return the maximum allocatable quantity of each resource over all nodes.

    The Indexer stores the result as a derived value, because it changes far less often than the nodes do.
    """
    # Sorting puts each resource's largest quantity last, and dict() keeps the last value of a key.
    return dict(sorted(item for node in store.list_objects(Node) for item in node.allocatable))

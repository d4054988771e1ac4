"""Builds the scheduler's TopologySnapshot from the ObjectStore, as Kueue's `tasCache` does.

A flavor's capacity is memoized in layers, and a change of usage updates only the leaves that it affects:
the tree, minus daemon pods (idle), minus other pods (Kueue's `simulateEmpty`), minus Workloads (current).
"""

from collections.abc import Iterable

from kueueui.diagnosis.state.node_capacity import list_flavor_nodes
from kueueui.diagnosis.state.node_usage import get_node_usage
from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.diagnosis.state.usage_subtractor import UsageSubtractor, UsageTerms
from kueueui.records.queues import ResourceFlavor, Topology
from kueueui.scheduler.releases import Feature
from kueueui.scheduler.topology.flavor_snapshot import FlavorSnapshot
from kueueui.scheduler.topology.snapshot import TopologySnapshot
from kueueui.scheduler.topology.tree import TopologyTree


def build_topology_snapshot(store: ObjectStore, flavor_names: Iterable[str]) -> TopologySnapshot | None:
    """Return a private snapshot of the current capacity, with the usage of the admitted Workloads of every cohort.

    Returns None if none of `flavor_names` has a Topology, or if the Nodes could not be read.
    """
    names = [name for name in dict.fromkeys(flavor_names) if get_topology_tree(store, name)]
    if not names:
        return None
    current = {name: _get_current_flavor(store, name) for name in names}
    return TopologySnapshot(current, store.features, _get_empty_snapshot(store, tuple(names)))


def get_empty_flavors(store: ObjectStore) -> dict[str, FlavorSnapshot]:
    """Return the shared capacity of each flavor that has a Topology, without the usage of Workloads."""
    names = (flavor.name for flavor in store.list_objects(ResourceFlavor))
    return {name: _get_empty_flavor(store, name) for name in names if get_topology_tree(store, name)}


@memoize_rule
def get_current_snapshot(store: ObjectStore, flavor_names: tuple[str, ...]) -> TopologySnapshot:
    """Return a shared snapshot of the current capacity. Copy it before changing its usage."""
    return build_topology_snapshot(store, flavor_names) or TopologySnapshot({}, store.features)


@memoize_rule
def get_idle_snapshot(store: ObjectStore, flavor_names: tuple[str, ...]) -> TopologySnapshot:
    """Return a shared snapshot of the capacity once every pod that can end has ended."""
    flavors = {name: _get_idle_flavor(store, name) for name in flavor_names if get_topology_tree(store, name)}
    return TopologySnapshot(flavors, store.features)


@memoize_rule
def _get_empty_snapshot(store: ObjectStore, flavor_names: tuple[str, ...]) -> TopologySnapshot:
    return TopologySnapshot({name: _get_empty_flavor(store, name) for name in flavor_names}, store.features)


@memoize_rule
def get_topology_tree(store: ObjectStore, flavor_name: str) -> TopologyTree | None:
    flavor = store.get_object(ResourceFlavor, flavor_name)
    topology = store.get_object(Topology, flavor.topology) if flavor and flavor.topology else None
    if not flavor or not topology or not topology.levels or store.get_coverage_gap("Node"):
        return None
    return TopologyTree(topology.levels, list_flavor_nodes(store, flavor), flavor.tolerations)


@memoize_rule
def _get_idle_flavor(store: ObjectStore, name: str) -> FlavorSnapshot:
    tree = get_topology_tree(store, name)
    if tree is None:
        raise ValueError(f"flavor {name!r} has no TopologyTree")
    flavor = FlavorSnapshot(tree)
    flavor.subtract_node_usage(get_node_usage(store).get_pod_usage("daemon pods"))
    return flavor


@memoize_rule
def _get_empty_flavor(store: ObjectStore, name: str) -> FlavorSnapshot:
    return _get_subtractor(store, name, "empty").subtract_terms(_list_pod_terms(store, name))


@memoize_rule
def _get_current_flavor(store: ObjectStore, name: str) -> FlavorSnapshot:
    usage = get_node_usage(store).get_workload_usage(_get_usage_scope(store, name))
    terms = _list_pod_terms(store, name) | {("workloads", 1): usage}
    return _get_subtractor(store, name, "current").subtract_terms(terms)


@memoize_rule
def _get_subtractor(store: ObjectStore, name: str, layer: str) -> UsageSubtractor:
    """Each `layer` has its own instance, which is retained until the idle capacity changes."""
    return UsageSubtractor(_get_idle_flavor(store, name))


def _list_pod_terms(store: ObjectStore, name: str) -> UsageTerms:
    """Return the usage of the pods that no Workload's topology assignment covers."""
    usage, coverage = get_node_usage(store), store.coverage
    terms: UsageTerms = {
        ("other pods", 1): usage.get_pod_usage("other pods"),
        ("inferred workloads", -1): usage.get_inferred_usage(_get_usage_scope(store, name)),
    }
    if coverage.namespaces is not None or "Workload" in coverage.unread:
        # Where a namespace's Workloads were not read, its pods stand in for their topology assignments.
        read_namespaces = {holder.namespace for holder in usage.get_holders().values()}
        if "Workload" not in coverage.unread:
            read_namespaces.update(coverage.namespaces or ())
        for namespace, pod_usage in usage.get_placed_pod_usage().items():
            if namespace not in read_namespaces:
                terms[f"placed pods of {namespace}", 1] = pod_usage
    return terms


def _get_usage_scope(store: ObjectStore, name: str) -> str | None:
    """Return the flavor whose Workloads take capacity of flavor `name`, or None if those of every flavor do."""
    has_node_leaves = _get_idle_flavor(store, name).tree.has_node_leaves
    return None if has_node_leaves and Feature.TAS_HANDLE_OVERLAPPING_FLAVORS in store.features else name

"""A flavor's nodes by topology domain, and the domain that comes closest to holding a waiting job."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

from kueueui.diagnosis.queues.usage_summary import build_job_summary
from kueueui.records.base import MilliQuantity
from kueueui.records.job_diagnosis import JobDiagnosis, ResourceGroupRequest
from kueueui.records.pods import HOSTNAME_LABEL
from kueueui.records.queues import ResourceFlavor
from kueueui.scheduler.releases import Features
from kueueui.scheduler.topology.flavor_snapshot import FlavorSnapshot
from kueueui.scheduler.topology.obstruction import find_target_leaves
from kueueui.scheduler.topology.snapshot import TopologySnapshot
from kueueui.scheduler.topology.tree import TopologyTree
from kueueui.simulation.capacity.node_loads import DAEMON_PODS_KEY, OTHER_PODS_KEY, NodeLoad

type NodeState = Literal["free", "partial", "full", "cordoned", "unready"]

ZONE_LABEL = "topology.kubernetes.io/zone"
MISSING_VALUE = "(no label)"


class MapNode(NamedTuple):
    load: NodeLoad
    path: tuple[str, ...]  # its value of each level above the nodes
    state: NodeState
    allocatable_amount: MilliQuantity
    used_amount: MilliQuantity


@dataclass
class Domain:
    path: tuple[str, ...]
    nodes: list[MapNode] = field(default_factory=list)
    children: dict[str, Domain] = field(default_factory=dict)

    @cached_property
    def amounts_by_state(self) -> dict[str, MilliQuantity]:
        """Also has "allocatable". "stranded" is the part of "free" that is on partly used nodes."""
        totals = dict.fromkeys(("allocatable", "used", "free", "stranded", "cordoned", "unready"), 0)
        for _, _, state, allocatable, used in self.nodes:
            totals["allocatable"] += allocatable
            totals["used"] += used
            totals[state if state in ("cordoned", "unready") else "free"] += allocatable - used
            if state == "partial":
                totals["stranded"] += allocatable - used
        return totals


class ClosestDomain(NamedTuple):
    level: str
    path: tuple[str, ...]
    node_names: frozenset[str]
    fitting_count: int  # the job's pods that it could hold now
    pod_count: int


def select_resource(loads: Iterable[NodeLoad], quota_resources: Collection[str]) -> str:
    """Return the accelerator that has quota and that most nodes have, or else "cpu"."""
    counts = Counter(
        name
        for load in loads
        for name, allocatable in load.node.allocatable
        if allocatable and "/" in name and name in quota_resources
    )
    return min(counts, key=lambda name: (-counts[name], name), default="cpu")


def list_map_levels(topology_levels: Sequence[str], loads: Iterable[NodeLoad]) -> tuple[str, ...]:
    """Return the levels above the nodes. A flavor without a Topology is divided by zone."""
    if topology_levels:
        return tuple(level for level in topology_levels if level != HOSTNAME_LABEL)
    return (ZONE_LABEL,) if any(ZONE_LABEL in load.node.labels for load in loads) else ()


def build_domain_tree(loads: Iterable[NodeLoad], levels: Sequence[str], resource: str) -> Domain:
    root = Domain(())
    nodes = (_build_map_node(load, levels, resource) for load in loads)
    for node in sorted(nodes, key=lambda item: [*map(_split_numbers, (*item.path, item.load.node.name))]):
        domain = root
        domain.nodes.append(node)
        for value in node.path:
            domain = domain.children.get(value) or domain.children.setdefault(value, Domain((*domain.path, value)))
            domain.nodes.append(node)
    return root


@lru_cache(maxsize=1024)
def _split_numbers(name: str) -> tuple[str, ...]:
    """Return a sort key by which "r9" precedes "r10"."""
    return tuple([part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)])


def _build_map_node(load: NodeLoad, levels: Sequence[str], resource: str) -> MapNode:
    node = load.node
    allocatable = dict(node.allocatable).get(resource, 0)
    used = min(allocatable, sum([usage.get(resource, 0) for usage in load.usage_by_job.values()]))
    # Daemon pods run on every node, so they do not make one partly used.
    daemon_usage = load.usage_by_job.get(DAEMON_PODS_KEY, {}).get(resource, 0)
    state: NodeState = "full" if used == allocatable else "partial" if used > daemon_usage else "free"
    if not load.is_schedulable:
        state = "cordoned" if node.ready else "unready"
    return MapNode(load, tuple([node.labels.get(level, MISSING_VALUE) for level in levels]), state, allocatable, used)


def find_closest_domain(
    group: ResourceGroupRequest,
    flavor: ResourceFlavor,
    levels: tuple[str, ...],
    loads: Collection[NodeLoad],
    holders: Mapping[str, JobDiagnosis],
    features: Features,
) -> ClosestDomain | None:
    """Return the domain that holds the most pods of `group` now, of those that could ever hold all of them.

    As in the job's verdict, a domain that no endless job occupies comes first. None unless `group` requires a level.
    `holders` may omit the jobs that will end.
    """
    placement = group.placement
    level = placement.topology.required if placement and placement.topology else ""
    if placement is None or level not in levels:
        return None
    tree = TopologyTree(levels, (load.node for load in loads), flavor.tolerations)

    def build_snapshot(counted_keys: set[str] | None) -> TopologySnapshot:
        snapshot = FlavorSnapshot(tree)
        usage = {
            load.node.name: load.sum_usage(keys)
            for load in loads
            if (keys := load.usage_by_job if counted_keys is None else counted_keys.intersection(load.usage_by_job))
        }
        snapshot.subtract_node_usage(usage)
        return TopologySnapshot({flavor.name: snapshot}, features)

    requests, current = [(group, flavor.name)], build_snapshot(None)
    unqueued_keys = {DAEMON_PODS_KEY, OTHER_PODS_KEY}
    indefinite_keys = {key for key, holder in holders.items() if build_job_summary(holder).is_indefinite}
    for counted_keys in (unqueued_keys | indefinite_keys, unqueued_keys, {DAEMON_PODS_KEY}):
        future = build_snapshot(counted_keys)
        if future.has_capacity(requests) and (leaf_ids := find_target_leaves(current, future, requests)):
            leaves, depth = [tree.leaf_indexes[leaf_id] for leaf_id in leaf_ids], levels.index(level)
            path = tree.values[-1][leaves[0]][: depth + 1]
            counts = current.flavors[flavor.name].get_counts(placement)
            fitting_count = counts.pods[depth][tree.values[depth].index(path)] if counts else 0
            node_names = frozenset(node.name for leaf in leaves for node in tree.leaf_nodes[leaf])
            return ClosestDomain(level, path, node_names, min(fitting_count, placement.count), placement.count)
    return None

"""Finds the jobs that are in the way of the first pending jobs that wait for nodes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from msgspec.structs import replace

from kueueui.diagnosis.queues.usage_summary import build_job_summary
from kueueui.diagnosis.rules.topology import can_place_when_idle, get_node_requests
from kueueui.diagnosis.state.node_usage import get_node_usage
from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.diagnosis.state.topology_cache import get_current_snapshot, get_idle_snapshot
from kueueui.records.base import FlavorResource, MilliQuantity
from kueueui.records.job_diagnosis import JobDiagnosis, ResourceGroupRequest
from kueueui.records.pods import DomainId, OtherPod
from kueueui.records.queue_state import JobSummary, TopologyObstruction
from kueueui.records.verdict import Ref
from kueueui.scheduler.topology.obstruction import find_obstruction, find_target_leaves
from kueueui.scheduler.topology.snapshot import TopologySnapshot

type _Requests = tuple[tuple[ResourceGroupRequest, str], ...]

# Each search costs milliseconds on a large cluster, and is repeated after every admission.
_MAX_SEARCHES_PER_QUEUE = 8
_MAX_POSITION = 200
_MAX_STORED_HOLDERS = 10


def find_topology_obstructions(
    store: ObjectStore, diagnoses: Iterable[JobDiagnosis], available: Mapping[FlavorResource, MilliQuantity]
) -> tuple[TopologyObstruction, ...]:
    """Return the obstructions of the first distinct requests among `diagnoses`, which are in queue order."""
    obstructions: dict[tuple[ResourceGroupRequest, ...], TopologyObstruction | None] = {}
    for diagnosis in islice(diagnoses, _MAX_POSITION):
        request = diagnosis.workload_request
        if request and diagnosis.wait_reasons.topology_full and request.groups not in obstructions:
            groups = [group for group in request.min_groups or request.groups if group.placement and group.flavors]
            requests = tuple((group, _select_flavor(store, group, available)) for group in groups)
            obstructions[request.groups] = _search_obstruction(store, requests)
            if len(obstructions) == _MAX_SEARCHES_PER_QUEUE:
                break
    return tuple(replace(obstruction, groups=groups) for groups, obstruction in obstructions.items() if obstruction)


def _select_flavor(
    store: ObjectStore, group: ResourceGroupRequest, available: Mapping[FlavorResource, MilliQuantity]
) -> str:
    def rank_flavor(flavor: str) -> tuple[bool, bool]:
        has_quota = all(amount <= available.get((flavor, resource), 0) for resource, amount in group.requests)
        return can_place_when_idle(store, [(group, flavor)]), has_quota

    return max(group.flavors, key=rank_flavor)


@memoize_rule
def _search_obstruction(store: ObjectStore, requests: _Requests) -> TopologyObstruction | None:
    flavor_names = tuple(sorted({flavor for _, flavor in requests}))
    current = get_current_snapshot(store, flavor_names)
    if current.has_capacity(requests):
        return None
    if not current.empty.has_capacity(requests):
        return _find_unplaced_pods(store, current, requests)
    # A job that may never end is named only if no domain can be had without it.
    indefinite_snapshot = _get_snapshot_of_indefinite_jobs(store, flavor_names)
    includes_indefinite = not indefinite_snapshot.has_capacity(requests)
    leaf_ids = find_target_leaves(current, current.empty if includes_indefinite else indefinite_snapshot, requests)
    holders_by_leaf, indefinite = _index_holders(store)
    holders = {holder.key: holder for leaf_id in leaf_ids for holder in holders_by_leaf.get(leaf_id, ())}
    keys = [key for key in holders if includes_indefinite or key not in indefinite]
    keys.sort(key=lambda key: (key not in indefinite, holders[key].namespace, holders[key].name, key))
    obstruction = find_obstruction(current, requests, {key: holders[key].topology_usage for key in keys})
    if obstruction is None:
        return None
    return TopologyObstruction(
        level=obstruction.level,
        domain=obstruction.domain,
        holders=tuple(build_job_summary(holders[key]) for key in obstruction.keys[:_MAX_STORED_HOLDERS]),
        holder_count=len(obstruction.keys),
    )


def _find_unplaced_pods(store: ObjectStore, current: TopologySnapshot, requests: _Requests) -> TopologyObstruction:
    """Name the largest pods without a topology assignment on the nodes where `requests` would go."""
    idle = get_idle_snapshot(store, tuple(sorted({flavor for _, flavor in requests})))
    leaf_ids = find_target_leaves(current.empty, idle, requests)
    node_names = {
        node.name
        for flavor in idle.flavors.values()
        for leaf_id in leaf_ids & flavor.tree.leaf_indexes.keys()
        for node in flavor.tree.leaf_nodes[flavor.tree.leaf_indexes[leaf_id]]
    }
    requested = {
        name: value for group, _ in requests if group.placement for name, value in group.placement.spec.requests
    }
    entries = []
    for pod in (pod for name in node_names for pod in get_node_usage(store).list_node_pods(name, "other pods")):
        usage = [(name, value) for name, value in get_node_requests(pod.spec) if value and requested.get(name)]
        namespace, name = (pod.pod_namespace, pod.pod_name) if isinstance(pod, OtherPod) else (pod.namespace, pod.name)
        if usage:
            summary = JobSummary(
                Ref("Pod", namespace, name), "", usage=tuple((("", key), value) for key, value in usage)
            )
            entries.append((-sum(value / requested[key] for key, value in usage), namespace, name, summary))
    holders = tuple(entry[-1] for entry in sorted(entries, key=lambda entry: entry[:-1])[:_MAX_STORED_HOLDERS])
    return TopologyObstruction(holders=holders, holder_count=len(entries), has_unplaced_pods=True)


@memoize_rule
def _index_holders(store: ObjectStore) -> tuple[Mapping[DomainId, Sequence[JobDiagnosis]], Mapping[str, JobDiagnosis]]:
    """Return the jobs on each leaf, and by key those that may never end."""
    holders_by_leaf, indefinite = defaultdict(list), {}
    for holder in get_node_usage(store).get_holders().values():
        for item in holder.topology_usage:
            for leaf_id, _ in item.domains:
                holders_by_leaf[leaf_id].append(holder)
        if holder.long_running or holder.orphan or any(cause.blocks for cause in holder.causes):
            indefinite[holder.key] = holder
    return holders_by_leaf, indefinite


@memoize_rule
def _get_snapshot_of_indefinite_jobs(store: ObjectStore, flavor_names: tuple[str, ...]) -> TopologySnapshot:
    snapshot = get_current_snapshot(store, flavor_names).empty.copy()
    for holder in _index_holders(store)[1].values():
        snapshot.add_usage(holder.topology_usage)
    return snapshot

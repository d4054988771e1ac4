"""Rules for pods that Kueue cannot place on a flavor's Topology, even once every other job has ended."""

from collections.abc import Iterable, Sequence
from itertools import islice, product

from kueueui.diagnosis.cause_factories import build_cause, build_record_ref, build_ref, build_resubmit_remedy
from kueueui.diagnosis.rules.max_quota import PodSetResources
from kueueui.diagnosis.rules.node_health import build_node_remedy, describe_out_of_service, restore_node
from kueueui.diagnosis.state.node_capacity import list_flavor_nodes
from kueueui.diagnosis.state.node_usage import get_node_usage
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.topology_cache import get_idle_snapshot, get_topology_tree
from kueueui.formatting import format_count, format_list, format_quoted_list, format_resource_list, join_sentences
from kueueui.records.base import KUEUE_PREFIX, ResourceList
from kueueui.records.job_diagnosis import PodPlacement, ResourceGroupRequest
from kueueui.records.pods import PodSpec, TopologyRequest
from kueueui.records.queues import ResourceFlavor
from kueueui.records.verdict import Cause, Remedy
from kueueui.scheduler.pod_requests import compute_pod_requests, intern_resources
from kueueui.scheduler.releases import Feature
from kueueui.scheduler.topology.flavor_snapshot import FlavorSnapshot
from kueueui.scheduler.topology.snapshot import TopologyRequests, TopologySnapshot
from kueueui.scheduler.topology.tree import TopologyTree

# A job with more combinations of flavors than this is assumed to fit one of them.
_MAX_FLAVOR_COMBINATIONS = 64
_ADD_NODES_REMEDY = Remedy("An admin can add nodes.")


def group_pod_sets(store: ObjectStore, pod_sets: Iterable[PodSetResources]) -> list[list[PodSetResources]]:
    """Group the pod sets that share a `podSetGroupName`. They are assigned the same flavors, and placed together."""
    groups: dict[str | int, list[PodSetResources]] = {}
    for index, resources in enumerate(pod_sets):
        topology = resources.pod_set.topology
        name = topology.group if topology else ""
        groups.setdefault(name if name and store.has_feature(Feature.POD_SET_GROUPS) else index, []).append(resources)
    return list(groups.values())


def get_node_requests(spec: PodSpec) -> ResourceList:
    """Return what a pod takes of its node. Unlike its quota, this is not subject to exclusions or transformations."""
    return intern_resources(sorted(compute_pod_requests(spec).items()))


def build_placement(members: Sequence[PodSetResources], delayed_flavors: tuple[str, ...] = ()) -> PodPlacement:
    """Kueue's `findLeaderAndWorkers`: the larger pod set of a group is the workers, whose constraints apply to both."""
    workers, *others = sorted(members, key=lambda member: -member.pod_count)
    leader = others[0] if others and others[0].pod_count else None
    spec = workers.spec
    return PodPlacement(
        count=workers.pod_count,
        spec=PodSpec(
            requests=get_node_requests(spec),
            node_selector=spec.node_selector,
            node_affinity=spec.node_affinity,
            tolerations=spec.tolerations,
        ),
        topology=workers.pod_set.topology,
        leader_pod_set=leader.pod_set.name if leader else "",
        worker_pod_set=workers.pod_set.name if others else "",
        leader_requests=get_node_requests(leader.spec) if leader else (),
        delayed_flavors=delayed_flavors,
    )


def can_place_when_idle(store: ObjectStore, requests: TopologyRequests) -> bool:
    """Return whether `requests` fit together once all other jobs have ended. True if the capacity is unknown."""
    flavor_names = tuple(sorted({flavor for group, flavor in requests if group.placement}))
    return not flavor_names or get_idle_snapshot(store, flavor_names).has_idle_capacity(requests)


def check_unread_nodes(store: ObjectStore, requests: TopologyRequests) -> Cause | None:
    """Return an `unknown` cause if the admission of `requests` depends on Nodes that were not read."""
    flavors = (store.get_object(ResourceFlavor, name) for group, name in requests if group.is_placed_in(name))
    names = list(dict.fromkeys(flavor.name for flavor in flavors if flavor and flavor.topology))
    if not names or not (gap := store.get_coverage_gap("Node")):
        return None
    message = (
        f"Its quota is free, but in the flavor {format_quoted_list(names)} Kueue admits a job only if the nodes can "
        f"hold its pods. The Nodes were not read: {gap}."
    )
    objects = [build_ref("ResourceFlavor", name) for name in names]
    return build_cause("unknown", "nobody", "it depends on Nodes that were not read", message, objects)


def check_joint_placement(store: ObjectStore, groups: Sequence[ResourceGroupRequest]) -> Cause | None:
    """Return a cause if `groups`, which can each be placed alone, cannot be placed together in any flavors."""
    placed = [group for group in groups if group.placement and group.placement.count]
    if len({group.pod_set for group in placed}) < 2:
        return None
    combinations = product(*([(group, flavor) for flavor in group.flavors] for group in placed))
    if any(can_place_when_idle(store, requests) for requests in islice(combinations, _MAX_FLAVOR_COMBINATIONS)):
        return None
    if next(combinations, None):
        return None
    flavors = list(dict.fromkeys(flavor for group in placed for flavor in group.flavors))
    pod_sets = dict.fromkeys(
        f'{_format_pods(group.placement)} for "{group.pod_set}"' for group in placed if group.placement
    )
    message = (
        f"The job needs {format_list(pod_sets)}. Even when empty, the nodes of {format_quoted_list(flavors, 'or')} "
        "hold each of these, but not all at once in the order in which Kueue places them. "
        "Kueue checks the nodes as well as the quota."
    )
    return build_cause(
        "topology-no-fit",
        "submitter",
        "its queue's nodes cannot hold all of its pods at once",
        message,
        [build_ref("ResourceFlavor", name) for name in flavors],
        [build_resubmit_remedy("with fewer or smaller pods"), _ADD_NODES_REMEDY],
    )


def build_topology_too_small_cause(store: ObjectStore, placement: PodPlacement, flavor_names: Sequence[str]) -> Cause:
    """Build the cause for pods that fit the idle nodes of none of `flavor_names`."""
    if cause := next(filter(None, (_check_unusable_nodes(store, name, placement) for name in flavor_names)), None):
        return cause
    request = placement.topology or TopologyRequest()
    sentences, flavors_without_nodes = [], []
    has_unusable_flavor = False
    for name in flavor_names:
        flavor, tree = store.get_object(ResourceFlavor, name), get_topology_tree(store, name)
        if not flavor or not tree or not list_flavor_nodes(store, flavor):
            flavors_without_nodes.append(name)
        elif not tree.get_matching_leaves(placement.spec).indexes:
            has_unusable_flavor = True
            sentences.append(
                f'No node of the flavor "{name}" can be used: each is out of service, lacks a label that the job or '
                "the Topology asks for, or has a taint that the job does not tolerate."
            )
        else:
            without_daemons = TopologySnapshot({name: FlavorSnapshot(tree)}, store.features)
            sentences.append(_describe_idle_capacity(store, name, placement, without_daemons))
    if has_unusable_flavor:
        change = "with a nodeSelector and tolerations that suit a working node"
    elif request.required:
        change = (
            f"with {KUEUE_PREFIX}podset-preferred-topology in place of podset-required-topology, or with fewer pods"
        )
    else:
        change = "with smaller slices or fewer pods" if request.slice_level else "with fewer or smaller pods"
    required_level = "" if has_unusable_flavor else request.required
    constraints = [f"all on nodes with the same {required_level}"] if required_level else []
    if request.slice_level:
        layers = (request.slice_level, request.slice_size), *request.inner_slices
        constraints += [f"in slices of {size:,} that each share one {level}" for level, size in layers]
    return build_cause(
        "topology-no-fit",
        "submitter" if sentences else "admin",
        f"its pods must share one {required_level.rpartition('/')[2]}, and none is large enough"
        if required_level and sentences
        else "its queue's nodes cannot hold its pods",
        join_sentences(
            f"The job needs {', '.join([_format_pods(placement), *constraints])}.",
            *sentences,
            bool(flavors_without_nodes)
            and f"No node has the labels of the flavor {format_quoted_list(flavors_without_nodes)}.",
            "Kueue checks the nodes as well as the quota.",
        ),
        [build_ref("ResourceFlavor", name) for name in flavor_names],
        [build_resubmit_remedy(change) if sentences else None, _ADD_NODES_REMEDY],
    )


def _check_unusable_nodes(store: ObjectStore, flavor_name: str, placement: PodPlacement) -> Cause | None:
    """Return a cause for an admin if the flavor's nodes lack a level's label, or would suffice were all in service."""
    flavor, tree = store.get_object(ResourceFlavor, flavor_name), get_topology_tree(store, flavor_name)
    if not flavor or not tree or not (nodes := list_flavor_nodes(store, flavor)):
        return None
    labelled_nodes = [node for node in nodes if all(level in node.labels for level in tree.levels)]
    if labelled_nodes:
        restored_nodes = [restore_node(node) for node in labelled_nodes]
        faulty_nodes = [node for node, restored in zip(labelled_nodes, restored_nodes, strict=True) if node != restored]
        if not faulty_nodes:
            return None
        restored_flavor = FlavorSnapshot(TopologyTree(tree.levels, restored_nodes, flavor.tolerations))
        restored_flavor.subtract_node_usage(get_node_usage(store).get_pod_usage("daemon pods"))
        snapshot = TopologySnapshot({flavor_name: restored_flavor}, store.features)
        if not snapshot.has_capacity([(ResourceGroupRequest("", (), (flavor_name,), placement), flavor_name)]):
            return None
        headline, remedy = "the nodes that could hold its pods are out of service", build_node_remedy(faulty_nodes)
        detail = f"would hold them, but {describe_out_of_service(faulty_nodes)}"
    else:
        faulty_nodes = nodes
        missing_levels = format_list(level for level in tree.levels if level not in nodes[0].labels)
        headline, remedy = "no node has the labels of its queue's Topology", Remedy("Label the nodes with every level.")
        detail = f'lack labels of the Topology "{flavor.topology}", such as {missing_levels}, so Kueue ignores them'
    message = f'The job needs {_format_pods(placement)}. The nodes of the flavor "{flavor_name}" {detail}.'
    objects = [build_record_ref(record) for record in (flavor, *faulty_nodes)]
    return build_cause("topology-no-fit", "admin", headline, message, objects, [remedy])


def _describe_idle_capacity(
    store: ObjectStore, flavor_name: str, placement: PodPlacement, without_daemons: TopologySnapshot
) -> str:
    count = get_idle_snapshot(store, (flavor_name,)).get_max_pod_count(flavor_name, placement)
    required_level = placement.topology.required if placement.topology else ""
    subject = (
        f'the largest {required_level} of the flavor "{flavor_name}" holds'
        if required_level
        else f'the usable nodes of "{flavor_name}" hold'
    )
    if count >= placement.count:
        return f"Even when empty, {subject} the workers, but not the leader with them."
    sentence = f"Even when empty, {subject} only {count:,}"
    if required_level and placement.leader_pod_set:
        sentence += " beside the leader"
    if without_daemons.get_max_pod_count(flavor_name, placement) > count:
        sentence += ", because DaemonSet pods take part of each node"
    return f"{sentence}."


def _format_pods(placement: PodPlacement) -> str:
    text = f"{format_count(placement.count, 'pod')} of {format_resource_list(placement.spec.requests)}"
    return f"{text} with a leader pod" if placement.leader_pod_set else text

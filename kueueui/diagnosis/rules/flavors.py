"""Flavor eligibility: the flavors of a ClusterQueue that match a pod set's tolerations, affinity and topology."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kueueui.diagnosis.cause_factories import build_cause, build_ref, build_resubmit_remedy
from kueueui.diagnosis.render.kubectl import build_kubectl_command
from kueueui.diagnosis.render.suggestions import find_close_match
from kueueui.diagnosis.rules.max_quota import PodSetResources
from kueueui.diagnosis.rules.queue_resolution import is_topology_enabled, list_flavor_names
from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.formatting import (
    format_count,
    format_list,
    format_quoted_list,
    format_selector,
    format_taint,
    join_sentences,
)
from kueueui.records.base import KUEUE_PREFIX, Selector, StringPairs
from kueueui.records.job_diagnosis import PodPlacement, ResourceGroupRequest
from kueueui.records.pods import PodSpec, Toleration, TopologyRequest
from kueueui.records.queues import ClusterQueue, ResourceFlavor, Topology
from kueueui.records.verdict import Cause, Remedy
from kueueui.scheduler.label_matching import find_unmet_node_requirements, find_untolerated_taints
from kueueui.scheduler.releases import Feature

_REJECTION_HEADLINES = {
    "flavor-taint-untolerated": "it does not tolerate a taint on the nodes that its queue offers",
    "flavor-selector-mismatch": "it asks for nodes that its queue does not offer",
    "topology-no-fit": "its queue's nodes cannot be chosen in the way that it asks",
}


class NodeConstraints(NamedTuple):
    """The fields of a pod set that restrict which nodes its pods can use."""

    selector: StringPairs
    affinity: tuple[Selector, ...]
    tolerations: tuple[Toleration, ...]
    topology: TopologyRequest | None

    @classmethod
    def from_spec(cls, spec: PodSpec, topology: TopologyRequest | None) -> NodeConstraints:
        return cls(spec.node_selector, spec.node_affinity, spec.tolerations, topology)

    @property
    def spec(self) -> PodSpec:
        return PodSpec(node_selector=self.selector, node_affinity=self.affinity, tolerations=self.tolerations)

    @property
    def label_keys(self) -> set[str]:
        return {key for key, _ in self.selector} | {item.key for term in self.affinity for item in term}


class FlavorRejection(NamedTuple):
    """One reason for which a pod set cannot use a flavor."""

    flavor: str
    code: str
    reason: str  # completes 'The flavor "NAME" ...'
    fix: str  # completes "Delete the job and submit it again ..."
    is_selected: bool = False  # the pod set's node selector or affinity names one of the flavor's label keys


class EligibleFlavors(NamedTuple):
    flavors: tuple[str, ...]
    rejections: tuple[FlavorRejection, ...]
    has_topology: bool  # at least one of `flavors` has a Topology


@memoize_rule
def find_eligible_flavors(
    store: ObjectStore,
    queue_name: str,
    group_index: int,
    pod_set_constraints: tuple[NodeConstraints, ...],
    topology_optional: bool,
) -> EligibleFlavors:
    """Return the flavors of one resource group that satisfy all of `pod_set_constraints`.

    A flavor whose ResourceFlavor is missing counts as eligible. With `topology_optional`, a flavor without a
    Topology is not checked against topology requests.
    """
    queue = store.get_object(ClusterQueue, queue_name)
    assert queue
    queue_flavors = {name: store.get_object(ResourceFlavor, name) for name in list_flavor_names(queue)}
    names = [flavor_quotas.flavor for flavor_quotas in queue.groups[group_index].flavors]
    flavors = [flavor for name in names if (flavor := queue_flavors[name])]
    group_label_keys = {key for flavor in flavors for key, _ in flavor.node_labels}
    topology_enabled = is_topology_enabled(store)
    all_have_topology = all(flavor.topology for flavor in queue_flavors.values() if flavor)
    rejections: list[FlavorRejection] = []
    for flavor in flavors:
        own_label_keys = {key for key, _ in flavor.node_labels}
        should_check_topology = topology_enabled and (flavor.topology or not topology_optional)
        first_index = len(rejections)
        for constraints in pod_set_constraints:
            by_own_keys = list(_check_node_constraints(flavor, constraints, own_label_keys))
            by_group_keys = list(_check_node_constraints(flavor, constraints, group_label_keys))
            if bool(by_own_keys) == bool(by_group_keys):
                rejections += by_own_keys if Feature.PER_FLAVOR_LABEL_KEYS in store.features else by_group_keys
            else:
                rejections += by_own_keys if store.has_feature(Feature.PER_FLAVOR_LABEL_KEYS) else by_group_keys
            if should_check_topology and (
                rejection := _check_topology_request(store, flavor, constraints.topology, all_have_topology)
            ):
                rejections.append(rejection)
        if any(not own_label_keys.isdisjoint(constraints.label_keys) for constraints in pod_set_constraints):
            rejections[first_index:] = [item._replace(is_selected=True) for item in rejections[first_index:]]
    rejected_names = {rejection.flavor for rejection in rejections}
    return EligibleFlavors(
        flavors=tuple(name for name in names if name not in rejected_names),
        rejections=tuple(dict.fromkeys(rejections)),
        has_topology=topology_enabled
        and any(flavor.topology for flavor in flavors if flavor.name not in rejected_names),
    )


def _check_node_constraints(
    flavor: ResourceFlavor, constraints: NodeConstraints, label_keys: set[str]
) -> Iterator[FlavorRejection]:
    """Check the flavor's taints and node labels. Requirements on keys outside `label_keys` are ignored."""
    if taints := find_untolerated_taints(flavor.taints, constraints.tolerations + flavor.tolerations):
        taints_text = format_list(map(format_taint, taints))
        reason = f"has the taint {taints_text}, which the job does not tolerate"
        yield FlavorRejection(flavor.name, "flavor-taint-untolerated", reason, f"with a toleration for {taints_text}")
    labels = dict(flavor.node_labels)
    if unmet_requirements := find_unmet_node_requirements(constraints.spec, labels, label_keys):
        unmet_keys = [requirement.key for requirement in unmet_requirements]
        actual = format_list(f"{key}={labels[key]}" for key in unmet_keys if key in labels)
        requested = format_selector(unmet_requirements)
        reason = f"has {f'nodes with {actual}' if actual else 'no such label'}, while the job asks for {requested}"
        fix = f"with {actual} in its nodeSelector or affinity" if actual else f"without asking for {requested}"
        yield FlavorRejection(flavor.name, "flavor-selector-mismatch", reason, fix)


def apply_fixes(placement: PodPlacement, flavor: ResourceFlavor, rejection_codes: set[str]) -> PodPlacement:
    """Return `placement` without the constraints for which `flavor` rejects it."""
    spec = placement.spec
    tolerations = (Toleration(taint.key, "Exists") for taint in flavor.taints)
    spec = replace(spec, tolerations=(*spec.tolerations, *tolerations))
    if "flavor-selector-mismatch" in rejection_codes:
        spec = replace(spec, node_selector=(), node_affinity=())
    return replace(placement, spec=spec, topology=None if "topology-no-fit" in rejection_codes else placement.topology)


def has_topology_request(request: TopologyRequest | None) -> bool:
    return request is not None and (request.unconstrained is not None or bool(_list_levels(request)))


def _list_levels(request: TopologyRequest) -> list[str]:
    levels = request.required, request.preferred, request.slice_level, *(level for level, _ in request.inner_slices)
    return list(filter(None, levels))


def _check_topology_request(
    store: ObjectStore, flavor: ResourceFlavor, request: TopologyRequest | None, all_have_topology: bool
) -> FlavorRejection | None:
    def build_rejection(reason: str, fix: str) -> FlavorRejection:
        return FlavorRejection(flavor.name, "topology-no-fit", reason, fix)

    if not request or not has_topology_request(request):
        if flavor.topology and not (all_have_topology and store.has_feature(Feature.IMPLIED_TOPOLOGY)):
            fix = f'with the annotation {KUEUE_PREFIX}podset-unconstrained-topology: "true" on its pod template'
            return build_rejection("takes only jobs that ask for a topology", fix)
        return None
    if request.unconstrained is False and not _list_levels(request):
        annotation = f"{KUEUE_PREFIX}podset-unconstrained-topology"
        return build_rejection(
            f'cannot take a job with {annotation}: "false", which Kueue reads as a topology request without a level',
            f'with {annotation}: "true"' if flavor.topology else f"without the annotation {annotation}",
        )
    if not flavor.topology:
        return build_rejection("has no Topology, and the job asks for one", "without its topology annotations")
    topology = store.get_object(Topology, flavor.topology)
    for level in _list_levels(request):
        if topology and level not in topology.levels:
            levels = [suggestion] if (suggestion := find_close_match(level, topology.levels)) else topology.levels
            return build_rejection(
                f'has no topology level "{level}"', f"with the level {format_quoted_list(levels, 'or')}"
            )
    return None


@memoize_rule
def _get_topology_flavors(store: ObjectStore, queue_name: str) -> tuple[frozenset[str], bool]:
    """Return the names of the queue's flavors that have a Topology, and whether all of its flavors do."""
    queue = store.get_object(ClusterQueue, queue_name)
    names = list_flavor_names(queue) if queue and is_topology_enabled(store) else []
    topology_flavors = frozenset(
        name for name in names if (flavor := store.get_object(ResourceFlavor, name)) and flavor.topology
    )
    return topology_flavors, len(topology_flavors) == len(names)


def check_topology_flavors(
    store: ObjectStore,
    queue_name: str,
    pod_sets: Sequence[PodSetResources],
    group_requests: Sequence[ResourceGroupRequest],
) -> Iterator[Cause]:
    """Yield a cause for each pod set that is not assigned exactly one flavor with a Topology, as Kueue requires."""
    topology_flavors, all_have_topology = _get_topology_flavors(store, queue_name)
    for resources in pod_sets if topology_flavors else ():
        topology_request = resources.pod_set.topology
        if not resources.pod_count or (topology_request and topology_request.group):
            continue
        flavors_by_group = [
            group_request.flavors for group_request in group_requests if group_request.pod_set == resources.pod_set.name
        ]
        required_flavors = [
            flavors[0] for flavors in flavors_by_group if flavors and topology_flavors.issuperset(flavors)
        ]
        if len(required_flavors) > 1:
            yield build_cause(
                "topology-no-fit",
                "admin",
                "its queue splits what it needs between flavors that each place pods",
                f'In the ClusterQueue "{queue_name}" the job needs the flavors {format_quoted_list(required_flavors)} '
                "at once. Each has a Topology, and Kueue can place a pod by only one.",
                [
                    build_ref("ClusterQueue", queue_name),
                    *(build_ref("ResourceFlavor", name) for name in required_flavors),
                ],
                [
                    Remedy(
                        "Put those resources in one resource group.",
                        build_kubectl_command("edit", "clusterqueue", queue_name),
                    )
                ],
            )
        elif (
            not flavors_by_group
            and not resources.per_pod
            and (all_have_topology or has_topology_request(topology_request))
        ):
            yield build_cause(
                "topology-no-fit",
                "submitter",
                "its pods request nothing, so Kueue cannot choose nodes for them",
                f'The ClusterQueue "{queue_name}" places pods on the nodes of the flavor that provides what they '
                "request, "
                f'and the pods of "{resources.pod_set.name}" request nothing.',
                [build_ref("ClusterQueue", queue_name)],
                [build_resubmit_remedy("with resource requests")],
            )


def build_rejection_causes(queue_name: str, rejections: Sequence[FlavorRejection]) -> list[Cause]:
    """Build the causes for a pod set that has no usable flavor: one for each rejection code of the closest flavors.

    The closest flavors are those that the job selects, or else does not contradict, with the fewest rejections.
    Each remedy makes every change that one of those flavors needs.
    """
    by_flavor: dict[str, list[FlavorRejection]] = defaultdict(list)
    for rejection in dict.fromkeys(rejections):
        by_flavor[rejection.flavor].append(rejection)

    def rank_flavor(items: list[FlavorRejection]) -> tuple[bool, bool, int]:
        is_contradicted = any(item.code == "flavor-selector-mismatch" for item in items)
        return is_contradicted, not any(item.is_selected for item in items), len(items)

    best_rank = min(map(rank_flavor, by_flavor.values()), default=None)
    closest = [items for items in by_flavor.values() if rank_flavor(items) == best_rank]
    # A flavor with other codes is an alternative, and not a second obstacle.
    codes = {item.code for items in closest[:1] for item in items}
    changes = dict.fromkeys(" and ".join(dict.fromkeys(item.fix for item in items)) for items in closest[:3])
    remedy = build_resubmit_remedy(", or ".join(changes))
    causes = []
    for code, headline in _REJECTION_HEADLINES.items():
        if code in codes:
            matching = [item for items in closest for item in items if item.code == code]
            message = join_sentences(
                f'No flavor (kind of node) in the ClusterQueue "{queue_name}" can take the job.',
                *(f'The flavor "{rejection.flavor}" {rejection.reason}.' for rejection in matching[:5]),
                len(matching) > 5 and f"Not shown: {format_count(len(matching) - 5, 'more reason')}.",
            )
            objects = [build_ref("ResourceFlavor", rejection.flavor) for rejection in matching]
            causes.append(build_cause(code, "submitter", headline, message, objects, [remedy]))
    return causes

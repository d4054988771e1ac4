"""Finds what keeps an unschedulable pod off the present nodes."""

from collections.abc import Sequence

from msgspec.structs import replace

from kueueui.diagnosis.builder import DiagnosisBuilder
from kueueui.diagnosis.cause_factories import (
    build_cause,
    build_describe_pod_remedy,
    build_record_ref,
    build_resubmit_remedy,
)
from kueueui.diagnosis.render.kubectl import build_kubectl_command
from kueueui.diagnosis.rules import autoscalers, node_filters, storage
from kueueui.diagnosis.rules.assigned_flavors import get_submitted_spec, list_assigned_flavors
from kueueui.diagnosis.rules.device_supply import find_device_shortage
from kueueui.diagnosis.rules.full_nodes import build_full_nodes_cause
from kueueui.diagnosis.rules.node_health import build_node_remedy, describe_out_of_service, is_system_taint
from kueueui.diagnosis.state.node_capacity import get_free_capacity, list_flavor_nodes
from kueueui.formatting import (
    format_amount,
    format_labels,
    format_list,
    format_resource_amount,
    format_resource_list,
    format_resource_name,
    format_selector,
    format_taint,
    join_sentences,
)
from kueueui.records.pods import Node, Pod
from kueueui.records.verdict import Cause, Ref, Remedy, Who
from kueueui.scheduler.label_matching import find_unmet_node_requirements, find_untolerated_taints

_MAX_NAMED_NODES = 5
# The time in which kube-scheduler normally notices a new node.
_NODE_DISCOVERY_SECONDS = 60
# The time in which a new node normally becomes ready and loses its startup taints.
_NODE_STARTUP_SECONDS = 120
# A new node advertises its devices only after their driver is installed.
_DEVICE_STARTUP_SECONDS = 300


def _build_cause(who: Who, headline: str, message: str, objects: Sequence[Ref] = (), *remedies: Remedy | None) -> Cause:
    return build_cause("pods-unschedulable", who, headline, message, objects, remedies)


class NodeObstacleFinder:
    """Applies kube-scheduler's filters to `pod`. The first filter that leaves no node determines the cause."""

    def __init__(self, builder: DiagnosisBuilder, pod: Pod, job_pods: Sequence[Pod]) -> None:
        self._builder, self._store, self._pod, self._job_pods = builder, builder.store, pod, job_pods
        self._scheduler_message = node_filters.get_scheduler_message(pod)
        self._volumes = tuple(storage.iter_bound_volumes(builder.store, pod))
        self._flavors = list_assigned_flavors(builder)
        self._describe_remedy = build_describe_pod_remedy(pod, "Look at the pod.")

    def find_obstacle(self) -> Cause:
        """Return the cause for the present nodes. It is `unknown` if nothing explains the rejection."""
        store, spec = self._store, self._pod.spec
        if shortage := find_device_shortage(store, self._pod.namespace, spec):
            who, headline, explanation, remedy, culprit = shortage
            return _build_cause(who, headline, explanation, [culprit], remedy)
        if gap := store.get_coverage_gap("Node"):
            return self._explain_from_message(f"Nodes could not be read ({gap}).")
        nodes = node_filters.filter_nodes(store, spec, self._volumes)
        if not nodes.matching:
            return self._explain_unmatched_labels()
        if not nodes.large_enough:
            return self._check_new_device_nodes(nodes.matching) or self._explain_oversized_pod(nodes.matching)
        if not nodes.reachable:
            flavors = [build_record_ref(flavor) for flavor in self._flavors if flavor.node_labels]
            return storage.build_unreachable_volume_cause(self._volumes, flavors)
        if not nodes.tolerated:
            # A node in service that the job does not tolerate is usually in another pool.
            stopped_nodes = [
                node for node in nodes.reachable if node not in nodes.in_service and self._has_only_system_taints(node)
            ]
            if cause := self._check_starting_nodes(nodes.reachable):
                return cause
            if stopped_nodes or not nodes.in_service:
                return self._explain_stopped_nodes(stopped_nodes or nodes.reachable)
            return self._explain_taints(nodes.in_service)
        free_nodes = node_filters.list_free_nodes(store, spec, self._volumes)
        rejection = node_filters.find_late_rejection(self._scheduler_message)
        free_names = {node.name for node in free_nodes}
        full_nodes = [node for node in nodes.tolerated if node.name not in free_names]
        if not free_nodes and not (rejection and not node_filters.reports_full_nodes(self._scheduler_message)):
            return build_full_nodes_cause(self._builder, self._pod, full_nodes, self._job_pods)
        if rejection:
            # kube-scheduler stops at the first filter that rejects a node, so a full node may pass the later ones.
            own_node_names = {pod.node for pod in self._job_pods}
            other_nodes = [node for node in full_nodes if node.name not in own_node_names]
            if other_nodes and node_filters.reports_full_nodes(self._scheduler_message):
                cause = build_full_nodes_cause(self._builder, self._pod, other_nodes, self._job_pods)
                return replace(cause, message=f"{cause.message} Other nodes have room, but are excluded.")
            return self._build_rejection_cause(rejection)
        if not store.dependencies.has_passed(max(node.created_at for node in free_nodes) + _NODE_DISCOVERY_SECONDS):
            return _build_cause("nobody", "a node for its pods has just joined", "A new node has room for it.")
        return self._explain_from_message(f'The node "{free_nodes[0].name}" seems to have room.')

    def _has_only_system_taints(self, node: Node) -> bool:
        taints = find_untolerated_taints(node.taints, self._pod.spec.tolerations)
        return all(map(is_system_taint, taints))

    def _explain_from_message(self, context: str) -> Cause:
        """Build the cause from kube-scheduler's message alone. `context` says why the nodes do not explain it."""
        message, store = self._scheduler_message, self._store
        if store.get_coverage_gap("Node") and node_filters.reports_oversized_pod(self._pod):
            explanation = f"{context} The scheduler found that no node would hold the pod even if it were empty."
            remedy = build_resubmit_remedy("with more but smaller pods")
            return _build_cause(
                "submitter", "its pods are larger than any node that they may use", explanation, (), remedy
            )
        if node_filters.reports_full_nodes(message):
            explanation = f"{context} Whether one has room once other pods end is not known."
            return _build_cause("nobody", "the nodes have no room for its pods", explanation, (), self._describe_remedy)
        if rejection := node_filters.find_late_rejection(message):
            return self._build_rejection_cause(rejection)
        if store.get_coverage_gap("Node") and (rejection := node_filters.find_early_rejection(message)):
            return self._build_rejection_cause(rejection, context)
        explanation = f"{context} Why the scheduler places no pod is not known. An admin should look."
        headline = "the scheduler rejects every node, for a reason that is not known"
        return build_cause("unknown", "nobody", headline, explanation, (), [self._describe_remedy])

    def _build_rejection_cause(self, rejection: node_filters.SchedulerRejection, context: str = "") -> Cause:
        objects = storage.list_claim_refs(self._pod) if rejection.involves_claims else []
        message = context or "Kueue does not check this before it admits a job."
        remedy = build_resubmit_remedy(rejection.change) if rejection.change else None
        return _build_cause(rejection.who, rejection.headline, message, objects, remedy, self._describe_remedy)

    def _explain_unmatched_labels(self) -> Cause:
        store, spec = self._store, get_submitted_spec(self._builder, self._pod.spec)
        all_nodes = store.list_objects(Node)
        list_command = build_kubectl_command("get", "nodes", options=["--show-labels"])
        flavors = [flavor for flavor in self._flavors if flavor.node_labels]
        flavors = [
            flavor for flavor in flavors if set(flavor.node_labels) <= set(self._pod.spec.node_selector)
        ] or flavors
        for flavor in flavors:
            if not list_flavor_nodes(store, flavor):
                return _build_cause(
                    "admin",
                    f'no node belongs to the flavor "{flavor.name}" that it was given',
                    f'Kueue sent it to the flavor "{flavor.name}", which means nodes with '
                    f"{format_labels(flavor.node_labels)}, and there are none.",
                    [build_record_ref(flavor)],
                    Remedy("Add such nodes, or correct the flavor's nodeLabels.", list_command),
                )
        if not all_nodes:
            return _build_cause(
                "admin", "the cluster has no nodes", "The cluster has no nodes.", (), Remedy("Add nodes.")
            )
        if unmet := min((find_unmet_node_requirements(spec, node.labels) for node in all_nodes), key=len):
            remedy = build_resubmit_remedy("with a nodeSelector and affinity that some node meets")
            message = f"No node has {format_selector(unmet)}."
            return _build_cause("submitter", "no node has the labels that it asks for", message, (), remedy)
        refs = [build_record_ref(flavor) for flavor in flavors]
        for flavor in flavors:
            nodes = list_flavor_nodes(store, flavor)
            if unmet := min((find_unmet_node_requirements(spec, node.labels) for node in nodes), key=len):
                return _build_cause(
                    "submitter",
                    f'the flavor "{flavor.name}" that it was given conflicts with its node selector',
                    f'The job asks for {format_selector(unmet)}. Kueue chose the flavor "{flavor.name}" and added '
                    f"{format_labels(flavor.node_labels)}, and no node has both. Kueue compares only the labels "
                    "that a flavor lists.",
                    refs,
                    build_resubmit_remedy(f"without asking for {format_selector(unmet)}"),
                    Remedy("For later jobs, an admin can add that label's key to the nodeLabels of each flavor."),
                )
        added = tuple(pair for pair in self._pod.spec.node_selector if pair not in spec.node_selector)
        message = f"Kueue assigned it to nodes with {format_labels(added)}, and no node has all of those labels."
        remedy = Remedy("Restore such a node, or correct the flavors' nodeLabels.", list_command)
        return _build_cause("admin", "the nodes that Kueue chose for it do not exist", message, refs, remedy)

    def _explain_oversized_pod(self, nodes: Sequence[Node]) -> Cause:
        requests = node_filters.get_allocatable_requests(self._store, self._pod.spec)
        capacities = [get_free_capacity(self._store, node, "daemon pods") for node in nodes]
        sentences = []
        for name, value in requests:
            maximum = max(capacity.get(name, 0) for capacity in capacities)
            allocatable = max(dict(node.allocatable).get(name, 0) for node in nodes)
            if value and not allocatable and "/" in name:
                return _build_cause(
                    "admin",
                    f"no node that it may use offers {format_resource_name(name)}",
                    f"One pod needs {format_resource_amount(name, value)}, and no node that it may use advertises "
                    "any. The device plugin or driver may not be running there.",
                    [*map(build_record_ref, nodes[:_MAX_NAMED_NODES]), *map(build_record_ref, self._flavors)],
                    Remedy("Check the device plugin on those nodes, or add nodes that have the device."),
                )
            if value > maximum:
                sentences.append(
                    f"One pod needs {format_resource_amount(name, value)}; the largest node that it may use has "
                    f"{format_amount(name, maximum)}{' beside its DaemonSet pods' if maximum < allocatable else ''}."
                )
        message = join_sentences(
            join_sentences(*sentences)
            or f"One pod needs {format_resource_list(requests)}, and no node that it may use has all of that.",
            "Quota counts all nodes together, so Kueue did not notice.",
        )
        remedy = build_resubmit_remedy("with more but smaller pods")
        return _build_cause("submitter", "its pods are larger than any node", message, (), remedy)

    def _find_new_node(self, nodes: Sequence[Node], max_age_seconds: int) -> Node | None:
        """Return the newest of `nodes` that the pod will tolerate once it has started, if it is new enough."""
        candidates = (node for node in nodes if not node.unschedulable and self._has_only_system_taints(node))
        newest = max(candidates, key=lambda node: node.created_at, default=None)
        is_new = newest and not self._store.dependencies.has_passed(newest.created_at + max_age_seconds)
        return newest if is_new else None

    def _check_starting_nodes(self, nodes: Sequence[Node]) -> Cause | None:
        if not (node := self._find_new_node(nodes, _NODE_STARTUP_SECONDS)):
            return None
        return _build_cause(
            "nobody", "a node for its pods is starting", f'The new node "{node.name}" is not ready yet.'
        )

    def _check_new_device_nodes(self, nodes: Sequence[Node]) -> Cause | None:
        """Return a cause if a new node of a cloud's pool lacks only devices, which it may not advertise yet."""
        requests = node_filters.get_allocatable_requests(self._store, self._pod.spec)
        # Without a selector, any new node would match, whether or not it has devices.
        if not self._pod.spec.node_selector or not autoscalers.has_managed_node_pools(self._store):
            return None

        def lacks_only_devices(node: Node) -> bool:
            allocatable = dict(node.allocatable)
            lacking = (name for name, value in requests if value > allocatable.get(name, 0))
            return all("/" in name and not allocatable.get(name) for name in lacking)

        device_names = [name for name, value in requests if value and "/" in name]
        node = self._find_new_node(list(filter(lacks_only_devices, nodes)), _DEVICE_STARTUP_SECONDS)
        if not node or all(dict(node.allocatable).get(name) for name in device_names):
            return None
        message = f'The new node "{node.name}" does not advertise its devices yet.'
        return _build_cause("nobody", "a node for its pods is starting", message)

    def _explain_stopped_nodes(self, nodes: Sequence[Node]) -> Cause:
        message = f"Every node that could hold one is out of service: {describe_out_of_service(nodes)}."
        refs = [build_record_ref(node) for node in nodes[:_MAX_NAMED_NODES]]
        headline = "the nodes that could run it are out of service"
        return _build_cause("admin", headline, message, refs, build_node_remedy(nodes))

    def _explain_taints(self, nodes: Sequence[Node]) -> Cause:
        taints_by_node = {node.name: find_untolerated_taints(node.taints, self._pod.spec.tolerations) for node in nodes}
        closest = min(nodes, key=lambda node: (not self._has_only_system_taints(node), len(taints_by_node[node.name])))
        taints = taints_by_node[closest.name]
        taints_text = format_list(map(format_taint, taints))
        similar_nodes = [node for node in nodes if taints_by_node[node.name] == taints]
        refs = [build_record_ref(node) for node in similar_nodes[:_MAX_NAMED_NODES]]
        has_assigned_domain = any(flavor.topology for flavor in self._flavors)
        message = join_sentences(
            "Every node that could hold one has a taint that it does not tolerate,",
            f'such as {taints_text} on "{closest.name}".',
            has_assigned_domain and "Kueue assigned it to these nodes, and does not move it to others.",
        )
        command = build_kubectl_command("describe", "node", closest.name)
        node_remedy = Remedy("An admin can fix what the taint reports, and remove it.", command)
        if has_assigned_domain or self._has_only_system_taints(closest):
            return _build_cause("admin", "the nodes that could run it are tainted", message, refs, node_remedy)
        headline = "it does not tolerate the nodes that could run it"
        return _build_cause(
            "submitter", headline, message, refs, build_resubmit_remedy(f"with a toleration for {taints_text}")
        )

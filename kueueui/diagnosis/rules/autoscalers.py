"""Reads the Events of Cluster Autoscaler and Karpenter: whether a node is coming for a pod, or why none can."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from kueueui.diagnosis.cause_factories import quote_message
from kueueui.diagnosis.state.event_reasons import is_autoscaler_event
from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.formatting import format_timestamp
from kueueui.records.base import Timestamp
from kueueui.records.jobs import Event
from kueueui.records.pods import Node, PodSpec
from kueueui.records.verdict import Who

# Both autoscalers abandon a node that has not registered after 15 minutes.
_NODE_ARRIVAL_TIMEOUT_SECONDS = 20 * 60
# Each new attempt renews the Event, so a series of attempts has its own timeout.
_SCALE_UP_SERIES_TIMEOUT_SECONDS = 3600
_SCALE_UP_REASONS = ("TriggeredScaleUp", "Nominated")
# A suitable node group may exist, but cannot grow. Any other refusal means that no group's nodes suit the pod.
_CAPACITY_REFUSAL = re.compile(
    r"max node group size|max cluster .* limit|max total nodes|in backoff|not ready for scale-up"
    r"|(?i:exceed\w* .{0,40}quota|quota\b.{0,40} (exceeded|reached))"
    r"|exceed (provisioner )?limits|limits have been exhausted"
    r"|(has the|, had a) required offering|could not be reserved|reserved offering is full"
    r"|no (dynamic )?nodepools found|filtered out all"
)
# Both autoscalers report this only for a node group whose labels and taints suit the pod.
_SIZE_REFUSAL = re.compile(r"Insufficient |no instance type has enough resources|had the required resources")
_MANAGED_POOL_LABELS = frozenset(
    {"karpenter.sh/nodepool", "karpenter.sh/provisioner-name", "eks.amazonaws.com/nodegroup"}
    | {"cloud.google.com/gke-nodepool", "kubernetes.azure.com/agentpool"}
)
_INSTANCE_TYPE_LABEL = "node.kubernetes.io/instance-type"
# These distributions give their own name as the provider or the instance type, on any machine.
_NON_CLOUD_PROVIDERS = frozenset({"", "k3s", "rke2", "kind"})


class ScaleUp(NamedTuple):
    """An autoscaler's latest decision. `who` is "nobody" if a node is coming."""

    who: Who
    headline: str
    explanation: str
    is_pod_too_large: bool = False


def find_scale_up(store: ObjectStore, events: Iterable[Event]) -> ScaleUp | None:
    """Return the decision in the `events` of some unschedulable pods. A refusal for any of the pods prevails."""
    autoscaler_events = sorted(
        filter(is_autoscaler_event, events),
        key=lambda event: (event.last_seen, event.reason == "FailedScaleUp", event.reason in _SCALE_UP_REASONS),
    )
    latest_by_pod = {event.involved_object.uid: event for event in autoscaler_events}
    event = max(
        latest_by_pod.values(),
        key=lambda event: (event.reason not in _SCALE_UP_REASONS, event.last_seen, event.name),
        default=None,
    )
    if event is None:
        return None
    name = "Karpenter" if event.reason in ("Nominated", "FailedScheduling") else "Cluster Autoscaler"
    quotation = quote_message(name, event.message)
    is_refusal = event.reason not in _SCALE_UP_REASONS
    if event.reason == "FailedScaleUp" or (is_refusal and _CAPACITY_REFUSAL.search(event.message)):
        return ScaleUp("admin", "the autoscaler cannot add a node for its pods", f"No node is coming. {quotation}")
    if is_refusal:
        headline = "no node that the autoscaler can add suits its pods"
        return ScaleUp("submitter", headline, quotation, bool(_SIZE_REFUSAL.search(event.message)))
    deadline = min(event.last_seen + _NODE_ARRIVAL_TIMEOUT_SECONDS, event.first_seen + _SCALE_UP_SERIES_TIMEOUT_SECONDS)
    if store.dependencies.has_passed(deadline):
        explanation = f"A node was requested at {format_timestamp(event.first_seen)}, and has not arrived. {quotation}"
        return ScaleUp("admin", "the node that the autoscaler requested has not arrived", explanation)
    return ScaleUp("nobody", "the autoscaler is adding a node for its pods", f"A node is coming. {quotation}")


def describe_unseen_autoscaler(store: ObjectStore, spec: PodSpec, pending_since: Timestamp) -> str:
    """Return a sentence if a node may be coming for a pod that has no autoscaler's Event, or else ""."""
    if not _may_have_autoscaler(store, spec):
        return ""
    lacks_events = store.coverage.lacks_events or store.get_coverage_gap("Event")
    timeout = _SCALE_UP_SERIES_TIMEOUT_SECONDS if lacks_events else _NODE_ARRIVAL_TIMEOUT_SECONDS
    if store.dependencies.has_passed(pending_since + timeout):
        return ""
    reason = "Events were not read" if lacks_events else "neither Cluster Autoscaler nor Karpenter has answered"
    return f"Whether an autoscaler is adding a node is not known: {reason}."


def _may_have_autoscaler(store: ObjectStore, spec: PodSpec) -> bool:
    """Unread nodes, or pools that are all at zero, cannot show that there is no autoscaler."""
    if store.get_coverage_gap("Node") or has_managed_node_pools(store) or not store.list_objects(Node):
        return True
    selected_keys = {key for key, _ in spec.node_selector}
    selected_keys |= {item.key for term in spec.node_affinity for item in term if item.operator in ("In", "Exists")}
    return not _MANAGED_POOL_LABELS.isdisjoint(selected_keys)


@memoize_rule
def has_managed_node_pools(store: ObjectStore) -> bool:
    """Return whether some node belongs to a pool that an autoscaler may be able to grow.

    Cluster Autoscaler and Karpenter both match a node to its machine by its providerID, which Cluster API also sets.
    """
    return any(
        not _MANAGED_POOL_LABELS.isdisjoint(node.labels)
        or not _NON_CLOUD_PROVIDERS.issuperset([node.provider, node.labels.get(_INSTANCE_TYPE_LABEL, "")])
        for node in store.list_objects(Node)
    )

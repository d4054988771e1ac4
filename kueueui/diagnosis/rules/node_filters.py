"""Repeats kube-scheduler's node filters, and reads from its message the result of those that are not repeated."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kueueui.diagnosis.rules.devices import get_extended_requests
from kueueui.diagnosis.rules.storage import BoundVolume
from kueueui.diagnosis.rules.topology import get_node_requests
from kueueui.diagnosis.state.node_capacity import count_fitting_pods, get_free_capacity
from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.records.base import ResourceList
from kueueui.records.pods import Node, Pod, PodSpec
from kueueui.records.verdict import Who
from kueueui.scheduler.label_matching import find_unmet_node_requirements, find_untolerated_taints


class FilteredNodes(NamedTuple):
    """The nodes that remain after each filter. Each list is a subset of the one before it."""

    matching: Sequence[Node]  # the pod's nodeSelector and node affinity
    large_enough: Sequence[Node]  # allocatable resources, minus those of daemon pods
    reachable: Sequence[Node]  # the node affinity of its volumes
    in_service: Sequence[Node]
    tolerated: Sequence[Node]


class SchedulerRejection(NamedTuple):
    """A reason for which one of kube-scheduler's plugins rejects a node."""

    pattern: str
    who: Who
    headline: str
    change: str = ""  # completes "Delete the job and submit it again ..."
    involves_claims: bool = False


# In descending order of the plugins. A node that a later plugin rejects has passed all earlier ones.
_LATE_REJECTIONS = (
    SchedulerRejection("resourceclaim", "submitter", "a ResourceClaim that it needs is not available"),
    SchedulerRejection("cannot allocate all claims", "admin", "no node has a free device that meets its claim"),
    SchedulerRejection(
        "existing pods anti-affinity",
        "submitter",
        "the anti-affinity of other pods excludes its pods from every node",
        "with labels that those pods do not exclude, or for other nodes",
    ),
    SchedulerRejection(
        "pod anti-affinity rules",
        "submitter",
        "its pod anti-affinity excludes every node",
        "with preferred in place of required anti-affinity, or with fewer pods",
    ),
    SchedulerRejection(
        "pod affinity( rules|/anti-affinity)",
        "submitter",
        "no node meets its pod affinity",
        "with a pod affinity that matches a running pod",
    ),
    SchedulerRejection(
        r"^(?!.*spread constraints[,.]).*missing required label",
        "submitter",
        "its nodes lack the label that its spread constraint uses",
        "with a topologyKey that the nodes have",
    ),
    SchedulerRejection(
        "topology spread constraints",
        "submitter",
        "its topology spread constraint excludes every node",
        "with whenUnsatisfiable: ScheduleAnyway, or a larger maxSkew",
    ),
    SchedulerRejection(
        "volume node affinity conflict|PersistentVolume's node affinity|no available volume zone",
        "submitter",
        "its volume is not where its pods can run",
        "with a claim whose volume its nodes can reach",
        involves_claims=True,
    ),
    SchedulerRejection("non-existent pv", "admin", "a claim's volume does not exist", involves_claims=True),
    SchedulerRejection(
        "available persistent volumes to bind|enough free storage",
        "admin",
        "no node can provide a volume for its claim",
        involves_claims=True,
    ),
    SchedulerRejection("max volume count", "admin", "no node can attach more volumes", involves_claims=True),
    SchedulerRejection(
        "ReadWriteOncePod|no available disk",
        "submitter",
        "another pod has exclusive use of its volume",
        "with a volume of its own, or stop that pod",
        involves_claims=True,
    ),
    SchedulerRejection(
        "free ports", "submitter", "its host port is in use on every node", "without the hostPort, or with another"
    ),
)
# The filters that `filter_nodes` repeats. Their messages are used only if the Nodes are unread.
_EARLY_REJECTIONS = (
    SchedulerRejection("untolerated taint|had taint", "admin", "every node has other labels or an untolerated taint"),
    SchedulerRejection("were unschedulable", "admin", "every node is cordoned or has other labels than it asks for"),
    SchedulerRejection("node affinity/selector|node selector", "admin", "no node has the labels that its pods need"),
    SchedulerRejection("no nodes available", "admin", "the cluster has no nodes"),
)
_NO_PREEMPTION_CANDIDATES = re.compile(r"preemption: 0/(\d+) nodes are available: \1 Preemption is not helpful")


def is_rejected(pod: Pod) -> bool:
    """A pod whose gates were removed keeps the reason SchedulingGated until kube-scheduler has tried it."""
    return pod.scheduled is not None and pod.scheduled.reason != "SchedulingGated"


def get_scheduler_message(pod: Pod) -> str:
    """Return why kube-scheduler rejected the nodes, without the results of its attempts to make room."""
    message = pod.scheduled.message if pod.scheduled and is_rejected(pod) else ""
    return re.split(r" no new claims| still not schedulable|,? preemption:", message)[0].rstrip(" ,")


def reports_full_nodes(scheduler_message: str) -> bool:
    return "Insufficient" in scheduler_message or "Too many pods" in scheduler_message


def reports_oversized_pod(pod: Pod) -> bool:
    """kube-scheduler tries preemption on every node that is merely full, and on none that is too small."""
    message = pod.scheduled.message if pod.scheduled else ""
    return "Insufficient" in get_scheduler_message(pod) and bool(_NO_PREEMPTION_CANDIDATES.search(message))


def find_late_rejection(scheduler_message: str) -> SchedulerRejection | None:
    return next((item for item in _LATE_REJECTIONS if re.search(item.pattern, scheduler_message)), None)


def find_early_rejection(scheduler_message: str) -> SchedulerRejection | None:
    return next((item for item in _EARLY_REJECTIONS if re.search(item.pattern, scheduler_message)), None)


def get_allocatable_requests(store: ObjectStore, spec: PodSpec) -> ResourceList:
    """Return the pod's requests, except the extended resources that a DeviceClass serves from ResourceSlices."""
    served = get_extended_requests(store, spec).keys() - (store.get_derived("max allocatable") or {}).keys()
    return tuple(item for item in get_node_requests(spec) if item[0] not in served)


@memoize_rule
def filter_nodes(store: ObjectStore, spec: PodSpec, volumes: tuple[BoundVolume, ...]) -> FilteredNodes:
    requests = get_allocatable_requests(store, spec)
    matching = [node for node in store.list_objects(Node) if not find_unmet_node_requirements(spec, node.labels)]
    large_enough = [
        node for node in matching if count_fitting_pods(requests, get_free_capacity(store, node, "daemon pods"))
    ]
    reachable = [node for node in large_enough if all(volume.is_reachable_from(node) for volume in volumes)]
    in_service = [node for node in reachable if node.ready and not node.unschedulable]
    tolerated = [node for node in in_service if not find_untolerated_taints(node.taints, spec.tolerations)]
    return FilteredNodes(matching, large_enough, reachable, in_service, tolerated)


@memoize_rule
def list_free_nodes(store: ObjectStore, spec: PodSpec, volumes: tuple[BoundVolume, ...]) -> list[Node]:
    """Return the nodes that pass every filter and have room for the pod now."""
    requests, nodes = get_allocatable_requests(store, spec), filter_nodes(store, spec, volumes).tolerated
    return [node for node in nodes if count_fitting_pods(requests, get_free_capacity(store, node))]

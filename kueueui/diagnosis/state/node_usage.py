"""What pods and admitted Workloads take of each node, maintained incrementally and dependency-tracked."""

from collections.abc import Hashable, Mapping
from typing import Literal

from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.owner_graph import has_ended
from kueueui.records.base import KUEUE_PREFIX, MilliQuantity, Record
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.pods import DomainId, OtherPod, Pod, PodSpec
from kueueui.scheduler.pod_requests import compute_pod_requests
from kueueui.scheduler.topology.domain_counts import add_pod_resource
from kueueui.scheduler.topology.tree import Resources

# Every bound pod is in "all pods" and in one other category. Kueue counts "placed pods" through their Workloads.
type PodCategory = Literal["all pods", "daemon pods", "other pods", "placed pods"]
type _Totals[KeyT] = dict[KeyT, dict[str, MilliQuantity]]

_NODE_USAGE_KEY = "node usage"
_WORKLOADS_KEY = (_NODE_USAGE_KEY, "workloads")
_INFERRED_KEY = (_NODE_USAGE_KEY, "inferred workloads")
# Kueue's `IsTAS`. It adds one of these annotations, or before 0.14 the label, to each pod that it places.
_PLACED_POD_LABEL = KUEUE_PREFIX + "tas"
_PLACED_POD_ANNOTATIONS = frozenset(
    f"{KUEUE_PREFIX}podset-{suffix}"
    for suffix in (
        *("required-topology", "preferred-topology", "unconstrained-topology"),
        *("slice-required-topology", "slice-required-topology-constraints"),
    )
)


def get_node_usage(store: ObjectStore) -> NodeUsage:
    usage: NodeUsage = store.get_derived(_NODE_USAGE_KEY)
    return usage


class NodeUsage:
    def __init__(self, store: ObjectStore) -> None:
        self._dependencies = store.dependencies
        # By pod UID: the category, namespace, node name and spec. Only placed pods are totalled by namespace.
        self._bindings: dict[str, tuple[PodCategory, str, str, PodSpec]] = {}
        self._pod_totals: dict[PodCategory, dict[str, _Totals[str]]] = {}  # by category, namespace and node name
        self._pods_by_node: dict[str, dict[str, Pod | OtherPod]] = {}  # by node name and UID
        self._holders: dict[str, JobDiagnosis] = {}  # the jobs with a `topology_usage`, by key
        self._workload_totals: dict[str | None, _Totals[DomainId]] = {}  # by flavor; None is all flavors
        self._inferred_totals: dict[str | None, _Totals[DomainId]] = {}
        store.set_derived(_NODE_USAGE_KEY, self)

    def get_pod_usage(self, category: PodCategory) -> Mapping[str, Resources]:
        """Return the total requests by node name. For "placed pods", call `get_placed_pod_usage`."""
        self._track_read((_NODE_USAGE_KEY, category))
        return self._pod_totals.get(category, {}).get("", {})

    def list_node_pods(self, node_name: str, category: PodCategory = "all pods") -> list[Pod | OtherPod]:
        """Return the pods that use the node's capacity. The caller depends only on their identities and specs."""
        self._track_read((_NODE_USAGE_KEY, category))
        pods = self._pods_by_node.get(node_name, {}).values()
        return [pod for pod in pods if category in ("all pods", get_pod_category(pod))]

    def get_placed_pod_usage(self) -> Mapping[str, Mapping[str, Resources]]:
        """Return the total requests by namespace and node name."""
        self._track_read((_NODE_USAGE_KEY, "placed pods"))
        return self._pod_totals.get("placed pods", {})

    def get_workload_usage(self, flavor: str | None) -> Mapping[DomainId, Resources]:
        """Return the total of the topology assignments in `flavor`, or in all flavors if it is None."""
        self._track_read(_WORKLOADS_KEY)
        return self._workload_totals.get(flavor, {})

    def get_inferred_usage(self, flavor: str | None) -> Mapping[DomainId, Resources]:
        """Return the part of `get_workload_usage` that "other pods" also includes."""
        self._track_read(_INFERRED_KEY)
        return self._inferred_totals.get(flavor, {})

    def get_holders(self) -> Mapping[str, JobDiagnosis]:
        """Return the jobs that have a topology assignment, by key."""
        self._track_read((_NODE_USAGE_KEY, "holders"))
        return self._holders

    def update_pod(self, uid: str, record: Record | None) -> None:
        """Replace the usage of pod `uid` with that of `record`. Pass None for a deleted object."""
        binding = None
        if (isinstance(record, OtherPod) or (isinstance(record, Pod) and not has_ended(record))) and record.node:
            category = get_pod_category(record)
            binding = category, record.namespace if category == "placed pods" else "", record.node, record.spec
            self._pods_by_node.setdefault(record.node, {})[uid] = record
        if binding == self._bindings.get(uid):
            return
        if previous := self._bindings.pop(uid, None):
            self._add_pod(*previous, sign=-1)
            if not binding or binding[2] != previous[2]:
                del self._pods_by_node[previous[2]][uid]
                if not self._pods_by_node[previous[2]]:
                    del self._pods_by_node[previous[2]]
        if binding:
            self._add_pod(*binding, sign=1)
            self._bindings[uid] = binding

    def update_job(self, key: str, diagnosis: JobDiagnosis | None) -> None:
        """Replace the topology assignment of job `key` with that of `diagnosis`. Pass None for a deleted job."""
        previous = self._holders.pop(key, None)
        old_usage, new_usage = (item.topology_usage if item else () for item in (previous, diagnosis))
        if diagnosis and new_usage:
            self._holders[key] = diagnosis
        if old_usage or new_usage:
            self._dependencies.invalidate_key((_NODE_USAGE_KEY, "holders"))
        if old_usage == new_usage:
            return
        for usage, sign in (old_usage, -1), (new_usage, 1):
            for item in usage:
                requests = add_pod_resource(item.requests)
                for flavor in item.flavor, None:
                    totals = self._workload_totals.setdefault(flavor, {})
                    for domain, count in item.domains:
                        _add_requests(totals, domain, requests, sign * count)
                        if item.is_from_other_pods:
                            _add_requests(self._inferred_totals.setdefault(flavor, {}), domain, requests, sign * count)
                            self._dependencies.invalidate_key(_INFERRED_KEY)
        self._dependencies.invalidate_key(_WORKLOADS_KEY)

    def _track_read(self, key: Hashable) -> None:
        self._dependencies.current_reads.add(key)

    def _add_pod(self, category: PodCategory, namespace: str, node_name: str, spec: PodSpec, sign: int) -> None:
        requests = add_pod_resource(tuple(compute_pod_requests(spec).items()))
        scopes: list[tuple[PodCategory, str]] = [("all pods", ""), (category, namespace)]
        for category, namespace in scopes:
            by_namespace = self._pod_totals.setdefault(category, {})
            _add_requests(by_namespace.setdefault(namespace, {}), node_name, requests, sign)
            if not by_namespace[namespace]:
                del by_namespace[namespace]
            self._dependencies.invalidate_key((_NODE_USAGE_KEY, category))


def get_pod_category(pod: Pod | OtherPod) -> PodCategory:
    if isinstance(pod, OtherPod):
        return "daemon pods" if pod.is_daemon else "other pods"
    is_placed = _PLACED_POD_LABEL in pod.labels or not _PLACED_POD_ANNOTATIONS.isdisjoint(pod.annotations)
    return "placed pods" if is_placed else "other pods"


def _add_requests[KeyT](totals: _Totals[KeyT], key: KeyT, requests: Resources, pod_count: int) -> None:
    total = totals[key] = dict(totals.get(key, ()))  # a UsageSubtractor compares totals by identity
    for resource, amount in requests.items():
        total[resource] = total.get(resource, 0) + amount * pod_count
    if not total["pods"]:
        del totals[key]

"""What each node holds, and for which job."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce

import msgspec

from kueueui.diagnosis.state.owner_graph import ENDED_PHASES, get_label_or_annotation
from kueueui.records.base import KUEUE_PREFIX, POD_GROUP_NAME_KEY, FrozenStruct, MilliQuantity, Record
from kueueui.records.job_diagnosis import JobDiagnosis, TopologyUsage
from kueueui.records.pods import HOSTNAME_LABEL, Node, OtherPod, Pod, PodSpec
from kueueui.scheduler.pod_requests import compute_pod_requests
from kueueui.scheduler.topology.domain_counts import add_pod_resource
from kueueui.scheduler.topology.tree import Resources

type OwnerLoader = Callable[[Collection[str]], Iterable[Record]]  # returns the records with the given UIDs

_WORKLOAD_ANNOTATION = KUEUE_PREFIX + "workload"
_MAX_OWNER_DEPTH = 4
# Keys of `NodeLoad.usage_by_job` that are not jobs.
DAEMON_PODS_KEY = "/daemon pods"
OTHER_PODS_KEY = "/other pods"


class HolderFields(FrozenStruct, frozen=True):
    """The fields of a JobDiagnosis that attribute node usage to it, which are much faster to decode than all."""

    key: str
    uid: str
    namespace: str
    workload: str = ""
    topology_usage: TopologyUsage = ()
    long_running: bool = False
    orphan: bool = False
    causes: tuple[FrozenStruct, ...] = ()  # without their fields

    @property
    def may_be_indefinite(self) -> bool:
        """If false, so is `JobSummary.is_indefinite`."""
        return self.long_running or self.orphan or bool(self.causes)


class _OwnerFields(FrozenStruct, frozen=True):
    name: str
    uid: str


class PodFields(FrozenStruct, frozen=True):
    """Like HolderFields, for a Pod or an OtherPod."""

    uid: str
    namespace: str = ""
    node: str = ""
    phase: str = ""
    is_daemon: bool = False
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owners: tuple[_OwnerFields, ...] = ()
    spec: msgspec.Raw = msgspec.Raw(b"{}")


type Holder = JobDiagnosis | HolderFields
_decode_spec = msgspec.json.Decoder(PodSpec).decode


def _add_resources(left: Resources, right: Resources) -> Resources:
    return {**left, **{resource: left.get(resource, 0) + amount for resource, amount in right.items()}}


@dataclass(slots=True)
class NodeLoad:
    node: Node
    usage_by_job: dict[str, Resources] = field(default_factory=dict)

    @property
    def is_schedulable(self) -> bool:
        return self.node.ready and not self.node.unschedulable

    def add_pods(self, key: str, requests: Resources, pod_count: int = 1) -> None:
        usage = requests if pod_count == 1 else {resource: amount * pod_count for resource, amount in requests.items()}
        self.usage_by_job[key] = _add_resources(self.usage_by_job[key], usage) if key in self.usage_by_job else usage

    def sum_usage(self, keys: Iterable[str]) -> Resources:
        """Return the total usage of the jobs with `keys`, which must be keys of `usage_by_job`."""
        return reduce(_add_resources, [self.usage_by_job[key] for key in keys] or [{}])

    def compute_free_resources(self, ignored_keys: Collection[str] = ()) -> dict[str, MilliQuantity]:
        """Return the allocatable resources less the usage of all jobs except `ignored_keys`."""
        usage = self.sum_usage(key for key in self.usage_by_job if key not in ignored_keys)
        return {name: max(0, amount - usage.get(name, 0)) for name, amount in self.node.allocatable}


def compute_node_requests(spec: PodSpec | bytes) -> Resources:
    """Return what one pod takes of its node. `spec` may be JSON."""
    requests = compute_pod_requests(_decode_spec(spec) if isinstance(spec, bytes) else spec)
    return add_pod_resource(tuple(requests.items()))


def compute_node_loads(
    nodes: Iterable[Node], pods: Iterable[Record | PodFields], holders: Sequence[Holder], load_owners: OwnerLoader
) -> dict[str, NodeLoad]:
    """Return the loads by node name. As in Kueue, a job with assigned nodes holds them even before its pods exist."""
    loads = {node.name: NodeLoad(node) for node in nodes}
    loads_by_hostname = {(load.node.labels.get(HOSTNAME_LABEL),): load for load in loads.values()}
    assigned_keys = set()
    for holder in holders:
        for item in holder.topology_usage:
            for domain, pod_count in item.domains:
                if load := loads_by_hostname.get(domain):  # type: ignore[arg-type]
                    load.add_pods(holder.key, add_pod_resource(item.requests), pod_count)
                    assigned_keys.add(holder.key)

    get_requests = cache(compute_node_requests)

    def add_pod(pod: Pod | OtherPod | PodFields, key: str) -> None:
        spec = pod.spec
        loads[pod.node].add_pods(key, get_requests(spec if isinstance(spec, PodSpec) else bytes(spec)))

    job_pods = []
    for pod in pods:
        if not isinstance(pod, (PodFields, Pod, OtherPod)) or pod.node not in loads:
            continue
        if not isinstance(pod, Pod) and pod.is_daemon:
            add_pod(pod, DAEMON_PODS_KEY)
        elif isinstance(pod, OtherPod):
            add_pod(pod, OTHER_PODS_KEY)
        elif pod.phase not in ENDED_PHASES:
            job_pods.append(pod)
    for pod, key in zip(job_pods, _find_job_keys(job_pods, holders, load_owners), strict=True):
        if key not in assigned_keys:
            add_pod(pod, key)
    return loads


def _find_job_keys(pods: Sequence[Pod | PodFields], holders: Sequence[Holder], load_owners: OwnerLoader) -> list[str]:
    """Return the key of the holder that each pod belongs to, or OTHER_PODS_KEY."""
    if not holders:
        return [OTHER_PODS_KEY] * len(pods)
    keys_by_id = {
        identifier: holder.key
        for holder in holders
        for identifier in (f"{holder.namespace}/{holder.workload}", holder.uid, holder.key)
    }

    def find_own_key(pod: Pod | PodFields) -> str | None:
        workload = pod.annotations.get(_WORKLOAD_ANNOTATION) or get_label_or_annotation(pod, POD_GROUP_NAME_KEY)  # type: ignore[arg-type]
        return keys_by_id.get(pod.uid) or (keys_by_id.get(f"{pod.namespace}/{workload}") if workload else None)

    keys = [find_own_key(pod) for pod in pods]
    owner_uids = {index: pod.owners[0].uid for index, pod in enumerate(pods) if pod.owners and not keys[index]}
    for _ in range(_MAX_OWNER_DEPTH):
        for index, uid in owner_uids.items():
            keys[index] = keys_by_id.get(uid)
        unresolved = {index: uid for index, uid in owner_uids.items() if not keys[index]}
        records = load_owners(set(unresolved.values())) if unresolved else ()
        parent_uids = {record.uid: owners[0].uid for record in records if (owners := getattr(record, "owners", ()))}
        owner_uids = {index: parent_uids[uid] for index, uid in unresolved.items() if uid in parent_uids}
    return [key or OTHER_PODS_KEY for key in keys]

"""The part of a verdict that belongs to one job.

A ClusterQueue's available quota, holders and order change with every admission, so they are stored once per queue
(`queue_state.py`) and joined with the JobDiagnosis when a verdict is rendered.
"""

from typing import Literal

from kueueui.records.base import Condition, FlavorResourceQuantities, FrozenStruct, ResourceList, Timestamp
from kueueui.records.pods import DomainPodCounts, PodSpec, TopologyRequest
from kueueui.records.verdict import Cause, Note, Ref, RuledOut, WorkerVerdict

# unqueued: in no ClusterQueue. queued: pending in its ClusterQueue. reserved: has a quota reservation.
# unmanaged: runs without Kueue.
type Phase = Literal["unqueued", "queued", "reserved", "unmanaged", "finished"]
# Why a queued job that nothing should hold back counts as stalled. refused: Kueue keeps refusing it. silent: Kueue has
# neither admitted nor refused it. preempting: its victims do not stop. unread-nodes: whether it fits is not known.
type Stall = Literal["refused", "silent", "preempting", "unread-nodes"]


class PodPlacement(FrozenStruct, frozen=True):
    """Pods for which Kueue must find nodes before it admits them."""

    count: int
    spec: PodSpec  # only the fields that select a node: selectors, tolerations and one pod's total requests
    topology: TopologyRequest | None = None
    # For a pod-set group: the names of its leader, whose one pod is placed with the `count` workers, and of those.
    leader_pod_set: str = ""
    worker_pod_set: str = ""
    leader_requests: ResourceList = ()
    delayed_flavors: tuple[str, ...] = ()  # those with a provisioning check, where Kueue places pods only after it


class PodSetUsage(FrozenStruct, frozen=True):
    """The node capacity that Kueue has assigned to one pod set, whether or not its pods exist."""

    pod_set: str
    flavor: str
    requests: ResourceList  # of one pod
    domains: DomainPodCounts
    is_from_other_pods: bool = False  # inferred from bound pods that are also counted among the pods outside Kueue


type TopologyUsage = tuple[PodSetUsage, ...]


class ResourceGroupRequest(FrozenStruct, frozen=True):
    """One pod set's requests within one resource group, all of which are assigned the same flavor."""

    pod_set: str
    requests: ResourceList
    flavors: tuple[str, ...]  # the eligible flavors, in the ClusterQueue's order
    placement: PodPlacement | None = None  # set if an eligible flavor has a Topology

    def is_placed_in(self, flavor: str) -> bool:
        """Return whether Kueue assigns nodes when it reserves quota in `flavor`, provided that it has a Topology."""
        return bool(self.placement and self.placement.count and flavor not in self.placement.delayed_flavors)


class WorkloadRequest(FrozenStruct, frozen=True, cache_hash=True):
    """A Workload's requests to its ClusterQueue."""

    groups: tuple[ResourceGroupRequest, ...]
    min_groups: tuple[ResourceGroupRequest, ...] = ()  # the requests at `minCount`, for partial admission
    feasible: bool = True  # Kueue would admit the Workload in an idle cohort
    ruled_out: tuple[RuledOut, ...] = ()
    max_pod_reduction: int = 0  # the pods that `min_groups` has fewer than `groups`

    @property
    def has_placement(self) -> bool:
        return any(group.placement for group in self.groups)


class ScaleUp(FrozenStruct, frozen=True):
    """The pending Workload slice of an elastic job that runs. Its amounts are those of the added pods."""

    workload: str
    workload_uid: str
    queued_at: Timestamp
    pod_count: int
    requests: ResourceList
    workload_request: WorkloadRequest
    is_attempted: bool = False  # Kueue has tried to admit it


class WaitReasons(FrozenStruct, frozen=True):
    """Why a job waits for other jobs, as flags that one admission changes for few jobs."""

    insufficient_quota: bool = False  # after subtracting what the jobs ahead will be assigned
    behind_head: bool = False  # of a StrictFIFO queue, or with `has_looping_head`
    head_blocked: bool = False
    preempting: bool = False  # its victims are being evicted
    waiting_for_pods_ready: bool = False  # by waitForPodsReady.blockAdmission
    topology_full: bool = False  # quota is free, but other jobs fill the topology
    has_looping_head: bool = False  # it fits, but the flavor scan of its queue's head, which may be itself, loops


class EvictionHistory(FrozenStruct, frozen=True):
    count: int
    preemption_count: int = 0
    recent_preemptor_uids: tuple[str, ...] = ()  # of Workloads; only while the job is preempted repeatedly


class ReadinessDeadline(FrozenStruct, frozen=True):
    """The eviction by waitForPodsReady that is ahead of a job whose pods are not becoming ready."""

    evicts_at: Timestamp
    requeue_count: int = 0  # its earlier evictions of this kind


class JobDiagnosis(FrozenStruct, frozen=True, kw_only=True):
    """The per-job result of the diagnosis. Stored as JSON: see STORAGE_FORMAT_VERSION."""

    key: str  # the job's UID; for a pod group, its namespace and name
    kind: str
    namespace: str
    name: str
    uid: str
    api_version: str
    tenant: str  # the namespace's UID, or its name when Namespaces cannot be read
    phase: Phase
    created_at: Timestamp
    labels: dict[str, str] = {}
    workload: str = ""
    workload_uid: str = ""
    local_queue: str = ""
    cluster_queue: str = ""
    priority: int | None = None
    priority_class: str = ""
    priority_class_kind: str = ""
    other_classes: tuple[Ref, ...] = ()  # the priority classes that it names, but that do not set `priority`
    causes: tuple[Cause, ...] = ()  # those that do not depend on other jobs
    notes: tuple[Note, ...] = ()
    conditions: tuple[Condition, ...] = ()  # the Workload's, with other namespaces' names removed
    # Only for readers who see every namespace, and empty unless something was redacted.
    unredacted_causes: dict[str, Cause] = {}  # by the message in `causes`
    unredacted_conditions: tuple[Condition, ...] = ()
    requests: ResourceList = ()  # of all its pods together
    pod_count: int = 0
    workload_request: WorkloadRequest | None = None  # until quota is reserved, if the ClusterQueue is known
    constraints_digest: str = ""  # with `workload_request`: equal for jobs whose pod sets select the same nodes
    usage: FlavorResourceQuantities = ()  # the reserved quota; the last reservation once finished
    topology_usage: TopologyUsage = ()  # while quota is reserved
    scale_up: ScaleUp | None = None
    wait_reasons: WaitReasons = WaitReasons()
    queued_at: Timestamp | None = None  # the queue order timestamp
    inadmissible: bool = False  # pending, but skipped by Kueue's scheduler
    retry_at: Timestamp | None = None  # the end of its backoff
    reserved_at: Timestamp | None = None
    started_at: Timestamp | None = None  # its latest admission
    finished_at: Timestamp | None = None
    deleted_at: Timestamp | None = None  # its Workload's deletionTimestamp
    past_run_seconds: float = 0  # in the admissions before the latest
    outcome: str = ""  # why it ended, such as the reason of the Workload's Finished condition
    pods_ready: bool = False
    readiness_deadline: ReadinessDeadline | None = None
    evicting: bool = False  # evicted, but still holding its quota
    preempted_at: Timestamp | None = None  # set until the job is admitted again
    preemptor_uid: str = ""  # the preempting Workload's UID
    preemptor: Ref | None = None
    evictions: EvictionHistory | None = None
    stall: Stall | None = None  # set if that is its only cause
    orphan: bool = False  # a Workload with no job
    has_no_pods: bool = False  # admitted, but no pod has been created
    long_running: bool = False  # a service, which does not terminate by itself
    time_limit: float | None = None  # the maximum run time, in seconds
    generate_name: str = ""  # metadata.generateName
    controller: str = ""  # "Kind/name" of the CronJob or other owner
    image: str = ""
    owner: str = ""  # the person, as the job itself claims: never use it for access control
    sweep: str = ""  # the jobs with one namespace, sweep and owner are a sweep
    is_dispatched: bool = False  # it holds quota on a MultiKueue manager, and will have no pods on this cluster
    worker_cluster: str = ""  # the worker that has taken it
    workers: tuple[WorkerVerdict, ...] = ()  # without positions and estimates, which are added when it is rendered

    @property
    def ref(self) -> Ref:
        return Ref(self.kind, self.namespace, self.name)

    @property
    def is_deleted_by_eviction(self) -> bool:
        """Kueue stops a pod by deleting it, and only a controller creates another."""
        return self.kind == "Pod" and not self.controller

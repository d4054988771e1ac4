"""Jobs, the Workloads that Kueue creates for them, and their events."""

from typing import Literal

from kueueui.records.base import (
    Attribution,
    Condition,
    CreationError,
    FlavorResourceQuantities,
    FrozenStruct,
    OwnerReference,
    Record,
    ResourceList,
    StringPairs,
    Timestamp,
    find_condition,
)
from kueueui.records.pods import DomainPodCounts, PodSet, Toleration
from kueueui.records.training import TrainingOverrides

# What gets a Workload in place of a parent: each Job (CronJob), each Pod (Deployment), all pods as one group
# (StatefulSet), or each of several pod groups (LeaderWorkerSet). Empty for a job that is queued itself.
type QueuedUnit = Literal["", "Job", "Pod", "PodGroup", "PodGroups"]


class Job(Record, frozen=True, kw_only=True):
    """A job of any kind except Pod, or a parent that creates jobs."""

    framework: str  # its name in Kueue's `integrations.frameworks`; empty for CronJob and custom kinds
    resource: str  # its plural in the API, such as "jobs"
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}  # Kueue's only
    owners: tuple[OwnerReference, ...] = ()
    generate_name: str = ""
    attribution: Attribution | None = None
    # A Deployment, StatefulSet, LeaderWorkerSet or CronJob: Kueue queues its children, not the object itself.
    # A CronJob's labels, annotations and pod sets are those of its Job template.
    is_parent: bool = False
    queued_unit: QueuedUnit = ""
    long_running: bool = False  # its kind runs until it is deleted, such as a Deployment or a RayCluster
    suspended: bool = False
    pod_sets: tuple[PodSet, ...] = ()  # as Kueue would derive them; empty when they cannot be derived
    # Each is a release feature that changes `pod_sets`, and their value in the releases before it. Oldest first.
    former_pod_sets: tuple[tuple[str, tuple[PodSet, ...]], ...] = ()
    training: TrainingOverrides | None = None  # a TrainJob's, whose `pod_sets` are empty
    group_count: int = 1  # a LeaderWorkerSet's replicas; `pod_sets` are those of one group
    scheduling_class: str = ""  # Kubeflow's runPolicy.schedulingPolicy.priorityClass
    completions: int | None = None  # a batch Job's spec.completions
    awaits_pod_termination: bool = False  # its podReplacementPolicy is Failed
    fails_with_first_pod: bool = False  # its backoffLimit is 0
    # The queue label on a CronJob itself, which its Jobs do not inherit. Empty if its Job template has one.
    uninherited_queue: str = ""
    deadline_seconds: int | None = None
    has_cluster_selector: bool = False  # a RayJob with a clusterSelector, which Kueue does not manage
    is_spec_rejected: bool = False  # its status says that its operator has refused it
    outcome: str = ""  # "Succeeded" or "Failed" once it has ended
    started_at: Timestamp | None = None
    finished_at: Timestamp | None = None
    deleted_at: Timestamp | None = None  # metadata.deletionTimestamp
    active_pods: int = 0
    ready_pods: int = 0
    creation_errors: tuple[CreationError, ...] = ()
    has_ready_replicas: bool = False  # of a Deployment or a StatefulSet; a count would rewrite the record more often
    managing_controller: str = ""  # spec.managedBy


class PodSetAssignment(FrozenStruct, frozen=True):
    pod_set: str
    usage: FlavorResourceQuantities = ()
    count: int | None = None
    domains: DomainPodCounts = ()  # its topologyAssignment
    is_topology_delayed: bool = False  # Kueue assigns `domains` in a second pass, after the admission checks


class Admission(FrozenStruct, frozen=True):
    cluster_queue: str
    assignments: tuple[PodSetAssignment, ...] = ()


class PodSetUpdate(FrozenStruct, frozen=True):
    """The node constraints that an admission check adds to a pod set."""

    pod_set: str
    node_selector: StringPairs = ()
    tolerations: tuple[Toleration, ...] = ()


class AdmissionCheckState(FrozenStruct, frozen=True):
    name: str
    state: str
    message: str = ""
    transitioned_at: Timestamp = 0
    retry_after_seconds: int | None = None
    pod_set_updates: tuple[PodSetUpdate, ...] = ()


class EvictionCount(FrozenStruct, frozen=True):
    reason: str
    count: int
    cause: str = ""


class Workload(Record, frozen=True, kw_only=True):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}  # Kueue's only
    owners: tuple[OwnerReference, ...] = ()
    generate_name: str = ""
    attribution: Attribution | None = None
    queue: str = ""
    pod_sets: tuple[PodSet, ...] = ()
    active: bool = True
    priority: int | None = None
    priority_class: str = ""
    priority_class_kind: str = ""  # "WorkloadPriorityClass" or "PriorityClass"
    max_execution_seconds: int | None = None
    conditions: tuple[Condition, ...] = ()
    admission: Admission | None = None
    checks: tuple[AdmissionCheckState, ...] = ()
    requests: tuple[tuple[str, ResourceList], ...] = ()  # status.resourceRequests, by pod set
    reclaimable: tuple[tuple[str, int], ...] = ()
    requeue_count: int = 0
    requeue_at: Timestamp | None = None
    past_execution_seconds: int = 0
    evictions: tuple[EvictionCount, ...] = ()
    worker_cluster: str = ""
    nominated_clusters: tuple[str, ...] = ()
    expected_job: tuple[str, str] | None = None  # of an ownerless copy on a worker: its future job's kind and name
    deleted_at: Timestamp | None = None  # metadata.deletionTimestamp

    def get_transition_time(self, condition_type: str, status: bool = True) -> Timestamp | None:
        """Return when the condition `condition_type` changed to `status`, or None if it has another status."""
        condition = find_condition(self.conditions, condition_type)
        return condition.transitioned_at if condition and condition.status is status else None

    @property
    def reserved_at(self) -> Timestamp | None:
        """When `admission` was set, or None without one."""
        return (self.get_transition_time("QuotaReserved") or self.created_at) if self.admission else None


class Event(Record, frozen=True, kw_only=True):
    involved_object: OwnerReference
    type: str = "Normal"
    reason: str = ""
    message: str = ""
    reporter: str = ""
    count: int = 1
    first_seen: Timestamp = 0
    last_seen: Timestamp = 0

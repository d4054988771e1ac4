"""Pod templates, pods and the nodes that they run on."""

from kueueui.records.base import (
    Attribution,
    Condition,
    CreationError,
    FrozenStruct,
    OwnerReference,
    Record,
    ResourceList,
    Selector,
    StringPairs,
    Timestamp,
)

HOSTNAME_LABEL = "kubernetes.io/hostname"
# Of the Events that Cluster Autoscaler and Karpenter write on a pod. Karpenter also uses FailedScheduling.
AUTOSCALER_REASONS = frozenset({"TriggeredScaleUp", "NotTriggerScaleUp", "FailedScaleUp", "Nominated"})

# A domain of a Topology's lowest level: the hostname alone if that level is HOSTNAME_LABEL, else each level's value.
type DomainId = tuple[str, ...]
type DomainPodCounts = tuple[tuple[DomainId, int], ...]


class Container(FrozenStruct, frozen=True):
    name: str
    image: str = ""
    requests: ResourceList = ()
    limits: ResourceList = ()
    sidecar: bool = False  # an init container with restartPolicy: Always


class Taint(FrozenStruct, frozen=True):
    key: str
    value: str = ""
    effect: str = ""


class Toleration(FrozenStruct, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""
    seconds: int | None = None  # tolerationSeconds


class PodSpec(FrozenStruct, frozen=True, cache_hash=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    requests: ResourceList = ()  # pod-level resources
    limits: ResourceList = ()
    overhead: ResourceList = ()
    runtime_class: str = ""
    priority_class: str = ""
    priority: int | None = None
    node_selector: StringPairs = ()
    node_affinity: tuple[Selector, ...] = ()  # the required terms' matchExpressions: alternatives
    tolerations: tuple[Toleration, ...] = ()
    gates: tuple[str, ...] = ()
    restarts_always: bool = False  # restartPolicy is Always, so the pod does not terminate
    has_resource_claims: bool = False  # also if the source of a claim is unknown, as in an older snapshot
    deadline_seconds: int | None = None
    claim_templates: tuple[str, ...] = ()  # the resourceClaimTemplateName of each of resourceClaims
    shared_claims: tuple[str, ...] = ()  # the resourceClaimName of each
    volume_claims: tuple[str, ...] = ()  # the PersistentVolumeClaims that it names


class TopologyRequest(FrozenStruct, frozen=True):
    """From a Workload's `topologyRequest`, or from the annotations of a job's pod template."""

    required: str = ""
    preferred: str = ""
    unconstrained: bool | None = None  # False requests topology-aware scheduling too, but names no level
    slice_level: str = ""
    slice_size: int = 0
    group: str = ""  # pod sets of one group choose their flavor together
    inner_slices: tuple[tuple[str, int], ...] = ()  # the level and size of each further layer, outermost first


class PodSet(FrozenStruct, frozen=True):
    name: str
    spec: PodSpec
    count: int = 1
    min_count: int | None = None
    topology: TopologyRequest | None = None
    labels: StringPairs = ()  # the template's, without those that the Job controller generates
    annotations: StringPairs = ()  # the template's; only allowlisted keys keep their values
    attribution: Attribution | None = None


class WaitingContainer(FrozenStruct, frozen=True):
    """Why a container is not running. A message is kept only if it cannot quote the command."""

    container: str
    reason: str
    image: str = ""
    message: str = ""


class ContainerFailure(FrozenStruct, frozen=True):
    """A container's latest termination, if that was a failure or led to a restart."""

    container: str
    reason: str  # such as "OOMKilled" or "Error"
    exit_code: int
    restart_count: int = 0
    started_at: Timestamp | None = None
    finished_at: Timestamp | None = None
    restarted_at: Timestamp | None = None  # set while it is running again


class Volume(FrozenStruct, frozen=True):
    name: str
    source_kind: str  # "PersistentVolumeClaim", "Secret" or "ConfigMap"
    source_name: str


class Pod(Record, frozen=True, kw_only=True):
    """A pod that Kueue might queue, or that belongs to a job."""

    spec: PodSpec
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}  # Kueue's only
    owners: tuple[OwnerReference, ...] = ()
    generate_name: str = ""
    attribution: Attribution | None = None
    topology: TopologyRequest | None = None
    node: str = ""
    phase: str = "Pending"
    ready: bool = False
    scheduled: Condition | None = None  # PodScheduled, while it is false
    waiting_containers: tuple[WaitingContainer, ...] = ()
    finished_at: Timestamp | None = None
    deleted_at: Timestamp | None = None  # when its deletion was requested
    started_at: Timestamp | None = None  # when the kubelet accepted it, or else its binding; only while it is Pending
    has_sandbox: bool = False  # its volumes are mounted and its network is set up; only while it is Pending
    running_init_container: str = ""  # only while it is Pending
    failures: tuple[ContainerFailure, ...] = ()
    reason: str = ""  # why the kubelet rejected or evicted it
    volumes: tuple[Volume, ...] = ()
    creation_errors: tuple[CreationError, ...] = ()

    @property
    def may_have_lost_node(self) -> bool:
        """Kubernetes marks the pods of a failed node as not ready, so a ready pod needs no look at its Node."""
        return bool(self.node) and not self.ready and self.phase not in ("Succeeded", "Failed")


class OtherPod(Record, frozen=True, kw_only=True):
    """Any other pod that uses a node's capacity. The spec has only resources.

    `name` and `namespace` are empty, so that no lookup or namespace listing finds it among the jobs' pods.
    """

    node: str
    spec: PodSpec
    pod_name: str = ""
    pod_namespace: str = ""
    is_daemon: bool = False  # a DaemonSet's pod or a static pod, which runs for as long as its node


class Node(Record, frozen=True, kw_only=True):
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    allocatable: ResourceList = ()
    ready: bool = True
    unready_since: Timestamp | None = None
    unschedulable: bool = False
    provider: str = ""  # the scheme of spec.providerID, such as "aws"

"""Schemas of pod templates, Pods and Nodes."""

import re

import msgspec
from msgspec.structs import force_setattr

from kueueui.cluster.schema.base import (
    ApiObject,
    ApiStruct,
    Condition,
    ConditionState,
    Int32,
    Int64,
    LabelSelector,
    LocalObjectReference,
    Quantities,
    TemplateMeta,
    Time,
)

_IMAGE_PULL_REASONS = {
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
    "ErrImageNeverPull",
    "RegistryUnavailable",
    "ImageInspectError",
    "SignatureValidationFailed",
}
# The kubelet's CreateContainerConfigError messages that consist only of fixed text and names.
_SAFE_CONFIG_ERROR = re.compile(
    r'(secret|configmap) "[-.a-z0-9]+" not found'
    r"|couldn't find key [-.\w]+ in (Secret|ConfigMap) [-a-z0-9]+/[-.a-z0-9]+"
    r"|container has runAsNonRoot and image (will run as root|has non-numeric user)"
)


class ResourceRequirements(ApiStruct, frozen=True):
    requests: Quantities = {}
    limits: Quantities = {}


class Container(ApiStruct, frozen=True):
    name: str = ""
    image: str = ""
    resources: ResourceRequirements = ResourceRequirements()
    restart_policy: str = ""


class Taint(ApiStruct, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""


class Toleration(Taint, frozen=True):
    operator: str = ""
    toleration_seconds: Int64 | None = None


class NodeSelector(ApiStruct, frozen=True):
    node_selector_terms: tuple[LabelSelector, ...] = ()


class NodeAffinity(ApiStruct, frozen=True):
    required_during_scheduling_ignored_during_execution: NodeSelector = NodeSelector()


class Affinity(ApiStruct, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()


class PodResourceClaim(ApiStruct, frozen=True):
    name: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class ClaimVolumeSource(ApiStruct, frozen=True):
    claim_name: str = ""


class SecretVolumeSource(ApiStruct, frozen=True):
    secret_name: str = ""


class Volume(ApiStruct, frozen=True):
    """Only the name of the object that is mounted. Other sources can hold credentials."""

    name: str = ""
    persistent_volume_claim: ClaimVolumeSource | None = None
    ephemeral: ApiStruct | None = None
    secret: SecretVolumeSource | None = None
    config_map: LocalObjectReference | None = None

    @property
    def has_source(self) -> bool:
        return any((self.persistent_volume_claim, self.ephemeral, self.secret, self.config_map))


class CommonPodFields(ApiStruct, frozen=True):
    """The PodSpec fields that a SparkApplication's driver and executor specs also have."""

    init_containers: tuple[Container, ...] = ()
    priority_class_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: Affinity = Affinity()
    tolerations: tuple[Toleration, ...] = ()


class PodSpec(CommonPodFields, frozen=True):
    containers: tuple[Container, ...] = ()
    resources: ResourceRequirements = ResourceRequirements()
    overhead: Quantities = {}
    runtime_class_name: str = ""
    priority: Int32 | None = None
    scheduling_gates: tuple[LocalObjectReference, ...] = ()
    restart_policy: str = ""
    resource_claims: tuple[PodResourceClaim, ...] = ()
    active_deadline_seconds: Int64 | None = None
    node_name: str = ""
    volumes: tuple[Volume, ...] = ()

    def __post_init__(self) -> None:
        if self.volumes:  # the service account's volume has a random name, which would make every spec distinct
            force_setattr(self, "volumes", tuple([volume for volume in self.volumes if volume.has_source]))


class PodTemplate(ApiStruct, frozen=True):
    metadata: TemplateMeta = TemplateMeta()
    spec: PodSpec = PodSpec()


class ContainerStateWaiting(ApiStruct, frozen=True):
    reason: str = ""
    message: str = ""

    def __post_init__(self) -> None:
        if self.message and self.reason not in _IMAGE_PULL_REASONS:  # other messages can contain the command line
            match = _SAFE_CONFIG_ERROR.match(self.message)
            force_setattr(self, "message", match[0] if match else "")


class ContainerStateRunning(ApiStruct, frozen=True):
    started_at: Time = None


class ContainerStateTerminated(ApiStruct, frozen=True):
    reason: str = ""
    exit_code: Int32 = 0
    started_at: Time = None
    finished_at: Time = None


class ContainerState(ApiStruct, frozen=True):
    waiting: ContainerStateWaiting | None = None
    running: ContainerStateRunning | None = None
    terminated: ContainerStateTerminated | None = None


class ContainerStatus(ApiStruct, frozen=True):
    name: str = ""
    image: str = ""
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()
    restart_count: Int32 = 0


class PodCondition(Condition, frozen=True):
    def __post_init__(self) -> None:
        if self.type != "PodScheduled":
            force_setattr(self, "message", "")


class PodStatus(ApiStruct, frozen=True):
    phase: str = "Pending"
    reason: str = ""
    start_time: Time = None
    conditions: tuple[PodCondition, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(ApiObject, frozen=True):
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()


class NodeSpec(ApiStruct, frozen=True):
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False
    provider_id: str = msgspec.field(default="", name="providerID")

    def __post_init__(self) -> None:
        if self.provider_id:  # the rest names the cloud account and the machine
            scheme, separator, _ = self.provider_id.partition("://")
            force_setattr(self, "provider_id", f"{scheme if separator else 'other'}://")


class NodeStatus(ApiStruct, frozen=True):
    allocatable: Quantities = {}
    conditions: tuple[ConditionState, ...] = ()


class Node(ApiObject, frozen=True):
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()

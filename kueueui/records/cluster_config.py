"""The cluster's and Kueue's configuration: classes, namespaces, limits, Kueue's ConfigMap and Lease."""

from decimal import Decimal
from typing import Literal

from kueueui.records.base import FrozenStruct, Record, ResourceList, Selector, Timestamp
from kueueui.records.multikueue import MultiKueueSettings

INSTALLATION_KIND = "KueueInstallation"
# Where Kueue's version was found: KUEUEUI_KUEUE_VERSION, the image tag, Helm's label, or only the served API versions.
type VersionSource = Literal["setting", "image", "label", "api-versions"]


class PriorityClass(Record, frozen=True, kw_only=True):
    """A PriorityClass or a WorkloadPriorityClass, as `kind` says."""

    value: int = 0
    description: str = ""
    global_default: bool = False


class RuntimeClass(Record, frozen=True, kw_only=True):
    overhead: ResourceList = ()


class Namespace(Record, frozen=True, kw_only=True):
    labels: dict[str, str] = {}


class LimitRangeItem(FrozenStruct, frozen=True):
    type: str
    min: ResourceList = ()
    max: ResourceList = ()
    default: ResourceList = ()
    default_request: ResourceList = ()


class LimitRange(Record, frozen=True, kw_only=True):
    limits: tuple[LimitRangeItem, ...] = ()


class ResourceQuota(Record, frozen=True, kw_only=True):
    hard: ResourceList = ()
    used: ResourceList = ()
    scoped: bool = False  # has scopes, so it applies only to some pods
    scopes: Selector = ()  # keyed by scope name; empty if they are unknown, as in an older snapshot


class ResourceTransformation(FrozenStruct, frozen=True):
    input: str
    outputs: tuple[tuple[str, Decimal], ...] = ()  # resource and factor
    replace: bool = False
    multiply_by: str = ""


class PodsReadyPolicy(FrozenStruct, frozen=True):
    timeout_seconds: float
    block_admission: bool = False
    retry_limit: int | None = None
    requeues_by_creation_time: bool = False  # requeuingStrategy.timestamp is Creation
    is_default: bool = False  # the configuration has no waitForPodsReady
    recovery_seconds: float | None = None  # None if recoveryTimeout is not set; 0 disables it


class AdmissionFairSharing(FrozenStruct, frozen=True):
    half_life_seconds: float = 0  # 0: usage is not accumulated
    sampling_seconds: float = 300
    resource_weights: tuple[tuple[str, float], ...] = ()  # other resources have weight 1


class DeviceClassMapping(FrozenStruct, frozen=True):
    resource: str  # the name under which quota is charged
    device_classes: tuple[str, ...] = ()
    has_counter_source: bool = False  # devices are charged by a counter that their ResourceSlice publishes
    has_capacity_source: bool = False


class KueueConfig(Record, frozen=True, kw_only=True):
    """Kueue's ConfigMap, with Kueue's defaults filled in. `kind` is "ConfigMap"."""

    config_version: str = "v1beta2"
    frameworks: tuple[str, ...] = ("batch/job",)
    external_frameworks: tuple[str, ...] = ()  # as "Kind.version.group"
    manage_unlabelled: bool = False
    namespace_selector: Selector | None = None  # None: all but kube-system and Kueue's own
    pod_namespace_selector: Selector | None = None  # this and the next are `integrations.podOptions`
    pod_selector: Selector | None = None
    excluded_prefixes: tuple[str, ...] = ()
    transformations: tuple[ResourceTransformation, ...] = ()
    device_mappings: tuple[DeviceClassMapping, ...] = ()
    ignore_undeclared: bool = False
    pods_ready: PodsReadyPolicy | None = None
    fair_sharing: bool = False
    preemption_strategies: tuple[str, ...] = ()  # of fair sharing; empty for Kueue's default
    admission_fair_sharing: AdmissionFairSharing | None = None
    deletes_deactivated_jobs: bool = False
    lease_name: str = "c1f6bfd2.kueue.x-k8s.io"
    elects_leader: bool = True
    gates: dict[str, bool] = {}
    multikueue: MultiKueueSettings = MultiKueueSettings()
    edited_at: Timestamp | None = None  # from metadata.managedFields


class KueueInstallation(Record, frozen=True, kw_only=True):
    """The version and `--feature-gates` of Kueue's Deployment, with the settings that override them."""

    version: str = ""  # empty if unknown
    source: VersionSource = "api-versions"
    gates: dict[str, bool] = {}
    replica_start_times: dict[str, Timestamp] = {}  # by pod name: when its running controller read the ConfigMap


class KueueRelease(FrozenStruct, frozen=True):
    """The release whose rules the diagnosis applies."""

    version: str
    oldest_version: str = ""  # set if `version` is assumed: any release from this one to `version` may be running
    source: VersionSource = "api-versions"
    gates: dict[str, bool] = {}  # those that are set explicitly


class Lease(Record, frozen=True, kw_only=True):
    """Kueue's leader-election Lease."""

    holder: str = ""  # the leader's hostname, which is the name of its pod
    acquired_at: Timestamp | None = None
    renewed_at: Timestamp | None = None
    duration_seconds: int = 15

"""Kueue's queues, cohorts, flavors, topologies and admission checks."""

from kueueui.records.base import (
    KUEUE_PREFIX,
    Condition,
    FlavorResourceQuantities,
    FrozenStruct,
    MilliQuantity,
    Record,
    Selector,
    StringPairs,
    Timestamp,
)
from kueueui.records.pods import Taint, Toleration

PROVISIONING_CONTROLLER = KUEUE_PREFIX + "provisioning-request"


class Quota(FrozenStruct, frozen=True):
    resource: str
    nominal: MilliQuantity = 0
    borrowing_limit: MilliQuantity | None = None
    lending_limit: MilliQuantity | None = None


class FlavorQuotas(FrozenStruct, frozen=True):
    flavor: str
    quotas: tuple[Quota, ...] = ()


class ResourceGroup(FrozenStruct, frozen=True):
    resources: tuple[str, ...] = ()
    flavors: tuple[FlavorQuotas, ...] = ()


class AdmissionCheckRule(FrozenStruct, frozen=True):
    name: str
    flavors: tuple[str, ...] = ()  # empty: every flavor


class PreemptionPolicy(FrozenStruct, frozen=True):
    within_cluster_queue: str = "Never"
    reclaim_within_cohort: str = "Never"
    borrow_within_cohort: str = "Never"
    max_priority_threshold: int | None = None


class ReportedUsage(FrozenStruct, frozen=True):
    """The totals in a ClusterQueue's status, used when its Workloads cannot be read."""

    reserved: FlavorResourceQuantities = ()
    pending: int = 0


class ClusterQueue(Record, frozen=True, kw_only=True):
    cohort: str = ""
    groups: tuple[ResourceGroup, ...] = ()
    strict_fifo: bool = False
    namespace_selector: Selector | None = None  # None matches no namespace, () every one
    stop_policy: str = "None"
    preemption: PreemptionPolicy = PreemptionPolicy()
    checks: tuple[AdmissionCheckRule, ...] = ()
    avoids_borrowing: bool = False  # flavorFungibility.whenCanBorrow is TryNextFlavor
    prefers_preempting: bool = False  # flavorFungibility.whenCanPreempt is Preempt or MayStopSearch
    flavor_preference: str = ""  # flavorFungibility.preference
    fair_weight: float = 1
    usage_based_order: bool = False  # admissionScope.admissionMode is UsageBasedAdmissionFairSharing
    active: Condition | None = None
    reported_usage: ReportedUsage | None = None

    @property
    def has_several_flavors(self) -> bool:
        return any(len(group.flavors) > 1 for group in self.groups)


class Cohort(Record, frozen=True, kw_only=True):
    parent: str = ""
    fair_weight: float = 1
    groups: tuple[ResourceGroup, ...] = ()


class ResourceAmount(FrozenStruct, frozen=True):
    resource: str
    amount: float  # in cores, bytes or units; a decayed average is often far below a thousandth


class ConsumedUsage(FrozenStruct, frozen=True):
    """A LocalQueue's `admissionFairSharingStatus`: the decaying average of its admitted usage."""

    resources: tuple[ResourceAmount, ...] = ()
    updated_at: Timestamp = 0


class LocalQueue(Record, frozen=True, kw_only=True):
    cluster_queue: str = ""
    stop_policy: str = "None"
    active: Condition | None = None
    fair_weight: float = 1
    consumed: ConsumedUsage | None = None  # not in the ObjectStore or the Catalog: see `QueueState.local_queue_usages`


class ResourceFlavor(Record, frozen=True, kw_only=True):
    node_labels: StringPairs = ()
    taints: tuple[Taint, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    topology: str = ""
    is_edited: bool = False  # its spec has changed since it was created


class Topology(Record, frozen=True, kw_only=True):
    levels: tuple[str, ...] = ()


class AdmissionCheck(Record, frozen=True, kw_only=True):
    controller: str = ""
    parameters_kind: str = ""
    active: Condition | None = None
    parameters_name: str = ""  # of spec.parameters, such as a MultiKueueConfig

    @property
    def spec(self) -> tuple[str, str, str]:
        return self.controller, self.parameters_kind, self.parameters_name


class ProvisioningRequestConfig(Record, frozen=True, kw_only=True):
    managed_resources: tuple[str, ...] = ()  # empty: every resource


class PendingOrder(Record, frozen=True, kw_only=True):
    """The pending Workloads of the ClusterQueue `name`, as Kueue's visibility API orders them."""

    workloads: tuple[tuple[str, str], ...] = ()  # namespace and name, head first

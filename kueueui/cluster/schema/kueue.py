"""Schemas of Kueue's kinds. Each struct has the union of the fields of API versions v1alpha1 to v1beta2."""

from msgspec.structs import force_setattr

from kueueui.cluster.kinds import has_sensitive_messages
from kueueui.cluster.schema.base import (
    ApiObject,
    ApiStruct,
    Condition,
    ConditionsStatus,
    Int32,
    LabelSelector,
    ObjectMeta,
    Quantities,
    Quantity,
    Time,
)
from kueueui.cluster.schema.pods import PodTemplate, Taint, Toleration
from kueueui.cluster.schema.redaction import redact_message


class SliceConstraint(ApiStruct, frozen=True):
    topology: str = ""
    size: Int32 = 0


class TopologyRequest(ApiStruct, frozen=True):
    required: str = ""
    preferred: str = ""
    unconstrained: bool | None = None
    pod_set_group_name: str = ""
    pod_set_slice_required_topology: str = ""
    pod_set_slice_size: Int32 = 0
    podset_slice_required_topology_constraints: tuple[SliceConstraint, ...] = ()


class PodSet(ApiStruct, frozen=True):
    name: str = "main"
    count: Int32 = 1
    min_count: Int32 | None = None
    template: PodTemplate = PodTemplate()
    topology_request: TopologyRequest | None = None


class PriorityClassRef(ApiStruct, frozen=True):
    kind: str = ""
    name: str = ""


class WorkloadSpec(ApiStruct, frozen=True):
    queue_name: str = ""
    pod_sets: tuple[PodSet, ...] = ()
    active: bool = True
    priority: Int32 | None = None
    priority_class_ref: PriorityClassRef | None = None
    priority_class_name: str = ""
    priority_class_source: str = ""
    maximum_execution_time_seconds: Int32 | None = None


class DomainAssignment(ApiStruct, frozen=True):
    values: tuple[str, ...] = ()
    count: Int32 = 0


class IndividualValues(ApiStruct, frozen=True):
    prefix: str = ""
    suffix: str = ""
    roots: tuple[str, ...] = ()


class SliceLevelValues(ApiStruct, frozen=True):
    universal: str = ""
    individual: IndividualValues | None = None


class SlicePodCounts(ApiStruct, frozen=True):
    universal: Int32 = 0
    individual: tuple[Int32, ...] = ()


class AssignmentSlice(ApiStruct, frozen=True):
    domain_count: Int32 = 1
    values_per_level: tuple[SliceLevelValues, ...] = ()
    pod_counts: SlicePodCounts = SlicePodCounts()

    def __post_init__(self) -> None:
        # Only `roots` distinguishes domains, so a slice without any has one domain.
        lengths = {len(level.individual.roots) for level in self.values_per_level if level.individual} or {1}
        if lengths | {len(self.pod_counts.individual) or self.domain_count} != {self.domain_count}:
            raise ValueError("domainCount differs from the number of values or podCounts")


class TopologyAssignment(ApiStruct, frozen=True):
    levels: tuple[str, ...] = ()
    domains: tuple[DomainAssignment, ...] = ()  # v1beta1
    slices: tuple[AssignmentSlice, ...] = ()  # v1beta2


class PodSetAssignment(ApiStruct, frozen=True):
    name: str = "main"
    flavors: dict[str, str] = {}
    resource_usage: Quantities = {}
    count: Int32 | None = None
    topology_assignment: TopologyAssignment | None = None
    delayed_topology_request: str = ""


class Admission(ApiStruct, frozen=True):
    cluster_queue: str = ""
    pod_set_assignments: tuple[PodSetAssignment, ...] = ()


class PodSetUpdate(ApiStruct, frozen=True):
    name: str = "main"
    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()


class AdmissionCheckState(ApiStruct, frozen=True):
    name: str = ""
    state: str = ""
    message: str = ""
    last_transition_time: Time = None
    requeue_after_seconds: Int32 | None = None
    pod_set_updates: tuple[PodSetUpdate, ...] = ()

    def __post_init__(self) -> None:
        force_setattr(self, "message", redact_message(self.message))


class PodSetRequest(ApiStruct, frozen=True):
    name: str = "main"
    resources: Quantities = {}


class ReclaimablePod(ApiStruct, frozen=True):
    name: str = ""
    count: Int32 = 0


class RequeueState(ApiStruct, frozen=True):
    count: Int32 = 0
    requeue_at: Time = None


class EvictionCount(ApiStruct, frozen=True):
    reason: str = ""
    underlying_cause: str = ""
    count: Int32 = 0


class SchedulingStats(ApiStruct, frozen=True):
    evictions: tuple[EvictionCount, ...] = ()


class WorkloadStatus(ApiStruct, frozen=True):
    conditions: tuple[Condition, ...] = ()
    admission: Admission | None = None
    admission_checks: tuple[AdmissionCheckState, ...] = ()
    resource_requests: tuple[PodSetRequest, ...] = ()
    reclaimable_pods: tuple[ReclaimablePod, ...] = ()
    requeue_state: RequeueState = RequeueState()
    accumulated_past_execution_time_seconds: Int32 = 0
    accumulated_past_exexcution_time_seconds: Int32 = 0  # the v1beta1 spelling
    scheduling_stats: SchedulingStats = SchedulingStats()
    cluster_name: str = ""
    nominated_cluster_names: tuple[str, ...] = ()


class Workload(ApiObject, frozen=True):
    spec: WorkloadSpec = WorkloadSpec()
    status: WorkloadStatus = WorkloadStatus()

    def __post_init__(self) -> None:
        owners = self.metadata.owner_references
        # Kueue copies the job's failure message into the Finished condition.
        if owners and has_sensitive_messages(owners[0].kind):
            for condition in self.status.conditions:
                if condition.type == "Finished":
                    force_setattr(condition, "message", "")


class ResourceQuota(ApiStruct, frozen=True):
    name: str = ""
    nominal_quota: Quantity = 0
    borrowing_limit: Quantity | None = None
    lending_limit: Quantity | None = None


class FlavorQuotas(ApiStruct, frozen=True):
    name: str = ""
    resources: tuple[ResourceQuota, ...] = ()


class ResourceGroup(ApiStruct, frozen=True):
    covered_resources: tuple[str, ...] = ()
    flavors: tuple[FlavorQuotas, ...] = ()


class AdmissionCheckRule(ApiStruct, frozen=True):
    name: str = ""
    on_flavors: tuple[str, ...] = ()


class AdmissionChecksStrategy(ApiStruct, frozen=True):
    admission_checks: tuple[AdmissionCheckRule, ...] = ()


class BorrowWithinCohort(ApiStruct, frozen=True):
    policy: str = "Never"
    max_priority_threshold: Int32 | None = None


class ClusterQueuePreemption(ApiStruct, frozen=True):
    within_cluster_queue: str = "Never"
    reclaim_within_cohort: str = "Never"
    borrow_within_cohort: BorrowWithinCohort = BorrowWithinCohort()


class FlavorFungibility(ApiStruct, frozen=True):
    when_can_borrow: str = ""
    when_can_preempt: str = ""
    preference: str = ""


class FairSharing(ApiStruct, frozen=True):
    weight: Quantity = 1


class AdmissionScope(ApiStruct, frozen=True):
    admission_mode: str = ""


class ClusterQueueSpec(ApiStruct, frozen=True):
    cohort_name: str = ""
    cohort: str = ""
    resource_groups: tuple[ResourceGroup, ...] = ()
    queueing_strategy: str = ""
    namespace_selector: LabelSelector | None = None
    stop_policy: str = "None"
    preemption: ClusterQueuePreemption = ClusterQueuePreemption()
    admission_checks: tuple[str, ...] = ()
    admission_checks_strategy: AdmissionChecksStrategy = AdmissionChecksStrategy()
    flavor_fungibility: FlavorFungibility = FlavorFungibility()
    admission_scope: AdmissionScope = AdmissionScope()
    fair_sharing: FairSharing = FairSharing()


class ResourceUsage(ApiStruct, frozen=True):
    name: str = ""
    total: Quantity = 0


class FlavorUsage(ApiStruct, frozen=True):
    name: str = ""
    resources: tuple[ResourceUsage, ...] = ()


class ClusterQueueStatus(ConditionsStatus, frozen=True):
    flavors_reservation: tuple[FlavorUsage, ...] = ()
    pending_workloads: Int32 = 0


class ClusterQueue(ApiObject, frozen=True):
    spec: ClusterQueueSpec = ClusterQueueSpec()
    status: ClusterQueueStatus | None = None


class CohortSpec(ApiStruct, frozen=True):
    parent_name: str = ""
    parent: str = ""
    resource_groups: tuple[ResourceGroup, ...] = ()
    fair_sharing: FairSharing = FairSharing()


class Cohort(ApiObject, frozen=True):
    spec: CohortSpec = CohortSpec()


class LocalQueueSpec(ApiStruct, frozen=True):
    cluster_queue: str = ""
    stop_policy: str = "None"
    fair_sharing: FairSharing = FairSharing()


class AdmissionFairSharingStatus(ApiStruct, frozen=True):
    consumed_resources: Quantities | None = None
    last_update: Time = None


class FairSharingStatus(ApiStruct, frozen=True):
    admission_fair_sharing_status: AdmissionFairSharingStatus | None = None


class LocalQueueStatus(ConditionsStatus, frozen=True):
    fair_sharing: FairSharingStatus = FairSharingStatus()


class LocalQueue(ApiObject, frozen=True):
    spec: LocalQueueSpec = LocalQueueSpec()
    status: LocalQueueStatus = LocalQueueStatus()


class ResourceFlavorSpec(ApiStruct, frozen=True):
    node_labels: dict[str, str] = {}
    node_taints: tuple[Taint, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    topology_name: str = ""


class ResourceFlavorMeta(ObjectMeta, frozen=True):
    generation: int = 1


class ResourceFlavor(ApiObject, frozen=True):
    metadata: ResourceFlavorMeta = ResourceFlavorMeta()
    spec: ResourceFlavorSpec = ResourceFlavorSpec()


class TopologyLevel(ApiStruct, frozen=True):
    node_label: str = ""


class TopologySpec(ApiStruct, frozen=True):
    levels: tuple[TopologyLevel, ...] = ()


class Topology(ApiObject, frozen=True):
    spec: TopologySpec = TopologySpec()


class ParametersReference(ApiStruct, frozen=True):
    kind: str = ""
    name: str = ""


class AdmissionCheckSpec(ApiStruct, frozen=True):
    controller_name: str = ""
    parameters: ParametersReference = ParametersReference()


class AdmissionCheck(ApiObject, frozen=True):
    spec: AdmissionCheckSpec = AdmissionCheckSpec()
    status: ConditionsStatus = ConditionsStatus()


class ProvisioningRequestConfigSpec(ApiStruct, frozen=True):
    managed_resources: tuple[str, ...] = ()


class ProvisioningRequestConfig(ApiObject, frozen=True):
    spec: ProvisioningRequestConfigSpec = ProvisioningRequestConfigSpec()

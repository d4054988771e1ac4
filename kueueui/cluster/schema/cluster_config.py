"""Schemas of priority classes, RuntimeClasses, LimitRanges, ResourceQuotas, Leases and Events."""

from msgspec.structs import force_setattr

from kueueui.cluster.kinds import has_sensitive_messages
from kueueui.cluster.schema.base import ApiObject, ApiStruct, Int32, ObjectReference, Quantities, Time
from kueueui.cluster.schema.redaction import redact_message
from kueueui.records.pods import AUTOSCALER_REASONS

# The kubelet's other messages can contain a command line, or the output of a probe or a lifecycle hook.
_SAFE_POD_REASONS = {
    *("FailedScheduling", "FailedMount", "FailedMapVolume", "FailedAttachVolume", "Evicted", "Preempted", "BackOff"),
    *("FailedCreatePodSandBox", "NetworkNotReady", "FailedPrepareDynamicResources", *AUTOSCALER_REASONS),
}
_SAFE_POD_MESSAGE_PREFIXES = (
    "Failed to pull image",
    "Error: ErrImage",
    "Error: ImagePullBackOff",
    "Error: InvalidImageName",
)


class PriorityClass(ApiObject, frozen=True):
    value: Int32 = 0
    description: str = ""
    global_default: bool = False


class Overhead(ApiStruct, frozen=True):
    pod_fixed: Quantities = {}


class RuntimeClass(ApiObject, frozen=True):
    overhead: Overhead = Overhead()


class LimitRangeItem(ApiStruct, frozen=True):
    type: str = ""
    min: Quantities = {}
    max: Quantities = {}
    default: Quantities = {}
    default_request: Quantities = {}


class LimitRangeSpec(ApiStruct, frozen=True):
    limits: tuple[LimitRangeItem, ...] = ()


class LimitRange(ApiObject, frozen=True):
    spec: LimitRangeSpec = LimitRangeSpec()


class ScopeRequirement(ApiStruct, frozen=True):
    scope_name: str = ""
    operator: str = ""
    values: tuple[str, ...] = ()


class ScopeSelector(ApiStruct, frozen=True):
    match_expressions: tuple[ScopeRequirement, ...] = ()


class ResourceQuotaSpec(ApiStruct, frozen=True):
    hard: Quantities = {}
    scopes: tuple[str, ...] = ()
    scope_selector: ScopeSelector | None = None


class ResourceQuotaStatus(ApiStruct, frozen=True):
    used: Quantities = {}


class ResourceQuota(ApiObject, frozen=True):
    spec: ResourceQuotaSpec = ResourceQuotaSpec()
    status: ResourceQuotaStatus = ResourceQuotaStatus()


class LeaseSpec(ApiStruct, frozen=True):
    holder_identity: str = ""
    acquire_time: Time = None
    renew_time: Time = None
    lease_duration_seconds: Int32 = 15


class Lease(ApiObject, frozen=True):
    spec: LeaseSpec = LeaseSpec()


class EventSource(ApiStruct, frozen=True):
    component: str = ""


class EventSeries(ApiStruct, frozen=True):
    count: Int32 = 0
    last_observed_time: Time = None


class Event(ApiObject, frozen=True):
    type: str = "Normal"
    reason: str = ""
    event_time: Time = None
    series: EventSeries = EventSeries()
    # core/v1
    involved_object: ObjectReference = ObjectReference()
    message: str = ""
    reporting_component: str = ""
    source: EventSource = EventSource()
    count: Int32 = 0
    first_timestamp: Time = None
    last_timestamp: Time = None
    # events.k8s.io/v1
    regarding: ObjectReference | None = None
    note: str = ""
    reporting_controller: str = ""
    deprecated_source: EventSource = EventSource()
    deprecated_count: Int32 = 0
    deprecated_first_timestamp: Time = None
    deprecated_last_timestamp: Time = None

    @property
    def target(self) -> ObjectReference:
        return self.regarding or self.involved_object

    @property
    def reporter(self) -> str:
        source = self.source.component or self.deprecated_source.component
        return self.reporting_component or self.reporting_controller or source

    def __post_init__(self) -> None:
        for field in ("message", "note"):
            text = getattr(self, field)
            force_setattr(self, field, redact_message(text) if self._is_safe_message(text) else "")

    def _is_safe_message(self, text: str) -> bool:
        if "kueue" in self.reporter:
            return True
        if self.target.kind == "Pod":
            return self.reason in _SAFE_POD_REASONS or text.startswith(_SAFE_POD_MESSAGE_PREFIXES)
        return not has_sensitive_messages(self.target.kind)

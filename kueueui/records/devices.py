"""The kinds of dynamic resource allocation (DRA)."""

from kueueui.records.base import FrozenStruct, Record


class DeviceClass(Record, frozen=True, kw_only=True):
    extended_resource: str = ""  # requests for this resource are served by devices of the class
    driver: str = ""  # the only driver whose devices can match its selectors; empty if any may


class DeviceRequest(FrozenStruct, frozen=True):
    device_class: str = ""  # empty with `alternatives`
    count: int = 1
    allocates_all: bool = False  # allocationMode is All
    admin_access: bool = False
    has_selectors: bool = False
    alternatives: tuple[DeviceRequest, ...] = ()  # firstAvailable


class ResourceClaimTemplate(Record, frozen=True, kw_only=True):
    requests: tuple[DeviceRequest, ...] = ()
    has_constraints: bool = False
    has_config: bool = False


class ResourceSlice(Record, frozen=True, kw_only=True):
    driver: str = ""
    node: str = ""  # empty if several nodes can reach its devices
    device_count: int = 0
    has_shareable_devices: bool = False  # one device can serve several requests

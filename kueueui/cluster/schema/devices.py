"""Schemas of the kinds of resource.k8s.io, from v1beta1 on. Driver parameters can hold secrets, and are not read."""

from kueueui.cluster.schema.base import ApiObject, ApiStruct, Int64


class CelSelector(ApiStruct, frozen=True):
    expression: str = ""


class DeviceSelector(ApiStruct, frozen=True):
    cel: CelSelector = CelSelector()


class DeviceClassSpec(ApiStruct, frozen=True):
    selectors: tuple[DeviceSelector, ...] = ()
    extended_resource_name: str = ""


class DeviceClass(ApiObject, frozen=True):
    spec: DeviceClassSpec = DeviceClassSpec()


class ExactDeviceRequest(ApiStruct, frozen=True):
    device_class_name: str = ""
    selectors: tuple[ApiStruct, ...] = ()
    allocation_mode: str = ""
    count: Int64 = 0
    admin_access: bool = False


class DeviceRequest(ExactDeviceRequest, frozen=True):
    """In v1beta1, the fields of `exactly` are on the request itself."""

    exactly: ExactDeviceRequest | None = None
    first_available: tuple[ExactDeviceRequest, ...] = ()


class DeviceClaim(ApiStruct, frozen=True):
    requests: tuple[DeviceRequest, ...] = ()
    constraints: tuple[ApiStruct, ...] = ()
    config: tuple[ApiStruct, ...] = ()


class ResourceClaimSpec(ApiStruct, frozen=True):
    devices: DeviceClaim = DeviceClaim()


class ResourceClaimTemplateSpec(ApiStruct, frozen=True):
    spec: ResourceClaimSpec = ResourceClaimSpec()


class ResourceClaimTemplate(ApiObject, frozen=True):
    spec: ResourceClaimTemplateSpec = ResourceClaimTemplateSpec()


class BasicDevice(ApiStruct, frozen=True):
    allow_multiple_allocations: bool = False


class Device(BasicDevice, frozen=True):
    basic: BasicDevice = BasicDevice()  # v1beta1


class ResourceSliceSpec(ApiStruct, frozen=True):
    driver: str = ""
    node_name: str = ""
    devices: tuple[Device, ...] = ()


class ResourceSlice(ApiObject, frozen=True):
    spec: ResourceSliceSpec = ResourceSliceSpec()

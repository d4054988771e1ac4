"""Converts DeviceClasses, ResourceClaimTemplates and ResourceSlices to records."""

import re

from kueueui.cluster.normalize.metadata import RecordFields
from kueueui.cluster.schema import devices as schema
from kueueui.records import devices

_DRIVER_CONJUNCT = re.compile(r"""\s*device\.driver\s*==\s*(["'])([\w.-]+)\1\s*(&&|$)""")


def _find_required_driver(expression: str) -> str:
    """Return the driver that a CEL `expression` requires in its first conjunct, or "" if it may match any driver."""
    match = _DRIVER_CONJUNCT.match(expression)
    return match[2] if match and "||" not in expression and "?" not in expression else ""


def normalize_device_class(device_class: schema.DeviceClass, fields: RecordFields) -> devices.DeviceClass:
    drivers = (_find_required_driver(selector.cel.expression) for selector in device_class.spec.selectors)
    return devices.DeviceClass(
        **fields, extended_resource=device_class.spec.extended_resource_name, driver=next(filter(None, drivers), "")
    )


def _convert_exact_request(request: schema.ExactDeviceRequest) -> devices.DeviceRequest:
    return devices.DeviceRequest(
        device_class=request.device_class_name,
        count=max(1, request.count),
        allocates_all=request.allocation_mode == "All",
        admin_access=request.admin_access,
        has_selectors=bool(request.selectors),
    )


def _convert_request(request: schema.DeviceRequest) -> devices.DeviceRequest:
    if request.first_available:
        return devices.DeviceRequest(alternatives=tuple(map(_convert_exact_request, request.first_available)))
    return _convert_exact_request(request.exactly or request)


def normalize_claim_template(
    template: schema.ResourceClaimTemplate, fields: RecordFields
) -> devices.ResourceClaimTemplate:
    claim = template.spec.spec.devices
    return devices.ResourceClaimTemplate(
        **fields,
        requests=tuple(map(_convert_request, claim.requests)),
        has_constraints=bool(claim.constraints),
        has_config=bool(claim.config),
    )


def normalize_resource_slice(resource_slice: schema.ResourceSlice, fields: RecordFields) -> devices.ResourceSlice:
    spec = resource_slice.spec
    return devices.ResourceSlice(
        **fields,
        driver=spec.driver,
        node=spec.node_name,
        device_count=len(spec.devices),
        has_shareable_devices=any(
            device.allow_multiple_allocations or device.basic.allow_multiple_allocations for device in spec.devices
        ),
    )

"""Compares a pod's devices with those that ResourceSlices publish.

Selectors are not evaluated beyond their driver, so a shortage that is found is certain, and others go unnoticed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kueueui.diagnosis.cause_factories import build_ref
from kueueui.diagnosis.render.kubectl import build_kubectl_command
from kueueui.diagnosis.rules.devices import get_extended_requests, get_extended_resource_classes
from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.formatting import format_count
from kueueui.records.devices import DeviceClass, ResourceClaimTemplate, ResourceSlice
from kueueui.records.pods import PodSpec
from kueueui.records.verdict import Ref, Remedy, Who

_UNLIMITED_DEVICES = 1 << 40


class DeviceShortage(NamedTuple):
    who: Who
    headline: str
    explanation: str
    remedy: Remedy
    culprit: Ref


def find_device_shortage(store: ObjectStore, namespace: str, spec: PodSpec) -> DeviceShortage | None:
    """Return why no node can ever give one pod of `spec` its devices."""
    counts: Counter[str] = Counter()
    for class_name, count in _iter_device_counts(store, namespace, spec):
        counts[class_name] += count
    shortages = (_check_device_class(store, class_name, count) for class_name, count in counts.items())
    return next(filter(None, shortages), None)


def _iter_device_counts(store: ObjectStore, namespace: str, spec: PodSpec) -> Iterator[tuple[str, int]]:
    for name in spec.claim_templates:
        template = store.get_object(ResourceClaimTemplate, name, namespace)
        for request in template.requests if template else ():
            if request.device_class and not request.admin_access:
                yield request.device_class, request.count
    for resource, quantity in get_extended_requests(store, spec).items():
        # A node's device plugin may serve the resource in place of the DeviceClass.
        if not (store.get_derived("max allocatable") or {}).get(resource) and not store.get_coverage_gap("Node"):
            yield get_extended_resource_classes(store)[resource].name, quantity // 1000


@memoize_rule
def _get_max_device_counts(store: ObjectStore) -> Mapping[str, int]:
    """Return the most devices that one node can reach, by driver. The key "" stands for all drivers together."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)  # by driver and node
    for item in store.list_objects(ResourceSlice):
        for driver in {item.driver, ""}:
            counts[driver][item.node] += _UNLIMITED_DEVICES if item.has_shareable_devices else item.device_count
    return {driver: by_node.pop("", 0) + max(by_node.values(), default=0) for driver, by_node in counts.items()}


def _check_device_class(store: ObjectStore, class_name: str, count: int) -> DeviceShortage | None:
    culprit, device_class = build_ref("DeviceClass", class_name), store.get_object(DeviceClass, class_name)
    if device_class is None and not store.get_coverage_gap("DeviceClass", class_name):
        remedy = Remedy("Install the driver that provides the class.", build_kubectl_command("get", "deviceclasses"))
        explanation = f'It claims devices of the DeviceClass "{class_name}", which does not exist.'
        return DeviceShortage("admin", f'there is no device class "{class_name}"', explanation, remedy, culprit)
    if store.get_coverage_gap("ResourceSlice"):
        return None
    driver = device_class.driver if device_class else ""
    max_count = _get_max_device_counts(store).get(driver, 0)
    if count <= max_count:
        return None
    request_text = f'One pod needs {format_count(count, "device")} of the DeviceClass "{class_name}"'
    if max_count:
        explanation = f"{request_text}, and no node publishes more than {max_count:,}."
        remedy = Remedy("Claim fewer devices for each pod.")
        return DeviceShortage("submitter", "it claims more devices than any node has", explanation, remedy, culprit)
    driver_text = f'the driver "{driver}"' if driver else "any driver"
    explanation = f"{request_text}, and no ResourceSlice publishes a device of {driver_text}."
    remedy = Remedy("Check that the driver runs on the nodes.", build_kubectl_command("get", "resourceslices"))
    return DeviceShortage("admin", "no node publishes the devices that it claims", explanation, remedy, culprit)

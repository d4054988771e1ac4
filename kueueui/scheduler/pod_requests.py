"""A pod's resource requests, computed as Kueue computes them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache

from msgspec.structs import replace

from kueueui.records.base import FlavorResourceQuantities, MilliQuantity, ResourceList
from kueueui.records.cluster_config import KueueConfig, LimitRange, LimitRangeItem
from kueueui.records.pods import Container, PodSpec


def round_up_quantity(resource: str, quantity: MilliQuantity) -> MilliQuantity:
    """Round `quantity` up to Kueue's unit for `resource`: millicores for CPU, whole units otherwise."""
    return quantity if resource == "cpu" else -(-quantity // 1000) * 1000


def sum_resources(resource_lists: Iterable[ResourceList]) -> ResourceList:
    total: dict[str, MilliQuantity] = {}
    for resources in resource_lists:
        for resource, quantity in resources:
            total[resource] = total.get(resource, 0) + quantity
    return tuple(sorted(total.items()))


def intern_resources(resources: Iterable[tuple[str, MilliQuantity]]) -> ResourceList:
    """Share equal pairs between lists that are retained. Jobs that differ in their requests still have few values."""
    return tuple(map(_intern_pair, resources))


@lru_cache(maxsize=16384)
def _intern_pair(pair: tuple[str, MilliQuantity]) -> tuple[str, MilliQuantity]:
    return pair


def sum_usage_by_resource(usage: FlavorResourceQuantities) -> ResourceList:
    """Sum `usage` over all flavors, omitting the "pods" resource."""
    return sum_resources([tuple([(resource, quantity) for (_, resource), quantity in usage if resource != "pods"])])


def _add_resources(
    total: dict[str, MilliQuantity], resources: Iterable[tuple[str, MilliQuantity]]
) -> dict[str, MilliQuantity]:
    """Add `resources` to `total` in place, and return `total`."""
    for resource, quantity in resources:
        total[resource] = total.get(resource, 0) + quantity
    return total


def _merge_keeping_first(*resource_lists: ResourceList) -> ResourceList:
    """Merge `resource_lists`. The first list that contains a resource determines its quantity."""
    merged = {resource: quantity for resources in reversed(resource_lists) for resource, quantity in resources}
    return tuple(sorted(merged.items()))


def get_limit_range_items(limit_ranges: Sequence[LimitRange], type_: str) -> list[tuple[LimitRange, LimitRangeItem]]:
    """Return each item of type `type_` ("Container" or "Pod") with the LimitRange that contains it."""
    return [(limit_range, item) for limit_range in limit_ranges for item in limit_range.limits if item.type == type_]


def apply_defaults(spec: PodSpec, limit_ranges: Sequence[LimitRange], overhead: ResourceList) -> PodSpec:
    """Return `spec` with the default requests and limits of `limit_ranges`, and the RuntimeClass `overhead`."""
    if not limit_ranges and not overhead:
        return spec

    def get_defaulted_fields(owner: Container | PodSpec, type_: str) -> dict[str, ResourceList]:
        items = [item for _, item in get_limit_range_items(limit_ranges, type_)]
        return {
            "limits": _merge_keeping_first(owner.limits, *(item.default for item in items)),
            "requests": _merge_keeping_first(owner.requests, *(item.default_request for item in items)),
        }

    def apply_container_defaults(containers: tuple[Container, ...]) -> tuple[Container, ...]:
        return tuple(replace(container, **get_defaulted_fields(container, "Container")) for container in containers)

    return replace(
        spec,
        containers=apply_container_defaults(spec.containers),
        init_containers=apply_container_defaults(spec.init_containers),
        overhead=spec.overhead or overhead,
        **(get_defaulted_fields(spec, "Pod") if spec.requests or spec.limits else {}),
    )


def replace_requests(spec: PodSpec, get_requests: Callable[[Container], ResourceList]) -> PodSpec:
    """Return `spec` with the requests of every container replaced by `get_requests(container)`."""

    def update_containers(containers: tuple[Container, ...]) -> tuple[Container, ...]:
        return tuple(
            replace(container, requests=_merge_keeping_first(get_requests(container))) for container in containers
        )

    return replace(
        spec, containers=update_containers(spec.containers), init_containers=update_containers(spec.init_containers)
    )


def get_effective_requests(owner: Container | PodSpec) -> dict[str, MilliQuantity]:
    """Return the requests of `owner`. A missing request defaults to the resource's limit."""
    return dict(owner.limits + owner.requests)


def compute_pod_requests(spec: PodSpec, pod_level: bool = True) -> dict[str, MilliQuantity]:
    """Return the resources that kube-scheduler reserves for one pod. `pod_level` enables pod-level resources."""
    total: dict[str, MilliQuantity] = {}
    for container in spec.containers:
        _add_resources(total, get_effective_requests(container).items())
    sidecar_total: dict[str, MilliQuantity] = {}
    init_peak: dict[str, MilliQuantity] = {}
    for container in spec.init_containers:
        requests = get_effective_requests(container)
        if container.sidecar:
            _add_resources(total, requests.items())
            _add_resources(sidecar_total, requests.items())
        else:
            for resource, quantity in _add_resources(requests, sidecar_total.items()).items():
                init_peak[resource] = max(quantity, init_peak.get(resource, 0))
    for resource, quantity in init_peak.items():
        total[resource] = max(quantity, total.get(resource, 0))
    if pod_level and (spec.requests or spec.limits):
        for resource, quantity in get_effective_requests(spec).items():
            if resource in ("cpu", "memory") or resource.startswith("hugepages-"):
                total[resource] = quantity
    return _add_resources(total, spec.overhead)


def compute_quota_requests(requests: Mapping[str, MilliQuantity], config: KueueConfig) -> ResourceList:
    """Return the quota usage of a pod with `requests`, after the exclusions and transformations in `config`."""
    included = {
        resource: quantity
        for resource, quantity in requests.items()
        if not resource.startswith(config.excluded_prefixes)
    }
    if config.transformations:
        included = _apply_transformations(included, config)
    return tuple(
        sorted((resource, max(0, round_up_quantity(resource, quantity))) for resource, quantity in included.items())
    )


def _apply_transformations(requests: dict[str, MilliQuantity], config: KueueConfig) -> dict[str, MilliQuantity]:
    retained = dict(requests)
    outputs: dict[str, Fraction] = {}
    for transformation in config.transformations:
        if transformation.input not in requests:
            continue
        scaled_input = requests[transformation.input] * Fraction(requests.get(transformation.multiply_by, 1000), 1000)
        for resource, factor in transformation.outputs:
            outputs[resource] = outputs.get(resource, Fraction()) + scaled_input * Fraction(factor)
        if transformation.replace:
            retained.pop(transformation.input, None)
    return _add_resources(retained, ((resource, max(0, math.ceil(quantity))) for resource, quantity in outputs.items()))

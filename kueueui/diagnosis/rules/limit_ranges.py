"""Rules for container requests and limits, and for the namespace's LimitRanges."""

from collections.abc import Iterator, Sequence

from kueueui.diagnosis.cause_factories import build_cause, build_record_ref, build_resubmit_remedy
from kueueui.diagnosis.render.kubectl import build_kubectl_command
from kueueui.formatting import (
    capitalize_first,
    format_amount,
    format_quantity,
    format_resource_amount,
    format_resource_name,
    join_sentences,
)
from kueueui.records.base import MilliQuantity
from kueueui.records.cluster_config import LimitRange
from kueueui.records.pods import Container, PodSpec
from kueueui.records.verdict import Cause, Remedy
from kueueui.scheduler.pod_requests import compute_pod_requests, get_effective_requests, get_limit_range_items


def _iter_containers(spec: PodSpec) -> Iterator[tuple[str, Container]]:
    """Yield each container and init container of `spec`, preceded by its description for messages."""
    yield from ((f'the container "{container.name}"', container) for container in spec.containers)
    yield from ((f'the init container "{container.name}"', container) for container in spec.init_containers)


def find_default_source(limit_ranges: Sequence[LimitRange], resource: str, field: str) -> LimitRange | None:
    """Return the LimitRange whose `field`, "default" or "default_request", sets `resource`."""
    items = get_limit_range_items(limit_ranges, "Container")
    return next((limit_range for limit_range, item in items if resource in dict(getattr(item, field))), None)


def _may_exceed_limits(spec: PodSpec) -> bool:
    """A fast test, which spares most jobs the descriptions of their containers."""
    for container in spec.containers:
        if container.limits and container.limits != container.requests:
            limits = dict(container.limits)
            if any(request > limits.get(resource, request) for resource, request in container.requests):
                return True
    return bool(spec.limits or spec.init_containers)


def check_requests_within_limits(
    original_spec: PodSpec, spec: PodSpec, limit_ranges: Sequence[LimitRange]
) -> Iterator[Cause]:
    """Yield a cause for each request above its limit in `spec`, which is `original_spec` with defaults applied."""
    if not _may_exceed_limits(spec):
        return
    pairs: list[tuple[str, Container | PodSpec, Container | PodSpec]] = [("the pod", original_spec, spec)]
    pairs += [
        (description, original, defaulted)
        for (description, original), (_, defaulted) in zip(
            _iter_containers(original_spec), _iter_containers(spec), strict=True
        )
    ]
    for description, original, defaulted in pairs:
        limits = dict(defaulted.limits)
        for resource, request in defaulted.requests if limits else ():
            if request <= limits.get(resource, request):
                continue
            limit = format_amount(resource, limits[resource])
            limit_range, default_text = None, ""
            change = f"with resources.limits.{resource} of at least {format_quantity(resource, request)}"
            if resource not in dict(original.limits) and (
                limit_range := find_default_source(limit_ranges, resource, "default")
            ):
                default_text = (
                    f'It sets no limit itself; that one is the default of the LimitRange "{limit_range.name}".'
                )
            elif resource not in dict(original.requests) and (
                limit_range := find_default_source(limit_ranges, resource, "default_request")
            ):
                default_text = (
                    f'It makes no request itself; Kueue uses the default of the LimitRange "{limit_range.name}".'
                )
                change = f"with resources.requests.{resource} of at most {format_quantity(resource, limits[resource])}"
            yield build_cause(
                "requests-exceed-limits",
                "submitter",
                f"{description} requests more {format_resource_name(resource)} than its own limit",
                join_sentences(
                    f"{capitalize_first(description)} requests {format_resource_amount(resource, request)} but is "
                    f"limited to {limit}.",
                    default_text,
                ),
                [build_record_ref(limit_range) if limit_range else None],
                [build_resubmit_remedy(change)],
            )


def check_limit_ranges(spec: PodSpec, limit_ranges: Sequence[LimitRange]) -> Iterator[Cause]:
    """Yield a cause for each `min` or `max` of `limit_ranges` that a container or the whole pod violates."""
    if not limit_ranges:
        return
    pod_requests = compute_pod_requests(spec)
    consumers = [
        (description, "Container", get_effective_requests(container), dict(container.limits))
        for description, container in _iter_containers(spec)
    ]
    consumers.append(("each pod", "Pod", pod_requests, pod_requests))
    for description, limit_type, requests, limits in consumers:
        for limit_range, item in get_limit_range_items(limit_ranges, limit_type):
            for bounds, select_extreme in ((item.max, max), (item.min, min)):
                for resource, bound in bounds:
                    values = [quantities[resource] for quantities in (requests, limits) if resource in quantities]
                    if (value := select_extreme([*values, bound])) != bound:
                        yield _build_violation_cause(
                            limit_range, limit_type, description, resource, value=value, bound=bound
                        )


def _build_violation_cause(
    limit_range: LimitRange,
    limit_type: str,
    description: str,
    resource: str,
    *,
    value: MilliQuantity,
    bound: MilliQuantity,
) -> Cause:
    comparison, bound_text = ("more", "at most") if value > bound else ("less", "at least")
    edit_command = build_kubectl_command("edit", "limitrange", limit_range.name, namespace=limit_range.namespace)
    return build_cause(
        "limit-range-violated",
        "submitter",
        f"{description} asks for {comparison} {format_resource_name(resource)} than the namespace allows",
        f"{capitalize_first(description)} asks for {format_resource_amount(resource, value)}, "
        f'but the LimitRange "{limit_range.name}" allows {bound_text} {format_amount(resource, bound)} '
        f"for each {limit_type.lower()} in this namespace.",
        [build_record_ref(limit_range)],
        [
            build_resubmit_remedy(
                f"with its {resource} request and limit {bound_text} {format_quantity(resource, bound)}"
            ),
            Remedy("Or an admin can change the range.", edit_command),
        ],
    )

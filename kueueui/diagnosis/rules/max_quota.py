"""Rules for requests that a ClusterQueue could not admit even with no other usage in its cohort."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kueueui.diagnosis.cause_factories import build_cause, build_record_ref, build_resubmit_remedy
from kueueui.diagnosis.render.kubectl import build_patch_command
from kueueui.diagnosis.render.suggestions import find_close_match
from kueueui.diagnosis.rules.limit_ranges import find_default_source
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.formatting import (
    format_amount,
    format_count,
    format_list,
    format_quantity,
    format_resource_amount,
    format_resource_list,
    format_resource_name,
    is_byte_resource,
    is_decimal_size,
    join_sentences,
)
from kueueui.records.base import FlavorResource, MilliQuantity, ResourceList
from kueueui.records.cluster_config import LimitRange
from kueueui.records.job_diagnosis import ResourceGroupRequest
from kueueui.records.pods import PodSet, PodSpec
from kueueui.records.queues import ClusterQueue
from kueueui.records.verdict import Cause, Remedy
from kueueui.scheduler.pod_requests import get_effective_requests
from kueueui.scheduler.resource_node import get_resource_quotas

# A request, a flavor resource whose maximum it exceeds, and the requested quantity.
type _Shortfall = tuple[ResourceGroupRequest, FlavorResource, MilliQuantity]


class PodSetResources(NamedTuple):
    """A pod set with its quota usage, per pod and in total."""

    pod_set: PodSet
    spec: PodSpec  # with LimitRange defaults and RuntimeClass overhead applied
    pod_count: int
    per_pod: ResourceList
    total: ResourceList


def _find_defaulting_limit_range(
    resource: str, pod_sets: Sequence[PodSetResources], limit_ranges: Sequence[LimitRange]
) -> LimitRange | None:
    """Return the LimitRange that defaults a container's request for `resource`, if any."""
    containers = [
        container
        for resources in pod_sets
        for container in (*resources.pod_set.spec.containers, *resources.pod_set.spec.init_containers)
    ]
    if any(resource not in dict(container.requests) for container in containers):
        if source := find_default_source(limit_ranges, resource, "default_request"):
            return source
        if any(resource not in get_effective_requests(container) for container in containers):
            return find_default_source(limit_ranges, resource, "default")
    return None


def _explain_request(
    store: ObjectStore, resource: str, pod_sets: Sequence[PodSetResources], limit_range: LimitRange | None
) -> str:
    """Explain the parts of the request for `resource` that the manifest does not state directly."""
    sentences = []
    requesting = [resources for resources in pod_sets if dict(resources.per_pod).get(resource)]
    if sum(resources.pod_count for resources in requesting) > 1:
        breakdown = (
            f"{format_count(resources.pod_count, 'pod')} of "
            f"{format_amount(resource, dict(resources.per_pod)[resource])}"
            + (f' for "{resources.pod_set.name}"' if len(requesting) > 1 else "")
            for resources in requesting
        )
        sentences.append(f"That is {format_list(breakdown)}, which must all start together.")
    for resources in requesting:
        containers_total = sum(
            get_effective_requests(container).get(resource, 0) for container in resources.spec.containers
        )
        for container in resources.spec.init_containers:
            if (value := get_effective_requests(container).get(resource, 0)) > (
                0 if container.sidecar else containers_total
            ):
                role = "sidecar" if container.sidecar else "init container"
                sentences.append(
                    f'The {role} "{container.name}" requests {format_amount(resource, value)}, and that counts.'
                )
        if overhead := dict(resources.spec.overhead).get(resource):
            sentences.append(f"Its RuntimeClass adds {format_amount(resource, overhead)} to each pod.")
    if limit_range:
        sentences.append(f'The LimitRange "{limit_range.name}" adds that request to each container that makes none.')
    for transformation in store.config.transformations:
        if (factor := dict(transformation.outputs).get(resource)) is not None:
            sentences.append(
                f"Kueue is set up to count each {format_resource_name(transformation.input)} as {factor:f} {resource}."
            )
    return join_sentences(*dict.fromkeys(sentences))


def build_not_covered_cause(
    store: ObjectStore,
    queue: ClusterQueue,
    uncovered: ResourceList,
    group_requests: Sequence[ResourceGroupRequest],
    pod_sets: Sequence[PodSetResources],
    limit_ranges: Sequence[LimitRange],
) -> Cause:
    """Build the cause for the `uncovered` resources, which no resource group of `queue` covers."""
    covered = [resource for group in queue.groups for resource in group.resources]
    resource_names = format_list((format_resource_name(resource) for resource, _ in uncovered), conjunction="or")
    sources = {resource: _find_defaulting_limit_range(resource, pod_sets, limit_ranges) for resource, _ in uncovered}
    suggestions = {
        resource: suggestion for resource, _ in uncovered if (suggestion := find_close_match(resource, covered))
    }
    requested_text = format_list(format_resource_amount(resource, value) for resource, value in uncovered)
    defaulting_ranges = [source for source in sources.values() if source]
    add_quota = Remedy(
        f"An admin can give the ClusterQueue quota for {resource_names}: add it to coveredResources and to each "
        "flavor.",
        _build_add_quota_command(queue, uncovered, group_requests),
    )
    corrections = format_list(f"{suggestion} in place of {resource}" for resource, suggestion in suggestions.items())
    resubmit = build_resubmit_remedy(
        f"with {corrections}" if suggestions else "in a queue that has such quota, or without that request"
    )
    return build_cause(
        "resource-not-covered",
        "submitter" if suggestions else "admin",
        f"its queue has no {resource_names} quota",
        join_sentences(
            f'The job asks for {requested_text}, but the ClusterQueue "{queue.name}" has no quota for that;',
            f"it has quota only for {format_list(map(format_resource_name, covered))}."
            if covered
            else "it has no quota at all.",
            *(_explain_request(store, resource, pod_sets, source) for resource, source in sources.items()),
            not all(value for _, value in uncovered)
            and "This release of Kueue needs quota even for a request of zero.",
            *(f"Did you mean {suggestion}?" for suggestion in suggestions.values()),
        ),
        [build_record_ref(queue), *map(build_record_ref, defaulting_ranges)],
        [resubmit] if suggestions else [add_quota, None if defaulting_ranges else resubmit],
    )


def _build_add_quota_command(
    queue: ClusterQueue, uncovered: ResourceList, group_requests: Sequence[ResourceGroupRequest]
) -> str | None:
    """Build a patch that covers the `uncovered` resources, with quota in the first flavor that the job may use."""
    if not queue.groups:
        return None
    eligible_flavors = {flavor for request in group_requests for flavor in request.flavors}
    flavor_index = next(
        (
            index
            for index, flavor_quotas in enumerate(queue.groups[0].flavors)
            if flavor_quotas.flavor in eligible_flavors
        ),
        0,
    )
    operations: list[dict[str, object]] = []
    for resource, value in uncovered:
        operations.append({"op": "add", "path": "/spec/resourceGroups/0/coveredResources/-", "value": resource})
        for index in range(len(queue.groups[0].flavors)):
            quota = {"name": resource, "nominalQuota": format_quantity(resource, value if index == flavor_index else 0)}
            operations.append(
                {"op": "add", "path": f"/spec/resourceGroups/0/flavors/{index}/resources/-", "value": quota}
            )
    return build_patch_command("clusterqueue", queue.name, operations)


def _plan_quota_increase(
    store: ObjectStore, queue: ClusterQueue, flavor_resource: FlavorResource, requested: MilliQuantity
) -> tuple[str, list[dict[str, str]]]:
    """Return a misconfiguration hint (or "") and the JSON Patch that raises the maximum to `requested`."""
    flavor, resource = flavor_resource
    quota = get_resource_quotas(queue.groups)[flavor_resource]
    maximum = store.get_potential_available(queue.name)[flavor_resource]
    is_bytes = is_byte_resource(resource)
    field, value, hint = "nominalQuota", quota.nominal + requested - maximum, ""
    if is_bytes and 0 < quota.nominal < 1000 * 2**20:
        byte_count = quota.nominal // 1000
        hint = f"The quota is written as {byte_count} with no unit, which means bytes; was {byte_count}Gi meant?"
        value = max(value, quota.nominal * 2**30)
    elif is_bytes and is_decimal_size(maximum) and not is_decimal_size(requested) and requested < maximum * 1.1:
        quantity = format_quantity(resource, maximum)
        hint = f"The quota is written as {quantity}, which counts in powers of 1000 and is less than {quantity}i."
    elif (
        quota.borrowing_limit is not None and store.get_derived(("lendable", queue.name))[flavor_resource] >= requested
    ):
        field, value = "borrowingLimit", requested - quota.nominal
        nominal, limit = format_amount(resource, quota.nominal), format_amount(resource, quota.borrowing_limit)
        hint = (
            f"Other queues could lend enough, but this one has {nominal} and may borrow only {limit} (borrowingLimit)."
        )
    group_index = next(index for index, group in enumerate(queue.groups) if resource in group.resources)
    group_flavors = queue.groups[group_index].flavors
    flavor_index = [flavor_quotas.flavor for flavor_quotas in group_flavors].index(flavor)
    resource_index = [resource_quota.resource for resource_quota in group_flavors[flavor_index].quotas].index(resource)
    path = f"/spec/resourceGroups/{group_index}/flavors/{flavor_index}"
    return hint, [
        {"op": "test", "path": f"{path}/name", "value": flavor},
        {
            "op": "replace",
            "path": f"{path}/resources/{resource_index}/{field}",
            "value": format_quantity(resource, value),
        },
    ]


def build_exceeds_max_quota_cause(
    store: ObjectStore,
    queue: ClusterQueue,
    shortfalls: Sequence[_Shortfall],
    pod_sets: Sequence[PodSetResources],
    limit_ranges: Sequence[LimitRange],
) -> Cause:
    """Build the cause for requests above the maximum quota of `queue`. `shortfalls` must not be empty."""
    max_quota = store.get_potential_available(queue.name)
    max_requests: dict[FlavorResource, MilliQuantity] = {}
    for _, flavor_resource, requested in shortfalls:
        max_requests[flavor_resource] = max(requested, max_requests.get(flavor_resource, 0))
    to_increase = {key: max_requests[key] for key in _select_quotas_to_increase(shortfalls, max_quota)}
    increases = [
        _plan_quota_increase(store, queue, flavor_resource, requested)
        for flavor_resource, requested in to_increase.items()
        if flavor_resource in max_quota
    ]
    hints = [hint for hint, _ in increases]
    operations = [operation for _, patch in increases for operation in patch]

    def format_maximum(flavor: str, resource: str) -> str:
        amount = format_amount(resource, max_quota.get((flavor, resource), 0))
        return f'{amount} of the flavor "{flavor}"' if queue.has_several_flavors else amount

    sentences, objects = [], [build_record_ref(queue)]
    for resource in dict.fromkeys(resource for _, resource in max_requests):
        by_flavor = {flavor: value for (flavor, name), value in max_requests.items() if name == resource}
        maximums = format_list(format_maximum(flavor, resource) for flavor in by_flavor)
        sentences.append(
            f"The job needs {format_resource_amount(resource, max(by_flavor.values()))}, "
            f'but the ClusterQueue "{queue.name}" can give at most {maximums}, even when nothing else is running.'
        )
        limit_range = _find_defaulting_limit_range(resource, pod_sets, limit_ranges)
        sentences.append(_explain_request(store, resource, pod_sets, limit_range))
        if limit_range:
            objects.append(build_record_ref(limit_range))

    admissible = tuple((resource, max_quota.get((flavor, resource), 0)) for flavor, resource in to_increase)
    is_misconfigured = any(hints) or not all(value for _, value in admissible)
    command = build_patch_command("clusterqueue", queue.name, operations) if operations else None
    increase_quota = Remedy("An admin can raise the queue's limit.", command)
    reduce_request = build_resubmit_remedy(
        f"asking for at most {format_resource_list(admissible)} in all, or in a larger queue"
    )
    (flavor, resource), requested = next(iter(to_increase.items()))
    return build_cause(
        "exceeds-max-quota",
        "admin" if is_misconfigured else "submitter",
        f"it needs {format_resource_amount(resource, requested)}, "
        f"and its queue can never give more than {format_maximum(flavor, resource)}",
        join_sentences(*sentences, *hints),
        objects,
        [increase_quota, build_resubmit_remedy("in a larger queue")]
        if is_misconfigured
        else [reduce_request, increase_quota],
    )


def _select_quotas_to_increase(
    shortfalls: Sequence[_Shortfall], max_quota: Mapping[FlavorResource, MilliQuantity]
) -> Iterator[FlavorResource]:
    """Yield, for each request, the insufficient quotas of the flavor with the smallest relative shortfall.

    A request is assigned a single flavor, so increasing one flavor's quota is enough.
    """
    by_request: dict[ResourceGroupRequest, dict[FlavorResource, MilliQuantity]] = defaultdict(dict)
    for request, flavor_resource, requested in shortfalls:
        by_request[request][flavor_resource] = requested
    for quantities in by_request.values():
        ratios: dict[str, float] = {}
        for (flavor, resource), requested in quantities.items():
            ratios[flavor] = ratios.get(flavor, 0) + 1 - max_quota.get((flavor, resource), 0) / requested
        closest_flavor = min(ratios, key=lambda flavor: ratios[flavor])
        yield from ((flavor, resource) for flavor, resource in quantities if flavor == closest_flavor)

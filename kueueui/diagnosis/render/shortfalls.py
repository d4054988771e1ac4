"""Text for the amounts that a job lacks. An export builds it for each job, unless their requests are equal."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from kueueui.formatting import format_list, format_resource_amount, get_resource_rank, is_byte_resource
from kueueui.records.base import FlavorResource, MilliQuantity

type Quantities = Mapping[FlavorResource, MilliQuantity]


class _Layout(NamedTuple):
    """Where each resource is in a list that has a value for each shortfall."""

    first_indexes: dict[str, int]  # by resource, in display order
    # For each flavor, selects its values in that order. An absent resource selects an extra 0 at the end of the list.
    flavor_getters: list[Callable[[Sequence[MilliQuantity]], tuple[MilliQuantity, ...]]]


@lru_cache(maxsize=1024)
def _build_layout(keys: tuple[FlavorResource, ...]) -> _Layout:
    indexes = {key: index for index, key in enumerate(keys)}
    names = [resource for _, resource in keys]
    resources = sorted(set(names), key=get_resource_rank)
    return _Layout(
        {resource: names.index(resource) for resource in resources},
        [
            # The last index makes the result a tuple, even for one resource.
            itemgetter(*[indexes.get((flavor, resource), -1) for resource in resources], -1)
            for flavor in dict(keys)
        ],
    )


def format_quota_headline(shortfalls: Quantities, net_available: Quantities) -> str:
    """Format what must be released, such as "Waiting for 14 more GPUs.", in the flavor that is closest to fitting."""
    if not shortfalls:
        return ""
    resources, flavor_getters = _build_layout(tuple(shortfalls))
    missing = [value - net_available[key] for key, value in shortfalls.items()]
    missing.append(0)
    amounts = min([get_amounts(missing) for get_amounts in flavor_getters])
    texts = map(_format_missing_amount, resources, amounts, strict=False)
    return f"Waiting for {format_list(filter(None, texts))}."


@lru_cache(maxsize=4096)
def _format_missing_amount(resource: str, value: MilliQuantity) -> str:
    amount = format_resource_amount(resource, value) if value else ""
    return amount.replace(" of ", " more ", 1) if is_byte_resource(resource) else amount.replace(" ", " more ", 1)


def format_requested_amounts(shortfalls: Quantities) -> str:
    """List the requested amount of each resource in `shortfalls`, as in its first flavor."""
    values, first_indexes = list(shortfalls.values()), _build_layout(tuple(shortfalls)).first_indexes
    return format_list([format_resource_amount(resource, values[index]) for resource, index in first_indexes.items()])

"""Parses Kubernetes resource quantities exactly, without floating point."""

import math
import re
from fractions import Fraction
from functools import lru_cache

from kueueui.cluster.errors import InvalidFieldError
from kueueui.cluster.schema.base import Quantities, Quantity
from kueueui.records.base import MilliQuantity, ResourceList

# The kubernetes package has a parser, but importing it takes longer than reading a small file.
_QUANTITY = re.compile(r"([-+]?(?:\d{1,40}\.?\d{0,40}|\.\d{1,40}))(?:[eE]([-+]?\d{1,2})|([numkMGTPE]|[KMGTPE]i))?")
_SUFFIX_MULTIPLIERS = {
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate(("n", "u", "m", "", *"kMGTPE"), -3)},
    **{f"{prefix}i": Fraction(1024) ** power for power, prefix in enumerate("KMGTPE", 1)},
}


def parse_quantity(quantity: Quantity, resource: str) -> Fraction:
    """Return the exact value of `quantity`. Raises InvalidFieldError, whose message names `resource`."""
    if not (match := _QUANTITY.fullmatch(str(quantity).strip())):
        raise InvalidFieldError(f"the amount of {resource} is not a quantity such as 2, 500m or 4Gi")
    number, exponent, suffix = match.groups("")
    return Fraction(number) * Fraction(10) ** int(exponent or 0) * _SUFFIX_MULTIPLIERS[suffix]


@lru_cache(maxsize=8192)
def _convert_entry(resource: str, quantity: Quantity) -> tuple[str, MilliQuantity]:
    """The whole pair is cached, so that ResourceLists share their entries."""
    return resource, math.ceil(parse_quantity(quantity, resource) * 1000)


def convert_quantity(resource: str, quantity: Quantity) -> MilliQuantity:
    """Return `quantity` in thousandths, rounded up."""
    return _convert_entry(resource, quantity)[1]


def convert_quantities(quantities: Quantities) -> ResourceList:
    return tuple(sorted(map(_convert_entry, quantities, quantities.values(), strict=True))) if quantities else ()

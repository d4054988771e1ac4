"""The usage bars of the queue pages, with all amounts of one flavor and resource in one unit."""

from collections.abc import Iterable
from typing import NamedTuple

from kueueui.formatting import format_number, format_row_amount, get_byte_unit, get_resource_rank, is_byte_resource
from kueueui.verdicts.queries.queues import Share

_AMOUNT_FIELDS = ("borrowed", "lent", "lendable", "available", "maximum", "borrowing_limit", "lending_limit")
_MAX_DIGITS = 6


class Meter(NamedTuple):
    quota: Share
    label: str  # such as "6 / 8 GiB"
    amounts: dict[str, str]  # the formatted value of each of _AMOUNT_FIELDS that is not None
    nominal_used: float  # usage that is not borrowed
    lent: float
    scale: float


def _format_distinctly(value: float, other_value: float) -> str:
    """Format `value` with enough digits that it equals neither 0 nor `other_value`, unless it really does."""
    for digits in range(1 if value >= 10 else 2, _MAX_DIGITS + 1):
        if all(value == other or round(value, digits) != round(other, digits) for other in (0, other_value)):
            break
    return format_number(value, digits)


def _build_meter(quota: Share) -> Meter:
    values = {name: value for name in _AMOUNT_FIELDS if (value := getattr(quota, name, None)) is not None}
    suffix, multiplier = "", 1
    if is_byte_resource(quota.resource):
        unit, multiplier = get_byte_unit(round(1000 * (quota.nominal or max([quota.used, *values.values()]))))
        suffix = f" {unit}"
        amounts = {name: _format_distinctly(value / multiplier, 0) + suffix for name, value in values.items()}
    else:
        amounts = {name: format_row_amount(value, quota.resource) for name, value in values.items()}
    used, nominal = quota.used / multiplier, quota.nominal / multiplier
    return Meter(
        quota=quota,
        label=f"{_format_distinctly(used, nominal)} / {_format_distinctly(nominal, used)}{suffix}",
        amounts=amounts,
        nominal_used=quota.used - quota.borrowed,
        lent=values.get("lent", 0),
        scale=max(quota.nominal, quota.used),
    )


def build_meters_by_flavor(quotas: Iterable[Share]) -> list[tuple[str, list[Meter]]]:
    meters_by_flavor: dict[str, list[Meter]] = {}
    for quota in quotas:
        meters_by_flavor.setdefault(quota.flavor, []).append(_build_meter(quota))
    for meters in meters_by_flavor.values():
        meters.sort(key=lambda meter: get_resource_rank(meter.quota.resource))
    return list(meters_by_flavor.items())

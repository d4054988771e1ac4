"""Formats quantities, timestamps, durations, lists and selectors for display."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import lru_cache

from kueueui.records.base import MilliQuantity, ResourceList, Selector, StringPairs, Timestamp
from kueueui.records.pods import Taint

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_BINARY_PREFIXES = [(f"{prefix}i", 1024**power) for power, prefix in enumerate("KMGTPE", 1)][::-1]
_DECIMAL_PREFIXES = [(prefix, 1000**power) for power, prefix in enumerate("kMGTPE", 1)][::-1]


def is_byte_resource(resource: str) -> bool:
    return resource in ("memory", "ephemeral-storage", "storage") or resource.startswith("hugepages-")


def is_gpu(resource: str) -> bool:
    return resource.endswith("/gpu")


@lru_cache(maxsize=1024)
def get_resource_rank(resource: str) -> tuple[int, str]:
    """Return the sort key for display: GPUs, other extended resources, CPU, memory, and the rest."""
    if "/" in resource:
        return 0 if is_gpu(resource) else 1, resource
    return 2 if resource in ("cpu", "memory") else 3, resource


@lru_cache(maxsize=4096)
def sort_resources(resources: ResourceList) -> ResourceList:
    return tuple(sorted(resources, key=lambda item: get_resource_rank(item[0])))


def format_number(value: float, digits: int = 3) -> str:
    text = f"{value:,.{digits}f}"
    return text.rstrip("0").rstrip(".") if digits else text


def format_count(count: float, noun: str) -> str:
    return f"{format_number(count)} {noun if count == 1 else pluralize_noun(noun)}"


def pluralize_noun(noun: str) -> str:
    return noun[:-1] + "ies" if re.search("[^aeiou]y$", noun) else noun + ("es" if noun.endswith("s") else "s")


def is_decimal_size(value: MilliQuantity) -> bool:
    """Return whether a byte quantity appears to use a decimal suffix, such as 16G rather than 16Gi."""
    return value > 0 and value % 10**9 == 0 and value // 1000 % 2**20 != 0


def get_byte_unit(value: MilliQuantity) -> tuple[str, int]:
    """Return the largest unit that does not exceed `value`, such as "GiB", and its size in bytes."""
    prefixes = _DECIMAL_PREFIXES if is_decimal_size(value) else _BINARY_PREFIXES
    return next(((f"{prefix}B", size) for prefix, size in prefixes if abs(value) >= size * 1000), ("bytes", 1))


@lru_cache(maxsize=4096)
def format_amount(resource: str, value: MilliQuantity) -> str:
    """Format a quantity with its unit, such as "1.5 CPU", "36 GiB" or "4 GPUs"."""
    units = value / 1000
    if is_byte_resource(resource):
        unit, multiplier = get_byte_unit(value)
        return f"{format_number(units / multiplier, 2)} {unit}" if multiplier > 1 else format_count(units, "byte")
    if resource == "cpu":
        return f"{format_number(units)} CPU"
    if is_gpu(resource):
        return format_count(units, "GPU")
    return format_count(units, "pod") if resource == "pods" else f"{format_number(units)} {resource}"


def format_row_amount(units: float, resource: str) -> str:
    """Format whole `units` for a row whose heading names `resource`, so an extended resource's name is omitted."""
    return format_amount(resource, round(units * 1000)).removesuffix(f" {resource}")


@lru_cache(maxsize=4096)
def format_resource_amount(resource: str, value: MilliQuantity) -> str:
    """Format a quantity so that it identifies the resource, such as "36 GiB of memory"."""
    amount = format_amount(resource, value)
    return f"{amount} of {resource}" if is_byte_resource(resource) else amount


def format_resource_list(resources: ResourceList) -> str:
    amounts = [format_resource_amount(resource, value) for resource, value in sort_resources(resources) if value]
    return format_list(amounts, max_items=4) or "nothing"


def format_resource_name(resource: str) -> str:
    return "CPU" if resource == "cpu" else "GPU" if resource == "nvidia.com/gpu" else resource


def format_resource_label(resource: str) -> str:
    """Format a resource for a heading. Only plain words are capitalized, since other names are identifiers."""
    name = format_resource_name(resource)
    return capitalize_first(name) if name in ("memory", "pods", "storage") else name


def format_quantity(resource: str, value: MilliQuantity) -> str:
    """Format `value` as an exact Kubernetes quantity, such as "500m" or "36Gi"."""
    if value % 1000:
        return f"{value}m"
    units = value // 1000
    if is_byte_resource(resource) and units:
        for prefix, multiplier in _DECIMAL_PREFIXES if is_decimal_size(value) else _BINARY_PREFIXES:
            if units % multiplier == 0:
                return f"{units // multiplier}{prefix}"
    return str(units)


def format_list(items: Iterable[str], max_items: int = 5, conjunction: str = "and") -> str:
    """Join `items` as "a, b and c", replacing those after `max_items` with "N more"."""
    names = [*items]
    if len(names) > max_items:
        names[max_items:] = [f"{len(names) - max_items:,} more"]
    last_name = names.pop() if names else ""
    return f"{', '.join(names)} {conjunction} {last_name}" if names else last_name


def format_quoted_list(names: Iterable[str], conjunction: str = "and") -> str:
    return format_list((f'"{name}"' for name in names), conjunction=conjunction)


def join_sentences(*parts: object) -> str:
    """Join the non-empty strings in `parts` with spaces, so that `condition and "text"` is an optional part."""
    return " ".join([part for part in parts if part and isinstance(part, str)])


def capitalize_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def format_timestamp(timestamp: Timestamp) -> str:
    # Messages are stored, so a relative time would become stale.
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S} UTC"


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= unit_seconds:
            digits = 1 if unit != "min" and seconds < 10 * unit_seconds else 0
            return f"{format_number(seconds / unit_seconds, digits)} {unit}"
    return f"{round(seconds)} s"


def parse_duration(text: str) -> float | None:
    """Parse a duration such as "90s", "15m", "2h", "3d" or "1w" to seconds. Return None if `text` is not one."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([smhdw])", text)
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]] if match else None


def format_labels(labels: StringPairs) -> str:
    return format_list(f"{key}={value}" for key, value in labels)


def format_taint(taint: Taint) -> str:
    return f"{taint.key}{'=' + taint.value if taint.value else ''}:{taint.effect}"


def format_selector(selector: Selector) -> str:
    parts = []
    for requirement in selector:
        values = ", ".join(requirement.values)
        text_by_operator = {
            "In": f"{requirement.key}={values}" if len(requirement.values) == 1 else f"{requirement.key} in ({values})",
            "NotIn": f"{requirement.key} other than {values}",
            "Exists": f"any {requirement.key}",
            "DoesNotExist": f"no {requirement.key}",
        }
        parts.append(text_by_operator.get(requirement.operator, f"{requirement.key} {requirement.operator} {values}"))
    return format_list(parts)


def format_object_name(kind: str, name: str) -> str:
    return f"{kind.lower()}/{name}"


def format_hours_unit(resource: str) -> str:
    """Return the unit of `format_resource_hours`, such as "GPU-hours"."""
    if is_byte_resource(resource):
        return "GiB-hours"
    return {"cpu": "CPU-hours", "pods": "pod-hours"}.get(resource, "GPU-hours" if is_gpu(resource) else "unit-hours")


def format_resource_hours(hours: float, resource: str) -> str:
    """Format `hours`, in core-hours, byte-hours or unit-hours, without the unit."""
    value = hours / 2**30 if is_byte_resource(resource) else hours
    return format_number(value, 0 if value >= 100 else 1 if value >= 1 else 3)

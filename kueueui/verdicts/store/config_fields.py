"""Flattens a configuration record to named text values, so that two versions can be compared and shown."""

from collections.abc import Iterator
from typing import Any

import msgspec

from kueueui.formatting import format_quantity, format_selector, format_taint
from kueueui.records.base import Record, Requirement
from kueueui.records.cluster_config import KueueConfig, KueueInstallation, PriorityClass
from kueueui.records.pods import Taint
from kueueui.records.queues import (
    AdmissionCheck,
    ClusterQueue,
    Cohort,
    LocalQueue,
    ResourceFlavor,
    ResourceGroup,
    Topology,
)

type ConfigFields = dict[str, dict[str, str]]  # by the record's field, then by the name that users see
type FieldChange = tuple[str, str | None, str | None]  # a name with its old and new value

CONFIG_TYPES = (
    *(ClusterQueue, Cohort, LocalQueue, ResourceFlavor, Topology, AdmissionCheck),
    *(PriorityClass, KueueConfig, KueueInstallation),
)
_IGNORED_FIELDS = {*Record.__struct_fields__, "active", "reported_usage", "consumed", "source"}
_IGNORED_FIELDS |= {"edited_at", "replica_start_times"}
# The names in Kueue's API, where they are not the field's own in camel case.
_API_NAMES = {
    "cohort": "cohortName",
    "parent": "parentName",
    "checks": "admissionChecks",
    "fair_weight": "fairSharing.weight",
    "flavor_preference": "flavorFungibility.preference",
    "taints": "nodeTaints",
    "topology": "topologyName",
    "controller": "controllerName",
    "frameworks": "integrations.frameworks",
    "pod_namespace_selector": "integrations.podOptions.namespaceSelector",
    "pod_selector": "integrations.podOptions.podSelector",
    "manage_unlabelled": "manageJobsWithoutQueueName",
    "pods_ready": "waitForPodsReady",
    "gates": "featureGates",
}
# Flags that stand for an enumeration: its name in the API, and its values for false and true.
_ENUMERATIONS = {
    "strict_fifo": ("queueingStrategy", "BestEffortFIFO", "StrictFIFO"),
    "avoids_borrowing": ("flavorFungibility.whenCanBorrow", "MayStopSearch", "TryNextFlavor"),
    "prefers_preempting": ("flavorFungibility.whenCanPreempt", "TryNextFlavor", "MayStopSearch"),
    "usage_based_order": ("admissionMode", "NoAdmissionFairSharing", "UsageBasedAdmissionFairSharing"),
}


def read_config_fields(record: Record) -> ConfigFields:
    names = (name for name in record.__struct_fields__ if name not in _IGNORED_FIELDS)
    return {name: dict(_iter_field_values(name, getattr(record, name))) for name in names}


def list_changed_fields(old: ConfigFields, new: ConfigFields) -> list[FieldChange]:
    """Compare the record fields that both versions have. An upgrade of kueueui can add or remove others."""
    return [
        (name, old[field].get(name), new_values.get(name))
        for field, new_values in new.items()
        if field in old
        for name in old[field] | new_values
        if old[field].get(name) != new_values.get(name)
    ]


def _iter_field_values(field: str, value: Any) -> Iterator[tuple[str, str]]:
    if field in _ENUMERATIONS:
        yield _ENUMERATIONS[field][0], _ENUMERATIONS[field][1 + value]
    elif field == "groups":
        yield from _iter_quotas(value)
    else:
        yield from _flatten_value(_API_NAMES.get(field) or _to_camel_case(field), value)


def _iter_quotas(groups: tuple[ResourceGroup, ...]) -> Iterator[tuple[str, str]]:
    flavors = [flavor for group in groups for flavor in group.flavors]
    yield from _flatten_value("flavors", tuple(flavor.flavor for flavor in flavors))
    for flavor in flavors:
        for quota in flavor.quotas:
            limits = {
                "nominalQuota": quota.nominal,
                "borrowingLimit": quota.borrowing_limit,
                "lendingLimit": quota.lending_limit,
            }
            for name, quantity in limits.items():
                if quantity is not None:
                    yield f"{name} of {quota.resource} in {flavor.flavor}", format_quantity(quota.resource, quantity)


def _flatten_value(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, msgspec.Struct):
        value = {_to_camel_case(field): item for field, item in msgspec.structs.asdict(value).items()}
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten_value(f"{name}.{key}", item)
    elif value == () and name.endswith("Selector"):
        yield name, "all"
    elif value not in (None, "", ()):
        yield name, _format_value(value)


def _format_value(value: Any) -> str:
    match value:
        case str():
            return value
        case float():
            return f"{value:g}"
        case (Requirement(), *_):
            return format_selector(tuple(value))
        case Taint():
            return format_taint(value)
        case tuple():
            return ", ".join(
                "=".join(map(str, item)) if isinstance(item, tuple) else _format_value(item) for item in value
            )
    return msgspec.json.encode(value).decode()


def _to_camel_case(name: str) -> str:
    first_word, *other_words = name.split("_")
    return first_word + "".join(map(str.capitalize, other_words))

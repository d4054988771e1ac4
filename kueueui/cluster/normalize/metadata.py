"""Converts object metadata, times, conditions and label selectors to record fields."""

import hashlib
from collections.abc import Callable
from datetime import datetime
from functools import cache, lru_cache
from sys import intern
from typing import Any

from kueueui.cluster.attribution import read_attribution
from kueueui.cluster.kinds import Kind, find_kind, get_all_kinds
from kueueui.cluster.schema import base as schema
from kueueui.records.base import (
    KUEUE_PREFIX,
    Condition,
    OwnerReference,
    Record,
    Requirement,
    Selector,
    StringPairs,
    Timestamp,
)

# Keyword arguments for a record's constructor.
type RecordFields = dict[str, Any]
# Converts a decoded object and the result of `build_record_fields` to a record, or to None if it is not mirrored.
type Normalizer = Callable[[Any, RecordFields], Record | None]

_CONDITION_STATUSES = {"True": True, "true": True, "False": False, "false": False}
# Label or annotation key -> deployment tool. Argo CD and Flux can install Helm charts, so they take precedence.
_MANAGER_KEYS = {
    "argocd.argoproj.io/tracking-id": "Argo CD",
    "argocd.argoproj.io/instance": "Argo CD",
    "kustomize.toolkit.fluxcd.io/name": "Flux",
    "helm.toolkit.fluxcd.io/name": "Flux",
    "meta.helm.sh/release-name": "Helm",
}


def sort_pairs(mapping: dict[str, str]) -> StringPairs:
    return tuple(sorted(mapping.items())) if mapping else ()


def convert_time(time: datetime | None) -> Timestamp | None:
    """Return None for an out-of-range year: Go encodes an unset time as year 1, and extreme dates overflow later."""
    return time.timestamp() if time and 1970 <= time.year < 9999 else None


def convert_condition(condition: schema.Condition) -> Condition:
    transitioned_at = convert_time(condition.last_transition_time) or 0
    return _intern_condition(condition.type, condition.status, condition.reason, condition.message, transitioned_at)


@lru_cache(maxsize=8192)
def _intern_condition(type_: str, status: str, reason: str, message: str, transitioned_at: Timestamp) -> Condition:
    return Condition(intern(type_), _CONDITION_STATUSES.get(status), intern(reason), message, transitioned_at)


def find_active_condition(status: schema.ConditionsStatus) -> Condition | None:
    return next((convert_condition(condition) for condition in status.conditions if condition.type == "Active"), None)


def find_true_condition(conditions: tuple[schema.ConditionState, ...], *types: str) -> schema.ConditionState | None:
    for condition in conditions:
        if condition.type in types and _CONDITION_STATUSES.get(condition.status):
            return condition
    return None


def convert_selector(selector: schema.LabelSelector) -> Selector:
    return (
        *(Requirement(key, "In", (value,)) for key, value in sort_pairs(selector.match_labels)),
        *(Requirement(term.key, term.operator, term.values) for term in selector.match_expressions),
    )


def _derive_uid(kind: str, namespace: str, name: str) -> str:
    """Derive a UID for a manifest, which has none. It is deterministic, so that owner references resolve."""
    return hashlib.sha256(f"{kind}/{namespace}/{name}".encode()).hexdigest()[:32]


def convert_reference(reference: schema.ObjectReference, namespace: str) -> OwnerReference:
    kind = find_kind(reference.api_version, reference.kind)
    return OwnerReference(
        kind=intern(reference.kind),
        name=reference.name,
        uid=reference.uid or _derive_uid(reference.kind, namespace, reference.name),
        api_version=intern(reference.api_version),
        controller=reference.controller,
        is_job=bool(kind and kind.is_job),
        **_get_kind_properties().get(reference.kind, {}),
    )


@cache
def _get_kind_properties() -> dict[str, dict[str, bool]]:
    """Return the fields of an OwnerReference that depend on the name of its kind."""
    kinds = get_all_kinds()
    properties = {
        kind.intermediate_kind: {"long_running": kind.long_running} for kind in kinds if kind.intermediate_kind
    }
    return properties | {
        kind.name: {
            "long_running": kind.long_running,
            "owns_pod_groups": kind.owns_pod_groups,
            "creates_jobs": kind.creates_jobs,
        }
        for kind in kinds
    }


def filter_kueue_annotations(annotations: dict[str, str]) -> dict[str, str]:
    if not annotations:
        return annotations
    return {key: value for key, value in annotations.items() if key.startswith(KUEUE_PREFIX)}


def build_record_fields(
    kind: Kind, metadata: schema.ObjectMeta, api_version: str, default_namespace: str
) -> RecordFields:
    """Return the fields of the `Record` base class."""
    name = metadata.name or metadata.generate_name
    namespace = intern(metadata.namespace or default_namespace) if kind.namespaced else ""
    fields = {
        "kind": kind.name,
        "name": name,
        "uid": metadata.uid or _derive_uid(kind.name, namespace, name),
        "namespace": namespace,
        "created_at": convert_time(metadata.creation_timestamp) or 0,
        "api_version": intern(api_version),
    }
    if metadata.deletion_timestamp:
        fields["terminating"] = True
    labels, annotations = metadata.labels, metadata.annotations
    if not (_MANAGER_KEYS.keys().isdisjoint(labels) and _MANAGER_KEYS.keys().isdisjoint(annotations)):
        fields["managed_by"] = next(tool for key, tool in _MANAGER_KEYS.items() if key in labels or key in annotations)
    return fields


def add_metadata_fields(metadata: schema.ObjectMeta, fields: RecordFields) -> RecordFields:
    """Add the metadata that Job, Pod and Workload records retain to `fields`, and return `fields`."""
    fields["labels"] = metadata.labels
    if metadata.annotations:
        fields["annotations"] = filter_kueue_annotations(metadata.annotations)
    if references := metadata.owner_references:
        fields["owners"] = tuple([convert_reference(reference, fields["namespace"]) for reference in references])
    if metadata.generate_name:
        fields["generate_name"] = metadata.generate_name
    if attribution := read_attribution(metadata.labels, metadata.annotations):
        fields["attribution"] = attribution
    return fields

"""Structs shared by every kind, and the redaction of annotations."""

from datetime import datetime
from typing import Annotated

import msgspec
from msgspec.structs import force_setattr

from kueueui.cluster.attribution import MAX_VALUE_LENGTH, get_attribution_keys
from kueueui.cluster.schema.redaction import redact_message
from kueueui.records.base import KUEUE_PREFIX

type Time = Annotated[datetime, msgspec.Meta(tz=True)] | None
type Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)]
type Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
type Quantity = str | int | float
type Quantities = dict[str, Quantity]

RAY_FAULT_TOLERANCE_ANNOTATION = "ray.io/ft-enabled"
_LAST_APPLIED_ANNOTATION = "kubectl.kubernetes.io/last-applied-configuration"


class ApiStruct(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel", gc=False):
    """Base class for a part of a Kubernetes object, with camelCase JSON field names."""


class LocalObjectReference(ApiStruct, frozen=True):
    name: str = ""


class ObjectReference(ApiStruct, frozen=True):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


def _is_annotation_read(key: str, value: str) -> bool:
    if key.startswith(KUEUE_PREFIX) or key == RAY_FAULT_TOLERANCE_ANNOTATION:
        return True
    return key in get_attribution_keys().combined and len(value) <= MAX_VALUE_LENGTH


class TemplateMeta(ApiStruct, frozen=True):
    """Labels and annotations. Annotation values can hold secrets, so only those that are read are retained."""

    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}

    def __post_init__(self) -> None:
        if self.annotations:
            allowed = {
                key: value if _is_annotation_read(key, value) else ""
                for key, value in self.annotations.items()
                if key != _LAST_APPLIED_ANNOTATION
            }
            force_setattr(self, "annotations", allowed)


class ObjectMeta(TemplateMeta, frozen=True):
    name: str = ""
    generate_name: str = ""
    namespace: str = ""
    uid: str = ""
    creation_timestamp: Time = None
    deletion_timestamp: Time = None
    deletion_grace_period_seconds: int | None = None
    owner_references: tuple[ObjectReference, ...] = ()


class ApiObject(ApiStruct, frozen=True):
    api_version: str = ""
    kind: str = ""
    metadata: ObjectMeta = ObjectMeta()


class ConditionState(ApiStruct, frozen=True):
    """A condition without its reason and message, for kinds whose messages are unused and may contain secrets."""

    type: str = ""
    status: str = ""
    last_transition_time: Time = None


class Condition(ConditionState, frozen=True):
    reason: str = ""
    message: str = ""

    def __post_init__(self) -> None:
        force_setattr(self, "message", redact_message(self.message))


class ConditionsStatus(ApiStruct, frozen=True):
    conditions: tuple[Condition, ...] = ()


class SelectorRequirement(ApiStruct, frozen=True):
    key: str = ""
    operator: str = ""
    values: tuple[str, ...] = ()


class LabelSelector(ApiStruct, frozen=True):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[SelectorRequirement, ...] = ()

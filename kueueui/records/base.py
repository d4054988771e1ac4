"""Base types shared by all records."""

from typing import Literal

import msgspec

# Thousandths of a core, byte or unit: the API server's finest precision. May exceed 64 bits.
type MilliQuantity = int
# Seconds since the epoch.
type Timestamp = float
# Pairs sorted by key replace dicts wherever a value must be hashable.
type ResourceList = tuple[tuple[str, MilliQuantity], ...]
type StringPairs = tuple[tuple[str, str], ...]
# A flavor name and a resource name: the key by which quota is counted.
type FlavorResource = tuple[str, str]
type FlavorResourceQuantities = tuple[tuple[FlavorResource, MilliQuantity], ...]

KUEUE_PREFIX = "kueue.x-k8s.io/"
QUEUE_LABEL = KUEUE_PREFIX + "queue-name"
POD_GROUP_NAME_KEY = KUEUE_PREFIX + "pod-group-name"  # a label or an annotation
PRIORITY_LABEL = KUEUE_PREFIX + "priority-class"

# The version of the structs that the database holds as JSON. Renaming a field needs a new one, and a migration.
STORAGE_FORMAT_VERSION = 2


class FrozenStruct(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """An immutable value that encodes to compact JSON."""


class Condition(FrozenStruct, frozen=True):
    type: str
    status: bool | None  # None is Kubernetes' "Unknown"
    reason: str = ""
    message: str = ""
    transitioned_at: Timestamp = 0


class OwnerReference(FrozenStruct, frozen=True):
    kind: str
    name: str
    uid: str
    api_version: str = ""
    controller: bool = False
    # Properties of the owner's kind, from the framework registry, since the owner itself may not have been read.
    is_job: bool = False  # a supported job kind, in its own API group
    long_running: bool = False
    owns_pod_groups: bool = False
    creates_jobs: bool = False


class Attribution(FrozenStruct, frozen=True):
    """The values of the configured owner and sweep keys. Whoever submits a job can set them to anything."""

    owner: str = ""  # in lower case
    sweep: str = ""


class Requirement(FrozenStruct, frozen=True):
    """One requirement of a label selector. `matchLabels` entries become `In`."""

    key: str
    operator: str
    values: tuple[str, ...] = ()


type Selector = tuple[Requirement, ...]


# What rejects an object: the API server, Kueue's webhook, or the API server once an operator creates its pods.
type ErrorSource = Literal["api-server", "kueue", "pod-creation"]


class CreationError(FrozenStruct, frozen=True):
    """A validation error in a manifest that is being checked. An object from a cluster has none."""

    message: str
    file: str
    line: int
    source: ErrorSource = "api-server"
    feature: str = ""  # a feature gate without which the error does not apply
    unless_feature: str = ""  # a feature gate with which the error does not apply


class Record(FrozenStruct, frozen=True, kw_only=True, tag=True, tag_field="record"):
    """A cluster object reduced to the fields that the product reads.

    Records have no resourceVersion, so equal records mean that no relevant field changed.
    """

    kind: str
    name: str
    uid: str
    namespace: str = ""
    created_at: Timestamp = 0
    api_version: str = ""
    terminating: bool = False
    managed_by: str = ""  # "Argo CD", "Flux" or "Helm", which may undo an edit


class MalformedObject(Record, frozen=True, kw_only=True):
    """An object that exists but could not be decoded. `error` names the field, never its value."""

    error: str
    labels: dict[str, str] = {}
    owners: tuple[OwnerReference, ...] = ()


def find_condition(conditions: tuple[Condition, ...], condition_type: str) -> Condition | None:
    for condition in conditions:
        if condition.type == condition_type:
            return condition
    return None

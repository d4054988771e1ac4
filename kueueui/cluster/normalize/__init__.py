"""Converts Kubernetes objects to records. No later layer handles API version differences or quantity strings."""

from contextlib import suppress
from functools import cache

import msgspec

from kueueui.cluster.errors import InvalidFieldError
from kueueui.cluster.kinds import Kind
from kueueui.cluster.normalize import cluster_config, devices, kueue, multikueue, pods, storage, training
from kueueui.cluster.normalize.metadata import Normalizer, build_record_fields, convert_reference
from kueueui.cluster.schema import cluster_config as cluster_schema
from kueueui.cluster.schema import config as config_schema
from kueueui.cluster.schema import devices as device_schema
from kueueui.cluster.schema import kueue as kueue_schema
from kueueui.cluster.schema import multikueue as multikueue_schema
from kueueui.cluster.schema import pods as pod_schema
from kueueui.cluster.schema import storage as storage_schema
from kueueui.cluster.schema import training as training_schema
from kueueui.cluster.schema.base import ApiObject, ApiStruct, ObjectMeta
from kueueui.cluster.schema.decoding import decode_json
from kueueui.records.base import MalformedObject, Record

# Lazy, because the integrations import this package.
lazy from kueueui.cluster.integrations.custom_kinds import build_integration
lazy from kueueui.cluster.integrations.registry import INTEGRATIONS

# A kind's allowlist, and the function that converts a decoded object to a record.
type _Converter = tuple[type[ApiObject], Normalizer]

_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, OverflowError)
# The kinds that are not jobs. Job kinds are in the integration registry.
_CONVERTERS: dict[str, _Converter] = {
    "Namespace": (ApiObject, cluster_config.normalize_namespace),
    "ConfigMap": (config_schema.ConfigMap, cluster_config.normalize_kueue_config),
    "Lease": (cluster_schema.Lease, cluster_config.normalize_lease),
    "ClusterQueue": (kueue_schema.ClusterQueue, kueue.normalize_cluster_queue),
    "LocalQueue": (kueue_schema.LocalQueue, kueue.normalize_local_queue),
    "Cohort": (kueue_schema.Cohort, kueue.normalize_cohort),
    "ResourceFlavor": (kueue_schema.ResourceFlavor, kueue.normalize_resource_flavor),
    "Topology": (kueue_schema.Topology, kueue.normalize_topology),
    "AdmissionCheck": (kueue_schema.AdmissionCheck, kueue.normalize_admission_check),
    "MultiKueueCluster": (multikueue_schema.MultiKueueCluster, multikueue.normalize_cluster),
    "MultiKueueConfig": (multikueue_schema.MultiKueueConfig, multikueue.normalize_config),
    "ProvisioningRequestConfig": (kueue_schema.ProvisioningRequestConfig, kueue.normalize_provisioning_config),
    "WorkloadPriorityClass": (cluster_schema.PriorityClass, cluster_config.normalize_priority_class),
    "PriorityClass": (cluster_schema.PriorityClass, cluster_config.normalize_priority_class),
    "RuntimeClass": (cluster_schema.RuntimeClass, cluster_config.normalize_runtime_class),
    "LimitRange": (cluster_schema.LimitRange, cluster_config.normalize_limit_range),
    "ResourceQuota": (cluster_schema.ResourceQuota, cluster_config.normalize_resource_quota),
    "Node": (pod_schema.Node, pods.normalize_node),
    "DeviceClass": (device_schema.DeviceClass, devices.normalize_device_class),
    "ResourceClaimTemplate": (device_schema.ResourceClaimTemplate, devices.normalize_claim_template),
    "ResourceSlice": (device_schema.ResourceSlice, devices.normalize_resource_slice),
    "PersistentVolumeClaim": (storage_schema.PersistentVolumeClaim, storage.normalize_claim),
    "PersistentVolume": (storage_schema.PersistentVolume, storage.normalize_volume),
    "ClusterTrainingRuntime": (training_schema.TrainingRuntime, training.normalize_training_runtime),
    "TrainingRuntime": (training_schema.TrainingRuntime, training.normalize_training_runtime),
    "Workload": (kueue_schema.Workload, kueue.normalize_workload),
    "Event": (cluster_schema.Event, cluster_config.normalize_event),
}


class _MinimalMetadata(ApiStruct, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""


class _MinimalObject(ApiStruct, frozen=True):
    metadata: _MinimalMetadata = _MinimalMetadata()


@cache
def _get_converter(kind: Kind) -> _Converter:
    if not kind.is_job:
        return _CONVERTERS[kind.name]
    if kind.custom_spec:
        integration = build_integration(kind, kind.custom_spec)
    else:
        integration = next(integration for integration in INTEGRATIONS if integration.kind == kind)
    return integration.schema, integration.normalize


def normalize_object(
    kind: Kind, raw: bytes | msgspec.Raw, api_version: str, namespace: str = "default"
) -> Record | None:
    """Convert one object's JSON to a record: None if the object is not mirrored, a MalformedObject if it is invalid.

    `api_version` includes the group, as in "batch/v1". `namespace` is the default for an object without one.
    """
    return _build_record(kind, raw, api_version, namespace, _get_converter(kind))


def normalize_manifest(kind: Kind, raw: bytes | msgspec.Raw, api_version: str, namespace: str) -> Record | None:
    """Like `normalize_object`, for an object that is to be created, by default in `namespace`.

    Every Pod gets a full record, because Kueue may assign it the default LocalQueue.
    """
    converter = (pod_schema.Pod, pods.build_full_pod) if kind.name == "Pod" else _get_converter(kind)
    return _build_record(kind, raw, api_version, namespace, converter)


def _build_record(
    kind: Kind, raw: bytes | msgspec.Raw, api_version: str, default_namespace: str, converter: _Converter
) -> Record | None:
    schema, normalize = converter
    try:
        decoded = decode_json(raw, schema)
        return normalize(decoded, build_record_fields(kind, decoded.metadata, api_version, default_namespace))
    except (*_DECODE_ERRORS, InvalidFieldError) as error:
        metadata = _recover_metadata(raw)
        if kind.name == "ConfigMap" and "manager-config" not in metadata.name:
            return None
        fields = build_record_fields(kind, metadata, api_version, default_namespace)
        owners = tuple(convert_reference(reference, fields["namespace"]) for reference in metadata.owner_references)
        return MalformedObject(**fields, error=_format_error(error), labels=metadata.labels, owners=owners)


def encode_allowlisted(kind: Kind, raw: bytes | msgspec.Raw, api_version: str) -> bytes | None:
    """Return the object's JSON with only the allowlisted fields, or None if the object is not mirrored."""
    if (record := normalize_object(kind, raw, api_version)) is None:
        return None
    if isinstance(record, MalformedObject):
        # The output must also decode as malformed, so it gets a body that every kind's schema rejects.
        body = dict.fromkeys(("spec", "data", "value", "overhead", "series"), "unreadable")
        header = {"apiVersion": api_version, "kind": kind.name, "metadata": _recover_metadata(raw)}
        return msgspec.json.encode(header | body)
    return encode_valid_object(kind, raw, api_version)


def encode_valid_object(kind: Kind, raw: bytes | msgspec.Raw, api_version: str) -> bytes:
    """Like `encode_allowlisted`, for an object that is already known to be valid and mirrored."""
    schema, _ = _get_converter(kind)
    decoded = decode_json(raw, schema)
    return msgspec.json.encode(msgspec.structs.replace(decoded, api_version=api_version, kind=kind.name))


def _recover_metadata(raw: bytes | msgspec.Raw) -> ObjectMeta:
    """Decode as much of a malformed object's metadata as possible."""
    with suppress(*_DECODE_ERRORS):
        return decode_json(raw, ApiObject).metadata
    with suppress(*_DECODE_ERRORS):
        return ObjectMeta(**msgspec.structs.asdict(decode_json(raw, _MinimalObject).metadata))
    return ObjectMeta()


def _format_error(error: Exception) -> str:
    """Format `error` as a clause of a verdict: "field.path: reason" where msgspec gives the path."""
    if isinstance(error, UnicodeDecodeError):
        return "it is not UTF-8"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if isinstance(error, OverflowError):
        return "it has an integer of more than 64 bits"
    reason, _, path = str(error).replace("`", "").rpartition(" - at $.")
    return f"{path}: {reason[:1].lower()}{reason[1:]}" if reason else path

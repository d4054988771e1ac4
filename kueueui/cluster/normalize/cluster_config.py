"""Converts Namespaces, classes, LimitRanges, ResourceQuotas, Events, and Kueue's Lease and ConfigMap to records."""

import re
from decimal import Decimal

from msgspec.structs import replace

from kueueui.cluster import kinds
from kueueui.cluster.errors import InvalidFieldError
from kueueui.cluster.normalize.metadata import RecordFields, convert_reference, convert_selector, convert_time
from kueueui.cluster.normalize.quantities import convert_quantities, parse_quantity
from kueueui.cluster.schema import cluster_config as schema
from kueueui.cluster.schema import config as config_schema
from kueueui.cluster.schema.base import ApiObject
from kueueui.cluster.schema.decoding import decode_json
from kueueui.records import cluster_config as records
from kueueui.records.base import Record, Requirement, Selector, Timestamp
from kueueui.records.jobs import Event
from kueueui.records.multikueue import MultiKueueSettings
from kueueui.records.pods import AUTOSCALER_REASONS
from kueueui.records.storage import PROVISIONING_REASON

_DURATION_PART = re.compile(r"(\d+\.?\d*|\.\d+)(ns|us|µs|ms|s|m|h)")
_SECONDS_PER_UNIT = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}


def normalize_namespace(namespace: ApiObject, fields: RecordFields) -> records.Namespace:
    labels = namespace.metadata.labels | {"kubernetes.io/metadata.name": fields["name"]}
    return records.Namespace(**fields, labels=labels)


def normalize_priority_class(priority_class: schema.PriorityClass, fields: RecordFields) -> records.PriorityClass:
    return records.PriorityClass(
        **fields,
        value=priority_class.value,
        description=priority_class.description,
        global_default=priority_class.global_default,
    )


def normalize_runtime_class(runtime_class: schema.RuntimeClass, fields: RecordFields) -> records.RuntimeClass:
    return records.RuntimeClass(**fields, overhead=convert_quantities(runtime_class.overhead.pod_fixed))


def _convert_limit_range_item(item: schema.LimitRangeItem) -> records.LimitRangeItem:
    default, default_request = item.default, item.default_request
    if item.type == "Container":  # apply the API server's defaulting, which a manifest has not been through
        default = item.max | default
        default_request = item.min | default | default_request
    return records.LimitRangeItem(
        type=item.type,
        min=convert_quantities(item.min),
        max=convert_quantities(item.max),
        default=convert_quantities(default),
        default_request=convert_quantities(default_request),
    )


def normalize_limit_range(limit_range: schema.LimitRange, fields: RecordFields) -> records.LimitRange:
    return records.LimitRange(**fields, limits=tuple(map(_convert_limit_range_item, limit_range.spec.limits)))


def normalize_resource_quota(quota: schema.ResourceQuota, fields: RecordFields) -> records.ResourceQuota:
    return records.ResourceQuota(
        **fields,
        hard=convert_quantities(quota.spec.hard),
        used=convert_quantities(quota.status.used),
        scoped=bool(quota.spec.scopes or quota.spec.scope_selector),
        scopes=_convert_scopes(quota.spec),
    )


def _convert_scopes(spec: schema.ResourceQuotaSpec) -> Selector:
    expressions = spec.scope_selector.match_expressions if spec.scope_selector else ()
    if spec.scope_selector and not expressions:  # an older snapshot omits them
        return ()
    return (
        *(Requirement(name, "Exists") for name in spec.scopes),
        *(Requirement(item.scope_name, item.operator, item.values) for item in expressions),
    )


def normalize_event(event: schema.Event, fields: RecordFields) -> Event | None:
    """Return a record for an Event about a job or a Workload.

    For Pods, only Warnings and the Events of Kueue and of autoscalers qualify. For claims, also a provisioner's.
    """
    kind = kinds.find_kind(event.target.api_version, event.target.kind)
    if not kind or not (kind.is_job or kind.name in ("Workload", "PersistentVolumeClaim")):
        return None
    is_notable = event.type == "Warning" or "kueue" in event.reporter or event.reason in AUTOSCALER_REASONS
    if kind.name in ("Pod", "PersistentVolumeClaim") and not (is_notable or event.reason == PROVISIONING_REASON):
        return None
    first_time = event.first_timestamp or event.deprecated_first_timestamp or event.event_time
    last_time = event.series.last_observed_time or event.last_timestamp or event.deprecated_last_timestamp
    first_seen = convert_time(first_time) or fields["created_at"]
    return Event(
        **fields,
        involved_object=convert_reference(event.target, fields["namespace"]),
        type=event.type,
        reason=event.reason,
        message=event.message or event.note,
        reporter=event.reporter,
        count=event.series.count or event.count or event.deprecated_count or 1,
        first_seen=first_seen,
        last_seen=convert_time(last_time) or first_seen,
    )


def normalize_lease(lease: schema.Lease, fields: RecordFields) -> records.Lease | None:
    """Return a record for Kueue's Lease. Its name is configurable, so every Lease in kueue-system qualifies."""
    if not (fields["name"].endswith(kinds.KUEUE_GROUP) or fields["namespace"] == "kueue-system"):
        return None
    spec = lease.spec
    return records.Lease(
        **fields,
        holder=spec.holder_identity.partition("_")[0],
        acquired_at=convert_time(spec.acquire_time),
        renewed_at=convert_time(spec.renew_time),
        duration_seconds=spec.lease_duration_seconds,
    )


def _parse_duration_seconds(duration: str, field: str) -> float:
    """Parse a Go duration such as "1h30m"."""
    if _DURATION_PART.sub("", duration).strip("0"):
        raise InvalidFieldError(f"{field} is not a duration such as 5m")
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in _DURATION_PART.findall(duration))


def _build_pods_ready_policy(config: config_schema.Configuration, is_v1beta1: bool) -> records.PodsReadyPolicy | None:
    """In v1beta1, waitForPodsReady is opt-in and blocks admission by default. In v1beta2, the release decides."""
    options = config.wait_for_pods_ready or config_schema.WaitForPodsReady()
    if is_v1beta1 and not options.enable:
        return None
    recovery = options.recovery_timeout
    default_timeout_minutes = 5 if is_v1beta1 else 30
    return records.PodsReadyPolicy(
        timeout_seconds=_parse_duration_seconds(options.timeout, "waitForPodsReady.timeout")
        or default_timeout_minutes * 60,
        block_admission=is_v1beta1 if options.block_admission is None else options.block_admission,
        retry_limit=options.requeuing_strategy.backoff_limit_count,
        requeues_by_creation_time=options.requeuing_strategy.timestamp == "Creation",
        recovery_seconds=_parse_duration_seconds(recovery, "waitForPodsReady.recoveryTimeout") if recovery else None,
        is_default=config.wait_for_pods_ready is None,
    )


def _convert_multikueue_settings(options: config_schema.MultiKueue) -> MultiKueueSettings:
    defaults, timeout = MultiKueueSettings(), options.worker_lost_timeout
    return MultiKueueSettings(
        origin=options.origin or defaults.origin,
        worker_lost_seconds=_parse_duration_seconds(timeout, "multiKueue.workerLostTimeout")
        if timeout
        else defaults.worker_lost_seconds,
        dispatcher=options.dispatcher_name or defaults.dispatcher,
        external_kinds=tuple(framework.name.partition(".")[0] for framework in options.external_frameworks),
    )


def _convert_transformation(transformation: config_schema.ResourceTransformation) -> records.ResourceTransformation:
    factors = sorted((name, parse_quantity(factor, name)) for name, factor in transformation.outputs.items())
    return records.ResourceTransformation(
        input=transformation.input,
        outputs=tuple((name, Decimal(factor.numerator) / factor.denominator) for name, factor in factors),
        replace=transformation.strategy == "Replace",
        multiply_by=transformation.multiply_by,
    )


def _convert_device_mapping(mapping: config_schema.DeviceClassMapping) -> records.DeviceClassMapping:
    return records.DeviceClassMapping(
        resource=mapping.name,
        device_classes=mapping.device_class_names,
        has_counter_source=any(source.counter for source in mapping.sources),
        has_capacity_source=any(source.capacity for source in mapping.sources),
    )


def _convert_admission_fair_sharing(options: config_schema.AdmissionFairSharing) -> records.AdmissionFairSharing:
    interval = _parse_duration_seconds(options.usage_sampling_interval, "admissionFairSharing.usageSamplingInterval")
    return records.AdmissionFairSharing(
        _parse_duration_seconds(options.usage_half_life_time, "admissionFairSharing.usageHalfLifeTime"),
        interval or records.AdmissionFairSharing().sampling_seconds,
        tuple(sorted(options.resource_weights.items())),
    )


def _find_edit_time(metadata: config_schema.ConfigMapMeta) -> Timestamp | None:
    """Return when the configuration was last written. A later manager that applies the same text only shares it."""
    entries = (entry for entry in metadata.managed_fields if entry.fields_v1.data.configuration)
    return min(filter(None, (convert_time(entry.time) for entry in entries)), default=None)


def keep_edit_time(config: records.KueueConfig, previous: Record | None) -> records.KueueConfig:
    """Return `previous` if it has the same settings. A field manager's time also changes with a label."""
    if isinstance(previous, records.KueueConfig) and replace(config, edited_at=previous.edited_at) == previous:
        return previous
    return config


def normalize_kueue_config(config_map: config_schema.ConfigMap, fields: RecordFields) -> records.KueueConfig | None:
    """Return a record for Kueue's ConfigMap. It is identified by content: Helm and Kustomize change its name."""
    if not config_map.data.configuration:
        return None
    config = decode_json(config_map.data.configuration.encode(), config_schema.Configuration)
    version = config.api_version.rpartition("/")[2]
    is_v1beta1 = version == "v1beta1"
    if config.integrations.frameworks:
        fields["frameworks"] = config.integrations.frameworks
    if config.leader_election.resource_name:
        fields["lease_name"] = config.leader_election.resource_name
    if config.admission_fair_sharing:
        fields["admission_fair_sharing"] = _convert_admission_fair_sharing(config.admission_fair_sharing)
    if config.managed_jobs_namespace_selector:
        fields["namespace_selector"] = convert_selector(config.managed_jobs_namespace_selector)
    pod_options = config.integrations.pod_options
    if pod_options.namespace_selector:
        fields["pod_namespace_selector"] = convert_selector(pod_options.namespace_selector)
    if pod_options.pod_selector:
        fields["pod_selector"] = convert_selector(pod_options.pod_selector)
    return records.KueueConfig(
        **fields,
        config_version=version,
        external_frameworks=config.integrations.external_frameworks,
        manage_unlabelled=config.manage_jobs_without_queue_name,
        excluded_prefixes=config.resources.exclude_resource_prefixes,
        transformations=tuple(map(_convert_transformation, config.resources.transformations)),
        device_mappings=tuple(map(_convert_device_mapping, config.resources.device_class_mappings)),
        ignore_undeclared=config.resources.quota_check_strategy == "IgnoreUndeclared",
        pods_ready=_build_pods_ready_policy(config, is_v1beta1),
        fair_sharing=bool(config.fair_sharing and (config.fair_sharing.enable or not is_v1beta1)),
        preemption_strategies=config.fair_sharing.preemption_strategies if config.fair_sharing else (),
        deletes_deactivated_jobs=bool(config.object_retention_policies.workloads.after_deactivated_by_kueue),
        elects_leader=config.leader_election.leader_elect,
        gates=config.feature_gates,
        multikueue=_convert_multikueue_settings(config.multi_kueue),
        edited_at=_find_edit_time(config_map.metadata),
    )

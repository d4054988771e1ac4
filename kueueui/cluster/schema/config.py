"""Schemas of Kueue's ConfigMap and of the Configuration document in it."""

import msgspec
from msgspec.structs import force_setattr

from kueueui.cluster.schema.base import (
    ApiObject,
    ApiStruct,
    Int32,
    LabelSelector,
    LocalObjectReference,
    ObjectMeta,
    Quantities,
    Time,
)
from kueueui.cluster.schema.decoding import decode_json
from kueueui.cluster.schema.yaml import YamlError, parse_yaml_documents

_CONFIG_GROUP_PREFIX = "config.kueue.x-k8s.io/"


class LeaderElection(ApiStruct, frozen=True):
    leader_elect: bool = True
    resource_name: str = ""


class PodOptions(ApiStruct, frozen=True):
    namespace_selector: LabelSelector | None = None
    pod_selector: LabelSelector | None = None


class Integrations(ApiStruct, frozen=True):
    frameworks: tuple[str, ...] = ()
    external_frameworks: tuple[str, ...] = ()
    pod_options: PodOptions = PodOptions()


class ResourceTransformation(ApiStruct, frozen=True):
    input: str = ""
    strategy: str = ""
    multiply_by: str = ""
    outputs: Quantities = {}


class DeviceClassSource(ApiStruct, frozen=True):
    counter: ApiStruct | None = None
    capacity: ApiStruct | None = None


class DeviceClassMapping(ApiStruct, frozen=True):
    name: str = ""
    device_class_names: tuple[str, ...] = ()
    sources: tuple[DeviceClassSource, ...] = ()


class Resources(ApiStruct, frozen=True):
    exclude_resource_prefixes: tuple[str, ...] = ()
    transformations: tuple[ResourceTransformation, ...] = ()
    device_class_mappings: tuple[DeviceClassMapping, ...] = ()
    quota_check_strategy: str = ""


class RequeuingStrategy(ApiStruct, frozen=True):
    timestamp: str = ""
    backoff_limit_count: Int32 | None = None


class EnableFlag(ApiStruct, frozen=True):
    enable: bool = False  # v1beta1 only


class FairSharing(EnableFlag, frozen=True):
    preemption_strategies: tuple[str, ...] = ()


class WaitForPodsReady(EnableFlag, frozen=True):
    timeout: str = ""
    recovery_timeout: str = ""
    block_admission: bool | None = None
    requeuing_strategy: RequeuingStrategy = RequeuingStrategy()


class AdmissionFairSharing(ApiStruct, frozen=True):
    usage_half_life_time: str = ""
    usage_sampling_interval: str = ""
    resource_weights: dict[str, float] = {}


class WorkloadRetention(ApiStruct, frozen=True):
    after_deactivated_by_kueue: str = ""


class ObjectRetentionPolicies(ApiStruct, frozen=True):
    workloads: WorkloadRetention = WorkloadRetention()


class MultiKueue(ApiStruct, frozen=True):
    origin: str = ""
    worker_lost_timeout: str = ""
    dispatcher_name: str = ""
    external_frameworks: tuple[LocalObjectReference, ...] = ()  # each is named "Kind.version.group"


class Configuration(ApiStruct, frozen=True):
    api_version: str = ""
    leader_election: LeaderElection = LeaderElection()
    manage_jobs_without_queue_name: bool = False
    managed_jobs_namespace_selector: LabelSelector | None = None
    integrations: Integrations = Integrations()
    resources: Resources = Resources()
    fair_sharing: FairSharing | None = None
    wait_for_pods_ready: WaitForPodsReady | None = None
    admission_fair_sharing: AdmissionFairSharing | None = None
    object_retention_policies: ObjectRetentionPolicies = ObjectRetentionPolicies()
    feature_gates: dict[str, bool] = {}
    multi_kueue: MultiKueue = MultiKueue()


class ConfigMapData(ApiStruct, frozen=True):
    # The allowlisted fields of Kueue's Configuration, as JSON. Empty for another controller's ConfigMap.
    configuration: str = msgspec.field(default="", name="controller_manager_config.yaml")

    def __post_init__(self) -> None:
        allowlisted = b""
        if _CONFIG_GROUP_PREFIX in self.configuration:
            try:
                _, document = next(parse_yaml_documents(self.configuration.encode()), (0, {}))
            except YamlError as error:
                raise ValueError(f"line {error.line} of the configuration: {error.cause}") from None
            configuration = decode_json(msgspec.json.encode(document), Configuration)
            allowlisted = (
                msgspec.json.encode(configuration)
                if configuration.api_version.startswith(_CONFIG_GROUP_PREFIX)
                else b""
            )
        force_setattr(self, "configuration", allowlisted.decode())


class ManagedData(ApiStruct, frozen=True):
    configuration: ApiStruct | None = msgspec.field(default=None, name="f:controller_manager_config.yaml")


class ManagedFields(ApiStruct, frozen=True):
    data: ManagedData = msgspec.field(default=ManagedData(), name="f:data")


class ManagedFieldsEntry(ApiStruct, frozen=True):
    time: Time = None
    fields_v1: ManagedFields = ManagedFields()


class ConfigMapMeta(ObjectMeta, frozen=True):
    managed_fields: tuple[ManagedFieldsEntry, ...] = ()


class ConfigMap(ApiObject, frozen=True):
    metadata: ConfigMapMeta = ConfigMapMeta()
    data: ConfigMapData = ConfigMapData()

"""Schemas of MultiKueue's kinds, in API versions v1beta1 and v1beta2."""

from kueueui.cluster.schema.base import ApiObject, ApiStruct, ConditionsStatus


class KubeConfig(ApiStruct, frozen=True):
    location: str = ""
    location_type: str = "Secret"


class ClusterSource(ApiStruct, frozen=True):
    kube_config: KubeConfig | None = None


class MultiKueueClusterSpec(ClusterSource, frozen=True):
    cluster_source: ClusterSource = ClusterSource()  # v1beta2


class MultiKueueCluster(ApiObject, frozen=True):
    spec: MultiKueueClusterSpec = MultiKueueClusterSpec()
    status: ConditionsStatus = ConditionsStatus()


class MultiKueueConfigSpec(ApiStruct, frozen=True):
    clusters: tuple[str, ...] = ()


class MultiKueueConfig(ApiObject, frozen=True):
    spec: MultiKueueConfigSpec = MultiKueueConfigSpec()

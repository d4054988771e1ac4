"""Schemas of PersistentVolumeClaims and PersistentVolumes. A volume's source can hold credentials, and is omitted."""

from kueueui.cluster.schema.base import ApiObject, ApiStruct
from kueueui.cluster.schema.pods import NodeSelector


class ClaimSpec(ApiStruct, frozen=True):
    volume_name: str = ""
    storage_class_name: str = ""


class ClaimStatus(ApiStruct, frozen=True):
    phase: str = "Pending"


class PersistentVolumeClaim(ApiObject, frozen=True):
    spec: ClaimSpec = ClaimSpec()
    status: ClaimStatus = ClaimStatus()


class VolumeNodeAffinity(ApiStruct, frozen=True):
    required: NodeSelector = NodeSelector()


class VolumeSpec(ApiStruct, frozen=True):
    node_affinity: VolumeNodeAffinity = VolumeNodeAffinity()


class PersistentVolume(ApiObject, frozen=True):
    spec: VolumeSpec = VolumeSpec()

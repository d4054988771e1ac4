"""Converts PersistentVolumeClaims and PersistentVolumes to records."""

from kueueui.cluster.normalize.metadata import RecordFields, convert_selector
from kueueui.cluster.schema import storage as schema
from kueueui.records import storage
from kueueui.records.base import Requirement

# By node label: the deprecated label that kube-scheduler treats as its equivalent on a volume.
_ZONE_LABELS = {
    "topology.kubernetes.io/zone": "failure-domain.beta.kubernetes.io/zone",
    "topology.kubernetes.io/region": "failure-domain.beta.kubernetes.io/region",
}


def normalize_claim(claim: schema.PersistentVolumeClaim, fields: RecordFields) -> storage.PersistentVolumeClaim:
    return storage.PersistentVolumeClaim(
        **fields, phase=claim.status.phase, volume=claim.spec.volume_name, storage_class=claim.spec.storage_class_name
    )


def normalize_volume(volume: schema.PersistentVolume, fields: RecordFields) -> storage.PersistentVolume:
    labels = volume.metadata.labels
    zone_requirements = tuple(
        Requirement(key, "In", tuple(value.split("__")))  # a regional disk lists several zones
        for key, deprecated_key in _ZONE_LABELS.items()
        if (value := labels.get(key) or labels.get(deprecated_key))
    )
    terms = [convert_selector(term) for term in volume.spec.node_affinity.required.node_selector_terms] or [()]
    return storage.PersistentVolume(
        **fields, node_affinity=tuple(filter(None, (term + zone_requirements for term in terms)))
    )

"""PersistentVolumeClaims and PersistentVolumes."""

from kueueui.records.base import Record, Selector

PROVISIONING_REASON = "Provisioning"  # of the Normal Event with which an external provisioner begins each attempt


class PersistentVolumeClaim(Record, frozen=True, kw_only=True):
    phase: str = "Pending"  # or "Bound" or "Lost"
    volume: str = ""
    storage_class: str = ""


class PersistentVolume(Record, frozen=True, kw_only=True):
    # Alternatives. Each includes the requirements of the volume's zone and region labels.
    node_affinity: tuple[Selector, ...] = ()

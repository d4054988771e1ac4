"""Detects input that mixes two clusters, whose objects would replace each other by name."""

from kueueui.cluster.files.decoder import InputError
from kueueui.records.base import Record
from kueueui.records.jobs import Workload
from kueueui.records.multikueue import ORIGIN_LABEL

# The API server refuses to delete these, so each has one UID for the life of a cluster.
PERMANENT_NAMESPACES = ("default", "kube-public", "kube-system")


class MixedClustersError(InputError):
    def __init__(self, source: str) -> None:
        super().__init__(
            source,
            "the input has objects of two clusters; give one cluster to --from, and each MultiKueue worker as "
            "--worker NAME=FILE",
        )


def are_from_different_clusters(previous: Record, record: Record) -> bool:
    """Compare two objects that have the same kind and name, but different UIDs."""
    if isinstance(previous, Workload) and isinstance(record, Workload):
        return (ORIGIN_LABEL in previous.labels) != (ORIGIN_LABEL in record.labels)
    # A manifest has neither a creation time nor a real UID.
    are_both_live = bool(previous.created_at and record.created_at)
    return record.kind == "Namespace" and record.name in PERMANENT_NAMESPACES and are_both_live

"""The `index_key` column: the one field of a kind, besides its name, that mirrored objects are looked up by."""

import zlib

from kueueui.records.base import POD_GROUP_NAME_KEY, Record
from kueueui.records.jobs import Event
from kueueui.records.pods import Pod
from kueueui.records.queues import ClusterQueue

USAGE_BASED_ORDER = "UsageBasedAdmissionFairSharing"


def get_index_key(record: Record) -> int | None:
    """Hash a Pod's group name, an Event's reason, or a ClusterQueue's admission mode if it is usage-based."""
    match record:
        case Pod():
            value = record.labels.get(POD_GROUP_NAME_KEY) or record.annotations.get(POD_GROUP_NAME_KEY)
        case Event():
            value = record.reason
        case ClusterQueue(usage_based_order=True):
            value = USAGE_BASED_ORDER
        case _:
            value = None
    return hash_index_key(value) if value else None


def hash_index_key(value: str) -> int:
    """Hash `value`, since PostgreSQL cannot index NUL or long text. Callers recheck the records, for collisions."""
    return zlib.crc32(value.encode())

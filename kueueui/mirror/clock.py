"""The cluster's time, in any process. It is stored as an offset from the database's clock, which all hosts share."""

import functools
import time

from django.db import connection

from kueueui.mirror.models import MirrorState
from kueueui.records.base import Timestamp

_MEASUREMENT_INTERVAL_SECONDS = 10


def get_cluster_time(mirror_state: MirrorState) -> Timestamp:
    """Return the API server's time, or the last timestamp of a replayed file."""
    if mirror_state.stopped_at is not None:
        return mirror_state.stopped_at
    if mirror_state.clock_offset is None:
        return time.time()
    return get_database_time() + mirror_state.clock_offset


def get_database_time() -> Timestamp:
    if connection.vendor == "sqlite":
        return time.time()
    return time.monotonic() + _measure_database_offset(time.monotonic() // _MEASUREMENT_INTERVAL_SECONDS)


@functools.lru_cache(maxsize=1)
def _measure_database_offset(interval_index: float) -> float:
    """Return PostgreSQL's time minus time.monotonic(). `interval_index` is only the cache key."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT extract(epoch FROM clock_timestamp())")
        return float(cursor.fetchone()[0]) - time.monotonic()

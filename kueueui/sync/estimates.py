"""The estimates step, which keeps the stored start estimates current."""

import time
from functools import lru_cache

from django.conf import settings

from kueueui.mirror.lease import LeaseHandle
from kueueui.verdicts.store.estimate_writer import EstimateWriter

# A Celery worker may run the diagnose step under the same GIL, so there this step sleeps after each short time slice.
TIME_SLICE_SECONDS = 0.002
SLEEP_SECONDS = 0.004


class _RefreshCancelled(Exception):
    """The lease became inactive during a refresh."""


def run_estimates_step(lease: LeaseHandle) -> None:
    try:
        _get_estimate_writer(lease).refresh(lease.approximate, throttled=_should_throttle())
    except Exception as error:
        _get_estimate_writer.cache_clear()
        if not isinstance(error, _RefreshCancelled):
            raise


def _should_throttle() -> bool:
    """Return False for a file, which is replayed before the server or any other thread starts."""
    return bool(settings.KUEUEUI_SOURCE == "cluster")


@lru_cache(maxsize=1)
def _get_estimate_writer(lease: LeaseHandle) -> EstimateWriter:
    """Return the writer for `lease`. The cache preserves the writer's state between runs of the step."""
    if not settings.REDIS_URL:
        return EstimateWriter(lease.verify_ownership)
    slice_deadline = 0.0

    def sleep_after_time_slice() -> None:
        nonlocal slice_deadline
        if time.perf_counter() > slice_deadline:
            if not lease.sleep_while_active(SLEEP_SECONDS):
                raise _RefreshCancelled
            slice_deadline = time.perf_counter() + TIME_SLICE_SECONDS

    return EstimateWriter(lease.verify_ownership, sleep_after_time_slice)

"""Runs one background step under its lease, with retries. The drivers decide which thread calls run_step()."""

import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

from django.db import Error, connection

from kueueui.cluster.errors import ClusterError
from kueueui.mirror.lease import LeaseHandle, LeaseLostError, LeaseManager

logger = logging.getLogger(__name__)

MAX_BACKOFF_SECONDS = 30


@dataclass(frozen=True)
class Step:
    """A background task that one process at a time runs repeatedly."""

    name: str
    # Runs one iteration. A stateful step may instead loop until its lease is inactive.
    function: Callable[[LeaseHandle], None]
    interval_seconds: float  # the delay between iterations
    is_enabled: Callable[[], bool] = lambda: True
    process: str = "auxiliary"  # without Celery, the steps with one value share a process
    niceness: int = 0  # of that process
    runs_in_replay: bool = False  # also runs while a file is replayed, on the file's clock
    serves_requests: bool = False  # does work that users request, so it also runs while a file is served


class Backoff:
    """Exponential backoff with jitter."""

    def __init__(self) -> None:
        self.failure_count = 0

    def get_next_delay(self, min_delay: float = 0) -> float:
        """Count one more failure, and return the seconds to wait before the retry."""
        self.failure_count += 1
        max_delay = min(MAX_BACKOFF_SECONDS, 0.25 * 2.0 ** min(self.failure_count, 10))
        return max(min_delay, max_delay / 2) + random.uniform(0, max_delay / 2)


def run_step(step: Step, lease_manager: LeaseManager) -> None:
    """Run `step` until its lease is lost or `lease_manager` closes. Return immediately if the lease is held."""
    try:
        with lease_manager.hold_lease(step.name) as lease:
            if lease:
                _run_iterations(step, lease)
                if lease_manager.sleep_while_open(0):
                    logger.warning("The %s step lost its lease to another process.", step.name)
    except Error as error:
        logger.debug("The %s step cannot acquire its lease: %s", step.name, error)
    finally:
        connection.close()


def _run_iterations(step: Step, lease: LeaseHandle) -> None:
    backoff = Backoff()
    delay = 0.0
    while lease.sleep_while_active(delay):
        started_at = time.monotonic()
        try:
            step.function(lease)
        except LeaseLostError:
            return
        except Exception as error:
            is_expected = isinstance(error, ClusterError | Error)
            first_line = str(error).partition("\n")[0]
            logger.error("The %s step failed and will be retried: %s", step.name, first_line, exc_info=not is_expected)
            connection.close()
            if time.monotonic() - started_at > 2 * MAX_BACKOFF_SECONDS:
                backoff = Backoff()
            delay = backoff.get_next_delay()
        else:
            backoff = Backoff()
            delay = step.interval_seconds

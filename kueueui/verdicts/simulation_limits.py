"""Limits the number and duration of the requests that simulate: checks, previews, capacity and start alternatives.

A simulation is CPU-bound and any user can request one. A server therefore runs few at a time, and rejects the requests
that would occupy the web threads which pages and health checks need.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kueueui.verdicts.scope import Scope

MAX_RUNNING = 2
MAX_REQUESTS = 6  # running or waiting
MAX_REQUESTS_PER_SCOPE = 3
TIMEOUT_SECONDS = 20  # from the request's arrival

_active_scopes: list[Scope] = []
_active_scopes_lock = threading.Lock()
_running_slots = threading.BoundedSemaphore(MAX_RUNNING)


class SimulationRefused(Exception):
    """The message is a sentence for the user."""


@dataclass(frozen=True)
class Deadline:
    expires_at: float  # by time.monotonic(), which all processes of a host share

    @property
    def remaining_seconds(self) -> float:
        return self.expires_at - time.monotonic()

    def check_expiry(self) -> None:
        if self.remaining_seconds < 0:
            raise SimulationRefused(f"The simulation did not finish within {TIMEOUT_SECONDS} s.")


@contextmanager
def acquire_simulation_slot(scope: Scope) -> Iterator[Deadline]:
    """Wait for earlier simulations, or raise SimulationRefused."""
    deadline = Deadline(time.monotonic() + TIMEOUT_SECONDS)
    busy_error = SimulationRefused("Too many simulations are running. Retry in a few seconds.")
    with _active_scopes_lock:
        if len(_active_scopes) >= MAX_REQUESTS or _active_scopes.count(scope) >= MAX_REQUESTS_PER_SCOPE:
            raise busy_error
        _active_scopes.append(scope)
    try:
        if not _running_slots.acquire(timeout=TIMEOUT_SECONDS / 2):
            raise busy_error
        try:
            yield deadline
        finally:
            _running_slots.release()
    finally:
        with _active_scopes_lock:
            _active_scopes.remove(scope)

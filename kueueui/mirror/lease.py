"""Database leases, which ensure that one process at a time runs each background step.

Expiry alone cannot stop a holder that was paused and resumes. Each acquisition therefore has a unique holder ID, which
is a fencing token: every write transaction starts by updating the lease row with that ID, and fails if no row matches.
"""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from django.conf import settings
from django.db import Error, connection, transaction
from django.db.models import Expression
from django.db.models.functions import Now

from kueueui.mirror.models import StepLease


class LeaseLostError(Exception):
    """The step's lease was revoked, or acquired by another process."""


class LeaseHandle:
    """One acquisition of a step's lease. The step receives the handle, and runs while `active` is true."""

    approximate = False  # true during a replay's intermediate batches, where a step may trade precision for speed

    def __init__(self, step: str) -> None:
        self.step = step
        self.holder = uuid.uuid4().hex
        self._inactive = threading.Event()

    @property
    def active(self) -> bool:
        """False once the process is stopping or the lease is known to be lost."""
        return not self._inactive.is_set()

    def sleep_while_active(self, seconds: float) -> bool:
        """Sleep for `seconds` or until the handle becomes inactive, and return `active`."""
        return not self._inactive.wait(seconds)

    def mark_inactive(self) -> None:
        self._inactive.set()

    def verify_ownership(self) -> None:
        """Renew the lease or raise LeaseLostError. Call this first in each write transaction.

        The update locks the lease row, so no other process can acquire the lease until the transaction ends.
        """
        _set_idle_transaction_timeout()
        if not StepLease.objects.filter(step=self.step, holder=self.holder).update(expires_at=_build_expiry()):
            self.mark_inactive()
            raise LeaseLostError(self.step)


class LeaseManager:
    """The leases of one process. A dedicated thread renews them, so a busy step does not lose its lease."""

    def __init__(self) -> None:
        self._handles: set[LeaseHandle] = set()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._renewal_thread = threading.Thread(target=self._run_renewal_loop, name="leases", daemon=True)

    @contextmanager
    def hold_lease(self, step: str) -> Iterator[LeaseHandle | None]:
        """Acquire the lease on `step` for the duration of the block. Yield None if it is already held."""
        handle = LeaseHandle(step)
        if any(held.step == step for held in self._list_handles()) or not _try_acquire_lease(handle):
            yield None
            return
        with self._lock:
            self._handles.add(handle)
            if self._closed.is_set():
                handle.mark_inactive()
            elif not self._renewal_thread.is_alive():
                self._renewal_thread.start()
        try:
            yield handle
        finally:
            with self._lock:
                self._handles.remove(handle)
            with suppress(Error):  # a lease that cannot be deleted expires
                StepLease.objects.filter(holder=handle.holder).delete()

    def close(self) -> None:
        """Mark every current and future handle inactive."""
        self._closed.set()
        for handle in self._list_handles():
            handle.mark_inactive()

    def sleep_while_open(self, seconds: float) -> bool:
        """Sleep for `seconds` or until close() is called, and return whether the manager is still open."""
        return not self._closed.wait(seconds)

    def _list_handles(self) -> list[LeaseHandle]:
        with self._lock:
            return list(self._handles)

    def _run_renewal_loop(self) -> None:
        while self.sleep_while_open(settings.KUEUEUI_LEASE_SECONDS / 3):
            try:
                self._renew_leases({handle.holder: handle for handle in self._list_handles()})
            except Error:
                # Not logged here: the steps get the same database error, and log it.
                connection.close()
        connection.close()

    def _renew_leases(self, handles_by_holder: dict[str, LeaseHandle]) -> None:
        owned_leases = StepLease.objects.filter(holder__in=handles_by_holder)
        with transaction.atomic():
            _set_idle_transaction_timeout()
            # A locked row belongs to its step's open transaction, which has just renewed it.
            unlocked_steps = list(owned_leases.select_for_update(skip_locked=True).values_list("step", flat=True))
            owned_leases.filter(step__in=unlocked_steps).update(expires_at=_build_expiry())
        if len(unlocked_steps) < len(handles_by_holder):
            for holder in handles_by_holder.keys() - set(owned_leases.values_list("holder", flat=True)):
                handles_by_holder[holder].mark_inactive()


def list_leased_steps() -> set[str]:
    """Return the names of the steps that have an unexpired lease."""
    return set(StepLease.objects.filter(expires_at__gte=Now()).values_list("step", flat=True))


def revoke_all_leases() -> None:
    """Delete every lease. Fencing makes this safe even if a holder is still running."""
    StepLease.objects.all().delete()


def _try_acquire_lease(handle: LeaseHandle) -> bool:
    lease = StepLease.objects.filter(step=handle.step)
    if handle.step in list_leased_steps():
        return False
    if lease.filter(expires_at__lt=Now()).update(holder=handle.holder, expires_at=_build_expiry()):
        return True
    defaults = {"holder": handle.holder, "expires_at": _build_expiry()}
    _, created = lease.get_or_create(step=handle.step, defaults=defaults)
    return created


def _build_expiry() -> Expression:
    return Now() + timedelta(seconds=settings.KUEUEUI_LEASE_SECONDS)


def _set_idle_transaction_timeout() -> None:
    """Make PostgreSQL abort the current transaction if it stays idle, so that a paused process releases its locks."""
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            timeout = f"{2 * settings.KUEUEUI_LEASE_SECONDS:g}s"
            cursor.execute("SELECT set_config('idle_in_transaction_session_timeout', %s, true)", [timeout])

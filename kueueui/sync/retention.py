"""The retention step, which stores the usage totals and then deletes expired history, tombstones and sessions."""

import math
from weakref import WeakKeyDictionary

from django.core.management import call_command

from kueueui.mirror import status, store
from kueueui.mirror.lease import LeaseHandle
from kueueui.records.base import Timestamp
from kueueui.verdicts.store.retention import delete_expired_rows
from kueueui.verdicts.store.samples import get_retention_cutoff
from kueueui.verdicts.store.usage_periods import finalize_totals, update_totals

# The step runs more often, since a usage report must compute whatever it has not stored yet.
DELETION_INTERVAL_SECONDS = 1800
_last_deletion_times: WeakKeyDictionary[LeaseHandle, Timestamp] = WeakKeyDictionary()


def run_retention_step(lease: LeaseHandle) -> None:
    if lease.approximate:
        return  # a replay needs only its last run
    mirror, guard = status.get_current_status(), lease.verify_ownership
    is_deletion_due = abs(mirror.now - _last_deletion_times.get(lease, -math.inf)) >= DELETION_INTERVAL_SECONDS
    # Records are deleted only once their totals are stored, and those are right only up to `as_of`.
    if mirror.as_of is not None:
        retention_cutoff = get_retention_cutoff(mirror.now)
        cutoff = update_totals(mirror.as_of, retention_cutoff, guard)
        if is_deletion_due:
            delete_expired_rows(finalize_totals(mirror.as_of, retention_cutoff, cutoff, guard), guard)
    if not is_deletion_due:
        return
    if not mirror.stale:  # otherwise the diagnosis may not have read the tombstones yet
        with store.open_batch(guard) as batch:
            batch.drop_tombstones()
    call_command("clearsessions")
    _last_deletion_times[lease] = mirror.now

"""The background step that sends due Warning events to the API server, with rate limiting and backoff."""

import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import msgspec
from django.db import transaction
from django.db.models import Case, F, Min, Q, QuerySet, When, Window
from django.db.models.functions import RowNumber

from kueueui.actions import executor
from kueueui.actions.events.messages import NAME_INFIX, build_event_name
from kueueui.actions.events.models import WarningEvent
from kueueui.actions.events.reconciler import GRACE_SECONDS, reconcile_events
from kueueui.cluster.errors import ClusterError
from kueueui.mirror import status
from kueueui.mirror.index_keys import hash_index_key
from kueueui.mirror.lease import LeaseHandle
from kueueui.mirror.queries import decode_records, get_live_objects
from kueueui.records.jobs import Event
from kueueui.verdicts.revision import read_complete_revision

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.5
BATCH_SIZE = 15
# The API server deletes an event one hour after its last update, unless --event-ttl is changed.
RENEW_SECONDS = 1500
RETRY_SECONDS = 30
BACKOFF_SECONDS = 10
# Maps the reason of a Kueue event to the reason of the dashboard's event that would duplicate it.
EQUIVALENT_REASONS = {
    "WorkloadPriorityClassNotFound": "WorkloadPriorityClassNotFound",
    "PriorityClassNotFound": "PriorityClassNotFound",
    "ErrWorkloadCompose": "PodGroupIncomplete",
}


def record_warning_events(lease: LeaseHandle) -> None:
    recorder = EventRecorder(lease.verify_ownership)
    while lease.sleep_while_active(POLL_INTERVAL_SECONDS):
        recorder.run_once()


class EventRecorder:
    """Reconciles and sends events. `verify_lease` must raise if the step's lease is lost."""

    def __init__(self, verify_lease: Callable[[], None]) -> None:
        self._verify_lease = verify_lease
        self._revision: int | None = None
        self._next_due_at: float | None = None
        self._failing = False
        # A mirror that has just become current may still have watch events to apply.
        self._paused_until = time.time() + GRACE_SECONDS

    def run_once(self) -> None:
        if (revision := read_complete_revision()) is None:
            return
        if revision != self._revision:
            reconcile_events(self._verify_lease, self._revision if revision > (self._revision or 0) else None)
            self._revision, self._next_due_at = revision, 0
        now = time.time()
        if self._next_due_at is None or now < self._next_due_at:
            return
        due_rows = WarningEvent.objects.filter(due_at__lte=now)
        if due_rows.exists() and self._can_send(now):
            self._send_batch(due_rows, now)
        self._next_due_at = WarningEvent.objects.aggregate(first=Min("due_at"))["first"]

    def _can_send(self, now: float) -> bool:
        """Return False during a backoff, and until the mirror has been current for GRACE_SECONDS."""
        if not status.get_current_status().is_live:
            self._paused_until = max(self._paused_until, now + GRACE_SECONDS)
        return now >= self._paused_until

    def _send_batch(self, due_rows: QuerySet[WarningEvent], now: float) -> None:
        batch = _select_batch(due_rows)
        duplicate_names = _find_duplicate_names({row.namespace for row in batch})
        postponed, sent_names, rejected_names = Q(name__in=duplicate_names), [], []
        with transaction.atomic():
            self._verify_lease()
        for row in batch:
            if row.name in duplicate_names:
                continue
            if time.time() > now + GRACE_SECONDS:
                break  # The verdicts may have changed by now.
            try:
                executor.post_event(_build_timestamped_event(row, status.get_current_time()))
            except ClusterError as error:
                self._log_failure(error)
                if _is_event_rejection(error):
                    rejected_names.append(row.name)
                    continue
                postponed |= Q(namespace=row.namespace)
                # A 403 or 404 may be specific to one namespace. Any other error pauses all namespaces.
                if error.status not in (403, 404):
                    self._paused_until = time.time() + max(error.retry_after, BACKOFF_SECONDS)
                break
            sent_names.append(row.name)
            self._failing = False
        with transaction.atomic():
            self._verify_lease()
            # A rejected event would be rejected again, so it is retried no sooner than it would be renewed.
            attempted_rows = WarningEvent.objects.filter(name__in=sent_names + rejected_names)
            attempted_rows.update(attempted=True, due_at=now + RENEW_SECONDS)
            due_rows.filter(postponed).update(attempted=True, due_at=now + RETRY_SECONDS)

    def _log_failure(self, error: ClusterError) -> None:
        if not self._failing:
            logger.warning("Cannot write a Warning event; retrying: %s", error)
        self._failing = True


def _is_event_rejection(error: ClusterError) -> bool:
    """Return whether the API server rejected the event's content, which says nothing about other events."""
    return error.status in (400, 409, 413, 422) or executor.is_admission_denial(error)


def _select_batch(due_rows: QuerySet[WarningEvent]) -> list[WarningEvent]:
    """Select up to BATCH_SIZE rows: round-robin across namespaces, with unsent events first and newest first.

    A bulk submission therefore does not delay the event of another user's job.
    """
    send_order = Case(When(attempted=True, then=F("due_at")), default=-F("due_at"))
    namespace_rank = Window(RowNumber(), partition_by="namespace", order_by=send_order)
    rows = due_rows.annotate(namespace_rank=namespace_rank).order_by("attempted", "namespace_rank", send_order)
    return list(rows[:BATCH_SIZE])


def _build_timestamped_event(row: WarningEvent, now: float) -> dict[str, Any]:
    timestamp = datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    event = msgspec.json.decode(row.event, type=dict[str, Any])
    return event | {"firstTimestamp": timestamp, "lastTimestamp": timestamp, "count": 1}


def _find_duplicate_names(namespaces: set[str]) -> set[str]:
    """Return the names of the dashboard's events in `namespaces` that would duplicate an event from Kueue."""
    external_events = (
        get_live_objects().filter(kind="Event", namespace__in=namespaces).exclude(name__contains=NAME_INFIX)
    )
    has_equivalent_reason = Q(index_key__in=[hash_index_key(reason) for reason in EQUIVALENT_REASONS])
    return {
        build_event_name(event.involved_object.name, event.involved_object.uid, EQUIVALENT_REASONS[event.reason])
        for event in decode_records(external_events.filter(has_equivalent_reason))
        if isinstance(event, Event) and event.reason in EQUIVALENT_REASONS
    }

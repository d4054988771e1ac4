"""The background step that collects events, composes messages and sends them."""

import time
from collections.abc import Callable

from django.db import transaction

from kueueui.mirror import status
from kueueui.mirror.lease import LeaseHandle
from kueueui.notifications import collector, composer
from kueueui.notifications.events import MAX_EVENT_AGE_SECONDS
from kueueui.notifications.models import Destination, Message, Notice, Subscription
from kueueui.notifications.outbox import OutboxSender
from kueueui.notifications.recipients import RecipientIndex
from kueueui.notifications.route_destinations import ROUTE_PREFIX, get_route_key, get_routes
from kueueui.polling import precompile_query
from kueueui.records.base import Timestamp
from kueueui.verdicts.queries.clusters import have_all_workers_reported
from kueueui.verdicts.queries.verdicts import get_progress

POLL_INTERVAL_SECONDS = 1
FINDING_INTERVAL_SECONDS = 5
PRUNE_INTERVAL_SECONDS = 600
INBOX_RETENTION_SECONDS = 7 * 24 * 3600
SHUTDOWN_TIMEOUT_SECONDS = 3
WORKER_TIMEOUT_SECONDS = 180  # for the first read of the MultiKueue workers
# Composing stops after this long, so that a backlog delays neither the outbox nor the next staleness check.
_MAX_COMPOSE_SECONDS = 2

_fetch_destination = precompile_query(Destination.objects.values("key"))
_fetch_queued_message = precompile_query(Message.objects.filter(is_queued=True).order_by().values("id"))


def run_notifications_step(lease: LeaseHandle) -> None:
    notifier, sender = Notifier(lease.verify_ownership), OutboxSender(lease.verify_ownership)
    next_run_at = 0.0
    try:
        while lease.active:
            if time.monotonic() >= next_run_at:
                notifier.run_once()
                next_run_at = time.monotonic() + POLL_INTERVAL_SECONDS
            if sender.has_attempts or _fetch_queued_message():
                now = status.get_current_time()
                sender.record_results(now)
                sender.start_due_attempts(now)
            if not sender.wait_for_attempt(POLL_INTERVAL_SECONDS):
                lease.sleep_while_active(POLL_INTERVAL_SECONDS)
    finally:
        sender.shut_down(SHUTDOWN_TIMEOUT_SECONDS)
        sender.record_results(status.get_current_time())


class Notifier:
    """Fills the outbox from the stored verdicts. Its state is in the database, so any process can take over."""

    def __init__(self, verify_lease: Callable[[], None]) -> None:
        self._verify_lease = verify_lease
        self._route_keys = set(map(get_route_key, get_routes()))
        self._has_finding_route = any("finding" in route.on for route in get_routes())
        self._created_at = time.time()
        self._revision = 0
        self._current_since: Timestamp | None = None
        self._findings_read_at = self._pruned_at = 0.0
        self._has_route_start_times = False
        self._sync_route_destinations()

    def _sync_route_destinations(self) -> None:
        stored = Destination.objects.filter(key__startswith=ROUTE_PREFIX)
        if set(stored.values_list("key", flat=True)) != self._route_keys:
            with transaction.atomic():
                self._verify_lease()
                stored.exclude(key__in=self._route_keys).delete()
                Destination.objects.bulk_create(map(Destination, self._route_keys), ignore_conflicts=True)

    def run_once(self) -> None:
        if not (self._route_keys or _fetch_destination()):
            return
        # Read before the recipients, so that no subscription misses a change that followed its creation.
        progress, mirror = get_progress(), status.get_current_status()
        now = mirror.now
        if not (progress.complete and mirror.is_live):
            self._current_since = None
            return
        if not self._has_route_start_times:
            # Until then, the first sync is incomplete, and old jobs are about to become blocked on a worker.
            if time.time() < self._created_at + WORKER_TIMEOUT_SECONDS and not have_all_workers_reported():
                return
            self._set_route_start_times(self._get_step_start_time(now))
        self._start_new_destinations(now)
        self._current_since = self._current_since or now
        # Verdicts that have just become current may still have watch events to apply.
        is_settled = now - self._current_since >= collector.DEBOUNCE_SECONDS
        due_groups = composer.list_due_groups(now) if is_settled else []
        are_findings_due = self._has_finding_route and now - self._findings_read_at >= FINDING_INTERVAL_SECONDS
        if progress.revision != self._revision or due_groups or are_findings_due:
            recipients = RecipientIndex(now)
            if are_findings_due:
                collector.collect_finding_notices(self._verify_lease, recipients, now, set())
                self._findings_read_at = now
            if progress.revision != self._revision:
                collector.collect_job_notices(self._verify_lease, recipients, self._revision, now)
                self._revision = progress.revision
                due_groups = due_groups and composer.list_due_groups(now)
            deadline = time.monotonic() + _MAX_COMPOSE_SECONDS
            for destination_key, group in due_groups:
                composer.compose_messages(self._verify_lease, recipients, destination_key, group, now)
                if time.monotonic() > deadline:
                    break
        if now - self._pruned_at >= PRUNE_INTERVAL_SECONDS:
            self._delete_expired_rows(now)
            self._pruned_at = now

    def _get_step_start_time(self, now: Timestamp) -> Timestamp:
        """Return the time at which this step started, on the cluster's clock."""
        return now - (time.time() - self._created_at)

    def _set_route_start_times(self, start_time: Timestamp) -> None:
        """Start each new or edited route at `start_time`, although its destination may be older."""
        for destination in Destination.objects.filter(key__in=self._route_keys):
            start_times = {
                route.fingerprint: destination.route_start_times.get(route.fingerprint, start_time)
                for route in get_routes()
                if get_route_key(route) == destination.key
            }
            if start_times != destination.route_start_times:
                with transaction.atomic():
                    self._verify_lease()
                    Destination.objects.filter(key=destination.key).update(route_start_times=start_times)
        self._has_route_start_times = True

    def _start_new_destinations(self, now: Timestamp) -> None:
        """Start each new destination at the start of this step, so that it is told nothing about older events."""
        if new_keys := set(Destination.objects.filter(since=None).values_list("key", flat=True)):
            with transaction.atomic():
                self._verify_lease()
                Destination.objects.filter(key__in=new_keys).update(since=self._get_step_start_time(now), synced_at=now)
                collector.collect_finding_notices(self._verify_lease, RecipientIndex(now), now, new_keys)

    def _delete_expired_rows(self, now: Timestamp) -> None:
        with transaction.atomic():
            self._verify_lease()
            Notice.objects.filter(occurred_at__lt=now - MAX_EVENT_AGE_SECONDS).delete()
            Message.objects.filter(is_queued=True, created_at__lt=now - MAX_EVENT_AGE_SECONDS).update(is_queued=False)
            Message.objects.filter(subscription=None, is_queued=False).delete()
            Message.objects.filter(created_at__lt=now - INBOX_RETENTION_SECONDS).delete()
            Subscription.objects.filter(expires_at__lt=now - INBOX_RETENTION_SECONDS).delete()
            Destination.objects.filter(subscriber__isnull=False, subscriber__subscriptions=None).delete()

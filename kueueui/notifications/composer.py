"""Turns each group of due notices into at most one message per subject, in the transaction that consumes them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched

from django.db import transaction
from django.db.models import Count, Max, Min, QuerySet

from kueueui.notifications import message_text
from kueueui.notifications.collector import BATCH_SIZE, DEBOUNCE_SECONDS, FINDING_GROUP, load_findings
from kueueui.notifications.events import MAX_EVENT_AGE_SECONDS, JobEvent, derive_job_events, format_notice_key
from kueueui.notifications.models import Message, Notice, Subscription
from kueueui.notifications.recipients import RecipientIndex
from kueueui.notifications.route_destinations import is_route_key
from kueueui.records.base import Timestamp
from kueueui.records.snapshot import classify_outcome
from kueueui.verdicts.queries.jobs import select_job_rows
from kueueui.verdicts.queries.sweeps import SweepKey, SweepRun, count_sweep_jobs, list_sweep_runs
from kueueui.verdicts.scope import ALL_NAMESPACES, Scope

# How long a group that keeps growing is held after its first notice is due.
MAX_HOLD_SECONDS = 15
# A job that is blocked this soon after another with the same cause is covered by that job's message.
BLOCKED_WINDOW_SECONDS = 600
# Of one destination. Beyond it, a route's events remain notices, and a subscriber's messages go only to the inbox.
MAX_QUEUED_MESSAGES = 50


@dataclass
class _GroupResult:
    messages: list[Message] = field(default_factory=list)
    reported_keys: list[str] = field(default_factory=list)
    skipped_keys: list[str] = field(default_factory=list)  # processed, but covered by no message
    deleted_keys: list[str] = field(default_factory=list)  # the event can be reported if it occurs again


def list_due_groups(now: Timestamp) -> list[tuple[str, str]]:
    """List (destination key, group) of the groups that have stopped growing or been held long enough, oldest first."""
    notices = Notice.objects.filter(due_at__lte=now + DEBOUNCE_SECONDS)
    route_messages = Message.objects.filter(is_queued=True, subscription=None).values("destination_id")
    full_queues = route_messages.annotate(queued_count=Count("id")).filter(queued_count__gte=MAX_QUEUED_MESSAGES)
    notices = notices.exclude(destination_id__in=full_queues.values("destination_id"))
    groups = notices.values_list("destination_id", "group").annotate(first=Min("due_at"), last=Max("due_at"))
    return [
        (destination_key, group)
        for destination_key, group, first, last in groups.order_by("first")
        if last <= now or first <= now - MAX_HOLD_SECONDS
    ]


def compose_messages(
    verify_lease: Callable[[], None], recipients: RecipientIndex, destination_key: str, group: str, now: Timestamp
) -> None:
    """Process the due notices of one group. A notice whose event no longer holds is deleted."""
    is_full = Message.objects.filter(destination_id=destination_key, is_queued=True).count() >= MAX_QUEUED_MESSAGES
    if is_full and is_route_key(destination_key):
        return
    destination_notices = Notice.objects.filter(destination_id=destination_key)
    group_notices = destination_notices.filter(group=group)
    job_ids_by_key = dict(group_notices.filter(due_at__lte=now).values_list("key", "job_id"))
    result = _GroupResult()
    if group == FINDING_GROUP:
        findings = load_findings(recipients)
        result.reported_keys = [key for key in job_ids_by_key if (destination_key, key) in findings]
        if new_findings := [findings[destination_key, key] for key in result.reported_keys]:
            result.messages.append(message_text.describe_findings(new_findings))
    elif events := list(_iter_confirmed_events(recipients, destination_key, job_ids_by_key, now)):
        _process_job_events(events, group_notices.filter(is_reported=True), result, now)
    result.deleted_keys += job_ids_by_key.keys() - {*result.reported_keys, *result.skipped_keys}

    with transaction.atomic():
        verify_lease()
        for keys in batched(result.reported_keys, BATCH_SIZE, strict=False):
            destination_notices.filter(key__in=keys).update(due_at=None, is_reported=True)
        for keys in batched(result.skipped_keys, BATCH_SIZE, strict=False):
            destination_notices.filter(key__in=keys).update(due_at=None)
        for keys in batched(result.deleted_keys, BATCH_SIZE, strict=False):
            destination_notices.filter(key__in=keys).delete()
        for message in result.messages:
            # The subscriber may have unsubscribed since `recipients` was loaded.
            subscription = Subscription.objects.filter(id=message.subscription_id or 0).select_for_update()
            if message.subscription_id is None or subscription.exists():
                message.destination_id, message.created_at = destination_key, now
                message.is_queued &= not is_full
                message.save()


def _iter_confirmed_events(
    recipients: RecipientIndex, destination_key: str, job_ids_by_key: dict[str, int | None], now: Timestamp
) -> Iterator[JobEvent]:
    for job_ids in batched(sorted(filter(None, job_ids_by_key.values())), BATCH_SIZE, strict=False):
        rows = list(select_job_rows(ALL_NAMESPACES).filter(id__in=job_ids).order_by("id"))
        for (event_destination_key, key), event in derive_job_events(rows, recipients, now).items():
            if event_destination_key == destination_key and key in job_ids_by_key and event.occurred_at <= now:
                yield event


def _process_job_events(
    events: list[JobEvent], reported_notices: QuerySet[Notice], result: _GroupResult, now: Timestamp
) -> None:
    first = events[0]
    if first.type == "blocked":
        result.reported_keys += (event.key for event in events)
        recent_ids = reported_notices.filter(occurred_at__gte=now - BLOCKED_WINDOW_SECONDS).values("job_id")
        recent_jobs = select_job_rows(ALL_NAMESPACES).filter(id__in=recent_ids)
        if not recent_jobs.filter(state="blocked", cause=first.row.cause, culprit=first.row.culprit).exists():
            _add_message(result, events, message_text.describe_blocked_jobs(events))
    elif first.is_sweep_event:
        _process_sweep_events(events, set(reported_notices.values_list("job_id", flat=True)), result, now)
    else:
        _process_separate_jobs(events, result)


def _process_separate_jobs(events: Sequence[JobEvent], result: _GroupResult) -> None:
    reported_events = [event for event in events if event.type != "finished" or _is_finish_reported(event)]
    result.skipped_keys += (event.key for event in events)
    result.reported_keys += (event.key for event in reported_events)
    if reported_events:
        _add_message(result, reported_events, message_text.describe_jobs(reported_events))
    # Whoever was told of a preemption is also told when the job runs again.
    preempted_events = (
        event
        for event in events
        if event.type == "preempted" and (event.diagnosis.preempted_at or not event.diagnosis.started_at)
    )
    result.deleted_keys += (format_notice_key("started", event.row.id) for event in preempted_events)


def _is_finish_reported(event: JobEvent) -> bool:
    """Return False for a job that was deleted before it ended, or whose failure has its own event."""
    outcome = classify_outcome(event.diagnosis.outcome)
    return "failed" not in event.recipient.events if outcome == "failed" else outcome != "deleted"


def _process_sweep_events(
    events: Sequence[JobEvent], reported_job_ids: set[int | None], result: _GroupResult, now: Timestamp
) -> None:
    """Report each type of event once per run of the sweep."""
    row = events[0].row
    scope = Scope({row.namespace: row.tenant})
    runs = list_sweep_runs(scope, SweepKey(row.namespace, row.sweep, row.owner))
    run_indexes = {job_id: index for index, run in enumerate(runs) for job_id in run.job_ids}
    events_by_run = defaultdict[int, list[JobEvent]](list)
    for event in events:
        if event.row.id in run_indexes:  # otherwise it was relabelled just now
            events_by_run[run_indexes[event.row.id]].append(event)
    for index, run_events in events_by_run.items():
        run, keys = runs[index], [event.key for event in run_events]
        if len(run.job_ids) == 1:
            _process_separate_jobs(run_events, result)
        elif not reported_job_ids.isdisjoint(run.job_ids):
            result.reported_keys += keys
        elif _is_run_reportable(run, run_events, now) and (counts := count_sweep_jobs(scope, run.job_ids)).job_count:
            result.reported_keys += keys
            _add_message(result, run_events, message_text.describe_sweep(run_events, counts))
        else:
            result.skipped_keys += keys


def _is_run_reportable(run: SweepRun, events: Sequence[JobEvent], now: Timestamp) -> bool:
    if events[0].type == "finished":
        return run.is_complete(now)
    if events[0].type == "started":
        return run.began_at >= max(events[0].recipient.since, now - MAX_EVENT_AGE_SECONDS)
    return True


def _add_message(result: _GroupResult, events: Sequence[JobEvent], message: Message) -> None:
    row, subscription = events[0].row, events[0].recipient.subscription
    if subscription:
        message.subscription, message.namespace, message.tenant = subscription, row.namespace, row.tenant
        message.is_queued = subscription.subscriber.can_receive_mail
        message.is_unread = True
    result.messages.append(message)

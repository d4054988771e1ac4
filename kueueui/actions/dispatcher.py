"""Executes pending audit entries, with retries.

A worker leases an entry by moving `due_at` forward, and `attempts` is the fencing token. Every attempt plans its writes
from the live object, so repeating an attempt after a crash is idempotent.

An actor's token is never stored, so a run that uses one is leased to a thread of the web process that received it.
"""

import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

import msgspec
from django.db import connections, transaction
from django.db.models import Q, QuerySet

from kueueui.accounts.actor import OPERATOR, Actor
from kueueui.actions import executor
from kueueui.actions.action_request import ACTIONS
from kueueui.actions.base import Precondition, Target, Task, Write
from kueueui.actions.exceptions import ActionError, ClusterFailure, TransientFailure
from kueueui.actions.handlers.touch import Touch
from kueueui.actions.models import AuditEntry, Run, save_timeline_entries
from kueueui.actions.requester import Requester
from kueueui.mirror.lease import LeaseHandle
from kueueui.mirror.status import get_current_time
from kueueui.polling import precompile_query
from kueueui.verdicts.queries.jobs import select_job_rows
from kueueui.verdicts.scope import ALL_NAMESPACES

BATCH_SIZE = 50
LEASE_SECONDS = 10
RUN_LEASE_SECONDS = 30  # longer than the timeouts of one attempt
POLL_INTERVAL_SECONDS = 0.5
MAX_ATTEMPTS = 8
# The actor's stored groups are trusted for no longer than a session lasts.
MAX_ENTRY_AGE_SECONDS = 8 * 3600
# A touch has no effect if Kueue observes it before the new priority class.
FOLLOW_UP_DELAY_SECONDS = 0.3
_ACTION_CLASSES = ACTIONS | {Touch.slug: Touch}
Result = AuditEntry.Result
_fetch_unfinished_entry = precompile_query(AuditEntry.objects.filter(due_at__isnull=False).order_by().values("id"))


class _SupersededError(Exception):
    """Another worker has started a later attempt on the entry, or the entry is finished or cancelled."""


def dispatch_actions(lease: LeaseHandle) -> None:
    """Background step: execute all due entries, including those that a crashed process left unfinished."""
    while lease.active and _fetch_unfinished_entry():
        if not (batch := list(_select_due_entries().filter(run__leased_until__lte=time.time())[:BATCH_SIZE])):
            return
        for entry in batch:
            # Back off after a transient failure, so that an outage does not exhaust the attempts of every entry.
            if lease.active and not dispatch_entry(entry) and not lease.sleep_while_active(LEASE_SECONDS):
                return


def start_run_thread(run_id: UUID, requester: Requester) -> None:
    """Execute the unfinished entries of a leased run with the token of `requester`, in a daemon thread."""
    threading.Thread(target=_dispatch_run, args=(run_id, requester), name="action", daemon=True).start()


def _dispatch_run(run_id: UUID, requester: Requester) -> None:
    try:
        while AuditEntry.objects.filter(run=run_id, due_at__isnull=False).exists():
            _renew_run_lease(run_id)
            if not (batch := list(_select_due_entries().filter(run=run_id)[:BATCH_SIZE])):
                time.sleep(POLL_INTERVAL_SECONDS)
            elif not all(dispatch_entry(entry, requester) for entry in batch):
                time.sleep(LEASE_SECONDS)
    finally:
        connections.close_all()


def _renew_run_lease(run_id: UUID) -> None:
    Run.objects.filter(id=run_id).update(leased_until=time.time() + RUN_LEASE_SECONDS)


def _select_due_entries() -> QuerySet[AuditEntry]:
    is_unblocked = Q(depends_on=None) | Q(depends_on__due_at=None)
    return AuditEntry.objects.filter(is_unblocked, due_at__lte=time.time()).select_related("run").order_by("id")


def dispatch_entry(entry: AuditEntry, requester: Requester | None = None) -> bool:
    """Make one attempt on `entry`. Return False if it failed transiently and a retry is scheduled.

    Without `requester`, the actor that the run stores is impersonated.
    """
    if requester and entry.run.leased_until:
        _renew_run_lease(entry.run_id)
    with suppress(_SupersededError):
        if entry.depends_on_id:
            dependency = AuditEntry.objects.get(id=entry.depends_on_id)
            if dependency.finished_at is None:
                return True
            remaining_delay = dependency.finished_at + FOLLOW_UP_DELAY_SECONDS - get_current_time()
            time.sleep(min(FOLLOW_UP_DELAY_SECONDS, max(0, remaining_delay)))
        return _Attempt(entry).execute(requester or Requester(msgspec.json.decode(entry.run.identity, type=Actor)))
    return True


class _Attempt:
    """One attempt on an audit entry. The constructor acquires the lease on the entry."""

    def __init__(self, entry: AuditEntry) -> None:
        self._entry = entry
        self._resumed = entry.result == Result.SENDING
        self._update_entry(attempts=entry.attempts + 1, due_at=time.time() + LEASE_SECONDS)
        action = msgspec.json.decode(entry.parameters, type=_ACTION_CLASSES[entry.action])
        target = Target(entry.kind, entry.namespace, entry.name, entry.uid, entry.tenant)
        # The job was looked up in the actor's scope when the entry was created.
        job = select_job_rows(ALL_NAMESPACES).filter(id=entry.job_id).first() if entry.job_id else None
        precondition = msgspec.json.decode(entry.precondition, type=Precondition | None)
        self._task = Task(action, target, job, precondition=precondition)

    def execute(self, requester: Requester) -> bool:
        entry = self._entry
        try:
            if get_current_time() - entry.at > MAX_ENTRY_AGE_SECONDS:
                raise ClusterFailure(f"The action expired: not sent within {MAX_ENTRY_AGE_SECONDS // 3600} hours.")
            written = executor.execute_task(requester, self._task, self._record_plan)
        except ActionError as error:
            if isinstance(error, TransientFailure) and entry.attempts < MAX_ATTEMPTS:
                self._update_entry(
                    message=f"{error} The write will be retried.", due_at=time.time() + 2**entry.attempts
                )
                return False
            self._record_failure(error)
        else:
            self._record_success(written or self._resumed)
        return True

    def _update_entry(self, **fields: Any) -> None:
        """Update the entry, or raise _SupersededError if this attempt no longer holds the lease."""
        entry = self._entry
        is_open = Q(due_at__isnull=False)
        if fields.get("result") == Result.DONE:
            is_open |= Q(result=Result.CANCELLED)  # the write was in flight when its run was cancelled
        if not AuditEntry.objects.filter(is_open, id=entry.id, attempts=entry.attempts).update(**fields):
            raise _SupersededError
        for name, value in fields.items():
            setattr(entry, name, value)

    def _record_plan(self, plan: executor.WritePlan) -> None:
        recorded_writes = msgspec.json.decode(self._entry.writes, type=list[Write])
        first_write_fields = {}
        if not recorded_writes and plan.record:
            first_write_fields["previous"] = msgspec.json.encode(self._task.action.get_state(plan.record)).decode()
        recorded_writes += [write for write in plan.writes if write not in recorded_writes]
        self._update_entry(
            result=Result.SENDING,
            precondition=msgspec.json.encode(plan.precondition).decode(),
            writes=msgspec.json.encode(recorded_writes).decode(),
            command=self._task.target.build_kubectl_command(recorded_writes),
            due_at=time.time() + LEASE_SECONDS,
            **first_write_fields,
        )

    def _record_failure(self, error: ActionError) -> None:
        final_fields = {"result": error.result, "code": error.code, "due_at": None, "finished_at": get_current_time()}
        with transaction.atomic():
            self._update_entry(message=str(error), suggested_command=error.command, **final_fields)
            self._entry.dependents.update(
                message="Not sent: the write that this one depends on did not succeed.", **final_fields
            )

    def _record_success(self, written: bool) -> None:
        now = get_current_time()
        format_message = partial(_format_timeline_message, self._task, self._entry.actor)
        timeline_entries = self._entry.build_timeline_entries(now, format_message) if written else []
        result = Result.DONE if written else Result.UNCHANGED
        with transaction.atomic():
            self._update_entry(result=result, message="", due_at=None, finished_at=now)
            if timeline_entries:
                save_timeline_entries(timeline_entries)


def _format_timeline_message(task: Task, actor_name: str, namespace: str) -> str:
    """Return the timeline message for a job in `namespace`, which names nothing of another namespace."""
    # A ServiceAccount's username contains its namespace.
    if actor_name.startswith("system:serviceaccount:") and actor_name.split(":")[2] != namespace:
        actor_name = "a ServiceAccount of another namespace"
    elif actor_name == OPERATOR.name:
        actor_name = "the operator"
    if task.target.namespace in ("", namespace):
        description = task.action.describe_change(f"the {task.subject}")
    else:
        description = f"{task.action.title} in another namespace"
    return f"{description}. Done by {actor_name}."

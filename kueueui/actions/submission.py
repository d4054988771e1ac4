"""Submission and cancellation of an action request.

All tasks are stored as audit entries in one transaction. The first INLINE_BATCH_SIZE entries are executed during the
HTTP request, and the dispatcher executes the rest in the background.
"""

import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from django.db import IntegrityError, transaction

from kueueui.accounts.actor import Actor
from kueueui.actions import dispatcher, executor
from kueueui.actions.action_request import (
    ACTIONS,
    ActionRequest,
    authorize_any_task,
    build_kubectl_commands,
    collect_warnings,
    format_title,
)
from kueueui.actions.base import Target, Task, flatten_tasks
from kueueui.actions.exceptions import ActionError, CannotImpersonate, Forbidden, TransientFailure, build_error
from kueueui.actions.models import AffectedJob, AuditEntry, Run
from kueueui.actions.preconditions import build_precondition, load_target_records, restrict_to_plan
from kueueui.actions.queries import get_tenant
from kueueui.actions.requester import Requester
from kueueui.cluster.errors import ClusterError
from kueueui.formatting import format_count
from kueueui.mirror.status import get_current_time
from kueueui.verdicts.scope import Scope

INLINE_BATCH_SIZE = 25
MAX_PARAMETER_LENGTH = 300  # for the unvalidated values of a rejected request, in the audit log


def find_submitted_run(actor: Actor, key: str) -> Run | None:
    """Return the run that `actor` submitted with the idempotency key `key`."""
    return Run.objects.filter(id=_build_run_id(actor, key)).first()


def submit_action(requester: Requester, scope: Scope, request: ActionRequest, key: str = "") -> Run:
    """Store and start `request`. Raise ActionError if all of its tasks are refused or fail.

    `key` is an idempotency key: of several submissions with the same actor and `key`, only one is stored.
    """
    actor, tasks, unmatched_count = requester.actor, [], 0
    try:
        executor.require_writable()
        tasks = request.build_tasks(scope)
        authorize_any_task(actor, tasks)
        if request.plan is None:
            tasks = _attach_current_preconditions(tasks, is_group=request.group is not None)
        else:
            tasks, unmatched_count = restrict_to_plan(tasks, request.plan)
        if requester.client is None and not request.action_class.writes_status:
            raise CannotImpersonate(CannotImpersonate.default_message, build_kubectl_commands(scope, tasks))
    except (ActionError, ClusterError) as error:
        audit_error = error if isinstance(error, ActionError) else TransientFailure("A review request failed.")
        record_rejection(actor, scope, request, audit_error, tasks[0] if tasks and not request.group else None)
        raise
    run = _build_run(actor, request, _build_run_id(actor, key), format_title(tasks))
    run.warnings = _collect_warnings_from_mirror(tasks[:INLINE_BATCH_SIZE])
    if unmatched_count:
        objects = format_count(unmatched_count, "previewed object")
        run.warnings.append(f"Skipped {objects} that the request no longer selects.")
    if requester.token_client:
        run.leased_until = time.time() + dispatcher.RUN_LEASE_SECONDS
    try:
        inline_entries = _save_run(run, tasks)
    except IntegrityError:  # another request with the same key committed first
        return Run.objects.get(id=run.id)
    for entry in inline_entries:
        if not dispatcher.dispatch_entry(entry, requester):
            break
    if run.leased_until and run.entries.filter(due_at__isnull=False).exists():
        dispatcher.start_run_thread(run.id, requester)
    primary_entries = run.entries.filter(depends_on=None).order_by("id")
    if not primary_entries.filter(code="").exists():
        first_entry = primary_entries[0]
        commands = primary_entries.exclude(suggested_command="").values_list("suggested_command", flat=True)
        raise build_error(first_entry.code, first_entry.message, "\n".join(commands))
    return run


def cancel_run(actor: Actor, run: Run) -> None:
    """Cancel the unfinished entries of `run`. Raise Forbidden unless `actor` submitted it or could have."""
    unfinished_entries = run.entries.filter(due_at__isnull=False)
    if actor.name != run.actor and not actor.is_operator:
        targets = unfinished_entries.values_list("action", "kind", "namespace").distinct()
        for slug, kind, namespace in targets:
            verb = ACTIONS[slug].verb if slug in ACTIONS else "patch"
            if not executor.has_target_permission(actor, verb, Target(kind, namespace, "")):
                raise Forbidden(f"To cancel another user's action, you must be allowed to {verb} each {kind} in it.")
    final_fields = {"result": AuditEntry.Result.CANCELLED, "due_at": None, "finished_at": get_current_time()}
    message = f"Cancelled by {'its actor' if actor.name == run.actor else actor.name}."
    with transaction.atomic():
        unfinished_entries.filter(result=AuditEntry.Result.SENDING).update(
            message=f"{message} An earlier attempt may have been applied.", **final_fields
        )
        unfinished_entries.update(message=message, **final_fields)


def record_rejection(
    actor: Actor, scope: Scope, request: ActionRequest, error: ActionError, task: Task | None = None
) -> None:
    """Store an audit entry for a request that was rejected before any task ran.

    The entry gets a tenant only if its namespace is in `scope`, so an actor cannot write to another tenant's log.
    """
    action_class = request.action_class
    parameters = {
        name: _sanitize_value(value)
        for name, value in request.parameters.items()
        if name in action_class.__struct_fields__
    }
    filters = {name: _sanitize_value(value) for name, value in request.group.filters.items()} if request.group else {}
    target_fields = _get_target_fields(task) if task else {"namespace": (parameters | filters).get("namespace", "")}
    namespace = target_fields["namespace"]
    run = _build_run(actor, request, uuid.uuid4(), action_class.title)
    entry = _build_entry(
        run,
        action_class.slug,
        parameters | ({"group": filters} if filters else {}),
        **target_fields | {"tenant": get_tenant(namespace) if namespace and scope.can_see(namespace) else ""},
        result=error.result,
        code=error.code,
        message=_sanitize_value(error),
        finished_at=run.at,
    )
    with transaction.atomic():
        run.save(force_insert=True)
        entry.save()


def _build_run_id(actor: Actor, key: str) -> uuid.UUID:
    return uuid.uuid5(uuid.NAMESPACE_OID, repr((actor.name, key))) if key else uuid.uuid4()


def _attach_current_preconditions(tasks: Sequence[Task], is_group: bool) -> list[Task]:
    """Bind the tasks of a request without a plan to the current state, so that no later attempt undoes a newer change.

    A group was selected by its verdicts, so its state is that of the mirror.
    """
    if not is_group and len(tasks) == 1:
        return [task._replace(precondition=executor.read_precondition(task)) for task in tasks]
    pairs = zip(tasks, load_target_records(tasks), strict=True)
    return [task._replace(precondition=build_precondition(task, record)) for task, record in pairs]


def _get_target_fields(task: Task) -> dict[str, str]:
    job_fields = {"job_kind": subject.kind, "job_name": subject.name} if task.job and (subject := task.subject) else {}
    return msgspec.structs.asdict(task.target) | job_fields


def _sanitize_value(value: object) -> str:
    """Truncate `value` and remove NUL characters, which PostgreSQL cannot store."""
    return str(value)[:MAX_PARAMETER_LENGTH].replace("\0", "")


def _build_run(actor: Actor, request: ActionRequest, run_id: uuid.UUID, title: str) -> Run:
    identity = msgspec.json.encode(actor).decode()
    slug = request.action_class.slug
    return Run(id=run_id, at=get_current_time(), actor=actor.name, identity=identity, action=slug, title=title)


def _build_entry(run: Run, slug: str, parameters: object, **fields: Any) -> AuditEntry:
    encoded_parameters = msgspec.json.encode(parameters).decode()
    return AuditEntry(run=run, at=run.at, actor=run.actor, action=slug, parameters=encoded_parameters, **fields)


def _build_task_entry(run: Run, task: Task, depends_on: AuditEntry | None = None) -> AuditEntry:
    fields = _get_target_fields(task) | {"precondition": msgspec.json.encode(task.precondition).decode()}
    return _build_entry(
        run, task.action.slug, task.action, job=task.job, depends_on=depends_on, due_at=time.time(), **fields
    )


def _collect_warnings_from_mirror(tasks: Sequence[Task]) -> list[str]:
    pending_tasks = []
    for task in tasks:
        with suppress(ActionError):
            plan = executor.plan_writes_from_mirror(task)
            if plan.writes:
                pending_tasks.append((task, plan.record))
    return collect_warnings(pending_tasks)


def _save_run(run: Run, tasks: Sequence[Task]) -> list[AuditEntry]:
    """Save `run` with an entry per task. Return the entries to execute inline, which are leased to the caller."""
    entries = [_build_task_entry(run, task) for task in tasks]
    follow_up_entries = [
        _build_task_entry(run, follow_up, depends_on=entry)
        for task, entry in zip(tasks, entries, strict=True)
        for follow_up in task.follow_ups
    ]
    inline_entries = [*entries, *follow_up_entries][:INLINE_BATCH_SIZE]
    for entry in inline_entries:
        entry.due_at = time.time() + dispatcher.LEASE_SECONDS
    with transaction.atomic():
        run.save(force_insert=True)
        AuditEntry.objects.bulk_create(entries)
        AuditEntry.objects.bulk_create(follow_up_entries)
        AffectedJob.objects.bulk_create(
            AffectedJob(entry=entry, job_id=job_id)
            for task, entry in zip(flatten_tasks(tasks), [*entries, *follow_up_entries], strict=True)
            for job_id in task.affected_job_ids
        )
    return inline_entries

"""The single write path to the cluster. No other module may import `cluster.writer`.

The mirror can be stale, so each task is planned from the live object and written with UID and resourceVersion
preconditions. If the object changes in between, the task is planned again. Writes are sent as the actor, so that
admission control evaluates them as it would with kubectl.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
from django.conf import settings
from msgspec.structs import replace

from kueueui.accounts.actor import Actor
from kueueui.accounts.permissions import has_permission
from kueueui.actions.base import Precondition, Target, Task, Write
from kueueui.actions.exceptions import (
    ActionError,
    CannotImpersonate,
    ClusterFailure,
    Forbidden,
    ReadOnly,
    TransientFailure,
)
from kueueui.actions.multikueue import reject_dispatched_copy
from kueueui.actions.preconditions import build_precondition, verify_precondition
from kueueui.actions.queries import get_served_version
from kueueui.actions.requester import Requester
from kueueui.cluster import kinds, writer
from kueueui.cluster.client_factory import get_configured_client
from kueueui.cluster.delegation import AnyClient
from kueueui.cluster.discovery import Resource
from kueueui.cluster.errors import ClusterError
from kueueui.cluster.normalize import normalize_object
from kueueui.mirror.queries import find_record, find_record_by_uid
from kueueui.records.base import MalformedObject, Record

MAX_ATTEMPTS = 5  # read-plan-write cycles per task, on resourceVersion conflicts
_EVENT_RESOURCE = Resource("v1", "events")
_UID_MISMATCH_MESSAGE = "{target} was deleted, or replaced by an object with a different UID."


class WritePlan(NamedTuple):
    record: Record | None
    writes: list[Write]
    precondition: Precondition  # the state of `record`
    manual_writes: tuple[Write, ...] = ()  # those of `writes` that cannot be sent as the actor


class _StaleReadError(Exception):
    """The object changed between the read and a write."""


def require_writable() -> None:
    if not settings.KUEUEUI_ACTIONS:
        raise ReadOnly(
            "Actions are disabled (KUEUEUI_ACTIONS is false). Run the kubectl command from the preview instead."
        )


def authorize_task(actor: Actor, task: Task) -> None:
    """Raise Forbidden unless RBAC allows `actor` to make the change directly."""
    verb = task.action.verb
    for target in task.action.list_required_targets(task):
        if not has_target_permission(actor, verb, target):
            resource = _get_kind(target).resource
            location = f' in the namespace "{target.namespace}"' if target.namespace else ""
            if actor.is_operator:
                raise Forbidden(
                    f"The dashboard may not {verb} {resource}{location}. It needs the role kueueui-actions."
                )
            raise Forbidden(f"You may not {verb} {resource}{location}. The action requires that RBAC permission.")


def plan_writes_from_mirror(task: Task) -> WritePlan:
    """Plan the writes from the mirrored record, without a request to the API server."""
    target = task.target
    _get_kind(target)  # raises for an unsupported kind
    is_create = task.action.verb == "create"
    record = find_record(target.kind, target.namespace, target.name) if is_create else _get_mirrored_record(task)
    reject_dispatched_copy(record)
    return WritePlan(record, task.action.plan_writes(target, record, task.diagnosis), build_precondition(task, record))


def read_precondition(task: Task) -> Precondition | None:
    """Return the current state of the live target, or None if `task` is certain to be refused when executed."""
    try:
        with _translate_cluster_errors():
            live_object = _open_live_object(task, dry_run=True)
            return build_precondition(task, live_object.read_record(), live_object.generation) if live_object else None
    except ClusterFailure:
        raise
    except ActionError:
        return None


def dry_run_task(requester: Requester, task: Task) -> WritePlan:
    """Plan the writes from the live object, and validate them with a server-side dry run."""
    require_writable()
    authorize_task(requester.actor, task)
    return _apply_with_retries(requester, task, lambda plan: None, dry_run=True)[0]


def execute_task(requester: Requester, task: Task, record_plan: Callable[[WritePlan], None]) -> bool:
    """Authorize and apply `task`, and return whether anything was written.

    `record_plan` is called before the writes are sent. It must commit them to the audit log, or raise.
    """
    require_writable()
    with _translate_cluster_errors():
        authorize_task(requester.actor, task)
    plan, written = _apply_with_retries(requester, task, record_plan, dry_run=False)
    if plan.manual_writes:
        message = "Its status was reset, but the dashboard cannot write its spec as you. To finish, run the command."
        raise CannotImpersonate(
            message if written else CannotImpersonate.default_message,
            task.target.build_kubectl_command(plan.manual_writes),
        )
    return written


def post_event(event: dict[str, Any]) -> None:
    """Create `event`. If its name already exists, update the message and lastTimestamp."""
    if not settings.KUEUEUI_EVENTS:
        raise RuntimeError("Cannot post an event: KUEUEUI_EVENTS is false.")
    client, namespace, name = get_configured_client(), event["metadata"]["namespace"], event["metadata"]["name"]
    try:
        writer.create_object(client, _EVENT_RESOURCE.build_path(namespace), event)
    except ClusterError as error:
        if error.reason != "AlreadyExists":
            raise
        patch = {key: event[key] for key in ("message", "lastTimestamp")}
        writer.patch_object(client, _EVENT_RESOURCE.build_path(namespace, name), patch)


def is_admission_denial(error: ClusterError) -> bool:
    """Return whether an admission webhook or policy denied the write. Such an error can have any 4xx status."""
    return bool(re.search("denied (the )?request", str(error)))


def _get_kind(target: Target) -> kinds.Kind:
    if kind := kinds.resolve_kind_name(target.kind):
        return kind
    raise ActionError(f"Unsupported kind {target.kind}: actions apply only to mirrored kinds.")


def has_target_permission(actor: Actor, verb: str, target: Target, subresource: str = "") -> bool:
    kind = _get_kind(target)
    # RBAC cannot restrict `create` by resource name.
    name = "" if verb == "create" else target.name
    return has_permission(actor, verb, kind.group, kind.plural, target.namespace, name, subresource)


def _get_mirrored_record(task: Task) -> Record | None:
    record = find_record_by_uid(task.target.uid)
    if task.target.uid and record is None:
        raise ActionError(_UID_MISMATCH_MESSAGE.format(target=task.target))
    return record


def _open_live_object(task: Task, dry_run: bool) -> _LiveObject | None:
    """Return the accessor of the task's target, or None if it is to be patched and is not mirrored."""
    if task.action.verb == "create":
        return _LiveObject(task.target, get_served_version(task.target.kind), dry_run)
    mirrored_record = _get_mirrored_record(task)
    return _LiveObject(task.target, mirrored_record.api_version, dry_run) if mirrored_record else None


def _apply_with_retries(
    requester: Requester, task: Task, record_plan: Callable[[WritePlan], None], dry_run: bool
) -> tuple[WritePlan, bool]:
    """Read, plan and write, retrying on conflicts. Return the last plan, and whether anything was written."""
    if (live_object := _open_live_object(task, dry_run)) is None:
        return plan_writes_from_mirror(task), False  # The action raises the specific error.
    with _translate_cluster_errors():
        for _ in range(MAX_ATTEMPTS):
            record = live_object.read_record()
            reject_dispatched_copy(record)
            writes = task.action.plan_writes(task.target, record, task.diagnosis)
            state = build_precondition(task, record, live_object.generation)
            plan = WritePlan(record, writes, replace(state, resource_version=live_object.resource_version))
            if not writes:
                return plan, live_object.written
            verify_precondition(task, record, plan.precondition, writes)
            if requester.client is None:
                plan = plan._replace(manual_writes=tuple(write for write in writes if not write.subresource))
            try:
                _send_writes(requester, task, live_object, plan, record_plan)
            except _StaleReadError:
                if not dry_run:
                    task = task._replace(precondition=plan.precondition if live_object.written else state)
                continue
            return plan, live_object.written
    raise TransientFailure(f"{task.target}: resourceVersion conflict after {MAX_ATTEMPTS} attempts.")


def _send_writes(
    requester: Requester,
    task: Task,
    live_object: _LiveObject,
    plan: WritePlan,
    record_plan: Callable[[WritePlan], None],
) -> None:
    """Send the writes of `plan` as the actor. Only a status write may be sent as the dashboard instead."""
    actor_client = status_client = requester.client
    if subresource := next((write.subresource for write in plan.writes if write.subresource), ""):
        # Kueue's standard roles do not include workloads/status, without which a reactivation has no effect.
        if not (actor_client and has_target_permission(requester.actor, "patch", task.target, subresource)):
            status_client = get_configured_client()
        if actor_client:
            # If admission control denies the actor, that must happen before the status is changed.
            spec_write = next((write for write in plan.writes if not write.subresource), Write({}))
            live_object.validate_write(actor_client, spec_write)
    routed_writes = [
        (client, write) for write in plan.writes if (client := status_client if write.subresource else actor_client)
    ]
    if routed_writes:
        record_plan(plan._replace(writes=[write for _, write in routed_writes]))
        live_object.apply_writes(routed_writes)


class _LiveObject:
    """Reads and writes a task's target. Exposes only the normalized record, which has only allowlisted fields."""

    def __init__(self, target: Target, api_version: str, dry_run: bool) -> None:
        self._target, self._kind, self._dry_run = target, _get_kind(target), dry_run
        self._resource = Resource(api_version, self._kind.plural)
        self._path = self._resource.build_path(target.namespace, target.name)
        self.resource_version, self.generation = "", 0
        self.written = False

    def read_record(self) -> Record | None:
        try:
            manifest = get_configured_client().send_request(
                "GET", self._path, timeout=writer.TIMEOUT_SECONDS, retry_timeout=0
            )
        except ClusterError as error:
            if error.status != 404:
                raise
            manifest = {"metadata": {"uid": "", "resourceVersion": ""}}
        metadata = manifest["metadata"]
        self.resource_version, self.generation = metadata["resourceVersion"], metadata.get("generation", 0)
        if self._target.uid and metadata["uid"] != self._target.uid:
            raise ActionError(_UID_MISMATCH_MESSAGE.format(target=self._target))
        if not metadata["uid"]:
            return None
        record = normalize_object(self._kind, msgspec.json.encode(manifest), self._resource.api_version)
        if isinstance(record, MalformedObject):
            raise ActionError(f"{self._target} is malformed: {record.error}.")
        if record and record.terminating:
            raise ActionError(f"{self._target} is being deleted: metadata.deletionTimestamp is set.")
        return record

    def validate_write(self, client: AnyClient, write: Write) -> None:
        self._send_write(client, write, dry_run=True)

    def apply_writes(self, routed_writes: list[tuple[AnyClient, Write]]) -> None:
        operations: list[dict[str, Any]] = []
        for client, write in routed_writes:
            if self._dry_run and isinstance(write.body, list):
                # Dry runs are not persisted; prepend earlier JSON Patch operations to keep array indexes valid.
                operations = operations + write.body
                write = replace(write, body=operations)
            response = self._send_write(client, write, self._dry_run)
            if not self._dry_run:
                self.written, self.resource_version = True, response["metadata"]["resourceVersion"]

    def _send_write(self, client: AnyClient, write: Write, dry_run: bool) -> dict[str, Any]:
        target = self._target
        try:
            if isinstance(write.body, dict) and not target.uid:
                return writer.create_object(client, self._resource.build_path(target.namespace), write.body, dry_run)
            path = f"{self._path}/{write.subresource}" if write.subresource else self._path
            patch = writer.add_preconditions(write.body, target.uid, self.resource_version)
            return writer.patch_object(client, path, patch, dry_run)
        except ClusterError as error:
            # A JSON Patch `test` operation fails with 422 before the preconditions are checked.
            if error.status in (404, 409, 422) and self._has_changed():
                raise _StaleReadError from None
            is_actor_rejected = error.status in (401, 403) and client is not get_configured_client()
            if is_actor_rejected and not is_admission_denial(error):
                raise Forbidden(f"The API server rejected the change under your identity: {error}") from None
            raise

    def _has_changed(self) -> bool:
        previous_version = self.resource_version
        self.read_record()
        return self.resource_version != previous_version


@contextmanager
def _translate_cluster_errors() -> Iterator[None]:
    """Re-raise a ClusterError as the ActionError subclass for its HTTP status."""
    try:
        yield
    except ClusterError as error:
        message = str(error)
        if error.status in (400, 404, 409, 422) or is_admission_denial(error):
            raise ActionError(f"The API server rejected the change: {message}") from None
        if error.status in (401, 403):
            raise ClusterFailure(f"The cluster refused the dashboard's credentials: {message}") from None
        raise TransientFailure(message) from None

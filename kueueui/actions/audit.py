"""Audit log queries, filters and serialization."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

import msgspec
from django.db.models import Q, QuerySet

from kueueui.accounts.actor import OPERATOR, Actor
from kueueui.actions.action_request import ACTIONS
from kueueui.actions.base import Write
from kueueui.actions.handlers.touch import Touch
from kueueui.actions.models import AuditEntry
from kueueui.diagnosis.render.verdict import to_datetime
from kueueui.records.verdict import ResponseStruct
from kueueui.verdicts.queries.filters import Filter, InvalidFilter, build_conditions
from kueueui.verdicts.scope import Scope


def _build_run_condition(value: str) -> Q:
    try:
        return Q(run=UUID(value))
    except ValueError:
        raise InvalidFilter(f'The filter "run" must be a UUID, got "{value}".') from None


def _build_actor_condition(value: str) -> Q:
    # The sidebar shows the operator as "Operator".
    return Q(actor__in=[value, OPERATOR.name] if value.lower() == "operator" else [value])


FILTERS: dict[str, Filter] = {
    "actor": Filter("Who acted.", _build_actor_condition),
    "action": Filter("The action's name.", lambda value: Q(action=value), (*ACTIONS, Touch.slug)),
    "result": Filter("The outcome.", lambda value: Q(result=value), tuple(AuditEntry.Result.values)),
    "namespace": Filter("The object's namespace.", lambda value: Q(namespace=value)),
    "name": Filter("The name of the object or of its job.", lambda value: Q(name=value) | Q(job_name=value)),
    "run": Filter("The id of the request that it was part of.", _build_run_condition),
}


class Audited(ResponseStruct, frozen=True, kw_only=True):
    """One object that was acted on, or one refused request."""

    id: int
    run: UUID
    at: datetime | None
    actor: str
    action: str
    kind: str
    namespace: str
    name: str
    uid: str
    result: str
    code: str  # the error code; empty unless refused or failed
    message: str
    parameters: dict[str, Any]
    writes: list[Write]
    command: str
    finished_at: datetime | None
    job_kind: str  # of the job that the object belongs to; empty if there is none
    job_name: str
    suggested_command: str  # what the actor can run instead, if refused
    previous: dict[str, str]  # the values that the writes replaced

    def list_requested_values(self) -> list[tuple[str, object]]:
        """List the parameters and group filters, except those that only repeat the entry's target."""
        if (action_class := ACTIONS.get(self.action)) is None:
            return []
        redundant_names = ("group", *(("kind", *action_class.target_parameters) if self.name else ()))
        values = self.parameters.get("group", {}) | self.parameters
        return [(name, value) for name, value in values.items() if name not in redundant_names and value != ""]


def select_entries(scope: Scope, actor: Actor, query: Mapping[str, Sequence[str]]) -> QuerySet[AuditEntry]:
    return AuditEntry.objects.filter_readable(scope, actor.name).filter(*build_conditions(FILTERS, query).values())


def serialize_entry(entry: AuditEntry) -> Audited:
    copied_fields = (
        "id",
        "actor",
        "action",
        "kind",
        "namespace",
        "name",
        "uid",
        "job_kind",
        "job_name",
        "result",
        "code",
        "message",
        "command",
        "suggested_command",
    )
    return Audited(
        run=entry.run_id,
        at=to_datetime(entry.at),
        parameters=msgspec.json.decode(entry.parameters),
        writes=msgspec.json.decode(entry.writes, type=list[Write]),
        previous=msgspec.json.decode(entry.previous),
        finished_at=to_datetime(entry.finished_at),
        **{name: getattr(entry, name) for name in copied_fields},
    )

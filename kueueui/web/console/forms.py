"""Generates an action's form from the fields of its msgspec struct."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec
from django.db.models import Count

from kueueui.actions.action_request import ActionRequest, JobGroup
from kueueui.actions.base import Action
from kueueui.actions.parameters import convert_parameters
from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.verdicts.queries.filters import select_jobs
from kueueui.verdicts.queries.jobs import parse_culprit
from kueueui.verdicts.queries.triage import STUCK_STATES
from kueueui.verdicts.scope import Scope

MAX_SUGGESTIONS = 500


class FormField(NamedTuple):
    name: str
    label: str
    value: str
    help_text: str = ""
    required: bool = False
    input_type: str = "text"
    options: tuple[tuple[str, str], ...] = ()  # value and label; a field with options renders as a <select>
    suggestions: tuple[str, ...] = ()


def _collect_values(fields: Iterable[FormField]) -> dict[str, str]:
    return {field.name: field.value for field in fields if field.value}


class ActionForm:
    """The form for one action. It targets a group of jobs if `data` has `first_cause` and names no object."""

    def __init__(self, action: type[Action], data: Mapping[str, str], scope: Scope) -> None:
        self.action = action
        self._scope = scope
        self._data = {name: value.replace("\0", "").strip() for name, value in data.items()}
        has_target = any(self._data.get(name) for name in action.target_parameters if name != "namespace")
        self.is_group_action = "first_cause" in data and not has_target
        self._group_fields = list(self._iter_group_fields()) if self.is_group_action else []
        self._parameter_fields = list(self._iter_parameter_fields())
        self.fields = self._group_fields + self._parameter_fields

    @property
    def values(self) -> dict[str, str]:
        # An empty `first_cause` is kept, because its presence selects the group form.
        return {field.name: field.value for field in self.fields if field.value or field.name == "first_cause"}

    @property
    def is_complete(self) -> bool:
        return all(field.value for field in self.fields if field.required)

    def build_request(self, plan: str | None = None) -> ActionRequest:
        group_values = _collect_values(self._group_fields)
        group = convert_parameters(group_values, JobGroup, strict=False) if self.is_group_action else None
        return ActionRequest(self.action, _collect_values(self._parameter_fields), group, from_form=True, plan=plan)

    def _iter_parameter_fields(self) -> Iterator[FormField]:
        culprit = parse_culprit(self._data.get("culprit", ""))
        known_values = {"namespace": culprit.namespace} if culprit and culprit.namespace else {}
        known_values |= {name: value for name, value in self._data.items() if value}
        suggestions = self.action.get_suggestions(known_values, self._scope)
        for field in msgspec.structs.fields(self.action):
            if self.is_group_action and field.name in (*self.action.target_parameters, "kind"):
                continue
            schema = msgspec.json.schema(field.type)
            options = sorted(schema.get("enum", ()), key=lambda option: option != field.default)
            is_integer = schema.get("type") == "integer"
            value = self._data.get(field.name, "0" if is_integer else next(iter(options), ""))
            yield FormField(
                name=field.name,
                label=schema["title"],
                value=next((option for option in options if option.lower() == value.lower()), value),
                help_text=schema.get("description", ""),
                required=field.required,
                input_type="number" if is_integer else "text",
                options=tuple((option, option) for option in options),
                suggestions=tuple(suggestions.get(field.name, ())[:MAX_SUGGESTIONS]),
            )

    def _iter_group_fields(self) -> Iterator[FormField]:
        stuck_jobs = select_jobs(self._scope, {"state": STUCK_STATES})
        selected_cause = self._data["first_cause"]
        job_counts = dict(stuck_jobs.values_list("cause").annotate(Count("id")))
        cause_options = [
            (code, f"{cause.title} ({job_counts.get(code, 0):,})")
            for code, cause in CAUSE_REGISTRY.items()
            if code in job_counts or code == selected_cause
        ]
        yield FormField(
            name="first_cause",
            label="Jobs whose first cause is",
            value=selected_cause,
            required=True,
            options=(("", ""), *cause_options),
        )
        matching_jobs = stuck_jobs.filter(cause=selected_cause if selected_cause in CAUSE_REGISTRY else "")
        for name, label, help_text in (
            ("culprit", "Only those whose culprit is", "Such as LocalQueue/team/main. Leave it blank for all."),
            ("namespace", "Only in the namespace", "Leave it blank for all."),
        ):
            suggestions = matching_jobs.order_by(name).values_list(name, flat=True).distinct()[:MAX_SUGGESTIONS]
            yield FormField(name, label, self._data.get(name, ""), help_text, suggestions=tuple(suggestions))
        yield FormField(
            name="state",
            label="Only in the state",
            value=self._data.get("state", ""),
            options=(("", "any"), *((state, state) for state in STUCK_STATES)),
        )

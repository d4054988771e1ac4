"""The filter controls above the job list. Their state is held only in the query string."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from django.conf import settings
from django.utils.html import format_html_join
from django.utils.safestring import SafeString

from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.verdicts.queries.verdicts import load_visible_catalog
from kueueui.verdicts.scope import Scope

type Choices = tuple[tuple[str, str], ...]  # value and label

MAX_SUGGESTIONS = 200
_AGE_CHOICES = (("5m", "5 minutes"), ("1h", "1 hour"), ("6h", "6 hours"), ("1d", "1 day"), ("1w", "1 week"))
_CAUSE_CHOICES = tuple(
    sorted(((code, cause.title) for code, cause in CAUSE_REGISTRY.items()), key=lambda choice: choice[1])
)
_DELETED_CHOICES = (("include", "Shown too"), ("only", "Only those"))


class FilterControl(NamedTuple):
    name: str
    label: str
    value: str
    placeholder: str = "Any"
    options: str = ""  # the <option> elements of a <select>
    suggestions: str = ""  # the <option> elements of a text input's <datalist>


@lru_cache(maxsize=256)
def _render_options(choices: Choices, selected_value: str) -> SafeString:
    if selected_value and selected_value not in dict(choices):
        choices = (*choices, (selected_value, selected_value))
    arguments = ((value, " selected" if value == selected_value else "", label) for value, label in choices)
    return format_html_join("", '<option value="{}"{}>{}</option>', arguments)


def build_filter_controls(
    scope: Scope, filters: Mapping[str, str], kind_labels: Mapping[str, str]
) -> tuple[list[FilterControl], list[FilterControl]]:
    """Return the primary controls, which are always visible, and the secondary ones under "More filters"."""

    def build_select(name: str, label: str, choices: Choices, placeholder: str = "Any") -> FilterControl:
        value = filters.get(name, "")
        options = _render_options((("", placeholder), *choices), value)
        return FilterControl(name, label, value, placeholder, options=options)

    def build_input(name: str, label: str, known_values: set[str], placeholder: str = "Any") -> FilterControl:
        values = sorted(known_values) if len(known_values) <= MAX_SUGGESTIONS else []
        suggestions = _render_options(tuple((value, "") for value in values), "")
        return FilterControl(name, label, filters.get(name, ""), placeholder, suggestions=suggestions)

    catalog = load_visible_catalog(scope)
    queues = catalog.local_queues
    primary = [
        build_input("namespace", "Namespace", {queue.namespace for queue in queues}),
        build_input("queue", "Queue", {queue.name for queue in queues} | {queue.cluster_queue for queue in queues}),
        build_input("owner", "Owner", set()),
        build_select("cause", "Cause", _CAUSE_CHOICES),
    ]
    secondary = [
        build_select("kind", "Kind", tuple(sorted(kind_labels.items()))),
        build_input("priority_class", "Priority class", {priority_class.name for priority_class in catalog.classes}),
        build_input("label", "Label", set(), placeholder="key=value"),
        build_select("older_than", "Older than", _AGE_CHOICES),
        build_select("newer_than", "Newer than", _AGE_CHOICES),
        build_select("deleted", "Deleted jobs", _DELETED_CHOICES, placeholder="Hidden"),
    ]
    if settings.KUEUEUI_WORKERS or "cluster" in filters:
        secondary.insert(0, build_input("cluster", "Worker cluster", set(settings.KUEUEUI_WORKERS)))
    return primary, secondary

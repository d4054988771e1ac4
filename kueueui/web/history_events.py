"""Describes configuration changes, outages and gaps, for the charts and the list below them."""

from kueueui.records.cluster_config import INSTALLATION_KIND
from kueueui.verdicts.queries.cluster_events import ChangedField, EventType, HistoryEvent

_SUBJECTS = {"ConfigMap": "Kueue's configuration", INSTALLATION_KIND: "Kueue's installation"}


def format_event_title(event: HistoryEvent) -> str:
    if event.object is None:
        return "Kueue was not running" if event.type == EventType.OUTAGE else "The dashboard may have missed jobs"
    kind, namespace, name = event.object.kind, event.object.namespace, event.object.name
    subject = _SUBJECTS.get(kind) or f"{kind} {f'{namespace}/' if namespace else ''}{name}"
    return f"{subject} {'changed' if event.type == EventType.CHANGED else f'was {event.type}'}"


def format_field_change(change: ChangedField) -> str:
    if change.old is None and change.new is None:  # the user may not see the values
        return change.field
    return f"{change.field}: {change.old or 'not set'} → {change.new or 'not set'}"

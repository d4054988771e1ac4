"""The configuration changes, outages and gaps that concern one ClusterQueue."""

from collections.abc import Collection
from datetime import UTC, datetime
from itertools import islice

import msgspec
from django.db.models import Q

from kueueui.diagnosis.render.verdict import to_datetime
from kueueui.records.base import Timestamp
from kueueui.records.cluster_config import INSTALLATION_KIND
from kueueui.records.verdict import Ref, ResponseStruct
from kueueui.verdicts.models import ClusterEvent
from kueueui.verdicts.queries.queues import list_visible_local_queues
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.store.config_fields import FieldChange
from kueueui.verdicts.store.queue_state import load_shared_state

MAX_EVENT_COUNT = 200
EventType = ClusterEvent.Type

_CLUSTER_WIDE_KINDS = ("", "ConfigMap", INSTALLATION_KIND, "PriorityClass", "WorkloadPriorityClass", "Topology")
_decode_changes = msgspec.json.Decoder(list[FieldChange]).decode


class ChangedField(ResponseStruct, frozen=True):
    field: str
    old: str | None
    new: str | None


class HistoryEvent(ResponseStruct, frozen=True):
    """A change to an object, an outage of Kueue, or a gap in which the dashboard may have missed jobs."""

    type: EventType
    at: datetime
    until: datetime | None  # later than `at` for a change that was noticed late; null for an outage that continues
    object: Ref | None
    changes: list[ChangedField]


def list_queue_events(
    scope: Scope, start: Timestamp, end: Timestamp, cluster_queue: str, local_queue: str = ""
) -> list[HistoryEvent]:
    """List the latest events in the range that can affect the jobs of `cluster_queue`, oldest first."""
    events = ClusterEvent.objects.filter(Q(ended_at=None) | Q(ended_at__gte=start), at__lte=end)
    if not events.exists():
        return []
    local_queues = list_visible_local_queues(scope)
    visible_queues = None if scope.is_cluster_wide else {queue.cluster_queue for queue in local_queues}
    own_local_queues = {
        (queue.namespace, queue.name)
        for queue in local_queues
        if queue.cluster_queue == cluster_queue and local_queue in ("", queue.name)
    }
    is_local_queue = Q(kind="LocalQueue", id__in=events.visible_to(scope).values("id"))
    rows = events.filter(_match_related_objects(cluster_queue, visible_queues) | is_local_queue).order_by("-at", "-id")
    relevant_rows = (
        row for row in rows.iterator() if row.kind != "LocalQueue" or (row.namespace, row.name) in own_local_queues
    )
    return [_build_event(scope, row) for row in islice(relevant_rows, MAX_EVENT_COUNT)][::-1]


def _match_related_objects(cluster_queue: str, visible_queues: Collection[str] | None) -> Q:
    """Match the cluster-scoped objects that decide the admissions of `cluster_queue`, as it is configured now."""
    condition = Q(kind__in=_CLUSTER_WIDE_KINDS) | Q(kind="ClusterQueue", name=cluster_queue)
    shared_state = load_shared_state([cluster_queue])
    if not (state := shared_state.queues.get(cluster_queue)):
        return condition
    condition |= Q(kind="ResourceFlavor", name__in={quota.flavor_resource[0] for quota in state.quotas})
    condition |= Q(kind="AdmissionCheck", name__in=[check.name for check in state.queue.checks])
    if tree := shared_state.cohort_trees.get(state.cohort_tree):
        queues = [name for name in tree.available if visible_queues is None or name in visible_queues]
        cohorts = [
            cohort.name for cohort in tree.cohorts if visible_queues is None or cohort.name == state.queue.cohort
        ]
        condition |= Q(kind="ClusterQueue", name__in=queues) | Q(kind="Cohort", name__in=cohorts)
    return condition


def _build_event(scope: Scope, row: ClusterEvent) -> HistoryEvent:
    changes = [
        # A selector can name other tenants' namespaces.
        ChangedField(field, None, None)
        if field.endswith("Selector") and not scope.is_cluster_wide
        else ChangedField(field, old, new)
        for field, old, new in _decode_changes(row.changes)
    ]
    subject = Ref(row.kind, row.namespace or None, row.name) if row.kind else None
    return HistoryEvent(
        EventType(row.type), datetime.fromtimestamp(row.at, UTC), to_datetime(row.ended_at), subject, changes
    )

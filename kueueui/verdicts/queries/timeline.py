"""Timeline entries of jobs."""

import math
from collections.abc import Iterable
from itertools import accumulate, groupby

from django.db.models import QuerySet

from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.verdicts.models import TimelineEntry
from kueueui.verdicts.queries.admissions import find_visible_preemptor
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.store.timeline import REPORTING_CONTROLLER

__all__ = [
    "REPORTING_CONTROLLER",
    "EntryType",
    "TimelineRow",
    "format_entry_message",
    "select_timeline_entries",
    "sort_timeline",
]

# A `type` alias works in annotations, but does not expose the model's unscoped manager.
type TimelineRow = TimelineEntry
EntryType = TimelineEntry.Type

# The order of a job's lifecycle, as entry types, verdict stages, states and Event reasons. It orders the entries of one
# second, because most controllers truncate their timestamps.
_LIFECYCLE = (
    ("action",),
    ("eviction", "preemption", "Preempted", "Evicted"),
    ("Stopped",),
    ("SuccessfulDelete", "Killing"),
    ("Suspended", "submitted", "workload"),
    ("CreatedWorkload",),
    ("Pending", "PreemptedWorkload", "waiting", "blocked", "queue", "quota"),
    ("QuotaReserved",),
    ("checks",),
    ("Admitted",),
    ("Started", "Resumed", "pods"),
    ("SuccessfulCreate",),
    ("Pod",),
    ("running",),
    ("event",),
    ("Completed",),
    ("FinishedWorkload",),
    ("finished",),
    ("deletion",),
)
_RANKS = {name: rank for rank, names in enumerate(_LIFECYCLE) for name in names}
_STOP_RANKS = range(_RANKS["eviction"], _RANKS["Suspended"])


def select_timeline_entries(scope: Scope) -> QuerySet[TimelineRow]:
    """Select the timeline entries of all jobs in `scope`, including deleted jobs."""
    return TimelineEntry.objects.visible_to(scope)


def format_entry_message(scope: Scope, entry: TimelineRow) -> str:
    """Return the message of `entry`, with the name of its preemptor if that job is in `scope`."""
    if not entry.preemptor:
        return (scope.is_cluster_wide and entry.unredacted_message) or entry.message
    job = find_visible_preemptor(scope, entry)
    name = f"the {job.kind} {job.namespace}/{job.name}" if job else "a job in another namespace"
    return f"It was preempted by {name}. Kueue said: {entry.message}"


def sort_timeline(entries: Iterable[TimelineRow]) -> list[TimelineRow]:
    """Sort one job's `entries`, oldest first."""
    sorted_entries: list[TimelineRow] = []
    has_held_quota = False
    for _, group in groupby(sorted(entries, key=lambda entry: (entry.at // 1, entry.id)), lambda entry: entry.at // 1):
        ranks: dict[TimelineRow, float] = {entry: _get_rank(entry) for entry in group}
        for entry in _list_entries_after_start(ranks, has_held_quota):
            ranks[entry] = _RANKS["event"] + ranks[entry] / len(_LIFECYCLE)
        verdicts = [entry for entry in ranks if entry.type == EntryType.VERDICT]
        ranks.update(zip(verdicts, accumulate(map(ranks.__getitem__, verdicts), max), strict=True))  # recorded in order
        sorted_entries += sorted(ranks, key=lambda entry: (ranks[entry], entry.type == EntryType.VERDICT, entry.at))
        has_held_quota |= max(ranks.values()) >= _RANKS["QuotaReserved"]
    return sorted_entries


def _list_entries_after_start(ranks: dict[TimelineRow, float], has_held_quota: bool) -> list[TimelineRow]:
    """List the entries about an eviction and the next wait, if they follow a start within the same second."""
    stops = [entry for entry, rank in ranks.items() if rank in _STOP_RANKS]
    # Kueue's own Events have fractions of a second in its later releases.
    reserved_at = max((entry.at for entry in ranks if entry.code == "QuotaReserved"), default=math.inf)
    evicted_at = max((entry.at for entry in stops if entry.code.startswith("Evicted")), default=0)
    if not stops or (has_held_quota and evicted_at <= reserved_at):
        return []
    pending = (entry for entry, rank in ranks.items() if _STOP_RANKS.stop <= rank < _RANKS["QuotaReserved"])
    eviction_id = min((entry.id for entry in stops if entry.type != EntryType.EVENT), default=math.inf)
    return stops + [
        entry
        for entry in pending
        if (entry.id > eviction_id if entry.type == EntryType.VERDICT else entry.at > evicted_at > 0)
    ]


def _get_rank(entry: TimelineRow) -> int:
    if entry.type == EntryType.VERDICT:
        return _RANKS[CAUSE_REGISTRY[entry.code].stage if entry.code in CAUSE_REGISTRY else entry.state or "waiting"]
    if entry.type != EntryType.EVENT:
        return _RANKS[entry.type]
    if entry.source.startswith("event/Pod/") and entry.code in ("Scheduled", "Pulling", "Pulled", "Created", "Started"):
        return _RANKS["Pod"]
    return _RANKS.get(entry.code.partition("DueTo")[0], _RANKS["event"])

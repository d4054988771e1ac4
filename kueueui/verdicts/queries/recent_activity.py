"""The starts and evictions since a given time, by ClusterQueue."""

from collections import Counter, defaultdict
from typing import NamedTuple

from django.db.models import Q

from kueueui.records.base import Timestamp
from kueueui.verdicts.models import Admission, TimelineEntry
from kueueui.verdicts.scope import Scope


class RecentActivity(NamedTuple):
    waits_by_queue: dict[str, list[float]]  # the seconds before each start
    eviction_counts: Counter[tuple[str, str]]  # by ClusterQueue and Kueue's reason


def load_recent_activity(scope: Scope, since: Timestamp) -> RecentActivity:
    # An admission ends after its start, so the index on its end finds every candidate.
    admissions = Admission.objects.visible_to(scope).filter(Q(ended_at=None) | Q(ended_at__gte=since))
    waits_by_queue = defaultdict(list)
    starts = admissions.filter(started_at__gte=since).values_list("cluster_queue", "queued_at", "started_at")
    for queue, queued_at, started_at in starts:
        if started_at:
            waits_by_queue[queue].append(max(0, started_at - queued_at))
    # The timeline also has the evictions whose admission was not observed.
    eviction_types = (TimelineEntry.Type.EVICTION, TimelineEntry.Type.PREEMPTION)
    evictions = TimelineEntry.objects.visible_to(scope).filter(type__in=eviction_types, at__gte=since)
    return RecentActivity(waits_by_queue, Counter(evictions.values_list("job__cluster_queue", "code")))

"""Spreads the preemption searches of a large cohort tree over several batches.

Any change of usage outdates the forecasts of every queue in the tree, and a search reads every job that it may preempt.
Repeating all searches in each batch would delay every verdict by seconds.
"""

from collections.abc import Collection, Iterable, Mapping
from itertools import chain, islice

from kueueui.diagnosis.queues.pending_queue import PendingQueue
from kueueui.records.queue_state import PreemptionForecast
from kueueui.records.queues import ClusterQueue

_MAX_IMMEDIATE_COST = 3000  # in preemption candidates; about 0.1 s
_COST_PER_QUEUE = 30
_QUEUES_PER_BATCH = 6  # of those that changed, and again of those that have been outdated longest


def should_defer_searches(
    preempting_queues: Iterable[ClusterQueue], tree_queues: Iterable[str], pending_queues: Mapping[str, PendingQueue]
) -> bool:
    """Return whether the searches for the first jobs of `preempting_queues` are too expensive for one batch."""
    tree_holder_count = sum(len(pending_queues[name].holders) for name in tree_queues)
    candidate_counts = (
        len(pending_queues[queue.name].holders)
        if queue.preemption.reclaim_within_cohort == "Never"
        else tree_holder_count
        for queue in preempting_queues
    )
    return sum(count + _COST_PER_QUEUE for count in candidate_counts) > _MAX_IMMEDIATE_COST


class DeferredForecasts:
    """The ClusterQueues whose forecasts are outdated, and the latest forecasts of each, by job key."""

    def __init__(self) -> None:
        self.forecasts: dict[str, dict[str, PreemptionForecast]] = {}
        self.updates_only_changed_queues = False
        self._outdated: dict[str, None] = {}  # oldest first

    @property
    def has_outdated(self) -> bool:
        return bool(self._outdated)

    def mark_outdated(self, queue_name: str) -> None:
        self._outdated.setdefault(queue_name)
        self.forecasts.setdefault(queue_name, {})

    def remove_queue(self, queue_name: str) -> None:
        self._outdated.pop(queue_name, None)
        self.forecasts.pop(queue_name, None)

    def pop_outdated(self, changed_queues: Collection[str]) -> list[str]:
        """Return the queues to update in this batch. The jobs or specs of `changed_queues` have just changed."""
        changed = islice((name for name in self._outdated if name in changed_queues), _QUEUES_PER_BATCH)
        oldest = () if self.updates_only_changed_queues else islice(self._outdated, _QUEUES_PER_BATCH)
        names = list(dict.fromkeys(chain(changed, oldest)))
        for name in names:
            del self._outdated[name]
        return names

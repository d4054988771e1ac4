"""The order of a ClusterQueue with usage-based admission, from the status of its LocalQueues."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.queue_state import LocalQueueUsage, SharedState
from kueueui.records.queues import ClusterQueue, ConsumedUsage, LocalQueue
from kueueui.scheduler.usage_ledger import LocalQueueKey, UsageLedger, compute_entry_penalty, sum_weighted_amounts


def compute_local_queue_usages(
    store: ObjectStore, queue: ClusterQueue, holders: Iterable[JobDiagnosis]
) -> tuple[LocalQueueUsage, ...]:
    """Return nothing if `queue` does not order by usage, or if no LocalQueue's status has any."""
    policy = store.config.admission_fair_sharing if queue.usage_based_order else None
    if policy is None or store.get_coverage_gap("LocalQueue"):
        return ()
    local_queues = {(item.namespace, item.name): item for item in _index_local_queues(store).get(queue.name, ())}
    consumed: dict[LocalQueueKey, ConsumedUsage | None] = {
        key: store.get_derived(("consumed usage", item.uid)) for key, item in local_queues.items()
    }
    if not any(consumed.values()):
        return ()
    # A status lacks the penalties of later admissions until the next sample. They are sorted for a repeatable sum.
    penalties: dict[LocalQueueKey, list[float]] = defaultdict(list)
    for holder in holders:
        key = holder.namespace, holder.local_queue
        if (holder.reserved_at or 0) >= (consumed.get(key) or ConsumedUsage()).updated_at:
            penalties[key].append(compute_entry_penalty(policy, holder.usage))
    usages = []
    for key, status in consumed.items():
        amounts = ((item.resource, item.amount) for item in (status.resources if status else ()))
        usage = sum_weighted_amounts(policy, amounts) + sum(sorted(penalties[key]))
        usages.append(LocalQueueUsage(*key, local_queues[key].fair_weight, usage, status))
    return tuple(usages)


def has_several_local_queues(store: ObjectStore, queue_name: str) -> bool:
    """Return False only if usage cannot affect the order."""
    is_partial = store.coverage.namespaces is not None or store.get_coverage_gap("LocalQueue")
    return bool(is_partial) or len(_index_local_queues(store).get(queue_name, ())) > 1


@memoize_rule
def _index_local_queues(store: ObjectStore) -> Mapping[str, Sequence[LocalQueue]]:
    by_cluster_queue = defaultdict(list)
    for local_queue in store.list_in_all_namespaces(LocalQueue):
        by_cluster_queue[local_queue.cluster_queue].append(local_queue)
    return by_cluster_queue


def build_ledger(shared_state: SharedState, queue_names: Iterable[str]) -> UsageLedger | None:
    """Return a ledger that the caller may mutate, or None if none of `queue_names` has known usages."""
    policy, states = shared_state.cluster.admission_fair_sharing, shared_state.queues
    if policy is None:
        return None
    usages = {name: states[name].local_queue_usages for name in queue_names if states[name].local_queue_usages}
    return UsageLedger(policy, usages) if usages else None


def iter_by_usage(jobs: Iterable[tuple[str, LocalQueueKey]], ledger: UsageLedger) -> Iterator[str]:
    """Yield the keys of `jobs`, which are in priority order. The caller may add a penalty for the job last yielded."""
    stacks: dict[LocalQueueKey, list[tuple[int, str]]] = defaultdict(list)
    for index, (key, local_queue) in reversed(list(enumerate(jobs))):
        stacks[local_queue].append((index, key))
    heap = sorted((ledger.get_usage(local_queue), stack.pop(), local_queue) for local_queue, stack in stacks.items())
    while heap:
        _, (_, key), local_queue = heapq.heappop(heap)
        yield key
        if stack := stacks[local_queue]:
            heapq.heappush(heap, (ledger.get_usage(local_queue), stack.pop(), local_queue))

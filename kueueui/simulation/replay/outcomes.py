"""Reduces a Trace to each ClusterQueue's waits, hours, preemptions and idle quota."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from kueueui.formatting import is_gpu
from kueueui.records.base import FlavorResource, MilliQuantity, Timestamp
from kueueui.records.queue_state import QueueState
from kueueui.records.replay import QueueOutcome
from kueueui.simulation.replay.recorded_jobs import ReplayInput, Span, Trace

_MILLI_SECONDS_PER_HOUR = 1000 * 3600


def summarize_trace(
    replay_input: ReplayInput, trace: Trace, queue_states: Mapping[str, QueueState]
) -> dict[str, QueueOutcome]:
    """Return an outcome for each of `replay_input.queue_names`. `queue_states` give the quota."""
    start, end = replay_input.start, replay_input.end
    waits: dict[str, list[float]] = defaultdict(list)
    unstarted_counts: Counter[str] = Counter()
    for job, queue, spans in zip(replay_input.jobs, trace.cluster_queues, trace.spans, strict=True):
        if job.is_submission and job.queued_at >= start:
            waits[queue].append(max(0, min(spans[0].start if spans else job.withdrawn_at, end) - job.queued_at))
            unstarted_counts[queue] += not spans
    all_spans = [span for spans in trace.spans for span in spans if span.end > start and span.start <= end]
    preemption_counts = Counter(span.cluster_queue for span in all_spans if span.is_preempted and span.end <= end)
    hours: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for span in all_spans:
        seconds = min(span.end, end) - max(span.start, start)
        for (_, resource), amount in span.usage:
            if _is_reported(resource):
                hours[span.cluster_queue][resource] += amount * seconds / _MILLI_SECONDS_PER_HOUR
    idle_hours = _compute_idle_hours(all_spans, queue_states, start, end)
    outcomes = {}
    for name in replay_input.queue_names:
        sorted_waits = sorted(waits[name])
        outcomes[name] = QueueOutcome(
            job_count=len(sorted_waits),
            unstarted_count=unstarted_counts[name],
            median_wait=statistics.median(sorted_waits) if sorted_waits else None,
            p90_wait=sorted_waits[math.ceil(len(sorted_waits) * 9 / 10) - 1] if sorted_waits else None,
            preemption_count=preemption_counts[name],
            hours=dict(hours[name]),
            idle_hours=dict(idle_hours[name]),
        )
    return outcomes


def _is_reported(resource: str) -> bool:
    return resource == "cpu" or is_gpu(resource)


def _compute_idle_hours(
    spans: Iterable[Span], queue_states: Mapping[str, QueueState], start: Timestamp, end: Timestamp
) -> dict[str, dict[str, float]]:
    """Kueue does not say whose quota a borrower uses, so what is borrowed is split by the queues' unused quota."""
    nominal: dict[tuple[str, FlavorResource], dict[str, MilliQuantity]] = defaultdict(dict)  # by tree, then by queue
    for name, state in queue_states.items():
        for quota in state.quotas:
            if _is_reported(quota.flavor_resource[1]):
                nominal[state.cohort_tree, quota.flavor_resource][name] = quota.nominal
    changes: dict[tuple[str, FlavorResource], list[tuple[Timestamp, MilliQuantity, str]]] = defaultdict(list)
    for span in spans:
        tree_name = queue_states[span.cluster_queue].cohort_tree if span.cluster_queue in queue_states else ""
        for key, amount in span.usage:
            if span.cluster_queue in nominal.get((tree_name, key), ()):
                changes[tree_name, key].append((max(span.start, start), amount, span.cluster_queue))
                changes[tree_name, key].append((min(span.end, end), -amount, span.cluster_queue))
    idle_hours: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for (tree_name, key), quotas in nominal.items():
        balances = dict(quotas)  # nominal quota less usage
        total_balance = total_unused = sum(quotas.values())
        # `clock` is the integral of the fraction of unused quota that is not borrowed.
        clock, updated_at, clock_by_queue = 0.0, start, dict.fromkeys(quotas, 0.0)
        for timestamp, amount, name in (*sorted(changes[tree_name, key]), *((end, 0, name) for name in quotas)):
            if total_balance > 0:
                clock += (timestamp - updated_at) * total_balance / total_unused
            unused = max(0, balances[name])
            idle_hours[name][key[1]] += unused * (clock - clock_by_queue[name]) / _MILLI_SECONDS_PER_HOUR
            updated_at, clock_by_queue[name] = timestamp, clock
            balances[name] -= amount
            total_balance -= amount
            total_unused += max(0, balances[name]) - unused
    return idle_hours

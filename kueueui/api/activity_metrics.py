"""The Prometheus metrics of quota, recent starts and evictions, and notifications.

Retention deletes old rows, so a total from the database could fall. These are gauges over the last hour instead.
"""

from collections.abc import Iterator

from kueueui.api.exposition import Metric
from kueueui.notifications.delivery_status import list_delivery_statuses
from kueueui.records.base import Timestamp
from kueueui.records.queue_state import SharedState
from kueueui.verdicts.queries.history import summarize_waits
from kueueui.verdicts.queries.recent_activity import load_recent_activity
from kueueui.verdicts.scope import ALL_NAMESPACES

WINDOW_SECONDS = 3600


def collect_activity_metrics(shared_state: SharedState, now: Timestamp) -> Iterator[Metric]:
    yield from _collect_quota_metrics(shared_state)
    yield from _collect_admission_metrics(now)
    yield from _collect_notification_metrics()


def _collect_quota_metrics(shared_state: SharedState) -> Iterator[Metric]:
    labels = ["cluster_queue", "flavor", "resource"]
    nominal = Metric("kueueui_quota_nominal", "Nominal quota, in cores, bytes or units.", labels=labels)
    used = Metric("kueueui_quota_used", "Reserved quota, in cores, bytes or units.", labels=labels)
    for name, state in shared_state.queues.items():
        for quota in state.quotas:
            nominal.add_sample([name, *quota.flavor_resource], quota.nominal / 1000)
            used.add_sample([name, *quota.flavor_resource], quota.used / 1000)
    yield from (nominal, used)


def _collect_admission_metrics(now: Timestamp) -> Iterator[Metric]:
    starts, median_wait, long_wait = (
        Metric(f"kueueui_recent_{name}", help_text, labels=["cluster_queue"])
        for name, help_text in (
            ("starts", "Jobs that started in the last hour."),
            ("median_wait_seconds", "The median wait before those starts."),
            ("p90_wait_seconds", "The 90th percentile of the wait before those starts."),
        )
    )
    evictions = Metric(
        "kueueui_recent_evictions", "Evictions in the last hour, by Kueue's reason.", labels=["cluster_queue", "reason"]
    )
    activity = load_recent_activity(ALL_NAMESPACES, now - WINDOW_SECONDS)
    for queue, wait_seconds in activity.waits_by_queue.items():
        waits = summarize_waits(wait_seconds)
        starts.add_sample([queue], len(wait_seconds))
        median_wait.add_sample([queue], waits.median or 0)
        long_wait.add_sample([queue], waits.p90 or 0)
    for labels, count in activity.eviction_counts.items():
        evictions.add_sample(labels, count)
    yield from (starts, median_wait, long_wait, evictions)


def _collect_notification_metrics() -> Iterator[Metric]:
    queued = Metric("kueueui_notifications_queued", "Messages in the outbox.", labels=["destination"])
    failing = Metric(
        "kueueui_notifications_failing", "1 while the latest attempt to send has failed.", labels=["destination"]
    )
    for delivery in list_delivery_statuses():
        queued.add_sample([delivery.label], delivery.queued_count)
        failing.add_sample([delivery.label], bool(delivery.error))
    yield from (queued, failing)

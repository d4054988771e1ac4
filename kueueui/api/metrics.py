"""The Prometheus endpoint. Each scrape reads the database, so every web process returns the same values."""

from collections import Counter
from collections.abc import Iterator
from operator import itemgetter

from django.db.models import Count, Min
from django.http import HttpRequest, HttpResponse
from django.views.decorators.http import require_safe
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from kueueui.accounts.errors import build_api_error
from kueueui.accounts.permissions import get_scope
from kueueui.api.activity_metrics import collect_activity_metrics
from kueueui.api.clusters import collect_worker_metrics
from kueueui.api.exposition import Metric, encode_metrics
from kueueui.api.fair_share_metrics import collect_fair_share_metrics
from kueueui.mirror import status
from kueueui.records.base import Timestamp
from kueueui.records.queue_state import Catalog
from kueueui.verdicts.queries.filters import select_jobs
from kueueui.verdicts.queries.jobs import select_unfinished_rows
from kueueui.verdicts.queries.queues import QueueReader
from kueueui.verdicts.queries.triage import STUCK_STATES
from kueueui.verdicts.queries.verdicts import load_visible_catalog
from kueueui.verdicts.scope import ALL_NAMESPACES

_JOB_LABELS = ("cause", "state", "cluster_queue")


@require_safe
def show_metrics(request: HttpRequest) -> HttpResponse:
    if not get_scope(request).is_cluster_wide:
        return build_api_error(
            403, "forbidden", "Reading metrics requires permission to list Workloads in all namespaces."
        )
    return HttpResponse(encode_metrics(collect_metrics()), content_type=CONTENT_TYPE_PLAIN_0_0_4)


def collect_metrics() -> Iterator[Metric]:
    mirror = status.get_current_status()
    yield from _collect_mirror_metrics(mirror)
    if mirror.synced:  # before the first sync, the counts would be incomplete
        catalog, reader = load_visible_catalog(ALL_NAMESPACES), QueueReader(ALL_NAMESPACES)
        yield from _collect_job_metrics(mirror.now, catalog)
        yield from _collect_catalog_metrics(catalog)
        yield from collect_worker_metrics(mirror.now)
        yield from collect_fair_share_metrics(reader)
        yield from collect_activity_metrics(reader.shared_state, mirror.now)


def _collect_mirror_metrics(mirror: status.Status) -> Iterator[Metric]:
    is_fresh = mirror.synced and not mirror.stale
    yield Metric(
        "kueueui_mirror_fresh", "1 if every job has a verdict and the data is not stale.", samples=[((), is_fresh)]
    )
    if mirror.age is not None:
        yield Metric(
            "kueueui_mirror_age_seconds", "The age of the data behind the verdicts.", samples=[((), mirror.age)]
        )
    errors = Metric("kueueui_mirror_errors", "Failed attempts to read a kind.", labels=["kind"], type="counter")
    failing = Metric("kueueui_mirror_failing", "1 while a kind is forbidden or failing.", labels=["kind"])
    error_counts: Counter[str] = Counter()
    for watch in mirror.kinds:
        error_counts[watch.kind] += watch.error_count
    failing_kinds = {watch.kind for watch in mirror.kinds_with_problems if watch.state != "unread"}
    for kind, count in error_counts.items():
        errors.add_sample([kind], count)
        failing.add_sample([kind], kind in failing_kinds)
    yield from (errors, failing)


def _collect_job_metrics(now: Timestamp, catalog: Catalog) -> Iterator[Metric]:
    stuck_jobs, oldest_wait, oldest_cause = (
        Metric(f"kueueui_{name}", help_text, labels=_JOB_LABELS)
        for name, help_text in (
            ("stuck_jobs", "Blocked and waiting jobs, by their first cause."),
            ("oldest_wait_seconds", "The time since the oldest of those jobs was submitted."),
            ("oldest_cause_seconds", "The longest that one of those jobs has had this cause."),
        )
    )
    fitting_counts: Counter[str] = Counter()
    for jobs in catalog.stalled_jobs:
        fitting_counts[jobs.cluster_queue] += jobs.count
    groups = select_unfinished_rows(ALL_NAMESPACES).values_list("cluster_queue", "state", "cause")
    totals = groups.annotate(Min("created_at"), Min("changed_at"), job_count=Count("*"))
    for queue, state, cause, created_at, changed_at, job_count in sorted(totals, key=itemgetter(2, 1, 0)):
        if state in STUCK_STATES:
            labels = [cause, state, queue]
            stuck_jobs.add_sample(labels, job_count)
            oldest_wait.add_sample(labels, max(0, now - created_at))
            oldest_cause.add_sample(labels, max(0, now - changed_at))
    awaiting_jobs = select_jobs(ALL_NAMESPACES, {"state": STUCK_STATES, "first_cause": ["awaiting-kueue"]})
    for queue, job_count in awaiting_jobs.exclude(workload="").values_list("cluster_queue").annotate(Count("pk")):
        fitting_counts[queue] += job_count
    fitting_jobs = Metric(
        "kueueui_fitting_jobs", "Jobs that fit their queue's quota and still wait.", labels=["cluster_queue"]
    )
    for queue, count in fitting_counts.items():
        fitting_jobs.add_sample([queue], count)
    yield from (stuck_jobs, oldest_wait, oldest_cause, fitting_jobs)


def _collect_catalog_metrics(catalog: Catalog) -> Iterator[Metric]:
    disagreements = Metric(
        "kueueui_disagreements",
        "Jobs that fit by kueueui's arithmetic and that Kueue keeps refusing, by Kueue's cause.",
        labels=["cause", "cluster_queue"],
    )
    counts: Counter[tuple[str, str]] = Counter()
    for jobs in catalog.disagreements:
        counts[jobs.code, jobs.cluster_queue] += jobs.count
    for labels, count in counts.items():
        disagreements.add_sample(labels, count)
    loops = Metric(
        "kueueui_preemption_loop", "1 while a queue's jobs are in a preemption loop.", labels=["cluster_queue"]
    )
    refs = (ref for finding in catalog.findings if finding.code == "preemption-loop" for ref in finding.objects)
    looping_queues = {ref.name for ref in refs if ref.kind == "ClusterQueue"}
    for name in sorted(looping_queues | {queue.cluster_queue for queue in catalog.local_queues}):
        loops.add_sample([name], name in looping_queues)
    yield from (disagreements, loops)

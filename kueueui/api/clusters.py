"""The endpoint that lists MultiKueue's worker clusters, and their metrics."""

from collections.abc import Iterator

from django.http import HttpRequest

from kueueui.accounts.permissions import get_scope
from kueueui.api.exposition import Metric
from kueueui.api.pagination import Page
from kueueui.api.router import ApiRouter
from kueueui.mirror.status import get_current_time
from kueueui.records.base import Timestamp
from kueueui.records.multikueue import QuotaComparison
from kueueui.verdicts.queries.clusters import WorkerCluster, list_quota_comparisons, list_worker_clusters
from kueueui.verdicts.scope import ALL_NAMESPACES

router = ApiRouter(tags=["Cluster"])


@router.register_endpoint("GET", "/clusters", Page[WorkerCluster])
def list_clusters(request: HttpRequest) -> Page[WorkerCluster]:
    """List the MultiKueue workers

    The list is empty unless this cluster is a manager. Without access to all namespaces, it has only the workers that
    the caller's queues or jobs use, and no `details`.
    """
    return Page(list_worker_clusters(get_scope(request), get_current_time()))


@router.register_endpoint("GET", "/worker-quotas", Page[QuotaComparison])
def list_worker_quotas(request: HttpRequest) -> Page[QuotaComparison]:
    """Compare the manager's quota with its workers'

    One item for each resource of each MultiKueue ClusterQueue whose workers are all read. The list is empty without
    access to all namespaces.
    """
    return Page(list_quota_comparisons(get_scope(request)))


def collect_worker_metrics(now: Timestamp) -> Iterator[Metric]:
    if not (workers := list_worker_clusters(ALL_NAMESPACES, now)):
        return
    gauges = {
        name: Metric(f"kueueui_worker_{name}", help_text, labels=["cluster"])
        for name, help_text in (
            ("connected", "1 while the manager's Kueue is connected to the worker."),
            ("fresh", "1 while the dashboard's data from the worker is current."),
            ("kueue_running", "1 while the worker's Kueue renews its Lease."),
            ("jobs", "The unfinished jobs that the worker has taken."),
            ("jobs_at_risk", "Those jobs, while the worker is disconnected or its Kueue is down."),
            ("drift", "The namespaces, LocalQueues and PriorityClasses that the worker lacks."),
        )
    }
    free = Metric(
        "kueueui_worker_free_accelerators", "Nominal quota that is not reserved.", labels=["cluster", "resource"]
    )
    for worker in workers:
        details, is_fresh = worker.details, worker.data == "current"
        values = {
            "connected": worker.connected,
            "fresh": is_fresh if details else None,
            "kueue_running": details.kueue_running if details else None,
            "jobs": worker.jobs,
            "jobs_at_risk": worker.jobs_at_risk,
            "drift": len(worker.drift) if is_fresh else None,
        }
        for name, value in values.items():
            if value is not None:
                gauges[name].add_sample([worker.name], value)
        for quota in details.accelerators if details and is_fresh else ():
            free.add_sample([worker.name, quota.resource], quota.free)
    yield from (*gauges.values(), free)

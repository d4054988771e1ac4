"""The page of MultiKueue's worker clusters."""

from collections import defaultdict

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from kueueui.accounts.permissions import get_scope
from kueueui.mirror.status import HEARTBEAT_SECONDS
from kueueui.verdicts.queries.clusters import list_quota_comparisons, list_quota_drift, list_worker_clusters
from kueueui.web.polling import enable_polling, get_mirror_status

MAX_FINDINGS = 100
MAX_QUEUES = 50


def _get_heartbeat_index(request: HttpRequest) -> float:
    """A worker's status changes with its heartbeat, which raises no verdict revision."""
    return get_mirror_status(request).now // HEARTBEAT_SECONDS


@enable_polling(interval=5, get_version=_get_heartbeat_index)
def list_clusters(request: HttpRequest) -> HttpResponse:
    scope = get_scope(request)
    workers = list_worker_clusters(scope, get_mirror_status(request).now)
    quota_drift = list_quota_drift(scope)
    drift = [*quota_drift, *(finding for worker in workers for finding in worker.drift)]
    quotas: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: {"manager": {}, "workers": {}})
    for item in list_quota_comparisons(scope):
        quotas[item.cluster_queue]["manager"][item.resource] = item.manager
        quotas[item.cluster_queue]["workers"][item.resource] = item.workers
    short_queues = {finding.subject.name for finding in quota_drift}
    context = {
        "workers": workers,
        "quotas": sorted(quotas.items(), key=lambda item: item[0] not in short_queues)[:MAX_QUEUES],
        "queue_count": len(quotas),
        "is_cluster_wide": scope.is_cluster_wide,
        "findings": drift[:MAX_FINDINGS],
        "finding_count": len(drift),
    }
    return render(request, "clusters.html", context)

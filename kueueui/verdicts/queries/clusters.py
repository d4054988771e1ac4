"""The MultiKueue workers of this cluster: the manager's connection to each, its status and its drift."""

from collections import Counter
from datetime import datetime
from typing import Literal

from django.conf import settings
from django.db.models import Count

from kueueui.diagnosis.render.verdict import to_datetime
from kueueui.diagnosis.state.worker_index import is_stale
from kueueui.mirror.queries import find_record, load_records
from kueueui.mirror.status import Status
from kueueui.records.base import Timestamp
from kueueui.records.multikueue import (
    MULTIKUEUE_CONTROLLER,
    MultiKueueCluster,
    MultiKueueConfig,
    QuotaComparison,
    WorkerStatus,
)
from kueueui.records.queues import AdmissionCheck, ClusterQueue
from kueueui.records.verdict import Finding, Ref, ResponseStruct
from kueueui.verdicts.models import Job
from kueueui.verdicts.queries.queues import list_reachable_queues
from kueueui.verdicts.queries.verdicts import list_visible_findings
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.store.queue_state import load_catalog

type DataState = Literal["current", "stale", "not-read"]


class AcceleratorQuota(ResponseStruct, frozen=True):
    resource: str
    nominal: float
    used: float
    free: float


class WorkerDetails(ResponseStruct, frozen=True, kw_only=True):
    """What the dashboard has read from the worker itself."""

    read_at: datetime | None
    problem: str | None  # why reading it fails
    kueue_version: str | None
    kueue_running: bool | None  # null if the worker's Lease was not read, or its data is not current
    lease_renewed_at: datetime | None
    pending_workloads: int
    accelerators: tuple[AcceleratorQuota, ...]


class WorkerCluster(ResponseStruct, frozen=True, kw_only=True):
    name: str
    connected: bool | None  # as the manager's Kueue reports it; null without a MultiKueueCluster
    connection_reason: str | None
    connection_message: str | None
    connection_changed_at: datetime | None
    data: DataState
    details: WorkerDetails | None  # null unless the caller may see all namespaces
    jobs: int  # the visible, unfinished jobs that it has taken
    jobs_at_risk: int  # all of those while the manager is disconnected from it, or its Kueue is down
    drift: tuple[Finding, ...]


def is_manager(mirror: Status) -> bool:
    """Runs no query, since every page asks. A first MultiKueueCluster is noticed only by its kind's next list."""
    has_workers = any(watch.kind == "MultiKueueCluster" and watch.received_count for watch in mirror.kinds)
    return has_workers or bool(settings.KUEUEUI_WORKERS)


def have_all_workers_reported() -> bool:
    """Return whether the step of each configured worker has ever published its records, or why it cannot."""
    return all(find_record("WorkerStatus", "", name) for name in settings.KUEUEUI_WORKERS)


def list_worker_clusters(scope: Scope, now: Timestamp) -> list[WorkerCluster]:
    records = load_records(kinds=["MultiKueueCluster", "WorkerStatus"])
    clusters = {record.name: record for record in records if isinstance(record, MultiKueueCluster)}
    statuses = {record.name: record for record in records if isinstance(record, WorkerStatus)}
    if not (names := sorted({*clusters, *statuses, *settings.KUEUEUI_WORKERS})):
        return []
    jobs = Job.objects.visible_to(scope).filter(cluster__in=names, deleted_at=None)
    job_counts = Counter(dict(jobs.exclude(state="finished").values_list("cluster").annotate(Count("id"))))
    if not scope.is_cluster_wide:
        names = sorted({*job_counts, *_list_reachable_workers(scope)}.intersection(names))
    drift = [finding for finding in list_visible_findings(scope) if finding.code == "worker-drift"]
    results = []
    for name in names:
        cluster, status = clusters.get(name), statuses.get(name)
        active = cluster.active if cluster else None
        connected = bool(active and active.status) if cluster else None
        data = _get_data_state(status, now)
        details = _build_details(status, data) if status else None
        is_at_risk = connected is False or (details is not None and details.kueue_running is False)
        worker = WorkerCluster(
            name=name,
            connected=connected,
            connection_reason=active.reason if active else None,
            connection_message=active.message if active else None,
            connection_changed_at=to_datetime(active.transitioned_at) if active else None,
            data=data,
            details=details if scope.is_cluster_wide else None,
            jobs=job_counts[name],
            jobs_at_risk=job_counts[name] if is_at_risk else 0,
            drift=tuple(finding for finding in drift if Ref("MultiKueueCluster", None, name) in finding.objects),
        )
        results.append(worker)
    return results


def _list_reachable_workers(scope: Scope) -> list[str]:
    """List the workers to which the LocalQueues in `scope`, which must not be cluster-wide, can dispatch."""
    queues = (find_record("ClusterQueue", "", name) for name in list_reachable_queues(scope) or ())
    check_names = {rule.name for queue in queues if isinstance(queue, ClusterQueue) for rule in queue.checks}
    records = load_records(kinds=["AdmissionCheck", "MultiKueueConfig"])
    config_names = {
        check.parameters_name
        for check in records
        if isinstance(check, AdmissionCheck) and check.name in check_names and check.controller == MULTIKUEUE_CONTROLLER
    }
    configs = (config for config in records if isinstance(config, MultiKueueConfig) and config.name in config_names)
    return [name for config in configs for name in config.clusters]


def list_quota_comparisons(scope: Scope) -> list[QuotaComparison]:
    """The workers' quotas need a cluster-wide scope."""
    return list(load_catalog().worker_quotas) if scope.is_cluster_wide else []


def list_quota_drift(scope: Scope) -> list[Finding]:
    """List the ClusterQueues whose quota is at odds with their workers' total."""
    return [finding for finding in list_visible_findings(scope) if finding.code == "manager-quota-below-workers"]


def _get_data_state(status: WorkerStatus | None, now: Timestamp) -> DataState:
    if status is None or status.read_at is None:
        return "not-read"
    return "stale" if is_stale(status, now) else "current"


def _build_details(status: WorkerStatus, data: DataState) -> WorkerDetails:
    return WorkerDetails(
        read_at=to_datetime(status.read_at),
        problem=status.problem or None,
        kueue_version=status.release or None,
        kueue_running=not status.kueue_down_since if data == "current" and status.lease_renewed_at else None,
        lease_renewed_at=to_datetime(status.lease_renewed_at),
        pending_workloads=sum(usage.pending for _, usage in status.usage),
        accelerators=tuple(
            AcceleratorQuota(resource, nominal / 1000, used / 1000, max(0, nominal - used) / 1000)
            for resource, nominal, used in status.accelerators
        ),
    )

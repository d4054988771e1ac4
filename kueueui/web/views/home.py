"""The home page: search, the person's own jobs, and then triage for a cluster-wide scope or else the stuck jobs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from django.db.models import Count, Sum
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from kueueui.accounts.identity import get_identity
from kueueui.accounts.permissions import get_scope
from kueueui.formatting import is_gpu
from kueueui.notifications.targets import OWN_JOBS
from kueueui.records.base import Timestamp
from kueueui.records.queue_state import SharedState
from kueueui.verdicts.queries import triage
from kueueui.verdicts.queries.filters import STATES, select_jobs
from kueueui.verdicts.queries.job_groups import load_job_groups, select_own_jobs
from kueueui.verdicts.queries.jobs import select_unfinished_rows
from kueueui.verdicts.queries.queues import QueueReader
from kueueui.verdicts.queries.verdicts import VerdictReader, list_visible_findings
from kueueui.verdicts.scope import Scope
from kueueui.web import search
from kueueui.web.polling import enable_polling, get_mirror_status
from kueueui.web.subscription_controls import build_subscription_control
from kueueui.web.url_builders import build_job_list_url

MAX_STUCK_JOBS = 20
MAX_OWN_GROUPS = 8
# Each responsible role has its own limit, so that oversized requests cannot displace the groups that an admin can fix.
MAX_GROUPS_BY_ROLE = {"admin": 8, "submitter": 4, "nobody": 4}
MAX_EXPANDED_GROUPS = 200
MAX_QUEUES = 6
MAX_FINDINGS = 5


class QueueResources(NamedTuple):
    """The idle quota or the waiting demand of one ClusterQueue, in GPUs and CPU cores."""

    cluster_queue: str
    gpus: float
    cpus: float
    job_count: int = 0
    is_inactive: bool = False


@enable_polling()
def show_home(request: HttpRequest) -> HttpResponse:
    scope, query = get_scope(request), request.GET.get("q", "").strip()
    context: dict[str, Any] = {"query": query, "scope": scope, "max_query_length": search.MAX_QUERY_LENGTH}
    if query:
        result, reader = search.search_jobs(scope, query), VerdictReader(scope)
        context["exact_jobs"] = reader.render_jobs(result.exact)
        context["similar_jobs"] = reader.render_jobs(result.similar)
        context["is_truncated"] = result.is_truncated
        return render(request, "home/search.html", context)
    findings = list_visible_findings(scope)
    context |= {"findings": findings[:MAX_FINDINGS], "finding_count": len(findings)}
    now, reader = get_mirror_status(request).now, VerdictReader(scope)
    context |= _build_own_jobs_context(request, reader, now)
    if scope.is_cluster_wide:
        context |= _build_triage_context(scope, now, expanded_role=request.GET.get("all", ""))
        context |= _build_capacity_context(QueueReader(scope).shared_state, _list_waiting_demand(scope))
        return render(request, "home/triage.html", context)
    context["counts"] = counts = _count_jobs_by_state(scope, STATES)
    stuck_jobs = select_jobs(scope, {"state": triage.STUCK_STATES})
    context["groups"] = groups = load_job_groups(reader, stuck_jobs, "state", range(MAX_STUCK_JOBS))
    context["listed_count"] = sum(group.job_count for group in groups)
    context["stuck_count"] = counts["blocked"] + counts["waiting"]
    return render(request, "home/stuck_jobs.html", context)


def _build_own_jobs_context(request: HttpRequest, reader: VerdictReader, now: Timestamp) -> dict[str, Any]:
    """Select the jobs in scope whose owner is the signed-in person: the unfinished ones first, then the newest."""
    owner_names = get_identity(request).owner_names
    own_jobs = select_own_jobs(reader.scope, owner_names)
    groups = load_job_groups(reader, own_jobs, "state", range(MAX_OWN_GROUPS), newest_first=True) if owner_names else []
    if not groups:
        return {}
    owners = own_jobs.order_by("owner").values_list("owner", flat=True).distinct()
    return {
        "own_groups": groups,
        "own_jobs_url": build_job_list_url(owner=",".join(owners), group="sweep"),
        "subscription": build_subscription_control(request, OWN_JOBS, now),
    }


def _count_jobs_by_state(scope: Scope, states: Sequence[str]) -> dict[str, int]:
    counts = select_jobs(scope, {}).filter(state__in=states).values_list("state").annotate(job_count=Count("*"))
    return dict.fromkeys(STATES, 0) | dict(counts)


def _list_waiting_demand(scope: Scope) -> list[QueueResources]:
    # `state` is not in the WHERE clause, where it would make SQLite choose an index that does not cover the sums.
    groups = select_unfinished_rows(scope).values_list("cluster_queue", "state")
    return [
        QueueResources(queue, gpus, cpus, job_count)
        for queue, state, gpus, cpus, job_count in groups.annotate(Sum("gpus"), Sum("cpus"), job_count=Count("*"))
        if state == "waiting" and queue
    ]


def _build_triage_context(scope: Scope, now: Timestamp, expanded_role: str) -> dict[str, Any]:
    totals = triage.aggregate_groups(scope, now)
    totals_by_role = {role: [total for total in totals if total.who == role] for role in MAX_GROUPS_BY_ROLE}
    limits = MAX_GROUPS_BY_ROLE | {expanded_role: MAX_EXPANDED_GROUPS}
    displayed_totals = (total for role, role_totals in totals_by_role.items() for total in role_totals[: limits[role]])
    groups = triage.build_groups(VerdictReader(scope, has_estimates=False), displayed_totals)
    counts = _count_jobs_by_state(scope, [state for state in STATES if state not in triage.STUCK_STATES])
    for total in totals:
        counts[total.state] += total.job_count
    return {
        "counts": counts,
        "gpu_hours": max(0, sum(total.gpu_hours for total in totals)),
        "cpu_hours": max(0, sum(total.cpu_hours for total in totals)),
        "sections": [
            (role, [group for group in groups if group.who == role], len(role_totals), role == expanded_role)
            for role, role_totals in totals_by_role.items()
        ],
    }


def _compute_idle_quota(shared_state: SharedState) -> list[QueueResources]:
    """Return each ClusterQueue's nominal quota that neither the queue nor a borrower uses."""
    idle_quota = []
    for name, queue_state in shared_state.queues.items():
        available = shared_state.get_available(name)
        milli_gpus = milli_cpus = 0
        for quota in queue_state.quotas:
            _, resource = quota.flavor_resource
            unused = max(0, min(quota.nominal - quota.used, available.get(quota.flavor_resource, 0)))
            if is_gpu(resource):
                milli_gpus += unused
            elif resource == "cpu":
                milli_cpus += unused
        if milli_gpus or milli_cpus:
            is_inactive = bool(queue_state.faults)
            idle_quota.append(QueueResources(name, milli_gpus / 1000, milli_cpus / 1000, is_inactive=is_inactive))
    return idle_quota


def _select_largest(queues: list[QueueResources]) -> list[QueueResources]:
    return sorted(queues, key=lambda queue: (-queue.gpus, -queue.cpus, queue.cluster_queue))[:MAX_QUEUES]


def _build_capacity_context(shared_state: SharedState, demand: list[QueueResources]) -> dict[str, Any]:
    """Select the queues with the most idle quota and the most waiting demand. Their bars share one scale."""
    idle_quota = _compute_idle_quota(shared_state)
    counts = {"idle_queue_count": len(idle_quota), "demand_queue_count": len(demand)}
    idle_quota, demand = _select_largest(idle_quota), _select_largest(demand)
    return counts | {
        "idle_quota": idle_quota,
        "demand": demand,
        "max_gpus": max((queue.gpus for queue in idle_quota + demand), default=0),
        "max_cpus": max((queue.cpus for queue in idle_quota + demand), default=0),
    }

"""The cohort tree page, and the ClusterQueue and LocalQueue detail pages."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render
from msgspec.structs import asdict

from kueueui.accounts.permissions import get_scope, get_scope_for_namespace
from kueueui.records.queue_state import ClusterState
from kueueui.records.queues import LocalQueue, PreemptionPolicy
from kueueui.scheduler.releases import Feature
from kueueui.verdicts.queries import queue_members
from kueueui.verdicts.queries.queues import (
    ClusterQueueReport,
    LocalQueueReport,
    QueueReader,
    find_cluster_queue,
    find_local_queue,
    is_in_cohort,
    narrow_to_namespace,
)
from kueueui.verdicts.scope import Scope
from kueueui.web import cohort_tree
from kueueui.web.meters import build_meters_by_flavor
from kueueui.web.pagination import ParameterPage
from kueueui.web.polling import enable_polling
from kueueui.web.url_builders import build_job_list_url
from kueueui.web.views.queue_history import build_history_context

MEMBER_PAGE_SIZE = 15
LOCAL_QUEUE_PAGE_SIZE = 8


class Tab(NamedTuple):
    title: str
    predicate: Callable[[ClusterQueueReport | LocalQueueReport], bool]


# Keyed by the `show` query parameter.
_TABS = {
    "": Tab("All", lambda queue: True),
    "unhealthy": Tab("Need attention", lambda queue: queue.health != "active"),
    "stuck": Tab("With pending jobs", lambda queue: bool(queue.jobs.blocked or queue.jobs.waiting)),
    "sharing": Tab(
        "Borrowing or lending",
        lambda queue: (
            isinstance(queue, ClusterQueueReport) and any(quota.borrowed or quota.lent for quota in queue.quota)
        ),
    ),
}
_PREEMPTION_POLICY_LABELS = {
    "LowerPriority": "Jobs of lower priority",
    "LowerOrNewerEqualPriority": "Jobs of lower priority, or equal and newer",
    "Any": "Any job",
}


@enable_polling()
def list_queues(request: HttpRequest) -> HttpResponse:
    reader = QueueReader(get_scope(request))
    roots, cohort_nodes = cohort_tree.build_tree(reader.build_cohort_reports(), reader.build_cluster_queue_reports())
    cohort_path: list[str] = []
    if cohort_name := request.GET.get("cohort"):
        if cohort_name not in cohort_nodes:
            raise Http404
        roots = [cohort_nodes[cohort_name]]
        while cohort_name:
            cohort_path.insert(0, cohort_name)
            cohort_name = getattr(cohort_nodes[cohort_name].report, "parent", None)

    if query := request.GET.get("q", "").strip().lower():
        # A ClusterQueue also matches through its LocalQueues and its ancestor cohorts.
        matches = {queue.cluster_queue for queue in reader.local_queues if query in f"{queue.namespace}/{queue.name}"}
        matches |= {queue.name for name, node in cohort_nodes.items() if query in name for queue in node.queues}
        roots = cohort_tree.filter_tree(roots, lambda queue: query in queue.name or queue.name in matches, query)
    # A LocalQueue whose ClusterQueue is missing has no node in the tree, so it is filtered and counted separately.
    orphans = [] if cohort_path else _find_orphaned_queues(reader, query)
    queues: list[ClusterQueueReport | LocalQueueReport] = [queue for root in roots for queue in root.queues]
    queues += orphans

    selected_tab = request.GET.get("show", "")
    if selected_tab not in _TABS:
        selected_tab = ""
    if selected_tab:
        roots = cohort_tree.filter_tree(roots, _TABS[selected_tab].predicate)
    is_filtered = bool(query or selected_tab)
    rows = cohort_tree.flatten_tree(roots, collapse=not is_filtered)
    page = ParameterPage(request, "page", rows, cohort_tree.PAGE_SIZE)

    local_queues: Sequence[LocalQueue]
    if cohort_path or is_filtered or reader.scope.is_cluster_wide:
        selected_keys = {(queue.namespace, queue.name) for queue in orphans if _TABS[selected_tab].predicate(queue)}
        local_queues = [queue for queue in reader.local_queues if (queue.namespace, queue.name) in selected_keys]
    else:
        # Submitters know the names of their LocalQueues, not of the ClusterQueues.
        local_queues = reader.local_queues
    context = {
        "cohort_path": cohort_path,
        "selected_tab": selected_tab,
        "tabs": [(key, tab.title, sum(map(tab.predicate, queues))) for key, tab in _TABS.items()],
        "page": page,
        "sections": [
            (is_in_cohort_tree, [(row, build_meters_by_flavor(row.node.report.quota)) for row in section_rows])
            for is_in_cohort_tree, section_rows in groupby(page, lambda row: row.is_in_cohort_tree)
        ],
        "has_all_jobs": reader.has_all_jobs,
        "kueue_down_since": reader.shared_state.cluster.kueue_down_since,
        "has_queues": bool(reader.visible_queues),
        "is_cluster_wide": reader.scope.is_cluster_wide,
        **_build_local_queue_context(request, reader, local_queues),
    }
    return render(request, "queues/tree.html", context)


def _find_orphaned_queues(reader: QueueReader, query: str) -> list[LocalQueueReport]:
    """Report on the LocalQueues that match `query` and whose ClusterQueue was not found."""
    local_queues = [
        queue
        for queue in reader.local_queues
        if queue.cluster_queue not in reader.visible_queues
        and (query in f"{queue.namespace}/{queue.name}" or query in queue.cluster_queue)
    ]
    return reader.build_local_queue_reports(local_queues) if local_queues else []


def _build_local_queue_context(
    request: HttpRequest, reader: QueueReader, local_queues: Iterable[LocalQueue]
) -> dict[str, Any]:
    def get_sort_key(queue: LocalQueue) -> tuple[int, str, str]:
        share = reader.local_queue_shares.get((queue.namespace, queue.name))
        return share.rank if share else 0, queue.namespace, queue.name

    sorted_queues = sorted(local_queues, key=get_sort_key)
    page = ParameterPage(request, "local", sorted_queues, LOCAL_QUEUE_PAGE_SIZE)
    return {"local_queue_page": page, "local_queues": reader.build_local_queue_reports(list(page)) if page else []}


def _build_member_context(
    request: HttpRequest, scope: Scope, cluster_queue: str, local_queue: str = ""
) -> dict[str, Any]:
    """Paginate the pending jobs and the quota holders of `cluster_queue`, restricted to `local_queue` if given."""
    pending_positions = queue_members.list_pending_positions(scope, cluster_queue, local_queue)
    holder_ranks = queue_members.list_holder_ranks(scope, cluster_queue, local_queue)
    pending_page = ParameterPage(request, "line", pending_positions, MEMBER_PAGE_SIZE)
    holder_page = ParameterPage(request, "holders", holder_ranks, MEMBER_PAGE_SIZE)
    members = queue_members.load_members(scope, [*pending_page, *holder_page])
    total_pending_count = queue_members.count_pending_jobs(scope, cluster_queue) if local_queue else 0
    return {
        "other_pending_count": max(0, total_pending_count - len(pending_positions)),
        "pending_page": pending_page,
        "pending_members": members[: len(pending_page)],
        "holder_page": holder_page,
        "holders": members[len(pending_page) :],
    }


def _build_common_context(reader: QueueReader, name: str, **job_filters: str) -> dict[str, Any]:
    """Build what both detail pages show of the ClusterQueue `name`, which for a LocalQueue may not exist."""
    report = next(iter(reader.build_cluster_queue_reports()), None)
    return {
        "cluster_queue": report,
        "queue_state": reader.visible_queues.get(name),
        "meters_by_flavor": build_meters_by_flavor(report.quota if report else ()),
        "has_all_jobs": reader.has_all_jobs,
        "share_order": reader.fair_shares.get_order(name),
        "accuracy": reader.get_estimate_accuracy(name),
        "kueue_down_since": reader.shared_state.cluster.kueue_down_since,
        "is_cluster_wide": reader.scope.is_cluster_wide,
        "jobs_url": build_job_list_url(**job_filters),
    }


def _describe_preemption(policy: PreemptionPolicy, cluster: ClusterState) -> dict[str, str]:
    """Return a label for each policy, by field name."""
    labels = {field: _PREEMPTION_POLICY_LABELS.get(value, value) for field, value in asdict(policy).items()}
    if policy.borrow_within_cohort != "Never" and policy.max_priority_threshold is not None:
        labels["borrow_within_cohort"] += f", up to {policy.max_priority_threshold:,}"
    if cluster.fair_sharing and policy.reclaim_within_cohort != "Never":
        # Fair sharing borrows by the reclaim policy. Only releases without hierarchy also read borrowWithinCohort.
        by_share = f"{labels['reclaim_within_cohort']}, in queues with a larger share"
        is_ignored = policy.borrow_within_cohort == "Never" or Feature.HIERARCHICAL_FAIR_SHARING in cluster.features
        by_priority = "" if is_ignored else f". In any borrowing queue: {labels['borrow_within_cohort'].lower()}"
        labels["borrow_within_cohort"] = by_share + by_priority
    return labels


@enable_polling()
def show_cluster_queue(request: HttpRequest, name: str) -> HttpResponse:
    scope = get_scope(request)
    if not (reader := find_cluster_queue(scope, name)):
        raise Http404
    queue_state = reader.visible_queues[name]
    context = _build_common_context(reader, name, cluster_queue=name)
    context["queue"] = context["cluster_queue"]
    context["is_in_cohort"] = is_in_cohort(queue_state)
    context["preemption"] = _describe_preemption(queue_state.queue.preemption, reader.shared_state.cluster)
    context |= _build_local_queue_context(request, reader, reader.local_queues)
    context |= build_history_context(request, scope, name)
    context |= _build_member_context(request, scope, name)
    return render(request, "queues/cluster_queue.html", context)


@enable_polling()
def show_local_queue(request: HttpRequest, namespace: str, name: str) -> HttpResponse:
    scope = get_scope_for_namespace(request, namespace)
    if not (local_queue := find_local_queue(scope, namespace, name)):
        raise Http404
    cluster_queue = local_queue.cluster_queue
    namespace_scope = narrow_to_namespace(scope, namespace)
    reader = QueueReader(scope, [cluster_queue])
    context = _build_common_context(reader, cluster_queue, namespace=namespace, local_queue=name)
    context["queue"] = reader.build_local_queue_reports([local_queue])[0]
    context |= build_history_context(request, namespace_scope, cluster_queue, local_queue=name)
    context |= _build_member_context(request, namespace_scope, cluster_queue, local_queue=name)
    return render(request, "queues/local_queue.html", context)

"""Endpoints for ClusterQueues, LocalQueues and cohorts, with their quota and history."""

from operator import attrgetter

from django.http import HttpRequest

from kueueui.accounts.permissions import get_scope, get_scope_for_namespace
from kueueui.api.errors import build_not_found_error
from kueueui.api.pagination import DEFAULT_PAGE_SIZE, Cursor, Page, PageSize, build_keyset_page, decode_cursor
from kueueui.api.parameters import At, From, To
from kueueui.api.router import ApiRouter
from kueueui.mirror import status
from kueueui.records.queues import LocalQueue
from kueueui.time_ranges import parse_time
from kueueui.verdicts.queries.history import History, RangeName, get_history, parse_bounds
from kueueui.verdicts.queries.moments import Moment, get_moment
from kueueui.verdicts.queries.queues import (
    ClusterQueueReport,
    CohortReport,
    LocalQueueReport,
    QueueReader,
    find_cluster_queue,
    find_local_queue,
    narrow_to_namespace,
)
from kueueui.verdicts.scope import Scope

router = ApiRouter(tags=["Queues"])


def _get_queue_reader_or_404(request: HttpRequest, name: str) -> QueueReader:
    if reader := find_cluster_queue(get_scope(request), name):
        return reader
    raise build_not_found_error("ClusterQueue")


def _get_local_queue_or_404(scope: Scope, namespace: str, name: str) -> LocalQueue:
    if queue := find_local_queue(scope, namespace, name):
        return queue
    raise build_not_found_error("LocalQueue")


def _build_moment(scope: Scope, time_text: str, cluster_queue: str, local_queue: str = "") -> Moment:
    now = status.get_current_time()
    timestamp = parse_time("at", time_text, now)
    return get_moment(scope, now if timestamp is None else min(timestamp, now), now, cluster_queue, local_queue)


@router.register_endpoint("GET", "/queues", Page[ClusterQueueReport])
def list_cluster_queues(request: HttpRequest) -> Page[ClusterQueueReport]:
    """List ClusterQueues with their quota

    A caller without cluster-wide access gets only those that their LocalQueues reference.
    """
    return Page(QueueReader(get_scope(request)).build_cluster_queue_reports())


@router.register_endpoint("GET", "/queues/{name}", ClusterQueueReport, errors=[404])
def get_cluster_queue(request: HttpRequest, name: str) -> ClusterQueueReport:
    """Get one ClusterQueue"""
    return _get_queue_reader_or_404(request, name).build_cluster_queue_reports()[0]


@router.register_endpoint("GET", "/queues/{name}/history", History, errors=[404])
def get_cluster_queue_history(
    request: HttpRequest, name: str, range: RangeName = "day", from_: From = "", to: To = ""
) -> History:
    """Get a ClusterQueue's history

    Use against quota, pending jobs by cause, waits and preemptions, of the jobs that the caller may see, with
    configuration changes and outages. `from` or `to` replaces `range`.
    """
    scope, now = _get_queue_reader_or_404(request, name).scope, status.get_current_time()
    return get_history(scope, parse_bounds(from_, to, now) or range, now, name)


@router.register_endpoint("GET", "/queues/{name}/moment", Moment, errors=[404])
def get_cluster_queue_moment(request: HttpRequest, name: str, at: At = "") -> Moment:
    """Get a ClusterQueue's jobs at a past moment

    What held its quota then, and what waited and why.
    """
    return _build_moment(_get_queue_reader_or_404(request, name).scope, at, name)


@router.register_endpoint("GET", "/cohorts", Page[CohortReport])
def list_cohorts(request: HttpRequest) -> Page[CohortReport]:
    """List cohorts with their quota"""
    return Page(QueueReader(get_scope(request)).build_cohort_reports())


@router.register_endpoint("GET", "/local-queues", Page[LocalQueueReport])
def list_local_queues(
    request: HttpRequest,
    namespace: str = "",
    cluster_queue: str = "",
    cursor: Cursor = "",
    page_size: PageSize = DEFAULT_PAGE_SIZE,
) -> Page[LocalQueueReport]:
    """List LocalQueues

    They are ordered by namespace and name.
    """
    last_key = decode_cursor(cursor, tuple[str, str])
    reader = QueueReader(get_scope(request), [cluster_queue] if cluster_queue else None)
    local_queues = [queue for queue in reader.local_queues if namespace in ("", queue.namespace)]
    get_key = attrgetter("namespace", "name")
    return build_keyset_page(request, local_queues, reader.build_local_queue_reports, get_key, last_key, page_size)


@router.register_endpoint("GET", "/local-queues/{namespace}/{name}", LocalQueueReport, errors=[404])
def get_local_queue(request: HttpRequest, namespace: str, name: str) -> LocalQueueReport:
    """Get one LocalQueue"""
    scope = get_scope_for_namespace(request, namespace)
    queue = _get_local_queue_or_404(scope, namespace, name)
    return QueueReader(scope, [queue.cluster_queue]).build_local_queue_reports([queue])[0]


@router.register_endpoint("GET", "/local-queues/{namespace}/{name}/history", History, errors=[404])
def get_local_queue_history(
    request: HttpRequest, namespace: str, name: str, range: RangeName = "day", from_: From = "", to: To = ""
) -> History:
    """Get a LocalQueue's history

    The quota is that of its ClusterQueue.
    """
    scope = get_scope_for_namespace(request, namespace)
    queue = _get_local_queue_or_404(scope, namespace, name)
    now = status.get_current_time()
    selection = parse_bounds(from_, to, now) or range
    return get_history(narrow_to_namespace(scope, namespace), selection, now, queue.cluster_queue, name)


@router.register_endpoint("GET", "/local-queues/{namespace}/{name}/moment", Moment, errors=[404])
def get_local_queue_moment(request: HttpRequest, namespace: str, name: str, at: At = "") -> Moment:
    """Get a LocalQueue's jobs at a past moment"""
    scope = get_scope_for_namespace(request, namespace)
    queue = _get_local_queue_or_404(scope, namespace, name)
    return _build_moment(narrow_to_namespace(scope, namespace), at, queue.cluster_queue, name)

"""The endpoint that reports what would start now."""

from typing import Annotated
from urllib.parse import urlencode

from django.http import HttpRequest
from ninja.params.functions import Query

from kueueui.accounts.permissions import get_scope, get_scope_for_namespace
from kueueui.api.errors import ApiError
from kueueui.api.pagination import Page
from kueueui.api.router import ApiRouter
from kueueui.records.capacity import QueueCapacity
from kueueui.simulation.capacity.offers import MAX_POD_SIZE, CapacityQuery
from kueueui.verdicts.capacity import MAX_QUEUES, report_capacity
from kueueui.verdicts.queries.queues import list_visible_local_queues
from kueueui.verdicts.simulation_limits import SimulationRefused

router = ApiRouter(tags=["Queues"])


@router.register_endpoint("GET", "/capacity", Page[QueueCapacity])
def list_capacity(
    request: HttpRequest,
    namespace: str = "",
    local_queue: str = "",
    resource: Annotated[str, Query(description="The default is each flavor's accelerators, or else its CPU.")] = "",
    pod_size: Annotated[int, Query(ge=0, le=MAX_POD_SIZE, description="Of the gangs, in whole units.")] = 0,
    cursor: Annotated[str, Query(description="The pagination cursor, from the previous page's `next` URL.")] = "",
) -> Page[QueueCapacity]:
    """List what would start now

    For each LocalQueue and flavor: the largest pod and the largest gangs that would start within the queue's own
    quota, by borrowing, and by preempting at each priority.
    """
    scope = get_scope_for_namespace(request, namespace) if namespace else get_scope(request)
    queues = {
        key: queue
        for queue in list_visible_local_queues(scope)
        if namespace in ("", queue.namespace) and local_queue in ("", queue.name)
        if (key := f"{queue.namespace}/{queue.name}") > cursor
    }
    keys = sorted(queues)[:MAX_QUEUES]
    try:
        results = report_capacity(scope, [queues[key] for key in keys], CapacityQuery(resource, pod_size))
    except SimulationRefused as error:
        raise ApiError(429, "too_many_simulations", str(error)) from None
    if len(keys) == len(queues):
        return Page(results)
    return Page(results, request.build_absolute_uri("?" + urlencode(request.GET.dict() | {"cursor": keys[-1]})))

"""The "What would start now?" page, and its fragment on the home page, which has its own request as it simulates."""

from collections.abc import Sequence
from typing import Any

from django import forms
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from kueueui.accounts.permissions import get_scope
from kueueui.records.queues import LocalQueue
from kueueui.simulation.capacity.offers import MAX_POD_SIZE, CapacityQuery
from kueueui.simulation.capacity.tables import build_offer_row
from kueueui.verdicts.capacity import MAX_QUEUES, count_loaded_objects, report_capacity
from kueueui.verdicts.queries.node_map import list_flavors
from kueueui.verdicts.queries.queues import list_visible_local_queues
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.simulation_limits import SimulationRefused
from kueueui.web.pagination import ParameterPage

MAX_HOME_QUEUES = 4
# With more jobs and pods than this, the simulation is too expensive for every home page, and requires a click.
MAX_AUTOLOAD_OBJECTS = 2000


class CapacityForm(forms.Form):
    namespace = forms.CharField(required=False, max_length=63)
    resource = forms.CharField(required=False, max_length=320)
    pod_size = forms.IntegerField(required=False, min_value=1, max_value=MAX_POD_SIZE)


def _list_sorted_queues(scope: Scope) -> list[LocalQueue]:
    return sorted(list_visible_local_queues(scope), key=lambda queue: (queue.namespace, queue.name))


def _build_report_context(scope: Scope, queues: Sequence[LocalQueue], query: CapacityQuery) -> dict[str, Any]:
    try:
        reports = report_capacity(scope, queues, query)
    except SimulationRefused as error:
        return {"error": str(error)}
    return {
        "reports": [
            (
                report,
                [(item, [build_offer_row(offer, item.resource) for offer in item.offers]) for item in report.flavors],
            )
            for report in reports
        ]
    }


def show_capacity(request: HttpRequest) -> HttpResponse:
    scope, form = get_scope(request), CapacityForm(request.GET)
    all_queues = _list_sorted_queues(scope)
    context: dict[str, Any] = {
        "form": form,
        "namespaces": dict.fromkeys(queue.namespace for queue in all_queues),
        "flavors": list_flavors(scope),
        "is_cluster_wide": scope.is_cluster_wide,
    }
    if not form.is_valid():
        return render(request, "capacity/page.html", context, status=400)
    namespace = form.cleaned_data["namespace"]
    if namespace or len(all_queues) <= MAX_QUEUES:
        queues = [queue for queue in all_queues if namespace in ("", queue.namespace)]
        context["page"] = page = ParameterPage(request, "page", queues, MAX_QUEUES)
        query = CapacityQuery(form.cleaned_data["resource"], form.cleaned_data["pod_size"] or 0)
        context |= _build_report_context(scope, list(page), query)
    return render(request, "capacity/page.html", context)


def show_capacity_summary(request: HttpRequest) -> HttpResponse:
    scope = get_scope(request)
    all_queues = _list_sorted_queues(scope)
    # A cluster-wide user's first few LocalQueues are unlikely to be their own.
    queues = [] if scope.is_cluster_wide and len(all_queues) > MAX_HOME_QUEUES else all_queues[:MAX_HOME_QUEUES]
    context: dict[str, Any] = {
        "queue_count": len(all_queues),
        "has_queues": bool(queues),
        "namespaces": dict.fromkeys(queue.namespace for queue in all_queues),
    }
    if queues and ("asked" in request.GET or count_loaded_objects(scope, queues) <= MAX_AUTOLOAD_OBJECTS):
        context |= _build_report_context(scope, queues, CapacityQuery())
    return render(request, "capacity/summary.html", context)

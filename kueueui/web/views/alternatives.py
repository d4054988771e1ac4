"""The job page's "What would start it sooner" fragment. It has its own request because it simulates whole queues."""

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render

from kueueui.accounts.permissions import get_scope_for_namespace
from kueueui.simulation.estimates.messages import format_estimate
from kueueui.simulation.estimates.simulated_jobs import can_be_estimated
from kueueui.verdicts.alternatives import list_start_alternatives
from kueueui.verdicts.queries.estimates import count_competing_jobs
from kueueui.verdicts.queries.jobs import decode_diagnosis
from kueueui.verdicts.queries.verdicts import find_job
from kueueui.verdicts.simulation_limits import SimulationRefused
from kueueui.web.polling import get_mirror_status

# With more competing jobs than this, the simulation is too expensive for every page load, and requires a click.
MAX_AUTOLOAD_COMPETITORS = 1000
# If the element were removed, the next poll would insert the placeholder again, which would repeat the request.
_EMPTY_FRAGMENT = '<section id="alternatives" hx-morph-skip hidden></section>'


def show_alternatives(request: HttpRequest, namespace: str, kind: str, name: str) -> HttpResponse:
    scope = get_scope_for_namespace(request, namespace)
    row = find_job(scope, namespace, kind, name)
    if row is None:
        raise Http404
    diagnosis = decode_diagnosis(row)
    # Not an error: the job may have started or been deleted while its page was open.
    if not can_be_estimated(diagnosis):
        return HttpResponse(_EMPTY_FRAGMENT)
    is_user_requested = "asked" in request.GET
    if not is_user_requested and count_competing_jobs(scope, diagnosis) > MAX_AUTOLOAD_COMPETITORS:
        return render(request, "estimates/alternatives.html", {"is_deferred": True})
    now = get_mirror_status(request).now
    try:
        found = list_start_alternatives(scope, diagnosis)
    except SimulationRefused as error:
        return render(request, "estimates/alternatives.html", {"is_deferred": True, "error": error})
    alternatives = [(alternative.text, format_estimate(alternative.estimate, now)) for alternative in found]
    if not alternatives and not is_user_requested:
        return HttpResponse(_EMPTY_FRAGMENT)
    return render(request, "estimates/alternatives.html", {"alternatives": alternatives, "now": now})

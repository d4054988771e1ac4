"""The page that shows the progress and outcome of a submitted action."""

from uuid import UUID

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_POST

from kueueui.accounts.permissions import get_actor, get_scope
from kueueui.actions.exceptions import Forbidden
from kueueui.actions.models import Run
from kueueui.actions.results import build_outcome, count_results, find_run
from kueueui.actions.submission import cancel_run
from kueueui.web.polling import enable_polling, get_mirror_status


def _get_run_version(request: HttpRequest, run_id: UUID) -> object:
    return count_results(run_id), get_mirror_status(request).as_of


def _get_visible_run(request: HttpRequest, run_id: UUID) -> Run:
    if run := find_run(get_scope(request), get_actor(request), run_id):
        return run
    raise Http404


@require_POST
def cancel_unsent_writes(request: HttpRequest, run_id: UUID) -> HttpResponse:
    try:
        cancel_run(get_actor(request), _get_visible_run(request, run_id))
    except Forbidden:
        return redirect(reverse("console-run", args=[run_id], fragment="cancel-forbidden"))
    return redirect("console-run", run_id)


@enable_polling(interval=1, get_version=_get_run_version)
def show_run(request: HttpRequest, run_id: UUID) -> HttpResponse:
    outcome = build_outcome(get_scope(request), get_actor(request), _get_visible_run(request, run_id))
    sent_count = outcome.total - outcome.counts.get("pending", 0) - outcome.counts.get("sending", 0)
    if not outcome.settled:
        tone = "waiting"
    elif outcome.counts.keys() & {"refused", "failed", "cancelled"} or any(
        job.state == "blocked" for job in outcome.jobs
    ):
        tone = "info"
    else:
        tone = "success"
    return render(request, "console/run.html", {"outcome": outcome, "sent_count": sent_count, "tone": tone})

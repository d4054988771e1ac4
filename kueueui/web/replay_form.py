"""Handles the form controls that start a replay, which are in templates/what_if/replay_controls.html."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django_htmx.http import HttpResponseClientRedirect

from kueueui.simulation.replay.period import InvalidPeriod
from kueueui.verdicts.check import InputError, OutOfScope
from kueueui.verdicts.replays import submit_replay
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.simulation_limits import SimulationRefused
from kueueui.web.url_builders import build_url

_PERIOD_LABELS = {"1d": "day", "7d": "week", "30d": "30 days"}
_DEFAULT_PERIOD = "7d"


def build_replay_context(request: HttpRequest) -> dict[str, Any]:
    return {
        "periods": _PERIOD_LABELS,
        "selected_period": request.POST.get("period", _DEFAULT_PERIOD),
        "is_replay": "replay" in request.POST,
    }


def start_replay(request: HttpRequest, scope: Scope, manifest: str, namespace: str) -> HttpResponse | dict[str, Any]:
    """Return a redirect to the page of a new replay, or the context in which check/result.html shows the error."""
    try:
        replay = submit_replay(scope, manifest.encode(), request.POST.get("period", _DEFAULT_PERIOD), namespace)
    except InputError as error:
        return {"error": error.cause, "line_number": error.line}
    except (InvalidPeriod, OutOfScope, SimulationRefused) as error:
        return {"error": str(error)}
    url = build_url("replay", str(replay.id))
    return HttpResponseClientRedirect(url) if "HX-Request" in request.headers else redirect(url)

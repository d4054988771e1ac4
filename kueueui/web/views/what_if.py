"""The page on which an admin tries another setup for a ClusterQueue, and the page of a replay. Neither writes to it."""

from typing import Any

from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_http_methods

from kueueui.accounts.permissions import get_scope
from kueueui.simulation.replay.tables import build_replay_table
from kueueui.verdicts.queries.queues import find_cluster_queue
from kueueui.verdicts.replays import find_replay
from kueueui.verdicts.scope import Scope
from kueueui.web.queue_editor import QueueEditorForm
from kueueui.web.replay_form import build_replay_context, start_replay
from kueueui.web.views.check import build_result_context


def _get_admin_scope(request: HttpRequest) -> Scope:
    if not (scope := get_scope(request)).is_cluster_wide:
        raise PermissionDenied
    return scope


@require_http_methods(["GET", "HEAD", "POST"])
def show_queue_editor(request: HttpRequest, name: str) -> HttpResponse:
    scope = _get_admin_scope(request)
    if not (reader := find_cluster_queue(scope, name)):
        raise Http404
    queue = reader.visible_queues[name].queue
    form = QueueEditorForm(queue, request.POST if request.method == "POST" else None)
    context: dict[str, Any] = {
        "queue": queue,
        "form": form,
        **build_replay_context(request),
        "is_fair_sharing": reader.shared_state.cluster.fair_sharing,
    }
    if form.is_valid():
        context["manifest"] = manifest = form.build_yaml()
        if context["is_replay"]:
            result = start_replay(request, scope, manifest, "default")
        else:
            result = build_result_context(manifest, scope, "default")
        if isinstance(result, HttpResponse):
            return result
        context |= result | {"line_number": None}  # the user did not write the manifest
    return render(request, "what_if/editor.html", context)


def show_replay(request: HttpRequest, replay_id: int) -> HttpResponse:
    if not (replay := find_replay(_get_admin_scope(request), replay_id)):
        raise Http404
    context = {"replay": replay, "table": build_replay_table(replay.result) if replay.result else None}
    return render(request, "what_if/replay.html" + ("#status" if "HX-Request" in request.headers else ""), context)

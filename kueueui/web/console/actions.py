"""The action page: GET shows the form and its preview, and POST submits the action."""

import secrets
from typing import Any

import msgspec
from django.conf import settings
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_http_methods

from kueueui.accounts.permissions import get_scope
from kueueui.actions.action_request import ACTIONS, build_kubectl_commands
from kueueui.actions.exceptions import ActionError, Forbidden, NotFound, StalePlan
from kueueui.actions.preview import Preview, build_preview
from kueueui.actions.requester import get_requester
from kueueui.actions.submission import find_submitted_run, submit_action
from kueueui.web.console.forms import ActionForm
from kueueui.web.url_builders import build_query_string

ADJACENT_CLASS_COUNT = 4  # existing priority classes shown on each side of a new one


@require_http_methods(["GET", "HEAD", "POST"])
def show_action(request: HttpRequest, name: str) -> HttpResponse:
    if name not in ACTIONS:
        raise Http404
    is_post = request.method == "POST"
    requester, scope = get_requester(request), get_scope(request)
    form = ActionForm(ACTIONS[name], (request.POST if is_post else request.GET).dict(), scope)
    query_string = build_query_string(form.values)
    # Apply only the values that were last previewed. For any others, redirect to their preview.
    if is_post and ("apply" not in request.POST or request.POST.get("previewed") != query_string):
        return redirect(request.path + query_string + ("#changed" if "apply" in request.POST else ""))
    context: dict[str, Any] = {
        "form": form,
        "name": name,
        "title": form.action.title,
        "description": form.action.__doc__,
        "actions_enabled": settings.KUEUEUI_ACTIONS,
    }
    status, key, is_submitting = 200, request.POST.get("key", ""), False
    try:
        earlier_run = find_submitted_run(requester.actor, key) if key else None
        if is_submitting := is_post and not earlier_run:
            try:
                run = submit_action(requester, scope, form.build_request(request.POST.get("plan", "")), key)
                return redirect("console-run", run.id)
            except StalePlan as error:
                context["stale_plan_error"], status = error, error.status
        context["earlier_run"] = earlier_run
        if form.is_complete:
            preview = build_preview(requester, scope, form.build_request())
            needs_write = any(change.writes for change in preview.changes if change.action == name)
            if earlier_run and (not needs_write or earlier_run.entries.filter(due_at__isnull=False).exists()):
                return redirect(reverse("console-run", args=[earlier_run.id], fragment="repeated"))
            context |= _build_preview_context(preview)
            context |= {"previewed_query": query_string, "idempotency_key": secrets.token_hex(8)}
    except ActionError as error:
        context |= {"error": error, "is_submitting": is_submitting, "command": error.command}
        if isinstance(error, Forbidden):
            context["admin_command"] = build_kubectl_commands(scope, form.build_request().build_tasks(scope))
        # A preview that predicts an error has succeeded, and htmx is configured not to swap in error responses.
        if is_post or (isinstance(error, Forbidden | NotFound) and "HX-Request" not in request.headers):
            status = error.status
    return render(request, "console/action.html", context, status=status)


def _format_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def _build_preview_context(preview: Preview) -> dict[str, Any]:
    new_index = next((index for index, priority_class in enumerate(preview.classes) if priority_class.new), 0)
    first_index = max(0, new_index - ADJACENT_CLASS_COUNT)
    return {
        "preview": preview,
        "changes": [
            (change, [(write.subresource, _format_json(write.body)) for write in change.writes])
            for change in preview.changes
        ],
        "skipped_changes": [change for change in preview.changes if change.refusal],
        "adjacent_classes": preview.classes[first_index : new_index + ADJACENT_CLASS_COUNT + 1],
    }

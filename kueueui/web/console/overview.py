"""The console's index page: available actions, recent audit entries, findings and priority classes."""

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from kueueui.accounts.permissions import get_actor, get_scope
from kueueui.actions import audit
from kueueui.actions.action_request import ACTIONS
from kueueui.verdicts.queries.priority_classes import list_class_usage
from kueueui.verdicts.queries.verdicts import list_visible_findings
from kueueui.web.console.audit import get_audit_version
from kueueui.web.polling import enable_polling

MAX_RECENT_ENTRIES = 5


@enable_polling(interval=5, get_version=get_audit_version)
def show_overview(request: HttpRequest) -> HttpResponse:
    scope = get_scope(request)
    entries = audit.select_entries(scope, get_actor(request), {}).filter(depends_on=None).order_by("-id")
    context = {
        "actions": [(action.slug, action.title, action.__doc__) for action in ACTIONS.values()],
        "actions_enabled": settings.KUEUEUI_ACTIONS,
        "entries": [audit.serialize_entry(entry) for entry in entries[:MAX_RECENT_ENTRIES]],
        "findings": list_visible_findings(scope),
        "classes": list_class_usage(scope),
        "scope": scope,
    }
    return render(request, "console/overview.html", context)

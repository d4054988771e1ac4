"""The audit log page, newest entry first."""

from typing import Any

from django.db.models import Max
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from kueueui.accounts.permissions import get_actor, get_scope
from kueueui.actions import audit
from kueueui.actions.models import AuditEntry
from kueueui.verdicts.queries.filters import InvalidFilter
from kueueui.web.polling import enable_polling

PAGE_SIZE = 50
_MAX_CURSOR_DIGITS = 18  # a longer id could overflow a 64-bit column


def get_audit_version(request: HttpRequest) -> object:
    """Return a value that changes when an audit entry is added or sent."""
    unsent_entries = AuditEntry.objects.filter(due_at__isnull=False)
    return AuditEntry.objects.aggregate(Max("id")), unsent_entries.count()


@enable_polling(get_version=get_audit_version)
def list_audit_entries(request: HttpRequest) -> HttpResponse:
    scope, cursor = get_scope(request), request.GET.get("before", "")
    filters = {name: value for name, value in request.GET.dict().items() if value and name != "before"}
    context: dict[str, Any] = {
        "filters": filters,
        "choices": {name: definition.choices for name, definition in audit.FILTERS.items()},
    }
    try:
        rows = audit.select_entries(scope, get_actor(request), {name: [value] for name, value in filters.items()})
    except InvalidFilter as error:
        return render(request, "console/audit.html", context | {"error": error}, status=400)
    has_cursor = cursor.isascii() and cursor.isdecimal() and len(cursor) <= _MAX_CURSOR_DIGITS
    if has_cursor:
        rows = rows.filter(id__lt=int(cursor))
    # The extra row shows whether there is a next page.
    entries = [audit.serialize_entry(row) for row in rows.order_by("-id")[: PAGE_SIZE + 1]]
    context |= {"entries": entries[:PAGE_SIZE], "has_cursor": has_cursor, "scope": scope}
    if len(entries) > PAGE_SIZE:
        context["next_page_parameters"] = filters | {"before": str(entries[PAGE_SIZE - 1].id)}
    return render(request, "console/audit.html", context)

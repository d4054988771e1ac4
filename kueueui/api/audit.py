"""Endpoints that list and export the audit log."""

from operator import attrgetter

from django.db.models import QuerySet
from django.http import HttpRequest, StreamingHttpResponse

from kueueui.accounts.permissions import get_actor, get_scope
from kueueui.actions import audit
from kueueui.actions.audit import Audited
from kueueui.actions.models import AuditEntry
from kueueui.api.downloads import CSV, NDJSON, Format, stream_download
from kueueui.api.pagination import DEFAULT_PAGE_SIZE, Cursor, Page, PageSize, build_page, iter_batches
from kueueui.api.router import ApiRouter, get_filter_parameters

router = ApiRouter(tags=["Actions"])


def _select_entries(request: HttpRequest) -> QuerySet[AuditEntry]:
    return audit.select_entries(get_scope(request), get_actor(request), get_filter_parameters(request, audit.FILTERS))


@router.register_endpoint("GET", "/audit", Page[Audited], filters=audit.FILTERS)
def list_audit(request: HttpRequest, cursor: Cursor = "", page_size: PageSize = DEFAULT_PAGE_SIZE) -> Page[Audited]:
    """List the audit log

    Newest first, with an entry for each object that was acted on and each request that was refused.
    """
    return build_page(
        request,
        _select_entries(request),
        lambda rows: map(audit.serialize_entry, rows),
        cursor,
        page_size,
        newest_first=True,
    )


@router.register_endpoint("GET", "/audit/export", {CSV: str, NDJSON: str}, filters=audit.FILTERS)
def export_audit(request: HttpRequest, format: Format = "csv") -> StreamingHttpResponse:
    """Export the audit log

    Oldest first.
    """
    batches = ([audit.serialize_entry(row) for row in rows] for rows in iter_batches(_select_entries(request)))
    return stream_download("audit", format, batches, {name: attrgetter(name) for name in Audited.__struct_fields__})

"""Endpoints for triage groups and configuration findings."""

from functools import partial
from typing import Annotated

import msgspec
from django.http import HttpRequest

from kueueui.accounts.permissions import get_scope
from kueueui.api.pagination import DEFAULT_PAGE_SIZE, Cursor, Page, PageSize, build_keyset_page, decode_cursor
from kueueui.api.router import ApiRouter
from kueueui.mirror import status
from kueueui.records.verdict import Finding
from kueueui.verdicts.queries import triage
from kueueui.verdicts.queries.triage import Group
from kueueui.verdicts.queries.verdicts import VerdictReader, list_visible_findings

router = ApiRouter(tags=["Cluster"])

# A group's rank depends on the time, so a cursor has the time of the first page before the rank.
_TriageKey = tuple[Annotated[float, msgspec.Meta(ge=0, le=2**40)], bool, float, float, int, int]


@router.register_endpoint("GET", "/triage", Page[Group])
def list_triage_groups(
    request: HttpRequest, cursor: Cursor = "", page_size: PageSize = DEFAULT_PAGE_SIZE
) -> Page[Group]:
    """List pending jobs by root cause

    Blocked groups come first, then those with the most GPU- and CPU-hours waiting. A group's `filters` select its jobs.
    """
    reader, last_key = VerdictReader(get_scope(request)), decode_cursor(cursor, _TriageKey)
    # The time is rounded to the minute, so that the GPU- and CPU-hours, and thus the ETag, are stable between polls.
    now = last_key[0] if last_key else status.get_current_time() // 60 * 60
    return build_keyset_page(
        request,
        triage.aggregate_groups(reader.scope, now),
        partial(triage.build_groups, reader),
        lambda totals: (now, totals.state != "blocked", *totals.rank),
        last_key,
        page_size,
    )


@router.register_endpoint("GET", "/findings", Page[Finding])
def list_findings(request: HttpRequest) -> Page[Finding]:
    """List faults in the cluster's setup

    They are found whether or not a job is blocked by them.
    """
    return Page(list_visible_findings(get_scope(request)))

"""Endpoints for the usage report and the long holders."""

from operator import attrgetter
from typing import Annotated, Literal

from django.http import HttpRequest, StreamingHttpResponse
from ninja.params.functions import Query

from kueueui.accounts.permissions import get_scope, get_scope_for_namespace
from kueueui.api.downloads import CSV, stream_download
from kueueui.api.openapi import JSON
from kueueui.api.pagination import Page
from kueueui.api.parameters import From, To
from kueueui.api.router import ApiRouter
from kueueui.mirror import status
from kueueui.records.usage import USAGE_KEYS, IdleRow, UsageReport, UsageRow
from kueueui.time_ranges import parse_time_range
from kueueui.verdicts.queries.long_holders import LongHolder, list_long_holders
from kueueui.verdicts.queries.usage import UsageQuery, UsageReader, parse_keys
from kueueui.verdicts.scope import Scope

router = ApiRouter(tags=["Usage"])

By = Annotated[list[str], Query(description=f"Any of {', '.join(USAGE_KEYS)}. The default is namespace.")]
Table = Annotated[Literal["usage", "idle"], Query(description="The list that a CSV file contains.")]


def _get_scope(request: HttpRequest, namespace: str) -> Scope:
    return get_scope_for_namespace(request, namespace) if namespace else get_scope(request)


@router.register_endpoint("GET", "/usage", {JSON: UsageReport, CSV: str})
def get_usage(
    request: HttpRequest,
    from_: From = "",
    to: To = "",
    by: By = [],  # noqa: B006 - django-ninja copies it
    namespace: str = "",
    queue: str = "",
    format: Literal["json", "csv"] = "json",
    table: Table = "usage",
) -> UsageReport | StreamingHttpResponse:
    """Get usage

    The hours of quota that the caller's namespaces held, with their waits and each queue's idle quota. The default
    range is all that is stored.
    """
    mirror = status.get_current_status()
    query = UsageQuery(parse_keys(by), *parse_time_range(from_, to, mirror.now), namespace, queue)
    report = UsageReader(_get_scope(request, namespace), mirror, query).build_report()
    if format == "json":
        return report
    if table == "idle":
        return stream_download(
            "idle-quota", "csv", [report.idle], {name: attrgetter(name) for name in IdleRow.__struct_fields__}
        )
    columns = [*report.by, *(name for name in UsageRow.__struct_fields__ if name not in USAGE_KEYS)]
    return stream_download("usage", "csv", [report.results], {name: attrgetter(name) for name in columns})


@router.register_endpoint("GET", "/usage/long-holders", Page[LongHolder])
def get_long_holders(request: HttpRequest, namespace: str = "", queue: str = "") -> Page[LongHolder]:
    """List long holders

    Services, jobs that have run for over a week, and jobs that hold quota without running pods. Largest first.
    """
    return Page(list_long_holders(_get_scope(request, namespace), status.get_current_time(), namespace, queue))

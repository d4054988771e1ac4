"""The usage page."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from kueueui.formatting import format_hours_unit, is_gpu
from kueueui.records.base import Timestamp
from kueueui.records.usage import USAGE_KEYS, UsageReport, UsageRow
from kueueui.time_ranges import DAY, InvalidTime, get_day_start, get_month_start, parse_time_range
from kueueui.verdicts.queries.filters import InvalidFilter
from kueueui.verdicts.queries.long_holders import list_long_holders
from kueueui.verdicts.queries.usage import UsageQuery, UsageReader, parse_keys
from kueueui.verdicts.queries.usage_rows import build_idle_rows
from kueueui.web.charts import Chart, build_hours_chart
from kueueui.web.polling import get_mirror_status, get_request_scope
from kueueui.web.url_builders import build_query_string, build_url

PAGE_SIZE = 15
MAX_LISTED_COUNT = 10  # of idle quotas, causes and long holders
MAX_DAILY_CHART_DAYS = 93
_KEY_TITLES = {"queue": "ClusterQueue", "priority_class": "Priority class"}
_HOLDER_REASONS = {
    "no-running-pods": "Its pods are not running",
    "no-job": "A Workload without a job",
    "service": "A service, which never ends",
    "over-a-week": "Running for over a week",
}


class RangeTab(NamedTuple):
    title: str
    start: str
    end: str = ""


class TableRow(NamedTuple):
    keys: list[tuple[str, str]]  # each value, with the query that narrows the page to it
    usage: UsageRow
    wait_hours: float
    first_cause: str


def show_usage(request: HttpRequest) -> HttpResponse:
    parameters, mirror = request.GET, get_mirror_status(request)
    namespace, queue = (parameters.get(name, "").replace("\0", "") for name in ("namespace", "queue"))
    scope = get_request_scope(request, namespace)
    context: dict[str, Any] = {
        "range_tabs": _list_range_tabs(mirror.now),
        "key_choices": [(key, _get_key_title(key)) for key in USAGE_KEYS],
        "filters": {name: value for name, value in (("namespace", namespace), ("queue", queue)) if value},
        "is_cluster_wide": scope.is_cluster_wide,
        "selected_keys": [],
    }
    try:
        bounds = parse_time_range(parameters.get("from", ""), parameters.get("to", ""), mirror.now)
        query = UsageQuery(parse_keys(parameters.getlist("by")), *bounds, namespace, queue)
        reader = UsageReader(scope, mirror, query)
        sums = reader.sum_usage()
    except (InvalidFilter, InvalidTime) as error:
        return render(request, "usage.html", context | {"error": str(error)}, status=400)
    report, overall = sums.report, reader.merge_groups(sums)
    resources = sorted(overall.resources, key=_get_resource_order)
    resource = parameters.get("resource", "")
    if resource not in resources:
        resource = next(iter(resources), "")
    total = overall.build_row("", resource) if overall.keys else None
    is_by_date = not {"day", "month"}.isdisjoint(query.by)
    group_keys = [
        (groups, key)
        for groups in sums.groups_by_date
        for key in (groups.keys if is_by_date else groups.sort_keys_by_hours(resource))
    ]
    page = Paginator(group_keys, PAGE_SIZE).get_page(parameters.get("page"))
    idle_rows = sorted(build_idle_rows(sums.idle, resource), key=lambda row: -row.idle_hours)
    holders = list_long_holders(scope, mirror.now, namespace, queue)
    api_parameters = {name: value for name in ("from", "to") if (value := parameters.get(name))} | context["filters"]
    context |= {
        "report": report,
        "total": total,
        "resources": resources,
        "resource": resource,
        "unit": format_hours_unit(resource),
        "selected_keys": query.by,
        "key_titles": list(map(_get_key_title, query.by)),
        "group_names": [_KEY_TITLES[key] if key == "queue" else key.replace("_", " ") for key in query.by],
        "chart": total and resource and _build_chart(reader, report, resource),
        "page": page,
        "rows": [_build_table_row(request, groups.build_row(key, resource), query.by) for groups, key in page],
        "max_hours": max((groups.get_max_hours(resource) for groups in sums.groups_by_date), default=0),
        "causes": list(total.wait_hours_by_cause.items())[:MAX_LISTED_COUNT] if total else [],
        "wait_hours": sum(total.wait_hours_by_cause.values()) if total else 0,
        "idle_rows": idle_rows[:MAX_LISTED_COUNT],
        "idle_count": len(idle_rows),
        "holders": [(holder, _HOLDER_REASONS[holder.reason]) for holder in holders[:MAX_LISTED_COUNT]],
        "holder_count": len(holders),
        "is_partly_unrecorded": bool(report.recorded_since and report.recorded_since > report.start),
        "csv_url": build_url("api:get_usage")
        + build_query_string(api_parameters | {"by": ",".join(query.by), "format": "csv"}),
        "holders_url": build_url("api:get_long_holders") + build_query_string(context["filters"]),
    }
    return render(request, "usage.html", context)


def _get_key_title(key: str) -> str:
    return _KEY_TITLES.get(key, key.title())


def _get_resource_order(resource: str) -> tuple[bool, bool, str]:
    return not is_gpu(resource), resource != "cpu", resource


def _format_date(timestamp: Timestamp) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%F}"


def _list_range_tabs(now: Timestamp) -> list[RangeTab]:
    this_month = _format_date(get_month_start(now))
    return [
        RangeTab("7 days", _format_date(now - 6 * DAY)),
        RangeTab("This month", this_month),
        RangeTab("Last month", _format_date(get_month_start(now, -1)), this_month),
        RangeTab("All", ""),
    ]


def _build_table_row(request: HttpRequest, row: UsageRow, keys: Sequence[str]) -> TableRow:
    cells = []
    for key in keys:
        value = getattr(row, key) or ""
        query = request.GET.copy()
        query.pop("page", None)
        query[key], query["by"] = value, "owner" if key == "namespace" else "namespace"
        cells.append((value, f"?{query.urlencode()}" if value and key in ("namespace", "queue") else ""))
    return TableRow(cells, row, sum(row.wait_hours_by_cause.values()), next(iter(row.wait_hours_by_cause), ""))


def _build_chart(reader: UsageReader, report: UsageReport, resource: str) -> Chart:
    """Chart the hours of `resource` by day, or by month if there are too many days."""
    start, end = report.start.timestamp(), report.end.timestamp()
    key = "day" if end - start <= MAX_DAILY_CHART_DAYS * DAY else "month"
    try:
        groups_by_date = reader.sum_hours_by_date(key)
    except InvalidFilter:
        key, groups_by_date = "month", reader.sum_hours_by_date("month")
    boundaries = [get_day_start(start) if key == "day" else get_month_start(start)]
    while boundaries[-1] < end or len(boundaries) < 2:
        boundaries.append(boundaries[-1] + DAY if key == "day" else get_month_start(boundaries[-1], 1))
    rows_by_date = {
        date: groups.build_row("", resource) for date, groups in groups_by_date.items() if resource in groups.resources
    }
    dates = (_format_date(boundary)[: None if key == "day" else len("YYYY-MM")] for boundary in boundaries[:-1])
    return build_hours_chart(resource, key, boundaries, [rows_by_date.get(date) for date in dates])

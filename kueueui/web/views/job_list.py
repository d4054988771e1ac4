"""The job list page."""

from collections import Counter
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from django.core.paginator import Paginator
from django.db import connection
from django.db.models import Count, F, Q, StringAgg, Value
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from kueueui.accounts.permissions import get_scope
from kueueui.records.base import Timestamp
from kueueui.verdicts.queries.filters import FILTERS, STATES, InvalidFilter, build_conditions, prefetch_jobs, sort_jobs
from kueueui.verdicts.queries.job_groups import count_job_groups, load_job_groups
from kueueui.verdicts.queries.jobs import JobQuerySet, load_job_rows
from kueueui.verdicts.queries.verdicts import VerdictReader
from kueueui.verdicts.scope import Scope
from kueueui.web.job_filters import build_filter_controls
from kueueui.web.job_rows import build_group_row, build_job_row
from kueueui.web.polling import enable_polling, get_mirror_status
from kueueui.web.url_builders import build_query_string, build_url

PAGE_SIZE = 50
DEFAULT_SORT = "state"


class Column(NamedTuple):
    title: str
    initial_sort: str  # the sort that the first click on the heading selects
    css_classes: str = ""


class ColumnHeading(NamedTuple):
    title: str
    href: str
    css_classes: str
    aria_sort: str = ""


class _TableOptions(NamedTuple):
    sort: str
    page_number: str
    is_grouped: bool  # each sweep is one row
    now: Timestamp


_COLUMNS = (
    Column("Job", "name"),
    Column("State", "state"),
    Column("Why", "cause", "wide-only"),
    Column("Queue", "queue", "wide-only"),
    Column("Size", "-gpus", "wide-only"),
    Column("Priority", "-priority", "number wide-only"),
    Column("Age", "-created", "number"),
)


@enable_polling()
def list_jobs(request: HttpRequest) -> HttpResponse:
    scope = get_scope(request)
    query = {name: joined for name, values in request.GET.lists() if (joined := ",".join(filter(str.strip, values)))}
    filters = {name: value for name, value in query.items() if name in FILTERS}
    # Links from mail and chat carry tracking parameters, so an unknown parameter is not an error.
    parameters = {name: value for name, value in query.items() if name in (*FILTERS, "sort", "page", "group")}
    sort, page_number = parameters.get("sort", DEFAULT_SORT), parameters.get("page", "1")

    is_grouped = parameters.get("group") == "sweep"

    def build_link(**overrides: str) -> str:
        """Return the current URL with `overrides` applied and the page number reset. "" removes a parameter."""
        merged = parameters | {"page": ""} | overrides
        return build_url("jobs") + build_query_string({name: value for name, value in merged.items() if value})

    mirror = get_mirror_status(request)
    try:
        context = _build_table_context(
            scope, filters, _TableOptions(sort, page_number, is_grouped, mirror.now), build_link
        )
    except InvalidFilter as error:
        context = {"error": str(error), "kinds": (), "rows": ()}
    canonical_kinds = {watch.kind.lower(): watch.kind for watch in mirror.kinds}
    kind_labels = {kind: canonical_kinds.get(kind, kind) for kind in context["kinds"]}
    primary_controls, secondary_controls = build_filter_controls(scope, filters, kind_labels)
    handled_names = {"q", "page", *(control.name for control in primary_controls + secondary_controls)}
    context |= {
        "scope": scope,
        "is_grouped": is_grouped,
        "grouping_url": build_link(group="" if is_grouped else "sweep"),
        "filters": filters,
        "ignored_parameters": [name for name in query if name not in parameters],
        "primary_controls": primary_controls,
        "secondary_controls": secondary_controls,
        "secondary_filter_count": sum(bool(control.value) for control in secondary_controls),
        # Parameters that have no control are preserved in hidden inputs.
        "hidden_parameters": [
            (name, value, build_link(**{name: ""})) for name, value in parameters.items() if name not in handled_names
        ],
        "export_urls": {
            file_format: build_url("api:export_jobs")
            + build_query_string(filters | {"sort": sort, "format": file_format})
            for file_format in ("csv", "ndjson")
        },
    }
    return render(request, "jobs/list.html", context, status=400 if "error" in context else 200)


def _build_table_context(
    scope: Scope, filters: dict[str, str], options: _TableOptions, build_link: Callable[..., str]
) -> dict[str, Any]:
    sort, page_number, is_grouped, now = options
    lookups = {name: [value] for name, value in filters.items()}
    facet_lookups: dict[str, list[str]] = {name: lookups.pop(name) for name in ("state", "kind") if name in lookups}
    facet_conditions = build_conditions(FILTERS, facet_lookups)
    facet_jobs = prefetch_jobs(scope, lookups)
    jobs = facet_jobs.filter(*facet_conditions.values())
    selected_states, selected_kinds = _split_values(filters.get("state", "")), _split_values(filters.get("kind", ""))
    counts_by_state, kinds = _load_facets(facet_jobs, selected_kinds)
    listed_counts = {state: counts_by_state[state] for state in STATES if state in (selected_states or STATES)}
    total = count_job_groups(jobs) if is_grouped else sum(listed_counts.values())
    page = Paginator(range(total), PAGE_SIZE).get_page(page_number)
    indexes = range(total)[(page.number - 1) * PAGE_SIZE :][:PAGE_SIZE]
    page_count = page.paginator.num_pages
    link_targets = {"First": 1, "Previous": page.number - 1, "Next": page.number + 1, "Last": page_count}
    tabs = [("All", counts_by_state.total(), build_link(state=""), not selected_states)]
    for state in STATES:
        tabs.append((state.title(), counts_by_state[state], build_link(state=state), state in selected_states))
    reader = VerdictReader(scope, is_brief=True)
    if is_grouped:
        rows = [build_group_row(group, now) for group in load_job_groups(reader, jobs, sort, indexes)]
    else:
        job_rows = load_job_rows(scope, _list_page_ids(jobs, sort, indexes, listed_counts))
        rows = [build_job_row(job, now) for job in reader.render_jobs(job_rows)]
    return {
        "rows": rows,
        "page": page,
        "page_links": [
            (label, build_link(page=str(number)) if 1 <= number <= page_count and number != page.number else "")
            for label, number in link_targets.items()
        ],
        "kinds": kinds,
        "tabs": tabs,
        "headings": [_build_heading(column, sort, build_link) for column in _COLUMNS],
    }


def _load_facets(jobs: JobQuerySet, selected_kinds: set[str]) -> tuple[Counter[str], set[str]]:
    """Return the counts by state of the `jobs` that have one of `selected_kinds`, if any, and the kinds of all `jobs`.

    The state tabs and the kind options ignore their own filters, so `jobs` must have neither.
    """
    counts_by_state, kinds = Counter[str](), set[str]()
    # SQLite would sort the jobs to group them by kind, and PostgreSQL would sort them for a DISTINCT aggregate.
    kinds_column = StringAgg("kind", Value(","), distinct=True) if connection.vendor == "sqlite" else F("kind")
    count_column = Count("id", filter=Q(kind__in=selected_kinds) if selected_kinds else None)
    for state, joined_kinds, job_count in jobs.values_list("state").annotate(
        kinds=kinds_column, job_count=count_column
    ):
        counts_by_state[state] += job_count
        kinds.update(joined_kinds.split(","))
    return counts_by_state, kinds


def _split_values(comma_separated: str) -> set[str]:
    return {value.strip().lower() for value in comma_separated.split(",")} - {""}


def _reverse_sort(sort: str) -> str:
    return sort[1:] if sort.startswith("-") else f"-{sort}"


def _list_page_ids(jobs: JobQuerySet, sort: str, indexes: range, counts_by_state: dict[str, int]) -> list[int]:
    """List the ids at `indexes` of the sorted `jobs`. `counts_by_state` counts `jobs`, in the order of STATES."""
    start, stop, total = indexes.start, indexes.stop, sum(counts_by_state.values())
    sorted_ids = sort_jobs(jobs, sort).values_list("id", flat=True)
    if sort.removeprefix("-") == "state":  # only the states on the page need sorting
        states = [*counts_by_state][:: -1 if sort.startswith("-") else 1]
        bounds = pairwise(accumulate((counts_by_state[state] for state in states), initial=0))
        page_bounds = {
            state: (lower, upper)
            for state, (lower, upper) in zip(states, bounds, strict=True)
            if lower < stop and start < upper
        }
        skipped_count = min((lower for lower, _ in page_bounds.values()), default=0)
        start, stop, total = (
            start - skipped_count,
            stop - skipped_count,
            sum(map(counts_by_state.__getitem__, page_bounds)),
        )
        sorted_ids = sorted_ids.filter(state__in=page_bounds)
    if start > total / 2:  # a smaller OFFSET keeps fewer rows sorted
        return list(sorted_ids.reverse()[total - stop : total - start])[::-1]
    return list(sorted_ids[start:stop])


def _build_heading(column: Column, sort: str, build_link: Callable[..., str]) -> ColumnHeading:
    if sort not in (column.initial_sort, _reverse_sort(column.initial_sort)):
        return ColumnHeading(column.title, build_link(sort=column.initial_sort), column.css_classes)
    # Ascending creation time is descending age.
    is_descending = sort.startswith("-") != (column.title == "Age")
    aria_sort = "descending" if is_descending else "ascending"
    return ColumnHeading(column.title, build_link(sort=_reverse_sort(sort)), column.css_classes, aria_sort)

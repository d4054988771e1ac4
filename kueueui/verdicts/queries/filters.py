"""The filters and sort orders of the job list, shared by the page, the REST API and the export."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import and_, or_
from typing import Any, get_args

from django.db.models import Case, F, Q, QuerySet, TextField, Value, When
from django.db.models.functions import Concat, StrIndex
from django.db.models.lookups import GreaterThan

from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.diagnosis.rules.priority import POD_PRIORITY_CLASS_KIND, WORKLOAD_PRIORITY_CLASS_KIND
from kueueui.diagnosis.selector_parser import parse_selector
from kueueui.formatting import parse_duration
from kueueui.mirror import status
from kueueui.records.base import Requirement
from kueueui.records.verdict import Ref, State, Who
from kueueui.verdicts.models import Job
from kueueui.verdicts.queries.job_references import parse_job_reference
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.store.serialization import join_culprits

STATES: tuple[str, ...] = get_args(State.__value__)
MAX_FILTER_VALUES = 100
MAX_VALUE_LENGTH = 1000
_MAX_PREFETCHED_IDS = 1000


class InvalidFilter(ValueError):
    """A filter or sort parameter is invalid. The message is shown to the user."""


def _match_substring(column: str, text: str) -> Q:
    # SQLite's LIKE is case-insensitive, but label values are case-sensitive.
    return Q(GreaterThan(StrIndex(column, Value(text)), 0))


def _match_requirement(requirement: Requirement) -> Q:
    substrings = [f"\n{requirement.key}={value}\n" for value in requirement.values] or [f"\n{requirement.key}="]
    has_label = reduce(or_, (_match_substring("labels", text) for text in substrings))
    return has_label if requirement.operator in ("In", "Exists") else ~has_label


def _match_label_selector(selector: str) -> Q:
    try:
        return Q(*map(_match_requirement, parse_selector(selector)))
    except ValueError as error:
        raise InvalidFilter(str(error)) from None


def _parse_age_cutoff(age: str) -> float:
    """Return the timestamp that is `age`, such as "15m", before the current time."""
    if (seconds := parse_duration(age)) is None:
        raise InvalidFilter(f'"{age}" is not an age; write it as 90s, 15m, 2h, 3d or 1w.')
    return status.get_current_time() - seconds


def _match_search_text(text: str) -> Q:
    reference = parse_job_reference(text)
    by_name = _match_substring("name", reference.name) & reference.match_object()
    by_workload = _match_substring("workload", reference.name) & reference.match_workload()
    return by_name | by_workload | Q(namespace=text.lower())


def _match_priority_class(kind: str, name: str) -> Q:
    # A Workload that does not record the kind of its class has a pod PriorityClass.
    stored_kinds = [kind, ""] if kind == POD_PRIORITY_CLASS_KIND else [kind]
    sets_priority = Q(priority_class=name, priority_class_kind__in=stored_kinds)
    return sets_priority | _match_substring("other_classes", join_culprits([Ref(kind, None, name)]))


@dataclass(frozen=True)
class Filter:
    description: str  # published in the OpenAPI document
    build_condition: Callable[[str], Q]
    choices: tuple[str, ...] = ()
    match_all: bool = False  # combine several values with AND instead of OR


FILTERS: dict[str, Filter] = {
    "namespace": Filter("The job's namespace.", lambda value: Q(namespace=value)),
    "state": Filter("The verdict's state.", lambda value: Q(state=value), STATES),
    "cause": Filter(
        "The code of any of its causes.", lambda value: _match_substring("causes", f",{value},"), tuple(CAUSE_REGISTRY)
    ),
    "first_cause": Filter("The code of its first cause.", lambda value: Q(cause=value), tuple(CAUSE_REGISTRY)),
    "culprit": Filter(
        "The culprit of its first cause, as Kind/namespace/name, or none.",
        lambda value: Q(culprit="" if value == "none" else value),
    ),
    "who": Filter("Who must act first.", lambda value: Q(who=value), get_args(Who.__value__)),
    "queue": Filter("Its LocalQueue or ClusterQueue.", lambda value: Q(local_queue=value) | Q(cluster_queue=value)),
    "local_queue": Filter("Its LocalQueue.", lambda value: Q(local_queue=value)),
    "cluster_queue": Filter("Its ClusterQueue.", lambda value: Q(cluster_queue=value)),
    "owner": Filter(
        "Its owner, in any letter case, or none.", lambda value: Q(owner="" if value == "none" else value.lower())
    ),
    "sweep": Filter("The name of its sweep.", lambda value: Q(sweep=value)),
    "cluster": Filter(
        "The MultiKueue worker that has taken it, or none.",
        lambda value: Q(cluster=None if value == "none" else value),
    ),
    "kind": Filter("Its kind, in any letter case.", lambda value: Q(kind=value.lower())),
    "priority_class": Filter("Its priority class, of either kind.", lambda value: Q(priority_class=value)),
    "workload_priority_class": Filter(
        "A WorkloadPriorityClass that it names.", partial(_match_priority_class, WORKLOAD_PRIORITY_CLASS_KIND)
    ),
    "pod_priority_class": Filter(
        "A PriorityClass that its pods name, even if another class sets its priority.",
        partial(_match_priority_class, POD_PRIORITY_CLASS_KIND),
    ),
    "label": Filter("A label selector, as kubectl takes it.", _match_label_selector, match_all=True),
    "older_than": Filter("Its minimum age, such as 2h.", lambda value: Q(created_at__lte=_parse_age_cutoff(value))),
    "newer_than": Filter("Its maximum age, such as 3d.", lambda value: Q(created_at__gte=_parse_age_cutoff(value))),
    "q": Filter(
        "Part of its own or its Workload's name, optionally after namespace/ or kind/; or its whole namespace.",
        _match_search_text,
        match_all=True,
    ),
    "deleted": Filter(
        "Whether to include deleted jobs; by default they are excluded.",
        lambda value: ~Q(state="") if value == "include" else Q(deleted_at__isnull=value != "only"),
        ("exclude", "include", "only"),
    ),
}

STATE_RANK = Case(*(When(state=state, then=rank) for rank, state in enumerate(STATES)))
# The list shows titles, which sort differently from codes. The offset in this string is much faster than a long CASE.
_CODES_BY_TITLE = f",{','.join(sorted(CAUSE_REGISTRY, key=lambda code: CAUSE_REGISTRY[code].title.casefold()))},,"
_CAUSE_RANK = Case(
    # Most jobs have one of these codes, and skip the search.
    *(
        When(cause=code, then=_CODES_BY_TITLE.index(f",{code},") + 1)
        for code in ("quota-in-use", "behind-queue-head", "")
    ),
    default=StrIndex(Value(_CODES_BY_TITLE), Concat(Value(","), F("cause"), Value(","), output_field=TextField())),
)
_SORT_KEYS = {
    "state": (STATE_RANK, F("created_at")),
    "created": (F("created_at"),),
    "name": (F("name"), F("namespace")),
    "namespace": (F("namespace"), F("name")),
    "owner": (F("owner"), F("created_at")),
    "queue": (F("local_queue"), F("cluster_queue"), -F("priority"), F("created_at")),
    "cause": (_CAUSE_RANK, STATE_RANK, F("created_at")),
    "priority": (F("priority"),),
    "gpus": (F("gpus"), F("cpus")),
}
SORTS = tuple(_SORT_KEYS)


def select_jobs(scope: Scope, query: Mapping[str, Sequence[str]]) -> QuerySet[Job]:
    """Select the jobs in `scope` that match `query`. Deleted jobs are excluded unless `query` has "deleted".

    `query` maps filter names to values, like `dict(request.GET.lists())` without the pagination parameters. A value may
    be a comma-separated list. Raises InvalidFilter.
    """
    conditions = {"deleted": Q(deleted_at=None)} | build_conditions(FILTERS, query)
    return Job.objects.visible_to(scope).filter(*conditions.values())


def prefetch_jobs(scope: Scope, query: Mapping[str, Sequence[str]]) -> QuerySet[Job]:
    """Like `select_jobs`, for several queries on the result. If few jobs match a text search, only this one scans."""
    jobs = select_jobs(scope, query)
    if not query.keys() & {"label", "q"}:
        return jobs
    row_ids = list(jobs.values_list("id", flat=True)[: _MAX_PREFETCHED_IDS + 1])
    return jobs if len(row_ids) > _MAX_PREFETCHED_IDS else Job.objects.filter(id__in=row_ids)


def build_cause_filters(state: str, cause: str, culprit: str) -> dict[str, str]:
    """Return the filters that select the jobs with these values in the columns of those names."""
    return {"state": state, "first_cause": cause, "culprit": culprit or "none"}


def build_conditions(filters: Mapping[str, Filter], query: Mapping[str, Sequence[str]]) -> dict[str, Q]:
    """Validate `query` against `filters`, and build a condition for each filter that has a non-blank value."""
    conditions = {}
    for name, raw_values in query.items():
        if name not in filters:
            raise InvalidFilter(f'There is no filter "{name}". The filters are {", ".join(filters)}.')
        definition = filters[name]
        # The commas in a label selector belong to the selector's own syntax.
        parts = raw_values if name == "label" else [part for raw_value in raw_values for part in raw_value.split(",")]
        values = [value for part in parts if (value := part.strip())]
        value_count = sum(1 + value.count(",") for value in values)
        if value_count > MAX_FILTER_VALUES or any(len(value) > MAX_VALUE_LENGTH or "\0" in value for value in values):
            raise InvalidFilter(
                f'"{name}" takes at most {MAX_FILTER_VALUES} values of {MAX_VALUE_LENGTH} characters of text.'
            )
        for value in values:
            if definition.choices and value not in definition.choices:
                raise InvalidFilter(f'"{value}" is not a value of "{name}". It takes {", ".join(definition.choices)}.')
        if values:
            conditions[name] = reduce(and_ if definition.match_all else or_, map(definition.build_condition, values))
    return conditions


def sort_jobs(jobs: QuerySet[Job], sort: str) -> QuerySet[Job]:
    """Order `jobs` by `sort`, which is one of SORTS, with a leading "-" for descending order."""
    return jobs.order_by(*(key.desc() if sort.startswith("-") else key.asc() for key in get_sort_keys(sort)))


def get_sort_keys(sort: str) -> tuple[Any, ...]:
    """Return the expressions that `sort` orders by, regardless of its direction. Raises InvalidFilter."""
    if (keys := _SORT_KEYS.get(sort.removeprefix("-"))) is None:
        raise InvalidFilter(f'There is no order "{sort}". The orders are {", ".join(SORTS)}.')
    return (*keys, F("id"))

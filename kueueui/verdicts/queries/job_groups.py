"""Job lists in which each sweep is one entry."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from django.db.models import BigIntegerField, Case, Count, F, Max, Min, Q, When
from django.db.models.functions import Cast

from kueueui.records.base import Timestamp
from kueueui.verdicts.models import Job
from kueueui.verdicts.queries.filters import STATE_RANK, STATES, get_sort_keys
from kueueui.verdicts.queries.jobs import JobQuerySet, load_job_rows
from kueueui.verdicts.queries.verdicts import RenderedJob, VerdictReader
from kueueui.verdicts.scope import Scope

_ID_RANGE = 2**48  # a state's rank and a row id are packed into one integer, so that one MIN() selects the example


class JobGroup(NamedTuple):
    """The selected jobs of one sweep, or one job that is in no sweep."""

    example: RenderedJob  # the first job in the order of STATES
    created_at: Timestamp  # of the oldest job
    counts_by_state: dict[str, int]

    @property
    def job_count(self) -> int:
        return sum(self.counts_by_state.values())

    @property
    def summary(self) -> str:
        return " · ".join(f"{count:,} {state}" for state, count in self.counts_by_state.items() if count)


def select_own_jobs(scope: Scope, owner_names: Sequence[str]) -> JobQuerySet:
    """Select the existing jobs in `scope` whose owner is one of `owner_names`."""
    # The subquery makes SQLite use the index on `owner`, and not the one that starts with `deleted_at`.
    own_ids = Job.objects.filter(owner__in=owner_names).values("id")
    return Job.objects.visible_to(scope).filter(id__in=own_ids, deleted_at=None)


def _group_jobs(jobs: JobQuerySet) -> Any:
    return jobs.values(
        "namespace",
        "sweep",
        "owner",
        single_id=Case(When(sweep="", then=F("id")), default=0, output_field=BigIntegerField()),
    )


def count_job_groups(jobs: JobQuerySet) -> int:
    return int(_group_jobs(jobs).distinct().count())


def load_job_groups(
    reader: VerdictReader, jobs: JobQuerySet, sort: str, indexes: range, newest_first: bool = False
) -> list[JobGroup]:
    """Load the groups of `jobs` at `indexes`. A group sorts as its first job by each key of `sort`.

    With `newest_first`, the creation time replaces every key but the first. Raises InvalidFilter.
    """
    sort_keys = [(key, sort.startswith("-")) for key in get_sort_keys(sort)]
    if newest_first:
        sort_keys[1:] = [(F("created_at"), True), (F("id"), True)]
    aggregates, order = {}, []
    for index, (key, is_descending) in enumerate(sort_keys):
        # A group's age is that of its oldest job, in either direction.
        aggregates[f"key_{index}"] = Max(key) if is_descending and key != F("created_at") else Min(key)
        order.append(f"{'-' if is_descending else ''}key_{index}")
    groups = _group_jobs(jobs).annotate(
        **aggregates,
        example=Min(Cast(STATE_RANK, BigIntegerField()) * _ID_RANGE + F("id")),
        oldest=Min("created_at"),
        **{state: Count("id", filter=Q(state=state)) for state in STATES},
    )
    groups_by_id = {
        group["example"] % _ID_RANGE: group for group in groups.order_by(*order)[indexes.start : indexes.stop]
    }
    return [
        JobGroup(job, (group := groups_by_id[job.row.id])["oldest"], {state: group[state] for state in STATES})
        for job in reader.render_jobs(load_job_rows(reader.scope, list(groups_by_id)))
    ]

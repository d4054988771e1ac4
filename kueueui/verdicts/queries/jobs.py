"""Job rows, with the types and column codecs that callers need instead of importing the models or the store."""

from collections.abc import Sequence
from typing import Any

from django.db.models import QuerySet

from kueueui.polling import precompile_lookup
from kueueui.verdicts.models import Job
from kueueui.verdicts.models.jobs import IS_UNFINISHED
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.store.serialization import decode_diagnosis, format_culprit, join_culprits, parse_culprit

__all__ = [
    "JobQuerySet",
    "JobRow",
    "decode_diagnosis",
    "find_job_revision",
    "format_culprit",
    "join_culprits",
    "load_job_rows",
    "load_job_tuples",
    "parse_culprit",
    "select_job_rows",
    "select_unfinished_rows",
]

# A `type` alias works in annotations, but does not expose the model's unscoped manager.
type JobRow = Job
type JobQuerySet = QuerySet[Job]

_fetch_revisions = precompile_lookup(
    lambda namespace, name: Job.objects.filter(name=name, namespace=namespace).values_list("tenant", "revision")
)


def select_job_rows(scope: Scope) -> JobQuerySet:
    """Select all jobs in `scope`, including deleted ones."""
    return Job.objects.visible_to(scope)


def select_unfinished_rows(scope: Scope) -> JobQuerySet:
    """Select the unfinished jobs in `scope`, through the indexes `unfinished_by_queue` and `unfinished_by_tenant`."""
    return select_job_rows(scope).filter(IS_UNFINISHED)


def find_job_revision(scope: Scope, namespace: str, name: str) -> int | None:
    """Return the latest revision of the jobs in `scope` that have this name, or None if there are none."""
    rows = () if "\0" in namespace + name else _fetch_revisions(namespace, name)  # PostgreSQL rejects NUL in text
    return max((revision for tenant, revision in rows if scope.can_see_tenant(tenant)), default=None)


def load_job_rows(scope: Scope, row_ids: Sequence[int], *extra_columns: str) -> list[JobRow]:
    """Load the rows in `scope` with these ids, in the same order, with `extra_columns` and what rendering needs."""
    # Filtered in Python: with a tenant condition, SQLite may scan the tenant index instead of seeking by primary key.
    rows = Job.objects.only("diagnosis", "deleted_at", "tenant", *extra_columns).in_bulk(row_ids)
    return [row for row_id in row_ids if (row := rows.get(row_id)) and scope.can_see_tenant(row.tenant)]


def load_job_tuples(scope: Scope, row_ids: Sequence[int]) -> list[Any]:
    """Like `load_job_rows`, as named tuples, which are much cheaper to create than model instances."""
    rows = Job.objects.filter(id__in=row_ids).values_list("id", "diagnosis", "deleted_at", "tenant", named=True)
    rows_by_id = {row.id: row for row in rows if scope.can_see_tenant(row.tenant)}
    return [rows_by_id[row_id] for row_id in row_ids if row_id in rows_by_id]

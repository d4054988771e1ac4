"""Multi-row INSERT statements for the hot write paths.

`bulk_create` converts every value through several Python calls, which takes ten times as long as the database does.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import batched, chain
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from django.db import connection
from django.db.models import Model
from django.db.models.base import ModelState

_MAX_PARAMETERS = 600  # SQLite's driver caches a compiled statement for each row count, with its last values
_MAX_JSON_ROWS = 1000
_CHECKPOINT_PAGES = 16_000
_PAGE_CACHE_KIB = 32 * 1024


def tune_connection_for_writes() -> None:
    """Let the SQLite connection of this thread keep a batch's pages in memory, instead of writing them repeatedly.

    Its commits also leave checkpoints, which wait for the disk, to the connections with SQLite's default threshold.
    One of those renews the leases every few seconds. Within a transaction, this does nothing.
    """
    if connection.vendor == "sqlite" and not connection.in_atomic_block:
        with connection.cursor() as cursor:
            cursor.execute(f"PRAGMA cache_size=-{_PAGE_CACHE_KIB}")
            cursor.execute("PRAGMA temp_store=MEMORY")  # each multi-row statement has a journal
            cursor.execute(f"PRAGMA wal_autocheckpoint={_CHECKPOINT_PAGES}")


def build_row[RowT: Model](model: type[RowT], **values: object) -> RowT:
    """Return `model(**values)` in a fifth of the time. `values` has attribute names, such as `job_id`."""
    defaults = _get_defaults(model)
    row = model.__new__(model)
    row.__dict__ = defaults | values
    if len(row.__dict__) != len(defaults):
        raise TypeError(f"{model.__name__} has no field named {min(values.keys() - defaults.keys())}.")
    row._state = ModelState()
    return row


@cache
def _get_defaults(model: type[Model]) -> dict[str, object]:
    return {field.attname: field.get_default() for field in model._meta.concrete_fields}


def insert_rows(rows: Sequence[Model], *, ignore_conflicts: bool = False) -> None:
    """Insert `rows` of one model, and set their ids unless `ignore_conflicts` is true.

    Values go to the driver as they are, so every field must be text, a finite number or a boolean.
    """
    if not rows:
        return
    ids = _insert_models(rows, with_ids=False, clause="ON CONFLICT DO NOTHING" if ignore_conflicts else "RETURNING id")
    if not ignore_conflicts:
        # Ids increase in the order of `rows`, but RETURNING has no defined order.
        for row, row_id in zip(rows, sorted(ids), strict=True):
            row.pk = row_id


def replace_rows(rows: Sequence[Model], unique_columns: Sequence[str] = ("id",)) -> None:
    """Like `insert_rows`, but each of `rows` overwrites the stored row with its values in `unique_columns`."""
    if rows:
        columns = map(connection.ops.quote_name, _list_columns(rows[0], with_ids=False).values())
        assignments = ", ".join(f"{column} = excluded.{column}" for column in columns)
        clause = f"ON CONFLICT ({', '.join(unique_columns)}) DO UPDATE SET {assignments}"
        _insert_models(rows, with_ids="id" in unique_columns, clause=clause)


def _list_columns(row: Model, with_ids: bool) -> dict[str, str]:
    """Return the column names by attribute name."""
    fields = (field for field in row._meta.concrete_fields if with_ids or not field.primary_key)
    return {field.attname: str(field.column) for field in fields}


def _insert_models(rows: Sequence[Model], with_ids: bool, clause: str) -> list[int]:
    columns = _list_columns(rows[0], with_ids)
    values = map(attrgetter(*columns), rows)
    return insert_values(rows[0]._meta.db_table, list(columns.values()), values, clause).ids


class InsertResult(NamedTuple):
    row_count: int  # inserted or updated
    ids: list[int]  # those that the statement's clause returns, if any


def insert_values(table: str, columns: Sequence[str], rows: Iterable[Sequence[object]], clause: str) -> InsertResult:
    """Insert `rows`, which have one value for each of `columns`. `clause` ends each statement."""
    column_list = ", ".join(map(connection.ops.quote_name, columns))
    row_count, ids = 0, []
    with connection.cursor() as cursor:
        for source, parameters in _iter_sources(table, columns, column_list, rows):
            cursor.execute(f"INSERT INTO {table} ({column_list}) {source} {clause}", parameters)
            if cursor.description:
                ids += [row_id for (row_id,) in cursor.fetchall()]
            row_count += cursor.rowcount
    return InsertResult(row_count, ids)


def _iter_sources(
    table: str, columns: Sequence[str], column_list: str, rows: Iterable[Sequence[object]]
) -> Iterator[tuple[str, list[Any]]]:
    """Yield the SQL and the parameters of each batch of `rows`."""
    if connection.vendor == "postgresql":
        # psycopg parses each placeholder in Python. Unlike COPY, one JSON parameter allows ON CONFLICT and RETURNING.
        source = f"SELECT {column_list} FROM json_populate_recordset(NULL::{table}, %s)"
        for batch in batched(rows, _MAX_JSON_ROWS, strict=False):
            yield source, [msgspec.json.encode([dict(zip(columns, row, strict=True)) for row in batch]).decode()]
        return
    placeholders = f"({','.join(['%s'] * len(columns))})"
    for batch in batched(rows, _MAX_PARAMETERS // len(columns), strict=False):
        yield f"VALUES {','.join([placeholders] * len(batch))}", list(chain.from_iterable(batch))

"""Queries that are repeated every second, by idle background steps or for each open page."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from django.db import connection
from django.db.models import QuerySet

_MAX_ARGUMENT_COUNTS = 32


def precompile_query(queryset: QuerySet[Any, Any]) -> Callable[[], tuple[Any, ...] | None]:
    """Return a function that fetches the first row of `queryset`, as the database driver returns it, or None.

    The SQL is compiled once, since the ORM takes several times as long as the database for such a query.
    """
    get_statement = cache(lambda: queryset[:1].query.sql_with_params())

    def fetch_first_row() -> tuple[Any, ...] | None:
        with connection.cursor() as cursor:
            cursor.execute(*get_statement())
            row: tuple[Any, ...] | None = cursor.fetchone()
        return row

    return fetch_first_row


def precompile_lookup(build_queryset: Callable[..., QuerySet[Any, Any]]) -> Callable[..., list[tuple[Any, ...]]]:
    """Like `precompile_query`, for all rows of `build_queryset(*arguments)`.

    It is compiled with a placeholder for each argument, so it must only compare those strings with text columns.
    """

    @lru_cache(maxsize=_MAX_ARGUMENT_COUNTS)
    def compile_statement(argument_count: int) -> tuple[list[str], str, tuple[Any, ...]]:
        placeholders = [f"\0{index}" for index in range(argument_count)]
        return placeholders, *build_queryset(*placeholders).query.sql_with_params()

    def fetch_rows(*arguments: str) -> list[tuple[Any, ...]]:
        placeholders, sql, parameters = compile_statement(len(arguments))
        values = dict(zip(placeholders, arguments, strict=True))
        with connection.cursor() as cursor:
            cursor.execute(sql, [values.get(parameter, parameter) for parameter in parameters])
            rows: list[tuple[Any, ...]] = cursor.fetchall()
        return rows

    return fetch_rows

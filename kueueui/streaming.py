"""Server-side cursors for the few queries whose whole result would take too much memory.

The settings disable them, because behind PgBouncer in transaction mode they work only within one transaction.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connection, transaction
from django.db.models import QuerySet


@contextmanager
def enable_server_side_cursors() -> Iterator[None]:
    """The caller must hold a transaction until its cursors are exhausted."""
    shared_settings = connection.settings_dict
    connection.settings_dict = shared_settings | {"DISABLE_SERVER_SIDE_CURSORS": False}
    try:
        yield
    finally:
        connection.settings_dict = shared_settings


def stream_rows[RowT](queryset: QuerySet[Any, RowT]) -> Iterator[RowT]:
    if connection.vendor != "postgresql":  # on SQLite, a transaction would take the write lock
        yield from queryset.iterator()
        return
    with transaction.atomic():
        with enable_server_side_cursors():
            rows = queryset.iterator()
        yield from rows

"""Detects and replaces a corrupt SQLite file."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from django.db import DatabaseError, connection

from kueueui.terminal import print_diagnostic

_FILE_SUFFIXES = ("", "-wal", "-shm")


def is_corruption_error(error: DatabaseError) -> bool:
    primary_code = getattr(error.__cause__, "sqlite_errorcode", 0) & 0xFF
    return primary_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@contextmanager
def replace_if_corrupt() -> Iterator[None]:
    """If the database is a corrupt SQLite file, run the block on a new file, and swap the two only if it succeeds."""
    if connection.vendor != "sqlite" or not _is_corrupt():
        yield
        return
    path = Path(connection.settings_dict["NAME"]).resolve()
    with TemporaryDirectory(dir=path.parent) as directory:
        new_path = Path(directory, path.name)
        new_path.touch(mode=0o600)
        connection.settings_dict["NAME"] = str(new_path)
        try:
            yield
        finally:
            connection.close()  # merges the write-ahead log into the file
            connection.settings_dict["NAME"] = str(path)
        for suffix in _FILE_SUFFIXES:
            if (old_path := Path(f"{path}{suffix}")).exists():
                old_path.replace(f"{path}.corrupt{suffix}")
        new_path.replace(path)
    print_diagnostic(f"The corrupt file was renamed to {path}.corrupt.")


def _is_corrupt() -> bool:
    try:
        with connection.cursor() as cursor, connection.wrap_database_errors:
            return bool(cursor.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",))
    except DatabaseError as error:
        if is_corruption_error(error):
            return True
        raise
    finally:
        connection.close()

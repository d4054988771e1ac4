"""Process startup: selects the database, sets Django up and tunes the interpreter.

The settings are read from the environment, so these functions write their choices to it before django.setup().
"""

import ctypes
import gc
import os
import platform
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import django
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import connection, transaction
from django.db.migrations.executor import MigrationExecutor

from kueueui.cluster.client import Client, get_shared_client
from kueueui.cluster.client_factory import read_impersonation_variables
from kueueui.drivers.database_file import find_database_path
from kueueui.notifications.routes import parse_routes
from kueueui.notifications.transport import validate_destinations
from kueueui.paths import get_data_directory
from kueueui.records.base import STORAGE_FORMAT_VERSION

_M_ARENA_MAX = -8  # from <malloc.h>
MIGRATION_LOCK_ID = 0x6B7565756575  # arbitrary advisory lock ID that other database clients are unlikely to use


def get_client_from_environment() -> Client:
    kubeconfig, context = os.environ.get("KUEUEUI_KUBECONFIG", ""), os.environ.get("KUEUEUI_CONTEXT", "")
    return get_shared_client(kubeconfig, context, read_impersonation_variables())


def set_up_for_cluster() -> None:
    """Set Django up with DATABASE_URL, or else with a per-cluster SQLite file, whose name requires an API request."""
    if not os.environ.get("DATABASE_URL"):
        ensure_secret_key()
        path = os.environ.get("KUEUEUI_SQLITE_FILE") or _get_cluster_database_path(get_client_from_environment())
        _configure_sqlite(Path(path))
    _set_up_django()


def validate_notification_settings() -> None:
    """Raise NotifyConfigError if a route or the mail URL is invalid."""
    validate_destinations(parse_routes(os.environ.get("KUEUEUI_NOTIFY", "")), os.environ.get("KUEUEUI_MAIL_URL", ""))


def set_up_for_file(temporary_directory: Path, source: str) -> None:
    """Set Django up with a SQLite file in `temporary_directory`, ignoring the external services' settings."""
    for name in ("DATABASE_URL", "REDIS_URL", "KUEUEUI_NOTIFY", "KUEUEUI_MAIL_URL"):
        os.environ.pop(name, None)
    os.environ["KUEUEUI_SOURCE"] = source
    ensure_secret_key()
    _configure_sqlite(temporary_directory / "file.sqlite3")
    _set_up_django()


def ensure_secret_key() -> None:
    """If KUEUEUI_SECRET_KEY is unset, load it from the data directory, generating it on first use."""
    if os.environ.get("KUEUEUI_SECRET_KEY"):
        return
    key_path = _ensure_data_directory() / "secret-key"
    if not key_path.exists():
        # Hard-linking a complete file is atomic, so a concurrent start or a crash cannot leave an empty key.
        with tempfile.NamedTemporaryFile("w", dir=key_path.parent) as temporary_file, suppress(FileExistsError):
            temporary_file.write(secrets.token_urlsafe(50))
            temporary_file.flush()
            key_path.hardlink_to(temporary_file.name)
    os.environ["KUEUEUI_SECRET_KEY"] = key_path.read_text()


def migrate_database() -> None:
    """Apply pending migrations. On PostgreSQL, an advisory lock serializes concurrent callers."""
    try:
        with _lock_migrations():
            executor = MigrationExecutor(connection)
            if executor.migration_plan(executor.loader.graph.leaf_nodes()):
                call_command("migrate", verbosity=0)
        _check_format_version()
    finally:
        connection.close()


@contextmanager
def _lock_migrations() -> Iterator[None]:
    if connection.vendor != "postgresql":
        yield
        return
    # A session lock would stay on one of PgBouncer's connections, so all migrations share one transaction and its lock.
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_xact_lock(%s)", [MIGRATION_LOCK_ID])
        # The deferred checks of a data migration would make a later ALTER TABLE fail.
        cursor.execute("SET CONSTRAINTS ALL IMMEDIATE")
        yield


def tune_interpreter() -> None:
    """Reduce latency and memory use in a process that has several threads and holds a large cluster in memory."""
    # Every database row and socket read releases the GIL, and a CPU-bound thread then holds it for this interval.
    sys.setswitchinterval(0.0005)
    # Loading allocates millions of objects with almost no cycles, and each full collection pauses every thread.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    if platform.libc_ver()[0] == "glibc":
        # By default each thread has its own malloc arena, which keeps the memory of that thread's largest response.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _check_format_version() -> None:
    """Refuse a later release's database: renamed fields of its JSON would decode to their defaults."""
    stored_version = apps.get_model("verdicts", "Progress").objects.values_list("format_version", flat=True).first()
    if stored_version not in (None, STORAGE_FORMAT_VERSION):
        raise ImproperlyConfigured(
            f"The database has format version {stored_version}, and this release reads {STORAGE_FORMAT_VERSION}. "
            "Upgrade kueueui, or restore a backup from before the last upgrade."
        )


def _get_cluster_database_path(client: Client) -> Path:
    # Each set of namespaces gets its own file: in a shared one, jobs outside the set would be dropped.
    namespaces = sorted(set(filter(None, os.environ.get("KUEUEUI_NAMESPACES", "").split(","))))
    return find_database_path(_ensure_data_directory(), client, namespaces)


def _ensure_data_directory() -> Path:
    directory = get_data_directory()
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def _configure_sqlite(path: Path) -> None:
    if not path.exists():
        path.touch(mode=0o600)  # SQLite gives its journal the same mode
    os.environ["KUEUEUI_SQLITE_FILE"] = str(path)


def _set_up_django() -> None:
    # Overwrite the variable: the user's environment may name another project's settings.
    os.environ["DJANGO_SETTINGS_MODULE"] = "kueueui.settings"
    django.setup()

"""The backup format: gzipped JSON lines, a header and then one row per line. It is the same for both databases."""

import gzip
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from itertools import batched, chain, groupby
from typing import IO, Any

import msgspec
from django.apps import apps
from django.apps.registry import Apps
from django.contrib.sessions.models import Session
from django.core import serializers
from django.core.exceptions import ValidationError
from django.core.management.color import no_style
from django.db import DataError, IntegrityError, connection, transaction
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader
from django.db.models import Field, Model
from django.db.models.functions import Now

from kueueui.actions.models import AuditEntry
from kueueui.cli.errors import CommandError
from kueueui.mirror.models import StepLease
from kueueui.notifications.restore import apply_opt_outs, discard_unsent_messages, load_opt_outs
from kueueui.streaming import enable_server_side_cursors

_BATCH_SIZE = 500
_MAX_HEADER_BYTES = 2**20
_RELEASED_SESSION_MODEL = "sessions.session"  # only in backups of 0.1.0
_CORRUPTION_ERRORS = (
    *(EOFError, gzip.BadGzipFile, zlib.error, ValueError, TypeError, LookupError),
    *(ValidationError, DataError, IntegrityError),
)


class _Header(msgspec.Struct):
    kueueui: str
    migrations: list[tuple[str, str]]  # the latest one of each app


class _Row(msgspec.Struct):
    model: str
    pk: Any
    fields: dict[str, Any]


type _NumberedLine = tuple[int, str]


def _parse_float(text: str) -> float:
    """Keep a 64-bit integer exact if a tool has appended ".0" to it."""
    number = float(text)
    return int(text.removesuffix(".0")) if text.endswith(".0") and abs(number) >= 2**53 else number


_decode_row = msgspec.json.Decoder(_Row, float_hook=_parse_float).decode


def write_backup(file: IO[bytes]) -> int:
    """Write a consistent backup without blocking a running dashboard. Return the row count."""
    with _read_snapshot(), gzip.open(file, "wt", compresslevel=3, encoding="utf-8") as lines:
        loader = MigrationLoader(connection)
        if set(loader.applied_migrations) != set(loader.graph.nodes):
            raise CommandError(f"This release of kueueui has never served {connection.settings_dict['NAME']}.")
        header = _Header(version("kueueui"), [node for node in loader.graph.leaf_nodes() if node[0] in _get_labels()])
        print(msgspec.json.encode(header).decode(), file=lines)
        for model in _get_models():
            serializers.serialize("jsonl", model._base_manager.iterator(_BATCH_SIZE), stream=lines)
        return _count_rows()


def restore_backup(file: IO[bytes], replace: bool) -> int:
    """Load a backup at its own migrations and migrate it to this release's, atomically. Return the row count."""
    try:
        # SQLite can alter tables in a transaction only if foreign key checks were disabled before it began.
        with (
            gzip.open(file, "rt", encoding="utf-8-sig") as text_file,
            connection.constraint_checks_disabled(),
            transaction.atomic(),
        ):
            header, lines = _read_header(text_file)
            loader = MigrationLoader(None)
            if not set(header.migrations) <= loader.graph.nodes.keys():
                raise CommandError(f"kueueui {header.kueueui} made this backup. Restore with that or a later release.")
            opt_outs = load_opt_outs()
            _empty_tables(replace)
            targets = dict.fromkeys(_get_labels()) | dict(header.migrations)
            MigrationExecutor(connection).migrate(list(targets.items()))
            _load_rows(lines, loader.project_state(header.migrations).apps)
            connection.check_constraints()
            MigrationExecutor(connection).migrate(loader.graph.leaf_nodes())
            connection.ops.execute_sql_flush(connection.ops.sequence_reset_sql(no_style(), _get_models()))
            _fail_unsent_actions()
            discard_unsent_messages()
            apply_opt_outs(opt_outs)
            return _count_rows()
    except _CORRUPTION_ERRORS as error:
        message = f"The input is not a whole kueueui backup: {_format_error(error)}. Nothing was changed."
        raise CommandError(message) from None


def _read_header(file: IO[str]) -> tuple[_Header, Iterator[_NumberedLine]]:
    """Return the header, and the lines after it. Blank lines are skipped."""
    try:
        first_line = file.readline(_MAX_HEADER_BYTES)
        lines = ((number, text) for number, text in enumerate(chain([first_line], file), 1) if text.strip())
        line_number, text = next(lines, (1, ""))
        return msgspec.json.decode(text, type=_Header), lines
    except msgspec.DecodeError as error:
        raise ValueError(f"line {line_number} is not its header ({error})") from None
    except gzip.BadGzipFile:
        # Plain text is not accepted, because only gzip's checksum detects a backup that lacks its last rows.
        raise CommandError(
            "The input is not a whole kueueui backup: it is not gzipped. If the file was decompressed, compress it "
            "with gzip. If a shell re-encoded it, as `>` does in Windows PowerShell, take the backup again."
        ) from None


def _get_labels() -> list[str]:
    """Return the labels of the apps in a backup.

    The mirror is rebuilt from the cluster, and restoring sessions would undo every sign-out since the backup.
    """
    own_apps = (app for app in apps.get_app_configs() if app.name.startswith("kueueui.") and app.models_module)
    return [app.label for app in own_apps if app.label != "mirror"]


def _get_models() -> list[type[Model]]:
    return [model for label in _get_labels() for model in apps.get_app_config(label).get_models()]


def _count_rows() -> int:
    return sum(model._base_manager.count() for model in _get_models())


def _load_rows(lines: Iterable[_NumberedLine], registry: Apps) -> None:
    instances = filter(None, (_parse_row(line, registry) for line in lines))
    for model, model_instances in groupby(instances, lambda instance: type(instance)):
        for batch in batched(model_instances, _BATCH_SIZE, strict=False):
            model._base_manager.bulk_create(batch)


def _parse_row(line: _NumberedLine, registry: Apps) -> Model | None:
    """Django's deserializer cannot be given the historical models in `registry`."""
    line_number, text = line
    try:
        row = _decode_row(text)
        if row.model == _RELEASED_SESSION_MODEL:
            return None
        model: type[Model] = registry.get_model(row.model)
        fields: dict[str, Field[Any, Any]] = {field.name: field for field in model._meta.concrete_fields}
        values = row.fields | {model._meta.pk.name: row.pk}
        if names := values.keys() ^ fields.keys():
            raise ValueError(f'the field "{min(names)}" is {"missing" if min(names) in fields else "unknown"}')
        return model(**{fields[name].attname: fields[name].to_python(value) for name, value in values.items()})
    except (ValueError, TypeError, LookupError, ValidationError) as error:
        raise ValueError(f"line {line_number}: {_format_error(error)}") from None


def _format_error(error: Exception) -> str:
    return (error.messages[0] if isinstance(error, ValidationError) else str(error)).partition("\n")[0].rstrip(".")


@contextmanager
def _read_snapshot() -> Iterator[None]:
    # atomic() would take SQLite's write lock, and would use READ COMMITTED on PostgreSQL.
    with connection.cursor() as cursor:
        cursor.execute("BEGIN" if connection.vendor == "sqlite" else "BEGIN ISOLATION LEVEL REPEATABLE READ")
        try:
            with enable_server_side_cursors():
                yield
        finally:
            cursor.execute("ROLLBACK")


def _empty_tables(replace: bool) -> None:
    if StepLease.objects.filter(expires_at__gte=Now()).exists():
        raise CommandError("kueueui is using this database. Stop it, wait 15 seconds, and try again.")
    if _count_rows() and not replace:
        raise CommandError("The database is not empty. --replace discards its contents, the audit log included.")
    models: list[type[Model]] = [*_get_models(), Session, *apps.get_app_config("mirror").get_models()]
    tables = [model._meta.db_table for model in models]
    connection.ops.execute_sql_flush(connection.ops.sql_flush(no_style(), tables))


def _fail_unsent_actions() -> None:
    """Mark pending actions as failed: sending one now could repeat a change that was reverted after the backup."""
    AuditEntry.objects.exclude(due_at=None).update(
        result=AuditEntry.Result.FAILED,
        message="The action was in progress when the restored backup was made, so its outcome is not known.",
        due_at=None,
        finished_at=time.time(),
    )

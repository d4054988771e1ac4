"""`kueueui backup` and `kueueui restore`."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO

from kueueui.cli import options
from kueueui.cli.errors import CommandError
from kueueui.cli.serve import translate_startup_errors
from kueueui.terminal import print_diagnostic


def add_arguments(parser: argparse.ArgumentParser) -> None:
    is_restore = parser.get_default("command") == "restore"
    parser.epilog = "The database is the one that `kueueui serve` would use with the same options and environment."
    parser.add_argument("file", metavar="FILE", help=f"or - for standard {'input' if is_restore else 'output'}")
    options.add_cluster_arguments(parser)
    parser.add_argument("-n", "--namespace", action="append", default=[], metavar="NAME", help="as for serve")
    if is_restore:
        parser.add_argument("--replace", action="store_true", help="discard what the database holds now")


def run_command(arguments: argparse.Namespace) -> int:
    from kueueui.drivers import bootstrap

    options.export_cluster_arguments(arguments)
    with translate_startup_errors():
        bootstrap.set_up_for_cluster()
        from kueueui.cli import backup_format, sqlite_file

        if arguments.command == "backup":
            with _open_atomic_output(arguments.file) as file:
                report = f"Saved {backup_format.write_backup(file):,} rows."
        else:
            with (
                nullcontext(sys.stdin.buffer) if arguments.file == "-" else Path(arguments.file).open("rb") as file,
                sqlite_file.replace_if_corrupt() if arguments.replace else nullcontext(),
            ):
                bootstrap.migrate_database()
                report = f"Restored {backup_format.restore_backup(file, replace=arguments.replace):,} rows."
    print_diagnostic(report)
    return 0


@contextmanager
def _open_atomic_output(name: str) -> Iterator[IO[bytes]]:
    """Open a file with mode 0600 that replaces `name` only once it is complete. "-" is standard output."""
    if name == "-":
        yield sys.stdout.buffer
        return
    path = Path(name).resolve()
    if path.exists() and not path.is_file():
        raise CommandError(f"{name} is not a regular file. Pass a file name, or - for standard output.")
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            temporary_file = Path(directory, "backup")
            temporary_file.touch(mode=0o600)
            with temporary_file.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file)
            temporary_file.replace(path)
    except OSError as error:
        raise CommandError(f"Cannot write {name}: {error.strerror}.") from None

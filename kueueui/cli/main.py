"""The entry points of `kueueui` and `kubectl why`.

Only the selected subcommand's module is imported, and it imports its dependencies lazily. `--help` therefore starts
quickly, and `explain --from` loads neither Django nor the Kubernetes client.
"""

import argparse
import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn, override
lazy import traceback
lazy from importlib.metadata import version

from kueueui.cli.errors import EXIT_ERROR, CommandError
from kueueui.cli.release_options import add_release_arguments, export_release_arguments
from kueueui.terminal import escape_controls, print_diagnostic
lazy from kueueui.cluster.errors import ClusterError
lazy from kueueui.cluster.files import InputError
lazy from kueueui.cluster.kinds import JobKindsError
lazy from kueueui.notifications.routes import NotifyConfigError

# Command name: (module name, summary). Each module defines `add_arguments(parser)` and `run_command(arguments)`.
COMMANDS = {
    "serve": ("serve", "serve the dashboard for a cluster, a saved file or the sample"),
    "explain": ("explain", "explain why a job is pending, or list the pending jobs"),
    "check": ("check", "predict the verdict for a manifest, without submitting it"),
    "capacity": ("capacity", "list the largest jobs that would start now in each LocalQueue"),
    "usage": ("usage", "report who used which quota, from a dashboard"),
    "snapshot": ("snapshot", "save the cluster objects that a diagnosis needs, without secrets"),
    "notify-test": ("notify_test", "send a test message to the destinations of notifications"),
    "backup": ("backup", "save the dashboard's audit log and history to a file"),
    "restore": ("backup", "restore the dashboard's database from a backup"),
}


class _ArgumentParser(argparse.ArgumentParser):
    @override
    def error(self, message: str) -> NoReturn:
        super().error(escape_controls(message))  # an argument may be a file name from a glob


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = _ArgumentParser(prog="kueueui", description="Tells people why their Kueue job is pending.")
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command_name, (_, summary) in COMMANDS.items():
        subparsers.add_parser(command_name, help=summary)
    if argv and argv[0] in COMMANDS:
        return _run_command(f"kueueui {argv[0]}", argv[0], argv[1:])
    if parser.parse_args(argv).version:
        print("kueueui", version("kueueui"))
        return 0
    parser.print_help(sys.stderr)
    return EXIT_ERROR


def run_kubectl_why(argv: Sequence[str] | None = None) -> int:
    """Run `explain` as the kubectl plugin `kubectl why`."""
    return _run_command("kubectl why", "explain", sys.argv[1:] if argv is None else argv)


def _run_command(program: str, command_name: str, argv: Sequence[str]) -> int:
    module_name, summary = COMMANDS[command_name]
    module = import_module(f"kueueui.cli.{module_name}")
    parser = _ArgumentParser(prog=program, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.set_defaults(command=command_name, program=program)
    module.add_arguments(parser)
    if command_name in ("serve", "explain", "check", "capacity", "snapshot"):
        add_release_arguments(parser)
    arguments = parser.parse_intermixed_args(argv)
    if command_name in ("explain", "check", "capacity"):
        atexit.register(gc.freeze)  # the collection at exit would spend seconds on a large cluster's objects
    try:
        with export_release_arguments(arguments):
            exit_status: int = module.run_command(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # for example after `| head`
        # Redirect stdout, or the interpreter's flush at exit would raise the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (CommandError, ClusterError, InputError, JobKindsError, NotifyConfigError) as error:
        print_diagnostic(f"kueueui: {error}")
        return error.status if isinstance(error, CommandError) else EXIT_ERROR
    except Exception:  # the interpreter would exit with 1, which scripts read as an answer
        traceback.print_exc()
        return EXIT_ERROR
    return exit_status

"""Command-line options that several commands share."""

import argparse
import io
import os
from datetime import UTC, datetime
from pathlib import Path
lazy import csv

from kueueui.cli.errors import CommandError
from kueueui.worker_specs import parse_worker_specs


def _parse_timestamp(text: str) -> float:
    """Parse an ISO 8601 time, in UTC unless `text` has an offset."""
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError("expected an ISO 8601 time such as 2027-01-02T15:04:05Z") from None
    return (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()


def add_cluster_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kubeconfig", default="", metavar="FILE", help="instead of $KUBECONFIG or ~/.kube/config")
    parser.add_argument("--context", default="", metavar="NAME", help="instead of the kubeconfig's current context")
    parser.add_argument("--as", dest="as_user", default="", metavar="USER", help="impersonate this user")
    parser.add_argument(
        "--as-group", dest="as_groups", action="append", default=[], metavar="GROUP", help="with --as; may be repeated"
    )
    parser.add_argument("--as-uid", default="", metavar="UID", help="with --as")


def add_worker_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--worker",
        dest="workers",
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="a MultiKueue worker's kubeconfig or, with --from, its saved file; may be repeated",
    )


def parse_workers(arguments: argparse.Namespace) -> dict[str, str]:
    """Return the paths of --worker by name."""
    try:
        paths = parse_worker_specs(arguments.workers)
    except ValueError as error:
        raise CommandError(f"--worker: {error}.") from None
    if "-" in paths.values():
        raise CommandError("--worker cannot read standard input.")
    return {name: str(Path(path).expanduser()) for name, path in paths.items()}  # a shell leaves "~" after "=" as it is


def has_cluster_arguments(arguments: argparse.Namespace) -> bool:
    return any((arguments.kubeconfig, arguments.context, arguments.as_user, arguments.as_groups, arguments.as_uid))


def export_cluster_arguments(arguments: argparse.Namespace) -> None:
    """Copy the cluster options and --namespace to the environment variables that the dashboard reads."""
    groups_row = io.StringIO()
    csv.writer(groups_row, lineterminator="").writerow(arguments.as_groups)
    variables = {
        "KUEUEUI_KUBECONFIG": arguments.kubeconfig,
        "KUEUEUI_CONTEXT": arguments.context,
        "KUEUEUI_AS": arguments.as_user,
        "KUEUEUI_AS_GROUPS": groups_row.getvalue(),
        "KUEUEUI_AS_UID": arguments.as_uid,
        "KUEUEUI_NAMESPACES": ",".join(arguments.namespace or ()),
    }
    os.environ.update({name: value for name, value in variables.items() if value})


def add_source_arguments(parser: argparse.ArgumentParser, *extra_formats: str) -> None:
    add_cluster_arguments(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--from",
        dest="files",
        action="append",
        metavar="FILE",
        help="read a saved file, a directory or - instead of the cluster; may be repeated",
    )
    source.add_argument("--server", metavar="URL", help="query a dashboard instead, with the token in $KUEUEUI_TOKEN")
    parser.add_argument(
        "--at",
        type=_parse_timestamp,
        metavar="TIME",
        help="with --from, the current time (default: the file's last timestamp)",
    )
    add_worker_argument(parser)
    formats = ["text", "wide", "json", "yaml", *extra_formats]
    parser.add_argument("-o", "--format", "--output", choices=formats, default="text")


def validate_source_arguments(arguments: argparse.Namespace) -> None:
    if arguments.at is not None and not arguments.files:
        raise CommandError("--at requires --from: a cluster or dashboard provides only its current state.")
    if has_cluster_arguments(arguments) and (arguments.files or arguments.server):
        raise CommandError("--kubeconfig, --context and --as cannot be combined with --from or --server.")
    if parse_workers(arguments) and arguments.server:
        raise CommandError("--worker cannot be combined with --server: a dashboard reads its own workers.")

"""`kueueui snapshot`: saves a cluster's allowlisted objects to a file that `--from` can read."""

import argparse
import gzip
import sys
from pathlib import Path

from kueueui.cli import options
from kueueui.cli.errors import CommandError
from kueueui.terminal import escape_json_controls, print_diagnostic
lazy from kueueui.cli import cluster_reader


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="gzipped if it ends in .gz (default: standard output)")
    parser.add_argument("-o", "--output", metavar="FILE", help="the same as FILE")
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("-n", "--namespace", action="append", help="only this namespace's jobs; may be repeated")
    scope.add_argument("-A", "--all-namespaces", action="store_true", help="the default")
    options.add_cluster_arguments(parser)


def run_command(arguments: argparse.Namespace) -> int:
    with cluster_reader.open_snapshot_reader(cluster_reader.get_client(arguments), keep_objects=True) as reader:
        reader.read_all_kinds(arguments.namespace)
    if {"Job", "Workload"} <= reader.unread.keys():
        raise CommandError(f"Cannot read Jobs or Workloads: {reader.unread['Job']}. Specify your namespaces with -n.")
    output_path = arguments.output or arguments.file or "-"
    content = escape_json_controls(reader.encode_snapshot())
    if output_path == "-":
        sys.stdout.buffer.write(content)
    else:
        try:
            Path(output_path).write_bytes(
                gzip.compress(content, compresslevel=6) if output_path.endswith(".gz") else content
            )
        except OSError as error:
            raise CommandError(f"Cannot write {output_path}: {error.strerror}.") from None
        print_diagnostic(f"Wrote {len(reader.records):,} objects to {output_path}.")
    for reason in sorted(set(reader.unread.values())):
        unread_kinds = ", ".join(sorted(kind for kind, kind_reason in reader.unread.items() if kind_reason == reason))
        print_diagnostic(f"Left out, and marked as unknown: {unread_kinds} ({reason}).")
    return 0

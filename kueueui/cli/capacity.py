"""`kueueui capacity`: reports what would start now, from files, a cluster or a dashboard."""

import argparse

from kueueui.cli import options
from kueueui.cli.errors import CommandError
lazy from kueueui.cli import cluster_reader, printers
lazy from kueueui.cli.api_client import DashboardClient
lazy from kueueui.cluster.files import read_snapshot
lazy from kueueui.formatting import format_resource_list
lazy from kueueui.records.capacity import QueueCapacity
lazy from kueueui.records.snapshot import Snapshot
lazy from kueueui.simulation.capacity.offers import MAX_POD_SIZE, CapacityQuery, report_snapshot_capacity
lazy from kueueui.simulation.capacity.tables import build_offer_row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("queue", nargs="?", default="", metavar="LOCAL_QUEUE", help="default: every LocalQueue")
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("-n", "--namespace", default="", help="default: the context's; all with --from or --server")
    scope.add_argument("-A", "--all-namespaces", action="store_true")
    parser.add_argument("--resource", default="", help="default: each flavor's accelerators, or else cpu")
    parser.add_argument(
        "--pod-size", type=int, default=0, metavar="UNITS", help="of the gangs (default: the largest pod, and 1)"
    )
    options.add_source_arguments(parser)
    parser.epilog = "Nothing is changed. Exit status: 2 for bad input or if no LocalQueue matches; otherwise 0."


def run_command(arguments: argparse.Namespace) -> int:
    options.validate_source_arguments(arguments)
    if not 0 <= arguments.pod_size <= MAX_POD_SIZE:
        raise CommandError(f"--pod-size must be between 1 and {MAX_POD_SIZE:,}.")
    reports = _load_reports(arguments)
    if not reports:
        name = f' "{arguments.queue}"' if arguments.queue else ""
        location = f' in the namespace "{arguments.namespace}"' if arguments.namespace else ""
        raise CommandError(f"There is no LocalQueue{name}{location} that you may see.")
    if arguments.format in ("json", "yaml"):
        printers.print_serialized({"results": reports}, arguments.format)
    else:
        _print_reports(reports, is_wide=arguments.format == "wide")
    return 0


def _load_reports(arguments: argparse.Namespace) -> list[QueueCapacity]:
    query = CapacityQuery(arguments.resource, arguments.pod_size)
    if arguments.server:
        dashboard = DashboardClient(arguments.server)
        filters = {"namespace": arguments.namespace, "local_queue": arguments.queue, **query._asdict()}
        reports = list(dashboard.iter_results("capacity", filters, QueueCapacity))
        dashboard.warn_unless_current()
        return reports
    snapshot = read_snapshot(arguments.files, arguments.at) if arguments.files else _read_cluster(arguments)
    return report_snapshot_capacity(snapshot, query, arguments.namespace, arguments.queue)


def _read_cluster(arguments: argparse.Namespace) -> Snapshot:
    """Read every namespace if permitted, since any job can compete for the quota and the nodes."""
    client = cluster_reader.get_client(arguments)
    if not arguments.all_namespaces:
        arguments.namespace = arguments.namespace or client.namespace
    with cluster_reader.open_snapshot_reader(client) as reader:
        if arguments.all_namespaces or reader.read_kind("Workload", required=False):
            cluster_reader.read_cluster(reader)
        else:
            cluster_reader.read_namespaces(reader, [arguments.namespace])
    return reader.build_snapshot()


def _print_reports(reports: list[QueueCapacity], is_wide: bool) -> None:
    printer = printers.TextPrinter()
    for index, report in enumerate(reports):
        if index:
            printer.write_line()
        printer.write_line((f"{report.namespace}/{report.local_queue}", "bold"), f" (to {report.cluster_queue})")
        rows = []
        for flavor in report.flavors:
            available = format_resource_list(
                tuple((name, round(1000 * value)) for name, value in flavor.available.items())
            )
            for row in (build_offer_row(offer, flavor.resource) for offer in flavor.offers):
                cells = [flavor.flavor, row.offer.mode, row.priority or "default", row.largest_pod]
                rows.append([*cells, "; ".join(row.gangs) or row.no_gang_text, *([available] if is_wide else [])])
        if rows:
            header = [
                "FLAVOR",
                "MODE",
                "PRIORITY",
                "LARGEST POD",
                "LARGEST GANGS",
                *(["FREE QUOTA"] if is_wide else []),
            ]
            printer.write_table(header, rows)
        elif not report.problems:
            printer.write_paragraph("Its ClusterQueue has no quota for that resource.")
        unchecked = [flavor.flavor for flavor in report.flavors if not flavor.checks_nodes]
        notes = [f"By quota alone, without a check of nodes: {', '.join(unchecked)}."] if unchecked else []
        for message in (*(f"Nothing would start. {problem}" for problem in report.problems), *report.notes, *notes):
            printer.write_paragraph(message)
    printer.flush()

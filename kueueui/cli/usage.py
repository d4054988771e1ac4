"""`kueueui usage`: prints a dashboard's usage report."""

import argparse
import sys
from collections.abc import Sequence

lazy from kueueui.cli import printers
lazy from kueueui.cli.api_client import DashboardClient
lazy from kueueui.formatting import format_duration, format_hours_unit, format_resource_hours, format_timestamp
lazy from kueueui.records.usage import UsageReport, UsageRow
lazy from kueueui.terminal import print_diagnostic

_KEYS = "namespace (default), queue, cohort, flavor, priority_class, owner, day or month"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--server", required=True, metavar="URL", help="the dashboard; the token is in $KUEUEUI_TOKEN")
    parser.add_argument(
        "--from", dest="start", default="", metavar="TIME", help="such as 2027-01, 2027-01-02 or 7d (default: all)"
    )
    parser.add_argument("--to", dest="end", default="", metavar="TIME", help="not included (default: now)")
    parser.add_argument("--by", action="append", default=[], metavar="KEYS", help=f"any of {_KEYS}, with commas")
    parser.add_argument("-n", "--namespace", default="", help="only this namespace")
    parser.add_argument("--queue", default="", help="only this ClusterQueue")
    parser.add_argument("--idle", action="store_true", help="as text or CSV, list each queue's idle quota instead")
    parser.add_argument("-o", "--format", "--output", choices=["text", "json", "yaml", "csv"], default="text")


def run_command(arguments: argparse.Namespace) -> int:
    dashboard = DashboardClient(arguments.server)
    parameters = {"from": arguments.start, "to": arguments.end, "by": ",".join(arguments.by)}
    parameters |= {"namespace": arguments.namespace, "queue": arguments.queue}
    if arguments.format == "csv":
        sys.stdout.write(dashboard.fetch_csv("usage", parameters | {"table": "idle" if arguments.idle else ""}))
    else:
        report = dashboard.fetch_json("usage", parameters, UsageReport)
        if arguments.format == "text":
            _print_report(report, arguments.idle)
        else:
            printers.print_serialized(report, arguments.format)
    dashboard.warn_unless_current()
    return 0


def _print_report(report: UsageReport, is_idle_table: bool) -> None:
    start, end = (format_timestamp(time.timestamp()) for time in (report.start, report.end))
    print_diagnostic(f"From {start} to {end}.")
    for gap in report.gaps:
        gap_start, gap_end = (format_timestamp(time.timestamp()) for time in (gap.start, gap.end))
        print_diagnostic(f"Jobs may be missing from {gap_start} to {gap_end}.")
    if is_idle_table:
        header = ["QUEUE", "FLAVOR", "RESOURCE", "UNIT", "NOMINAL", "IDLE"]
        rows = [
            [row.queue, row.flavor, *_format_hours(row.resource, row.nominal_hours, row.idle_hours)]
            for row in report.idle
        ]
    else:
        header = [key.upper().replace("_", "-") for key in report.by]
        header += ["RESOURCE", "UNIT", "HELD", "IN-QUOTA", "BORROWED", "LOST", "JOBS", "MEDIAN-WAIT", "P90-WAIT"]
        rows = [_format_row(row, report.by) for row in report.results]
    printer = printers.TextPrinter()
    printer.write_table(header, rows)
    printer.flush()


def _format_hours(resource: str, *hours: float) -> list[str]:
    unit = format_hours_unit(resource) if resource else "-"
    return [resource or "-", unit, *(format_resource_hours(value, resource).replace(",", "") for value in hours)]


def _format_row(row: UsageRow, keys: Sequence[str]) -> list[str]:
    waits = (row.median_wait_seconds, row.p90_wait_seconds)
    return [
        *(getattr(row, key) or "-" for key in keys),
        *_format_hours(row.resource or "", row.hours, row.within_quota_hours, row.borrowed_hours, row.evicted_hours),
        str(row.jobs),
        *("-" if seconds is None else format_duration(seconds).replace(" ", "") for seconds in waits),
    ]

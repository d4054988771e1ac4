"""`kueueui check`: predicts the verdicts for manifests, against files, a cluster or a dashboard."""

import argparse
import sys
from datetime import UTC, datetime
lazy import json

lazy from msgspec.structs import replace

from kueueui.cli import options
from kueueui.cli.errors import EXIT_ERROR, CommandError
lazy from kueueui.cli import check_report, cluster_reader, printers, replay
lazy from kueueui.cli.api_client import DashboardClient
lazy from kueueui.cli.first_answer import assess_submissions
lazy from kueueui.cli.progress import show_progress
lazy from kueueui.cli.workers import read_workers
lazy from kueueui.cluster.client import Client
lazy from kueueui.cluster.dry_run import DryRunValidator
lazy from kueueui.cluster.files import Manifests, read_manifest_files, read_snapshot
lazy from kueueui.cluster.files.manifests import Validator, skip_validation, validate_offline
lazy from kueueui.cluster.files.snapshots import pause_garbage_collection
lazy from kueueui.diagnosis.engine import diagnose_snapshot
lazy from kueueui.formatting import capitalize_first, format_list
lazy from kueueui.records.check_result import CheckResult
lazy from kueueui.records.snapshot import Snapshot
lazy from kueueui.simulation.check.defaulting import is_submission
lazy from kueueui.simulation.check.runner import ADMISSION_NOT_CHECKED, add_input_results, run_check
lazy from kueueui.simulation.check.validation import InvalidCheck
lazy from kueueui.simulation.estimates.estimator import Estimator

EXIT_FAILED = 1
EXIT_UNKNOWN = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-f",
        "--filename",
        action="append",
        default=[],
        metavar="FILE",
        help="a manifest, a directory of manifests or -; may be repeated",
    )
    parser.add_argument(
        "--delete",
        action="append",
        default=[],
        metavar="FILE",
        help="like -f, for queues, flavors and classes to delete; those that -f also gives are kept",
    )
    parser.add_argument(
        "-n", "--namespace", help='for manifests without a namespace (default: the context\'s, or "default")'
    )
    parser.add_argument(
        "--no-validate", action="store_true", help="do not validate the manifests, offline or by a dry run"
    )
    parser.add_argument(
        "--replay",
        metavar="PERIOD",
        help="also replay the recorded jobs of the last PERIOD, such as 7d, with the change",
    )
    options.add_source_arguments(parser, "markdown")
    parser.epilog = (
        "Nothing is changed. Exit status: 1 if a job would be blocked, or if a configuration change would stop a "
        "running job or add a fault; 2 for bad input; 3 if the answer is inconclusive; otherwise 0."
    )


def run_command(arguments: argparse.Namespace) -> int:
    options.validate_source_arguments(arguments)
    if arguments.replay is not None:
        replay.validate_replay_arguments(arguments)
    elif not (arguments.filename or arguments.delete):
        raise CommandError("Give the manifests to check with -f or --delete.")
    if sum("-" in paths for paths in (arguments.filename, arguments.delete, arguments.files or ())) > 1:
        raise CommandError("Only one of -f, --delete and --from can read standard input.")
    result = _run_check_and_replay(arguments)
    _print_result(result, arguments.format)
    if result.rejected:
        return EXIT_ERROR
    if result.failures:
        return EXIT_FAILED
    return EXIT_UNKNOWN if result.is_inconclusive else 0


def _run_check_and_replay(arguments: argparse.Namespace) -> CheckResult:
    if not (arguments.filename or arguments.delete):
        replay_result = replay.replay_manifests(arguments, Manifests([], [], [], []))
        return CheckResult(replay_result.end, replay=replay_result)
    try:
        result, manifests = _check_manifests(arguments)
    except InvalidCheck as error:
        raise CommandError(f"{capitalize_first(str(error))}.") from None
    if arguments.replay is None or result.rejected:
        return result
    return replace(result, replay=replay.replay_manifests(arguments, manifests))


def _read_input(arguments: argparse.Namespace, namespace: str, dry_run: Validator | None = None) -> Manifests:
    """Return the manifests of -f, followed by those of --delete with a deletionTimestamp."""
    manifests = Manifests([], [], [], [])
    if arguments.filename:
        validate = skip_validation if arguments.no_validate else dry_run or validate_offline
        manifests = read_manifest_files(arguments.filename, namespace, validate)
    if not arguments.delete:
        return manifests
    applied_names = {(record.kind, record.namespace, record.name) for record in manifests.records}
    deleted = read_manifest_files(arguments.delete, namespace, skip_validation)
    manifests.rejected.extend(deleted.rejected)
    for record, body in zip(deleted.records, deleted.objects, strict=True):
        if not is_submission(record) and (record.kind, record.namespace, record.name) not in applied_names:
            item = json.loads(body)
            item["metadata"]["deletionTimestamp"] = datetime.now(UTC).isoformat()
            manifests.records.append(replace(record, terminating=True))
            manifests.objects.append(json.dumps(item).encode())
    if not manifests.records:
        raise CommandError("--delete gives only jobs, whose deletion cannot be checked.")
    return manifests


def _check_manifests(arguments: argparse.Namespace) -> tuple[CheckResult, Manifests]:
    default_namespace = arguments.namespace or "default"
    if arguments.files:
        manifests = _read_input(arguments, default_namespace)
        with pause_garbage_collection(), show_progress(lambda: f"Reading {format_list(arguments.files)}"):
            snapshot = read_snapshot(arguments.files, arguments.at, namespace=default_namespace)
            result = _check_against_snapshot(read_workers(arguments, snapshot).extend_snapshot(snapshot), manifests)
    elif arguments.server:
        manifests = _read_input(arguments, default_namespace)
        dashboard = DashboardClient(arguments.server)
        result = dashboard.check_manifests(b"\n".join(manifests.objects), default_namespace)
        dashboard.warn_unless_current()
    else:
        client = cluster_reader.get_client(arguments)
        dry_run = DryRunValidator(client)
        manifests = _read_input(arguments, arguments.namespace or client.namespace, dry_run)
        with pause_garbage_collection():
            result = _check_against_cluster(arguments, client, manifests)
        if not arguments.no_validate:
            result = _report_dry_run(result, dry_run.failure_reasons)
    return add_input_results(result, manifests.skipped, manifests.rejected), manifests


def _check_against_cluster(arguments: argparse.Namespace, client: Client, manifests: Manifests) -> CheckResult:
    records = manifests.records
    with cluster_reader.open_snapshot_reader(client) as reader:
        if all(map(is_submission, records)):
            for index, stage in enumerate(cluster_reader.read_submissions_in_stages(reader, records)):
                answer, result = assess_submissions(reader.build_snapshot(), records, stage.lacks_nodes)
                if answer.is_final and not arguments.workers:
                    return result
                if stage.is_rest_slow and index == 0:
                    answer.print_lines()
        # A configuration change can affect any job. Without cluster-wide access, fall back to its namespaces.
        elif reader.read_kind("LocalQueue", required=False):
            cluster_reader.read_cluster(reader)
        else:
            cluster_reader.read_namespaces(
                reader, {record.namespace for record in records} - {""} or {client.namespace}
            )
            cluster_reader.read_missing_nodes(reader)
    snapshot = reader.build_snapshot()
    workers = read_workers(arguments, snapshot, snapshot.coverage.namespaces)
    return _check_against_snapshot(workers.extend_snapshot(snapshot), manifests)


def _report_dry_run(result: CheckResult, failure_reasons: list[str]) -> CheckResult:
    """A dry run that was conclusive for every object has covered the cluster's admission chain."""
    if not result.not_checked:
        return result
    entries = [entry for entry in result.not_checked if entry != ADMISSION_NOT_CHECKED]
    if failure_reasons:
        entries.insert(0, f"{ADMISSION_NOT_CHECKED} (no dry run was possible: {failure_reasons[0]})")
    return replace(result, not_checked=tuple(entries))


def _check_against_snapshot(snapshot: Snapshot, manifests: Manifests) -> CheckResult:
    engine = diagnose_snapshot(snapshot)
    estimator = Estimator(engine, snapshot.deleted_records, snapshot.coverage.has_competing_workloads)
    return run_check(
        engine, snapshot.records, manifests.records, attach_estimate=estimator.attach_estimate_and_alternatives
    )


def _print_result(result: CheckResult, output_format: str) -> None:
    if output_format in ("json", "yaml"):
        printers.print_serialized(result, output_format)
        return
    (check_report.print_markdown if output_format == "markdown" else check_report.print_text)(result)
    if result.skipped:
        print(f"Skipped, since Kueue does not read them: {', '.join(map(repr, result.skipped))}.", file=sys.stderr)

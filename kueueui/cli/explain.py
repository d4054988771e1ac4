"""`kueueui explain` and `kubectl why`: prints verdicts from files, a cluster or a dashboard."""

import argparse
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
lazy from dataclasses import replace

from kueueui.cli import options
from kueueui.cli.errors import EXIT_NOT_FOUND, CommandError
from kueueui.terminal import print_diagnostic
lazy from kueueui.cli import cluster_reader, printers, wait
lazy from kueueui.cli.api_client import DashboardClient
lazy from kueueui.cli.first_answer import assess_jobs
lazy from kueueui.cli.job_selector import STUCK_STATES, JobSelector
lazy from kueueui.cli.printers import VerdictList
lazy from kueueui.cli.progress import show_progress
lazy from kueueui.cli.workers import WorkerSet, read_workers
lazy from kueueui.cluster.errors import ClusterError
lazy from kueueui.cluster.files import read_snapshot
lazy from kueueui.cluster.files.snapshots import pause_garbage_collection
lazy from kueueui.cluster.snapshot_reader import SnapshotReader
lazy from kueueui.diagnosis.engine import Engine, diagnose_snapshot
lazy from kueueui.formatting import format_list, format_quoted_list, parse_duration, pluralize_noun
lazy from kueueui.records.snapshot import Snapshot
lazy from kueueui.records.verdict import Verdict
lazy from kueueui.simulation.estimates.estimator import Estimator

type _VerdictLoader = Callable[[JobSelector], VerdictList]


def _parse_timeout(text: str) -> float:
    if (seconds := parse_duration(text)) is None:
        raise argparse.ArgumentTypeError("expected a duration such as 90s, 15m or 2h")
    return seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "job", nargs="*", metavar="[KIND/]NAME", help="a job or its parent object; omit it to list the pending jobs"
    )
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("-n", "--namespace", help="default: the context's; with --from or --server, all")
    scope.add_argument("-A", "--all-namespaces", action="store_true")
    parser.add_argument("-l", "--selector", default="", help="only jobs with these labels, such as team=vision")
    parser.add_argument("--all", action="store_true", help="list running and finished jobs too")
    polling = parser.add_mutually_exclusive_group()
    polling.add_argument("-w", "--watch", action="store_true", help="keep polling, and print each change")
    polling.add_argument(
        "--wait", action="store_true", help="exit with 0 when the jobs run, or 3 once one is blocked or has failed"
    )
    parser.add_argument(
        "--timeout", type=_parse_timeout, metavar="DURATION", help="with --wait, exit with 4 after this long"
    )
    options.add_source_arguments(parser)


def run_command(arguments: argparse.Namespace) -> int:
    options.validate_source_arguments(arguments)
    if (arguments.watch or arguments.wait) and arguments.files:
        option = "--watch" if arguments.watch else "--wait"
        raise CommandError(f"{option} needs a cluster or --server: a file does not change.")
    if arguments.timeout is not None and not arguments.wait:
        raise CommandError("--timeout requires --wait.")
    default_namespace = None
    if arguments.files:
        load_verdicts = partial(_load_from_files, arguments)
    elif arguments.server:
        load_verdicts = partial(_load_from_dashboard, arguments)
    else:
        load_verdicts = partial(_load_from_cluster, arguments)
        default_namespace = cluster_reader.get_client(arguments).namespace
    selector = JobSelector.from_arguments(arguments, default_namespace)
    if arguments.wait:
        timeout = math.inf if arguments.timeout is None else arguments.timeout
        exit_status, verdicts = wait.wait_for_jobs(load_verdicts, selector, timeout)
        _print_verdicts(verdicts, selector, arguments.format)
        return exit_status
    if arguments.watch:
        _watch_verdicts(load_verdicts, selector, arguments.format)
    else:
        _print_verdicts(load_verdicts(selector), selector, arguments.format)
    return 0


def _load_from_files(arguments: argparse.Namespace, selector: JobSelector) -> VerdictList:
    with pause_garbage_collection(), show_progress(lambda: f"Reading {format_list(arguments.files)}"):
        snapshot = read_snapshot(arguments.files, arguments.at, namespace=arguments.namespace or "default")
        covered_namespaces = snapshot.coverage.namespaces
        if covered_namespaces is not None and selector.namespace not in (None, *covered_namespaces):
            raise CommandError(f"The snapshot covers only these namespaces: {format_quoted_list(covered_namespaces)}.")
        return _diagnose_selected_jobs(snapshot, selector, read_workers(arguments, snapshot))


def _load_from_cluster(arguments: argparse.Namespace, selector: JobSelector) -> VerdictList:
    with pause_garbage_collection():
        engine = None
        with cluster_reader.open_snapshot_reader(cluster_reader.get_client(arguments)) as reader:
            if selector.namespace is None:
                cluster_reader.read_cluster(reader)
            elif selector.name:
                engine = _read_named_job(reader, selector, selector.namespace, not (arguments.watch or arguments.wait))
            else:
                cluster_reader.read_namespaces(reader, [selector.namespace])
        if not selector.name:
            _report_unread_kinds(reader.unread, selector)
        snapshot = reader.build_snapshot()
        workers = read_workers(arguments, snapshot, [selector.namespace] if selector.namespace else None)
        return _diagnose_selected_jobs(snapshot, selector, workers, None if workers.by_name else engine)


def _read_named_job(
    reader: SnapshotReader, selector: JobSelector, namespace: str, prints_first_answer: bool
) -> Engine | None:
    """Read until the verdict is final. Return an Engine that has diagnosed all that was read, if there is one."""
    for index, stage in enumerate(cluster_reader.read_job_in_stages(reader, namespace, selector.kind, selector.name)):
        snapshot = reader.build_snapshot()
        engine = diagnose_snapshot(snapshot)
        answer = assess_jobs(engine, selector.select_keys(snapshot, engine), stage.lacks_nodes)
        if answer.is_final:
            return engine
        if prints_first_answer and index == 0:
            answer.print_lines()
    return None


def _report_unread_kinds(unread_reasons: dict[str, str], selector: JobSelector) -> None:
    """Warn that a job list is incomplete if some job kinds are unread, and raise CommandError if all are."""
    job_kinds = [selector.kind.name] if selector.kind else ["Job", "Workload"]
    failures = [f"{pluralize_noun(kind)} ({unread_reasons[kind]})" for kind in job_kinds if kind in unread_reasons]
    if failures:
        message = f"Could not read {format_list(failures)} {selector.namespace_phrase}"
        if len(failures) == len(job_kinds):
            raise CommandError(f"{message}.")
        print_diagnostic(f"kueueui: {message}, so jobs may be missing.")


def _load_from_dashboard(arguments: argparse.Namespace, selector: JobSelector) -> VerdictList:
    is_workload_name = selector.kind and selector.kind.name == "Workload" and selector.name
    filters = {
        "namespace": selector.namespace or "",
        "kind": selector.kind.name if selector.kind and not is_workload_name else "",
        "q": selector.name,
        "label": arguments.selector,
        "state": "" if selector.all_states else ",".join(STUCK_STATES),
    }
    dashboard = DashboardClient(arguments.server)
    candidates: list[Verdict] = []
    with show_progress(lambda: f"Querying the dashboard: {len(candidates):,} jobs"):
        candidates.extend(dashboard.iter_jobs(filters))
    if arguments.wait and dashboard.freshness != "current":
        raise CommandError(f"The dashboard's data is {dashboard.freshness}.")
    dashboard.warn_unless_current()
    jobs = [job for job in candidates if selector.name in ("", job.workload if is_workload_name else job.name)]
    if selector.name and not jobs:
        # A dashboard has no verdict under the name of a job's pod or parent, so that object may exist.
        kind = selector.kind
        is_indirect = kind and (kind.is_parent or kind.name == "Pod") and not arguments.wait
        unread_reasons = {kind.name: "with --server, give the name of the job"} if kind and is_indirect else {}
        raise selector.build_not_found_error([job.name for job in candidates], unread_reasons)
    return VerdictList(dashboard.as_of, sorted(jobs, key=_get_sort_key))


def _diagnose_selected_jobs(
    snapshot: Snapshot, selector: JobSelector, workers: WorkerSet, engine: Engine | None = None
) -> VerdictList:
    engine = engine or diagnose_snapshot(workers.extend_snapshot(snapshot))
    keys = selector.select_keys(snapshot, engine)
    estimator = Estimator(engine, snapshot.deleted_records, snapshot.coverage.has_competing_workloads)
    if selector.name:
        pairs = [(engine.diagnoses[key], engine.render_verdict(key)) for key in keys]
        pairs.sort(key=lambda pair: _get_sort_key(pair[1]))
        jobs = [estimator.attach_estimate_and_alternatives(diagnosis, verdict) for diagnosis, verdict in pairs]
    else:
        jobs = [
            estimator.attach_estimate(diagnosis, verdict)
            for diagnosis, verdict in engine.iter_diagnoses_with_verdicts()
            if diagnosis.key in keys and selector.matches_state(verdict.state)
        ]
    return VerdictList(datetime.fromtimestamp(snapshot.now, UTC), list(map(workers.attach_progress, jobs)))


def _get_sort_key(job: Verdict) -> tuple[str, str, str]:
    return job.namespace, job.name, job.kind


def _print_verdicts(verdicts: VerdictList, selector: JobSelector, output_format: str) -> None:
    if output_format in ("json", "yaml"):
        printers.print_serialized(verdicts, output_format)
        return
    printer = printers.TextPrinter()
    if not verdicts.jobs:
        print_diagnostic(f"No {'' if selector.all_states else 'pending '}jobs found {selector.namespace_phrase}.")
    elif selector.name:
        printers.print_job_details(printer, verdicts.jobs, verdicts.as_of)
    else:
        printers.print_job_table(
            printer,
            verdicts.jobs,
            verdicts.as_of,
            with_namespace=selector.namespace is None,
            wide=output_format == "wide",
        )
    printer.flush()


def _watch_verdicts(load_verdicts: _VerdictLoader, selector: JobSelector, output_format: str) -> None:
    """Poll, and print each changed verdict. If `selector` names a job, stop when it finishes or is deleted."""
    previous_summaries: dict[str, tuple[str, str]] | None = None
    while True:
        started_at = time.monotonic()
        try:
            verdicts = load_verdicts(replace(selector, all_states=True))
        except (ClusterError, CommandError) as error:
            if previous_summaries is None or error.status == EXIT_NOT_FOUND:
                raise
            print_diagnostic(f"kueueui: {error} Retrying.")
        else:
            summaries = {job.uid: (job.summary, " ".join(cause.code for cause in job.causes)) for job in verdicts.jobs}
            if previous_summaries is None:
                selected = [job for job in verdicts.jobs if selector.matches_state(job.state)]
                _print_verdicts(VerdictList(verdicts.as_of, selected), selector, output_format)
            elif changed := [job for job in verdicts.jobs if previous_summaries.get(job.uid) != summaries[job.uid]]:
                _print_verdicts(VerdictList(verdicts.as_of, changed), selector, output_format)
            if selector.name and all(job.state == "finished" for job in verdicts.jobs):
                return
            previous_summaries = summaries
        time.sleep(wait.compute_poll_delay(started_at))

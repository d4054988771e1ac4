"""`kueueui serve`: runs the web server, and the background steps too unless Celery runs them."""

import argparse
import ipaddress
import os
import secrets
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from pathlib import Path

lazy from django.conf import settings
lazy from django.core.exceptions import ImproperlyConfigured
lazy from django.db import DatabaseError, connection

from kueueui.cli import options
from kueueui.cli.errors import CommandError
from kueueui.terminal import escape_controls

# Some of these import models, and must not be used before `bootstrap` has set Django up.
lazy from kueueui import wsgi
lazy from kueueui.cli.http_server import create_http_server
lazy from kueueui.cli.sqlite_file import is_corruption_error
lazy from kueueui.cli.workers import WorkerSet, read_workers
lazy from kueueui.cluster import kinds
lazy from kueueui.cluster.credentials import close_idle_connections, is_cluster_configured
lazy from kueueui.cluster.discovery import Discovery
lazy from kueueui.cluster.errors import ClusterError
lazy from kueueui.cluster.files import read_history
lazy from kueueui.cluster.worker_client import get_worker_client
lazy from kueueui.drivers import bootstrap
lazy from kueueui.drivers.processes import ChildProcessFailed, build_step_services, run_in_processes
lazy from kueueui.drivers.threads import run_steps_in_threads
lazy from kueueui.mirror.cluster_identity import describe_cluster_mismatch, describe_namespace_mismatch
lazy from kueueui.mirror.lease import revoke_all_leases
lazy from kueueui.mirror.status import read_mirror_state
lazy from kueueui.records.base import Timestamp
lazy from kueueui.records.snapshot import Coverage
lazy from kueueui.sample import load_sample
lazy from kueueui.sync.registry import get_enabled_steps
lazy from kueueui.sync.replay import TimedChange, replay_history
lazy from kueueui.sync.workers.progress import publish_progress
lazy from kueueui.verdicts.simulation_pool import create_pool

_CLUSTER_VARIABLES = (
    *("KUEUEUI_KUBECONFIG", "KUEUEUI_CONTEXT", "KUEUEUI_AS", "KUEUEUI_NAMESPACES", "KUEUEUI_WORKERS"),
    *("DATABASE_URL", "REDIS_URL"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_cluster_arguments(parser)
    options.add_worker_argument(parser)
    parser.add_argument(
        "-n", "--namespace", action="append", metavar="NAME", help="mirror only this namespace; may be repeated"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--from", action="append", dest="files", metavar="FILE", help="show a saved cluster; - is standard input"
    )
    source.add_argument("--sample", action="store_true", help="show the sample cluster, even if there is a kubeconfig")
    parser.add_argument(
        "--host", default="127.0.0.1", metavar="ADDRESS", help="the address to listen on (default: %(default)s)"
    )
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--read-only", action="store_true", help="write nothing to the cluster: no events and no actions"
    )


def run_command(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    file_option = "--from" if arguments.files else "--sample" if arguments.sample else ""
    if file_option and (options.has_cluster_arguments(arguments) or arguments.namespace):
        raise CommandError(f"{file_option} cannot be combined with --kubeconfig, --context, --as or --namespace.")
    with translate_startup_errors(), ExitStack() as stack:
        listener = stack.enter_context(_create_listener(arguments.host, arguments.port))
        bound_address, bound_port, *_ = listener.getsockname()
        is_loopback = ipaddress.ip_address(bound_address).is_loopback
        needs_token = is_loopback and not os.environ.get("KUEUEUI_OPERATOR_TOKEN")
        generated_token = secrets.token_urlsafe(32) if needs_token else ""
        url_host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
        _export_settings(arguments, url_host, generated_token)
        if file_option or not _is_cluster_requested():
            temporary_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="kueueui-"))
            _load_files_or_sample(arguments, Path(temporary_directory))
        else:
            _connect_to_cluster(is_loopback, arguments.namespace)
        _run_server(listener, f"http://{url_host}:{bound_port}", generated_token)
    return 0


@contextmanager
def translate_startup_errors() -> Iterator[None]:
    """Convert errors from the settings, the database and the filesystem into one-line CommandErrors."""
    try:
        yield
    except ImproperlyConfigured as error:
        raise CommandError(str(error)) from None
    except DatabaseError as error:
        if is_corruption_error(error):
            raise CommandError(
                f"The SQLite file {connection.settings_dict['NAME']} is corrupt ({error}). Load a backup with "
                "`kueueui restore --replace FILE`, or delete the file to start without the history and the audit log."
            ) from None
        raise CommandError(f"Cannot use the database: {str(error).splitlines()[0]}") from None
    except OSError as error:
        raise CommandError(f"Cannot use {error.filename or 'the data directory'}: {error.strerror}.") from None


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OverflowError:
        raise CommandError("--port must be between 0 and 65535.") from None
    except OSError as error:
        reason = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise CommandError(f"Cannot listen on {host}, port {port}: {reason}. Try another --port or --host.") from None


def _export_settings(arguments: argparse.Namespace, url_host: str, generated_token: str) -> None:
    """Copy the options to the environment variables that the settings read."""
    options.export_cluster_arguments(arguments)
    variables = {
        "KUEUEUI_READ_ONLY": "true" if arguments.read_only else "",
        "KUEUEUI_OPERATOR_TOKEN": generated_token,
        "KUEUEUI_WORKERS": _format_workers(arguments),
        "KUEUEUI_ALLOWED_HOSTS": f"{os.environ.get('KUEUEUI_ALLOWED_HOSTS', '')},{url_host}",
    }
    os.environ.update({name: value for name, value in variables.items() if value})


def _format_workers(arguments: argparse.Namespace) -> str:
    paths = options.parse_workers(arguments)
    if any("," in path for path in paths.values()):
        raise CommandError("--worker: for `serve`, a path cannot contain a comma.")
    return ",".join(f"{name}={path}" for name, path in paths.items())


def _is_cluster_requested() -> bool:
    """Return whether any setting implies a cluster. If so, a connection failure never falls back to the sample."""
    return is_cluster_configured() or any(map(os.environ.get, _CLUSTER_VARIABLES))


def _load_files_or_sample(arguments: argparse.Namespace, temporary_directory: Path) -> None:
    files = arguments.files
    replay_arguments, workers = _read_replay_arguments(arguments) if files else (None, None)
    bootstrap.set_up_for_file(temporary_directory, "file" if files else "sample")
    bootstrap.migrate_database()
    bootstrap.tune_interpreter()
    if replay_arguments:
        _print_line("Loading the saved cluster. Nothing is written to any cluster.")
        replay_history(*replay_arguments)
        for name, worker in workers.by_name.items() if workers else ():
            publish_progress(name, worker.engine, worker.snapshot.deleted_records)
    else:
        if arguments.sample:
            _print_line("Loading the sample cluster.")
        else:
            _print_line("There is no kubeconfig, so this is a sample cluster. To see your own, pass --kubeconfig FILE.")
        load_sample()


def _read_replay_arguments(
    arguments: argparse.Namespace,
) -> tuple[tuple[Iterator[TimedChange], Coverage, Timestamp], WorkerSet]:
    """Return the history as an iterator that holds the only reference to its records, so the replay frees them."""
    snapshot, history = read_history(arguments.files)
    workers = read_workers(arguments, snapshot)
    history += ((snapshot.now, record) for record in workers.export_records())
    return (iter(history), snapshot.coverage, snapshot.now), workers


def _connect_to_cluster(is_loopback: bool, namespaces: Sequence[str] | None) -> None:
    """Verify the cluster, set Django up and migrate the database."""
    kinds.get_all_kinds()  # raises now if KUEUEUI_JOB_KINDS is invalid
    bootstrap.validate_notification_settings()
    uses_celery = bool(os.environ.get("REDIS_URL"))
    client = bootstrap.get_client_from_environment()
    discovery = Discovery(client)
    if not uses_celery:
        if not _is_cluster_down(discovery):
            discovery.require_kueue()
        if is_loopback:  # no other process shares the sessions, so a generated key is sufficient
            bootstrap.ensure_secret_key()
    bootstrap.set_up_for_cluster()
    for name, kubeconfig in settings.KUEUEUI_WORKERS.items() if not uses_celery else ():
        get_worker_client(name, kubeconfig)  # raises now for an invalid kubeconfig, but sends no request
    bootstrap.migrate_database()
    mirror_state = read_mirror_state()
    if namespaces and not uses_celery and (message := describe_namespace_mismatch(mirror_state, namespaces)):
        raise CommandError(message)
    try:
        if message := describe_cluster_mismatch(mirror_state, discovery.get_cluster_uid(), client.server):
            raise CommandError(message)
    except ClusterError as error:
        if not uses_celery and mirror_state.diagnosed_at is None:
            raise
        # A restart during a cluster outage serves the stored verdicts, which are marked stale.
        _print_line(str(error))
    if not (uses_celery or settings.DATABASE_URL):
        revoke_all_leases()  # in SQLite, any existing lease belongs to a killed server
    _print_configuration(client.server, client.context, uses_celery)


def _is_cluster_down(discovery: Discovery) -> bool:
    try:
        discovery.get_cluster_uid()
    except ClusterError as error:
        return error.is_outage
    return False


def _print_configuration(server: str, context: str, uses_celery: bool) -> None:
    context_suffix = f' (context "{context}")' if context else ""
    namespace_suffix = f", only {', '.join(settings.KUEUEUI_NAMESPACES)}" if settings.KUEUEUI_NAMESPACES else ""
    _print_line(f"Cluster: {server}{context_suffix}{namespace_suffix}")
    if settings.KUEUEUI_WORKERS:
        _print_line(f"MultiKueue workers: {', '.join(settings.KUEUEUI_WORKERS)}")
    _print_line(f"Database: {connection.settings_dict['NAME']}")
    if uses_celery:
        _print_line("REDIS_URL is set, so this process only serves. Celery's beat and workers must run too.")
        _print_line(
            "Workers write Warning events on blocked jobs, unless they have KUEUEUI_READ_ONLY or KUEUEUI_EVENTS=false."
        )
    elif settings.KUEUEUI_EVENTS:
        _print_line(
            "kueueui writes Warning events on blocked jobs. --read-only or KUEUEUI_EVENTS=false turns that off."
        )
    elif settings.KUEUEUI_READ_ONLY:
        _print_line("Read-only: nothing is written to the cluster.")


def _run_server(listener: socket.socket, origin: str, generated_token: str) -> None:
    """Serve requests and run the embedded steps until SIGINT or SIGTERM."""
    settings.KUEUEUI_LINK_URL = settings.KUEUEUI_LINK_URL or origin
    # Load every module first, so that gc.freeze() includes it and the first request does not wait for imports.
    application = wsgi.application
    import_module(settings.ROOT_URLCONF)
    connection.close()
    bootstrap.tune_interpreter()
    try:
        with _run_background_work(listener):
            server = create_http_server(application, listener)
            _print_addresses(listener, origin, generated_token)
            server.run()
    except ChildProcessFailed as error:
        raise CommandError(str(error)) from None


def _run_background_work(listener: socket.socket) -> AbstractContextManager[None]:
    is_file = settings.KUEUEUI_SOURCE != "cluster"
    steps = [step for step in get_enabled_steps() if settings.KUEUEUI_EMBEDDED or (is_file and step.serves_requests)]
    if sys.platform != "linux":  # Windows cannot fork, and macOS's system libraries are unsafe after a fork
        return run_steps_in_threads(steps)
    close_idle_connections()
    return run_in_processes(build_step_services(steps) | {"simulations": create_pool().run_supervisor}, listener)


def _print_addresses(listener: socket.socket, origin: str, generated_token: str) -> None:
    home_url = f"{origin}{settings.FORCE_SCRIPT_NAME or ''}/"
    if generated_token:
        sign_in_url = f"{home_url}?token={generated_token}"
        _print_line(f"Open this link to sign in. Ctrl-C stops the dashboard.\n\n    {sign_in_url}\n")
    else:
        sign_in_hint = " (sign in with KUEUEUI_OPERATOR_TOKEN)" if settings.KUEUEUI_OPERATOR_TOKEN else ""
        _print_line(f"Serving {home_url}{sign_in_hint}")
    if ipaddress.ip_address(listener.getsockname()[0]).is_unspecified and not settings.KUEUEUI_PUBLIC_URL:
        _print_line("Browsers must use a host name that is in KUEUEUI_PUBLIC_URL or KUEUEUI_ALLOWED_HOSTS.")


def _print_line(line: str) -> None:
    print(*map(escape_controls, line.split("\n")), sep="\n", flush=True)

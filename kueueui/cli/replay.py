"""`kueueui check --replay`: replays the jobs that a dashboard, or a saved watch stream, has recorded."""

import argparse
import tempfile
import time
from pathlib import Path

from kueueui.cli.errors import CommandError
lazy from kueueui.cli import serve
lazy from kueueui.cli.api_client import DashboardClient
lazy from kueueui.cli.progress import show_progress
lazy from kueueui.cluster.files import Manifests, read_history
lazy from kueueui.drivers import bootstrap
lazy from kueueui.records.replay import ReplayResult
lazy from kueueui.simulation.check.defaulting import is_submission
lazy from kueueui.simulation.replay.period import InvalidPeriod, parse_period
lazy from kueueui.simulation.replay.runner import run_replay
lazy from kueueui.sync.replay import replay_history
lazy from kueueui.verdicts.store.replay_input import build_replay_input

_POLL_SECONDS = 0.5
_MAX_QUEUED_SECONDS = 3600


def validate_replay_arguments(arguments: argparse.Namespace) -> None:
    try:
        parse_period(arguments.replay)
    except InvalidPeriod as error:
        raise CommandError(f"--replay: {error}") from None
    if not (arguments.server or arguments.files):
        raise CommandError("--replay needs a history: give --server, or --from with a recorded watch stream.")
    if "-" in (arguments.files or ()):
        raise CommandError("--replay reads --from twice, so that cannot be standard input.")


def replay_manifests(arguments: argparse.Namespace, manifests: Manifests) -> ReplayResult:
    """The jobs among `manifests` are ignored."""
    indexes = [index for index, record in enumerate(manifests.records) if not is_submission(record)]
    if arguments.server:
        return _replay_on_server(arguments, b"\n".join(manifests.objects[index] for index in indexes))
    with serve.translate_startup_errors(), tempfile.TemporaryDirectory(prefix="kueueui-") as directory:
        with show_progress(lambda: "Loading the history"):
            snapshot, history = read_history(arguments.files, arguments.at)
            bootstrap.set_up_for_file(Path(directory), "file")
            bootstrap.migrate_database()
            replay_history(history, snapshot.coverage, snapshot.now)
            records = [manifests.records[index] for index in indexes]
            replay_input = build_replay_input(records, snapshot.now - parse_period(arguments.replay), snapshot.now)
        fractions = [0.0]
        with show_progress(lambda: f"Replaying: {fractions[-1]:.0%}"):
            return run_replay(replay_input, fractions.append)


def _replay_on_server(arguments: argparse.Namespace, manifest: bytes) -> ReplayResult:
    dashboard, started_at = DashboardClient(arguments.server), time.monotonic()
    replay = dashboard.create_replay(manifest, arguments.replay, arguments.namespace or "default")
    with show_progress(lambda: f"Replaying: {replay.progress:.0%}"):
        while not replay.result:
            if replay.error:
                raise CommandError(replay.error)
            if replay.state == "queued" and time.monotonic() - started_at > _MAX_QUEUED_SECONDS:
                raise CommandError(f"The replay did not start within {_MAX_QUEUED_SECONDS} s. Are the workers running?")
            time.sleep(_POLL_SECONDS)
            replay = dashboard.get_replay(replay.id)
    return replay.result

"""Runs a replay in a child process, where it holds neither the GIL nor the memory of pages and verdicts."""

import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from kueueui.records.replay import ReplayResult
from kueueui.simulation.replay.recorded_jobs import ReplayInput
lazy from kueueui.simulation.replay.runner import Outcomes, ProgressCallback, SetupRun, run_in_sequence, run_replay

_NICENESS = 5


class WorkerFailed(Exception):
    """The child process exited without a result. It has written any traceback to standard error."""


def run_replay_in_subprocess(replay_input: ReplayInput, report_progress: Callable[[float], None]) -> ReplayResult:
    """`report_progress` may raise, which kills the child."""
    # -P keeps the working directory out of the child's import path.
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[3]), *filter(None, sys.path)])
    }
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as child:
        assert child.stdin
        assert child.stdout
        try:
            with suppress(BrokenPipeError), child.stdin:
                pickle.dump(replay_input, child.stdin)
            for line in child.stdout:
                message: float | ReplayResult = msgspec.json.decode(line, type=float | ReplayResult)
                if isinstance(message, ReplayResult):
                    return message
                report_progress(message)
            raise WorkerFailed(f"The replay process exited with status {child.wait()}.")
        finally:
            child.kill()


def _run_in_parallel(runs: Sequence[SetupRun], report_progress: ProgressCallback) -> list[Outcomes]:
    """Run the second of two `runs` in a fork. They take about equally long, so the progress is that of the first."""
    if len(runs) != 2 or os.process_cpu_count() == 1:
        return run_in_sequence(runs, report_progress)
    context, parent_id = multiprocessing.get_context("fork"), os.getpid()
    receiver, sender = context.Pipe(duplex=False)

    def exit_if_orphaned(fraction: float) -> None:
        if os.getppid() != parent_id:
            sys.exit(1)

    def run_second() -> None:
        receiver.close()  # so that sending fails, rather than blocks, once the parent is killed
        sender.send(runs[1](exit_if_orphaned))

    gc.freeze()  # a collection would write to every object, and so copy the pages that both processes share
    context.Process(target=run_second, daemon=True).start()
    sender.close()  # so that receiving fails if the fork exits without a result
    return [runs[0](report_progress), receiver.recv()]


def _write_message(message: float | ReplayResult) -> None:
    """Raises BrokenPipeError once the parent has exited, which ends the child."""
    sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    os.nice(_NICENESS)
    gc.set_threshold(100_000, 50, 100)
    _write_message(run_replay(pickle.load(sys.stdin.buffer), _write_message, _run_in_parallel))

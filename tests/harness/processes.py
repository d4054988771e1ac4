"""Program lookup, background processes and polling."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from unittest import SkipTest

from tests.harness.environment import ROOT

_DEBIAN_PACKAGES = {
    "chromium": "chromium",
    "pgbouncer": "pgbouncer",
    "promtool": "prometheus",
}


def find_program(name: str) -> str:
    """Return the path of the executable `name`, or skip the test if it is not installed."""
    postgresql = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    directories = [*os.get_exec_path(), *postgresql, "/usr/sbin", ROOT / ".tools/bin"]
    if path := shutil.which(name, path=os.pathsep.join(map(str, directories))):
        return path
    if package := _DEBIAN_PACKAGES.get(name):
        raise SkipTest(f"{name} is not installed: `apt-get install {package}`, or your system's equivalent")
    raise SkipTest(f"{name} is not installed: `make tools` gets it from conda-forge, with micromamba")


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(predicate, timeout: float = 30, ignored_errors=(AssertionError,), interval: float = 0.05):
    """Call `predicate` until its result is truthy, and return it. `ignored_errors` are raised only after `timeout`."""
    deadline = time.monotonic() + timeout
    while True:
        is_expired = time.monotonic() > deadline
        try:
            if result := predicate():
                return result
        except ignored_errors:
            if is_expired:
                raise
        if is_expired:
            raise AssertionError(f"{predicate.__qualname__} still returned {result!r} after {timeout} s")
        time.sleep(interval)


class Process:
    """A subprocess that logs to a file. Its process group is killed when this process exits, even by SIGKILL."""

    def __init__(self, command, log: Path, **options) -> None:
        self.command, self.log_file, self._options = [str(argument) for argument in command], log, options
        self.start()

    def start(self) -> None:
        with self.log_file.open("ab") as log:
            self.popen = subprocess.Popen(
                self.command,
                **{"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | self._options,
                start_new_session=True,
            )
        # Its `read` returns when our end of the pipe closes, which even SIGKILL cannot prevent.
        self._reaper = subprocess.Popen(
            ["sh", "-c", f"read _; kill -s KILL -- -{self.pid} 2>/dev/null"],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_) -> None:
        self.stop()
        if error_type:
            print(self.log[-20_000:])

    @property
    def pid(self) -> int:
        return self.popen.pid

    def list_pids(self) -> list[int]:
        """Return the ids of this process and its descendants, without zombies. Needs Linux."""
        pids = []
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(FileNotFoundError, ProcessLookupError):
                state, _, group_id, *_ = (path / "stat").read_bytes().rpartition(b")")[2].split()
                if int(group_id) == self.pid and state != b"Z":
                    pids.append(int(path.name))
        return sorted(pids)

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def wait_until(self, ready, timeout: float = 120, ignored_errors=(OSError,)):
        """Like the function `wait_until`, but fail as soon as the program exits, with the end of its log."""

        def check_while_running():
            if self.popen.poll() is not None:
                raise RuntimeError(f"{self.command[0]} exited with status {self.popen.returncode}")
            return ready()

        try:
            return wait_until(check_while_running, timeout, ignored_errors, interval=0.1)
        except Exception as error:
            error.add_note(f"The end of {self.log_file}:\n{self.log[-4000:]}")
            raise

    def send_signal(self, signal_number: int) -> None:
        """Send a signal, such as SIGSTOP or SIGCONT, to the process group."""
        os.killpg(self.pid, signal_number)

    def stop(self, signal_number: int = signal.SIGKILL) -> int:
        """Send `signal_number`, kill what remains of the process group, and return the exit status."""
        self.popen.send_signal(signal_number)
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(30)
        self._reaper.stdin.close()
        self._reaper.wait()
        return self.popen.wait()

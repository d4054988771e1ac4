"""Runs kueueui as deployed on each database, and reads its resource usage and database externally."""

import os
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psycopg

from tests.harness import ROOT, Cluster, Dashboard, PostgreSQL, Process, Redis, build_product_environment
from tests.harness.dashboard import SCRIPTS_DIRECTORY
from tests.harness.environment import SECRET_KEY

DATABASES = {
    "sqlite": "SQLite: `kueueui serve` alone",
    "postgresql": "PostgreSQL and Redis: beat, two workers and one web process",
}


def _write_kubeconfig(cluster: Cluster, *roles: str) -> Path:
    user = cluster.create_user()
    cluster.bind_shipped_roles(user, *roles)
    return cluster.write_kubeconfig(user)


class Deployment(ExitStack):
    """`__enter__` starts the processes on an empty database, and returns when every job has a verdict."""

    def __init__(
        self, database: str, cluster: Cluster, home: Path, workers: Mapping[str, Cluster] | None = None
    ) -> None:
        super().__init__()
        self.database, self._home, self._database_url = database, home, ""
        kubeconfig = _write_kubeconfig(cluster, "read", "events", "actions")
        self._settings = {"KUBECONFIG": kubeconfig, "KUEUEUI_SECRET_KEY": SECRET_KEY}
        if workers:
            specs = (f"{name}={_write_kubeconfig(worker, 'read')}" for name, worker in workers.items())
            self._settings["KUEUEUI_WORKERS"] = ",".join(specs)
        self.processes: list[Process] = []

    def __enter__(self) -> Deployment:
        try:
            self._start_processes()
        except BaseException:
            self.close()
            raise
        return self

    def _start_processes(self) -> None:
        self._home.mkdir()
        if self.database == "postgresql":
            self._database_url = self.enter_context(PostgreSQL(durable=True)).create_database()
            self._settings |= {
                "DATABASE_URL": self._database_url,
                "REDIS_URL": self.enter_context(Redis(self._home)).url,
            }
        start_time = time.perf_counter()
        if self.database == "postgresql":
            environment = build_product_environment(self._home, self._settings)
            migrate = [SCRIPTS_DIRECTORY / "django-admin", "migrate", "--settings=kueueui.settings", "--verbosity=0"]
            subprocess.run(migrate, env=environment, check=True)
            for index, role in enumerate((["beat"], ["worker", "--hostname=a"], ["worker", "--hostname=b"])):
                command = [SCRIPTS_DIRECTORY / "celery", "--app=kueueui.drivers.celery", *role]
                self._add_process(Process(command, self._home / f"celery-{index}.log", env=environment))
        self.web = Dashboard(home=self._home, env=self._settings)
        self._add_process(self.web)
        self.web.wait_until_ready(timeout=3600)
        self.first_sync_seconds = time.perf_counter() - start_time

    def _add_process(self, process: Process) -> None:
        self.processes.append(self.enter_context(process))

    def run_module(self, module: str, *arguments: object) -> None:
        """Run a Python module with Django's settings, on this deployment's database."""
        environment = self.web.env | {"DJANGO_SETTINGS_MODULE": "kueueui.settings"}
        if not self._database_url:
            environment["KUEUEUI_SQLITE_FILE"] = str(next(self.web.data_dir.rglob("*.sqlite3")))
        subprocess.run([sys.executable, "-m", module, *map(str, arguments)], env=environment, cwd=ROOT, check=True)

    def query_integer(self, query: str) -> int:
        if self._database_url:
            connection = psycopg.connect(self._database_url)
        else:
            connection = sqlite3.connect(next(self.web.data_dir.rglob("*.sqlite3")), timeout=60)
        with closing(connection):
            return connection.execute(query).fetchone()[0] or 0

    def get_cpu_seconds(self) -> float:
        """Return the total user and system CPU time of kueueui's processes, and of their children that have exited."""
        statistics = (text.rpartition(")")[2].split() for text in self._read_process_files("stat").values())
        return sum(int(ticks) for fields in statistics for ticks in fields[11:15]) / os.sysconf("SC_CLK_TCK")

    def get_memory_mib(self, field: str = "VmRSS") -> dict[int, float]:
        """Return `field` of /proc/PID/status by process id. VmHWM is the peak resident set size."""
        return {
            pid: int(status.partition(f"{field}:")[2].split()[0]) / 1024
            for pid, status in self._read_process_files("status").items()
            if field in status  # a zombie has none
        }

    def get_process_names(self) -> dict[int, str]:
        """Return the name of each process by its id. The children of `serve` are named after their steps."""
        return {pid: name.strip() for pid, name in self._read_process_files("comm").items()}

    @contextmanager
    def track_peak_memory(self) -> Iterator[dict[int, float]]:
        """Yield each process's peak in MiB, which is sampled during the block to include short-lived processes."""
        peaks, is_finished = self.get_memory_mib("VmHWM"), threading.Event()

        def sample_peaks() -> None:
            while not is_finished.wait(0.25):
                peaks.update(self.get_memory_mib("VmHWM"))

        thread = threading.Thread(target=sample_peaks)
        thread.start()
        try:
            yield peaks
        finally:
            is_finished.set()
            thread.join()

    def _read_process_files(self, name: str) -> dict[int, str]:
        contents = {}
        for pid in (pid for process in self.processes for pid in process.list_pids()):
            with suppress(FileNotFoundError, ProcessLookupError):  # it has exited
                contents[pid] = Path(f"/proc/{pid}/{name}").read_text()
        return contents

"""PostgreSQL, PgBouncer and Redis on loopback."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg
import redis

from tests.harness.processes import Process, find_free_port, find_program


class _Server:
    """`stop()` and then `start()` restart the server on the same port."""

    process: Process

    def start(self) -> None:
        self.process.start()
        self._wait_until_ready()

    def restart(self) -> None:
        self.stop()
        self.start()

    def __exit__(self, *_) -> None:
        self.stop()


class PostgreSQL(_Server):
    def __init__(self, durable: bool = False) -> None:
        self.port, self._durable = find_free_port(), durable

    def __enter__(self) -> PostgreSQL:
        initdb = Path(find_program("initdb")).resolve()
        postgres = initdb.with_name("postgres")  # PATH may lead to another major version
        # PostgreSQL refuses to run as root, and other users cannot read pytest's temporary directories.
        self.directory = Path(tempfile.mkdtemp(prefix="kueueui-postgresql-"))
        options = {"cwd": self.directory}
        if os.geteuid() == 0:
            shutil.chown(self.directory, "nobody")
            options["user"] = "nobody"
        initdb_flags = ["--username=kueueui", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        subprocess.run([initdb, "--pgdata=data", *initdb_flags], check=True, stdout=subprocess.DEVNULL, **options)
        settings = [f"--port={self.port}", "--listen_addresses=127.0.0.1", "--unix_socket_directories="]
        settings += [] if self._durable else ["--fsync=off", "--full_page_writes=off"]
        self.process = Process([postgres, "-D", "data", *settings], self.directory / "log", **options)
        self._wait_until_ready()
        return self

    def __exit__(self, *_) -> None:
        self.stop()
        shutil.rmtree(self.directory)

    def stop(self) -> None:
        """An immediate shutdown, which the next start treats as a crash."""
        self.process.stop(signal.SIGQUIT)

    def get_url(self, database: str = "postgres") -> str:
        return f"postgres://kueueui@127.0.0.1:{self.port}/{database}"

    def create_database(self) -> str:
        """Create an empty database and return its DATABASE_URL."""
        name = f"kueueui_{secrets.token_hex(4)}"
        self._execute(f"CREATE DATABASE {name}")
        return self.get_url(name)

    def _execute(self, statement: str) -> bool:
        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            return bool(connection.execute(statement))

    def _wait_until_ready(self) -> None:
        self.process.wait_until(lambda: self._execute("SELECT 1"), ignored_errors=(psycopg.OperationalError,))


class PgBouncer(_Server):
    """Transaction pooling in front of `postgresql`, rotating through the server connections."""

    POOL_SIZE = 4

    def __init__(self, postgresql: PostgreSQL) -> None:
        self._postgresql, self.port = postgresql, find_free_port()

    def __enter__(self) -> PgBouncer:
        directory = self._postgresql.directory
        (directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._postgresql.port} user=kueueui\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\nauth_type = any\n"
            f"pool_mode = transaction\nserver_round_robin = 1\ndefault_pool_size = {self.POOL_SIZE}\n"
        )
        options = {"user": "nobody"} if os.geteuid() == 0 else {}
        command = [find_program("pgbouncer"), "pgbouncer.ini"]
        self.process = Process(command, directory / "pgbouncer.log", cwd=directory, **options)
        self.process.wait_until(lambda: "process up" in self.process.log)
        return self

    def stop(self) -> None:
        self.process.stop()

    def open_pool(self, direct_url: str) -> str:
        """Open all server connections for the database at `direct_url`, and return its URL through PgBouncer."""
        url = direct_url.replace(f":{self._postgresql.port}/", f":{self.port}/")
        with ExitStack() as stack:
            for _ in range(self.POOL_SIZE):
                stack.enter_context(psycopg.connect(url)).execute("SELECT 1")  # the transaction pins a connection
        return url


class Redis(_Server):
    """A Redis server without persistence, so a restart loses its data."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.port = directory, find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)

    def __enter__(self) -> Redis:
        command = [find_program("redis-server"), "--bind", "127.0.0.1", "--port", self.port, "--save", ""]
        self.process = Process(command, self.directory / "redis.log", cwd=self.directory)
        self._wait_until_ready()
        return self

    def stop(self) -> None:
        self.process.stop()

    def _wait_until_ready(self) -> None:
        self.process.wait_until(self.client.ping, ignored_errors=(redis.ConnectionError,))

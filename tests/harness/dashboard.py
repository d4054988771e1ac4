"""The `kueueui` command, run as its users run it."""

import subprocess
import sys
from pathlib import Path

import requests

from tests.harness.environment import OPERATOR_TOKEN, build_product_environment
from tests.harness.processes import Process, find_free_port

SCRIPTS_DIRECTORY = Path(sys.executable).parent


def run_kueueui(*arguments, home: Path, env: dict | None = None, **options) -> subprocess.CompletedProcess:
    """Run `kueueui` with `arguments` and wait for it to exit."""
    command = [SCRIPTS_DIRECTORY / "kueueui", *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": 120, "cwd": home} | options
    return subprocess.run(command, env=build_product_environment(home, env), **options)


class HttpClient:
    def __init__(self, port: int) -> None:
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def request(self, method: str, path: str, token: str | None = OPERATOR_TOKEN, **options) -> requests.Response:
        """Send a request with a bearer token, the operator's by default. Redirects are not followed."""
        with requests.Session() as session:
            session.trust_env = False
            if token:
                session.headers["Authorization"] = f"Bearer {token}"
            return session.request(method, self.url + path, **{"timeout": 60, "allow_redirects": False} | options)

    def get(self, path: str, **options) -> requests.Response:
        return self.request("GET", path, **options)

    def post(self, path: str, **options) -> requests.Response:
        return self.request("POST", path, **options)


class Dashboard(HttpClient, Process):
    """`kueueui serve` on a free port. `stop()` and then `start()` restart it with the same port and data."""

    def __init__(
        self, *arguments, home: Path, env: dict | None = None, port: int = 0, scripts: Path = SCRIPTS_DIRECTORY
    ):
        HttpClient.__init__(self, port or find_free_port())
        self.env = build_product_environment(home, env)
        self.data_dir = home / "data"
        command = [scripts / "kueueui", "serve", "--port", self.port, *arguments]
        Process.__init__(self, command, home / f"serve-{self.port}.log", env=self.env, cwd=home)

    def wait_until_ready(self, timeout: float = 120) -> Dashboard:
        self.wait_until(lambda: self.get("/readyz", token=None).ok, timeout)
        return self

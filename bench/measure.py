"""Timing helpers, and the Markdown format of a measurement."""

import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass

import requests

from tests.harness import OPERATOR_TOKEN, Cluster


@dataclass
class Measurement:
    label: str
    value: float
    limit: float | None  # the maximum value that meets the goal
    unit: str = "s"
    basis: str = ""  # how `limit` was derived, or other context

    def format_markdown(self) -> str:
        goal = "" if self.limit is None else format_value(self.limit, self.unit)
        met = "" if self.limit is None else "yes" if self.value <= self.limit else "**no**"
        return f"| {self.label} | {format_value(self.value, self.unit)} | {goal} | {met} | {self.basis} |"


TABLE_HEADER = "| What | Measured | Goal: at most | Met | Basis |\n|---|--:|--:|---|---|"


def format_value(value: float, unit: str = "s") -> str:
    if unit == "s" and value < 1:
        value, unit = value * 1000, "ms"
    return f"{value:,.0f} {unit}".strip() if value >= 100 or value == int(value) else f"{value:.3g} {unit}".strip()


def measure_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_median(function: Callable[[], object], run_count: int) -> float:
    return statistics.median(measure_call(function) for _ in range(run_count))


def measure_command(command: list, run_count: int, **options) -> float:
    return measure_median(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options), run_count)


def compute_p95(values: list[float]) -> float:
    return statistics.quantiles(values, n=20, method="inclusive")[-1]


class KubectlBaseline:
    """Derives goals from kubectl's timings. `cache` holds seconds by arguments, because a command can take minutes."""

    def __init__(self, cluster: Cluster, run_count: int, cache: dict[str, float]) -> None:
        self._command, self._run_count, self._cache = cluster.build_kubectl_command(), run_count, cache
        measure_command([*self._command, "api-resources"], 1)  # warm the discovery cache, as on a user's machine

    def compute_goal(self, arguments: str, speedup: float = 1, run_count: int = 0) -> tuple[float, str]:
        """Return the time of `kubectl <arguments>` divided by `speedup`, and a description of that goal."""
        if arguments not in self._cache:
            self._cache[arguments] = measure_command([*self._command, *arguments.split()], run_count or self._run_count)
        fraction = f"1/{speedup} of " if speedup > 1 else f"{1 / speedup:g} times " if speedup < 1 else ""
        seconds = self._cache[arguments]
        return seconds / speedup, f"{fraction}`kubectl {arguments}`, {format_value(seconds)}"


class DashboardSession(requests.Session):
    """One user's HTTP session with the dashboard."""

    def __init__(self, url: str, token: str = OPERATOR_TOKEN) -> None:
        super().__init__()
        self._url, self.trust_env = url, False
        if token:
            self.headers["Authorization"] = f"Bearer {token}"

    def get_page(self, path: str, expected_statuses: tuple[int, ...] = (200,), **headers: str) -> requests.Response:
        response = self.get(self._url + path, headers=headers, timeout=600, allow_redirects=False)
        if response.status_code not in expected_statuses:
            raise requests.HTTPError(
                f"GET {path} returned {response.status_code}, expected {expected_statuses}: {response.text[:200]}"
            )
        return response

    def measure_page(self, path: str, run_count: int = 7) -> float:
        return measure_median(lambda: self.get_page(path), run_count)

"""Emulates concurrent users. Each signs in and polls one page, as static/polling.js does in a browser."""

import random
import re
import statistics
import threading
import time
from contextlib import AbstractContextManager

import requests

from bench.churn import run_in_background
from bench.measure import DashboardSession
from bench.plan import Plan
from tests.harness import Cluster, build_rbac_rule

USER_COUNT = 100


class PollingUser:
    def __init__(self, url: str, token: str, path: str) -> None:
        self.poll_count, self.errors = 0, []
        self._path, self._last_headers, self._session = path, {}, DashboardSession(url, token="")
        form = self._session.get_page("/sign-in/").text
        csrf_token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', form)[1]
        self._session.post(
            f"{url}/sign-in/", {"token": token, "csrfmiddlewaretoken": csrf_token}, allow_redirects=False
        )
        self._poll_interval = float(re.search(r'data-every="([\d.]+)"', self._session.get_page(path).text)[1])
        self._poll_page()

    def poll_until_stopped(self, stop_event: threading.Event) -> None:
        delay = random.random() * self._poll_interval
        with self._session:
            while not stop_event.wait(delay):
                self.poll_count, delay = self.poll_count + 1, self._poll_interval
                try:
                    self._poll_page()
                except requests.RequestException as error:
                    self.errors.append(str(error))

    def _poll_page(self) -> None:
        headers = {name: self._last_headers.get(name, "") for name in ("Live-Stamp", "Live-Digest")}
        self._last_headers = self._session.get_page(self._path, expected_statuses=(200, 204), **headers).headers


class UserPool:
    """USER_COUNT users: 10% can list all namespaces and the rest one. Half of them poll a job's page."""

    def __init__(self, cluster: Cluster, plan: Plan, url: str) -> None:
        generator, sessions = random.Random(0), []
        for index, job in enumerate(
            generator.choices([job for job in plan.jobs if job.state == "pending"], k=USER_COUNT)
        ):
            user, is_admin = cluster.create_user(), index % 10 == 0
            cluster.grant_rules(
                user,
                build_rbac_rule("list", "workloads", "kueue.x-k8s.io"),
                namespace=None if is_admin else job.namespace,
            )
            job_path = f"/jobs/{job.namespace}/job/{job.name}/"
            sessions.append((cluster.tokens[user], generator.choice(("/", "/jobs/", job_path, job_path))))
        # Grant all permissions before any sign-in, because the dashboard caches authorization results.
        self.users = [PollingUser(url, token, path) for token, path in sessions]

    def poll_in_background(self) -> AbstractContextManager[None]:
        return run_in_background([user.poll_until_stopped for user in self.users])


def measure_pages(url: str, pages: dict[str, str], duration: float) -> dict[str, float]:
    """Request `pages` (paths by name) in rotation for `duration` seconds, and return the median time of each."""
    durations: dict[str, list[float]] = {name: [] for name in pages}
    deadline = time.monotonic() + duration
    with DashboardSession(url) as session:
        while time.monotonic() < deadline:
            for name, path in pages.items():
                time.sleep(0.25)
                durations[name].append(session.measure_page(path, run_count=1))
    return {name: statistics.median(samples) for name, samples in durations.items()}

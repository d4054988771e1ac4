"""Times a change on a worker until the manager's verdict shows it, and the pages of a dashboard with workers."""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from bench import manifests
from bench.churn import Churn
from bench.cluster import get_cache_directory, load_plan, run_loaded_cluster
from bench.cluster_benchmarks import ClusterBenchmarks, get_job_path
from bench.deployment import Deployment
from bench.generate import build_cluster_queue
from bench.measure import DashboardSession, KubectlBaseline, Measurement, compute_p95, format_value
from bench.multikueue.churn import DispatchWriter
from bench.multikueue.generate import WORKERS, Federation, get_worker
from bench.plan import Job
from tests.harness import Cluster, wait_until

_LATENCY_GOAL_SECONDS = 1


def measure_multikueue(options: argparse.Namespace, database: str, directory: Path) -> Iterator[Measurement]:
    cache_directory = get_cache_directory(options, directory, prefix="multikueue-")
    federation = Federation(load_plan(options, cache_directory))
    sources = {"manager": federation.iter_manager_objects()} | {
        name: federation.iter_worker_objects(name) for name in WORKERS
    }
    with ExitStack() as stack:

        def start_cluster(name: str) -> Cluster:
            return stack.enter_context(run_loaded_cluster(sources[name], cache_directory / name, directory / name))

        with ThreadPoolExecutor(len(sources)) as executor:
            workers = dict(zip(sources, executor.map(start_cluster, sources), strict=True))
        manager = workers.pop("manager")
        deployment = stack.enter_context(Deployment(database, manager, directory / "home", workers))
        yield from _MultiKueueBenchmark(federation, manager, workers, deployment, options).measure_all()


class _MultiKueueBenchmark:
    def __init__(
        self,
        federation: Federation,
        manager: Cluster,
        workers: Mapping[str, Cluster],
        deployment: Deployment,
        options: argparse.Namespace,
    ) -> None:
        self._federation, self._manager, self._workers = federation, manager, workers
        self._deployment, self._options = deployment, options
        self._session = DashboardSession(deployment.web.url)
        kubectl = KubectlBaseline(manager, options.runs, cache={})
        self._suite = ClusterBenchmarks(manager, federation.plan, deployment, kubectl, options)

    def measure_all(self) -> Iterator[Measurement]:
        yield self._measure_sync()
        yield from self._measure_pages()
        yield from self._measure_latencies()
        yield self._suite.measure_peak_memory()

    def _measure_sync(self) -> Measurement:
        federation, start_time = self._federation, time.perf_counter()
        for job in (federation.offered_jobs[0], federation.offered_jobs[-1]):
            self._wait_for_verdict(job, lambda verdict: sum(bool(row["position"]) for row in verdict["workers"]) == 4)
        seconds = self._deployment.first_sync_seconds + time.perf_counter() - start_time
        basis = f"{len(federation.running_jobs):,} jobs run, and {len(federation.offered_jobs):,} wait on all workers"
        basis += f"; {format_value(self._deployment.get_cpu_seconds())} of processor time"
        return Measurement("From an empty database to all verdicts, with the workers'", seconds, None, basis=basis)

    def _measure_pages(self) -> Iterator[Measurement]:
        """The rows `lists` and `job`, with the goals of one cluster, and the pages that only a manager has."""
        suite = self._suite
        suite.wait_until_idle()
        list_rows, job_rows = list(suite.measure_lists()), list(suite.measure_job())
        yield from list_rows + job_rows
        for label, path, limit in (
            ("The page of a job that waits on four workers", self._build_offered_job_path(), job_rows[0].limit),
            ("The jobs of one worker", f"/jobs/?cluster={WORKERS[0]}", list_rows[0].limit),
            ("The clusters page", "/clusters/", list_rows[0].limit),
        ):
            yield Measurement(label, self._session.measure_page(path), limit)

    def _build_offered_job_path(self) -> str:
        return f"/jobs/{get_job_path(self._federation.offered_jobs[-1])}/"

    def _measure_latencies(self) -> Iterator[Measurement]:
        federation, generator = self._federation, random.Random(0)
        churn = Churn(self._manager, federation.plan, partial(DispatchWriter, workers=self._workers))
        # The churn replaces only jobs with one pod.
        running_jobs = [job for job in federation.running_jobs if job.pod_count == 2]
        offered_jobs = [job for job in federation.offered_jobs if job.queue is not federation.plan.queues[0]]
        latencies: dict[str, list[float]] = {"a pod": [], "a ClusterQueue": []}
        start_time, cpu_before = time.monotonic(), self._deployment.get_cpu_seconds()
        with churn.run_writers():
            while time.monotonic() < start_time + self._options.seconds:
                running_job, offered_job, worker = map(generator.choice, (running_jobs, offered_jobs, WORKERS))
                for is_broken in (True, False):
                    latencies["a pod"].append(self._measure_pod_change(running_job, is_broken))
                    time.sleep(generator.random() / 4)  # jitter avoids synchronising with the steps' loops
                    latencies["a ClusterQueue"].append(self._measure_queue_change(offered_job, worker, is_broken))
                    time.sleep(generator.random() / 4)
        cpu_percent = 100 * (self._deployment.get_cpu_seconds() - cpu_before) / (time.monotonic() - start_time)
        for subject, values in latencies.items():
            basis = (
                f"{len(values)} changes timed at {churn.writes_per_second:.0f} background writes per second; "
                f"the median is {format_value(statistics.median(values))}"
            )
            label = f"From a change to {subject} on a worker to the manager's verdict, 95th percentile"
            yield Measurement(label, compute_p95(values), _LATENCY_GOAL_SECONDS, basis=basis)
        yield Measurement("Meanwhile: processor time", cpu_percent, None, "% of a core", "all of kueueui's processes")

    def _measure_pod_change(self, job: Job, is_broken: bool) -> float:
        pod, worker = manifests.build_pods(job)[0], get_worker(job)
        status = pod["status"]
        if is_broken:
            failure = {"ready": False, "state": {"waiting": {"reason": "ImagePullBackOff"}}}
            status = {"phase": "Pending", "containerStatuses": [status["containerStatuses"][0] | failure]}
        write = partial(self._workers[worker].set_status, pod, status)
        return self._measure_change(write, job, worker, "image-pull-failing", is_broken)

    def _measure_queue_change(self, job: Job, worker: str, is_broken: bool) -> float:
        queue = build_cluster_queue(self._federation.plan, job.queue, created_at=0)
        write = partial(self._workers[worker].patch, queue, {"spec": {"stopPolicy": "Hold" if is_broken else "None"}})
        return self._measure_change(write, job, worker, "cluster-queue-stopped", is_broken)

    def _measure_change(self, write: Callable[[], object], job: Job, worker: str, code: str, is_present: bool) -> float:
        """Return the seconds from calling `write` until the job's row for `worker` has gained or lost `code`."""

        def is_updated(verdict: dict) -> bool:
            rows = (row for row in verdict["workers"] if row["cluster"] == worker)
            return any(cause["code"] == code for row in rows for cause in row["causes"]) == is_present

        start_time = time.perf_counter()
        write()
        self._wait_for_verdict(job, is_updated)
        return time.perf_counter() - start_time

    def _wait_for_verdict(self, job: Job, predicate: Callable[[dict], bool]) -> None:
        wait_until(lambda: predicate(self._session.get_page(f"/api/v1/jobs/{get_job_path(job)}").json()), timeout=600)

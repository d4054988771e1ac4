"""The benchmarks that need a cluster. `ClusterBenchmarks.measure_NAME` implements `--rows NAME`."""

import random
import re
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from multiprocessing import get_context

from bench import manifests
from bench.churn import Churn, JobWriter
from bench.concurrent_users import USER_COUNT, UserPool, measure_pages
from bench.deployment import Deployment
from bench.measure import DashboardSession, KubectlBaseline, Measurement, compute_p95, format_value
from bench.plan import Job, Plan
from kueueui.cluster.kinds import get_all_kinds
from kueueui.time_ranges import DAY, get_month_start
from tests.harness import Cluster, wait_until

_LIST_WORKLOADS_ARGUMENTS = "get workloads -A"
USAGE_NAMESPACE_COUNT = 2000
_SORT_ORDERS = ("state", "-created", "name", "namespace", "queue", "cause", "-priority", "-gpus")
_REVISION_QUERY = "SELECT revision FROM verdicts_progress"


class ClusterBenchmarks:
    def __init__(self, cluster: Cluster, plan: Plan, deployment: Deployment, kubectl: KubectlBaseline, options) -> None:
        self._cluster, self._plan, self._deployment = cluster, plan, deployment
        self._kubectl, self._options = kubectl, options
        self._session = DashboardSession(deployment.web.url)
        self._churn = Churn(cluster, plan)
        self._long_queue = plan.queues[0]
        self._pending_jobs = [job for job in plan.jobs if job.state == "pending" and job.queue is self._long_queue]

    def measure_sync(self) -> Iterator[Measurement]:
        limit, basis = self._kubectl.compute_goal("get jobs,workloads,pods -A -o json", speedup=2)
        yield Measurement(
            "From an empty database to all verdicts", self._deployment.first_sync_seconds, limit, basis=basis
        )

    def measure_idle(self) -> Iterator[Measurement]:
        deployment = self._deployment
        self.wait_until_idle()
        revision = deployment.query_integer(_REVISION_QUERY)
        list_count, cpu_before = self._count_list_requests(), deployment.get_cpu_seconds()
        time.sleep(self._options.seconds)
        cpu_percent = 100 * (deployment.get_cpu_seconds() - cpu_before) / self._options.seconds
        yield Measurement("Idle: processor time", cpu_percent, 2, "% of a core", "all of kueueui's processes together")
        yield Measurement("Idle: lists repeated", self._count_list_requests() - list_count, 0, "")
        yield Measurement("Idle: jobs rewritten", self._count_rewritten_jobs(revision), 0, "")

    def measure_lists(self) -> Iterator[Measurement]:
        job = self._pending_jobs[0]
        filters = [
            *("state=waiting", "state=blocked", "cause=quota-in-use", "cause=workload-priority-class-missing"),
            *(f"namespace={job.namespace}", f"queue={job.queue.name}", "kind=job", "priority_class=high"),
            *("label=app.kubernetes.io/name%3Dtrain-vit", "older_than=1d", "q=llama", f"q={job.name}"),
            *(f"sort={order}" for order in _SORT_ORDERS),
        ]
        limit, basis = self._kubectl.compute_goal(_LIST_WORKLOADS_ARGUMENTS, speedup=200)
        for label, page in (("first", 1), ("last", 999_999)):  # an out-of-range page number selects the last page
            paths = [f"/jobs/?page={page}", *(f"/jobs/?{query}&page={page}" for query in filters)]
            durations = {path: self._session.measure_page(path) for path in paths}
            slowest = max(durations, key=durations.get)
            detail = f"{basis}; the median is {format_value(statistics.median(durations.values()))}"
            yield Measurement(
                f"The slowest of {len(durations)} {label} pages, `{slowest}`", durations[slowest], limit, basis=detail
            )
        grouped_seconds = self._session.measure_page("/jobs/?group=sweep")
        yield Measurement("The first page with each sweep as one row", grouped_seconds, limit, basis=basis)
        yield Measurement("Triage", self._session.measure_page("/"), limit, basis=basis)

    def measure_job(self) -> Iterator[Measurement]:
        largest_job = max(self._plan.jobs, key=lambda job: job.pod_count)
        jobs = {"in the longest queue": self._pending_jobs[-1], f"with {largest_job.pod_count:,} pods": largest_job}
        for label, job in jobs.items():
            arguments, path = f"describe job {job.name} -n {job.namespace}", get_job_path(job)
            limit, basis = self._kubectl.compute_goal(arguments, speedup=2, run_count=7)
            page_seconds = self._session.measure_page(f"/jobs/{path}/")
            yield Measurement(f"The page of a job {label}", page_seconds, limit, basis=basis)
            yield Measurement("Its REST response", self._session.measure_page(f"/api/v1/jobs/{path}"), limit)

    def measure_export(self) -> Iterator[Measurement]:
        limit, basis = self._kubectl.compute_goal(_LIST_WORKLOADS_ARGUMENTS, speedup=10)
        for export_format in ("csv", "ndjson"):
            seconds = self._session.measure_page(f"/api/v1/export?format={export_format}", self._options.runs)
            yield Measurement(f"A full export as {export_format.upper()}", seconds, limit, basis=basis)

    def measure_usage(self) -> Iterator[Measurement]:
        self._deployment.run_module("bench.usage_history", USAGE_NAMESPACE_COUNT)
        # A range that starts on the second of a month needs the most daily totals.
        start = f"{datetime.fromtimestamp(get_month_start(time.time(), -12) + DAY, UTC):%F}"
        paths = {
            "A year's usage of 2,000 namespaces": f"/api/v1/usage?from={start}",
            "The same, by day": f"/api/v1/usage?from={start}&by=day",
            "The same, as a page": f"/usage/?from={start}",
        }
        for label, path in paths.items():
            cpu_before = self._deployment.get_cpu_seconds()
            seconds = self._session.measure_page(path, self._options.runs)
            cpu_seconds = (self._deployment.get_cpu_seconds() - cpu_before) / self._options.runs
            yield Measurement(label, seconds, 1, basis=f"{format_value(cpu_seconds)} of processor time")

    def measure_head(self) -> Iterator[Measurement]:
        deployment, writer = self._deployment, JobWriter(self._cluster)
        self.wait_until_idle()
        revision = deployment.query_integer(_REVISION_QUERY)
        last_entry_id = deployment.query_integer("SELECT max(id) FROM verdicts_timelineentry")
        running_job = self._churn.reserve_job(self._long_queue.name)
        head = min(self._pending_jobs, key=lambda job: (job.priority_class != "high", job.created_at))
        self._pending_jobs.remove(head)
        head.nodes = running_job.nodes * head.pod_count
        writer.finish_job(running_job)
        writer.start_job(head)
        self._wait_for_verdict(head, lambda verdict: verdict["state"] == "running")
        self.wait_until_idle()
        added_count = deployment.query_integer(
            f"SELECT count(*) FROM verdicts_timelineentry WHERE id > {last_entry_id}"
        )
        label, limit = f"A job ends and the head of {len(self._pending_jobs):,} starts", len(self._pending_jobs) // 10
        yield Measurement(
            f"{label}: jobs rewritten", self._count_rewritten_jobs(revision), limit, "", "a tenth of the pending jobs"
        )
        yield Measurement("The same: timeline entries added", added_count, limit, "")

    def measure_latency(self) -> Iterator[Measurement]:
        with self._churn.run_writers():
            latencies = self._measure_latencies()
        yield self._summarize_latencies("From a change to its verdict, 95th percentile", latencies)

    def measure_crowd(self) -> Iterator[Measurement]:
        pages = {"list": "/jobs/", "job": f"/jobs/{get_job_path(self._pending_jobs[-1])}/"}
        self.wait_until_idle()
        url = self._deployment.web.url
        # Measure in a separate process, so that GIL contention with the polling threads is not counted as page time.
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            idle_times = executor.submit(measure_pages, url, pages, 10).result()
            user_pool = UserPool(self._cluster, self._plan, url)
            with self._churn.run_writers(), user_pool.poll_in_background():
                future = executor.submit(measure_pages, url, pages, self._options.seconds)
                latencies, loaded_times = self._measure_latencies(), future.result()
        for name, idle_seconds in idle_times.items():
            label = f"With {USER_COUNT} users and churn: a {name} page"
            yield Measurement(
                label, loaded_times[name], 2 * idle_seconds, basis=f"twice its idle {format_value(idle_seconds)}"
            )
        errors = [error for user in user_pool.users for error in user.errors]
        polls = f"in {sum(user.poll_count for user in user_pool.users):,} polls"
        yield Measurement("The same: errors", len(errors), 0, "", ", such as ".join([polls, *errors[:1]]))
        yield self._summarize_latencies("The same: from a change to its verdict", latencies)

    def measure_memory(self) -> Iterator[Measurement]:
        samples, deadline = [], time.monotonic() + 60 * self._options.soak
        with self._churn.run_writers():
            while time.monotonic() < deadline or len(samples) < 4:
                self._session.get_page("/jobs/")
                samples.append(self._deployment.get_memory_mib())
                time.sleep(1)
        quarter, names = len(samples) // 4, self._deployment.get_process_names()
        growths, details = [], []
        for pid in sorted(set(names).intersection(*samples)):
            series = [sample[pid] for sample in samples]
            before, after = statistics.median(series[quarter : 2 * quarter]), statistics.median(series[-quarter:])
            growths.append(100 * (after / before - 1))
            details.append(f"{names[pid]} {growths[-1]:+.1f}% to {after:.0f} MiB")
        yield self.measure_peak_memory()
        label = f"Memory: growth over a {self._options.soak:g}-minute soak"
        yield Measurement(label, max(growths), 5, "%", f"from its second quarter to its last: {', '.join(details)}")

    def measure_peak_memory(self) -> Measurement:
        names, peaks = self._deployment.get_process_names(), self._deployment.get_memory_mib("VmHWM")
        details = ", ".join(f"{names.get(pid, pid)} {peak:.0f}" for pid, peak in peaks.items())
        return Measurement("Memory: peak of the largest process", max(peaks.values()), 600, "MiB", details)

    def _measure_latencies(self) -> list[float]:
        """Apply changes sequentially, and return the seconds until each is visible in the REST API."""
        writer, generator, latencies = JobWriter(self._cluster), random.Random(0), []
        deadline = time.monotonic() + self._options.seconds
        while time.monotonic() < deadline:
            job = generator.choice(self._pending_jobs)
            for active in (False, True):
                start_time = time.perf_counter()
                writer.patch_object(manifests.build_workload(job), {"spec": {"active": active}})
                self._wait_for_verdict(
                    job, lambda verdict, active=active: ("deactivated" in _get_cause_codes(verdict)) != active
                )
                latencies.append(time.perf_counter() - start_time)
                time.sleep(generator.random() / 2)  # jitter avoids synchronising with the diagnosis loop
            start_time = time.perf_counter()
            new_job = writer.submit_job(template=job, state="class-missing")
            self._wait_for_verdict(
                new_job, lambda verdict: "workload-priority-class-missing" in _get_cause_codes(verdict)
            )
            latencies.append(time.perf_counter() - start_time)
            writer.delete_objects(manifests.build_batch_job(new_job))
        return latencies

    def _summarize_latencies(self, label: str, latencies: list[float]) -> Measurement:
        basis = f"{len(latencies)} changes timed at {self._churn.writes_per_second:.0f} background writes per second"
        return Measurement(
            label,
            compute_p95(latencies),
            0.5,
            basis=f"{basis}; the median is {format_value(statistics.median(latencies))}",
        )

    def _wait_for_verdict(self, job: Job, predicate) -> None:
        def is_verdict_updated() -> bool:
            response = self._session.get_page(f"/api/v1/jobs/{get_job_path(job)}", expected_statuses=(200, 404))
            return response.ok and predicate(response.json())

        wait_until(is_verdict_updated, timeout=600)

    def wait_until_idle(self) -> None:
        """Wait until background writes, such as Warning events and estimates, have stopped for 5 seconds."""
        # A MultiKueue worker's status changes with every heartbeat.
        sequence_query = "SELECT max(sequence) FROM mirror_mirroredobject WHERE kind <> 'WorkerStatus'"
        write_counter_query = f"SELECT ({_REVISION_QUERY}) + ({sequence_query})"
        for _ in range(60):
            before = self._deployment.query_integer(write_counter_query)
            time.sleep(5)
            if self._deployment.query_integer(write_counter_query) == before:
                return

    def _count_rewritten_jobs(self, revision: int) -> int:
        return self._deployment.query_integer(f"SELECT count(*) FROM verdicts_job WHERE revision > {revision}")

    def _count_list_requests(self) -> int:
        """Return the number of LIST requests for mirrored kinds that the API server has served."""
        with self._cluster.create_session() as session:
            text = session.get(f"{self._cluster.url}/metrics").text
        counts = re.findall(r'^apiserver_request_total\{.*,resource="(\w+)".*verb="LIST".*\} (\S+)$', text, re.M)
        mirrored = {kind.plural for kind in get_all_kinds()}
        return sum(int(float(count)) for resource, count in counts if resource in mirrored)


def get_job_path(job: Job) -> str:
    return f"{job.namespace}/job/{job.name}"


def _get_cause_codes(verdict: dict) -> list[str]:
    return [cause["code"] for cause in verdict["causes"]]

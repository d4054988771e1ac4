"""Generates constant churn: running jobs finish and are replaced by new jobs with the same requests."""

import random
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from bench import manifests
from bench.plan import Job, Plan
from tests.harness import Cluster

TARGET_WRITES_PER_SECOND = 50
_WRITER_COUNT = 4
_PENDING_PER_WRITER = 3  # jobs that are submitted but not yet started


@contextmanager
def run_in_background(tasks: list[Callable[[threading.Event], None]]) -> Iterator[None]:
    """Run each of `tasks` in a thread. On exit, set the Event passed to them and re-raise any exception."""
    stop_event = threading.Event()
    with ThreadPoolExecutor(len(tasks)) as executor:
        futures = [executor.submit(task, stop_event) for task in tasks]
        try:
            yield
        finally:
            stop_event.set()
        for future in futures:
            future.result()


def derive_job(template: Job, state: str) -> Job:
    name = f"{template.name.rpartition('-')[0]}-{uuid.uuid4().hex[:8]}"
    return replace(template, name=name, state=state, created_at=int(time.time()))


class JobWriter:
    """Emulates the API writes of a user, Kueue, the Job controller and the kubelet, `interval` seconds apart."""

    def __init__(self, cluster: Cluster, interval: float = 0) -> None:
        self._cluster, self._interval = cluster, interval
        self.write_count, self._next_write_at = 0, time.monotonic()

    def submit_job(self, template: Job, state: str = "pending") -> Job:
        job = derive_job(template, state)
        job.uid = self._create_object(manifests.build_batch_job(job))["metadata"]["uid"]
        if state != "class-missing":
            self._create_object(manifests.build_workload(job))
        return job

    def start_job(self, job: Job) -> None:
        job.state, job.started_at = "running", int(time.time())
        self._set_status(manifests.build_workload(job))
        self.patch_object(manifests.build_batch_job(job), {"spec": {"suspend": False}})
        for pod in manifests.build_pods(job):
            self._create_object(pod)
        self._set_status(manifests.build_batch_job(job))

    def finish_job(self, job: Job) -> None:
        self.delete_objects(*manifests.build_pods(job))
        job.state, job.finished_at = "finished", int(time.time())
        self._set_status(manifests.build_batch_job(job))
        self._set_status(manifests.build_workload(job))

    def delete_objects(self, *items: dict) -> None:
        for item in items:
            self._throttle()
            options = {"propagationPolicy": "Background", "gracePeriodSeconds": 0}
            self._cluster.request("DELETE", self._cluster.get_object_path(item), params=options)

    def patch_object(self, item: dict, patch: dict, subresource: str = "") -> None:
        self._throttle()
        self._cluster.patch(item, patch, subresource)

    def _create_object(self, item: dict) -> dict:
        self._throttle()
        response = self._cluster.create(item | {"status": {}})
        self._set_status(item)
        return response

    def _set_status(self, item: dict) -> None:
        self.patch_object(item, {"status": item["status"]}, "/status")

    def _throttle(self) -> None:
        self.write_count += 1
        self._next_write_at += self._interval
        time.sleep(max(0, self._next_write_at - time.monotonic()))


class Churn:
    """Replaces running jobs inside `with churn.run_writers():`, then sets `writes_per_second` to the achieved rate."""

    def __init__(
        self, cluster: Cluster, plan: Plan, create_writer: Callable[[Cluster, float], JobWriter] = JobWriter
    ) -> None:
        self._create_writer = partial(create_writer, cluster, _WRITER_COUNT / TARGET_WRITES_PER_SECOND)
        jobs = [job for job in plan.jobs if job.state == "running" and job.pod_count == 1]
        random.Random(0).shuffle(jobs)
        self._partitions = [deque(jobs[index::_WRITER_COUNT]) for index in range(_WRITER_COUNT)]

    def reserve_job(self, queue: str) -> Job:
        """Return a running job of `queue`, and exclude it from the churn."""
        partition, job = next(
            (partition, job) for partition in self._partitions for job in partition if job.queue.name == queue
        )
        partition.remove(job)
        return job

    @contextmanager
    def run_writers(self) -> Iterator[None]:
        writers = [self._create_writer() for _ in self._partitions]
        start_time = time.monotonic()
        tasks = [partial(_replace_jobs, writer, jobs) for writer, jobs in zip(writers, self._partitions, strict=True)]
        with run_in_background(tasks):
            yield
            self.writes_per_second = sum(writer.write_count for writer in writers) / (time.monotonic() - start_time)


def _replace_jobs(writer: JobWriter, running: deque[Job], stop_event: threading.Event) -> None:
    """Replace the `running` jobs in rotation until `stop_event` is set, then start any that are still pending."""
    pending: deque[tuple[Job, Job]] = deque()
    while pending or not stop_event.is_set():
        while running and len(pending) < _PENDING_PER_WRITER and not stop_event.is_set():
            old_job = running.popleft()
            pending.append((old_job, writer.submit_job(template=old_job)))
        if not pending:
            return
        old_job, new_job = pending.popleft()
        writer.finish_job(old_job)
        writer.start_job(new_job)
        writer.delete_objects(manifests.build_workload(old_job), manifests.build_batch_job(old_job))
        running.append(new_job)

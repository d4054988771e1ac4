"""The API writes of a dispatched job's life, on the manager and on the workers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from bench import manifests
from bench.churn import JobWriter, derive_job
from bench.multikueue import generate
from bench.plan import Job
from tests.harness import Cluster


class DispatchWriter(JobWriter):
    """Writes to the manager, except inside `_write_to`."""

    def __init__(self, manager: Cluster, interval: float, workers: Mapping[str, Cluster]) -> None:
        super().__init__(manager, interval)
        self._workers = workers

    @contextmanager
    def _write_to(self, worker: str) -> Iterator[None]:
        manager, self._cluster = self._cluster, self._workers[worker]
        yield
        self._cluster = manager

    def submit_job(self, template: Job, state: str = "pending") -> Job:
        job = derive_job(template, state)
        job.started_at = job.created_at
        job.uid = self._create_object(generate.build_manager_job(job))["metadata"]["uid"]
        self._create_object(generate.build_offered_workload(job))
        for worker in self._workers:
            with self._write_to(worker):
                self._create_object(generate.build_workload_copy(job))
        return job

    def start_job(self, job: Job) -> None:
        job.state, winner = "running", generate.get_worker(job)
        workload = generate.build_workload_copy(job)
        with self._write_to(winner):
            self._set_status(workload)
            job_copy = replace(job, uid=self._create_object(generate.build_job_copy(job))["metadata"]["uid"])
            owners = manifests.build_workload(job_copy)["metadata"]["ownerReferences"]
            self.patch_object(workload, {"metadata": {"ownerReferences": owners}})
            for pod in manifests.build_pods(job_copy):
                self._create_object(pod)
        for worker in self._workers.keys() - {winner}:
            with self._write_to(worker):
                self.delete_objects(workload)
        status = generate.build_manager_workload(job)["status"] | {"nominatedClusterNames": None}
        self._set_status(workload | {"status": status})
        self.patch_object(manifests.build_batch_job(job), {"spec": {"suspend": False}})
        self._set_status(manifests.build_batch_job(job))

    def finish_job(self, job: Job) -> None:
        with self._write_to(generate.get_worker(job)):
            super().finish_job(job)
        self._set_status(manifests.build_batch_job(job))
        self._set_status(manifests.build_workload(job))
        with self._write_to(generate.get_worker(job)):
            self.delete_objects(manifests.build_batch_job(job), manifests.build_workload(job))

"""Distributes a Plan over a manager and its workers, and builds the objects of each cluster.

Every job is on the manager. A running job also has a copy, with its pods, on one worker. One job in 20 holds the
manager's quota and has a pending copy on every worker.
"""

import copy
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bench import generate, manifests
from bench.manifests import KUEUE_API_VERSION, build_condition, build_manifest, format_timestamp
from bench.plan import Job, Plan
from kueueui.records.multikueue import MULTIKUEUE_CONTROLLER, ORIGIN_LABEL

WORKERS = ("north", "east", "south", "west")
_CHECK = "dispatch"
_OFFERED_STRIDE = 15  # among the pending jobs
_ORIGIN_LABELS = {ORIGIN_LABEL: "multikueue"}


def get_worker(job: Job) -> str:
    """Return the worker that runs or ran `job`. A job that replaces another on its node has the same worker."""
    return WORKERS[zlib.crc32((job.nodes or [job.uid])[0].encode()) % len(WORKERS)]


class Federation:
    """Running and offered jobs use all of the manager's quota, and running jobs use all of each worker's."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.running_jobs = [job for job in plan.jobs if job.state == "running"]
        self.offered_jobs = [job for job in plan.jobs if job.state == "pending"][::_OFFERED_STRIDE]
        for job in self.offered_jobs:
            job.started_at = job.created_at  # the time of its reservation
            if job.queue.allows_preemption:  # the manager would already have preempted a job of lower priority
                job.priority_class = "high"

    def iter_manager_objects(self) -> Iterator[dict]:
        created_at = self.plan.now - generate.CONFIG_AGE_SECONDS
        plan = self._derive_plan([*self.running_jobs, *self.offered_jobs], nodes={})
        for item in generate.iter_config_objects(plan, created_at):
            if item["kind"] == "ClusterQueue":
                item["spec"]["admissionChecksStrategy"] = {"admissionChecks": [{"name": _CHECK}]}
            yield item
        status = {"conditions": [build_condition("Active", True, "Active", created_at)]}
        for name in WORKERS:
            spec = {"clusterSource": {"kubeConfig": {"location": name, "locationType": "Secret"}}}
            yield build_manifest(KUEUE_API_VERSION, "MultiKueueCluster", name, created_at, spec=spec, status=status)
        yield build_manifest(KUEUE_API_VERSION, "MultiKueueConfig", _CHECK, created_at, spec={"clusters": WORKERS})
        parameters = {"apiGroup": "kueue.x-k8s.io", "kind": "MultiKueueConfig", "name": _CHECK}
        spec = {"controllerName": MULTIKUEUE_CONTROLLER, "parameters": parameters}
        yield build_manifest(KUEUE_API_VERSION, "AdmissionCheck", _CHECK, created_at, spec=spec, status=status)
        offered_uids = {job.uid for job in self.offered_jobs}
        for job in plan.jobs:
            yield build_manager_job(job)
            if job.state != "class-missing":
                yield build_offered_workload(job) if job.uid in offered_uids else build_manager_workload(job)
            if job.created_at > plan.now - generate.EVENT_TTL_SECONDS:
                yield manifests.build_event(job)

    def iter_worker_objects(self, worker: str) -> Iterator[dict]:
        jobs = [job for job in self.running_jobs if get_worker(job) == worker]
        plan = self._derive_plan(jobs, {node: job.flavor for job in jobs for node in job.nodes})
        yield from generate.iter_config_objects(plan, plan.now - generate.CONFIG_AGE_SECONDS)
        for job in jobs:
            yield from (build_job_copy(job), build_workload_copy(job), *manifests.build_pods(job))
        yield from map(build_workload_copy, self.offered_jobs)

    def _derive_plan(self, holders: Sequence[Job], nodes: dict[str, str]) -> Plan:
        plan = copy.copy(self.plan)
        plan.queues, plan.nodes = [replace(queue) for queue in plan.queues], nodes
        plan.assign_quota(holders)
        return plan


def build_manager_job(job: Job) -> dict:
    item = manifests.build_batch_job(job)
    item["spec"]["managedBy"] = MULTIKUEUE_CONTROLLER
    return item


def build_manager_workload(job: Job) -> dict:
    """Build the Workload of a job that a worker has taken, or that has no quota on the manager."""
    item = manifests.build_workload(job)
    if "admission" in item["status"]:
        item["status"] |= {"admissionChecks": [_build_check_state(job, "Ready")], "clusterName": get_worker(job)}
    return item


def build_offered_workload(job: Job) -> dict:
    item = manifests.build_workload(replace(job, state="running", nodes=[]))
    item["status"] |= {
        "conditions": [each for each in item["status"]["conditions"] if each["type"] == "QuotaReserved"],
        "admissionChecks": [_build_check_state(job, "Pending")],
        "nominatedClusterNames": WORKERS,
    }
    return item


def build_job_copy(job: Job) -> dict:
    item = manifests.build_batch_job(job)
    workload_name = manifests.build_workload(job)["metadata"]["name"]
    item["metadata"]["labels"] |= _ORIGIN_LABELS
    item["metadata"]["annotations"] = {"kueue.x-k8s.io/prebuilt-workload-name": workload_name}
    return item


def build_workload_copy(job: Job) -> dict:
    item = manifests.build_workload(job)
    item["metadata"]["labels"] = _ORIGIN_LABELS
    if job.state == "pending":
        del item["metadata"]["ownerReferences"]
    return item


def _build_check_state(job: Job, state: str) -> dict:
    return {"name": _CHECK, "state": state, "message": "", "lastTransitionTime": format_timestamp(job.started_at)}

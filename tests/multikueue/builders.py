"""Manifests of a MultiKueue manager and its workers. Every cluster also has the base objects of `build_records`."""

from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.diagnosis.multikueue.export import export_snapshot
from kueueui.records.multikueue import MULTIKUEUE_CONTROLLER, ORIGIN_LABEL
from kueueui.records.snapshot import Coverage, Snapshot
from tests.builders import (
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_job,
    build_object,
    build_pod_set,
    build_records,
    build_workload,
)

WORKLOAD_NAME = "job-train-1a2b3"
COPY_LABELS = {ORIGIN_LABEL: "multikueue"}
CHECKS = {"admissionChecks": [{"name": "dispatch"}]}


def build_worker_cluster(name, error=None, age=120):
    """Return a MultiKueueCluster. `error` is the reason and message of a failed connection."""
    condition = build_condition("Active", not error, *(error or ("Active", "Connected")), age=age)
    source = {"kubeConfig": {"location": f"{name}-kubeconfig", "locationType": "Secret"}}
    return build_object("MultiKueueCluster", name, spec={"clusterSource": source}, status={"conditions": [condition]})


def build_manager(*connected, disconnected=()):
    """Return the objects that make the ClusterQueue "pool" dispatch to these workers."""
    message = f"Inactive clusters: [{' '.join(disconnected)}]" if disconnected else ""
    reason = "NoUsableClusters" if not connected else "SomeActiveClusters" if disconnected else "Active"
    spec = {"controllerName": MULTIKUEUE_CONTROLLER, "parameters": {"kind": "MultiKueueConfig", "name": "workers"}}
    status = {"conditions": [build_condition("Active", bool(connected), reason, message)]}
    return [
        build_object("AdmissionCheck", "dispatch", spec=spec, status=status),
        build_object("MultiKueueConfig", "workers", spec={"clusters": [*connected, *disconnected]}),
        *map(build_worker_cluster, connected),
        *(build_worker_cluster(name, ("ClientConnectionFailed", "connection refused")) for name in disconnected),
        build_cluster_queue(admissionChecksStrategy=CHECKS),
    ]


def build_managed_job(managed_by=MULTIKUEUE_CONTROLLER, **options):
    job = build_job(**options)
    job["spec"]["managedBy"] = managed_by
    return job


def build_pending_job(job=None, **status):
    """Return a job and its Workload, which has no quota on the manager."""
    job = job or build_managed_job()
    pod_set = {"name": "main", "count": 1, "template": job["spec"]["template"]}
    queue = job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"]
    return [job, build_workload(WORKLOAD_NAME, pod_set, queue=queue, owner=job, status=status)]


def build_reserved_job(*conditions, job=None, check=("Pending", ""), cpu=1, **status):
    """Return a job and its Workload, which holds quota on the manager."""
    job = job or build_managed_job(pod_set=build_pod_set(cpu=cpu))
    status = {"admissionChecks": [{"name": "dispatch", "state": check[0], "message": check[1]}]} | status
    workload = build_admitted_workload(
        WORKLOAD_NAME, conditions=conditions, status=status, meta={"owner": job}, cpu=cpu
    )
    if "template" in job["spec"]:
        workload["spec"]["podSets"][0]["template"] = job["spec"]["template"]
    return [job, workload]


def build_offered_job(*workers, **options):
    return build_reserved_job(nominatedClusterNames=list(workers), **options)


def build_assigned_job(worker, *conditions, **job_status):
    job = build_managed_job(suspend=False, status=job_status)
    return build_reserved_job(
        build_condition("Admitted"), *conditions, job=job, check=("Ready", ""), clusterName=worker
    )


def build_copy(cpu=1, spec=None, **options):
    """Return the ownerless Workload that the manager creates on a worker."""
    return build_workload(WORKLOAD_NAME, build_pod_set(cpu=cpu, spec=spec), **{"labels": COPY_LABELS} | options)


def export_worker(name, *objects, base=True, **coverage):
    snapshot = Snapshot(build_records(*objects, base=base), NOW, Coverage(**coverage))
    return list(export_snapshot(name, snapshot, diagnose_snapshot(snapshot)))


def build_manager_snapshot(*objects, records=(), **workers):
    """Each keyword is a worker's name, with its objects. `records` are added as they are."""
    exported = [record for name, items in workers.items() for record in export_worker(name, *items)]
    return Snapshot([*build_records(*objects), *exported, *records], NOW)


def diagnose_on_manager(*objects, **workers):
    """Return the verdict of the job "train"."""
    engine = diagnose_snapshot(build_manager_snapshot(*objects, **workers))
    return next(verdict for verdict in engine.iter_verdicts() if verdict.name == "train")


def list_located_codes(verdict):
    return [(cause.code, cause.cluster) for cause in verdict.causes]


def get_worker_states(verdict):
    return {worker.cluster: worker.state for worker in verdict.workers}

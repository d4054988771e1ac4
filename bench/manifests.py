"""Builds the objects that Kubernetes and Kueue would create for a planned job."""

import time
import uuid
from collections import Counter

from bench.plan import GPU, HOSTNAME_LABEL, PRIORITIES, RACK_LABEL, Job

KUEUE_API_VERSION = "kueue.x-k8s.io/v1beta2"
_IMAGE = "registry.example.com/ml/runner:2.4"


def format_timestamp(timestamp: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(timestamp))


def format_quantity(resource: str, amount: int) -> str:
    suffix = {"cpu": "m", "memory": "Mi"}.get(resource, "")
    return f"{amount}{suffix}"


def format_quantities(amounts: dict[str, int]) -> dict[str, str]:
    return {resource: format_quantity(resource, amount) for resource, amount in amounts.items()}


def build_condition(condition_type: str, status: bool, reason: str, timestamp: int, message: str = "") -> dict:
    transitioned_at = format_timestamp(timestamp)
    return {
        "type": condition_type,
        "status": str(status),
        "reason": reason,
        "message": message,
        "lastTransitionTime": transitioned_at,
    }


def build_manifest(
    api_version: str, kind: str, name: str, created_at: int, metadata: dict | None = None, **fields
) -> dict:
    metadata = metadata or {}
    uid = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{kind}/{metadata.get('namespace')}/{name}"))
    server_fields = {"name": name, "uid": uid, "generation": 1, "creationTimestamp": format_timestamp(created_at)}
    return {"apiVersion": api_version, "kind": kind, "metadata": server_fields | metadata, **fields}


def build_batch_job(job: Job) -> dict:
    labels = {
        "kueue.x-k8s.io/queue-name": _get_local_queue_name(job),
        "kueue.x-k8s.io/priority-class": "urgent" if job.state == "class-missing" else job.priority_class,
        "app.kubernetes.io/name": job.name.rpartition("-")[0],
    }
    spec = {
        "parallelism": job.pod_count,
        "completions": job.pod_count,
        "backoffLimit": 6,
        "completionMode": "NonIndexed",
        "podReplacementPolicy": "TerminatingOrFailed",
        "suspend": job.state not in ("running", "finished"),
        "manualSelector": True,
        "selector": {"matchLabels": {"batch.kubernetes.io/job-name": job.name}},
        "template": _build_pod_template(job),
    }
    metadata = {"namespace": job.namespace, "uid": job.uid, "labels": labels}
    return build_manifest(
        "batch/v1", "Job", job.name, job.created_at, metadata, spec=spec, status=_build_job_status(job)
    )


def build_workload(job: Job) -> dict:
    pod_set = {"name": "main", "count": job.pod_count, "template": _build_pod_template(job)}
    if job.is_gang:
        pod_set["topologyRequest"] = {"required": RACK_LABEL}
    spec = {
        "active": job.state != "deactivated",
        "queueName": _get_local_queue_name(job),
        "priority": PRIORITIES[job.priority_class],
        "priorityClassRef": {"group": "kueue.x-k8s.io", "kind": "WorkloadPriorityClass", "name": job.priority_class},
        "podSets": [pod_set],
    }
    metadata = _build_owner_metadata(job) | {"labels": {"kueue.x-k8s.io/job-uid": job.uid}}
    name = f"job-{job.name}-{job.uid[:5]}"
    return build_manifest(
        KUEUE_API_VERSION, "Workload", name, job.created_at, metadata, spec=spec, status=_build_workload_status(job)
    )


def build_pods(job: Job) -> list[dict]:
    template, started_at = _build_pod_template(job), format_timestamp(job.started_at)
    container = {"name": "main", "image": _IMAGE, "imageID": "", "ready": True, "restartCount": 0}
    status = {
        "phase": "Running",
        "startTime": started_at,
        "qosClass": "Burstable",
        "conditions": [
            build_condition(name, True, "", job.started_at) for name in ("PodScheduled", "Initialized", "Ready")
        ],
        "containerStatuses": [container | {"state": {"running": {"startedAt": started_at}}}],
    }
    metadata = _build_owner_metadata(job) | template["metadata"]
    specs = (template["spec"] | {"nodeName": node} for node in job.nodes)
    return [
        build_manifest("v1", "Pod", f"{job.name}-{index}", job.started_at, metadata, spec=spec, status=status)
        for index, spec in enumerate(specs)
    ]


def build_event(job: Job) -> dict:
    return build_manifest(
        "v1",
        "Event",
        f"{job.name}.{job.uid[:8]}",
        job.created_at,
        {"namespace": job.namespace},
        involvedObject=_build_reference(job) | {"namespace": job.namespace},
        type="Normal",
        reason="Suspended",
        message="Job suspended",
        source={"component": "job-controller"},
        count=1,
        firstTimestamp=format_timestamp(job.created_at),
        lastTimestamp=format_timestamp(job.created_at),
    )


def _get_local_queue_name(job: Job) -> str:
    return "bacth" if job.state == "queue-missing" else "batch"


def _build_reference(job: Job) -> dict:
    return {"apiVersion": "batch/v1", "kind": "Job", "name": job.name, "uid": job.uid}


def _build_owner_metadata(job: Job) -> dict:
    return {"namespace": job.namespace, "ownerReferences": [_build_reference(job) | {"controller": True}]}


def _build_pod_template(job: Job) -> dict:
    requests = format_quantities(job.requests)
    container = {
        "name": "main",
        "image": _IMAGE,
        "imagePullPolicy": "IfNotPresent",
        "args": ["--config=/etc/run/config.yaml", f"--output=s3://results/{job.name}"],
        "env": [{"name": "RUN_NAME", "value": job.name}, {"name": "LOG_LEVEL", "value": "info"}],
        "resources": {"requests": requests} | ({"limits": {GPU: requests[GPU]}} if GPU in requests else {}),
        "terminationMessagePath": "/dev/termination-log",
        "terminationMessagePolicy": "File",
    }
    spec = {
        "containers": [container],
        "dnsPolicy": "ClusterFirst",
        "restartPolicy": "Never",
        "schedulerName": "default-scheduler",
        "securityContext": {},
        "terminationGracePeriodSeconds": 30,
    }
    labels = {"batch.kubernetes.io/job-name": job.name, "batch.kubernetes.io/controller-uid": job.uid}
    annotations = {"annotations": {"kueue.x-k8s.io/podset-required-topology": RACK_LABEL}} if job.is_gang else {}
    return {"metadata": {"labels": labels} | annotations, "spec": spec}


def _build_job_status(job: Job) -> dict:
    if job.state not in ("running", "finished"):
        return {
            "ready": 0,
            "conditions": [build_condition("Suspended", True, "JobSuspended", job.created_at, "Job suspended")],
        }
    conditions = [build_condition("Suspended", False, "JobResumed", job.started_at, "Job resumed")]
    status = {"startTime": format_timestamp(job.started_at), "conditions": conditions}
    if job.state == "running":
        return status | {"active": job.pod_count, "ready": job.pod_count}
    conditions += [
        build_condition(condition_type, True, "CompletionsReached", job.finished_at)
        for condition_type in ("SuccessCriteriaMet", "Complete")
    ]
    return status | {
        "active": 0,
        "ready": 0,
        "succeeded": job.pod_count,
        "completionTime": format_timestamp(job.finished_at),
    }


def _build_topology_assignment(job: Job) -> dict:
    pod_counts = Counter(job.nodes)
    domains = {
        "domainCount": len(pod_counts),
        "podCounts": {"individual": list(pod_counts.values())},
        "valuesPerLevel": [{"individual": {"roots": list(pod_counts)}}],
    }
    return {"levels": [HOSTNAME_LABEL], "slices": [domains]}


def _build_workload_status(job: Job) -> dict:
    total = format_quantities(job.total_requests)
    if job.state in ("running", "finished"):
        flavors = dict.fromkeys(total, job.flavor)
        assignment = {"name": "main", "count": job.pod_count, "flavors": flavors, "resourceUsage": total}
        if job.has_topology and job.nodes:
            assignment["topologyAssignment"] = _build_topology_assignment(job)
        conditions = [
            build_condition(
                "QuotaReserved", True, "QuotaReserved", job.started_at, f"Quota reserved in {job.queue.name}"
            ),
            build_condition("Admitted", True, "Admitted", job.started_at, "The workload is admitted"),
            build_condition("PodsReady", True, "Started", job.started_at, "All pods reached readiness"),
        ]
        if job.state == "finished":
            conditions.append(
                build_condition("Finished", True, "Succeeded", job.finished_at, "Reached expected completions")
            )
        admission = {"clusterQueue": job.queue.name, "podSetAssignments": [assignment]}
        return {"admission": admission, "conditions": conditions}
    conditions = [
        build_condition("PodsReady", False, "WaitForStart", job.created_at, "Not all pods are ready or succeeded")
    ]
    if job.state != "pending" or job.queue.strict_fifo:
        return {"conditions": conditions}
    shortage = f"insufficient unused quota for cpu in flavor {job.flavor}, {total['cpu']} more needed"
    quota_condition = build_condition(
        "QuotaReserved", False, "Pending", job.created_at, f"couldn't assign flavors to pod set main: {shortage}"
    )
    return {"conditions": [quota_condition, *conditions], "resourceRequests": [{"name": "main", "resources": total}]}

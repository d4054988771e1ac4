"""Writes a JobState as Kubernetes objects: the job, its Workload and its pods."""

from collections.abc import Iterator

from kueueui.records.base import KUEUE_PREFIX, PRIORITY_LABEL, QUEUE_LABEL
from kueueui.records.pods import HOSTNAME_LABEL
from kueueui.sample.generator.cluster_config import BUDGET_CHECK, POOL_LABEL, PRIORITIES, SPOT_TAINT
from kueueui.sample.generator.jobs import Deactivation, JobSpec, JobState
from kueueui.sample.generator.objects import (
    END,
    GPU,
    KUEUE_API,
    JsonObject,
    build_condition,
    build_object,
    format_rfc3339,
)
from kueueui.scheduler.snapshot import WorkloadInfo

_API_VERSIONS = {"Job": "batch/v1", "StatefulSet": "apps/v1", "PyTorchJob": "kubeflow.org/v1"}
_CORES_PER_GPU, _GIB_PER_GPU = 8, 64
_UNSCHEDULABLE_MESSAGE = (
    "0/40 nodes are available: 1 node(s) were unschedulable, "
    "31 node(s) didn't match Pod's node affinity/selector, 8 Insufficient cpu."
)


def build_requests(spec: JobSpec, pod_count: int = 1) -> dict[str, str]:
    requests = {
        "cpu": str(pod_count * (spec.core_count or spec.gpu_count * _CORES_PER_GPU)),
        "memory": f"{pod_count * (spec.memory_gib or spec.gpu_count * _GIB_PER_GPU)}Gi",
    }
    return requests | {GPU: str(pod_count * spec.gpu_count)} if spec.gpu_count else requests


def _get_image(spec: JobSpec) -> str:
    program = "jupyter" if spec.kind == "StatefulSet" else "trainer" if spec.gpu_count else "pipeline"
    return f"registry.example.com/{spec.namespace}/{program}:{spec.image_tag}"


def _build_topology_request(spec: JobSpec) -> JsonObject:
    """In a ClusterQueue that has other flavors too, only a pod set with a topology request may use "h100"."""
    if spec.required_level:
        return {"required": spec.required_level}
    return {"unconstrained": True} if spec.pool == "h100" else {}


def _build_template(spec: JobSpec) -> JsonObject:
    requests = build_requests(spec)
    resources = {"requests": requests, "limits": {key: value for key, value in requests.items() if key != "cpu"}}
    restart_policy = "OnFailure" if spec.pod_fault == "CrashLoopBackOff" else "Never"
    annotations = {
        f"{KUEUE_PREFIX}podset-{key}-topology": str(value).lower()
        for key, value in _build_topology_request(spec).items()
    }
    return {
        "metadata": {"annotations": annotations},
        "spec": {
            "containers": [{"name": "main", "image": _get_image(spec), "resources": resources}],
            "nodeSelector": {POOL_LABEL: spec.pool},
            "tolerations": [SPOT_TAINT] if spec.tolerates_spot else [],
            "priorityClassName": spec.pod_priority_class,
            "restartPolicy": "Always" if spec.kind == "StatefulSet" else restart_policy,
        },
    }


def _build_owner_reference(spec: JobSpec) -> JsonObject:
    return {"apiVersion": _API_VERSIONS[spec.kind], "kind": spec.kind, "name": spec.name, "uid": spec.uid}


def _omit_empty_values(values: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in values.items() if value}


def _build_gate_annotation(spec: JobSpec) -> dict[str, str]:
    return _omit_empty_values({KUEUE_PREFIX + "admission-gated-by": spec.admission_gate})


def build_job(job: JobState) -> JsonObject:
    spec, template, is_suspended = job.spec, _build_template(job.spec), job.started_at is None
    labels = _omit_empty_values({QUEUE_LABEL: spec.queue, PRIORITY_LABEL: spec.priority_class, "sweep": spec.sweep})
    metadata = {"labels": labels, "annotations": {"kueueui/owner": spec.owner} | _build_gate_annotation(spec)}
    body: JsonObject
    match spec.kind:
        case "StatefulSet":
            body = {"spec": {"template": template}, "status": {"readyReplicas": int(not is_suspended)}}
        case "PyTorchJob":
            replicas = {"Worker": {"replicas": spec.pod_count, "template": template}}
            body = {"spec": {"runPolicy": {"suspend": is_suspended}, "pytorchReplicaSpecs": replicas}}
        case "Job":
            counts = dict.fromkeys(("parallelism", "completions"), spec.pod_count)
            body = {"spec": {"template": template, "suspend": is_suspended} | counts, "status": _build_job_status(job)}
    return build_object(
        _API_VERSIONS[spec.kind], spec.kind, spec.name, spec.namespace, job.created_at, metadata, **body
    )


def _build_job_status(job: JobState) -> JsonObject:
    if job.started_at is None:
        return {"conditions": [build_condition("Suspended", True, job.suspended_at or job.created_at)]}
    conditions = [build_condition("Suspended", False, job.started_at)]
    status = {"startTime": format_rfc3339(job.started_at), "conditions": conditions}
    if job.finished_at is None:
        return status | {"active": job.spec.pod_count, "ready": 0 if job.spec.pod_fault else job.spec.pod_count}
    if job.spec.ending == "Failed":
        conditions.append(build_condition("Failed", True, job.finished_at, "BackoffLimitExceeded"))
        return status
    conditions.append(build_condition("Complete", True, job.finished_at))
    return status | {"completionTime": format_rfc3339(job.finished_at)}


def build_workload(job: JobState) -> JsonObject:
    spec = job.spec
    owners = [_build_owner_reference(spec) | {"controller": spec.kind == "Job"}]
    annotations = _build_gate_annotation(spec)
    if spec.kind == "StatefulSet":
        annotations[KUEUE_PREFIX + "is-group-workload"] = "true"
        pods = (pod["metadata"] for pod in iter_pods(job))
        owners += ({"apiVersion": "v1", "kind": "Pod", "name": pod["name"], "uid": pod["uid"]} for pod in pods)
    metadata = {"labels": {KUEUE_PREFIX + "job-uid": spec.uid}, "annotations": annotations, "ownerReferences": owners}
    pod_set = {
        "count": spec.pod_count,
        "template": _build_template(spec),
        "topologyRequest": _build_topology_request(spec),
    }
    has_time_limit = isinstance(spec.ending, Deactivation) and spec.ending.cause == "MaximumExecutionTimeExceeded"
    workload_spec = {
        "queueName": spec.queue,
        "podSets": [pod_set],
        "active": job.is_active,
        "priority": PRIORITIES[spec.priority_class],
        "priorityClassRef": {"kind": "WorkloadPriorityClass", "name": spec.priority_class},
        "maximumExecutionTimeSeconds": spec.run_seconds if has_time_limit else None,
    }
    evictions = [
        {"reason": reason, "underlyingCause": cause, "count": count}
        for (reason, cause), count in job.eviction_counts.items()
    ]
    status = {
        "conditions": list(job.conditions.values()),
        "admission": _build_admission(spec, job.admission) if job.admission else None,
        "admissionChecks": [_build_check_state(job)] if spec.queue == "cloud" else [],
        "accumulatedPastExecutionTimeSeconds": job.past_run_seconds,
        "schedulingStats": {"evictions": evictions},
    }
    name, namespace = spec.workload_name, spec.namespace
    return build_object(
        KUEUE_API, "Workload", name, namespace, job.created_at, metadata, spec=workload_spec, status=status
    )


def _build_admission(spec: JobSpec, admission: WorkloadInfo) -> JsonObject:
    assignment: JsonObject = {
        "flavors": {resource: flavor for (flavor, resource), _ in admission.usage.quota},
        "resourceUsage": build_requests(spec, spec.pod_count),
        "count": spec.pod_count,
    }
    for usage in admission.usage.topology:
        slices = [
            {"valuesPerLevel": [{"universal": node_name}], "podCounts": {"universal": count}}
            for (node_name,), count in usage.domains
        ]
        assignment["topologyAssignment"] = {"levels": [HOSTNAME_LABEL], "slices": slices}
    return {"clusterQueue": admission.cluster_queue, "podSetAssignments": [assignment]}


def _build_check_state(job: JobState) -> JsonObject:
    message = "Waiting for the budget owner's approval" if job.admission else ""
    if not job.is_active:
        message = "Reset to Pending after eviction. Previously: Rejected"
    changed_at = job.conditions.get("QuotaReserved", {}).get("lastTransitionTime")
    return {"name": BUDGET_CHECK, "state": "Pending", "message": message, "lastTransitionTime": changed_at}


def iter_pods(job: JobState) -> Iterator[JsonObject]:
    """Yield the pods of `job`, if it has started and has not ended."""
    spec = job.spec
    if job.started_at is None or job.finished_at is not None:
        return
    template, labels = _build_template(spec), {KUEUE_PREFIX + "podset": "main"}
    annotations = template["metadata"]["annotations"] | {KUEUE_PREFIX + "workload": spec.workload_name}
    if spec.kind == "StatefulSet":
        labels |= {KUEUE_PREFIX + "managed": "true", QUEUE_LABEL: spec.queue, PRIORITY_LABEL: spec.priority_class}
        group = {
            **dict.fromkeys(("pod-group-name", "prebuilt-workload-name"), spec.workload_name),
            **{"pod-group-total-count": str(spec.pod_count), "pod-group-serving": "true", "role-hash": "main"},
            "pod-suspending-parent": "statefulset",
        }
        annotations |= {KUEUE_PREFIX + key: value for key, value in group.items()} | {"kueueui/owner": spec.owner}
    owners = [_build_owner_reference(spec) | {"controller": True}]
    metadata = {"labels": labels, "annotations": annotations, "ownerReferences": owners}
    for index, node_name in enumerate(job.node_names):
        name = f"{spec.name}-{index}" + (f"-{spec.uid[-5:]}" if spec.kind == "Job" else "")
        pod_spec = template["spec"] | {"nodeName": node_name}
        status = _build_pod_status(spec, job.started_at)
        yield build_object("v1", "Pod", name, spec.namespace, job.started_at, metadata, spec=pod_spec, status=status)


def _build_pod_status(spec: JobSpec, started_at: int) -> JsonObject:
    if spec.pod_fault == "Unschedulable":
        unscheduled = build_condition("PodScheduled", False, started_at, spec.pod_fault, _UNSCHEDULABLE_MESSAGE)
        return {"phase": "Pending", "conditions": [unscheduled]}
    conditions = [
        build_condition("PodScheduled", True, started_at),
        build_condition("Ready", not spec.pod_fault, started_at),
    ]
    container: JsonObject = {"name": "main", "image": _get_image(spec), "ready": not spec.pod_fault}
    if spec.pod_fault == "ImagePullBackOff":
        waiting = {"reason": spec.pod_fault, "message": f'Back-off pulling image "{_get_image(spec)}"'}
        container["state"] = {"waiting": waiting}
    elif spec.pod_fault == "CrashLoopBackOff":
        terminated = {"exitCode": 137, "reason": "OOMKilled", "finishedAt": format_rfc3339(END - 90)}
        container |= {
            "state": {"waiting": {"reason": spec.pod_fault}},
            "lastState": {"terminated": terminated},
            "restartCount": 5,
        }
    phase = "Pending" if spec.pod_fault == "ImagePullBackOff" else "Running"
    return {"phase": phase, "conditions": conditions, "containerStatuses": [container]}

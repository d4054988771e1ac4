"""Verdicts for jobs that have reserved quota, or have been evicted or deactivated."""

import pytest

from tests.builders import (
    KUEUE_PREFIX,
    assert_verdict,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_config,
    build_container,
    build_event,
    build_job,
    build_limit_range,
    build_node,
    build_object,
    build_pod,
    build_pod_set,
    build_workload,
    diagnose_objects,
    format_time_ago,
)

JOB = build_job(suspend=False, pod_set=build_pod_set(gpu=4))
UNSCHEDULABLE_STATUS = {
    "phase": "Pending",
    "conditions": [build_condition("PodScheduled", False, "Unschedulable", "0/2 nodes")],
}


def build_admitted_job(*conditions, age=20, **status):
    conditions = conditions or [build_condition("Admitted", age=age)]
    return [JOB, build_admitted_workload("w", gpu=4, conditions=conditions, status=status, meta={"owner": JOB})]


def build_job_with_check(controller, state="Pending", *conditions, **status):
    active_status = {"conditions": [build_condition("Active")]}
    checks = [{"name": "check", "state": state, "message": "message from the check"}]
    reserved = build_admitted_job(
        *(conditions or [build_condition("PodsReady", False)]), admissionChecks=checks, **status
    )
    return [
        *reserved,
        build_object("AdmissionCheck", "check", spec={"controllerName": controller}, status=active_status),
    ]


def build_unschedulable_job(**spec):
    return [*build_admitted_job(), build_pod("p", JOB, spec, UNSCHEDULABLE_STATUS, gpu=4)]


def build_job_with_waiting_container(reason):
    statuses = [{"name": "main", "image": "runner", "state": {"waiting": {"reason": reason}}}]
    return [
        *build_admitted_job(),
        build_pod("p", JOB, {"nodeName": "a"}, {"phase": "Pending", "containerStatuses": statuses}),
    ]


def build_gpu_quota(hard, used):
    amounts = {"hard": {"requests.nvidia.com/gpu": str(hard)}, "used": {"requests.nvidia.com/gpu": str(used)}}
    return build_object("ResourceQuota", "gpus", "team", spec={"hard": amounts["hard"]}, status=amounts)


def build_stopped_job(*conditions, **fields):
    return [
        build_job(),
        build_workload("w", owner=build_job(), status={"conditions": conditions, **fields.pop("status", {})}, **fields),
    ]


def build_job_under_quota(hard, **spec):
    """Build an admitted job in a namespace with a ResourceQuota of `hard` and a default CPU request of 100m."""
    workload = build_admitted_job()[1]
    workload["spec"]["podSets"] = [build_pod_set(spec=spec)]
    resource_quota = build_object("ResourceQuota", "cap", "team", spec={"hard": hard})
    return [JOB, workload, resource_quota, build_limit_range(defaultRequest={"cpu": "100m"})]


RUNNING_PODS = [build_pod(f"on-{name}", spec={"nodeName": name}, status={"phase": "Running"}, gpu=2) for name in "ab"]
CASES = {
    "no pods yet": (build_admitted_job(), "waiting", "pods-starting"),
    "no pods after the timeout": (build_admitted_job(age=900), "waiting", "unknown", "may be down"),
    "running pod": ([*build_admitted_job(), build_pod("p", JOB, status={"phase": "Running"})], "running", ""),
    "image pull in progress": (build_job_with_waiting_container("ContainerCreating"), "waiting", "pods-starting"),
    "image pull failure": (build_job_with_waiting_container("ErrImagePull"), "blocked", "image-pull-failing"),
    "container config error": (
        build_job_with_waiting_container("CreateContainerConfigError"),
        "blocked",
        "container-cannot-start",
    ),
    "Kueue scheduling gate": (
        [*build_admitted_job(), build_pod("p", JOB, {"schedulingGates": [{"name": KUEUE_PREFIX + "topology"}]})],
        "waiting",
        "pods-starting",
    ),
    "free GPUs fragmented across nodes": (
        [*build_unschedulable_job(), build_node("a", gpu=4), build_node("b", gpu=4), *RUNNING_PODS],
        "waiting",
        "pods-unschedulable",
        "scattered over several nodes",
    ),
    "pod larger than every node": (
        [*build_unschedulable_job(), build_node("a", gpu=2)],
        "blocked",
        "pods-unschedulable",
        "has 2 GPUs",
    ),
    "nodeSelector matches no node": (
        [*build_unschedulable_job(nodeSelector={"zone": "z"}), build_node("a", gpu=4)],
        "blocked",
        "pods-unschedulable",
        "zone=z",
    ),
    "cordoned nodes": (
        [*build_unschedulable_job(), build_node("a", spec={"unschedulable": True}, gpu=4)],
        "blocked",
        "pods-unschedulable",
        "cordoned",
    ),
    "tainted nodes": (
        [*build_unschedulable_job(), build_node("a", spec={"taints": [{"key": "gpu", "effect": "NoSchedule"}]}, gpu=4)],
        "blocked",
        "pods-unschedulable",
        "gpu:NoSchedule",
    ),
    "ResourceQuota used by other pods": (
        [*build_admitted_job(), build_gpu_quota(8, 6)],
        "waiting",
        "pod-creation-forbidden",
    ),
    "ResourceQuota raised after the event": (
        [
            *build_admitted_job(),
            build_gpu_quota(8, 0),
            build_event(JOB, "FailedCreate", "exceeded quota: gpus, requested: 4"),
        ],
        "waiting",
        "pods-starting",
    ),
    "ResourceQuota prefers a limit to the default request": (
        build_job_under_quota({"requests.cpu": "2"}, containers=[build_container(limits={"cpu": 4})]),
        "blocked",
        "pod-creation-forbidden",
        "One pod needs 4 CPU",
    ),
    "ResourceQuota counts sidecar limits": (
        build_job_under_quota(
            {"limits.cpu": "2"},
            containers=[build_container(limits={"cpu": 1})],
            initContainers=[build_container("proxy", {"cpu": 3}, sidecar=True)],
        ),
        "blocked",
        "pod-creation-forbidden",
    ),
    "Ray pod creation failure event": (
        [*build_admitted_job(), build_event(JOB, "FailedToCreateHeadPod", "violates PodSecurity")],
        "blocked",
        "pod-creation-forbidden",
    ),
    "backoff after pod failure": (
        [*build_admitted_job(age=900), build_pod("p", JOB, status={"phase": "Failed"})],
        "waiting",
        "pods-starting",
        "have failed",
    ),
    "webhook rejects pods": (
        [*build_admitted_job(), build_event(JOB, "FailedCreate", "Error creating: violates PodSecurity")],
        "blocked",
        "pod-creation-forbidden",
        "violates PodSecurity",
    ),
    "FailedCreate event from an earlier admission": (
        [*build_admitted_job(), build_event(JOB, "FailedCreate", "no", age=500)],
        "waiting",
        "pods-starting",
    ),
    "pending ProvisioningRequest": (
        build_job_with_check(KUEUE_PREFIX + "provisioning-request"),
        "waiting",
        "admission-check-pending",
        "autoscaler",
        "message from the check",
    ),
    "rejected check before deactivation": (
        build_job_with_check("budget", "Rejected"),
        "blocked",
        "admission-check-rejected",
        "message from the check",
    ),
    "evicted by HoldAndDrain": (
        [
            *build_admitted_job(build_condition("Evicted", True, "ClusterQueueStopped")),
            build_cluster_queue(stopPolicy="HoldAndDrain"),
        ],
        "blocked",
        "cluster-queue-stopped requeue-backoff",
    ),
    "remaining requeue count": (
        [
            *build_stopped_job(
                build_condition("Evicted", True, "PodsReadyTimeout"),
                status={"requeueState": {"count": 2, "requeueAt": format_time_ago(-9)}},
            ),
            build_config(waitForPodsReady={"requeuingStrategy": {"backoffLimitCount": 5}}),
        ],
        "waiting",
        "requeue-backoff",
        "3 more times",
    ),
    "FailedToStart": (
        build_stopped_job(build_condition("Finished", True, "FailedToStart", "bad label")),
        "blocked",
        "failed-to-start",
        "bad label",
    ),
    "reactivated after manual deactivation": (
        build_stopped_job(build_condition("Requeued", False, "Deactivated")),
        "waiting",
        "awaiting-kueue",
    ),
    "manually deactivated after reactivation": (
        build_stopped_job(
            build_condition("Evicted", True, "DeactivatedDueToAdmissionCheck", age=90),
            build_condition("Requeued", True, "Reactivated"),
            spec={"active": False},
        ),
        "blocked",
        "deactivated",
    ),
    "unrecognized deactivation reason": (
        build_stopped_job(
            build_condition("Evicted", True, "DeactivatedDueToBudget", "it cost too much"), spec={"active": False}
        ),
        "blocked",
        "deactivated",
        "it cost too much",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_verdict_has_expected_state_causes_and_text(case):
    objects, *expected = CASES[case]
    assert_verdict(diagnose_objects(*objects), *expected)

"""Pods on a node that is not ready: whether Kubernetes evicts them, and whether their controller replaces them."""

import pytest

from tests.builders import (
    build_condition,
    build_node,
    build_object,
    diagnose_objects,
    format_time_ago,
    get_verdict_text,
)
from tests.diagnosis.admitted_jobs import JOB, assert_cause, build_admitted_job, build_job_pod

TAINT = {"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}
DEFAULT_TOLERATION = TAINT | {"operator": "Exists", "tolerationSeconds": 300}
HEALTHY_NODE = build_node("b", cpu=8)
WAITING = "nobody", "container-cannot-start"
BLOCKED = "admin", "container-cannot-start"
UNKNOWN = "nobody", "unknown"


def build_failed_node(age=60, taints=(TAINT,)):
    node = build_node("a", spec={"taints": taints}, cpu=8)
    node["status"]["conditions"] = [build_condition("Ready", "Unknown", age=age)]
    return node


def build_bound_pod(job=JOB, tolerations=(DEFAULT_TOLERATION,), is_terminating=False, **status):
    pod = build_job_pod(job=job, age=3000, spec={"nodeName": "a", "tolerations": tolerations}, **status)
    if is_terminating:
        pod["metadata"]["deletionTimestamp"] = format_time_ago(30)
    return pod


def build_job_with(**spec):
    return JOB | {"spec": JOB["spec"] | spec}


def diagnose_job(*objects, job=JOB):
    return diagnose_objects(*build_admitted_job(job=job, age=3000), *objects)


@pytest.mark.parametrize("phase", ["Pending", "Running"])
@pytest.mark.parametrize(
    ("node", "tolerations", "expected", "expected_phrase"),
    [
        (build_failed_node(), [DEFAULT_TOLERATION], WAITING, "deletes the pod at about 2027-01-15 08:04"),
        (build_failed_node(), [], WAITING, "deletes the pod at about 2027-01-15 07:59"),
        (build_failed_node(), [{"operator": "Exists"}, DEFAULT_TOLERATION], BLOCKED, "without a time limit"),
        (build_failed_node(700), [DEFAULT_TOLERATION], UNKNOWN, "should have deleted the pod"),
        (build_failed_node(700), [DEFAULT_TOLERATION | {"tolerationSeconds": 900}], WAITING, "creates another pod"),
        (build_failed_node(taints=()), [DEFAULT_TOLERATION], UNKNOWN, "has not tainted the node"),
        (build_failed_node(400, taints=()), [DEFAULT_TOLERATION], BLOCKED, "has not tainted the node"),
    ],
)
def test_tolerations_decide_whether_the_pod_is_evicted(node, tolerations, expected, expected_phrase, phase):
    verdict = diagnose_job(node, HEALTHY_NODE, build_bound_pod(tolerations=tolerations, phase=phase))
    assert_cause(verdict, *expected, "Node/a")
    assert expected_phrase in get_verdict_text(verdict)


@pytest.mark.parametrize("is_terminating", [False, True])
@pytest.mark.parametrize(
    ("job", "expected", "expected_phrase"),
    [
        (build_job_with(podReplacementPolicy="Failed"), BLOCKED, "only a pod that has terminated"),
        (build_job_with(backoffLimit=0), UNKNOWN, "backoffLimit is 0"),
        (build_object("PyTorchJob", "train", "team", spec={}), UNKNOWN, "Whether its PyTorchJob replaces"),
    ],
)
def test_controller_may_not_replace_the_pod(job, expected, expected_phrase, is_terminating):
    pod = build_bound_pod(job, is_terminating=is_terminating, phase="Running")
    verdict = diagnose_job(build_failed_node(), HEALTHY_NODE, pod, job=job)
    assert_cause(verdict, *expected, "Node/a")
    assert expected_phrase in get_verdict_text(verdict)


def test_replacement_needs_another_node():
    verdict = diagnose_job(build_failed_node(), build_node("b", cpu=2), build_bound_pod())
    assert_cause(verdict, *BLOCKED, "Node/a")
    assert "No other present node" in get_verdict_text(verdict)


def test_job_runs_once_its_pod_is_replaced():
    replacement = build_job_pod("new", spec={"nodeName": "b"}, phase="Running")
    pod = build_bound_pod(is_terminating=True, phase="Running")
    assert diagnose_job(build_failed_node(400), HEALTHY_NODE, pod, replacement).state == "running"

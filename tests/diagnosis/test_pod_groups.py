"""Verdicts for pod groups, including those of StatefulSets and LeaderWorkerSets."""

import pytest

from tests.builders import (
    KUEUE_PREFIX,
    assert_verdict,
    build_admitted_workload,
    build_condition,
    build_installation,
    build_object,
    build_pod,
    build_pod_set,
    build_workload,
    diagnose_objects,
    format_time_ago,
)

GROUP_METADATA = {"annotations": {KUEUE_PREFIX + "is-group-workload": "true"}}
GATED_SPEC = {"schedulingGates": [{"name": KUEUE_PREFIX + "admission"}]}
STATEFUL_SET = build_object("StatefulSet", "db", "team", version="apps/v1")
EVICTED_WORKLOAD = build_workload(
    "ring",
    build_pod_set(cpu=8),
    status={"conditions": [build_condition("WaitingForReplacementPods", reason="Preempted")]},
    **GROUP_METADATA,
)
ADMITTED_CONDITIONS = [build_condition("Admitted"), build_condition("PodsReady")]
WORKLOAD_WITH_FAILED_PODS = build_admitted_workload(
    "ring",
    cpu=2,
    conditions=[*ADMITTED_CONDITIONS, build_condition("WaitingForReplacementPods", reason="PodsFailed")],
    meta=GROUP_METADATA,
)


def build_group_pod(name="train", phase="Pending", owner=None, labels=None, annotations=None):
    labels = {
        KUEUE_PREFIX + "managed": "true",
        KUEUE_PREFIX + "queue-name": "batch",
        KUEUE_PREFIX + "pod-group-name": "ring",
        **(labels or {}),
    }
    annotations = {KUEUE_PREFIX + "pod-group-total-count": "1", **(annotations or {})}
    spec = GATED_SPEC if phase == "Pending" else None
    return build_pod(name, owner, spec, {"phase": phase}, labels=labels, annotations=annotations)


def build_replica_pod(**labels):
    annotations = {
        KUEUE_PREFIX + "prebuilt-workload-name": "ring",
        KUEUE_PREFIX + "pod-suspending-parent": "statefulset",
    }
    return build_group_pod(owner=STATEFUL_SET, labels=labels, annotations=annotations)


URGENT_CLASS = build_object("WorkloadPriorityClass", "urgent", value=1)
URGENT_CLASS_REF = {"group": "kueue.x-k8s.io", "kind": "WorkloadPriorityClass", "name": "urgent"}
CASES = {
    "evicted pods without a controller": (
        [EVICTED_WORKLOAD, build_group_pod(phase="Failed")],
        "blocked",
        "pod-group-incomplete",
        "evicted by Kueue (Preempted)",
    ),
    "evicted pods with a controller": (
        [EVICTED_WORKLOAD, build_group_pod(phase="Failed", owner=STATEFUL_SET)],
        "waiting",
        "pod-group-incomplete",
    ),
    "all pods failed": (
        [WORKLOAD_WITH_FAILED_PODS, build_group_pod(phase="Failed")],
        "blocked",
        "pod-group-incomplete",
        "keeps its quota",
    ),
    "one pod still running": (
        [WORKLOAD_WITH_FAILED_PODS, build_group_pod(phase="Failed"), build_group_pod("x", "Running")],
        "running",
        "",
    ),
    "Kueue down before ungating pods": (
        [
            build_admitted_workload("ring", cpu=1, conditions=ADMITTED_CONDITIONS[:1], meta=GROUP_METADATA),
            build_group_pod(),
            build_object("Lease", "c1f6bfd2.kueue.x-k8s.io", "kueue-system", spec={"renewTime": format_time_ago(300)}),
        ],
        "blocked",
        "kueue-not-running pods-starting",
    ),
    "StatefulSet with a missing queue": (
        [build_replica_pod(**{KUEUE_PREFIX + "queue-name": "bacth"})],
        "blocked",
        "local-queue-missing",
        f"label statefulset db {KUEUE_PREFIX}queue-name=batch",
    ),
    "LeaderWorkerSet with a missing class": (
        [
            build_replica_pod(**{KUEUE_PREFIX + "priority-class": "urgnet", "leaderworkerset.sigs.k8s.io/name": "llm"}),
            URGENT_CLASS,
        ],
        "blocked",
        "workload-priority-class-missing",
        f"label leaderworkerset llm {KUEUE_PREFIX}priority-class=urgent",
    ),
    "StatefulSet with an admission gate": (
        [
            build_replica_pod(),
            build_workload(
                "ring",
                annotations=GROUP_METADATA["annotations"] | {KUEUE_PREFIX + "admission-gated-by": "example.com/x"},
                age=600,
            ),
        ],
        "waiting",
        "admission-gated",
        "annotate statefulset db",
    ),
    "stale pod label after the StatefulSet was fixed": (
        [
            build_replica_pod(**{KUEUE_PREFIX + "priority-class": "urgnet"}),
            build_workload("ring", spec={"priorityClassRef": URGENT_CLASS_REF}, **GROUP_METADATA),
        ],
        "waiting",
        "awaiting-kueue",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_verdict_has_expected_state_causes_and_text(case):
    objects, *expected = CASES[case]
    assert_verdict(diagnose_objects(*objects), *expected)


@pytest.mark.parametrize(("version", "position"), [("0.17.7", 1), ("0.18.2", 2)])
def test_group_without_pods_stays_queued_only_on_older_releases(version, position):
    kueue = build_installation(version)
    assert (
        diagnose_objects(EVICTED_WORKLOAD, build_group_pod("x", "Failed"), build_workload(age=5), kueue).position
        == position
    )

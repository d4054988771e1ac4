"""Jobs and pods that have a Workload, and that Kueue's job reconciler will nevertheless never start."""

import pytest

from tests.builders import (
    KUEUE_PREFIX,
    assert_verdict,
    build_admitted_workload,
    build_condition,
    build_config,
    build_installation,
    build_job,
    build_object,
    build_pod,
    build_workload,
    diagnose_objects,
)
from tests.diagnosis.test_pod_groups import (
    EVICTED_WORKLOAD,
    GATED_SPEC,
    GROUP_METADATA,
    WORKLOAD_WITH_FAILED_PODS,
    build_group_pod,
)

JOB, UNLABELLED_JOB = build_job(), build_job(queue="")
WORKLOAD_METADATA = {"owner": JOB, "labels": {KUEUE_PREFIX + "job-uid": JOB["metadata"]["uid"]}}
PENDING_WORKLOAD = build_workload(age=5, **WORKLOAD_METADATA)
ADMITTED_WORKLOAD = build_admitted_workload(
    "train", cpu=1, conditions=[build_condition("Admitted", age=600)], meta=WORKLOAD_METADATA
)
RESERVED_WORKLOAD = build_admitted_workload(
    "train", cpu=1, conditions=[build_condition("Admitted", False)], meta=WORKLOAD_METADATA
)
OPT_IN_CONFIG = build_config(managedJobsNamespaceSelector={"matchLabels": {"kueue": "on"}})
GATED_POD = build_pod("train", spec=GATED_SPEC, labels={KUEUE_PREFIX + "queue-name": "batch"})
FINISHED_GROUP_WORKLOAD = build_workload(
    "ring", status={"conditions": [build_condition("Finished", reason="Succeeded")]}, **GROUP_METADATA
)


def build_preempted_workload(is_requeued):
    conditions = [build_condition("Evicted", True, "Preempted"), build_condition("Requeued", is_requeued, "Preempted")]
    return build_workload(owner=GATED_POD, status={"conditions": conditions})


def build_role_pod(name, phase, role):
    return build_group_pod(name, phase, annotations={KUEUE_PREFIX + "role-hash": role})


CASES = {
    "label removed while pending": (
        [UNLABELLED_JOB, PENDING_WORKLOAD],
        "blocked",
        "queue-label-missing",
        f"label job train {KUEUE_PREFIX}queue-name=batch",
    ),
    "label removed, then reserved": (
        [UNLABELLED_JOB, RESERVED_WORKLOAD],
        "blocked",
        "queue-label-missing awaiting-kueue",
    ),
    "label removed, then admitted": ([UNLABELLED_JOB, ADMITTED_WORKLOAD], "blocked", "queue-label-missing"),
    "label removed where Kueue manages unlabelled jobs": (
        [UNLABELLED_JOB, PENDING_WORKLOAD, build_config(manageJobsWithoutQueueName=True)],
        "waiting",
        "awaiting-kueue",
    ),
    "namespace excluded while pending": ([JOB, PENDING_WORKLOAD, OPT_IN_CONFIG], "blocked", "namespace-not-managed"),
    "namespace excluded, then admitted": ([JOB, ADMITTED_WORKLOAD, OPT_IN_CONFIG], "blocked", "namespace-not-managed"),
    "namespace excluded on a release that still reconciles labelled jobs": (
        [JOB, PENDING_WORKLOAD, OPT_IN_CONFIG, build_installation("0.14.0")],
        "waiting",
        "awaiting-kueue",
    ),
    "namespace included": (
        [JOB, PENDING_WORKLOAD, OPT_IN_CONFIG, build_object("Namespace", "team", labels={"kueue": "on"})],
        "waiting",
        "awaiting-kueue",
    ),
    "gated pod preempted and not requeued": (
        [GATED_POD, build_preempted_workload(is_requeued=False)],
        "blocked",
        "gated-but-unmanaged",
        "delete pod train",
    ),
    "gated pod preempted and requeued": (
        [GATED_POD, build_preempted_workload(is_requeued=True)],
        "waiting",
        "awaiting-kueue",
    ),
    "group name reused while an earlier pod exists": (
        [FINISHED_GROUP_WORKLOAD, build_group_pod("earlier", "Failed"), build_group_pod()],
        "blocked",
        "workload-name-taken",
        "under another name",
    ),
    "replacement with another role in an admitted group": (
        [
            WORKLOAD_WITH_FAILED_PODS,
            build_role_pod("train", "Failed", "main"),
            build_role_pod("x", "Pending", "0a1b2c3d"),
        ],
        "blocked",
        "pod-group-incomplete",
        'the pod "x" matches no role',
    ),
    "replacement with another role in an evicted group": (
        [EVICTED_WORKLOAD, build_role_pod("train", "Failed", "main"), build_role_pod("x", "Pending", "0a1b2c3d")],
        "blocked",
        "pod-group-incomplete",
        'the pod "x" matches no role',
    ),
    "pod with another role beside a complete group": (
        [
            build_admitted_workload("ring", cpu=1, meta=GROUP_METADATA),
            build_role_pod("train", "Running", "main"),
            build_role_pod("x", "Pending", "0a1b2c3d"),
        ],
        "blocked",
        "pod-group-incomplete",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_verdict_has_expected_state_causes_and_text(case):
    objects, *expected = CASES[case]
    assert_verdict(diagnose_objects(*objects), *expected)


def test_workload_is_evidence_that_an_unread_namespace_is_managed():
    verdict = diagnose_objects(JOB, PENDING_WORKLOAD, OPT_IN_CONFIG, unread={"Namespace": "forbidden"})
    assert_verdict(verdict, "waiting", "awaiting-kueue")

"""Verdicts when objects are unread, stale or malformed, and redaction of quoted messages."""

import pytest

from kueueui.diagnosis import pending_workload
from kueueui.diagnosis.render.redaction import redact_other_namespaces
from tests.builders import (
    KUEUE_PREFIX,
    NOW,
    assert_verdict,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_config,
    build_engine,
    build_job,
    build_object,
    build_pod,
    build_pod_set,
    build_workload,
    diagnose_objects,
    get_cause_codes,
)

JOB_WITH_CLASS = build_job(labels={KUEUE_PREFIX + "priority-class": "low"})


def build_pending_workload(message, reason="Pending", **requests):
    return build_workload(
        "train",
        build_pod_set(**requests),
        status={"conditions": [build_condition("QuotaReserved", False, reason, message)]},
    )


def build_queue_with_active_condition(*arguments):
    return build_cluster_queue(status={"conditions": [build_condition("Active", *arguments)]})


CASES = {
    "unread class is not reported missing": (
        "WorkloadPriorityClass",
        [JOB_WITH_CLASS],
        "waiting",
        "unknown",
        "likely cause",
        "forbidden",
    ),
    "other causes are still reported": (
        "WorkloadPriorityClass",
        [build_job(labels={KUEUE_PREFIX + "priority-class": "low"}, pod_set=build_pod_set(cpu=9))],
        "blocked",
        "exceeds-max-quota unknown",
    ),
    "unread queue is not reported missing": (
        "LocalQueue",
        [build_workload()],
        "waiting",
        "unknown",
        "LocalQueues (forbidden)",
    ),
    "Workload status confirms the missing queue": (
        "LocalQueue",
        [build_pending_workload("LocalQueue batch doesn't exist")],
        "blocked",
        "local-queue-missing",
    ),
    "cause parsed from Workload status": (
        "ClusterQueue",
        [build_pending_workload("insufficient unused quota for cpu")],
        "waiting",
        "quota-in-use",
        "Kueue says: insufficient unused quota for cpu",
    ),
    "active queue implies its flavors exist": (
        "ResourceFlavor",
        [build_workload(), build_queue_with_active_condition(True)],
        "waiting",
        "awaiting-kueue",
        "ResourceFlavors",
    ),
    "queue status names the missing flavor": (
        "ResourceFlavor",
        [
            build_workload(),
            build_queue_with_active_condition(
                False, "FlavorNotFound", "references missing ResourceFlavor(s): standard"
            ),
        ],
        "blocked",
        "flavor-missing",
    ),
    "untolerated taint parsed from Workload status": (
        "ResourceFlavor",
        [build_pending_workload("untolerated taint spot in flavor standard"), build_queue_with_active_condition(True)],
        "blocked",
        "flavor-taint-untolerated",
    ),
    "queue status names the inactive check": (
        "AdmissionCheck",
        [
            build_workload(),
            build_cluster_queue(
                admissionChecks=["budget"],
                status={"conditions": [build_condition("Active", False, "AdmissionCheckInactive", "inactive: budget")]},
            ),
        ],
        "blocked",
        "admission-check-inactive",
        "inactive: budget",
    ),
    "insufficient quota parsed from Workload status": (
        "ResourceFlavor",
        [
            build_pending_workload("insufficient unused quota for cpu in flavor spot"),
            build_queue_with_active_condition(True),
        ],
        "waiting",
        "quota-in-use",
    ),
    "pods are diagnosed without their job": (
        "Job",
        [
            build_admitted_workload("w", cpu=1, conditions=[build_condition("Admitted")], meta={"owner": build_job()}),
            build_pod("p", build_job(), {"schedulingGates": [{"name": "example.com/data"}]}),
        ],
        "waiting",
        "pods-gated",
    ),
    "job with unready pods is not running": (
        "Job",
        [
            build_admitted_workload(
                "w",
                cpu=1,
                conditions=[build_condition("Admitted"), build_condition("PodsReady", False)],
                meta={"owner": build_job()},
            )
        ],
        "waiting",
        "unknown",
        "not all ready",
    ),
    "unread Cohort may add quota": (
        "Cohort",
        [build_workload("train", build_pod_set(cpu=9)), build_cluster_queue(cohortName="org")],
        "waiting",
        "unknown",
    ),
    "unread Namespace may match the selector": (
        "Namespace",
        [build_workload(), build_cluster_queue(namespaceSelector={"matchLabels": {"a": "b"}})],
        "waiting",
        "unknown",
    ),
    "unread Workload may exist": ("Workload", [build_job()], "waiting", "unknown", "Workloads"),
    "unread pods have unknown state": (
        "Pod",
        [
            build_job(suspend=False),
            build_admitted_workload("w", cpu=1, conditions=[build_condition("Admitted")], meta={"owner": build_job()}),
        ],
        "waiting",
        "unknown",
        "Pods",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_verdict_with_unread_kind(case):
    kind, objects, *expected = CASES[case]
    assert_verdict(diagnose_objects(*objects, unread={kind: "forbidden"}), *expected)


def test_incomplete_file_verdict_suggests_export_command():
    verdict = diagnose_objects(JOB_WITH_CLASS, unread={"WorkloadPriorityClass": "the file holds none"}, from_file=True)
    assert_verdict(verdict, "waiting", "unknown", "kubectl get workloadpriorityclasses -A -o json")


@pytest.mark.parametrize(("stale_seconds", "code"), [(60, "workload-priority-class-missing"), (7200, "unknown")])
def test_stale_kind_is_used_only_for_jobs_created_before_the_failure(stale_seconds, code):
    assert get_cause_codes(diagnose_objects(JOB_WITH_CLASS, stale={"WorkloadPriorityClass": NOW - stale_seconds})) == [
        code
    ]


def test_usage_in_unread_namespaces_comes_from_cluster_queue_status():
    queue_status = {
        "pendingWorkloads": 5,
        "flavorsReservation": [{"name": "standard", "resources": [{"name": "cpu", "total": "8"}]}],
    }
    verdict = diagnose_objects(build_workload(), build_cluster_queue(status=queue_status), namespaces=("team",))
    assert (get_cause_codes(verdict), verdict.position) == (["quota-in-use"], None)


def test_unrecognized_reason_is_quoted_in_unknown_cause():
    assert_verdict(
        diagnose_objects(build_pending_workload("an unrecognized message", "FutureReason")),
        "waiting",
        "unknown",
        "an unrecognized message",
    )


def test_unknown_job_kind_is_diagnosed_from_its_workload():
    verdict = diagnose_objects(
        build_workload("w", build_pod_set(cpu=9), owner=build_object("Pipeline", "train", "team", version="x.io/v1"))
    )
    assert (verdict.kind, get_cause_codes(verdict)) == ("Pipeline", ["exceeds-max-quota"])


def test_malformed_object_does_not_affect_other_verdicts():
    malformed_class = build_object("WorkloadPriorityClass", "low", value="high")
    engine = build_engine(
        build_workload("bad", build_pod_set(cpu="lots")),
        build_workload("good", build_pod_set(cpu=9)),
        JOB_WITH_CLASS,
        malformed_class,
    )
    codes_by_name = {verdict.name: get_cause_codes(verdict) for verdict in engine.iter_verdicts()}
    assert codes_by_name == {"bad": ["unknown"], "good": ["exceeds-max-quota"], "train": ["unknown"]}


def test_exception_in_rule_does_not_affect_other_verdicts(monkeypatch):
    monkeypatch.setattr(
        pending_workload, "check_deactivation", lambda store, workload: workload.name == "bad" and 1 / 0
    )
    engine = build_engine(build_workload("bad"), build_workload("good", build_pod_set(cpu=9)))
    assert {verdict.name: get_cause_codes(verdict) for verdict in engine.iter_verdicts()} == {
        "bad": ["unknown"],
        "good": ["exceeds-max-quota"],
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "Preempted workload other-team/job-x-1 (UID: 12-34) in ClusterQueue pool; preemptor effective priority: 5",
            "Preempted workload (a job in another namespace)",
        ),
        ("Exceeded the PodsReady timeout team/job-x-1", None),
        ("insufficient unused quota for nvidia.com/gpu, 0/9 nodes are available", None),
        ("insufficient unused quota for rdma/ib in flavor fast; it has quota only for rdma/roce", None),
        ("the job asks for pool/kind=fast", None),
        ("waiting for other-team/job-x-1", "waiting for (a job in another namespace)"),
        ("Admission is gated by: example.com/staging", None),
    ],
)
def test_redaction_hides_jobs_in_other_namespaces(text, expected):
    assert redact_other_namespaces(text, "team") == (expected or text)


def test_namespace_name_selector_values_are_hidden():
    selector = {"matchLabels": {"kubernetes.io/metadata.name": "other-team"}}
    verdict = diagnose_objects(
        build_job(),
        build_cluster_queue(namespaceSelector=selector),
        build_config(managedJobsNamespaceSelector=selector),
    )
    assert_verdict(verdict, "blocked", "namespace-not-managed namespace-not-allowed", "another name")
    assert "other-team" not in repr(verdict)

"""Jobs whose outcome is settled while their objects, pods and quota reservation remain."""

import pytest

from tests.builders import (
    KUEUE_PREFIX,
    assert_verdict,
    build_admitted_workload,
    build_condition,
    build_engine,
    build_job,
    build_pod,
    build_pod_set,
    build_workload,
    diagnose_objects,
    format_time_ago,
)
from tests.diagnosis.admitted_jobs import JOB, build_admitted_job, build_job_pod

RUNNING_POD = build_job_pod(spec={"nodeName": "a"}, phase="Running")
PLAIN_POD = build_pod("train", status={"phase": "Running"}, labels={KUEUE_PREFIX + "queue-name": "batch"})


def mark_deleted(manifest, age=5):
    return manifest | {"metadata": manifest["metadata"] | {"deletionTimestamp": format_time_ago(age)}}


@pytest.mark.parametrize("pods", [[], [mark_deleted(RUNNING_POD)]])
@pytest.mark.parametrize(
    ("job", "expected_outcome"),
    [
        (JOB | {"status": {"conditions": [build_condition("FailureTarget")]}}, "failed"),
        (JOB | {"status": {"conditions": [build_condition("SuccessCriteriaMet")]}}, "succeeded"),
        (mark_deleted(JOB), "deleted"),
        (mark_deleted(JOB) | {"status": {"conditions": [build_condition("Complete")]}}, "succeeded"),
    ],
)
def test_terminating_job_is_finished_and_keeps_its_quota(job, pods, expected_outcome):
    objects = [*build_admitted_job(job=job), *pods, build_workload("next", build_pod_set(cpu=8))]
    verdict = diagnose_objects(*objects)
    assert (verdict.state, verdict.outcome) == ("finished", expected_outcome)
    assert_verdict(diagnose_objects(*objects, name="next"), "waiting", "quota-in-use")


@pytest.mark.parametrize(
    "objects",
    [
        [mark_deleted(build_job())],
        [mark_deleted(build_admitted_job()[1]), RUNNING_POD],
        [mark_deleted(PLAIN_POD), build_admitted_workload("pod-train", meta={"owner": PLAIN_POD}, cpu=1)],
    ],
    ids=["suspended job", "background deletion", "plain pod"],
)
def test_job_that_is_being_deleted_has_that_outcome(objects):
    verdict = diagnose_objects(*objects)
    assert (verdict.state, verdict.outcome) == ("finished", "deleted")


def test_deleted_workload_does_not_end_a_job_that_exists_or_was_not_read():
    job, workload = build_admitted_job()
    assert diagnose_objects(job, mark_deleted(workload), RUNNING_POD).outcome is None
    assert diagnose_objects(mark_deleted(workload), RUNNING_POD, unread={"Job": "forbidden"}).outcome is None


def test_pod_that_kueue_deletes_is_being_preempted():
    conditions = [build_condition("Admitted"), build_condition("Evicted", reason="Preempted")]
    workload = build_admitted_workload("pod-train", conditions=conditions, meta={"owner": PLAIN_POD}, cpu=1)
    assert_verdict(diagnose_objects(mark_deleted(PLAIN_POD), workload), "waiting", "preemption-in-progress")


@pytest.mark.parametrize(("age", "expected_codes"), [(5, []), (700, ["quota-held-idle"])])
def test_deletion_that_does_not_complete_is_a_finding(age, expected_codes):
    catalog = build_engine(*build_admitted_job(job=mark_deleted(JOB, age))).build_catalog()
    assert [finding.code for finding in catalog.findings] == expected_codes

"""Deactivated Workloads: who deactivated them, and what they still hold."""

import pytest

from tests.builders import (
    build_admitted_workload,
    build_condition,
    build_config,
    build_engine,
    build_workload,
    diagnose_objects,
    get_cause_codes,
)


@pytest.mark.parametrize(("requeued_age", "expected"), [(600, "admission-check-rejected"), (60, "deactivated")])
def test_rejection_is_reported_unless_the_job_was_requeued_since(requeued_age, expected):
    """A restart of Kueue 0.10 overwrites the reason of the eviction."""
    check = {"name": "budget", "state": "Pending", "message": "Reset to Pending after eviction. Previously: Rejected"}
    conditions = [
        build_condition("Evicted", True, "Deactivated", "The workload is deactivated", age=60),
        build_condition("Requeued", False, "Deactivated", "The workload is deactivated", age=requeued_age),
    ]
    workload = build_workload(spec={"active": False}, status={"admissionChecks": [check], "conditions": conditions})
    assert get_cause_codes(diagnose_objects(workload)) == [expected]


@pytest.mark.parametrize(
    ("active", "expected_cause_codes", "expected_finding_codes"),
    [(True, ["quota-in-use"], ["quota-held-idle"]), (False, ["awaiting-kueue"], [])],
)
def test_deactivated_workload_holds_no_quota_while_it_keeps_its_admission(
    active, expected_cause_codes, expected_finding_codes
):
    objects = [build_admitted_workload("orphan", spec={"active": active}, cpu=8), build_workload(age=1)]
    assert get_cause_codes(diagnose_objects(*objects)) == expected_cause_codes
    assert [finding.code for finding in build_engine(*objects).build_catalog().findings] == expected_finding_codes


@pytest.mark.parametrize(("active", "expected_code"), [(True, "waiting-for-pods-ready"), (False, "awaiting-kueue")])
def test_deactivated_workload_does_not_block_admission(active, expected_code):
    config = build_config(waitForPodsReady={"timeout": "10m", "blockAdmission": True})
    conditions = [build_condition("Admitted"), build_condition("PodsReady", False)]
    holder = build_admitted_workload("unready", conditions=conditions, spec={"active": active}, cpu=1)
    assert get_cause_codes(diagnose_objects(config, holder, build_workload(age=1))) == [expected_code]

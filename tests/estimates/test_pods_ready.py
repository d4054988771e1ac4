"""Start estimates under waitForPodsReady: the eviction of unready jobs, and blockAdmission."""

import pytest

from kueueui.simulation.estimates import messages
from tests.builders import build_cluster_queue, build_condition, build_config, build_node, build_pod_set, build_workload
from tests.diagnosis.admitted_jobs import build_admitted_job, build_job_pod, build_unschedulable_pod
from tests.estimates.builders import (
    build_finished_workloads,
    build_pending_workload,
    build_running_workload,
    estimate_objects,
    get_wait_seconds,
)

HOUR = 3600
NOT_READY = build_condition("PodsReady", False, "WaitForStart", age=600)
BLOCK_ADMISSION = build_config(waitForPodsReady={"blockAdmission": True})


def build_unready_holder(priority=0, is_blocked=True, **status):
    """Return a job that was admitted 600 s ago with 4 of the queue's 8 CPU, and whose pod has no node."""
    job, workload = build_admitted_job(NOT_READY, **status)
    workload["spec"]["priority"] = priority
    nodes = [build_node("a", cpu=2)] if is_blocked else [build_node("a", cpu=4), build_node_user()]
    history = build_finished_workloads("train", [10 * HOUR] * 10)
    return [build_cluster_queue(), job, workload, build_unschedulable_pod(), *nodes, *history]


def build_node_user():
    pod = build_job_pod("notebook", spec={"nodeName": "a"}, phase="Running")
    del pod["metadata"]["ownerReferences"]
    return pod


def build_cpu_workload(name, age=5):
    return build_workload(name, build_pod_set(cpu=8), age=age)


def test_blocked_holder_releases_its_quota_at_the_timeout():
    verdict = estimate_objects(*build_unready_holder(), build_cpu_workload("next"))["next"]
    assert get_wait_seconds(verdict) == pytest.approx([1200] * 3, abs=2)


def test_blocked_holder_keeps_its_quota_without_a_timeout():
    objects = [*build_unready_holder(), build_config(featureGates={"DisableWaitForPodsReady": True})]
    verdict = estimate_objects(*objects, build_cpu_workload("next"))["next"]
    assert verdict.estimate_basis == messages.HELD_INDEFINITELY.basis


def test_range_covers_both_outcomes_for_a_holder_that_waits_for_nodes():
    objects = [*build_unready_holder(is_blocked=False), build_cpu_workload("next")]
    earliest, _, latest = get_wait_seconds(estimate_objects(*objects)["next"])
    assert earliest == pytest.approx(1200, abs=2)
    assert latest > 9 * HOUR


@pytest.mark.parametrize(
    ("priority", "strategy", "expected_hold_count"),
    [(0, {}, 0), (5, {}, 1), (0, {"timestamp": "Creation"}, 1), (5, {"backoffLimitCount": 0}, 0)],
)
def test_requeued_holder_precedes_later_jobs_by_priority_or_creation(priority, strategy, expected_hold_count):
    config = build_config(waitForPodsReady={"requeuingStrategy": strategy})
    first = build_workload("first", build_pod_set(cpu=8), age=9, spec={"maximumExecutionTimeSeconds": 600})
    verdict = estimate_objects(*build_unready_holder(priority), config, first, build_cpu_workload("second"))["second"]
    assert get_wait_seconds(verdict)[1] == pytest.approx(1200 + 600 + expected_hold_count * 1800, abs=2)


@pytest.mark.parametrize("is_blocked", [True, False])
def test_block_admission_gives_no_time_behind_a_failing_startup(is_blocked):
    objects = [*build_unready_holder(is_blocked=is_blocked), BLOCK_ADMISSION, build_cpu_workload("large")]
    verdicts = estimate_objects(*objects, build_workload("small"))
    assert {verdicts[name].estimate_basis for name in ("large", "small")} == {messages.ADMISSIONS_SERIALIZED.basis}


def build_history(startup_seconds):
    history = build_finished_workloads("run", [HOUR] * 10)
    for workload in history:
        workload["status"]["conditions"][2] = build_condition("PodsReady", age=1_000_000 - startup_seconds)
    return history


def test_block_admission_gives_a_time_only_to_the_first_of_the_jobs_that_fit():
    pending = [build_pending_workload(f"run-{index}x", gpu=1, age=9 - index) for index in range(2)]
    verdicts = estimate_objects(BLOCK_ADMISSION, *build_history(120), *pending)
    assert get_wait_seconds(verdicts["run-0x"])[1] == 0
    assert verdicts["run-1x"].estimate_basis == messages.ADMISSIONS_SERIALIZED.basis


@pytest.mark.parametrize(("startup_seconds", "has_estimate"), [(10, True), (900, False)])
def test_block_admission_matters_only_if_the_startups_outlast_the_wait(startup_seconds, has_estimate):
    pending = [build_pending_workload(f"next-{index}", gpu=1, age=20 - index) for index in range(8)]
    objects = [BLOCK_ADMISSION, *build_history(startup_seconds), build_running_workload("run-99", 600), *pending]
    verdicts = estimate_objects(*objects)
    assert verdicts["next-0"].start_estimate
    assert bool(verdicts["next-7"].start_estimate) == has_estimate

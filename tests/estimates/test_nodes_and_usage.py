"""Start estimates that depend on node capacity, or on usage-based order."""

import pytest

from kueueui.simulation.estimates import forecast, messages
from kueueui.simulation.estimates.estimator import Estimator
from tests.builders import build_cluster_queue, build_engine, build_workload
from tests.diagnosis.test_topology import CLUSTER, HOST, QUOTA, build_bound_pod, build_rack_pod_set
from tests.estimates.builders import (
    build_finished_workloads,
    build_gpu_queue,
    build_pending_workload,
    build_running_workload,
    estimate_objects,
)
from tests.estimates.test_forecast import HOUR, SERVICE_METADATA, approx_seconds, find_next_job, get_likely_wait
from tests.estimates.test_stored import EstimateDatabase
from tests.scheduler.test_usage_order import USAGE_BASED, build_usage_config, build_used_queue

DURATIONS = [HOUR + 10 * index for index in range(-10, 10)]
RUNS = build_finished_workloads("train", DURATIONS, gpu=1)
GANG = build_workload("next", build_rack_pod_set(), age=5)


def build_node_holder(name, node, remaining_seconds=HOUR // 2, **fields):
    """Return a Workload with one GPU on `node`."""
    workload = build_running_workload(name, HOUR - remaining_seconds, gpu=1, **fields)
    assignment = {"levels": [HOST], "domains": [{"values": [node], "count": 1}]}
    workload["status"]["admission"]["podSetAssignments"][0]["topologyAssignment"] = assignment
    return workload


# Quota for the gang is free at once, the rack r0 after 40 minutes, and r1 after 50.
FRAGMENTED = [
    *CLUSTER,
    *RUNS,
    build_node_holder("train-50", "r0-a", 600),
    build_node_holder("train-51", "r0-b", 2400),
    build_node_holder("train-52", "r1-a", 3000),
    GANG,
]


def test_gang_starts_when_a_whole_rack_is_free():
    assert get_likely_wait(estimate_objects(*FRAGMENTED)["next"]) == approx_seconds(2400)


@pytest.mark.parametrize(
    "obstacle", [build_node_holder("notebook", "r0-a", **SERVICE_METADATA), build_bound_pod("web", "r0-a")]
)
def test_gang_waits_for_the_rack_that_will_be_free(obstacle):
    assert get_likely_wait(estimate_objects(*FRAGMENTED, obstacle)["next"]) == approx_seconds(3000)


def test_gang_and_its_followers_get_no_time_if_no_rack_will_be_free():
    obstacles = [build_node_holder("notebook", "r0-a", **SERVICE_METADATA), build_bound_pod("web", "r1-b")]
    strict_queue = build_cluster_queue("pool", QUOTA, queueingStrategy="StrictFIFO")
    verdicts = estimate_objects(*FRAGMENTED, *obstacles, strict_queue, build_pending_workload("train-60", 1, age=1))
    assert verdicts["next"].estimate_basis == messages.NODES_HELD_INDEFINITELY.basis
    assert verdicts["train-60"].estimate_basis == messages.HEAD_HELD_INDEFINITELY.basis


def test_job_of_another_cohort_frees_its_node_after_its_own_run_time():
    objects = [
        *FRAGMENTED,
        build_cluster_queue("other", QUOTA),
        *build_finished_workloads("render", [3 * duration for duration in DURATIONS], gpu=1, queue="other"),
        build_node_holder("render-50", "r0-a", queue="other"),
        build_bound_pod("web", "r1-b"),
    ]
    assert get_likely_wait(estimate_objects(*objects)["next"]) == approx_seconds(2.5 * HOUR)


def test_gangs_take_a_rack_in_turn():
    earlier = build_workload("train-60", build_rack_pod_set(), age=9)
    verdicts = estimate_objects(*FRAGMENTED, earlier, build_bound_pod("web", "r1-b"))
    assert get_likely_wait(verdicts["next"]) == approx_seconds(2400 + HOUR)


def test_estimate_of_one_job_checks_no_placement_of_the_jobs_ahead(monkeypatch):
    monkeypatch.setattr(forecast, "_MAX_PLACEMENT_CHECKS", 1)
    monkeypatch.setattr("kueueui.simulation.estimates.estimator._MAX_QUEUES_PER_ANSWER", 0)
    earlier = build_workload("train-60", build_rack_pod_set(), priority=1)
    engine = build_engine(*FRAGMENTED, earlier, build_bound_pod("web", "r1-b"))
    verdict = Estimator(engine).attach_estimate_and_alternatives(*find_next_job(engine))
    assert get_likely_wait(verdict) == approx_seconds(2400 + HOUR)


def test_coarse_estimate_of_a_gang_is_not_immediate(monkeypatch):
    monkeypatch.setattr(forecast, "_plan_simulations", lambda *arguments: ())
    verdict = estimate_objects(*FRAGMENTED)["next"]
    assert 1800 <= get_likely_wait(verdict) <= HOUR
    assert "rough figure" in verdict.estimate_basis


def test_gang_gets_no_time_without_the_nodes():
    verdict = estimate_objects(*FRAGMENTED, build_gpu_queue(8), unread={"Node": "reading them is forbidden"})["next"]
    assert verdict.estimate_basis == messages.NODES_UNKNOWN.basis


def test_stored_estimate_places_pods_on_the_mirrored_nodes(db, settings):
    settings.KUEUEUI_SOURCE = "file"
    verdict = EstimateDatabase(*FRAGMENTED, build_bound_pod("web", "r0-a")).read_verdict()
    assert get_likely_wait(verdict) == approx_seconds(3000)


@pytest.mark.parametrize("strategy", ["BestEffortFIFO", "StrictFIFO"])
@pytest.mark.parametrize("is_coarse", [False, True])
def test_local_queues_take_turns_by_usage(strategy, is_coarse, monkeypatch):
    if is_coarse:
        monkeypatch.setattr(forecast, "_plan_simulations", lambda *arguments: ())
    verdicts = estimate_objects(
        build_usage_config(usageSamplingInterval="1s"),
        build_gpu_queue(8, queueingStrategy=strategy, **USAGE_BASED),
        build_used_queue("heavy", {"nvidia.com/gpu": "3"}),
        build_used_queue("light", {"nvidia.com/gpu": "1"}),
        *build_finished_workloads("train", DURATIONS),
        build_running_workload("train-50", HOUR - 600),
        *(build_pending_workload(f"train-6{index}", age=90 - index, queue="heavy") for index in range(2)),
        *(build_pending_workload(f"train-7{index}", age=50 - index, queue="light") for index in range(2)),
    )
    pending = [verdict for verdict in verdicts.values() if verdict.state == "waiting"]
    names = [verdict.name for verdict in sorted(pending, key=get_likely_wait)]
    assert names == ["train-70", "train-60", "train-71", "train-61"]

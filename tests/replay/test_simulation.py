"""Replays of small synthetic histories, whose results can be worked out by hand."""

import json
import math

import pytest

from kueueui.cluster.files import read_manifests
from kueueui.records.snapshot import Coverage
from kueueui.simulation.replay.recorded_jobs import RecordedJob, ReplayInput, Span
from kueueui.simulation.replay.runner import run_replay
from tests.builders import (
    GPU,
    NOW,
    build_cluster_queue,
    build_config,
    build_flavor,
    build_installation,
    build_local_queue,
    build_object,
    build_records,
    build_resource_group,
)
from tests.capacity.clusters import RACK, build_gang, build_gpu_node, build_gpu_pool

HOUR = 3600
START = NOW - 10 * HOUR


def build_queue(gpu_quota, name="pool", **spec):
    return build_cluster_queue(name, build_resource_group(standard={"gpu": gpu_quota}), **spec)


def build_run(gpu_count, queued_hour, run_hours, start_hour=None, queue="pool", pod_count=1, level=None, **fields):
    """Return a job that ran once in the flavor "standard". It started on arrival unless `start_hour` is given."""
    (workload,) = build_records(build_gang("job", pod_count, gpu_count, level), base=False)
    started_at = START + HOUR * (queued_hour if start_hour is None else start_hour)
    usage = ((("standard", GPU), pod_count * gpu_count * 1000),)
    defaults = {
        "local_queue": "batch" if queue == "pool" else queue,
        "priority": 0,
        "priority_class": "",
        "pod_sets": workload.pod_sets,
        "spans": (Span(queue, usage, started_at, started_at + run_hours * HOUR),),
        "run_seconds": run_hours * HOUR,
    }
    return RecordedJob(namespace="team", cluster_queue=queue, queued_at=START + queued_hour * HOUR, **defaults | fields)


def replay_jobs(jobs, *objects, changes=()):
    """Return the comparisons by ClusterQueue. Kueue 0.14 requeues without a delay, which keeps the numbers round."""
    config = build_records(build_installation("v0.14.8"), *objects)
    manifests = read_manifests(json.dumps(changes).encode(), "changes").records if changes else []
    queue_names = frozenset(record.name for record in config if record.kind == "ClusterQueue")
    result = run_replay(ReplayInput(START, NOW, config, Coverage(), manifests, queue_names, jobs))
    return {queue.cluster_queue: queue for queue in result.queues}


def test_larger_quota_removes_waits_and_adds_idle_hours():
    jobs = [build_run(4, 0, 2, start_hour) for start_hour in (0, 2, 4)]
    pool = replay_jobs(jobs, build_queue(4), changes=[build_queue(12)])["pool"]
    assert pool.unchanged == pool.recorded
    assert (pool.median_wait_error, pool.is_accurate) == (0, True)
    assert (pool.unchanged.median_wait, pool.unchanged.p90_wait, pool.changed.p90_wait) == (2 * HOUR, 4 * HOUR, 0)
    assert (pool.unchanged.idle_hours, pool.changed.idle_hours) == ({GPU: 16}, {GPU: 96})
    assert pool.changed.hours == {GPU: 24}


def test_starved_job_counts_with_its_wait_until_the_end():
    changed = replay_jobs([build_run(4, 2, 1)], build_queue(4), changes=[build_queue(2)])["pool"].changed
    assert (changed.unstarted_count, changed.median_wait) == (1, 8 * HOUR)


def test_wait_that_quota_does_not_explain_is_flagged():
    pool = replay_jobs([build_run(1, 0, 1, start_hour=3)], build_queue(4))["pool"]
    assert (pool.median_wait_error, pool.is_accurate) == (-1, False)


def test_unexplained_wait_of_a_minority_is_flagged():
    jobs = [build_run(1, 0, 1, start_hour) for start_hour in (0, 0, 3)]
    pool = replay_jobs(jobs, build_queue(4))["pool"]
    assert (pool.median_wait_error, pool.is_accurate) == (0, False)


def test_reclaim_preempts_a_borrower_which_runs_again():
    def build_owner(policy):
        return build_queue(4, cohortName="all", preemption={"reclaimWithinCohort": policy})

    cluster = [build_owner("Never"), build_queue(0, "guest", cohortName="all"), build_local_queue("guest", "guest")]
    jobs = [build_run(4, 0, 3, queue="guest"), build_run(4, 1, 2, start_hour=3)]
    queues = replay_jobs(jobs, *cluster, changes=[build_owner("Any")])
    assert (queues["pool"].unchanged.median_wait, queues["pool"].changed.median_wait) == (2 * HOUR, 0)
    assert (queues["guest"].changed.preemption_count, queues["guest"].changed.hours) == (1, {GPU: 16})
    assert queues["pool"].changed.idle_hours == {GPU: 16}


def test_changed_class_value_enables_preemption():
    cluster = [
        build_queue(4, preemption={"withinClusterQueue": "LowerPriority"}),
        build_object("WorkloadPriorityClass", "urgent", value=0),
    ]
    jobs = [build_run(4, 0, 3), build_run(4, 1, 1, start_hour=3, priority_class="urgent")]
    pool = replay_jobs(jobs, *cluster, changes=[build_object("WorkloadPriorityClass", "urgent", value=9)])["pool"]
    assert (pool.unchanged.preemption_count, pool.changed.preemption_count, pool.changed.p90_wait) == (0, 1, 0)


def test_job_that_ran_before_the_period_holds_its_quota_but_has_no_wait():
    pool = replay_jobs([build_run(4, -1, 3), build_run(4, 1, 1, start_hour=2)], build_queue(4))["pool"]
    assert (pool.unchanged.job_count, pool.unchanged.median_wait, pool.unchanged.hours) == (1, HOUR, {GPU: 12})


def test_withdrawn_job_blocks_a_strict_queue_only_until_then():
    head = build_run(8, 0, 0, spans=(), run_seconds=None, withdrawn_at=START + 2 * HOUR)
    jobs = [head, build_run(1, 1, 1, start_hour=2)]
    pool = replay_jobs(jobs, build_queue(4, queueingStrategy="StrictFIFO"), changes=[build_queue(4)])["pool"]
    assert pool.unchanged == pool.recorded
    assert (pool.unchanged.median_wait, pool.changed.median_wait) == (1.5 * HOUR, HOUR)


@pytest.mark.parametrize(("fields", "expected_wait"), [({}, 0), ({"pod_sets": ()}, 2 * HOUR)])
def test_job_uses_a_new_flavor_unless_its_pod_sets_are_unknown(fields, expected_wait):
    jobs = [build_run(4, 0, 2), build_run(4, 0, 2, start_hour=2, **fields)]
    wider = build_cluster_queue("pool", build_resource_group(standard={"gpu": 4}, spot={"gpu": 4}))
    assert (
        replay_jobs(jobs, build_queue(4), build_flavor("spot"), changes=[wider])["pool"].changed.p90_wait
        == expected_wait
    )


def test_gang_waits_for_a_whole_rack_despite_free_quota():
    gang = build_run(8, 1, 1, start_hour=3, pod_count=2, level={"required": RACK})
    jobs = [build_run(1, 0, 3, level={"required": RACK}), gang]
    assert replay_jobs(jobs, *build_gpu_pool(64), *map(build_gpu_node, range(2)))["pool"].unchanged.p90_wait == 2 * HOUR


def test_usage_based_order_lets_the_lighter_local_queue_go_first():
    cluster = [
        build_config(admissionFairSharing={"usageHalfLifeTime": "1h", "usageSamplingInterval": "5m"}),
        build_queue(4),
        build_local_queue("light"),
        build_installation("v0.14.8", AdmissionFairSharing=True),
    ]
    jobs = [build_run(4, 0, 2), build_run(4, 1, 6, start_hour=2), build_run(4, 1.5, 1, 8, local_queue="light")]
    by_usage = build_queue(4, admissionScope={"admissionMode": "UsageBasedAdmissionFairSharing"})
    pool = replay_jobs(jobs, *cluster, changes=[by_usage])["pool"]
    assert (pool.unchanged.p90_wait, pool.changed.p90_wait) == (6.5 * HOUR, 2 * HOUR)


@pytest.mark.parametrize(("version", "expected_wait"), [("v0.16.1", HOUR), ("v0.16.2", HOUR + 1)])
def test_requeue_is_batched_from_its_release(version, expected_wait):
    jobs = [build_run(4, 0, 1), build_run(4, 0, math.inf, start_hour=1)]
    assert replay_jobs(jobs, build_queue(4), build_installation(version))["pool"].unchanged.p90_wait == expected_wait

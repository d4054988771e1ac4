"""Holders start and end in a full cohort. The shortcuts that keep such a batch cheap must not change its result."""

import random

import pytest
from msgspec.structs import replace

from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.diagnosis.queues import front_schedule, pending_queue, wait_updater
from kueueui.diagnosis.queues.pending_queue import PendingQueue
from kueueui.diagnosis.queues.scan import QueueScan
from kueueui.records.queues import PreemptionPolicy
from kueueui.records.snapshot import Changes, Snapshot
from tests.builders import (
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_engine,
    build_flavor,
    build_local_queue,
    build_pod_set,
    build_records,
    build_resource_group,
    build_workload,
    get_cause_codes,
)

FLAVORS = ("standard", "spot")


def generate_full_cohort(rng):
    """Return the records of six queues whose holders use all quota, and of their pending Workloads."""
    objects = [build_flavor("spot")]
    for name in (f"pool-{index}" for index in range(6)):
        quotas = {flavor: {"cpu": rng.randint(1, 8), "gpu": rng.randint(1, 3)} for flavor in FLAVORS}
        strategy = rng.choice(["StrictFIFO", "BestEffortFIFO", "BestEffortFIFO"])
        queue = build_cluster_queue(name, build_resource_group(**quotas), cohortName="org", queueingStrategy=strategy)
        objects += [queue, build_local_queue(name, name)]
        objects += [build_admitted_workload(f"{name}-{item}", name, flavor=item, **quotas[item]) for item in FLAVORS]
        for index in range(rng.randint(1, 7)):
            pod_set = build_pod_set(cpu=rng.choice([1, 3, 5, 7, 9, 500]), gpu=rng.randint(0, 4))
            fields = {"queue": name, "age": rng.randint(1, 20), "active": rng.random() < 0.9}
            objects.append(build_workload(f"{name}-{index}", pod_set, **fields))
    return build_records(*objects)


def diagnose_without_shortcuts(records):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(pending_queue, "_MAX_JOBS_FOR_SMALLEST_REQUESTS", -1)
        monkeypatch.setattr(front_schedule, "_may_admit_any", lambda *_: True)
        return diagnose_snapshot(Snapshot(records, NOW))


@pytest.mark.parametrize("seed", range(8))
def test_incremental_result_equals_a_diagnosis_without_shortcuts(seed):
    rng = random.Random(seed)
    records = generate_full_cohort(rng)
    workloads = [record for record in records if record.kind == "Workload"]
    holders = [workload for workload in workloads if workload.admission]
    engine, absent_uids = diagnose_snapshot(Snapshot(records, NOW)), set()
    for _ in range(12):
        previous_uids = absent_uids
        absent_uids = {record.uid for record in (*rng.sample(holders, rng.randint(0, 2)), rng.choice(workloads))}
        added = [record for record in workloads if record.uid in previous_uids - absent_uids]
        engine.apply_changes(Changes(NOW, changed=added, removed=sorted(absent_uids - previous_uids)))

        expected = diagnose_without_shortcuts([record for record in records if record.uid not in absent_uids])
        assert engine.diagnoses == expected.diagnoses
        assert engine.shared_state == expected.shared_state


@pytest.fixture
def scanned_queues(monkeypatch):
    """The names of the ClusterQueues that were scanned since the set was last cleared."""
    names = set()

    def record_scan(context, *arguments):
        names.add(context.queue_name)
        return QueueScan(context, *arguments)

    monkeypatch.setattr(wait_updater, "QueueScan", record_scan)
    return names


@pytest.mark.parametrize("seed", range(4))
def test_edit_that_changes_no_quota_rescans_only_its_queue(seed, scanned_queues):
    rng = random.Random(seed)
    records = {record.uid: record for record in generate_full_cohort(rng) if record.name != "pool-0-standard"}
    engine = diagnose_snapshot(Snapshot(list(records.values()), NOW))
    edits = [{"stop_policy": "Hold"}, {"avoids_borrowing": True}, {"strict_fifo": True}, {"strict_fifo": False}]
    for fields in (*edits, {"preemption": PreemptionPolicy(reclaim_within_cohort="Any")}):
        queue = rng.choice([record for record in records.values() if record.kind == "ClusterQueue"])
        records[queue.uid] = replace(queue, **fields)
        scanned_queues.clear()
        engine.apply_changes(Changes(NOW, changed=[records[queue.uid]]))
        assert scanned_queues <= {queue.name}

        expected = diagnose_without_shortcuts(list(records.values()))
        assert engine.diagnoses == expected.diagnoses
        assert engine.shared_state == expected.shared_state


def test_freed_quota_rescans_only_the_queues_in_which_a_job_may_fit(scanned_queues):
    objects = []
    for name, pending_cpu in {"owner": 4, "small": 2, "large": 3}.items():
        objects += [
            build_cluster_queue(name, build_resource_group(standard={"cpu": 2}), cohortName="org"),
            build_local_queue(name, name),
            build_admitted_workload(f"{name}-holder", name, cpu=2),
            build_workload(name, build_pod_set(cpu=pending_cpu), queue=name, age=1),
        ]
    engine = build_engine(*objects)
    scanned_queues.clear()
    engine.apply_changes(Changes(NOW, removed=["Workload.team.owner-holder"]))
    assert scanned_queues == {"owner", "small"}
    assert get_cause_codes(engine.render_verdict("Workload.team.small")) == ["awaiting-kueue"]


def test_job_that_changes_twice_before_the_order_is_updated_keeps_one_position():
    diagnoses = build_engine(build_workload("first", age=9), build_workload("second", age=1)).diagnoses
    first, second = diagnoses["Workload.team.first"], diagnoses["Workload.team.second"]
    queue = PendingQueue()
    queue.add_job(second)
    queue.update_order(diagnoses, reported_order=None, front_keys=())
    queue.add_job(first)
    queue.remove_job(first)
    queue.add_job(replace(first, priority=-1))
    queue.update_order(diagnoses, reported_order=None, front_keys=())
    assert queue.keys == [second.key, first.key]

"""Property tests of the diagnosis engine on randomly generated clusters."""

import gc
import random
from itertools import batched

import pytest

from kueueui.diagnosis.engine import Engine, diagnose_snapshot
from kueueui.diagnosis.queues import tracker
from kueueui.diagnosis.summary import summarize_diagnosis
from kueueui.records.snapshot import Changes, Coverage, Snapshot
from tests.builders import (
    KUEUE_PREFIX,
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_config,
    build_flavor,
    build_job,
    build_limit_range,
    build_local_queue,
    build_node,
    build_object,
    build_pod,
    build_pod_set,
    build_records,
    build_resource_group,
    build_workload,
    format_time_ago,
    get_cause_codes,
)

SEEDS = range(40)
QUEUES, COHORTS = ["pool", "b", "c"], ["", "org", "division", "top"]


def generate_cluster(seed, extra_quota=0):
    """Return the records of a random cluster, with `extra_quota` added to every nominal quota.

    Names come from small sets, so that two clusters differ by updates as well as by creations and deletions.
    """
    rng = random.Random(seed)
    choose = rng.choice
    objects = []

    def draw_bool(probability=0.2):
        return rng.random() < probability

    def add_with_probability(manifest, probability):
        if draw_bool(probability):
            objects.append(manifest)

    def generate_quota():
        return rng.randrange(9) + extra_quota, choose([None, 0, 3]), choose([None, 0, 2])

    def generate_resource_group():
        flavors = rng.sample(["standard", "spot"], choose([1, 2]))
        return build_resource_group(**{name: {"cpu": generate_quota(), "gpu": generate_quota()} for name in flavors})

    def generate_pod_set(name="main"):
        return build_pod_set(choose([1, 2, 4]), name=name, cpu=choose([1, 2, "500m"]), gpu=choose([0, 1, 3]))

    taints = [{"key": "spot", "effect": "NoSchedule"}] if draw_bool() else []
    objects += [
        build_flavor("spot", nodeTaints=taints, topologyName="racks" if draw_bool() else ""),
        build_config(waitForPodsReady={"blockAdmission": draw_bool()}),
        build_object("Topology", "racks", spec={"levels": [{"nodeLabel": "kubernetes.io/hostname"}]}),
        build_node("a", cpu=choose([2, 8]), gpu=4),
    ]
    add_with_probability(build_object("WorkloadPriorityClass", "low", value=1), 0.5)
    add_with_probability(build_limit_range(max={"cpu": 1}), 0.1)
    lease_spec = {"renewTime": format_time_ago(choose([-900, -900, 20]))}
    objects.append(build_object("Lease", "c1f6bfd2.kueue.x-k8s.io", "kueue-system", spec=lease_spec))
    for name in COHORTS[1:]:
        if draw_bool(0.5):
            spec = {"parentName": choose(COHORTS), "resourceGroups": [generate_resource_group()]}
            objects.append(build_object("Cohort", name, spec=spec))
    for name in QUEUES:
        strategy = choose(["StrictFIFO", "BestEffortFIFO"])
        group = generate_resource_group()
        queue = build_cluster_queue(name, group, cohortName=choose(COHORTS), queueingStrategy=strategy)
        add_with_probability(queue, 0.9)
        add_with_probability(build_local_queue(name, choose(QUEUES)), 0.9)
    for name in (f"job-{number}" for number in range(14) if draw_bool(0.8)):
        pod_set, queue_name = generate_pod_set(), choose(QUEUES)
        labels = {KUEUE_PREFIX + "priority-class": "low"} if draw_bool() else {}
        job = build_job(name, pod_set, queue_name, labels, age=choose([5, 500]))
        add_with_probability(job, 0.9)
        if draw_bool(0.3):
            is_evicted = draw_bool()
            conditions = [build_condition("Admitted"), build_condition("PodsReady", draw_bool(0.7))]
            if is_evicted:
                message = "a workload (UID: Workload.team.job-1)"
                conditions.append(build_condition("Evicted", True, "Preempted", message))
            workload = build_admitted_workload(
                name, choose(QUEUES), conditions=conditions, meta={"owner": job}, cpu=choose([1, 4]), gpu=1
            )
            objects.append(workload)
            add_with_probability(build_pod(name, job, spec={"nodeName": "a"}, status={"phase": "Running"}), 0.7)
        elif draw_bool(0.8):
            status = {"requeueState": {"requeueAt": format_time_ago(-50)}} if draw_bool() else {}
            pod_sets = [generate_pod_set(pod_set_name) for pod_set_name in "ab"[: choose([1, 2])]]
            objects.append(
                build_workload(name, *pod_sets, queue=choose(QUEUES), priority=choose([0, 5]), owner=job, status=status)
            )
    return build_records(*objects)


def diagnose_records(records):
    return list(diagnose_snapshot(Snapshot(records, NOW)).iter_verdicts())


def count_reachable_objects(root):
    visited_ids, stack = set(), [root]
    while stack:
        value = stack.pop()
        if id(value) not in visited_ids and not callable(value):
            visited_ids.add(id(value))
            stack += gc.get_referents(value)
    return len(visited_ids)


@pytest.mark.parametrize("seed", SEEDS)
def test_verdicts_are_independent_of_record_order(seed):
    records = generate_cluster(seed)
    shuffled_records = random.Random(seed).sample(records, len(records))
    assert diagnose_records(shuffled_records) == diagnose_records(records)


@pytest.mark.parametrize("seed", SEEDS)
def test_increasing_quota_never_blocks_a_job(seed):
    verdicts_before = diagnose_records(generate_cluster(seed))
    verdicts_after = diagnose_records(generate_cluster(seed, extra_quota=2))
    pairs = zip(verdicts_before, verdicts_after, strict=True)
    assert [after for before, after in pairs if after.state == "blocked" and before.state != "blocked"] == []


@pytest.mark.parametrize("seed", SEEDS)
def test_available_quota_never_exceeds_maximum(seed):
    rows = [row for verdict in diagnose_records(generate_cluster(seed)) for row in verdict.quota]
    assert all(0 <= row.available <= row.maximum for row in rows)


@pytest.mark.parametrize("seed", SEEDS)
def test_summary_matches_rendered_verdict(seed):
    engine = diagnose_snapshot(Snapshot(generate_cluster(seed), NOW))
    for diagnosis, verdict in engine.iter_diagnoses_with_verdicts():
        assert summarize_diagnosis(diagnosis)[:3] == (verdict.state, verdict.who, tuple(get_cause_codes(verdict)))
        assert "could not be understood" not in verdict.summary


def generate_changes(rng, count):
    """Yield `count` random Changes, each with an Engine that has diagnosed the resulting records from scratch."""
    records_by_uid, now = {}, NOW
    for _ in range(count):
        now += rng.choice([0, 0, 20])
        changed = rng.sample(generate_cluster(rng.randrange(1000)), rng.choice([1, 1, 3, 15]))
        removed = rng.sample(sorted(records_by_uid), min(len(records_by_uid), rng.choice([0, 0, 1, 2])))
        coverage = Coverage(
            unread={"Cohort": "forbidden"} if rng.random() < 0.1 else {},
            namespaces=("team",) if rng.random() < 0.1 else None,
        )
        for uid in removed:
            del records_by_uid[uid]
        records_by_uid |= {record.uid: record for record in changed}
        expected = diagnose_snapshot(Snapshot(list(records_by_uid.values()), now, coverage))
        yield Changes(now, coverage, changed, removed), expected


@pytest.mark.parametrize("seed", SEEDS)
def test_incremental_diagnosis_matches_full_diagnosis(seed):
    engine = Engine()
    for changes, expected in generate_changes(random.Random(seed), 25):
        previous = dict(engine.diagnoses)

        changed_keys = engine.apply_changes(changes)

        assert engine.diagnoses == expected.diagnoses
        assert engine.shared_state == expected.shared_state
        assert engine.build_catalog() == expected.build_catalog()
        assert list(engine.iter_verdicts()) == list(expected.iter_verdicts())
        differing_keys = {key for key in previous | engine.diagnoses if previous.get(key) != engine.diagnoses.get(key)}
        assert differing_keys <= changed_keys.diagnoses


@pytest.mark.parametrize("seed", SEEDS[:10])
def test_sliced_passes_report_final_jobs_and_converge_to_full_diagnosis(seed, monkeypatch):
    monkeypatch.setattr(tracker, "_MIN_QUEUES_FOR_SLICING", 0)
    rng, engine = random.Random(seed), Engine()
    reported_jobs, reported_queues = {}, {}

    def apply_and_record(changes, max_scans):
        changed_keys = engine.apply_changes(changes, max_scans)
        reported_jobs.update({key: engine.diagnoses.get(key) for key in changed_keys.diagnoses})
        reported_queues.update({name: engine.shared_state.queues.get(name) for name in changed_keys.queues})
        engine.build_catalog()
        return changed_keys.diagnoses

    for changes, expected in generate_changes(rng, 25):
        for key in apply_and_record(changes, max_scans=0):
            assert engine.diagnoses.get(key) == expected.diagnoses.get(key)
        for _ in range(rng.choice([0, 1, 1, 2, len(QUEUES) * 3])):
            apply_and_record(Changes(changes.now, changes.coverage), max_scans=1)
        if not engine.has_deferred_work:
            assert {key: job for key, job in reported_jobs.items() if job} == expected.diagnoses
            assert {name: state for name, state in reported_queues.items() if state} == expected.shared_state.queues
            assert list(engine.iter_verdicts()) == list(expected.iter_verdicts())


@pytest.mark.parametrize("seed", SEEDS)
def test_preloading_does_not_change_the_first_diagnosis(seed):
    rng, engine, records = random.Random(seed), Engine(), generate_cluster(seed)
    # Some preloaded records are later changed or deleted.
    preloaded = [*rng.sample(generate_cluster(seed + 1), 10), *rng.sample(records, len(records) - 3)]
    for batch in batched(preloaded, 15, strict=False):
        engine.preload_records(Changes(NOW - 60, changed=batch))
    removed = {record.uid for record in preloaded} - {record.uid for record in records}

    changed_keys = engine.apply_changes(Changes(NOW, changed=records, removed=sorted(removed)))

    expected = diagnose_snapshot(Snapshot(records, NOW))
    assert (engine.diagnoses, engine.shared_state) == (expected.diagnoses, expected.shared_state)
    assert changed_keys.diagnoses >= expected.diagnoses.keys()


def test_deleted_jobs_do_not_leak_memory():
    engine = diagnose_snapshot(Snapshot(build_records(), NOW))

    def create_and_delete_jobs(numbers):
        for number in numbers:
            job = build_job(f"job-{number}", build_pod_set(cpu=f"{number}m"))
            pending_workload = build_workload("w", build_pod_set(cpu=f"{number}m"), owner=job)
            admitted_workload = build_admitted_workload("w", cpu=1, meta={"owner": job})
            pod = build_pod("p", job, spec={"nodeName": "a"})
            for objects in ([job], [pending_workload], [admitted_workload, pod]):
                engine.apply_changes(Changes(NOW, changed=build_records(*objects, base=False)))
            engine.apply_changes(Changes(NOW, removed=[job["metadata"]["uid"], "Workload.team.w", "Pod.team.p"]))

    create_and_delete_jobs(range(1, 20))
    object_count = count_reachable_objects(engine)
    create_and_delete_jobs(range(20, 60))
    assert count_reachable_objects(engine) == object_count

"""A waiting job's verdict names whom it preempts, or the reason that it preempts no one."""

import pytest
from msgspec.structs import replace

from kueueui.diagnosis.engine import Engine, diagnose_snapshot
from kueueui.diagnosis.render.verdict import VerdictRenderer
from kueueui.records.snapshot import Changes, Snapshot
from tests.builders import (
    NOW,
    assert_verdict,
    build_admitted_workload,
    build_cluster_queue,
    build_config,
    build_engine,
    build_flavor,
    build_local_queue,
    build_object,
    build_pod_set,
    build_records,
    build_resource_group,
    build_workload,
    diagnose_objects,
    get_verdict_text,
)

FAIR_SHARING = build_config(fairSharing={"preemptionStrategies": ["LessThanOrEqualToFinalShare"]})


def build_cohort_queue(name, cpu, **preemption):
    group = build_resource_group(standard={"cpu": cpu})
    return build_cluster_queue(name, group, cohortName="org", preemption=preemption)


def build_holder(name, queue, cpu, priority=0, namespace="team"):
    return build_admitted_workload(name, queue, cpu=cpu, meta={"priority": priority, "namespace": namespace})


def build_pending_workload(cpu, priority=10):
    return build_workload("train", build_pod_set(cpu=cpu), priority=priority, age=5)


def get_target_names(verdict):
    return [target.name for target in verdict.preempts]


def test_verdict_names_the_minimal_set_of_targets():
    verdict = diagnose_objects(
        build_cluster_queue(preemption={"withinClusterQueue": "LowerPriority"}),
        build_holder("small", "pool", 1, priority=0),
        build_holder("large", "pool", 4, priority=1),
        build_holder("important", "pool", 3, priority=20),
        build_pending_workload(4),
    )
    assert get_target_names(verdict) == ["large"]
    assert_verdict(verdict, "waiting", "quota-in-use", "Kueue should preempt the Workload team/large (4 CPU)")


def test_targets_in_hidden_namespaces_are_not_named():
    engine = build_engine(
        build_object("Namespace", "secret"),
        build_cluster_queue(preemption={"withinClusterQueue": "LowerPriority"}),
        build_holder("classified", "pool", 8, namespace="secret"),
        build_pending_workload(4),
    )
    diagnosis = next(diagnosis for diagnosis in engine.diagnoses.values() if diagnosis.name == "train")
    verdict = VerdictRenderer(engine.shared_state, lambda namespace: namespace == "team").render_verdict(diagnosis)
    assert verdict.preempts == ()
    assert "Kueue should preempt" in get_verdict_text(verdict)
    assert "classified" not in repr(verdict)
    assert "secret" not in repr(verdict)


def test_borrow_within_cohort_preempts_only_up_to_its_threshold():
    def diagnose_with_threshold(threshold):
        policy = {"policy": "LowerPriority", "maxPriorityThreshold": threshold}
        return diagnose_objects(
            build_cohort_queue("pool", 2, reclaimWithinCohort="Any", borrowWithinCohort=policy),
            build_cohort_queue("other", 6),
            build_holder("borrower", "other", 8, priority=5),
            build_pending_workload(4),
        )

    assert get_target_names(diagnose_with_threshold(5)) == ["borrower"]
    assert get_target_names(diagnose_with_threshold(4)) == []


def test_fair_sharing_preempts_the_queue_with_the_larger_share():
    verdict = diagnose_objects(
        FAIR_SHARING,
        build_cohort_queue("pool", 0, reclaimWithinCohort="Any"),
        build_cohort_queue("other", 0),
        build_cohort_queue("lender", 10),
        *(build_holder(f"holder-{index}", "other", 2, priority=20 + index) for index in range(5)),
        build_pending_workload(2),
    )
    assert get_target_names(verdict) == ["holder-0"]


def test_fair_sharing_reports_both_shares_when_it_does_not_preempt():
    verdict = diagnose_objects(
        FAIR_SHARING,
        build_cohort_queue("pool", 0, reclaimWithinCohort="Any"),
        build_cohort_queue("other", 0),
        build_cohort_queue("lender", 10),
        *(build_holder(f"holder-{index}", "other", 2) for index in range(2)),
        build_pending_workload(8),
    )
    assert verdict.preempts == ()
    assert_verdict(verdict, "waiting", "quota-in-use", "share would be 800, against 400 for theirs")


def test_earlier_pod_set_that_takes_the_only_large_flavor_is_reported():
    group = build_resource_group(standard={"cpu": 8}, spot={"cpu": 2})
    verdict = diagnose_objects(
        build_flavor("spot"),
        build_cluster_queue("pool", group, preemption={"withinClusterQueue": "LowerPriority"}),
        build_admitted_workload("on-spot", flavor="spot", cpu=2, meta={"priority": 20}),
        build_workload("train", build_pod_set(name="leader", cpu=2), build_pod_set(name="workers", cpu=8), priority=9),
    )
    assert verdict.preempts == ()
    assert 'takes the only flavor that is large enough for the pod set "workers"' in get_verdict_text(verdict)


def test_large_tree_spreads_its_searches_over_batches_and_reaches_the_same_targets():
    queue_names = [f"pool-{index}" for index in range(40)]
    objects = [FAIR_SHARING]
    for name in queue_names:
        objects += [
            build_cohort_queue(name, 2, withinClusterQueue="LowerPriority", reclaimWithinCohort="Any"),
            build_local_queue(name, name),
            build_holder(f"{name}-low", name, 1, priority=0),
            build_holder(f"{name}-high", name, 1, priority=20),
            build_workload(name, build_pod_set(cpu=1), priority=10, queue=name),
        ]

    def list_targets(engine):
        return {item.name: get_target_names(item) for item in engine.iter_verdicts() if item.preempts}

    expected_targets = {name: [f"{name}-low"] for name in queue_names}
    snapshot = Snapshot(build_records(*objects), NOW)
    engine = Engine()
    engine.apply_changes(Changes(snapshot.now, snapshot.coverage, snapshot.records))
    assert 0 < len(list_targets(engine)) < len(queue_names)
    while engine.wake_at == snapshot.now:
        engine.apply_changes(Changes(snapshot.now, snapshot.coverage))
    assert list_targets(engine) == list_targets(diagnose_snapshot(snapshot)) == expected_targets

    holder = next(record for record in snapshot.records if record.name == "pool-39-low")
    engine.apply_changes(Changes(snapshot.now, snapshot.coverage, [replace(holder, priority=20)]))
    del expected_targets["pool-39"]
    assert list_targets(engine) == expected_targets


@pytest.mark.parametrize("config", [[], [FAIR_SHARING]], ids=["classical", "fair"])
def test_jobs_of_an_inactive_queue_are_not_preempted(config):
    borrower = build_cohort_queue("borrower", 0)
    held_borrower = borrower | {"spec": borrower["spec"] | {"stopPolicy": "Hold"}}
    lender = build_cohort_queue("pool", 8, reclaimWithinCohort="Any")
    engine = build_engine(*config, lender, borrower, build_holder("loan", "borrower", 8), build_pending_workload(4))

    def render_verdict_with(queue):
        engine.apply_changes(Changes(NOW, engine.store.coverage, build_records(queue, base=False)))
        diagnosis = next(diagnosis for diagnosis in engine.diagnoses.values() if diagnosis.name == "train")
        return VerdictRenderer(engine.shared_state).render_verdict(diagnosis)

    verdict = render_verdict_with(held_borrower)
    assert verdict.preempts == ()
    assert_verdict(verdict, "waiting", "quota-in-use", "a queue that borrows the quota is stopped or inactive")
    assert get_target_names(render_verdict_with(borrower)) == ["loan"]

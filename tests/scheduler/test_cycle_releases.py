"""Rules of the scheduling cycle that changed between Kueue releases, or that a feature gate changes."""

import pytest

from kueueui.scheduler.cycle import Scheduler, Status
from kueueui.scheduler.releases import Feature, get_features, parse_release
from kueueui.scheduler.snapshot import build_workload_info
from tests.builders import (
    build_admitted_workload,
    build_engine,
    build_flavor,
    build_installation,
    build_local_queue,
    build_node,
    build_object,
    build_pod_set,
    build_workload,
)
from tests.scheduler.test_release_rules import (
    FAIR_SHARING,
    HOSTNAME,
    RECLAIM,
    WITHIN_QUEUE,
    build_cohort,
    build_holder,
    build_queue,
)


def build_pending(name, queue, cpu, priority=0, age=3600):
    return build_workload(name, build_pod_set(cpu=cpu), queue=queue, priority=priority, age=age)


def run_cycles(objects, installation, cycle_count=1):
    """Return the names of the Workloads that each cycle admits. Those that preempt have the suffix "!",
    and those on that flavor "@spot".

    A Workload named "late" joins its queue after the first cycle.
    """
    local_queues = [build_local_queue(name, name) for name in ("pool", "other")]
    engine = build_engine(build_flavor("spot"), *local_queues, *objects, installation)
    snapshot = engine.build_snapshot("pool")
    pending = {name: [] for name in snapshot.tree.queues}
    queued = {item.name: build_workload_info(item) for item in engine.diagnoses.values() if item.phase == "queued"}
    late = queued.pop("late", None)
    for workload in sorted(queued.values(), key=lambda workload: workload.queue_order):
        pending[workload.cluster_queue].append(workload)
    scheduler = Scheduler(snapshot, pending, engine.now)
    suffixes = {Status.ADMITTED: "", Status.PREEMPTING: "!"}
    results = []
    for cycle_index in range(cycle_count):
        if late and cycle_index == 1:
            scheduler.queues[late.cluster_queue].push_workload(late)
        entries = [entry for entry in scheduler.schedule() if entry.status in suffixes]
        scheduler.stop_targets()
        results.append(
            " ".join(
                engine.diagnoses[entry.workload.key].name
                + suffixes[entry.status]
                + ("@spot" if "spot" in entry.assignment.flavors else "")
                for entry in entries
            )
        )
    return results


# Feature: (objects, the cycles' results with the gate off, and with it on)
GATE_CASES = {
    Feature.PRIORITY_SORTING_WITHIN_COHORT: (
        [
            *(build_queue(name, 1) for name in ("pool", "other")),
            build_pending("old", "pool", 2, age=100),
            build_pending("urgent", "other", 2, priority=9, age=10),
        ],
        ["old"],
        ["urgent"],
    ),
    Feature.PRIORITIZE_PREEMPTORS: (
        [
            build_queue(
                "pool", 0, preemption=RECLAIM | WITHIN_QUEUE | {"borrowWithinCohort": {"policy": "LowerPriority"}}
            ),
            build_queue("other", 0, queueingStrategy="StrictFIFO"),
            build_queue("lender", 4),
            build_holder("low", "pool", 4),
            build_pending("preemptor", "pool", 4, priority=5),
            build_pending("rival", "other", 4, priority=9),
        ],
        ["preemptor!", "rival"],
        ["preemptor!", "preemptor"],
    ),
    Feature.TIMESTAMP_PREEMPTION_BUFFER: (
        [
            build_queue("pool", 4, preemption={"withinClusterQueue": "LowerOrNewerEqualPriority"}),
            build_admitted_workload("newer", meta={"age": 100}, cpu=4),
            build_pending("older", "pool", 4, age=200),
        ],
        ["older!"],
        [""],
    ),
    Feature.RECOMPUTE_ON_TARGET_OVERLAP: (
        [
            *(build_queue(name, 2, preemption=RECLAIM) for name in ("pool", "other")),
            build_queue("borrower", 0),
            build_holder("shared-target", "borrower", 2),
            build_holder("second-target", "borrower", 2, priority=1),
            build_pending("first", "pool", 2, priority=1),
            build_pending("second", "other", 2),
        ],
        ["first!"],
        ["first! second!"],
    ),
    # Both heads choose the same node. The second may choose again within the cycle.
    Feature.TAS_RECOMPUTE_WITHIN_CYCLE: (
        [
            build_flavor("standard", topologyName="hosts", nodeLabels={"pool": "a"}),
            build_object("Topology", "hosts", spec={"levels": [{"nodeLabel": HOSTNAME}]}),
            *(build_node(name, {"pool": "a"}, cpu=4) for name in ("a", "b")),
            *(build_queue(name, 4) for name in ("pool", "other")),
            build_pending("first", "pool", 4, age=100),
            build_pending("second", "other", 4, age=10),
        ],
        ["first"],
        ["first second"],
    ),
    # "skipped" loses standard to the reservation of "head", and then resumes its search at spot.
    Feature.PRESERVE_SCAN_PROGRESS: (
        [
            build_queue("pool", 0, 2),
            build_queue("other", 4, 0),
            build_holder("borrower", "pool", 1),
            build_pending("skipped", "pool", 2),
            build_pending("head", "other", 4),
        ],
        ["", "skipped"],
        ["", "skipped@spot"],
    ),
    Feature.FAIR_SHARING_PRIORITIZE_NON_BORROWING: (
        [
            FAIR_SHARING,
            build_queue("pool", 2, 0),
            build_queue("other", 0, 8),
            build_holder("large", "pool", 8, flavor="spot"),
            build_pending("owner", "pool", 2),
            build_pending("borrower", "other", 2),
        ],
        ["borrower"],
        ["owner"],
    ),
}


# Feature: (objects, the last release without it and its first cycle's result, the next release and its result)
RELEASE_CASES = {
    # "pool" borrows standard only within "team", although "team" has the larger share, from spot.
    Feature.NON_BORROWING_PER_SUBTREE: (
        [
            FAIR_SHARING,
            build_cohort("team"),
            build_queue("pool", 0, cohort="team"),
            build_queue("sibling", 2, 0, cohort="team"),
            build_queue("other", 0),
            build_queue("lender", 0, 8),
            build_holder("large", "sibling", 8, flavor="spot"),
            build_pending("inside", "pool", 2),
            build_pending("outside", "other", 2),
        ],
        ("0.16.4", "outside"),
        ("0.16.5", "inside"),
    ),
    # "head" cannot preempt, and reserves 1 CPU. The preemptor's net usage is zero, but its whole usage is not free.
    Feature.SIMULATE_TARGET_REMOVAL: (
        [
            build_queue("pool", 2, preemption=WITHIN_QUEUE),
            build_queue("other", 4),
            build_holder("low", "pool", 3),
            build_holder("running", "other", 3),
            build_pending("preemptor", "pool", 2, priority=5),
            build_pending("head", "other", 4, priority=9),
        ],
        ("0.10.6", "preemptor!"),
        ("0.11.0", ""),
    ),
    # Credited with its target's usage, "other" seems not to borrow, so priority decides between the preemptors.
    Feature.CREDIT_TARGET_QUEUES: (
        [
            build_cohort("team"),
            build_queue("pool", 4, cohort="team", preemption=RECLAIM),
            build_queue("other", 0, cohort="team", preemption=RECLAIM),
            build_queue("outsider", 0),
            build_holder("target", "outsider", 4),
            build_pending("owner", "pool", 3, priority=8),
            build_pending("borrower", "other", 3, priority=9),
        ],
        ("0.13.4", "borrower!"),
        ("0.13.5", "owner!"),
    ),
}


@pytest.mark.parametrize("feature", RELEASE_CASES)
def test_cycle_changes_in_release(feature):
    objects, *expected_results = RELEASE_CASES[feature]
    for is_enabled, (version, expected) in enumerate(expected_results):
        assert (feature in get_features(parse_release(version))) == is_enabled
        assert run_cycles(objects, build_installation(version)) == [expected]


@pytest.mark.parametrize("feature", GATE_CASES)
def test_cycle_changes_with_gate(feature):
    objects, *expected = GATE_CASES[feature]
    installations = (build_installation("0.19.2", **{feature: is_enabled}) for is_enabled in (False, True))
    assert [run_cycles(objects, installation, len(expected[0])) for installation in installations] == expected


@pytest.mark.parametrize(("version", "expected"), [("0.14.0", "late"), ("0.14.1", "preemptor")])
def test_preemptor_stays_at_head_from_0_14_1(version, expected):
    objects = [
        build_queue("pool", 4, preemption=WITHIN_QUEUE),
        build_holder("low", "pool", 4),
        build_pending("preemptor", "pool", 4, priority=5),
        build_pending("late", "pool", 4, priority=9),
    ]
    assert run_cycles(objects, build_installation(version), 2) == ["preemptor!", expected]

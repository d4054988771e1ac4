"""Each rule of the scheduler that changed gives one decision before its release or gate, and another from it."""

import pytest

from kueueui.scheduler.releases import Feature, get_features, parse_release
from tests.builders import (
    KUEUE_PREFIX,
    build_admitted_workload,
    build_cluster_queue,
    build_config,
    build_flavor,
    build_installation,
    build_job,
    build_local_queue,
    build_node,
    build_object,
    build_pod_set,
    build_resource_group,
    build_workload,
    diagnose_objects,
    get_cause_codes,
)
from tests.check.test_runner import check_job

HOSTNAME = "kubernetes.io/hostname"
FAIR_SHARING = build_config(fairSharing={})
WITHIN_QUEUE = {"withinClusterQueue": "LowerPriority"}
RECLAIM = {"reclaimWithinCohort": "Any"}
TRY_NEXT_FLAVOR = {"whenCanBorrow": "TryNextFlavor", "whenCanPreempt": "TryNextFlavor"}


def build_queue(name, standard, spot=None, cohort="root", weight=1, **spec):
    """`standard` and `spot` are the CPU quotas of those flavors."""
    flavors = {"standard": {"cpu": standard}} | ({} if spot is None else {"spot": {"cpu": spot}})
    spec |= {"cohortName": cohort, "fairSharing": {"weight": weight}}
    return build_cluster_queue(name, build_resource_group(**flavors), **spec)


def build_holder(name, queue, cpu, priority=0, flavor="standard"):
    return build_admitted_workload(name, queue, flavor, spec={"priority": priority}, cpu=cpu)


def build_cohort(name, parent="root"):
    return build_object("Cohort", name, spec={"parentName": parent})


def predict_job(objects, cpu, *installation):
    """Return the check's result for a job of priority 10 that requests `cpu` from the queue "pool"."""
    job = build_job(pod_set=build_pod_set(cpu=cpu), labels={KUEUE_PREFIX + "priority-class": "normal"})
    priority_class = build_object("WorkloadPriorityClass", "normal", value=10)
    return check_job(job, priority_class, build_flavor("spot"), *objects, *installation)


def get_decision(objects, cpu, installation):
    """Return the job's flavor followed by its victims, or "waits"."""
    result = predict_job(objects, cpu, installation)
    if result.outlook != "starts" and not result.preempts:
        return "waits"
    return " ".join([*result.flavors["main"], *sorted(victim.name for victim in result.preempts)])


# The job can preempt in its own queue on standard, or borrow on spot.
PREEMPT_OR_BORROW = [build_holder("low", "pool", 4), build_queue("other", 0, 4)]
# "sibling" leaves its quota unused, so the subtree "team" is within its quota although "pool" must borrow.
BORROWED_SUBTREE = [
    build_cohort("team"),
    build_queue("pool", 0, cohort="team", preemption=RECLAIM),
    build_queue("sibling", 4, cohort="team"),
    build_queue("other", 0),
    build_holder("borrower", "other", 4, priority=20),
]
# "pool" has a large share from spot, and is within its nominal quota on standard, which "other" borrows.
SHARE_FROM_OTHER_FLAVOR = [
    FAIR_SHARING,
    build_queue("pool", 4, 0, preemption=RECLAIM),
    build_queue("other", 0, 8),
    build_holder("own", "pool", 8, priority=20, flavor="spot"),
    build_holder("borrower", "other", 4),
]
# Feature: (objects, requested CPU, the last release without it and its decision, the next release and its decision)
RELEASE_CASES = {
    Feature.ORACLE_FINDS_NO_CANDIDATES: (
        [
            build_queue("pool", 4, 4, preemption=WITHIN_QUEUE),
            build_holder("high", "pool", 4, priority=20),
            build_holder("low", "pool", 4, flavor="spot"),
        ],
        4,
        ("0.12.2", "waits"),
        ("0.12.3", "spot low"),
    ),
    Feature.ORACLE_TRIES_WITHIN_QUEUE: (
        [build_queue("pool", 2, preemption=WITHIN_QUEUE), build_queue("other", 2), build_holder("low", "pool", 2)],
        4,
        ("0.19.8", "waits"),
        ("0.19.9", "standard low"),
    ),
    Feature.RANK_FLAVORS_BY_BORROWING: (
        [
            build_queue(
                "pool",
                0,
                4,
                flavorFungibility=TRY_NEXT_FLAVOR,
                preemption=WITHIN_QUEUE | RECLAIM | {"borrowWithinCohort": {"policy": "LowerPriority"}},
            ),
            build_queue("other", 4, 0),
            build_holder("borrowing", "pool", 4),
            build_holder("nominal", "pool", 4, flavor="spot"),
        ],
        4,
        ("0.12.10", "standard borrowing"),
        ("0.13.0", "spot nominal"),
    ),
    Feature.RANK_FLAVORS_BY_BORROWING_HEIGHT: (
        [
            build_cohort("team"),
            build_queue("pool", 0, 0, cohort="team", flavorFungibility=TRY_NEXT_FLAVOR),
            build_queue("sibling", 0, 4, cohort="team"),
            build_queue("other", 4, 0),
        ],
        4,
        ("0.13.4", "standard"),
        ("0.13.5", "spot"),
    ),
    Feature.UNSWAPPED_FLAVOR_PREFERENCE: (
        [
            build_queue(
                "pool",
                4,
                0,
                preemption=WITHIN_QUEUE,
                flavorFungibility=TRY_NEXT_FLAVOR | {"preference": "PreemptionOverBorrowing"},
            ),
            *PREEMPT_OR_BORROW,
        ],
        4,
        ("0.16.1", "spot"),
        ("0.16.2", "standard low"),
    ),
    Feature.RANK_NO_CANDIDATES_LAST: (
        [
            build_queue("pool", 4, 0, flavorFungibility=TRY_NEXT_FLAVOR | {"preference": "PreemptionOverBorrowing"}),
            build_queue("other", 0, 4),
            build_holder("borrower", "other", 4),
        ],
        4,
        ("0.19.0", "waits"),
        ("0.19.1", "spot"),
    ),
    Feature.HIERARCHICAL_RECLAIM: (BORROWED_SUBTREE, 4, ("0.11.9", "waits"), ("0.12.0", "standard borrower")),
    Feature.HIERARCHICAL_FAIR_SHARING: (
        [FAIR_SHARING, *BORROWED_SUBTREE],
        4,
        ("0.10.6", "waits"),
        ("0.11.0", "standard borrower"),
    ),
    Feature.FAIR_SHARING_PREEMPT_WITHIN_NOMINAL: (
        SHARE_FROM_OTHER_FLAVOR,
        4,
        ("0.16.2", "waits"),
        ("0.16.3", "standard borrower"),
    ),
    Feature.WITHIN_NOMINAL_PER_SUBTREE: (
        [
            *SHARE_FROM_OTHER_FLAVOR,
            build_cohort("team"),
            build_queue("pool", 0, 0, cohort="team", preemption=RECLAIM),
            build_queue("sibling", 4, 0, cohort="team"),
        ],
        4,
        ("0.19.10", "waits"),
        ("0.19.11", "standard borrower"),
    ),
    # Only evicting "own" brings the share of "pool" low enough to evict both borrowers.
    Feature.FAIR_SHARING_REEVALUATE_CANDIDATES: (
        [
            FAIR_SHARING,
            build_queue("pool", 4, preemption=WITHIN_QUEUE | RECLAIM),
            build_queue("other", 0),
            build_holder("own", "pool", 2),
            *(build_holder(name, "other", 1) for name in ("first", "second")),
        ],
        4,
        ("0.20.11", "waits"),
        ("0.21.0", "standard first own second"),
    ),
    # With both evicted, "other" is left with a lower share than "pool", which "large" alone does not justify.
    Feature.FAIR_SHARING_VERIFY_TARGETS: (
        [
            FAIR_SHARING,
            build_queue("pool", 2, preemption=RECLAIM),
            build_queue("other", 0),
            build_queue("lender", 2),
            build_holder("large", "other", 3),
            build_holder("small", "other", 1, priority=1),
        ],
        4,
        ("0.19.7", "standard large small"),
        ("0.19.8", "waits"),
    ),
    # After one eviction, "other" borrows only spot, which the job does not need.
    Feature.PRUNE_BY_CONTESTED_RESOURCES: (
        [
            FAIR_SHARING,
            build_queue("pool", 2, preemption=RECLAIM),
            build_queue("other", 2, 0),
            build_queue("lender", 0, 8),
            *(build_holder(name, "other", 2) for name in ("first", "second")),
            build_holder("on-spot", "other", 8, flavor="spot"),
        ],
        4,
        ("0.19.8", "standard first second"),
        ("0.19.9", "waits"),
    ),
    Feature.ZERO_WEIGHT_WITHIN_NOMINAL: (
        [
            FAIR_SHARING,
            build_queue("pool", 4, weight=0, preemption=RECLAIM),
            build_queue("other", 0),
            build_holder("borrower", "other", 4),
        ],
        4,
        ("0.11.3", "waits"),
        ("0.11.4", "standard borrower"),
    ),
    Feature.NONZERO_BORROWER_SHARE: (
        [
            FAIR_SHARING,
            build_queue("pool", 4, preemption=RECLAIM),
            build_queue("other", 0, weight=5000),
            build_holder("borrower", "other", 4),
        ],
        4,
        ("0.13.2", "waits"),
        ("0.13.3", "standard borrower"),
    ),
    Feature.UNROUNDED_SHARES: (
        [
            FAIR_SHARING,
            build_queue("pool", 0, weight=5000, preemption=RECLAIM),
            build_queue("other", 0, weight=5000),
            build_queue("lender", 4),
            build_holder("borrower", "other", 4),
        ],
        1,
        ("0.13.4", "waits"),
        ("0.13.5", "standard borrower"),
    ),
}
# Feature: (objects, requested CPU, the release, its decision with the gate off, and with the gate on)
GATE_CASES = {
    Feature.FLAVOR_FUNGIBILITY: (
        [build_queue("pool", 0, 4, flavorFungibility=TRY_NEXT_FLAVOR), build_queue("other", 4, 0)],
        4,
        "0.19.2",
        ("standard", "spot"),
    ),
    Feature.IMPLICIT_FLAVOR_PREFERENCE: (
        [build_queue("pool", 4, 0, preemption=WITHIN_QUEUE, flavorFungibility=TRY_NEXT_FLAVOR), *PREEMPT_OR_BORROW],
        4,
        "0.14.8",
        ("spot", "standard low"),
    ),
}


@pytest.mark.parametrize("feature", RELEASE_CASES)
def test_decision_changes_in_release(feature):
    objects, cpu, *expected_decisions = RELEASE_CASES[feature]
    for is_enabled, (version, expected) in enumerate(expected_decisions):
        assert (feature in get_features(parse_release(version))) == is_enabled
        assert get_decision(objects, cpu, build_installation(version)) == expected


@pytest.mark.parametrize("feature", GATE_CASES)
def test_decision_changes_with_gate(feature):
    objects, cpu, version, expected = GATE_CASES[feature]
    installations = (build_installation(version, **{feature: is_enabled}) for is_enabled in (False, True))
    assert tuple(get_decision(objects, cpu, installation) for installation in installations) == expected


@pytest.mark.parametrize(("version", "expected"), [("0.11.1", "waits"), ("0.11.2", "standard")])
def test_blocked_head_that_can_reclaim_lends_its_quota(version, expected):
    objects = [
        build_queue("pool", 0),
        build_queue("other", 4, preemption=RECLAIM, queueingStrategy="StrictFIFO"),
        build_local_queue("other", "other"),
        build_holder("running", "other", 1),
        build_workload("head", build_pod_set(cpu=4), queue="other", priority=20),
    ]
    assert get_decision(objects, 2, build_installation(version)) == expected


def test_check_notes_unknown_release_only_if_decision_depends_on_it():
    def get_note_codes(objects, *installation):
        return [note.code for note in predict_job(objects, 4, *installation).notes]

    assert "kueue-release-unknown" in get_note_codes(SHARE_FROM_OTHER_FLAVOR)
    assert "kueue-release-unknown" not in get_note_codes(SHARE_FROM_OTHER_FLAVOR, build_installation("0.19.2"))
    assert "kueue-release-unknown" not in get_note_codes(BORROWED_SUBTREE)


@pytest.mark.parametrize(("version", "expected"), [("0.10.6", []), ("0.11.0", ["low"])])
def test_job_preempts_for_node_capacity_from_0_11(version, expected):
    assignment = {"levels": [HOSTNAME], "domains": [{"values": ["node"], "count": 1}]}
    holder = build_holder("low", "pool", 4) | {"apiVersion": KUEUE_PREFIX + "v1beta1"}
    holder["status"]["admission"]["podSetAssignments"][0]["topologyAssignment"] = assignment
    pod_set = build_pod_set(cpu=4, metadata={"annotations": {KUEUE_PREFIX + "podset-required-topology": HOSTNAME}})
    result = check_job(
        build_job(pod_set=pod_set, labels={KUEUE_PREFIX + "priority-class": "normal"}),
        build_object("WorkloadPriorityClass", "normal", value=10),
        build_flavor("standard", topologyName="hosts", nodeLabels={"pool": "a"}),
        build_object("Topology", "hosts", spec={"levels": [{"nodeLabel": HOSTNAME}]}),
        build_node("node", {"pool": "a"}, cpu=4),
        build_queue("pool", 8, preemption=WITHIN_QUEUE),
        holder,
        build_installation(version, TopologyAwareScheduling=True),
    )
    assert [victim.name for victim in result.preempts] == expected


def test_borrowed_resource_hides_preemption_when_borrowing_ranks_first():
    group = build_resource_group(standard={"cpu": 4, "memory": 0})
    fungibility = TRY_NEXT_FLAVOR | {"preference": "PreemptionOverBorrowing"}
    verdict = diagnose_objects(
        build_cluster_queue("pool", group, cohortName="root", preemption=WITHIN_QUEUE, flavorFungibility=fungibility),
        build_cluster_queue("other", build_resource_group(standard={"memory": 4}), cohortName="root"),
        build_holder("low", "pool", 4),
        build_workload("train", build_pod_set(cpu=4, memory=1), priority=10),
    )
    assert (get_cause_codes(verdict), verdict.preempts) == (["quota-in-use"], ())


@pytest.mark.parametrize(("version", "is_refused"), [("0.16.9", False), ("0.17.0", True), ("0.19.0", False)])
def test_slice_constraints_are_refused_without_their_gate(version, is_refused):
    key = KUEUE_PREFIX + "podset-slice-required-topology-constraints"
    pod_set = build_pod_set(metadata={"annotations": {key: f'[{{"topology": "{HOSTNAME}", "size": 1}}]'}})
    verdict = check_job(build_job(pod_set=pod_set), build_installation(version))
    assert any("TASMultiLayerTopology" in cause.message for cause in verdict.causes) == is_refused

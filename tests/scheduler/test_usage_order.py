"""Usage-based admission: the order within a ClusterQueue follows its LocalQueues' consumed resources."""

import pytest

from kueueui.records.snapshot import Changes
from tests.builders import (
    GPU,
    KUEUE_PREFIX,
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_config,
    build_engine,
    build_installation,
    build_job,
    build_local_queue,
    build_object,
    build_pod_set,
    build_records,
    build_workload,
    format_time_ago,
    get_cause_codes,
)
from tests.check.test_runner import check_job, check_manifests

USAGE_BASED = {"admissionScope": {"admissionMode": "UsageBasedAdmissionFairSharing"}}


def build_usage_config(**options):
    """An entry penalty is half of the requests."""
    return build_config(admissionFairSharing={"usageHalfLifeTime": "1h", "usageSamplingInterval": "1h", **options})


def build_used_queue(name, consumed, weight=1, namespace="team", age=10):
    status = {"consumedResources": consumed, "lastUpdate": format_time_ago(age)}
    local_queue = build_local_queue(name, namespace=namespace, fairSharing={"weight": weight})
    return local_queue | {"status": {"fairSharing": {"weightedShare": 0, "admissionFairSharingStatus": status}}}


def build_pending(name, queue, cpu=1, **options):
    return build_workload(name, build_pod_set(cpu=cpu), queue=queue, **options)


def get_names_by_position(engine):
    return [engine.diagnoses[key].name for key in engine.get_pending_keys("pool")]


def get_fitting_names(engine):
    return [verdict.name for verdict in engine.iter_verdicts() if get_cause_codes(verdict) == ["awaiting-kueue"]]


CLUSTER = [
    build_usage_config(),
    build_cluster_queue(**USAGE_BASED),
    build_used_queue("heavy", {"cpu": "3"}),
    build_used_queue("light", {"cpu": "2", GPU: "500u"}),
]
RIVALS = [build_pending("urgent", "heavy", 8, priority=100), build_pending("modest", "light", 8, age=1)]


@pytest.mark.parametrize(
    ("change", "expected_first"),
    [
        ([], "modest"),
        ([build_used_queue("heavy", {"cpu": "3"}, weight=2)], "urgent"),
        ([build_used_queue("light", {}, weight=0)], "urgent"),
        ([build_usage_config(resourceWeights={GPU: 10_000})], "urgent"),
        ([build_used_queue("heavy", {"cpu": "2", GPU: "500u"})], "urgent"),
        ([build_installation("0.14.8")], "urgent"),
        ([build_cluster_queue()], "urgent"),
    ],
    ids=["lower usage", "weight", "zero weight", "resource weights", "tie", "gate off", "other admission mode"],
)
def test_lowest_usage_is_first_and_gets_the_quota(change, expected_first):
    engine = build_engine(*CLUSTER, *RIVALS, *change)
    assert get_names_by_position(engine)[:1] == get_fitting_names(engine) == [expected_first]


def test_new_sample_reorders_the_queue_without_diagnosing_its_jobs():
    engine = build_engine(*CLUSTER, *RIVALS, build_admitted_workload("holder", cpu=8))
    changed = engine.apply_changes(
        Changes(NOW, changed=build_records(build_used_queue("light", {"cpu": "4"}), base=False))
    )
    assert (get_names_by_position(engine), changed.pending_queues) == (["urgent", "modest"], {"pool"})
    assert not changed.diagnoses


@pytest.mark.parametrize(("sample_age", "expected"), [(10, ["modest", "urgent"]), (100, ["urgent", "modest"])])
def test_admission_since_the_last_sample_counts_as_a_penalty(sample_age, expected):
    holder = build_admitted_workload("holder", meta={"queue": "light"}, cpu=4)
    light = build_used_queue("light", {"cpu": "2"}, age=sample_age)
    assert get_names_by_position(build_engine(*CLUSTER, *RIVALS, holder, light)) == expected


ALTERNATING = [
    build_pending(f"{queue}-{index}", queue, 4, age=100 - index) for queue in ("light", "heavy") for index in (1, 2)
]


@pytest.mark.parametrize("strategy", ["BestEffortFIFO", "StrictFIFO"])
def test_entry_penalty_alternates_admissions_but_not_positions(strategy):
    engine = build_engine(*CLUSTER, build_cluster_queue(**USAGE_BASED, queueingStrategy=strategy), *ALTERNATING)
    assert get_names_by_position(engine) == ["light-1", "light-2", "heavy-1", "heavy-2"]
    assert get_fitting_names(engine) == ["heavy-1", "light-1"]


def test_what_if_applies_entry_penalties():
    held_queue = build_cluster_queue(**USAGE_BASED, stopPolicy="Hold")
    result = check_manifests([build_cluster_queue(**USAGE_BASED)], *CLUSTER, held_queue, *ALTERNATING)
    assert sorted(job.name for job in result.would_start) == ["heavy-1", "light-1"]


@pytest.mark.parametrize(("queue", "expected_outlook"), [("light", "starts"), ("heavy", "waits")])
def test_checked_job_with_lower_usage_passes_a_strict_head(queue, expected_outlook):
    objects = [
        build_cluster_queue(**USAGE_BASED, queueingStrategy="StrictFIFO"),
        build_admitted_workload("holder", cpu=4),
        RIVALS[0],
    ]
    assert check_job(build_job(queue=queue), *CLUSTER, *objects).outlook == expected_outlook


@pytest.mark.parametrize(("heavy_name", "expected_victim"), [("heavy", "important"), ("light", "unimportant")])
def test_usage_ranks_preemption_candidates_unless_their_queues_share_a_name(heavy_name, expected_victim):
    objects = [
        build_cluster_queue(**USAGE_BASED, preemption={"withinClusterQueue": "LowerPriority"}),
        build_object("WorkloadPriorityClass", "high", value=100),
        build_used_queue(heavy_name, {"cpu": "9"}, namespace="other"),
        build_admitted_workload("unimportant", meta={"queue": "light"}, cpu=4),
        build_admitted_workload("important", meta={"queue": heavy_name, "namespace": "other", "priority": 50}, cpu=4),
    ]
    verdict = check_job(build_job(labels={KUEUE_PREFIX + "priority-class": "high"}), *CLUSTER, *objects)
    assert [victim.name for victim in verdict.preempts] == [expected_victim]

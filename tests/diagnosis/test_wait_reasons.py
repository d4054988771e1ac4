"""Tests for wait reasons, queue order and preemption."""

import msgspec
import pytest

from kueueui.diagnosis.render.verdict import VerdictRenderer
from kueueui.records.queues import PendingOrder
from kueueui.records.snapshot import Changes
from tests.builders import (
    NOW,
    assert_verdict,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_config,
    build_engine,
    build_job,
    build_local_queue,
    build_object,
    build_pod_set,
    build_resource_group,
    build_workload,
    diagnose_objects,
    format_time_ago,
    get_cause_codes,
)

STRICT_FIFO_QUEUE = build_cluster_queue(queueingStrategy="StrictFIFO")
BACKOFF_STATUS = {"requeueState": {"count": 1, "requeueAt": format_time_ago(-60)}}


def build_pending_workload(name, cpu=1, age=100, **fields):
    return build_workload(name, build_pod_set(cpu=cpu), age=age, **fields)


def build_running_job(name, cpu, priority=0, queue="pool", namespace="team", **fields):
    meta = {"priority": priority, "owner": build_job(name, namespace=namespace), "namespace": namespace}
    return [
        build_job(name, namespace=namespace, suspend=False),
        build_admitted_workload(name, queue, cpu=cpu, meta=meta, **fields),
    ]


def build_cohort_queue(name="pool", cpu=8, **preemption):
    return build_cluster_queue(
        name, build_resource_group(standard={"cpu": cpu}), cohortName="org", preemption=preemption
    )


WAIT_SCENARIOS = {
    "jobs ahead reserve the available quota": (
        [build_pending_workload("train", 5), build_pending_workload("a", 5, 200)],
        "waiting",
        "quota-in-use",
        "jobs ahead",
    ),
    "another queue in the cohort reserves the available quota": (
        [
            build_cohort_queue(cpu=0),
            build_cohort_queue("b"),
            build_local_queue("b", "b"),
            build_pending_workload("train", 5, 200),
            build_pending_workload("a", 5, queue="b"),
        ],
        "waiting",
        "quota-in-use",
        "elsewhere in the cohort",
    ),
    "BestEffortFIFO skips a job that does not fit": (
        [build_pending_workload("train"), build_pending_workload("a", 8, 200), *build_running_job("x", 4)],
        "waiting",
        "awaiting-kueue",
    ),
    "behind the head with insufficient quota": (
        [
            STRICT_FIFO_QUEUE,
            build_pending_workload("train", 6),
            build_pending_workload("a", 8, 200),
            *build_running_job("x", 4),
        ],
        "waiting",
        "behind-queue-head quota-in-use",
    ),
    "an infeasible job behind a waiting head": (
        [
            STRICT_FIFO_QUEUE,
            build_pending_workload("train"),
            build_pending_workload("a", 8, 300),
            build_pending_workload("huge", 9, 200),
            *build_running_job("x", 4),
        ],
        "blocked",
        "behind-queue-head",
        "team/huge",
    ),
    "a head in backoff does not block the queue": (
        [
            STRICT_FIFO_QUEUE,
            build_pending_workload("train"),
            build_pending_workload("a", 9, 200, status=BACKOFF_STATUS),
        ],
        "waiting",
        "awaiting-kueue",
    ),
    "a job without a Workload is behind a blocked head": (
        [STRICT_FIFO_QUEUE, build_job(age=1), build_pending_workload("huge", 9)],
        "blocked",
        "behind-queue-head",
    ),
    "an orphaned holder": (
        [build_pending_workload("train"), build_admitted_workload("x", cpu=8)],
        "waiting",
        "quota-in-use",
        "may never end",
    ),
    "a long-running holder": (
        [
            build_pending_workload("train"),
            build_admitted_workload(
                "x", cpu=8, meta={"owner": build_object("RayCluster", "ray", "team", version="ray.io/v1")}
            ),
        ],
        "waiting",
        "quota-in-use",
        "is a service",
    ),
    "a completed job holds quota until its Workload is finished": (
        [
            build_pending_workload("train"),
            build_running_job("x", 8)[1],
            build_job("x", status={"conditions": [build_condition("Complete")]}),
        ],
        "waiting",
        "quota-in-use",
    ),
}


@pytest.mark.parametrize("scenario", WAIT_SCENARIOS)
def test_verdict_reports_wait_reasons(scenario):
    objects, *expected = WAIT_SCENARIOS[scenario]
    assert_verdict(diagnose_objects(*objects), *expected)


PREEMPT_LOWER_PRIORITY = {"withinClusterQueue": "LowerPriority"}
PREEMPTION_SCENARIOS = {
    "policy is Never": ([build_cohort_queue(), *build_running_job("x", 8)], None),
    "no job that holds the CPU quota has a priority below": (
        [build_cohort_queue(**PREEMPT_LOWER_PRIORITY), *build_running_job("x", 8, 5)],
        None,
    ),
    "hold only 2 CPU": (
        [build_cohort_queue(**PREEMPT_LOWER_PRIORITY), *build_running_job("x", 6, 9), *build_running_job("y", 2)],
        None,
    ),
    "it would be borrowing": (
        [build_cohort_queue(cpu=2, **PREEMPT_LOWER_PRIORITY), build_cohort_queue("b"), *build_running_job("x", 10)],
        None,
    ),
    "reclaimWithinCohort is Never": (
        [
            build_cohort_queue(**PREEMPT_LOWER_PRIORITY),
            build_cohort_queue("b", 0),
            *build_running_job("x", 8, queue="b"),
        ],
        None,
    ),
    "should preempt the Job team/y (4 CPU)": (
        [
            build_cohort_queue(**PREEMPT_LOWER_PRIORITY),
            *build_running_job("x", 1),
            *build_running_job("y", 4, 1),
            *build_running_job("z", 3, 2),
        ],
        ["y"],
    ),
    "should preempt the Job team/x (8 CPU)": (
        [build_cohort_queue(reclaimWithinCohort="Any"), build_cohort_queue("b", 0), *build_running_job("x", 8, 9, "b")],
        ["x"],
    ),
}


@pytest.mark.parametrize("phrase", PREEMPTION_SCENARIOS)
def test_preemption_explanation_matches_selected_victims(phrase):
    objects, expected_victims = PREEMPTION_SCENARIOS[phrase]
    engine = build_engine(build_pending_workload("train", 4, priority=5), *objects)
    verdict = engine.render_verdict("Workload.team.train")
    assert_verdict(verdict, "waiting", "quota-in-use", phrase)
    assert ([victim.name for victim in verdict.preempts] or None) == expected_victims


def get_pending_names(engine):
    verdicts = [verdict for verdict in engine.iter_verdicts() if verdict.position]
    return [verdict.name for verdict in sorted(verdicts, key=lambda verdict: verdict.position)]


def build_evicted_status(reason):
    return {"conditions": [build_condition("Evicted", True, reason, age=5)]}


def test_pending_jobs_are_ordered_by_priority_then_timestamp():
    engine = build_engine(
        build_pending_workload("timed-out", age=900, status=build_evicted_status("PodsReadyTimeout")),
        build_pending_workload("preempted", age=800, status=build_evicted_status("Preempted")),
        build_pending_workload("too-big", 9, 700),
        build_pending_workload("deactivated", age=950, spec={"active": False}),
        build_pending_workload("urgent", age=1, priority=1),
    )
    assert get_pending_names(engine) == ["urgent", "preempted", "too-big", "timed-out"]


def test_usage_based_order_is_unknown_until_kueue_reports_it():
    usage_based_queue = build_cluster_queue(admissionScope={"admissionMode": "UsageBasedAdmissionFairSharing"})
    engine = build_engine(
        usage_based_queue,
        build_local_queue("second"),
        build_config(admissionFairSharing={"usageHalfLifeTime": "1h"}),
        build_pending_workload("a"),
        build_pending_workload("b", age=1),
    )
    assert get_pending_names(engine) == []
    order = PendingOrder(kind="PendingOrder", name="pool", uid="order", workloads=(("team", "b"), ("team", "a")))
    engine.apply_changes(Changes(NOW, changed=[order]))
    assert get_pending_names(engine) == ["b", "a"]


def test_backoff_expires_without_record_changes():
    engine = build_engine(build_pending_workload("train", status=BACKOFF_STATUS))
    assert (get_cause_codes(next(engine.iter_verdicts())), engine.wake_at) == (["requeue-backoff"], NOW + 60)
    engine.apply_changes(Changes(NOW + 60))
    assert get_cause_codes(next(engine.iter_verdicts())) == ["awaiting-kueue"]


def test_scoped_verdict_omits_names_from_other_namespaces():
    eviction_message = (
        "Preempted to accommodate a workload (UID: Workload.secret.competitor); preemptor path: /org/pool"
    )
    victim = build_pending_workload(
        "train", status={"conditions": [build_condition("Evicted", True, "Preempted", eviction_message)]}
    )
    unready_objects = build_running_job("competitor", 8, namespace="secret", conditions=[build_condition("Admitted")])
    head = build_workload("hidden", build_pod_set(cpu=9), namespace="secret", age=999)
    queue = build_object("LocalQueue", "batch", "secret", spec={"clusterQueue": "pool"})
    engine = build_engine(
        STRICT_FIFO_QUEUE,
        victim,
        *unready_objects,
        head,
        queue,
        build_config(waitForPodsReady={"blockAdmission": True}),
    )
    unscoped_json = msgspec.json.encode(engine.render_verdict("Workload.team.train")).decode()
    assert "secret/competitor" in unscoped_json and "secret/hidden" in unscoped_json
    scoped_verdict = engine.render_verdict(
        "Workload.team.train", VerdictRenderer(engine.shared_state, lambda namespace: namespace == "team")
    )
    assert_verdict(scoped_verdict, "blocked", "behind-queue-head quota-in-use", "a job in another namespace (8 CPU)")
    assert not any(name in msgspec.json.encode(scoped_verdict).decode() for name in ("secret", "competitor", "hidden"))

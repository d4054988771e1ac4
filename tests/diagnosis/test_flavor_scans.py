"""Tests for a head whose pod sets restart their flavor scans in alternate cycles. The messages are Kueue 0.19.2's."""

import pytest

from kueueui.diagnosis.render.verdict import VerdictRenderer
from kueueui.records.snapshot import Changes
from kueueui.simulation.estimates.estimator import Estimator
from tests.builders import (
    NOW,
    assert_verdict,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_config,
    build_engine,
    build_flavor,
    build_pod_set,
    build_records,
    build_resource_group,
    build_workload,
    diagnose_objects,
    get_verdict_text,
)


def format_failure(pod_set, *flavors):
    reasons = (f"insufficient unused quota for cpu in flavor {flavor}, 2 more needed" for flavor in flavors)
    return f"couldn't assign flavors to pod set {pod_set}: {', '.join(reasons)}"


def build_head(message, **fields):
    conditions = [build_condition("QuotaReserved", False, "Pending", message, age=5)] if message else []
    pod_sets = (build_pod_set(name=name, cpu=2) for name in ("leader", "workers"))
    return build_workload("head", *pod_sets, age=20, status={"conditions": conditions}, **fields)


def build_cluster(standard_cpu=8, spot_usage=4, preserves_scan=True, **queue_spec):
    """The flavor "standard" is idle, and the 4 CPU of "spot" are in use by default."""
    quota = build_resource_group(standard={"cpu": standard_cpu}, spot={"cpu": 4})
    return [
        build_config(featureGates={"FlavorFungibilityPreserveScanProgress": preserves_scan}),
        build_cluster_queue("pool", quota, **queue_spec),
        build_flavor("spot"),
        build_admitted_workload("holder", flavor="spot", cpu=spot_usage),
        build_workload("follower", build_pod_set(cpu=1), age=10),
    ]


LOOPING_HEAD = build_head(format_failure("workers", "spot"))


@pytest.mark.parametrize("strategy", ["StrictFIFO", "BestEffortFIFO"])
@pytest.mark.parametrize("pod_set", ["leader", "workers"])
def test_looping_head_and_the_job_behind_it_wait_before_any_timeout(strategy, pod_set):
    objects = *build_cluster(queueingStrategy=strategy), build_head(format_failure(pod_set, "spot"))
    head, follower = (diagnose_objects(*objects, name=name) for name in ("head", "follower"))
    assert_verdict(head, "waiting", "quota-in-use", "keeps trying a flavor that is in use", "then reactivate it")
    assert_verdict(follower, "waiting", "behind-queue-head", "Kueue retries the Workload team/head")


def test_looping_head_that_does_not_fit_blocks_a_best_effort_queue():
    objects = *build_cluster(standard_cpu=3), LOOPING_HEAD
    assert_verdict(diagnose_objects(*objects, name="head"), "waiting", "quota-in-use", "Waiting for 2 more")
    assert_verdict(diagnose_objects(*objects, name="follower"), "waiting", "behind-queue-head")


@pytest.mark.parametrize(
    ("cluster_fields", "head"),
    [
        ({}, build_head("")),
        ({}, build_head(format_failure("workers", "spot", "standard"))),
        ({}, build_head(f"{format_failure('leader', 'spot')}; {format_failure('workers', 'spot', 'standard')}")),
        ({"spot_usage": 2}, LOOPING_HEAD),
        ({"preserves_scan": False}, LOOPING_HEAD),
        (
            {"preemption": {"withinClusterQueue": "LowerPriority"}},
            build_head(format_failure("workers", "spot"), priority=5),
        ),
    ],
    ids=["not-attempted", "whole-scan", "one-whole-scan", "quota-released", "gate-off", "can-preempt"],
)
def test_head_whose_scan_does_not_loop_fits(cluster_fields, head):
    for name in ("head", "follower"):
        assert_verdict(diagnose_objects(*build_cluster(**cluster_fields), head, name=name), "waiting", "awaiting-kueue")


def test_job_ahead_of_a_looping_head_fits():
    objects = *build_cluster(), LOOPING_HEAD, build_workload("urgent", build_pod_set(cpu=1), priority=5, age=1)
    assert_verdict(diagnose_objects(*objects, name="urgent"), "waiting", "awaiting-kueue")


def test_verdicts_follow_the_head_status_message():
    engine = build_engine(*build_cluster(), build_head(""))
    for head, expected_code in ((LOOPING_HEAD, "behind-queue-head"), (build_head(""), "awaiting-kueue")):
        records = [record for record in build_records(head) if record.name == "head"]
        engine.apply_changes(Changes(NOW, engine.store.coverage, records))
        follower = next(verdict for verdict in engine.iter_verdicts() if verdict.name == "follower")
        assert_verdict(follower, "waiting", expected_code)


def test_jobs_under_a_looping_head_have_no_estimate():
    engine = build_engine(*build_cluster(), LOOPING_HEAD)
    estimator = Estimator(engine)
    verdicts = [estimator.attach_estimate(*pair) for pair in engine.iter_diagnoses_with_verdicts() if pair[1].position]
    assert [(verdict.start_estimate, "keeps retrying" in verdict.estimate_basis) for verdict in verdicts] == [
        (None, True)
    ] * 2


def test_looping_head_of_another_tenant_is_not_named():
    engine = build_engine(*build_cluster(), LOOPING_HEAD)
    key = next(key for key, job in engine.diagnoses.items() if job.name == "follower")
    verdict = engine.render_verdict(key, VerdictRenderer(engine.shared_state, lambda namespace: False))
    assert_verdict(verdict, "waiting", "behind-queue-head", "a job in another namespace")
    assert "team/head" not in get_verdict_text(verdict)
    assert (verdict.causes[0].remedies, [ref.kind for ref in verdict.causes[0].objects]) == ((), ["ClusterQueue"])

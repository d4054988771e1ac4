"""The summary and the wording of a waiting job's verdict."""

import re

import pytest

from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.diagnosis.render.verdict import VerdictRenderer
from tests.builders import (
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_engine,
    build_flavor,
    build_local_queue,
    build_object,
    build_pod_set,
    build_resource_group,
    build_workload,
    diagnose_objects,
    get_verdict_text,
)
from tests.stored import read_recording

GPU_QUEUE = build_cluster_queue("pool", build_resource_group(standard={"cpu": 64, "memory": "64Gi", "gpu": 16}))
UNFAMILIAR_WORDS = re.compile(r"lost its place|switch(ed|es)? (\w+ ){0,2}(off|on)\b|\bmend|playout|in line|jam|stuck")
MAX_SENTENCE_WORDS = 40


@pytest.mark.parametrize(
    ("held", "expected"),
    [
        ({"gpu": 14}, "Waiting for 14 more GPUs. Position 1."),
        ({"gpu": 1}, "Waiting for 1 more GPU. Position 1."),
        (
            {"gpu": 16, "cpu": 60, "memory": "60Gi"},
            "Waiting for 16 more GPUs, 4 more CPU and 28 GiB more memory. Position 1.",
        ),
    ],
)
def test_summary_gives_the_missing_quota_and_the_position(held, expected):
    job = build_workload("train", build_pod_set(cpu=8, memory="32Gi", gpu=16))
    verdict = diagnose_objects(GPU_QUEUE, job, build_admitted_workload("holder", **held), name="train")
    assert verdict.summary == expected
    assert [row.resource for row in verdict.quota] == list(verdict.requests) == ["nvidia.com/gpu", "cpu", "memory"]


@pytest.mark.parametrize(
    ("own_quota", "sibling_quota", "sibling_usage", "expected_deficit"),
    [(10, 0, 0, 6), (4, 8, 2, 6), ((8, 2), 20, 0, 6), (16, 2, 5, 3)],
    ids=["nominal quota", "cohort", "borrowing limit", "sibling's quota"],
)
def test_summary_includes_usage_above_a_lowered_quota(own_quota, sibling_quota, sibling_usage, expected_deficit):
    verdict = diagnose_objects(
        build_cluster_queue("pool", build_resource_group(standard={"gpu": own_quota}), cohortName="all"),
        build_cluster_queue("sibling", build_resource_group(standard={"gpu": sibling_quota}), cohortName="all"),
        build_admitted_workload("holder", gpu=16),
        build_admitted_workload("other", "sibling", gpu=sibling_usage),
        build_workload("train", build_pod_set(gpu=8)),
    )
    assert verdict.summary == f"Waiting for {8 + expected_deficit} more GPUs. Position 1."
    assert f"Usage exceeds the quota by {expected_deficit} GPUs" in verdict.causes[0].message
    assert verdict.quota[0].available == 0


def test_summary_uses_the_flavor_that_is_closest_to_fitting():
    queue = build_cluster_queue("pool", build_resource_group(standard={"gpu": 8}, spot={"gpu": 8}))
    holders = build_admitted_workload("a", gpu=8), build_admitted_workload("b", flavor="spot", gpu=3)
    job = build_workload("train", build_pod_set(gpu=8))
    verdict = diagnose_objects(queue, build_flavor("spot"), job, *holders, name="train")
    assert verdict.summary == "Waiting for 3 more GPUs. Position 1."
    assert "The largest holder is the Workload team/a (8 GPUs)." in verdict.causes[0].message
    assert "team/b (3 GPUs)" not in verdict.causes[0].message


@pytest.mark.parametrize(
    ("preemptor_namespace", "visible_namespaces", "expected"),
    [("team", {"team"}, "urgent"), ("ads", {"team", "ads"}, "ads"), ("ads", {"team"}, "a job in another namespace")],
)
def test_summary_names_the_preemptor_to_those_who_may_see_it(preemptor_namespace, visible_namespaces, expected):
    preemptor = build_admitted_workload("urgent", cpu=8, meta={"namespace": preemptor_namespace})
    message = f"Preempted to accommodate a workload (UID: {preemptor['metadata']['uid']})"
    job = build_workload(status={"conditions": [build_condition("Evicted", True, "Preempted", message)]})
    engine = build_engine(build_object("Namespace", "ads"), build_local_queue(namespace="ads"), preemptor, job)
    renderer = VerdictRenderer(engine.shared_state, visible_namespaces.__contains__)
    summary = engine.render_verdict(job["metadata"]["uid"], renderer).summary
    assert summary == f"Waiting for 1 more CPU. Position 1. Preempted by {expected}."


def test_summary_counts_repeated_preemptions():
    preemptor = build_admitted_workload("urgent", cpu=8, meta={"namespace": "ads"})
    message = f"Preempted to accommodate a workload (UID: {preemptor['metadata']['uid']})"
    evictions = [{"reason": "Preempted", "count": 6}, {"reason": "PodsReadyTimeout", "count": 1}]
    conditions = [build_condition("Evicted", True, "Preempted", message)]
    job = build_workload(status={"conditions": conditions, "schedulingStats": {"evictions": evictions}})
    verdict = diagnose_objects(build_object("Namespace", "ads"), preemptor, job, name="train")
    assert verdict.summary == "Waiting for 1 more CPU. Position 1. Preempted 6 times, last by ads."


def test_flavor_that_two_pod_sets_cannot_use_is_ruled_out_once():
    taints = [{"key": key, "effect": "NoSchedule"} for key in ("spot", "shared")]
    queue = build_cluster_queue("pool", build_resource_group(standard={"cpu": 8}, spot={"cpu": 8}))
    driver, workers = build_pod_set(cpu=1) | {"name": "driver"}, build_pod_set(cpu=1) | {"name": "workers"}
    workers["template"]["spec"]["tolerations"] = [{"key": "spot", "operator": "Exists"}]
    verdict = diagnose_objects(queue, build_flavor("spot", nodeTaints=taints), build_workload("train", driver, workers))
    assert [exclusion.flavor for exclusion in verdict.flavors_ruled_out] == ["spot"]


def test_quoted_job_of_another_namespace_is_named_only_to_cluster_wide_readers():
    conditions = [build_condition("QuotaReserved", False, "Unforeseen", "waiting for other-team/job-x")]
    engine = build_engine(build_workload(status={"conditions": conditions}))
    for can_view_namespace, is_named in ((lambda _: True, True), ("team".__eq__, False)):
        text = repr(
            engine.render_verdict("Workload.team.train", VerdictRenderer(engine.shared_state, can_view_namespace))
        )
        assert ("other-team/job-x" in text, "another namespace" in text) == (is_named, not is_named)


@pytest.mark.parametrize("recording", ["defaults", "configured", "block-admission"])
def test_recorded_verdicts_use_standard_words_and_short_sentences(recording):
    for verdict in diagnose_snapshot(read_recording(recording)).iter_verdicts():
        assert not UNFAMILIAR_WORDS.search(get_verdict_text(verdict).lower())
        assert "another namespace" not in repr(verdict)
        for text in (verdict.summary, *(item.message for item in (*verdict.causes, *verdict.notes))):
            assert max(len(sentence.split()) for sentence in text.split(". ")) <= MAX_SENTENCE_WORDS, text


def test_cause_titles_use_standard_words():
    assert not UNFAMILIAR_WORDS.search(repr(CAUSE_REGISTRY).lower())

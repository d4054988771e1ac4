"""Tests of the suggested changes that would start a pending job sooner."""

import pytest

from kueueui.simulation.estimates.estimator import Estimator
from tests.builders import (
    NOW,
    build_cluster_queue,
    build_engine,
    build_flavor,
    build_local_queue,
    build_node,
    build_resource_group,
)
from tests.estimates.builders import (
    build_finished_workloads,
    build_gpu_queue,
    build_pending_workload,
    build_running_workload,
)

HISTORY = build_finished_workloads("train", [3600] * 10)


def get_alternative_waits(*objects):
    """Return the seconds until the likely start of the job named "next", by the text of each alternative."""
    engine = build_engine(build_gpu_queue(8), *HISTORY, build_pending_workload("next"), *objects)
    [diagnosis] = (job for job in engine.diagnoses.values() if job.name == "next")
    alternatives = Estimator(engine).list_alternatives(diagnosis)
    return {alternative.text: alternative.estimate.likely.timestamp() - NOW for alternative in alternatives}


def test_gpu_count_is_halved_while_wait_improves():
    waits = get_alternative_waits(
        build_running_workload("train-50", 60, gpu=4), build_running_workload("train-51", 3000, gpu=2)
    )
    assert waits == {"With 2 GPUs instead of 8": 0, "With 4 GPUs instead of 8": pytest.approx(600, rel=0.5)}


def test_ruled_out_flavor_is_suggested():
    spot = build_flavor("spot", nodeTaints=[{"key": "spot", "effect": "NoSchedule"}])
    queue = build_cluster_queue("pool", build_resource_group(standard={"gpu": 8}, spot={"gpu": 8}))
    [(text, wait)] = get_alternative_waits(spot, queue, build_running_workload("train-50", 60)).items()
    assert text == 'If it could use the flavor "spot"'
    assert wait == 0


@pytest.mark.parametrize(
    ("node_gpu_counts", "expected_texts"),
    [
        ([4, 4], set()),
        *((counts, {'If it could use the flavor "spot"', 'In the queue "spare"'}) for counts in ([4, 8], [])),
    ],
    ids=["small-nodes", "one-large-node", "no-nodes"],
)
def test_flavor_whose_nodes_are_too_small_is_not_suggested(node_gpu_counts, expected_texts):
    labels = {"pool": "small"}
    objects = [
        build_flavor("spot", nodeLabels=labels, nodeTaints=[{"key": "spot", "effect": "NoSchedule"}]),
        build_flavor("reserved", nodeLabels=labels),
        build_cluster_queue("pool", build_resource_group(standard={"gpu": 8}, spot={"gpu": 8})),
        build_cluster_queue("idle", build_resource_group(reserved={"gpu": 8})),
        build_local_queue("spare", "idle"),
        build_node("large", gpu=8),
        *(build_node(f"node-{index}", labels, gpu=count) for index, count in enumerate(node_gpu_counts)),
    ]
    assert get_alternative_waits(*objects, build_running_workload("train-50", 60)).keys() == expected_texts


def test_only_queues_that_can_admit_job_are_suggested():
    cluster_queues = [
        build_gpu_queue(8, "idle"),
        build_gpu_queue(4, "small"),
        build_gpu_queue(8, "stopped", stopPolicy="Hold"),
        build_gpu_queue(8, "other-team"),
    ]
    cluster_queues.append(build_gpu_queue(8, "closed", namespaceSelector={"matchLabels": {"team": "other"}}))
    local_queues = [build_local_queue(name, name) for name in ("idle", "small", "stopped", "closed")]
    local_queues.append(build_local_queue("other-team", "other-team", namespace="other"))
    assert get_alternative_waits(*cluster_queues, *local_queues, build_running_workload("train-50", 60)) == {
        'In the queue "idle"': 0
    }


def test_variant_is_queued_behind_pending_jobs():
    queue = build_gpu_queue(8, queueingStrategy="StrictFIFO")
    assert (
        get_alternative_waits(
            queue, build_running_workload("train-50", 60, gpu=4), build_pending_workload("later", age=1)
        )
        == {}
    )


def test_only_first_jobs_get_alternative_notes():
    pending = [build_pending_workload(f"next-{index}", age=9 - index) for index in range(5)]
    engine = build_engine(
        build_gpu_queue(8),
        build_gpu_queue(8, "idle"),
        build_local_queue("spare", "idle"),
        *HISTORY,
        build_running_workload("train-50", 60),
        *pending,
    )
    estimator = Estimator(engine)
    verdicts = [
        estimator.attach_estimate_and_alternatives(diagnosis, verdict)
        for diagnosis, verdict in engine.iter_diagnoses_with_verdicts()
        if verdict.state == "waiting"
    ]
    assert all(verdict.start_estimate for verdict in verdicts)
    notes = [[note.message for note in verdict.notes if note.code == "start-sooner"] for verdict in verdicts]
    assert notes == [['In the queue "spare", a start is likely any moment now (within 1 min).']] * 3 + [[]] * 2

"""Verdicts, checks and estimates give one answer for a job on a random cluster."""

import json
import random
from collections import Counter
from functools import cache

import pytest

from kueueui.cluster.files import read_manifests
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.records.snapshot import Snapshot
from kueueui.simulation.check.runner import run_check
from kueueui.simulation.estimates.estimator import Estimator
from tests.builders import (
    NOW,
    build_cluster_queue,
    build_config,
    build_flavor,
    build_local_queue,
    build_object,
    build_pod_set,
    build_records,
    build_resource_group,
    build_workload,
    get_cause_codes,
)
from tests.estimates.builders import build_finished_workloads, build_running_workload

SEEDS = range(120)
QUEUES = ["pool", "b", "c"]
RUN_SECONDS = 36_000


def generate_case(seed):
    """Return the objects of a cluster with running jobs only, and a Workload for the ClusterQueue "pool"."""
    rng = random.Random(seed)
    choose = rng.choice
    fair_sharing = {"fairSharing": {"preemptionStrategies": ["LessThanOrEqualToFinalShare", "LessThanInitialShare"]}}
    objects = [
        build_config(**choose([{}, fair_sharing])),
        build_flavor("spot"),
        build_object("Cohort", "division", spec={"parentName": "org"}),
    ]
    unused_quota = Counter()
    for name in QUEUES:
        nominal = {flavor: choose([2, 4, 8]) for flavor in ("standard", "spot")}
        unused_quota.update(nominal)
        reclaim = choose(["Never", "LowerPriority", "Any"])
        preemption = {"withinClusterQueue": choose(["Never", "LowerPriority"]), "reclaimWithinCohort": reclaim}
        if reclaim != "Never":
            preemption["borrowWithinCohort"] = {"policy": choose(["Never", "LowerPriority"])}
        queue = build_cluster_queue(
            name,
            build_resource_group(**{flavor: {"gpu": quota} for flavor, quota in nominal.items()}),
            cohortName=choose(["org", "division"]),
            queueingStrategy=choose(["StrictFIFO", "BestEffortFIFO"]),
            flavorFungibility={
                "whenCanBorrow": choose(["MayStopSearch", "TryNextFlavor"]),
                "whenCanPreempt": choose(["MayStopSearch", "TryNextFlavor"]),
            },
            preemption=preemption,
        )
        objects += [queue, build_local_queue(name, name)]
    for index in range(choose([6, 14, 20])):
        flavor, gpu_count = choose(["standard", "spot"]), choose([1, 2, 4])
        if gpu_count <= unused_quota[flavor]:
            unused_quota[flavor] -= gpu_count
            holder = build_running_workload(
                f"train-{100 + index}", 60 + index, gpu_count, choose(QUEUES), priority=choose([0, 5, 10])
            )
            holder["status"]["admission"]["podSetAssignments"][0]["flavors"] = {"nvidia.com/gpu": flavor}
            objects.append(holder)
    for name in QUEUES:
        durations = range(RUN_SECONDS, RUN_SECONDS + 20)
        objects += [
            workload | {"metadata": workload["metadata"] | {"uid": f"{name}-{index}"}}
            for index, workload in enumerate(build_finished_workloads("train", durations, queue=name))
        ]
    pod_sets = [build_pod_set(name=name, gpu=choose([1, 2, 4])) for name in "ab"[: choose([1, 2])]]
    return objects, build_workload("next", *pod_sets, queue="pool", priority=choose([0, 5, 20]), age=1)


@cache
def get_answers(seed):
    """Return the check of the case's Workload before submission, and its verdict with an estimate afterwards."""
    objects, workload = generate_case(seed)
    records = build_records(*objects)
    manifests = read_manifests(json.dumps(workload).encode(), "manifest").records
    (check,) = run_check(diagnose_snapshot(Snapshot(records, NOW)), records, manifests, lambda namespace: True).jobs
    engine = diagnose_snapshot(Snapshot(build_records(*objects, workload), NOW))
    diagnosis, verdict = next(pair for pair in engine.iter_diagnoses_with_verdicts() if pair[0].name == "next")
    return check, Estimator(engine).attach_estimate(diagnosis, verdict)


@pytest.mark.parametrize("seed", SEEDS)
def test_verdict_agrees_with_check(seed):
    check, verdict = get_answers(seed)
    lacks_quota = "quota-in-use" in get_cause_codes(verdict)
    outlook = "waits" if lacks_quota and not verdict.preempts else "never" if verdict.state == "blocked" else "starts"
    assert (outlook, set(verdict.preempts)) == (check.outlook, set(check.preempts))


@pytest.mark.parametrize("seed", SEEDS)
def test_estimate_agrees_with_check(seed):
    check, verdict = get_answers(seed)
    estimate = verdict.start_estimate
    starts_before_any_job_ends = bool(estimate) and estimate.likely.timestamp() < NOW + RUN_SECONDS / 2
    assert starts_before_any_job_ends == (check.outlook == "starts"), verdict.estimate_basis


def test_cases_cover_every_outcome():
    outcomes = Counter((check.outlook, bool(check.preempts)) for check, _ in map(get_answers, SEEDS))
    assert min(outcomes["starts", False], outcomes["starts", True], outcomes["waits", False]) >= 10

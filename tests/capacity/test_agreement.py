"""On random clusters, each offer starts according to the check, and one more pod or GPU does not."""

import json
import random
from collections import Counter
from functools import cache

import pytest

from kueueui.cluster.files import read_manifests
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.records.snapshot import Snapshot
from kueueui.simulation.capacity.offers import CapacityQuery, report_snapshot_capacity
from kueueui.simulation.check.runner import run_check
from tests.builders import (
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_config,
    build_flavor,
    build_local_queue,
    build_object,
    build_records,
    build_resource_group,
    get_cause_codes,
)
from tests.capacity.clusters import HOSTNAME, build_gang, build_gpu_node, build_gpu_pool, build_placed_workload

SEEDS = range(24)
QUEUES = ["pool", "b", "c"]
MODES = ["own-quota", "borrowing", "preempting"]
PRIORITIES = [0, 5, 10]


def generate_cluster(seed):
    """Return the records of a cohort with holders and pending jobs. Odd seeds have a Topology and nodes."""
    rng, has_topology = random.Random(seed), seed % 2
    choose = rng.choice
    fair_sharing = {"fairSharing": {"preemptionStrategies": ["LessThanOrEqualToFinalShare", "LessThanInitialShare"]}}
    objects = [
        build_config(**choose([{}, fair_sharing])),
        build_object("Cohort", "division", spec={"parentName": "org"}),
        *(build_object("WorkloadPriorityClass", f"p{value}", value=value) for value in (5, 7, 20)),
        *build_gpu_pool(has_topology=has_topology),
        build_flavor("spot", nodeLabels={"pool": "spot"}),
        *(build_gpu_node(index) for index in range(6 * has_topology)),
    ]
    flavors, unused_quota = ["standard"] if has_topology else ["standard", "spot"], Counter()
    for name in QUEUES:
        quotas = {flavor: (choose([4, 8, 16]), choose([None, None, 6])) for flavor in flavors}
        unused_quota.update({flavor: nominal for flavor, (nominal, _) in quotas.items()})
        reclaim = choose(["Never", "LowerPriority", "Any"])
        preemption = {"withinClusterQueue": choose(["Never", "LowerPriority"]), "reclaimWithinCohort": reclaim}
        if reclaim != "Never":
            preemption["borrowWithinCohort"] = {"policy": choose(["Never", "LowerPriority"])}
        queue = build_cluster_queue(
            name,
            build_resource_group(**{flavor: {"gpu": quota} for flavor, quota in quotas.items()}),
            cohortName=choose(["org", "division"]),
            queueingStrategy=choose(["StrictFIFO", "BestEffortFIFO"]),
            preemption=preemption,
        )
        objects += [queue, build_local_queue(name, name)]
    free_by_node = dict.fromkeys(range(6), 8)
    for index in range(choose([4, 8, 14])):
        flavor, gpu_count, node_index, queue = choose(flavors), choose([1, 2, 5]), rng.randrange(6), choose(QUEUES)
        if gpu_count <= unused_quota[flavor] and (gpu_count <= free_by_node[node_index] or not has_topology):
            unused_quota[flavor] -= gpu_count
            free_by_node[node_index] -= gpu_count
            meta = {"priority": choose(PRIORITIES), "age": 1000 + index}
            if has_topology:
                holder = build_placed_workload(f"holder-{index}", node_index, gpu_count, queue, **meta)
            else:
                holder = build_admitted_workload(f"holder-{index}", queue, flavor, gpu=gpu_count, meta=meta)
            holder["spec"]["queueName"] = queue
            objects.append(holder)
    pending = [
        build_gang(f"pending-{index}", choose([1, 2]), choose([2, 8, 12]), age=100 + index, **options)
        for index in range(choose([0, 2, 4]))
        for options in [{"queue": choose(QUEUES), "priority": choose(PRIORITIES)}]
    ]
    # Kueue has already rejected the jobs that cannot start, and has yet to see the others.
    engine = diagnose_snapshot(Snapshot(build_records(*objects, *pending), NOW))
    rejected_names = {
        verdict.name
        for verdict in engine.iter_verdicts()
        if not verdict.preempts and "awaiting-kueue" not in get_cause_codes(verdict)
    }
    for workload in pending:
        if workload["metadata"]["name"] in rejected_names:
            workload["status"] = {"conditions": [build_condition("QuotaReserved", False, "Pending")]}
    return build_records(*objects, *pending)


@cache
def get_report(seed):
    records = generate_cluster(seed)
    return records, report_snapshot_capacity(Snapshot(records, NOW), CapacityQuery(), name="pool")[0]


def check_job(records, flavor, offer, pod_count, pod_size, level):
    """Return the mode in which the check starts the job, as an index into MODES, or None if it does not start."""
    topology = {"required": level} if level else {"preferred": HOSTNAME} if flavor.requires_topology else None
    spec = {"nodeSelector": flavor.node_selector}
    job = build_gang("trial", pod_count, int(pod_size), topology, spec, queue="pool", priority=offer.priority)
    engine = diagnose_snapshot(Snapshot(records, NOW))
    (trial,) = run_check(engine, records, read_manifests(json.dumps(job).encode(), "job").records).jobs
    if trial.outlook != "starts" or any(note.code == "preemption-loop" for note in trial.notes):
        return None
    assert trial.flavors == {"main": (flavor.flavor,)}
    tree = engine.get_cohort_tree("pool")
    is_borrowing = tree.get_unused_quota(tree.queues["pool"], (flavor.flavor, flavor.resource)) < 0
    return 2 if trial.preempts else int(is_borrowing)


@pytest.mark.parametrize("seed", SEEDS)
def test_offers_start_and_larger_jobs_do_not(seed):
    records, report = get_report(seed)
    assert report.flavors
    for flavor in report.flavors:
        for offer in flavor.offers:
            cases = [((1, offer.largest_pod, None), (1, offer.largest_pod + 1, None))]
            for gang in offer.gangs:
                shape = gang.pod_size, gang.topology_level
                cases.append(((gang.pod_count, *shape), (gang.pod_count + 1, *shape)))
            for offered, larger in cases:
                expected_modes = range(MODES.index(offer.mode) + 1)
                assert not offered[1] or check_job(records, flavor, offer, *offered) in expected_modes, offer
                assert check_job(records, flavor, offer, *larger) not in expected_modes, offer


def test_clusters_cover_every_kind_of_offer():
    offers = [offer for seed in SEEDS for flavor in get_report(seed)[1].flavors for offer in flavor.offers]
    counts = Counter((offer.mode, bool(offer.priority_class), bool(offer.largest_pod)) for offer in offers)
    assert min(counts[mode, False, True] + counts[mode, True, True] for mode in MODES) >= 3
    assert (
        min(counts["preempting", False, True], counts["own-quota", True, True], counts["own-quota", False, False]) > 0
    )

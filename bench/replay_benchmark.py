"""The benchmark of a replay of recorded jobs, which needs no cluster. It runs in a child process."""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

lazy from msgspec.structs import replace

from bench.generate import iter_config_objects
from bench.measure import Measurement, format_value
from bench.plan import GPU, PRIORITIES, RACK_LABEL, Plan
from tests.harness import build_product_environment
lazy from kueueui.cluster.files import read_snapshot
lazy from kueueui.drivers import bootstrap
lazy from kueueui.records.pods import Container, PodSet, PodSpec, TopologyRequest
lazy from kueueui.records.queues import ClusterQueue
lazy from kueueui.simulation.replay.worker import run_replay_in_subprocess
lazy from kueueui.sync.replay import replay_history
lazy from kueueui.verdicts.models import Admission, Job
lazy from kueueui.verdicts.store.admissions import encode_pod_sets, encode_usage
lazy from kueueui.verdicts.store.replay_input import build_replay_input

PERIOD_SECONDS = 7 * 86400
LOAD = 1.0  # the demand for the scarcest resource over its quota
GOAL_SECONDS_PER_JOB = 60 / 50_000


def measure_replay(options: argparse.Namespace, directory: Path) -> Iterator[Measurement]:
    command = [sys.executable, "-m", __name__, directory, options.jobs, options.shape, options.seed]
    environment = build_product_environment(directory)
    output = subprocess.run(list(map(str, command)), env=environment, check=True, stdout=subprocess.PIPE).stdout
    report = json.loads(output)
    yield Measurement(
        "A replay of a week, under two setups",
        report["seconds"],
        GOAL_SECONDS_PER_JOB * options.jobs,
        basis=f"{report['job_count']:,} jobs, of which {report['waiting_fraction']:.0%} are in queues with a wait; "
        f"{format_value(report['cpu_seconds'])} of processor time",
    )


def store_history(plan: Plan, seed: int) -> None:
    """Store an admission for each job of `plan`, with arrivals over a week and run times that give LOAD."""
    generator = random.Random(seed)
    quota, demand = Counter(), Counter()
    for queue in plan.queues:
        quota += sum(queue.quota.values(), Counter())
    jobs = [job for job in plan.jobs if job.requests.get(GPU, 0) <= 8]
    for job in jobs:
        demand += job.total_requests
    mean_run_seconds = LOAD * PERIOD_SECONDS * min(quota[name] / demand[name] for name in demand)
    multipliers = {"cpu": 1, "memory": 2**20 * 1000, GPU: 1000}
    numbers = dict.fromkeys(("priority", "cpus", "gpus", "changed_at", "revision", "fingerprint"), 0)
    for batch in batched(enumerate(jobs, 1), 1000, strict=False):
        job_rows, admission_rows = [], []
        for row_id, job in batch:
            queued_at = round(plan.now - generator.uniform(0, PERIOD_SECONDS))
            ended_at = queued_at + round(generator.expovariate(1 / mean_run_seconds))
            requests = tuple(sorted((name, amount * multipliers[name]) for name, amount in job.requests.items()))
            topology = TopologyRequest(required=RACK_LABEL) if job.is_gang else None
            pod_set = PodSet("main", PodSpec((Container("main", requests=requests),)), job.pod_count, None, topology)
            job_rows.append(Job(id=row_id, key=job.uid, created_at=queued_at, started_at=queued_at, **numbers))
            admission_rows.append(
                Admission(
                    job_id=row_id,
                    namespace=job.namespace,
                    workload_uid=job.uid,
                    local_queue="batch",
                    cluster_queue=job.queue.name,
                    priority=PRIORITIES[job.priority_class],
                    usage=encode_usage(
                        tuple(((job.flavor, name), amount * job.pod_count) for name, amount in requests)
                    ),
                    pod_sets=encode_pod_sets((pod_set,)),
                    is_first=True,
                    queued_at=queued_at,
                    reserved_at=queued_at,
                    ended_at=ended_at,
                    ending="succeeded",
                )
            )
        Job.objects.bulk_create(job_rows)
        Admission.objects.bulk_create(admission_rows)


def prepare_replay(directory: Path, job_count: int, shape: str, seed: int) -> tuple[list, int]:
    """Return a change to every ClusterQueue, so that all of them are replayed, and the end of the period."""
    plan, config_path = Plan(job_count, shape, seed), directory / "replay-config.json"
    items = list(iter_config_objects(plan, plan.now - 2 * PERIOD_SECONDS))
    config_path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    snapshot = read_snapshot([config_path], plan.now)
    bootstrap.set_up_for_file(directory, "file")
    bootstrap.migrate_database()
    replay_history([(None, record) for record in snapshot.records], snapshot.coverage, snapshot.now)
    store_history(plan, seed)
    queues = (record for record in snapshot.records if isinstance(record, ClusterQueue))
    return [replace(queue, strict_fifo=False) for queue in queues], plan.now


if __name__ == "__main__":
    manifests, end = prepare_replay(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
    started_at, cpu_started_at = time.perf_counter(), sum(os.times()[:4])
    replay_input = build_replay_input(manifests, end - PERIOD_SECONDS, end)
    result = run_replay_in_subprocess(replay_input, lambda fraction: None)
    waiting_count = sum(queue.unchanged.job_count for queue in result.queues if queue.unchanged.p90_wait)
    report = {
        "seconds": time.perf_counter() - started_at,
        "cpu_seconds": sum(os.times()[:4]) - cpu_started_at,
        "job_count": result.job_count,
        "waiting_fraction": waiting_count / result.job_count,
    }
    print(json.dumps(report))

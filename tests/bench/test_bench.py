"""Tests of the benchmark's cluster generator and command line."""

import json
import subprocess
import sys
from collections import Counter, defaultdict

import pytest
from django.urls import URLResolver, get_resolver, resolve

from bench import routes
from bench.commands import build_queue_totals
from bench.generate import iter_objects, write_dump
from bench.multikueue.generate import WORKERS, Federation, get_worker
from bench.plan import SHAPES, Plan
from kueueui.cli.main import COMMANDS
from kueueui.cli.workers import DiagnosedWorker, WorkerSet
from kueueui.cluster.files import read_snapshot
from kueueui.cluster.kinds import get_kind
from kueueui.cluster.normalize import normalize_object
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.records.snapshot import Snapshot
from tests.builders import build_records
from tests.harness import ROOT, find_program

CAUSE_BY_STATE = {
    "class-missing": "workload-priority-class-missing",
    "queue-missing": "local-queue-missing",
    "too-big": "exceeds-max-quota",
    "deactivated": "deactivated",
}


def test_generated_objects_are_deterministic_per_seed():
    assert (
        list(iter_objects(Plan(200, seed=5)))
        == list(iter_objects(Plan(200, seed=5)))
        != list(iter_objects(Plan(200, seed=6)))
    )


def test_full_size_plan_has_documented_dimensions():
    plan = Plan(50_000)
    assert (len(plan.namespaces), len(plan.queues), max(job.pod_count for job in plan.jobs)) == (2000, 500, 5000)
    assert max(Counter(job.queue.name for job in plan.jobs).values()) == pytest.approx(25_000, rel=0.02)


@pytest.mark.parametrize("shape", SHAPES)
def test_verdicts_match_planned_states(shape, tmp_path):
    plan = Plan(600, shape)
    write_dump(plan, tmp_path / "dump.json")
    verdicts = {
        verdict.name: verdict
        for verdict in diagnose_snapshot(read_snapshot([str(tmp_path / "dump.json")])).iter_verdicts()
    }
    assert len(verdicts) == len(plan.jobs)
    for job in plan.jobs:
        codes = {cause.code for cause in verdicts[job.name].causes}
        if job.state in CAUSE_BY_STATE:
            assert CAUSE_BY_STATE[job.state] in codes
        elif job.state == "pending":
            assert codes & {"quota-in-use", "behind-queue-head", "exceeds-max-quota"}
        else:
            assert verdicts[job.name].state == job.state


def test_multikueue_verdicts_match_planned_states():
    federation = Federation(Plan(600))

    def build_snapshot(objects):
        return Snapshot(build_records(*objects, base=False), federation.plan.now)

    workers = WorkerSet(
        {name: DiagnosedWorker(build_snapshot(federation.iter_worker_objects(name))) for name in WORKERS}
    )
    engine = diagnose_snapshot(workers.extend_snapshot(build_snapshot(federation.iter_manager_objects())))
    verdicts = {verdict.name: verdict for verdict in engine.iter_verdicts()}
    assert len(verdicts) == 600
    for job in federation.running_jobs:
        assert [(row.cluster, row.state) for row in verdicts[job.name].workers] == [(get_worker(job), "running")]
    for job in federation.offered_jobs:
        assert [row.cluster for row in verdicts[job.name].workers] == list(WORKERS)
    offered_codes = {cause.code for job in federation.offered_jobs for cause in verdicts[job.name].causes}
    assert {"quota-in-use"} <= offered_codes <= {"quota-in-use", "behind-queue-head", "exceeds-max-quota"}
    assert not any(cause.code in ("awaiting-kueue", "unknown") for item in verdicts.values() for cause in item.causes)


def test_queue_totals_match_the_diagnosed_jobs(tmp_path):
    plan = Plan(200)
    write_dump(plan, tmp_path / "dump.json")
    engine = diagnose_snapshot(read_snapshot([str(tmp_path / "dump.json")]))
    for name, status in build_queue_totals(plan).items():
        raw = json.dumps({"metadata": {"name": name}, "status": status}).encode()
        totals = normalize_object(get_kind("ClusterQueue"), raw, "kueue.x-k8s.io/v1beta2").reported_usage
        used = {quota.flavor_resource: quota.used for quota in engine.shared_state.queues[name].quotas if quota.used}
        assert (dict(totals.reserved), totals.pending) == (used, len(engine.pending_queues[name]))


def iter_url_names(resolver, prefix=""):
    for pattern in resolver.url_patterns:
        if isinstance(pattern, URLResolver):
            yield from iter_url_names(pattern, f"{pattern.namespace}:" if pattern.namespace else prefix)
        elif pattern.name:
            yield prefix + pattern.name


def test_every_route_and_command_has_a_benchmark_row():
    requested = routes.PAGES | routes.SIMULATED_PAGES
    assert set(iter_url_names(get_resolver())) == {
        *requested,
        *routes.PREVIEWS,
        *routes.TIMED_BY_OTHER_ROWS,
        *routes.UNTIMED,
    }
    for name, template in requested.items():
        assert resolve(template.format_map(defaultdict(lambda: "x")).partition("?")[0]).view_name == name
    assert COMMANDS.keys() == routes.COMMANDS.keys() | routes.UNTIMED_COMMANDS


def test_short_benchmark_run_succeeds():
    for name in ("etcd", "kube-apiserver", "kubectl"):
        find_program(name)
    options = "--jobs 500 --databases sqlite --runs 1 --seconds 1 --rows replay sync job export pages latency"
    process = subprocess.run(
        [sys.executable, "-m", "bench", *options.split()], cwd=ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "| From a change to its verdict" in process.stdout

import pytest
from msgspec.structs import replace

from kueueui.records.snapshot import Snapshot
from kueueui.verdicts.queries.filters import select_jobs, sort_jobs
from kueueui.verdicts.queries.verdicts import VerdictReader
from kueueui.verdicts.sandbox import SandboxRequest, build_sandbox
from kueueui.verdicts.scope import ALL_NAMESPACES
from tests.builders import (
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_local_queue,
    build_pod_set,
    build_records,
    build_workload,
)
from tests.stored import read_recording, store_snapshot


@pytest.mark.parametrize("name", ["defaults", "random-trees", "block-admission"])
def test_stored_verdicts_match_engine_verdicts(db, name):
    engine = store_snapshot(read_recording(name)).engine
    rendered_jobs = VerdictReader(ALL_NAMESPACES).render_jobs(sort_jobs(select_jobs(ALL_NAMESPACES, {}), "queue"))
    stored = {
        job.diagnosis.key: replace(job.verdict, start_estimate=None, estimate_basis=None) for job in rendered_jobs
    }
    assert stored == {diagnosis.key: verdict for diagnosis, verdict in engine.iter_diagnoses_with_verdicts()}
    for row, _, verdict in rendered_jobs:
        assert (row.state, row.who) == (verdict.state, verdict.who)
        assert row.causes == f",{','.join(dict.fromkeys(cause.code for cause in verdict.causes))},"


def test_sandbox_engine_includes_competing_jobs_of_other_namespaces(db):
    competing_workloads = [
        build_admitted_workload("big", cpu=6, meta={"namespace": "other"}),
        build_workload("first", build_pod_set(cpu=5), namespace="other", age=9000),
    ]
    unrelated_objects = [
        build_cluster_queue("far"),
        build_local_queue(cluster_queue="far", namespace="far"),
        build_workload("far", namespace="far"),
    ]
    objects = [
        build_workload("train", build_pod_set(cpu=4)),
        build_local_queue(namespace="other"),
        *competing_workloads,
        *unrelated_objects,
    ]
    full_engine = store_snapshot(Snapshot(build_records(*objects), NOW)).engine
    sandbox_engine = build_sandbox(SandboxRequest(job_keys=["Workload.team.train"])).engine
    assert {diagnosis.name for diagnosis in sandbox_engine.diagnoses.values()} == {"train", "big", "first"}
    verdict = sandbox_engine.render_verdict("Workload.team.train")
    assert (verdict, verdict.position) == (full_engine.render_verdict("Workload.team.train"), 2)

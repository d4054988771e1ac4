"""A verdict names only the ClusterQueues that its reader may open."""

import msgspec
import pytest

from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.diagnosis.render.verdict import VerdictRenderer
from kueueui.records.snapshot import Snapshot
from tests import builders


def render_waiting_verdict(holder_cpu, requested_cpu, can_view_namespace):
    records = builders.build_records(
        *(builders.build_cluster_queue(name, cohortName="all") for name in ("pool", "private")),
        builders.build_local_queue(cluster_queue="private", namespace="other"),
        builders.build_admitted_workload("holder", "private", cpu=holder_cpu, meta={"namespace": "other"}),
        builders.build_workload("train", builders.build_pod_set(cpu=requested_cpu)),
    )
    engine = diagnose_snapshot(Snapshot(records, builders.NOW))
    verdict = engine.render_verdict("Workload.team.train", VerdictRenderer(engine.shared_state, can_view_namespace))
    assert builders.get_cause_codes(verdict) == ["quota-in-use"]
    return msgspec.json.encode(verdict).decode()


@pytest.mark.parametrize(("holder_cpu", "requested_cpu"), [(8, 12), (12, 8)], ids=["within-nominal", "borrowing"])
def test_holders_queue_is_named_only_to_readers_who_can_open_it(holder_cpu, requested_cpu):
    assert "private" not in render_waiting_verdict(holder_cpu, requested_cpu, "team".__eq__)
    assert "private" in render_waiting_verdict(holder_cpu, requested_cpu, {"team", "other"}.__contains__)
    assert "private" in render_waiting_verdict(holder_cpu, requested_cpu, lambda namespace: True)


def test_job_does_not_confirm_a_cluster_queue_that_excludes_its_namespace():
    queue = builders.build_cluster_queue("private", namespaceSelector={"matchLabels": {"team": "other"}})
    job = builders.build_job(queue="private")
    assert builders.diagnose_objects(job, queue).causes == builders.diagnose_objects(job).causes


def test_hidden_borrower_is_described_without_its_name():
    assert "is lent to another ClusterQueue." in render_waiting_verdict(12, 8, "team".__eq__)

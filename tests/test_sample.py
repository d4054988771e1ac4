"""Tests of the bundled sample cluster and its generator."""

import gzip
from collections import Counter
from itertools import groupby
from operator import itemgetter

import pytest

from kueueui import sample
from kueueui.cluster.files import read_history
from kueueui.diagnosis.engine import Engine, diagnose_snapshot
from kueueui.records.job_diagnosis import WaitReasons
from kueueui.records.pods import Node, Pod
from kueueui.records.snapshot import Changes
from kueueui.sample.generator import cluster_config
from kueueui.sample.generator.incidents import list_incidents
from kueueui.sample.generator.objects import END, GPU, START, format_rfc3339
from kueueui.sample.generator.simulation import generate_sample
from kueueui.time_ranges import DAY
from kueueui.verdicts.store.estimates import get_accuracy
from tests.accounts.clients import create_operator_client

BUSY_QUEUES = ("data-platform", "language", "vision")


@pytest.fixture(scope="module")
def snapshot_and_history():
    return read_history([sample.SAMPLE_PATH])


@pytest.fixture(scope="module")
def final_verdicts(snapshot_and_history):
    verdicts = diagnose_snapshot(snapshot_and_history[0]).iter_verdicts()
    return {(verdict.namespace, verdict.name): verdict for verdict in verdicts}


def test_bundled_sample_matches_generator_output():
    is_current = gzip.decompress(sample.SAMPLE_PATH.read_bytes()) == generate_sample()
    assert is_current, "Run: python -m kueueui.sample.generator"


def test_sample_covers_weeks_and_lacks_no_kind(snapshot_and_history):
    snapshot, _ = snapshot_and_history
    assert snapshot.now == END >= START + 14 * DAY
    assert not snapshot.coverage.unread


def test_each_incident_has_its_cause_and_no_other_job_is_blocked(final_verdicts):
    expected_codes = {(job.namespace, job.name): code for code, jobs in list_incidents().items() for job in jobs}
    assert {key: final_verdicts[key].causes[0].code for key in expected_codes} == expected_codes
    ordinary_states = {
        (verdict.state, *(cause.code for cause in verdict.causes[:1]))
        for key, verdict in final_verdicts.items()
        if key not in expected_codes
    }
    waiting_states = {("waiting", code) for code in ("quota-in-use", "behind-queue-head", "topology-no-fit")}
    assert ordinary_states == {*waiting_states, ("running",), ("finished",)}


def test_no_job_waits_while_it_fits_at_any_observation(snapshot_and_history):
    snapshot, history = snapshot_and_history
    engine, unexplained = Engine(), []
    for timestamp, entries in groupby(history, itemgetter(0)):
        engine.apply_changes(Changes(timestamp, snapshot.coverage, [record for _, record in entries]))
        for job in engine.diagnoses.values():
            codes = {cause.code for cause in job.causes}
            fits = job.phase == "queued" and not codes and job.wait_reasons == WaitReasons()
            if fits or job.stall or codes & {"unknown", "awaiting-kueue"}:
                unexplained.append((format_rfc3339(timestamp), job.name))
    assert not unexplained


def test_pods_fit_on_their_nodes(snapshot_and_history):
    records = snapshot_and_history[0].records
    requested = Counter()
    for pod in (record for record in records if isinstance(record, Pod) and record.node):
        for container in pod.spec.containers:
            requested.update({(pod.node, resource): amount for resource, amount in container.requests})
    nodes = (record for record in records if isinstance(record, Node))
    allocatable = Counter({(node.name, resource): amount for node in nodes for resource, amount in node.allocatable})
    assert requested and requested <= allocatable


def test_loaded_sample_has_data_for_each_report(db, settings):
    settings.KUEUEUI_SOURCE = "sample"
    sample.load_sample()
    client = create_operator_client()

    for queue in BUSY_QUEUES:
        jobs = client.get(f"/api/v1/jobs?state=waiting&cluster_queue={queue}").json()["results"]
        assert any(job["start_estimate"] for job in jobs)
    assert sum(get_accuracy(queue).start_count for queue in BUSY_QUEUES) > 20

    usage = [row for row in client.get("/api/v1/usage?by=cohort").json()["results"] if row["resource"] == GPU]
    research = next(row for row in usage if row["cohort"] == "research")
    assert research["borrowed_hours"] > 0 and research["evicted_hours"] > 0
    assert not any(row["estimated_hours"] or row["wait_hours_by_cause"].get("not-observed") for row in usage)

    history = client.get("/api/v1/queues/vision/history?range=month").json()
    assert any(history["preemptions"]) and any(history["share"])
    event_times = {
        (event["type"], event["object"] and event["object"]["name"]): (event["at"], event["until"])
        for event in history["events"]
    }
    assert event_times["changed", "vision"] == (format_rfc3339(cluster_config.RACK_ADDED_AT),) * 2
    assert event_times["outage", None] == tuple(
        map(format_rfc3339, (cluster_config.OUTAGE.start, cluster_config.OUTAGE.stop))
    )

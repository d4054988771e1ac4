import math
import re
import subprocess
from collections import Counter
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from kueueui.api.exposition import Metric, encode_metrics
from kueueui.api.metrics import collect_metrics
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.mirror.store import open_batch
from kueueui.mirror.watch_state import WatchState, encode_watch_states
from kueueui.records.snapshot import Coverage
from kueueui.sync.replay import replay_history
from tests.accounts.clients import create_operator_client, create_scoped_client
from tests.builders import NOW, build_records
from tests.diagnosis.pending_jobs import OLD_CONFIG, QUEUES, build_preempted_workload, build_refused_workload
from tests.harness import ROOT, find_program
from tests.stored import read_recording

pytestmark = pytest.mark.django_db
ALERT_RULES_PATH = ROOT / "deploy/alerts.yaml"


@pytest.fixture
def snapshot(settings):
    settings.KUEUEUI_SOURCE = "file"
    snapshot = read_recording()
    replay_history([(None, record) for record in snapshot.records], snapshot.coverage, snapshot.now)
    return snapshot


def scrape_metrics():
    response = create_operator_client().get("/metrics")
    assert response.status_code == 200
    return response.text


def get_metric_values(name):
    samples = (sample for family in text_string_to_metric_families(scrape_metrics()) for sample in family.samples)
    return {
        tuple(value for _, value in sorted(sample.labels.items())): sample.value
        for sample in samples
        if sample.name == name
    }


def run_promtool(*arguments, **options):
    result = subprocess.run([find_program("promtool"), *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def test_stuck_job_is_counted_once_under_its_first_cause(snapshot):
    stuck_jobs = [
        (diagnosis, verdict)
        for diagnosis, verdict in diagnose_snapshot(snapshot).iter_diagnoses_with_verdicts()
        if verdict.causes
    ]
    labels = [(verdict.causes[0].code, verdict.cluster_queue or "", verdict.state) for _, verdict in stuck_jobs]
    assert get_metric_values("kueueui_stuck_jobs") == Counter(labels)
    oldest = min(diagnosis.created_at for diagnosis, _ in stuck_jobs)
    assert max(get_metric_values("kueueui_oldest_wait_seconds").values()) == pytest.approx(snapshot.now - oldest)
    assert get_metric_values("kueueui_mirror_fresh") == {(): 1}


def test_fitting_jobs_metric_counts_jobs_awaiting_kueue(settings):
    settings.KUEUEUI_SOURCE = "file"
    snapshot = read_recording("random-trees")
    replay_history([(None, record) for record in snapshot.records], snapshot.coverage, snapshot.now)
    verdicts = diagnose_snapshot(snapshot).iter_verdicts()
    expected_counts = Counter(
        (verdict.cluster_queue,)
        for verdict in verdicts
        if verdict.causes and verdict.causes[0].code == "awaiting-kueue"
    )
    assert get_metric_values("kueueui_fitting_jobs") == expected_counts


def test_job_metrics_are_omitted_before_first_sync():
    assert get_metric_values("kueueui_mirror_fresh") == {(): 0}
    assert "kueueui_stuck_jobs" not in scrape_metrics()


def test_error_metrics_are_labelled_by_kind_only():
    watch_states = [
        WatchState("Job", "vision", "forbidden", "no", error_count=2),
        WatchState("Job", "audio", "current", error_count=1),
        WatchState("Node"),
    ]
    with open_batch() as batch:
        batch.mirror_state.watch_states = encode_watch_states(watch_states)
    assert get_metric_values("kueueui_mirror_errors_total") == {("Job",): 3, ("Node",): 0}
    assert get_metric_values("kueueui_mirror_failing") == {("Job",): 1, ("Node",): 0}


def test_metrics_require_cluster_wide_scope(client):
    assert client.get("/metrics").status_code == 401
    assert create_scoped_client({"vision": "uid"}).get("/metrics").status_code == 403


def test_metrics_pass_promtool_and_cover_all_alert_rules(snapshot, settings):
    settings.KUEUEUI_NOTIFY = '[{"url": "json://127.0.0.1"}]'
    text = scrape_metrics()
    run_promtool("check", "metrics", input=text)
    assert set(re.findall(r"kueueui_\w+", ALERT_RULES_PATH.read_text())) <= set(re.findall(r"^kueueui_\w+", text, re.M))


def test_alert_rules_fire_once_per_cause():
    run_promtool("check", "rules", ALERT_RULES_PATH)
    run_promtool("test", "rules", ROOT / "tests/deploy/alerts.test.yaml")


def test_disagreements_and_preemption_loops_are_reported_by_queue(settings):
    settings.KUEUEUI_SOURCE = "file"
    loop = build_preempted_workload("a", "ads", "b"), build_preempted_workload("b", "nlp", "a")
    records = build_records(OLD_CONFIG, build_refused_workload(), *QUEUES, *loop)
    replay_history([(None, record) for record in records], Coverage(from_file=True), NOW)
    assert get_metric_values("kueueui_disagreements") == {("flavor-taint-untolerated", "pool"): 1}
    assert get_metric_values("kueueui_fitting_jobs")["pool",] == 1
    assert get_metric_values("kueueui_preemption_loop") == {("ads",): 1, ("nlp",): 1, ("pool",): 0, ("vision",): 0}


def test_encoding_equals_that_of_the_prometheus_client(snapshot):
    unusual = Metric("unusual", 'A \\ and\na "quote".', labels=["b", "a_b", "a"])
    for value in (math.inf, math.nan, -1.5, True, 2**70, 1234567.125):
        unusual.add_sample(['\\"\n', "é{}", str(value)], value)
    metrics, families = [*collect_metrics(), unusual], []
    for metric in metrics:
        family_class = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily}[metric.type]
        families.append(family_class(metric.name, metric.help_text, labels=metric.labels))
        for label_values, value in metric.samples:
            families[-1].add_metric(label_values, value)
    assert encode_metrics(metrics) == generate_latest(SimpleNamespace(collect=lambda: families))

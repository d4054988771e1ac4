"""Tests of estimates that are stored in the database, and of the pages that show them."""

import weakref
from types import SimpleNamespace

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from kueueui.mirror.lease import LeaseLostError
from kueueui.mirror.models import MirrorState
from kueueui.mirror.store import put_records
from kueueui.records.queue_state import SharedState
from kueueui.records.snapshot import Changes
from kueueui.simulation.estimates import alternatives, messages
from kueueui.simulation.estimates.cohort_state import ClusterModel
from kueueui.verdicts import sandbox, simulation_limits
from kueueui.verdicts.models import Job, SharedDocument
from kueueui.verdicts.queries.verdicts import VerdictReader, get_progress
from kueueui.verdicts.scope import ALL_NAMESPACES
from kueueui.verdicts.store.estimate_writer import EstimateWriter
from kueueui.verdicts.store.estimates import get_accuracy
from kueueui.verdicts.store.writer import VerdictWriter
from tests.accounts.clients import create_operator_client, create_scoped_client
from tests.builders import NOW, build_local_queue, build_records
from tests.estimates.builders import (
    build_finished_workloads,
    build_gpu_queue,
    build_pending_workload,
    build_running_workload,
    estimate_objects,
    get_wait_seconds,
)

HISTORY = build_finished_workloads("train", [3600 + 20 * index for index in range(-5, 5)])
FULL_QUEUE = [*HISTORY, build_running_workload("train-50", 600), build_pending_workload("next")]


class EstimateDatabase:
    """A database that contains `objects`, with a clock that only `advance_seconds` moves."""

    def __init__(self, *objects):
        self.verdict_writer, self.estimate_writer, self.now = VerdictWriter(), EstimateWriter(), NOW
        self.apply_changes(build_records(build_gpu_queue(8), *objects))

    def apply_changes(self, changed=(), removed=(), advance_seconds=0):
        self.now += advance_seconds
        put_records(changed)
        MirrorState.objects.update(stopped_at=self.now, heartbeat_at=self.now, diagnosed_at=self.now)
        self.verdict_writer.apply(Changes(self.now, changed=changed, removed=removed))

    def put_objects(self, *objects, advance_seconds=0):
        self.apply_changes(build_records(*objects, base=False), advance_seconds=advance_seconds)

    def read_verdict(self, name="next", refresh=True):
        if refresh:
            self.estimate_writer.refresh()
        return VerdictReader(ALL_NAMESPACES).render_jobs(Job.objects.filter(name=name))[0].verdict


@pytest.fixture(autouse=True)
def freeze_clock(db, settings):
    settings.KUEUEUI_SOURCE = "file"


def get_uid(item):
    return item["metadata"]["uid"]


def test_stored_estimate_equals_estimator_result():
    verdict = EstimateDatabase(*FULL_QUEUE).read_verdict()
    assert verdict.start_estimate
    assert verdict == estimate_objects(*FULL_QUEUE)["next"]


def test_basis_is_not_computed_yet_before_first_refresh():
    assert EstimateDatabase(*FULL_QUEUE).read_verdict(refresh=False).estimate_basis == messages.NOT_COMPUTED_YET.basis


@pytest.mark.parametrize(
    "workload", [build_running_workload("next", 0), build_pending_workload("next", spec={"active": False})]
)
def test_estimate_is_removed_without_refresh_when_job_stops_waiting(workload):
    database = EstimateDatabase(*FULL_QUEUE)
    assert database.read_verdict().start_estimate
    database.put_objects(workload)
    assert database.read_verdict(refresh=False).start_estimate is None


def test_past_estimate_is_clamped_then_expires_and_is_recomputed():
    database = EstimateDatabase(*FULL_QUEUE)
    _, likely, latest = get_wait_seconds(database.read_verdict())
    database.apply_changes(advance_seconds=likely + 1)
    assert get_wait_seconds(database.read_verdict(refresh=False)) == [likely + 1, likely + 1, latest]
    database.apply_changes(advance_seconds=latest)
    assert database.read_verdict(refresh=False).start_estimate is None
    assert get_wait_seconds(database.read_verdict())[0] > likely + latest


def test_refresh_writes_nothing_when_unchanged_and_never_updates_job_rows():
    database = EstimateDatabase(*FULL_QUEUE)
    rows = list(Job.objects.values_list("id", "revision"))
    database.read_verdict()
    database.apply_changes(advance_seconds=60)
    revision = get_progress().revision
    database.estimate_writer.refresh()
    assert (get_progress().revision, list(Job.objects.values_list("id", "revision"))) == (revision, rows)


def test_only_changed_cohort_tree_is_recomputed():
    other_tree = [
        build_gpu_queue(8, "isolated"),
        build_local_queue("other", "isolated"),
        build_running_workload("train-60", 5, queue="isolated"),
    ]
    database = EstimateDatabase(
        *FULL_QUEUE, *other_tree, *build_finished_workloads("lint", [600] * 5, queue="isolated")
    )
    before = database.read_verdict()
    database.put_objects(build_pending_workload("unrelated", queue="other"), advance_seconds=60)
    assert database.read_verdict("unrelated").start_estimate
    assert database.read_verdict() == before


def test_new_writer_loads_deleted_jobs_as_history():
    database = EstimateDatabase(*FULL_QUEUE)
    database.apply_changes(removed=[get_uid(item) for item in HISTORY])
    assert get_wait_seconds(database.read_verdict())[1] == pytest.approx(3000, rel=0.1)


def test_accuracy_of_first_estimate_survives_writer_restart():
    database = EstimateDatabase(*FULL_QUEUE, build_pending_workload("cancelled", age=1))
    likely = get_wait_seconds(database.read_verdict())[1]
    assert get_accuracy("pool") is None
    database.apply_changes(removed=[get_uid(build_pending_workload("cancelled"))], advance_seconds=100)
    database.read_verdict()
    database.put_objects(
        build_running_workload("train-50", 600, finished_age=-3010),
        build_running_workload("next", -3010, queued_age=5),
        advance_seconds=2910,
    )
    for _ in range(2):
        EstimateWriter().refresh()
        accuracy = get_accuracy("pool")
        assert (accuracy.start_count, accuracy.within_range_ratio, accuracy.median_wait) == (1, 1, 3010)
        assert accuracy.median_error == abs(likely - 3010)


def test_deleting_queue_deletes_its_documents():
    database = EstimateDatabase(*FULL_QUEUE)
    database.read_verdict()
    database.apply_changes(removed=[get_uid(build_gpu_queue(8))])
    assert database.read_verdict().estimate_basis == messages.BLOCKED.basis
    assert not SharedDocument.objects.filter(key__endswith="/pool")


def test_refresh_writes_nothing_without_lease_or_with_stale_mirror():
    def raise_lease_lost():
        raise LeaseLostError

    database = EstimateDatabase(*FULL_QUEUE)
    with pytest.raises(LeaseLostError):
        EstimateWriter(raise_lease_lost).refresh()
    MirrorState.objects.update(diagnosed_at=NOW - 3600)
    assert database.read_verdict().start_estimate is None


def test_query_count_is_independent_of_job_count():
    database = EstimateDatabase(*FULL_QUEUE, *(build_pending_workload(f"more-{index}") for index in range(20)))
    database.estimate_writer.refresh()
    rows, query_counts = list(Job.objects.filter(state="waiting")), []
    for batch in (rows[:1], rows):
        with CaptureQueriesContext(connection) as queries:
            assert all(job.verdict.start_estimate for job in VerdictReader(ALL_NAMESPACES).render_jobs(batch))
        query_counts.append(len(queries))
    assert query_counts[0] == query_counts[1]


ALTERNATIVES_URL = "/jobs/team/workload/next/sooner/"
IDLE_QUEUE = [build_gpu_queue(8, "idle"), build_local_queue("spare", "idle")]


def test_alternatives_page_is_scoped_by_namespace():
    EstimateDatabase(*FULL_QUEUE, *IDLE_QUEUE)
    assert "In the queue &quot;spare&quot;" in create_operator_client().get(ALTERNATIVES_URL).text
    assert create_scoped_client({"other": "other-uid"}).get(ALTERNATIVES_URL).status_code == 404


def test_alternatives_load_on_request_above_competitor_limit(monkeypatch):
    monkeypatch.setattr("kueueui.web.views.alternatives.MAX_AUTOLOAD_COMPETITORS", 1)
    EstimateDatabase(*FULL_QUEUE, *IDLE_QUEUE)
    initial_html, requested_html = (
        create_operator_client().get(ALTERNATIVES_URL + query).text for query in ("", "?asked")
    )
    assert ("spare" in initial_html, "Compute" in initial_html, "spare" in requested_html) == (False, True, True)


@pytest.mark.parametrize("loads_in_time", [False, True])
def test_alternatives_are_aborted_after_the_timeout(monkeypatch, loads_in_time):
    EstimateDatabase(*FULL_QUEUE, *IDLE_QUEUE)
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(simulation_limits, "time", clock)
    module, name = (alternatives, "compute_forecasts") if loads_in_time else (sandbox, "decode_diagnosis_json")
    original = getattr(module, name)

    def expire_and_call(*arguments, **options):
        clock.monotonic = lambda: simulation_limits.TIMEOUT_SECONDS + 1
        return original(*arguments, **options)

    monkeypatch.setattr(module, name, expire_and_call)
    fragment = create_operator_client().get(ALTERNATIVES_URL).text
    assert "did not finish within 20 s" in fragment and "spare" not in fragment


def test_cluster_model_has_no_reference_cycle():
    cluster = ClusterModel(SharedState(), NOW, lambda queues: (), is_partial=False)
    cluster.list_jobs("Cohort/org")
    reference = weakref.ref(cluster)
    del cluster
    assert reference() is None

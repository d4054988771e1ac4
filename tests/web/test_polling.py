"""The server side of live page updates."""

import re
from types import SimpleNamespace

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from kueueui.records.snapshot import Changes
from kueueui.web import polling
from tests import builders
from tests.accounts.clients import create_scoped_client
from tests.web.helpers import build_job_with_missing_class, store_objects

JOB_PATH = "/jobs/team/workload/train/"


@pytest.fixture(autouse=True)
def throttle(monkeypatch):
    monkeypatch.setattr(polling, "render_throttle", polling.RenderThrottle(float("inf")))
    monkeypatch.setattr(polling, "POLL_CACHE_TTL_SECONDS", 0)
    return polling.render_throttle


@pytest.fixture
def apply_changes(db):
    writer = store_objects(builders.build_admitted_workload("full", cpu=8), builders.build_workload())
    return lambda *objects: writer.apply(Changes(builders.NOW, changed=builders.build_records(*objects, base=False)))


class PollingClient:
    """Sends the same poll requests as static/polling.js."""

    def __init__(self, client, path):
        self.client, self.path = client, path
        self.validators = {"Live-Stamp": "new"}
        self.poll()

    def poll(self):
        self.response = self.client.get(self.path, headers=self.validators)
        self.validators = {name: self.response[name] for name in ("Live-Stamp", "Live-Digest")}
        return self.response.status_code


def test_poll_with_current_stamp_does_not_run_view(admin, apply_changes, django_assert_max_num_queries):
    stamp = re.search(r'data-stamp="([^"]+)"', admin.get("/jobs/").text)[1]
    with django_assert_max_num_queries(2):
        assert admin.get("/jobs/", headers={"Live-Stamp": stamp}).status_code == 204


def test_polls_within_cache_ttl_make_no_queries(admin, apply_changes, monkeypatch, django_assert_num_queries):
    poller = PollingClient(admin, "/jobs/")
    monkeypatch.setattr(polling, "POLL_CACHE_TTL_SECONDS", 3600)
    with django_assert_num_queries(0):
        assert poller.poll() == 204


def test_poll_returns_page_only_when_content_changed(admin, apply_changes, clock):
    poller = PollingClient(admin, JOB_PATH)
    apply_changes(builders.build_object("WorkloadPriorityClass", "unrelated", value=1))
    assert poller.poll() == 204
    clock.shift(polling.MAX_PAGE_AGE_SECONDS * 2)
    assert poller.poll() == 204
    apply_changes(builders.build_workload("ahead", priority=9))
    assert poller.poll() == 200
    assert "Position 2 of 2" in poller.response.text
    assert poller.poll() == 204


def test_throttle_delays_unrelated_changes_but_not_changes_to_the_job(admin, apply_changes, throttle):
    poller = PollingClient(admin, JOB_PATH)
    apply_changes(builders.build_workload("ahead", priority=9))
    assert throttle.try_render(0, poller.poll) == 204
    assert poller.poll() == 200
    apply_changes(builders.build_workload(spec={"active": False}))
    assert throttle.try_render(0, poller.poll) == 200


def test_throttle_holds_duty_cycle_without_starving_any_page(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(polling, "time", SimpleNamespace(monotonic=lambda: clock.now))
    throttle, rendered_at, page_ages = polling.RenderThrottle(0.2), dict.fromkeys(range(100), clock.now), []

    def render():
        clock.now += 0.04
        return clock.now

    while clock.now < 1600:
        for page in rendered_at:
            clock.now += 0.01
            if finished_at := throttle.try_render(clock.now - rendered_at[page], render):
                page_ages.append(finished_at - rendered_at[page])
                rendered_at[page] = finished_at
    assert len(page_ages) * 0.04 / 600 == pytest.approx(0.2, abs=0.02)
    assert max(*page_ages, clock.now - min(rendered_at.values())) < 30


def test_poll_replaces_job_page_after_access_is_revoked(submitter, apply_changes):
    poller = PollingClient(submitter, JOB_PATH)
    poller.client = create_scoped_client({})
    assert poller.poll() == 200
    assert "No such job" in poller.response.text


def test_poll_replaces_not_found_page_after_job_is_created(admin, apply_changes):
    poller = PollingClient(admin, "/jobs/team/job/late/")
    apply_changes(build_job_with_missing_class("late"))
    assert poller.poll() == 200
    assert "Priority class missing" in poller.response.text


@pytest.mark.parametrize("client_fixture", ["admin", "submitter"])
def test_query_count_does_not_grow_with_job_count(request, client_fixture, apply_changes):
    client = request.getfixturevalue(client_fixture)
    paths = [
        "/",
        "/?all=admin",
        "/?q=job",
        "/jobs/",
        "/jobs/?sort=-name",
        JOB_PATH,
        "/classes/",
        "/status/",
        "/queues/",
    ]
    paths += ["/queues/pool/", "/queues/team/batch/", "/check/", "/console/", "/console/audit/"]

    def add_objects(indexes):
        for index in indexes:
            queues = (
                builders.build_cluster_queue(f"pool-{index}"),
                builders.build_local_queue(f"batch-{index}", f"pool-{index}"),
            )
            waiting = (
                builders.build_workload(f"job-a{index}", priority=index),
                builders.build_workload(f"job-b{index}", queues=f"batch-{index}"),
            )
            apply_changes(
                *queues,
                *waiting,
                build_job_with_missing_class(f"job-c{index}", f"class-{index}"),
                builders.build_admitted_workload(f"job-d{index}", cpu=1),
            )

    def count_queries(path):
        with CaptureQueriesContext(connection) as captured:
            assert client.get(path).status_code == 200, path
        return len(captured)

    add_objects(range(1, 3))
    baseline_counts = {path: count_queries(path) for path in paths}
    add_objects(range(3, 30))
    assert {path: max(count_queries(path), count) for path, count in baseline_counts.items()} == baseline_counts

"""The status page, the data banners and the 404 handler."""

import pytest

from kueueui.mirror.store import open_batch
from kueueui.mirror.watch_state import WatchState, encode_watch_states
from kueueui.records.snapshot import Snapshot
from tests.accounts.clients import create_scoped_client
from tests.builders import NOW, build_installation, build_records
from tests.diagnosis.pending_jobs import OLD_CONFIG, build_refused_workload
from tests.stored import store_snapshot
from tests.web.helpers import get_page_text

pytestmark = pytest.mark.django_db
CURRENT_WATCH = WatchState("Workload", state="current", listed_at=NOW - 600)
RBAC_RULE = "- apiGroups: [scheduling.k8s.io]\n  resources: [priorityclasses]\n  verbs: [list, watch]"


def store_watch_states(*watches, heartbeat_at=NOW, diagnosed_at=NOW):
    with open_batch() as batch:
        state = batch.mirror_state
        state.watch_states = encode_watch_states(watches)
        state.heartbeat_at = heartbeat_at
        state.diagnosed_at = diagnosed_at
        state.server = "https://private"


def test_healthy_page_shows_data_age_and_no_banner(admin):
    store_watch_states(CURRENT_WATCH, diagnosed_at=NOW - 20)
    page = admin.get("/jobs/").text
    assert 'data-format="relative">20 s ago' in page
    assert not any(f'id="{banner}"' in page for banner in ("stale", "unread", "first-sync"))


def test_initial_sync_shows_progress_and_no_empty_state(admin):
    store_watch_states(WatchState("Workload", received_count=250, expected_count=1000), diagnosed_at=None)
    page = admin.get("/").text
    assert "Listing objects: 25%" in page
    assert "No job is pending" not in page


def test_old_heartbeat_shows_stale_banner(admin):
    store_watch_states(CURRENT_WATCH, heartbeat_at=NOW - 300)
    assert "This data is stale" in admin.get("/classes/").text
    assert "Nothing is reading the cluster" in get_page_text(admin.get("/status/"))


def test_forbidden_kind_shows_rbac_rule_and_no_empty_state(admin):
    store_watch_states(
        CURRENT_WATCH, WatchState("PriorityClass", state="forbidden", problem="it is forbidden", rbac_rule=RBAC_RULE)
    )
    page = admin.get("/status/")
    assert "PriorityClass It is forbidden Forbidden" in get_page_text(page)
    assert RBAC_RULE in page.text
    assert "cannot read PriorityClass objects" in admin.get("/").text
    assert "There are no priority classes" not in get_page_text(admin.get("/classes/"))


def test_namespaced_rules_are_grouped_by_role(admin):
    store_watch_states(
        WatchState("ConfigMap", state="forbidden", rbac_rule="first"),
        WatchState("Job", "team", "forbidden", rbac_rule="second"),
    )
    text = get_page_text(admin.get("/status/"))
    assert "its Role in Kueue's namespace: first" in text
    assert "its Role in team: second" in text


def test_tenant_status_hides_other_namespaces_and_server_url(submitter):
    failing_watch = WatchState("Pod", state="failing", problem="the pod secret-pod is broken")
    store_watch_states(failing_watch, WatchState("Job", "secret-team", "forbidden", "no", "# in secret-team"))
    page = submitter.get("/status/")
    assert "Pod Failing" in get_page_text(page)
    assert "secret" not in page.text
    assert "https://private" not in page.text


def test_unknown_path_returns_html_404_or_json_under_api(admin):
    assert "Not found" in get_page_text(admin.get("/nowhere/"), 404)
    assert admin.get("/api/nowhere").json()["error"]["code"] == "not_found"


@pytest.mark.parametrize(
    ("objects", "expected_text", "expected_json"),
    [
        ([], "Unknown 0.15.0 or later; 0.19.2 is assumed", ["0.19.2", "0.15.0", "api-versions", {}]),
        (
            [build_installation("0.17.8", PartialAdmission=False)],
            "0.17.8 from its image tag Feature gates PartialAdmission=false",
            ["0.17.8", None, "image", {"PartialAdmission": False}],
        ),
    ],
)
def test_status_shows_kueue_release_and_gates(admin, objects, expected_text, expected_json):
    store_snapshot(Snapshot(build_records(*objects), NOW))
    assert expected_text in get_page_text(admin.get("/status/"))
    fields = ("version", "oldest_version", "source", "feature_gates")
    assert admin.get("/api/v1/status").json()["kueue"] == dict(zip(fields, expected_json, strict=True))


def test_disagreements_are_counted_within_the_readers_scope(admin, submitter):
    store_snapshot(Snapshot(build_records(OLD_CONFIG, *(build_refused_workload(name=name) for name in "ab")), NOW))
    assert "Kueue disagrees about 2 jobs" in get_page_text(admin.get("/status/"))
    assert 'href="/jobs/team/workload/a/"' in admin.get("/status/").text
    assert admin.get("/api/v1/status").json()["disagreements"] == 2
    assert "Kueue disagrees about 2 jobs" in get_page_text(submitter.get("/status/"))
    assert "disagrees" not in create_scoped_client({"other": "other"}).get("/status/").text

"""The queue and status pages when a kind cannot be read, or Kueue is not running."""

import pytest

from kueueui.records.snapshot import Coverage
from kueueui.sync.replay import replay_history
from tests.accounts.clients import create_operator_client
from tests.api.tenants import build_tenant_snapshot
from tests.stored import read_recording
from tests.web.helpers import get_page_text

pytestmark = pytest.mark.django_db


def mirror_snapshot(snapshot, *unread_kinds, namespaces=None):
    """Store `snapshot` without the records of `unread_kinds`, and return the operator's client."""
    coverage = Coverage(dict.fromkeys(unread_kinds, "listing them is forbidden"), namespaces=namespaces)
    records = [
        record
        for record in snapshot.records
        if record.kind not in unread_kinds and (namespaces is None or record.namespace in ("", *namespaces))
    ]
    replay_history([(None, record) for record in records], coverage, snapshot.now)
    return create_operator_client()


@pytest.mark.parametrize("kind", ["Workload", "LocalQueue"])
def test_job_counts_are_unknown(kind):
    client = mirror_snapshot(build_tenant_snapshot(), kind)
    tree_text = get_page_text(client.get("/queues/"))
    assert "Jobs not known" in tree_text and "No jobs" not in tree_text
    queue_text = get_page_text(client.get("/queues/lender-pool/"))
    assert "Waiting ?" in queue_text and "The pending jobs are not known" in queue_text
    assert client.get("/api/v1/queues/pool").json()["has_all_jobs"] is False


@pytest.mark.parametrize(
    ("unread_kinds", "namespaces", "expected_text"),
    [(["LocalQueue"], None, "LocalQueues could not be read"), ([], ("other",), "None in the mirrored namespaces")],
)
def test_cluster_queue_is_not_reported_unreachable(unread_kinds, namespaces, expected_text):
    client = mirror_snapshot(build_tenant_snapshot(), *unread_kinds, namespaces=namespaces)
    text = get_page_text(client.get("/queues/pool/"))
    assert expected_text in text and "No job can reach" not in text


def test_available_quota_is_unknown_without_cohorts():
    client = mirror_snapshot(build_tenant_snapshot(), "Cohort")
    [share] = client.get("/api/v1/queues/pool").json()["quota"]
    assert (share["used"], share["available"], share["maximum"]) == (11, None, None)
    assert "not known not known" in get_page_text(client.get("/queues/pool/"))
    assert "Its quota and parent are not known" in get_page_text(client.get("/queues/"))


def test_available_quota_without_workloads_equals_that_with_them():
    def get_shares(client):
        return {queue["name"]: queue["quota"] for queue in client.get("/api/v1/queues").json()["results"]}

    snapshot = read_recording()
    shares_without_workloads = get_shares(mirror_snapshot(snapshot, "Workload"))
    assert shares_without_workloads == get_shares(mirror_snapshot(snapshot))


def test_no_queue_is_active_while_kueue_is_down():
    client = mirror_snapshot(read_recording("controller-down"))
    for collection in ("queues", "local-queues"):
        assert {queue["health"] for queue in client.get(f"/api/v1/{collection}").json()["results"]} == {"inactive"}
    for path in ("/queues/", "/status/"):
        assert "Kueue is not running" in get_page_text(client.get(path))
    assert client.get("/api/v1/status").json()["kueue_down_since"]

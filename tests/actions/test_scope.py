"""Tests of the console's suggestions, groups and audit entries for a user with a limited scope."""

import re

import pytest

from tests.accounts.clients import create_operator_client
from tests.api.tenants import build_tenant_snapshot, create_tenant_client, iter_results
from tests.stored import store_snapshot


@pytest.fixture(autouse=True)
def _store_cluster(db, settings):
    settings.KUEUEUI_SOURCE, settings.KUEUEUI_ACTIONS = "file", False
    store_snapshot(build_tenant_snapshot())


def post_deactivate(client, **body):
    return client.post("/api/v1/actions/deactivate", body, content_type="application/json")


@pytest.mark.parametrize("action", ["create-local-queue", "resume-queue"])
def test_form_suggests_only_cluster_queues_in_scope(action):
    def list_suggestions(client):
        return re.findall(r'<option value="([-a-z]*pool)">', client.get(f"/console/actions/{action}/").text)

    assert list_suggestions(create_operator_client()) == ["lender-pool", "pool"]
    assert list_suggestions(create_tenant_client("team")) == ["pool"]
    assert list_suggestions(create_tenant_client()) == []


@pytest.mark.parametrize(
    "body",
    [{"namespace": "team", "workload": "second"}, {"group": {"first_cause": "quota-in-use", "namespace": "team"}}],
)
def test_rejection_is_logged_for_tenant_only_when_namespace_is_in_actor_scope(body):
    assert [post_deactivate(create_tenant_client(name), **body).status_code for name in ("team", "rival")] == [403, 403]

    logs = [
        list(iter_results(client, "/api/v1/audit"))
        for client in (create_tenant_client("team"), create_tenant_client("rival"), create_operator_client())
    ]

    assert [[entry["namespace"] for entry in log] for log in logs] == [["team"], [], ["team", "team"]]


@pytest.mark.parametrize("blank_value", ["", " ", ","])
@pytest.mark.parametrize("filter_name", ["namespace", "culprit", "state"])
def test_blank_group_filter_returns_400(filter_name, blank_value):
    response = post_deactivate(
        create_operator_client(), group={"first_cause": "quota-in-use", filter_name: blank_value}, dry_run=True
    )

    assert response.status_code == 400
    assert f"group.{filter_name}" in response.json()["error"]["message"]

"""Tests of the admin console's pages."""

import html
import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from kueueui.actions.action_request import ACTIONS
from kueueui.verdicts.queries.filters import select_jobs
from kueueui.verdicts.queries.verdicts import VerdictReader
from kueueui.verdicts.scope import ALL_NAMESPACES
from kueueui.web.console import audit
from kueueui.web.url_builders import build_preview_url
from tests.accounts.clients import create_operator_client
from tests.actions.environment import LIST_WORKLOADS
from tests.harness import make_unique_name
from tests.stored import read_recording, store_snapshot

CREATE_CLASS_PATH = "/console/actions/create-priority-class/"


def build_form_data(page):
    """Return the form data that the Apply button submits, except for <select> fields."""
    inputs = re.findall(r'<input[^>]* name="(\w+)"[^>]* value="([^"]*)"', page.text)
    return {name: html.unescape(value) for name, value in inputs} | {"apply": "yes"}


def test_duplicate_form_submission_redirects_to_same_run(env):
    name, client = make_unique_name("low"), env.admin.client
    env.create_job("train", name)
    env.sync_mirror()
    form = build_form_data(client.get(CREATE_CLASS_PATH, {"name": name, "description": "<b>&</b>"}))

    first, second = client.post(CREATE_CLASS_PATH, form), client.post(CREATE_CLASS_PATH, form)

    assert second.url == f"{first.url}#repeated"
    assert [entry["action"] for entry in env.admin.list_audit_entries()] == ["create-priority-class", "touch"]
    for path in (first.url, "/console/", "/console/audit/"):
        assert name in (text := client.get(path).text)
        assert "<b>&" not in text


def test_values_changed_after_preview_are_not_applied(env):
    name, client = make_unique_name("low"), env.admin.client
    env.sync_mirror()

    response = client.post(
        CREATE_CLASS_PATH, build_form_data(client.get(CREATE_CLASS_PATH, {"name": name})) | {"value": "7"}
    )

    assert "with the value 7" in client.get(response.url).text
    assert env.admin.list_audit_entries() == []


def test_unauthorized_user_gets_kubectl_command_only_for_visible_job(env):
    env.create_workload("train")
    env.sync_mirror()
    path = f"/console/actions/deactivate/?namespace={env.namespace}&workload=train"

    member, outsider = env.create_user(LIST_WORKLOADS).client.get(path), env.create_user().client.get(path)

    assert (member.status_code, "kubectl -n" in member.text, 'id="apply"' in member.text) == (403, True, False)
    assert (outsider.status_code, "kubectl -n" in outsider.text) == (404, False)


def test_group_action_is_applied_from_preview_form(env):
    workloads = [env.create_workload(name, spec={"active": False}) for name in ("first", "second")]
    env.sync_mirror()
    path, group = "/console/actions/reactivate/", {"first_cause": "deactivated", "state": "blocked"}

    outcome = env.admin.client.post(path, build_form_data(env.admin.client.get(path, group)) | group, follow=True)

    assert "Reactivate 2 jobs" in outcome.text
    assert all(env.cluster.get(workload)["spec"]["active"] for workload in workloads)


def test_audit_page_paginates_and_filters_with_constant_query_count(env, monkeypatch):
    def count_queries():
        with CaptureQueriesContext(connection) as captured:
            assert env.admin.client.get("/console/audit/").status_code == 200
        return len(captured)

    monkeypatch.setattr(audit, "PAGE_SIZE", 3)
    env.admin.submit_action("deactivate", 404, namespace="team", workload="oldest")
    initial_query_count = count_queries()
    for _ in range(3):
        env.admin.submit_action("reactivate", 404, namespace="team", workload="newer")

    newest = env.admin.client.get("/console/audit/").text
    older = env.admin.client.get("/console/audit/" + re.search(r'href="([^"]*)" rel="next"', newest)[1]).text
    filtered = env.admin.client.get("/console/audit/?action=deactivate").text

    assert [("oldest" in text, "newer" in text) for text in (newest, older, filtered)] == [
        (False, True),
        (True, False),
        (True, False),
    ]
    assert count_queries() == initial_query_count
    assert env.admin.client.get("/console/audit/?run=1").status_code == 400


@pytest.mark.parametrize("recording", ["defaults", "old-release"])
def test_every_recorded_remedy_has_preview_with_kubectl_command(db, settings, recording):
    settings.KUEUEUI_SOURCE, settings.KUEUEUI_ACTIONS = "file", False
    store_snapshot(read_recording(recording))
    causes = [
        cause
        for job in VerdictReader(ALL_NAMESPACES).render_jobs(select_jobs(ALL_NAMESPACES, {}))
        for cause in job.verdict.causes
    ]
    actions = [remedy.action for cause in causes for remedy in cause.remedies if remedy.action and remedy.command]
    client = create_operator_client()

    for path in {build_preview_url(action) for action in actions}:
        assert 'id="kubectl"' in client.get(path).text, path
    assert len({action.name for action in actions}) >= 5
    for name in ACTIONS:
        for query in ("", "?first_cause=", "?first_cause=%00&culprit=a/%00/b", "?namespace=%00&name=x&kind=x"):
            assert client.get(f"/console/actions/{name}/{query}").status_code in (200, 400, 404)
    assert "Faults in the setup" in client.get("/console/").text

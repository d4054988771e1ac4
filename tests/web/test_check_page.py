"""The manifest check page."""

import json
import re
from datetime import UTC, datetime

import pytest

from kueueui.records.check_result import INCOMPLETE_MESSAGE, CheckResult
from kueueui.web.url_builders import build_job_url
from tests import builders
from tests.api.tenants import create_tenant_client
from tests.web.helpers import store_objects


@pytest.mark.parametrize(
    ("namespaces", "expected"),
    [("team vision", "team"), ("default team vision", "default"), ("default team", "team"), ("idle", "idle"), ("", "")],
)
def test_default_namespace_is_one_that_the_user_can_see(db, namespaces, expected):
    store_objects(builders.build_object("Namespace", "vision"), builders.build_local_queue(namespace="vision"))
    response = create_tenant_client(*namespaces.split()).get("/check/")
    assert f'name="namespace" value="{expected}"' in response.text


def post_manifests(*manifests):
    return create_tenant_client("team").post("/check/", {"manifest": json.dumps(manifests)}).text


def list_table_links(page):
    return re.findall(r'<td[^>]*><a [^>]*href="([^"]+)"', page)


def test_jobs_ahead_are_table_rows_and_only_existing_ones_are_links(db):
    store_objects(builders.build_admitted_workload("holder", cpu=8), builders.build_workload("earlier"))
    page = post_manifests(builders.build_job("first"), builders.build_job("second"))
    assert list_table_links(page) == [build_job_url("team", "Workload", "earlier")] * 2
    assert '<td>first <span class="muted">(in this manifest)' in page


def test_jobs_that_a_queue_change_would_stop_are_links(db):
    store_objects(builders.build_admitted_workload("holder", cpu=8))
    page = post_manifests(builders.build_local_queue(stopPolicy="HoldAndDrain"))
    assert list_table_links(page) == [build_job_url("team", "Workload", "holder")]


def test_incomplete_simulation_has_a_banner(db, monkeypatch):
    result = CheckResult(datetime.now(UTC), is_complete=False)
    monkeypatch.setattr("kueueui.web.views.check.check_manifest", lambda *arguments: result)
    store_objects()
    assert INCOMPLETE_MESSAGE in post_manifests(builders.build_local_queue())

import csv
import io
import json
from uuid import uuid4

import pytest

from kueueui.actions.models import AuditEntry, Run
from tests.accounts.clients import create_operator_client
from tests.api.tenants import create_tenant_client, iter_results, list_result_names
from tests.builders import NOW


@pytest.fixture(autouse=True)
def create_audit_entries(db):
    run = Run.objects.create(id=uuid4(), at=NOW)
    for namespace, name, result in [
        ("team", "=first", "refused"),
        ("rival", "second", "done"),
        ("team", "third", "done"),
    ]:
        target = {"namespace": namespace, "tenant": f"Namespace.None.{namespace}", "name": name}
        AuditEntry.objects.create(run=run, at=NOW, action="reactivate", result=result, parameters='{"a":1}', **target)


def test_audit_list_is_paginated_newest_first_filtered_and_scoped():
    assert list_result_names(create_operator_client(), "/api/v1/audit?page_size=1") == ["third", "second", "=first"]
    assert list_result_names(create_operator_client(), "/api/v1/audit?result=done&namespace=team") == ["third"]
    assert list_result_names(create_tenant_client("rival"), "/api/v1/audit") == ["second"]


def test_audit_export_matches_audit_list():
    client = create_tenant_client("team")
    lines = client.get("/api/v1/audit/export?format=ndjson").getvalue().splitlines()
    assert [json.loads(line) for line in reversed(lines)] == list(iter_results(client, "/api/v1/audit"))
    rows = csv.DictReader(io.StringIO(client.get("/api/v1/audit/export").getvalue().decode("utf-8-sig")))
    assert [(row["name"], row["parameters"]) for row in rows] == [("'=first", '{"a":1}'), ("third", '{"a":1}')]

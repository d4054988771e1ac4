"""A page that aggregates over many jobs must not read their wide rows."""

import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from kueueui.sync.replay import replay_history
from tests.accounts.clients import create_operator_client
from tests.api.tenants import build_tenant_snapshot, create_tenant_client

PATHS = [
    *("/", "/jobs/?label=team%3Dvision", "/classes/", "/metrics", "/queues/pool/?at=1s", "/queues/team/batch/?at=1s"),
    *("/api/v1/triage", "/api/v1/local-queues", "/jobs/?cluster_queue=pool", "/jobs/?deleted=include", "/?q=second"),
]


def list_job_scans(sql):
    """List the steps of the query plan that read the job table."""
    with connection.cursor() as cursor:
        cursor.execute(f"{connection.ops.explain_query_prefix()} {sql}")
        return [row[-1] for row in cursor.fetchall() if "verdicts_job" in row[-1]]


@pytest.mark.django_db
def test_aggregates_use_covering_indexes(settings):
    settings.KUEUEUI_SOURCE = "file"
    snapshot = build_tenant_snapshot()
    replay_history([(None, record) for record in snapshot.records], snapshot.coverage, snapshot.now)
    for client in create_operator_client(), create_tenant_client("team"):
        with CaptureQueriesContext(connection) as queries:
            statuses = [client.get(path).status_code for path in PATHS]
        assert set(statuses) <= {200, 403}
        aggregates = [query["sql"] for query in queries if re.search("GROUP BY|ORDER BY CASE", query["sql"])]
        scans = [(scan, sql) for sql in aggregates for scan in list_job_scans(sql)]
        assert len(scans) > len(PATHS)
        # PostgreSQL plans by its statistics, and so scans a small table whatever its indexes.
        if connection.vendor == "sqlite":
            assert [(scan, sql) for scan, sql in scans if "COVERING INDEX" not in scan and "rowid=" not in scan] == []

"""Stored positions on the workers, as they are joined with a manager's verdicts."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from kueueui.verdicts.store.worker_progress import WorkerProgressWriter, compute_copy_id
from tests.accounts.clients import create_operator_client
from tests.builders import build_admitted_workload
from tests.multikueue.builders import (
    WORKLOAD_NAME,
    build_copy,
    build_manager,
    build_manager_snapshot,
    build_offered_job,
)
from tests.stored import store_snapshot


@pytest.fixture
def operator(db):
    worker_objects = [build_admitted_workload("holder", cpu=8), build_copy()]
    manager_objects = [*build_manager("east", "west"), *build_offered_job("east", "west")]
    store_snapshot(build_manager_snapshot(*manager_objects, east=worker_objects, west=worker_objects))
    copy_id = compute_copy_id("team", WORKLOAD_NAME)
    for worker, ids in {"east": [copy_id], "west": [0, 0, copy_id]}.items():
        WorkerProgressWriter(worker, guard=lambda: None).write_orders({"pool": ids})
    return create_operator_client()


def count_worker_queries(queries):
    return sum("'worker/" in query["sql"] for query in queries)


def test_job_list_loads_the_positions_on_all_workers_with_one_query(operator):
    with CaptureQueriesContext(connection) as queries:
        [job] = operator.get("/api/v1/jobs").json()["results"]
    assert {worker["cluster"]: worker["position"] for worker in job["workers"]} == {"east": 1, "west": 3}
    assert count_worker_queries(queries) == 1


def test_triage_page_loads_no_worker_documents(operator):
    with CaptureQueriesContext(connection) as queries:
        assert "1 job in team" in operator.get("/").text
    assert count_worker_queries(queries) == 0

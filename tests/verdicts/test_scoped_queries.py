"""Tests that the functions of `verdicts.queries` require a scope and return only that scope's data."""

import importlib
import inspect
import pkgutil

import pytest

from kueueui.verdicts import queries
from kueueui.verdicts.alternatives import list_start_alternatives
from kueueui.verdicts.queries.estimates import count_competing_jobs
from kueueui.verdicts.queries.jobs import decode_diagnosis, load_job_rows, select_job_rows
from kueueui.verdicts.queries.queue_members import list_pending_positions, list_queue_heads, load_redacted_jobs
from kueueui.verdicts.queries.timeline import select_timeline_entries
from kueueui.verdicts.queries.verdicts import load_visible_catalog
from kueueui.verdicts.scope import ALL_NAMESPACES, Scope
from tests.api.tenants import build_tenant_snapshot
from tests.builders import build_cluster_queue
from tests.stored import store_snapshot

TEAM_SCOPE = Scope({"team": "Namespace.None.team"})
FUNCTIONS_WITHOUT_SCOPE = {
    # These run no query.
    *("build_cause_filters", "build_conditions", "build_idle_rows", "build_queue_lookup"),
    "is_in_cohort",
    "sort_jobs",
    "parse_job_reference",
    *("get_sort_keys", "is_manager", "list_flavor_usage", "parse_bounds", "parse_keys", "sort_timeline"),
    "summarize_waits",
    # These read no tenant data.
    "get_default_range",
    "get_progress",
    "find_flavor",
    "have_all_workers_reported",
    # The scope comes from a VerdictReader or JobQuerySet argument.
    *("build_groups", "build_sweep_report", "count_job_groups", "load_job_groups"),
}


@pytest.fixture
def row_ids(db):
    """The row ids, by job name, of two tenants that share a StrictFIFO ClusterQueue."""
    store_snapshot(build_tenant_snapshot(build_cluster_queue(queueingStrategy="StrictFIFO")))
    return dict(select_job_rows(ALL_NAMESPACES).values_list("name", "id"))


def test_every_query_function_has_a_required_scope_parameter():
    unscoped_names = set()
    for module_info in pkgutil.iter_modules(queries.__path__, f"{queries.__name__}."):
        module = importlib.import_module(module_info.name)
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and not name.startswith("_"):
                parameter = inspect.signature(function).parameters.get("scope")
                if parameter is None or parameter.default is not parameter.empty:
                    unscoped_names.add(name)
    assert unscoped_names == FUNCTIONS_WITHOUT_SCOPE


def test_rows_timelines_and_catalog_are_restricted_to_scope(row_ids):
    assert {row.namespace for row in select_job_rows(TEAM_SCOPE)} == {"team"}
    assert {entry.job.namespace for entry in select_timeline_entries(TEAM_SCOPE)} == {"team"}
    assert {queue.namespace for queue in load_visible_catalog(TEAM_SCOPE).local_queues} == {"team"}


def test_load_job_rows_keeps_order_and_omits_other_tenants(row_ids):
    requested_ids = [row_ids["typo"], row_ids["rival-first"], 10**6, row_ids["mine"]]
    assert [row.id for row in load_job_rows(TEAM_SCOPE, requested_ids)] == [row_ids["typo"], row_ids["mine"]]


def test_pending_job_of_another_tenant_has_requests_but_no_name(row_ids):
    pending_ids = [row_id for _, row_id in list_pending_positions(TEAM_SCOPE, "pool")]
    jobs = load_redacted_jobs(TEAM_SCOPE, pending_ids)
    head, second = (jobs[row_id] for row_id in pending_ids)
    assert (head.ref, dict(head.requests)["cpu"], second.ref.name) == (None, 5000, "second")
    successor_scope = Scope({"team": "uid-of-a-later-namespace"})
    assert [job.ref for job in load_redacted_jobs(successor_scope, pending_ids).values()] == [None, None]
    assert list_pending_positions(TEAM_SCOPE, "pool", "batch") == [(2, row_ids["second"])]
    assert list_pending_positions(TEAM_SCOPE, "pool", "rival-queue") == []


def test_queries_about_a_job_outside_the_scope_return_nothing(row_ids):
    diagnosis = decode_diagnosis(select_job_rows(ALL_NAMESPACES).get(name="rival-first"))
    assert list_queue_heads(ALL_NAMESPACES, "pool") == {("rival", "rival-first")}
    assert list_queue_heads(TEAM_SCOPE, "pool") == set()
    assert count_competing_jobs(ALL_NAMESPACES, diagnosis) > 0
    assert count_competing_jobs(TEAM_SCOPE, diagnosis) == 0
    assert list_start_alternatives(TEAM_SCOPE, diagnosis) == ()

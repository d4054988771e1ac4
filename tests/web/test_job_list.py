"""The job list page."""

import json
import re

import pytest

from kueueui.verdicts.queries import filters
from kueueui.verdicts.queries.filters import SORTS, select_jobs, sort_jobs
from kueueui.verdicts.scope import ALL_NAMESPACES
from kueueui.web.views import job_list
from tests import builders
from tests.accounts.clients import create_scoped_client
from tests.web.helpers import (
    OTHER_TENANT_OBJECTS,
    build_job_with_missing_class,
    get_linked_job_names,
    get_links,
    get_page_text,
    store_objects,
)


@pytest.fixture
def stored_jobs(db):
    waiting = (
        builders.build_workload(
            f"w{index}", builders.build_pod_set(cpu=1 + index % 3), priority=index % 2, age=60 * index
        )
        for index in range(7)
    )
    store_objects(
        *OTHER_TENANT_OBJECTS,
        builders.build_admitted_workload("full", cpu=8),
        *waiting,
        build_job_with_missing_class("low"),
        build_job_with_missing_class("hidden", namespace="secret-team"),
    )


def test_pages_list_every_job_once_in_sort_order(admin, stored_jobs, monkeypatch):
    monkeypatch.setattr(job_list, "PAGE_SIZE", 3)
    for sort in (*SORTS, "-state", "-gpus"):
        listed_names = [
            name
            for number in (1, 2, 3, 4)
            for name in get_linked_job_names(admin.get(f"/jobs/?sort={sort}&page={number}"))
        ]
        assert listed_names == [job.name for job in sort_jobs(select_jobs(ALL_NAMESPACES, {}), sort)]
    assert "10–10 of 10 jobs" in get_page_text(admin.get("/jobs/?page=999"))  # noqa: RUF001


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("state=blocked", "hidden low"),
        ("state=blocked&state=running&namespace=team", "full low"),
        ("kind=Job&namespace=&cause=", "hidden low"),
        ("cause=quota-in-use&older_than=5m&newer_than=1w&state=waiting", "w5 w6"),
        ("label=app%3Dlow", "low"),
        ("priority_class=low&q=hid", "hidden"),
    ],
)
def test_filters_select_matching_jobs_and_show_their_count(admin, stored_jobs, query, expected):
    response = admin.get(f"/jobs/?{query}")
    assert sorted(get_linked_job_names(response)) == expected.split()
    assert f"of {len(expected.split())} job" in get_page_text(response)


def test_text_search_has_the_same_result_with_and_without_prefetched_ids(admin, submitter, stored_jobs, monkeypatch):
    for max_id_count in (0, 1, 2, 100):
        monkeypatch.setattr(filters, "_MAX_PREFETCHED_IDS", max_id_count)
        assert get_linked_job_names(admin.get("/jobs/?label=app&sort=name")) == ["hidden", "low"]
        assert get_linked_job_names(submitter.get("/jobs/?label=app")) == ["low"]
        assert get_linked_job_names(admin.get("/jobs/?q=l&state=running&group=sweep")) == ["full"]


def test_pages_of_several_states_list_only_those_states(admin, stored_jobs, monkeypatch):
    monkeypatch.setattr(job_list, "PAGE_SIZE", 2)
    jobs = select_jobs(ALL_NAMESPACES, {"state": ["running,blocked"]})
    for sort in ("state", "-state"):
        pages = [admin.get(f"/jobs/?state=running,blocked&sort={sort}&page={number}") for number in (1, 2)]
        expected = [job.name for job in sort_jobs(jobs, sort)]
        assert list(map(get_linked_job_names, pages)) == [expected[:2], expected[2:]]


def test_kind_filter_narrows_the_state_counts_but_not_the_kind_options(admin, stored_jobs):
    context = admin.get("/jobs/?kind=job&state=waiting").context
    assert context["kinds"] == {"job", "workload"}
    assert [job_count for _, job_count, _, _ in context["tabs"]] == [2, 2, 0, 0, 0]


def test_links_preserve_filters_and_export_matches_list(admin, stored_jobs):
    response = admin.get("/jobs/?namespace=team&state=blocked&sort=name&page=1")
    assert "/jobs/?namespace=team&state=waiting&sort=name" in get_links(response)
    assert "/jobs/?namespace=team&state=blocked&sort=-name" in get_links(response)
    export = admin.get(next(link for link in get_links(response) if "format=ndjson" in link))
    assert b"".join(export.streaming_content).count(b"\n") == len(get_linked_job_names(response)) == 1


@pytest.mark.parametrize("query", ["", "sort=name", "sort=-created", "sort=cause&state=blocked,waiting"])
def test_export_has_the_order_of_the_list(admin, stored_jobs, query):
    response = admin.get(f"/jobs/?{query}")
    export = admin.get(next(link for link in get_links(response) if "format=ndjson" in link))
    exported_names = [json.loads(line)["name"] for line in export.getvalue().splitlines()]
    assert exported_names == get_linked_job_names(response)


def test_queue_and_cause_sorts_follow_the_displayed_text(admin):
    store_objects(
        builders.build_cluster_queue("z-pool"),
        builders.build_local_queue("alpha", "z-pool"),
        builders.build_local_queue("held", stopPolicy="Hold"),
        builders.build_admitted_workload("running", cpu=8),
        builders.build_workload("in-alpha", builders.build_pod_set(cpu=99), queue="alpha"),
        builders.build_workload("in-held", queue="held"),
        builders.build_workload("in-missing", queue="missing"),
        builders.build_workload("waiting"),
        build_job_with_missing_class("low"),
    )
    queues = re.findall(r'</td><td class="wide-only">([a-z]+)<small>', admin.get("/jobs/?sort=queue").text)
    assert queues == ["alpha", *["batch"] * 3, "held", "missing"]
    *titles, last_title = re.findall(r"</span></td><td>([^<]*)<small>", admin.get("/jobs/?sort=cause").text)
    assert (titles, len(set(titles)), last_title) == (sorted(titles, key=str.casefold), 5, "")


def test_unknown_parameter_is_ignored_and_not_propagated(admin, stored_jobs):
    response = admin.get("/jobs/?state=blocked&utm_source=chat")
    assert sorted(get_linked_job_names(response)) == ["hidden", "low"]
    assert "Ignored, as no filter has that name: utm_source" in get_page_text(response)
    assert not [link for link in get_links(response) if "utm_source" in link]


@pytest.mark.parametrize(
    "path", ["jobs?namespace=", "export?namespace=team&namespace=", "events?state=,", "local-queues?namespace=%20"]
)
def test_rest_rejects_blank_filter(admin, path):
    response = admin.get(f"/api/v1/{path}")
    assert response.status_code == 400
    assert "is blank" in response.text


def test_counts_and_suggestions_are_limited_to_scope(submitter, stored_jobs):
    response = submitter.get("/jobs/")
    assert "All 9 Blocked 1 Waiting 7 Running 1" in get_page_text(response)
    assert "secret" not in response.text


@pytest.mark.parametrize("query", ["state=stuck", "sort=size", "older_than=soon", "q=a%00b", "label=a b"])
def test_invalid_filter_returns_400_and_no_jobs(admin, stored_jobs, query):
    response = admin.get(f"/jobs/?{query}")
    assert "That filter is not valid" in get_page_text(response, 400)
    assert not get_linked_job_names(response)


def test_empty_list_shows_guidance(admin):
    assert "Submit one with the label" in get_page_text(admin.get("/jobs/"))
    assert "Loosen a filter" in get_page_text(admin.get("/jobs/?q=nothing"))
    for path in ("/", "/jobs/"):
        assert "Ask an admin for a RoleBinding" in get_page_text(create_scoped_client({}).get(path))

"""The cohort tree page and the queue detail pages."""

import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils.html import strip_tags

from kueueui.records.snapshot import Changes
from kueueui.verdicts.queries.history import RANGES
from kueueui.verdicts.store.history_sampler import record_samples
from kueueui.web import cohort_tree
from kueueui.web.views.queues import MEMBER_PAGE_SIZE
from tests.accounts.clients import create_operator_client
from tests.api.tenants import build_tenant_snapshot, create_tenant_client
from tests.builders import (
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_local_queue,
    build_object,
    build_pod_set,
    build_records,
    build_resource_group,
    build_workload,
)
from tests.stored import read_recording, store_snapshot

pytestmark = pytest.mark.django_db
QUEUE_PATHS = ["/queues/", "/queues/pool/", "/queues/team/batch/"]


@pytest.fixture(autouse=True)
def _frozen_clock(time_machine):
    time_machine.move_to(NOW, tick=False)


def get_section_text(response, section_id):
    assert response.status_code == 200
    markup = re.search(rf'id="{section_id}">(.*?)</section>', response.text, re.DOTALL)[1]
    return " ".join(strip_tags(markup.replace("<", " <")).split())


def get_tree_row_names(response):
    return re.findall(r'<li id="(?:cohort|queue)-([^"]+)"', response.text)


def test_tree_shows_usage_borrowing_and_lending():
    store_snapshot(build_tenant_snapshot())
    tree = get_section_text(create_operator_client().get("/queues/"), "cohorts")
    assert re.search(r"research cohort .* CPU 11 / 14 lender-pool No jobs", tree)
    assert re.search(
        r"CPU 0 / 6 lends 3 CPU pool 2 blocked 2 waiting 2 running standard CPU 11 / 8 borrows 3 CPU", tree
    )


def test_large_amounts_are_rounded_and_keep_units():
    quota = build_resource_group(standard={"cpu": "1234567m", "memory": "110.47Ti", "hugepages-2Mi": "8Gi"})
    store_snapshot(
        build_tenant_snapshot(
            build_cluster_queue("pool", quota), build_admitted_workload("mine", cpu="250m", memory="512Gi")
        )
    )
    table = get_section_text(create_operator_client().get("/queues/pool/"), "quota")
    assert all(text in table for text in (" 7.25 / 1,234.6 ", " 0.5 / 110.5 TiB ", " 0 / 8 GiB "))


def test_charts_report_no_data_before_first_sample():
    store_snapshot(build_tenant_snapshot())
    assert "Pending jobs, by cause Nothing was recorded" in get_section_text(
        create_operator_client().get("/queues/pool/"), "history"
    )


def test_queue_lists_pending_jobs_in_order_and_holders_by_size():
    store_snapshot(build_tenant_snapshot())
    page = create_operator_client().get("/queues/pool/")
    assert re.search(
        r"1 rival-first rival · 5 CPU Quota in use .* 2 second team · 3 CPU", get_section_text(page, "line")
    )
    assert re.search(r"rival-holder rival · 7 CPU Running .* mine team · 4 CPU", get_section_text(page, "holders"))
    local_queue_text = get_section_text(create_operator_client().get("/queues/team/batch/"), "line")
    assert "2 second 3 CPU" in local_queue_text and "rival" not in local_queue_text


def test_other_tenants_job_exposes_only_its_requests():
    store_snapshot(build_tenant_snapshot())
    page = create_tenant_client("team").get("/queues/pool/")
    assert "1 A job in another namespace 5 CPU 2 second" in get_section_text(page, "line")
    assert "A job in another namespace 7 CPU mine" in get_section_text(page, "holders")


@pytest.mark.parametrize("path", QUEUE_PATHS)
def test_queue_pages_do_not_name_other_tenants(path):
    blocked_head = build_workload(
        "rival-huge", build_pod_set(cpu=99), queue="rival-queue", namespace="rival", priority=50
    )
    store_snapshot(
        build_tenant_snapshot(blocked_head, build_cluster_queue(queueingStrategy="StrictFIFO", cohortName="research"))
    )
    record_samples(NOW)
    page = create_tenant_client("team").get(path).text
    assert "Head blocked" in page and "rival" not in page and "lender" not in page


def test_queues_outside_scope_return_404_and_are_not_searchable():
    store_snapshot(build_tenant_snapshot(build_cluster_queue("secret", cohortName="elsewhere")))
    client = create_tenant_client("team")
    for path in ("lender-pool/", "rival/rival-queue/", "nothing/", "team/nothing/", "a%00/", "?cohort=elsewhere"):
        assert client.get(f"/queues/{path}").status_code == 404
    assert get_tree_row_names(client.get("/queues/?q=rival")) == []
    assert get_tree_row_names(create_operator_client().get("/queues/?q=rival")) == ["research", "pool"]
    assert "None of your namespaces" in create_tenant_client().get("/queues/").text


def test_pending_jobs_are_paginated():
    store_snapshot(
        build_tenant_snapshot(
            *(
                build_workload(f"late-{index}", build_pod_set(cpu=3), age=100 - index)
                for index in range(MEMBER_PAGE_SIZE)
            )
        )
    )
    client = create_operator_client()
    assert 'href="?range=day&amp;line=2#line"' in client.get("/queues/pool/?range=day").text
    second_page = get_section_text(client.get("/queues/pool/?line=2"), "line")
    assert f"{MEMBER_PAGE_SIZE + 2} late-{MEMBER_PAGE_SIZE - 1} " in second_page and "rival-first" not in second_page
    assert client.get("/queues/pool/?line=x&holders=-1&range=year&flavor=%00").status_code == 200


def test_tree_of_500_queues_is_collapsed_and_every_queue_is_reachable():
    cohorts = [
        build_object("Cohort", f"unit-{index}", spec={"parentName": f"division-{index % 5}"}) for index in range(50)
    ]
    cohorts += [build_object("Cohort", f"division-{index}", spec={"parentName": "research"}) for index in range(5)]
    queues = [build_cluster_queue(f"queue-{index}", cohortName=f"unit-{index % 50}") for index in range(500)]
    store_snapshot(
        build_tenant_snapshot(*cohorts, *queues, build_cluster_queue("queue-7", cohortName="unit-7", stopPolicy="Hold"))
    )
    client = create_operator_client()
    root_page = client.get("/queues/")
    assert len(get_tree_row_names(root_page)) <= cohort_tree.PAGE_SIZE
    assert "unit-7 Open 10 queues 1 needs attention" in get_section_text(root_page, "cohorts")
    assert set(get_tree_row_names(client.get("/queues/?cohort=unit-7"))) == {
        "unit-7",
        *(f"queue-{index}" for index in range(7, 500, 50)),
    }
    assert get_tree_row_names(client.get("/queues/?show=unhealthy")) == ["research", "division-2", "unit-7", "queue-7"]


def test_queues_with_broken_references_have_pages():
    cycle = [build_object("Cohort", name, spec={"parentName": parent}) for name, parent in ("ab", "ba")]
    store_snapshot(
        build_tenant_snapshot(
            *cycle, build_cluster_queue("looped", cohortName="a"), build_local_queue("lost", "nowhere")
        )
    )
    client = create_operator_client()
    tree = client.get("/queues/")
    assert "looped Inactive" in get_section_text(tree, "standalone") and "lost leads to nowhere" in get_section_text(
        tree, "local-queues"
    )
    assert "Cohorts form a cycle" in client.get("/queues/looped/").text
    assert "ClusterQueue missing" in client.get("/queues/team/lost/").text


def test_every_recorded_queue_has_a_page(time_machine):
    snapshot = read_recording("configured")
    time_machine.move_to(snapshot.now)
    engine, client = store_snapshot(snapshot).engine, create_operator_client()
    record_samples(snapshot.now)
    paths = [
        *engine.shared_state.queues,
        *(f"{queue.namespace}/{queue.name}" for queue in engine.build_catalog().local_queues),
    ]
    assert {client.get(f"/queues/{path}/").status_code for path in paths} == {200}


@pytest.mark.parametrize("range_name", RANGES)
def test_every_range_renders_charts(range_name):
    store_snapshot(build_tenant_snapshot())
    record_samples(NOW)
    charts = get_section_text(create_tenant_client("team").get(f"/queues/pool/?range={range_name}"), "history")
    assert "CPU in use 4 CPU on average" in charts and "Others in the ClusterQueue" in charts
    assert "Pending jobs, by cause 2 jobs on average" in charts
    assert "Median 59 min, 90% within 59 min, of 1 start" in charts


@pytest.mark.parametrize(
    "path", [*QUEUE_PATHS, "/check/", "/api/v1/jobs", "/api/v1/events?type=verdict", "/api/v1/queues"]
)
def test_query_count_does_not_grow_with_job_count(path):
    writer = store_snapshot(build_tenant_snapshot())
    clients = [create_operator_client(), create_tenant_client("team")]

    def count_queries(client):
        with CaptureQueriesContext(connection) as queries:
            assert client.get(path).status_code == 200
        return len(queries)

    record_samples(NOW - 30)
    baseline_counts = list(map(count_queries, clients))
    added_objects = [
        workload
        for index in range(40)
        for workload in (
            build_workload(f"w{index}", build_pod_set(cpu=index % 5 + 2)),
            build_admitted_workload(f"h{index}", cpu="10m"),
        )
    ]
    writer.apply(Changes(NOW, changed=build_records(*added_objects, base=False)))
    record_samples(NOW)
    assert all(after <= before for after, before in zip(map(count_queries, clients), baseline_counts, strict=True))

"""What the queue pages report for shared, misconfigured and nearly full queues."""

import re

import pytest

from kueueui.records.snapshot import Changes
from kueueui.verdicts.store.history_sampler import record_samples
from tests import builders
from tests.accounts.clients import create_operator_client
from tests.api.tenants import build_tenant_snapshot, create_tenant_client
from tests.stored import store_snapshot
from tests.web.helpers import get_page_text, store_objects

pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def _frozen_clock(time_machine):
    time_machine.move_to(builders.NOW, tick=False)


def get_admin_text(path):
    return get_page_text(create_operator_client().get(path))


def test_tenant_share_is_not_presented_as_the_whole_queue():
    store_snapshot(build_tenant_snapshot(builders.build_local_queue("idle")))
    client = create_tenant_client("team")
    text = get_page_text(client.get("/queues/team/idle/"))
    assert "No job of this LocalQueue is queued 2 jobs of other LocalQueues wait for the same quota" in text
    assert "Waiting 1 in your namespaces" in get_page_text(client.get("/queues/pool/"))
    assert "1 running in your namespaces" in get_page_text(client.get("/queues/"))
    assert "in your namespaces" not in get_admin_text("/queues/")


def test_filtered_tree_keeps_the_job_counts_of_the_whole_cohort():
    store_snapshot(build_tenant_snapshot())
    assert "research cohort 2 blocked 2 waiting 2 running" in get_admin_text("/queues/?q=lender&show=sharing")


@pytest.mark.parametrize(
    ("query", "is_listed"),
    [("q=lost", True), ("q=nowhere", True), ("show=unhealthy", True), ("q=batch", False), ("show=sharing", False)],
)
def test_tree_filters_apply_to_local_queue_without_cluster_queue(query, is_listed):
    store_objects(builders.build_local_queue("lost", "nowhere"))
    for client in (create_operator_client(), create_tenant_client("team")):
        text = get_page_text(client.get(f"/queues/?{query}"))
        assert ("lost leads to nowhere" in text) == is_listed
        assert not is_listed or ("Need attention 1" in text and "No queue matches" not in text)


@pytest.mark.parametrize("query", ["", "cohort=spare", "cohort=root", "q=spare"])
def test_cohort_without_cluster_queue_is_listed(query):
    spec = {"parentName": "root", "resourceGroups": [builders.build_resource_group(standard={"cpu": 5})]}
    store_objects(builders.build_object("Cohort", "spare", spec=spec))
    assert "spare cohort No jobs standard CPU 0 / 5" in get_admin_text(f"/queues/?{query}")
    assert "spare cohort" not in get_page_text(create_tenant_client("team").get("/queues/"))


def test_usage_of_removed_flavor_has_a_meter():
    store_objects(
        builders.build_cluster_queue(cohortName="all"), builders.build_admitted_workload("old", flavor="retired", cpu=3)
    )
    assert "CPU retired 3 / 0" in get_admin_text("/queues/pool/")
    assert get_admin_text("/queues/").count("retired CPU 3 / 0") == 2


def test_recreated_local_queue_has_no_history_of_the_previous_cluster_queue():
    writer = store_objects(builders.build_cluster_queue("other"), builders.build_admitted_workload("old", cpu=3))
    record_samples(builders.NOW - 30)
    writer.apply(
        Changes(builders.NOW, changed=builders.build_records(builders.build_local_queue("batch", "other"), base=False))
    )
    record_samples(builders.NOW)
    assert "CPU in use None was used" in get_admin_text("/queues/team/batch/")


def test_mistyped_cluster_queue_suggests_the_close_match():
    store_objects(builders.build_cluster_queue("research"), builders.build_local_queue("lost", "reserach"))
    text = get_admin_text("/queues/team/lost/")
    assert 'Was "research" meant?' in text
    assert "Create the ClusterQueue" not in text


@pytest.mark.parametrize(("used", "expected"), [("127600m", "127.6"), ("127990m", "127.99"), ("12500m", "12.5")])
def test_meter_and_tooltip_keep_fractions(used, expected):
    queue = builders.build_cluster_queue("pool", builders.build_resource_group(standard={"cpu": 128}))
    store_objects(queue, builders.build_admitted_workload("big", cpu=used))
    record_samples(builders.NOW)
    text = get_admin_text("/queues/pool/")
    assert f" {expected} / 128 " in text
    assert f"In use: {expected} CPU" in text


def test_quota_row_has_one_unit_and_resource_names_keep_their_case():
    group = builders.build_resource_group(standard={"memory": ("2Ti", "3T", "512Gi"), "nvidia.com/mig-1g.10gb": 7})
    store_objects(
        builders.build_cluster_queue("pool", group, cohortName="all"),
        builders.build_admitted_workload("a", memory="1Gi"),
    )
    text = get_admin_text("/queues/pool/")
    assert "Memory standard 0.001 / 2 TiB" in text
    assert set(re.findall(r"\b[GT]i?B\b", text.partition("History")[0])) == {"TiB"}
    assert "nvidia.com/mig-1g.10gb standard 0 / 7" in text

"""Which workers and queues the clusters page and its endpoints name."""

import re

import pytest

from kueueui.web.views.clusters import MAX_QUEUES
from tests.accounts.clients import create_operator_client, create_scoped_client
from tests.builders import build_cluster_queue, build_local_queue, build_resource_group
from tests.multikueue.builders import CHECKS, build_manager, build_manager_snapshot, build_worker_cluster
from tests.stored import store_snapshot
from tests.web.helpers import TEAM_TENANTS, store_objects


@pytest.mark.parametrize("path", ["/clusters/", "/api/v1/clusters"])
def test_tenant_sees_only_the_workers_of_their_queues(db, path):
    store_objects(*build_manager("east", disconnected=["west"]), build_worker_cluster("secret-lab"))
    text = create_scoped_client(TEAM_TENANTS).get(path).text
    assert "east" in text and "west" in text and "secret-lab" not in text
    assert "secret-lab" in create_operator_client().get(path).text


def test_long_quota_table_starts_with_the_queues_that_have_too_little(db):
    names = [f"pool-{index:03}" for index in range(MAX_QUEUES + 5)]
    local_queues = [build_local_queue(name, name) for name in names]
    manager_queues = [build_cluster_queue(name, admissionChecksStrategy=CHECKS) for name in names]
    larger_queue = build_cluster_queue(names[-1], build_resource_group(standard={"cpu": 99}))
    east = [*local_queues, *map(build_cluster_queue, names[:-1]), larger_queue]
    store_snapshot(build_manager_snapshot(*build_manager("east"), *local_queues, *manager_queues, east=east))
    client = create_operator_client()
    page = client.get("/clusters/").text
    listed_names = re.findall(r'<tr id="quota-(.+?)"', page)
    assert (len(listed_names), listed_names[0]) == (MAX_QUEUES, names[-1])
    [path] = re.findall(r'href="([^"]+)">See all as JSON', page)
    assert {item["cluster_queue"] for item in client.get(path).json()["results"]} == {"pool", *names}

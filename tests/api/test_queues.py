import pytest

from kueueui.verdicts.store.history_sampler import record_samples
from tests.accounts.clients import create_operator_client
from tests.api.tenants import build_tenant_snapshot, create_tenant_client, iter_results, list_result_names
from tests.builders import (
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_local_queue,
    build_object,
    build_pod_set,
    build_resource_group,
    build_workload,
)
from tests.stored import store_snapshot

pytestmark = pytest.mark.django_db


def get_quota_fields(report, *fields):
    (quota,) = report["quota"]
    return tuple(quota[field] for field in fields)


def test_queue_reports_include_borrowed_and_lent_quota(operator):
    queues = {report["name"]: report for report in iter_results(operator, "/api/v1/queues")}
    fields = "nominal", "used", "borrowed", "lent", "lendable", "available", "maximum"
    assert get_quota_fields(queues["pool"], *fields) == (8, 11, 3, 0, 0, 1, 12)
    assert get_quota_fields(queues["lender-pool"], *fields) == (6, 0, 0, 3, 1, 3, 14)
    assert queues["pool"]["jobs"] == {"blocked": 2, "waiting": 2, "running": 2}
    assert operator.get("/api/v1/queues/pool").json() == queues["pool"]


def test_cohort_borrows_from_parent_when_lending_limit_is_reached():
    parent = build_object("Cohort", "company", spec={"resourceGroups": [build_resource_group(standard={"cpu": 20})]})
    store_snapshot(
        build_tenant_snapshot(
            parent,
            build_object("Cohort", "research", spec={"parentName": "company"}),
            build_admitted_workload("more", cpu=2),
        )
    )
    cohorts = {
        report["name"]: get_quota_fields(report, "nominal", "used", "borrowed")
        for report in iter_results(create_operator_client(), "/api/v1/cohorts")
    }
    assert cohorts == {"company": (34, 13, 0), "research": (14, 13, 1)}


def test_tenant_sees_only_queues_reachable_from_its_namespaces(writer):
    client = create_tenant_client("team")
    (queue,) = iter_results(client, "/api/v1/queues")
    assert (queue["name"], queue["jobs"]) == ("pool", {"blocked": 1, "waiting": 1, "running": 1})
    assert list_result_names(client, "/api/v1/local-queues") == ["batch"]
    assert list_result_names(create_tenant_client(), "/api/v1/cohorts") == []
    for path in ("queues/lender-pool", "local-queues/rival/rival-queue"):
        assert {client.get(f"/api/v1/{path}{suffix}").status_code for suffix in ("", "/history")} == {404}


def test_history_has_total_queue_usage_but_only_jobs_in_scope(operator, time_machine):
    time_machine.move_to(NOW, tick=False)
    record_samples(NOW)

    def get_last_step(client, path):
        history = client.get(f"/api/v1/{path}/history?range=hour").json()
        (use,) = history["use"]
        pending = sum(values[-1] for values in history["pending"].values())
        return use["used"][-1], use["used_by_all"][-1], use["nominal"][-1], pending, history["overall_waits"]["started"]

    assert get_last_step(operator, "queues/pool") == (11, 11, 8, 4, 2)
    assert (
        get_last_step(create_tenant_client("team"), "queues/pool")
        == get_last_step(operator, "local-queues/team/batch")
        == (4, 11, 8, 2, 1)
    )


QUEUE_WITH_SELECTOR = build_cluster_queue(namespaceSelector={"matchLabels": {"tier": "gold"}})
QUEUE_WITH_MISSING_FLAVOR = build_cluster_queue("pool", build_resource_group(spot={"cpu": 8}))
QUEUE_WITH_BLOCKED_HEAD = (
    build_cluster_queue(queueingStrategy="StrictFIFO"),
    build_workload("huge", build_pod_set(cpu=99), priority=50),
)


@pytest.mark.parametrize(
    ("objects", "unread", "health", "codes"),
    [
        ([], "", "active", []),
        ([build_local_queue(stopPolicy="Hold")], "", "held", ["local-queue-stopped"]),
        ([build_cluster_queue(stopPolicy="Hold")], "", "held", ["cluster-queue-stopped"]),
        (QUEUE_WITH_BLOCKED_HEAD, "", "jammed", ["behind-queue-head"]),
        ([QUEUE_WITH_MISSING_FLAVOR], "", "inactive", ["flavor-missing"]),
        ([QUEUE_WITH_MISSING_FLAVOR], "ResourceFlavor", "unknown", []),
        ([QUEUE_WITH_SELECTOR], "", "inactive", ["namespace-not-allowed"]),
        ([QUEUE_WITH_SELECTOR], "Namespace", "unknown", []),
        ([build_local_queue(cluster_queue="nowhere")], "", "inactive", ["cluster-queue-missing"]),
        ([], "ClusterQueue", "unknown", []),
    ],
)
def test_local_queue_health_reflects_problems_and_unread_kinds(objects, unread, health, codes):
    store_snapshot(build_tenant_snapshot(*objects, unread={unread: "listing them is forbidden"} if unread else {}))
    report = create_operator_client().get("/api/v1/local-queues/team/batch").json()
    assert (report["health"], [problem["code"] for problem in report["problems"]]) == (health, codes)

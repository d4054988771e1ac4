"""What would start now: over REST, on the pages and from the command line."""

import json

import pytest

from kueueui.cli.main import main
from kueueui.mirror.models import MirrorState
from kueueui.records.capacity import Gang, Offer
from kueueui.simulation.capacity import offers
from kueueui.simulation.capacity.tables import build_offer_row
from kueueui.verdicts.capacity import MAX_QUEUES
from kueueui.web.views import capacity as capacity_views
from tests.accounts.clients import create_operator_client, create_scoped_client
from tests.api.tenants import build_tenant_snapshot, create_tenant_client, iter_results
from tests.builders import (
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_config,
    build_job,
    build_limit_range,
    build_local_queue,
    build_object,
    build_pod,
    build_resource_group,
)
from tests.capacity.clusters import BLOCK, RACK, build_gang, build_gpu_node, build_gpu_pool, build_placed_workload
from tests.stored import store_snapshot
from tests.web.helpers import TEAM_TENANTS, get_page_text, store_objects

pytestmark = pytest.mark.django_db
FRAGMENTED = [
    *build_gpu_pool(),
    *map(build_gpu_node, range(4)),
    *(build_placed_workload(f"holder-{index}", index, 5) for index in range(4)),
]
HIGH_CLASS = build_object("WorkloadPriorityClass", "high", value=100)


@pytest.fixture(autouse=True)
def _frozen_clock(time_machine):
    time_machine.move_to(NOW, tick=False)


def get_report(*objects, query=""):
    store_objects(*objects)
    MirrorState.objects.update(stopped_at=NOW)
    (report,) = create_operator_client().get(f"/api/v1/capacity?local_queue=batch{query}").json()["results"]
    return report


def summarize_offers(report):
    """Return the mode, class name, largest pod and unconstrained gangs of each offer of the only flavor."""
    (flavor,) = report["flavors"]
    return [
        (
            offer["mode"],
            offer["priority_class"] and offer["priority_class"]["name"],
            offer["largest_pod"],
            [(gang["pod_count"], gang["pod_size"]) for gang in offer["gangs"] if not gang["topology_level"]],
        )
        for offer in flavor["offers"]
    ]


def test_fragmented_nodes_limit_the_largest_pod():
    (flavor,) = get_report(*FRAGMENTED)["flavors"]
    (offer,) = flavor["offers"]
    assert (flavor["available"], offer["largest_pod"]) == ({"nvidia.com/gpu": 12}, 3)
    counts = {(gang["pod_size"], gang["topology_level"]): gang["pod_count"] for gang in offer["gangs"]}
    assert counts == {(3, None): 4, (3, BLOCK): 4, (3, RACK): 2, (1, None): 12, (1, BLOCK): 12, (1, RACK): 6}


@pytest.mark.parametrize("is_own_group", [False, True])
@pytest.mark.parametrize(("used_cpu", "expected_note_count"), [(7, 0), (8, 1)])
def test_gpu_offer_has_a_note_while_no_cpu_quota_is_free(is_own_group, used_cpu, expected_note_count):
    groups = [build_resource_group(standard={"gpu": 8, "cpu": 8})]
    if is_own_group:
        groups = [build_resource_group(standard={"gpu": 8}), build_resource_group(general={"cpu": 8})]
    holder = build_admitted_workload("holder", flavor="general" if is_own_group else "standard", cpu=used_cpu)
    report = get_report(build_object("ResourceFlavor", "general"), build_cluster_queue("pool", *groups), holder)
    note = 'No CPU quota is free for the flavor "standard", so its offers hold only for pods that request none.'
    assert report["notes"] == [note] * expected_note_count


def test_exceeded_budget_gives_a_note_and_the_offers_of_the_queue_alone(monkeypatch):
    monkeypatch.setattr("kueueui.simulation.capacity.trial_scheduler._MAX_FAILURES", 0)
    report = get_report(*FRAGMENTED)
    assert summarize_offers(report) == [("own-quota", None, 3, [(4, 3), (12, 1)])]
    assert "too large to simulate in full" in report["notes"][0]


def test_nodes_limit_a_flavor_without_topology_and_victims_free_them():
    job = build_job("holder", suspend=False)
    child_job = build_job("child", queue=None, suspend=False, owner=job)
    running = {"phase": "Running"}
    report = get_report(
        HIGH_CLASS,
        *build_gpu_pool(16, has_topology=False, preemption={"withinClusterQueue": "LowerPriority"}),
        *map(build_gpu_node, range(2)),
        build_gpu_node(2, spec={"unschedulable": True}),
        job,
        child_job,
        build_admitted_workload("holder", gpu=10, meta={"owner": job}),
        *(build_pod(f"pod-{index}", child_job, {"nodeName": f"n{index}"}, running, gpu=5) for index in range(2)),
    )
    assert summarize_offers(report) == [
        ("own-quota", None, 3, [(2, 3), (6, 1)]),
        ("preempting", "high", 8, [(2, 8)]),
    ]


def test_flavor_without_nodes_is_offered_by_quota_alone():
    report = get_report(*build_gpu_pool(12, has_topology=False), query="&pod_size=4")
    assert summarize_offers(report) == [("own-quota", None, 12, [(3, 4)])]
    assert not report["flavors"][0]["checks_nodes"]


def test_only_a_higher_priority_passes_a_strict_fifo_head():
    report = get_report(
        HIGH_CLASS,
        *build_gpu_pool(8, has_topology=False, queueingStrategy="StrictFIFO"),
        build_admitted_workload("holder", gpu=6),
        build_gang("head", 1, 4),
    )
    assert summarize_offers(report) == [("own-quota", None, 0, []), ("own-quota", "high", 2, [(1, 2), (2, 1)])]


def test_preempting_gangs_need_a_pod_size_in_a_large_cohort(monkeypatch):
    monkeypatch.setattr(offers, "MAX_HOLDERS_FOR_DEFAULT_GANGS", 3)
    objects = [*FRAGMENTED, HIGH_CLASS, *build_gpu_pool(preemption={"withinClusterQueue": "LowerPriority"})]
    report = get_report(*objects)
    assert summarize_offers(report)[-1] == ("preempting", "high", 8, [])
    assert "Give a pod size" in report["notes"][0]
    assert summarize_offers(get_report(*objects, query="&pod_size=8"))[-1] == ("preempting", "high", 8, [(4, 8)])


def test_limit_range_limits_the_pod_but_not_the_gang():
    assert summarize_offers(get_report(build_limit_range(max={"cpu": 3}))) == [("own-quota", None, 3, [(2, 3), (8, 1)])]


def test_transformed_resource_is_offered_under_the_name_that_jobs_request():
    transformation = {"input": "nvidia.com/gpu", "strategy": "Replace", "outputs": {"example.com/credits": 10}}
    report = get_report(
        build_config(resources={"transformations": [transformation]}),
        build_cluster_queue("pool", build_resource_group(standard={"example.com/credits": 45})),
    )
    assert report["flavors"][0]["resource"] == "nvidia.com/gpu"
    assert summarize_offers(report) == [("own-quota", None, 4, [(1, 4), (4, 1)])]


def test_stopped_queue_has_a_problem_and_no_offer():
    report = get_report(build_cluster_queue(stopPolicy="Hold"))
    assert not report["flavors"]
    assert "on hold" in report["problems"][0]


def test_tenant_gets_only_own_queues_and_no_other_name():
    store_snapshot(build_tenant_snapshot())
    MirrorState.objects.update(stopped_at=NOW)
    client = create_tenant_client("team")
    assert [item["namespace"] for item in iter_results(client, "/api/v1/capacity")] == ["team"]
    assert client.get("/api/v1/capacity?namespace=rival").json()["results"] == []
    for path in ("/api/v1/capacity", "/capacity/", "/capacity/summary/"):
        assert "batch" in (text := client.get(path).text)
        assert "rival" not in text


def test_rest_pages_cover_every_queue_and_reject_bad_input():
    store_objects(*(build_local_queue(f"queue-{index}") for index in range(MAX_QUEUES + 2)))
    client = create_operator_client()
    assert len({item["local_queue"] for item in iter_results(client, "/api/v1/capacity")}) == MAX_QUEUES + 3
    for path in ("/api/v1/capacity?pod_size=-1", "/capacity/?pod_size=many", "/capacity/?namespace=%00"):
        assert client.get(path).status_code == 400
    assert "Choose a namespace" in get_page_text(client.get("/capacity/"))


def test_home_page_defers_the_simulation(monkeypatch):
    store_objects(*FRAGMENTED)
    MirrorState.objects.update(stopped_at=NOW)
    client, expected_text = create_tenant_client("team"), "4 pods of 3 GPUs (4 in one block, 2 in one rack)"
    assert 'hx-get="/capacity/summary/"' in client.get("/").text
    assert expected_text in client.get("/capacity/summary/").text
    monkeypatch.setattr(capacity_views, "MAX_AUTOLOAD_OBJECTS", 3)
    assert expected_text not in client.get("/capacity/summary/").text
    assert expected_text in client.get("/capacity/summary/?asked").text


def test_command_prints_offers_from_a_file(tmp_path, capsys):
    items = [build_object("Namespace", "team"), build_local_queue(), build_config(), *FRAGMENTED]
    items.append(build_pod("finished", status={"phase": "Succeeded"}))
    (path := tmp_path / "cluster.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    assert main(["capacity", "--from", str(path), "--pod-size", "2"]) == 0
    last_line = " ".join(capsys.readouterr().out.splitlines()[-1].split())
    assert last_line == "standard own-quota default 3 GPUs 4 pods of 2 GPUs (4 in one block, 2 in one rack)"
    assert main(["capacity", "absent", "--from", str(path)]) == 2
    assert 'no LocalQueue "absent"' in capsys.readouterr().err


def test_missing_cluster_queue_is_reported_without_naming_a_similar_one():
    store_objects(build_cluster_queue("secret-pool"), build_local_queue("typo", "secret-poll"))
    client = create_scoped_client(TEAM_TENANTS)
    for path in ("/api/v1/capacity", "/capacity/"):
        text = client.get(path).text
        assert "secret-poll" in text and "secret-pool" not in text


@pytest.mark.parametrize(
    ("pod_counts", "expected_text"),
    [
        ((4, 4, 2), "4 pods of 2 GPUs (4 in one block, 2 in one rack)"),
        ((4, 4, 4), "4 pods of 2 GPUs (all in one rack)"),
        ((1, 1, 1), "1 pod of 2 GPUs"),
    ],
)
def test_gang_text_omits_levels_that_do_not_limit_it(pod_counts, expected_text):
    gangs = tuple(Gang(count, 2, level) for count, level in zip(pod_counts, (None, "block", "rack"), strict=True))
    assert build_offer_row(Offer("own-quota", 0, None, 2, gangs), "nvidia.com/gpu").gangs == [expected_text]

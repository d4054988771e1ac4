"""What a waiting job's page shows first, folds, and hides from a tenant."""

import re

from kueueui.actions.events.messages import build_events
from kueueui.web.time_elements import render_future_time
from tests import builders
from tests.web.helpers import OTHER_TENANT_OBJECTS, get_links, get_page_text, store_objects

PAGE_PATH = "/jobs/team/workload/train/"


def get_section(response, section_id):
    return re.search(rf'<section[^>]* id="{section_id}">(.*?)</section>', response.text, re.S)[1]


def test_preemption_targets_are_links_in_a_table(admin):
    store_objects(
        builders.build_cluster_queue(preemption={"withinClusterQueue": "LowerPriority"}),
        *(builders.build_admitted_workload(f"victim-{index}", cpu=2) for index in range(4)),
        builders.build_workload("train", builders.build_pod_set(cpu=8), priority=10),
    )
    response = admin.get(PAGE_PATH)
    assert "Waiting for 8 more CPU. Position 1." in get_page_text(response)
    assert "Kueue should preempt 4 jobs" in get_section(response, "causes")
    rows = re.findall(r'<tr><th scope="row"><a [^>]*href="([^"]*)"', get_section(response, "jobs-that-it-preempts"))
    assert sorted(rows) == [f"/jobs/team/workload/victim-{index}/" for index in range(4)]
    assert set(rows) <= set(get_links(response))


def test_conditions_and_repeated_events_are_folded(admin):
    workload = builders.build_workload(status={"conditions": [builders.build_condition("QuotaReserved", False)]})
    events = (
        builders.build_event(workload, reason, f"{reason}: {age} more needed", age=age + offset)
        for age in (100, 200, 300)
        for offset, reason in enumerate(("Pending", "Requeued"))
    )
    store_objects(workload, *events)
    response = admin.get(PAGE_PATH)
    assert re.search(r'<details id="condition-list">\s*<summary>1 condition<', response.text)
    assert sorted(re.findall(r"Event: (\w+) (\d+) times", get_page_text(response))) == [
        ("Pending", "3"),
        ("Requeued", "3"),
    ]
    assert not re.search(r"Waiting:? Waiting", get_page_text(response))


def test_victim_in_an_event_is_named_only_to_cluster_wide_readers(admin, submitter):
    workload = builders.build_workload()
    message = (
        "Preempted workload secret-team/victim (UID: 1) in ClusterQueue secret-pool; preemptor effective priority: 5"
    )
    store_objects(*OTHER_TENANT_OBJECTS, workload, builders.build_event(workload, "PreemptedWorkload", message))
    for path in (PAGE_PATH, f"/api/v1{PAGE_PATH}timeline", "/api/v1/events"):
        admin_text, tenant_text = admin.get(path).text, submitter.get(path).text
        assert "secret-team/victim in ClusterQueue secret-pool" in admin_text and "another namespace" not in admin_text
        assert "a job in another namespace" in tenant_text and "secret" not in tenant_text


def test_similar_cluster_queue_is_suggested_only_to_cluster_wide_readers(admin, submitter):
    queues = builders.build_cluster_queue("secret-pool"), builders.build_local_queue(cluster_queue="secert-pool")
    writer = store_objects(*queues, builders.build_workload())
    for path in (PAGE_PATH, f"/api/v1{PAGE_PATH[:-1]}", "/", "/queues/team/batch/", "/console/", "/api/v1/findings"):
        assert "secret-pool" in admin.get(path).text, path
        tenant_text = submitter.get(path).text
        assert "secert-pool" in tenant_text and "secret-pool" not in tenant_text, path
    assert "secret-pool" not in submitter.get(f"/api/v1{PAGE_PATH}timeline").text
    [event] = build_events(writer.engine.diagnoses["Workload.team.train"])
    assert "secert-pool" in event["message"] and "secret-pool" not in event["message"]


def test_start_that_is_due_is_not_put_in_the_past():
    texts = [re.sub("<.*?>", "", render_future_time(builders.NOW + offset, builders.NOW)) for offset in (-60, 5, 120)]
    assert texts == ["any moment now", "any moment now", "in 2 min"]

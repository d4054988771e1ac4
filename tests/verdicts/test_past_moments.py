"""A queue's charts for any range, with configuration changes and outages, and its jobs at a past moment."""

import pytest

from kueueui.time_ranges import DAY, HOUR
from kueueui.verdicts.models import ClusterEvent
from kueueui.verdicts.store.history_sampler import record_samples
from tests import builders
from tests.api.tenants import create_tenant_client
from tests.verdicts.lifecycle import START, JobObjects, format_time
from tests.web.helpers import get_links, get_page_text


def build_range_query(start, end):
    return f"from={format_time(START + start)}&to={format_time(START + end)}"


def list_events(client, path="queues/pool"):
    return client.get(f"/api/v1/{path}/history?range=day").json()["events"]


@pytest.fixture
def past_jobs(mirror):
    """Three days ago, "second" waited for ten minutes while "first", of another namespace, held all the quota."""
    record_samples(START, continuous=True)
    first, second = JobObjects("first", START, cpu=16, namespace="rival"), JobObjects("second", START + 300)
    mirror.apply_changes(START + 60, first.admit(START + 60))
    mirror.apply_changes(START + 300, second)
    mirror.apply_changes(START + 900, [*first.finish(START + 900), *second.admit(START + 900)], deleted=first)
    mirror.apply_changes(START + 1200, second.finish(START + 1200), deleted=second)
    mirror.diagnose(START + 3 * DAY)
    record_samples(START + 3 * DAY, continuous=True)


def test_short_range_in_the_past_has_fine_steps(past_jobs, operator):
    url = f"/api/v1/queues/pool/history?{build_range_query(0, 2 * HOUR)}"
    history = operator.get(url).json()
    assert (history["start"], history["step_seconds"], len(history["recorded"])) == (format_time(START), 60, 120)
    [usage] = history["use"]
    assert usage["used"][:21] == [0] + [16] * 14 + [4] * 5 + [0]
    assert set(usage["nominal"]) == {8}
    assert history["pending"]["quota-in-use"][:16] == [0] * 5 + [1] * 10 + [0]
    [usage] = create_tenant_client("team").get(url).json()["use"]
    assert (usage["used"][14:16], usage["used_by_all"][14:16]) == ([0, 4], [16, 4])
    page_text = get_page_text(operator.get(f"/queues/pool/?{build_range_query(0, 2 * HOUR)}"))
    assert "15 Jan 01:00 02:00 03:00" in page_text and "In steps of 1 min" in page_text


def test_moment_lists_holders_and_waiting_jobs(past_jobs, operator):
    query = f"at={format_time(START + 600)}"
    moment = operator.get(f"/api/v1/queues/pool/moment?{query}").json()
    assert (moment["complete"], moment["used"][0]["amount"], moment["holders"][0]["job"]["name"]) == (True, 16, "first")
    assert [(job["job"]["name"], job["cause"]) for job in moment["waiting"]] == [("second", "quota-in-use")]
    assert "/jobs/rival/job/first/?uid=Job.rival.first" in get_links(operator.get(f"/queues/pool/?{query}"))

    handover = operator.get(f"/api/v1/queues/pool/moment?at={format_time(START + 900)}").json()
    assert ([job["job"]["name"] for job in handover["holders"]], handover["waiting"]) == (["second"], [])
    assert not operator.get(f"/api/v1/queues/pool/moment?at={format_time(START - 60)}").json()["complete"]

    tenant = create_tenant_client("team")
    for url in ("/api/v1/queues/pool/moment", "/api/v1/local-queues/team/batch/moment", "/queues/pool/"):
        assert "second" in (text := tenant.get(f"{url}?{query}").text) and "rival" not in text, url
    assert tenant.get(f"/api/v1/queues/pool/moment?{query}").json()["holders"][0]["job"] is None
    assert create_tenant_client("rival").get(f"/api/v1/queues/pool/moment?{query}").json()["waiting"] == []


def test_configuration_changes_are_listed_with_their_fields(mirror, operator):
    record_samples(START)
    quota = builders.build_resource_group(standard={"cpu": (12, 2)})
    selector = {"matchLabels": {"kubernetes.io/metadata.name": "rival"}}
    queue = builders.build_cluster_queue("pool", quota, cohortName="research", namespaceSelector=selector)
    mirror.apply_changes(START + 60, [queue])
    queue["status"] = {"pendingWorkloads": 3}
    mirror.apply_changes(START + 70, [queue, builders.build_flavor("unrelated", nodeLabels={"a": "b"})])
    mirror.apply_changes(START + 80, [builders.build_local_queue(namespace="rival", stopPolicy="Hold")])
    mirror.apply_changes(START + 90, deleted=[builders.build_cluster_queue("lender")])
    mirror.put_objects(
        [builders.build_config(fairSharing={"preemptionStrategies": ["LessThanInitialShare"]})]
    ).restart()
    mirror.diagnose(START + 600)
    events = list_events(operator)
    assert [(event["object"]["kind"], event["type"]) for event in events] == [
        ("ClusterQueue", "changed"),
        ("LocalQueue", "changed"),
        ("ConfigMap", "changed"),
    ]
    assert [tuple(change.values()) for change in events[0]["changes"]] == [
        ("nominalQuota of cpu in standard", "8", "12"),
        ("borrowingLimit of cpu in standard", None, "2"),
        ("namespaceSelector", "all", "kubernetes.io/metadata.name=rival"),
    ]
    assert (events[2]["at"], events[2]["until"]) == (format_time(START + 90), format_time(START + 600))
    assert ClusterEvent.objects.filter(name="lender", type="deleted").exists()
    assert "nominalQuota of cpu in standard: 8 → 12" in get_page_text(page := operator.get("/queues/pool/"))
    assert 'class="marker"' in page.text
    assert "rival" not in str(list_events(create_tenant_client("team")))


def test_kueue_outage_is_recorded_from_its_last_lease_renewal(mirror, operator):
    def build_lease(renewed_at):
        spec = {"renewTime": format_time(renewed_at), "leaseDurationSeconds": 15, "holderIdentity": "kueue"}
        return builders.build_object("Lease", "c1f6bfd2.kueue.x-k8s.io", "kueue-system", spec=spec)

    mirror.apply_changes(START + 10, [build_lease(START + 10)])
    mirror.diagnose(START + 100)
    mirror.restart()
    mirror.diagnose(START + 110)
    assert [(event["type"], event["at"], event["until"]) for event in list_events(operator)] == [
        ("outage", format_time(START + 10), None)
    ]
    mirror.apply_changes(START + 500, [build_lease(START + 500)])
    assert [event["until"] for event in list_events(operator)] == [format_time(START + 500)]
    assert "Kueue was not running" in get_page_text(operator.get("/queues/pool/"))


def test_queue_history_obeys_a_retention_above_30_days(past_jobs, mirror, operator, settings):
    settings.KUEUEUI_RETENTION_DAYS = 90
    mirror.diagnose(START + 60 * DAY)
    record_samples(START + 60 * DAY, continuous=True)
    history = operator.get(f"/api/v1/queues/pool/history?{build_range_query(0, 59 * DAY)}").json()
    assert history["use"][0]["nominal"][0] == 8


def test_invalid_time_is_reported(operator):
    for query in ("history?from=noon", "history?from=2999-01", "moment?at=noon"):
        assert operator.get(f"/api/v1/queues/pool/{query}").status_code == 400
    assert '"at" must be a time' in get_page_text(operator.get("/queues/pool/?at=noon"))

"""A list that is cut says how many items are left."""

from tests import builders
from tests.web.helpers import get_page_text, store_objects


def test_console_counts_the_cron_jobs_that_it_does_not_list(admin):
    labels = {builders.KUEUE_PREFIX + "queue-name": "batch", builders.KUEUE_PREFIX + "priority-class": "low"}
    template = {"metadata": {"labels": labels}, "spec": {"template": builders.build_pod_set()["template"]}}
    store_objects(*(builders.build_object("CronJob", name, "team", spec={"jobTemplate": template}) for name in "abcde"))
    assert "CronJob c 2 more" in get_page_text(admin.get("/console/"))


def test_verdict_counts_the_ruled_out_flavors_that_it_does_not_list(admin):
    names = [f"spot-{index}" for index in range(7)]
    store_objects(
        *(builders.build_flavor(name, nodeTaints=[{"key": "spot", "effect": "NoSchedule"}]) for name in names),
        builders.build_cluster_queue("pool", builders.build_resource_group(**{name: {"cpu": 8} for name in names})),
        builders.build_workload(),
    )
    text = get_page_text(admin.get("/jobs/team/workload/train/"))
    assert "Not shown: 2 more reasons." in text and "spot-6 Ruled out" in text


def test_triage_counts_the_idle_queues_that_it_does_not_list(admin):
    store_objects(*(builders.build_cluster_queue(f"idle-{index}") for index in range(8)))
    assert "The largest 6 of 9 See all queues" in get_page_text(admin.get("/"))

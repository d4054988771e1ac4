"""The job detail page."""

import html
import re

from kueueui.records.snapshot import Changes
from tests import builders
from tests.stored import read_recording, store_snapshot
from tests.web.helpers import (
    OTHER_TENANT_OBJECTS,
    build_job_with_missing_class,
    get_links,
    get_page_text,
    store_objects,
)

JOB_PATH = "/jobs/team/job/train/"
LOW_PRIORITY_CLASS = builders.build_object("WorkloadPriorityClass", "low", value=1)


def get_current_stage(response):
    return re.search(r'aria-current="step".*?(\w+)(</dfn>)?</span></li>', response.text)[1]


def test_blocked_job_shows_responsible_role_stage_and_remedy(admin):
    store_objects(build_job_with_missing_class("train"))
    response = admin.get(JOB_PATH)
    assert 'It will not start until an admin acts: there is no priority class named "low".' in get_page_text(response)
    assert get_current_stage(response) == "Workload"
    assert "kubectl create -f -" in get_page_text(response)
    assert "/console/actions/create-priority-class/?kind=WorkloadPriorityClass&name=low" in get_links(response)


def test_report_contains_verdict_cause_command_and_public_url(admin, settings):
    settings.KUEUEUI_PUBLIC_URL = "https://example.org"
    store_objects(build_job_with_missing_class("train"))
    report = html.unescape(re.search(r'<pre id="report" hidden>(.*?)</pre>', admin.get(JOB_PATH).text, re.S)[1])
    assert report.startswith("Job team/train is blocked.\nIt will not start")
    assert "[workload-priority-class-missing, for the admin]" in report
    assert "kubectl create -f -" in report
    assert report.strip().endswith(f"https://example.org{JOB_PATH}")


def test_other_tenants_jobs_expose_only_their_requests(admin, submitter):
    holder = builders.build_admitted_workload("secret-holder", cpu=7, meta={"namespace": "secret-team"})
    job_ahead = builders.build_workload(
        "secret-rival", builders.build_pod_set(cpu=5), namespace="secret-team", age=9000
    )
    store_objects(
        *OTHER_TENANT_OBJECTS, holder, job_ahead, builders.build_workload("train", builders.build_pod_set(cpu=2))
    )
    response = submitter.get("/jobs/team/workload/train/")
    assert "secret" not in response.text
    assert "Position 2 of 2" in get_page_text(response)
    assert "1 a job in another namespace 5 CPU" in get_page_text(response)
    assert "a job in another namespace may never end 7 CPU" in get_page_text(response)
    assert "2 CPU requested · 1 CPU free of 8 CPU" in get_page_text(response)
    assert "/jobs/secret-team/workload/secret-rival/" in get_links(admin.get("/jobs/team/workload/train/"))


def test_long_pending_queue_shows_head_and_preceding_jobs(admin):
    store_objects(
        builders.build_admitted_workload("full", cpu=8),
        *(builders.build_workload(f"w{position}", age=1000 - position) for position in range(1, 13)),
    )
    queue_text = get_page_text(admin.get("/jobs/team/workload/w11/")).partition("Position 11 of 12")[2]
    assert re.findall(r"(\d+) w\1 |(\d+) more jobs", queue_text) == [
        *[(position, "") for position in ("1", "2", "3")],
        ("", "4"),
        *[(position, "") for position in ("8", "9", "10")],
    ]


def test_each_flavor_shows_why_it_does_not_fit(admin):
    tainted_flavor = builders.build_flavor("spot", nodeTaints=[{"key": "spot", "effect": "NoSchedule"}])
    queue = builders.build_cluster_queue(
        "pool", builders.build_resource_group(small={"cpu": 1}, standard={"cpu": 8}, spot={"cpu": 8})
    )
    store_objects(
        builders.build_flavor("small"),
        tainted_flavor,
        queue,
        builders.build_admitted_workload("full", cpu=8),
        builders.build_workload("train", builders.build_pod_set(cpu=2)),
    )
    text = get_page_text(admin.get("/jobs/team/workload/train/"))
    assert "small Never enough" in text
    assert "standard Too little free" in text
    assert re.search(r"spot Ruled out .*taint", text)


def test_timeline_shows_duration_per_cause_after_job_deletion(admin, clock):
    job = build_job_with_missing_class("train")
    writer = store_objects(job, builders.build_admitted_workload("full", cpu=8))
    writer.apply(
        Changes(
            builders.NOW + 600,
            changed=builders.build_records(
                LOW_PRIORITY_CLASS, builders.build_local_queue(stopPolicy="Hold"), base=False
            ),
        )
    )
    writer.apply(Changes(builders.NOW + 4200, removed=[job["metadata"]["uid"]]))
    clock.shift(7800)
    text = get_page_text(admin.get(JOB_PATH))
    assert "This job was deleted 1 h ago" in text
    assert "Blocked: Priority class missing for 10 min" in text
    assert "Blocked: LocalQueue on hold for 1 h" in text
    assert "so far" not in text


def test_timeline_deduplicates_events_that_repeat_a_preemption(admin):
    message = "Preempted to accommodate a workload"
    workload = builders.build_workload(
        status={"conditions": [builders.build_condition("Evicted", True, "Preempted", message)]}
    )
    store_objects(
        workload, *(builders.build_event(workload, reason, message, age=60) for reason in ("Stopped", "Evicted"))
    )
    timeline = (
        get_page_text(admin.get("/jobs/team/workload/train/")).partition("Timeline")[2].partition("About this")[0]
    )
    assert timeline.count(message) == 1
    assert "Event" not in timeline


def test_wait_with_unknown_cause_is_labelled_unclear(admin):
    store_objects(builders.build_job(), unread={"Workload": "listing them is forbidden"})
    response = admin.get(JOB_PATH)
    assert "Unclear" in get_page_text(response)
    assert "obody needs to act" not in get_page_text(response)
    assert "Unclear" in get_page_text(admin.get("/jobs/"))


def test_forbidden_and_missing_jobs_return_identical_404(submitter):
    store_objects(*OTHER_TENANT_OBJECTS, builders.build_job(namespace="secret-team"))
    forbidden, missing = (submitter.get(f"/jobs/{namespace}/job/train/") for namespace in ("secret-team", "nowhere"))
    assert get_page_text(forbidden, 404) == get_page_text(missing, 404)
    assert submitter.get("/jobs/team/job/a%00b/").status_code == 404


def test_cluster_strings_are_html_escaped(admin):
    markup = "<img src=x onerror=alert(1)>"
    workload = builders.build_workload(
        status={"conditions": [builders.build_condition("QuotaReserved", False, markup, markup)]}
    )
    store_objects(
        workload,
        builders.build_event(workload, "Pending", markup),
        build_job_with_missing_class("odd", markup, queue=markup),
    )
    for path in ("/jobs/team/workload/train/", "/jobs/team/job/odd/", "/jobs/", "/", "/classes/", f"/?q={markup}"):
        body = admin.get(path).text
        assert "<img src=x" not in body
        assert "&lt;img src=x" in body


def test_every_recorded_job_page_shows_summary_and_stage(admin):
    for verdict in store_snapshot(read_recording()).engine.iter_verdicts():
        response = admin.get(f"/jobs/{verdict.namespace}/{verdict.kind.lower()}/{verdict.name}/")
        assert verdict.summary in get_page_text(response)
        assert verdict.state == "finished" or get_current_stage(response).lower() == verdict.stage

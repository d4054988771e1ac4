"""A job's admissions, outcome and timeline are the same whenever the dashboard happens to read its objects."""

import csv
from datetime import datetime

import pytest

from kueueui.verdicts.models import Admission, Job, TimelineEntry
from kueueui.verdicts.queries.timeline import sort_timeline
from tests import builders
from tests.api.tenants import create_tenant_client
from tests.verdicts.lifecycle import START, JobObjects, format_time, parse_stages
from tests.web.helpers import get_links, get_page_text

JOB_URL = "/api/v1/jobs/team/job/train"


def list_admissions(name="train"):
    rows = Admission.objects.filter(job__name=name).order_by("reserved_at")
    return [(row.reserved_at - START, row.ended_at and row.ended_at - START, row.ending) for row in rows]


def list_transitions(client, query=""):
    entries = client.get(f"{JOB_URL}/timeline{query}").json()["results"]
    return [
        (datetime.fromisoformat(entry["at"]).timestamp() - START, entry["state"] or entry["type"]) for entry in entries
    ]


def read_export(client):
    text = b"".join(client.get("/api/v1/export?deleted=include").streaming_content).decode("utf-8-sig")
    return {row["name"]: row for row in csv.DictReader(text.splitlines())}


def read_stages(client):
    return parse_stages(client.get("/jobs/team/job/train/").text)


@pytest.mark.parametrize("is_known_before", [False, True])
def test_job_that_ran_and_was_deleted_during_a_restart_is_recorded(mirror, operator, is_known_before):
    job = JobObjects("train", START)
    mirror.put_objects(job)
    if is_known_before:
        mirror.diagnose(START + 1)
    mirror.put_objects(job.admit(START + 27)).put_objects(job.finish(START + 87)).delete(job).restart()
    mirror.diagnose(START + 120)
    verdict = operator.get(JOB_URL).json()
    assert (verdict["outcome"], verdict["wait_seconds"], verdict["requests"]) == ("succeeded", 27, {"cpu": 4})
    assert list_admissions() == [(27, 87, "succeeded")]
    assert list_transitions(operator)[-3:] == [(27, "running"), (87, "finished"), (87, "deletion")]


def test_restart_does_not_repeat_recorded_deletions(mirror):
    job = JobObjects("train", START)
    mirror.put_objects(job.admit(START + 1).finish(START + 5)).delete(job).diagnose(START + 6)
    before = [list(model.objects.values()) for model in (Job, TimelineEntry, Admission)]
    mirror.restart()
    mirror.diagnose(START + 100)
    assert [list(model.objects.values()) for model in (Job, TimelineEntry, Admission)] == before


def test_every_job_that_had_one_name_during_a_restart_is_recorded(mirror, operator):
    for index in range(3):
        job = JobObjects("train", START + 20 * index, uid=f"-{index}")
        mirror.put_objects(job.admit(START + 20 * index + 1))
        if index < 2:
            mirror.put_objects(job.finish(START + 20 * index + 11, has_succeeded=bool(index))).delete(job)
    mirror.restart()
    mirror.diagnose(START + 100)
    assert list_admissions() == [(1, 11, "failed"), (21, 31, "succeeded"), (41, None, "")]
    assert operator.get(JOB_URL).json()["state"] == "running"
    assert operator.get(f"{JOB_URL}?uid=Job.team.train-0").json()["outcome"] == "failed"
    assert operator.get(f"{JOB_URL}?uid=Job.team.train").status_code == 404
    old_links = {f"/jobs/team/job/train/?uid=Job.team.train-{index}" for index in range(2)}
    for page in ("/jobs/team/job/train/", "/jobs/?deleted=include", "/?q=trai"):
        assert old_links <= set(get_links(operator.get(page))), page
    assert "It has failed." in get_page_text(operator.get(min(old_links)))
    assert create_tenant_client("rival").get(min(old_links)).status_code == 404


@pytest.mark.parametrize("order", ["job first", "Workload first", "OwnerNotFound"])
def test_deleted_running_job_keeps_its_size_and_is_recorded_as_deleted(mirror, operator, order):
    job = JobObjects("train", START)
    mirror.apply_changes(START + 10, job.admit(START + 10))
    mirror.apply_changes(START + 100, deleted=[job.workload if order == "Workload first" else job.job])
    if order == "OwnerNotFound":
        mirror.put_objects(job.finish_workload(START + 100, "OwnerNotFound")).diagnose(START + 100.2)
        assert operator.get(JOB_URL).json()["outcome"] == "deleted"
    mirror.delete(job).diagnose(START + 100.4)
    row = read_export(operator)["train"]
    assert (row["outcome"], row["cpus"], row["cluster_queue"], row["wait_seconds"]) == (
        "deleted",
        "4.0",
        "pool",
        "10.0",
    )
    assert list_admissions() == [(10, pytest.approx(100, abs=0.5), "deleted")]
    assert [state for _, state in list_transitions(operator)] == ["running", "deletion"]
    page_text = get_page_text(operator.get("/jobs/team/job/train/"))
    assert "It was deleted while running." in page_text and "OwnerNotFound" not in page_text.partition("Kueue says")[0]


def test_foreground_deletion_is_recorded_once(mirror, operator):
    job = JobObjects("train", START)
    mirror.apply_changes(START + 10, job.admit(START + 10))
    job.job["metadata"]["deletionTimestamp"] = format_time(START + 100)
    mirror.apply_changes(START + 100, [job.job])
    assert operator.get(JOB_URL).json()["outcome"] == "deleted"
    mirror.apply_changes(START + 102, deleted=[job.workload])
    mirror.apply_changes(START + 130, deleted=[job.job])
    row = read_export(operator)["train"]
    assert (row["outcome"], row["cpus"], row["cluster_queue"]) == ("deleted", "4.0", "pool")
    assert list_admissions() == [(10, pytest.approx(102, abs=1), "deleted")]
    assert list_transitions(operator) == [(10, "running"), (100, "deletion")]


@pytest.mark.parametrize("order", ["job first", "Workload first", "before Kueue noticed"])
def test_job_removed_after_it_finished_keeps_its_size_and_outcome(mirror, operator, order):
    job = JobObjects("train", START)
    mirror.apply_changes(START + 10, job.admit(START + 10))
    is_noticed = order != "before Kueue noticed"
    mirror.apply_changes(START + 1330, job.finish(START + 1330) if is_noticed else job.finish_job(START + 1330))
    mirror.delete([job.workload if order == "Workload first" else job.job]).diagnose(START + 1330.2)
    if not is_noticed:
        mirror.put_objects(job.finish_workload(START + 1330, "OwnerNotFound")).diagnose(START + 1330.3)
    mirror.delete(job).diagnose(START + 1330.4)
    row = read_export(operator)["train"]
    assert (row["outcome"], row["cpus"], row["cluster_queue"], row["wait_seconds"]) == (
        "succeeded",
        "4.0",
        "pool",
        "10.0",
    )
    assert list_admissions() == [(10, 1330, "succeeded")]


@pytest.mark.parametrize("is_known_before", [False, True])
def test_job_deleted_while_pending_keeps_its_size_and_did_not_pass_the_quota_stage(mirror, operator, is_known_before):
    mirror.apply_changes(START + 1, JobObjects("holder", START, cpu=16).admit(START))
    job = JobObjects("train", START + 2, cpu=3, count=2)
    mirror.put_objects(job)
    if is_known_before:
        mirror.diagnose(START + 2)
        mirror.delete([job.job]).diagnose(START + 5)
    mirror.put_objects(job.finish_workload(START + 5, "OwnerNotFound")).delete(job).diagnose(START + 6)
    row = read_export(operator)["train"]
    assert (row["outcome"], row["cpus"], row["cluster_queue"], row["started_at"]) == ("deleted", "6.0", "pool", "")
    assert read_stages(operator) == ["passed"] * 3 + ["stopped"] + ["upcoming"] * 3


@pytest.mark.parametrize(
    ("phase", "deleted_after", "expected_outcome"),
    [("Failed", 58, "deleted"), ("Succeeded", 58, "deleted"), ("Failed", 61, "failed"), ("Succeeded", 60, "succeeded")],
)
def test_pod_is_recorded_as_deleted_only_if_it_ended_after_the_deletion(
    mirror, operator, phase, deleted_after, expected_outcome
):
    job = JobObjects("train", START).admit(START)
    pod = builders.build_pod("train", status={"phase": "Running"}, labels={builders.KUEUE_PREFIX + "managed": "true"})
    job.workload["metadata"]["ownerReferences"] = builders.build_workload(owner=pod)["metadata"]["ownerReferences"]
    mirror.apply_changes(START + 1, [pod, job.workload])
    pod["metadata"] |= {"deletionTimestamp": format_time(START + deleted_after + 30), "deletionGracePeriodSeconds": 30}
    terminated = {"exitCode": 143 * (phase == "Failed"), "finishedAt": format_time(START + 60)}
    pod["status"] = {"phase": phase, "containerStatuses": [{"name": "main", "state": {"terminated": terminated}}]}
    mirror.apply_changes(START + 61, [pod], deleted=[pod])
    mirror.apply_changes(START + 62, job.finish_workload(START + 60, phase), deleted=[job.workload])
    assert operator.get("/api/v1/jobs/team/pod/train").json()["outcome"] == expected_outcome
    assert list_admissions() == [(0, 60, expected_outcome)]


@pytest.mark.parametrize(("has_succeeded", "last_status"), [(True, "passed"), (False, "failed")])
def test_last_stage_shows_the_outcome(mirror, operator, has_succeeded, last_status):
    mirror.apply_changes(START + 9, JobObjects("train", START).admit(START + 1).finish(START + 9, has_succeeded))
    assert read_stages(operator) == ["passed"] * 6 + [last_status]


@pytest.mark.parametrize(("has_run", "failed_index"), [(True, 6), (False, 5)])
def test_job_that_fails_without_pods_passed_the_pods_stage_only_if_it_ran(mirror, operator, has_run, failed_index):
    job = JobObjects("train", START).admit(START + 1)
    if has_run:
        mirror.apply_changes(START + 2, job)
    job.set_conditions(START + 5, PodsReady=False)
    job.job["status"] |= {"active": 0, "ready": 0}
    mirror.apply_changes(START + 5, job)
    assert [cause["code"] for cause in operator.get(JOB_URL).json()["causes"]] == ["pods-starting"]
    mirror.apply_changes(START + 6, job.finish(START + 6, has_succeeded=False))
    assert read_stages(operator)[: failed_index + 1] == ["passed"] * failed_index + ["failed"]


@pytest.mark.parametrize("is_watching", [True, False])
def test_preempted_job_has_one_admission_for_each_run(mirror, operator, is_watching):
    job, preemptor = JobObjects("train", START), JobObjects("urgent", START, namespace="rival")
    mirror.put_objects(preemptor)
    steps = [(10, job.admit), (100, lambda at: job.evict(at, preemptor)), (102, job.release), (132, job.admit)]
    for seconds, change in [*steps, (200, job.evict), (200, job.release), (205, job.admit)]:
        mirror.put_objects(change(START + seconds))
        if is_watching:
            mirror.diagnose(START + seconds + 0.3)
    mirror.restart()
    mirror.diagnose(START + 300)
    assert list_admissions() == [(10, 102, "evicted"), (132, 200, "evicted"), (205, None, "")]
    assert operator.get(JOB_URL).json()["wait_seconds"] == 10 + 30 + 5
    assert [at for at, state in list_transitions(operator) if state == "running"] == [10, 132, 205]
    history = operator.get("/api/v1/queues/pool/history?range=hour").json()
    assert (history["overall_waits"], sum(history["preemptions"])) == ({"started": 3, "median": 10, "p90": 30}, 1)

    first, second, _ = operator.get(f"{JOB_URL}/admissions").json()["results"]
    assert (first["preemptor"]["name"], first["eviction_reason"]) == ("urgent", "Preempted")
    assert (second["preemptor"], second["eviction_reason"]) == (None, "PodsReadyTimeout")
    assert "preempted by the Job rival/urgent" in get_page_text(operator.get("/jobs/team/job/train/"))
    tenant = create_tenant_client("team")
    for url in (
        f"{JOB_URL}/admissions",
        f"{JOB_URL}/timeline",
        "/api/v1/events?type=preemption",
        "/jobs/team/job/train/",
    ):
        assert "Preempted" in (text := tenant.get(url).text) and "urgent" not in text, url


def test_admission_of_a_workload_without_a_job_ends_at_its_deactivation(mirror):
    job = JobObjects("train", START).admit(START + 10)
    del job.workload["metadata"]["ownerReferences"]
    mirror.put_objects([job.workload]).diagnose(START + 20)
    job.workload["spec"]["active"] = False
    job.set_conditions(START + 30, "Deactivated", Evicted=True)
    mirror.put_objects([job.workload]).diagnose(START + 40)
    assert list_admissions("job-train") == [(10, 30, "evicted")]


def test_missed_eviction_is_estimated_from_kueues_execution_time(mirror):
    job = JobObjects("train", START)
    mirror.apply_changes(START + 10, job.admit(START + 10))
    mirror.put_objects(job.evict(START + 500).release(START + 500).admit(START + 900)).restart(relisted_at=START + 1000)
    mirror.diagnose(START + 1000)
    assert list_admissions() == [(10, 500, "evicted"), (900, None, "")]
    assert list(Admission.objects.order_by("id").values_list("is_estimated", flat=True)) == [True, False]


def test_job_that_is_missing_from_a_relist_has_an_unknown_outcome(mirror, operator):
    job = JobObjects("train", START)
    mirror.apply_changes(START + 10, job.admit(START + 10))
    mirror.diagnose(START + 370)
    mirror.delete(job, is_pruned=True).restart(relisted_at=START + 9000)
    mirror.diagnose(START + 9000)
    assert operator.get(JOB_URL).json()["outcome"] == "unknown"
    assert list_admissions() == [(10, 370, "unknown")]
    assert "a gap in the history" in get_page_text(operator.get("/jobs/team/job/train/"))
    report = operator.get("/api/v1/usage").json()
    assert report["gaps"] == [{"from": format_time(START + 370), "to": format_time(START + 9000)}]
    assert [(row["hours"], row["estimated_hours"]) for row in report["results"]] == [(0.4, 0.4)]


def test_deletion_during_a_restart_is_dated_by_the_deletion_timestamp(mirror, operator):
    job = JobObjects("train", START)
    mirror.apply_changes(START + 1, job)
    job.admit(START + 10).set_conditions(START + 59, PodsReady=False)
    job.job["status"] = {}
    job.workload["metadata"]["deletionTimestamp"] = format_time(START + 60)
    mirror.put_objects(job).delete(job).restart()
    mirror.diagnose(START + 200)
    assert list_admissions() == [(10, 60, "deleted")]
    assert operator.get(JOB_URL).json()["deleted_at"] == format_time(START + 60)
    assert "It was deleted while running." in operator.get(f"{JOB_URL}/timeline").text


def test_reclaimed_pods_reduce_the_hours_but_not_the_size(mirror, operator):
    job = JobObjects("train", START, cpu=2, count=4)
    mirror.apply_changes(START + 1, job.admit(START))
    job.workload["status"]["reclaimablePods"] = [{"name": "main", "count": 3}]
    mirror.apply_changes(START + 3600, job)
    mirror.apply_changes(START + 7200, job.finish(START + 7200))
    assert operator.get("/api/v1/usage").json()["results"][0]["hours"] == 8 + 2
    assert operator.get(JOB_URL).json()["requests"] == {"cpu": 8}


def test_entries_of_one_second_follow_the_lifecycle():
    seconds = [
        ["Suspended", "CreatedWorkload", "waiting", "QuotaReserved", "Admitted", "SuccessfulCreate", "running"],
        ["preemption", "Stopped", "SuccessfulDelete", "Suspended", "Pending", "QuotaReserved", "SuccessfulCreate"],
        ["Completed", "finished", "deletion"],
    ]
    entries = []
    for second, names in enumerate(seconds):
        for index, name in enumerate(names):
            entry_type = "event" if name[0].isupper() else name if name.endswith("ion") else "verdict"
            fields = {"state": name} if entry_type == "verdict" else {"code": name}
            at = second + 0.9 - index / 10  # the reverse of the true order
            entries.append(TimelineEntry(id=len(entries) + 1, at=at, type=entry_type, **fields))
    assert sort_timeline(reversed(entries)) == entries


def test_admission_precedes_an_eviction_in_the_same_second_if_kueues_events_say_so():
    rows = [
        (0.0, "verdict", "running", ""),
        (1.1, "event", "Normal", "QuotaReserved"),
        (1.0, "event", "Normal", "SuccessfulCreate"),
        (1.0, "preemption", "", "Preempted"),
        (1.3, "event", "Normal", "EvictedDueToPreempted"),
        (1.0, "event", "Normal", "SuccessfulDelete"),
        (1.7, "event", "Warning", "Pending"),
        (1.0, "verdict", "waiting", "quota-in-use"),
    ]
    entries = [
        TimelineEntry(id=index, at=at, type=entry_type, state=state, code=code)
        for index, (at, entry_type, state, code) in enumerate(rows, 1)
    ]
    assert sort_timeline(reversed(entries)) == entries

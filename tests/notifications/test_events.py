"""Which messages a route gets, and what they say."""

import io
import re

import pytest

from kueueui.cli import backup_format
from kueueui.notifications import composer
from kueueui.notifications.models import Message, Notice
from kueueui.verdicts.models import Job
from tests import builders
from tests.notifications.environment import build_blocked_job, get_current_age

ALL_EVENTS = {"on": ["blocked", "started", "preempted", "failed", "finished"]}
URGENT_CLASS = builders.build_object("WorkloadPriorityClass", "urgent", value=10)
OTHER_TENANT = (
    builders.build_object("Namespace", "speech", labels={"tier": "gold"}),
    builders.build_local_queue("voice", namespace="speech"),
)


def test_twenty_jobs_blocked_by_one_class_are_one_message_within_30_seconds(env):
    env.apply(URGENT_CLASS)
    env.start({})
    for index in range(20):
        env.apply(build_blocked_job(f"tune-{index}", labels={"user": "alice"}))
        env.advance_clock(index % 2, step_seconds=1)
    env.advance_clock(9)
    [message] = env.webhook.messages
    assert message["title"].startswith("20 jobs in team are blocked: ")
    cause, remedy, jobs, link = message["message"].splitlines()
    assert 'Did you mean "urgent"?' in cause and remedy.startswith("Remedy: ")
    assert jobs == "Jobs: tune-0, tune-1, tune-2, tune-3, tune-4 and 15 more. Owner: alice."
    assert link == "https://why.example.org/jobs/team/sweep/?name=tune&owner=alice"
    assert env.advance_clock(60) == []


def test_slow_submission_is_one_message_and_a_resubmission_is_another(env):
    env.start({})
    for index in range(12):
        env.apply(build_blocked_job(f"tune-{index}"))
        env.advance_clock(3)
        assert len(env.webhook.messages) == (index >= 6)
    assert env.advance_clock() == []
    env.apply(removed=[f"Job.team.tune-{index}" for index in range(12)])
    env.apply(build_blocked_job("again"), build_blocked_job("other", "lwo"))
    assert sorted(title.partition(":")[0] for title in env.advance_clock()) == [
        "Job team/again is blocked",
        "Job team/other is blocked",
    ]


def test_first_sync_of_old_jobs_and_restart_send_nothing(env):
    env.apply(build_blocked_job("old", age=5))
    env.set_workload("running", "running")
    env.set_workload("done", "Failed")
    env.clock.shift(2)
    env.start(ALL_EVENTS)
    env.apply(build_blocked_job("old", labels={"touched": "yes"}, age=5), build_blocked_job("seen-late", age=900))
    env.start()
    assert env.advance_clock() == [] and not env.webhook.requests


def test_old_jobs_without_timestamps_send_nothing_when_first_mirrored(env):
    env.start(ALL_EVENTS)
    env.advance_clock()
    status = {"phase": "Running", "conditions": [builders.build_condition("Ready")]}
    labels = {builders.KUEUE_PREFIX + "queue-name": "batch"}
    running = builders.build_pod("outside-kueue", spec={"nodeName": "node"}, status=status, labels=labels)
    running["metadata"]["creationTimestamp"] = builders.format_time_ago(9000)
    failed = builders.build_job("failed", age=9000, status={"conditions": [{"type": "Failed", "status": "True"}]})
    env.apply(running, failed)
    assert set(Job.objects.values_list("state", flat=True)) == {"running", "finished"}
    assert env.advance_clock() == []


def test_added_route_to_an_existing_destination_sends_no_earlier_events(env):
    waiting = {"on": ["waiting"], "waitLimit": "1h"}
    env.start({}, waiting)
    env.set_workload("old", "Failed")
    env.set_workload("slow", "pending")
    env.advance_clock()
    env.clock.shift(60)
    env.apply(build_blocked_job("during-downtime"))
    env.clock.shift(60)
    env.start({}, {"on": ["failed"]}, waiting | {"namespaces": ["team"]})
    env.set_workload("new", "Failed")
    env.advance_clock(3600, step_seconds=600)
    assert [title.partition(":")[0] for title in env.webhook.titles] == [
        "Job team/during-downtime is blocked",
        "Workload team/new has failed",
        "2 jobs in team have waited more than 1 h",
    ]


def test_job_that_was_blocked_during_downtime_is_reported_once(env):
    env.start({})
    job = build_blocked_job("train")
    env.clock.shift(3600)
    env.apply(job)
    env.start()
    env.start()
    assert [title.partition(":")[0] for title in env.webhook.titles] == ["Job team/train is blocked"]


def test_brief_block_and_flapping_send_nothing_new(env):
    env.start({})
    job = build_blocked_job("train", "urgent")

    def toggle_class(blocked_seconds, step_seconds=3):
        env.apply(removed=["WorkloadPriorityClass.None.urgent"])
        titles = env.advance_clock(blocked_seconds, step_seconds=step_seconds)
        env.apply(URGENT_CLASS)
        return titles + env.advance_clock(9)

    env.apply(job)
    assert toggle_class(3) == []
    assert len(toggle_class(9)) == 1
    assert [toggle_class(15 * 3600, step_seconds=5 * 3600) for _ in range(3)] == [[], [], []]


def test_stale_verdicts_send_nothing_until_they_are_current(env):
    env.start({})
    env.apply(build_blocked_job("fixed", "urgent"), build_blocked_job("broken"))
    assert env.advance_clock(3) + env.advance_clock(60, diagnosis_age=20) == []
    assert env.advance_clock(3) == []
    env.apply(URGENT_CLASS)
    assert [title.partition(":")[0] for title in env.advance_clock()] == ["Job team/broken is blocked"]


def test_job_lifecycle_is_reported_and_a_preemption_loop_only_once(env):
    env.start(ALL_EVENTS)
    titles = []
    for state in ("pending", "running", "preempted", "running", "preempted", "running", "Failed"):
        env.set_workload("train", state)
        titles.append(" ".join(env.advance_clock(9)).removeprefix("Workload team/train "))
    assert titles == ["", "has started", "was preempted", "has started", "", "", "has failed"]
    env.delete_workload("train")
    env.set_workload("cancelled", "pending")
    env.delete_workload("cancelled")
    assert env.advance_clock() == []


def test_failure_is_reported_as_finished_to_a_route_without_failed(env):
    env.start({"on": ["finished"]})
    env.set_workload("alpha", "Failed")
    env.set_workload("beta", "Succeeded")
    assert env.advance_clock() == ["2 jobs in team have finished"]
    assert "Outcome: 1 succeeded and 1 failed." in env.webhook.messages[0]["message"]


def test_sweep_reports_its_start_first_failure_and_end_once_per_run(env):
    env.start(ALL_EVENTS)
    for index in range(5):
        env.set_workload(f"tune-{index}", "pending")
    for index, outcome in enumerate(("Succeeded", "Failed", "Failed", "Succeeded")):
        env.set_workload(f"tune-{index}", "running")
        env.advance_clock(60, step_seconds=10)
        env.set_workload(f"tune-{index}", outcome)
        env.delete_workload(f"tune-{index}")
    env.advance_clock()
    assert env.webhook.titles == ["Sweep team/tune has begun", "1 job of the sweep team/tune has failed"]
    env.delete_workload("tune-4")
    assert env.advance_clock() == ["Sweep team/tune is done"]
    assert env.webhook.messages[-1]["message"].startswith("Of 4 jobs: 2 succeeded and 2 failed.")
    env.start()
    env.set_workload("tune-5", "running")
    env.set_workload("tune-6", "pending")
    assert env.advance_clock() == ["Sweep team/tune has begun"]
    assert env.webhook.messages[-1]["message"].startswith("Of 2 jobs: 1 running and 1 waiting.")


def test_sequential_sweep_is_not_done_between_two_jobs(env):
    env.start({"on": ["finished"]})
    for index in range(3):
        env.set_workload(f"trial-{index}", "running")
        env.advance_clock(9)
        env.set_workload(f"trial-{index}", "Succeeded")
        assert env.advance_clock(12) == []
    assert env.advance_clock() == ["Sweep team/trial is done"]


def test_sweep_that_began_before_the_route_existed_does_not_begin_again(env):
    env.set_workload("tune-0", "running")
    env.set_workload("tune-1", "pending")
    env.clock.shift(60)
    env.start({"on": ["started"]})
    env.set_workload("tune-1", "running")
    assert env.advance_clock() == []


def test_wait_beyond_the_limit_is_reported_without_naming_another_tenants_job(env):
    holder = builders.build_admitted_workload(
        "secret", cpu=8, spec={"queueName": "voice"}, meta={"namespace": "speech"}
    )
    env.apply(*OTHER_TENANT, holder)
    env.start({"on": ["waiting"], "waitLimit": "2h"})
    env.set_workload("slow", "pending")
    env.set_workload("quick", "pending")
    assert env.advance_clock(7100, step_seconds=710) == []
    env.set_workload("quick", "Succeeded")
    assert env.advance_clock(120, step_seconds=30) == ["Workload team/slow has waited more than 2 h"]
    assert not re.search("secret|speech", env.webhook.messages[0]["message"])
    assert "another namespace" in env.webhook.messages[0]["message"]
    assert env.advance_clock(3 * 86400, step_seconds=43200) == []


@pytest.mark.parametrize(
    ("filters", "expected_subject"),
    [
        ({}, "3 jobs in 2 namespaces"),
        ({"namespaces": ["team"]}, "2 jobs in team"),
        ({"namespaceSelector": "tier=gold"}, "Job speech/gamma"),
        ({"queues": ["voice"]}, "Job speech/gamma"),
        ({"queues": ["pool"], "owners": ["Alice"]}, "Job team/alpha"),
    ],
)
def test_route_gets_only_the_jobs_that_match(env, filters, expected_subject):
    env.apply(*OTHER_TENANT)
    env.start(filters)
    env.apply(
        build_blocked_job("alpha", labels={"user": "alice"}),
        build_blocked_job("beta"),
        build_blocked_job("gamma", namespace="speech", queue="voice"),
    )
    assert [re.sub(" (is|are) blocked.*", "", title) for title in env.advance_clock()] == [expected_subject]


def test_overlapping_routes_to_one_url_send_one_message(env):
    env.start({"namespaces": ["team"]}, {"queues": ["batch"]})
    env.apply(build_blocked_job("train"))
    assert len(env.advance_clock()) == 1


def test_new_finding_is_reported_once_and_only_to_routes_that_cover_it(env):
    env.apply(*OTHER_TENANT, builders.build_local_queue("old", "absent"))
    env.start({"on": ["finding"], "namespaces": ["team"]})
    env.apply(builders.build_local_queue("new", "typo"), builders.build_local_queue("lost", "gone", "speech"))
    assert env.advance_clock() == ["1 new fault in the cluster's setup"]
    assert '"typo"' in env.webhook.messages[0]["message"]
    env.clock.shift(2 * 86400)
    env.start()
    assert len(env.webhook.messages) == 1


@pytest.mark.parametrize(("filters", "is_named"), [({}, True), ({"namespaces": ["team"]}, False)])
def test_finding_names_a_similar_cluster_queue_only_to_a_cluster_wide_route(env, filters, is_named):
    env.apply(builders.build_cluster_queue("secret-pool"))
    env.start({"on": ["finding"]} | filters)
    env.apply(builders.build_local_queue("new", "secret-poll"))
    assert len(env.advance_clock(15)) == 1
    assert ("secret-pool" in env.webhook.messages[0]["message"]) == is_named


def test_outbox_of_a_failing_route_is_bounded_and_loses_no_event(env, monkeypatch):
    monkeypatch.setattr(composer, "MAX_QUEUED_MESSAGES", 2)
    env.start({"on": ["failed"]})
    env.webhook.status = 503
    for name in ("alpha", "beta", "gamma", "delta", "epsilon"):
        env.set_workload(name, "Failed")
        env.advance_clock(9)
    assert Message.objects.count() == 2
    env.webhook.status = 200
    assert sorted(env.advance_clock(60, step_seconds=15)) == [
        "3 jobs in team have failed",
        "Workload team/alpha has failed",
        "Workload team/beta has failed",
    ]


def test_cluster_text_cannot_mention_or_link(env):
    env.start({})
    text = "<!channel> @here [x](http://evil.example/a) www.evil.example"
    env.apply(build_blocked_job("evil.example", annotations={"user": text}, labels={"sweep": "a"}))
    env.advance_clock()
    [message] = env.webhook.messages
    *lines, link = message["message"].splitlines()
    assert "channel" in lines[-1]
    assert not re.search(r"[<>]|@\w|\]\(|://|\w\.[a-z]", " ".join([message["title"], *lines]))
    assert link == "https://why.example.org/jobs/team/job/evil.example/"


def test_expired_rows_are_deleted(env):
    env.start({})
    env.apply(build_blocked_job("train"))
    assert len(env.advance_clock()) == 1
    assert env.advance_clock(2 * 86400, step_seconds=86400) == []
    assert not (Notice.objects.exists() or Message.objects.exists())


def test_restore_sends_nothing_that_may_have_been_sent(transactional_db, env):
    env.start({})
    env.webhook.status = 500
    env.apply(build_blocked_job("queued"))
    env.advance_clock(9)
    env.apply(build_blocked_job("noticed", "other"))
    env.advance_clock(0)
    backup_format.write_backup(file := io.BytesIO())
    backup_format.restore_backup(io.BytesIO(file.getvalue()), replace=True)
    assert Message.objects.count() == 1
    env.webhook.status = 200
    env.writer = type(env.writer)()
    env.clock.shift(60)
    env.apply(build_blocked_job("queued", age=get_current_age() + 69), base=True)
    env.start()
    env.apply(build_blocked_job("new", "third"))
    env.advance_clock()
    assert [title.partition(":")[0] for title in env.webhook.titles] == ["Job team/new is blocked"]

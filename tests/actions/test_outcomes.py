"""Tests of an action's outcome and audit entries."""

import re

import pytest

from kueueui.actions.base import format_current_time
from tests import builders
from tests.accounts.clients import create_operator_client
from tests.actions.environment import LIST_WORKLOADS, PATCH_WORKLOADS, ApiUser


@pytest.mark.parametrize(("has_ended", "expected"), [(True, "The job has ended."), (False, "The job was deleted.")])
def test_outcome_distinguishes_ended_job_from_job_deleted_before_it_ended(env, has_ended, expected):
    workload = env.create_workload("train", spec={"active": False})
    env.sync_mirror()
    run = env.admin.submit_action("reactivate", namespace=env.namespace, workload="train")
    if has_ended:
        env.cluster.set_status(workload, {"conditions": [builders.build_condition("Finished", reason="Succeeded")]})
    env.sync_mirror()

    env.cluster.delete(workload)
    env.sync_mirror()

    assert env.admin.get_outcome(run)["summary"] == expected


def test_outcome_includes_jobs_preempted_for_affected_job(env):
    other_namespace = env.create_tenant()
    victims = [
        env.create_workload(name, namespace=namespace, status=env.build_admitted_status())
        for name, namespace in (("own", env.namespace), ("foreign", other_namespace), ("unrelated", env.namespace))
    ]
    preemptor, other_preemptor = env.create_workload("train", spec={"active": False}), env.create_workload("other")
    env.sync_mirror()
    user = env.create_user(LIST_WORKLOADS, PATCH_WORKLOADS)
    run = user.submit_action("reactivate", namespace=env.namespace, workload="train")

    for victim, workload in zip(victims, (preemptor, preemptor, other_preemptor), strict=True):
        message = f"Preempted to accommodate a workload (UID: {workload['metadata']['uid']}, JobUID: UNKNOWN)"
        evicted = builders.build_condition("Evicted", True, "Preempted", message)
        conditions = [evicted | {"lastTransitionTime": format_current_time()}]
        env.cluster.set_status(victim, {"admission": None, "conditions": conditions})
    env.sync_mirror()

    outcome, page = user.get_outcome(run), user.client.get(f"/console/runs/{run['id']}/").text
    assert "Kueue preempted 2 other jobs to make room." in outcome["summary"]
    assert [job["name"] for job in outcome["preempted_jobs"]] == ["own"]
    assert ('id="preempted-jobs"' in page, other_namespace in page) == (True, False)


@pytest.mark.parametrize(("action", "parameters"), [("deactivate", {}), ("change-queue", {"queue": "held"})])
def test_group_outcome_includes_jobs_behind_strict_fifo_head(env, action, parameters):
    env.cluster.patch(env.cluster_queue, {"spec": {"queueingStrategy": "StrictFIFO"}})
    env.create_local_queue("held", stopPolicy="Hold")
    env.create_workload("head", cpu=9, priority=1)
    env.create_workload("behind")
    env.sync_mirror()

    run = env.admin.submit_action(action, group={"first_cause": "exceeds-max-quota"}, **parameters)
    env.sync_mirror()

    causes = {job["name"]: job["causes"][0]["code"] for job in env.admin.get_outcome(run)["jobs"]}
    assert (causes.keys(), causes["behind"]) == ({"head", "behind"}, "awaiting-kueue")


@pytest.mark.parametrize("name", ["train", "job/train", "job.batch/train", "job-train-1a2b3"])
def test_deactivate_and_audit_log_identify_job_by_its_own_name(env, name):
    workload = env.create_workload("job-train-1a2b3", owner=env.create_job("train"))
    env.sync_mirror()

    run = env.admin.submit_action("deactivate", namespace=env.namespace, workload=name)

    assert (run["title"], env.cluster.get(workload)["spec"]["active"]) == (
        f"Deactivate the Job {env.namespace}/train",
        False,
    )
    assert [len(env.admin.list_audit_entries(name=name)) for name in ("train", "job-train-1a2b3", "x")] == [1, 1, 0]
    assert f"{env.namespace}/train" in env.admin.client.get("/console/audit/?name=train").text


def test_job_name_that_matches_several_kinds_returns_400(env):
    env.create_workload("job-train", owner=env.create_job("train"))
    labels = {builders.KUEUE_PREFIX + "queue-name": "batch"}
    env.create_object(builders.build_pod("train", namespace=env.namespace, labels=labels) | {"status": {}})
    env.sync_mirror()

    error = env.admin.submit_action("deactivate", 400, namespace=env.namespace, workload="train")

    assert '"job/train" or "pod/train"' in error["message"]


def test_audit_row_has_clock_time_requested_value_and_previous_value(env):
    env.create_job("train", queue="typo")
    env.sync_mirror()
    parameters = {"namespace": env.namespace, "kind": "Job", "name": "train", "queue": "batch"}
    env.create_user(LIST_WORKLOADS).submit_action("change-queue", 403, **parameters)
    ApiUser("", create_operator_client()).submit_action("change-queue", **parameters)

    refused_row, done_row = (
        env.admin.client.get("/console/audit/", filters).text
        for filters in ({"result": "refused"}, {"actor": "Operator"})
    )

    assert ("queue: batch" in refused_row, "Before:" in refused_row) == (True, False)
    assert ("queue: batch" in done_row, "Before: queue typo" in done_row) == (True, True)
    assert re.search(r"<td[^>]*><span[^>]*><time[^>]*>\d{4}-\d\d-\d\d \d\d:\d\d UTC", done_row)
    assert [entry["previous"] for entry in env.admin.list_audit_entries()] == [{}, {"queue": "typo"}]


def test_submission_with_invalid_group_is_audited_and_its_preview_is_not(env):
    for dry_run in (True, False):
        env.admin.submit_action("change-queue", 400, dry_run=dry_run, queue="batch", group={"first_cause": ""})

    assert [entry["parameters"] for entry in env.admin.list_audit_entries()] == [{"queue": "batch"}]

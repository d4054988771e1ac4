"""Tests that a submission and its retries change only what the preview showed, and that a run can be cancelled."""

import pytest

from kueueui.actions import preview, submission
from tests import builders
from tests.actions.environment import LIST_WORKLOADS, PATCH_WORKLOADS
from tests.actions.test_bulk import DEACTIVATED_GROUP, MISSING_QUEUE_GROUP, get_active_flags
from tests.actions.test_create_priority_class import is_touched
from tests.actions.test_pages import build_form_data
from tests.actions.test_relabel import QUEUE_LABEL, create_pod_group_member, get_labels
from tests.harness import make_unique_name

INACTIVE = {"spec": {"active": False}}
ACTIVE = {"spec": {"active": True}}


def set_stop_policy(env, policy):
    env.cluster.patch(env.cluster_queue, {"spec": {"stopPolicy": policy}})


@pytest.mark.parametrize("interface", ["page", "plan", "up_to"])
def test_group_excludes_older_job_that_joined_after_preview(env, interface):
    older = env.create_workload("older")
    previewed = [env.create_workload(f"job-{number}", **INACTIVE) for number in range(3)]
    env.sync_mirror()
    path = "/console/actions/reactivate/"
    form = build_form_data(env.admin.client.get(path, DEACTIVATED_GROUP)) | DEACTIVATED_GROUP
    response = env.admin.preview_action("reactivate", group=DEACTIVATED_GROUP)
    env.cluster.patch(older, INACTIVE)
    env.sync_mirror()

    if interface == "page":
        assert "Reactivate 3 jobs" in env.admin.client.post(path, form, follow=True).text
    elif interface == "plan":
        env.admin.submit_action("reactivate", group=DEACTIVATED_GROUP, plan=response["plan"])
    else:
        env.admin.submit_action("reactivate", group=DEACTIVATED_GROUP | {"up_to": response["up_to"]})

    assert get_active_flags(env, older, *previewed) == [False, True, True, True]


def test_outcome_counts_previewed_jobs_that_left_group(env):
    workloads = [env.create_workload(name, **INACTIVE) for name in ("left", "stayed")]
    env.sync_mirror()
    plan = env.admin.preview_action("reactivate", group=DEACTIVATED_GROUP)["plan"]
    env.cluster.delete(workloads[0])
    env.sync_mirror()

    run = env.admin.submit_action("reactivate", group=DEACTIVATED_GROUP, plan=plan)

    assert run["warnings"] == ["Skipped 1 previewed object that the request no longer selects."]


@pytest.mark.parametrize("is_mirrored", [True, False])
def test_deactivate_stops_when_job_was_admitted_after_preview(env, is_mirrored):
    workload = env.create_workload("job-train", owner=env.create_job("train"))
    env.sync_mirror()
    path, target = "/console/actions/deactivate/", {"namespace": env.namespace, "workload": "train"}
    first_page = env.admin.client.get(path, target)
    env.cluster.set_status(workload, env.build_admitted_status())
    if is_mirrored:
        env.sync_mirror()

    second_page = env.admin.client.post(path, build_form_data(first_page))

    assert (second_page.status_code, get_active_flags(env, workload)) == (409, [True])
    assert "Nothing was written" in second_page.text
    assert ["pods will be deleted" in page.text for page in (first_page, second_page)] == [False, True]
    assert env.admin.client.post(path, build_form_data(second_page)).status_code == 302
    assert get_active_flags(env, workload) == [False]


def test_unexamined_job_is_not_deactivated_when_admitted_after_preview(env, monkeypatch):
    monkeypatch.setattr(preview, "MAX_EXAMINED", 1)
    workloads = [env.create_workload("examined", queue="typo")]
    env.sync_mirror()
    workloads += [env.create_workload(name, queue="typo") for name in ("admitted", "pending")]
    env.sync_mirror()
    plan = env.admin.preview_action("deactivate", group=MISSING_QUEUE_GROUP)["plan"]
    env.cluster.set_status(workloads[1], env.build_admitted_status())

    run = env.admin.submit_action("deactivate", group=MISSING_QUEUE_GROUP, plan=plan)

    assert get_active_flags(env, *workloads) == [False, True, False]
    assert (run["results"][0]["name"], run["results"][0]["code"]) == ("admitted", "stale_plan")


@pytest.mark.parametrize("is_mirrored", [True, False])
def test_job_recreated_after_preview_is_not_moved(env, is_mirrored):
    job = env.create_job("train", queue="typo")
    env.sync_mirror()
    parameters = {"namespace": env.namespace, "kind": "Job", "name": "train", "queue": "batch"}
    plan = env.admin.preview_action("change-queue", **parameters)["plan"]
    env.cluster.delete(job)
    env.create_job("train", queue="typo")
    if is_mirrored:
        env.sync_mirror()

    assert "replaced" in env.admin.submit_action("change-queue", 409, plan=plan, **parameters)["message"]

    assert get_labels(env, job)[QUEUE_LABEL] == "typo"


def test_pod_group_that_grew_after_preview_is_not_relabelled(env):
    pods = [create_pod_group_member(env, "a")]
    env.sync_mirror()
    parameters = {"namespace": env.namespace, "kind": "Pod", "name": "a", "queue": "batch"}
    plan = env.admin.preview_action("change-queue", **parameters)["plan"]
    pods.append(create_pod_group_member(env, "b"))
    env.sync_mirror()

    assert env.admin.submit_action("change-queue", 409, plan=plan, **parameters)["code"] == "stale_plan"

    assert [get_labels(env, pod)[QUEUE_LABEL] for pod in pods] == ["typo", "typo"]


def test_job_submitted_after_preview_is_not_touched(env):
    parameters = {"name": make_unique_name("low"), "value": 1}
    jobs = [env.create_job("previewed", parameters["name"])]
    env.sync_mirror()
    plan = env.admin.preview_action("create-priority-class", **parameters)["plan"]
    jobs.append(env.create_job("later", parameters["name"]))
    env.sync_mirror()

    env.admin.submit_action("create-priority-class", plan=plan, **parameters)

    assert [is_touched(env, job) for job in jobs] == [True, False]


def test_plan_applies_only_to_its_own_parameters(env):
    env.create_local_queue("other")
    job = env.create_job("train", queue="typo")
    env.sync_mirror()
    target = {"namespace": env.namespace, "kind": "Job", "name": "train"}
    plan = env.admin.preview_action("change-queue", queue="batch", **target)["plan"]

    env.admin.submit_action("change-queue", 409, queue="other", plan=plan, **target)
    for invalid_plan in ("", "é", "AAAA", plan[:-8], 7):
        env.admin.submit_action("change-queue", 400, queue="batch", plan=invalid_plan, **target)

    assert get_labels(env, job)[QUEUE_LABEL] == "typo"


@pytest.mark.parametrize("newer_policies", [["HoldAndDrain"], ["None", "Hold"]])
def test_retried_resume_does_not_undo_newer_stop_policy(env, fail_next_write, newer_policies):
    set_stop_policy(env, "Hold")
    env.sync_mirror()
    fail_next_write()
    run = env.admin.submit_action("resume-queue", kind="ClusterQueue", name=env.cluster_queue_name)
    for policy in newer_policies:
        set_stop_policy(env, policy)

    env.dispatch_entries()

    assert env.cluster.get(env.cluster_queue)["spec"]["stopPolicy"] == newer_policies[-1]
    assert f"now stopPolicy: {newer_policies[-1]}" in env.admin.get_outcome(run)["results"][0]["message"]


def test_write_that_conflicts_with_newer_stop_policy_is_not_replanned(env, before_patch):
    set_stop_policy(env, "Hold")
    env.sync_mirror()
    before_patch(lambda: set_stop_policy(env, "HoldAndDrain"))

    env.admin.submit_action("resume-queue", 409, kind="ClusterQueue", name=env.cluster_queue_name)

    assert env.cluster.get(env.cluster_queue)["spec"]["stopPolicy"] == "HoldAndDrain"


def test_retried_move_does_not_undo_restored_label(env, fail_next_write):
    job = env.create_job("train", queue="typo")
    env.sync_mirror()
    fail_next_write()
    run = env.admin.submit_action("change-queue", namespace=env.namespace, kind="Job", name="train", queue="batch")
    for queue in ("batch", "typo"):
        env.cluster.patch(job, {"metadata": {"labels": {QUEUE_LABEL: queue}}})

    env.dispatch_entries()

    assert (get_labels(env, job)[QUEUE_LABEL], env.admin.get_outcome(run)["counts"]) == ("typo", {"refused": 1})


def test_retry_ignores_unrelated_status_update(env, fail_next_write):
    workload = env.create_workload("train")
    env.sync_mirror()
    fail_next_write()
    env.admin.submit_action("deactivate", namespace=env.namespace, workload="train")
    env.cluster.set_status(workload, {"conditions": [builders.build_condition("QuotaReserved", False, "Pending")]})

    env.dispatch_entries()

    assert get_active_flags(env, workload) == [False]


@pytest.mark.parametrize("interface", ["page", "rest"])
def test_cancel_stops_retry_and_unsent_entries(env, fail_next_write, interface):
    workloads = [env.create_workload(name, **INACTIVE) for name in ("retried", "unsent")]
    env.sync_mirror()
    user = env.create_user(LIST_WORKLOADS, PATCH_WORKLOADS)
    fail_next_write()
    run = user.submit_action("reactivate", group=DEACTIVATED_GROUP)
    path = f"/console/runs/{run['id']}/"

    if interface == "page":
        assert f'action="{path}cancel/"' in user.client.get(path).text
        assert f'action="{path}cancel/"' not in user.client.post(f"{path}cancel/", follow=True).text
    else:
        assert user.cancel_run(run).json()["finished"]
    env.dispatch_entries()

    outcome = user.get_outcome(run)
    assert (outcome["counts"], outcome["summary"]) == ({"cancelled": 2}, "Cancelled for 2 objects.")
    assert ["may have been applied" in entry["message"] for entry in outcome["results"]] == [True, False]
    assert get_active_flags(env, *workloads) == [False, False]


def test_only_user_who_may_make_the_change_cancels_another_users_run(env, fail_next_write):
    env.create_workload("train")
    env.sync_mirror()
    fail_next_write()
    run = env.admin.submit_action("deactivate", namespace=env.namespace, workload="train")
    users = [
        env.create_user(LIST_WORKLOADS, PATCH_WORKLOADS),
        env.create_user(cluster_rules=[LIST_WORKLOADS]),
        env.create_user(PATCH_WORKLOADS, cluster_rules=[LIST_WORKLOADS]),
    ]

    results = [(user.cancel_run(run).status_code, env.admin.get_outcome(run)["finished"]) for user in users]

    assert results == [(404, False), (403, False), (200, True)]


def test_write_in_flight_during_cancellation_is_recorded_as_done(env, before_patch):
    env.create_workload("train")
    env.sync_mirror()
    before_patch(lambda: env.admin.cancel_run({"id": submission.Run.objects.get().id}))

    assert env.admin.submit_action("deactivate", namespace=env.namespace, workload="train")["counts"] == {"done": 1}


def test_resubmitted_form_shows_new_preview_when_change_was_undone(env):
    workload = env.create_workload("train")
    env.sync_mirror()
    path, client = "/console/actions/deactivate/", env.admin.client
    form = build_form_data(client.get(path, {"namespace": env.namespace, "workload": "train"}))
    client.post(path, form)
    env.cluster.patch(workload, ACTIVE)

    page = client.post(path, form)

    assert (page.status_code, "Nothing was sent again" in page.text) == (200, True)
    assert get_active_flags(env, workload) == [True]
    client.post(path, build_form_data(page))
    assert get_active_flags(env, workload) == [False]


def test_preview_examines_jobs_that_need_a_write_first(env):
    env.create_local_queue("other")
    for number in range(preview.MAX_EXAMINED):
        env.create_workload(f"job-{number}", cpu=9)
    env.sync_mirror()
    workload = env.create_workload("last", cpu=9, queue="other")
    env.sync_mirror()
    parameters = {"group": {"first_cause": "exceeds-max-quota"}, "queue": "batch"}

    response = env.admin.preview_action("change-queue", **parameters)

    assert "already" not in response["summary"]
    assert [change["target"]["name"] for change in response["changes"] if change["writes"]] == ["last"]
    env.admin.submit_action("change-queue", plan=response["plan"], **parameters)
    env.dispatch_entries()
    assert env.cluster.get(workload)["spec"]["queueName"] == "batch"

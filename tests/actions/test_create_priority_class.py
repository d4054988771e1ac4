"""Tests of the create-priority-class action."""

import pytest

from kueueui.diagnosis.render.kubectl import TOUCH_ANNOTATION
from tests.actions.environment import CREATE_PRIORITY_CLASSES, LIST_WORKLOADS, PATCH_JOBS, build_canary_pod_set
from tests.harness import make_unique_name

ACTION = "create-priority-class"


def is_touched(env, job):
    return TOUCH_ANNOTATION in env.cluster.get(job)["metadata"].get("annotations", {})


def test_action_creates_class_and_touches_jobs_that_reference_it(versioned_env):
    env, name = versioned_env, make_unique_name("low")
    waiting_job, other_job = env.create_job("waiting", name), env.create_job("other", "another")
    env.sync_mirror()

    run = env.admin.submit_action(ACTION, kind="workloadpriorityclass", name=name, value=10, description="Can wait")

    created = env.cluster.get(env.track_object(env.cluster.build_kueue_object("WorkloadPriorityClass", name)))
    assert (created["value"], created["description"]) == (10, "Can wait")
    assert (is_touched(env, waiting_job), is_touched(env, other_job)) == (True, False)
    assert (run["finished"], run["counts"]) == (True, {"done": 2})
    timeline = env.admin.client.get(f"/api/v1/jobs/{env.namespace}/job/waiting/timeline").json()["results"]
    assert [entry["message"] for entry in timeline if entry["type"] == "action"] == [
        f"Create the WorkloadPriorityClass {name} with the value 10. Done by admin."
    ]


def test_outcome_reflects_mirrored_state(env):
    name = make_unique_name("low")
    jobs = [env.create_job(f"job-{number}", name) for number in range(3)]
    env.sync_mirror()
    run = env.admin.submit_action(ACTION, name=name, value=1)
    assert (run["summary"], run["settled"]) == ("3 of 3 jobs show no change yet.", False)

    env.track_object(env.cluster.build_kueue_object("WorkloadPriorityClass", name))
    for job in jobs[:2]:
        env.create_workload(job["metadata"]["name"], owner=job, status=env.build_admitted_status())
    env.create_workload("job-2", owner=jobs[2])
    env.sync_mirror()

    outcome = env.admin.get_outcome(run)
    assert (outcome["summary"], outcome["settled"]) == ("2 of 3 jobs started; 1 now waits for quota.", True)


def test_preview_shows_class_ranking_and_predicted_verdicts(versioned_env):
    env, name = versioned_env, make_unique_name("mid")
    high, low = env.create_priority_class(100), env.create_priority_class(1)
    jobs = [env.create_job(f"job-{number}", name) for number in range(3)]
    env.create_job("too-big", name, pods=build_canary_pod_set(cpu=9))
    env.sync_mirror()

    preview = env.admin.preview_action(ACTION, name=name, value=50)

    assert [entry["name"] for entry in preview["classes"]] == [high, name, low]
    assert preview["summary"] == (
        "2 of 4 jobs would start; 1 would still be blocked (Too big for the queue); 1 would wait for quota."
    )
    assert {job["before"]["causes"][0]["code"] for job in preview["jobs"]} == {"workload-priority-class-missing"}
    assert preview["validated"]
    assert not env.cluster.exists(env.cluster.build_kueue_object("WorkloadPriorityClass", name))
    assert not is_touched(env, jobs[0])
    assert env.admin.list_audit_entries() == []


def test_preview_warns_when_value_causes_preemption(env):
    name = make_unique_name("high")
    env.cluster.patch(env.cluster_queue, {"spec": {"preemption": {"withinClusterQueue": "LowerPriority"}}})
    env.create_workload("victim", status=env.build_admitted_status())
    env.create_job("train", name, pods=build_canary_pod_set(cpu=2))
    env.sync_mirror()

    equal, higher = (env.admin.preview_action(ACTION, name=name, value=value) for value in (0, 1))

    assert (equal["summary"], equal["warnings"]) == ("The job would wait for quota.", [])
    assert higher["summary"] == "The job would start."
    assert "would preempt" in higher["warnings"][0]
    assert [(job["before"]["state"], job["after"]["state"]) for job in higher["other_jobs"]] == [("running", "waiting")]


def test_pod_priority_class_is_never_global_default(env):
    name = make_unique_name("pods")
    job = env.create_job("train", pods=build_canary_pod_set(priorityClassName=name))
    env.sync_mirror()
    env.admin.submit_action(ACTION, 400, kind="PriorityClass", name=name, value=5, globalDefault=True)

    env.admin.submit_action(ACTION, kind="PriorityClass", name=name, value=1_000_000_000)

    created = env.cluster.get(
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name}}
    )
    assert (created["value"], created.get("globalDefault"), is_touched(env, job)) == (1_000_000_000, None, True)


def test_resubmission_is_idempotent_and_different_value_returns_409(env):
    name = make_unique_name("low")
    env.sync_mirror()
    env.admin.submit_action(ACTION, name=name, value=1)
    created = env.cluster.build_kueue_object("WorkloadPriorityClass", name)
    version = env.get_resource_version(created)

    assert env.admin.submit_action(ACTION, name=name, value=1)["counts"] == {"unchanged": 1}
    assert "never overwrites" in env.admin.submit_action(ACTION, 409, name=name, value=2)["message"]

    assert env.get_resource_version(created) == version
    assert [entry["result"] for entry in env.admin.list_audit_entries()] == ["done", "unchanged", "refused"]


def test_jobs_are_not_touched_when_class_creation_is_refused(env):
    name = make_unique_name("low")
    job = env.create_job("train", name)
    env.sync_mirror()
    env.cluster.create(env.cluster.build_kueue_object("WorkloadPriorityClass", name, value=7))

    env.admin.submit_action(ACTION, 409, name=name, value=1)

    assert not is_touched(env, job)
    assert [entry["result"] for entry in env.admin.list_audit_entries()] == ["refused", "refused"]


def test_only_jobs_that_user_may_patch_are_touched(env):
    name, other_namespace = make_unique_name("low"), env.create_tenant()
    own_job, foreign_job = env.create_job("own", name), env.create_job("foreign", name, other_namespace)
    env.sync_mirror()
    user = env.create_user(LIST_WORKLOADS, PATCH_JOBS, cluster_rules=[CREATE_PRIORITY_CLASSES])

    responses = [
        user.preview_action(ACTION, name=name, value=1),
        user.submit_action(ACTION, name=name, value=1),
        user.list_audit_entries(),
    ]

    assert (is_touched(env, own_job), is_touched(env, foreign_job)) == (True, False)
    assert "1 job in other namespaces" in responses[0]["summary"]
    assert "1 job could not be touched" in responses[1]["summary"]
    assert other_namespace not in str(responses) and "foreign" not in str(responses)
    (refused,) = env.admin.list_audit_entries(result="refused")
    assert (refused["name"], refused["code"]) == ("foreign", "forbidden")


def test_preview_reports_touches_that_user_may_not_make(env):
    name = make_unique_name("low")
    env.create_job("train", name)
    env.sync_mirror()

    _, touch = env.create_user(LIST_WORKLOADS, cluster_rules=[CREATE_PRIORITY_CLASSES]).preview_action(
        ACTION, name=name, value=1
    )["changes"]

    assert (touch["target"]["name"], touch["writes"]) == ("train", [])
    assert "may not patch jobs.batch" in touch["refusal"]


@pytest.mark.parametrize("kind", ["WorkloadPriorityClass", "PriorityClass"])
def test_invalid_parameters_return_400_and_are_audited(env, kind):
    invalid_cases = [{"name": name} for name in ("", "Low", "a_b", "-a", "a b", "a" * 254, "system-mine", "a\0", 7)]
    invalid_cases += [{"value": value} for value in (1_000_000_001, -(2**31) - 1, 1.5, "1", True, None)]
    invalid_cases += [{"kind": "Job"}, {"description": "x" * 2049}]

    for invalid_parameters in invalid_cases:
        assert env.admin.submit_action(ACTION, 400, **{"kind": kind, "name": "fine", "value": 1} | invalid_parameters)[
            "message"
        ]

    assert [entry["code"] for entry in env.admin.list_audit_entries()] == ["bad_request"] * len(invalid_cases)


@pytest.mark.parametrize(
    ("parameters", "expected_message"),
    [
        ({"name": "low", "value": 1.5}, '"value" must be a whole number, got 1.5.'),
        ({"name": "low"}, '"value" is required.'),
        ({"name": 7, "value": 1}, '"name" must be a string, got 7.'),
        ({"name": "low", "value": 1, "weight": 2}, '"weight" is not a parameter of this action.'),
        ({"name": "low", "value": 1, "kind": "Job"}, '"kind" must be one of its listed choices, got "Job".'),
        ({"value": 1, "group": {}}, '"group.first_cause" is required.'),
    ],
)
def test_invalid_parameter_message_names_parameter_and_requirement(env, parameters, expected_message):
    assert env.admin.preview_action(ACTION, 400, **parameters)["message"] == expected_message


def test_form_rejects_fractional_value(env):
    page = env.admin.client.get(f"/console/actions/{ACTION}/", {"name": "low", "value": "1.5"})

    assert "must be a whole number, got &quot;1.5&quot;." in page.text

"""Tests of actions on a group of jobs that share a cause."""

import signal
from collections import Counter

import pytest

from kueueui.actions import dispatcher, submission
from tests.actions.environment import LIST_WORKLOADS, PATCH_JOBS, PATCH_WORKLOADS, ActionEnvironment
from tests.harness import wait_until

DEACTIVATED_GROUP = {"first_cause": "deactivated"}
MISSING_QUEUE_GROUP = {"first_cause": "local-queue-missing"}


def get_active_flags(env, *workloads):
    # The minimal CRDs do not default spec.active.
    return [env.cluster.get(workload)["spec"].get("active", True) for workload in workloads]


def test_group_action_records_result_per_job(env):
    other_namespace = env.create_tenant()
    own_jobs = [env.create_job(name, queue="typo") for name in ("moved", "deleted")]
    env.create_job("foreign", namespace=other_namespace, queue="typo")
    env.sync_mirror()
    env.cluster.delete(own_jobs[1])
    user = env.create_user(PATCH_JOBS, cluster_rules=[LIST_WORKLOADS])

    preview = user.preview_action("change-queue", group=MISSING_QUEUE_GROUP, queue="batch")
    run = user.submit_action("change-queue", group=MISSING_QUEUE_GROUP, queue="batch")

    assert {change["target"]["name"] for change in preview["changes"] if change["refusal"]} == {"deleted", "foreign"}
    results = {entry["name"]: (entry["result"], entry["code"]) for entry in run["results"]}
    assert results == {"moved": ("done", ""), "deleted": ("refused", "conflict"), "foreign": ("refused", "forbidden")}
    assert "2 objects could not be changed" in run["summary"]


def test_group_is_limited_to_scope_and_up_to(env):
    inactive = {"spec": {"active": False}}
    own_job, foreign_job = (
        env.create_workload("own", **inactive),
        env.create_workload("foreign", namespace=env.create_tenant(), **inactive),
    )
    env.sync_mirror()
    user = env.create_user(LIST_WORKLOADS, cluster_rules=[PATCH_WORKLOADS])
    up_to = user.preview_action("reactivate", group=DEACTIVATED_GROUP)["up_to"]
    later_job = env.create_workload("later", **inactive)
    env.sync_mirror()

    user.submit_action("reactivate", group=DEACTIVATED_GROUP | {"up_to": up_to})

    assert get_active_flags(env, own_job, foreign_job, later_job) == [True, False, False]
    env.create_user(LIST_WORKLOADS).submit_action("reactivate", 403, group=DEACTIVATED_GROUP)
    env.create_user().submit_action("reactivate", 404, group=DEACTIVATED_GROUP)
    for invalid_parameters in (
        {"group": {"first_cause": ""}},
        {"group": {"first_cause": "no-such-cause"}},
        {"group": DEACTIVATED_GROUP, "workload": "own"},
    ):
        user.submit_action("reactivate", 400, **invalid_parameters)


def test_group_action_writes_shared_target_once(env):
    namespaces = [env.namespace, env.create_tenant()]
    for namespace in namespaces:
        for name in ("first", "second"):
            env.create_workload(name, namespace=namespace, queue="research")
    env.sync_mirror()

    run = env.admin.submit_action("create-local-queue", group=MISSING_QUEUE_GROUP, cluster_queue=env.cluster_queue_name)

    assert (run["counts"], run["total_jobs"]) == ({"done": 2}, 4)
    assert all(
        env.cluster.exists(env.cluster.build_kueue_object("LocalQueue", "research", namespace))
        for namespace in namespaces
    )


@pytest.mark.parametrize(
    ("interruption", "expected_result"), [(None, "done"), ("revoked", "refused"), ("expired", "failed")]
)
def test_dispatcher_sends_remaining_entries_only_while_authorized_and_unexpired(
    env, monkeypatch, interruption, expected_result
):
    monkeypatch.setattr(submission, "INLINE_BATCH_SIZE", 1)
    workloads = [env.create_workload(name, spec={"active": False}) for name in ("first", "second")]
    env.sync_mirror()
    user = env.create_user(LIST_WORKLOADS, PATCH_WORKLOADS)
    run = user.submit_action("reactivate", group=DEACTIVATED_GROUP)
    assert (run["finished"], run["counts"]) == (False, {"done": 1, "pending": 1})
    assert (
        '<progress aria-label="Objects sent" value="1" max="2">' in user.client.get(f"/console/runs/{run['id']}/").text
    )
    if interruption == "revoked":
        env.cluster.delete(user.bindings[1])
        wait_until(
            lambda: user.preview_action("reactivate", 403, group=DEACTIVATED_GROUP),
            timeout=5,
            ignored_errors=(AssertionError,),
        )

    elapsed_seconds = dispatcher.MAX_ENTRY_AGE_SECONDS if interruption == "expired" else 0
    env.dispatch_entries(elapsed_seconds)

    assert [entry["result"] for entry in user.list_audit_entries()] == ["done", expected_result]
    assert sum(get_active_flags(env, *workloads)) == 1 + (expected_result == "done")


def test_group_action_applies_each_write_once_after_sigkill(cluster, serve, create_kubeconfig):
    env, job_count = ActionEnvironment(cluster), 3 * submission.INLINE_BATCH_SIZE
    workloads = [env.create_workload(f"job-{number}", spec={"active": False}) for number in range(job_count)]
    kubeconfig = create_kubeconfig(cluster, "read", "actions")
    dashboard = serve("--kubeconfig", kubeconfig, "--namespace", env.namespace, env={"KUEUEUI_EVENTS": "false"})
    run = dashboard.post("/api/v1/actions/reactivate", json={"group": DEACTIVATED_GROUP}).json()

    def get_outcome():
        return dashboard.get(f"/api/v1/actions/runs/{run['id']}").json()

    wait_until(lambda: sum(get_active_flags(env, *workloads[run["counts"]["done"] :: 10])) > 0)
    dashboard.stop(signal.SIGKILL)
    dashboard.start()
    dashboard.wait_until_ready()
    wait_until(lambda: get_outcome()["settled"], timeout=60)

    assert get_outcome()["counts"] == {"done": job_count}
    assert (
        get_outcome()["summary"]
        == f"{job_count - 2} of {job_count} jobs now wait for quota; 2 wait only for Kueue to act."
    )
    assert [cluster.get(workload)["metadata"]["generation"] for workload in workloads] == [2] * job_count
    entries = dashboard.get("/api/v1/events", params={"type": "action", "page_size": 1000}).json()["results"]
    assert Counter(Counter(entry["job"]["name"] for entry in entries).values()) == {1: job_count}

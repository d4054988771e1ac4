"""Tests of the reactivate and deactivate actions."""

import time

import pytest
import time_machine

from kueueui.actions import dispatcher
from kueueui.cluster import writer
from kueueui.mirror.lease import LeaseHandle
from tests import builders
from tests.actions.environment import build_deactivation_conditions

DEACTIVATION_REASONS = ["AdmissionCheck", "RequeuingLimitExceeded", "MaximumExecutionTimeExceeded"]


def create_timed_out_workload(env, name="train"):
    """Create a Workload that exceeded its execution time limit. Reactivating it takes all three writes."""
    target = builders.build_condition("DeactivationTarget", True, "MaximumExecutionTimeExceeded", "exceeded")
    status = {
        "conditions": [target, *build_deactivation_conditions(DEACTIVATION_REASONS[2])],
        env.execution_time_field: 61,
    }
    return env.create_workload(name, spec={"active": False, "maximumExecutionTimeSeconds": 60}, status=status)


def assert_reactivated(env, workload):
    live = env.cluster.get(workload)
    conditions = {
        condition["type"]: (condition["status"], condition["reason"]) for condition in live["status"]["conditions"]
    }
    assert live["spec"]["active"] is True
    assert conditions["Requeued"] == ("True", "Reactivated")
    assert "DeactivationTarget" not in conditions
    assert env.execution_time_field not in live["status"]


@pytest.mark.parametrize(
    ("reason", "active"), [*((reason, False) for reason in DEACTIVATION_REASONS), (DEACTIVATION_REASONS[0], True)]
)
def test_reactivate_clears_kueue_deactivation_and_stalled_reactivation(versioned_env, reason, active):
    env = versioned_env
    workload = env.create_workload(
        "train", spec={"active": active}, status={"conditions": build_deactivation_conditions(reason)}
    )
    env.sync_mirror()

    run = env.admin.submit_action("reactivate", namespace=env.namespace, workload="train")

    assert_reactivated(env, workload)
    env.sync_mirror()
    assert env.admin.get_outcome(run)["summary"] == "The job waits only for Kueue to act."
    version = env.get_resource_version(workload)
    assert env.admin.submit_action("reactivate", namespace=env.namespace, workload="train")["counts"] == {
        "unchanged": 1
    }
    assert env.get_resource_version(workload) == version


def test_reactivate_preview_orders_three_writes_and_warns_of_time_limit_reset(versioned_env):
    env = versioned_env
    workload = create_timed_out_workload(env)
    env.sync_mirror()

    preview = env.admin.preview_action("reactivate", namespace=env.namespace, workload="train")

    assert [write["subresource"] for write in preview["changes"][0]["writes"]] == ["status", "", "status"]
    assert "whole execution time limit of 1 min back" in preview["warnings"][0]
    assert preview["summary"] == "The job would start."
    assert env.get_resource_version(workload) == workload["metadata"]["resourceVersion"]


def test_reactivate_warns_that_admission_check_must_pass_again(env):
    check = {"name": "budget", "state": "Pending", "message": "", "lastTransitionTime": builders.format_time_ago(1)}
    status = {"conditions": build_deactivation_conditions("AdmissionCheck"), "admissionChecks": [check]}
    env.create_workload("train", spec={"active": False}, status=status)
    active = {"conditions": [builders.build_condition("Active", reason="Active")]}
    env.create_object(
        env.cluster.build_kueue_object(
            "AdmissionCheck", env.cluster_queue_name, spec={"controllerName": "a.org/b"}, status=active
        )
    )
    env.cluster.patch(
        env.cluster_queue,
        {"spec": {"admissionChecksStrategy": {"admissionChecks": [{"name": env.cluster_queue_name}]}}},
    )
    env.sync_mirror()
    target = {"namespace": env.namespace, "workload": "train"}

    preview, run = env.admin.preview_action("reactivate", **target), env.admin.submit_action("reactivate", **target)

    assert preview["summary"] == "The job would wait for a check."
    assert 'must again pass "budget"' in preview["warnings"][0]
    assert run["warnings"] == preview["warnings"]


class SimulatedCrash(BaseException):
    """Simulates SIGKILL: `except Exception` does not catch a BaseException."""


@pytest.mark.parametrize("completed_by", ["dispatcher", "user"])
@pytest.mark.parametrize("write_count", [0, 1, 2, 3])
def test_reactivate_completes_after_crash_between_writes(
    versioned_env, monkeypatch, settings, create_kubeconfig, write_count, completed_by
):
    env, responses, patch_object = versioned_env, [], writer.patch_object
    workload = create_timed_out_workload(env)
    env.sync_mirror()

    def patch_then_crash(client, path, body, dry_run):
        if dry_run:
            return patch_object(client, path, body, dry_run)
        if len(responses) < write_count:
            responses.append(patch_object(client, path, body, dry_run))
        if len(responses) == write_count:
            raise SimulatedCrash
        return responses[-1]

    with monkeypatch.context() as patched, pytest.raises(SimulatedCrash):
        patched.setattr(writer, "patch_object", patch_then_crash)
        env.admin.submit_action("reactivate", namespace=env.namespace, workload="train")
    (entry,) = env.admin.list_audit_entries()
    assert (entry["result"], len(entry["writes"])) == ("sending", 3)
    env.sync_mirror()

    if completed_by == "user":
        env.admin.submit_action("reactivate", namespace=env.namespace, workload="train")
    else:
        # The admin's token was lost with the process.
        settings.KUEUEUI_KUBECONFIG = create_kubeconfig(env.cluster, "read", "actions", may_impersonate=True)
        with time_machine.travel(time.time() + dispatcher.RUN_LEASE_SECONDS):
            dispatcher.dispatch_actions(LeaseHandle("actions"))
        assert [entry["result"] for entry in env.admin.list_audit_entries()] == ["done"]
    assert_reactivated(env, workload)


def test_reactivate_returns_409_while_quota_is_reserved(env):
    status = env.build_admitted_status()
    status["conditions"].append(builders.build_condition("Evicted", True, "DeactivatedDueToAdmissionCheck"))
    env.create_workload("train", spec={"active": False}, status=status)
    env.sync_mirror()

    error = env.admin.submit_action("reactivate", 409, namespace=env.namespace, workload="train")

    assert "still evicting" in error["message"]


def test_deactivate_strict_fifo_head_unblocks_queue_and_is_reversible(versioned_env):
    env = versioned_env
    env.cluster.patch(env.cluster_queue, {"spec": {"queueingStrategy": "StrictFIFO"}})
    head, other_namespace = env.create_workload("head", cpu=9, priority=1), env.create_tenant()
    env.create_workload("behind", namespace=other_namespace)
    env.sync_mirror()
    target = {"namespace": env.namespace, "workload": "head"}

    assert (
        env.admin.preview_action("deactivate", **target)["summary"]
        == "1 of 2 jobs would start; 1 would be deactivated."
    )
    env.admin.submit_action("deactivate", **target)

    assert env.cluster.get(head)["spec"]["active"] is False
    timeline = env.admin.client.get(f"/api/v1/jobs/{other_namespace}/workload/behind/timeline").text
    assert "Deactivate a job in another namespace" in timeline
    assert env.namespace not in timeline
    (entry,) = env.admin.submit_action("reactivate", **target)["results"]
    assert entry["writes"] == [{"body": {"spec": {"active": True}}, "subresource": ""}]


def test_deactivate_warns_for_running_job_and_finished_job_returns_409(env):
    job = env.create_job("train", suspend=False)
    env.create_workload("train", owner=job, status=env.build_admitted_status())
    env.create_workload("next", cpu=2)
    env.create_workload("ended", status={"conditions": [builders.build_condition("Finished", reason="Succeeded")]})
    env.sync_mirror()

    preview = env.admin.preview_action("deactivate", namespace=env.namespace, workload="train")

    assert "pods will be deleted" in preview["warnings"][0]
    assert [(change["after"]["name"], change["after"]["state"]) for change in preview["other_jobs"]] == [
        ("next", "running")
    ]
    for action in ("deactivate", "reactivate"):
        assert "has ended" in env.admin.submit_action(action, 409, namespace=env.namespace, workload="ended")["message"]


@pytest.mark.parametrize("is_admitted", [True, False])
def test_deactivate_refuses_running_deployment_pod_and_gives_scale_command(env, is_admitted):
    labels = {builders.KUEUE_PREFIX + "managed": "true", "pod-template-hash": "5d4f"}
    pod = builders.build_pod("web-5d4f-abcde", namespace=env.namespace, labels=labels) | {"status": {}}
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-5d4f", "uid": "rs", "controller": True}
    pod["metadata"]["ownerReferences"] = [owner]
    status = env.build_admitted_status() if is_admitted else {}
    workload = env.create_workload("pod-web", owner=env.create_object(pod), status=status)
    env.sync_mirror()
    target = {"namespace": env.namespace, "workload": "web-5d4f-abcde"}

    if is_admitted:
        message = env.admin.preview_action("deactivate", 409, **target)["message"]
        assert message.endswith(f"kubectl -n {env.namespace} scale deployment web --replicas=0")
    env.admin.submit_action("deactivate", 409 if is_admitted else 200, **target)

    assert env.cluster.get(workload)["spec"].get("active", True) is is_admitted

"""Tests of what all writes share: preconditions, retries, audit entries and kubectl commands."""

import os
import subprocess

import pytest

from kueueui.accounts.actor import OPERATOR
from kueueui.actions import dispatcher
from kueueui.actions.models import AuditEntry
from kueueui.actions.requester import Requester
from tests.actions.test_activation import assert_reactivated, create_timed_out_workload
from tests.harness import find_program, make_unique_name


@pytest.mark.parametrize("action", ["deactivate", "reactivate"])
@pytest.mark.parametrize("when", ["before the read", "before the write"])
def test_action_returns_409_when_uid_changed(env, before_patch, action, when):
    def create_target():
        return create_timed_out_workload(env) if action == "reactivate" else env.create_workload("train")

    workloads = [create_target()]
    env.sync_mirror()

    def recreate_target():
        env.cluster.delete(workloads[0])
        workloads.append(create_target())

    if when == "before the read":
        recreate_target()
    else:
        before_patch(recreate_target)

    assert "replaced" in env.admin.submit_action(action, 409, namespace=env.namespace, workload="train")["message"]
    assert env.get_resource_version(workloads[1]) == workloads[1]["metadata"]["resourceVersion"]


def test_write_is_replanned_after_resource_version_conflict(env, before_patch):
    workload = create_timed_out_workload(env)
    env.sync_mirror()
    before_patch(lambda: env.cluster.set_status(workload, {"conditions": workload["status"]["conditions"][::-1]}))

    env.admin.submit_action("reactivate", namespace=env.namespace, workload="train")

    assert_reactivated(env, workload)


def test_change_queue_returns_409_when_job_starts_between_read_and_write(env, before_patch):
    env.create_local_queue("other")
    job = env.create_job("train")
    env.sync_mirror()
    before_patch(lambda: env.cluster.patch(job, {"spec": {"suspend": False}}))

    env.admin.submit_action("change-queue", 409, namespace=env.namespace, kind="Job", name="train", queue="other")

    assert "other" not in env.cluster.get(job)["metadata"]["labels"].values()


def test_audit_entry_records_write_before_it_is_sent(env, before_patch):
    workload, audit_rows = env.create_workload("train"), []
    env.sync_mirror()
    before_patch(lambda: audit_rows.extend(AuditEntry.objects.values_list("actor", "uid", "result", "writes")))

    env.admin.submit_action("deactivate", namespace=env.namespace, workload="train")

    write = '[{"body":{"spec":{"active":false}},"subresource":""}]'
    assert audit_rows == [("admin", workload["metadata"]["uid"], "sending", write)]


def test_write_is_retried_after_connection_error(env, fail_next_write):
    workload = env.create_workload("train")
    env.sync_mirror()

    fail_next_write()
    run = env.admin.submit_action("deactivate", namespace=env.namespace, workload="train")
    assert (run["finished"], run["results"][0]["message"]) == (
        False,
        "Cannot reach the cluster. The write will be retried.",
    )

    env.dispatch_entries()

    assert env.admin.get_outcome(run)["counts"] == {"done": 1}
    assert env.cluster.get(workload)["spec"]["active"] is False


def test_superseded_attempt_does_not_duplicate_timeline_entry(env, before_patch):
    env.create_workload("train")
    env.sync_mirror()
    before_patch(lambda: dispatcher.dispatch_entry(AuditEntry.objects.get(), Requester(OPERATOR)))

    run = env.admin.submit_action("deactivate", namespace=env.namespace, workload="train")

    assert run["counts"] == {"done": 1}
    timeline = env.admin.client.get(f"/api/v1/jobs/{env.namespace}/workload/train/timeline").json()["results"]
    assert [entry["type"] for entry in timeline].count("action") == 1


def test_preview_commands_apply_same_changes_and_are_shell_quoted(versioned_env, tmp_path):
    env, name, description = versioned_env, make_unique_name("low"), 'it\'s $(touch ran) `touch ran` "%s"\n; touch ran'
    workload = create_timed_out_workload(env)
    env.sync_mirror()
    previews = [
        env.admin.preview_action("create-priority-class", name=name, value=-3, description=description),
        env.admin.preview_action("reactivate", namespace=env.namespace, workload="train"),
    ]
    path = f"{os.path.dirname(find_program('kubectl'))}:{os.environ['PATH']}"  # noqa: PTH120
    environment = {"PATH": path, "HOME": tmp_path, "KUBECONFIG": env.cluster.write_kubeconfig()}

    for preview in previews:
        subprocess.run(["sh", "-c", preview["command"]], env=environment, cwd=tmp_path, check=True)

    priority_class = env.cluster.get(env.cluster.build_kueue_object("WorkloadPriorityClass", name))
    assert priority_class["description"] == description
    assert not (tmp_path / "ran").exists()
    assert_reactivated(env, workload)


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b'{"dry_run": "yes"}', b'{"namespace": "\xff"}', b'{"group": {}}'])
def test_malformed_body_returns_400(env, body):
    response = env.admin.client.post("/api/v1/actions/deactivate", body, content_type="application/json")

    assert (response.status_code, response.json()["error"]["code"]) == (400, "bad_request")


def test_dry_run_is_accepted_as_query_parameter(env):
    workload = env.create_workload("train")
    env.sync_mirror()

    response = env.admin.submit_action("deactivate?dry_run=true", namespace=env.namespace, workload="train")

    assert response["dry_run"]
    assert env.get_resource_version(workload) == workload["metadata"]["resourceVersion"]

"""Tests of action authorization against the API server's RBAC."""

import pytest

from tests.accounts.clients import create_operator_client
from tests.actions.environment import (
    KUEUE_GROUP,
    LIST_WORKLOADS,
    PATCH_JOBS,
    PATCH_WORKLOADS,
    ApiUser,
    build_deactivation_conditions,
)
from tests.actions.test_activation import create_timed_out_workload
from tests.harness import build_rbac_rule, make_unique_name, wait_until


def create_action_cases(env):
    """Create a target for every action, and return (action, parameters, required RBAC rule) tuples."""
    env.create_local_queue("held", stopPolicy="Hold")
    env.create_job("train")
    env.create_workload(
        "inactive", spec={"active": False}, status={"conditions": build_deactivation_conditions("AdmissionCheck")}
    )
    in_namespace, priority_class = {"namespace": env.namespace}, env.create_priority_class(9)
    env.sync_mirror()
    job = in_namespace | {"kind": "Job", "name": "train"}
    return [
        (
            "create-priority-class",
            {"name": make_unique_name("low"), "value": 1},
            build_rbac_rule("create", "workloadpriorityclasses", KUEUE_GROUP),
        ),
        (
            "resume-queue",
            in_namespace | {"kind": "LocalQueue", "name": "held"},
            build_rbac_rule("patch", "localqueues", KUEUE_GROUP),
        ),
        (
            "create-local-queue",
            in_namespace | {"name": "new", "cluster_queue": env.cluster_queue_name},
            build_rbac_rule("create", "localqueues", KUEUE_GROUP),
        ),
        ("reactivate", in_namespace | {"workload": "inactive"}, PATCH_WORKLOADS),
        ("deactivate", in_namespace | {"workload": "inactive"}, PATCH_WORKLOADS),
        ("change-queue", job | {"queue": "held"}, PATCH_JOBS),
        ("change-priority-class", job | {"priority_class": priority_class}, PATCH_JOBS),
    ]


def test_each_action_requires_exactly_its_rbac_rule(env):
    viewer, outsider = env.create_user(LIST_WORKLOADS), env.create_user()
    actions = create_action_cases(env)

    for action, parameters, rule in actions:
        targets_job = rule in (PATCH_JOBS, PATCH_WORKLOADS)
        for dry_run in (True, False):
            viewer.submit_action(action, 403, dry_run=dry_run, **parameters)
            outsider.submit_action(action, 404 if targets_job else 403, dry_run=dry_run, **parameters)
        authorized_user = (
            env.create_user(LIST_WORKLOADS, rule)
            if "namespace" in parameters
            else env.create_user(cluster_rules=[rule])
        )
        assert authorized_user.submit_action(action, **parameters)["counts"] == {"done": 1}

    assert [entry["result"] for entry in env.admin.list_audit_entries()] == ["refused", "refused", "done"] * len(
        actions
    )
    assert [entry["action"] for entry in outsider.list_audit_entries()] == ["create-priority-class"]
    assert outsider.name not in str(viewer.list_audit_entries())


def test_job_outside_scope_returns_same_404_as_missing_job(env):
    other_namespace = env.create_tenant()
    hidden = env.create_workload("hidden", namespace=other_namespace)
    env.sync_mirror()
    user = env.create_user(LIST_WORKLOADS, PATCH_WORKLOADS)

    targets = [(other_namespace, "hidden"), (other_namespace, "absent"), (env.namespace, "hidden"), (env.namespace, "")]
    errors = [user.submit_action("deactivate", 404, namespace=namespace, workload=name) for namespace, name in targets]

    assert all(error == errors[0] for error in errors)
    assert env.get_resource_version(hidden) == hidden["metadata"]["resourceVersion"]


def test_revoked_binding_is_enforced_without_caching(env):
    env.create_workload("train")
    env.sync_mirror()
    user, target = env.create_user(LIST_WORKLOADS, PATCH_WORKLOADS), {"namespace": env.namespace, "workload": "train"}
    user.submit_action("deactivate", **target)

    env.cluster.delete(user.bindings[1])

    wait_until(
        lambda: user.submit_action("reactivate", 403, dry_run=True, **target),
        timeout=5,
        ignored_errors=(AssertionError,),
    )
    user.submit_action("reactivate", 403, **target)


def test_run_is_visible_to_actor_and_entries_to_namespace(env):
    env.create_workload("train")
    env.sync_mirror()
    actor, teammate, outsider = (
        env.create_user(LIST_WORKLOADS, PATCH_WORKLOADS),
        env.create_user(LIST_WORKLOADS),
        env.create_user(),
    )
    run = actor.submit_action("deactivate", namespace=env.namespace, workload="train")

    for path in (f"/api/v1/actions/runs/{run['id']}", f"/console/runs/{run['id']}/"):
        statuses = [user.client.get(path).status_code for user in (actor, env.admin, teammate, outsider)]
        assert statuses == [200, 200, 404, 404]
    for path in ("/console/", "/console/audit/", "/api/v1/audit", "/api/v1/audit/export"):
        visibility = [b"train" in user.client.get(path).getvalue() for user in (teammate, outsider)]
        assert visibility == [True, False]


def test_action_reports_missing_actions_role_of_dashboard(env, settings, create_kubeconfig):
    create_timed_out_workload(env)
    env.sync_mirror()
    settings.KUEUEUI_KUBECONFIG = create_kubeconfig(env.cluster, "read")
    target = {"namespace": env.namespace, "workload": "train"}

    operator_error = ApiUser("", create_operator_client()).submit_action("reactivate", 403, **target)
    status_write_error = env.create_user(LIST_WORKLOADS, PATCH_WORKLOADS).submit_action("reactivate", 502, **target)

    assert "kueueui-actions" in operator_error["message"]
    assert "refused the dashboard" in status_write_error["message"]
    assert [entry["result"] for entry in env.admin.list_audit_entries()] == ["refused", "failed"]


@pytest.mark.parametrize("source", ["cluster", "file"])
def test_read_only_mode_rejects_actions_and_previews_commands(env, settings, source):
    actions = create_action_cases(env)
    settings.KUEUEUI_ACTIONS, settings.KUEUEUI_SOURCE, settings.KUEUEUI_KUBECONFIG = False, source, "/no/cluster"
    operator = ApiUser("", create_operator_client())

    for action, parameters, _ in actions:
        assert operator.submit_action(action, 403, **parameters)["code"] == "read_only"
        preview = operator.preview_action(action, **parameters)
        assert not preview["validated"]
        assert "kubectl" in preview["command"] or action == "deactivate"  # its Workload is already inactive
        page = operator.client.get(f"/console/actions/{action}/", parameters)
        assert (page.status_code, 'id="apply"' in page.text) == (200, False)

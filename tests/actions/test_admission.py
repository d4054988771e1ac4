"""Tests that admission control evaluates the actor, with real ValidatingAdmissionPolicies."""

import time

import msgspec
import pytest
import time_machine
from django.test import Client

from kueueui.accounts import sessions
from kueueui.accounts.actor import Actor
from kueueui.actions import dispatcher, submission
from kueueui.actions.models import AuditEntry, Run
from kueueui.actions.requester import Requester
from kueueui.cluster.users import User
from kueueui.mirror.lease import LeaseHandle
from tests.actions.environment import LIST_WORKLOADS, PATCH_JOBS, PATCH_WORKLOADS, ActionEnvironment, ApiUser
from tests.actions.test_activation import assert_reactivated, create_timed_out_workload
from tests.actions.test_bulk import DEACTIVATED_GROUP, get_active_flags
from tests.actions.test_pages import build_form_data
from tests.actions.test_relabel import PRIORITY_LABEL, get_labels
from tests.cluster.kubeconfigs import fetch_user_info, write_kubeconfig
from tests.harness import make_unique_name, wait_until
from tests.harness.policies import enforce_policy


def create_oidc_user(env, *rules):
    """Create a user of the group "team" who has a session but no Kubernetes token, as after an OIDC sign-in."""
    actor, client = Actor(User(make_unique_name("sso"), groups=("team", "system:authenticated"))), Client()
    for rule in rules:
        env.cluster.grant_rules(actor.name, rule, namespace=env.namespace)
    session = client.session
    session.update({"actor": msgspec.json.encode(actor).decode(), "grant": sessions._compute_grant(actor), "token": ""})
    session.save()
    return ApiUser(actor.name, client)


def create_session_user(env, *rules):
    user = env.create_user(*rules)
    user.client = Client()
    user.client.post("/sign-in/", {"token": env.cluster.tokens[user.name]})
    return user


@pytest.mark.parametrize(
    ("credential", "reason"),
    [("bearer token", "Invalid"), ("session token", "Forbidden"), ("impersonation", "Invalid")],
)
def test_policy_that_denies_user_a_class_also_denies_the_console(env, settings, create_kubeconfig, credential, reason):
    urgent, allowed, job = env.create_priority_class(9), env.create_priority_class(1), env.create_job("train")
    env.sync_mirror()
    if credential == "impersonation":
        settings.KUEUEUI_KUBECONFIG = create_kubeconfig(env.cluster, "read", "actions", may_impersonate=True)
        user = create_oidc_user(env, LIST_WORKLOADS, PATCH_JOBS)
        is_user = '"team" in request.userInfo.groups'
    else:
        create_user = (
            env.create_user if credential == "bearer token" else lambda *rules: create_session_user(env, *rules)
        )
        user = create_user(LIST_WORKLOADS, PATCH_JOBS)
        is_user = f'request.userInfo.username == "{user.name}"'
    denied = f'{is_user} && object.metadata.labels[?"{PRIORITY_LABEL}"].orValue("") == "{urgent}"'
    parameters = {"namespace": env.namespace, "kind": "Job", "name": "train"}

    with enforce_policy(env.cluster, env.namespace, "batch", "jobs", denied, reason):
        for dry_run in (True, False):
            error = user.submit_action(
                "change-priority-class", 409, dry_run=dry_run, priority_class=urgent, **parameters
            )
            assert "denied" in error["message"]
        assert PRIORITY_LABEL not in get_labels(env, job)
        user.submit_action("change-priority-class", priority_class=allowed, **parameters)
        assert get_labels(env, job)[PRIORITY_LABEL] == allowed
        env.admin.submit_action("change-priority-class", priority_class=urgent, **parameters)
        assert get_labels(env, job)[PRIORITY_LABEL] == urgent


def test_denied_reactivation_does_not_change_status(env):
    workload = create_timed_out_workload(env)
    env.sync_mirror()
    denied_user, allowed_user = (env.create_user(LIST_WORKLOADS, PATCH_WORKLOADS) for _ in range(2))
    denied = f'request.userInfo.username == "{denied_user.name}"'
    target = {"namespace": env.namespace, "workload": "train"}

    with enforce_policy(env.cluster, env.namespace, "kueue.x-k8s.io", "workloads", denied):
        denied_user.submit_action("reactivate", 409, **target)
        assert env.get_resource_version(workload) == workload["metadata"]["resourceVersion"]
        allowed_user.submit_action("reactivate", **target)

    assert_reactivated(env, workload)


def test_user_without_token_gets_command_when_dashboard_has_only_shipped_roles(env):
    workload = env.create_workload("train")
    env.sync_mirror()
    user = create_oidc_user(env, LIST_WORKLOADS, PATCH_WORKLOADS)
    target = {"namespace": env.namespace, "workload": "train"}

    preview, error = user.preview_action("deactivate", **target), user.submit_action("deactivate", 403, **target)
    page = user.client.get("/console/actions/deactivate/", target).text

    assert (preview["plan"], preview["validated"], preview["manual_command"]) == (None, False, preview["command"])
    assert (error["code"], error["message"].endswith(preview["command"])) == ("cannot_impersonate", True)
    assert ('id="manual-command"' in page, 'id="apply"' in page) == (True, False)
    assert env.get_resource_version(workload) == workload["metadata"]["resourceVersion"]


def test_user_without_token_reactivates_with_status_reset_and_spec_command(env):
    workload = create_timed_out_workload(env)
    env.sync_mirror()
    user = create_oidc_user(env, LIST_WORKLOADS, PATCH_WORKLOADS)
    path, target = "/console/actions/reactivate/", {"namespace": env.namespace, "workload": "train"}

    page = user.client.post(path, build_form_data(user.client.get(path, target))).text

    (entry,) = user.list_audit_entries()
    assert "To finish, run the command" in page
    assert [write["subresource"] for write in entry["writes"]] == ["status", "status"]
    assert entry["suggested_command"].endswith("""train --type=merge -p '{"spec":{"active":true}}'""")
    assert "status" not in entry["suggested_command"]
    assert get_active_flags(env, workload) == [False]
    env.cluster.patch(workload, {"spec": {"active": True}})
    assert_reactivated(env, workload)


def test_user_without_token_gets_command_for_every_job_of_group(env):
    for name in ("first", "second"):
        env.create_workload(name, spec={"active": False})
    env.sync_mirror()

    error = create_oidc_user(env, LIST_WORKLOADS, PATCH_WORKLOADS).submit_action(
        "reactivate", 403, group=DEACTIVATED_GROUP
    )

    assert error["message"].count("kubectl") == 2


def test_token_of_another_identity_is_not_used(env):
    actor = Actor(User("submitter", groups=("system:authenticated",)))

    assert Requester(actor, env.cluster.tokens["submitter"]).client is not None
    assert [Requester(actor, token).client for token in (env.cluster.tokens["admin"], "expired")] == [None, None]


def test_dashboard_that_impersonates_uses_token_of_actor_and_no_second_impersonation(cluster, settings, tmp_path):
    settings.KUEUEUI_KUBECONFIG = write_kubeconfig(
        cluster, tmp_path, {"token": cluster.tokens["admin"], "as": "viewer"}
    )
    actor = Actor(User("submitter"))

    assert fetch_user_info(Requester(actor, cluster.tokens["submitter"]).client)["username"] == "submitter"
    assert Requester(actor).client is None


def test_worker_gives_command_for_entry_whose_token_was_lost(env, monkeypatch):
    monkeypatch.setattr(submission, "INLINE_BATCH_SIZE", 1)
    workloads = [env.create_workload(name, spec={"active": False}) for name in ("first", "second")]
    env.sync_mirror()
    run = env.admin.submit_action("reactivate", group=DEACTIVATED_GROUP)
    dispatcher.dispatch_actions(LeaseHandle("actions"))
    assert env.admin.get_outcome(run)["counts"] == {"done": 1, "pending": 1}

    with time_machine.travel(time.time() + dispatcher.RUN_LEASE_SECONDS):
        dispatcher.dispatch_actions(LeaseHandle("actions"))

    entry = env.admin.get_outcome(run)["results"][0]
    assert (entry["code"], "kubectl" in entry["suggested_command"]) == ("cannot_impersonate", True)
    assert get_active_flags(env, *workloads) == [entry["name"] != name for name in ("first", "second")]
    assert env.cluster.tokens["admin"] not in str([*Run.objects.values(), *AuditEntry.objects.values()])


def test_background_writes_use_token_of_actor(cluster, serve, create_kubeconfig):
    env, job_count = ActionEnvironment(cluster), submission.INLINE_BATCH_SIZE + 2
    workloads = [env.create_workload(f"job-{number}", spec={"active": False}) for number in range(job_count)]
    user = cluster.create_user()
    cluster.grant_rules(user, LIST_WORKLOADS, PATCH_WORKLOADS, namespace=env.namespace)
    kubeconfig = create_kubeconfig(cluster, "read", "actions")
    dashboard = serve("--kubeconfig", kubeconfig, "--namespace", env.namespace, env={"KUEUEUI_EVENTS": "false"})
    denied = f'request.userInfo.username != "{user}"'

    with enforce_policy(cluster, env.namespace, "kueue.x-k8s.io", "workloads", denied):
        body = {"group": DEACTIVATED_GROUP}
        run = dashboard.post("/api/v1/actions/reactivate", json=body, token=cluster.tokens[user]).json()
        wait_until(lambda: dashboard.get(f"/api/v1/actions/runs/{run['id']}").json()["finished"])

    assert get_active_flags(env, *workloads) == [True] * job_count

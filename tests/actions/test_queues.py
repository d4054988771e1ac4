"""Tests of the resume-queue and create-local-queue actions."""

import pytest


@pytest.mark.parametrize("kind", ["ClusterQueue", "LocalQueue"])
def test_resume_queue_clears_stop_policy(versioned_env, kind):
    env = versioned_env
    local_queue = env.create_local_queue("held")
    queue = env.cluster.patch(
        local_queue if kind == "LocalQueue" else env.cluster_queue, {"spec": {"stopPolicy": "Hold"}}
    )
    env.create_workload("train", queue="held")
    env.sync_mirror()
    target = {"kind": kind.lower()} | {key: queue["metadata"].get(key, "") for key in ("name", "namespace")}

    assert env.admin.preview_action("resume-queue", **target)["summary"] == "The job would start."
    assert env.admin.submit_action("resume-queue", **target)["counts"] == {"done": 1}

    assert env.cluster.get(queue)["spec"]["stopPolicy"] == "None"
    assert env.admin.submit_action("resume-queue", **target)["counts"] == {"unchanged": 1}
    env.admin.submit_action("resume-queue", 404, **target | {"name": "absent"})


def test_create_local_queue_is_idempotent_and_validates_parameters(versioned_env):
    env = versioned_env
    env.create_workload("train", queue="new")
    env.sync_mirror()
    parameters = {"namespace": env.namespace, "name": "new", "cluster_queue": env.cluster_queue_name}

    preview = env.admin.preview_action("create-local-queue", **parameters)
    env.admin.submit_action("create-local-queue", **parameters)

    assert (preview["summary"], preview["warnings"]) == ("The job would start.", [])
    created = env.cluster.get(env.cluster.build_kueue_object("LocalQueue", "new", env.namespace))
    assert created["spec"]["clusterQueue"] == env.cluster_queue_name
    assert env.admin.submit_action("create-local-queue", **parameters)["counts"] == {"unchanged": 1}
    env.admin.submit_action("create-local-queue", 409, **parameters | {"cluster_queue": "other"})
    assert (
        "not found"
        in env.admin.submit_action("create-local-queue", 409, **parameters | {"namespace": "absent"})["message"]
    )
    for invalid_parameters in ({"name": "New"}, {"namespace": "../x"}, {"cluster_queue": ""}):
        env.admin.submit_action("create-local-queue", 400, **parameters | invalid_parameters)


def test_preview_warns_of_default_name_and_unknown_cluster_queue(env):
    env.sync_mirror()

    preview = env.admin.preview_action(
        "create-local-queue", namespace=env.namespace, name="default", cluster_queue="typo"
    )

    default_name_warning, unknown_queue_warning = preview["warnings"]
    assert "captures every later job" in default_name_warning
    assert 'No ClusterQueue "typo"' in unknown_queue_warning


@pytest.mark.parametrize(
    ("selector", "is_excluded"),
    [(None, True), ({"matchLabels": {"tier": "gold"}}, True), ({"matchLabels": {"tier": "silver"}}, False)],
)
def test_create_local_queue_warns_when_namespace_selector_excludes_namespace(env, selector, is_excluded):
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": env.namespace}}
    env.cluster.patch(namespace, {"metadata": {"labels": {"tier": "silver"}}})
    env.cluster.patch(env.cluster_queue, {"spec": {"namespaceSelector": selector}})
    env.sync_mirror()
    parameters = {"namespace": env.namespace, "name": "new", "cluster_queue": env.cluster_queue_name}

    for dry_run in (True, False):
        warnings = env.admin.submit_action("create-local-queue", dry_run=dry_run, **parameters)["warnings"]
        assert ["does not match the namespace" in warning for warning in warnings] == [True] * is_excluded

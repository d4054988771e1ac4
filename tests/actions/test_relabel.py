"""Tests of the change-queue and change-priority-class actions."""

import pytest

from tests import builders
from tests.actions.environment import LIST_WORKLOADS, PATCH_JOBS, build_canary_pod_set

QUEUE_LABEL, PRIORITY_LABEL = builders.KUEUE_PREFIX + "queue-name", builders.KUEUE_PREFIX + "priority-class"


def get_labels(env, manifest):
    return env.cluster.get(manifest)["metadata"]["labels"]


def create_pod_group_member(env, name):
    labels = {builders.KUEUE_PREFIX + "pod-group-name": "ring", QUEUE_LABEL: "typo"}
    annotations = {builders.KUEUE_PREFIX + "pod-group-total-count": "2"}
    spec = {"schedulingGates": [{"name": builders.KUEUE_PREFIX + "admission"}]}
    pod = builders.build_pod(name, spec=spec, namespace=env.namespace, labels=labels, annotations=annotations)
    return env.create_object(pod | {"status": {}})


def create_evicted_job(env, label):
    """Create a Job with the queue label `label`, and its evicted Workload in the queue "held"."""
    env.create_local_queue("held", stopPolicy="HoldAndDrain")
    job = env.create_job("train", queue=label)
    status = {"conditions": [builders.build_condition("Evicted", True, "LocalQueueStopped")]}
    workload = env.create_workload("job-train", queue="held", owner=job, status=status)
    env.sync_mirror()
    return job, workload


@pytest.mark.parametrize("label", ["held", "batch"])
def test_change_queue_patches_workload_of_evicted_job(versioned_env, label):
    env = versioned_env
    job, workload = create_evicted_job(env, label)
    parameters = {"namespace": env.namespace, "kind": "Job", "name": "train", "queue": "batch"}

    preview = env.admin.preview_action("change-queue", **parameters)
    env.admin.submit_action("change-queue", plan=preview["plan"], **parameters)

    assert (preview["summary"], '"queueName":"batch"' in preview["command"]) == ("The job would start.", True)
    assert (get_labels(env, job)[QUEUE_LABEL], env.cluster.get(workload)["spec"]["queueName"]) == ("batch", "batch")


def test_evicted_job_is_not_relabelled_by_user_who_may_not_patch_its_workload(env):
    job, _ = create_evicted_job(env, "held")
    user = env.create_user(LIST_WORKLOADS, PATCH_JOBS)
    parameters = {"namespace": env.namespace, "kind": "Job", "name": "train", "queue": "batch"}

    assert "may not patch workloads" in user.submit_action("change-queue", 403, **parameters)["message"]

    assert get_labels(env, job)[QUEUE_LABEL] == "held"
    assert "queueName" in user.client.get("/console/actions/change-queue/", parameters).text


def test_job_running_in_another_queue_than_its_label_is_not_reported_as_moved(env):
    env.create_local_queue("other")
    job = env.create_job("train", queue="other", suspend=False)
    env.create_workload("job-train", owner=job, status=env.build_admitted_status())
    env.sync_mirror()

    error = env.admin.submit_action(
        "change-queue", 409, namespace=env.namespace, kind="Job", name="train", queue="other"
    )

    assert "deactivate it, which deletes its pods" in error["message"]


def test_change_queue_patches_job_label_or_ownerless_workload_spec(versioned_env):
    env = versioned_env
    job = env.create_job("train", queue="typo", annotations={"meta.helm.sh/release-name": "training"})
    owned, ownerless = (
        env.create_workload("job-train", queue="typo", owner=job),
        env.create_workload("ownerless", queue="typo"),
    )
    env.sync_mirror()
    parameters = {"namespace": env.namespace, "queue": "batch"}

    preview = env.admin.preview_action("change-queue", kind="JOB", name="train", **parameters)
    env.admin.submit_action("change-queue", kind="Workload", name="job-train", **parameters)
    env.admin.submit_action("change-queue", kind="workload", name="ownerless", **parameters)

    assert preview["summary"] == "The job would start."
    assert "Helm manages the Job" in preview["warnings"][0]
    assert get_labels(env, job)[QUEUE_LABEL] == "batch"
    assert [env.cluster.get(workload)["spec"]["queueName"] for workload in (owned, ownerless)] == ["typo", "batch"]
    assert env.admin.submit_action("change-queue", kind="job", name="train", **parameters)["counts"] == {"unchanged": 1}


def test_change_queue_patches_every_pod_of_group(env):
    pods = [create_pod_group_member(env, name) for name in ("a", "b")]
    env.sync_mirror()
    parameters = {"namespace": env.namespace, "kind": "Pod", "name": "a", "queue": "batch"}

    assert env.admin.preview_action("change-queue", **parameters)["summary"] == "The job would start."
    env.admin.submit_action("change-queue", **parameters)

    assert [get_labels(env, pod)[QUEUE_LABEL] for pod in pods] == ["batch", "batch"]


def test_relabel_requires_pending_job_and_existing_queue(versioned_env):
    env = versioned_env
    env.create_local_queue("other")
    priority_class = env.create_priority_class(9)
    reserved, started = env.create_job("reserved"), env.create_job("started")
    env.create_job("pending")
    env.create_workload("job-reserved", owner=reserved, status=env.build_admitted_status())
    env.create_workload("ownerless", status=env.build_admitted_status())
    env.sync_mirror()
    env.cluster.patch(started, {"spec": {"suspend": False}})  # not synced to the mirror

    for kind, name in (("Job", "reserved"), ("Job", "started"), ("Workload", "ownerless")):
        target = {"namespace": env.namespace, "kind": kind, "name": name}
        for action, parameters in (
            ("change-queue", {"queue": "other"}),
            ("change-priority-class", {"priority_class": priority_class}),
        ):
            assert "only a pending job's" in env.admin.submit_action(action, 409, **target, **parameters)["message"]
    error = env.admin.submit_action(
        "change-queue", 409, namespace=env.namespace, kind="Job", name="pending", queue="typo"
    )
    assert 'Choose from "batch" and "other"' in error["message"]


def test_change_priority_class_patches_label_except_on_v1beta1(versioned_env):
    env = versioned_env
    priority_class, job = env.create_priority_class(9), env.create_job("train", "urgnet")
    env.sync_mirror()
    parameters = {"namespace": env.namespace, "kind": "Job", "name": "train", "priority_class": priority_class}

    if env.is_v1beta1:
        assert "immutable" in env.admin.submit_action("change-priority-class", 409, **parameters)["message"]
        assert get_labels(env, job)[PRIORITY_LABEL] == "urgnet"
    else:
        assert env.admin.preview_action("change-priority-class", **parameters)["jobs"][0]["after"]["priority"] == 9
        env.admin.submit_action("change-priority-class", 409, **parameters | {"priority_class": "absent"})
        env.admin.submit_action("change-priority-class", **parameters)
        assert get_labels(env, job)[PRIORITY_LABEL] == priority_class


def test_change_priority_class_sets_class_and_priority_on_ownerless_workload(versioned_env):
    env = versioned_env
    priority_class = env.create_priority_class(9)
    env.create_workload("holder", status=env.build_admitted_status())
    env.create_workload("ahead", cpu=2, priority=5)
    workload = env.create_workload("ownerless", cpu=2)
    env.sync_mirror()
    parameters = {"namespace": env.namespace, "kind": "Workload", "name": "ownerless", "priority_class": priority_class}

    (job,) = env.admin.preview_action("change-priority-class", **parameters)["jobs"]
    env.admin.submit_action("change-priority-class", **parameters)

    assert (job["before"]["position"], job["after"]["position"]) == (2, 1)
    spec = env.cluster.get(workload)["spec"]
    class_name = spec["priorityClassName"] if env.is_v1beta1 else spec["priorityClassRef"]["name"]
    assert (spec["priority"], class_name) == (9, priority_class)


def test_change_priority_class_returns_409_when_workload_uses_pod_priority_class(env):
    priority_class, job = (
        env.create_priority_class(9),
        env.create_job("train", pods=build_canary_pod_set(priorityClassName="pods")),
    )
    reference = {"group": "scheduling.k8s.io", "kind": "PriorityClass", "name": "pods"}
    env.create_workload("job-train", owner=job, spec={"priorityClassRef": reference})
    env.sync_mirror()

    parameters = {"namespace": env.namespace, "kind": "Job", "name": "train", "priority_class": priority_class}

    assert "ignore the label" in env.admin.submit_action("change-priority-class", 409, **parameters)["message"]

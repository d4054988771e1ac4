"""Tests of the actions whose effect depends on Kueue's controllers, against a real Kueue."""

import pytest

from tests.actions.environment import KUEUE_GROUP, LIST_WORKLOADS, PATCH_WORKLOADS
from tests.harness import OPERATOR_TOKEN, make_unique_name, wait_until

TIMEOUT_SECONDS = 60


@pytest.fixture(scope="module")
def dashboard(kueue_cluster, module_serve, create_kubeconfig):
    return module_serve("--kubeconfig", create_kubeconfig(kueue_cluster, "read", "actions"))


@pytest.fixture
def namespace(kueue_cluster):
    return kueue_cluster.create_namespace()


def post_action(dashboard, action, expected_status=200, token=OPERATOR_TOKEN, **body):
    response = dashboard.post(f"/api/v1/actions/{action}", json=body, token=token)
    assert response.status_code == expected_status, response.text
    return response.json()


def apply_previewed_action(dashboard, action, **body):
    preview = post_action(dashboard, action, dry_run=True, **body)
    return preview, post_action(dashboard, action, plan=preview["plan"], **body)


def wait_for_verdict(dashboard, job, expected):
    """Wait until the state of `job` or the code of its first cause is `expected`."""
    path = f"/api/v1/jobs/{job['metadata']['namespace']}/{job['kind'].lower()}/{job['metadata']['name']}"

    def has_expected_verdict():
        verdict = dashboard.get(path).json()
        return expected in (verdict.get("state"), *(cause["code"] for cause in verdict.get("causes", ())[:1]))

    wait_until(has_expected_verdict, TIMEOUT_SECONDS, interval=0.2)


@pytest.mark.parametrize("eviction", ["drain", "deactivation"])
def test_evicted_job_starts_in_new_queue(kueue_cluster, dashboard, namespace, eviction):
    old_queue, new_queue = (kueue_cluster.create_queue(namespace, name) for name in ("batch", "idle"))
    job, target = kueue_cluster.create_job(namespace, "train"), {"namespace": namespace, "workload": "train"}
    wait_for_verdict(dashboard, job, "running")
    if eviction == "drain":
        kueue_cluster.patch(old_queue, {"spec": {"stopPolicy": "HoldAndDrain"}})
    else:
        apply_previewed_action(dashboard, "deactivate", **target)
    kueue_cluster.wait_for_workload(job, Evicted=True, QuotaReserved=False)
    parameters = {"namespace": namespace, "kind": "Job", "name": "train", "queue": "idle"}
    wait_until(lambda: post_action(dashboard, "change-queue", dry_run=True, **parameters))

    preview, _ = apply_previewed_action(dashboard, "change-queue", **parameters)
    if eviction == "deactivation":
        preview, _ = apply_previewed_action(dashboard, "reactivate", **target)

    assert preview["summary"] == "The job would start."
    workload = kueue_cluster.wait_for_workload(job, Admitted=True)
    assert workload["status"]["admission"]["clusterQueue"] == new_queue["metadata"]["name"]
    wait_for_verdict(dashboard, job, "running")


def test_job_that_started_after_preview_keeps_its_pod(kueue_cluster, dashboard, namespace):
    queue = kueue_cluster.create_queue(namespace, stopPolicy="Hold")
    job, target = kueue_cluster.create_job(namespace, "train"), {"namespace": namespace, "workload": "train"}
    preview = wait_until(lambda: post_action(dashboard, "deactivate", dry_run=True, **target))
    kueue_cluster.patch(queue, {"spec": {"stopPolicy": "None"}})
    wait_for_verdict(dashboard, job, "running")

    error = post_action(dashboard, "deactivate", 409, plan=preview["plan"], **target)["error"]

    assert (error["code"], kueue_cluster.wait_for_workload(job)["spec"]["active"]) == ("stale_plan", True)


@pytest.mark.parametrize("sends_spec_write", ["dashboard", "user"])
def test_user_without_status_permission_reactivates_timed_out_job(
    kueue_cluster, dashboard, namespace, sends_spec_write
):
    kueue_cluster.create_queue(namespace)
    job = kueue_cluster.create_job(namespace, "train", labels={f"{KUEUE_GROUP}/max-exec-time-seconds": "4"})
    kueue_cluster.wait_for_workload(job, Evicted=True, QuotaReserved=False, Requeued=False)
    wait_for_verdict(dashboard, job, "execution-time-exceeded")
    user, target = kueue_cluster.create_user(), {"namespace": namespace, "workload": "train"}
    kueue_cluster.grant_rules(user, LIST_WORKLOADS, PATCH_WORKLOADS, namespace=namespace)

    if sends_spec_write == "dashboard":
        apply_previewed_action(dashboard, "reactivate", token=kueue_cluster.tokens[user], **target)
    else:
        # The order for a user whom the dashboard cannot impersonate: both status writes, and the spec write last.
        workload = kueue_cluster.wait_for_workload(job)
        writes = post_action(dashboard, "reactivate", dry_run=True, **target)["changes"][0]["writes"]
        path, headers = kueue_cluster.get_object_path(workload), {"Content-Type": "application/json-patch+json"}
        for write in (write for write in writes if write["subresource"]):
            kueue_cluster.request("PATCH", f"{path}/status", json=write["body"], headers=headers)
        wait_for_verdict(dashboard, job, "deactivated")
        kueue_cluster.patch(workload, {"spec": {"active": True}})

    kueue_cluster.wait_for_workload(job, Admitted=True)


def test_outcome_lists_job_that_priority_change_preempted(kueue_cluster, dashboard, namespace):
    kueue_cluster.create_queue(namespace, cpu=1, preemption={"withinClusterQueue": "LowerPriority"})
    class_name = make_unique_name("urgent")
    kueue_cluster.create(kueue_cluster.build_kueue_object("WorkloadPriorityClass", class_name, value=9))
    wait_for_verdict(dashboard, kueue_cluster.create_job(namespace, "victim"), "running")
    job = kueue_cluster.create_job(namespace, "train")
    kueue_cluster.wait_for_workload(job, QuotaReserved=False)
    wait_for_verdict(dashboard, job, "quota-in-use")

    _, run = apply_previewed_action(
        dashboard, "change-priority-class", namespace=namespace, kind="Job", name="train", priority_class=class_name
    )
    wait_for_verdict(dashboard, job, "running")

    outcome = dashboard.get(f"/api/v1/actions/runs/{run['id']}").json()
    assert outcome["summary"] == "The job started. Kueue preempted 1 other job to make room."
    assert [verdict["name"] for verdict in outcome["preempted_jobs"]] == ["victim"]


def test_scale_command_stops_deployment_whose_pod_deactivation_would_only_replace(kueue_cluster, dashboard, namespace):
    kueue_cluster.create_queue(namespace)
    container = {"name": "main", "image": "runner", "resources": {"requests": {"cpu": "1"}}}
    template = {"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [container]}}
    metadata = {"name": "web", "namespace": namespace, "labels": {f"{KUEUE_GROUP}/queue-name": "batch"}}
    spec = {"selector": {"matchLabels": {"app": "web"}}, "template": template}
    kueue_cluster.create({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec})

    def list_pods():
        return kueue_cluster.list_objects("v1", "Pod", namespace)

    (pod,) = wait_until(list_pods, TIMEOUT_SECONDS)
    wait_for_verdict(dashboard, pod, "running")
    kueue_cluster.patch(kueue_cluster.wait_for_workload(pod), {"spec": {"active": False}})
    (replacement,) = wait_until(
        lambda: [item for item in list_pods() if item["metadata"]["uid"] != pod["metadata"]["uid"]], TIMEOUT_SECONDS
    )
    wait_for_verdict(dashboard, replacement, "running")

    error = post_action(dashboard, "deactivate", 409, namespace=namespace, workload=replacement["metadata"]["name"])

    kueue_cluster.run_kubectl(*error["error"]["message"].partition("Command: kubectl ")[2].split(), check=True)
    # Kueue keeps its finalizer on the pod of an inactive Workload, so that pod's object outlives its containers.
    wait_until(lambda: {item["metadata"]["uid"] for item in list_pods()} <= {pod["metadata"]["uid"]}, TIMEOUT_SECONDS)

"""A dashboard on a real manager and two real workers. It takes 9 minutes: a dispatcher's round lasts 5.

With RECORD_MULTIKUEUE set, the run rewrites tests/recordings/multikueue-incremental, which CI replays.
"""

import json
from contextlib import ExitStack

import pytest

from tests.builders import KUEUE_PREFIX, build_pod_set, build_resource_group
from tests.harness import wait_until
from tests.harness.environment import KUEUE_OPERATORS
from tests.harness.kubelets import RUN_SECONDS_ANNOTATION
from tests.harness.receivers import WebhookReceiver
from tests.multikueue.deployment import Deployment, create_queues

pytestmark = pytest.mark.kueue

RUNNING = "running", []
WEST_UNREACHABLE = "blocked", [("worker-unreachable", "west")]
BUSY_EAST, BUSY_WEST = (("waiting", [("quota-in-use", name)]) for name in ("east", "west"))
HELD, NO_NAMESPACE, NO_QUEUE = {"stopPolicy": "Hold"}, {"has_namespace": False}, {"has_local_queue": False}
FULL = {"cpu": 2}  # the quota of one job


@pytest.fixture
def deployment(tmp_path):
    if not (KUEUE_OPERATORS / "jobset/manager").exists():
        pytest.skip("KUEUE_OPERATORS has no binary for jobset")
    with ExitStack() as stack:
        yield Deployment(stack, tmp_path)


@pytest.fixture
def webhook():
    with WebhookReceiver() as receiver:
        yield receiver


def create_teams(deployment):
    manager, east, west = deployment.manager, *deployment.workers.values()
    deployment.create_team("no-namespace", east=NO_NAMESPACE, west=NO_NAMESPACE)
    deployment.create_team("held-or-small", east=HELD, west={"cpu": 1})
    deployment.create_team("too-large", "east", east={"cpu": 1})
    deployment.create_team("busy", east=HELD, west=FULL)
    deployment.create_team("behind-dispatched", "east", east=FULL)
    deployment.create_team("one-unreachable", east=FULL)
    deployment.create_team("dead-kueue", "east", east=FULL)
    deployment.create_team("preempted", "west", west=FULL | {"preemption": {"withinClusterQueue": "LowerPriority"}})
    deployment.create_team("refused", "west")
    deployment.create_team("jobset", east=NO_QUEUE, west=NO_QUEUE)
    deployment.create_team("moved-in", manager=NO_QUEUE)
    deployment.create_team("moved-out", manager=HELD)
    for team in ("bad-image", "no-node", "no-class", "manager-class", "short"):
        deployment.create_team(team, "east")
    create_queues(manager, "local", has_namespace=False)
    manager.create(manager.build_kueue_object("LocalQueue", "local", "moved-out", spec={"clusterQueue": "local"}))
    pod_class = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "high"}}
    manager.create(pod_class | {"value": 9})
    manager.create(manager.build_kueue_object("WorkloadPriorityClass", "manager-only", value=5))
    west.create(west.build_kueue_object("WorkloadPriorityClass", "urgent", value=100))
    for worker, team in ((west, "busy"), (east, "one-unreachable"), (east, "dead-kueue")):
        worker.wait_for_workload(worker.create_job(team, "local-job", cpu=2), Admitted=True)
    deployment.wait_for_queue("moved-out", "local")


def submit_troubled_jobs(deployment):
    """Submit the job "train" in each of several namespaces. Return the expected state and causes, by namespace."""
    manager = deployment.manager
    manager.wait_for_workload(deployment.submit_job("behind-dispatched", "holder"), Admitted=True)
    for team in ("no-namespace", "held-or-small", "too-large", "busy", "behind-dispatched", "dead-kueue"):
        deployment.submit_job(team)
    deployment.submit_job("preempted")
    deployment.submit_job("bad-image", image="runner:missing")
    deployment.submit_job("no-node", nodeSelector={"accelerator": "absent"})
    deployment.submit_job("no-class", priorityClassName="high")
    deployment.submit_job("manager-class", labels={KUEUE_PREFIX + "priority-class": "manager-only"})
    deployment.submit_job("short", annotations={RUN_SECONDS_ANNOTATION: "8"})
    manager.patch(deployment.submit_job("moved-out"), {"metadata": {"labels": {KUEUE_PREFIX + "queue-name": "local"}}})
    deployment.submit_job("moved-in")
    manager.create(manager.build_kueue_object("LocalQueue", "batch", "moved-in", spec={"clusterQueue": "moved-in"}))
    pod_set = build_pod_set(spec={"restartPolicy": "Never", "nodeSelector": {"rack": "absent"}})
    template = {"spec": {"parallelism": 1, "completions": 1, "template": pod_set["template"]}}
    metadata = {"name": "train", "namespace": "jobset", "labels": {KUEUE_PREFIX + "queue-name": "batch"}}
    spec = {"replicatedJobs": [{"name": "workers", "replicas": 2, "template": template}]}
    manager.create({"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": metadata, "spec": spec})
    return {
        "no-namespace": ("blocked", [("worker-namespace-missing", "east"), ("worker-namespace-missing", "west")]),
        "held-or-small": ("blocked", [("cluster-queue-stopped", "east"), ("exceeds-max-quota", "west")]),
        "too-large": ("blocked", [("exceeds-max-quota", "east")]),
        "busy": BUSY_WEST,
        "behind-dispatched": BUSY_EAST,
        "dead-kueue": BUSY_EAST,
        "later-round": ("waiting", [("awaiting-kueue", "west")]),
        "jobset": ("blocked", [("local-queue-missing", "east"), ("local-queue-missing", "west")]),
        "moved-in": ("blocked", [("managed-by-mismatch", None), ("admission-check-rejected", None)]),
        "moved-out": ("blocked", [("managed-by-mismatch", None)]),
        "bad-image": ("blocked", [("image-pull-failing", "east")]),
        "no-node": ("blocked", [("pods-unschedulable", "east")]),
        "no-class": ("blocked", [("priority-class-missing", "east")]),
        "manager-class": RUNNING,
        "preempted": RUNNING,
        "short": ("finished", []),
    }


def apply_remedies(deployment):
    """Return the expected state and causes afterwards, by namespace."""
    east, west = deployment.workers.values()
    deployment.run_remedy("no-class", "priority-class-missing", "east")
    deployment.run_remedy("held-or-small", "cluster-queue-stopped", "east")
    deployment.run_remedy("jobset", "local-queue-missing", "west")
    deployment.run_remedy("no-namespace", "worker-namespace-missing", "east")
    deployment.wait_for_verdict(
        "no-namespace", ("blocked", [("worker-namespace-missing", "west"), ("local-queue-missing", "east")])
    )
    deployment.run_remedy("no-namespace", "local-queue-missing", "east")
    larger_quota = {"spec": {"resourceGroups": [build_resource_group(standard={"cpu": 2})]}}
    east.patch(east.build_kueue_object("ClusterQueue", "too-large"), larger_quota)
    east.create_node(labels={"accelerator": "absent"})
    west.delete(west.list_objects("batch/v1", "Job", "busy")[0])
    deployment.delete_job("behind-dispatched", "holder")
    for team, queue in (("bad-image", "batch"), ("moved-in", "batch"), ("moved-out", "local")):
        deployment.delete_job(team)
        deployment.submit_job(team, queue=queue)
    west.create_job("preempted", "local-job", cpu=2, labels={KUEUE_PREFIX + "priority-class": "urgent"})
    teams = "no-class held-or-small no-namespace too-large no-node busy behind-dispatched bad-image moved-in moved-out"
    jobset = "blocked", [("pods-unschedulable", "west")]
    return dict.fromkeys(teams.split(), RUNNING) | {"jobset": jobset, "preempted": BUSY_WEST}


def assert_reports(deployment, webhook):
    """Assert that usage, notifications and Warning events have followed the verdicts."""
    report = deployment.dashboard.get("/api/v1/usage").json()["results"]
    job_counts = {row["namespace"]: row["jobs"] for row in report}
    assert [job_counts[team] for team in ("short", "busy", "jobset", "preempted", "outage")] == [1] * 5
    titles = [title.partition(":")[0] for title in webhook.titles]
    for team, predicate in (("short", "has finished"), ("preempted", "was preempted"), ("too-large", "is blocked")):
        assert titles.count(f"Job {team}/train {predicate}") == 1
    assert not {f"Job {team}/train is blocked" for team in ("short", "manager-class", "later-round")} & set(titles)
    assert "local-job" not in json.dumps(webhook.messages)
    events = deployment.manager.list_objects("v1", "Event", "too-large", fieldSelector="source=kueueui")
    assert [event["reason"] for event in events] == ["ExceedsMaxQuota"]
    for team in ("short", "manager-class", "later-round", "behind-dispatched"):
        assert "blocked" not in [entry["state"] for entry in deployment.get_timeline(team)], team


def test_troubles_are_shown_and_clear_and_outages_are_followed(deployment, serve, webhook, subtests):
    east, west = deployment.workers.values()
    worker_options = [f"--worker={name}={deployment.kubeconfig}" for name in deployment.workers]
    route = {"url": webhook.url, "on": ["blocked", "started", "preempted", "finished"]}
    env = {"KUEUEUI_NOTIFY": json.dumps([route])}
    deployment.dashboard = serve("--kubeconfig", deployment.kubeconfig, *worker_options, env=env)

    def verify_stage(stage, expected, timeout=45, recorded_workers=()):
        for team, verdict in expected.items():
            with subtests.test(stage, team=team):
                deployment.wait_for_verdict(team, verdict, timeout)
        if recorded_workers:
            deployment.record_stage(stage, expected, recorded_workers)

    deployment.create_secret("east")
    deployment.create_team("later-round", "long", east=HELD)
    deployment.create_team("outage", "west")
    deployment.wait_for_queue("outage")
    deployment.submit_job("outage")
    verify_stage("missing Secret", {"outage": WEST_UNREACHABLE})
    deployment.create_secret("west")
    verify_stage("Secret created", {"outage": RUNNING})
    deployment.submit_job("later-round")

    create_teams(deployment)
    verify_stage("troubles", submit_troubled_jobs(deployment), recorded_workers=["east", "west"])
    wait_until(lambda: any("too-large" in title for title in webhook.titles), 60)
    wait_until(lambda: "Job preempted/train has started" in webhook.titles, 60)
    verify_stage("fixed", apply_remedies(deployment), recorded_workers=["east", "west"])
    west.create_node(labels={"rack": "absent"})
    verify_stage("node added", {"jobset": RUNNING})
    assert [pod["status"]["phase"] for pod in west.list_objects("v1", "Pod", "jobset")] == ["Running"] * 2

    east.kueue.stop()
    dead_kueue = "blocked", [("kueue-not-running", "east"), ("quota-in-use", "east")]
    verify_stage("dead-kueue", {"dead-kueue": dead_kueue, "no-node": RUNNING}, 120, ["east", "west"])
    status = deployment.get_worker_status("east")
    assert (status["connected"], status["details"]["kueue_running"]) == (True, False)
    east.kueue.start()
    verify_stage("Kueue restarted", {"dead-kueue": BUSY_EAST}, timeout=120)

    verify_stage("second-round", {"later-round": RUNNING, "jobset": RUNNING}, 330, ["east", "west"])
    assert deployment.get_verdict("later-round")["cluster"] == "west"
    with subtests.test("reports"):
        assert_reports(deployment, webhook)

    west.stop_apiserver()
    verify_stage("disconnected", {"outage": WEST_UNREACHABLE})
    assert deployment.get_worker_status("west")["jobs_at_risk"] > 0
    deployment.submit_job("refused")
    deployment.submit_job("one-unreachable")
    lost_teams = "outage", "jobset", "later-round"
    wait_until(
        lambda: all("keeps its quota" in str(deployment.get_verdict(team)) for team in lost_teams), 60, interval=1
    )
    outage = dict.fromkeys((*lost_teams, "refused"), WEST_UNREACHABLE) | {"one-unreachable": BUSY_EAST}
    verify_stage("outage", outage | {"held-or-small": RUNNING}, recorded_workers=["east"])
    east.delete(east.list_objects("batch/v1", "Job", "one-unreachable")[0])
    verify_stage("holder deleted", {"one-unreachable": RUNNING})
    west.start_apiserver()
    verify_stage("reconnected", {"outage": RUNNING, "refused": RUNNING}, timeout=240)

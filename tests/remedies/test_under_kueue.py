"""Verdicts and remedies for situations that no recording has, under a real Kueue."""

from contextlib import suppress

import pytest

from tests.harness import ApiError, make_unique_name, wait_until
from tests.harness.crds import get_minor_version
from tests.harness.kubelets import RUN_SECONDS_ANNOTATION
from tests.remedies.live import LiveCluster

QUEUE_LABEL, PRIORITY_LABEL = "kueue.x-k8s.io/queue-name", "kueue.x-k8s.io/priority-class"
CONTAINER = {"name": "main", "image": "runner", "resources": {"requests": {"cpu": "1"}}}
SHORT_POD = {
    "metadata": {"annotations": {RUN_SECONDS_ANNOTATION: "0.1"}},
    "spec": {"restartPolicy": "Never", "containers": [CONTAINER]},
}


@pytest.fixture
def live(kueue_cluster):
    return LiveCluster(kueue_cluster)


@pytest.fixture
def namespace(kueue_cluster):
    return kueue_cluster.create_namespace()


def get_first_command(verdict):
    return next(remedy.command for remedy in verdict.causes[0].remedies if remedy.command)


def create_deployment(cluster, namespace, queue, container=CONTAINER):
    template = {"metadata": {"labels": {"app": "serve"}}, "spec": {"containers": [container]}}
    metadata = {"name": "serve", "namespace": namespace, "labels": {QUEUE_LABEL: queue}}
    spec = {"replicas": 2, "selector": {"matchLabels": {"app": "serve"}}, "template": template}
    return cluster.create({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec})


def drain_running_job(live, namespace):
    """Return a Job that was evicted from the queue "batch", in a namespace that also has the queue "idle"."""
    cluster_queue = live.cluster.create_queue(namespace)
    live.cluster.create_queue(namespace, "idle")
    job = live.cluster.create_job(namespace, "train")
    live.wait_for_verdict(namespace, "train", "running")
    live.cluster.patch(cluster_queue, {"spec": {"stopPolicy": "HoldAndDrain"}})
    live.cluster.wait_for_workload(job, Evicted=True, QuotaReserved=False)
    return job


@pytest.mark.parametrize("completions", [3, None])
def test_first_command_for_an_oversized_job_runs_all_of_its_pods(kueue_cluster, live, namespace, completions):
    kueue_cluster.create_queue(namespace, cpu=1)
    job = kueue_cluster.create_job(namespace, "train", parallelism=3, completions=completions, template=SHORT_POD)
    kueue_cluster.wait_for_workload(job, QuotaReserved=False)
    live.run_command(get_first_command(live.wait_for_verdict(namespace, "train", "blocked", "exceeds-max-quota")))
    kueue_cluster.wait_for_workload(job, Finished=True)
    assert kueue_cluster.get(job)["status"]["succeeded"] == 3


def test_relabelled_evicted_job_starts_after_its_remedy(kueue_cluster, live, namespace):
    job = drain_running_job(live, namespace)
    kueue_cluster.patch(job, {"metadata": {"labels": {QUEUE_LABEL: "idle"}}})
    verdict = live.wait_for_verdict(namespace, "train", "blocked", "queue-change-not-applied", "cluster-queue-stopped")
    assert kueue_cluster.wait_for_workload(job)["spec"]["queueName"] == "batch"
    live.run_command(get_first_command(verdict))
    assert live.wait_for_verdict(namespace, "train", "running").local_queue == "idle"


def test_evicted_job_is_moved_out_of_a_deleted_queue(kueue_cluster, live, namespace):
    drain_running_job(live, namespace)
    kueue_cluster.delete(kueue_cluster.build_kueue_object("LocalQueue", "batch", namespace))
    live.run_command(get_first_command(live.wait_for_verdict(namespace, "train", "blocked", "local-queue-missing")))
    verdict = live.wait_for_verdict(namespace, "train", "running")
    assert (verdict.local_queue, verdict.notes) == ("idle", ())


def test_relabelled_deployment_replaces_every_blocked_pod(kueue_cluster, live, namespace):
    kueue_cluster.create_queue(namespace)
    create_deployment(kueue_cluster, namespace, "btach")
    live.run_command(get_first_command(live.wait_for_verdict(namespace, "serve", "blocked", "local-queue-missing")))
    wait_until(lambda: [verdict.state for verdict in live.list_verdicts(namespace)] == ["running"] * 2, 90, interval=1)


def test_deployment_with_a_ready_replica_is_moved_out_of_a_deleted_queue(kueue_cluster, live, namespace):
    kueue_cluster.create_queue(namespace, "old", cpu=1)
    kueue_cluster.create_queue(namespace)
    deployment = create_deployment(kueue_cluster, namespace, "old")
    wait_until(lambda: kueue_cluster.get(deployment)["status"].get("readyReplicas") == 1, 60)
    kueue_cluster.delete(kueue_cluster.build_kueue_object("LocalQueue", "old", namespace))
    with pytest.raises(ApiError, match="immutable"):
        kueue_cluster.patch(deployment, {"metadata": {"labels": {QUEUE_LABEL: "batch"}}})
    live.run_command(get_first_command(live.wait_for_verdict(namespace, "serve", "blocked", "local-queue-missing")))

    def list_states():
        return [
            (verdict.state, verdict.local_queue) for verdict in live.list_verdicts(namespace) if not verdict.outcome
        ]

    wait_until(lambda: list_states() == [("running", "batch")] * 2, 90, interval=1)


def test_job_with_parallelism_zero_runs_after_its_remedy(kueue_cluster, live, namespace):
    kueue_cluster.create_queue(namespace)
    job = kueue_cluster.create_job(namespace, "train", parallelism=0)
    kueue_cluster.wait_for_workload(job, Admitted=True)
    live.run_command(get_first_command(live.wait_for_verdict(namespace, "train", "blocked", "scaled-to-zero")))
    wait_until(lambda: kueue_cluster.get(job)["status"].get("ready") == 1, 60)
    live.wait_for_verdict(namespace, "train", "running")


def test_jobs_of_a_cron_job_are_queued_after_its_remedy(kueue_cluster, live, namespace):
    kueue_cluster.create_queue(namespace)
    metadata = {"name": "nightly", "namespace": namespace, "labels": {QUEUE_LABEL: "batch"}}
    spec = {"schedule": "@yearly", "jobTemplate": {"spec": {"template": SHORT_POD}}}
    kueue_cluster.create({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": metadata, "spec": spec})

    def list_findings():
        findings = live.diagnose_namespace(namespace).build_catalog().findings
        return [finding for finding in findings if finding.subject.namespace == namespace]

    [finding] = list_findings()
    live.run_command(finding.remedies[0].command)
    assert list_findings() == []
    live.run_command(f"kubectl -n {namespace} create job first --from=cronjob/nightly")
    [job] = kueue_cluster.list_objects("batch/v1", "Job", namespace)
    assert kueue_cluster.wait_for_workload(job, Finished=True)["spec"]["queueName"] == "batch"


def test_job_starts_once_its_cohort_cycle_is_broken(start_kueue):
    # A cycle can crash Kueue when another test changes a namespace, so this test has its own cluster.
    cluster = start_kueue()
    live, namespace = LiveCluster(cluster), cluster.create_namespace()
    cluster.create_node()
    minor_version = get_minor_version(cluster.release)
    for name, parent in (("east", "west"), ("west", "east")):
        spec = {"parentName" if minor_version >= 13 else "parent": parent}
        cluster.create(cluster.build_kueue_object("Cohort", name, spec=spec))
    cluster.create_queue(namespace, **{"cohortName" if minor_version >= 15 else "cohort": "east"})
    cluster.wait_for_workload(cluster.create_job(namespace, "train"))
    for remedy in live.wait_for_verdict(namespace, "train", "blocked", "cohort-cycle").causes[0].remedies:
        live.run_command(remedy.command)
    live.wait_for_verdict(namespace, "train", "running")


@pytest.mark.parametrize("has_class", [False, True])
def test_verdict_predicts_whether_a_job_relabelled_with_a_missing_class_starts(
    kueue_cluster, live, namespace, has_class
):
    class_name = make_unique_name("low")
    kueue_cluster.create(kueue_cluster.build_kueue_object("WorkloadPriorityClass", class_name, value=0))
    kueue_cluster.create_queue(namespace, cpu=1)
    holder = kueue_cluster.create_job(namespace, "holder")
    kueue_cluster.wait_for_workload(holder, Admitted=True)
    job = kueue_cluster.create_job(namespace, "train", labels={PRIORITY_LABEL: class_name} if has_class else {})
    kueue_cluster.wait_for_workload(job, QuotaReserved=False)
    with suppress(ApiError):  # older releases refuse the change
        kueue_cluster.patch(job, {"metadata": {"labels": {PRIORITY_LABEL: "missing"}}})
    [verdict] = [verdict for verdict in live.list_verdicts(namespace) if verdict.name == "train"]

    kueue_cluster.patch(kueue_cluster.wait_for_workload(holder), {"spec": {"active": False}})
    kueue_cluster.wait_for_workload(job, Admitted=True)

    if verdict.state == "waiting":
        live.wait_for_verdict(namespace, "train", "running")
    else:
        # Kueue reconciles Jobs in order, so it has seen the admission once a later Job has its Workload.
        kueue_cluster.wait_for_workload(kueue_cluster.create_job(namespace, "later"), QuotaReserved=False)
        assert kueue_cluster.get(job)["spec"]["suspend"]

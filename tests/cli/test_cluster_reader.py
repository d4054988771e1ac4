"""The commands against a real API server, and against a dashboard that mirrors it."""

import gzip
import json
import re
from collections import namedtuple

import pytest

from kueueui.cli import cluster_reader
from kueueui.cluster import pager, snapshot_reader
from kueueui.cluster.client import Client
from kueueui.cluster.errors import ClusterError
from tests import builders
from tests.diagnosis.admitted_jobs import build_admitted_job, build_job_pod, build_normal_event, build_unschedulable_pod
from tests.harness import (
    OPERATOR_TOKEN,
    Process,
    build_product_environment,
    build_rbac_rule,
    find_free_port,
    wait_until,
)
from tests.harness.dashboard import SCRIPTS_DIRECTORY

KUEUE_GROUP = "kueue.x-k8s.io"

RecordedRequest = namedtuple("RecordedRequest", "method path query")


@pytest.fixture
def recorded_requests(monkeypatch):
    requests = []
    open_response = Client.open_response

    def record_request(self, method, path, query=None, *arguments, **options):
        requests.append(RecordedRequest(method, path, query or {}))
        return open_response(self, method, path, query, *arguments, **options)

    monkeypatch.setattr(Client, "open_response", record_request)
    return requests


@pytest.fixture
def run_on_cluster(run_cli, recorded_cluster):
    """A function that runs a command against `recorded_cluster`, as `user`."""
    return lambda *arguments, user="admin": run_cli(*arguments, "--kubeconfig", recorded_cluster.write_kubeconfig(user))


@pytest.fixture
def manifest_path(tmp_path):
    path = tmp_path / "job.json"
    job = builders.build_job("new", builders.build_pod_set(gpu=1), namespace="audio-prod")
    job["spec"]["template"]["spec"]["containers"][0]["args"] = ["canary-do-not-store"]
    path.write_text(json.dumps(job))
    return path


def create_submitter(cluster, namespace):
    user = cluster.create_user()
    cluster.grant_rules(user, build_rbac_rule("list", "jobs", "batch"), namespace=namespace)
    for resource in ("workloads", "localqueues"):
        cluster.grant_rules(user, build_rbac_rule("list", resource, KUEUE_GROUP), namespace=namespace)
    return user


@pytest.mark.parametrize("cluster_fixture", ["recorded_cluster", "old_recorded_cluster"])
def test_snapshot_reproduces_cluster_verdicts_without_secrets(run_cli, request, tmp_path, cluster_fixture):
    source = ["--kubeconfig", request.getfixturevalue(cluster_fixture).write_kubeconfig()]
    path = tmp_path / "cluster.json.gz"
    assert run_cli("snapshot", path, *source).status == 0
    assert b"canary" not in gzip.decompress(path.read_bytes())
    snapshot_verdicts = run_cli("explain", "--from", path, "--all", "-o", "json").verdicts
    assert len(snapshot_verdicts) > 60
    assert snapshot_verdicts == run_cli("explain", "-A", "--all", "-o", "json", *source).verdicts


@pytest.fixture
def large_cohort(monkeypatch):
    """Make every namespace and cohort count as large, with lists of several pages."""
    monkeypatch.setattr(cluster_reader, "_MAX_NAMESPACED_LISTS", -1)
    monkeypatch.setattr(cluster_reader, "_MAX_QUICK_WORKLOADS", -1)
    monkeypatch.setattr(snapshot_reader, "_MAX_UNCACHED_OBJECTS", -1)
    monkeypatch.setattr(pager, "PAGE_SIZE", 50)


def list_workload_lists(requests):
    """Return the paths of the requests for Workloads that have neither a selector nor a limit of 1."""
    return [
        request.path
        for request in requests
        if request.path.endswith("/workloads") and request.query.keys().isdisjoint(("labelSelector", "fieldSelector"))
        if request.query.get("limit") != 1
    ]


def test_only_a_waiting_job_lists_workloads_and_its_first_answer_agrees(
    run_on_cluster, recorded_requests, large_cohort
):
    all_jobs = run_on_cluster("explain", "-A", "--all", "-o", "json")
    batch_jobs = (job for job in all_jobs.jobs if job["kind"] == "Job")
    quota_answer_count = 0
    for job in {(job["state"], *(cause["code"] for cause in job["causes"][:1])): job for job in batch_jobs}.values():
        recorded_requests.clear()
        result = run_on_cluster("explain", f"job/{job['name']}", "-n", job["namespace"], "-o", "json")
        [(key, (state, codes, position, quota))] = result.verdicts.items()
        expected_state, expected_codes, expected_position, expected_quota = all_jobs.verdicts[key]
        assert (state, codes, quota) == (expected_state, expected_codes, expected_quota)
        needs_other_jobs = state == "waiting" or codes[:1] == ["behind-queue-head"]
        assert (
            f"/apis/{KUEUE_GROUP}/v1beta2/workloads" in list_workload_lists(recorded_requests)
        ) == needs_other_jobs, key
        if needs_other_jobs:
            assert position == expected_position
            assert result.err.endswith("Reading more of the cluster for the full answer.\n")
        for sentence in re.findall(r"It needs .*? free", result.err):
            assert sentence in result.jobs[0]["causes"][codes.index("quota-in-use")]["message"]
            quota_answer_count += 1
        assert state == "blocked" or "It is blocked" not in result.err
    assert quota_answer_count


def test_check_gives_a_first_answer_and_then_the_same_result(run_on_cluster, manifest_path, request):
    expected = run_on_cluster("check", "-f", manifest_path, "-o", "json")
    request.getfixturevalue("large_cohort")
    result = run_on_cluster("check", "-f", manifest_path, "-o", "json")
    assert (result.status, result.verdicts, result.jobs[0]["ahead"]) == (
        0,
        expected.verdicts,
        expected.jobs[0]["ahead"],
    )
    assert expected.err == ""
    assert result.err.startswith("job/new in audio-prod, so far: It needs 1 GPU, and the ClusterQueue")


def test_large_list_is_read_in_pages_if_the_watch_cache_fails(run_on_cluster, large_cohort, monkeypatch):
    arguments = "explain", "embed-gnn", "-n", "audio-prod", "-o", "json"
    expected, open_response, queries = run_on_cluster(*arguments), Client.open_response, []

    def reject_cached_lists(self, method, path, query=None, *arguments, **options):
        queries.append(query or {})
        if "resourceVersion" in (query or {}):
            raise ClusterError("The request timed out.", 504)
        return open_response(self, method, path, query, *arguments, **options)

    monkeypatch.setattr(Client, "open_response", reject_cached_lists)
    assert run_on_cluster(*arguments).verdicts == expected.verdicts
    assert any(query.get("continue") for query in queries)


def test_position_survives_totals_that_lag_behind_the_list(run_on_cluster, recorded_cluster):
    arguments = "explain", "embed-gnn", "-n", "audio-prod", "-o", "json"
    (expected,) = run_on_cluster(*arguments).jobs
    queue = recorded_cluster.get(recorded_cluster.build_kueue_object("ClusterQueue", expected["cluster_queue"]))
    pending_count = queue["status"]["pendingWorkloads"]
    recorded_cluster.set_status(queue, {"pendingWorkloads": pending_count + 1})
    try:
        assert run_on_cluster(*arguments).jobs[0]["position"] == expected["position"] > 0
    finally:
        recorded_cluster.set_status(queue, {"pendingWorkloads": pending_count})


@pytest.mark.parametrize(
    ("changes", "expected_code"),
    [({"queue": "missing"}, "local-queue-missing"), ({"namespace": "missing"}, "manifest-invalid")],
)
@pytest.mark.parametrize("options", [[], ["--no-validate"]])
def test_check_of_blocked_jobs_lists_no_jobs(
    run_on_cluster, tmp_path, recorded_requests, changes, expected_code, options
):
    (tmp_path / "job.json").write_text(json.dumps(builders.build_job("new", **{"namespace": "audio-prod"} | changes)))
    result = run_on_cluster("check", "-f", tmp_path / "job.json", "-o", "json", *options)
    assert (result.status, result.jobs[0]["causes"][0]["code"], result.err) == (1, expected_code, "")
    assert [cause["code"] for cause in result.jobs[0]["causes"]].count(expected_code) == 1
    assert list_workload_lists(recorded_requests) == []
    assert not any(request.path.endswith(("/pods", "/nodes")) for request in recorded_requests)


def test_check_of_many_blocked_jobs_lists_no_jobs(run_on_cluster, tmp_path, recorded_requests):
    jobs = [builders.build_job(f"new-{index}", queue="missing", namespace="audio-prod") for index in range(40)]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    result = run_on_cluster("check", "-f", tmp_path / "jobs.json", "-o", "json", "--no-validate")
    assert [job["outlook"] for job in result.jobs] == ["never"] * 40
    assert list_workload_lists(recorded_requests) == []


def test_single_job_verdict_equals_cluster_wide_verdict(run_on_cluster):
    all_jobs = run_on_cluster("explain", "-A", "--all", "-o", "json")
    jobs_by_kind_and_causes = {(job["kind"], *(cause["code"] for cause in job["causes"])): job for job in all_jobs.jobs}
    for job in jobs_by_kind_and_causes.values():
        (single_job,) = run_on_cluster(
            "explain", f"{job['kind']}/{job['name']}", "-n", job["namespace"], "-o", "json"
        ).jobs
        for field in ("state", "summary", "position", "quota"):
            assert single_job[field] == job[field], job["namespace"]
        assert [cause["objects"] for cause in single_job["causes"]] == [cause["objects"] for cause in job["causes"]]
        assert ("no job behind it" in json.dumps(single_job)) == ("no job behind it" in json.dumps(job))


def test_single_job_query_sends_no_cluster_wide_job_list_or_write(run_on_cluster, recorded_requests):
    assert "Other jobs are using the GPU quota" in run_on_cluster("explain", "embed-gnn", "-n", "audio-prod").out
    assert {method for method, _, _ in recorded_requests} == {"GET"}
    large_list_paths = [
        path for _, path, _ in recorded_requests if path.endswith(("/jobs", "/workloads", "/pods", "/events", "/nodes"))
    ]
    assert large_list_paths
    assert all("/namespaces/audio-prod/" in path for path in large_list_paths)


def test_forbidden_kind_is_unknown_in_cluster_read_and_in_snapshot(run_cli, run_on_cluster, recorded_cluster, tmp_path):
    user = create_submitter(recorded_cluster, "genomics-dev")
    path = tmp_path / "snapshot.json"
    assert "WorkloadPriorityClass" in run_on_cluster("snapshot", "-n", "genomics-dev", "-o", path, user=user).err
    arguments = ("explain", "distill-encoder", "-n", "genomics-dev", "-o", "json")
    for result in (run_on_cluster(*arguments, user=user), run_cli(*arguments, "--from", path)):
        (cause,) = result.jobs[0]["causes"]
        assert cause["code"] == "unknown"
        assert '"low"' in cause["message"]
        assert "forbidden" in cause["message"]
    for forbidden_arguments in (["explain", "-A"], ["explain", "x", "-n", "audio-prod"], ["snapshot"]):
        result = run_on_cluster(*forbidden_arguments, user=user)
        assert (result.status, result.out) == (2, "")
        assert "forbidden" in result.err


def test_check_sends_only_reads_and_one_dry_run(run_on_cluster, manifest_path, recorded_requests, recorded_cluster):
    job_count = len(recorded_cluster.list_objects("batch/v1", "Job"))
    (job,) = run_on_cluster("check", "-f", manifest_path, "-o", "json").jobs
    assert (job["outlook"], job["position"], len(job["ahead"])) == ("waits", 5, 4)
    assert [method for method, _, _ in recorded_requests if method != "GET"] == ["POST"]
    assert len(recorded_cluster.list_objects("batch/v1", "Job")) == job_count


def test_unreachable_cluster_prints_one_line_error(run_cli, recorded_cluster):
    result = run_cli(
        "explain", "--kubeconfig", recorded_cluster.write_kubeconfig(server=f"https://127.0.0.1:{find_free_port()}")
    )
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert "Cannot reach" in result.err


def test_watch_prints_each_verdict_change(cluster, tmp_path):
    namespace = cluster.create_namespace()
    job = builders.build_job(namespace=namespace)
    job["spec"]["template"]["spec"]["restartPolicy"] = "Never"
    cluster.create(job | {"metadata": {key: job["metadata"][key] for key in ("name", "namespace", "labels")}})
    command = [
        SCRIPTS_DIRECTORY / "kubectl-why",
        "train",
        "-n",
        namespace,
        "-w",
        "--kubeconfig",
        cluster.write_kubeconfig(),
    ]
    watch = Process(command, tmp_path / "log", env=build_product_environment(tmp_path, {}))
    try:
        wait_until(lambda: "local-queue-missing" in watch.log)
        cluster.create(cluster.build_kueue_object("LocalQueue", "batch", namespace, spec={"clusterQueue": namespace}))
        wait_until(lambda: "cluster-queue-missing" in watch.log)
        cluster.delete(job)
        wait_until(lambda: "There is no job" in watch.log)
        assert watch.log.count("job/train in") == 2
    finally:
        watch.stop()


def test_server_verdicts_equal_cluster_verdicts_within_user_scope(
    run_cli, run_on_cluster, serve, recorded_cluster, manifest_path, monkeypatch
):
    server = ["--server", serve("--kubeconfig", recorded_cluster.write_kubeconfig(), "--read-only").url]
    monkeypatch.setenv("KUEUEUI_TOKEN", OPERATOR_TOKEN)
    for arguments in (
        ["explain", "-A"],
        ["explain", "job/embed-gnn", "-n", "audio-prod"],
        ["check", "-f", manifest_path],
    ):
        assert run_cli(*arguments, "-o", "json", *server).verdicts == run_on_cluster(*arguments, "-o", "json").verdicts
    monkeypatch.setenv("KUEUEUI_TOKEN", recorded_cluster.tokens[create_submitter(recorded_cluster, "genomics-dev")])
    assert {job["namespace"] for job in run_cli("explain", "-o", "json", *server).jobs} == {"genomics-dev"}
    assert run_cli("explain", "embed-gnn", "-n", "audio-prod", *server).status == 1
    for name in ("pod/web-0", "deployment/web"):  # exit status 1 would mean that the object does not exist
        result = run_cli("explain", name, "-n", "genomics-dev", *server)
        assert (result.status, "give the name of the job" in result.err) == (2, True)
    assert 'namespace "audio-prod"' in run_cli("check", "-f", manifest_path, *server).err
    monkeypatch.setenv("KUEUEUI_TOKEN", "wrong")
    assert "does not accept the token" in run_cli("explain", *server).err
    assert "Cannot reach" in run_cli("explain", "--server", f"http://127.0.0.1:{find_free_port()}").err


def test_batch_user_gets_kueues_reason_and_no_forbidden_command(run_on_cluster, recorded_cluster):
    """The user has the read rights of kueue-batch-user-role."""
    all_jobs = run_on_cluster("explain", "-A", "-o", "json").jobs
    for code, phrase in (
        ("limit-range-violated", "requests must not be above the limitRange max"),
        ("exceeds-max-quota", "> maximum capacity"),
        ("flavor-taint-untolerated", "untolerated taint"),
    ):
        expected = next(
            job for job in all_jobs if [cause["code"] for cause in job["causes"]] == [code] and job["workload"]
        )
        user = create_submitter(recorded_cluster, expected["namespace"])
        result = run_on_cluster("explain", expected["name"], "-n", expected["namespace"], "-o", "json", user=user)
        (job,) = result.jobs
        assert (job["state"], [cause["code"] for cause in job["causes"]]) == ("blocked", [code])
        assert phrase in job["causes"][0]["message"]
        assert [note["code"] for note in job["notes"]].count("incomplete-data") == 1
        assert "--server" in result.out
        assert "kubectl get" not in result.out


def test_single_job_query_reads_the_events_and_claims_of_its_pods(run_cli, cluster):
    namespace = cluster.create_namespace()

    def create_object(manifest, owner=None):
        manifest["metadata"] = {"name": manifest["metadata"]["name"], "labels": {"job-name": "train"}}
        manifest["metadata"]["namespace"] = namespace
        for condition in manifest.get("status", {}).get("conditions", ()):
            condition["reason"] = condition["reason"] or condition["type"]
        if owner:
            reference = {"apiVersion": "batch/v1", "kind": "Job", "name": "train", "controller": True}
            manifest["metadata"]["ownerReferences"] = [reference | {"uid": owner["metadata"]["uid"]}]
        return cluster.create(manifest)

    def get_first_cause():
        arguments = "explain", "train", "-n", namespace, "-o", "json", "--kubeconfig", cluster.write_kubeconfig()
        return run_cli(*arguments).jobs[0]["causes"][0]

    job = create_object(
        builders.build_job(pod_set=builders.build_pod_set(spec={"restartPolicy": "Never"}), suspend=False)
    )
    create_object(build_admitted_job()[1], job)
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "corpus"}}]
    pod = create_object(build_unschedulable_pod('persistentvolumeclaim "corpus" not found', volumes=volumes), job)
    assert "does not exist" in get_first_cause()["headline"]
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claim = create_object(builders.build_object("PersistentVolumeClaim", "corpus", version="v1", spec=spec))
    create_object(build_normal_event(pod, "TriggeredScaleUp", "pod triggered scale-up: [{burst 0->1}]"))
    assert get_first_cause()["headline"] == "the autoscaler is adding a node for its pods"
    provisioning_event = build_normal_event(claim, "Provisioning", "External provisioner is provisioning volume")
    create_object(provisioning_event | {"firstTimestamp": claim["metadata"]["creationTimestamp"]})
    message = "0/2 nodes are available: pod has unbound immediate PersistentVolumeClaims."
    cluster.set_status(pod, {"conditions": [pod["status"]["conditions"][0] | {"message": message}]})
    assert get_first_cause()["headline"] == 'the volume claim "corpus" is being provisioned'

    node = builders.build_node(namespace, ready=False, cpu=8) | {"metadata": {"name": namespace}}
    node = cluster.create(node)
    try:
        cluster.delete(pod)
        create_object(build_job_pod("bound", spec={"nodeName": namespace}), job)
        assert get_first_cause()["headline"] == "its node is not ready"
    finally:
        cluster.delete(node)

"""Compares the pod sets of every supported kind with those of the Workload that a real Kueue creates."""

import json
import os
from pathlib import Path

import msgspec
import pytest
import yaml

from kueueui.cluster import kinds
from kueueui.cluster.files import read_manifests
from kueueui.cluster.integrations.registry import INTEGRATIONS
from kueueui.cluster.normalize import encode_valid_object, normalize_object
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.diagnosis.job import get_job_pod_sets
from kueueui.records.base import QUEUE_LABEL
from kueueui.records.pods import Pod, PodSet
from kueueui.records.snapshot import Snapshot
from kueueui.scheduler.pod_requests import compute_pod_requests
from tests.builders import NOW, build_cluster_queue, build_resource_group
from tests.cluster.invalid_manifests import CUSTOM_RESOURCE_CASES
from tests.harness import run_kueueui
from tests.harness.cluster import ApiError
from tests.harness.environment import KUEUE_OPERATORS
from tests.harness.operators import OperatorCluster
from tests.harness.processes import wait_until

DIRECTORY = Path(__file__).parent / "pod_sets"
RECORDING = DIRECTORY / "workloads.jsonl"
NAMESPACE = "jobs"
WORKLOAD_API_VERSION = "kueue.x-k8s.io/v1beta2"
# By job: the operators that it needs, and the label that they give its pods.
POD_LABELS = {
    "job-set": (["jobset"], "jobset.sigs.k8s.io/jobset-name"),
    "lws-with-leader": (["lws"], "leaderworkerset.sigs.k8s.io/name"),
    "lws-defaults": (["lws"], "leaderworkerset.sigs.k8s.io/name"),
    "train-defaults": (["trainer", "jobset"], "jobset.sigs.k8s.io/jobset-name"),
    "train-overrides": (["trainer", "jobset"], "jobset.sigs.k8s.io/jobset-name"),
    "train-mpi": (["trainer", "jobset"], "jobset.sigs.k8s.io/jobset-name"),
    "wrapper-inferred": (["appwrapper", "jobset"], "workload.codeflare.dev/appwrapper"),
}


def load_manifests():
    manifests = json.loads(json.dumps(yaml.safe_load((DIRECTORY / "manifests.yaml").read_text())["items"]))
    for manifest in manifests:
        kind = kinds.get_kind(manifest["kind"])
        if kind.namespaced:
            manifest["metadata"]["namespace"] = NAMESPACE
        if kind.is_job:
            labelled = manifest["spec"]["jobTemplate"] if kind.name == "CronJob" else manifest
            labelled.setdefault("metadata", {})["labels"] = {QUEUE_LABEL: "batch"}
    return manifests


MANIFESTS = load_manifests()
JOBS = {item["metadata"]["name"]: item for item in MANIFESTS if kinds.get_kind(item["kind"]).is_job}


def summarize_pod_sets(pod_sets):
    return [
        {
            "name": pod_set.name,
            "counts": (pod_set.count, pod_set.min_count),
            "requests": compute_pod_requests(pod_set.spec),
            "limits": [container.limits for container in pod_set.spec.containers],
            "placement": (pod_set.spec.node_selector, pod_set.topology),
            # The API server adds tolerations for node failures to a Pod.
            "tolerations": [
                item for item in pod_set.spec.tolerations if not item.key.startswith("node.kubernetes.io/")
            ],
        }
        for pod_set in pod_sets
    ]


@pytest.fixture(scope="module")
def derived_pod_sets():
    manifests = read_manifests(json.dumps(MANIFESTS).encode(), "manifests")
    assert not manifests.rejected
    jobs = [record for record in manifests.records if kinds.get_kind(record.kind).is_job]
    assert not [error for job in jobs for error in job.creation_errors if not error.unless_feature]
    store = diagnose_snapshot(Snapshot(manifests.records, NOW)).store
    return {
        job.name: summarize_pod_sets(
            [PodSet("main", job.spec)] if isinstance(job, Pod) else get_job_pod_sets(store, job)
        )
        for job in jobs
    }


def summarize_workload(pod_sets):
    workload = json.dumps({"metadata": {"name": "workload"}, "spec": {"podSets": pod_sets}}).encode()
    return summarize_pod_sets(normalize_object(kinds.get_kind("Workload"), workload, WORKLOAD_API_VERSION).pod_sets)


def test_manifests_cover_every_built_in_kind():
    assert {job["kind"] for job in JOBS.values()} == {integration.kind.name for integration in INTEGRATIONS}


@pytest.mark.parametrize("name", JOBS)
def test_pod_sets_equal_recorded_workload(derived_pod_sets, name):
    recorded = dict(map(json.loads, RECORDING.read_text().splitlines()))
    assert derived_pod_sets[name] == summarize_workload(recorded[name])


@pytest.fixture(scope="module")
def operator_cluster(tmp_path_factory):
    """Has all manifests applied, in a ClusterQueue and on a node that fit them all."""
    if not KUEUE_OPERATORS.is_dir():
        pytest.skip("KUEUE_OPERATORS is not a directory")
    with OperatorCluster(tmp_path_factory.mktemp("operators")) as cluster:
        labels = {"example.com/pool": "general", "example.com/rack": "a"}
        cluster.create_namespace(NAMESPACE)
        cluster.create_node(labels=labels)
        levels = [{"nodeLabel": "example.com/rack"}, {"nodeLabel": "kubernetes.io/hostname"}]
        quota = {"cpu": 1000, "memory": "10Ti", "gpu": 1000}
        quotas = build_resource_group(plain=quota, racks=quota)
        for kind, name, spec in (
            ("Topology", "racks", {"levels": levels}),
            ("ResourceFlavor", "racks", {"nodeLabels": {"example.com/pool": "general"}, "topologyName": "racks"}),
            ("ResourceFlavor", "plain", {}),
            ("ClusterQueue", "pool", build_cluster_queue("pool", quotas)["spec"]),
        ):
            cluster.create(cluster.build_kueue_object(kind, name, spec=spec))
        cluster.create(cluster.build_kueue_object("LocalQueue", "batch", NAMESPACE, spec={"clusterQueue": "pool"}))
        for manifest in MANIFESTS:
            # A webhook reads runtimes from a cache, which may not have the one that was just created.
            wait_until(lambda manifest=manifest: cluster.create(manifest), 20, (ApiError,), interval=1)
        yield cluster


def wait_for_pod_sets(cluster, name):
    """Return the allowlisted pod sets of the job's Workload. That of a Deployment or CronJob belongs to a child."""

    def find_workload():
        for workload in cluster.list_objects(cluster.api_version, "Workload", NAMESPACE):
            for owner in workload["metadata"].get("ownerReferences", ()):
                is_child = JOBS[name]["kind"] in ("Deployment", "CronJob") and owner["name"].startswith(f"{name}-")
                if is_child or (owner["kind"], owner["name"]) == (JOBS[name]["kind"], name):
                    return workload
        return None

    workload = msgspec.json.encode(wait_until(find_workload, 120, interval=1))
    return json.loads(encode_valid_object(kinds.get_kind("Workload"), workload, cluster.api_version))["spec"]["podSets"]


@pytest.mark.kueue
def test_pod_sets_equal_those_of_real_workloads(operator_cluster, derived_pod_sets):
    actual = {name: wait_for_pod_sets(operator_cluster, name) for name in JOBS}
    if os.environ.get("TEST_RECORD"):
        RECORDING.write_text("".join(json.dumps(item, separators=(",", ":")) + "\n" for item in actual.items()))
    assert derived_pod_sets == {name: summarize_workload(pod_sets) for name, pod_sets in actual.items()}


@pytest.mark.kueue
@pytest.mark.parametrize("name", POD_LABELS)
def test_operator_creates_derived_pod_count(operator_cluster, derived_pod_sets, name):
    operators, label = POD_LABELS[name]
    if missing := set(operators) - operator_cluster.operators.keys():
        pytest.skip(f"KUEUE_OPERATORS has no binary for {missing}")
    expected_count = sum(pod_set["counts"][0] for pod_set in derived_pod_sets[name])

    def assert_pod_count():
        pods = operator_cluster.list_objects("v1", "Pod", NAMESPACE, labelSelector=f"{label}={name}")
        assert len(pods) == expected_count
        return True

    wait_until(assert_pod_count, 60, interval=1)


@pytest.mark.kueue
def test_check_with_dry_run_starts_every_kind_and_reports_operator_rejection(operator_cluster, tmp_path):
    jobs = [job | {"metadata": job["metadata"] | {"name": f"new-{name}"}} for name, job in JOBS.items()]
    missing_runtime = JOBS["train-defaults"] | {"spec": {"runtimeRef": {"name": "missing"}}}
    result = run_kueueui(
        *("check", "-f", "-", "--kubeconfig", operator_cluster.write_kubeconfig(), "-o", "json"),
        home=tmp_path,
        input=json.dumps([*jobs, missing_runtime]),
    )
    summaries = {job["name"]: job["summary"] for job in json.loads(result.stdout)["jobs"] if job["outlook"] != "starts"}
    assert summaries.keys() == {"train-defaults"}, summaries


@pytest.mark.kueue
@pytest.mark.parametrize("case_name", CUSTOM_RESOURCE_CASES)
def test_real_cluster_rejects_invalid_manifest_and_accepts_its_original(operator_cluster, case_name):
    CUSTOM_RESOURCE_CASES[case_name].assert_rejected_by(operator_cluster, NAMESPACE)

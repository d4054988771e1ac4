"""Which Kueue release and gates the CLI finds, and what overrides them."""

import json

import pytest

from kueueui.cluster.files import read_snapshot
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.records.cluster_config import KueueInstallation, KueueRelease
from tests.builders import (
    KUEUE_PREFIX,
    NOW,
    build_cluster_queue,
    build_config,
    build_flavor,
    build_job,
    build_local_queue,
    build_object,
    build_pod_set,
    build_workload,
    format_time_ago,
)

LABELS = {"app.kubernetes.io/name": "kueue", "control-plane": "controller-manager"}
# An uncovered request of zero blocks a job before 0.16.
ZERO_GPU_POD_SET = build_pod_set(cpu=1, gpu=0)
QUEUE_OBJECTS = [
    build_object("Namespace", "team"),
    build_flavor("standard"),
    build_cluster_queue(),
    build_local_queue(),
]


def build_deployment(image, *args, labels=LABELS, namespace="kueue-system"):
    containers = [{"name": "proxy", "image": "proxy:v0.11.0"}, {"name": "manager", "image": image, "args": args}]
    template = {"metadata": {"labels": LABELS}, "spec": {"containers": containers}}
    spec = {"selector": {"matchLabels": LABELS}, "template": template}
    return build_object("Deployment", "kueue-controller-manager", namespace, labels=labels, spec=spec)


def build_typed_object(kind, version):
    return build_object(kind, version, version=KUEUE_PREFIX + version)


@pytest.fixture
def write_objects(tmp_path):
    def write_file(name, *objects):
        (tmp_path / name).write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
        return tmp_path / name

    return write_file


def read_release(path):
    return diagnose_snapshot(read_snapshot([path])).build_catalog().release


DETECTION_CASES = {
    "image tag": ([build_deployment("host:5000/kueue:v0.17.8@sha256:ab")], KueueRelease("0.17.8", source="image")),
    "image tag before a stale label": (
        [build_deployment("kueue:v0.18.0-rc.1", labels=LABELS | {"app.kubernetes.io/version": "v0.17.8"})],
        KueueRelease("0.18.0", source="image"),
    ),
    "label": (
        [build_deployment("kueue@sha256:0.11", labels=LABELS | {"app.kubernetes.io/version": "v0.16.9"})],
        KueueRelease("0.16.9", source="label"),
    ),
    "arguments override the ConfigMap": (
        [
            build_deployment("kueue:main", "--feature-gates", "A=false,B=True"),
            build_config(featureGates={"A": True, "C": True}),
        ],
        KueueRelease("0.19.2", "0.15.0", gates={"A": False, "B": True, "C": True}),
    ),
    "another Deployment": ([build_deployment("other:v0.11.0", labels={})], KueueRelease("0.19.2", "0.15.0")),
    "one v1beta2 object": (
        [build_typed_object("ClusterQueue", "v1beta1"), build_typed_object("ClusterQueue", "v1beta2")],
        KueueRelease("0.19.2", "0.15.0"),
    ),
    "v1beta1": ([build_typed_object("ClusterQueue", "v1beta1")], KueueRelease("0.14", "0.10.0")),
    "v1alpha1 Cohort": ([build_typed_object("Cohort", "v1alpha1")], KueueRelease("0.12", "0.10.0")),
    "v1beta1 Cohort and v1alpha1 Topology": (
        [build_typed_object("Cohort", "v1beta1"), build_typed_object("Topology", "v1alpha1")],
        KueueRelease("0.13", "0.13.0", gates={"TopologyAwareScheduling": True}),
    ),
}


@pytest.mark.parametrize("case", DETECTION_CASES)
def test_release_is_detected_in_file(write_objects, case):
    objects, expected = DETECTION_CASES[case]
    assert read_release(write_objects("cluster.json", *objects)) == expected


@pytest.mark.parametrize(
    ("version", "gates", "has_timeout"),
    [("0.18.6", {}, False), ("0.19.0", {}, True), ("0.19.0", {"DisableWaitForPodsReady": True}, False)],
)
def test_wait_for_pods_ready_is_default_from_0_19(write_objects, version, gates, has_timeout):
    path = write_objects("cluster.json", build_deployment(f"kueue:v{version}"), build_config(featureGates=gates))
    assert bool(diagnose_snapshot(read_snapshot([path])).store.config.pods_ready) == has_timeout


def test_note_is_only_on_verdicts_that_depend_on_unknown_release(run_cli, write_objects):
    workloads = [build_workload(name, ZERO_GPU_POD_SET) for name in ("first", "second")]
    path = write_objects("cluster.json", *QUEUE_OBJECTS, *workloads, build_workload("unaffected"))

    def list_noted_jobs(*options):
        jobs = run_cli("explain", "--from", path, "--all", "-o", "json", *options).jobs
        return [job["name"] for job in jobs if any(note["code"] == "kueue-release-unknown" for note in job["notes"])]

    assert list_noted_jobs() == ["first", "second"]
    assert list_noted_jobs("--kueue-version", "0.17") == []


def test_option_overrides_setting_and_deployment(run_cli, write_objects, monkeypatch):
    cluster_path = write_objects("cluster.json", *QUEUE_OBJECTS, build_deployment("kueue:v0.15.8"))
    arguments = ("check", "--from", cluster_path, "-f", write_objects("job.json", build_job(pod_set=ZERO_GPU_POD_SET)))
    assert run_cli(*arguments).status == 1
    monkeypatch.setenv("KUEUEUI_KUEUE_VERSION", "v0.16.0")
    assert run_cli(*arguments, "--kueue-version", "0.15").status == 1
    assert run_cli(*arguments).status == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--kueue-version", "latest"], 'must be 0.10.0 or later, not "latest"'),
        (["--kueue-version", "0.9.1"], 'must be 0.10.0 or later, not "0.9.1"'),
        (["--kueue-feature-gates", "A=true,B"], 'must be Name=true|false, not "B"'),
        (["--kueue-version", "0.17", "--server", "http://127.0.0.1:1"], "cannot be combined with --server"),
    ],
)
def test_invalid_override_is_rejected(run_cli, options, expected):
    result = run_cli("explain", *options)
    assert (result.status, result.out) == (2, "")
    assert expected in result.err


def test_manifests_do_not_change_release_or_gates(run_cli, write_objects):
    v1beta1 = KUEUE_PREFIX + "v1beta1"
    old_objects = [item | {"apiVersion": v1beta1} for item in QUEUE_OBJECTS[1:]]
    cluster_path = write_objects("cluster.json", QUEUE_OBJECTS[0], *old_objects)
    manifests = [build_cluster_queue("aaa"), build_job(pod_set=ZERO_GPU_POD_SET)]
    [job] = run_cli("check", "--from", cluster_path, "-f", write_objects("new.json", *manifests), "-o", "json").jobs
    assert [cause["code"] for cause in job["causes"]] == ["resource-not-covered"]

    manifests = [build_config(featureGates={"LocalQueueDefaulting": False}), build_job(queue=None)]
    cluster_path = write_objects("cluster.json", *QUEUE_OBJECTS, build_local_queue("default"), build_config())
    [job] = run_cli("check", "--from", cluster_path, "-f", write_objects("new.json", *manifests), "-o", "json").jobs
    assert job["outlook"] == "starts"


def test_snapshot_keeps_release_gates_and_start_times(run_cli, cluster, tmp_path, monkeypatch):
    namespace = cluster.create_namespace()
    monkeypatch.setenv("KUEUEUI_KUEUE_NAMESPACE", namespace)
    deployment = build_deployment("kueue:v0.18.3", "--feature-gates=PartialAdmission=false", namespace=namespace)
    deployment["metadata"] = {"name": "manager", "namespace": namespace, "labels": LABELS}
    cluster.create(deployment)
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": deployment["metadata"]}
    pod = cluster.create(pod | {"spec": {"containers": [{"name": "manager", "image": "kueue"}]}})
    state = {"running": {"startedAt": format_time_ago(100)}}
    cluster.set_status(pod, {"containerStatuses": [{"name": "manager", "image": "kueue", "state": state}]})
    try:
        path = tmp_path / "snapshot.json"
        assert run_cli("snapshot", path, "-n", namespace, "--kubeconfig", cluster.write_kubeconfig()).status == 0
    finally:
        cluster.delete(deployment)
    assert read_release(path) == KueueRelease("0.18.3", source="image", gates={"PartialAdmission": False})
    [installation] = (record for record in read_snapshot([path]).records if isinstance(record, KueueInstallation))
    assert installation.replica_start_times == {"manager": NOW - 100}

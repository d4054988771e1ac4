"""Rules of the diagnosis that changed between Kueue releases."""

import pytest

from tests.builders import (
    KUEUE_PREFIX,
    build_cluster_queue,
    build_config,
    build_engine,
    build_flavor,
    build_installation,
    build_job,
    build_node,
    build_object,
    build_pod_set,
    build_resource_group,
    build_workload,
    diagnose_objects,
    get_cause_codes,
)

TOPOLOGY_OBJECTS = [
    build_flavor("standard", topologyName="hosts", nodeLabels={"pool": "a"}),
    build_object("Topology", "hosts", spec={"levels": [{"nodeLabel": "kubernetes.io/hostname"}]}),
    build_node("node", {"pool": "a"}, cpu=8),
]
GROUPED_POD_SETS = [
    build_pod_set(name=name, cpu=6, extra={"topologyRequest": {"podSetGroupName": "all"}}) for name in ("a", "b")
]
TWO_FLAVORS = [
    build_flavor("spot"),
    build_cluster_queue("pool", build_resource_group(standard={"cpu": 8}, spot={"cpu": 8})),
]
UNMANAGED_NAMESPACE = build_config(managedJobsNamespaceSelector={"matchLabels": {"queued": "true"}})
# Rule: (objects, a cause code, a release in which the job has that cause, one in which it does not)
CASES = {
    "implied topology": ([build_workload(), *TOPOLOGY_OBJECTS], "topology-no-fit", "0.10.6", "0.11.0"),
    "pod set groups": (
        [build_workload("train", *GROUPED_POD_SETS), *TWO_FLAVORS],
        "exceeds-max-quota",
        "0.13.0",
        "0.12.10",
    ),
    "pod-level resources": (
        [build_workload("train", build_pod_set(spec={"resources": {"requests": {"cpu": "9"}}}))],
        "exceeds-max-quota",
        "0.11.0",
        "0.10.6",
    ),
    "admission gate": (
        [build_workload(annotations={KUEUE_PREFIX + "admission-gated-by": "example.com/gate"})],
        "admission-gated",
        "0.19.0",
        "0.18.6",
    ),
    "namespace selector": ([build_job(), UNMANAGED_NAMESPACE], "namespace-not-managed", "0.15.0", "0.14.8"),
    "queue annotation": (
        [build_job(queue=None, annotations={KUEUE_PREFIX + "queue-name": "batch"})],
        "queue-label-missing",
        "0.15.0",
        "0.14.8",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_cause_depends_on_release(case):
    objects, code, *versions = CASES[case]
    verdicts = (diagnose_objects(*objects, build_installation(v, TopologyAwareScheduling=True)) for v in versions)
    assert [code in get_cause_codes(verdict) for verdict in verdicts] == [True, False]


@pytest.mark.parametrize(
    ("version", "expected_millicores"),
    [("0.17.5", 100), ("0.17.6", 200), ("0.18.1", 100), ("0.18.3", 700), ("0.19.0", 1200)],
)
def test_ray_head_request_depends_on_release(version, expected_millicores):
    head = {"template": build_pod_set(cpu="100m")["template"]}
    cluster_spec = {"headGroupSpec": head, "enableInTreeAutoscaling": True, "gcsFaultToleranceOptions": {}}
    spec = {"suspend": True, "submissionMode": "SidecarMode", "rayClusterSpec": cluster_spec}
    labels = {KUEUE_PREFIX + "queue-name": "batch"}
    job = build_object("RayJob", "train", "team", labels=labels, version="ray.io/v1", spec=spec)
    [diagnosis] = build_engine(job, build_installation(version)).diagnoses.values()
    assert dict(diagnosis.requests)["cpu"] == expected_millicores


@pytest.mark.parametrize(
    ("gates", "expected_settings"),
    [
        ({"PriorityBoost": True, "LendingLimit": False}, ["LendingLimit=false and PriorityBoost=true"]),
        ({"PriorityBoost": False, "LendingLimit": True, "PartialAdmission": False}, []),
    ],
)
def test_pending_job_has_a_note_on_gates_that_are_not_modelled(gates, expected_settings):
    verdict = diagnose_objects(build_config(featureGates=gates), build_workload())
    messages = [note.message for note in verdict.notes if note.code == "gate-not-modelled"]
    assert [message.split("ignores ")[1].split(" in Kueue")[0] for message in messages] == expected_settings

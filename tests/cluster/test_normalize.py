import json
import math
from decimal import Decimal

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes.utils import parse_quantity

from kueueui.cluster import kinds
from kueueui.cluster.normalize import encode_allowlisted, normalize_object
from kueueui.cluster.normalize.quantities import convert_quantity
from kueueui.records import cluster_config, jobs, pods, queues
from kueueui.records.base import KUEUE_PREFIX, QUEUE_LABEL, MalformedObject, Requirement
from kueueui.records.snapshot import AnyRecord

SECRET = "canary-do-not-store"
GIB_IN_MILLI = 2**30 * 1000
V1BETA1, V1BETA2 = "kueue.x-k8s.io/v1beta1", "kueue.x-k8s.io/v1beta2"


def build_template(cpu="1", annotations=None, **spec):
    container = {
        "name": "main",
        "command": [SECRET],
        "args": [SECRET],
        "env": [{"name": "KEY", "value": SECRET}],
        "resources": {"requests": {"cpu": cpu}},
    }
    metadata = {"annotations": {"vault/token": SECRET, **(annotations or {})}}
    return {"metadata": metadata, "spec": {"containers": [container], **spec}}


def normalize_and_verify(kind, api_version=None, metadata=None, **body):
    """Normalize an object. Assert that no secret is retained, and that its allowlisted JSON gives an equal record."""
    kind_entry = kinds.get_kind(kind)
    api_version = api_version or f"{kind_entry.group}/v1".removeprefix("/")
    metadata = {"name": "example", "namespace": "ns", **(metadata or {})}
    metadata["annotations"] = {"kubectl.kubernetes.io/last-applied-configuration": SECRET} | metadata.get(
        "annotations", {}
    )
    raw = json.dumps({"metadata": metadata, **body}).encode()
    record = normalize_object(kind_entry, raw, api_version)
    allowlisted = encode_allowlisted(kind_entry, raw, api_version)
    if record is None:
        assert allowlisted is None
        return None
    encoded_record = msgspec.json.encode(record)
    assert SECRET.encode() not in encoded_record + allowlisted
    assert b"last-applied" not in encoded_record + allowlisted
    assert msgspec.json.decode(encoded_record, type=AnyRecord) == record
    reloaded = normalize_object(kind_entry, allowlisted, api_version)
    assert isinstance(reloaded, MalformedObject) if isinstance(record, MalformedObject) else reloaded == record
    return record


def get_pod_counts(record):
    return [(pod_set.name, pod_set.count) for pod_set in record.pod_sets]


def build_replica_specs(**counts):
    return {role: {"replicas": count, "template": build_template()} for role, count in counts.items()}


RAY_CLUSTER_SPEC = {
    "headGroupSpec": {"template": build_template(), "rayStartParams": {"redis-password": SECRET}},
    "workerGroupSpecs": [{"groupName": "GPU", "replicas": 3, "numOfHosts": 2, "template": build_template()}],
}
JOB_SPEC = {"parallelism": 5, "completions": 3, "template": build_template()}


@pytest.mark.parametrize(
    ("kind", "spec", "expected"),
    [
        ("Job", JOB_SPEC, [("main", 3)]),
        ("Job", {"template": build_template()}, [("main", 1)]),
        ("Job", {"parallelism": 0, "template": build_template()}, [("main", 0)]),
        ("CronJob", {"jobTemplate": {"spec": JOB_SPEC}}, [("main", 3)]),
        ("JobSet", {"replicatedJobs": [{"name": "w", "replicas": 2, "template": {"spec": JOB_SPEC}}]}, [("w", 6)]),
        ("MPIJob", {"mpiReplicaSpecs": build_replica_specs(Worker=4, Launcher=1)}, [("launcher", 1), ("worker", 4)]),
        (
            "PyTorchJob",
            {"pytorchReplicaSpecs": build_replica_specs(Worker=2, Master=None)},
            [("master", 1), ("worker", 2)],
        ),
        (
            "TFJob",
            {"tfReplicaSpecs": build_replica_specs(Worker=2, PS=3, Chief=1)},
            [("chief", 1), ("ps", 3), ("worker", 2)],
        ),
        ("XGBoostJob", {"xgbReplicaSpecs": build_replica_specs(Worker=2)}, [("worker", 2)]),
        ("PaddleJob", {"paddleReplicaSpecs": build_replica_specs(Worker=2, Master=1)}, [("master", 1), ("worker", 2)]),
        ("JAXJob", {"jaxReplicaSpecs": build_replica_specs(Worker=2, Master=1)}, [("worker", 2)]),
        ("RayCluster", RAY_CLUSTER_SPEC, [("head", 1), ("gpu", 6)]),
        ("RayService", {"rayClusterConfig": RAY_CLUSTER_SPEC, "serveConfigV2": SECRET}, [("head", 1), ("gpu", 6)]),
        (
            "RayJob",
            {"rayClusterSpec": RAY_CLUSTER_SPEC, "entrypoint": SECRET},
            [("head", 1), ("gpu", 6), ("submitter", 1)],
        ),
        ("RayJob", {"rayClusterSpec": RAY_CLUSTER_SPEC, "submissionMode": "HTTPMode"}, [("head", 1), ("gpu", 6)]),
        ("RayJob", {"clusterSelector": {"ray.io/cluster": "big"}}, []),
        ("TrainJob", {"trainer": {"command": [SECRET]}}, []),
        ("SparkApplication", {"executor": {"instances": 4}, "arguments": [SECRET]}, [("driver", 1), ("executor", 4)]),
        ("Deployment", {"replicas": 2, "template": build_template()}, [("main", 2)]),
        ("StatefulSet", {"template": build_template()}, [("main", 1)]),
        ("LeaderWorkerSet", {"leaderWorkerTemplate": {"size": 4, "workerTemplate": build_template()}}, [("main", 4)]),
        (
            "LeaderWorkerSet",
            {
                "leaderWorkerTemplate": {
                    "size": 4,
                    "leaderTemplate": build_template(),
                    "workerTemplate": build_template(),
                }
            },
            [("leader", 1), ("worker", 3)],
        ),
        ("Workload", {"podSets": [{"template": build_template()}]}, [("main", 1)]),
    ],
)
def test_pod_sets_match_kueue_integration(kind, spec, expected):
    assert get_pod_counts(normalize_and_verify(kind, spec=spec)) == expected


@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        *((kind, {"suspend": True}) for kind in ("Job", "JobSet", "RayJob", "AppWrapper", "SparkApplication")),
        ("TFJob", {"runPolicy": {"suspend": True}}),
        ("RayService", {"rayClusterConfig": {"suspend": True}}),
    ],
)
def test_suspended_is_read_from_kind_specific_field(kind, spec):
    assert normalize_and_verify(kind, spec=spec).suspended
    assert not normalize_and_verify(kind, spec={}).suspended


@pytest.mark.parametrize(
    ("kind", "status", "expected_outcome"),
    [
        ("Job", {"conditions": [{"type": "Complete", "status": "True"}]}, "Succeeded"),
        ("Job", {"conditions": [{"type": "Failed", "status": "True", "message": SECRET}]}, "Failed"),
        (
            "Job",
            {"conditions": [{"type": "Failed", "status": "False"}, {"type": "FailureTarget", "status": "True"}]},
            "Failed",
        ),
        ("Job", {"conditions": [{"type": "Failed", "status": "False"}]}, ""),
        ("JobSet", {"conditions": [{"type": "Completed", "status": "True"}]}, "Succeeded"),
        ("PyTorchJob", {"conditions": [{"type": "Succeeded", "status": "True"}]}, "Succeeded"),
        ("RayJob", {"jobDeploymentStatus": "Complete", "jobStatus": "FAILED", "message": SECRET}, "Failed"),
        ("RayJob", {"jobDeploymentStatus": "Running", "jobStatus": "SUCCEEDED"}, ""),
        ("SparkApplication", {"applicationState": {"state": "COMPLETED", "errorMessage": SECRET}}, "Succeeded"),
        ("AppWrapper", {"phase": "Failed"}, "Failed"),
    ],
)
def test_outcome_is_derived_from_status(kind, status, expected_outcome):
    assert normalize_and_verify(kind, status=status).outcome == expected_outcome


def test_pod_set_has_min_count_and_topology_but_no_generated_labels():
    template = build_template(
        annotations={KUEUE_PREFIX + "podset-required-topology": "rack", KUEUE_PREFIX + "podset-group-name": "g"}
    )
    template["metadata"]["labels"] = {"job-name": "example", "team": "a"}
    metadata = {"annotations": {KUEUE_PREFIX + "job-min-parallelism": "2"}}
    (pod_set,) = normalize_and_verify("Job", metadata=metadata, spec={"parallelism": 4, "template": template}).pod_sets
    assert pod_set.min_count == 2
    assert pod_set.topology == pods.TopologyRequest(required="rack", group="g")
    assert pod_set.labels == (("team", "a"),)
    assert ("vault/token", "") in pod_set.annotations


def test_job_inherits_template_labels_only_when_unlabelled():
    spec = {"template": {"metadata": {"labels": {QUEUE_LABEL: "q"}}}}
    assert normalize_and_verify("Job", spec=spec).labels == {QUEUE_LABEL: "q"}
    assert normalize_and_verify("Job", metadata={"labels": {"a": "b"}}, spec=spec).labels == {"a": "b"}


def test_equal_pod_specs_share_one_object():
    first, second = (normalize_and_verify("Job", metadata={"name": name}, spec=JOB_SPEC) for name in "ab")
    assert first.pod_sets[0].spec is second.pod_sets[0].spec
    assert first.uid != second.uid
    assert first.uid == normalize_and_verify("Job", metadata={"name": "a"}).uid


def test_ray_head_includes_operator_containers_and_requests():
    spec = RAY_CLUSTER_SPEC | {
        "enableInTreeAutoscaling": True,
        "gcsFaultToleranceOptions": {"redisPassword": {"value": SECRET}},
    }
    head = normalize_and_verify("RayJob", spec={"rayClusterSpec": spec, "submissionMode": "SidecarMode"}).pod_sets[0]
    assert [dict(container.requests) for container in head.spec.containers] == [
        {"cpu": 1000, "memory": GIB_IN_MILLI // 4},
        {"cpu": 500, "memory": GIB_IN_MILLI // 2},
        {"cpu": 500, "memory": 200 * 2**20 * 1000},
    ]


def test_spark_memory_uses_jvm_units():
    driver = {"coreRequest": "500m", "memory": "2g", "gpu": {"name": "nvidia.com/gpu", "quantity": 1}}
    driver |= {"annotations": {"a": SECRET}, "javaOptions": SECRET}
    (container,) = normalize_and_verify("SparkApplication", spec={"driver": driver}).pod_sets[0].spec.containers
    assert container.requests == (("cpu", 500), ("memory", 2 * GIB_IN_MILLI))
    assert container.limits == (("nvidia.com/gpu", 1000),)


def test_app_wrapper_derives_pod_sets_from_components():
    components = [
        {"template": {"apiVersion": "v1", "kind": "Secret", "stringData": {"key": SECRET}}},
        {"template": {"apiVersion": "batch/v1", "kind": "Job", "spec": JOB_SPEC}},
        {"template": {"apiVersion": "v1", "kind": "Pod", **build_template()}},
        {"template": {"apiVersion": "ray.io/v1", "kind": "RayJob", "spec": {"rayClusterSpec": RAY_CLUSTER_SPEC}}},
    ]
    assert get_pod_counts(normalize_and_verify("AppWrapper", spec={"components": components})) == [
        ("example-0", 3),
        ("example-1", 1),
        ("example-2", 1),
        ("example-3", 3),  # the AppWrapper library ignores numOfHosts
    ]
    unknown = {"template": {"apiVersion": "x.io/v1", "kind": "X"}, "podSets": [{"path": "template.spec.pod"}]}
    assert get_pod_counts(normalize_and_verify("AppWrapper", spec={"components": [*components, unknown]})) == []


@pytest.fixture
def set_custom_kinds(monkeypatch):
    def set_kinds(*entries):
        monkeypatch.setenv(kinds.JOB_KINDS_SETTING, json.dumps(entries))
        kinds._load_kinds.cache_clear()

    yield set_kinds
    kinds._load_kinds.cache_clear()


def test_custom_kind_is_normalized_by_configured_field_paths(set_custom_kinds):
    paths = [
        {"name": "driver", "template": "spec.driverTemplate"},
        {"name": "spec.roles[].name", "template": "spec.roles[].template", "count": "spec.roles[].size"},
    ]
    set_custom_kinds({"group": "example.com", "kind": "Sim", "suspend": "spec.runPolicy.paused", "podSets": paths})
    spec = {
        "token": SECRET,
        "runPolicy": {"paused": True},
        "driverTemplate": build_template(),
        "roles": [{"name": "a", "template": build_template()}, {"size": 4, "template": build_template()}],
    }
    record = normalize_and_verify("Sim", spec=spec)
    assert (record.suspended, record.resource) == (True, "sims")
    assert get_pod_counts(record) == [("driver", 1), ("a", 1), ("main-1", 4)]
    assert get_pod_counts(normalize_and_verify("Sim")) == []


@pytest.mark.parametrize(
    ("entry", "expected_message"),
    [
        ({"group": "a.io", "kind": "Sim", "podSets": []}, "suspend"),
        ({"group": "a.io", "kind": "Sim", "suspend": "paused", "podSets": []}, "suspend"),
        ({"group": "batch.volcano.sh", "kind": "Job", "suspend": "spec.x", "podSets": []}, "is already defined"),
    ],
)
def test_invalid_job_kinds_setting_raises_error(set_custom_kinds, entry, expected_message):
    set_custom_kinds(entry)
    with pytest.raises(kinds.JobKindsError, match=expected_message):
        kinds.get_all_kinds()


def test_kind_lookup_matches_api_group_and_kubectl_names():
    assert kinds.find_kind("batch/v1", "Job").framework == "batch/job"
    assert kinds.find_kind("batch.volcano.sh/v1alpha1", "Job") is None
    assert [kinds.resolve_kind_name(word).name for word in ("jobs.batch", "PyTorchJob", "po")] == [
        "Job",
        "PyTorchJob",
        "Pod",
    ]


@given(
    st.from_regex(r"[-+]?[0-9]{1,6}(\.[0-9]{1,4})?([numkMGTPE]|[KMGTPE]i|[eE][-+]?[0-9])?", fullmatch=True),
)
def test_quantities_match_kubernetes_client(text):
    assert convert_quantity("memory", text) == math.ceil(parse_quantity(text) * 1000)


@pytest.mark.parametrize(
    ("quantity", "expected_milli"), [(0.1, 100), (1e3, 10**6), ("1e3", 10**6), (2, 2000), ("1n", 1)]
)
def test_unquoted_quantities_have_no_rounding_error(quantity, expected_milli):
    assert (
        normalize_and_verify("Job", spec={"template": build_template(quantity)})
        .pod_sets[0]
        .spec.containers[0]
        .requests[0][1]
        == expected_milli
    )


@pytest.mark.parametrize(
    ("spec", "expected_error"),
    [
        *(
            ({"template": build_template(quantity)}, "amount of cpu")
            for quantity in (SECRET, "NaN", "4GB", "1e999999999", "")
        ),
        ({"parallelism": SECRET}, "spec.parallelism"),
        ({"parallelism": 2**40}, "spec.parallelism"),
        ({"template": {"spec": {"containers": SECRET}}}, "spec.template.spec.containers"),
    ],
)
def test_malformed_object_error_names_field_but_not_value(spec, expected_error):
    record = normalize_and_verify("Job", metadata={"uid": "u", "labels": {"a": "b"}}, spec=spec)
    assert (type(record), record.uid, record.labels) == (MalformedObject, "u", {"a": "b"})
    assert expected_error in record.error


@pytest.mark.parametrize("raw", [b"", b"[]", b'{"metadata": 3}', b'{"metadata": {"name": "\xff"}}', b"[" * 10**5])
def test_undecodable_json_gives_malformed_object(raw):
    assert isinstance(normalize_object(kinds.get_kind("Job"), raw, "batch/v1"), MalformedObject)


@pytest.mark.parametrize("timestamp", ["0001-01-01T00:00:00Z", "9999-12-31T23:59:59-12:00"])
def test_out_of_range_timestamp_is_unset(timestamp):
    assert normalize_and_verify("Job", metadata={"creationTimestamp": timestamp}).created_at == 0


def test_nulls_are_dropped_and_scalars_are_coerced_to_field_type():
    spec = {"parallelism": "1e1", "completions": None, "suspend": "yes", "template": {"spec": {"containers": None}}}
    record = normalize_and_verify(
        "Job", metadata={"labels": {"count": 3, "on": True}, "ownerReferences": None}, spec=spec
    )
    assert (record.labels, record.suspended, get_pod_counts(record)) == (
        {"count": "3", "on": "true"},
        True,
        [("main", 10)],
    )


def test_workload_api_versions_give_equal_records():
    v1beta1 = normalize_and_verify(
        "Workload",
        V1BETA1,
        spec={"priorityClassName": "high", "priorityClassSource": KUEUE_PREFIX + "workloadpriorityclass"},
        status={"accumulatedPastExexcutionTimeSeconds": 9},
    )
    v1beta2 = normalize_and_verify(
        "Workload",
        V1BETA2,
        spec={"priorityClassRef": {"kind": "WorkloadPriorityClass", "name": "high"}},
        status={"accumulatedPastExecutionTimeSeconds": 9},
    )
    assert (v1beta2.priority_class, v1beta2.priority_class_kind, v1beta2.past_execution_seconds) == (
        "high",
        "WorkloadPriorityClass",
        9,
    )
    assert msgspec.structs.replace(v1beta1, api_version=V1BETA2) == v1beta2


def test_cluster_queue_and_cohort_api_versions_give_equal_fields():
    v1beta1 = {"cohort": "all", "admissionChecks": ["a"], "flavorFungibility": {"whenCanPreempt": "Preempt"}}
    v1beta2 = {
        "cohortName": "all",
        "admissionChecksStrategy": {"admissionChecks": [{"name": "a"}]},
        "flavorFungibility": {"whenCanPreempt": "MayStopSearch"},
    }
    for record in (
        normalize_and_verify("ClusterQueue", V1BETA1, spec=v1beta1),
        normalize_and_verify("ClusterQueue", V1BETA2, spec=v1beta2),
    ):
        assert (record.cohort, record.checks, record.prefers_preempting) == (
            "all",
            (queues.AdmissionCheckRule("a"),),
            True,
        )
    assert (
        normalize_and_verify("Cohort", spec={"parent": "p"}).parent
        == normalize_and_verify("Cohort", spec={"parentName": "p"}).parent
        == "p"
    )


def test_absent_namespace_selector_differs_from_empty_selector():
    assert normalize_and_verify("ClusterQueue", spec={}).namespace_selector is None
    assert normalize_and_verify("ClusterQueue", spec={"namespaceSelector": {}}).namespace_selector == ()


def test_admission_usage_is_keyed_by_flavor_and_resource():
    assignment = {"name": "main", "flavors": {"cpu": "spot"}, "resourceUsage": {"cpu": "1500m"}, "count": 3}
    record = normalize_and_verify(
        "Workload", status={"admission": {"clusterQueue": "cq", "podSetAssignments": [assignment]}}
    )
    assert record.admission == jobs.Admission("cq", (jobs.PodSetAssignment("main", ((("spot", "cpu"), 1500),), 3),))


def test_limit_range_gets_api_server_defaults():
    (limit,) = normalize_and_verify("LimitRange", spec={"limits": [{"type": "Container", "max": {"cpu": 2}}]}).limits
    assert limit.default == limit.default_request == (("cpu", 2000),)


def normalize_config_map(text, name="kueue-manager-config"):
    return normalize_and_verify(
        "ConfigMap", metadata={"name": name}, data={"controller_manager_config.yaml": text, "other": SECRET}
    )


@pytest.mark.parametrize(
    ("version", "text", "expected_policy"),
    [
        ("v1beta1", "", None),
        ("v1beta1", "waitForPodsReady: {timeout: 1m}", None),
        ("v1beta1", "waitForPodsReady: {enable: true}", cluster_config.PodsReadyPolicy(300, block_admission=True)),
        ("v1beta2", "", cluster_config.PodsReadyPolicy(1800, is_default=True)),
        ("v1beta2", "waitForPodsReady: {timeout: 1h30m}", cluster_config.PodsReadyPolicy(5400)),
    ],
)
def test_wait_for_pods_ready_defaults_by_version(version, text, expected_policy):
    assert normalize_config_map(f"apiVersion: config.kueue.x-k8s.io/{version}\n{text}").pods_ready == expected_policy


def test_kueue_config_map_is_identified_by_content():
    record = normalize_config_map(
        f"""
        apiVersion: config.kueue.x-k8s.io/v1beta2
        managedJobsNamespaceSelector: {{matchLabels: {{queued: "true"}}}}
        multiKueue: {{clusterProfile: {{accessProviders: [{{execConfig: {{args: [{SECRET}]}}}}]}}}}
        resources:
          transformations: [{{input: mig, strategy: Replace, outputs: {{gpu: 0.125, memory: 5Gi}}}}]
        """,
        name="batch-kueue-manager-config-7f9",
    )
    assert record.namespace_selector == (Requirement("queued", "In", ("true",)),)
    assert record.transformations == (
        cluster_config.ResourceTransformation(
            "mig", (("gpu", Decimal("0.125")), ("memory", Decimal(5 * 2**30))), replace=True
        ),
    )
    assert normalize_config_map("apiVersion: config.jobset.x-k8s.io/v1alpha1", name="jobset-manager-config") is None
    assert "line 2" in normalize_config_map(f"apiVersion: config.kueue.x-k8s.io/v1beta2\na: '{SECRET}").error


def test_only_kueue_lease_is_mirrored():
    assert normalize_and_verify(
        "Lease", metadata={"name": "c1f6bfd2.kueue.x-k8s.io"}, spec={"renewTime": "1970-01-01T00:00:01.5Z"}
    )
    assert normalize_and_verify("Lease", metadata={"name": "kueue-worker", "namespace": "kube-node-lease"}) is None


@pytest.mark.parametrize(
    ("metadata", "spec", "phase", "expected_type"),
    [
        ({"labels": {QUEUE_LABEL: "q"}}, {}, "Pending", pods.Pod),
        ({"labels": {"kueu.x-k8s.io/queue_name": "q"}}, {}, "Pending", pods.Pod),
        ({}, {"schedulingGates": [{"name": KUEUE_PREFIX + "admission"}]}, "Pending", pods.Pod),
        ({"ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job"}]}, {}, "Succeeded", pods.Pod),
        (
            {"ownerReferences": [{"apiVersion": "apps/v1", "kind": "StatefulSet"}]},
            {"nodeName": "n"},
            "Running",
            pods.OtherPod,
        ),
        ({}, {"nodeName": "n"}, "Failed", type(None)),
        ({}, {}, "Pending", type(None)),
    ],
)
def test_pod_record_type_depends_on_labels_gates_owner_and_phase(metadata, spec, phase, expected_type):
    assert (
        type(
            normalize_and_verify("Pod", metadata=metadata, spec=build_template(**spec)["spec"], status={"phase": phase})
        )
        is expected_type
    )


def test_waiting_message_is_retained_only_for_image_pull_errors():
    statuses = [
        {"name": "a", "state": {"waiting": {"reason": "RunContainerError", "message": SECRET}}},
        {"name": "b", "state": {"waiting": {"reason": "ErrImagePull", "message": "not found"}}},
    ]
    record = normalize_and_verify(
        "Pod", metadata={"labels": {QUEUE_LABEL: "q"}}, status={"containerStatuses": statuses}
    )
    assert [container.message for container in record.waiting_containers] == ["", "not found"]


def build_reference(kind):
    return {"apiVersion": f"{kinds.get_kind(kind).group}/v1".removeprefix("/"), "kind": kind, "name": "x", "uid": "u"}


def test_core_and_events_api_give_equal_records():
    series = {"count": 3, "lastObservedTime": "1970-01-01T00:00:09Z"}
    common_fields = {"reason": "Pending", "eventTime": "1970-01-01T00:00:01Z", "series": series}
    core_event = normalize_and_verify(
        "Event", involvedObject=build_reference("Job"), message="m", reportingComponent="kueue", **common_fields
    )
    events_api_event = normalize_and_verify(
        "Event",
        "events.k8s.io/v1",
        regarding=build_reference("Job"),
        note="m",
        reportingController="kueue",
        **common_fields,
    )
    assert (core_event.count, core_event.first_seen, core_event.last_seen) == (3, 1, 9)
    assert msgspec.structs.replace(events_api_event, api_version="v1") == core_event


@pytest.mark.parametrize(
    ("kind", "type_", "reporter", "is_mirrored"),
    [("Node", "Warning", "", False), ("Pod", "Normal", "kubelet", False), ("Pod", "Normal", "pod-kueue", True)],
)
def test_events_are_filtered_by_kind_type_and_reporter(kind, type_, reporter, is_mirrored):
    assert (
        bool(
            normalize_and_verify(
                "Event", involvedObject=build_reference(kind), type=type_, source={"component": reporter}
            )
        )
        is is_mirrored
    )


@pytest.mark.parametrize(
    ("kind", "reason", "message", "expected"),
    [
        (
            "Job",
            "FailedCreate",
            f'env[0].value: Invalid value: "a\\"{SECRET}": bad',
            'env[0].value: Invalid value: "…": bad',
        ),
        (
            "Job",
            "FailedCreate",
            f'template: Invalid value: {{"args":["{SECRET}"]}}: no',
            'template: Invalid value: "…"',
        ),
        ("Job", "FailedCreate", "count: Invalid value: -1: too small", "count: Invalid value: -1: too small"),
        ("Job", "Failed", f"pod updates may not change fields\n- {SECRET}", "pod updates may not change fields"),
        ("Pod", "FailedPostStartHook", f"Exec lifecycle hook ([{SECRET}]) failed", ""),
        ("Pod", "FailedScheduling", "0/5 nodes are available", "0/5 nodes are available"),
        ("SparkApplication", "SubmissionFailed", f"spark-submit {SECRET}", ""),
    ],
)
def test_event_messages_are_redacted(kind, reason, message, expected):
    assert (
        normalize_and_verify(
            "Event", involvedObject=build_reference(kind), type="Warning", reason=reason, message=message
        ).message
        == expected
    )


def test_finished_message_of_ray_job_workload_is_redacted():
    finished = {"type": "Finished", "status": "True", "reason": "Failed", "message": f"entrypoint {SECRET} failed"}
    record = normalize_and_verify(
        "Workload", metadata={"ownerReferences": [build_reference("RayJob")]}, status={"conditions": [finished]}
    )
    assert record.conditions[0].reason == "Failed"


@pytest.mark.parametrize(
    ("metadata", "expected_tool"),
    [
        ({"annotations": {"argocd.argoproj.io/tracking-id": "a", "meta.helm.sh/release-name": "r"}}, "Argo CD"),
        ({"labels": {"helm.toolkit.fluxcd.io/name": "a"}}, "Flux"),
        ({"annotations": {"meta.helm.sh/release-name": "r"}}, "Helm"),
        ({}, ""),
    ],
)
def test_managed_by_is_detected_from_labels_and_annotations(metadata, expected_tool):
    assert normalize_and_verify("LocalQueue", metadata=metadata).managed_by == expected_tool

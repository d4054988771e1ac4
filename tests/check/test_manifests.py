"""The check on invalid manifests, on objects without a status, and on jobs that Kueue queues indirectly."""

import json

import pytest

from kueueui.cluster.files import read_manifests
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.diagnosis.rules.validation import build_invalid_workload_cause
from kueueui.records.snapshot import Snapshot
from kueueui.simulation.check import submission
from kueueui.simulation.check.runner import add_input_results, run_check
from tests.builders import (
    KUEUE_PREFIX,
    NOW,
    build_cluster_queue,
    build_config,
    build_container,
    build_flavor,
    build_installation,
    build_job,
    build_limit_range,
    build_local_queue,
    build_node,
    build_object,
    build_pod,
    build_pod_set,
    build_records,
    build_workload,
    diagnose_objects,
    get_cause_codes,
)
from tests.check.test_runner import QUEUE_LABELS, check_job, check_manifests, get_outlooks

FRAMEWORKS = ["batch/job", "pod", "deployment", "statefulset", "leaderworkerset.x-k8s.io/leaderworkerset"]
FRAMEWORKS += ["ray.io/rayjob", "trainer.kubeflow.org/trainjob"]
CONFIG = build_config(integrations={"frameworks": FRAMEWORKS})
TRAINER_API = "trainer.kubeflow.org/v1alpha1"


def get_note(verdict, code):
    return " ".join(note.message for note in verdict.notes if note.code == code)


def build_template(cpu=1, labels=None):
    return build_pod_set(cpu=cpu, metadata={"labels": {"app": "web"} | (labels or {})})["template"]


def build_replicated(kind, replicas=2, cpu=1, labels=QUEUE_LABELS, template_labels=None):
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": "web"}}}
    spec["template"] = build_template(cpu, template_labels)
    return build_object(kind, "web", "team", labels=labels, version="apps/v1", spec=spec)


def build_ray_job(labels=QUEUE_LABELS, annotations=None, **spec):
    return build_object("RayJob", "ray", "team", labels=labels, annotations=annotations, version="ray.io/v1", spec=spec)


RAY_CLUSTER_SPEC = {"headGroupSpec": {"template": build_template()}}


def test_invalid_job_never_starts_and_takes_no_quota_from_others():
    invalid = build_job("invalid", build_pod_set(cpu=8, spec={"restartPolicy": "Always"}))
    first, second = check_manifests([invalid, build_job("valid", build_pod_set(cpu=8))]).jobs
    assert (first.outlook, get_cause_codes(first), second.outlook) == ("never", ["manifest-invalid"], "starts")
    assert "In manifests, line 1: spec.template.spec.restartPolicy must be" in first.causes[0].message


def test_invalid_job_outside_kueue_never_starts():
    verdict = check_job(build_job(pod_set=build_pod_set(spec={"containers": []}), queue="", suspend=False))
    assert (verdict.outlook, get_cause_codes(verdict)) == ("never", ["manifest-invalid"])


def test_webhook_rule_applies_only_to_managed_job():
    assert check_job(build_ray_job(rayClusterSpec=RAY_CLUSTER_SPEC), CONFIG).outlook == "never"
    assert check_job(build_ray_job(labels={}, rayClusterSpec=RAY_CLUSTER_SPEC), CONFIG).outlook == "starts"


@pytest.mark.parametrize(("version", "expected_outlook"), [("0.17.8", "never"), ("0.19.2", "starts")])
def test_ray_autoscaling_needs_elastic_jobs_feature(version, expected_outlook):
    cluster_spec = RAY_CLUSTER_SPEC | {"enableInTreeAutoscaling": True, "autoscalerOptions": {"resources": {}}}
    spec = {"rayClusterSpec": cluster_spec, "shutdownAfterJobFinishes": True, "submissionMode": "HTTPMode"}
    manifest = build_ray_job(annotations={KUEUE_PREFIX + "elastic-job": "true"}, **spec)
    assert check_job(manifest, CONFIG, build_installation(version)).outlook == expected_outlook


def test_ray_job_with_cluster_selector_starts_only_without_queue():
    selector = {"clusterSelector": {"ray.io/cluster": "shared"}}
    assert get_outlooks([build_ray_job(labels={}, **selector), build_job()], CONFIG) == ["starts", "starts"]
    assert get_outlooks([build_ray_job(**selector), build_job()], CONFIG) == ["never", "starts"]


def test_internal_error_on_one_job_leaves_other_results(monkeypatch):
    def fail_for_large_pods(store, namespace, pod_sets, flavors):
        if pod_sets[0].count > 1:
            raise KeyError

    monkeypatch.setattr(submission, "build_no_matching_node_note", fail_for_large_pods)
    assert get_outlooks([build_job("a", build_pod_set(2)), build_job("b")]) == ["unknown", "starts"]


@pytest.mark.parametrize(("cpu", "expected_outlook"), [(4, "starts"), (5, "never")])
def test_stateful_set_is_one_job_of_all_its_pods(cpu, expected_outlook):
    assert get_outlooks([build_replicated("StatefulSet", cpu=cpu)], CONFIG) == [expected_outlook]


@pytest.mark.parametrize(("replicas", "expected_outlook"), [(2, "starts"), (3, "waits")])
def test_leader_worker_set_has_outlook_of_its_last_group(replicas, expected_outlook):
    spec = {"replicas": replicas, "leaderWorkerTemplate": {"size": 2, "workerTemplate": build_template(cpu=2)}}
    version = "leaderworkerset.x-k8s.io/v1"
    verdict = check_job(
        build_object("LeaderWorkerSet", "web", "team", labels=QUEUE_LABELS, version=version, spec=spec), CONFIG
    )
    assert (verdict.name, verdict.outlook) == ("web", expected_outlook)
    assert f"Of its {replicas} groups, 2 would start now" in get_note(verdict, "queued-separately")


@pytest.mark.parametrize(("cpu", "expected_outlook"), [(4, "starts"), (5, "waits"), (9, "never")])
def test_queue_label_on_pod_template_queues_each_pod(cpu, expected_outlook):
    job = build_job(pod_set=build_pod_set(2, cpu=cpu, metadata={"labels": QUEUE_LABELS}), queue="", suspend=False)
    for manifest in (job, build_replicated("StatefulSet", cpu=cpu, labels={}, template_labels=QUEUE_LABELS)):
        verdict = check_job(manifest, CONFIG)
        assert (verdict.kind, verdict.outlook, verdict.local_queue) == (manifest["kind"], expected_outlook, "batch")
    assert get_note(check_job(job, build_config(integrations={"frameworks": ["batch/job"]})), "outside-kueue")


def test_queue_label_on_deployment_needs_deployment_integration():
    verdict = check_job(build_replicated("Deployment", cpu=9))
    assert (verdict.outlook, '"deployment" is not among' in get_note(verdict, "outside-kueue")) == ("starts", True)
    assert get_outlooks([build_replicated("Deployment", cpu=9)], CONFIG) == ["never", "never"]


@pytest.mark.parametrize(
    ("release", "pod_options", "is_excluded"),
    [
        ("0.14.8", {"podSelector": {"matchLabels": {"queued": "yes"}}}, True),
        ("0.14.8", {"namespaceSelector": {"matchLabels": {"queued": "yes"}}}, True),
        ("0.14.8", {"podSelector": {"matchLabels": QUEUE_LABELS}, "namespaceSelector": {}}, False),
        ("0.15.0", {"podSelector": {"matchLabels": {"queued": "yes"}}}, False),
    ],
)
def test_pod_options_exclude_plain_pods_until_kueue_ignores_them(release, pod_options, is_excluded):
    config = build_config("v1beta1", integrations={"frameworks": FRAMEWORKS, "podOptions": pod_options})
    cluster, pod = (config, build_installation(release)), build_pod("p", labels=QUEUE_LABELS, cpu=9)
    assert check_job(pod, *cluster).outlook == ("starts" if is_excluded else "never")
    assert get_outlooks([build_replicated("Deployment", cpu=9)], *cluster) == ["never", "never"]
    existing = diagnose_objects(pod, *cluster, name="p")
    assert ("integrations.podOptions" in get_note(existing, "outside-kueue")) == is_excluded


def test_resource_quota_on_limits_requires_them_in_every_container():
    quota = build_object("ResourceQuota", "limits", "team", spec={"hard": {"limits.cpu": "100"}})
    assert get_cause_codes(check_job(build_job(), quota)) == ["pod-creation-forbidden"]
    assert check_job(build_job(), quota, build_limit_range(default={"cpu": 2})).outlook == "starts"
    containers = {"containers": [build_container(limits={"cpu": 1})]}
    assert check_job(build_job(pod_set=build_pod_set(spec=containers)), quota).outlook == "starts"
    with_init = containers | {"initContainers": [build_container("setup")]}
    assert check_job(build_job(pod_set=build_pod_set(spec=with_init)), quota).outlook == "never"


@pytest.mark.parametrize(
    "manifest",
    [build_pod("queued", labels=QUEUE_LABELS), build_pod("unmanaged"), build_replicated("Deployment", replicas=1)],
)
def test_resource_quota_applies_to_pods_that_are_not_created_yet(manifest):
    quota = build_object("ResourceQuota", "limits", "team", spec={"hard": {"limits.cpu": "100"}})
    verdict = check_job(manifest, CONFIG, quota)
    assert (verdict.outlook, get_cause_codes(verdict)) == ("never", ["pod-creation-forbidden"])


def test_train_job_is_sized_by_runtime_of_cluster_or_input():
    metadata = {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}}
    template = {"metadata": metadata, "spec": {"template": {"spec": {"containers": [build_container("node", cpu=3)]}}}}
    spec = {"mlPolicy": {}, "template": {"spec": {"replicatedJobs": [{"name": "node", "template": template}]}}}
    runtime = build_object("ClusterTrainingRuntime", "torch", version=TRAINER_API, spec=spec)

    def build_train_job(node_count):
        spec = {"runtimeRef": {"name": "torch"}, "trainer": {"numNodes": node_count}}
        return build_object("TrainJob", "tune", "team", labels=QUEUE_LABELS, version=TRAINER_API, spec=spec)

    assert check_job(build_train_job(2), CONFIG, runtime).requests == {"cpu": 6}
    assert get_outlooks([build_train_job(3), runtime], CONFIG) == ["never"]
    assert get_cause_codes(check_job(build_train_job(1), CONFIG)) == ["manifest-invalid"]
    assert check_job(build_train_job(1), CONFIG, from_file=True).outlook == "unknown"


def check_without_config(manifest, *cluster):
    records = [record for record in build_records(*cluster) if record.kind != "ConfigMap"]
    manifests = read_manifests(json.dumps(manifest).encode(), "input").records
    return run_check(diagnose_snapshot(Snapshot(records, NOW)), records, manifests).jobs[0]


@pytest.mark.parametrize(
    "manifest", [build_pod("debug", labels=QUEUE_LABELS, cpu=9), build_replicated("Deployment", cpu=9)]
)
def test_missing_config_is_inferred_from_workloads_and_then_from_release(manifest):
    old_release = build_installation("0.14.8")
    pod = build_pod("notebook", labels=QUEUE_LABELS)
    for cluster, expected_outlook, expected_reason in (
        ([old_release, pod, build_workload("pod-notebook", owner=pod)], "never", "has made Workloads"),
        ([build_installation("0.19.2")], "never", "manage each"),
        ([old_release], "starts", "ignore"),
    ):
        verdict = check_without_config(manifest, *cluster)
        assert (verdict.outlook, expected_reason in get_note(verdict, "assumed-defaults")) == (expected_outlook, True)


@pytest.mark.parametrize(("version", "expected_outlook"), [("0.18.6", "starts"), ("0.19.2", "unknown")])
def test_labelled_kind_that_release_does_not_ship_is_unknown_without_config(version, expected_outlook):
    spec = {"pytorchReplicaSpecs": {"Master": {"template": build_template()}}}
    manifest = build_object("PyTorchJob", "torch", "team", labels=QUEUE_LABELS, spec=spec)
    assert check_without_config(manifest, build_installation(version)).outlook == expected_outlook


def build_check(config_name="nodes"):
    parameters = {"apiGroup": "kueue.x-k8s.io", "kind": "ProvisioningRequestConfig", "name": config_name}
    spec = {"controllerName": KUEUE_PREFIX + "provisioning-request", "parameters": parameters}
    return build_object("AdmissionCheck", "scale-up", spec=spec) | {"metadata": {"name": "scale-up", "uid": "check"}}


def build_provisioning_config(*managed_resources):
    spec = {"provisioningClassName": "check-capacity.autoscaling.x-k8s.io", "managedResources": managed_resources}
    return build_object("ProvisioningRequestConfig", "nodes", spec=spec)


CHECKED_QUEUE = build_cluster_queue(admissionChecksStrategy={"admissionChecks": [{"name": "scale-up"}]})


@pytest.mark.parametrize(
    ("objects", "expected_outlook", "expected_code"),
    [
        ([build_check(), build_provisioning_config("cpu")], "waits", "admission-check-pending"),
        ([build_check(), build_provisioning_config("nvidia.com/gpu")], "starts", "awaiting-kueue"),
        ([build_check("typo"), build_provisioning_config()], "never", "admission-check-inactive"),
        ([build_check()], "unknown", "unknown"),
    ],
)
def test_unapplied_admission_check_gets_status_that_kueue_would_give(objects, expected_outlook, expected_code):
    in_input = check_manifests([*objects, CHECKED_QUEUE, build_job()], from_file=True).jobs[0]
    in_dump = check_job(build_job(), *objects, CHECKED_QUEUE, from_file=True)
    for verdict in (in_input, in_dump):
        assert (verdict.outlook, get_cause_codes(verdict)) == (expected_outlook, [expected_code])


@pytest.mark.parametrize(("worker_name", "expected_outlook"), [("east", "unknown"), ("typo", "never")])
def test_unapplied_multikueue_check_needs_one_worker(worker_name, expected_outlook):
    """With a worker, the outlook depends on that cluster, which is not read."""
    check = build_check()
    check["spec"]["controllerName"] = KUEUE_PREFIX + "multikueue"
    check["spec"]["parameters"]["kind"] = "MultiKueueConfig"
    config = build_object("MultiKueueConfig", "nodes", spec={"clusters": [worker_name]})
    manifests = [check, config, build_object("MultiKueueCluster", "east"), CHECKED_QUEUE, build_job()]
    assert get_outlooks(manifests) == [expected_outlook]


def test_applying_missing_provisioning_config_activates_existing_check():
    status = {"conditions": [{"type": "Active", "status": "False", "reason": "BadParametersRef"}]}
    check = build_object("AdmissionCheck", "scale-up", spec=build_check()["spec"], status=status)
    assert get_outlooks([build_job()], check, CHECKED_QUEUE) == ["never"]
    assert get_outlooks([build_provisioning_config(), build_job()], check, CHECKED_QUEUE) == ["waits"]


@pytest.mark.parametrize(
    ("node", "expected_reason"),
    [
        (build_node("a", {"pool": "cpu", "zone": "x"}, cpu=4), ""),
        (build_node("a", {"pool": "gpu", "zone": "x"}, cpu=4), "node labels of its flavor"),
        (build_node("a", {"pool": "cpu", "zone": "y"}, cpu=4), "node selector"),
        (build_node("a", {"pool": "cpu", "zone": "x"}, {"unschedulable": True}, cpu=4), "cordoned"),
        (
            build_node("a", {"pool": "cpu", "zone": "x"}, {"taints": [{"key": "a", "effect": "NoSchedule"}]}, cpu=4),
            "taint",
        ),
        (build_node("a", {"pool": "cpu", "zone": "x"}, cpu=1), "no matching node has 2 CPU"),
    ],
)
def test_starting_job_has_note_if_no_present_node_matches(node, expected_reason):
    job = build_job(pod_set=build_pod_set(cpu=2, spec={"nodeSelector": {"zone": "x"}}))
    verdict = check_job(job, build_flavor("standard", nodeLabels={"pool": "cpu"}), node, build_node("large", cpu=64))
    note = get_note(verdict, "no-matching-node")
    assert (verdict.outlook, bool(note), expected_reason in note) == ("starts", bool(expected_reason), True)


def test_passing_result_lists_what_was_not_checked():
    result = check_manifests([build_job()], unread={"Node": "the file holds none"})
    assert [word in " ".join(result.not_checked) for word in ("webhooks", "Nodes", "images")] == [True] * 3
    assert not get_note(result.jobs[0], "no-matching-node")


def build_scope_selector(operator, *values):
    return {
        "scopeSelector": {"matchExpressions": [{"scopeName": "PriorityClass", "operator": operator, "values": values}]}
    }


@pytest.mark.parametrize(
    ("scope", "pod_spec", "expected_outlook"),
    [
        ({"scopes": ["NotTerminating"]}, {}, "never"),
        ({"scopes": ["NotTerminating"]}, {"activeDeadlineSeconds": 60}, "starts"),
        ({"scopes": ["Terminating", "NotBestEffort"]}, {"activeDeadlineSeconds": 60}, "never"),
        ({"scopes": ["BestEffort"]}, {}, "starts"),
        ({"scopes": ["CrossNamespacePodAffinity"]}, {}, "starts"),
        ({"scopes": ["NotTerminating"], "scopeSelector": {}}, {}, "starts"),
        (build_scope_selector("In", "high"), {"priorityClassName": "high"}, "never"),
        (build_scope_selector("In", "high"), {}, "starts"),
        (build_scope_selector("In", "normal"), {}, "never"),
        (build_scope_selector("NotIn", "high"), {"priorityClassName": "high"}, "starts"),
    ],
)
def test_scoped_resource_quota_applies_only_to_matching_pods(scope, pod_spec, expected_outlook):
    verdict = check_job(
        build_job(pod_set=build_pod_set(spec=pod_spec)),
        build_object("ResourceQuota", "limits", "team", spec={"hard": {"pods": "0"}, **scope}),
        build_object("PriorityClass", "high", value=100),
        build_object("PriorityClass", "normal", value=1, globalDefault=True),
    )
    assert verdict.outlook == expected_outlook


V1BETA1_CLUSTER = [
    manifest | {"apiVersion": KUEUE_PREFIX + "v1beta1"}
    for manifest in (build_flavor("standard"), build_cluster_queue(), build_local_queue())
]


@pytest.mark.parametrize(
    ("version", "cluster", "expected_version"),
    [
        ("v1beta1", [], None),
        ("v1alpha1", [], "v1beta2"),
        ("v1beta1", [build_installation("0.20.0")], "v1beta2"),
        ("v1beta2", [*V1BETA1_CLUSTER, build_installation("0.14.8")], "v1beta1"),
        ("v1beta1", [*V1BETA1_CLUSTER, build_installation("0.12.10")], "v1alpha1"),
        ("v1alpha1", V1BETA1_CLUSTER, None),
    ],
)
def test_api_version_that_the_release_does_not_serve_is_rejected(version, cluster, expected_version):
    result = check_manifests([build_object("Cohort", "all", version=KUEUE_PREFIX + version), build_job()], *cluster)
    suggested_versions = [item.message.rpartition("/")[2] for item in result.rejected]
    assert suggested_versions == ([expected_version] if expected_version else [])
    assert bool(result.failures) == bool(expected_version)
    assert [job.outlook for job in result.jobs] == ["starts"]


def test_newer_api_version_is_not_checked_if_the_release_is_inferred():
    result = check_manifests([build_flavor("new")], *V1BETA1_CLUSTER)
    assert not result.rejected and "serves kueue.x-k8s.io/v1beta2" in result.not_checked[0]


def test_rejected_objects_are_counted_once_whatever_their_error_count():
    queues = [build_cluster_queue(name, stopPolicy="Paused", queueingStrategy="LIFO") for name in "ab"]
    manifests = read_manifests(json.dumps([*queues, build_job()]).encode(), "manifests")
    result = add_input_results(check_manifests([build_job()]), manifests.skipped, manifests.rejected)
    assert (len(result.rejected), result.failures) == (4, ("2 objects of the input would be rejected.",))


@pytest.mark.parametrize(("error_count", "ending"), [(10, "spec.9."), (12, "spec.9. Not shown: 2 more errors.")])
def test_workload_errors_beyond_ten_are_counted(error_count, ending):
    cause = build_invalid_workload_cause([f"spec.{index}" for index in range(error_count)], made_by_kueue=False)
    assert cause.message.endswith(ending)


def build_job_set(replicas=1, pod_spec=None, **spec):
    template = build_pod_set(cpu=2, spec=pod_spec)["template"]
    replicated_jobs = [{"name": "workers", "replicas": replicas, "template": {"spec": {"template": template}}}]
    return build_object(
        "JobSet", "train", "team", labels=QUEUE_LABELS, spec={"replicatedJobs": replicated_jobs, **spec}
    )


@pytest.mark.parametrize(
    ("manifest", "used_cpu", "expected_outlook"),
    [
        (build_job_set(2), 0, "starts"),
        (build_job_set(3), 0, "never"),
        (build_job(pod_set=build_pod_set(3, cpu=2)), 0, "starts"),
        (build_job(), 3, "starts"),
        (build_job(), 4, "waits"),
        (build_job(queue=None, suspend=False), 4, "waits"),
    ],
)
def test_resource_quota_must_hold_a_gang_and_have_room_now(manifest, used_cpu, expected_outlook):
    quota = build_object(
        "ResourceQuota", "limits", "team", spec={"hard": {"cpu": 4}}, status={"used": {"cpu": used_cpu}}
    )
    verdict = check_job(manifest, quota)
    assert verdict.outlook == expected_outlook
    assert (get_cause_codes(verdict) == ["pod-creation-forbidden"]) == (expected_outlook != "starts")


@pytest.mark.parametrize(
    ("cluster", "from_file", "expected_outlook"),
    [([], False, "never"), ([], True, "starts"), ([build_object("RuntimeClass", "kata")], False, "starts")],
)
def test_missing_runtime_class_blocks_unless_a_dump_has_none(cluster, from_file, expected_outlook):
    job = build_job(pod_set=build_pod_set(spec={"runtimeClassName": "kata"}))
    assert check_job(job, *cluster, from_file=from_file).outlook == expected_outlook


MOUNTING_SPEC = {"containers": [build_container(cpu=1) | {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}]}
CLAIM_POLICIES = [{"templates": [{"metadata": {"name": "data"}}]}]


@pytest.mark.parametrize(
    ("job_set", "expected_outlook"),
    [
        (build_job_set(pod_spec={"restartPolicy": "Always"}), "never"),
        (build_job_set(pod_spec=MOUNTING_SPEC), "never"),
        (build_job_set(pod_spec=MOUNTING_SPEC, volumeClaimPolicies=CLAIM_POLICIES), "starts"),
    ],
)
def test_job_set_template_must_be_valid_in_a_job(job_set, expected_outlook):
    assert check_job(job_set).outlook == expected_outlook

"""Tests of the pre-submission check, on small synthetic clusters."""

import json

import msgspec
import pytest

from kueueui.cluster.files import read_manifests
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.records.snapshot import Coverage, Snapshot
from kueueui.simulation.check.runner import run_check
from kueueui.simulation.check.validation import InvalidCheck
from tests.builders import (
    KUEUE_PREFIX,
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_config,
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
    build_resource_group,
    build_workload,
    get_cause_codes,
    get_verdict_text,
)

HIGH_PRIORITY_CLASS = build_object("WorkloadPriorityClass", "high", value=100)
HIGH_PRIORITY_LABELS = {KUEUE_PREFIX + "priority-class": "high"}
QUEUE_LABELS = {KUEUE_PREFIX + "queue-name": "batch"}


def check_manifests(manifests, *cluster, is_visible=lambda namespace: True, **coverage):
    records = [record for record in build_records(*cluster) if record.kind not in coverage.get("unread", ())]
    manifest_records = read_manifests(json.dumps(manifests).encode(), "manifests").records
    return run_check(
        diagnose_snapshot(Snapshot(records, NOW, Coverage(**coverage))), records, manifest_records, is_visible
    )


def check_job(manifest, *cluster, **options):
    (verdict,) = check_manifests([manifest], *cluster, **options).jobs
    return verdict


def get_outlooks(manifests, *cluster, **options):
    return [job.outlook for job in check_manifests(manifests, *cluster, **options).jobs]


def build_deployment_spec(replicas, **requests):
    template = build_pod_set(metadata={"labels": {"app": "web"}}, **requests)["template"]
    return {"replicas": replicas, "selector": {"matchLabels": {"app": "web"}}, "template": template}


def test_fitting_job_starts_on_first_flavor_with_available_quota():
    queue = build_cluster_queue("pool", build_resource_group(standard={"cpu": 8}, spot={"cpu": 8}))
    verdict = check_job(
        build_job(pod_set=build_pod_set(cpu=4), suspend=False),
        queue,
        build_flavor("spot"),
        build_admitted_workload("big", cpu=6),
    )
    assert (verdict.outlook, verdict.flavors, verdict.workload) == ("starts", {"main": ("spot",)}, None)
    assert verdict.summary == 'It would start now, on the flavor "spot".'


def test_earlier_manifests_consume_quota_of_later_ones():
    manifest = build_job(pod_set=build_pod_set(cpu=3))
    manifest["metadata"] |= {"name": None, "generateName": "sweep-"}
    jobs = check_manifests([manifest] * 4).jobs
    assert [job.name for job in jobs] == ["sweep-1", "sweep-2", "sweep-3", "sweep-4"]
    assert [(job.outlook, job.position) for job in jobs][2:] == [("waits", 1), ("waits", 2)]
    assert [job.outlook for job in jobs][:2] == ["starts", "starts"]
    assert "sweep-1" in jobs[2].causes[0].message
    assert [job.name for job in jobs[3].ahead] == ["sweep-3"]


def test_earlier_manifest_borrows_quota_from_cohort():
    queues = [build_cluster_queue(name, cohortName="all") for name in ("pool", "other")]
    manifests = [build_job("a", build_pod_set(cpu=12)), build_job("b", build_pod_set(cpu=6), queue="second")]
    assert get_outlooks(manifests, *queues, build_local_queue("second", "other")) == ["starts", "waits"]


def test_position_follows_priority():
    workloads = [
        build_admitted_workload("full", cpu=8),
        build_workload("first", priority=200),
        build_workload("second"),
    ]
    verdict = check_job(build_job(labels=HIGH_PRIORITY_LABELS), HIGH_PRIORITY_CLASS, *workloads)
    assert (verdict.outlook, verdict.position, get_cause_codes(verdict)) == ("waits", 2, ["quota-in-use"])
    assert [job.name for job in verdict.ahead] == ["first"]
    assert check_job(build_job(), *workloads).position == 3


def test_job_waits_behind_strict_fifo_head():
    cluster = [
        build_cluster_queue(queueingStrategy="StrictFIFO"),
        build_admitted_workload("half", cpu=4),
        build_workload("head", build_pod_set(cpu=8)),
    ]
    assert get_cause_codes(check_job(build_job(), *cluster)) == ["behind-queue-head"]


def test_each_preemption_victim_is_reported_once():
    queue = build_cluster_queue(preemption={"withinClusterQueue": "LowerPriority"})
    cluster = [
        HIGH_PRIORITY_CLASS,
        queue,
        build_admitted_workload("small", cpu=4, meta={"priority": 1}),
        build_admitted_workload("smaller", cpu=4),
    ]
    manifests = [build_job(name, build_pod_set(cpu=4), labels=HIGH_PRIORITY_LABELS) for name in "abc"]
    jobs = check_manifests(manifests, *cluster).jobs
    assert [[job.name for job in verdict.preempts] for verdict in jobs] == [["smaller"], ["small"], []]
    assert "once Kueue has preempted the Workload team/smaller" in jobs[0].summary


def test_when_can_preempt_selects_preemption_or_next_flavor():
    def get_flavors_and_victim_count(policy):
        queue = build_cluster_queue(
            "pool",
            build_resource_group(standard={"cpu": 8}, spot={"cpu": 8}),
            preemption={"withinClusterQueue": "LowerPriority"},
            flavorFungibility={"whenCanPreempt": policy},
        )
        verdict = check_job(
            build_job(labels=HIGH_PRIORITY_LABELS),
            HIGH_PRIORITY_CLASS,
            queue,
            build_flavor("spot"),
            build_admitted_workload("low", cpu=8),
        )
        return verdict.flavors["main"], len(verdict.preempts)

    assert get_flavors_and_victim_count("TryNextFlavor") == (("spot",), 0)
    assert get_flavors_and_victim_count("MayStopSearch") == (("standard",), 1)


def test_partial_admission_uses_maximum_fitting_pod_count():
    partial_job = build_job(pod_set=build_pod_set(10, cpu=3), annotations={KUEUE_PREFIX + "job-min-parallelism": "1"})
    first, second, third = check_manifests(
        [partial_job, build_job("b", build_pod_set(cpu=3)), build_job("c", build_pod_set(cpu=2))]
    ).jobs
    assert (first.outlook, second.outlook, third.outlook) == ("starts", "waits", "starts")
    assert "Only 2 of its 10 pods" in first.notes[-1].message


def test_result_omits_names_from_invisible_namespaces():
    queue = build_cluster_queue(preemption={"withinClusterQueue": "LowerPriority"})
    other_tenant = {"namespace": "hidden"}
    cluster = [
        HIGH_PRIORITY_CLASS,
        queue,
        build_local_queue(**other_tenant),
        build_admitted_workload("secret", cpu=8, meta=other_tenant),
        build_workload("private", **other_tenant),
    ]
    manifests = [build_job("plain"), build_job(labels=HIGH_PRIORITY_LABELS), build_cluster_queue(stopPolicy="None")]
    for variant in (manifests[:2], manifests, [build_cluster_queue(stopPolicy="Hold")]):
        encoded = msgspec.json.encode(check_manifests(variant, *cluster, is_visible="team".__eq__)).decode()
        assert not [name for name in ("hidden", "secret", "private") if name in encoded]


def test_all_causes_are_reported_without_commands_that_target_the_job():
    manifest = build_job(pod_set=build_pod_set(2, cpu=6), labels={KUEUE_PREFIX + "priority-class": "hihg"})
    verdict = check_job(manifest, HIGH_PRIORITY_CLASS, build_cluster_queue(stopPolicy="Hold"))
    assert get_cause_codes(verdict) == ["workload-priority-class-missing", "cluster-queue-stopped", "exceeds-max-quota"]
    assert (verdict.outlook, verdict.state) == ("never", "blocked")
    assert verdict.summary.startswith("It would not start")
    assert "job train" not in get_verdict_text(verdict)
    assert "Delete" not in get_verdict_text(verdict)
    assert "kubectl patch clusterqueue pool" in get_verdict_text(verdict)


def test_cluster_defaults_are_applied_and_listed():
    cluster = [
        build_local_queue("default"),
        build_object("PriorityClass", "usual", value=7, globalDefault=True),
        build_limit_range(defaultRequest={"cpu": 3}),
    ]
    manifest = build_job(
        queue=None, suspend=False, pod_set=build_pod_set(spec={"containers": [{"name": "main", "image": "runner"}]})
    )
    verdict = check_job(manifest, *cluster)
    assert (verdict.outlook, verdict.local_queue, verdict.priority, verdict.requests) == (
        "starts",
        "default",
        7,
        {"cpu": 3},
    )
    assert len(verdict.defaults) == 3


@pytest.mark.parametrize(
    ("version", "expected_code"), [("0.11.9", "queue-label-missing"), ("0.12.0", "awaiting-kueue")]
)
def test_local_queue_is_defaulted_from_0_12(version, expected_code):
    result = check_job(build_job(queue=None), build_installation(version), build_local_queue("default"))
    assert get_cause_codes(result) == [expected_code]


def test_limit_overrides_default_request_for_pod_but_not_for_template():
    spec = {"containers": [{"name": "main", "image": "runner", "resources": {"limits": {"cpu": 4}}}]}
    limit_range = build_limit_range(defaultRequest={"cpu": 1})
    pod = build_pod("p", spec=spec, labels=QUEUE_LABELS)
    assert check_job(pod, limit_range).requests == {"cpu": 4}
    assert check_job(build_job(pod_set=build_pod_set(spec=spec)), limit_range).requests == {"cpu": 1}


@pytest.mark.parametrize("namespace", ["team", "elsewhere"])
def test_unlabelled_job_is_unmanaged_unless_suspended(namespace):
    cluster = build_object("Namespace", namespace)
    running = check_job(
        build_job(queue=None, suspend=False, namespace=namespace, labels={KUEUE_PREFIX + "queue_name": "batch"}),
        cluster,
    )
    assert (running.outlook, running.notes[0].code) == ("starts", "outside-kueue")
    assert KUEUE_PREFIX + "queue_name" in running.notes[0].message
    assert get_cause_codes(check_job(build_job(queue=None, namespace=namespace), cluster)) == ["queue-label-missing"]


def test_missing_priority_class_blocks_pod_and_unmanaged_job():
    spec = {"priorityClassName": "gold"}
    for manifest in (
        build_pod("p", spec=spec, labels=QUEUE_LABELS),
        build_job(None, build_pod_set(spec=spec), None, suspend=False),
    ):
        manifest["metadata"]["name"] = "it"
        assert get_cause_codes(check_job(manifest)) == ["priority-class-missing"]


def test_workload_manifest_is_defaulted_and_validated():
    workload = build_workload("bare", {"template": build_pod_set(cpu=8)["template"]})
    assert check_job(workload).flavors == {"main": ("standard",)}
    assert (
        get_cause_codes(check_job(build_workload("bad", build_pod_set(extra={"minCount": 5}))))[0] == "workload-invalid"
    )
    assert (
        check_job(build_admitted_workload("exported", cpu=8), build_admitted_workload("other", cpu=1)).outlook
        == "waits"
    )


def test_cron_job_is_checked_by_its_job_template():
    job = build_job(pod_set=build_pod_set(cpu=9))
    template = {"metadata": {"labels": job["metadata"]["labels"]}, "spec": job["spec"]}
    verdict = check_job(
        build_object("CronJob", "nightly", "team", spec={"schedule": "@daily", "jobTemplate": template})
    )
    assert (verdict.kind, get_cause_codes(verdict)) == ("CronJob", ["exceeds-max-quota"])


def test_deployment_pods_queue_separately_and_stateful_set_pods_as_group():
    spec = build_deployment_spec(3, cpu=3)
    config = build_config(integrations={"frameworks": ["deployment", "statefulset"]})
    for kind, expected in [("Deployment", ["starts", "starts", "waits"]), ("StatefulSet", ["never"])]:
        manifest = build_object(kind, "web", "team", labels=QUEUE_LABELS, version="apps/v1", spec=spec)
        assert get_outlooks([manifest], config) == expected


def test_pod_group_is_checked_as_one_job():
    metadata = {
        "labels": {KUEUE_PREFIX + "queue-name": "batch", KUEUE_PREFIX + "pod-group-name": "ring"},
        "annotations": {KUEUE_PREFIX + "pod-group-total-count": "2"},
    }
    members = [build_pod(f"ring-{index}", cpu=4, **metadata) for index in range(2)]
    assert get_outlooks([*members, build_job()]) == ["starts", "waits"]
    assert get_cause_codes(check_job(members[0])) == ["pod-group-incomplete"]


def test_job_adopts_prebuilt_workload():
    manifest = build_job(labels={KUEUE_PREFIX + "prebuilt-workload-name": "ready"})
    assert check_job(manifest, build_workload("ready")).outlook == "starts"
    assert get_outlooks([build_workload("ready"), manifest]) == ["starts", "starts"]
    assert get_cause_codes(check_job(manifest)) == ["prebuilt-workload-missing"]


def test_outlook_is_unknown_without_pod_sets():
    spec = {"components": [{"template": {}, "podSets": [{"path": "template.spec.pod"}]}]}
    version = "workload.codeflare.dev/v1beta2"
    manifest = build_object("AppWrapper", "t", "team", labels=QUEUE_LABELS, version=version, spec=spec)
    config = build_config(integrations={"frameworks": ["workload.codeflare.dev/appwrapper"]})
    assert check_job(manifest, config).outlook == "unknown"


def test_job_waits_for_admission_check():
    check = build_object("AdmissionCheck", "budget", status={"conditions": [build_condition("Active")]})
    queue = build_cluster_queue(admissionChecksStrategy={"admissionChecks": [{"name": "budget"}]})
    verdict = check_job(build_job(), check, queue)
    assert (verdict.outlook, get_cause_codes(verdict)) == ("waits", ["admission-check-pending"])


def test_earlier_manifest_consumes_topology_capacity():
    cluster = [
        build_object("Topology", "racks", spec={"levels": [{"nodeLabel": "kubernetes.io/hostname"}]}),
        build_flavor("standard", topologyName="racks", nodeLabels={"a": "b"}),
        build_node("only", {"a": "b"}, cpu=4),
    ]
    jobs = check_manifests([build_job(name, build_pod_set(cpu=3)) for name in "ab"], *cluster).jobs
    assert [get_cause_codes(job) for job in jobs] == [["awaiting-kueue"], ["topology-no-fit"]]


def test_existing_job_with_same_name_is_replaced():
    running = build_job(pod_set=build_pod_set(cpu=8), suspend=False)
    verdict = check_job(running, running, build_admitted_workload("existing", cpu=8, meta={"owner": running}))
    assert (verdict.outlook, verdict.notes[-1].code) == ("starts", "replaces-existing")


def test_existing_pod_group_with_same_name_is_replaced():
    metadata = {
        "labels": {KUEUE_PREFIX + "queue-name": "batch", KUEUE_PREFIX + "pod-group-name": "ring"},
        "annotations": {KUEUE_PREFIX + "pod-group-total-count": "2"},
    }
    members = [build_pod(f"ring-{index}", cpu=4, **metadata) for index in range(2)]
    (verdict,) = check_manifests(members, *members).jobs
    assert (verdict.outlook, verdict.requests) == ("starts", {"cpu": 8})


def test_job_uid_label_of_exported_workload_is_ignored():
    hidden_job = build_job("secret", namespace="hidden")
    verdict = check_job(
        build_workload("copy", labels={KUEUE_PREFIX + "job-uid": hidden_job["metadata"]["uid"]}),
        hidden_job,
        is_visible="team".__eq__,
    )
    assert (verdict.kind, verdict.name, verdict.outlook) == ("Workload", "copy", "starts")


def test_reported_usage_accounts_for_unread_workloads():
    reserved = [{"name": "standard", "resources": [{"name": "cpu", "total": "5"}]}]
    queue = build_cluster_queue(status={"flavorsReservation": reserved})
    manifests = [build_job(name, build_pod_set(cpu=2)) for name in "ab"]
    assert get_outlooks(manifests, queue, namespaces=("team",)) == ["starts", "waits"]


@pytest.mark.parametrize("kind", ["ClusterQueue", "LocalQueue", "WorkloadPriorityClass"])
def test_outlook_is_unknown_when_kind_is_unread(kind):
    verdict = check_job(build_job(labels=HIGH_PRIORITY_LABELS), HIGH_PRIORITY_CLASS, unread={kind: "forbidden"})
    assert (verdict.outlook, verdict.state) == ("unknown", "waiting")


def test_config_manifests_are_applied_before_jobs():
    blocked_job = build_job("stuck", labels=HIGH_PRIORITY_LABELS)
    result = check_manifests(
        [build_job(queue="new", labels=HIGH_PRIORITY_LABELS), build_local_queue("new"), HIGH_PRIORITY_CLASS],
        blocked_job,
        build_job("ok"),
    )
    assert [job.outlook for job in result.jobs] == ["starts"]
    ((before, after),) = [(change.before, change.after) for change in result.changed]
    assert (before.name, before.state, after.state, result.failures) == ("stuck", "blocked", "running", ())


def test_result_is_blocked_when_config_change_blocks_existing_job():
    result = check_manifests(
        [build_cluster_queue("pool", build_resource_group(standard={"cpu": 2}))],
        build_workload("big", build_pod_set(cpu=4)),
    )
    assert (result.jobs, get_cause_codes(result.changed[0].after), result.failures) == (
        (),
        ["exceeds-max-quota"],
        ("1 existing job would be blocked.",),
    )


def test_changed_priority_class_value_reorders_pending_queue():
    spec = {"priorityClassRef": {"kind": "WorkloadPriorityClass", "name": "high"}}
    cluster = [
        HIGH_PRIORITY_CLASS,
        build_admitted_workload("full", cpu=8),
        build_workload("existing", priority=100, spec=spec),
    ]
    assert check_manifests([HIGH_PRIORITY_CLASS | {"value": -1}, build_job()], *cluster).jobs[0].position == 1


def test_check_raises_above_max_jobs():
    spec = build_deployment_spec(10**6)
    with pytest.raises(InvalidCheck, match="1,500 jobs"):
        check_manifests([build_object("Deployment", f"web{index}", "team", spec=spec) for index in range(30)])


def test_job_that_starts_by_preempting_has_outlook_starts():
    queue = build_cluster_queue(preemption={"withinClusterQueue": "LowerPriority"})
    cluster = [HIGH_PRIORITY_CLASS, queue, build_admitted_workload("low", cpu=8)]
    result = check_manifests([build_job(labels=HIGH_PRIORITY_LABELS)], *cluster)
    assert (result.jobs[0].outlook, [job.name for job in result.jobs[0].preempts]) == ("starts", ["low"])
    assert result.failures == ()


def test_earlier_job_waits_when_a_later_one_preempts_it():
    queue = build_cluster_queue(preemption={"withinClusterQueue": "LowerPriority"})
    manifests = [
        build_job("low", build_pod_set(cpu=8)),
        build_job("high", build_pod_set(cpu=8), labels=HIGH_PRIORITY_LABELS),
    ]
    low, high = check_manifests(manifests, HIGH_PRIORITY_CLASS, queue).jobs
    assert (low.outlook, low.position, get_cause_codes(low)) == ("waits", 1, ["quota-in-use"])
    assert "preempt it to make room for the Job team/high" in low.notes[-1].message
    assert (high.outlook, [job.name for job in high.preempts]) == ("starts", ["low"])


def test_position_counts_later_jobs_of_higher_priority():
    manifests = [build_job("low"), build_job("high", labels=HIGH_PRIORITY_LABELS)]
    low, high = check_manifests(manifests, HIGH_PRIORITY_CLASS, build_admitted_workload("full", cpu=8)).jobs
    assert (low.position, [job.name for job in low.ahead], high.position) == (2, ["high"], 1)


@pytest.mark.parametrize("manifest", [build_job(), build_cluster_queue()])
def test_duplicate_names_are_rejected(manifest):
    with pytest.raises(InvalidCheck, match=f'the {manifest["kind"]} "{manifest["metadata"]["name"]}".* given 2 times'):
        check_manifests([manifest, manifest])


def test_equal_names_of_other_kinds_or_namespaces_are_accepted():
    manifests = [build_job(), build_job(namespace="other"), build_workload("train")]
    assert len(check_manifests(manifests).jobs) == 3


def test_missing_local_queue_does_not_reveal_a_hidden_cluster_queue():
    def check_as_tenant(*cluster):
        return check_job(build_job(queue="private"), *cluster, is_visible="team".__eq__)

    assert check_as_tenant(build_cluster_queue("private")) == check_as_tenant()
    assert "is a ClusterQueue" in get_verdict_text(
        check_job(build_job(queue="private"), build_cluster_queue("private"))
    )

"""Verdicts on a MultiKueue manager whose workers cannot be read."""

import pytest

from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.diagnosis.render.kubectl import add_context, build_create_command, join_commands
from kueueui.records.multikueue import MULTIKUEUE_CONTROLLER
from tests.builders import (
    assert_verdict,
    build_cluster_queue,
    build_condition,
    build_config,
    build_installation,
    build_job,
    build_local_queue,
    build_node,
    build_object,
    build_pod_set,
    build_workload,
    get_verdict_text,
)
from tests.multikueue.builders import (
    build_assigned_job,
    build_managed_job,
    build_manager,
    build_manager_snapshot,
    build_offered_job,
    build_pending_job,
    build_reserved_job,
    build_worker_cluster,
    diagnose_on_manager,
    get_worker_states,
    list_located_codes,
)

MANAGER = build_manager("east")
LOST_MANAGER = build_manager(disconnected=["east"])
LOCAL_QUEUE = [build_cluster_queue("local"), build_local_queue("here", "local")]


@pytest.mark.parametrize(
    ("conditions", "job_status", "is_running"),
    [
        ([build_condition("PodsReady")], {"active": 2, "ready": 2}, True),
        ([build_condition("PodsReady", False)], {"active": 2, "ready": 1}, False),
        ([], {"active": 2, "ready": 2}, True),
        ([], {"active": 2, "ready": 0}, False),
        ([], {}, False),
    ],
)
def test_assigned_job_runs_only_when_its_pods_are_ready(conditions, job_status, is_running):
    verdict = diagnose_on_manager(*MANAGER, *build_assigned_job("east", *conditions, **job_status))
    if is_running:
        assert_verdict(verdict, "running", "", "no pods here")
    else:
        assert_verdict(verdict, "waiting", "unknown", "kubectl --context east -n team describe job train")
        assert verdict.who == "admin"
    assert verdict.cluster == "east"


def test_offered_job_has_an_unknown_cause_for_each_connected_worker():
    verdict = diagnose_on_manager(
        *build_manager("east", "west", disconnected=["south"]), *build_offered_job("east", "west")
    )
    assert list_located_codes(verdict) == [("unknown", "east"), ("unknown", "west")]
    assert get_worker_states(verdict) == {"east": "unknown", "west": "unknown", "south": "blocked"}
    assert "--context west -n team describe workloads.kueue.x-k8s.io job-train-1a2b3" in get_verdict_text(verdict)


def test_worker_is_parsed_from_the_check_message_before_cluster_name_existed():
    objects = build_reserved_job(check=("Pending", 'The workload got reservation on "east"'))
    assert diagnose_on_manager(*MANAGER, *objects).cluster == "east"


def test_other_pending_check_precedes_dispatch():
    job, workload = build_reserved_job()
    workload["status"]["admissionChecks"].append({"name": "budget", "state": "Pending"})
    assert_verdict(diagnose_on_manager(*MANAGER, job, workload), "waiting", "admission-check-pending", '"budget"')


def test_lost_worker_gives_the_last_confirmation_and_the_eviction_time():
    config = build_config(multiKueue={"workerLostTimeout": "10m"})
    verdict = diagnose_on_manager(*LOST_MANAGER, config, *build_assigned_job("east", build_condition("PodsReady")))
    times = "by 2027-01-15 07:58:00 UTC", "evicts the job by 2027-01-15 08:08:00 UTC"
    assert_verdict(verdict, "blocked", "worker-unreachable", "connection refused", "may still be running", *times)


def test_job_evicted_for_a_lost_worker_is_blocked_while_its_status_is_frozen():
    evicted = build_condition("Evicted", True, "AdmissionCheck", 'Evicted due to "dispatch" (Admitting remote lost)')
    manager = build_manager("west", disconnected=["east"])
    frozen = build_reserved_job(evicted, job=build_managed_job(status={"active": 1}))
    assert_verdict(diagnose_on_manager(*manager, *frozen), "blocked", "worker-unreachable", "keeps its quota")
    assert_verdict(diagnose_on_manager(*manager, *build_reserved_job(evicted)), "waiting", "requeue-backoff")


@pytest.mark.parametrize(
    ("error", "expected"),
    [(("ClientConnectionFailed", "refused"), [("worker-unreachable", "east")]), (None, [("requeue-backoff", None)])],
)
def test_eviction_for_a_lost_worker_does_not_name_one_that_was_down_before_the_job_started(error, expected):
    evicted = build_condition("Evicted", True, "AdmissionCheck", "Admitting remote lost", age=10)
    job = build_reserved_job(evicted, build_condition("Admitted"), job=build_managed_job(status={"active": 1}))
    manager = [*build_manager("north", disconnected=["west", "east"]), build_worker_cluster("east", error, age=30)]
    assert list_located_codes(diagnose_on_manager(*manager, *job)) == expected


def test_missing_secret_is_named():
    cluster = build_worker_cluster("east", ("BadKubeConfig", 'Secret "east-kubeconfig" not found'))
    verdict = diagnose_on_manager(*LOST_MANAGER, cluster, *build_pending_job())
    assert_verdict(verdict, "blocked", "worker-unreachable", 'Create the Secret "east-kubeconfig" in "kueue-system"')


def test_check_status_identifies_the_worker_when_multikueue_kinds_are_unread():
    objects = [item for item in LOST_MANAGER if not item["kind"].startswith("MultiKueue")]
    assert list_located_codes(diagnose_on_manager(*objects, *build_pending_job())) == [("worker-unreachable", "east")]
    connected = [item for item in MANAGER if not item["kind"].startswith("MultiKueue")]
    assert list_located_codes(diagnose_on_manager(*connected, *build_offered_job("east"))) == [("unknown", "east")]


def test_job_without_managed_by_is_blocked_in_a_multikueue_queue():
    objects = [*MANAGER, *build_pending_job(build_job())]
    assert_verdict(diagnose_on_manager(*objects), "blocked", "managed-by-mismatch", "submit it again")
    assert_verdict(diagnose_on_manager(*objects, build_installation("0.14.8")), "waiting", "awaiting-kueue")


def test_rejected_job_is_not_offered_reactivation():
    objects = build_reserved_job(job=build_job(), check=("Rejected", "The owner is not managed by Kueue"))
    verdict = diagnose_on_manager(*MANAGER, *objects)
    assert_verdict(verdict, "blocked", "managed-by-mismatch admission-check-rejected")
    assert not verdict.causes[1].remedies


def test_job_with_managed_by_never_runs_in_a_local_queue():
    job, workload = build_reserved_job(build_condition("Admitted"), job=build_managed_job(suspend=False))
    del workload["status"]["admissionChecks"]
    assert_verdict(
        diagnose_on_manager(job, workload), "blocked", "managed-by-mismatch", "hold quota there but never run"
    )


@pytest.mark.parametrize(
    ("kind", "api_version", "spec"),
    [
        ("JobSet", "jobset.x-k8s.io/v1alpha2", {"managedBy": MULTIKUEUE_CONTROLLER}),
        ("PyTorchJob", "kubeflow.org/v1", {"runPolicy": {"managedBy": MULTIKUEUE_CONTROLLER}}),
        ("MPIJob", "kubeflow.org/v2beta1", {"runPolicy": {"managedBy": MULTIKUEUE_CONTROLLER}}),
        ("TrainJob", "trainer.kubeflow.org/v1alpha1", {"managedBy": MULTIKUEUE_CONTROLLER}),
        ("AppWrapper", "workload.codeflare.dev/v1beta2", {"managedBy": MULTIKUEUE_CONTROLLER}),
        ("RayJob", "ray.io/v1", {"managedBy": MULTIKUEUE_CONTROLLER}),
        ("RayCluster", "ray.io/v1", {"managedBy": MULTIKUEUE_CONTROLLER}),
        ("RayService", "ray.io/v1", {"managedBy": MULTIKUEUE_CONTROLLER}),
    ],
)
def test_managed_by_is_read_for_each_adapter(kind, api_version, spec):
    def list_codes(job_spec):
        job = build_object(kind, "train", "team", version=api_version, spec=job_spec)
        return [cause.code for cause in diagnose_on_manager(*MANAGER, job, build_workload(owner=job)).causes]

    assert "managed-by-mismatch" not in list_codes(spec)
    assert "managed-by-mismatch" in list_codes({})


def test_kind_without_an_adapter_is_blocked():
    assert_verdict(diagnose_on_manager(*MANAGER, build_workload()), "blocked", "kind-not-dispatchable")
    job = build_object("SparkApplication", "train", "team", version="sparkoperator.k8s.io/v1beta2", spec={})
    objects = [*MANAGER, build_workload(owner=job)]
    assert_verdict(diagnose_on_manager(*objects), "blocked", "kind-not-dispatchable", "externalFrameworks")
    config = build_config(
        multiKueue={"externalFrameworks": [{"name": "SparkApplication.v1beta2.sparkoperator.k8s.io"}]}
    )
    assert_verdict(diagnose_on_manager(*objects, config), "waiting", "awaiting-kueue")


@pytest.mark.parametrize(
    ("managed_by", "relabel_queue", "resubmit_queue"), [("", "here", "batch"), (MULTIKUEUE_CONTROLLER, "batch", "here")]
)
def test_remedies_never_relabel_a_job_across_multikueue(managed_by, relabel_queue, resubmit_queue):
    job = build_managed_job(managed_by, queue="unrelated")
    [cause] = diagnose_on_manager(*MANAGER, *LOCAL_QUEUE, *build_pending_job(job)).causes
    actions = [remedy.action for remedy in cause.remedies if remedy.action and remedy.action.name == "change-queue"]
    assert [action.parameters["queue"] for action in actions] == [relabel_queue]
    assert any(f'submit it again in the queue "{resubmit_queue}"' in remedy.text for remedy in cause.remedies)


def test_manager_needs_no_pod_priority_class_or_resource_quota_room():
    job = build_managed_job(pod_set=build_pod_set(spec={"priorityClassName": "high"}))
    quota = build_object("ResourceQuota", "none", "team", spec={"hard": {"pods": "0"}})
    assert_verdict(diagnose_on_manager(*MANAGER, quota, *build_pending_job(job)), "waiting", "awaiting-kueue")
    assert "priority-class-missing" in [cause.code for cause in diagnose_on_manager(*MANAGER, job).causes]


def test_manager_quota_is_not_compared_with_its_nodes():
    def list_finding_codes(*objects):
        engine = diagnose_snapshot(build_manager_snapshot(build_node("small", cpu=1), *objects))
        return [finding.code for finding in engine.build_catalog().findings]

    assert list_finding_codes() == ["quota-above-nodes"]
    assert list_finding_codes(*MANAGER) == []
    assert list_finding_codes(*build_manager("east", disconnected=["west"])) == ["worker-unreachable"]


def test_context_is_added_to_each_invocation_but_not_inside_arguments():
    create = build_create_command("v1", "Namespace", "a", note="it's | kubectl x")
    command = add_context(join_commands([create, "kubectl get pods"]), "east")
    assert (
        command
        == f"{create.removesuffix(' create -f -')} --context east create -f - &&\nkubectl --context east get pods"
    )
    assert add_context("kubectl get pods", "--all") is None

"""`kueueui check`: exit statuses, the forms of `--from`, and the dry run against a real API server."""

import json

import pytest
import yaml

from kueueui.cli import check
from tests import builders
from tests.cluster.invalid_manifests import BUILT_IN_CASES, CUSTOM_RESOURCE_CASES, JOB, POD, InvalidCase
from tests.harness.cluster import build_rbac_rule, make_unique_name
from tests.harness.processes import wait_until

QUEUES = [builders.build_flavor("standard"), builders.build_cluster_queue(), builders.build_local_queue()]


@pytest.fixture
def write_yaml(tmp_path):
    def write_documents(name, *documents):
        (tmp_path / name).write_text(yaml.safe_dump_all(documents))
        return tmp_path / name

    return write_documents


@pytest.fixture
def run_check(run_cli, write_yaml):
    def run_command(manifests, *arguments, dump=QUEUES):
        source = ["--from", write_yaml("dump.yaml", *dump)] if dump else []
        return run_cli("check", "-f", write_yaml("job.yaml", *manifests), *source, *arguments)

    return run_command


def test_unknown_outlook_exits_with_3_unless_another_job_fails(run_check):
    unknown = builders.build_job(labels={builders.KUEUE_PREFIX + "priority-class": "unread"})
    result = run_check([unknown], "-o", "markdown")
    assert (result.status, result.out.splitlines()[0]) == (3, "### kueueui check is inconclusive")
    assert run_check([unknown, builders.build_job("large", builders.build_pod_set(cpu=9))]).status == 1


def test_internal_error_exits_with_2(run_check, monkeypatch):
    monkeypatch.setattr(check, "_check_against_snapshot", None)
    assert run_check([builders.build_job()]).status == 2


def test_invalid_queue_is_reported_and_job_still_gets_its_answer(run_check):
    manifests = [CUSTOM_RESOURCE_CASES["strategy"].build_manifest(), builders.build_job()]
    result = run_check(manifests, "-o", "json")
    (rejected,) = json.loads(result.out)["rejected"]
    assert (result.status, rejected["line"], result.jobs[0]["outlook"]) == (2, 8, "starts")
    assert "job.yaml, line 8" in run_check(manifests).out


def test_no_validate_accepts_unknown_field(run_check):
    manifests = [BUILT_IN_CASES["misspelled field"].build_manifest()]
    assert run_check(manifests, "-n", "team").status == 1
    result = run_check(manifests, "-n", "team", "--no-validate")
    assert (result.status, "Not checked: admission policies" in result.out) == (0, True)


def test_bare_configuration_is_read_from_dump_and_from_input(run_check):
    job = builders.build_job(pod_set=builders.build_pod_set(cpu=1, memory="1Gi"))
    resources = {"excludeResourcePrefixes": ["memory"]}
    configuration = {"apiVersion": "config.kueue.x-k8s.io/v1beta2", "kind": "Configuration", "resources": resources}
    assert run_check([job]).status == 1
    assert run_check([job], dump=[*QUEUES, configuration]).status == 0
    assert run_check([configuration, job], dump=[*QUEUES, builders.build_config()]).status == 0


def test_namespace_option_applies_to_from(run_check, run_cli, write_yaml):
    dump = [*QUEUES[:2], builders.build_local_queue(namespace=None)]
    job = builders.build_job(namespace=None)
    assert run_check([job], "-n", "vision", "-o", "json", dump=dump).jobs[0]["outlook"] == "starts"
    (verdict,) = run_cli("explain", "--from", write_yaml("all.yaml", *dump, job), "-n", "vision", "-o", "json").jobs
    assert (verdict["namespace"], verdict["cluster_queue"]) == ("vision", "pool")


@pytest.fixture
def namespace(cluster):
    return cluster.create_namespace()


@pytest.fixture
def run_dry_run(run_check, cluster, namespace):
    def run_command(*manifests, user="admin"):
        arguments = ("--kubeconfig", cluster.write_kubeconfig(user), "-n", namespace, "-o", "json")
        return json.loads(run_check(manifests, *arguments, dump=None).out)

    return run_command


UNQUEUED_JOB = JOB | {"metadata": {"name": "example"}}


def test_dry_run_reports_rule_that_only_api_server_knows(run_dry_run, cluster, namespace):
    invalid = InvalidCase(UNQUEUED_JOB, "spec.template.spec.dnsPolicy", "canary-do-not-store", "").build_manifest()
    generated = UNQUEUED_JOB | {"metadata": {"generateName": "sweep-"}}
    first, second = run_dry_run(invalid, generated)["jobs"]
    line_number = yaml.safe_dump(invalid).splitlines().index("      dnsPolicy: canary-do-not-store") + 1
    assert (first["outlook"], second["name"], second["outlook"]) == ("never", "sweep-1", "starts")
    assert f"line {line_number}: " in first["causes"][0]["message"]
    assert cluster.list_objects("batch/v1", "Job", namespace) == []


def test_dry_run_applies_admission_policy_of_namespace(run_check, cluster):
    namespace = cluster.create_namespace(**{"pod-security.kubernetes.io/enforce": "restricted"})
    arguments = ("--kubeconfig", cluster.write_kubeconfig(), "-n", namespace)
    wait_until(lambda: "violates PodSecurity" in run_check([POD], *arguments, dump=None).out)


def test_dry_run_diagnoses_returned_object(run_dry_run, cluster):
    handler = make_unique_name("sandbox")
    runtime_class = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": handler}}
    cluster.create(runtime_class | {"handler": "runsc", "scheduling": {"nodeSelector": {handler: "true"}}})
    node = cluster.create(builders.build_node(handler, cpu=8) | {"metadata": {"name": handler}})
    pod = POD | {"metadata": {"name": "example"}, "spec": POD["spec"] | {"runtimeClassName": handler}}
    try:
        result = run_dry_run(pod)
    finally:
        cluster.delete(node)
    assert "none matches its node selector" in str(result["jobs"][0]["notes"])
    assert "webhooks" not in str(result["not_checked"])


def test_dry_run_accepts_existing_name_and_unapplied_namespace(run_dry_run, cluster, namespace):
    cluster.create(UNQUEUED_JOB | {"metadata": {"name": "example", "namespace": namespace}})
    assert run_dry_run(UNQUEUED_JOB)["jobs"][0]["outlook"] == "starts"
    new_namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": make_unique_name("new")}}
    job = UNQUEUED_JOB | {"metadata": {"name": "example", "namespace": new_namespace["metadata"]["name"]}}
    result = run_dry_run(new_namespace, job)
    assert (result["jobs"][0]["outlook"], "not applied yet" in result["not_checked"][0]) == ("starts", True)
    assert not cluster.exists(new_namespace)
    assert run_dry_run(job)["jobs"][0]["outlook"] == "never"


def test_dry_run_rejects_version_that_cluster_does_not_serve(run_dry_run):
    flavor = builders.build_object("ResourceFlavor", "old", version="kueue.x-k8s.io/v1alpha9")
    assert "is not served" in run_dry_run(flavor, UNQUEUED_JOB)["rejected"][0]["message"]


def test_user_without_create_permission_gets_offline_validation(run_dry_run, cluster, namespace):
    user = cluster.create_user()
    cluster.grant_rules(user, build_rbac_rule("list", "workloads localqueues", "kueue.x-k8s.io"), namespace=namespace)
    assert "you may not create it" in run_dry_run(UNQUEUED_JOB, user=user)["not_checked"][0]
    (job,) = run_dry_run(BUILT_IN_CASES["no image"].build_manifest(), user=user)["jobs"]
    assert job["causes"][0]["code"] == "manifest-invalid"

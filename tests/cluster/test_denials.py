"""An admission denial that quotes an environment value does not disclose it."""

import pytest

from kueueui.cluster.client import Client
from kueueui.cluster.errors import ClusterError
from kueueui.cluster.schema.redaction import find_sensitive_values, redact_message
from tests.harness import ApiError, build_rbac_rule, run_kueueui, wait_until

SECRET = "canary-do-not-store"
ADMISSION_API_VERSION = "admissionregistration.k8s.io/v1"
DENIED_PATCH = {"metadata": {"labels": {"denied": "true"}}}


@pytest.fixture(scope="module")
def denial(cluster):
    """Return a Job, and the API server's message for DENIED_PATCH, in which a policy quotes the Job's environment."""
    namespace = cluster.create_namespace()
    container = {"name": "main", "image": "busybox", "env": [{"name": "KEY", "value": SECRET}]}
    metadata = {"name": "train", "namespace": namespace, "labels": {"kueue.x-k8s.io/queue-name": "main"}}
    spec = {"template": {"spec": {"restartPolicy": "Never", "containers": [container]}}}
    job = cluster.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})
    rule = {"apiGroups": ["batch"], "apiVersions": ["v1"], "resources": ["jobs"], "operations": ["UPDATE"]}
    selector = {"matchLabels": {"kubernetes.io/metadata.name": namespace}}
    expression = "'move ' + object.spec.template.spec.containers[0].env[0].value + ' to a Secret'"
    specs = {
        "ValidatingAdmissionPolicy": {
            "matchConstraints": {"resourceRules": [rule], "namespaceSelector": selector},
            "validations": [{"expression": "!('denied' in object.metadata.labels)", "messageExpression": expression}],
        },
        "ValidatingAdmissionPolicyBinding": {"policyName": namespace, "validationActions": ["Deny"]},
    }
    for kind, spec in specs.items():
        cluster.create(
            {"apiVersion": ADMISSION_API_VERSION, "kind": kind, "metadata": {"name": namespace}, "spec": spec}
        )

    def get_denial_message():
        try:
            cluster.patch(job, DENIED_PATCH, "?dryRun=All")
        except ApiError as error:
            return str(error)

    message = wait_until(get_denial_message)
    assert SECRET in message
    return job, message


@pytest.mark.parametrize(("verbs", "expected_reason"), [("patch get", "move … to a Secret"), ("patch", "…")])
def test_denied_write_omits_environment_value(cluster, denial, verbs, expected_reason):
    user, path = cluster.create_user(), cluster.get_object_path(denial[0])
    cluster.grant_rules(user, build_rbac_rule(verbs, "jobs", "batch"))
    client = Client(str(cluster.write_kubeconfig(user)))
    with pytest.raises(ClusterError) as raised:
        client.send_request("PATCH", path, body=DENIED_PATCH, content_type="application/merge-patch+json")
    assert str(raised.value).endswith(f"denied request: {expected_reason}")


def test_denial_in_an_event_reaches_neither_snapshot_nor_timeline(cluster, denial, serve, tmp_path):
    job, policy_message = denial
    namespace, kubeconfig = job["metadata"]["namespace"], cluster.write_kubeconfig()
    target = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        **{key: job["metadata"][key] for key in ("name", "namespace", "uid")},
    }
    webhook_message = f'Error creating: admission webhook "policy.example.org" denied the request: KEY={SECRET}'
    for name, message in {"policy": policy_message, "webhook": webhook_message}.items():
        event = {"type": "Warning", "reason": "FailedCreate", "message": message, "involvedObject": target}
        cluster.create(
            {"apiVersion": "v1", "kind": "Event", "metadata": {"name": name, "namespace": namespace}} | event
        )
    snapshot = run_kueueui("snapshot", "-n", namespace, "--kubeconfig", kubeconfig, home=tmp_path).stdout
    assert ("policy.example.org" in snapshot, SECRET in snapshot) == (True, False)
    dashboard = serve("--kubeconfig", kubeconfig, "-n", namespace, "--read-only")
    timeline = dashboard.get(f"/api/v1/jobs/{namespace}/job/train/timeline").text
    assert ("policy.example.org" in timeline, SECRET in timeline) == (True, False)


def test_reason_of_kueue_workload_webhook_is_kept():
    message = 'admission webhook "vworkload.kb.io" denied the request: spec.podSets: Too many: 9'
    assert redact_message(message) == message


def test_arguments_and_short_values_are_removed_from_a_known_object():
    container = {"command": ["sh", "-c", "login --key=abcd1234 and wait"], "env": [{"name": "PIN", "value": "42"}]}
    message = 'webhook "w" denied the request: PIN is 42 and the key abcd1234 should wait 420 s'
    assert redact_message(message, find_sensitive_values({"spec": {"containers": [container]}})) == (
        'webhook "w" denied the request: PIN is … and the key … should wait 420 s'
    )

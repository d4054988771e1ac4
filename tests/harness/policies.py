"""ValidatingAdmissionPolicies that apply to one namespace of a shared cluster."""

from contextlib import contextmanager

from tests.harness.cluster import ApiError, make_unique_name
from tests.harness.processes import wait_until

_API_VERSION = "admissionregistration.k8s.io/v1"


def build_policy(name: str, namespace: str, group: str, resource: str, denied: str, reason: str = "Invalid"):
    """Return a policy and its binding, which deny each write to `resource` for which the CEL `denied` is true."""
    operations = ["CREATE", "UPDATE"]
    # ConfigMaps are always denied, which shows when the API server has loaded the policy.
    rules = [
        {"apiGroups": [rule_group], "apiVersions": ["*"], "operations": operations, "resources": [rule_resource]}
        for rule_group, rule_resource in ((group, resource), ("", "configmaps"))
    ]
    expression = f'request.resource.resource != "configmaps" && !({denied})'
    selector = {"matchLabels": {"kubernetes.io/metadata.name": namespace}}
    specs = {
        "ValidatingAdmissionPolicy": {
            "matchConstraints": {"resourceRules": rules, "namespaceSelector": selector},
            "validations": [{"expression": expression, "message": "the test policy forbids it", "reason": reason}],
        },
        "ValidatingAdmissionPolicyBinding": {"policyName": name, "validationActions": ["Deny"]},
    }
    return [
        {"apiVersion": _API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}
        for kind, spec in specs.items()
    ]


@contextmanager
def enforce_policy(cluster, namespace: str, group: str, resource: str, denied: str, reason: str = "Invalid"):
    """Enforce the policy from `build_policy` until the block exits."""
    name = make_unique_name("policy")
    created = [cluster.create(item) for item in build_policy(name, namespace, group, resource, denied, reason)]

    def is_enforced():
        try:
            path = f"/api/v1/namespaces/{namespace}/configmaps?dryRun=All"
            cluster.request("POST", path, json={"metadata": {"name": name}})
        except ApiError as error:
            return name in str(error)
        return False

    try:
        wait_until(is_enforced)
        yield
    finally:
        for item in created:
            cluster.delete(item)

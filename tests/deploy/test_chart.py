import json
import subprocess
import tomllib

import pytest
import yaml

from kueueui.cluster import kinds
from tests.harness import ROOT, build_crd, find_program, make_unique_name
from tests.harness.cluster import read_shipped_roles

CHART = ROOT / "deploy/chart"
WIDGET = {"group": "example.org", "kind": "Widget", "suspend": "spec.paused", "podSets": [{"template": "spec.pod"}]}
PATCH_VERBS = ["patch", "impersonate-on:user-info:patch", "impersonate-on:serviceaccount:patch"]
DEFAULT_VALUES = {}
PRODUCTION_VALUES = {
    "publicUrl": "https://tools.example.org/kueueui",
    "ingress": {"enabled": True, "className": "nginx", "tlsSecret": "tools-tls"},
    "secret": "kueueui",
    "web": {"replicas": 2},
    "worker": {"replicas": 2},
    "jobKinds": [WIDGET],
    "env": {"KUEUEUI_RETENTION_DAYS": 7},
}


@pytest.fixture
def helm(tmp_path):
    def run_command(*arguments, values):
        command = [find_program("helm"), *arguments, CHART, "--values", "-"]
        return subprocess.run(command, input=json.dumps(values), env={"HOME": tmp_path}, capture_output=True, text=True)

    return run_command


@pytest.fixture
def render(helm):
    def run_command(values, namespace="tools"):
        rendered = helm("template", "kueueui", "--namespace", namespace, values=values)
        assert rendered.returncode == 0, rendered.stderr
        return list(filter(None, yaml.safe_load_all(rendered.stdout)))

    return run_command


def index_by_name(kind, objects):
    return {item["metadata"]["name"]: item for item in objects if item["kind"] == kind}


def list_permissions(*roles):
    rules = (rule for role in roles for rule in role["rules"])
    return {(v, g, r) for rule in rules for v in rule["verbs"] for g in rule["apiGroups"] for r in rule["resources"]}


@pytest.mark.parametrize("values", [DEFAULT_VALUES, PRODUCTION_VALUES], ids=["small", "large"])
def test_chart_passes_helm_lint_and_server_dry_run(helm, render, cluster, values):
    linted = helm("lint", "--strict", values=values)
    assert linted.returncode == 0, linted.stdout
    namespace = cluster.create_namespace(make_unique_name("tools"), **{"pod-security.kubernetes.io/warn": "restricted"})
    manifest = yaml.safe_dump_all(render(values | {"kueueNamespace": namespace}, namespace))
    applied = cluster.run_kubectl("apply", "--dry-run=server", "--validate=strict", "--filename=-", input=manifest)
    assert (applied.returncode, applied.stderr) == (0, "")
    assert "deployment.apps/kueueui-web created" in applied.stdout


@pytest.mark.parametrize(("disabled", "enabled"), [("events", "actions"), ("actions", "events")])
def test_disabling_a_feature_removes_its_role(render, disabled, enabled):
    objects = render({disabled: False})
    assert set(index_by_name("ClusterRole", objects)) == {"kueueui-read", f"kueueui-{enabled}"}
    assert set(index_by_name("ClusterRoleBinding", objects)) == {"kueueui-read", f"kueueui-{enabled}"}
    [container] = index_by_name("Deployment", objects)["kueueui-web"]["spec"]["template"]["spec"]["containers"]
    assert {"name": f"KUEUEUI_{disabled.upper()}", "value": "false"} in container["env"]
    assert {"name": f"KUEUEUI_{enabled.upper()}", "value": "true"} in container["env"]


def test_rendered_roles_add_custom_kinds_to_shipped_roles(render):
    roles = index_by_name("ClusterRole", render(PRODUCTION_VALUES))
    for name, verbs in {"read": ["get", "list", "watch"], "events": [], "actions": PATCH_VERBS}.items():
        added = {(verb, "example.org", "widgets") for verb in verbs}
        assert list_permissions(roles[f"kueueui-{name}"]) == list_permissions(read_shipped_roles(name)[0]) | added


def test_the_ingress_serves_the_public_url(render):
    [rule] = index_by_name("Ingress", render(PRODUCTION_VALUES))["kueueui"]["spec"]["rules"]
    assert (rule["host"], rule["http"]["paths"][0]["path"]) == ("tools.example.org", "/kueueui")


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [
        ({"worker": {"replicas": 1}}, "Workers need `secret`"),
        ({"web": {"replicas": 2}}, "cannot share SQLite"),
        ({"ingress": {"enabled": True}}, "needs publicUrl"),
    ],
)
def test_invalid_values_are_rejected(helm, values, expected_error):
    assert expected_error in helm("template", "kueueui", values=values).stderr


def test_monitoring_objects_are_installed_only_when_asked(render, cluster):
    monitoring_kinds = ("ServiceMonitor", "PrometheusRule")
    assert not {item["kind"] for item in render({})} & {*monitoring_kinds, "ConfigMap", "Secret"}
    namespace = cluster.create_namespace()
    values = {name: {"enabled": True} for name in ("serviceMonitor", "prometheusRule", "grafanaDashboard")}
    values["serviceMonitor"]["labels"] = {"release": "monitoring"}
    objects = render(values | {"kueueNamespace": namespace}, namespace)
    cluster.install_crds(*(build_crd("monitoring.coreos.com/v1", kind) for kind in monitoring_kinds))
    manifest = yaml.safe_dump_all(objects)
    applied = cluster.run_kubectl("apply", "--dry-run=server", "--validate=strict", "--filename=-", input=manifest)
    assert applied.returncode == 0, applied.stderr

    rules = index_by_name("PrometheusRule", objects)["kueueui"]
    assert rules["spec"] == yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text())
    assert "release" not in rules["metadata"]["labels"]
    config_map = index_by_name("ConfigMap", objects)["kueueui-grafana"]
    assert config_map["data"] == {"kueueui.json": (CHART / "monitoring/grafana.json").read_text()}
    assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"

    monitor, service = (index_by_name(kind, objects)["kueueui"] for kind in ("ServiceMonitor", "Service"))
    [endpoint] = monitor["spec"]["endpoints"]
    assert monitor["metadata"]["labels"]["release"] == "monitoring"
    assert monitor["spec"]["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert endpoint["port"] == service["spec"]["ports"][0]["name"]
    secret = index_by_name("Secret", objects)[endpoint["authorization"]["credentials"]["name"]]
    binding = index_by_name("ClusterRoleBinding", objects)["kueueui-metrics"]
    assert binding["subjects"][0]["name"] == secret["metadata"]["annotations"]["kubernetes.io/service-account.name"]
    role = index_by_name("ClusterRole", objects)[binding["roleRef"]["name"]]
    assert list_permissions(role) == {("list", kinds.KUEUE_GROUP, "workloads")}


def test_service_monitor_with_an_existing_token_adds_no_role(render):
    objects = render({"serviceMonitor": {"enabled": True, "tokenSecret": "scraper"}})
    [endpoint] = index_by_name("ServiceMonitor", objects)["kueueui"]["spec"]["endpoints"]
    assert endpoint["authorization"]["credentials"] == {"name": "scraper", "key": "token"}
    assert "kueueui-metrics" not in {item["metadata"]["name"] for item in objects}


def test_app_version_matches_project_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


def test_the_read_role_covers_the_mirrored_kinds_and_no_others():
    cluster_role, namespace_role = read_shipped_roles("read")
    by_name = [kinds.get_kind("ConfigMap"), kinds.get_kind("Lease")]
    watched = [kind for kind in kinds.get_all_kinds() if kind not in by_name]
    assert list_permissions(namespace_role) == {("get", kind.group, kind.plural) for kind in by_name}
    assert list_permissions(cluster_role) == {
        *((verb, kind.group, kind.plural) for verb in ("get", "list", "watch") for kind in watched),
        ("get", "visibility.kueue.x-k8s.io", "clusterqueues/pendingworkloads"),
        ("create", "authentication.k8s.io", "tokenreviews"),
        ("create", "authorization.k8s.io", "subjectaccessreviews"),
        ("list", "rbac.authorization.k8s.io", "rolebindings"),
    }


def test_actions_role_can_patch_job_kinds_but_not_parent_kinds():
    job_kinds = [kind for kind in kinds.get_all_kinds() if kind.is_job and not kind.is_parent]
    jobs = {(verb, kind.group, kind.plural) for kind in job_kinds for verb in PATCH_VERBS}
    config_groups = (kinds.KUEUE_GROUP, "scheduling.k8s.io", "authentication.k8s.io")
    assert {
        permission
        for permission in list_permissions(*read_shipped_roles("actions"))
        if permission[1] not in config_groups
    } == jobs


def test_actions_role_impersonates_only_for_requests_that_it_may_send_itself():
    permissions = list_permissions(*read_shipped_roles("actions"))
    own_permissions = permissions | {("create", "authentication.k8s.io", "selfsubjectreviews")}
    for verb, group, resource in permissions:
        assert verb not in ("impersonate", "*")
        assert not verb.startswith("impersonate-on:") or (verb.rpartition(":")[2], group, resource) in own_permissions

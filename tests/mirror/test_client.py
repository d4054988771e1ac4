"""The cluster client: kubeconfig handling, discovery, and error messages that contain no secrets."""

import json
import os

import pytest

from kueueui.cluster.client import Client
from kueueui.cluster.discovery import Discovery
from kueueui.cluster.errors import ClusterError
from kueueui.cluster.kinds import KUEUE_GROUP
from tests.harness.crds import get_kueue_api_version
from tests.mirror.traffic import Tenant


def write_kubeconfig(path, context="test", user=None):
    content = {
        "current-context": context,
        "clusters": [{"name": context, "cluster": {"server": f"https://{context}.invalid"}}],
        "users": [{"name": context, **(user or {"user": {"token": "secret-token"}})}],
        "contexts": [{"name": context, "context": {"cluster": context, "user": context}}],
    }
    path.write_text(json.dumps(content))
    return str(path)


def test_first_kubeconfig_sets_current_context_as_in_kubectl(tmp_path):
    paths = os.pathsep.join(write_kubeconfig(tmp_path / name, name) for name in ("first", "second"))
    assert (Client(paths).server, Client(paths, "second").server) == ("https://first.invalid", "https://second.invalid")
    with pytest.raises(ClusterError, match="its contexts: first, second"):
        Client(paths, "third")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [("users: [{token: secret-token\n", "not valid YAML"), ("secret-token", "not laid out"), ("", "empty")],
)
def test_malformed_kubeconfig_error_omits_file_content(tmp_path, text, expected_message):
    (tmp_path / "config").write_text(text)
    with pytest.raises(ClusterError, match=expected_message) as raised:
        Client(str(tmp_path / "config"))
    assert "secret-token" not in str(raised.value)


def test_missing_key_error_omits_kubeconfig_entry(tmp_path):
    with pytest.raises(ClusterError, match="Expected key user") as raised:
        Client(write_kubeconfig(tmp_path / "config", user={"usr": {"token": "secret-token"}}))
    assert "secret-token" not in str(raised.value)


def test_empty_and_missing_files_in_kubeconfig_list_are_skipped(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "comment").write_text("# no contexts yet\n")
    paths = [tmp_path / "empty", tmp_path / "missing", write_kubeconfig(tmp_path / "config"), tmp_path / "comment"]
    assert Client(os.pathsep.join(map(str, paths))).server == "https://test.invalid"


@pytest.mark.parametrize(("kind", "plural"), [("Workload", "workloads"), ("Cohort", "cohorts")])
def test_discovery_selects_newest_version_per_resource(any_cluster, kind, plural):
    discovery = Discovery(Client(str(any_cluster.write_kubeconfig())))
    assert discovery.find_resource(KUEUE_GROUP, plural).api_version == get_kueue_api_version(any_cluster.release, kind)
    assert discovery.find_resource(KUEUE_GROUP, "nonexistents") is None


def test_validation_error_omits_pod_template(cluster):
    job = Tenant(cluster).create_job("train")
    container = {"name": "main", "image": "other", "env": [{"name": "KEY", "value": "secret-value"}]}
    patch = {"spec": {"template": {"spec": {"containers": [container]}}}}
    with pytest.raises(ClusterError, match=r"spec\.template") as raised:
        Client(str(cluster.write_kubeconfig())).send_request(
            "PATCH", cluster.get_object_path(job), body=patch, content_type="application/merge-patch+json"
        )
    assert (raised.value.status, raised.value.reason) == (422, "Invalid")
    assert "secret-value" not in str(raised.value)

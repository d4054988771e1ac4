"""The kubeconfig's `as` fields, the --as options and per-request impersonation."""

import json
import subprocess

import pytest

from kueueui.cluster.client import Client
from kueueui.cluster.errors import ClusterError
from kueueui.cluster.users import ImpersonationOptions, User
from tests.cluster.kubeconfigs import fetch_user_info, write_kubeconfig
from tests.harness import build_rbac_rule, find_program, make_unique_name, run_kueueui

LDAP_GROUP = "cn=vision,ou=teams"
AS_FIELDS = {"as": "zoë", "as-uid": "7", "as-groups": [LDAP_GROUP, "b"], "as-user-extra": {"a.org/scope": ["x", "y"]}}


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        (AS_FIELDS, ImpersonationOptions()),
        (AS_FIELDS, ImpersonationOptions("other")),
        (AS_FIELDS, ImpersonationOptions("other", "8", ("c",))),
        ({}, ImpersonationOptions("other", groups=("c", "d"))),
    ],
)
def test_identity_equals_that_of_kubectl(cluster, tmp_path, fields, options):
    kubeconfig = write_kubeconfig(cluster, tmp_path, {"token": cluster.tokens["admin"], **fields})
    flags = [f"--as={options.username}", f"--as-uid={options.uid}", *(f"--as-group={name}" for name in options.groups)]
    command = [find_program("kubectl"), f"--kubeconfig={kubeconfig}", f"--cache-dir={tmp_path}", *flags]
    expected = json.loads(subprocess.check_output([*command, "auth", "whoami", "-o", "json"]))["status"]["userInfo"]
    assert expected["username"] != "admin"
    assert fetch_user_info(Client(kubeconfig, "", options)) == expected


def test_impersonate_applies_to_one_request(cluster):
    client, user = Client(str(cluster.write_kubeconfig())), User("zoë", "7", (LDAP_GROUP, "b"), {"a.org/scope": ["x"]})
    assert fetch_user_info(client, impersonate=user) == {
        "username": "zoë",
        "uid": "7",
        "groups": [LDAP_GROUP, "b", "system:authenticated"],
        "extra": {"a.org/scope": ["x"]},
    }
    assert fetch_user_info(client)["username"] == "admin"


@pytest.mark.parametrize(
    ("identity", "options", "username"),
    [
        ("outsider", ImpersonationOptions(), "other"),
        ("admin", ImpersonationOptions("limited"), "admin"),
        ("admin", ImpersonationOptions(), " admin"),
        ("admin", ImpersonationOptions(), "two\nlines"),
    ],
)
def test_forbidden_impersonation_raises_403(cluster, identity, options, username):
    with pytest.raises(ClusterError, match="cannot impersonate") as raised:
        fetch_user_info(Client(str(cluster.write_kubeconfig(identity)), "", options), impersonate=User(username))
    assert raised.value.status == 403


def test_as_option_limits_the_commands(cluster, tmp_path):
    environment = {"KUBECONFIG": cluster.write_kubeconfig()}
    result = run_kueueui("snapshot", "--as", "nobody", home=tmp_path, env=environment)
    assert (result.returncode, "Cannot read Jobs" in result.stderr) == (2, True)
    result = run_kueueui("explain", "--as-group", "team", home=tmp_path, env=environment)
    assert (result.returncode, "set --as" in result.stderr) == (2, True)


def test_serve_has_the_permissions_of_the_impersonated_group(cluster, serve):
    group = f"cn={make_unique_name('readers')},ou=teams"
    binding = cluster.grant_rules("team", build_rbac_rule("get list watch", "*", "kueue.x-k8s.io"))
    cluster.patch(binding, {"subjects": [{"kind": "Group", "name": group}]})
    dashboard = serve("--kubeconfig", cluster.write_kubeconfig(), "--read-only", "--as", "nobody", "--as-group", group)
    states = {item["kind"]: item["state"] for item in dashboard.get("/api/v1/status").json()["kinds"]}
    assert (states["Workload"] == "forbidden", states["Job"] == "forbidden") == (False, True)

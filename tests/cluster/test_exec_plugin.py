"""Exec credential plugins, run against an API server."""

import json
import os
import pty
import sys
import time
from datetime import UTC, datetime

import pytest
import time_machine

from kueueui.cluster.client import Client
from kueueui.cluster.errors import ClusterError
from tests.cluster.kubeconfigs import fetch_user_info, write_kubeconfig
from tests.harness import run_kueueui

API_VERSION = "client.authentication.k8s.io/v1"


def write_plugin(cluster, directory, script="", status=None, **exec_fields):
    """Write a plugin that logs its request, runs `script` and prints `status`. Return the kubeconfig that uses it."""
    status = {"token": cluster.tokens["admin"]} if status is None else status
    credential = json.dumps({"apiVersion": API_VERSION, "kind": "ExecCredential", "status": status})
    plugin = directory / "plugin"
    plugin.write_text(
        f'#!/bin/sh\necho "$KUBERNETES_EXEC_INFO" >> "$LOG"\n{script}\ncat <<\'END\'\n{credential}\nEND\n'
    )
    plugin.chmod(0o700)
    variables = [{"name": "LOG", "value": str(directory / "log")}]
    config = {"apiVersion": API_VERSION, "command": "./plugin", "env": variables, "interactiveMode": "IfAvailable"}
    return write_kubeconfig(cluster, directory, {"exec": config | exec_fields})


def read_plugin_requests(directory):
    return [json.loads(line)["spec"] for line in (directory / "log").read_text().splitlines()]


@pytest.mark.parametrize("ttl_seconds", [120, -120], ids=["expires soon", "clock skew"])
def test_plugin_runs_again_only_after_expiry(cluster, tmp_path, ttl_seconds):
    expiry = datetime.fromtimestamp(time.time() + ttl_seconds, UTC).isoformat()
    status = {"token": cluster.tokens["admin"], "expirationTimestamp": expiry}
    client = Client(write_plugin(cluster, tmp_path, status=status))
    for offset_seconds, expected_run_count in [(0, 1), (121, 2)]:
        with time_machine.travel(time.time() + offset_seconds):
            assert {fetch_user_info(client)["username"] for _ in range(3)} == {"admin"}
        assert len(read_plugin_requests(tmp_path)) == expected_run_count


def test_plugin_runs_again_when_its_token_is_rejected(cluster, tmp_path):
    client = Client(write_plugin(cluster, tmp_path, status={"token": "revoked"}))
    write_plugin(cluster, tmp_path)
    assert fetch_user_info(client)["username"] == "admin"


def test_plugin_receives_cluster_info(cluster, tmp_path):
    Client(write_plugin(cluster, tmp_path, provideClusterInfo=True))
    [request] = read_plugin_requests(tmp_path)
    assert (request["cluster"]["server"], "certificate-authority-data" in request["cluster"]) == (cluster.url, True)


def test_plugin_prompts_on_the_terminal_when_output_is_piped(cluster, tmp_path):
    kubeconfig = write_plugin(cluster, tmp_path, 'echo "Enter the code:" >&2; read code; [ "$code" = 1234 ] || exit 9')
    controller, terminal = pty.openpty()
    with os.fdopen(controller, "wb", buffering=0) as keyboard, os.fdopen(terminal, "rb") as stdin:
        keyboard.write(b"1234\n")
        result = run_kueueui("explain", "--kubeconfig", kubeconfig, "-o", "json", home=tmp_path, stdin=stdin)
    assert (result.returncode, result.stderr, json.loads(result.stdout)["jobs"]) == (0, "Enter the code:\n", [])
    assert read_plugin_requests(tmp_path) == [{"interactive": True}]


def test_plugin_does_not_consume_piped_input(cluster, tmp_path):
    kubeconfig = write_plugin(cluster, tmp_path, "cat > /dev/null")
    manifest = json.dumps(cluster.build_kueue_object("WorkloadPriorityClass", "unused", value=1))
    result = run_kueueui("check", "-f", "-", "--kubeconfig", kubeconfig, home=tmp_path, input=manifest)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"script": "exit 3"}, '"./plugin" failed with exit status 3'),
        ({"script": "echo secret-token; exit"}, "did not print a valid ExecCredential"),
        ({"status": {}}, "neither a token nor a client certificate"),
        ({"apiVersion": f"{API_VERSION}beta1"}, "returned apiVersion"),
        ({"command": "./absent", "installHint": "Install it\nwith brew."}, "cannot be run.*Install it with brew"),
        ({"interactiveMode": "Always"}, "not a terminal"),
    ],
)
def test_plugin_failure_names_its_cause(cluster, tmp_path, monkeypatch, options, expected_message):
    monkeypatch.setattr(sys.stdin, "isatty", lambda: False)
    with pytest.raises(ClusterError, match=expected_message) as raised:
        Client(write_plugin(cluster, tmp_path, **options))
    assert "secret-token" not in str(raised.value)


def test_plugin_error_output_reaches_the_user(cluster, tmp_path, capfd):
    with pytest.raises(ClusterError):
        Client(write_plugin(cluster, tmp_path, "echo log in first >&2; exit 1"))
    assert capfd.readouterr().err == "log in first\n"

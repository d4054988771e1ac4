"""The harness's guarantees, which other tests depend on."""

import os
import re
import signal
import subprocess
import sys

import pytest
import requests

from tests.harness import (
    NEW_RELEASE,
    OLD_RELEASE,
    ROOT,
    ApiError,
    build_rbac_rule,
    find_free_port,
    make_unique_name,
    wait_until,
)


def test_each_release_serves_its_own_versions(any_cluster):
    cohort = any_cluster.create(any_cluster.build_kueue_object("Cohort", make_unique_name("cohort"), spec={}))
    assert cohort["apiVersion"].endswith({NEW_RELEASE: "/v1beta2", OLD_RELEASE: "/v1alpha1"}[any_cluster.release])
    any_cluster.delete(cohort)
    with pytest.raises(ApiError):
        any_cluster.get(cohort)


def test_user_has_only_granted_permissions(cluster):
    user, own, other = cluster.create_user(), cluster.create_namespace(), cluster.create_namespace()
    cluster.grant_rules(user, build_rbac_rule("list", "pods"), namespace=own)
    responses = [
        cluster.create_session(user).get(cluster.url + cluster.get_collection_path("v1", "Pod", name))
        for name in (own, other)
    ]
    assert [response.status_code for response in responses] == [200, 403]


def test_servers_exit_when_test_process_is_killed(tmp_path):
    port = find_free_port()
    script = (
        "import pathlib, sys; from tests.harness import Process;"
        f"server = Process([sys.executable, '-m', 'http.server', '-b', '127.0.0.1', {port}],"
        f" pathlib.Path('{tmp_path}/log'), cwd='{tmp_path}'); input()"
    )

    def is_listening():
        try:
            return requests.get(f"http://127.0.0.1:{port}", timeout=5).ok
        except requests.ConnectionError:
            return False

    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdin=subprocess.PIPE) as run:
        wait_until(is_listening)
        run.send_signal(signal.SIGKILL)
    wait_until(lambda: not is_listening())


@pytest.mark.parametrize(("ci", "status"), [("", 0), ("true", 1)])
def test_missing_program_skips_test_except_in_ci(tmp_path, ci, status):
    (tmp_path / "test_it.py").write_text(
        "from tests.harness import find_program as f\ndef test_it(): f('no-such-program')"
    )
    command = [sys.executable, "-m", "pytest", "-rs", "-p", "tests.conftest", "-c", os.devnull, tmp_path]
    environment = os.environ | {
        "CI": ci,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "-p no:cacheprovider",
    }
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == status
    assert "no-such-program is not installed: `make tools`" in run.stdout
    if not ci:
        assert re.fullmatch(r"Skipped 1 tests in .*\. Install: no-such-program\.", run.stdout.splitlines()[-1])

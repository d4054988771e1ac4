import re
import subprocess
import sys

import pytest

from tests.harness import ROOT, Dashboard


@pytest.fixture(scope="module")
def scripts_directory(tmp_path_factory):
    """The scripts of a new virtual environment with only the wheel and its dependencies."""
    directory = tmp_path_factory.mktemp("wheel")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", directory, ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory / "venv"], check=True)
    install = ["install", "--no-compile", "--constraint", ROOT / "requirements.lock", *directory.glob("*.whl")]
    subprocess.run([*pip, "--python", directory / "venv/bin/python", *install], check=True)
    return directory / "venv/bin"


@pytest.fixture
def dashboard(scripts_directory, tmp_path):
    with Dashboard(home=tmp_path, scripts=scripts_directory, env={"PYTHONPATH": None}) as server:
        yield server.wait_until_ready()


def test_wheel_serves_sample_without_kubeconfig(dashboard):
    page = dashboard.get("/jobs/")
    assert page.status_code == 200
    assert "sample" in page.text.lower()
    assets = re.findall(r'(?:href|src)="(/static/[^"]+)"', page.text)
    assert {dashboard.get(asset, token=None).status_code for asset in assets} == {200}
    blocked = dashboard.get("/api/v1/jobs?state=blocked").json()["results"][0]
    assert dashboard.get(f"/jobs/{blocked['namespace']}/{blocked['kind'].lower()}/{blocked['name']}/").ok


def test_wheel_installs_kubectl_plugin(scripts_directory):
    result = subprocess.run([scripts_directory / "kubectl-why", "--help"], capture_output=True, text=True)
    assert result.stdout.startswith("usage: kubectl why")

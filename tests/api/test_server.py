"""Tests a running server against its OpenAPI document and the examples in docs/api.md."""

import json
import re
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import pytest
from playwright.sync_api import expect

from kueueui.verdicts.queries.filters import FILTERS
from tests.builders import build_job, build_pod_set
from tests.harness import OPERATOR_TOKEN, ROOT, build_product_environment
from tests.harness.dashboard import SCRIPTS_DIRECTORY
from tests.stored import RECORDINGS

API_DOCS = (ROOT / "docs" / "api.md").read_text()


@pytest.fixture(scope="module")
def dashboard(module_serve):
    return module_serve("--from", RECORDINGS / "defaults" / "cluster.json.gz", env={"DATABASE_URL": ""})


@pytest.fixture(scope="module")
def jobs(dashboard):
    return dashboard.get("/api/v1/jobs?page_size=1000").json()["results"]


@pytest.fixture
def run_command(dashboard, tmp_path):
    def run_command(*command, **variables):
        env = build_product_environment(
            tmp_path, {"KUEUEUI_URL": dashboard.url, "KUEUEUI_TOKEN": OPERATOR_TOKEN, **variables}
        )
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)

    return run_command


def read_docs_example(heading):
    return re.search(rf"^### {heading}\n.*?^```\w+\n(.*?)^```", API_DOCS, re.DOTALL | re.MULTILINE)[1]


def test_api_conforms_to_openapi_document(dashboard, jobs, run_command, tmp_path):
    waiting_job = next(job for job in jobs if job["position"] and job["state"] == "waiting")
    # Without the names of existing objects, these paths would almost always return 404.
    path_parameters = {
        "/jobs/": {
            "namespace": waiting_job["namespace"],
            "kind": waiting_job["kind"].lower(),
            "name": waiting_job["name"],
        },
        "/queues/": {"name": waiting_job["cluster_queue"]},
        "/local-queues/": {"namespace": waiting_job["namespace"], "name": waiting_job["local_queue"]},
    }
    sections = [
        f'[[operations]]\ninclude-path-regex = "^/api/v1{prefix}"\n'
        + "".join(f'parameters."path.{name}" = "{value}"\n' for name, value in values.items())
        for prefix, values in path_parameters.items()
    ]
    (tmp_path / "schemathesis.toml").write_text("\n".join(sections))
    result = run_command(
        *(SCRIPTS_DIRECTORY / "schemathesis", "run", f"{dashboard.url}/api/v1/openapi.json"),
        f"--header=Authorization: Bearer {OPERATOR_TOKEN}",
        *("--seed=1", "--max-examples=10", "--phases=fuzzing", "--generation-database=none", "--no-shrink"),
        # The schema cannot describe valid ages, cursors or manifests, and invalid tokens trigger login throttling.
        "--exclude-checks=positive_data_acceptance,ignored_auth",
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_curl_example_lists_and_exports_jobs(run_command, jobs, tmp_path):
    result = run_command("sh", "-ec", read_docs_example("curl"))
    assert [job["state"] for job in json.loads(result.stdout)["results"]] == ["blocked"] * 10
    assert len((tmp_path / "jobs.csv").read_text().splitlines()) == len(jobs) + 1


def test_python_example_prints_blocked_jobs(run_command, jobs):
    blocked = [f"{job['namespace']}/{job['name']}: {job['summary']}" for job in jobs if job["state"] == "blocked"]
    assert len(blocked) > 25
    assert run_command(sys.executable, "-c", read_docs_example("Python")).stdout.splitlines() == blocked


@pytest.mark.parametrize(("cpu", "status"), [("1m", 0), (10**6, 1)])
def test_ci_example_exit_status_reflects_outlook(run_command, jobs, tmp_path, cpu, status):
    running_job = next(job for job in jobs if job["state"] == "running" and job["local_queue"])
    (tmp_path / "job.yaml").write_text(
        json.dumps(build_job("new", build_pod_set(cpu=cpu), running_job["local_queue"], namespace=None))
    )
    result = run_command("sh", "-c", read_docs_example("CI"), NAMESPACE=running_job["namespace"])
    assert (result.returncode, result.stdout[:7]) == (status, "new: It")


def test_docs_and_reference_page_list_every_endpoint_and_filter(dashboard):
    page = dashboard.get("/api/v1/docs").text
    for path, methods in dashboard.get("/api/v1/openapi.json").json()["paths"].items():
        assert f"<code>{path}</code>" in page
        for method in methods if "/actions/" not in path else ():
            assert f"`{method.upper()} {path.removeprefix('/api/v1')}`" in API_DOCS
    assert all(f"`{name}`" in API_DOCS and f"?{name}<" in page for name in FILTERS)
    assert not re.search(r'(src|href)="(https?:)?//', page)


def test_responses_include_freshness_headers(dashboard):
    response = dashboard.get("/api/v1/status")
    status = response.json()
    assert (status["source"], status["synced"], response.headers["Kueueui-Data"]) == ("file", True, "current")
    assert response.headers["Kueueui-As-Of"][:19] == status["as_of"][:19]
    assert {"kind": "Workload", "state": "current"}.items() <= next(
        kind_status for kind_status in status["kinds"] if kind_status["kind"] == "Workload"
    ).items()


def test_check_page_works_in_browser(dashboard, page):
    page.goto(f"{dashboard.url}/check/?token={OPERATOR_TOKEN}")
    page.get_by_role("button", name="Try an example").click()
    expect(page.locator(".check-result")).to_contain_text("example Job in")
    manifest = page.locator("#manifest")
    manifest.fill("kind: Job\nname: a: b\nspec: {}")
    manifest.press("Control+Enter")
    expect(page.locator("#problem")).to_contain_text("Line 2:")
    page.wait_for_function("() => manifest.selectionStart === 10 && manifest.selectionEnd === 20")
    page.context.clear_cookies(name=re.compile("session"))  # as when the session expires
    page.get_by_role("button", name="Check", exact=True).click()
    expect(page.locator("#failed")).to_be_visible()


def test_loading_a_file_records_history_samples(dashboard, jobs):
    queue = next(job["cluster_queue"] for job in jobs if job["position"])
    pending = [job for job in jobs if job["cluster_queue"] == queue and job["causes"]]
    history = dashboard.get(f"/api/v1/queues/{queue}/history").json()
    assert sum(values[-1] for values in history["pending"].values()) == len(pending)


@pytest.mark.parametrize(
    ("headers", "expected_status", "expected_text"),
    [
        ({"Content-Length": 16 * 2**20 + 1}, 413, "limit for a manifest is 4 MiB"),
        ({"X-Padding": "x" * 256 * 2**10}, 431, "256 KiB"),
        ({"Content-Length": "many"}, 400, "Bad Request"),
    ],
)
def test_errors_of_the_http_server_are_json(dashboard, headers, expected_status, expected_text):
    with closing(HTTPConnection("127.0.0.1", dashboard.port, timeout=30)) as connection:
        connection.request("POST", "/api/v1/check", headers=headers)
        response = connection.getresponse()
        assert (response.status, response.headers["Content-Type"]) == (expected_status, "application/json")
        assert expected_text in json.load(response)["error"]["message"]


@pytest.mark.parametrize("excess_bytes", [0, 1])
def test_check_page_and_endpoint_have_the_stated_limit(dashboard, excess_bytes):
    manifest = "apiVersion: v1\nkind: Namespace\nmetadata: {name: example}\n" + "# comment\n" * 1000
    manifest = manifest.ljust(4 * 2**20 + excess_bytes, "#")
    # A browser submits each line break as CRLF.
    page = dashboard.post("/check/", files={"manifest": (None, manifest.replace("\n", "\r\n"))})
    response = dashboard.post("/api/v1/check", data=manifest)
    assert (page.status_code, response.status_code) == (200, 413 if excess_bytes else 200)
    assert ["limit of 4 MiB" in text for text in (page.text, response.text)] == [bool(excess_bytes)] * 2

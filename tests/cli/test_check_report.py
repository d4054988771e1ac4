"""The what-if output of `kueueui check`, and the CI example in its docs."""

import json
import re
import subprocess

import pytest
import yaml

from tests import builders
from tests.harness import ROOT
from tests.harness.dashboard import SCRIPTS_DIRECTORY
from tests.harness.environment import OPERATOR_TOKEN, build_product_environment

SPARE_QUEUE = builders.build_cluster_queue("spare")
CLUSTER = [
    builders.build_object("Namespace", "team"),
    builders.build_flavor("standard"),
    builders.build_cluster_queue(),
    builders.build_local_queue(),
    SPARE_QUEUE,
    builders.build_local_queue("spare", "spare"),
    builders.build_config(),
    builders.build_admitted_workload("train", cpu=6, conditions=[builders.build_condition("Admitted", age=1800)]),
]


@pytest.fixture
def write_objects(tmp_path):
    def write_file(name, *objects):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(objects))
        return tmp_path / name

    return write_file


@pytest.fixture
def run_check(run_cli, write_objects):
    source = ["--from", write_objects("cluster.json", *CLUSTER), "--at", builders.format_time_ago(0)]
    return lambda *arguments: run_cli("check", *arguments, *source)


def test_text_lists_stopped_jobs_and_lost_work(run_check, write_objects):
    result = run_check("-f", write_objects("queue.json", builders.build_cluster_queue(stopPolicy="HoldAndDrain")))
    title, _, row, *_ = result.out.splitlines()
    assert (result.status, title) == (1, "1 job would stop, losing up to 3 CPU-hours:")
    assert row.split() == ["team", "workload/train", "queue-stopped", "30", "min", "6", "CPU"]


def test_markdown_shows_quota_changes_and_passes(run_check, write_objects):
    queue = builders.build_cluster_queue("pool", builders.build_resource_group(standard={"cpu": 16}))
    result = run_check("-f", write_objects("queue.json", queue), "-o", "markdown")
    assert (result.status, result.out.splitlines()[0]) == (0, "### kueueui check passed")
    assert "| pool | standard | cpu | 8 CPU to 16 CPU | 8 CPU to 16 CPU | 8 CPU to 16 CPU |" in result.out


def test_markdown_escapes_text_from_manifests(run_check, write_objects):
    job = builders.build_job(labels={"a|b\n<img> [x](y) @admins": "invalid-key"})
    output = run_check("-f", write_objects("job.json", job), "-o", "markdown").out
    assert r"a\|b \<img\> \[x\](y) @" in output and "@admins" not in output


def test_delete_skips_objects_that_are_also_applied(run_check, write_objects):
    path = write_objects("spare.json", SPARE_QUEUE)
    deleted = json.loads(run_check("--delete", path, "-o", "json").out)
    assert [finding["code"] for finding in deleted["new_findings"]] == ["cluster-queue-missing"]
    assert run_check("--delete", path, "-f", path).status == 0


def test_check_requires_manifests(run_check, write_objects):
    assert (run_check().status, run_check("--delete", write_objects("job.json", builders.build_job())).status) == (2, 2)


def test_documented_ci_step_fails_for_a_removed_queue(serve, write_objects, tmp_path):
    (step,) = yaml.safe_load(re.search(r"```yaml\n(.*?)```", (ROOT / "docs/check.md").read_text(), re.S)[1])
    variables = {
        "KUEUEUI_URL": serve("--from", write_objects("cluster.json", *CLUSTER)).url,
        "KUEUEUI_TOKEN": OPERATOR_TOKEN,
        "GITHUB_BASE_REF": "main",
        "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md"),
        "RUNNER_TEMP": str(tmp_path),
    }
    environment = build_product_environment(tmp_path, variables)
    environment["PATH"] = f"{SCRIPTS_DIRECTORY}:{environment['PATH']}"

    def run_script(script):
        command = ["bash", "-eo", "pipefail", "-c", script]  # as `shell: bash` does
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True).returncode

    write_objects("queues/pool.json", builders.build_cluster_queue())
    spare_path = write_objects("queues/spare.json", SPARE_QUEUE)
    assert (
        run_script(
            "git init && git add queues && git -c user.name=test -c user.email=test@example.com commit -m base"
            " && git update-ref refs/remotes/origin/main HEAD"
        )
        == 0
    )
    assert run_script(step["run"]) == 0
    spare_path.unlink()
    assert run_script(step["run"]) == 1
    assert "| localqueue/spare | cluster-queue-missing |" in (tmp_path / "report.md").read_text()

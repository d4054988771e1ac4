"""`explain` and `check` with files as their source."""

import json
import os
import pty
import subprocess
import sys

import pytest
import yaml

from kueueui.cli.main import run_kubectl_why
from tests import builders
from tests.harness import get_recording_path, run_kueueui

DEFAULTS_RECORDING = get_recording_path("defaults")


@pytest.fixture
def write_snapshot(tmp_path):
    """A function that writes its arguments and a default queue configuration to a file, and returns the path."""

    def write_objects(*objects):
        path = tmp_path / "snapshot.json"
        default_objects = [
            builders.build_object("Namespace", "team"),
            builders.build_flavor("standard"),
            builders.build_cluster_queue(),
            builders.build_local_queue(),
            builders.build_config(),
        ]
        path.write_text(json.dumps([*default_objects, *objects]))
        return path

    return write_objects


def get_job_names(result):
    return [job["name"] for job in result.jobs]


def test_list_shows_only_stuck_jobs_without_all_option(run_cli):
    stuck = run_cli("explain", "--from", DEFAULTS_RECORDING, "-o", "json")
    all_jobs = run_cli("explain", "--from", DEFAULTS_RECORDING, "-o", "json", "--all")
    assert {job["state"] for job in stuck.jobs} == {"blocked", "waiting"}
    assert stuck.jobs == [job for job in all_jobs.jobs if job["state"] in ("blocked", "waiting")] != all_jobs.jobs
    assert json.loads(stuck.out)["as_of"] == "2027-01-02T12:54:28.517213Z"
    table = run_cli("explain", "--from", DEFAULTS_RECORDING, "-o", "wide").out.splitlines()
    assert table[0].split()[:3] == ["NAMESPACE", "NAME", "STATE"] and "OWNER" in table[0]
    assert [row.split()[2] for row in table[1:]] == [job["state"] for job in stuck.jobs]
    document = yaml.load(run_cli("explain", "--from", DEFAULTS_RECORDING, "-o", "yaml").out, yaml.CSafeLoader)
    assert len(document["jobs"]) == len(stuck.jobs)


@pytest.mark.parametrize(
    "job_arguments",
    [["train"], ["job/train"], ["jobs.batch", "train"], ["wl/train-workload"], ["pod/train-x"], ["cronjob/nightly"]],
)
def test_job_is_selected_by_own_workload_pod_or_parent_name(run_cli, write_snapshot, job_arguments):
    cron_job = builders.build_object("CronJob", "nightly", "team")
    job = builders.build_job(owner=cron_job)
    path = write_snapshot(
        cron_job,
        job,
        builders.build_job("other"),
        builders.build_workload("train-workload", owner=job),
        builders.build_pod("train-x", job),
    )
    result = run_cli(*job_arguments, "--from", path, "-n", "team", "-o", "json", entry_point=run_kubectl_why)
    assert get_job_names(result) == ["train"]


def test_deployment_name_selects_its_pods(run_cli):
    result = run_cli("explain", "--all", "--from", DEFAULTS_RECORDING, "-o", "json")
    pod = next(job for job in result.jobs if job["kind"] == "Pod" and job["name"].count("-") > 1)
    deployment = pod["name"].rsplit("-", 2)[0]
    result = run_cli("explain", f"deploy/{deployment}", "--from", DEFAULTS_RECORDING, "-o", "json")
    assert pod["name"] in get_job_names(result)


@pytest.mark.parametrize(
    ("selector", "expected"),
    [("app=a", "a"), ("app!=a", "b c"), ("app in (a, c),!x", "a"), ("x", "c"), ("app notin (a,b), x==1", "c")],
)
def test_label_selector_filters_jobs(run_cli, write_snapshot, selector, expected):
    path = write_snapshot(builders.build_job("a"), builders.build_job("b"), builders.build_job("c", labels={"x": "1"}))
    assert get_job_names(run_cli("explain", "--from", path, "-l", selector, "-o", "json")) == expected.split()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["trian"], 1, 'no job named "trian" in any namespace. Did you mean "train"?'),
        (["train", "-n", "other"], 1, 'in the namespace "other"'),
        (["plain"], 1, "names no queue"),
        (["pod/x"], 2, "Cannot tell"),
        (["secret/x"], 2, "not a kind of job"),
        (["a,b=c"], 2, "not a name"),
        (["-l", "a=b=c"], 2, "not a label selector requirement"),
        (["--watch"], 2, "a file does not change"),
        (["--context", "x"], 2, "cannot be combined with"),
        (["--from", "absent.json"], 2, "absent.json: No such file"),
    ],
)
def test_invalid_query_prints_one_line_error(run_cli, write_snapshot, arguments, status, message):
    path = write_snapshot(builders.build_job(), builders.build_job("plain", queue=None, suspend=False))
    result = run_cli("explain", "--from", path, *arguments)
    assert (result.status, result.out, result.err.count("\n")) == (status, "", 1)
    assert message in result.err


def test_piped_output_is_unwrapped_and_has_no_control_characters(run_cli, write_snapshot):
    job = builders.build_job(labels={builders.KUEUE_PREFIX + "priority-class": "low"})
    condition = builders.build_condition("QuotaReserved", False, "Pending", "\x1b]0;owned\x07")
    path = write_snapshot(
        job,
        builders.build_object("WorkloadPriorityClass", "high"),
        builders.build_workload("w", status={"conditions": [condition]}),
    )
    result = run_cli("explain", "train", "--from", path)
    verdict = run_cli("explain", "train", "--from", path, "-o", "json").jobs[0]
    assert verdict["summary"] in result.out
    assert verdict["causes"][0]["remedies"][0]["command"] in result.out
    workload_output = run_cli("explain", "w", "--from", path).out
    assert "owned" in workload_output
    assert "\x1b" not in result.out + workload_output


def test_waiting_job_shows_start_estimate_and_alternative(run_cli, write_snapshot):
    def build_admitted_job(name, gpu_count, age, *extra_conditions):
        conditions = [
            *(builders.build_condition(type_, age=age) for type_ in ("QuotaReserved", "Admitted", "PodsReady")),
            *extra_conditions,
        ]
        owner = builders.build_job(name, suspend=False, status={"active": 1, "ready": 1})
        workload = builders.build_admitted_workload(name, meta={"owner": owner}, gpu=gpu_count)
        workload["status"]["conditions"] = conditions
        return owner, workload

    finished_jobs = [
        build_admitted_job(
            f"finished-{index}", 3, 4000 + index, builders.build_condition("Finished", True, "Succeeded", age=400)
        )
        for index in range(12)
    ]
    queue = builders.build_cluster_queue("pool", builders.build_resource_group(standard={"gpu": 4}))
    jobs = [item for pair in (*finished_jobs, build_admitted_job("running", 3, 60)) for item in pair]
    path = write_snapshot(queue, *jobs, builders.build_workload("train", builders.build_pod_set(gpu=2)))
    result = run_cli("explain", "train", "--from", path, "--at", builders.format_time_ago(0))
    assert "Start:      Likely in" in result.out
    assert "With 1 GPU instead of 2, a start is likely" in result.out


def test_holders_are_listed_one_per_line_and_the_rest_are_counted(run_cli, write_snapshot):
    holders = (builders.build_admitted_workload(f"holder-{index}", cpu=1) for index in range(8))
    lines = run_cli("explain", "train", "--from", write_snapshot(*holders, builders.build_workload())).out.splitlines()
    assert lines[1] == "Waiting for 1 more CPU. Position 1."
    assert sum(line.startswith("     workload/holder-") for line in lines) == 5
    assert "     and 3 more; -o yaml lists them" in lines


def test_terminal_output_is_coloured(tmp_path, write_snapshot):
    master_fd, slave_fd = pty.openpty()
    path = write_snapshot(builders.build_job(queue="absent"))
    run_kueueui("explain", "--from", path, home=tmp_path, env={"TERM": "xterm"}, capture_output=False, stdout=slave_fd)
    assert "\x1b[1;31mblocked" in os.read(master_fd, 10_000).decode()
    os.close(master_fd)
    os.close(slave_fd)


@pytest.mark.parametrize(
    ("arguments", "forbidden_module"),
    [
        (["--help"], "msgspec"),
        (["explain", "--help"], "msgspec"),
        (["check", "--help"], "msgspec"),
        (["explain", "--from", str(DEFAULTS_RECORDING)], "kubernetes"),
    ],
)
def test_command_does_not_import_unneeded_packages(arguments, forbidden_module):
    code = f"from kueueui.cli.main import main; main({arguments})"
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", code], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"django", "kubernetes", forbidden_module}


def test_check_exit_status_reflects_result(run_cli, write_snapshot, tmp_path):
    manifest = tmp_path / "job.yaml"

    def check_manifests(*documents, extra_arguments=()):
        manifest.write_text(yaml.safe_dump_all(documents))
        return run_cli(
            "check",
            "-f",
            manifest,
            "--from",
            write_snapshot(builders.build_workload("waits", builders.build_pod_set(cpu=2))),
            *extra_arguments,
        )

    admissible = check_manifests(
        builders.build_job(namespace=None), {"apiVersion": "v1", "kind": "Secret"}, extra_arguments=["-n", "team"]
    )
    assert (admissible.status, admissible.out.splitlines()[0]) == (0, "job/train in team: starts")
    assert "v1 Secret" in admissible.err
    assert check_manifests(builders.build_job(pod_set=builders.build_pod_set(cpu=8))).status == 0
    infeasible = check_manifests(
        builders.build_job(pod_set=builders.build_pod_set(cpu=9)), extra_arguments=["--format", "json"]
    )
    assert (infeasible.status, infeasible.jobs[0]["causes"][0]["code"]) == (1, "exceeds-max-quota")
    queue_change = check_manifests(builders.build_cluster_queue(stopPolicy="Hold"))
    assert (queue_change.status, queue_change.out.splitlines()[-3].split()[-2:]) == (
        1,
        ["blocked", "(cluster-queue-stopped)"],
    )
    malformed = check_manifests(builders.build_job(pod_set=builders.build_pod_set(cpu="lots")))
    assert (malformed.status, malformed.out) == (2, "")
    assert "job.yaml, line 24: Job train" in malformed.err

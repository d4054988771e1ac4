"""`explain`, `check` and `serve --from` on recordings of a real manager and its workers."""

import json

import pytest
import yaml

from kueueui.cli.main import main
from tests.builders import build_job, build_pod_set
from tests.harness import get_recording_path

MANAGER = get_recording_path("multikueue", "manager.json.gz")
WORKER = get_recording_path("multikueue", "worker.json.gz")
EXPECTED = yaml.safe_load(get_recording_path("multikueue", "expected.yaml").read_text())
WORKER_OPTION = "--worker", f"ap-east={WORKER}"


@pytest.fixture
def run_json(capsys):
    def run_command(*arguments, status=0):
        assert main([*map(str, arguments), "--format", "json"]) == status
        return {job["name"]: job for job in json.loads(capsys.readouterr().out)["jobs"]}

    return run_command


def test_each_job_has_its_true_cause_with_the_worker(run_json):
    jobs = run_json("explain", "--all", "--from", MANAGER, *WORKER_OPTION)
    assert {
        name: (job["state"], [(cause["code"], cause["cluster"]) for cause in job["causes"]])
        for name, job in jobs.items()
    } == {
        job["name"]: (job["state"], [(job["cause"], job["cluster"])] if job["cause"] else [])
        for job in EXPECTED["jobs"]
    }
    workers = [(worker["cluster"], worker["state"], worker["position"]) for worker in jobs["index-xgboost"]["workers"]]
    assert workers == [("ap-south", "blocked", None), ("ap-east", "waiting", 1)]
    assert "local-distill" not in json.dumps(jobs)


def test_manager_alone_claims_only_what_it_can_see(run_json):
    jobs = run_json("explain", "--all", "--from", MANAGER)
    for expected in EXPECTED["jobs"]:
        codes = [cause["code"] for cause in jobs[expected["name"]]["causes"]]
        assert codes == {None: [], "worker-unreachable": ["worker-unreachable"]}.get(expected["cause"], ["unknown"])


def test_copy_is_found_on_the_worker_before_its_job_exists(run_json):
    assert run_json("explain", "job/embed-bert", "--from", WORKER)["embed-bert"]["position"] == 1


@pytest.mark.parametrize(
    ("namespace", "outlook"), [("weather-dev", "never"), ("vision-infra", "waits"), ("weather-prod", "starts")]
)
def test_check_uses_the_worker(run_json, tmp_path, namespace, outlook):
    manifest = tmp_path / "job.json"
    manifest.write_text(
        json.dumps(build_job(pod_set=build_pod_set(spec={"restartPolicy": "Never"}), namespace=namespace))
    )
    jobs = run_json("check", "-f", manifest, "--from", MANAGER, *WORKER_OPTION, status=int(outlook == "never"))
    assert jobs["train"]["outlook"] == outlook


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["--from", MANAGER, "--from", WORKER], "objects of two clusters"),
        (["--from", WORKER, "--from", MANAGER], "objects of two clusters"),
        (["--from", MANAGER.parent], "objects of two clusters"),
        (["--from", MANAGER, "--worker", f"ap-west={WORKER}"], "no such MultiKueueCluster"),
        (["--from", MANAGER, "--worker", f"ap-east={MANAGER}"], "is the manager"),
        (["--from", MANAGER, "--worker", WORKER], "expected NAME=PATH"),
        (["--from", MANAGER, "--worker", "ap-east=-"], "standard input"),
        (["--from", MANAGER, *WORKER_OPTION, *WORKER_OPTION], "given twice"),
    ],
)
def test_invalid_sources_are_refused(capsys, arguments, error):
    assert main(["explain", *map(str, arguments)]) == 2
    assert error in capsys.readouterr().err


STAGES = ["troubles", "fixed", "dead-kueue", "second-round", "outage"]


def explain_stage(capsys, stage, reads_workers):
    """Return the actual and the expected state and causes of the job "train", by namespace."""
    directory = get_recording_path("multikueue-incremental", stage)
    paths = directory.glob("*st.json.gz") if reads_workers else ()
    workers = [f"--worker={path.name.partition('.')[0]}={path}" for path in paths]
    assert main(["explain", "--all", "-o", "json", "--from", str(directory / "manager.json.gz"), *workers]) == 0
    expected = yaml.safe_load((directory / "expected.yaml").read_text())
    actual = {
        job["namespace"]: [job["state"], [[cause["code"], cause["cluster"]] for cause in job["causes"]]]
        for job in json.loads(capsys.readouterr().out)["jobs"]
        if job["name"] == "train" and job["namespace"] in expected
    }
    return actual, expected


@pytest.mark.parametrize("stage", STAGES)
def test_incremental_dispatcher_with_two_workers(capsys, stage):
    actual, expected = explain_stage(capsys, stage, reads_workers=True)
    assert actual == expected


@pytest.mark.parametrize("stage", STAGES)
def test_incremental_dispatcher_with_the_manager_alone(capsys, stage):
    actual, expected = explain_stage(capsys, stage, reads_workers=False)
    for namespace, (state, causes) in expected.items():
        if any(cluster and code != "worker-unreachable" for code, cluster in causes):
            assert (actual[namespace][0], {code for code, _ in actual[namespace][1]}) == ("waiting", {"unknown"})
        else:
            assert actual[namespace] == [state, causes], namespace

"""`kubectl why --wait`, against an API server. Each sleep between two reads runs the test's next step instead."""

from types import SimpleNamespace

import pytest

from kueueui.cli import wait
from kueueui.cli.main import run_kubectl_why
from tests.mirror.traffic import Tenant, build_true_conditions


@pytest.fixture
def tenant(cluster):
    return Tenant(cluster)


@pytest.fixture
def run_wait(run_cli, tenant, monkeypatch):
    def run_command(*arguments, steps=()):
        remaining_steps, clock = list(steps), [0.0]

        def run_next_step(seconds):
            clock[0] += seconds
            remaining_steps.pop(0)()

        monkeypatch.setattr(wait, "time", SimpleNamespace(sleep=run_next_step, monotonic=lambda: clock[0]))
        options = ["-n", tenant.name, "--kubeconfig", tenant.cluster.write_kubeconfig(), "--wait"]
        result = run_cli(*arguments, *options, entry_point=run_kubectl_why)
        assert not remaining_steps
        return result

    return run_command


def do_nothing():
    pass


def create_workload(tenant, name):
    job = {"apiVersion": "example.org/v1", "kind": "Run", "metadata": {"name": name, "uid": f"{tenant.name}-{name}"}}
    return tenant.cluster.patch(tenant.create_workload(job), {"metadata": {"ownerReferences": None}})


def start_workload(tenant, workload, *conditions):
    tenant.admit_workload(workload)
    conditions = build_true_conditions("QuotaReserved", "Admitted", "PodsReady") + list(conditions)
    tenant.cluster.set_status(workload, {"conditions": conditions})


def test_wait_returns_when_every_selected_job_runs(run_wait, tenant):
    first, second = create_workload(tenant, "first"), create_workload(tenant, "second")
    result = run_wait(
        "-o", "json", steps=[lambda: start_workload(tenant, first), lambda: start_workload(tenant, second)]
    )
    assert (result.status, [job["state"] for job in result.jobs]) == (0, ["running", "running"])


def test_wait_fails_once_a_job_stays_blocked(run_wait, tenant):
    result = run_wait("job/train", steps=[lambda: tenant.create_job("train", "absent"), do_nothing])
    assert (result.status, "workload-priority-class-missing" in result.out) == (3, True)


def test_wait_fails_at_once_for_a_failed_job(run_wait, tenant):
    [finished] = build_true_conditions("Finished")
    start_workload(tenant, create_workload(tenant, "train"), finished | {"reason": "Failed"})
    assert run_wait("workload/job-train").status == 3


def test_wait_ends_at_the_timeout_or_when_the_job_is_deleted(run_wait, tenant):
    job = tenant.create_job("train")
    result = run_wait("job/train", "--timeout", "3s", steps=[do_nothing] * 2)
    assert (result.status, "waiting" in result.out.lower()) == (4, True)
    assert run_wait("job/train", steps=[lambda: tenant.cluster.delete(job), do_nothing]).status == 1


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [(["--wait", "--from", "dump.json"], "--wait needs a cluster"), (["--timeout", "5s"], "requires --wait")],
)
def test_invalid_wait_options_are_rejected(run_cli, arguments, expected_error):
    result = run_cli("explain", *arguments)
    assert (result.status, expected_error in result.err) == (2, True)

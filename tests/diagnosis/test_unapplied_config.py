"""Kueue reads its ConfigMap only at startup, so an edit after the leader's start is not in force."""

import json

import pytest

from kueueui.cluster import kinds
from kueueui.cluster.files import read_snapshot
from kueueui.cluster.installation import DEPLOYMENT_LABELS
from kueueui.cluster.normalize import encode_allowlisted
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.records.snapshot import Changes, Snapshot
from kueueui.simulation.check.runner import run_check, run_sandbox_check
from kueueui.verdicts.sandbox import SandboxRequest, build_sandbox
from tests.builders import (
    NOW,
    assert_verdict,
    build_config,
    build_engine,
    build_job,
    build_object,
    build_pod,
    build_pod_set,
    build_records,
    diagnose_objects,
    format_time_ago,
)
from tests.diagnosis.edited_config import CONFIGURATION_FIELDS, build_edited_config, build_lease
from tests.diagnosis.pending_jobs import build_refused_workload
from tests.estimates.builders import (
    build_finished_workloads,
    build_gpu_queue,
    build_pending_workload,
    build_running_workload,
    estimate_objects,
)
from tests.stored import store_snapshot

NOT_RESTARTED = "Kueue has not restarted since"
TEAMS_ONLY = {"managedJobsNamespaceSelector": {"matchLabels": {"kueue": "on"}}}


def test_job_without_workload_waits_for_the_restart():
    verdict = diagnose_objects(build_edited_config(), build_lease(), build_job(age=600))
    assert_verdict(verdict, "waiting", "unknown", NOT_RESTARTED, "kubectl -n kueue-system rollout restart deployment")


def test_cause_from_an_edited_setting_is_unknown_until_the_restart():
    engine = build_engine(build_edited_config(**TEAMS_ONLY), build_lease(), build_job())
    assert_verdict(next(engine.iter_verdicts()), "waiting", "unknown", "With the new ones, Kueue ignores jobs in")
    engine.apply_changes(Changes(NOW, changed=build_records(build_lease(acquired_age=5), base=False)))
    assert_verdict(next(engine.iter_verdicts()), "blocked", "namespace-not-managed")


@pytest.mark.parametrize(
    ("entries", "lease", "expected_codes"),
    [
        ([(300, {"f:metadata": {"f:labels": {}}}), (7200, CONFIGURATION_FIELDS)], build_lease(), ""),
        ([(300, CONFIGURATION_FIELDS), (7200, CONFIGURATION_FIELDS)], build_lease(), ""),
        ([], build_lease(acquired_age=300), ""),
        ([], build_lease(renewed_age=900), "kueue-not-running"),
    ],
    ids=["label edit", "second manager", "same second", "stopped controller"],
)
def test_settings_apply_without_evidence_of_an_older_controller(entries, lease, expected_codes):
    verdict = diagnose_objects(build_edited_config(*entries, **TEAMS_ONLY), lease, build_job())
    assert_verdict(verdict, "blocked", f"{expected_codes} namespace-not-managed")
    assert not verdict.notes


def build_replica(suffix, started_age):
    container = {"name": "manager", "state": {"running": {"startedAt": format_time_ago(started_age)}}}
    status = {"phase": "Running", "containerStatuses": [container]}
    name = f"kueue-controller-manager-{suffix}"
    return build_pod(name, None, {"nodeName": "a"}, status, "kueue-system", labels=DEPLOYMENT_LABELS)


def read_engine(tmp_path, *objects):
    """Diagnose a file with `objects`, of which a later one is a new version of an earlier one with its name."""
    deployment = build_object("Deployment", "kueue-controller-manager", "kueue-system", labels=DEPLOYMENT_LABELS)
    path = tmp_path / "cluster.json"
    path.write_text(json.dumps([*objects, deployment]))
    return diagnose_snapshot(read_snapshot([path]))


@pytest.mark.parametrize(
    ("replica_ages", "elects_leader", "expected_edit_time"),
    [((3600, 100), True, NOW - 300), ((100, 3600), True, None), ((3600,), False, NOW - 300), ((100,), False, None)],
    ids=["older standby leads", "restarted replica leads", "no election", "no election, restarted"],
)
def test_start_of_the_active_replica_decides(tmp_path, replica_ages, elects_leader, expected_edit_time):
    config = build_edited_config(leaderElection={"leaderElect": elects_leader})
    engine = read_engine(
        tmp_path, config, build_lease(acquired_age=5), *map(build_replica, "ab", replica_ages, strict=False)
    )
    assert engine.store.unapplied_config_edited_at == expected_edit_time


def test_replica_without_a_lease_is_not_active(tmp_path):
    engine = read_engine(tmp_path, build_edited_config(), build_replica("a", 3600))
    assert engine.store.unapplied_config_edited_at is None


@pytest.mark.parametrize(("settings", "expected_edit_time"), [({}, None), (TEAMS_ONLY, NOW - 300)])
def test_edit_that_changes_no_setting_needs_no_restart(tmp_path, settings, expected_edit_time):
    versions = build_edited_config((7200, CONFIGURATION_FIELDS)), build_edited_config(**settings)
    assert read_engine(tmp_path, *versions, build_lease()).store.unapplied_config_edited_at == expected_edit_time


def test_preemptions_and_estimates_wait_for_the_restart():
    objects = [
        build_gpu_queue(8, preemption={"withinClusterQueue": "LowerPriority"}),
        *build_finished_workloads("past", [600] * 10),
        build_running_workload("holder", 60),
        build_pending_workload("train", priority=10),
        build_edited_config(),
    ]
    verdict = estimate_objects(*objects, build_lease())["train"]
    assert (verdict.preempts, verdict.start_estimate) == ((), None)
    assert NOT_RESTARTED in verdict.estimate_basis
    assert "preempt" not in verdict.causes[0].message
    verdict = estimate_objects(*objects, build_lease(acquired_age=5))["train"]
    assert ([job.name for job in verdict.preempts], bool(verdict.start_estimate)) == (["holder"], True)


def test_requests_that_kueue_reports_outrank_an_edited_exclusion():
    workload = build_refused_workload("resource nvidia.com/gpu unavailable in ClusterQueue", age=5, cpu=1, gpu=1)
    workload["status"]["resourceRequests"] = [{"name": "main", "resources": {"cpu": "1", "nvidia.com/gpu": "1"}}]
    config = build_edited_config(resources={"excludeResourcePrefixes": ["nvidia.com"]})
    verdict = diagnose_objects(config, build_lease(), workload)
    assert_verdict(verdict, "blocked", "resource-not-covered", NOT_RESTARTED)
    assert_verdict(diagnose_objects(config, build_lease(acquired_age=5), workload), "waiting", "awaiting-kueue")


def test_snapshot_keeps_the_edit_time():
    config = build_edited_config()
    encoded = encode_allowlisted(kinds.get_kind("ConfigMap"), json.dumps(config).encode(), "v1")
    [record] = build_records(json.loads(encoded), base=False)
    assert record.edited_at == NOW - 300


@pytest.mark.parametrize(
    ("settings", "manifests", "expected_outlook"),
    [
        ({}, [build_job()], "unknown"),
        (TEAMS_ONLY, [build_job()], "unknown"),
        ({}, [build_job(pod_set=build_pod_set(gpu=1))], "unknown"),
        ({}, [build_job(queue="absent")], "never"),
        ({}, [build_config(), build_job()], "starts"),
    ],
)
def test_check_does_not_rely_on_edited_settings(settings, manifests, expected_outlook):
    snapshot = Snapshot(build_records(build_edited_config(**settings), build_lease()), NOW)
    result = run_check(diagnose_snapshot(snapshot), snapshot.records, build_records(*manifests, base=False))
    assert [trial.outlook for trial in result.jobs] == [expected_outlook]


def test_check_of_a_queue_change_is_inconclusive_until_the_restart():
    snapshot = Snapshot(build_records(build_edited_config(), build_lease()), NOW)
    result = run_check(diagnose_snapshot(snapshot), snapshot.records, build_records(build_gpu_queue(8), base=False))
    assert (result.is_inconclusive, NOT_RESTARTED in result.uncertainties[0]) == (True, True)


def test_dashboard_check_knows_of_the_edit(db):
    store_snapshot(Snapshot(build_records(build_edited_config(), build_lease()), NOW))
    manifests = build_records(build_job(), base=False)
    [trial] = run_sandbox_check(build_sandbox(SandboxRequest(manifests)), manifests).jobs
    assert_verdict(trial, "waiting", "unknown", NOT_RESTARTED, "With the new ones: It would start now")

"""The first answer says only what a job's own objects and its queue's totals prove."""

import json
import re
import subprocess
import sys

import pytest
from msgspec.structs import replace

from kueueui.cli.first_answer import assess_jobs, assess_submissions
from kueueui.cluster.files import read_manifests, read_snapshot
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.records.jobs import Event, Job, Workload
from kueueui.records.pods import Pod
from kueueui.records.snapshot import Coverage, Snapshot
from tests.builders import (
    KUEUE_PREFIX,
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_config,
    build_engine,
    build_job,
    build_pod,
    build_pod_set,
    build_records,
    build_workload,
    diagnose_objects,
    get_cause_codes,
)
from tests.harness import get_recording_path

TOTALS_ONLY = {"namespaces": (), "read_as_user": True}


def build_reporting_queue(used_cpu, pending_count=5, **spec):
    reservations = [{"name": "standard", "resources": [{"name": "cpu", "total": used_cpu}]}]
    return build_cluster_queue(status={"flavorsReservation": reservations, "pendingWorkloads": pending_count}, **spec)


def assess_job(*objects, lacks_nodes=False):
    engine = build_engine(*objects, **TOTALS_ONLY)
    return assess_jobs(engine, engine.diagnoses, lacks_nodes)


def assess_manifests(manifests, *objects):
    snapshot = Snapshot(build_records(*objects), NOW, Coverage(**TOTALS_ONLY))
    answer, _ = assess_submissions(snapshot, read_manifests(json.dumps(manifests).encode(), "input").records, False)
    return [line.partition("so far: ")[2] for line in answer.lines], answer.is_final


def test_job_that_fits_the_totals_is_not_promised_a_start():
    [line], is_final = assess_job(build_reporting_queue(2), build_workload())
    assert line.endswith("has enough free quota, but other jobs may come first.")
    assert not is_final


def test_position_is_given_only_if_it_is_certain():
    assert "Position" not in assess_job(build_reporting_queue(8), build_workload()).lines[0]
    assert assess_job(build_reporting_queue(8, pending_count=1), build_workload()).lines[0].endswith("Position 1.")


def test_kueues_refusal_of_a_job_that_seems_to_fit_is_not_final():
    message = "couldn't assign flavors to pod set main: untolerated taint {spot true NoSchedule} in flavor standard"
    status = {"conditions": [build_condition("QuotaReserved", False, "Pending", message, age=3000)]}
    objects = [build_reporting_queue(0), build_config(age=3600), build_workload(status=status)]
    assert diagnose_objects(*objects, **TOTALS_ONLY).state == "blocked"
    [line], is_final = assess_job(*objects)
    assert ("blocked" in line, is_final) == (False, False)


def test_blocked_job_is_final_once_the_nodes_are_read():
    objects = build_reporting_queue(0), build_workload(queue="missing")
    assert assess_job(*objects).is_final
    [line], is_final = assess_job(*objects, lacks_nodes=True)
    assert ("It is blocked: " in line, is_final) == (True, False)


def test_check_describes_each_job_by_the_present_totals():
    manifests = [build_job(name, build_pod_set(cpu=cpu)) for name, cpu in (("a", 2), ("b", 2), ("c", 4), ("d", 9))]
    queue = build_reporting_queue(5, preemption={"withinClusterQueue": "LowerPriority"})
    (first, second, third, fourth), is_final = assess_manifests(manifests, queue)
    assert (
        first
        == second
        == 'By its totals, the ClusterQueue "pool" has enough free quota, but other jobs may come first.'
    )
    assert third == 'It needs 4 CPU, and the ClusterQueue "pool" has only 3 CPU free. Its queue allows preemption.'
    assert (fourth.startswith("It is blocked: "), is_final) == (True, False)
    assert assess_manifests(manifests[3:], queue)[1]


def test_check_describes_the_quota_of_a_job_that_would_wait_after_its_reservation():
    manifest = build_job(pod_set=build_pod_set(spec={"schedulingGates": [{"name": "example.com/license"}]}))
    [line], is_final = assess_manifests([manifest], build_reporting_queue(0))
    assert ("has enough free quota" in line, is_final) == (True, False)


def test_check_claims_no_shortage_that_the_replaced_job_causes():
    job = build_job(suspend=False)
    workload = build_admitted_workload("job-train", cpu=8, meta={"owner": job})
    assert assess_manifests([build_job()], build_reporting_queue(8), job, workload) == ([""], False)


@pytest.mark.parametrize(
    "manifest",
    [
        build_job(labels={KUEUE_PREFIX + "prebuilt-workload-name": "other"}),
        build_pod(
            "member",
            labels={KUEUE_PREFIX + "queue-name": "batch", KUEUE_PREFIX + "pod-group-name": "group"},
            annotations={KUEUE_PREFIX + "pod-group-total-count": "2"},
        ),
    ],
)
def test_check_is_not_final_while_an_unread_object_could_unblock_the_job(manifest):
    [line], is_final = assess_manifests([manifest], build_reporting_queue(0))
    assert ("blocked" in line, is_final) == (False, False)


@pytest.mark.parametrize("recording", ["defaults", "reported"])
def test_full_verdict_never_contradicts_the_first_answer(recording):
    snapshot = read_snapshot([get_recording_path(recording)])
    full_engine, coverage = diagnose_snapshot(snapshot), replace(snapshot.coverage, namespaces=())
    job_records = [record for record in snapshot.records if isinstance(record, Job | Workload | Pod | Event)]
    config = [record for record in snapshot.records if not isinstance(record, Job | Workload | Pod | Event)]
    final_count = 0
    for key, diagnosis in full_engine.diagnoses.items():
        if diagnosis.kind != "Job" or diagnosis.phase not in ("unqueued", "queued"):
            continue
        own_records = [record for record in job_records if full_engine.find_key(record.uid) == key]
        records = [record for record in config if record.namespace in ("", "kueue-system", diagnosis.namespace)]
        engine = diagnose_snapshot(Snapshot(records + own_records, snapshot.now, coverage))
        [line], is_final = assess_jobs(engine, [key], lacks_nodes=False)
        verdict = full_engine.render_verdict(key)
        if is_final:
            final_count += 1
            assert (verdict.state, verdict.causes[0].code) == (
                "blocked",
                get_cause_codes(engine.render_verdict(key))[0],
            )
        for sentence in re.findall(r"It needs .*? free", line):
            assert any(sentence in cause.message for cause in verdict.causes), line
    assert final_count


def test_loading_credentials_imports_only_the_used_parts_of_kubernetes():
    script = (
        "import sys; from kueueui.cluster.lazy_kubernetes import import_kubernetes_lazily; import_kubernetes_lazily();"
        "import kueueui.cluster.client; print(sys.get_lazy_imports(), {'pydantic', 'requests'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "normal set()\n"

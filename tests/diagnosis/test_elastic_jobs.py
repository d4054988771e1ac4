"""An elastic job is one job, whose growth is charged the difference."""

import pytest

from kueueui.records.snapshot import Changes
from kueueui.verdicts.models import Job
from tests.builders import (
    KUEUE_PREFIX,
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_engine,
    build_flavor,
    build_job,
    build_object,
    build_pod,
    build_pod_set,
    build_records,
    build_resource_group,
    build_workload,
    get_cause_codes,
)
from tests.check.test_runner import HIGH_PRIORITY_CLASS, HIGH_PRIORITY_LABELS, check_job, check_manifests
from tests.estimates.builders import estimate_objects, get_wait_seconds
from tests.estimates.test_stored import EstimateDatabase

ELASTIC = {KUEUE_PREFIX + "elastic-job": "true"}
REPLACEMENT = ELASTIC | {KUEUE_PREFIX + "workload-slice-replacement-for": "team/first"}
STRICT_QUEUE = build_cluster_queue(queueingStrategy="StrictFIFO")


def build_running_slice(job, name, pod_count, annotations, age=3600, **options):
    workload = build_admitted_workload(
        name, meta={"owner": job, "annotations": annotations, "age": age}, cpu=pod_count, **options
    )
    workload["spec"]["podSets"] = [build_pod_set(pod_count)]
    workload["status"]["admission"]["podSetAssignments"][0]["count"] = pod_count
    return workload


def build_growing_job(pod_count):
    """Return a job that runs 3 pods of one CPU and asks for `pod_count`. Its pending slice is last."""
    job = build_job("elastic", build_pod_set(pod_count), suspend=False, annotations=ELASTIC)
    running = {"phase": "Running", "conditions": [build_condition("Ready")]}
    gates = {"schedulingGates": [{"name": KUEUE_PREFIX + "elastic-job"}]}
    return [
        job,
        *(build_pod(f"running-{index}", job, {"nodeName": "node"}, running) for index in range(3)),
        *(build_pod(f"added-{index}", job, gates) for index in range(pod_count - 3)),
        build_running_slice(job, "first", 3, ELASTIC),
        build_workload("second", build_pod_set(pod_count), owner=job, annotations=REPLACEMENT, age=30),
    ]


def get_verdicts(*objects):
    return {verdict.name: verdict for verdict in build_engine(*objects).iter_verdicts()}


def get_note_text(verdict):
    return " ".join(note.message for note in verdict.notes if note.code == "scale-up-waiting")


def test_growing_job_has_one_running_verdict_with_a_note():
    verdicts = get_verdicts(*build_growing_job(7), build_admitted_workload("holder", cpu=4))
    assert (list(verdicts), verdicts["elastic"].state) == (["elastic", "holder"], "running")
    assert "quota for 3 pods, and waits for 4 more (4 CPU)" in get_note_text(verdicts["elastic"])


def test_growth_beyond_the_maximum_quota_is_said_to_need_action():
    verdict = get_verdicts(*build_growing_job(9))["elastic"]
    assert (verdict.state, "until someone acts" in get_note_text(verdict)) == ("running", True)


@pytest.mark.parametrize(
    ("cpu", "expected_code", "expected_outlook"), [(2, "awaiting-kueue", "starts"), (3, "quota-in-use", "waits")]
)
def test_growth_is_charged_the_difference(cpu, expected_code, expected_outlook):
    verdict = get_verdicts(*build_growing_job(6), build_workload("train", build_pod_set(cpu=cpu), age=5))["train"]
    assert (get_cause_codes(verdict), verdict.position) == ([expected_code], 2)
    assert check_job(build_job(pod_set=build_pod_set(cpu=cpu)), *build_growing_job(6)).outlook == expected_outlook


def test_growth_keeps_its_flavor_and_blocks_a_strict_queue():
    group = build_resource_group(standard={"cpu": 8}, spot={"cpu": 8})
    queue = build_cluster_queue("pool", group, queueingStrategy="StrictFIFO")
    objects = [build_flavor("spot"), queue, build_admitted_workload("holder", cpu=4), build_workload("train", age=5)]
    verdict = get_verdicts(*build_growing_job(6), *objects)["train"]
    assert get_cause_codes(verdict) == ["behind-queue-head"]
    assert (verdict.causes[0].objects[0].kind, verdict.causes[0].objects[0].name) == ("Job", "elastic")


def test_admitted_slice_replaces_its_predecessor():
    job, *others = build_growing_job(6)
    engine = build_engine(job, *others)
    admitted = build_records(build_running_slice(job, "second", 6, REPLACEMENT, age=30), base=False)
    engine.apply_changes(Changes(NOW, changed=admitted))
    (verdict,) = engine.iter_verdicts()
    assert (verdict.workload, get_note_text(verdict), engine.get_pending_keys("pool")) == ("second", "", [])
    assert engine.shared_state.get_available("pool") == {("standard", "cpu"): 2000}


def test_job_runs_while_its_new_slice_awaits_a_check():
    job, *others = build_growing_job(6)
    status = {"admissionChecks": [{"name": "budget", "state": "Pending"}]}
    checked = build_running_slice(job, "second", 6, REPLACEMENT, age=30, conditions=[], status=status)
    verdict = get_verdicts(job, *others, checked, build_object("AdmissionCheck", "budget"))["elastic"]
    assert (verdict.state, "budget" in get_note_text(verdict)) == ("running", True)


def test_growing_job_can_be_preempted_or_drained_in_a_check():
    queue = build_cluster_queue(preemption={"withinClusterQueue": "LowerPriority"})
    cluster = [*build_growing_job(6), queue, HIGH_PRIORITY_CLASS]
    verdict = check_job(build_job(pod_set=build_pod_set(cpu=8), labels=HIGH_PRIORITY_LABELS), *cluster)
    assert [victim.name for victim in verdict.preempts] == ["elastic"]
    result = check_manifests([build_cluster_queue(stopPolicy="HoldAndDrain")], *cluster)
    assert [job.name for job in result.would_stop] == ["elastic"]


def test_growth_has_a_stored_position_but_no_row(db, settings):
    settings.KUEUEUI_SOURCE = "file"
    objects = [STRICT_QUEUE, build_admitted_workload("holder", cpu=4), build_workload("train", age=5)]
    verdict = EstimateDatabase(*build_growing_job(6), *objects).read_verdict("train")
    assert (verdict.position, sorted(Job.objects.values_list("name", flat=True))) == (2, ["elastic", "holder", "train"])


def test_estimate_behind_the_growth_waits_for_it():
    history = [build_admitted_workload(f"past-{index}", cpu=1) for index in range(10)]
    for index, workload in enumerate(history):
        workload["status"]["conditions"] = [
            build_condition("QuotaReserved", age=1_000_000),
            build_condition("Finished", reason="Succeeded", age=1_000_000 - 3600 - index),
        ]
    objects = [STRICT_QUEUE, *history, build_admitted_workload("holder", cpu=4), build_workload("train", age=5)]
    verdict = estimate_objects(*build_growing_job(6), *objects)["train"]
    assert get_wait_seconds(verdict)[1] > 1800

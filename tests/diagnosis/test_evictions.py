"""Eviction counts, lost work and preemption loops."""

import pytest

from kueueui.records.snapshot import Changes
from tests.builders import (
    NOW,
    build_condition,
    build_engine,
    build_workload,
    diagnose_objects,
    format_time_ago,
)
from tests.diagnosis.admitted_jobs import build_normal_event
from tests.diagnosis.pending_jobs import QUEUES, build_preempted_workload


def list_loops(engine):
    findings = (finding for finding in engine.build_catalog().findings if finding.code == "preemption-loop")
    return [[ref.name for ref in finding.objects] for finding in findings]


@pytest.mark.parametrize(
    ("count", "run_seconds", "is_noted"), [(1, 5, False), (2, 60, True), (2, 7200, False), (6, 72000, True)]
)
def test_verdict_counts_evictions_and_lost_work(count, run_seconds, is_noted):
    verdict = diagnose_objects(build_preempted_workload(count=count, run_seconds=run_seconds))
    assert (verdict.evictions, verdict.lost_seconds) == (count, run_seconds)
    assert ("evicted-repeatedly" in {note.code for note in verdict.notes}) == is_noted


def test_events_give_the_count_in_a_release_without_scheduling_stats():
    workload = build_preempted_workload(count=0)
    events = [build_normal_event(workload, "EvictedDueToPreempted", "x", age) | {"count": 2} for age in (10, 20)]
    verdict = diagnose_objects(workload, *events, build_normal_event(workload, "EvictedDueToPodsReadyTimeout", "x"))
    assert "evicted 5 times, 4 of them by preemption" in " ".join(note.message for note in verdict.notes)


@pytest.mark.parametrize(
    ("workloads", "expected_loops"),
    [
        ([("a", "ads", "b"), ("b", "nlp", "a")], [["ads", "nlp", "a", "b"]]),
        ([("a", "ads", "b"), ("b", "nlp", "c"), ("c", "vision", "a")], [["ads", "nlp", "vision", "a", "b", "c"]]),
        ([("a", "ads", "b"), ("b", "ads", "a"), ("c", "nlp", "a")], [["ads", "a", "b"]]),
        ([("a", "ads", "b", 12), ("b", "nlp", "", 1)], [["ads", "nlp", "a", "b"]]),
        ([("low", "ads", "mid"), ("mid", "nlp", "high"), ("high", "vision", "", 1)], []),
        ([("low", "ads", "mid"), ("mid", "ads", "high"), ("high", "ads", "", 1)], []),
        ([("a", "ads", "b", 1), ("b", "nlp", "a", 1)], []),
        ([("a", "ads", "b", 3, 9000), ("b", "nlp", "a", 3, 9000)], []),
    ],
)
def test_only_a_cycle_of_short_runs_is_a_loop(workloads, expected_loops):
    engine = build_engine(*QUEUES, *(build_preempted_workload(*arguments) for arguments in workloads))
    assert list_loops(engine) == expected_loops


def test_loop_finding_expires_once_the_preemptions_stop():
    engine = build_engine(*QUEUES, build_preempted_workload("a", "ads", "b"), build_preempted_workload("b", "nlp", "a"))
    engine.apply_changes(Changes(NOW + 800))
    assert list_loops(engine)
    engine.apply_changes(Changes(NOW + 900))
    assert not list_loops(engine)


def test_backoff_names_only_the_check_that_requested_the_retry():
    """An eviction resets every check to Pending and overwrites its message."""
    checks = [
        {"name": name, "state": "Pending", "message": f"Reset to Pending after eviction. Previously: {state}"}
        for name, state in (("approval", "Ready"), ("budget", "Retry"))
    ]
    message = 'Evicted due to AdmissionCheck in Retry state: "budget" (no funds)'
    status = {"admissionChecks": checks, "requeueState": {"requeueAt": format_time_ago(-600)}}
    status["conditions"] = [build_condition("Evicted", True, "AdmissionCheck", message)]
    (cause,) = diagnose_objects(build_workload(status=status)).causes
    assert [ref.name for ref in cause.objects] == ["budget"]
    assert 'The check "budget" asked Kueue to try again later. It says: no funds.' in cause.message

"""A rule that only the registry names runs in its phases, and again when an object that it read changes."""

import pytest

from kueueui.diagnosis.cause_factories import build_cause
from kueueui.diagnosis.registry import CAUSE_REGISTRY, RULES_BY_PHASE
from kueueui.records.queues import ResourceFlavor
from kueueui.records.snapshot import Changes
from tests.builders import (
    NOW,
    build_admitted_workload,
    build_condition,
    build_engine,
    build_flavor,
    build_job,
    build_records,
    build_workload,
    get_cause_codes,
)


def build_job_in_each_phase():
    """Return the objects of one job per RulePhase, named after it."""
    jobs = {phase: build_job(phase, suspend=phase != "admitted") for phase in RULES_BY_PHASE}
    not_admitted = [build_condition("Admitted", False)]
    return [
        *jobs.values(),
        build_workload("pending", owner=jobs["pending"]),
        build_admitted_workload("reserved", conditions=not_admitted, meta={"owner": jobs["reserved"]}, cpu=1),
        build_admitted_workload("admitted", meta={"owner": jobs["admitted"]}, cpu=1),
    ]


def check_extra_flavor(job):
    is_missing = job.store.get_object(ResourceFlavor, "extra") is None
    return build_cause("scaled-to-zero", "admin", "a flavor is missing", "It is missing.") if is_missing else None


def list_jobs_with_cause(engine):
    return [verdict.name for verdict in engine.iter_verdicts() if "scaled-to-zero" in get_cause_codes(verdict)]


@pytest.mark.parametrize("phase", RULES_BY_PHASE)
def test_registered_rule_runs_only_in_its_phase_and_tracks_its_reads(phase, monkeypatch):
    monkeypatch.setitem(RULES_BY_PHASE, phase, [*RULES_BY_PHASE[phase], check_extra_flavor])
    engine = build_engine(*build_job_in_each_phase())
    assert list_jobs_with_cause(engine) == [phase]

    engine.apply_changes(Changes(NOW, engine.store.coverage, build_records(build_flavor("extra"), base=False)))
    assert list_jobs_with_cause(engine) == []


def test_every_definition_has_both_rule_and_phases_or_neither():
    assert [code for code, item in CAUSE_REGISTRY.items() if bool(item.rule) != bool(item.phases)] == []

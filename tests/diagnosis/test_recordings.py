"""Tests on clusters recorded with a real Kueue.

The expected causes are model-labelled, and were confirmed by applying the fixes.
"""

import msgspec
import pytest
import yaml

from kueueui.cluster.files import read_history
from kueueui.diagnosis.engine import Engine, diagnose_snapshot
from kueueui.records.snapshot import Changes, Snapshot
from tests.builders import get_cause_codes
from tests.stored import RECORDINGS, read_recording

RECORDING_NAMES = sorted(
    path.parent.name for path in RECORDINGS.glob("*/cluster.json.gz") if path.with_name("expected.yaml").exists()
)
CHECKED_NOTE_CODES = {"default-queue", "priority-class-deleted", "critical-priority", "preempted"}


def read_expected_jobs(name):
    return yaml.load((RECORDINGS / name / "expected.yaml").read_bytes(), yaml.CSafeLoader)["jobs"]


def diagnose_recording(name, file_name="cluster.json.gz"):
    return {
        (verdict.kind, verdict.namespace, verdict.name): verdict
        for verdict in diagnose_snapshot(read_recording(name, file_name)).iter_verdicts()
    }


@pytest.mark.parametrize("name", RECORDING_NAMES)
def test_verdicts_match_expected_results(name):
    verdicts = diagnose_recording(name)
    assert b"canary-do-not-store" not in msgspec.json.encode(list(verdicts.values()))
    for expected in read_expected_jobs(name):
        verdict = verdicts[expected["kind"], expected["namespace"], expected["name"]]
        required_codes = set(expected.get("causes", []))
        assert verdict.state == expected["state"], expected
        assert required_codes <= set(get_cause_codes(verdict)) <= required_codes | set(expected.get("also", [])), (
            expected
        )
        object_names = {f"{ref.kind}/{ref.name}" for cause in verdict.causes for ref in cause.objects}
        assert set(expected.get("names", [])) <= object_names, expected
        note_codes = set(expected.get("notes", []))
        assert {note.code for note in verdict.notes} & (CHECKED_NOTE_CODES | note_codes) == note_codes, expected
        assert verdict.who == expected.get("who", verdict.who), expected
        assert verdict.position == expected.get("position", verdict.position), expected
        rows = {(row.flavor, row.resource): msgspec.structs.asdict(row) for row in verdict.quota}
        for row in expected.get("quota", []):
            assert row.items() <= rows[row["flavor"], row["resource"]].items(), expected


@pytest.mark.parametrize(
    "name", [name for name in RECORDING_NAMES if (RECORDINGS / name / "after-fixes.json.gz").exists()]
)
def test_jobs_started_by_a_fix_are_not_blocked(name):
    verdicts = diagnose_recording(name, "after-fixes.json.gz")
    started_jobs = [job for job in read_expected_jobs(name) if any(fix["started"] for fix in job.get("fixes", []))]
    started_verdicts = [
        verdicts[key] for job in started_jobs if (key := (job["kind"], job["namespace"], job["name"])) in verdicts
    ]
    assert started_verdicts
    assert [verdict for verdict in started_verdicts if verdict.state == "blocked"] == []


@pytest.mark.parametrize("name", ["defaults", "traffic"])
def test_incremental_diagnosis_of_watch_stream_matches_full_diagnosis(name):
    engine, records_by_uid = Engine(), {}
    stream = read_history([RECORDINGS / name / "watch.jsonl.gz"])[1]
    for step, (timestamp, change) in enumerate(stream, 1):
        if isinstance(change, str):
            records_by_uid.pop(change, None)
            engine.apply_changes(Changes(timestamp, removed=[change]))
        else:
            records_by_uid[change.uid] = change
            engine.apply_changes(Changes(timestamp, changed=[change]))
        if step % 150 == 0 or step == len(stream):
            expected = diagnose_snapshot(Snapshot(list(records_by_uid.values()), timestamp))
            assert list(engine.iter_verdicts()) == list(expected.iter_verdicts())
            assert (engine.shared_state, engine.build_catalog()) == (expected.shared_state, expected.build_catalog())

"""Replaying a recorded watch stream into the database."""

import pytest
from msgspec.structs import replace

from kueueui.cluster.files import read_history
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.mirror import status
from kueueui.mirror.queries import load_records
from kueueui.sync.replay import replay_history
from kueueui.verdicts.models import Job, TimelineEntry
from kueueui.verdicts.queries.verdicts import VerdictReader
from kueueui.verdicts.scope import ALL_NAMESPACES
from kueueui.verdicts.store.retention import delete_expired_rows
from tests.harness import get_recording_path


@pytest.fixture
def replay_recording(db, settings):
    def replay_and_get_snapshot(name, batch_count):
        settings.KUEUEUI_SOURCE = "file"
        snapshot, history = read_history([get_recording_path(name, "watch.jsonl.gz")])
        replay_history(history, snapshot.coverage, snapshot.now, batch_count)
        return snapshot

    return replay_and_get_snapshot


def index_by_uid(values):
    return {value.uid: value for value in values}


@pytest.mark.parametrize("name", ["defaults", "traffic"])
def test_replayed_verdicts_equal_diagnosis_of_final_snapshot(replay_recording, name):
    final_snapshot = replay_recording(name, batch_count=40)
    assert index_by_uid(load_records()) == index_by_uid(final_snapshot.records)
    assert status.get_current_time() == final_snapshot.now
    assert status.get_current_status().coverage == final_snapshot.coverage
    assert not status.get_current_status().stale
    rendered_jobs = VerdictReader(ALL_NAMESPACES).render_jobs(Job.objects.filter(deleted_at=None))
    stored_verdicts = index_by_uid(
        replace(job.verdict, start_estimate=None, estimate_basis=None) for job in rendered_jobs
    )
    expected_verdicts = index_by_uid(diagnose_snapshot(final_snapshot).iter_verdicts())
    # Kueue resets its total of a job's earlier runs at the time limit, so only the admissions have this job's 45 s.
    for uid, verdict in expected_verdicts.items():
        if (verdict.namespace, verdict.name) == ("routing-eval", "simulate-resnet"):
            expected_verdicts[uid] = replace(verdict, wait_seconds=verdict.wait_seconds - 45, lost_seconds=45)
    assert stored_verdicts == expected_verdicts
    assert TimelineEntry.objects.filter(type="verdict").values("at").distinct().count() > 10


def test_retention_keeps_live_jobs_and_their_latest_verdict_entries(replay_recording):
    final_snapshot = replay_recording("defaults", batch_count=10)
    live_jobs = Job.objects.filter(deleted_at=None)
    verdicts = sorted(live_jobs.values_list("id", "state", "cause"))
    assert TimelineEntry.objects.count() > len(verdicts)
    Job.objects.filter(id=verdicts.pop()[0]).update(deleted_at=final_snapshot.now)
    delete_expired_rows(final_snapshot.now + 60, lambda: None)
    assert sorted(TimelineEntry.objects.values_list("job_id", "state", "code")) == verdicts
    assert Job.objects.count() == len(verdicts)

"""The diagnose step's use of the time in which the mirror first lists the jobs."""

import pytest

from kueueui.diagnosis import engine
from kueueui.mirror import store
from kueueui.mirror.change_stream import CursorExpiredError
from kueueui.mirror.status import build_status
from kueueui.mirror.watch_state import WatchState, encode_watch_states
from kueueui.sync.diagnose import VerdictSynchronizer
from kueueui.verdicts.models import Job, TimelineEntry
from tests.builders import NOW, build_job, build_pod_set, build_records, build_workload

pytestmark = pytest.mark.django_db


def build_job_objects(name, cpu=1, uid=None, age=500):
    job = build_job(name, build_pod_set(cpu=cpu), age=age)
    job["metadata"]["uid"] = uid or name
    return job, build_workload(f"job-{uid or name}", build_pod_set(cpu=cpu), owner=job, age=age)


def write_batch(*objects, removed=(), starting=()):
    """Return the mirror's state and status, with the first list of the `starting` kinds unfinished."""
    with store.open_batch() as batch:
        batch.upsert_records(build_records(*objects))
        batch.delete_records([item["metadata"]["uid"] for item in removed])
        state = batch.mirror_state
        state.heartbeat_at = state.stopped_at = NOW
        state.watch_states = encode_watch_states(
            WatchState(kind) if kind in starting else WatchState(kind, state="current", listed_at=NOW)
            for kind in ("ClusterQueue", "Job", "Workload")
        )
    return state, build_status(state)


@pytest.fixture
def diagnosed_keys(monkeypatch):
    keys, diagnose_job = [], engine.diagnose_job

    def record_key(object_store, owner_graph, target, stall):
        keys.append(target.key)
        return diagnose_job(object_store, owner_graph, target, stall)

    monkeypatch.setattr(engine, "diagnose_job", record_key)
    return keys


def test_jobs_are_diagnosed_once_as_they_arrive_and_stored_after_the_list(diagnosed_keys):
    synchronizer, (late_job, late_workload) = VerdictSynchronizer(lambda: None), build_job_objects("late", cpu=999)
    synchronizer.preload_records(*write_batch(*build_job_objects("early", cpu=999), starting=["ClusterQueue", "Job"]))
    assert diagnosed_keys == []
    synchronizer.preload_records(*write_batch(late_job, starting=["Job", "Workload"]))
    assert (diagnosed_keys, Job.objects.count()) == (["early"], 0)
    synchronizer.apply_mirror_changes(*write_batch(late_workload))
    assert diagnosed_keys == ["early", "late"]
    assert dict(Job.objects.values_list("name", "cause")) == dict.fromkeys(["early", "late"], "exceeds-max-quota")


def test_job_that_is_recreated_during_the_list_has_one_row_for_each_uid():
    synchronizer = VerdictSynchronizer(lambda: None)
    old, new = build_job_objects("train", uid="old"), build_job_objects("train", cpu=999, uid="new", age=5)
    synchronizer.preload_records(*write_batch(*old, starting=["Job"]))
    synchronizer.preload_records(*write_batch(*new, removed=old, starting=["Job"]))
    synchronizer.apply_mirror_changes(*write_batch())
    assert [(row.key, row.deleted_at is None) for row in Job.objects.order_by("id")] == [("old", False), ("new", True)]
    assert list(TimelineEntry.objects.filter(job__key="new").values_list("code", flat=True)) == ["exceeds-max-quota"]


def test_reset_of_the_mirror_discards_preloaded_records():
    synchronizer = VerdictSynchronizer(lambda: None)
    synchronizer.preload_records(*write_batch(*build_job_objects("train"), starting=["Job"]))
    with store.open_batch() as batch:
        batch.reset_mirror()
    with pytest.raises(CursorExpiredError):
        synchronizer.apply_mirror_changes(*write_batch())

import random

import pytest

from kueueui.diagnosis.queues import tracker
from kueueui.records.snapshot import Changes, Snapshot
from kueueui.verdicts.models import Job, SharedDocument, TimelineEntry
from kueueui.verdicts.queries.verdicts import VerdictReader, find_job, get_progress
from kueueui.verdicts.scope import ALL_NAMESPACES, Scope
from kueueui.verdicts.store.pending_queue_encoder import PendingQueueEncoder
from kueueui.verdicts.store.queue_state import StoredPendingQueue
from kueueui.verdicts.store.writer import VerdictWriter
from tests.builders import (
    KUEUE_PREFIX,
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_event,
    build_job,
    build_local_queue,
    build_object,
    build_pod_set,
    build_records,
    build_workload,
    get_cause_codes,
)
from tests.stored import read_recording, store_snapshot

pytestmark = pytest.mark.django_db
BLOCKED_JOB = build_job(labels={KUEUE_PREFIX + "priority-class": "low"})


def create_writer(*objects):
    return store_snapshot(Snapshot(build_records(*objects), NOW))


def apply_changes(writer, *objects, removed=(), max_scans=None):
    uids = [kube_object["metadata"]["uid"] for kube_object in removed]
    changes = Changes(writer.engine.now + 1, changed=build_records(*objects, base=False), removed=uids)
    writer.apply(changes, max_scans=max_scans)


def get_verdict(name, kind="job", scope=ALL_NAMESPACES):
    row = find_job(scope, "team", kind, name)
    return row and VerdictReader(scope).render_jobs([row])[0].verdict


def list_timeline():
    return list(TimelineEntry.objects.order_by("id").values_list("type", "code"))


@pytest.mark.parametrize("strategy", ["BestEffortFIFO", "StrictFIFO"])
def test_admission_rewrites_only_head_of_long_pending_queue(strategy):
    pending = [build_workload(f"w{n}", build_pod_set(cpu=f"{4001 + n}m"), age=9000 - n) for n in range(300)]
    blocked = [build_job(f"j{n}", labels={KUEUE_PREFIX + "priority-class": "low"}) for n in range(150)]
    writer = create_writer(
        build_cluster_queue(queueingStrategy=strategy), build_admitted_workload("old", cpu=8), *pending, *blocked
    )
    revision, entry_count = get_progress().revision, TimelineEntry.objects.count()
    apply_changes(writer, removed=[build_admitted_workload("old", cpu=8)])
    apply_changes(writer, build_admitted_workload("w0", cpu=5))
    assert set(Job.objects.filter(revision__gt=revision).values_list("name", flat=True)) <= {"old", "w0", "w1"}
    assert TimelineEntry.objects.count() - entry_count <= 4
    last = get_verdict("w299", "workload")
    assert (last.position, last.quota[0].available) == (299, 3)


HOLDER = build_admitted_workload("holder", cpu=16)


@pytest.fixture
def sliced_writer(monkeypatch):
    """A writer whose cohort is full, with a job that waits in each of its two queues."""
    monkeypatch.setattr(tracker, "_MIN_QUEUES_FOR_SLICING", 2)
    return create_writer(
        *(build_cluster_queue(name, cohortName="org") for name in ("pool", "other")),
        build_local_queue("other", "other"),
        HOLDER,
        build_workload("first", build_pod_set(cpu=16), age=20),
        build_workload("neighbour", build_pod_set(cpu=1), queue="other", age=10),
    )


def test_changed_job_is_stored_before_the_other_queues_of_its_tree_are_scanned(sliced_writer):
    second = build_workload("second", build_pod_set(cpu=16), age=0)
    apply_changes(sliced_writer, second, removed=[HOLDER], max_scans=0)
    verdict = get_verdict("second", "workload")
    assert (verdict.position, get_cause_codes(verdict)) == (2, ["quota-in-use"])
    assert get_verdict("holder", "workload").deleted_at
    assert get_cause_codes(get_verdict("neighbour", "workload")) == ["quota-in-use"]

    while sliced_writer.engine.has_deferred_work:
        apply_changes(sliced_writer, max_scans=1)
    assert get_cause_codes(get_verdict("neighbour", "workload")) == ["awaiting-kueue"]
    assert TimelineEntry.objects.filter(job__name="second").count() == 1


def test_pass_finishes_although_quota_changes_between_all_of_its_slices(sliced_writer):
    apply_changes(sliced_writer, removed=[HOLDER], max_scans=0)
    for index in range(2):
        apply_changes(sliced_writer, build_admitted_workload(f"small-{index}", cpu="1m"), max_scans=0)
        apply_changes(sliced_writer, max_scans=1)
    assert get_cause_codes(get_verdict("neighbour", "workload")) == ["awaiting-kueue"]


def test_changed_job_that_competes_for_quota_finishes_the_pass(sliced_writer):
    late = build_workload("late", build_pod_set(cpu=16), priority=5, age=0)
    apply_changes(sliced_writer, late, removed=[HOLDER], max_scans=0)
    assert not sliced_writer.engine.has_deferred_work
    assert get_cause_codes(get_verdict("neighbour", "workload")) == ["awaiting-kueue"]


def test_pending_queue_encoder_matches_full_encoding():
    row_ids, rng = {key: row_id for row_id, key in enumerate(["", *"abcdef"])}, random.Random(0)
    encoder = PendingQueueEncoder(row_ids)
    for _ in range(500):
        keys = [key for key in ("a", "", "b", "c", "", "d") if rng.random() < 0.7] + rng.sample("ef", rng.randrange(3))
        assert StoredPendingQueue(encoder.encode_queue("pool", keys)).ids == [row_ids[key] for key in keys]


def test_unchanged_record_runs_no_queries(django_assert_num_queries):
    writer = create_writer(BLOCKED_JOB)
    with django_assert_num_queries(0):
        apply_changes(writer, BLOCKED_JOB)


def test_restart_leaves_stored_rows_unchanged():
    snapshot = read_recording()
    store_snapshot(snapshot)
    tables = [Job.objects.order_by("id"), TimelineEntry.objects.order_by("id"), SharedDocument.objects.order_by("key")]
    before = [list(table.values()) for table in tables]
    VerdictWriter().apply(Changes(snapshot.now, snapshot.coverage, snapshot.records))
    assert [list(table.values()) for table in tables] == before


def test_restart_detects_objects_deleted_while_stopped():
    create_writer(build_workload(), build_cluster_queue("other"))
    VerdictWriter().apply(Changes(NOW, changed=build_records()))
    assert get_verdict("train", "workload").deleted_at
    assert set(SharedDocument.objects.values_list("key", flat=True)) == {
        "cluster",
        "catalog",
        "queue/pool",
        "cohort-tree/ClusterQueue/pool",
    }


def test_timeline_is_retained_after_events_and_job_are_deleted():
    warning = build_event(BLOCKED_JOB, "Trouble", "something happened")
    priority_class = build_object("WorkloadPriorityClass", "low", value=1)
    preempted = build_workload(
        "w", owner=BLOCKED_JOB, status={"conditions": [build_condition("Evicted", True, "Preempted")]}
    )
    writer = create_writer(warning)
    apply_changes(writer, BLOCKED_JOB)
    apply_changes(writer, priority_class, preempted, warning)
    apply_changes(writer, removed=[warning, BLOCKED_JOB, preempted])
    assert list_timeline() == [
        ("verdict", "workload-priority-class-missing"),
        ("event", "Trouble"),
        ("preemption", "Preempted"),
        ("verdict", "awaiting-kueue"),
        ("deletion", ""),
    ]
    assert (get_verdict("train").state, get_verdict("train").summary) == (
        "finished",
        "It was deleted before it finished.",
    )


def test_job_that_reappears_with_same_uid_reuses_its_row():
    writer = create_writer(BLOCKED_JOB)
    apply_changes(writer, removed=[BLOCKED_JOB])
    apply_changes(writer, BLOCKED_JOB)
    assert (Job.objects.count(), get_verdict("train").state, get_verdict("train").deleted_at) == (1, "blocked", None)
    assert list_timeline() == [("verdict", "workload-priority-class-missing")]


def test_recreated_job_with_new_uid_gets_new_row():
    writer, recreated_job = create_writer(BLOCKED_JOB), build_job()
    recreated_job["metadata"]["uid"] = "another"
    apply_changes(writer, recreated_job, removed=[BLOCKED_JOB])
    assert (Job.objects.count(), get_verdict("train").uid) == (2, "another")


def test_recreated_namespace_cannot_see_previous_rows():
    writer, successor = create_writer(BLOCKED_JOB), build_object("Namespace", "team", age=10)
    successor["metadata"]["uid"] = "successor"
    apply_changes(writer, successor, removed=[build_object("Namespace", "team")])
    assert get_verdict("train", scope=Scope({"team": "successor"})) is None
    assert not TimelineEntry.objects.visible_to(Scope({"team": "successor"})).exists()


def test_job_seen_before_its_recreated_namespace_moves_to_that_tenant():
    writer, successor = create_writer(build_job(age=10)), build_object("Namespace", "team", age=10)
    successor["metadata"]["uid"] = "successor"
    apply_changes(writer, successor, removed=[build_object("Namespace", "team")])
    assert get_verdict("train", scope=Scope({"team": "successor"})).name == "train"
    assert TimelineEntry.objects.visible_to(Scope({"team": "successor"})).count() == TimelineEntry.objects.count()


def test_writer_writes_nothing_after_losing_lease():
    def raise_lease_lost():
        raise TimeoutError

    with pytest.raises(TimeoutError):
        VerdictWriter(raise_lease_lost).apply(Changes(NOW, changed=build_records(BLOCKED_JOB)))
    assert not Job.objects.exists() and not SharedDocument.objects.exists() and not get_progress().complete


def test_nul_and_oversized_text_do_not_fail_the_write():
    invalid_text = "".join(chr(0x4E00 + n * 7919 % 20000) for n in range(5000)) + "\0"
    prebuilt = build_job(annotations={KUEUE_PREFIX + "prebuilt-workload-name": invalid_text})
    create_writer(prebuilt, build_event(prebuilt, "Odd", invalid_text))
    assert list_timeline() == [("verdict", "prebuilt-workload-missing"), ("event", "Odd")]

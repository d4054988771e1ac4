"""A dashboard on a worker, where the dispatched jobs are copies that a manager owns."""

import pytest

from kueueui.records.snapshot import Changes
from kueueui.verdicts.models import Job
from kueueui.verdicts.store.writer import VerdictWriter
from tests.builders import (
    KUEUE_PREFIX,
    NOW,
    assert_verdict,
    build_admitted_workload,
    build_condition,
    build_engine,
    build_job,
    build_local_queue,
    build_records,
    diagnose_objects,
)
from tests.multikueue.builders import COPY_LABELS, WORKLOAD_NAME, build_copy

JOB = build_job(labels=COPY_LABELS, annotations={KUEUE_PREFIX + "prebuilt-workload-name": WORKLOAD_NAME})


def build_admitted_copy(age=5, **meta):
    conditions = [build_condition("Admitted", age=age)]
    return build_admitted_workload(WORKLOAD_NAME, conditions=conditions, meta={"labels": COPY_LABELS} | meta, cpu=1)


def test_ownerless_copy_has_its_jobs_name_and_no_remedy_that_changes_it():
    verdict = diagnose_objects(build_copy(queue="batc"), build_local_queue("other"))
    assert (verdict.kind, verdict.workload) == ("Job", WORKLOAD_NAME)
    assert_verdict(verdict, "blocked", "local-queue-missing", 'manager "multikueue" owns')
    assert [remedy.action.name for remedy in verdict.causes[0].remedies] == ["create-local-queue"]


def test_admitted_copy_is_not_running_before_its_job_exists():
    assert_verdict(diagnose_objects(build_admitted_copy()), "waiting", "awaiting-kueue")
    assert_verdict(diagnose_objects(build_admitted_copy(age=90)), "waiting", "unknown", "has no job")
    assert not build_engine(build_admitted_copy()).build_catalog().findings


@pytest.mark.django_db
def test_dispatched_job_keeps_one_row_through_adoption_and_redispatch():
    redispatched = build_copy()
    redispatched["metadata"]["uid"] = "second"
    stages = [[build_copy()], [build_admitted_copy(), JOB], [build_admitted_copy(owner=JOB), JOB], [], [redispatched]]
    writer, previous_uids, row_ids = VerdictWriter(), set(), set()
    for objects in stages:
        records = build_records(*objects)
        uids = {record.uid for record in records}
        writer.apply(Changes(NOW, changed=records, removed=list(previous_uids - uids)))
        [row], previous_uids = Job.objects.all(), uids
        assert (row.kind, row.name, row.deleted_at is None) == ("job", "train", bool(objects))
        row_ids.add(row.id)
    assert len(row_ids) == 1

"""Reconciles the WarningEvent table with the stored verdicts."""

import time
from collections.abc import Callable
from itertools import batched, zip_longest

import msgspec
from django.db import transaction

from kueueui.actions.events.messages import build_events
from kueueui.actions.events.models import WarningEvent
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.verdicts.queries.jobs import select_job_rows
from kueueui.verdicts.scope import ALL_NAMESPACES

# Watches of different kinds are not ordered, so a job can be observed before a class that was created earlier.
GRACE_SECONDS = 2
# Limits the update rate of an event whose message changes frequently.
UPDATE_DELAY_SECONDS = 10
ROWS_PER_TRANSACTION = 1000

_decode_diagnosis = msgspec.json.Decoder(JobDiagnosis).decode


def reconcile_events(verify_lease: Callable[[], None], after_revision: int | None) -> None:
    """Reconcile the events of the jobs changed since `after_revision`, or of all jobs if it is None.

    `verify_lease` is called in each transaction, and must raise if the step's lease is lost.
    """
    jobs, rows = select_job_rows(ALL_NAMESPACES), WarningEvent.objects.all()
    if after_revision is not None:
        jobs = jobs.filter(revision__gt=after_revision)
        rows = rows.filter(job_key__in=jobs.values("key"))
    # Read the events before the jobs. Otherwise a job that changes between the two queries would lose its events.
    unmatched_rows = {row.name: row for row in rows}
    now, changed_rows = time.time(), []
    encoded_diagnoses = jobs.filter(state="blocked", deleted_at=None).values_list("diagnosis", flat=True)
    for diagnosis in map(_decode_diagnosis, encoded_diagnoses):
        for event in build_events(diagnosis):
            name, encoded_event = event["metadata"]["name"], msgspec.json.encode(event).decode()
            row = unmatched_rows.pop(name, None)
            if row is None:
                row = WarningEvent(
                    name=name,
                    job_key=diagnosis.key,
                    namespace=diagnosis.namespace,
                    due_at=now + GRACE_SECONDS,
                    event=encoded_event,
                )
                changed_rows.append(row)
            elif row.event != encoded_event:
                row.event = encoded_event
                if row.attempted:
                    row.due_at = min(row.due_at, now + UPDATE_DELAY_SECONDS)
                changed_rows.append(row)
    upsert_batches = batched(changed_rows, ROWS_PER_TRANSACTION, strict=False)
    delete_batches = batched(unmatched_rows, ROWS_PER_TRANSACTION, strict=False)
    for rows_to_upsert, names_to_delete in zip_longest(upsert_batches, delete_batches, fillvalue=()):
        with transaction.atomic():
            verify_lease()
            WarningEvent.objects.filter(name__in=names_to_delete).delete()
            WarningEvent.objects.bulk_create(
                rows_to_upsert, update_conflicts=True, unique_fields=["name"], update_fields=["event", "due_at"]
            )

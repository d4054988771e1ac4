"""Keeps one row for a job that a MultiKueue manager has dispatched to this cluster.

The job's key changes when the manager creates the job for its ownerless Workload, and again whenever it dispatches the
job anew. The Workload's name is constant, and includes a hash of the job's UID on the manager.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import batched

from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.multikueue import ORIGIN_LABEL
from kueueui.verdicts.models import Job

_BATCH_SIZE = 400


def find_previous_rows(
    new_keys: Iterable[str], diagnoses: Mapping[str, JobDiagnosis]
) -> Iterator[tuple[int, str, str]]:
    """Yield (row id, previous key, new key) for each copy among `new_keys` that has a row under an obsolete key."""
    # A key with "/" is a pod group's name, which is constant and which another job can reuse.
    jobs = (diagnoses[key] for key in new_keys if "/" not in key)
    copies = (job for job in jobs if job.workload and ORIGIN_LABEL in job.labels)
    for batch in batched(copies, _BATCH_SIZE, strict=False):
        keys = {(job.tenant, job.workload): job.key for job in batch}
        rows = Job.objects.filter(name__in={job.name for job in batch}, workload__in={job.workload for job in batch})
        for row_id, key, tenant, workload in rows.order_by("-id").values_list("id", "key", "tenant", "workload"):
            if key not in diagnoses and (new_key := keys.pop((tenant, workload), None)):
                yield row_id, key, new_key

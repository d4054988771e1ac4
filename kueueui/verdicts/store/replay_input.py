"""Builds the input of a replay from the stored admissions and jobs of all tenants."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import batched
from typing import Any

from django.db.models import Min, Q

from kueueui.diagnosis.state.owner_graph import CLUSTER_CONFIG_KINDS
from kueueui.mirror import status
from kueueui.mirror.queries import load_records, load_records_by_uid
from kueueui.records.base import Record, Timestamp
from kueueui.records.cluster_config import INSTALLATION_KIND
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.jobs import Workload
from kueueui.records.pods import Container, OtherPod, PodSet, PodSpec
from kueueui.records.queues import ClusterQueue
from kueueui.simulation.check.change_dependencies import ChangeDependencies
from kueueui.simulation.check.queue_dependencies import QueueDependencies
from kueueui.simulation.replay.recorded_jobs import RecordedJob, ReplayInput, Span
from kueueui.verdicts.models import Admission, Job
from kueueui.verdicts.store.admissions import decode_pod_sets, decode_usage
from kueueui.verdicts.store.estimates import iter_job_rows
from kueueui.verdicts.store.serialization import decode_diagnosis

MAX_ADMISSIONS = 500_000
_BATCH_SIZE = 500
_PREEMPTED_REASON = "Preempted"
# A pending job with any other cause would not start with more quota either.
_QUOTA_CODES = frozenset({"exceeds-max-quota", "resource-not-covered", "cluster-queue-stopped", "local-queue-stopped"})
_ADMISSION_COLUMNS = (
    *("job_id", "namespace", "local_queue", "cluster_queue", "priority", "priority_class", "pod_sets", "usage"),
    *("is_first", "queued_at", "reserved_at", "ended_at", "ending", "eviction_reason"),
)


def count_admissions(start: Timestamp) -> int:
    return Admission.objects.filter(Q(ended_at=None) | Q(ended_at__gt=start)).count()


def build_replay_input(
    manifests: Sequence[Record], start: Timestamp, end: Timestamp, pause: Callable[[], None] = lambda: None
) -> ReplayInput:
    """Load the cohort trees that `manifests` can affect, or all if there are none. `pause` runs between batches."""
    # The Lease and ResourceQuotas describe the present, and not the period.
    config = load_records(kinds=(CLUSTER_CONFIG_KINDS | {INSTALLATION_KIND}) - {"Lease", "ResourceQuota"})
    queue_names = {record.name for record in (*config, *manifests) if isinstance(record, ClusterQueue)}
    changes = ChangeDependencies(config, manifests)
    if manifests and not changes.class_names:
        changed_names = changes.list_tree_queues((), ())
        sharing_names = QueueDependencies([*config, *manifests], changed_names).cohort_queue_names
        queue_names = changes.list_tree_queues((), sharing_names)
    if QueueDependencies([*config, *manifests], queue_names).uses_topology:
        config += (record for record in load_records(kinds=["Pod"]) if isinstance(record, OtherPod))
    jobs = [
        *_iter_admitted_jobs(queue_names, start, end, pause),
        *_iter_unadmitted_jobs(queue_names, start, end, pause),
    ]
    jobs.sort(key=lambda job: (job.queued_at, job.spans[0].start if job.spans else math.inf))
    # Time before the first record is not known to have been idle.
    first_recorded_at = Admission.objects.aggregate(first=Min("queued_at"))["first"]
    start = min(end, max(start, first_recorded_at or start))
    coverage = status.get_current_status().coverage
    return ReplayInput(start, end, config, coverage, manifests, frozenset(queue_names), jobs)


def _iter_admitted_jobs(
    queue_names: Collection[str], start: Timestamp, end: Timestamp, pause: Callable[[], None]
) -> Iterator[RecordedJob]:
    overlapping = Admission.objects.filter(Q(ended_at=None) | Q(ended_at__gt=start), queued_at__lte=end)
    job_ids = sorted(set(overlapping.filter(cluster_queue__in=queue_names).values_list("job_id", flat=True)))
    for batch in batched(job_ids, _BATCH_SIZE, strict=False):
        pause()
        rows_by_job = defaultdict(list)
        admissions = Admission.objects.filter(job_id__in=batch).order_by("reserved_at", "id")
        for row in admissions.values_list(*_ADMISSION_COLUMNS, "job__deleted_at", "job__finished_at", named=True):
            rows_by_job[row.job_id].append(row)
        for rows in rows_by_job.values():
            for job in _iter_runs(rows):
                ended_at = job.withdrawn_at if job.run_seconds is None else job.spans[-1].end
                if ended_at > start and job.queued_at <= end and job.cluster_queue in queue_names:
                    yield job


def _iter_runs(rows: Sequence[Any]) -> Iterator[RecordedJob]:
    """Split one job's admissions after each that did not end in a preemption, which the replay decides for itself."""
    spans: list[Span] = []
    for index, row in enumerate(rows):
        is_preempted = row.ending == Admission.Ending.EVICTED and row.eviction_reason == _PREEMPTED_REASON
        ended_at = math.inf if row.ended_at is None else row.ended_at
        spans.append(Span(row.cluster_queue, decode_usage(row.usage), row.reserved_at, ended_at, is_preempted))
        if is_preempted and row is not rows[-1]:
            continue
        first = rows[index + 1 - len(spans)]
        yield RecordedJob(
            namespace=row.namespace,
            local_queue=row.local_queue,
            cluster_queue=row.cluster_queue,
            priority=row.priority,
            priority_class=row.priority_class,
            pod_sets=decode_pod_sets(row.pod_sets),
            # A backoff or a deactivation precedes a later run, and is no wait for quota.
            queued_at=first.queued_at if first.is_first else first.reserved_at,
            run_seconds=None if is_preempted else max(span.end - span.start for span in spans),
            spans=tuple(spans),
            withdrawn_at=(is_preempted and (row.job__finished_at or row.job__deleted_at)) or math.inf,
            is_submission=first.is_first,
        )
        spans = []


def _iter_unadmitted_jobs(
    queue_names: Collection[str], start: Timestamp, end: Timestamp, pause: Callable[[], None]
) -> Iterator[RecordedJob]:
    rows = Job.objects.filter(cluster_queue__in=queue_names, phase__in=["queued", "finished"], created_at__lte=end)
    rows = rows.filter(admissions=None, started_at=None).exclude(deleted_at__lte=start).exclude(finished_at__lte=start)
    for batch in batched(list(rows.values_list("id", flat=True)), _BATCH_SIZE, strict=False):
        pause()
        jobs = [(decode_diagnosis(row), row.deleted_at) for row in iter_job_rows(batch)]
        records = load_records_by_uid([job.workload_uid for job, _ in jobs])
        pod_sets = {record.uid: record.pod_sets for record in records if isinstance(record, Workload)}
        for job, deleted_at in jobs:
            withdrawn_at = job.finished_at or deleted_at or math.inf
            is_blocked = any(cause.blocks and cause.code not in _QUOTA_CODES for cause in job.causes)
            if job.workload and not is_blocked and (job.phase == "queued" or withdrawn_at < math.inf):
                yield RecordedJob(
                    namespace=job.namespace,
                    local_queue=job.local_queue,
                    cluster_queue=job.cluster_queue,
                    priority=job.priority or 0,
                    priority_class=job.priority_class,
                    pod_sets=pod_sets.get(job.workload_uid) or _build_uniform_pod_sets(job),
                    queued_at=job.created_at,
                    run_seconds=None,
                    withdrawn_at=withdrawn_at,
                )


def _build_uniform_pod_sets(job: JobDiagnosis) -> tuple[PodSet, ...]:
    """Of a job that was deleted while pending, only the total requests are stored."""
    pod_count = max(1, job.pod_count)
    requests = tuple((resource, amount // pod_count) for resource, amount in job.requests)
    return (PodSet("main", PodSpec(containers=(Container("main", requests=requests),)), pod_count),)

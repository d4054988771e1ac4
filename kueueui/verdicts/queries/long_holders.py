"""The jobs that hold quota and are not expected to release it."""

from datetime import datetime
from typing import Literal

from django.db.models import Q

from kueueui.diagnosis.render.verdict import to_datetime
from kueueui.records.base import Timestamp
from kueueui.records.verdict import Ref, ResponseStruct
from kueueui.time_ranges import DAY
from kueueui.verdicts.models import Job
from kueueui.verdicts.queries.admissions import FlavorUsage, list_flavor_usage
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.store.serialization import decode_diagnosis

MAX_STARTUP_SECONDS = 600  # a job that waits for its checks or pods for longer is listed
MAX_RUN_SECONDS = 7 * DAY  # a job of any kind that runs for longer is listed


class LongHolder(ResponseStruct, frozen=True):
    job: Ref
    owner: str | None
    cluster_queue: str
    reason: Literal["no-running-pods", "no-job", "service", "over-a-week"]
    cause: str | None  # the code of its first cause
    usage: list[FlavorUsage]
    reserved_at: datetime | None


def list_long_holders(scope: Scope, now: Timestamp, namespace: str = "", queue: str = "") -> list[LongHolder]:
    """List the long holders in `scope`, those that have held the most GPU time and then CPU time first."""
    is_candidate = (
        Q(state="blocked")
        | Q(state="waiting", changed_at__lt=now - MAX_STARTUP_SECONDS)
        | Q(started_at__lt=now - MAX_RUN_SECONDS)
        | Q(diagnosis__contains='"long_running":true')
        | Q(diagnosis__contains='"orphan":true')
    )
    filters = {column: value for column, value in (("namespace", namespace), ("cluster_queue", queue)) if value}
    # The subquery uses the index of the holders. Without it, SQLite reads the row of each of a tenant's pending jobs.
    # Without the repeated `phase`, PostgreSQL searches the diagnosis of every job before the join.
    holder_ids = Job.objects.filter(phase="reserved").values("id")
    holders = Job.objects.visible_to(scope).filter(phase="reserved", id__in=holder_ids, **filters)
    rows = holders.filter(is_candidate).exclude(state="finished")
    ranked_holders = []
    for row in rows.defer("labels"):
        diagnosis = decode_diagnosis(row)
        held_seconds = now - (diagnosis.reserved_at or now)
        reason: Literal["no-running-pods", "no-job", "service", "over-a-week"]
        if row.state == "blocked" or (row.state == "waiting" and row.changed_at < now - MAX_STARTUP_SECONDS):
            reason = "no-running-pods"
        elif diagnosis.long_running:
            reason = "service"
        else:
            reason = "no-job" if diagnosis.orphan else "over-a-week"
        holder = LongHolder(
            job=diagnosis.ref,
            owner=row.owner or None,
            cluster_queue=row.cluster_queue,
            reason=reason,
            cause=row.cause or None,
            usage=list_flavor_usage(diagnosis.usage),
            reserved_at=to_datetime(diagnosis.reserved_at),
        )
        ranked_holders.append(((-row.gpus * held_seconds, -row.cpus * held_seconds, row.id), holder))
    return [holder for _, holder in sorted(ranked_holders, key=lambda pair: pair[0])]

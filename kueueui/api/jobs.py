"""Endpoints for verdicts, timelines and events."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial
from typing import Annotated

from django.http import HttpRequest
from ninja.params.functions import Path, Query

from kueueui.accounts.permissions import get_scope, get_scope_for_namespace
from kueueui.api.errors import build_not_found_error
from kueueui.api.pagination import DEFAULT_PAGE_SIZE, Cursor, Page, PageSize, build_list_page, build_page
from kueueui.api.router import ApiRouter, get_filter_parameters
from kueueui.diagnosis.render.verdict import to_datetime
from kueueui.records.verdict import Ref, ResponseStruct, Verdict
from kueueui.verdicts.queries.admissions import (
    AdmissionRow,
    Ending,
    FlavorUsage,
    decode_usage,
    find_visible_preemptor,
    list_flavor_usage,
    list_job_admissions,
)
from kueueui.verdicts.queries.filters import FILTERS, select_jobs
from kueueui.verdicts.queries.jobs import JobRow, decode_diagnosis, load_job_rows
from kueueui.verdicts.queries.timeline import (
    EntryType,
    TimelineRow,
    format_entry_message,
    select_timeline_entries,
    sort_timeline,
)
from kueueui.verdicts.queries.verdicts import VerdictReader, find_job
from kueueui.verdicts.scope import Scope

router = ApiRouter(tags=["Jobs"])

Kind = Annotated[str, Path(description="In lower case, such as job, jobset or pod.")]
Uid = Annotated[str, Query(description="Selects an earlier job, if the name was reused.")]


class TimelineEntry(ResponseStruct, frozen=True):
    """A change of verdict, or something that happened to a job."""

    at: datetime | None
    job: Ref
    type: EntryType
    state: str | None  # a verdict's state, or an event's "Normal" or "Warning"
    code: str | None
    message: str
    count: int
    preemptor: Ref | None  # the job that it was preempted for, if the caller may see that


class Admission(ResponseStruct, frozen=True):
    """One interval in which a job held quota."""

    workload: str
    local_queue: str
    cluster_queue: str
    usage: list[FlavorUsage]
    queued_at: datetime | None  # the submission, or the end of the previous admission
    reserved_at: datetime | None
    started_at: datetime | None
    ended_at: datetime | None
    ending: Ending | None
    estimated: bool  # its end was not observed
    eviction_reason: str | None
    preemptor: Ref | None


def _serialize_admission(scope: Scope, row: AdmissionRow) -> Admission:
    return Admission(
        workload=row.workload,
        local_queue=row.local_queue,
        cluster_queue=row.cluster_queue,
        usage=list_flavor_usage(decode_usage(row.usage)),
        queued_at=to_datetime(row.queued_at),
        reserved_at=to_datetime(row.reserved_at),
        started_at=to_datetime(row.started_at),
        ended_at=to_datetime(row.ended_at),
        ending=Ending(row.ending) if row.ending else None,
        estimated=row.is_estimated,
        eviction_reason=row.eviction_reason or None,
        preemptor=find_visible_preemptor(scope, row),
    )


def _serialize_entries(scope: Scope, rows: list[TimelineRow]) -> Iterator[TimelineEntry]:
    for row in rows:
        diagnosis = decode_diagnosis(row.job)
        yield TimelineEntry(
            at=to_datetime(row.at),
            job=diagnosis.ref,
            type=EntryType(row.type),
            state=row.state or None,
            code=row.code or None,
            message=format_entry_message(scope, row),
            count=row.count,
            preemptor=find_visible_preemptor(scope, row),
        )


def _get_job_or_404(scope: Scope, namespace: str, kind: str, name: str, uid: str) -> JobRow:
    if row := find_job(scope, namespace, kind, name, uid):
        return row
    raise build_not_found_error("job")


@router.register_endpoint("GET", "/jobs", Page[Verdict], filters=FILTERS)
def list_jobs(request: HttpRequest, cursor: Cursor = "", page_size: PageSize = DEFAULT_PAGE_SIZE) -> Page[Verdict]:
    """List jobs with their verdicts

    Returns jobs of every state, in the order in which they were first stored. A filter takes several values,
    repeated or with commas.
    """
    reader = VerdictReader(get_scope(request))

    def render_page(rows: list[JobRow]) -> list[Verdict]:
        return reader.render_verdicts(load_job_rows(reader.scope, [row.id for row in rows]))

    # Rows are wide, so sort only their ids, which a covering index has.
    jobs = select_jobs(reader.scope, get_filter_parameters(request)).only("id")
    return build_page(request, jobs, render_page, cursor, page_size)


@router.register_endpoint("GET", "/jobs/{namespace}/{kind}/{name}", Verdict, errors=[404])
def get_job(request: HttpRequest, namespace: str, kind: Kind, name: str, uid: Uid = "") -> Verdict:
    """Get one job's verdict

    A deleted job is kept for the retention period, with `deleted_at` set.
    """
    scope = get_scope_for_namespace(request, namespace)
    return VerdictReader(scope).render_jobs([_get_job_or_404(scope, namespace, kind, name, uid)])[0].verdict


@router.register_endpoint("GET", "/jobs/{namespace}/{kind}/{name}/admissions", Page[Admission], errors=[404])
def get_admissions(request: HttpRequest, namespace: str, kind: Kind, name: str, uid: Uid = "") -> Page[Admission]:
    """Get a job's admissions

    Each interval in which it held quota, oldest first.
    """
    scope = get_scope_for_namespace(request, namespace)
    rows = list_job_admissions(scope, _get_job_or_404(scope, namespace, kind, name, uid).id)
    return Page([_serialize_admission(scope, row) for row in rows])


@router.register_endpoint("GET", "/jobs/{namespace}/{kind}/{name}/timeline", Page[TimelineEntry], errors=[404])
def get_timeline(
    request: HttpRequest,
    namespace: str,
    kind: Kind,
    name: str,
    uid: Uid = "",
    cursor: Cursor = "",
    page_size: PageSize = DEFAULT_PAGE_SIZE,
) -> Page[TimelineEntry]:
    """Get a job's timeline

    Its verdicts, events, evictions and actions, oldest first.
    """
    scope = get_scope_for_namespace(request, namespace)
    entries = sort_timeline(_get_job_or_404(scope, namespace, kind, name, uid).timeline.all())
    return build_list_page(request, entries, partial(_serialize_entries, scope), cursor, page_size)


@router.register_endpoint("GET", "/events", Page[TimelineEntry], filters=FILTERS)
def list_events(
    request: HttpRequest,
    type: Annotated[EntryType, Query(description="The type of timeline entry.")] = EntryType.EVENT,
    cursor: Cursor = "",
    page_size: PageSize = DEFAULT_PAGE_SIZE,
) -> Page[TimelineEntry]:
    """List events

    The Kubernetes events of the jobs that match the filters, or their other timeline entries, last recorded first.
    They outlive the cluster's copies, and deleted jobs count unless `deleted` says otherwise.
    """
    scope = get_scope(request)
    entries = select_timeline_entries(scope).select_related("job").filter(type=type)
    if filters := get_filter_parameters(request):
        entries = entries.filter(job__in=select_jobs(scope, {"deleted": ["include"]} | filters))
    return build_page(request, entries, partial(_serialize_entries, scope), cursor, page_size, newest_first=True)

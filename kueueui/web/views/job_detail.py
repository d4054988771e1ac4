"""The job detail page."""

from itertools import groupby
from typing import Literal, NamedTuple, get_args

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.notifications.targets import build_job_target
from kueueui.records.base import ResourceList, Timestamp
from kueueui.records.verdict import QuotaRow, Ref, Stage, Verdict
from kueueui.scheduler.pod_requests import sum_usage_by_resource
from kueueui.simulation.estimates.messages import format_estimate
from kueueui.verdicts.queries.admissions import AdmissionRow, decode_usage, find_visible_preemptor, list_job_admissions
from kueueui.verdicts.queries.jobs import JobRow, find_job_revision
from kueueui.verdicts.queries.verdicts import VerdictReader, find_job, select_jobs_with_name
from kueueui.verdicts.scope import Scope
from kueueui.web.job_timeline import Timeline, build_timeline
from kueueui.web.polling import enable_polling, get_mirror_status, get_request_scope
from kueueui.web.queue_position import find_quota_holders, list_jobs_ahead, list_related_jobs
from kueueui.web.subscription_controls import build_subscription_control
from kueueui.web.url_builders import build_query_string

STAGES: tuple[Stage, ...] = get_args(Stage.__value__)
MAX_LISTED_COUNT = 10  # of admissions, and of other jobs with the same name

type StageStatus = Literal["passed", "current", "failed", "stopped", "upcoming"]


class StageProgress(NamedTuple):
    title: str
    status: StageStatus


class AdmissionItem(NamedTuple):
    row: AdmissionRow
    requests: ResourceList
    flavors: list[str]
    seconds: float
    preemptor: Ref | None


class Gauge(NamedTuple):
    """A QuotaRow, with its amounts as percentages of the bar's width."""

    row: QuotaRow
    requested: str
    available: str
    maximum: str


class FlavorQuota(NamedTuple):
    name: str
    gauges: list[Gauge]
    tone: str
    label: str
    exclusion_reason: str  # with gauges, it applies to only some of the pod sets


def _get_job_revision(request: HttpRequest, namespace: str, kind: str, name: str) -> object:
    """Return the job's revision, so that a change to the job itself bypasses the render throttle."""
    return find_job_revision(get_request_scope(request, namespace), namespace, name)


@enable_polling(interval=1, get_version=_get_job_revision)
def show_job(request: HttpRequest, namespace: str, kind: str, name: str) -> HttpResponse:
    scope = get_request_scope(request, namespace)
    row = find_job(scope, namespace, kind, name, request.GET.get("uid", ""))
    if row is None:
        return render(request, "jobs/not_found.html", {"name": name}, status=404)
    reader = VerdictReader(scope)
    [job] = reader.render_jobs([row])
    verdict, diagnosis = job.verdict, job.diagnosis
    now = get_mirror_status(request).now
    pending_queue = reader.pending_queues.get(diagnosis.cluster_queue)
    timeline = build_timeline(scope, row, now)
    other_rows = select_jobs_with_name(scope, namespace, kind, name).exclude(id=row.id)[:MAX_LISTED_COUNT]
    context = {
        "verdict": verdict,
        "diagnosis": diagnosis,
        "first_cause": row.cause,
        "tone": "unknown" if (verdict.state, row.cause) == ("waiting", "unknown") else verdict.state,
        "estimate": verdict.start_estimate and format_estimate(verdict.start_estimate, now),
        "labels": sorted(diagnosis.labels.items()),
        "queue_exists": diagnosis.phase != "unqueued" or diagnosis.cluster_queue in reader.renderer.shared_state.queues,
        "stages": _build_stage_progress(verdict, timeline),
        "flavors": _build_flavor_quotas(verdict),
        "jobs_ahead": list_jobs_ahead(reader, job),
        "pending_count": len(pending_queue) if pending_queue else 0,
        "holders": find_quota_holders(reader, job),
        "related_jobs": list_related_jobs(reader, job),
        "timeline": timeline,
        "admissions": _list_admissions(scope, row, now),
        "same_name_jobs": [other.verdict for other in reader.render_jobs(other_rows)],
        "subscription": row.state != "finished" and build_subscription_control(request, build_job_target(row), now),
        "absolute_url": _build_absolute_url(request)
        + build_query_string({"uid": verdict.uid} if row.deleted_at else {}),
    }
    return render(request, "jobs/detail.html", context)


def _build_absolute_url(request: HttpRequest) -> str:
    public_url: str = settings.KUEUEUI_PUBLIC_URL
    return public_url + request.path_info if public_url else request.build_absolute_uri(request.path)


def _build_stage_progress(verdict: Verdict, timeline: Timeline) -> list[StageProgress]:
    """Return each stage's status. A job that ended without success stopped at the stage of its last verdict."""
    stage, last_verdict = verdict.stage, timeline.last_verdict
    status: StageStatus = "current"
    if verdict.state == "finished":
        status = "passed" if verdict.outcome == "succeeded" else "failed" if verdict.outcome == "failed" else "stopped"
    if status in ("failed", "stopped") and last_verdict and last_verdict.code in CAUSE_REGISTRY:
        stage = CAUSE_REGISTRY[last_verdict.code].stage
        if verdict.started_at and stage != "pods":  # the verdict preceded the admission, or followed an eviction
            stage = verdict.stage
        elif not verdict.workload:
            stage = "workload"
    index = STAGES.index(stage)
    return [
        StageProgress(name.title(), "passed" if position < index else status if position == index else "upcoming")
        for position, name in enumerate(STAGES)
    ]


def _list_admissions(scope: Scope, job: JobRow, now: Timestamp) -> list[AdmissionItem]:
    items = []
    for row in list_job_admissions(scope, job.id)[: -MAX_LISTED_COUNT - 1 : -1]:
        usage = decode_usage(row.usage)
        flavors = list(dict.fromkeys(flavor for (flavor, _), _ in usage))
        seconds = (row.ended_at or now) - row.reserved_at
        items.append(
            AdmissionItem(row, sum_usage_by_resource(usage), flavors, seconds, find_visible_preemptor(scope, row))
        )
    return items


def _build_gauge(row: QuotaRow) -> Gauge:
    scale = max(row.requested, row.maximum) or 1
    return Gauge(row, *(f"{max(0, value) / scale:.1%}" for value in (row.requested, row.available, row.maximum)))


def _build_flavor_quotas(verdict: Verdict) -> list[FlavorQuota]:
    exclusions = {exclusion.flavor: exclusion.reason for exclusion in verdict.flavors_ruled_out}
    flavors = []
    for name, group in groupby(verdict.quota, lambda row: row.flavor):
        rows = list(group)
        if any(row.requested > row.maximum for row in rows):
            tone, label = "blocked", "Never enough"
        elif any(row.requested > row.available for row in rows):
            tone, label = "waiting", "Too little free"
        else:
            tone, label = "success", "Enough free"
        flavors.append(FlavorQuota(name, [_build_gauge(row) for row in rows], tone, label, exclusions.pop(name, "")))
    return flavors + [FlavorQuota(name, [], "plain", "Ruled out", reason) for name, reason in exclusions.items()]

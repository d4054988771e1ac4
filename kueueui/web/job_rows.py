"""Formats the rows of the job list in Python, because template logic is several times slower."""

from typing import NamedTuple

from django.utils.html import format_html

from kueueui.formatting import format_number
from kueueui.records.base import Timestamp
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.verdict import Verdict
from kueueui.verdicts.queries.job_groups import JobGroup
from kueueui.verdicts.queries.verdicts import RenderedJob
from kueueui.web.templatetags.ui import build_job_url, format_requests, get_cause_title, render_state_badge
from kueueui.web.time_elements import render_elapsed_time, render_future_time, render_relative_time
from kueueui.web.url_builders import build_sweep_url

_RESPONSIBLE_ROLE_LABELS = {"admin": "An admin must act", "submitter": "The submitter must act"}


class JobRow(NamedTuple):
    """The cells of one row. templates/jobs/list.html unpacks the fields by position."""

    id: str
    href: str
    name: str
    subtitle: str
    badge: str
    reason: str
    status_detail: str
    local_queue: str
    cluster_queue: str
    requests: tuple[str, str, str]  # the scarcest resource, a separator and the other resources
    priority: str
    priority_class: str
    age: str


def build_job_row(job: RenderedJob, now: Timestamp) -> JobRow:
    row, diagnosis, verdict = job
    codes = [cause.code for cause in verdict.causes]
    reason = get_cause_title(codes[0]) if codes else diagnosis.outcome
    if len(codes) > 1:
        reason += f" +{len(codes) - 1}"
    return JobRow(
        id=str(row.id),
        href=build_job_url(verdict),
        name=diagnosis.name,
        subtitle=_format_subtitle(diagnosis.kind, diagnosis),
        badge=render_state_badge(verdict.state, *codes[:1]),
        reason=reason,
        status_detail=_render_status_detail(verdict, now),
        local_queue=diagnosis.local_queue,
        cluster_queue=" on ".join(filter(None, (diagnosis.cluster_queue, diagnosis.worker_cluster))),
        requests=format_requests(diagnosis.requests).partition(" · "),
        priority="" if diagnosis.priority is None else format_number(diagnosis.priority),
        priority_class=diagnosis.priority_class,
        age=render_elapsed_time(diagnosis.created_at, now),
    )


def build_group_row(group: JobGroup, now: Timestamp) -> JobRow:
    """Build the row of a sweep from that of its most stuck job, or else the row of the group's only job."""
    row, diagnosis = build_job_row(group.example, now), group.example.diagnosis
    if group.job_count == 1:
        return row
    return row._replace(
        href=build_sweep_url(diagnosis),
        name=diagnosis.sweep,
        subtitle=_format_subtitle(f"{group.job_count:,} jobs of a sweep", diagnosis),
        reason=row.reason if group.example.verdict.causes else "",
        status_detail=group.summary,
        age=render_elapsed_time(group.created_at, now),
    )


def _format_subtitle(noun: str, diagnosis: JobDiagnosis) -> str:
    return f"{noun} in {diagnosis.namespace}" + (f" · {diagnosis.owner}" if diagnosis.owner else "")


def _render_status_detail(verdict: Verdict, now: Timestamp) -> str:
    position = f"Position {verdict.position:,}" if verdict.position else ""
    if verdict.start_estimate:
        prefix = f"{position}, " if position else ""
        return format_html("{}likely {}", prefix, render_future_time(verdict.start_estimate.likely, now))
    if verdict.causes:
        return _RESPONSIBLE_ROLE_LABELS.get(verdict.who, position)
    removal_label = "Last seen" if verdict.outcome == "unknown" else "Deleted"
    timestamps = {removal_label: verdict.deleted_at, "Ended": verdict.finished_at, "Started": verdict.started_at}
    for label, timestamp in timestamps.items():
        if timestamp:
            return format_html("{} {}", label, render_relative_time(timestamp, now))
    return ""

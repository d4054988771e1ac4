"""The manifest check page. Responses never echo the manifest, because it may contain secrets."""

from itertools import zip_longest
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_http_methods

from kueueui.accounts.permissions import get_scope
from kueueui.records.check_result import INCOMPLETE_MESSAGE, Trial
from kueueui.records.verdict import Ref
from kueueui.simulation.check.tables import Table, build_what_if_tables
from kueueui.simulation.estimates.messages import format_estimate
from kueueui.verdicts.check import InputError, OutOfScope, check_manifest
from kueueui.verdicts.queries.queues import list_visible_local_queues
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.simulation_limits import SimulationRefused
from kueueui.web.replay_form import build_replay_context, start_replay

MAX_DISPLAYED_JOBS = 50
# Tone and label, by outlook.
_OUTLOOK_BADGES = {
    "starts": ("success", "Would start now"),
    "waits": ("waiting", "Would wait"),
    "never": ("blocked", "Would never start"),
    "unknown": ("unknown", "Not known"),
}


def build_result_context(manifest: str, scope: Scope, namespace: str) -> dict[str, Any]:
    try:
        result = check_manifest(manifest.encode(), scope, namespace)
    except InputError as error:
        return {"error": error.cause, "line_number": error.line}
    except (OutOfScope, SimulationRefused) as error:
        return {"error": str(error)}

    def format_job_estimate(job: Trial) -> str:
        return format_estimate(job.start_estimate, result.as_of.timestamp()) if job.start_estimate else ""

    input_jobs = {Ref(job.kind, job.namespace, job.name) for job in result.jobs}  # these have no page

    def list_related_jobs(job: Trial) -> list[tuple[Ref, str, bool]]:
        """Return each job that `job` would preempt or wait behind, with that relation and whether it has a page."""
        relations = {"Would be preempted": job.preempts, "Ahead in the queue": job.ahead}
        return [(ref, relation, ref not in input_jobs) for relation, refs in relations.items() for ref in refs]

    tables = [table.truncate_rows(MAX_DISPLAYED_JOBS) for table in build_what_if_tables(result)]
    outlooks = [job.outlook for job in result.jobs]
    jobs = list(result.jobs)
    if len(jobs) > MAX_DISPLAYED_JOBS:
        # Truncation must not hide the jobs that would never start.
        jobs = sorted(jobs, key=lambda job: job.outlook != "never")[:MAX_DISPLAYED_JOBS]
    return {
        "result": result,
        "incomplete_message": INCOMPLETE_MESSAGE,
        "outlook_counts": [
            (*badge, outlooks.count(outlook)) for outlook, badge in _OUTLOOK_BADGES.items() if outlook in outlooks
        ],
        "checked_jobs": [
            (job, *_OUTLOOK_BADGES[job.outlook], format_job_estimate(job), list_related_jobs(job)) for job in jobs
        ],
        "tables": [(table, _list_labelled_rows(table)) for table in tables],
        "changes": result.changed[:MAX_DISPLAYED_JOBS],
    }


def _choose_default_namespace(scope: Scope, queue_namespaces: list[str]) -> str:
    """Return kubectl's default, unless the user cannot see it or has LocalQueues in only one namespace."""
    if len(queue_namespaces) != 1 and scope.can_see("default"):
        return "default"
    return min(queue_namespaces or scope.tenants or (), default="")


@require_http_methods(["GET", "HEAD", "POST"])
def show_check(request: HttpRequest) -> HttpResponse:
    scope = get_scope(request)
    queues = list_visible_local_queues(scope)
    namespaces = sorted({queue.namespace for queue in queues})
    default_namespace = _choose_default_namespace(scope, namespaces)
    context: dict[str, Any] = {
        "namespaces": namespaces,
        "namespace": default_namespace,
        "example_queue": next((queue for queue in queues if queue.active and queue.active.status), None),
        "can_replay": scope.is_cluster_wide,
        **build_replay_context(request),
    }
    if request.method == "POST":
        context["namespace"] = request.POST.get("namespace", "").strip() or default_namespace
        # A form submits each line break as CRLF, which must not count twice towards the size limit.
        manifest = request.POST.get("manifest", "").replace("\r\n", "\n")
        if context["is_replay"]:
            result = start_replay(request, scope, manifest, context["namespace"])
        else:
            result = build_result_context(manifest, scope, context["namespace"])
        if isinstance(result, HttpResponse):
            return result
        context |= result
    return render(request, "check/result.html" if "HX-Request" in request.headers else "check/page.html", context)


def _list_labelled_rows(table: Table) -> list[tuple[list[tuple[str, str]], Ref | None]]:
    """Return each row as (column name, cell) pairs, with its job if it has one."""
    rows = [list(zip(table.header, row, strict=True)) for row in table.rows]
    return list(zip_longest(rows, table.jobs[: len(rows)]))

"""The page of one sweep."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from kueueui.notifications.targets import build_sweep_target
from kueueui.simulation.estimates.messages import format_estimate
from kueueui.verdicts.queries.filters import sort_jobs
from kueueui.verdicts.queries.sweep_report import build_sweep_report
from kueueui.verdicts.queries.sweeps import SweepKey, select_sweep_jobs
from kueueui.verdicts.queries.verdicts import VerdictReader
from kueueui.web.polling import enable_polling, get_mirror_status, get_request_scope
from kueueui.web.subscription_controls import build_subscription_control
from kueueui.web.url_builders import build_job_list_url

MAX_LISTED_JOBS = 50


@enable_polling()
def show_sweep(request: HttpRequest, namespace: str) -> HttpResponse:
    key = SweepKey(namespace, request.GET.get("name", ""), request.GET.get("owner", "").lower())
    reader, now = VerdictReader(get_request_scope(request, namespace)), get_mirror_status(request).now
    jobs = select_sweep_jobs(reader.scope, key)
    # PostgreSQL rejects NUL in text.
    newest_row = jobs.order_by("id").last() if key.name and "\0" not in "".join(key) else None
    if newest_row is None:
        return render(request, "jobs/not_found.html", {"name": key.name}, status=404)
    report = build_sweep_report(reader, key, now)
    estimate = report.forecast and report.forecast.estimate
    context = {
        "key": key,
        "report": report,
        "counts": report.counts,
        "estimate": estimate and format_estimate(estimate, now),
        "jobs": reader.render_jobs(sort_jobs(jobs.filter(deleted_at=None), "state")[:MAX_LISTED_JOBS]),
        "jobs_url": build_job_list_url(**key.filters),
        "subscription": build_subscription_control(request, build_sweep_target(newest_row), now),
    }
    return render(request, "jobs/sweep.html", context)

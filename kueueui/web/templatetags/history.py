"""Template filters and tags for the history and usage pages."""

from collections.abc import Iterable
from datetime import datetime

from django import template

from kueueui.formatting import format_duration, format_resource_hours
from kueueui.scheduler.pod_requests import sum_resources
from kueueui.verdicts.queries.admissions import FlavorUsage
from kueueui.verdicts.queries.moments import PastHolder, PastWaiter
from kueueui.web import url_builders
from kueueui.web.charts import get_wait_title
from kueueui.web.templatetags.ui import format_requests

register = template.Library()

register.filter("format_resource_hours", format_resource_hours)
register.filter("get_wait_title", get_wait_title)


@register.filter
def format_flavor_usage(usage: Iterable[FlavorUsage]) -> str:
    return format_requests(sum_resources(((item.resource, round(item.amount * 1000)),) for item in usage))


@register.filter
def format_fraction(part: float, total: float) -> str:
    return "–" if not (part and total) else "<1%" if part / total < 0.005 else f"{part / total:.0%}"  # noqa: RUF001


@register.simple_tag
def format_time_between(start: datetime | None, end: datetime) -> str:
    return format_duration((end - (start or end)).total_seconds())


@register.simple_tag
def build_past_job_url(item: PastHolder | PastWaiter) -> str:
    job = item.job
    return url_builders.build_job_url(job.namespace or "", job.kind, job.name, item.uid or "") if job else ""

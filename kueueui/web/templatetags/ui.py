"""Template filters and tags that all pages share."""

from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

from django import template
from django.conf import settings
from django.templatetags.static import static
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from kueueui import formatting
from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.mirror.status import Status
from kueueui.records.base import ResourceList, Timestamp
from kueueui.records.verdict import Action, Verdict
from kueueui.verdicts.queries.clusters import is_manager
from kueueui.web import polling, time_elements, url_builders
from kueueui.web.glossary import GLOSSARY

register = template.Library()

register.filter("format_duration", formatting.format_duration)
register.filter("format_count", formatting.format_count)
register.filter("format_list", formatting.format_list)
register.filter("format_resource_label", formatting.format_resource_label)
register.filter("format_row_amount", formatting.format_row_amount)
register.filter("render_absolute_time", time_elements.render_absolute_time)
register.filter("build_preview_url", url_builders.build_preview_url)
register.filter("build_class_jobs_url", url_builders.build_class_jobs_url)
register.filter("build_sweep_url", url_builders.build_sweep_url)
register.filter("build_query_string", url_builders.build_query_string)
register.simple_tag(url_builders.build_url, name="build_url")
register.simple_tag(cache(static), name="get_static_url")

_ACTION_LABELS = {
    "create-priority-class": "Create the class",
    "create-local-queue": "Create the queue",
    "resume-queue": "Resume the queue",
    "reactivate": "Reactivate",
    "deactivate": "Deactivate the blocker",
    "change-queue": "Change the queue",
    "change-priority-class": "Change the class",
}
_NAVIGATION_VIEW_NAMES = (
    "home",
    "jobs",
    "queues",
    "capacity",
    "usage",
    "clusters",
    "classes",
    "check",
    "console",
    "status",
)
_NUMBER_SUFFIXES = (("B", 1e9), ("M", 1e6), ("k", 1e3))


@register.filter
def format_number(value: float, digits: int = 1) -> str:
    return formatting.format_number(value, digits)


@register.filter
def format_compact_number(value: float) -> str:
    """Format `value` in a few characters, such as "2.5", "1,204" or "1.8M"."""
    if value >= 100_000:
        suffix, unit = next((suffix, unit) for suffix, unit in _NUMBER_SUFFIXES if value >= unit)
        return formatting.format_number(value / unit, 1 if value < 10 * unit else 0) + suffix
    return formatting.format_number(value, 1 if value < 10 else 0)


@register.filter
def format_requests(requests: ResourceList | dict[str, float]) -> str:
    """Format a ResourceList (milli-units) or a Verdict's requests (units), such as "4 GPUs · 8 CPU · 36 GiB"."""
    if isinstance(requests, dict):
        requests = tuple((resource, round(units * 1000)) for resource, units in requests.items())
    return " · ".join(
        (formatting.format_amount if resource == "memory" else formatting.format_resource_amount)(resource, value)
        for resource, value in formatting.sort_resources(requests)
        if value and resource != "pods"
    )


@register.filter
def get_cause_title(code: str) -> str:
    return CAUSE_REGISTRY[code].title if code in CAUSE_REGISTRY else code


@register.filter
def get_action_label(action: Action) -> str:
    """Return the label of the button that opens the preview of `action`."""
    return _ACTION_LABELS.get(action.name, "Fix")


@register.filter
def build_job_url(job: Any) -> str:
    """Return the job page's URL. `job` is any object with `namespace`, `kind` and `name` attributes."""
    is_deleted = isinstance(job, Verdict) and (job.deleted_at or job.outcome == "deleted")  # its name may be reused
    return url_builders.build_job_url(job.namespace or "", job.kind, job.name, job.uid if is_deleted else "")


@register.simple_tag(takes_context=True)
def render_relative_time(context: template.Context, timestamp: Timestamp | datetime | None) -> str:
    return time_elements.render_relative_time(timestamp, get_mirror_status(context).now) if timestamp else ""


@register.simple_tag(takes_context=True)
def render_future_time(context: template.Context, timestamp: Timestamp | datetime) -> str:
    return time_elements.render_future_time(timestamp, get_mirror_status(context).now)


@register.simple_tag(takes_context=True)
def render_elapsed_time(context: template.Context, timestamp: Timestamp | datetime | None) -> str:
    return time_elements.render_elapsed_time(timestamp, get_mirror_status(context).now) if timestamp else ""


@register.simple_tag
@cache
def render_term(term: str, label: str = "") -> SafeString:
    """Render `label`, or else `term`, with the GLOSSARY definition of `term` as its tooltip."""
    return format_html('<dfn class="term" tabindex="0" aria-description="{}">{}</dfn>', GLOSSARY[term], label or term)


@register.simple_tag
@cache
def render_state_badge(state: str, first_cause: str = "") -> SafeString:
    # A wait with an unknown cause must not look like one that resolves without intervention.
    tone, label = ("unknown", "Unclear") if (state, first_cause) == ("waiting", "unknown") else (state, state.title())
    return format_html('<span class="badge {}">{}</span>', tone, label)


@register.simple_tag
def render_command(command: str) -> SafeString:
    return format_html(
        '<div class="command"><pre><code>{}</code></pre>'
        '<button class="button quiet small icon i-copy" type="button" data-copy>Copy</button></div>',
        command,
    )


@register.simple_tag
def render_bar(total: float, **values_by_css_class: float) -> SafeString:
    """Render a stacked bar. It is hidden from screen readers, so the template must also give the values as text."""
    offset, segments = 0.0, []
    for css_class, value in values_by_css_class.items():
        width = min(100 * max(value, 0) / total if total > 0 else 0, 100 - offset)
        segments.append((css_class, f"{offset:.1f}", f"{width:.1f}"))
        offset += width
    rectangles = format_html_join("", '<rect class="{}" x="{}%" width="{}%" height="100%"/>', segments)
    return format_html('<svg class="bar" aria-hidden="true">{}</svg>', rectangles)


@register.simple_tag(takes_context=True)
def get_mirror_status(context: template.Context) -> Status:
    return polling.get_mirror_status(context["request"])


@register.simple_tag
def get_data_source() -> str:
    return settings.KUEUEUI_SOURCE


@register.simple_tag
def get_cluster_name() -> str:
    return settings.KUEUEUI_CLUSTER_NAME


class InitialSyncProgress(NamedTuple):
    completed: int
    total: int
    text: str


@register.simple_tag(takes_context=True)
def get_initial_sync_progress(context: template.Context) -> InitialSyncProgress:
    mirror, progress = get_mirror_status(context), polling.get_diagnosis_progress(context["request"])
    if progress.total_jobs:
        completed, total, phase = progress.diagnosed_jobs, progress.total_jobs, "Computing verdicts"
    else:
        completed, total, phase = mirror.received_count, mirror.expected_count, "Listing objects"
    return InitialSyncProgress(completed, total, f"{phase}: {completed / total:.0%}." if total else "")


class NavigationItem(NamedTuple):
    name: str
    title: str
    href: str
    is_current: bool


@register.simple_tag(takes_context=True)
def get_navigation_items(context: template.Context) -> list[NavigationItem]:
    request = context["request"]
    is_under_queues = request.resolver_match and request.resolver_match.url_name in ("queue-editor", "replay")
    path = url_builders.build_url("queues") if is_under_queues else request.path
    return [
        NavigationItem(name, name.title(), href, is_current=path == href if name == "home" else path.startswith(href))
        for name in _NAVIGATION_VIEW_NAMES
        if (href := url_builders.build_url(name)) and (name != "clusters" or is_manager(get_mirror_status(context)))
    ]

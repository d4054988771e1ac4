"""Builds the URLs of pages."""

from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import urlencode

from django.urls import NoReverseMatch, get_script_prefix, reverse

from kueueui.diagnosis.rules.priority import POD_PRIORITY_CLASS_KIND
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.verdict import Action
from kueueui.verdicts.queries.priority_classes import ClassUse


def build_url(view_name: str, *args: str) -> str:
    """Reverse `view_name`, or return "" if `args` match no route, as with an invalid object name from a file."""
    return _reverse_cached(get_script_prefix(), view_name, args)


@lru_cache(maxsize=4096)
def _reverse_cached(script_prefix: str, view_name: str, args: tuple[str, ...]) -> str:
    # `script_prefix` is only part of the cache key: reverse() reads the prefix itself.
    try:
        return reverse(view_name, args=args)
    except NoReverseMatch:
        return ""


def build_job_url(namespace: str, kind: str, name: str, uid: str = "") -> str:
    """Return the URL of a job's page. Without `uid`, it shows whichever job had the name last."""
    path = build_url("job", namespace, kind.lower(), name)
    return path + build_query_string({"uid": uid}) if path and uid else path


def build_sweep_url(job: JobDiagnosis) -> str:
    """Return the URL of the sweep that `job` belongs to."""
    return build_url("sweep", job.namespace) + build_query_string(
        {"name": job.sweep} | ({"owner": job.owner} if job.owner else {})
    )


def build_query_string(parameters: Mapping[str, str]) -> str:
    return f"?{urlencode(parameters, safe=',/')}" if parameters else ""


def build_job_list_url(**filters: str) -> str:
    return build_url("jobs") + build_query_string(filters)


def build_class_jobs_url(usage: ClassUse) -> str:
    """Return the URL of the list of the jobs that `usage` counts."""
    filter_name = "pod_priority_class" if usage.kind == POD_PRIORITY_CLASS_KIND else "workload_priority_class"
    return build_job_list_url(**{filter_name: usage.name}, state="blocked,waiting,running")


def build_preview_url(action: Action | None) -> str:
    """Return the URL of the console's preview of `action`, or "" if there is none."""
    if action and (path := build_url("console-action", action.name)):
        return path + build_query_string(action.parameters)
    return ""

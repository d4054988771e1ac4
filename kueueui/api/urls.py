"""URL configuration of the REST API at /api/v1/."""

from django.urls import URLPattern, include, path, re_path
from django.views.decorators.http import require_safe
from ninja.openapi.views import openapi_json

from kueueui.api.docs import show_docs
from kueueui.api.errors import register_error_handlers, reject_unknown_path, wrap_method_errors
from kueueui.api.openapi import Api

ROUTERS = [
    "kueueui.api.jobs.router",
    "kueueui.api.export.router",
    "kueueui.api.check.router",
    "kueueui.api.queues.router",
    "kueueui.api.capacity.router",
    "kueueui.api.usage.router",
    "kueueui.api.replays.router",
    "kueueui.api.triage.router",
    "kueueui.api.priority_classes.router",
    "kueueui.api.clusters.router",
    "kueueui.api.status.router",
    "kueueui.api.actions.router",
    "kueueui.api.audit.router",
]

api = Api(
    title="kueueui",
    version="1",
    description="Why each Kueue job is pending. Responses are limited to the caller's visible namespaces.",
    urls_namespace="api",
    openapi_url=None,
)
register_error_handlers(api)
for router in ROUTERS:
    api.add_router("", router)

_patterns = [pattern for pattern in api.urls[0] if isinstance(pattern, URLPattern)]
for pattern in _patterns:
    pattern.callback = reject_unknown_path if pattern.name == "api-root" else wrap_method_errors(pattern.callback)

urlpatterns = [
    path("api/v1/openapi.json", wrap_method_errors(require_safe(openapi_json)), {"api": api}, name="api-document"),
    path("api/v1/docs", wrap_method_errors(require_safe(show_docs)), {"api": api}, name="api-docs"),
    path("api/v1/", include((_patterns, "api"))),
    re_path("^api/", reject_unknown_path),
]

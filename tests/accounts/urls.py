"""Test URLconf: the real sign-in URLs, a health probe, and a view that returns the request's actor and scope."""

from django.http import JsonResponse
from django.urls import include, path
from django.views.decorators.csrf import csrf_exempt

from kueueui.accounts.permissions import get_actor, get_scope, get_scope_for_namespace


@csrf_exempt  # like django-ninja's views
def show_identity(request, namespace=None):
    scope = get_scope_for_namespace(request, namespace) if namespace else get_scope(request)
    return JsonResponse({"name": get_actor(request).name, "tenants": scope.tenants})


urlpatterns = [
    path("", include("kueueui.accounts.urls")),
    path("", show_identity, name="home"),
    path("page/", show_identity, name="page"),
    path("api/whoami", show_identity),
    path("api/whoami/<namespace>", show_identity),
    path("metrics", show_identity),
    path("healthz", lambda request: JsonResponse({})),
]

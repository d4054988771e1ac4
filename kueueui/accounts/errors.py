"""Error responses: JSON for API requests, HTML for pages."""

from django.conf import settings
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render

RELOAD_SECONDS = 5


def build_api_error(status: int, code: str, message: str) -> JsonResponse:
    """Return a response in the format that all REST errors share."""
    return JsonResponse({"error": {"code": code, "message": message}}, status=status)


def is_api_request(request: HttpRequest) -> bool:
    return request.path_info.startswith("/api/") or request.path_info.rstrip("/") == "/metrics"


def render_error(request: HttpRequest, status: int, code: str, heading: str, message: str) -> HttpResponse:
    if is_api_request(request):
        return build_api_error(status, code, f"{heading}. {message}")
    is_outage = code == "cluster_unavailable"
    reloads = is_outage and request.method == "GET"
    context = {
        "heading": heading,
        "message": message,
        "reloads": reloads,
        "offers_sign_out": is_outage and settings.SESSION_COOKIE_NAME in request.COOKIES,
        "offers_operator_token": is_outage and bool(settings.KUEUEUI_OPERATOR_TOKEN),
    }
    response = render(request, "accounts/error.html", context, status=status)
    if reloads:
        response["Refresh"] = RELOAD_SECONDS
    return response


def handle_csrf_failure(request: HttpRequest, reason: str = "") -> HttpResponse:
    message = "Reload the page and try again. A program should send its token as Authorization: Bearer."
    return render_error(request, 403, "csrf_failed", "The request's CSRF check failed", message)

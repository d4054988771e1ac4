"""Middleware for the URL prefix and for authentication.

Every path that is not exempted here requires credentials, so a new view is protected by default.
"""

import logging
from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.middleware.csrf import CsrfViewMiddleware
from django.urls import reverse
from django.utils.cache import patch_cache_control, patch_vary_headers
from django.utils.encoding import escape_uri_path

from kueueui.accounts import sessions, token_auth
from kueueui.accounts.errors import build_api_error, is_api_request, render_error
from kueueui.accounts.throttling import TooManyAttempts
from kueueui.cluster.errors import ClusterError

logger = logging.getLogger(__name__)

PROBE_PATHS = ("/healthz", "/readyz")
# The link in a notification. Its signed token is the credential, and a mail client posts to it without cookies.
UNSUBSCRIBE_PATH_PREFIX = "/notifications/stop/"
SESSION_PATH_PREFIXES = ("/sign-in/", "/sign-out/")


class UrlPrefixMiddleware:
    """Serves the dashboard under its URL prefix, whether or not the reverse proxy strips the prefix."""

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        settings.SECRET_KEY  # noqa: B018 - Django validates the key on access; fail at startup if it is empty.
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        prefix = settings.FORCE_SCRIPT_NAME
        if prefix and f"{request.path_info}/".startswith(f"{prefix}/"):
            request.path_info = request.path_info.removeprefix(prefix) or "/"
            request.path = prefix + request.path_info
        if request.path_info in (*PROBE_PATHS, "/metrics"):
            # Kubelets and Prometheus send the pod IP as Host, which ALLOWED_HOSTS cannot list in advance.
            request.META["HTTP_HOST"] = "localhost"
        return self.get_response(request)


class AuthenticationMiddleware:
    """Sets `request.actor`, enforces CSRF protection and rejects unauthenticated requests."""

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response
        self._csrf_middleware = CsrfViewMiddleware(get_response)

    def __call__(self, request: HttpRequest) -> HttpResponse:
        if request.path_info in PROBE_PATHS:
            return self.get_response(request)
        try:
            response = self._authenticate_request(request) or self.get_response(request)
        except (ClusterError, TooManyAttempts) as error:
            response = _build_error_response(request, error)
        if "max-age" not in response.get("Cache-Control", ""):
            # A browser's Back button shows a stored response without revalidating it, even after sign-out.
            directive = "no_cache" if get_bearer_token(request) else "no_store"
            patch_cache_control(response, private=True, **{directive: True})
        patch_vary_headers(response, ["Authorization", "Cookie"])
        return response

    def process_view(self, request: HttpRequest, callback: Any, *args: Any) -> Any:
        # django-ninja marks its views csrf_exempt, but they accept session cookies. Omit `callback` to ignore the mark.
        return self._csrf_middleware.process_view(request, self.get_response, *args)

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        return _build_error_response(request, error) if isinstance(error, ClusterError | TooManyAttempts) else None

    def _authenticate_request(self, request: HttpRequest) -> HttpResponse | None:
        """Set `request.actor`. Return a 401 or a redirect to stop the request, or None to continue."""
        if request.path_info.startswith(UNSUBSCRIBE_PATH_PREFIX):
            request.csrf_processing_done = True  # type: ignore[attr-defined]
            request.actor = None  # type: ignore[attr-defined]
            return None
        is_session_path = request.path_info.startswith(SESSION_PATH_PREFIXES)
        if is_session_path and _is_same_origin(request):
            # The Origin header suffices. The form's CSRF token is outdated if another tab has signed in since.
            request.csrf_processing_done = True  # type: ignore[attr-defined]
        if token := get_bearer_token(request):
            # Browsers never attach a bearer token automatically, so the request cannot be a cross-site forgery.
            request.csrf_processing_done = True  # type: ignore[attr-defined]
            actor = token_auth.authenticate_token(request, token)
        elif "token" in request.GET and request.method == "GET" and not is_api_request(request):
            return _sign_in_from_link(request)
        else:
            actor = None if is_session_path else sessions.get_actor(request)
        request.actor = actor  # type: ignore[attr-defined]
        if actor or is_session_path:
            return None
        if token or is_api_request(request) or "HX-Request" in request.headers:
            message = "The token is not valid." if token else "Sign in, or send a token as Authorization: Bearer."
            response = build_api_error(401, "unauthorized", message)
            response["WWW-Authenticate"] = "Bearer"
            return response
        query = {"next": request.get_full_path()} if request.method == "GET" else {}
        return HttpResponseRedirect(reverse("sign-in", query=query))


def _build_error_response(request: HttpRequest, error: ClusterError | TooManyAttempts) -> HttpResponse:
    if isinstance(error, TooManyAttempts):
        response = render_error(request, 429, "too_many_attempts", "Signing in is paused", str(error))
        response["Retry-After"] = error.retry_after
        return response
    logger.warning("Cannot authenticate or authorize the request: %s", error)
    # Omit the API server's message: it may name a namespace, and the caller may be unauthenticated.
    reason = "The dashboard lacks a right that it needs to ask" if error.status == 403 else "It did not answer"
    message = f"{reason}, so nothing is shown. If this lasts, the dashboard's log has the details."
    response = render_error(request, 503, "cluster_unavailable", "The cluster cannot confirm your rights", message)
    response["Retry-After"] = 5
    return response


def _is_same_origin(request: HttpRequest) -> bool:
    return request.headers.get("Origin") in (f"{request.scheme}://{request.get_host()}", *settings.CSRF_TRUSTED_ORIGINS)


def get_bearer_token(request: HttpRequest) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _sign_in_from_link(request: HttpRequest) -> HttpResponse:
    """Handle the `?token=` link that `serve` prints.

    Only the operator token is accepted, because URLs are recorded in access logs and browser history.
    """
    query = request.GET.copy()
    del query["token"]
    next_url = escape_uri_path(request.path) + (f"?{query.urlencode()}" if query else "")
    if actor := token_auth.authenticate_token(request, request.GET["token"], operator_only=True):
        return sessions.start_session(request, actor, next_url)
    return HttpResponseRedirect(reverse("sign-in", query={"next": next_url, "problem": "link"}))

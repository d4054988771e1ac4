"""Views for token sign-in and for sign-out."""

from contextlib import suppress

import jwt
from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_http_methods, require_POST

from kueueui.accounts import sessions, token_auth
from kueueui.cluster.errors import ClusterError

STALE_LINK_MESSAGE = "That link is no longer valid. Use the one that kueueui printed when it last started."


@sensitive_post_parameters()
@require_http_methods(["GET", "HEAD", "POST"])
def sign_in(request: HttpRequest) -> HttpResponse:
    next_url = request.GET.get("next", "")
    if request.method != "POST":
        with suppress(ClusterError):  # during an outage, the operator must still be able to sign in
            if request.GET.get("problem") != "outage" and sessions.get_actor(request):
                return sessions.redirect_safely(next_url)
        error_message = STALE_LINK_MESSAGE if request.GET.get("problem") == "link" else ""
        return render_sign_in_page(request, next_url, error_message)
    token = request.POST.get("token", "").strip()
    if actor := token_auth.authenticate_token(request, token):
        return sessions.start_session(request, actor, next_url, token, _get_token_expiry(token))
    return render_sign_in_page(request, next_url, "That token is not valid. It may have expired.", 401)


@require_POST
def sign_out(request: HttpRequest) -> HttpResponse:
    return sessions.end_session(request)


def render_sign_in_page(request: HttpRequest, next_url: str, error_message: str, status: int = 200) -> HttpResponse:
    has_cluster = settings.KUEUEUI_SOURCE == "cluster"
    context = {
        "next": next_url,
        "error_message": error_message,
        "source": settings.KUEUEUI_SOURCE,
        "operator": bool(settings.KUEUEUI_OPERATOR_TOKEN),
        "provider": settings.KUEUEUI_OIDC_NAME if has_cluster and settings.KUEUEUI_OIDC_ISSUER else "",
    }
    return render(request, "accounts/sign_in.html", context, status=status)


def _get_token_expiry(accepted_token: str) -> float:
    """Return the JWT's `exp` claim, or infinity if there is none. A session must not outlive its token."""
    try:
        return float(jwt.decode(accepted_token, options={"verify_signature": False})["exp"])
    except jwt.PyJWTError, KeyError:
        return float("inf")

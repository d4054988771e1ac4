"""Browser sessions. One that started with a Kubernetes token is valid only while the cluster accepts that token."""

import time
from datetime import UTC, datetime

import msgspec
from django.conf import settings
from django.http import HttpRequest, HttpResponseRedirect
from django.middleware.csrf import rotate_token
from django.urls import get_script_prefix, reverse
from django.utils.http import url_has_allowed_host_and_scheme

from kueueui.accounts import token_auth
from kueueui.accounts.actor import Actor, hash_token

# django-allauth's OAuth states. They are kept, so that a sign-in that is in progress in another tab can finish.
_OAUTH_STATES_KEY = "socialaccount_states"


def start_session(
    request: HttpRequest, actor: Actor, next_url: str, token: str = "", expires_at: float = float("inf")
) -> HttpResponseRedirect:
    """Start a session that lasts until `expires_at` or for SESSION_COOKIE_AGE, whichever ends first."""
    session = request.session
    oauth_states = session.get(_OAUTH_STATES_KEY, {})
    session.flush()
    session.clear_expired()
    session[_OAUTH_STATES_KEY] = oauth_states
    session["actor"] = msgspec.json.encode(actor).decode()
    session["grant"] = _compute_grant(actor)
    session["token"] = "" if actor.is_operator else token
    # Set an absolute expiry, not a duration, so that activity does not extend the session.
    session.set_expiry(datetime.fromtimestamp(min(expires_at, time.time() + settings.SESSION_COOKIE_AGE), UTC))
    identity = hash_token(f"identity:{actor.name}")
    # The forms in older tabs stay valid for the same user, and must not be submitted as another.
    if request.COOKIES.get(settings.IDENTITY_COOKIE_NAME) != identity:
        rotate_token(request)
    response = redirect_safely(next_url)
    response.set_cookie(
        settings.IDENTITY_COOKIE_NAME,
        identity,
        max_age=settings.IDENTITY_COOKIE_AGE,
        path=settings.SESSION_COOKIE_PATH,
        secure=settings.SESSION_COOKIE_SECURE,
        samesite="Lax",
    )
    return response


def end_session(request: HttpRequest) -> HttpResponseRedirect:
    request.session.flush()
    response = HttpResponseRedirect(reverse("sign-in"))
    response.delete_cookie(settings.IDENTITY_COOKIE_NAME, path=settings.SESSION_COOKIE_PATH, samesite="Lax")
    return response


def get_template_context(request: HttpRequest) -> dict[str, str]:
    """A context processor that tells static/session.js which cookie to watch."""
    return {"identity_cookie_name": settings.IDENTITY_COOKIE_NAME}


def redirect_safely(next_url: str) -> HttpResponseRedirect:
    """Redirect to `next_url` if it is a path on this site, and otherwise to the home page."""
    is_local = next_url.startswith("/") and url_has_allowed_host_and_scheme(next_url, allowed_hosts=None)
    return HttpResponseRedirect(next_url if is_local else get_script_prefix())


def get_actor(request: HttpRequest) -> Actor | None:
    """Return the session's actor, or None. Raises ClusterError if the session's token cannot be reviewed."""
    if encoded_actor := request.session.get("actor"):
        actor = msgspec.json.decode(encoded_actor, type=Actor)
        if request.session["grant"] == _compute_grant(actor):
            token = request.session["token"]
            return token_auth.review_session_token(token) if token else actor
    return None


def _compute_grant(actor: Actor) -> str:
    """Return the value that must stay unchanged for the actor's session to remain valid.

    Rotating or removing the operator token therefore invalidates the operator's sessions.
    """
    return hash_token(settings.KUEUEUI_OPERATOR_TOKEN) if actor.is_operator else settings.KUEUEUI_SOURCE

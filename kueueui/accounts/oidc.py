"""OpenID Connect sign-in. django-allauth implements the protocol; no local account is created."""

import logging
from collections.abc import Mapping
from typing import Any, NoReturn, override

import requests
from allauth.core.exceptions import ImmediateHttpResponse
from allauth.socialaccount.adapter import DefaultSocialAccountAdapter
from allauth.socialaccount.providers.openid_connect import views as allauth_views
from django.conf import settings
from django.http import Http404, HttpRequest, HttpResponse
from django.views.decorators.http import require_GET
from requests.adapters import HTTPAdapter

from kueueui.accounts import sessions
from kueueui.accounts.actor import Actor
from kueueui.accounts.identity import store_profile_claims
from kueueui.accounts.views import render_sign_in_page
from kueueui.cluster.users import User
from kueueui.tls import create_tls_context

logger = logging.getLogger(__name__)

RESERVED_PREFIX = "system:"
AUTHENTICATED_GROUP = "system:authenticated"
SIGN_IN_FAILED_MESSAGE = "Single sign-on did not finish. Try again; if it keeps failing, the dashboard's log says why."


class InvalidClaims(Exception):
    """The ID token's claims do not map to an acceptable user. The message is shown on the sign-in page."""


def build_user(claims: Mapping[str, Any]) -> User:
    """Map an ID token's `claims` to a user, as kube-apiserver does with the same --oidc-* flags."""
    for claim, required_value in settings.KUEUEUI_OIDC_REQUIRED_CLAIMS.items():
        if claims.get(claim) != required_value:
            raise InvalidClaims(f'Your account\'s "{claim}" is not one that this cluster accepts.')
    username, groups = _get_username(claims), [group for group in _get_groups(claims) if group != AUTHENTICATED_GROUP]
    for name in (username, *groups):
        # Without a prefix, whoever can name a group at the provider could otherwise join system:masters.
        if name.startswith(RESERVED_PREFIX):
            raise InvalidClaims(f'The provider gave you the name or group "{name}", which Kubernetes reserves.')
    return User(username, groups=(*groups, AUTHENTICATED_GROUP))


def _get_username(claims: Mapping[str, Any]) -> str:
    claim, prefix = settings.KUEUEUI_OIDC_USERNAME_CLAIM, settings.KUEUEUI_OIDC_USERNAME_PREFIX
    name = claims.get(claim)
    if not name or not isinstance(name, str):
        raise InvalidClaims(f'The provider did not give your "{claim}", which is your name in the cluster.')
    if claim == "email" and claims.get("email_verified", True) is not True:
        raise InvalidClaims("The provider has not verified your email address.")
    if not prefix and claim != "email":
        prefix = f"{settings.KUEUEUI_OIDC_ISSUER}#"
    return name if prefix == "-" else prefix + name


def _get_groups(claims: Mapping[str, Any]) -> list[str]:
    claim = settings.KUEUEUI_OIDC_GROUPS_CLAIM
    value = (claims.get(claim) if claim else None) or []
    groups = value if isinstance(value, list) else [value]
    if not all(isinstance(group, str) for group in groups):
        raise InvalidClaims(f'The provider\'s "{claim}" is not a list of group names.')
    return [settings.KUEUEUI_OIDC_GROUPS_PREFIX + group for group in groups]


class _SystemTrustAdapter(HTTPAdapter):
    """Trusts the system's CAs and SSL_CERT_FILE, in addition to the bundle that requests loads."""

    @override
    def build_connection_pool_key_attributes(self, *args: Any, **kwargs: Any) -> Any:
        host_parameters, pool_options = super().build_connection_pool_key_attributes(*args, **kwargs)
        return host_parameters, {**pool_options, "ssl_context": create_tls_context()}


class OidcAdapter(DefaultSocialAccountAdapter):  # type: ignore[misc]
    def get_requests_session(self) -> requests.Session:
        session: requests.Session = super().get_requests_session()
        session.mount("https://", _SystemTrustAdapter())
        return session

    def pre_social_login(self, request: HttpRequest, sociallogin: Any) -> NoReturn:
        next_url = sociallogin.state.get("next", "")
        # The API server reads only the ID token, never the userinfo endpoint.
        claims = sociallogin.account.extra_data.get("id_token", {})
        try:
            user = build_user(claims)
        except InvalidClaims as error:
            raise ImmediateHttpResponse(render_sign_in_page(request, next_url, str(error), 401)) from None
        response = sessions.start_session(request, Actor(user), next_url)
        store_profile_claims(request, Actor(user), claims)
        raise ImmediateHttpResponse(response)

    def on_authentication_error(self, request: HttpRequest, provider: Any, **details: Any) -> NoReturn:
        cause = details["exception"] or request.GET.get("error") or "the session has no matching OAuth state"
        logger.warning("OIDC sign-in failed: %r", getattr(cause, "__cause__", None) or cause)
        next_url = details["extra_context"].get("state", {}).get("next", "")
        raise ImmediateHttpResponse(render_sign_in_page(request, next_url, SIGN_IN_FAILED_MESSAGE, 401))


@require_GET
def dispatch_allauth_view(request: HttpRequest, view_name: str, provider_id: str) -> HttpResponse:
    """Call the allauth view `view_name`, which is `login` or `callback`."""
    if settings.KUEUEUI_SOURCE != "cluster":
        raise Http404
    try:
        response: HttpResponse = getattr(allauth_views, view_name)(request, provider_id)
    except requests.RequestException as error:
        logger.warning("Cannot reach the OIDC provider: %s", error)
        return render_sign_in_page(request, request.GET.get("next", ""), "The sign-on provider cannot be reached.", 502)
    return response

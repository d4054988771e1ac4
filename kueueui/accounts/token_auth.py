"""Token authentication, by the operator token or a TokenReview. The caches hold only a token's digest."""

import re
from functools import partial

from django.conf import settings
from django.http import HttpRequest
from django.utils.crypto import constant_time_compare

from kueueui.accounts import throttling
from kueueui.accounts.actor import OPERATOR, Actor, hash_token
from kueueui.accounts.ttl_cache import MAX_ENTRIES, TtlCache
from kueueui.cluster.client_factory import get_configured_client
from kueueui.cluster.reviews import review_token
from kueueui.cluster.users import User

REVIEW_TTL_SECONDS = 10
# Longer, because every open page polls, and should keep working through a restart of the API server.
SESSION_REVIEW_TTL_SECONDS = 50
_TOKEN_PATTERN = re.compile(r"[!-~]{1,32768}")

_user_cache: TtlCache[User | None] = TtlCache(REVIEW_TTL_SECONDS)
_session_user_cache: TtlCache[User | None] = TtlCache(SESSION_REVIEW_TTL_SECONDS)
# (address, token digest) pairs that have authenticated with a bearer token. They are exempt from the rate limit, so
# that failures of another client at the same address do not lock them out.
_authenticated_clients: set[tuple[str, str]] = set()


def authenticate_token(request: HttpRequest, token: str, *, operator_only: bool = False) -> Actor | None:
    """Return the actor that `token` identifies, or None if the token is invalid.

    Raises TooManyAttempts if the client's address is throttled, and ClusterError if the TokenReview request fails.
    """
    address, token_digest = throttling.get_client_address(request), hash_token(token)
    client_key = (address, token_digest)
    if client_key not in _authenticated_clients:
        throttling.check_limit(address)
    actor = None
    if settings.KUEUEUI_OPERATOR_TOKEN and constant_time_compare(token, settings.KUEUEUI_OPERATOR_TOKEN):
        actor = OPERATOR
    elif not operator_only and settings.KUEUEUI_SOURCE == "cluster" and _TOKEN_PATTERN.fullmatch(token):
        user = _user_cache.get(token_digest, partial(review_token, get_configured_client(), token))
        actor = Actor(user) if user else None
    if actor is None:
        _authenticated_clients.discard(client_key)
        throttling.record_failure(address, token_digest)
    elif "Authorization" in request.headers:
        if len(_authenticated_clients) >= MAX_ENTRIES:
            _authenticated_clients.pop()
        _authenticated_clients.add(client_key)
    return actor


def review_session_token(token: str) -> Actor | None:
    """Return the actor that a session's Kubernetes token identifies now, or None if it has been revoked."""
    user = _session_user_cache.get(hash_token(token), partial(review_token, get_configured_client(), token))
    return Actor(user) if user else None


def clear_caches() -> None:
    _session_user_cache.clear()
    _user_cache.clear()
    _authenticated_clients.clear()

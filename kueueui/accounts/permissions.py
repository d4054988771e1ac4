"""Authorization queries for views, REST endpoints and actions: a request's actor, scope and permissions.

These functions raise ClusterError if the API server is unavailable. Let it propagate: the middleware returns a 503.
"""

import hashlib

import msgspec
from django.conf import settings
from django.http import HttpRequest

from kueueui.accounts import namespace_access
from kueueui.accounts.actor import Actor
from kueueui.accounts.middleware import get_bearer_token
from kueueui.cluster.client_factory import get_configured_client
from kueueui.cluster.reviews import Permission, review_access
from kueueui.verdicts.scope import ALL_NAMESPACES, Scope


def get_actor(request: HttpRequest) -> Actor:
    actor: Actor = request.actor  # type: ignore[attr-defined]
    return actor


def get_token(request: HttpRequest) -> str:
    """Return the token that authenticated `request` or started its session. Empty after an OIDC sign-in."""
    return get_bearer_token(request) or str(request.session.get("token", ""))


def get_scope(request: HttpRequest) -> Scope:
    user = get_actor(request).user
    return namespace_access.get_user_scope(user) if user else ALL_NAMESPACES


def get_scope_for_namespace(request: HttpRequest, namespace: str) -> Scope:
    """Return a scope that is accurate for `namespace`. The user's other namespaces are omitted if slow to resolve."""
    user = get_actor(request).user
    return namespace_access.get_user_scope(user, namespace) if user else ALL_NAMESPACES


def compute_scope_fingerprint(scope: Scope) -> str:
    """Return a hash of `scope` for ETags, which must change when the user's permissions change."""
    return hashlib.blake2b(msgspec.json.encode(scope.tenants, order="sorted"), digest_size=8).hexdigest()


def has_permission(
    actor: Actor, verb: str, group: str, resource: str, namespace: str = "", name: str = "", subresource: str = ""
) -> bool:
    """Check the actor's RBAC permission with an uncached access review.

    A file source has no RBAC, so only the operator is allowed.
    """
    if settings.KUEUEUI_SOURCE != "cluster":
        return actor.is_operator
    permission = Permission(verb, group, resource, namespace, name, subresource)
    return review_access(get_configured_client(), actor.user, permission)

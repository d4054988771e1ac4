"""Resolves a user's scope: the namespaces in which the user may list Workloads.

Only a SubjectAccessReview grants access to a namespace. In a large cluster, one review per user and namespace every
minute would overload the API server. RoleBindings therefore select the candidate namespaces, and a rate-limited
background scan of all namespaces finds the permissions that other authorizers grant.
"""

import logging
import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from threading import Lock

import msgspec
from django.conf import settings

from kueueui.accounts.ttl_cache import TtlCache
from kueueui.cluster import reviews
from kueueui.cluster.client_factory import get_configured_client
from kueueui.cluster.errors import ClusterError
from kueueui.cluster.reviews import Bindings, Permission
from kueueui.cluster.users import User
from kueueui.verdicts.scope import ALL_NAMESPACES, Scope

logger = logging.getLogger(__name__)

# A scope is computed from cached lookups, so its maximum staleness is the sum of these two TTLs.
SCOPE_TTL_SECONDS = 50
LOOKUP_TTL_SECONDS = 10
SCAN_INTERVAL_SECONDS = 3600
SCAN_DELAY_SECONDS = 0.025
SMALL_CLUSTER_NAMESPACE_LIMIT = 50
MAX_CONCURRENT_REVIEWS = 8
SCOPE_TIMEOUT_SECONDS = 20
# Timeout for resolving the user's other namespaces, when a page needs only one.
SINGLE_NAMESPACE_TIMEOUT_SECONDS = 0.25
NAMESPACE_NAME_PATTERN = re.compile(r"[a-z0-9-]{1,63}")

_scope_cache: TtlCache[Scope] = TtlCache(SCOPE_TTL_SECONDS)
_tenant_cache: TtlCache[str | None] = TtlCache(LOOKUP_TTL_SECONDS)
_namespace_cache: TtlCache[set[str]] = TtlCache(LOOKUP_TTL_SECONDS)
_binding_cache: TtlCache[Bindings | None] = TtlCache(LOOKUP_TTL_SECONDS)
_scan_cache: TtlCache[set[str]] = TtlCache(2 * SCAN_INTERVAL_SECONDS)
_scan_lock = Lock()


def get_user_scope(user: User, namespace: str | None = None) -> Scope:
    """Return the scope of `user`.

    If `namespace` is given, the scope is accurate only for it: other namespaces are omitted after a short timeout.
    """
    cache_key = msgspec.json.encode(user)
    timeout = SCOPE_TIMEOUT_SECONDS if namespace is None else SINGLE_NAMESPACE_TIMEOUT_SECONDS
    try:
        scope = _scope_cache.get(cache_key, partial(_resolve_scope, user, cache_key), timeout)
    except TimeoutError:
        if namespace is None:
            raise ClusterError(f"Namespace access reviews timed out after {timeout} seconds.") from None
        scope = ALL_NAMESPACES if _can_list_workloads(user) else Scope({})
    if namespace is None or scope.tenants is None or namespace in scope.tenants:
        return scope
    if not NAMESPACE_NAME_PATTERN.fullmatch(namespace):
        return scope
    tenant = _tenant_cache.get((cache_key, namespace), partial(fetch_visible_tenant, user, namespace))
    return Scope({**scope.tenants, namespace: tenant}) if tenant else scope


def clear_caches() -> None:
    for cache in (_scope_cache, _tenant_cache, _namespace_cache, _binding_cache, _scan_cache):
        cache.clear()


def _resolve_scope(user: User, cache_key: bytes) -> Scope:
    if _can_list_workloads(user):
        return ALL_NAMESPACES
    namespaces = sorted(_list_candidate_namespaces(user, cache_key))
    with ThreadPoolExecutor(MAX_CONCURRENT_REVIEWS) as executor:
        tenants = executor.map(partial(fetch_visible_tenant, user), namespaces)
        return Scope({namespace: tenant for namespace, tenant in zip(namespaces, tenants, strict=True) if tenant})


def _list_candidate_namespaces(user: User, cache_key: bytes) -> Iterable[str]:
    if settings.KUEUEUI_NAMESPACES:
        return set(settings.KUEUEUI_NAMESPACES)
    first_page = reviews.list_namespace_names(get_configured_client(), SMALL_CLUSTER_NAMESPACE_LIMIT + 1)
    if len(first_page) <= SMALL_CLUSTER_NAMESPACE_LIMIT:
        return first_page
    bindings = _binding_cache.get(None, _list_bindings)
    if bindings is None:
        return _list_all_namespaces()
    subjects = [("User", user.username), *(("Group", group) for group in user.groups)]
    namespaces = {namespace for subject in subjects for namespace in bindings.get(subject, ())}
    with suppress(TimeoutError, ClusterError):
        namespaces |= _scan_cache.get(cache_key, partial(_scan_namespaces, user), timeout=0)
    return namespaces


def _scan_namespaces(user: User) -> set[str]:
    allowed = set()
    with _scan_lock:
        for namespace in _list_all_namespaces():
            time.sleep(SCAN_DELAY_SECONDS)
            if _can_list_workloads(user, namespace):
                allowed.add(namespace)
    return allowed


def _list_all_namespaces() -> set[str]:
    return _namespace_cache.get(None, lambda: reviews.list_namespace_names(get_configured_client()))


def _list_bindings() -> Bindings | None:
    try:
        return reviews.list_role_bindings(get_configured_client())
    except ClusterError as error:
        logger.debug("Cannot list RoleBindings; reviewing access to every namespace: %s", error)
        return None


def _can_list_workloads(user: User, namespace: str = "") -> bool:
    permission = Permission("list", "kueue.x-k8s.io", "workloads", namespace)
    return reviews.review_access(get_configured_client(), user, permission)


def fetch_visible_tenant(user: User, namespace: str) -> str | None:
    """Return the tenant ID (the UID) of `namespace`, or None if `user` may not list Workloads in it.

    The UID is read from the API server: a stale mirror would map a recreated namespace to its previous tenant.
    """
    if not _can_list_workloads(user, namespace):
        return None
    try:
        return reviews.fetch_namespace_uid(get_configured_client(), namespace)
    except ClusterError as error:
        if error.status == 403 and settings.KUEUEUI_NAMESPACES:
            return namespace
        raise

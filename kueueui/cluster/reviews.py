"""Authentication and authorization requests to the API server. Every failure raises ClusterError."""

from collections import defaultdict
from collections.abc import Mapping
from urllib.parse import quote

import msgspec

from kueueui.cluster.client import Client, Json, Query
from kueueui.cluster.delegation import AnyClient
from kueueui.cluster.errors import ClusterError
from kueueui.cluster.users import User
from kueueui.records.base import FrozenStruct

# Short, because these requests block a user's HTTP request.
TIMEOUT_SECONDS = 5
RETRY_TIMEOUT_SECONDS = 2


class Permission(FrozenStruct, frozen=True):
    verb: str
    group: str
    resource: str
    namespace: str = ""  # empty means all namespaces
    name: str = ""
    subresource: str = ""


# ("User" or "Group", name) -> the namespaces in which a RoleBinding has that subject.
type Bindings = Mapping[tuple[str, str], set[str]]


class _Metadata(FrozenStruct, frozen=True):
    name: str
    namespace: str = ""


class _Subject(FrozenStruct, frozen=True):
    kind: str
    name: str
    namespace: str = ""


class _Item(FrozenStruct, frozen=True):
    metadata: _Metadata
    subjects: tuple[_Subject, ...] = ()


class _List(FrozenStruct, frozen=True):
    items: tuple[_Item, ...] = ()


def review_token(client: Client, token: str) -> User | None:
    """Return the user that `token` authenticates, or None."""
    status = _create_review(client, "authentication.k8s.io", "TokenReview", {"token": token})
    return msgspec.convert(status["user"], User) if status.get("authenticated") else None


def review_access(client: Client, user: User | None, permission: Permission) -> bool:
    """Whether `user` has `permission`. If `user` is None, review the client's own credentials."""
    kind, spec = "SelfSubjectAccessReview", {"resourceAttributes": permission}
    subject: Json = {}
    if user:
        kind = "SubjectAccessReview"
        subject = {"user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra}
    return _create_review(client, "authorization.k8s.io", kind, spec | subject).get("allowed") is True


def fetch_own_username(client: AnyClient) -> str | None:
    """Return the user that the API server authenticates `client` as, or None if it rejects or cannot identify it."""
    try:
        status = _create_review(client, "authentication.k8s.io", "SelfSubjectReview")
    except ClusterError as error:
        if error.status in (401, 403, 404):
            return None
        raise
    return str(status["userInfo"]["username"])


def fetch_namespace_uid(client: Client, name: str) -> str | None:
    try:
        namespace = client.get_json(f"/api/v1/namespaces/{quote(name, safe='')}", timeout=TIMEOUT_SECONDS)
    except ClusterError as error:
        if error.status == 404:
            return None
        raise
    return str(namespace["metadata"]["uid"])


def list_namespace_names(client: Client, limit: int = 0) -> set[str]:
    query: Query = {"limit": limit} if limit else {"resourceVersion": "0"}
    return {item.metadata.name for item in _list_items(client, "/api/v1/namespaces", query)}


def list_role_bindings(client: Client) -> Bindings:
    bindings = defaultdict(set)
    for item in _list_items(client, "/apis/rbac.authorization.k8s.io/v1/rolebindings", {"resourceVersion": "0"}):
        for subject in item.subjects:
            kind, name = subject.kind, subject.name
            if kind == "ServiceAccount":
                kind, name = "User", f"system:serviceaccount:{subject.namespace or item.metadata.namespace}:{name}"
            bindings[kind, name].add(item.metadata.namespace)
    return dict(bindings)


def _create_review(client: AnyClient, group: str, kind: str, spec: Json | None = None) -> Json:
    body = {"apiVersion": f"{group}/v1", "kind": kind} | ({"spec": spec} if spec else {})
    path = f"/apis/{group}/v1/{kind.lower()}s"
    response = client.send_request(
        "POST", path, body=body, timeout=TIMEOUT_SECONDS, retry_timeout=RETRY_TIMEOUT_SECONDS
    )
    return dict(response.get("status", {}))


def _list_items(client: Client, path: str, query: Query) -> tuple[_Item, ...]:
    with client.open_response("GET", path, query, timeout=TIMEOUT_SECONDS) as response:
        return msgspec.json.decode(response.data, type=_List).items

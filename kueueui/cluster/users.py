"""Kubernetes user identities, and the HTTP headers that impersonate one."""

from typing import NamedTuple
from urllib.parse import quote

from kueueui.cluster.errors import ClusterError
from kueueui.records.base import FrozenStruct


class User(FrozenStruct, frozen=True):
    """A Kubernetes UserInfo."""

    username: str
    uid: str = ""
    groups: tuple[str, ...] = ()
    extra: dict[str, list[str]] = {}


class ImpersonationOptions(NamedTuple):
    """The values of --as, --as-uid and --as-group. Each non-empty field overrides the kubeconfig's."""

    username: str = ""
    uid: str = ""
    groups: tuple[str, ...] = ()


NO_IMPERSONATION = ImpersonationOptions()


def build_impersonation_headers(user: User) -> list[tuple[str, str]]:
    """Return the Impersonate-* headers for `user`. Raises ClusterError if a header would alter one of its values."""
    if not user.username:
        raise ClusterError("Impersonating a group, a UID or an extra field requires a user name: set --as.", 400)
    headers = [
        ("Impersonate-User", user.username),
        *([("Impersonate-Uid", user.uid)] if user.uid else []),
        *(("Impersonate-Group", group) for group in user.groups),
        *((f"Impersonate-Extra-{quote(key, safe='')}", value) for key in user.extra for value in user.extra[key]),
    ]
    for name, value in headers:
        # The server strips surrounding whitespace, so " admin" would impersonate "admin".
        if value != value.strip() or not value.isprintable():
            raise ClusterError(f"kueueui cannot impersonate {value!r}: it is not a valid {name} value.", 403)
    # http.client encodes header values as Latin-1, and the API server reads them as UTF-8.
    return [(name, value.encode().decode("latin-1")) for name, value in headers]

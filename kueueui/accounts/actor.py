"""The authenticated identity of a request."""

from django.utils.crypto import salted_hmac

from kueueui.cluster.users import User
from kueueui.records.base import FrozenStruct


class Actor(FrozenStruct, frozen=True):
    """The authenticated caller: a Kubernetes user, or the operator."""

    user: User | None  # None for the operator, who has the permissions of the dashboard's own credentials

    @property
    def is_operator(self) -> bool:
        return self.user is None

    @property
    def name(self) -> str:
        # The parentheses distinguish the operator from a user named "operator" in the audit log.
        return self.user.username if self.user else "(operator)"


OPERATOR = Actor(None)


def hash_token(token: str) -> str:
    """Return the HMAC of `token`, which is stored and cached instead of the token."""
    return salted_hmac("kueueui.accounts", token, algorithm="sha256").hexdigest()

"""The signed-in person's verified address, and the names under which jobs may list them as their owner."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from django.dispatch import Signal
from django.http import HttpRequest

from kueueui.accounts.actor import Actor
from kueueui.accounts.middleware import get_bearer_token
from kueueui.accounts.permissions import get_actor

_EMAIL_KEY = "verified_email"
_PREFERRED_NAME_KEY = "preferred_username"

oidc_signed_in = Signal()  # sent with `identity`, which has the groups that the provider has just confirmed


class Identity(NamedTuple):
    actor: Actor
    email: str = ""  # set only if the OIDC provider has verified it
    owner_names: tuple[str, ...] = ()  # for convenience only: they grant no access
    has_profile: bool = False  # signed in with OIDC; otherwise a stored address is not known to be outdated


def store_profile_claims(request: HttpRequest, actor: Actor, claims: Mapping[str, Any]) -> None:
    """Add the profile in an ID token's `claims` to the new session of `actor`, and send `oidc_signed_in`."""
    values = {
        _EMAIL_KEY: claims.get("email") if claims.get("email_verified") is True else None,
        _PREFERRED_NAME_KEY: claims.get("preferred_username"),
    }
    request.session.update({key: value if isinstance(value, str) else "" for key, value in values.items()})
    oidc_signed_in.send(None, identity=_build_identity(actor, dict(request.session.items())))


def get_identity(request: HttpRequest) -> Identity:
    actor = get_actor(request)
    has_session_profile = actor.user is not None and not get_bearer_token(request)
    return _build_identity(actor, dict(request.session.items()) if has_session_profile else {})


def _build_identity(actor: Actor, profile: Mapping[str, str]) -> Identity:
    if actor.user is None:
        return Identity(actor)
    email = profile.get(_EMAIL_KEY, "")
    owner_names = list_owner_names(actor.user.username, email, profile.get(_PREFERRED_NAME_KEY, ""))
    return Identity(actor, email, owner_names, has_profile=_EMAIL_KEY in profile)


def list_owner_names(*account_names: str) -> tuple[str, ...]:
    """Return `account_names` in lower case, with the forms that they take in a label, which cannot hold ":" or "@"."""
    names = set()
    for account_name in map(str.lower, account_names):
        unprefixed = re.split("[:#]", account_name)[-1]  # as in "oidc:alice" or a ServiceAccount's name
        names |= {account_name, unprefixed}
        if "@" in unprefixed:
            names |= {unprefixed.replace("@", replacement) for replacement in (".at.", "-", "_", ".")}
            names |= {unprefixed.partition("@")[0], re.sub("[@.]", "", unprefixed)}
    return tuple(sorted(name for name in names if name and name.isprintable()))

"""Resolves the identity that an actor's writes are sent with, so that admission control evaluates the actor."""

from functools import cached_property

from django.http import HttpRequest

from kueueui.accounts.actor import Actor
from kueueui.accounts.permissions import get_actor, get_token
from kueueui.cluster.client_factory import get_configured_client
from kueueui.cluster.delegation import AnyClient, ImpersonatingClient, TokenClient
from kueueui.cluster.reviews import fetch_own_username


class Requester:
    """An actor, and the token that authenticated their HTTP request. The token is only ever held in memory."""

    def __init__(self, actor: Actor, token: str = "") -> None:
        self.actor = actor
        self._token = token

    @cached_property
    def token_client(self) -> AnyClient | None:
        """A client with the actor's own token, or None if the API server does not authenticate it as the actor."""
        if self.actor.is_operator or not self._token:
            return None
        return self._verify_client(TokenClient(get_configured_client(), self._token))

    @cached_property
    def client(self) -> AnyClient | None:
        """A client that writes as the actor, or None if there is none. Raises ClusterError."""
        if self.actor.user is None:
            return get_configured_client()
        return self.token_client or self._verify_client(ImpersonatingClient(get_configured_client(), self.actor.user))

    def _verify_client(self, client: AnyClient) -> AnyClient | None:
        # A proxy in front of the API server may replace the credentials with the dashboard's own.
        return client if fetch_own_username(client) == self.actor.name else None


def get_requester(request: HttpRequest) -> Requester:
    return Requester(get_actor(request), get_token(request))

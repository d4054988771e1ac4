"""Clients whose requests the API server authorizes and admits as a dashboard user instead of as the dashboard."""

from typing import Any, NamedTuple, NoReturn, override

from kueueui.cluster.client import Client, Json
from kueueui.cluster.credentials import Credentials
from kueueui.cluster.errors import ClusterError
from kueueui.cluster.users import User

_SERVICE_ACCOUNT_PREFIX = "system:serviceaccount:"


class TokenClient(Client):
    """Connects to the server of `client`, and authenticates with a user's bearer token alone."""

    def __init__(self, client: Client, token: str) -> None:
        self._credentials = client._credentials.copy_with_token(token)
        self.clock = client.clock
        self.server, self.context, self.namespace = client.server, client.context, client.namespace

    @override
    def _reload_credentials(self, outdated: Credentials) -> NoReturn:
        raise ClusterError("The cluster no longer accepts your token.", 401)


class ImpersonatingClient(NamedTuple):
    """Sends each request with the credentials of `client` and the Impersonate-* headers of `user`."""

    client: Client
    user: User

    def send_request(self, *arguments: Any, **options: Any) -> Json:
        # The server derives a ServiceAccount's groups itself, and constrained impersonation accepts only its name.
        # Any other user is sent whole, because an admission policy may deny by group or by extra field.
        is_service_account = self.user.username.startswith(_SERVICE_ACCOUNT_PREFIX)
        user = User(self.user.username) if is_service_account else self.user
        return self.client.send_request(*arguments, impersonate=user, **options)


type AnyClient = Client | ImpersonatingClient

"""Authenticated Django test clients. They need the database, but no cluster."""

from unittest import mock

from django.conf import settings
from django.test import Client

from kueueui.accounts import namespace_access, sessions
from kueueui.accounts.actor import Actor
from kueueui.cluster.users import User
from kueueui.verdicts.scope import Scope


def create_bearer_client(token, **options):
    return Client(headers={"Authorization": f"Bearer {token}"}, **options)


def create_operator_client(**options):
    client = create_bearer_client(settings.KUEUEUI_OPERATOR_TOKEN, **options)
    client.head("/sign-in/")  # The first use of a token runs the rate limit query; keep it out of query counts.
    return client


def create_scoped_client(tenants, **options):
    """Return a client whose scope is `tenants`, a mapping from namespace name to namespace UID."""

    class ScopedClient(Client):
        def request(self, **request):
            with (
                mock.patch.object(sessions, "get_actor", return_value=Actor(User("reader"))),
                mock.patch.object(namespace_access, "get_user_scope", return_value=Scope(tenants)),
            ):
                return super().request(**request)

    return ScopedClient(**options)

import functools

import pytest

from kueueui.accounts import namespace_access, token_auth
from kueueui.actions import dispatcher
from kueueui.cluster import writer
from kueueui.cluster.errors import ClusterError
from tests.actions.environment import ActionEnvironment
from tests.harness import build_rbac_rule


@pytest.fixture(scope="session")
def create_kubeconfig():
    """Return a function that creates a kubeconfig for a user with the given roles from the shipped manifests."""

    @functools.cache
    def create_cached_kubeconfig(cluster, *roles, may_impersonate=False):
        user = cluster.create_user()
        cluster.bind_shipped_roles(user, *roles)
        if may_impersonate:
            cluster.grant_rules(user, build_rbac_rule("impersonate", "users groups serviceaccounts"))
            cluster.grant_rules(user, build_rbac_rule("impersonate", "uids", "authentication.k8s.io"))
        return str(cluster.write_kubeconfig(user))

    return create_cached_kubeconfig


@pytest.fixture
def create_environment(db, settings, monkeypatch, create_kubeconfig):
    """Return a factory for environments in which the dashboard has only the shipped read and actions roles."""
    monkeypatch.setattr(dispatcher, "FOLLOW_UP_DELAY_SECONDS", 0)
    # A thread cannot read the test's uncommitted transaction, so tests call `env.dispatch_entries` instead.
    requesters = {}
    monkeypatch.setattr(dispatcher, "start_run_thread", requesters.__setitem__)

    def create_for_cluster(cluster):
        namespace_access.clear_caches()
        token_auth.clear_caches()
        settings.KUEUEUI_KUBECONFIG = create_kubeconfig(cluster, "read", "actions")
        return ActionEnvironment(cluster, requesters)

    return create_for_cluster


@pytest.fixture
def env(create_environment, cluster):
    return create_environment(cluster)


@pytest.fixture
def versioned_env(create_environment, any_cluster):
    """Like `env`, but parametrized over Kueue's API versions."""
    return create_environment(any_cluster)


@pytest.fixture
def before_patch(monkeypatch):
    """Return a function that registers a callback to run once, between the executor's read and its first patch."""

    def register_callback(callback):
        patch = writer.patch_object

        def intercept_patch(client, path, body, dry_run):
            if not dry_run:
                monkeypatch.setattr(writer, "patch_object", patch)
                callback()
            return patch(client, path, body, dry_run)

        monkeypatch.setattr(writer, "patch_object", intercept_patch)

    return register_callback


@pytest.fixture
def fail_next_write(before_patch):
    """Return a function that makes the next patch fail with a connection error, before it is sent."""

    def raise_connection_error():
        raise ClusterError("Cannot reach the cluster.")

    return lambda: before_patch(raise_connection_error)

"""Tests of token authentication and scopes against an API server. The dashboard has only the shipped read role."""

import time
from base64 import urlsafe_b64decode

import pytest
from django.contrib.sessions.models import Session
from django.db import connection

from kueueui.accounts import namespace_access, token_auth
from kueueui.accounts.actor import OPERATOR, Actor
from kueueui.accounts.permissions import compute_scope_fingerprint, has_permission
from kueueui.cluster import reviews
from kueueui.cluster.users import User
from kueueui.verdicts.scope import ALL_NAMESPACES, Scope
from tests.accounts.clients import create_bearer_client, create_operator_client
from tests.harness import build_rbac_rule, find_free_port, wait_until

LIST_WORKLOADS = build_rbac_rule("list", "workloads", "kueue.x-k8s.io")
REVIEW_RULES = (
    build_rbac_rule("create", "tokenreviews", "authentication.k8s.io"),
    build_rbac_rule("create", "subjectaccessreviews", "*"),
)


@pytest.fixture(scope="module")
def dashboard_kubeconfig(cluster):
    user = cluster.create_user()
    cluster.bind_shipped_roles(user, "read")
    return str(cluster.write_kubeconfig(user))


@pytest.fixture(autouse=True)
def use_dashboard_kubeconfig(auth_urlconf, settings, dashboard_kubeconfig):
    settings.KUEUEUI_KUBECONFIG = dashboard_kubeconfig


@pytest.fixture(params=[1000, 1], ids=["few namespaces", "many namespaces"])
def cluster_size(request, monkeypatch):
    monkeypatch.setattr(namespace_access, "SMALL_CLUSTER_NAMESPACE_LIMIT", request.param)


@pytest.fixture
def member(cluster):
    """Return (username, client, namespace, RoleBinding) for a user who can list Workloads in one namespace."""
    user, namespace = cluster.create_user(), cluster.create_namespace()
    binding = cluster.grant_rules(user, LIST_WORKLOADS, namespace=namespace)
    return user, create_bearer_client(cluster.tokens[user]), namespace, binding


def build_namespace(name):
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}


def get_namespace_uid(cluster, namespace):
    return cluster.get(build_namespace(namespace))["metadata"]["uid"]


def get_tenants(client, namespace=""):
    return client.get(f"/api/whoami/{namespace}".rstrip("/")).json()["tenants"]


def set_dashboard_rules(cluster, settings, *rules):
    user = cluster.create_user()
    if rules:
        cluster.grant_rules(user, *rules)
    settings.KUEUEUI_KUBECONFIG = str(cluster.write_kubeconfig(user))


@pytest.mark.usefixtures("cluster_size")
def test_scope_contains_namespaces_where_user_can_list_workloads(cluster, member):
    user, client, namespace, _ = member
    cluster.grant_rules(
        user, build_rbac_rule("get", "workloads", "kueue.x-k8s.io"), namespace=cluster.create_namespace()
    )
    cluster.grant_rules(user, build_rbac_rule("list", "jobs", "batch"), namespace=cluster.create_namespace())
    assert client.get("/api/whoami").json() == {
        "name": user,
        "tenants": {namespace: get_namespace_uid(cluster, namespace)},
    }
    assert get_tenants(create_bearer_client(cluster.tokens[cluster.create_user()])) == {}
    assert get_tenants(create_bearer_client(cluster.tokens["admin"])) is None
    assert get_tenants(create_bearer_client(cluster.tokens["admin"]), namespace) is None


@pytest.mark.usefixtures("cluster_size")
def test_scope_includes_group_and_service_account_bindings(cluster, member):
    user, client, first, binding = member
    second, third = cluster.create_namespace(), cluster.create_namespace()
    cluster.grant_rules("team", LIST_WORKLOADS, namespace=second)
    account = {"kind": "ServiceAccount", "name": user.rpartition(":")[2], "namespace": "default"}
    cluster.create(binding | {"metadata": {"name": "account", "namespace": third}, "subjects": [account]})
    wait_until(lambda: has_permission(Actor(User(user)), "list", "kueue.x-k8s.io", "workloads", third))
    assert get_tenants(client).keys() == {first, third}
    assert second in get_tenants(create_bearer_client(cluster.tokens["teammate"]))


def test_large_cluster_reviews_only_namespaces_with_matching_binding(cluster, member, monkeypatch):
    user, client, namespace, _ = member
    review_calls, review_access = [], reviews.review_access
    monkeypatch.setattr(namespace_access, "SMALL_CLUSTER_NAMESPACE_LIMIT", 1)
    monkeypatch.setattr(namespace_access, "_scan_namespaces", lambda user: set())
    monkeypatch.setattr(reviews, "review_access", lambda *args: review_calls.append(args) or review_access(*args))
    for _ in range(3):
        assert get_tenants(client).keys() == {namespace}
    # Kubernetes has a default RoleBinding for all users in kube-public.
    reviewed_namespaces = [
        permission.namespace for _, reviewed_user, permission in review_calls if reviewed_user.username == user
    ]
    assert [name for name in reviewed_namespaces if name != "kube-public"] == ["", namespace]


def test_background_scan_finds_access_without_role_binding(member, monkeypatch, advance_cache_clock):
    _, client, namespace, _ = member
    monkeypatch.setattr(namespace_access, "SMALL_CLUSTER_NAMESPACE_LIMIT", 1)
    monkeypatch.setattr(reviews, "list_role_bindings", lambda client: {})
    assert get_tenants(client) == {}
    assert get_tenants(client, namespace).keys() == {namespace}
    wait_until(lambda: advance_cache_clock(60) or namespace in get_tenants(client), interval=0.3)


def test_all_namespaces_are_reviewed_when_bindings_cannot_be_listed(cluster, member, monkeypatch, settings):
    _, client, namespace, _ = member
    monkeypatch.setattr(namespace_access, "SMALL_CLUSTER_NAMESPACE_LIMIT", 1)
    set_dashboard_rules(cluster, settings, *REVIEW_RULES, build_rbac_rule("get list", "namespaces"))
    assert get_tenants(client).keys() == {namespace}


def test_configured_namespaces_need_no_permission_to_read_namespaces(cluster, member, settings):
    _, client, namespace, _ = member
    set_dashboard_rules(cluster, settings, *REVIEW_RULES)
    settings.KUEUEUI_NAMESPACES = [namespace, cluster.create_namespace()]
    assert get_tenants(client) == {namespace: namespace}


def test_single_namespace_scope_does_not_wait_for_other_namespaces(cluster, member, monkeypatch):
    user, client, namespace, _ = member
    other = cluster.create_namespace()
    cluster.grant_rules(user, LIST_WORKLOADS, namespace=other)
    monkeypatch.setattr(namespace_access, "SINGLE_NAMESPACE_TIMEOUT_SECONDS", 0)
    assert get_tenants(client, namespace).keys() == {namespace}
    assert get_tenants(create_bearer_client(cluster.tokens["admin"]), namespace) is None
    wait_until(lambda: get_tenants(client, namespace).keys() == {namespace, other})
    for inaccessible in ("kube-system", "no-such-namespace", "Not%20a%00name"):
        assert get_tenants(client, inaccessible).keys() == {namespace, other}


@pytest.mark.usefixtures("cluster_size")
def test_revoked_binding_leaves_scope_within_60_seconds(cluster, member, advance_cache_clock):
    user, client, namespace, binding = member
    assert namespace in get_tenants(client, namespace)
    cluster.delete(binding)
    wait_until(lambda: not has_permission(Actor(User(user)), "list", "kueue.x-k8s.io", "workloads", namespace))
    advance_cache_clock(60)
    assert get_tenants(client) == get_tenants(client, namespace) == {}


def test_recreated_namespace_is_different_tenant(cluster, member):
    _, client, namespace, binding = member
    before = get_tenants(client)
    cluster.delete(binding)
    cluster.delete(build_namespace(namespace))
    cluster.create_namespace(namespace)
    new_user = cluster.create_user()
    cluster.grant_rules(new_user, LIST_WORKLOADS, namespace=namespace)
    namespace_access._binding_cache.clear()  # used once other tests have created over 50 namespaces
    after = get_tenants(create_bearer_client(cluster.tokens[new_user]))
    assert after == {namespace: get_namespace_uid(cluster, namespace)} != before
    scopes = (Scope(before), Scope(after), Scope({}), ALL_NAMESPACES)
    assert len({compute_scope_fingerprint(scope) for scope in scopes}) == 4


def test_bearer_token_is_reviewed_again_after_ttl(member, advance_cache_clock, monkeypatch):
    _, client, _, _ = member
    assert client.get("/api/whoami").status_code == 200
    # Mock the review: the API server caches tokens, so a real revocation would take ten seconds.
    monkeypatch.setattr(token_auth, "review_token", lambda client, token: None)
    assert client.get("/api/whoami").status_code == 200
    advance_cache_clock(token_auth.REVIEW_TTL_SECONDS)
    assert client.get("/api/whoami").status_code == 401


def test_session_stores_no_plaintext_token_and_expires_with_token(cluster, member, client, caplog):
    user, _, namespace, _ = member
    account = f"/api/v1/namespaces/default/serviceaccounts/{user.rpartition(':')[2]}/token"
    token = cluster.request("POST", account, json={"spec": {"expirationSeconds": 600}})["status"]["token"]
    assert client.get("/", {"token": token}).url.startswith("/sign-in/")
    assert client.post("/sign-in/", {"token": token[:-5]}).status_code == 401
    assert client.post("/sign-in/", {"token": token}).status_code == 302
    assert get_tenants(client).keys() == {namespace}
    session = Session.objects.get()
    assert session.expire_date.timestamp() == pytest.approx(time.time() + 600, abs=60)
    with connection.cursor() as cursor:
        cursor.execute("SELECT * FROM accounts_failedattempt")
        persisted_text = f"{cursor.fetchall()} {urlsafe_b64decode(session.session_data)} {client.cookies} {caplog.text}"
    assert token[-40:-5] not in persisted_text


def test_session_ends_when_its_service_account_is_deleted(cluster, member, client, advance_cache_clock):
    user = member[0]
    client.post("/sign-in/", {"token": cluster.tokens[user]})
    assert client.get("/api/whoami").json()["name"] == user
    metadata = {"name": user.rpartition(":")[2], "namespace": "default"}
    cluster.delete({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})

    def is_session_rejected():
        advance_cache_clock(token_auth.SESSION_REVIEW_TTL_SECONDS)
        return client.get("/api/whoami").status_code == 401

    wait_until(is_session_rejected, interval=0.5)  # the API server caches a successful authentication for 10 s
    assert client.get("/sign-in/").status_code == 200


def test_sign_in_page_and_sign_out_work_during_an_outage(cluster, client, settings):
    client.post("/sign-in/", {"token": cluster.tokens["admin"]})
    settings.KUEUEUI_KUBECONFIG = str(cluster.write_kubeconfig(server=f"https://127.0.0.1:{find_free_port()}"))
    assert [client.get(path).status_code for path in ("/page/", "/sign-in/")] == [503, 200]
    outage_page = client.get("/page/")
    assert outage_page["Refresh"] and "Sign out" in outage_page.text and "operator token" in outage_page.text
    assert (client.post("/sign-out/").status_code, Session.objects.exists()) == (302, False)


@pytest.mark.parametrize("source", ["file", "sample"])
def test_only_operator_authenticates_without_live_cluster(cluster, client, settings, source):
    client.post("/sign-in/", {"token": cluster.tokens["admin"]})
    settings.KUEUEUI_SOURCE = source
    assert client.get("/api/whoami").status_code == 401
    assert create_bearer_client(cluster.tokens["admin"]).get("/api/whoami").status_code == 401
    assert create_operator_client().get("/api/whoami").status_code == 200


def test_request_returns_503_when_api_server_is_unreachable(cluster, member, client, settings, advance_cache_clock):
    user, api_client, _, _ = member
    client.post("/sign-in/", {"token": cluster.tokens[user]})
    assert client.get("/page/").status_code == api_client.get("/api/whoami").status_code == 200
    settings.KUEUEUI_KUBECONFIG = str(cluster.write_kubeconfig(server=f"https://127.0.0.1:{find_free_port()}"))
    advance_cache_clock(60)
    page = client.get("/page/")
    assert (page.status_code, "cannot confirm your rights" in page.text) == (503, True)
    assert api_client.get("/api/whoami").json()["error"]["code"] == "cluster_unavailable"
    assert create_operator_client().get("/api/whoami").status_code == 200


def test_request_returns_503_when_dashboard_cannot_create_reviews(cluster, member, settings):
    set_dashboard_rules(cluster, settings)
    response = member[1].get("/api/whoami")
    assert (response.status_code, "lacks a right" in response.text) == (503, True)


def test_has_permission_checks_every_attribute_and_uses_dashboard_credentials_for_operator(cluster):
    user, namespace = cluster.create_user(), cluster.create_namespace()
    status_rule = build_rbac_rule("patch", "workloads/status", "kueue.x-k8s.io") | {"resourceNames": ["train"]}
    cluster.grant_rules(user, status_rule, namespace=namespace)
    attributes = {"verb": "patch", "group": "kueue.x-k8s.io", "resource": "workloads", "namespace": namespace}
    attributes |= {"name": "train", "subresource": "status"}
    assert has_permission(Actor(User(user)), **attributes)
    for field in attributes:
        assert not has_permission(Actor(User(user)), **attributes | {field: "other"})
    assert not has_permission(OPERATOR, **attributes)
    assert has_permission(OPERATOR, "list", "kueue.x-k8s.io", "workloads")

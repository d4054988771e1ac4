"""Tests of OIDC sign-in, with a provider that the API server also trusts."""

import pytest
from playwright.sync_api import expect

from kueueui.accounts.oidc import InvalidClaims, build_user
from kueueui.cluster.client import Client
from kueueui.cluster.reviews import review_token
from tests.accounts.oidc_provider import CLIENT_ID, CLIENT_SECRET, OidcProvider
from tests.harness import build_rbac_rule, find_free_port

REQUIRED_CLAIMS = {"org": "lab"}
ACCOUNTS = {
    "member": REQUIRED_CLAIMS | {"email": "member@example.org", "email_verified": True, "groups": ["vision", "all"]},
    "one-group": REQUIRED_CLAIMS | {"email": "one@example.org", "groups": "vision"},
    "no-groups": REQUIRED_CLAIMS | {"email": "none@example.org", "groups": None},
    "admin-claims": REQUIRED_CLAIMS | {"email": "admin", "groups": ["system:masters"]},
    "unverified": REQUIRED_CLAIMS | {"email": "member@example.org", "email_verified": False},
    "verified-as-text": REQUIRED_CLAIMS | {"email": "member@example.org", "email_verified": "true"},
    "no-email": REQUIRED_CLAIMS,
    "numeric-groups": REQUIRED_CLAIMS | {"email": "numbers@example.org", "groups": [1]},
    "guest": {"email": "guest@example.org", "org": "other-org"},
}
INVALID_TOKEN_ACCOUNTS = {
    "other-client": ACCOUNTS["member"] | {"aud": "another-application"},
    "other-issuer": ACCOUNTS["member"] | {"iss": "https://127.0.0.1:1"},
    "expired": ACCOUNTS["member"] | {"exp": 1},
}
CLAIM_MAPPING = {
    "USERNAME_CLAIM": "email",
    "USERNAME_PREFIX": "sso:",
    "GROUPS_CLAIM": "groups",
    "GROUPS_PREFIX": "sso:",
}


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    with OidcProvider(tmp_path_factory.mktemp("provider"), ACCOUNTS | INVALID_TOKEN_ACCOUNTS) as server:
        yield server


@pytest.fixture(scope="module")
def oidc_cluster(module_start_cluster, provider):
    flags = CLAIM_MAPPING | {"ISSUER_URL": provider.issuer, "CLIENT_ID": CLIENT_ID, "CA_FILE": provider.certificate}
    flags["REQUIRED_CLAIM"] = "org=lab"
    return module_start_cluster(flags=[f"--oidc-{name.lower().replace('_', '-')}={flags[name]}" for name in flags])


@pytest.fixture(scope="module")
def dashboard(oidc_cluster, provider, module_serve):
    """A dashboard under a URL prefix, with jobs in two namespaces. The group `vision` can access only one."""
    cluster, port = oidc_cluster, find_free_port()
    for namespace in ("vision", "speech"):
        pod = {"spec": {"restartPolicy": "Never", "containers": [{"name": "main", "image": "busybox"}]}}
        metadata = {"name": f"{namespace}-job", "namespace": cluster.create_namespace(namespace)}
        metadata["labels"] = {"kueue.x-k8s.io/queue-name": "main"}
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata}
        cluster.create(job | {"spec": {"suspend": True, "template": pod}})
    binding = cluster.grant_rules("team", build_rbac_rule("list", "workloads", "kueue.x-k8s.io"), namespace="vision")
    cluster.patch(binding, {"subjects": [{"kind": "Group", "name": "sso:vision"}]})
    cluster.bind_shipped_roles("dashboard", "read")
    oidc = CLAIM_MAPPING | {"ISSUER": provider.issuer, "CLIENT_ID": CLIENT_ID, "CLIENT_SECRET": CLIENT_SECRET}
    env = {f"KUEUEUI_OIDC_{name}": value for name, value in (oidc | {"REQUIRED_CLAIMS": "org=lab"}).items()}
    env |= {"REQUESTS_CA_BUNDLE": provider.certificate, "KUEUEUI_PUBLIC_URL": f"http://127.0.0.1:{port}/tools/why"}
    return module_serve("--kubeconfig", cluster.write_kubeconfig("dashboard"), "--read-only", env=env, port=port)


@pytest.fixture
def provider_page(dashboard, new_context):
    page = new_context(ignore_https_errors=True).new_page()
    page.goto(f"{dashboard.url}/tools/why/jobs/?state=blocked")
    page.get_by_role("link", name="Sign in with single sign-on").click()
    return page


def test_user_signs_in_sees_group_namespaces_and_signs_out(provider_page, dashboard, provider):
    page, failed_urls = provider_page, []
    page.on("response", lambda response: response.status >= 400 and failed_urls.append(response.url))
    page.get_by_role("link", name="member", exact=True).click()
    expect(page).to_have_url(f"{dashboard.url}/tools/why/jobs/?state=blocked")
    expect(page.get_by_role("link", name="vision-job").first).to_be_visible()
    assert "sso:member@example.org" in page.content()
    assert "speech" not in page.content()
    assert [url for url in failed_urls if url.startswith(dashboard.url)] == []
    assert {cookie["path"] for cookie in page.context.cookies()} == {"/tools/why"}
    persisted_bytes = dashboard.log.encode() + b"".join(
        file.read_bytes() for file in dashboard.data_dir.rglob("*.sqlite3*")
    )
    assert provider.issued_tokens[-1][-40:].encode() not in persisted_bytes

    page.locator("form[action$='/sign-out/']").first.evaluate("form => form.submit()")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert page.request.get(f"{dashboard.url}/tools/why/api/v1/jobs").status == 401


def test_sign_in_started_in_an_older_tab_finishes(provider_page, dashboard):
    newer_tab = provider_page.context.new_page()
    newer_tab.goto(f"{dashboard.url}/tools/why/sign-in/oidc/")
    newer_tab.get_by_role("link", name="one-group", exact=True).click()
    expect(newer_tab.locator(".account")).to_contain_text("one@example.org")
    provider_page.get_by_role("link", name="member", exact=True).click()
    expect(provider_page).to_have_url(f"{dashboard.url}/tools/why/jobs/?state=blocked")
    for tab in (provider_page, newer_tab):
        expect(tab.locator(".account")).to_contain_text("member@example.org")


def test_failed_sign_in_shows_error_and_creates_no_session(provider_page, dashboard):
    page = provider_page
    expected_errors = {"unverified": "not verified your email"} | dict.fromkeys(
        ["Cancel", *INVALID_TOKEN_ACCOUNTS], "did not finish"
    )
    for link_name, expected_message in expected_errors.items():
        page.get_by_role("link", name=link_name, exact=True).click()
        expect(page.get_by_role("alert")).to_contain_text(expected_message)
        assert page.request.get(f"{dashboard.url}/tools/why/api/v1/jobs").status == 401
        page.get_by_role("link", name="Sign in with single sign-on").click()


def test_callback_from_another_session_returns_401(provider_page, dashboard):
    callback_url = provider_page.get_by_role("link", name="member", exact=True).get_attribute("href")
    assert dashboard.get(callback_url.removeprefix(dashboard.url), token=None).status_code == 401


def build_user_or_none(claims):
    try:
        return build_user(claims)
    except InvalidClaims:
        return None


@pytest.mark.parametrize("account", ACCOUNTS)
def test_claims_map_to_same_user_as_in_api_server(oidc_cluster, provider, settings, account):
    for name, value in (CLAIM_MAPPING | {"REQUIRED_CLAIMS": REQUIRED_CLAIMS}).items():
        setattr(settings, f"KUEUEUI_OIDC_{name}", value)
    api_server_user = review_token(Client(str(oidc_cluster.write_kubeconfig())), provider.issue_id_token(account))
    assert build_user_or_none(provider.build_claims(account)) == api_server_user
    assert (api_server_user is not None) == (account in ("member", "one-group", "no-groups", "admin-claims"))


@pytest.mark.parametrize(
    ("claim", "prefix", "username"),
    [
        ("sub", "", "https://issuer.example#1234"),
        ("sub", "-", "1234"),
        ("sub", "sso:", "sso:1234"),
        ("email", "", "member@example.org"),
    ],
)
def test_username_prefix_matches_api_server_defaults(settings, claim, prefix, username):
    settings.KUEUEUI_OIDC_ISSUER = "https://issuer.example"
    settings.KUEUEUI_OIDC_USERNAME_CLAIM, settings.KUEUEUI_OIDC_USERNAME_PREFIX = claim, prefix
    user = build_user(ACCOUNTS["member"] | {"sub": "1234"})
    assert (user.username, user.groups) == (username, ("system:authenticated",))


@pytest.mark.parametrize(
    ("claims", "groups_prefix"),
    [
        ({"groups": ["vision", "system:masters"]}, ""),
        ({"groups": "system:serviceaccounts:kube-system"}, ""),
        ({"groups": [":masters"]}, "system"),
        ({"email": "system:kube-controller-manager"}, ""),
    ],
)
def test_reserved_names_are_refused(settings, claims, groups_prefix):
    settings.KUEUEUI_OIDC_USERNAME_CLAIM, settings.KUEUEUI_OIDC_GROUPS_CLAIM = "email", "groups"
    settings.KUEUEUI_OIDC_GROUPS_PREFIX = groups_prefix
    with pytest.raises(InvalidClaims, match="which Kubernetes reserves"):
        build_user(ACCOUNTS["member"] | claims)


def test_allauth_account_urls_and_admin_are_not_exposed(client, db):
    assert client.get("/sign-in/oidc/").status_code == 404
    for path in ("/accounts/signup/", "/accounts/login/", "/admin/"):
        assert client.get(path).url.startswith("/sign-in/")

"""Tests of the authentication middleware: sessions, bearer tokens, CSRF and throttling."""

import time
from urllib.parse import parse_qs, urlsplit

import pytest
import time_machine
from django.contrib.sessions.models import Session
from django.test import Client

from kueueui.accounts.throttling import MAX_FAILURES, WINDOW_SECONDS
from tests.accounts.clients import create_bearer_client, create_operator_client, create_scoped_client
from tests.harness.environment import OPERATOR_TOKEN

pytestmark = pytest.mark.usefixtures("auth_urlconf")


@pytest.fixture(autouse=True)
def use_file_source(settings):
    settings.KUEUEUI_SOURCE = "file"


def create_session_client(**options):
    client = Client(**options)
    client.get("/", {"token": OPERATOR_TOKEN})
    return client


def test_page_redirects_to_sign_in_and_back(client):
    sign_in_url = client.get("/page/?state=blocked&q=a%26b").url
    assert parse_qs(urlsplit(sign_in_url).query) == {"next": ["/page/?state=blocked&q=a%26b"]}
    assert "Operator token" in client.get(sign_in_url).text
    assert client.post(sign_in_url, {"token": f" {OPERATOR_TOKEN}\n"}).url == "/page/?state=blocked&q=a%26b"
    assert client.get("/page/").json() == {"name": "(operator)", "tenants": None}


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        ("/api/whoami", {}),
        ("/api/no-such-thing", {}),
        (f"/api/whoami?token={OPERATOR_TOKEN}", {}),
        ("/metrics", {}),
        ("/page/", {"HX-Request": "true"}),
        ("/page/", {"Authorization": "Bearer wrong"}),
        ("/api/whoami", {"Authorization": "Bearer "}),
        ("/api/whoami", {"Authorization": "Bearer caf\xe9"}),
        ("/api/whoami", {"Authorization": f"Basic {OPERATOR_TOKEN}"}),
    ],
)
def test_unauthenticated_api_and_htmx_requests_return_401(client, path, headers):
    response = client.get(path, headers=headers)
    assert (response.status_code, response["WWW-Authenticate"]) == (401, "Bearer")
    assert response.json()["error"]["code"] == "unauthorized"


def test_invalid_bearer_token_does_not_fall_back_to_session():
    assert create_session_client().get("/api/whoami", headers={"Authorization": "Bearer wrong"}).status_code == 401


def test_probes_accept_any_host_and_static_files_need_no_credentials(client):
    assert client.get("/healthz", headers={"Host": "10.1.2.3:8000"}).status_code == 200
    assert client.get("/static/accounts.css").status_code == 200
    assert client.get("/sign-in/", headers={"Host": "elsewhere.example"}).status_code == 400


def test_token_link_signs_in_and_redirects_without_token(client):
    assert client.get("/page/", {"state": "blocked", "token": OPERATOR_TOKEN}).url == "/page/?state=blocked"
    assert client.get("/page/").status_code == 200
    assert OPERATOR_TOKEN not in str(dict(client.session))


def test_stale_token_link_shows_error_without_token(client):
    response = client.get("/", {"token": "stale-token"}, follow=True)
    assert "no longer valid" in response.text
    assert "stale-token" not in response.text + str(response.redirect_chain)


@pytest.mark.parametrize("next_url", ["https://example.org/", "//example.org/", "/\\example.org", "javascript:1", "x"])
def test_sign_in_never_redirects_to_external_url(client, next_url):
    assert client.post("/sign-in/", {"token": OPERATOR_TOKEN}, query_params={"next": next_url}).url == "/"


def test_empty_operator_token_disables_operator_access(settings):
    client = create_session_client()
    settings.KUEUEUI_OPERATOR_TOKEN = ""
    assert client.get("/api/whoami").status_code == 401
    assert client.post("/sign-in/", {"token": ""}).status_code == 401
    assert client.get("/?token=").url.startswith("/sign-in/")


def test_session_expires_after_eight_hours_despite_activity():
    client, start = create_session_client(), time.time()
    for hours, expected_status in [(4, 200), (7.99, 200), (8.01, 401)]:
        with time_machine.travel(start + hours * 3600):
            assert client.get("/api/whoami").status_code == expected_status


def test_sign_out_invalidates_copied_session_cookie(settings):
    client, copied_client = create_session_client(), Client()
    copied_client.cookies[settings.SESSION_COOKIE_NAME] = client.cookies[settings.SESSION_COOKIE_NAME].value
    assert client.get("/sign-out/").status_code == 405
    assert copied_client.get("/api/whoami").status_code == 200
    client.post("/sign-out/")
    assert copied_client.get("/api/whoami").status_code == 401


def test_session_row_cannot_be_used_as_a_cookie(settings):
    session_key, other_client = create_session_client().session.session_key, Client()
    row = Session.objects.get()
    assert session_key not in row.session_key + row.session_data
    other_client.cookies[settings.SESSION_COOKIE_NAME] = row.session_key
    assert other_client.get("/api/whoami").status_code == 401


@pytest.mark.parametrize("path", ["/sign-in/", "/sign-out/"])
@pytest.mark.parametrize(
    ("origin", "expected_status"), [("http://testserver", 302), ("http://localhost:1", 403), ("null", 403)]
)
def test_outdated_csrf_token_signs_in_and_out_only_from_own_origin(path, origin, expected_status):
    client, form = create_session_client(enforce_csrf_checks=True), {"csrfmiddlewaretoken": "x" * 64}
    response = client.post(path, form | {"token": OPERATOR_TOKEN}, headers={"Origin": origin})
    assert response.status_code == expected_status


def test_only_bearer_responses_may_be_stored():
    assert "no-store" in create_session_client().get("/api/whoami")["Cache-Control"]
    assert create_operator_client().get("/api/whoami")["Cache-Control"] == "private, no-cache"


def test_csrf_token_is_required_for_sessions_but_not_bearer_tokens(settings):
    client = create_session_client(enforce_csrf_checks=True)
    response = client.post("/api/whoami")
    assert (response.status_code, response.json()["error"]["code"]) == (403, "csrf_failed")
    csrf_headers = {"X-CSRFToken": client.cookies[settings.CSRF_COOKIE_NAME].value}
    assert client.post("/api/whoami", headers=csrf_headers).status_code == 200
    assert client.post("/api/whoami", headers=csrf_headers | {"Origin": "http://localhost:1"}).status_code == 403
    assert create_operator_client(enforce_csrf_checks=True).post("/sign-out/").status_code == 302
    assert Client(enforce_csrf_checks=True).post("/sign-in/", {"token": OPERATOR_TOKEN}).status_code == 403


def test_responses_are_private_and_csp_forbids_inline_content(client):
    for response in (client.get("/sign-in/"), create_session_client().get("/page/"), client.get("/api/whoami")):
        assert "private" in response["Cache-Control"]
        assert "default-src 'none'" in response["Content-Security-Policy"]
        assert "unsafe" not in response["Content-Security-Policy"]


def test_authenticated_request_runs_at_most_one_query(django_assert_num_queries):
    for client, query_count in [(create_session_client(), 1), (create_operator_client(), 0)]:
        with django_assert_num_queries(query_count):
            assert client.get("/api/whoami").status_code == 200


def test_scoped_test_client_has_given_scope():
    assert create_scoped_client({"vision": "uid-1"}).get("/api/whoami/other").json()["tenants"] == {"vision": "uid-1"}


def send_invalid_tokens(**options):
    for number in range(MAX_FAILURES):
        assert create_bearer_client(f"invalid-{number}").get("/api/whoami", **options).status_code == 401


def test_throttling_blocks_new_sign_ins_from_failing_address_only(client):
    browser = create_session_client()
    send_invalid_tokens()
    throttled = client.post("/sign-in/", {"token": OPERATOR_TOKEN})
    assert (throttled.status_code, "Try again in" in throttled.text) == (429, True)
    assert 0 < int(throttled["Retry-After"]) <= WINDOW_SECONDS
    assert client.get("/", {"token": OPERATOR_TOKEN}).status_code == 429
    assert create_operator_client().get("/api/whoami").json()["error"]["code"] == "too_many_attempts"
    assert browser.get("/page/").status_code == 200
    assert client.post("/sign-in/", {"token": OPERATOR_TOKEN}, REMOTE_ADDR="192.0.2.7").status_code == 302
    with time_machine.travel(time.time() + WINDOW_SECONDS + 1):
        assert create_operator_client().get("/api/whoami").status_code == 200


def test_authenticated_client_is_exempt_from_throttling():
    api_client = create_operator_client()
    send_invalid_tokens()
    assert api_client.get("/api/whoami").status_code == 200


def test_repeated_invalid_token_counts_as_one_failure():
    statuses = {create_bearer_client("expired").get("/api/whoami").status_code for _ in range(2 * MAX_FAILURES)}
    assert statuses == {401}


@pytest.mark.parametrize(
    ("proxy_count", "failing_address", "next_address", "expected_status"),
    [
        (1, "192.0.2.1", "192.0.2.2", 401),
        (1, "192.0.2.1", "192.0.2.2, 192.0.2.1", 429),
        (0, "192.0.2.1", "192.0.2.2", 429),
        (2, "192.0.2.1, 10.0.0.1", "192.0.2.2, 10.0.0.1", 401),
        (1, "2001:db8::1", "2001:db8::2", 429),
        (1, "2001:db8::1", "2001:db8:1::1", 401),
        (1, "::ffff:192.0.2.1", "::ffff:192.0.2.2", 401),
        (1, "192.0.2.1:4000", "192.0.2.2:4000", 401),
        (1, "192.0.2.1:4000", "192.0.2.1:4001", 429),
        (1, "[2001:db8::1]:4000", "[2001:db8:1::1]:4000", 401),
        (1, "not-an-address", "", 429),
    ],
)
def test_throttling_uses_client_address_from_trusted_proxies(
    settings, proxy_count, failing_address, next_address, expected_status
):
    settings.KUEUEUI_PROXY_COUNT = proxy_count
    send_invalid_tokens(headers={"X-Forwarded-For": failing_address})
    assert (
        create_bearer_client("one-more").get("/api/whoami", headers={"X-Forwarded-For": next_address}).status_code
        == expected_status
    )

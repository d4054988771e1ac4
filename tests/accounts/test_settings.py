"""Tests of the security settings: TLS proxies, URL prefixes, cookies and validation."""

import runpy
import subprocess
import sys
from unittest import mock

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.wsgi import WSGIHandler
from django.urls import clear_script_prefix, set_script_prefix

from kueueui.settings import application, database, security
from tests.harness import OPERATOR_TOKEN, ROOT, build_product_environment

PUBLIC_URL = "https://tools.example.org/why"


def load_security_settings(public_url="", database_name="mirror.sqlite3", **env):
    with (
        mock.patch.object(application, "KUEUEUI_PUBLIC_URL", public_url),
        mock.patch.object(database, "DATABASES", {"default": {"NAME": database_name}}),
        mock.patch.dict("os.environ", env),
    ):
        return {name: value for name, value in runpy.run_path(security.__file__).items() if name.isupper()}


@pytest.fixture
def tls_proxy_headers(auth_urlconf, settings):
    for name, value in load_security_settings(PUBLIC_URL).items():
        if name != "DATABASES":
            setattr(settings, name, value)
    set_script_prefix(settings.FORCE_SCRIPT_NAME)  # Django's test client does not set the script prefix.
    yield {"Host": "tools.example.org", "X-Forwarded-Proto": "https"}
    clear_script_prefix()


@pytest.mark.parametrize("prefix", ["/why", ""], ids=["proxy keeps the prefix", "proxy strips the prefix"])
def test_redirects_and_cookies_are_correct_behind_tls_proxy_with_prefix(tls_proxy_headers, client, prefix):
    assert client.get(f"{prefix}/page/", headers=tls_proxy_headers).url == "/why/sign-in/?next=%2Fwhy%2Fpage%2F"
    response = client.get(f"{prefix}/page/", {"token": OPERATOR_TOKEN}, headers=tls_proxy_headers)
    assert (response.url, "Strict-Transport-Security" in response) == ("/why/page/", True)
    flags = [
        (cookie["secure"], cookie["httponly"], cookie["samesite"], cookie["path"])
        for cookie in response.cookies.values()
    ]
    assert flags == [(True, "", "Lax", "/why"), *[(True, True, "Lax", "/why")] * 2]  # identity, CSRF, session
    assert client.get(f"{prefix}/page/").url == f"{PUBLIC_URL}/page/"
    for path in ("/healthz", "/api/whoami"):
        assert client.get(prefix + path, headers={"Host": "localhost"}).status_code == 200


def test_production_settings_pass_deploy_check(tmp_path):
    (tmp_path / "data").mkdir()  # the checks open the database
    env = {"KUEUEUI_PUBLIC_URL": PUBLIC_URL, "KUEUEUI_SECRET_KEY": "0123456789" * 5}
    command = [sys.executable, ROOT / "manage.py", "check", "--deploy", "--fail-level=WARNING"]
    result = subprocess.run(command, env=build_product_environment(tmp_path, env), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_wsgi_handler_fails_without_secret_key(settings):
    settings.SECRET_KEY = ""
    with pytest.raises(ImproperlyConfigured, match="SECRET_KEY"):
        WSGIHandler()


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"DATABASE_URL": "postgres:///kueueui", "KUEUEUI_SECRET_KEY": ""}, "KUEUEUI_SECRET_KEY"),
        ({"public_url": "tools.example.org"}, "KUEUEUI_PUBLIC_URL"),
        ({"KUEUEUI_PROXY_COUNT": "-1"}, "KUEUEUI_PROXY_COUNT"),
        ({"KUEUEUI_OIDC_ISSUER": "https://sso.example.org"}, "KUEUEUI_OIDC_CLIENT_ID"),
        ({"KUEUEUI_OIDC_ISSUER": "http://sso.example.org", "KUEUEUI_OIDC_CLIENT_ID": "kueueui"}, "https://"),
    ],
)
def test_invalid_setting_error_names_setting(overrides, expected_message):
    with pytest.raises(ImproperlyConfigured, match=expected_message):
        load_security_settings(**overrides)


def test_cookie_names_differ_per_database():
    first, first_reloaded, second = (
        load_security_settings(database_name=name) for name in ("first", "first", "second")
    )
    for name in ("SESSION_COOKIE_NAME", "CSRF_COOKIE_NAME"):
        assert first[name] == first_reloaded[name] != second[name]

"""Authentication, cookies, TLS and the content security policy. docs/access.md explains each setting."""

import hashlib
from urllib.parse import urlsplit

import environ
from django.core.exceptions import ImproperlyConfigured
from django.utils.csp import CSP

from kueueui.settings.application import KUEUEUI_PUBLIC_URL
from kueueui.settings.database import DATABASES

env = environ.Env()


def _read_string(name: str, default: str = "") -> str:
    """Return variable `name`, or `default` if it is unset or empty. env.str() would expand a leading "$"."""
    return str(env.ENVIRON.get(name) or default)


SECRET_KEY = _read_string("KUEUEUI_SECRET_KEY")
if not SECRET_KEY and _read_string("DATABASE_URL"):
    raise ImproperlyConfigured("Set KUEUEUI_SECRET_KEY, to the same 50 or more random characters in every process.")
KUEUEUI_OPERATOR_TOKEN = _read_string("KUEUEUI_OPERATOR_TOKEN").strip()

_public_url = urlsplit(KUEUEUI_PUBLIC_URL)
if KUEUEUI_PUBLIC_URL and (_public_url.scheme not in ("http", "https") or not _public_url.hostname):
    raise ImproperlyConfigured(
        "KUEUEUI_PUBLIC_URL must be an absolute http or https URL, such as https://example.org/kueueui."
    )
FORCE_SCRIPT_NAME = _public_url.path or None
ALLOWED_HOSTS: list[str] = ["127.0.0.1", "localhost", "[::1]", *env.list("KUEUEUI_ALLOWED_HOSTS", default=[])]
if _public_url.hostname:
    ALLOWED_HOSTS.append(f"[{_public_url.hostname}]" if ":" in _public_url.hostname else _public_url.hostname)
    CSRF_TRUSTED_ORIGINS = [f"{_public_url.scheme}://{_public_url.netloc}"]

# The dashboard does not terminate TLS, so an https URL implies a reverse proxy.
_behind_tls = _public_url.scheme == "https"
_proxy_count = _read_string("KUEUEUI_PROXY_COUNT", "1" if _behind_tls else "0")
if not _proxy_count.isdecimal():
    raise ImproperlyConfigured("KUEUEUI_PROXY_COUNT must be a non-negative integer.")
KUEUEUI_PROXY_COUNT = int(_proxy_count)
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_SSL_REDIRECT = _behind_tls
if _behind_tls:
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SECURE_SSL_HOST = _public_url.netloc
    SECURE_HSTS_SECONDS = 365 * 24 * 3600
    # In-cluster clients connect to the Service directly, over HTTP.
    SECURE_REDIRECT_EXEMPT = [r"(^|/)(healthz|readyz|metrics)$", r"(^|/)api/"]
# HSTS includeSubDomains and preload are the domain owner's decision.
SILENCED_SYSTEM_CHECKS = ["security.W005", "security.W021"]

# Browsers share cookies between the ports of a host, so each dashboard instance has unique cookie names.
_database = DATABASES["default"]
_instance_key = repr((_database.get("HOST"), _database["NAME"], _public_url.path))
_instance_hash = hashlib.sha256(_instance_key.encode()).hexdigest()[:8]
SESSION_COOKIE_NAME = f"kueueui-session-{_instance_hash}"
CSRF_COOKIE_NAME = f"kueueui-csrf-{_instance_hash}"
# Read by static/session.js. If it expired while a page is open, that page would be discarded.
IDENTITY_COOKIE_NAME = f"kueueui-identity-{_instance_hash}"
IDENTITY_COOKIE_AGE = 30 * 24 * 3600
SESSION_ENGINE = "kueueui.accounts.session_store"
SESSION_COOKIE_PATH = CSRF_COOKIE_PATH = _public_url.path or "/"
SESSION_COOKIE_AGE = 8 * 3600
CSRF_COOKIE_AGE = None
CSRF_COOKIE_HTTPONLY = True
CSRF_FAILURE_VIEW = "kueueui.accounts.errors.handle_csrf_failure"

SECURE_CSP = {
    "default-src": [CSP.NONE],
    "script-src": [CSP.SELF],
    "style-src": [CSP.SELF],
    "img-src": [CSP.SELF, "data:"],
    "font-src": [CSP.SELF],
    "connect-src": [CSP.SELF],
    "form-action": [CSP.SELF],
    "base-uri": [CSP.NONE],
    "frame-ancestors": [CSP.NONE],
}

# These match the API server's --oidc-* flags, defaults included.
KUEUEUI_OIDC_ISSUER = _read_string("KUEUEUI_OIDC_ISSUER")
KUEUEUI_OIDC_USERNAME_CLAIM = _read_string("KUEUEUI_OIDC_USERNAME_CLAIM", "sub")
KUEUEUI_OIDC_USERNAME_PREFIX = _read_string("KUEUEUI_OIDC_USERNAME_PREFIX")
KUEUEUI_OIDC_GROUPS_CLAIM = _read_string("KUEUEUI_OIDC_GROUPS_CLAIM")
KUEUEUI_OIDC_GROUPS_PREFIX = _read_string("KUEUEUI_OIDC_GROUPS_PREFIX")
KUEUEUI_OIDC_REQUIRED_CLAIMS: dict[str, str] = env.dict("KUEUEUI_OIDC_REQUIRED_CLAIMS", default={})
KUEUEUI_OIDC_NAME = _read_string("KUEUEUI_OIDC_NAME", "single sign-on")

SOCIALACCOUNT_ADAPTER = "kueueui.accounts.oidc.OidcAdapter"
# The CSP's form-action would block a form's redirect to the provider, so the sign-in page uses a link.
SOCIALACCOUNT_LOGIN_ON_GET = True
if KUEUEUI_OIDC_ISSUER:
    if not _read_string("KUEUEUI_OIDC_CLIENT_ID"):
        raise ImproperlyConfigured("KUEUEUI_OIDC_ISSUER requires KUEUEUI_OIDC_CLIENT_ID.")
    # allauth relies on TLS, not on the ID token's signature.
    _issuer_url = urlsplit(KUEUEUI_OIDC_ISSUER)
    if _issuer_url.scheme != "https" and _issuer_url.hostname not in ("127.0.0.1", "localhost", "::1"):
        raise ImproperlyConfigured("KUEUEUI_OIDC_ISSUER must start with https://.")
    SOCIALACCOUNT_PROVIDERS = {
        "openid_connect": {
            "APP": {
                "provider_id": "oidc",
                "client_id": _read_string("KUEUEUI_OIDC_CLIENT_ID"),
                "secret": _read_string("KUEUEUI_OIDC_CLIENT_SECRET"),
                "settings": {
                    "server_url": KUEUEUI_OIDC_ISSUER.rstrip("/"),
                    "scope": _read_string("KUEUEUI_OIDC_SCOPES", "openid profile email").replace(",", " ").split(),
                    "oauth_pkce_enabled": True,
                    "fetch_userinfo": False,
                    # Validate ID tokens against the configured issuer, not the one in the discovery document.
                    "openid_configuration_overrides": {"issuer": KUEUEUI_OIDC_ISSUER},
                },
            }
        }
    }

"""Django's apps, middleware, templates and static files."""

from pathlib import Path

from kueueui.settings.security import FORCE_SCRIPT_NAME

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent.parent
# Templates and static files are inside the package in a wheel, and next to it in a checkout.
_ASSET_DIRECTORY = _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "templates").is_dir() else _PACKAGE_DIRECTORY.parent

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "allauth",
    "allauth.account",
    "allauth.socialaccount",
    "allauth.socialaccount.providers.openid_connect",
    "django_htmx",
    "ninja",
    "kueueui.mirror",
    "kueueui.verdicts",
    "kueueui.accounts",
    "kueueui.actions",
    "kueueui.actions.events",
    "kueueui.notifications",
    "kueueui.web",
]
MIDDLEWARE = [
    "kueueui.accounts.middleware.UrlPrefixMiddleware",
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.middleware.csp.ContentSecurityPolicyMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "kueueui.accounts.middleware.AuthenticationMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "allauth.account.middleware.AccountMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [_ASSET_DIRECTORY / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "kueueui.accounts.sessions.get_template_context",
            ]
        },
    }
]
ROOT_URLCONF = "kueueui.urls"
WSGI_APPLICATION = "kueueui.wsgi.application"
STATIC_URL = f"{FORCE_SCRIPT_NAME or ''}/static/"
STATICFILES_DIRS = [_ASSET_DIRECTORY / "static"]
WHITENOISE_USE_FINDERS = True
# The limit for any request body. Percent-encoding can triple the size of a manifest, which has its own limit.
DATA_UPLOAD_MAX_MEMORY_SIZE = 16 * 2**20
USE_I18N = False
TIME_ZONE = "UTC"

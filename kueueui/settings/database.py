"""Database and Celery broker settings."""

from urllib.parse import parse_qs, urlsplit

import environ
from django.core.exceptions import ImproperlyConfigured

from kueueui.paths import get_data_directory

env = environ.Env()

KUEUEUI_DATA_DIR = get_data_directory()
REDIS_URL: str = env.str("REDIS_URL", default="")
_redis_url = urlsplit(REDIS_URL)
if _redis_url.scheme == "rediss" and "ssl_cert_reqs" not in parse_qs(_redis_url.query):
    # Celery's default is to accept any certificate.
    REDIS_URL += f"{'&' if _redis_url.query else '?'}ssl_cert_reqs=required"
DATABASE_URL: str = env.ENVIRON.get("DATABASE_URL", "")

if DATABASE_URL:
    _database = env.db_url_config(DATABASE_URL)
    if _database.get("ENGINE") != "django.db.backends.postgresql":
        raise ImproperlyConfigured("DATABASE_URL must have the form postgres://USER:PASSWORD@HOST/DATABASE.")
    # Without these timeouts, an unreachable database host would block a step for many minutes.
    _connection_timeouts = {
        "connect_timeout": 5,
        "keepalives_idle": 10,
        "keepalives_interval": 5,
        "tcp_user_timeout": 30_000,
    }
    _database |= {"OPTIONS": _connection_timeouts | _database.get("OPTIONS", {}), "CONN_HEALTH_CHECKS": True}
    # Behind PgBouncer in transaction mode, the next FETCH may reach another connection.
    _database["DISABLE_SERVER_SIDE_CURSORS"] = True
else:
    _database = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": env.str("KUEUEUI_SQLITE_FILE", default=str(KUEUEUI_DATA_DIR / "mirror.sqlite3")),
        "OPTIONS": {
            "transaction_mode": "IMMEDIATE",
            "timeout": 30,
            # Each length of an IN list or a VALUES list is a statement, and a cached one retains its last parameters.
            "cached_statements": 24,
            "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA journal_size_limit=67108864",
        },
    }
DATABASES = {"default": {"CONN_MAX_AGE": None} | _database}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

"""Logging settings."""

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "plain": {
            "class": "kueueui.terminal.EscapingFormatter",
            "format": "%(asctime)s %(levelname)s %(message)s",
            "datefmt": "%Y-%m-%d %H:%M:%S",
        }
    },
    # Log only exceptions, and not intentional 5xx responses such as the 503 from /readyz.
    "filters": {
        "exceptions_only": {"()": "django.utils.log.CallbackFilter", "callback": lambda record: bool(record.exc_info)}
    },
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        "kueueui": {"level": "INFO"},
        "django": {"handlers": [], "level": "ERROR"},
        "django.request": {"filters": ["exceptions_only"]},
        "waitress.queue": {"level": "ERROR"},
    },
}

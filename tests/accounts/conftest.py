import pytest

from kueueui.accounts import namespace_access, token_auth, ttl_cache


@pytest.fixture
def auth_urlconf(db, settings):
    """Serve tests/accounts/urls.py behind the authentication middleware, with empty caches."""
    settings.ROOT_URLCONF = "tests.accounts.urls"
    namespace_access.clear_caches()
    token_auth.clear_caches()


@pytest.fixture
def advance_cache_clock(monkeypatch):
    """Return a function that advances the clock of every TtlCache by `seconds`."""

    def advance_clock(seconds):
        previous_clock = ttl_cache.monotonic
        monkeypatch.setattr(ttl_cache, "monotonic", lambda: previous_clock() + seconds)

    yield advance_clock
    namespace_access.clear_caches()
    token_auth.clear_caches()

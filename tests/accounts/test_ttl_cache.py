"""Tests of TtlCache."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kueueui.accounts import ttl_cache
from kueueui.accounts.ttl_cache import ERROR_TTL_SECONDS, TtlCache
from tests.harness import wait_until


def raise_lookup_error():
    raise LookupError


def test_value_is_cached_then_refreshed_in_background_then_expires(advance_cache_clock):
    cache, can_load, counter = TtlCache(60), threading.Event(), itertools.count(2)

    def load_value():
        can_load.wait()
        return next(counter)

    assert cache.get("key", lambda: 1) == 1
    advance_cache_clock(20)
    assert cache.get("key", raise_lookup_error) == 1
    advance_cache_clock(20)
    assert cache.get("key", load_value) == 1
    can_load.set()
    wait_until(lambda: cache.get("key", load_value) == 2)
    advance_cache_clock(60)
    assert cache.get("key", load_value) == 3


def test_error_is_cached_briefly_and_expired_value_is_not_served(advance_cache_clock):
    cache = TtlCache(60)
    cache.get("key", lambda: "old")
    advance_cache_clock(60)
    for loader in (raise_lookup_error, lambda: "too soon"):
        with pytest.raises(LookupError):
            cache.get("key", loader)
    advance_cache_clock(ERROR_TTL_SECONDS)
    assert cache.get("key", lambda: "new") == "new"


def test_concurrent_callers_share_one_load():
    cache, can_load, counter = TtlCache(60), threading.Event(), itertools.count(1)

    def load_value():
        can_load.wait()
        return next(counter)

    with pytest.raises(TimeoutError):
        cache.get("key", load_value, timeout=0)
    with ThreadPoolExecutor(5) as executor:
        values = executor.map(lambda _: cache.get("key", load_value), range(5))
        can_load.set()
        assert set(values) == {1}


def test_oldest_entry_is_evicted_at_max_entries(monkeypatch):
    monkeypatch.setattr(ttl_cache, "MAX_ENTRIES", 2)
    cache = TtlCache(60)
    for key in "abc":
        cache.get(key, lambda: "first")
    assert [cache.get(key, lambda: "second") for key in "cba"] == ["first", "first", "second"]

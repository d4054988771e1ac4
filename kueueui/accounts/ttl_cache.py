"""An in-process TTL cache for API server responses, with background refresh."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import monotonic

MAX_ENTRIES = 10_000
# Errors are cached briefly, so that not every request calls an API server that is failing.
ERROR_TTL_SECONDS = 2


@dataclass
class _Load[ValueT]:
    """One call of a loader, in flight or finished."""

    started_at: float
    future: Future[ValueT] = field(default_factory=Future)
    failed_at: float = float("inf")


class TtlCache[ValueT]:
    """Thread-safe cache whose values expire `ttl` seconds after their load started.

    A hit in the second half of the TTL refreshes the value in the background, so a polling client never blocks.
    Concurrent callers with the same key share one load.
    """

    def __init__(self, ttl: float) -> None:
        self._ttl = ttl
        self._lock = threading.Lock()
        self._latest_loads: dict[Hashable, _Load[ValueT]] = {}
        self._successful_loads: dict[Hashable, _Load[ValueT]] = {}

    def get(self, key: Hashable, loader: Callable[[], ValueT], timeout: float | None = None) -> ValueT:
        """Return the value for `key`, calling `loader` on a miss.

        Raises the exception of `loader`, or TimeoutError after `timeout` seconds; the load then continues.
        """
        with self._lock:
            now = monotonic()
            load = self._successful_loads.get(key)
            age = now - load.started_at if load else self._ttl
            if age >= self._ttl / 2:
                latest = self._latest_loads.get(key)
                if not latest or latest is load or now - latest.failed_at >= ERROR_TTL_SECONDS:
                    latest = self._start_load(key, loader, now)
                if age >= self._ttl:
                    load = latest
        assert load
        return load.future.result(timeout)

    def clear(self) -> None:
        with self._lock:
            self._latest_loads.clear()
            self._successful_loads.clear()

    def _start_load(self, key: Hashable, loader: Callable[[], ValueT], now: float) -> _Load[ValueT]:
        self._latest_loads.pop(key, None)
        if len(self._latest_loads) >= MAX_ENTRIES:
            oldest_key = next(iter(self._latest_loads))
            del self._latest_loads[oldest_key]
            self._successful_loads.pop(oldest_key, None)
        load = self._latest_loads[key] = _Load(now)
        threading.Thread(target=self._run_loader, args=(key, loader, load), name="review", daemon=True).start()
        return load

    def _run_loader(self, key: Hashable, loader: Callable[[], ValueT], load: _Load[ValueT]) -> None:
        try:
            value = loader()
        except Exception as error:
            load.failed_at = monotonic()
            load.future.set_exception(error)
            return
        with self._lock:
            if self._latest_loads.get(key) is load:
                self._successful_loads[key] = load
            load.future.set_result(value)

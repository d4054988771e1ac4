"""Assigns requests to threads, so that the polls of open pages do not delay a page that a person is waiting for.

All threads share the GIL, which a request releases for each database row and must then reacquire.
"""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, override

from waitress.task import ThreadedTaskDispatcher

REQUEST_THREAD_COUNT = 12
POLL_THREAD_COUNT = 3
MAX_POLL_DELAY_SECONDS = 0.3  # from its arrival, so that a long request does not limit the rate of polls


class _Task(NamedTuple):
    service: Callable[[], None]
    cancel: Callable[[], None]


class RequestDispatcher(ThreadedTaskDispatcher):
    """Runs polls in their own threads. A poll first waits until no other request is active, or until its deadline."""

    def __init__(self, max_poll_delay: float = MAX_POLL_DELAY_SECONDS) -> None:
        super().__init__()
        self._max_poll_delay = max_poll_delay
        self._request_count = 0  # of the queued and running requests that are not polls
        self._request_finished = threading.Condition()
        self._poll_dispatcher: Any = ThreadedTaskDispatcher()
        self._poll_dispatcher.set_thread_count(POLL_THREAD_COUNT)
        self.set_thread_count(REQUEST_THREAD_COUNT)

    @override
    def add_task(self, task: Any) -> None:
        """`task` is an HTTPChannel, which serves the first of its `requests`."""
        if "LIVE_STAMP" in task.requests[0].headers:  # see web/polling.py
            deadline = time.monotonic() + self._max_poll_delay
            self._poll_dispatcher.add_task(_Task(partial(self._serve_poll, task, deadline), task.cancel))
            return
        with self._request_finished:
            self._request_count += 1
        super().add_task(_Task(partial(self._serve_request, task), task.cancel))  # type: ignore[arg-type]

    def _serve_poll(self, channel: Any, deadline: float) -> None:
        with self._request_finished:
            self._request_finished.wait_for(lambda: not self._request_count, deadline - time.monotonic())
        channel.service()

    def _serve_request(self, channel: Any) -> None:
        try:
            channel.service()
        finally:
            with self._request_finished:
                self._request_count -= 1
                self._request_finished.notify_all()

    @override
    def shutdown(self, cancel_pending: bool = True, timeout: int = 5) -> bool:
        self._poll_dispatcher.shutdown(cancel_pending, timeout)
        return super().shutdown(cancel_pending, timeout)

"""Polls have their own threads, and a lower priority than other requests."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

from kueueui.cli.request_dispatcher import REQUEST_THREAD_COUNT, RequestDispatcher

TIMEOUT_SECONDS = 30


class FakeChannel:
    """Has one request, which runs until `released` is set."""

    def __init__(self, dispatcher, released, **headers):
        self.requests, self.released, self.started = [SimpleNamespace(headers=headers)], released, threading.Event()
        self.was_released_at_start = None
        dispatcher.add_task(self)

    def service(self):
        self.was_released_at_start = self.released.is_set()
        self.started.set()
        self.released.wait(TIMEOUT_SECONDS)

    def cancel(self):
        pass


@contextmanager
def run_dispatcher(max_poll_delay):
    dispatcher, released = RequestDispatcher(max_poll_delay), threading.Event()
    try:
        yield dispatcher, released
    finally:
        released.set()
        dispatcher.shutdown()


def test_poll_waits_for_active_request():
    with run_dispatcher(max_poll_delay=10 * TIMEOUT_SECONDS) as (dispatcher, released):
        FakeChannel(dispatcher, released)
        poll = FakeChannel(dispatcher, released, LIVE_STAMP="stamp")
        assert not poll.started.wait(0.05)
        released.set()
        assert poll.started.wait(TIMEOUT_SECONDS)
        assert poll.was_released_at_start


def test_poll_runs_at_its_deadline_while_all_request_threads_are_busy():
    with run_dispatcher(max_poll_delay=0.01) as (dispatcher, released):
        for _ in range(REQUEST_THREAD_COUNT):
            FakeChannel(dispatcher, released)
        assert FakeChannel(dispatcher, released, LIVE_STAMP="stamp").started.wait(TIMEOUT_SECONDS / 2)


def test_blocked_polls_do_not_delay_request():
    with run_dispatcher(max_poll_delay=0) as (dispatcher, released):
        for _ in range(2 * REQUEST_THREAD_COUNT):
            FakeChannel(dispatcher, released, LIVE_STAMP="stamp")
        assert FakeChannel(dispatcher, released).started.wait(TIMEOUT_SECONDS / 2)

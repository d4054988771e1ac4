"""Runs work in child processes of `serve`, so that it shares no GIL with the requests."""

import multiprocessing
import os
import signal
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import wait

from django.db import connection

from kueueui.drivers.threads import SHUTDOWN_TIMEOUT_SECONDS, run_steps_in_threads
from kueueui.sync.runner import Step

# Works until the file descriptor that it is given becomes readable.
type Service = Callable[[int], None]


class ChildProcessFailed(Exception):
    """A child process exited while `serve` was running."""


def build_step_services(steps: Sequence[Step]) -> dict[str, Service]:
    """Return one service for each `Step.process`."""
    groups = defaultdict(list)
    for step in steps:
        groups[step.process].append(step)
    return {name: partial(_run_steps, group) for name, group in groups.items()}


def _run_steps(steps: Sequence[Step], stop_descriptor: int) -> None:
    os.nice(min(step.niceness for step in steps))
    with run_steps_in_threads(steps):
        wait([stop_descriptor])


@contextmanager
def run_in_processes(services: Mapping[str, Service], listener: socket.socket) -> Iterator[None]:
    """Fork one process for each service. The caller must have no other thread.

    If a child exits, this interrupts the main thread and raises ChildProcessFailed: the dashboard would otherwise keep
    serving verdicts that nothing updates. Children close `listener`, so that a killed parent frees its port.
    """
    connection.close()
    # Only the parent keeps the write end, so its children read the end of the file even if it is killed.
    read_descriptor, write_descriptor = os.pipe()

    def run_service(service: Service) -> None:
        for signal_number in (signal.SIGINT, signal.SIGTERM):  # a terminal signals the whole process group
            signal.signal(signal_number, lambda *_: None)
        threading.current_thread().name = multiprocessing.current_process().name  # which `top` then shows
        os.close(write_descriptor)
        listener.close()
        service(read_descriptor)

    context = multiprocessing.get_context("fork")
    children = [context.Process(target=run_service, args=[service], name=name) for name, service in services.items()]
    for child in children:
        child.start()
    is_stopping = threading.Event()
    failed_names: list[str] = []

    def watch_children() -> None:
        sentinels = wait([child.sentinel for child in children])
        if not is_stopping.is_set():
            failed_names.extend(child.name for child in children if child.sentinel in sentinels)
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch_children, name="children", daemon=True).start()
    try:
        yield
    finally:
        is_stopping.set()
        os.close(write_descriptor)
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS + 1
        for child in children:
            child.join(max(0, deadline - time.monotonic()))
            child.kill()
        for child in children:
            if child.name in failed_names:
                raise ChildProcessFailed(
                    f"The {child.name} process exited with status {child.exitcode}. "
                    f"Status {-signal.SIGKILL} usually means that the system ran out of memory."
                )

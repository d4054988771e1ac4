"""Runs each of some steps in a thread of the current process."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kueueui.mirror.lease import LeaseManager
from kueueui.sync.runner import Step, run_step

RETRY_SECONDS = 2  # interval between attempts to acquire a lease that another process holds
SHUTDOWN_TIMEOUT_SECONDS = 5


@contextmanager
def run_steps_in_threads(steps: Sequence[Step]) -> Iterator[None]:
    lease_manager = LeaseManager()

    def run_until_closed(step: Step) -> None:
        run_step(step, lease_manager)
        while lease_manager.sleep_while_open(RETRY_SECONDS):
            run_step(step, lease_manager)

    threads = [threading.Thread(target=run_until_closed, args=[step], name=step.name, daemon=True) for step in steps]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        lease_manager.close()
        # Abandoning a step after the timeout is safe, because all of its writes are transactional.
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))

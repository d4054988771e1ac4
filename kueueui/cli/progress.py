"""A progress line on standard error, for long reads."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kueueui.terminal import escape_controls, print_diagnostic

_ERASE_LINE = "\r\033[K"


def print_above_progress(message: str) -> None:
    if sys.stderr.isatty():
        print(_ERASE_LINE, end="", file=sys.stderr)
    print_diagnostic(message)


@contextmanager
def show_progress(get_message: Callable[[], str]) -> Iterator[None]:
    """Print `get_message()` every second while the block runs, if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    finished = threading.Event()

    def print_progress() -> None:
        elapsed_seconds = 0
        while not finished.wait(1):
            elapsed_seconds += 1
            message = escape_controls(get_message())
            print(f"{_ERASE_LINE}{message} ({elapsed_seconds} s)", end="", file=sys.stderr, flush=True)
        if elapsed_seconds:
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=print_progress, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()

"""Runs simulations outside the web process.

A request makes the pool's supervisor fork a server, which keeps a SandboxLoader up to date and exits when it has been
idle. The server forks a worker ahead of each call, which therefore starts from loaded state, can be killed at its
deadline, and leaves nothing behind. A long export also runs in a worker, to use a second core.
"""

import gc
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from django.db import DatabaseError, connection

from kueueui.simulation.check.sandbox import Sandbox
from kueueui.verdicts.sandbox import SandboxLoader, SandboxRequest, build_sandbox
from kueueui.verdicts.simulation_limits import Deadline, SimulationRefused

IDLE_SECONDS = 600
_KILL_DELAY_SECONDS = 1  # after the deadline, for a simulation that does not check it
_MIN_PARALLEL_ITEM_COUNT = 4
_MAP_RESULT_TIMEOUT_SECONDS = 5
_MAP_TIMEOUT_SECONDS = 60  # so that a stalled download does not keep a process
_map_slot = threading.Lock()
_pool: SimulationPool | None = None


class _Call(NamedTuple):
    function: Callable[[Sandbox], Any]
    request: SandboxRequest
    deadline: Deadline


class _MapCall(NamedTuple):
    create_function: Callable[[], Callable[[Any], bytes]]
    items: Sequence[Any]


def map_in_parallel[T](create_function: Callable[[], Callable[[T], bytes]], items: Sequence[T]) -> Iterator[bytes]:
    """Yield `create_function()(item)` for each of `items`. The arguments must be picklable.

    If the pool is free, one of its processes computes every second result, and stays one result ahead of the caller.
    This process computes the results that it does not deliver.
    """
    function = create_function()
    with closing(_iter_pool_results(_MapCall(create_function, items[1::2]), len(items))) as pool_results:
        next(pool_results, None)
        for index, item in enumerate(items):
            result = next(pool_results, None) if index % 2 else None
            yield function(item) if result is None else result


def _iter_pool_results(call: _MapCall, item_count: int) -> Generator[bytes | None]:
    """Yield None once `call` is submitted, and then its results until its process ends, fails or is late."""
    is_worthwhile = item_count >= _MIN_PARALLEL_ITEM_COUNT and os.process_cpu_count() != 1
    if _pool is None or not is_worthwhile or not _map_slot.acquire(blocking=False):
        return
    try:
        with suppress(EOFError, OSError), _pool.open_connection() as client:
            client.send(call)
            yield None
            while client.poll(_MAP_RESULT_TIMEOUT_SECONDS):
                yield client.recv_bytes()
    finally:
        _map_slot.release()


def run_simulation[T](function: Callable[[Sandbox], T], request: SandboxRequest, deadline: Deadline) -> T:
    """Call `function` on a sandbox for `request`, in the pool if there is one. It and its result must be picklable."""
    if _pool is None:
        return function(build_sandbox(request, deadline.check_expiry))
    result: T = _pool.submit_call(_Call(function, request, deadline))
    return result


def create_pool() -> SimulationPool:
    """Make this process submit its simulations to a pool. A forked process must call its `run_supervisor`."""
    global _pool
    _pool = SimulationPool()
    return _pool


class SimulationPool:
    def __init__(self) -> None:
        # Each datagram carries the descriptor of one call's connection, so the pool has no address to protect.
        self._sender, self._receiver = socket.socketpair(type=socket.SOCK_DGRAM)
        self._context = multiprocessing.get_context("fork")

    def open_connection(self) -> Connection:
        """Return a connection to the server, for one call."""
        client, server = multiprocessing.Pipe()
        with server:
            socket.send_fds(self._sender, [b"\0"], [server.fileno()])
        return client

    def submit_call(self, call: _Call) -> Any:
        with self.open_connection() as client:
            try:
                client.send(call)
                if not client.poll(max(0, call.deadline.remaining_seconds) + _KILL_DELAY_SECONDS):
                    raise TimeoutError
                result = client.recv()
            except (EOFError, OSError) as error:
                call.deadline.check_expiry()
                raise RuntimeError("The simulation's process failed or was killed.") from error
        if isinstance(result, Exception):
            raise result
        return result

    def run_supervisor(self, stop_descriptor: int) -> None:
        """Return when `stop_descriptor` is readable. The process must have no other thread."""
        while stop_descriptor not in wait([self._receiver, stop_descriptor]):
            server = self._context.Process(target=self._serve_calls, args=[stop_descriptor], name="simulation server")
            server.start()
            server.join()

    def _serve_calls(self, stop_descriptor: int) -> None:
        """An unexpected exception ends the process, and with it the loader's partial update."""
        loader = SandboxLoader()
        while True:
            reader, writer = multiprocessing.Pipe(duplex=False)
            with reader:
                with writer:
                    self._context.Process(target=self._answer_call, args=[loader, writer]).start()
                if stop_descriptor in wait([reader, stop_descriptor]):
                    for child in multiprocessing.active_children():
                        child.kill()
                    return
                try:
                    request: SandboxRequest | None = reader.recv()
                    with closing(connection):  # a child cannot share it
                        if request is not None:
                            loader.load_trees(request)
                except EOFError, DatabaseError:  # the worker was idle or failed, or the database did
                    return

    def _answer_call(self, loader: SandboxLoader, server: Connection) -> None:
        """Wait for one call, and send `server` the request that it must load for the next worker."""
        gc.disable()  # a collection would copy every page that is shared with the server
        parent = multiprocessing.parent_process()
        assert parent
        # This also copies the pages of the diagnoses, which would take a third of a short simulation's time.
        loader.prepare_estimates(should_stop=lambda: bool(wait([self._receiver], 0)))
        if wait([self._receiver, parent.sentinel], IDLE_SECONDS) != [self._receiver]:
            return
        _, [descriptor], *_ = socket.recv_fds(self._receiver, 1, 1)
        with Connection(descriptor) as client, suppress(EOFError, ConnectionError):
            call: _Call | _MapCall = client.recv()
            if isinstance(call, _MapCall):
                server.send(None)
                _run_map_call(call, client)
            else:
                _run_call(call, loader, server, client)


def _run_map_call(call: _MapCall, client: Connection) -> None:
    gc.freeze()
    gc.enable()
    signal.setitimer(signal.ITIMER_REAL, _MAP_TIMEOUT_SECONDS)
    for result in map(call.create_function(), call.items):
        client.send_bytes(result)


def _run_call(call: _Call, loader: SandboxLoader, server: Connection, client: Connection) -> None:
    try:
        extras = loader.load_trees(call.request)
        server.send(call.request)
        signal.setitimer(signal.ITIMER_REAL, max(0, call.deadline.remaining_seconds) + _KILL_DELAY_SECONDS)
        result = call.function(loader.build_sandbox(extras, call.deadline.check_expiry))
    except (SimulationRefused, DatabaseError) as error:
        result = error
    client.send(result)

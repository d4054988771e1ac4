"""The waitress server and its limits."""

import socket
from typing import Any, override
from wsgiref.types import WSGIApplication

from django.conf import settings
from waitress.channel import HTTPChannel
from waitress.server import BaseWSGIServer, create_server
from waitress.task import ErrorTask

from kueueui.accounts.errors import build_api_error
from kueueui.cli.request_dispatcher import RequestDispatcher
from kueueui.cluster.files import MAX_MANIFEST_BYTES

MAX_CONNECTIONS = 900  # each browser keeps several open; the usual limit on file descriptors is 1,024
MAX_HEADER_BYTES = 256 * 2**10


class _JsonErrorTask(ErrorTask):
    """Sends the errors that waitress raises before Django runs in the REST format. Their path may be unknown."""

    @override
    def execute(self) -> None:
        request: Any = self.request  # a parser, although the stubs declare an Error
        error = request.error
        body = build_api_error(error.code, *_describe_error(error.code, error.reason)).content
        self.status = f"{error.code} {error.reason}"
        self.response_headers = [("Content-Type", "application/json")]
        self.set_close_on_finish()
        self.content_length = len(body)
        self.write(body)


class _Channel(HTTPChannel):
    error_task_class = _JsonErrorTask

    @override
    def handle_write(self) -> None:
        """Block while a request thread is sending. Otherwise waitress busy-waits, and competes with it for the GIL."""
        with self.outbuf_lock:
            super().handle_write()


def create_http_server(application: WSGIApplication, listener: socket.socket) -> BaseWSGIServer:
    # waitress rejects a size that equals its limit.
    server = create_server(
        application,
        sockets=[listener],
        _dispatcher=RequestDispatcher(),
        connection_limit=MAX_CONNECTIONS,
        asyncore_use_poll=True,
        max_request_body_size=settings.DATA_UPLOAD_MAX_MEMORY_SIZE + 1,
        max_request_header_size=MAX_HEADER_BYTES + 1,
        clear_untrusted_proxy_headers=False,  # the Django settings decide which proxy headers to trust
        ident="kueueui",
    )
    assert isinstance(server, BaseWSGIServer)
    server.channel_class = _Channel
    return server


def _describe_error(status: int, reason: str) -> tuple[str, str]:
    """Return the REST error's code and message."""
    if status == 413:
        return "too_large", (
            f"The request body exceeds the server's limit of {settings.DATA_UPLOAD_MAX_MEMORY_SIZE >> 20} MiB. "
            f"The limit for a manifest is {MAX_MANIFEST_BYTES >> 20} MiB."
        )
    if status == 431:
        return "headers_too_large", f"The URL and the headers exceed the limit of {MAX_HEADER_BYTES >> 10} KiB."
    return "server_error" if status == 500 else "bad_request", f"The HTTP request failed: {reason}."

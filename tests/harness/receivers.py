"""A webhook receiver and an SMTP server on loopback, which record what they are sent."""

import json
import threading
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller

from tests.harness.processes import find_free_port

URL_SECRET = "s3cr3t-token"


class WebhookReceiver(ThreadingHTTPServer):
    """`status` is the response's. While `is_responding` is clear, requests are recorded but not answered."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _WebhookHandler)
        self.url = f"json://127.0.0.1:{self.server_port}/{URL_SECRET}"
        self.status, self.requests, self.is_responding = 200, [], threading.Event()
        self.is_responding.set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_) -> None:
        self.is_responding.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_) -> None:
        """Ignore a client that was killed."""

    @property
    def messages(self) -> list[dict]:
        """The payloads that were not rejected."""
        return [payload for status, payload in self.requests if status == 200]

    @property
    def titles(self) -> list[str]:
        return [message["title"] for message in self.messages]


class _WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        status = self.server.status
        self.server.requests.append((status, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        self.server.is_responding.wait()
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_) -> None:
        pass


class MailServer:
    """`mails` holds (envelope recipients, EmailMessage). Mail to `rejected_addresses` is refused."""

    def __init__(self) -> None:
        self.mails, self.rejected_addresses = [], set()
        self._controller = Controller(self, "127.0.0.1", find_free_port(), server_hostname="localhost")
        self.url = f"mailto://127.0.0.1:{self._controller.port}?from=kueueui@example.org"

    def __enter__(self):
        self._controller.start()
        return self

    def __exit__(self, *_) -> None:
        self._controller.stop()

    async def handle_DATA(self, server, session, envelope) -> str:
        if self.rejected_addresses.intersection(envelope.rcpt_tos):
            return "550 No such user"
        self.mails.append((envelope.rcpt_tos, message_from_bytes(envelope.content, policy=policy.default)))
        return "250 OK"

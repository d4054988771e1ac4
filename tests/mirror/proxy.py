"""A loopback proxy for the API server, which injects faults that a real server cannot be made to produce."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain
from time import monotonic
from urllib.parse import parse_qsl, urlencode, urlsplit

import urllib3


@dataclass
class RecordedRequest:
    method: str
    path: str
    query: dict
    token: str
    received_at: float

    @property
    def resource(self) -> str:
        return self.path.rsplit("/", 1)[1]

    @property
    def is_watch(self) -> bool:
        return "watch" in self.query

    @property
    def is_list(self) -> bool:
        """False for the limit=1 request that fetches the resourceVersion before a watch resumes."""
        return self.query.get("limit", "1") != "1"


def build_error_response(code: int, message: str = "injected by the proxy", **headers):
    return code, {"kind": "Status", "code": code, "message": message}, headers


class FaultProxy(ThreadingHTTPServer):
    """Forwards requests to `cluster`, records them in `requests`, and applies two replaceable hooks.

    `interceptor(request)` may modify the query, or return (status, JSON body, headers) to replace the response.
    Once `should_stall(request)` is true, the rest of that response is withheld, and its connection stays open.
    """

    request_queue_size = 128

    def __init__(self, cluster) -> None:
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.cluster = cluster
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pool = urllib3.PoolManager(ca_certs=str(cluster.certificate), maxsize=100, retries=False)
        self.closed = threading.Event()
        self.requests: list[RecordedRequest] = []
        self.clear_faults()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def clear_faults(self) -> None:
        self.interceptor = self.should_stall = lambda request: None

    def __exit__(self, *_) -> None:
        self.closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_) -> None:
        """Ignore connection errors, since the tests kill clients on purpose."""


class _ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_) -> None:
        pass

    def _forward_request(self) -> None:
        proxy, url_parts = self.server, urlsplit(self.path)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        request = RecordedRequest(self.command, url_parts.path, dict(parse_qsl(url_parts.query)), token, monotonic())
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append(request)
        if injected_response := proxy.interceptor(request):
            status, content, headers = injected_response
            chunks = [json.dumps(content).encode() + b"\n"]
            self._send_chunked_response(request, status, headers | {"Content-Type": "application/json"}, chunks)
            return
        headers = {name: self.headers[name] for name in ("Authorization", "Content-Type") if name in self.headers}
        url = f"{proxy.cluster.url}{request.path}?{urlencode(request.query)}"
        self.close_connection = True
        with suppress(urllib3.exceptions.HTTPError):
            response = proxy.pool.request(self.command, url, body=body, headers=headers, preload_content=False)
            forwarded_headers = {
                name: response.headers[name] for name in ("Content-Type", "Retry-After") if name in response.headers
            }
            self._send_chunked_response(
                request, response.status, forwarded_headers, iter(lambda: response.read1(2**20), b"")
            )

    def _send_chunked_response(self, request: RecordedRequest, status: int, headers: dict, chunks) -> None:
        self.send_response(status)
        for name, value in (headers | {"Transfer-Encoding": "chunked"}).items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in chain(chunks, [b""]):
            if self.server.should_stall(request):
                self.server.closed.wait()
                return
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.close_connection = False

    do_GET = do_POST = do_PATCH = do_PUT = _forward_request

"""HTTP client for the Kubernetes API server. Thread-safe, and independent of Django."""

import functools
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from urllib.parse import urlencode

import msgspec
import urllib3

from kueueui.cluster.clock import ServerClock
from kueueui.cluster.credentials import Credentials, load_credentials
from kueueui.cluster.errors import ClusterError
from kueueui.cluster.schema.redaction import find_sensitive_values, is_denial, redact_message
from kueueui.cluster.users import NO_IMPERSONATION, ImpersonationOptions, User

type Json = dict[str, Any]
type Query = Mapping[str, str | int]

CONNECT_TIMEOUT_SECONDS = 5
RETRY_TIMEOUT_SECONDS = 10
MAX_MESSAGE_LENGTH = 500


class Client:
    """Client for one kubeconfig context, or for the pod's service account if there is no kubeconfig."""

    def __init__(
        self, kubeconfig: str = "", context: str = "", impersonation: ImpersonationOptions = NO_IMPERSONATION
    ) -> None:
        self._kubeconfig = kubeconfig
        self._impersonation = impersonation
        self._lock = threading.Lock()
        self._credentials = load_credentials(kubeconfig, context, impersonation)
        self.clock = ServerClock()
        self.server = self._credentials.server
        self.context = self._credentials.context
        self.namespace = self._credentials.namespace

    def get_json(self, path: str, query: Query | None = None, *, timeout: float = 30) -> Json:
        return self.send_request("GET", path, query, timeout=timeout)

    def get_struct[T](self, path: str, query: Query | None, schema: type[T], *, timeout: float = 30) -> T:
        """Like `get_json`, but decode only the fields of `schema`."""
        return self._send_with_retries(
            lambda: self.open_response("GET", path, query, timeout=timeout), schema, RETRY_TIMEOUT_SECONDS
        )

    def send_request(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        *,
        body: object = None,
        content_type: str = "application/json",
        timeout: float = 30,
        retry_timeout: float = RETRY_TIMEOUT_SECONDS,
        impersonate: User | None = None,
    ) -> Json:
        """Return the decoded response. Retry a 429 while the total Retry-After delay is within `retry_timeout`.

        With `impersonate`, the server authorizes and admits the request as that user. If that is not permitted, the
        ClusterError has status 403 and its message contains "cannot impersonate".
        """
        payload = None if body is None else msgspec.json.encode(body)
        open_response = functools.partial(
            self.open_response, method, path, query, payload, content_type, timeout=timeout, impersonate=impersonate
        )
        return self._send_with_retries(open_response, dict[str, Any], retry_timeout)

    def _send_with_retries[T](
        self,
        open_response: Callable[[], AbstractContextManager[urllib3.BaseHTTPResponse]],
        schema: type[T],
        retry_timeout: float,
    ) -> T:
        while True:
            try:
                with open_response() as response:
                    return msgspec.json.decode(response.data, type=schema)
            except ClusterError as error:
                delay = max(error.retry_after, 1)
                if error.status != 429 or delay > retry_timeout:
                    raise
                retry_timeout -= delay
                time.sleep(delay)

    @contextmanager
    def open_response(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        payload: bytes | None = None,
        content_type: str = "application/json",
        *,
        timeout: float,
        impersonate: User | None = None,
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        """Yield a successful response with its body unread. Errors in reading or decoding it become ClusterError."""
        url = self.server + path + (f"?{urlencode(query)}" if query else "")

        def send_once(credentials: Credentials) -> urllib3.BaseHTTPResponse:
            headers = {"Accept": "application/json", "Content-Type": content_type, "User-Agent": "kueueui"}
            return credentials.pool.request(
                method,
                url,
                body=payload,
                headers=urllib3.HTTPHeaderDict(credentials.build_headers(impersonate)) | headers,
                timeout=urllib3.Timeout(connect=min(timeout, CONNECT_TIMEOUT_SECONDS), read=timeout),
                preload_content=False,
                retries=False,
            )

        try:
            credentials = self._credentials
            if time.time() >= credentials.expires_at:
                credentials = self._reload_credentials(credentials)
            sent_at = time.time()
            response = send_once(credentials)
            if response.status == 401:
                response.drain_conn()
                response = send_once(self._reload_credentials(credentials))
            try:
                if response.status >= 300:
                    raise self._build_response_error(method, path, response)
                self.clock.observe_date(response.headers.get("Date", ""), sent_at, time.time())
                yield response
            finally:
                response.close()
                response.release_conn()
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise ClusterError(f"Cannot reach the cluster at {self.server}: {_format_root_cause(error)}.") from error
        except msgspec.DecodeError as error:
            raise ClusterError(
                f"{self.server} returned a response that is not valid for the Kubernetes API."
            ) from error

    def _reload_credentials(self, outdated: Credentials) -> Credentials:
        """Reload the credentials to pick up a rotated token. Threads with the same `outdated` share one reload."""
        with self._lock:
            if self._credentials is outdated:
                reloaded = load_credentials(self._kubeconfig, self.context, self._impersonation)
                if reloaded.server != self.server:
                    raise ClusterError(f'The server of the context "{self.context}" has changed. Restart kueueui.')
                self._credentials = reloaded
            return self._credentials

    def _build_response_error(self, method: str, path: str, response: urllib3.BaseHTTPResponse) -> ClusterError:
        if response.status == 401:
            identity = f'the context "{self.context}"' if self.context else "the pod's service account"
            return ClusterError(f"The cluster at {self.server} does not accept the credentials of {identity}.", 401)
        status: Json = {"message": f"The cluster at {self.server} returned HTTP {response.status} {response.reason}."}
        if response.headers.get("Content-Type", "").startswith("application/json"):
            status |= msgspec.json.decode(response.data, type=dict[str, Any])
        # Only a patched object can hold secrets: kueueui creates no object that has a pod spec.
        is_patch_denied = method == "PATCH" and is_denial(str(status["message"]))
        sensitive_values = self._fetch_sensitive_values(path) if is_patch_denied else ()
        error = build_status_error(status | {"code": response.status}, sensitive_values)
        if (retry_after := response.headers.get("Retry-After", "")).isdecimal():
            error.retry_after = int(retry_after)
        return error

    def _fetch_sensitive_values(self, path: str) -> set[str] | None:
        try:
            return find_sensitive_values(
                self.send_request("GET", path, timeout=CONNECT_TIMEOUT_SECONDS, retry_timeout=0)
            )
        except ClusterError:
            return None


def build_status_error(status: Json, sensitive_values: Collection[str] | None = None) -> ClusterError:
    """Convert a Kubernetes Status object to a ClusterError with a redacted, single-line message."""
    message = " ".join(redact_message(str(status.get("message")), sensitive_values).split())[:MAX_MESSAGE_LENGTH]
    retry_after = (status.get("details") or {}).get("retryAfterSeconds", 0)
    return ClusterError(message, status.get("code", 500), status.get("reason", ""), retry_after)


def _format_root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, TimeoutError):
        return "the request timed out"
    return str(getattr(error, "strerror", None) or error).rstrip(".")


@functools.cache
def get_shared_client(kubeconfig: str, context: str, impersonation: ImpersonationOptions) -> Client:
    """Return the process-wide client for `context`, so that its connections are reused."""
    return Client(kubeconfig, context, impersonation)

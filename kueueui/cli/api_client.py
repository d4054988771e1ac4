"""The client for a dashboard's REST API, used by `--server`."""

import os
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from http.client import HTTPException
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode, urlsplit
from urllib.request import Request, urlopen

import msgspec

from kueueui.cli.errors import CommandError
from kueueui.records.check_result import CheckResult
from kueueui.records.replay import ReplayStatus
from kueueui.records.verdict import Verdict
from kueueui.terminal import escape_controls, print_diagnostic
from kueueui.tls import create_tls_context

TOKEN_VARIABLE = "KUEUEUI_TOKEN"
_TIMEOUT_SECONDS = 120


class _Page[ResultT](msgspec.Struct):
    results: list[ResultT]
    next: str | None


class _ErrorDetail(msgspec.Struct):
    message: str


class _ErrorResponse(msgspec.Struct):
    error: _ErrorDetail


def _encode_query(parameters: Mapping[str, object]) -> str:
    return urlencode({name: value for name, value in parameters.items() if value})


class DashboardClient:
    """Sends authenticated requests. `as_of` and `freshness` hold the headers of the latest response."""

    def __init__(self, url: str) -> None:
        url_parts = urlsplit(url)
        if url_parts.scheme not in ("http", "https") or not url_parts.hostname or url_parts.username:
            raise CommandError(
                "--server must be an http or https URL without credentials, such as https://kueueui.example.com."
            )
        self._url = url_parts._replace(query="", fragment="").geturl().rstrip("/")
        self.as_of = datetime.now(UTC)
        self.freshness = "current"
        self._token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if not (self._token and self._token.isascii() and self._token.isprintable()):
            raise CommandError(f"Set {TOKEN_VARIABLE} to a Kubernetes token or to the dashboard's operator token.")

    def iter_jobs(self, filters: Mapping[str, str]) -> Iterator[Verdict]:
        return self.iter_results("jobs", {**filters, "page_size": 1000}, Verdict)

    def iter_results[ResultT](
        self, path: str, parameters: Mapping[str, object], result_type: type[ResultT]
    ) -> Iterator[ResultT]:
        """Yield the results of every page. Empty values in `parameters` are omitted."""
        query: str | None = _encode_query(parameters)
        while query is not None:
            page = self._send_request(f"{path}?{query}", _Page[result_type])  # type: ignore[valid-type]
            yield from page.results
            # Use only the query string of `next`, so that the token is never sent to another host.
            query = urlsplit(page.next).query if page.next else None

    def fetch_json[ResponseT](
        self, path: str, parameters: Mapping[str, object], response_type: type[ResponseT]
    ) -> ResponseT:
        return self._send_request(f"{path}?{_encode_query(parameters)}", response_type)

    def fetch_csv(self, path: str, parameters: Mapping[str, object]) -> str:
        """Return the CSV form of `path`, without its byte order mark and without terminal control sequences."""
        text = self._fetch_body(f"{path}?{_encode_query({**parameters, 'format': 'csv'})}").decode(
            "utf-8-sig", "replace"
        )
        return "".join(f"{escape_controls(line)}\n" for line in text.split("\r\n") if line)

    def check_manifests(self, manifests: bytes, namespace: str) -> CheckResult:
        return self._send_request(f"check?{urlencode({'namespace': namespace})}", CheckResult, manifests)

    def create_replay(self, manifests: bytes, period: str, namespace: str) -> ReplayStatus:
        return self._send_request(
            f"replays?{urlencode({'period': period, 'namespace': namespace})}", ReplayStatus, manifests
        )

    def get_replay(self, replay_id: int) -> ReplayStatus:
        return self._send_request(f"replays/{replay_id}", ReplayStatus)

    def warn_unless_current(self) -> None:
        if self.freshness != "current":
            print_diagnostic(f"kueueui: The dashboard's data is {self.freshness}, so this may be out of date.")

    def _send_request[ResponseT](
        self, path: str, response_type: type[ResponseT], body: bytes | None = None
    ) -> ResponseT:
        try:
            return msgspec.json.decode(self._fetch_body(path, body), type=response_type)
        except msgspec.DecodeError:
            raise CommandError(f"{self._url} did not return a valid kueueui API response.") from None

    def _fetch_body(self, path: str, body: bytes | None = None) -> bytes:
        request = Request(
            f"{self._url}/api/v1/{path}", body, {"Content-Type": "application/yaml"} if body is not None else {}
        )
        request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            with urlopen(request, timeout=_TIMEOUT_SECONDS, context=create_tls_context()) as response:
                self.freshness = response.headers.get("Kueueui-Data", "current")
                if as_of := response.headers.get("Kueueui-As-Of"):
                    self.as_of = msgspec.convert(as_of, datetime)
                return bytes(response.read())
        except HTTPError as error:
            raise CommandError(self._describe_http_error(error)) from None
        except (OSError, HTTPException) as error:
            cause = error.reason if isinstance(error, URLError) else error
            raise CommandError(f"Cannot reach {self._url}: {getattr(cause, 'strerror', None) or cause}.") from None

    def _describe_http_error(self, error: HTTPError) -> str:
        if error.code == 401:
            return f"{self._url} does not accept the token in {TOKEN_VARIABLE}."
        try:
            return msgspec.json.decode(error.read(), type=_ErrorResponse).error.message
        except msgspec.DecodeError:
            return f"{self._url} returned {error.code} {error.reason}."

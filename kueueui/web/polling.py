"""Server side of live page updates. static/polling.js is the client side.

Every open page polls its own URL, so an unchanged page must be cheap. A poll sends two validators. `Live-Stamp`
identifies the inputs of the last render, and `Live-Digest` is a hash of its output. If the stamp is still valid, the
response is 204 and the view does not run. Otherwise the view runs, and the response is 204 if the digest is unchanged,
or else the page.

A stamp is `<hash of the urgent inputs>.<verdict revision>.<render time>`. A change to the hash is rendered at once. A
change to the revision, or an old render time, goes through RenderThrottle.
"""

import hashlib
import re
import threading
import time
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from django.http import HttpRequest, HttpResponse
from django.utils.cache import patch_vary_headers

from kueueui.accounts.permissions import compute_scope_fingerprint, get_scope, get_scope_for_namespace
from kueueui.mirror import status
from kueueui.verdicts.queries.verdicts import DiagnosisProgress, get_progress
from kueueui.verdicts.scope import Scope
from kueueui.web.time_elements import format_iso_timestamp

type View = Callable[..., HttpResponse]

MAX_PAGE_AGE_SECONDS = 60  # some values change with time alone
# Under constant change every poll would render its page, so renders are limited to this fraction of the time.
RENDER_DUTY_CYCLE = 0.1
THROTTLE_BURST_SECONDS = 3
POLL_CACHE_TTL_SECONDS = 0.2
_LIVE_REGION_START = b'<div id="live">'
# CSRF tokens and relative times differ between renders of the same content, so the digest excludes them.
_VOLATILE_CONTENT_PATTERN = re.compile(
    rb'(?<=name="csrfmiddlewaretoken" value=")\w+|(?<=data-format="relative">)[^<]+|(?<=data-format="elapsed">)[^<]+'
    rb'|(?<=data-format="future">)[^<]+'
)


class PollingConfig(NamedTuple):
    """The values that base.html passes to static/polling.js."""

    interval: float
    stamp: str


class RenderThrottle:
    """Runs one render at a time, for at most `duty_cycle` of the time. Older pages are let through first."""

    def __init__(self, duty_cycle: float) -> None:
        self._duty_cycle = duty_cycle
        self._lock = threading.Lock()
        self._busy_until = 0.0

    def try_render[ResultT](self, page_age: float, render: Callable[[], ResultT]) -> ResultT | None:
        """Return `render()`, or None if a page that was last rendered `page_age` seconds ago must wait."""
        started_at = time.monotonic()
        backlog_seconds = self._busy_until - started_at
        if backlog_seconds > page_age + THROTTLE_BURST_SECONDS or not self._lock.acquire(blocking=False):
            return None
        try:
            return render()
        finally:
            # Elapsed time, not CPU time, so that a slow database or a starved process sheds more load.
            elapsed = time.monotonic() - started_at
            self._busy_until = max(self._busy_until, started_at) + elapsed / self._duty_cycle
            self._lock.release()


render_throttle = RenderThrottle(RENDER_DUTY_CYCLE)
_poll_cache: dict[object, tuple[float, Any]] = {}  # load time and value, by loader


def get_mirror_status(request: HttpRequest) -> status.Status:
    """Return the mirror's status, which includes the current time. The result is cached on `request`."""
    return _cache_on_request(request, "mirror_status", lambda: _cache_across_polls(request, status.get_current_status))


def get_diagnosis_progress(request: HttpRequest) -> DiagnosisProgress:
    return _cache_on_request(request, "diagnosis_progress", lambda: _cache_across_polls(request, get_progress))


def get_request_scope(request: HttpRequest, namespace: str = "") -> Scope:
    return _cache_on_request(
        request,
        "cached_scope",
        lambda: get_scope_for_namespace(request, namespace) if namespace else get_scope(request),
    )


def _cache_across_polls[ValueT](request: HttpRequest, load: Callable[[], ValueT]) -> ValueT:
    """Share one result of `load` among polls for POLL_CACHE_TTL_SECONDS. The next poll picks up a missed change."""
    if "Live-Stamp" not in request.headers:
        return load()
    now = time.monotonic()
    if load not in _poll_cache or now - _poll_cache[load][0] >= POLL_CACHE_TTL_SECONDS:
        _poll_cache[load] = now, load()
    value: ValueT = _poll_cache[load][1]
    return value


def _cache_on_request[ValueT](request: HttpRequest, attribute: str, load: Callable[[], ValueT]) -> ValueT:
    if not hasattr(request, attribute):
        setattr(request, attribute, load())
    value: ValueT = getattr(request, attribute)
    return value


def _compute_hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def enable_polling(interval: float = 3, get_version: Callable[..., object] | None = None) -> Callable[[View], View]:
    """Make a view's page update in place about every `interval` seconds. Its template must extend base.html.

    The page is rendered again when the verdicts or the user's scope change. `get_version` takes the view's arguments
    and returns a value that changes with any other data on the page, or with data that must bypass the throttle.
    """

    def decorate_view(view: View) -> View:
        @wraps(view)
        def handle_request(request: HttpRequest, **kwargs: str) -> HttpResponse:
            if request.method not in ("GET", "HEAD"):
                return view(request, **kwargs)
            scope = get_request_scope(request, kwargs.get("namespace", ""))
            mirror, progress = get_mirror_status(request), get_diagnosis_progress(request)
            urgent_inputs = (
                request.get_full_path(),
                compute_scope_fingerprint(scope),
                get_version(request, **kwargs) if get_version else None,
                (mirror.stale, [watch.key for watch in mirror.kinds_with_problems]),
                mirror.synced or (mirror.received_count, progress.diagnosed_jobs),
            )
            stamp = f"{_compute_hash(repr(urgent_inputs).encode())}.{progress.revision}.{int(mirror.now)}"
            request.polling = PollingConfig(interval, stamp)  # type: ignore[attr-defined]
            if "Live-Stamp" in request.headers:
                response = _handle_poll(request, stamp, lambda: view(request, **kwargs))
            else:
                response = view(request, **kwargs)
            patch_vary_headers(response, ["Live-Stamp"])
            return response

        return handle_request

    return decorate_view


def _compute_digest(page: HttpResponse) -> str:
    live_region = page.content.partition(_LIVE_REGION_START)[2]
    return _compute_hash(_VOLATILE_CONTENT_PATTERN.sub(b"", live_region))


def _handle_poll(request: HttpRequest, stamp: str, render: Callable[[], HttpResponse]) -> HttpResponse:
    mirror = get_mirror_status(request)
    urgent_hash, revision, _ = stamp.split(".")
    client_stamp, digest = request.headers["Live-Stamp"], request.headers.get("Live-Digest", "")
    page, is_throttled = None, False
    if match := re.fullmatch(rf"{urgent_hash}\.([0-9]{{1,20}})\.([0-9]{{1,20}})", client_stamp):
        client_revision, page_age = match[1], mirror.now - int(match[2])
        if page_age >= MAX_PAGE_AGE_SECONDS or client_revision != revision:
            page = render_throttle.try_render(page_age, render)
            is_throttled = page is None
    else:
        page = render()
    response = HttpResponse(status=204)
    if page is None:
        stamp = client_stamp
    elif (new_digest := _compute_digest(page)) != digest:
        response, digest = page, new_digest
        if _LIVE_REGION_START in page.content:
            # A "not found" page is a valid update, and its 404 would be logged as an error in the browser.
            response.status_code = 200
    response["Live-Stamp"] = stamp
    response["Live-Digest"] = digest if digest.isalnum() else ""
    response["Live-Now"] = f"{mirror.now:.3f}"
    response["Live-As-Of"] = format_iso_timestamp(mirror.as_of) if mirror.as_of and not is_throttled else ""
    response["Cache-Control"] = "no-store, max-age=0"
    return response

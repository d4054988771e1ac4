"""Liveness and readiness probes. They need no authentication, so their responses contain no cluster data."""

import time

from django.conf import settings
from django.db import Error
from django.http import HttpRequest, HttpResponse
from django.urls import path

from kueueui.mirror.status import build_status, read_mirror_state

_STARTED_AT = time.monotonic()


def check_liveness(request: HttpRequest) -> HttpResponse:
    """Return 200 without checking the cluster or the database, since a restart would fix neither."""
    return _build_text_response(200, "ok")


def check_readiness(request: HttpRequest) -> HttpResponse:
    """Return 200 after the first sync, while the database is reachable. Stale verdicts are still served."""
    try:
        is_ready = _has_completed_first_sync()
    except Error:
        return _build_text_response(503, "the database is unavailable")
    if not is_ready:
        return _build_text_response(503, "the first sync is in progress")
    return _build_text_response(200, "ok")


def _has_completed_first_sync() -> bool:
    mirror_state = read_mirror_state()
    if mirror_state.diagnosed_at is None or not settings.KUEUEUI_EMBEDDED:
        return mirror_state.diagnosed_at is not None
    status = build_status(mirror_state)
    started_at = status.now - (time.monotonic() - _STARTED_AT)
    is_cluster_down = (mirror_state.heartbeat_at or 0) >= started_at and not (status.starting or status.can_diagnose)
    return mirror_state.diagnosed_at >= started_at or is_cluster_down


def _build_text_response(status: int, text: str) -> HttpResponse:
    return HttpResponse(f"{text}\n", status=status, content_type="text/plain")


urlpatterns = [path("healthz", check_liveness, name="healthz"), path("readyz", check_readiness, name="readyz")]

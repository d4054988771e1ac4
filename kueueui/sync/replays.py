"""The replays step, which runs the oldest requested replay of recorded jobs."""

import time
from collections.abc import Callable
from typing import Any

import msgspec
from django.conf import settings
from django.db import transaction

from kueueui.mirror.lease import LeaseHandle, LeaseLostError
from kueueui.records.snapshot import AnyRecord
from kueueui.simulation.replay.worker import WorkerFailed, run_replay_in_subprocess
from kueueui.verdicts.models import Replay
from kueueui.verdicts.replays import UNFINISHED_STATES
from kueueui.verdicts.store.replay_input import build_replay_input

MAX_ATTEMPTS = 3  # a replay that was running when its worker stopped is started again
TIMEOUT_SECONDS = 3600
_PROGRESS_INTERVAL_SECONDS = 0.5
_CELERY_PAUSE_SECONDS = 0.02  # between batches, since a Celery worker may run the diagnose step under the same GIL


def run_replays_step(lease: LeaseHandle) -> None:
    if row := Replay.objects.filter(state__in=UNFINISHED_STATES).order_by("id").first():
        _run_stored_replay(row, lease)


def _run_stored_replay(row: Replay, lease: LeaseHandle) -> None:
    def update_row(**values: Any) -> None:
        with transaction.atomic():
            lease.verify_ownership()
            Replay.objects.filter(id=row.id).update(**values)

    def pause() -> None:
        if not lease.sleep_while_active(_CELERY_PAUSE_SECONDS if settings.REDIS_URL else 0):
            raise LeaseLostError

    try:
        if row.attempt_count >= MAX_ATTEMPTS:
            raise WorkerFailed(f"The replay was interrupted {MAX_ATTEMPTS} times. The dashboard's log has the details.")
        update_row(state="running", progress=0, attempt_count=row.attempt_count + 1)
        manifests = msgspec.json.decode(row.manifests, type=list[AnyRecord])
        replay_input = build_replay_input(manifests, row.created_at - row.period_seconds, row.created_at, pause)
        result = run_replay_in_subprocess(replay_input, _build_progress_writer(lease, update_row))
    except WorkerFailed as error:
        update_row(state="failed", error=str(error), manifests="")
    else:
        update_row(state="succeeded", progress=1, result=msgspec.json.encode(result).decode(), manifests="")


def _build_progress_writer(lease: LeaseHandle, update_row: Callable[..., None]) -> Callable[[float], None]:
    started_at = written_at = time.monotonic()

    def write_progress(fraction: float) -> None:
        nonlocal written_at
        if not lease.active:
            raise LeaseLostError
        if time.monotonic() - started_at > TIMEOUT_SECONDS:
            raise WorkerFailed(f"The replay did not finish within {TIMEOUT_SECONDS} s. Give a shorter period.")
        if time.monotonic() - written_at >= _PROGRESS_INTERVAL_SECONDS:
            written_at = time.monotonic()
            update_row(progress=round(fraction, 3))

    return write_progress

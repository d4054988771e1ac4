"""Submits replays and reads their status. Both require a cluster-wide scope."""

from datetime import UTC, datetime

import msgspec
from django.db import transaction

from kueueui.cluster.files import InputError
from kueueui.formatting import format_duration
from kueueui.mirror import status
from kueueui.records.replay import ReplayResult, ReplayStatus
from kueueui.simulation.check.defaulting import is_submission
from kueueui.simulation.replay.period import InvalidPeriod, parse_period
from kueueui.verdicts.check import OutOfScope, read_valid_manifests
from kueueui.verdicts.models import Replay
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.simulation_limits import SimulationRefused
from kueueui.verdicts.store.replay_input import MAX_ADMISSIONS, count_admissions
from kueueui.verdicts.store.serialization import sanitize_text

MAX_UNFINISHED = 3
MAX_STORED = 20
UNFINISHED_STATES = ("queued", "running")


def submit_replay(scope: Scope, manifest: bytes, period: str, namespace: str = "default") -> ReplayStatus:
    """Queue a replay of the last `period` under the objects in `manifest`, which may be blank.

    Raises OutOfScope, InvalidPeriod, InputError, or SimulationRefused if too many replays are unfinished.
    """
    if not scope.is_cluster_wide:
        raise OutOfScope(
            "A replay covers every team's jobs, so it needs the right to list Workloads in all namespaces."
        )
    period_seconds, now = parse_period(period), status.get_current_time()
    records = read_valid_manifests(manifest, namespace).raise_if_rejected().records if manifest.strip() else []
    if job := next(filter(is_submission, records), None):
        raise InputError("the manifest", f"a replay takes queues, flavors and classes, and not a {job.kind}")
    if (admission_count := count_admissions(now - period_seconds)) > MAX_ADMISSIONS:
        raise InvalidPeriod(
            f"The last {format_duration(period_seconds)} has {admission_count:,} admissions, "
            f"and at most {MAX_ADMISSIONS:,} can be replayed. Give a shorter period."
        )
    with transaction.atomic():
        if Replay.objects.filter(state__in=UNFINISHED_STATES).count() >= MAX_UNFINISHED:
            raise SimulationRefused(
                f"{MAX_UNFINISHED} replays are already waiting or running. Retry when one has ended."
            )
        row = Replay.objects.create(
            created_at=now,
            period_seconds=period_seconds,
            manifests=msgspec.json.encode(records).decode(),
            changed_objects=[sanitize_text(f"{record.kind}/{record.name}") for record in records],
        )
        Replay.objects.filter(id__lte=row.id - MAX_STORED).exclude(state__in=UNFINISHED_STATES).delete()
    return _build_status(row)


def find_replay(scope: Scope, replay_id: int) -> ReplayStatus | None:
    row = Replay.objects.filter(id=replay_id).defer("manifests").first() if scope.is_cluster_wide else None
    return _build_status(row) if row else None


def _build_status(row: Replay) -> ReplayStatus:
    return ReplayStatus(
        id=row.id,
        state=row.state,  # type: ignore[arg-type]
        progress=row.progress,
        created_at=datetime.fromtimestamp(row.created_at, UTC),
        period_seconds=row.period_seconds,
        changed_objects=tuple(row.changed_objects),
        result=msgspec.json.decode(row.result, type=ReplayResult) if row.result else None,
        error=row.error or None,
    )

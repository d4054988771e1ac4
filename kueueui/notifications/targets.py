"""What a subscription follows: one job, one sweep, or all of the subscriber's jobs."""

from typing import NamedTuple

from kueueui.notifications.links import build_job_path, build_sweep_path
from kueueui.verdicts.queries.jobs import JobRow, decode_diagnosis

_JOB_PREFIX = "job/"


class SubscriptionTarget(NamedTuple):
    key: str
    title: str
    path: str
    form_fields: dict[str, str]  # the parameters that select this target in a request to subscribe


OWN_JOBS = SubscriptionTarget("mine", "All of my jobs", "/", {"target": "mine"})


def format_job_target(row: JobRow) -> str:
    return f"{_JOB_PREFIX}{row.id}"


def parse_job_target(target: str) -> int | None:
    """Return the row id in `target`, or None if it does not follow one job."""
    return int(target.removeprefix(_JOB_PREFIX)) if target.startswith(_JOB_PREFIX) else None


def format_sweep_target(row: JobRow) -> str:
    """Return the target for the sweep of `row`. An owner contains no comma, so the result is unambiguous."""
    return f"sweep/{row.tenant},{row.owner},{row.sweep}"


def _build_form_fields(target_type: str, row: JobRow) -> dict[str, str]:
    return {"target": target_type, "namespace": row.namespace, "kind": row.kind, "name": row.name}


def build_job_target(row: JobRow) -> SubscriptionTarget:
    title = f"{decode_diagnosis(row).kind} {row.namespace}/{row.name}"
    return SubscriptionTarget(format_job_target(row), title, build_job_path(row), _build_form_fields("job", row))


def build_sweep_target(row: JobRow) -> SubscriptionTarget:
    """Return the target for the sweep that `row` belongs to."""
    title = f"Sweep {row.namespace}/{row.sweep}"
    return SubscriptionTarget(format_sweep_target(row), title, build_sweep_path(row), _build_form_fields("sweep", row))

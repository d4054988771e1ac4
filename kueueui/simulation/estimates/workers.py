"""Adds the position and start estimate on each MultiKueue worker to the verdict of a dispatched job."""

from collections.abc import Callable

from msgspec.structs import replace

from kueueui.records.multikueue import CopyEstimate
from kueueui.records.verdict import StartEstimate, Verdict, WorkerVerdict

_NO_WORKER_ESTIMATE = "No estimate: its start is up to a worker cluster, which has given none."
# Takes a worker's row, a namespace and a Workload's name. Returns the copy's position and estimate, where known.
type ProgressLookup = Callable[[WorkerVerdict, str, str], tuple[int | None, CopyEstimate | None]]


def attach_worker_progress[VerdictT: Verdict](verdict: VerdictT, find_progress: ProgressLookup) -> VerdictT:
    """The job starts on whichever worker admits it first, so its estimate is the earliest of theirs."""
    if not verdict.workers or not verdict.workload or verdict.started_at:
        return verdict
    rows = []
    estimates: list[tuple[StartEstimate, str]] = []
    reasons: list[str] = []  # why a worker has no estimate
    for row in verdict.workers:
        position, estimate = find_progress(row, verdict.namespace, verdict.workload) if row.nominated else (None, None)
        start_estimate = estimate.start_estimate if estimate and row.state == "waiting" else None
        rows.append(replace(row, position=position, start_estimate=start_estimate))
        if estimate and estimate.basis and row.state == "waiting":
            if start_estimate:
                estimates.append((start_estimate, f'On the worker "{row.cluster}": {estimate.basis}'))
            else:
                reasons.append(f'{estimate.basis.removesuffix(".")} (on the worker "{row.cluster}").')
    verdict = replace(verdict, workers=tuple(rows))
    if verdict.state != "waiting":
        return verdict
    if not estimates:
        return replace(verdict, estimate_basis=next(iter(reasons), _NO_WORKER_ESTIMATE))
    combined = StartEstimate(
        earliest=min(item.earliest for item, _ in estimates),
        likely=min(item.likely for item, _ in estimates),
        latest=min(item.latest for item, _ in estimates),
    )
    return replace(verdict, start_estimate=combined, estimate_basis=min(estimates, key=lambda pair: pair[0].likely)[1])

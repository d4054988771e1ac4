"""Estimate text for the CLI, the pages and the REST API. No message names a job, so none needs redaction."""

from datetime import UTC, datetime
from functools import lru_cache

from msgspec.structs import replace

from kueueui.formatting import format_count, format_duration, join_sentences
from kueueui.records.base import Timestamp
from kueueui.records.estimate import Forecast
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.verdict import StartEstimate, Verdict
from kueueui.simulation.estimates.simulated_jobs import is_blocked


def _build_no_estimate(reason: str) -> Forecast:
    return Forecast(f"No estimate: {reason}.")


BLOCKED = _build_no_estimate("it will not start until someone acts")
INSUFFICIENT_HISTORY = _build_no_estimate("too few jobs have finished in its queue to tell how long they run")
HELD_INDEFINITELY = _build_no_estimate(
    "the quota that it needs goes to services or blocked jobs, which do not end by themselves"
)
HEAD_HELD_INDEFINITELY = _build_no_estimate(
    "the job at the head of its queue needs quota or nodes that services or blocked jobs hold"
)
NODES_HELD_INDEFINITELY = _build_no_estimate(
    "the nodes or quota that it needs are taken by services, blocked jobs or pods outside Kueue, which may never end"
)
NODES_UNKNOWN = _build_no_estimate("it needs room on nodes, which could not be read")
TOO_MANY_PLACEMENTS = _build_no_estimate("too many different requests for nodes are ahead of it to simulate them")
SATURATED = _build_no_estimate("higher-priority work has been arriving about as fast as its queue can run it")
EXCEEDS_SHARE = _build_no_estimate(
    "it, or a job that it must follow, needs more quota than its queue can count on having"
)
ORDER_UNKNOWN = _build_no_estimate("the order of its queue depends on usage or on jobs that could not be read")
PARTIAL_COVERAGE = _build_no_estimate("only some of the jobs that share its quota can be seen")
CONFIG_NOT_APPLIED = _build_no_estimate("Kueue has not restarted since its configuration was edited")
BEYOND_MAX_WAIT = _build_no_estimate("at its queue's pace, it could wait for many years")
OVERDUE = _build_no_estimate("it fits, so Kueue should have started it already")
ADMISSIONS_SERIALIZED = _build_no_estimate(
    "Kueue admits one job at a time (blockAdmission), so it depends on when other jobs' pods become ready"
)
NOT_COMPUTED_YET = _build_no_estimate("it is being computed")
_PREEMPTING = _build_no_estimate("it starts once the jobs that it has preempted stop, which is up to their pods")
_LOOPING_HEAD = _build_no_estimate("Kueue keeps retrying the head of its queue with flavors that are in use")
_NOT_WAITING_FOR_QUOTA = _build_no_estimate("it is waiting for something other than quota, which may take any time")
FITS_BASIS = "Nothing is in its way, so it waits only for Kueue."


def format_estimate(estimate: StartEstimate, now: Timestamp) -> str:
    """Format `estimate` relative to `now`, for example "likely in 25 min (10 min to 1 h)"."""
    earliest, likely, latest = (
        time.timestamp() - now for time in (estimate.earliest, estimate.likely, estimate.latest)
    )
    likely_text = f"likely in {format_duration(likely)}" if likely >= 1 else "likely any moment now"
    earliest_text, latest_text = format_duration(earliest), format_duration(max(1, latest))
    if earliest < 1:
        return f"{likely_text} (within {latest_text})"
    if earliest_text == latest_text:
        return likely_text
    return f"{likely_text} ({earliest_text} to {latest_text})"


@lru_cache(maxsize=4096)
def format_basis(wait_reason: str, has_higher_priority_arrivals: bool, run_count: int, caveat: str) -> str:
    arrivals_clause = ", and higher-priority jobs tend to arrive and go first" if has_higher_priority_arrivals else ""
    return join_sentences(
        f"It is waiting {wait_reason}{arrivals_clause}.",
        f"This is based on the run times of {format_count(run_count, 'finished job')}.",
        caveat,
    )


def format_wait_reason(has_other_holders: bool, in_backoff: bool, preempts: bool) -> str:
    """Return the clause that follows "It is waiting". It counts no jobs, as the position changes between refreshes."""
    if in_backoff:
        return "for its backoff to end, and then for quota"
    if preempts:
        return "for lower-priority jobs to be preempted"
    holders = "running jobs, other queues' among them," if has_other_holders else "running jobs"
    return f"for {holders} to end and for any job ahead of it"


@lru_cache(maxsize=4096)
def build_start_estimate(forecast: Forecast, now: Timestamp, resolution: float = 0) -> StartEstimate | None:
    """Convert `forecast`, or return None if it has no times or its latest time is before `now`.

    Times in the past are clamped to `now`, rounded down to a multiple of `resolution` seconds.
    """
    if forecast.times is None or forecast.times[-1] < now:
        return None
    lower_bound = now - now % resolution if resolution else now
    return StartEstimate(*(datetime.fromtimestamp(max(time, lower_bound), UTC) for time in forecast.times))


def explain_missing_estimate(diagnosis: JobDiagnosis) -> Forecast | None:
    """Return the reason why `can_be_estimated(diagnosis)` is false, or None if the job is not waiting to start."""
    if diagnosis.outcome or diagnosis.phase == "unmanaged" or (diagnosis.started_at and not diagnosis.evicting):
        return None
    if is_blocked(diagnosis):
        return BLOCKED
    if diagnosis.wait_reasons.preempting:
        return _PREEMPTING
    if diagnosis.wait_reasons.waiting_for_pods_ready:
        return ADMISSIONS_SERIALIZED
    if diagnosis.wait_reasons.has_looping_head:
        return _LOOPING_HEAD
    return _NOT_WAITING_FOR_QUOTA if diagnosis.causes or diagnosis.phase != "reserved" else None


def attach_forecast[VerdictT: Verdict](
    verdict: VerdictT, forecast: Forecast | None, now: Timestamp, resolution: float = 0
) -> VerdictT:
    """Return `verdict` with `start_estimate` and `estimate_basis` set from `forecast`."""
    if forecast is None:
        return verdict
    estimate = build_start_estimate(forecast, now, resolution)
    is_expired = forecast.times and not estimate
    return replace(
        verdict, start_estimate=estimate, estimate_basis=(NOT_COMPUTED_YET if is_expired else forecast).basis
    )

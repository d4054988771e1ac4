"""Formats the actual or predicted outcomes of an action's jobs as one sentence."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.formatting import format_count


class JobOutcome(NamedTuple):
    """The verb phrases for one outcome: for one job, for several jobs, and for a preview."""

    singular: str
    plural: str
    forecast: str


STARTED = JobOutcome("started", "started", "would start")
DELETED = JobOutcome("was deleted", "were deleted", "would be deleted")
NOT_OBSERVED = JobOutcome("shows no change yet", "show no change yet", "would not change")
_OUTCOMES_BY_CAUSE = {
    "quota-in-use": JobOutcome("now waits for quota", "now wait for quota", "would wait for quota"),
    "awaiting-kueue": JobOutcome("waits only for Kueue to act", "wait only for Kueue to act", "would start"),
    "deactivated": JobOutcome("is deactivated", "are deactivated", "would be deactivated"),
    "admission-check-pending": JobOutcome("now waits for a check", "now wait for a check", "would wait for a check"),
    "pods-starting": STARTED,
}


def classify_job(state: str, first_cause: str) -> JobOutcome:
    if not first_cause:
        return STARTED if state == "running" else JobOutcome("has ended", "have ended", "would have ended")
    if first_cause in _OUTCOMES_BY_CAUSE:
        return _OUTCOMES_BY_CAUSE[first_cause]
    title = CAUSE_REGISTRY[first_cause].title if first_cause in CAUSE_REGISTRY else first_cause
    if state == "blocked":
        return JobOutcome(f"is blocked ({title})", f"are blocked ({title})", f"would still be blocked ({title})")
    return JobOutcome(f"now waits ({title})", f"now wait ({title})", f"would wait ({title})")


def summarize_outcomes(counts: Mapping[JobOutcome, int], forecast: bool = False) -> str:
    """Return a sentence such as "3 of 4 jobs started; 1 now waits for quota.", or "" if `counts` is empty."""
    phrase_counts = Counter[str]()
    for outcome in sorted(counts, key=lambda item: (item != STARTED, item == NOT_OBSERVED, -counts[item], item)):
        count = counts[outcome]
        actual_phrase = outcome.singular if count == 1 else outcome.plural
        phrase_counts[outcome.forecast if forecast else actual_phrase] += count
    total = phrase_counts.total()
    if total <= 1:
        return "".join(f"The job {phrase}." for phrase in phrase_counts)
    (first_phrase, first_count), *rest = sorted(phrase_counts.items(), key=lambda item: item[0] != STARTED.forecast)
    clauses = [f"{first_count:,} of {format_count(total, 'job')} {first_phrase}"]
    clauses += [f"{count:,} {phrase}" for phrase, count in rest]
    return "; ".join(clauses) + "."

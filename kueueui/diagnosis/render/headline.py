"""A verdict's summary: the facts that a reader needs first, in a few short sentences."""

from collections.abc import Sequence

from kueueui.formatting import capitalize_first
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.snapshot import DELETED_OUTCOME, NOT_MIRRORED_OUTCOME, UNKNOWN_OUTCOME
from kueueui.records.verdict import Cause

_ACTOR_NAMES = {"submitter": "its submitter", "admin": "an admin"}
_OUTCOME_SUMMARIES = {
    "": "It is running.",
    "Succeeded": "It has finished.",
    "Failed": "It has failed.",
    **dict.fromkeys((DELETED_OUTCOME, "OwnerNotFound"), "It was deleted before it finished."),
    UNKNOWN_OUTCOME: "It left the cluster while the dashboard was not watching, so how it ended is not known.",
    NOT_MIRRORED_OUTCOME: "The dashboard no longer reads it, so its state is not known.",
}


def format_summary(
    diagnosis: JobDiagnosis, causes: Sequence[Cause], position: int | None, quota_headline: str, preemptor_name: str
) -> str:
    if not causes:
        return _OUTCOME_SUMMARIES.get(diagnosis.outcome) or f"It has ended ({diagnosis.outcome})."
    first_cause = causes[0]
    if first_cause.blocks:
        blocking_causes = [cause for cause in causes if cause.blocks]
        actors = list(dict.fromkeys(_ACTOR_NAMES[cause.who] for cause in blocking_causes))
        count_text = f" That is the first of {len(blocking_causes)} problems." if len(blocking_causes) > 1 else ""
        clusters = {cause.cluster for cause in blocking_causes}
        if len(clusters) > 1 and None not in clusters:
            actors, count_text = actors[:1], " No other worker can take it either; a fix on any one is enough."
        verb = "run" if diagnosis.phase in ("reserved", "unmanaged") else "start"
        actors_text = f"{actors[0]} acts" if len(actors) == 1 else f"{' and '.join(actors)} act"
        return f"It will not {verb} until {actors_text}: {first_cause.headline}.{count_text}"
    if first_cause.code == "unknown":
        return f"It is not clear whether it will start: {first_cause.headline}."
    summary = (first_cause.code == "quota-in-use" and quota_headline) or f"{capitalize_first(first_cause.headline)}."
    if position:
        summary = f"{summary} Position {position:,}."
    if (preemptor_name or diagnosis.evictions) and (preemptions := _format_preemptions(diagnosis, preemptor_name)):
        return f"{summary} {preemptions}"
    return summary


def _format_preemptions(diagnosis: JobDiagnosis, preemptor_name: str) -> str:
    count = diagnosis.evictions.preemption_count if diagnosis.evictions else 0
    if count > 1:
        return f"Preempted {count:,} times{preemptor_name and f', last by {preemptor_name}'}."
    if preemptor_name:
        return f"Preempted by {preemptor_name}."
    return "Preempted once." if count and not diagnosis.evicting else ""

"""Adapts verdict text to a job that has not been created yet."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from kueueui.diagnosis.cause_factories import build_cause, build_resubmit_remedy
from kueueui.diagnosis.render.kubectl import TOUCH_ANNOTATION
from kueueui.diagnosis.rules.unapplied_config import build_unapplied_config_cause
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.formatting import format_list, format_quoted_list, join_sentences
from kueueui.records.base import Record
from kueueui.records.check_result import Outlook, Trial
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.verdict import Cause, Note, Remedy, Verdict

# Causes that explain why Kueue does not manage a job.
_UNMANAGED_CODES = ("queue-label-missing", "integration-disabled", "namespace-not-managed")
# Causes that prevent pod creation, with or without Kueue.
_POD_CREATION_CODES = (
    "manifest-invalid",
    "priority-class-missing",
    "pod-creation-forbidden",
    "limit-range-violated",
    "requests-exceed-limits",
)


def build_fits_cause(needs_preemption: bool = False) -> Cause:
    if needs_preemption:
        message = "Its queue's preemption policy lets Kueue preempt other jobs to make room for it."
        return build_cause("awaiting-kueue", "nobody", "it fits once other jobs are preempted", message)
    message = "Nothing is in its way, and its queue has room for it."
    return build_cause("awaiting-kueue", "nobody", "it fits now", message)


def build_unknown_size_cause(kind: str) -> Cause:
    message = f"This {kind}'s manifest does not state its pods' requests, so only its class and queue were checked."
    return build_cause("unknown", "nobody", "its size is not known", message)


def build_failed_trial(record: Record, error: Exception) -> Trial:
    message = f"The {record.kind} could not be checked because of an internal error ({type(error).__name__})."
    empty_fields: dict[str, Any] = {
        **dict.fromkeys(("notes", "quota", "preempts", "flavors_ruled_out", "kueue_says", "defaults", "ahead"), ()),
        **dict.fromkeys(("workload", "position", "local_queue", "cluster_queue", "priority", "priority_class")),
        **dict.fromkeys(("created_at", "started_at", "finished_at")),
    }
    return Trial(
        kind=record.kind,
        namespace=record.namespace,
        name=record.name,
        state="waiting",
        outlook="unknown",
        summary=message,
        causes=(build_cause("unknown", "nobody", "it could not be checked", message),),
        uid="",
        who="nobody",
        stage="workload",
        requests={},
        flavors={},
        **empty_fields,
    )


def build_partial_admission_note(pod_count: int, pod_reduction: int) -> Note:
    message = f"Only {pod_count - pod_reduction:,} of its {pod_count:,} pods fit, so it would run with those."
    return Note("partial-admission", message)


def build_preempted_note(preemptor_name: str, is_readmitted: bool) -> Note:
    suffix = ", and admit it again" if is_readmitted else ""
    return Note("preempted", f"Kueue would admit it, then preempt it to make room for {preemptor_name}{suffix}.")


def build_preemption_loop_note() -> Note:
    return Note(
        "preemption-loop", "It and other jobs would preempt each other repeatedly, so it would not keep running."
    )


def mark_unmanaged(diagnosis: JobDiagnosis) -> JobDiagnosis:
    """Rewrite `diagnosis` for a job that would not be suspended, keeping only the causes that prevent pod creation."""
    reasons = [cause.message for cause in diagnosis.causes if cause.code in _UNMANAGED_CODES]
    message = join_sentences("It would run at once, without Kueue or any of its quota.", *reasons[:1])
    notes = (Note("outside-kueue", message), *(note for note in diagnosis.notes if note.code == "critical-priority"))
    causes = tuple(cause for cause in diagnosis.causes if cause.code in _POD_CREATION_CODES)
    if not causes:
        causes = (
            build_cause("pods-starting", "nobody", "nothing holds it back", "Its pods would be created at once."),
        )
    return replace(diagnosis, phase="unmanaged", causes=causes, notes=notes, workload_request=None)


def mark_unapplied_config(store: ObjectStore, trial: Trial) -> Trial:
    """Make a favourable outlook `unknown` while Kueue runs with settings that cannot be read."""
    if trial.outlook not in ("starts", "waits") or not (edited_at := store.unapplied_config_edited_at):
        return trial
    cause = build_unapplied_config_cause(store, edited_at, f"With the new ones: {trial.summary}")
    return replace(
        trial,
        outlook="unknown",
        summary=f"It is not clear whether it would start: {cause.headline}.",
        causes=(cause, *(item for item in trial.causes if item.code not in ("awaiting-kueue", "pods-starting"))),
        notes=tuple(note for note in trial.notes if note.code != "config-not-applied"),
    )


def rewrite_remedies(cause: Cause, diagnosis: JobDiagnosis) -> Cause:
    """Remove the commands in `cause` that label, touch or delete the job, because only its manifest exists."""
    resubmit_prefix, _, resubmit_suffix = build_resubmit_remedy("\0").text.partition("\0")

    def rewrite_remedy(remedy: Remedy) -> Remedy:
        if remedy.text.startswith(resubmit_prefix):
            return Remedy(f"Submit it {remedy.text.removeprefix(resubmit_prefix).removesuffix(resubmit_suffix)}.")
        argument_pairs = pairwise((remedy.command or "").split())
        targets_job = any(name == diagnosis.name and diagnosis.kind.lower() in kind for kind, name in argument_pairs)
        return Remedy(remedy.text) if targets_job else remedy

    remedies = (remedy for remedy in cause.remedies if TOUCH_ANNOTATION not in (remedy.command or ""))
    return replace(cause, remedies=tuple(map(rewrite_remedy, remedies)))


def format_summary(
    verdict: Verdict, outlook: Outlook, flavors: Mapping[str, Sequence[str]], victim_names: Sequence[str]
) -> str:
    """Return the summary of `verdict` in the conditional. `flavors` maps pod set names to flavor names."""
    flavor_names = list(dict.fromkeys(name for names in flavors.values() for name in names))
    noun = "flavors" if len(flavor_names) > 1 else "flavor"
    flavor_clause = f", on the {noun} {format_quoted_list(flavor_names)}" if flavor_names else ""
    victims = format_list(victim_names, max_items=3)
    if outlook == "starts" and victims:
        return f"It would start{flavor_clause}, once Kueue has preempted {victims} to make room."
    if outlook == "starts":
        is_unmanaged = any(note.code == "outside-kueue" for note in verdict.notes)
        return f"It would start now{', outside Kueue' if is_unmanaged else flavor_clause}."
    if outlook == "waits":
        position_clause = f" at position {verdict.position:,}" if verdict.position else ""
        return join_sentences(
            f"It would wait{position_clause}: {verdict.causes[0].headline}.",
            victims and f"Before that, Kueue would preempt {victims} for it.",
        )
    return verdict.summary.replace(" will ", " would ", 1)

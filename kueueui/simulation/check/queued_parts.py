"""Combines the results of the pods or groups of one manifest that Kueue queues separately."""

from collections.abc import Sequence

from msgspec.structs import replace

from kueueui.records.check_result import Trial
from kueueui.records.jobs import Job
from kueueui.records.verdict import MAX_OBJECTS, Note

_OUTLOOKS_BY_SEVERITY = ("never", "unknown", "waits", "starts")


def find_decisive_index(trials: Sequence[Trial]) -> int:
    return min(range(len(trials)), key=lambda index: _OUTLOOKS_BY_SEVERITY.index(trials[index].outlook))


def combine_trials(parent: Job, trials: Sequence[Trial], sizes: Sequence[int]) -> Trial:
    """Return the worst of `trials` under the name of `parent`, with a note that counts them.

    `sizes` has the number of pods or groups in each trial, which is above 1 for a pod group.
    """
    decisive = trials[find_decisive_index(trials)]
    if decisive.kind == "Pod":
        noun, total = "pods", sum(pod_set.count for pod_set in parent.pod_sets)
        reason = f"Kueue does not manage this {parent.kind}, but queues each of its pods separately."
    else:
        noun, total, reason = "groups", parent.group_count, "Kueue queues each of its groups separately."
    start_count = sum(size for trial, size in zip(trials, sizes, strict=True) if trial.outlook == "starts")
    checked = f"the first {sum(sizes):,} of its {total:,}" if sum(sizes) < total else f"its {sum(sizes):,}"
    note = Note("queued-separately", f"{reason} Of {checked} {noun}, {start_count:,} would start now.")
    victims = tuple(dict.fromkeys(victim for trial in trials for victim in trial.preempts))[:MAX_OBJECTS]
    return replace(decisive, kind=parent.kind, name=parent.name, notes=(note, *decisive.notes), preempts=victims)

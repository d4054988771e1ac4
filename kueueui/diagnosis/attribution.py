"""Determines a job's owner, and the name of the sweep that groups it with its siblings."""

import re
from collections.abc import Sequence

from kueueui.diagnosis.state.owner_graph import DiagnosisTarget
from kueueui.records.base import MalformedObject, OwnerReference
from kueueui.records.pods import PodSet

# The part of a name that differs between runs: numbers, dates, hashes, or a suffix from generateName.
_RUN_SUFFIX = re.compile(r"(?=[-.])(?:[-.]\d+)*(?:[-.](?:\d+|[b-df-hj-np-tv-xz]{5}|(?=[a-z]*\d)[a-z\d]{5,}))?$")
# A Deployment and a Katib Experiment name these after themselves, with a generated suffix.
_INTERMEDIATE_KINDS = ("ReplicaSet", "Trial")


def strip_run_suffix(name: str) -> str:
    return _RUN_SUFFIX.sub("", name.rstrip("-."), count=1)


def resolve_attribution(
    target: DiagnosisTarget, pod_sets: Sequence[PodSet], controller: OwnerReference | None
) -> tuple[str, str]:
    """Return the owner and the sweep of `target`, each "" if it has none.

    The job's own metadata takes precedence over that of its pod templates.
    """
    record = target.record
    owner = sweep = ""
    for source in pod_sets if isinstance(record, MalformedObject) else (record, *pod_sets):
        if attribution := source.attribution:
            owner, sweep = owner or attribution.owner, sweep or attribution.sweep
    return owner, sweep or _derive_sweep(target, controller)


def _derive_sweep(target: DiagnosisTarget, controller: OwnerReference | None) -> str:
    """Return the name of the job's parent, or else the stem of its own name if that has a run suffix."""
    if controller:
        stem = controller.name.rpartition("-")[0] if controller.kind in _INTERMEDIATE_KINDS else ""
        return stem or controller.name
    job = target.owner or target.record
    stem = strip_run_suffix(getattr(job, "generate_name", "") or job.name)
    return "" if stem == job.name else stem

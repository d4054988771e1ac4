"""What a job's own objects and its queue's totals prove, before the other jobs are read."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kueueui.cli.progress import print_above_progress
from kueueui.diagnosis.cause_factories import build_cause
from kueueui.diagnosis.engine import Engine, diagnose_snapshot
from kueueui.diagnosis.queues.quota_availability import QuotaAvailability
from kueueui.diagnosis.render import contention
from kueueui.formatting import capitalize_first, format_count, format_object_name, join_sentences
from kueueui.records.base import Record
from kueueui.records.check_result import CheckResult, Trial
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.queues import LocalQueue
from kueueui.records.snapshot import Snapshot
from kueueui.records.verdict import Cause, Verdict
from kueueui.scheduler.preemption import can_preempt
lazy from kueueui.simulation.check.runner import run_check

_MAX_LISTED_JOBS = 5
# Other jobs can disprove these causes.
_UNPROVEN_CODES = frozenset(
    {
        "unknown",
        "awaiting-kueue",
        "behind-queue-head",
        "quota-in-use",
        "preemption-in-progress",
        "waiting-for-pods-ready",
    }
)
_MISSING_SIBLING_CODES = frozenset({"pod-group-incomplete", "prebuilt-workload-missing"})
_CODES_AFTER_RESERVATION = frozenset({"awaiting-kueue", "admission-check-pending", "pods-gated"})
_NODE_CODES = frozenset({"topology-no-fit", "pods-unschedulable"})


class FirstAnswer(NamedTuple):
    lines: list[str]  # one for each job, empty if nothing about it is proven
    is_final: bool  # the unread objects can change neither a state nor a blocking cause

    def print_lines(self) -> None:
        """Print to standard error, so that standard output has only the full answer."""
        lines = list(filter(None, self.lines))
        for line in lines[:_MAX_LISTED_JOBS]:
            print_above_progress(line)
        if len(lines) > _MAX_LISTED_JOBS:
            print_above_progress(f"Not shown: {format_count(len(lines) - _MAX_LISTED_JOBS, 'more job')}.")
        print_above_progress("Reading more of the cluster for the full answer.")


def assess_jobs(engine: Engine, keys: Iterable[str], lacks_nodes: bool) -> FirstAnswer:
    """Assess the existing jobs with `keys`."""
    lines, is_final = [], not lacks_nodes
    for key in sorted(keys, key=lambda key: engine.diagnoses[key].name):
        diagnosis, verdict = engine.diagnoses[key], engine.render_verdict(key)
        if verdict.state in ("running", "finished"):
            continue
        # A stall's cause presumes that the job fits, which the unread jobs ahead of it may prevent.
        cause = None if diagnosis.stall else _find_proven_cause(verdict, lacks_nodes)
        is_final = is_final and bool(cause and cause.blocks)
        has_queue = diagnosis.cluster_queue in engine.shared_state.queues
        availability = QuotaAvailability(engine.shared_state, diagnosis.cluster_queue) if has_queue else None
        lines.append(_format_line(verdict, cause, _describe_quota(availability, diagnosis), verdict.position))
    return FirstAnswer(lines, is_final)


def assess_submissions(
    snapshot: Snapshot, manifests: Sequence[Record], lacks_nodes: bool
) -> tuple[FirstAnswer, CheckResult]:
    """Check `manifests`, which are jobs. The result is valid only if the answer `is_final`. Raises InvalidCheck."""
    engine = diagnose_snapshot(snapshot)
    # The check changes the engine's state, and these describe the cluster as it is.
    state, namespaces = engine.shared_state, {manifest.namespace for manifest in manifests}
    local_queues = (queue for namespace in namespaces for queue in engine.store.list_objects(LocalQueue, namespace))
    names = state.queues.keys() & {queue.cluster_queue for queue in local_queues}
    availabilities = {name: QuotaAvailability(state, name) for name in names}
    quota_texts: dict[int, str] = {}  # by the id() of each trial that stays in its queue

    def record_quota_text(diagnosis: JobDiagnosis, trial: Trial) -> Trial:
        quota_texts[id(trial)] = _describe_quota(availabilities.get(diagnosis.cluster_queue), diagnosis)
        return trial

    result = run_check(engine, snapshot.records, manifests, attach_estimate=record_quota_text)
    lines, is_final = [], True
    for trial in result.jobs:
        cause = _find_proven_cause(trial, lacks_nodes)
        # A job reaches its workers only if it gets quota, and its namespace may have the objects that it refers to.
        if cause and (not cause.blocks or trial.workers or cause.code in _MISSING_SIBLING_CODES):
            cause = None
        is_final = is_final and cause is not None and (cause.code == "manifest-invalid" or not lacks_nodes)
        quota_text = quota_texts.get(id(trial), "")
        has_quota = all(item.code in _CODES_AFTER_RESERVATION for item in trial.causes) and id(trial) not in quota_texts
        if any(note.code == "replaces-existing" for note in trial.notes):  # the totals include the replaced job
            quota_text = ""
        elif has_quota and trial.quota and trial.cluster_queue and not trial.preempts:
            quota_text = _describe_free_quota(trial.cluster_queue)
        lines.append(_format_line(trial, cause, quota_text))
    return FirstAnswer(lines, is_final), result


def _find_proven_cause(verdict: Verdict, lacks_nodes: bool) -> Cause | None:
    """Return the first cause of `verdict` that the unread objects cannot disprove."""

    def is_proven(cause: Cause) -> bool:
        if cause.code in _NODE_CODES:
            return cause.blocks and not lacks_nodes
        return cause.code not in _UNPROVEN_CODES and (cause.blocks or not verdict.workers)

    return next(filter(is_proven, verdict.causes), None)


def _describe_free_quota(queue_name: str) -> str:
    return f'By its totals, the ClusterQueue "{queue_name}" has enough free quota, but other jobs may come first.'


def _describe_quota(availability: QuotaAvailability | None, diagnosis: JobDiagnosis) -> str:
    """Compare the job's requests with the available quota, which does not decide whether it starts."""
    request = diagnosis.workload_request
    if diagnosis.phase == "reserved":
        return "" if diagnosis.evicting else "It has its quota."
    if not (availability and request and request.feasible):
        return ""
    if not (shortfalls := availability.get_shortfalls(request)):
        return _describe_free_quota(availability.name)
    available_text = contention.format_available_quota(
        availability, availability.get_contested_resources(request, shortfalls)
    )
    preemption_text = "Its queue allows preemption." if can_preempt(availability.queue_state.queue.preemption) else ""
    no_holders = build_cause("quota-in-use", "nobody", "", "")
    return contention.build_quota_in_use_cause(
        availability, shortfalls, preemption_text, no_holders, available_text
    ).message


def _format_line(verdict: Verdict, cause: Cause | None, quota_text: str, position: int | None = None) -> str:
    """Return one line about the job of `verdict`, or "" if nothing about it is proven."""
    if cause and cause.blocks:
        text = f"It is blocked: {cause.headline}."
    else:
        position_text = position and f"Position {position:,}."
        text = join_sentences(cause and f"{capitalize_first(cause.headline)}.", quota_text, position_text)
    return text and f"{format_object_name(verdict.kind, verdict.name)} in {verdict.namespace}, so far: {text}"

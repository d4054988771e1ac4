"""Corrects causes for kinds that could not be read.

An unread object is not an absent object. Rules may report an object as missing without checking coverage; this module
then replaces the cause with the one that Kueue's status reports, or with `unknown`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from kueueui.diagnosis.cause_factories import build_cause, build_record_ref
from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.diagnosis.rules.kueue_status import parse_reported_cause, quote_refusal
from kueueui.diagnosis.rules.queue_resolution import INACTIVE_REASON_CODES
from kueueui.diagnosis.state.object_store import ASSUMED_CONFIG, ObjectStore
from kueueui.diagnosis.state.owner_graph import DiagnosisTarget
from kueueui.formatting import format_list, join_sentences, pluralize_noun
from kueueui.records.queues import ClusterQueue
from kueueui.records.verdict import Cause, Note, Remedy

# The kinds that affect quota reservation although no cause may refer to them.
_RESERVATION_INPUT_KINDS = ("ResourceFlavor", "Cohort", "LimitRange", "RuntimeClass", "ConfigMap")
_NAME = re.compile(r"[a-z0-9](?:[-.a-z0-9]*[a-z0-9])?")


def _find_coverage_gap(
    store: ObjectStore, target: DiagnosisTarget, cause: Cause, queue: ClusterQueue | None
) -> tuple[str, str]:
    """Return (kind, reason) if `cause` depends on a kind that was not read. Otherwise the reason is empty."""
    if cause.cluster:  # it was checked against that worker's coverage
        return "", ""
    culprit, created_at = cause.culprit, target.record.created_at
    if CAUSE_REGISTRY[cause.code].culprit_is_missing and culprit:
        return culprit.kind, store.get_coverage_gap(culprit.kind, culprit.name, culprit.namespace or "", created_at)
    uses_namespace_labels = cause.code == "namespace-not-managed" or (
        cause.code == "namespace-not-allowed" and len(cause.objects) > 1
    )
    if uses_namespace_labels and (
        reason := store.get_coverage_gap("Namespace", target.record.namespace, since=created_at)
    ):
        return "Namespace", reason
    if cause.code == "exceeds-max-quota" and queue and queue.cohort:
        for kind in ("Cohort", "ClusterQueue"):
            if reason := store.get_coverage_gap(kind):
                return kind, reason
        # A Cohort's own quota or its parent would explain why Kueue considers the job merely short of quota.
        reported = parse_reported_cause(target.workload)
        lacks_cohorts = store.coverage.from_file and not store.get_derived("has cohorts")
        if lacks_cohorts and reported and reported.code == "quota-in-use" and not store.get_derived("is simulation"):
            return "Cohort", "the file holds none"
    elif store.config is ASSUMED_CONFIG:
        reason = store.get_coverage_gap("ConfigMap")
        if cause.code == "integration-disabled":
            return "ConfigMap", reason or "Kueue's was not found"
        if cause.code == "resource-not-covered":
            return "ConfigMap", reason
    return "", ""


def build_read_remedy(store: ObjectStore, kinds: Iterable[str]) -> Remedy:
    """Return a remedy that gets the unread `kinds` read. It has no command that its reader is forbidden to run."""
    resources = ",".join(pluralize_noun(kind).lower() for kind in kinds)
    if store.coverage.from_file:
        return Remedy(
            "Add them to the dump, or make a whole one with `kueueui snapshot`.", f"kubectl get {resources} -A -o json"
        )
    if store.coverage.read_as_user:
        return Remedy("The dashboard can read them for you: run this again with `--server URL`.")
    return Remedy("An admin can see on the status page why the dashboard cannot read them.")


def apply_coverage_gaps(
    store: ObjectStore, target: DiagnosisTarget, causes: list[Cause], queue: ClusterQueue | None
) -> tuple[list[Cause], list[Note]]:
    """Return the corrected `causes`, and a note that names the unread kinds unless an `unknown` cause is among them.

    A cause that depends on unread objects is kept only if the Workload's or the ClusterQueue's status confirms it.
    """
    results: list[Cause] = []
    unverified: list[Cause] = []
    gaps: dict[str, str] = {}  # kind -> reason

    def has_result(code: str) -> bool:
        return any(result.code == code for result in results)

    reported_cause = parse_reported_cause(target.workload) if causes else None
    for cause in causes:
        kind, reason = _find_coverage_gap(store, target, cause, queue)
        if not reason or (reported_cause and reported_cause.code == cause.code):
            results.append(cause)
            continue
        gaps[kind] = reason
        active = queue.active if queue and cause.code in INACTIVE_REASON_CODES.values() else None
        if active is None:
            unverified.append(cause)
            continue
        is_code_confirmed = not active.status and INACTIVE_REASON_CODES.get(active.reason) == cause.code
        # The Active condition names the missing objects, which distinguishes them from unread ones.
        if is_code_confirmed and cause.culprit and cause.culprit.name in _NAME.findall(active.message):
            results.append(cause)
    if gaps and queue and (queue_cause := _parse_inactive_cause(queue)) and not has_result(queue_cause.code):
        results.append(queue_cause)
    if unverified and reported_cause:
        if not has_result(reported_cause.code):
            results.append(reported_cause)
    elif unverified and (target.workload is None or not results):
        unknown = _build_unknown_cause(store, target, unverified, gaps)
        # Beside a definite cause, doubt is worth a cause of its own only if it has a suspect.
        if unknown.objects or not any(result.blocks for result in results):
            results.append(unknown)
    if gaps and not has_result("unknown"):
        return results, [build_unread_note(store, gaps | _find_reservation_gaps(store, target, queue))]
    return results, []


def _parse_inactive_cause(queue: ClusterQueue) -> Cause | None:
    """Return the cause that the Active condition of `queue` reports for an object that the queue references."""
    active = queue.active
    if not active or active.status is not False:
        return None
    if active.reason == "Stopped" or active.reason not in INACTIVE_REASON_CODES:
        return None
    message = f'The ClusterQueue "{queue.name}" starts no jobs. Kueue says: {active.message or active.reason}'
    headline = f'the ClusterQueue "{queue.name}" is not taking jobs'
    return build_cause(INACTIVE_REASON_CODES[active.reason], "admin", headline, message, [build_record_ref(queue)])


def _format_gaps(gaps: dict[str, str]) -> str:
    kinds_by_reason = defaultdict(list)
    for kind, reason in gaps.items():
        kinds_by_reason[reason].append(pluralize_noun(kind))
    groups = (f"{format_list(kinds, max_items=8)} ({reason})" for reason, kinds in kinds_by_reason.items())
    return f"{format_list(groups)} could not be read"


def _build_unknown_cause(
    store: ObjectStore, target: DiagnosisTarget, unverified: list[Cause], gaps: dict[str, str]
) -> Cause:
    # Only a missing Workload is evidence for an unverified cause; otherwise the unread object probably exists.
    likely_causes = [cause for cause in unverified if target.workload is None and "queue" not in cause.code]
    likely_text = format_list((cause.headline for cause in likely_causes), conjunction="or")
    gaps_text = _format_gaps(gaps)
    headline = f"the likely cause is that {likely_text}, but that could not be checked" if likely_text else gaps_text
    message = join_sentences(
        likely_text and f"The likely cause is that {likely_text}.",
        f"{'That' if likely_text else 'What is in its way'} is not certain: {gaps_text}.",
        quote_refusal(target.workload),
    )
    culprits = [cause.culprit for cause in likely_causes]
    return build_cause("unknown", "nobody", headline, message, culprits, remedies=[build_read_remedy(store, gaps)])


def build_unread_note(store: ObjectStore, gaps: dict[str, str]) -> Note:
    """Return the `incomplete-data` note for `gaps`, which maps each unread kind to the reason."""
    remedy = build_read_remedy(store, gaps)
    advice = f"To see them: {remedy.command}" if remedy.command else remedy.text
    return Note("incomplete-data", f"{_format_gaps(gaps)}, so there may be more to this. {advice}")


def _find_reservation_gaps(store: ObjectStore, target: DiagnosisTarget, queue: ClusterQueue | None) -> dict[str, str]:
    """Return the reason for each unread kind that may decide whether `target`, if it has no quota, gets any."""
    if target.workload and target.workload.admission:
        return {}
    kinds = _RESERVATION_INPUT_KINDS if target.workload else (*_RESERVATION_INPUT_KINDS, "Workload")
    has_cohort = bool(queue and queue.cohort)
    return {
        kind: reason for kind in kinds if (reason := store.get_coverage_gap(kind)) and (kind != "Cohort" or has_cohort)
    }


def build_coverage_notes(
    store: ObjectStore, target: DiagnosisTarget, queue: ClusterQueue | None, causes: list[Cause]
) -> list[Note]:
    """Return notes on the unread kinds and assumed defaults that may change the verdict of a job without quota."""
    notes = []
    has_cohort = bool(queue and queue.cohort)
    gaps = _find_reservation_gaps(store, target, queue)
    if gaps:
        notes.append(build_unread_note(store, gaps))
    codes = {cause.code for cause in causes}
    depends_on_config = codes & {"resource-not-covered", "exceeds-max-quota"}
    if store.config is ASSUMED_CONFIG and "ConfigMap" not in gaps and depends_on_config:
        message = (
            "Kueue's configuration was not found, so its defaults are assumed: no resource is excluded or converted."
        )
        notes.append(Note("assumed-defaults", message))
    depends_on_cohort = has_cohort and "exceeds-max-quota" in codes
    if depends_on_cohort and store.coverage.from_file and not store.get_derived("has cohorts"):
        message = "The file holds no Cohort, so the cohort is taken to have no parent and no quota of its own."
        notes.append(Note("assumed-defaults", message))
    return notes

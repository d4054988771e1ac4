"""Builds timeline entries from verdicts, evictions, deletions and Kubernetes events."""

from collections.abc import Iterable, Iterator

from kueueui.bulk_insert import build_row
from kueueui.diagnosis.engine import Engine
from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.diagnosis.render.redaction import redact_other_namespaces, remove_preemption_details
from kueueui.diagnosis.summary import VerdictSummary
from kueueui.formatting import format_timestamp
from kueueui.records.base import Timestamp, find_condition
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.jobs import Event, Workload
from kueueui.records.snapshot import NOT_MIRRORED_OUTCOME, UNKNOWN_OUTCOME
from kueueui.verdicts.models import Admission, TimelineEntry
from kueueui.verdicts.store.serialization import sanitize_text

REPORTING_CONTROLLER = "kueueui"
# Each kind has its own watch, so an event can arrive before its job.
_UNMATCHED_EVENT_TIMEOUT_SECONDS = 60
_MAX_MESSAGE_BYTES = 4000


def build_verdict_entry(diagnosis: JobDiagnosis, summary: VerdictSummary) -> TimelineEntry:
    code, causes = next(iter(summary.codes), ""), diagnosis.causes
    if causes and causes[0].code == code:
        message = " ".join(cause.message for cause in causes if cause is causes[0] or cause.blocks)
    elif code:
        message = f"{CAUSE_REGISTRY[code].title}."
    else:
        message = f"{diagnosis.outcome or 'Running'}."
    return build_row(
        TimelineEntry,
        type=TimelineEntry.Type.VERDICT,
        state=summary.state,
        code=code,
        message=sanitize_text(message, _MAX_MESSAGE_BYTES),
    )


def build_inferred_entry(state: str) -> TimelineEntry:
    """Build the entry for a `state` that is known only from the Workload's timestamps."""
    message = "Running." if state == "running" else "It was back in its queue. The cause of this wait was not observed."
    return build_row(TimelineEntry, type=TimelineEntry.Type.VERDICT, state=state, message=message)


def build_deletion_entry(last_state: str, outcome: str, noticed_at: Timestamp | None) -> TimelineEntry:
    """Build the entry for a job that left the mirror. `noticed_at` is set if the time of that is not known."""
    if outcome == NOT_MIRRORED_OUTCOME:
        code, message = outcome, f"The dashboard stopped reading it while it was {last_state}."
    elif last_state == "finished":
        code, message = "", "It was deleted."
    elif outcome == UNKNOWN_OUTCOME:
        code, message = outcome, f"It was {last_state} when last seen. How it ended is not known."
    else:
        code, message = "", f"It was deleted while {last_state}."
    if noticed_at and outcome != NOT_MIRRORED_OUTCOME:
        message += f" It left the cluster between this time and {format_timestamp(noticed_at)}, a gap in the history."
    return TimelineEntry(source="deletion", type=TimelineEntry.Type.DELETION, code=code, message=message)


def build_eviction_entries(
    diagnosis: JobDiagnosis, admissions: Iterable[Admission], versions: Iterable[Workload]
) -> list[TimelineEntry]:
    """Build an entry for each true Evicted condition of `diagnosis` and of the earlier `versions` of its Workload."""
    entries = {}
    for conditions in (*(version.conditions for version in versions), diagnosis.conditions):
        if (evicted := find_condition(conditions, "Evicted")) and evicted.status:
            message = redact_other_namespaces(evicted.message, diagnosis.namespace)
            entries[evicted.transitioned_at] = TimelineEntry(
                source=f"eviction/{evicted.transitioned_at}",
                at=evicted.transitioned_at,
                type=TimelineEntry.Type.PREEMPTION if evicted.reason == "Preempted" else TimelineEntry.Type.EVICTION,
                code=sanitize_text(evicted.reason),
                message=sanitize_text(message, _MAX_MESSAGE_BYTES),
            )
    for admission in admissions:
        if admission.evicted_at and (entry := entries.get(admission.evicted_at)):
            entry.preemptor, entry.preemptor_tenant = admission.preemptor, admission.preemptor_tenant
    return [*_build_worker_preemption_entries(diagnosis), *entries.values()]


def _build_worker_preemption_entries(diagnosis: JobDiagnosis) -> Iterator[TimelineEntry]:
    """The manager's own Workload is evicted only afterwards, and does not say why."""
    if diagnosis.is_dispatched and diagnosis.preempted_at:
        yield TimelineEntry(
            source=f"worker-preemption/{diagnosis.preempted_at}",
            at=diagnosis.preempted_at,
            type=TimelineEntry.Type.PREEMPTION,
            code="Preempted",
            message=sanitize_text(f'It was preempted on the worker "{diagnosis.worker_cluster}".'),
        )


def _build_event_entry(diagnosis: JobDiagnosis, event: Event) -> TimelineEntry:
    # Thousands of pods can report the same reason, so pod events share one entry per reason, which has the latest.
    is_pod_event = event.involved_object.kind == "Pod"
    full_message = remove_preemption_details(event.message)
    message = redact_other_namespaces(full_message, diagnosis.namespace)
    return TimelineEntry(
        tenant=diagnosis.tenant,
        source=f"event/Pod/{sanitize_text(event.reason)}" if is_pod_event else f"event/{event.uid}",
        at=event.first_seen or event.created_at,
        type=TimelineEntry.Type.EVENT,
        state=sanitize_text(event.type),
        code=sanitize_text(event.reason),
        message=sanitize_text(message, _MAX_MESSAGE_BYTES),
        unredacted_message="" if message == full_message else sanitize_text(full_message, _MAX_MESSAGE_BYTES),
        count=event.count,
    )


class EventMatcher:
    """Matches Kubernetes events to jobs, and retries unmatched events until a timeout."""

    def __init__(self) -> None:
        self._unmatched: dict[str, tuple[Timestamp, Event]] = {}  # event UID -> (deadline, event)

    def build_entries(self, engine: Engine, events: Iterable[Event]) -> Iterator[tuple[str, TimelineEntry]]:
        """Yield (job key, entry) for each new or previously unmatched event that has a job, oldest first."""
        new_deadline = engine.now + _UNMATCHED_EVENT_TIMEOUT_SECONDS
        candidates = self._unmatched | {
            event.uid: (new_deadline, event) for event in events if event.reporter != REPORTING_CONTROLLER
        }
        self._unmatched = {}
        for deadline, event in sorted(candidates.values(), key=lambda pair: (pair[1].last_seen, pair[1].uid)):
            key = engine.find_key(event.involved_object.uid)
            if key and (diagnosis := engine.diagnoses[key]).namespace == event.namespace:
                yield key, _build_event_entry(diagnosis, event)
            elif engine.now < deadline:
                self._unmatched[event.uid] = deadline, event

"""Counts a Workload's evictions, and notices one that is evicted before it gets anywhere."""

from kueueui.diagnosis.builder import DiagnosisBuilder, parse_preemptor_uid
from kueueui.diagnosis.state.event_reasons import EVICTION_REASON_PREFIX
from kueueui.formatting import format_count, format_duration, format_resource_list, join_sentences
from kueueui.records.job_diagnosis import EvictionHistory
from kueueui.records.jobs import Workload
from kueueui.records.verdict import Note

_MIN_REPEATED_COUNT = 2
# Runs that are shorter than this on average count as having got nowhere.
_SHORT_RUN_SECONDS = 900
# With this many evictions, the length of the runs does not matter.
_FREQUENT_EVICTION_COUNT = 5
_LOOP_WINDOW_SECONDS = 900
_RECOVERY_SECONDS = 3600


def read_eviction_history(builder: DiagnosisBuilder, workload: Workload) -> EvictionHistory | None:
    """Combine the Workload's status with its Events. Older releases count nothing in the status, and Events expire."""
    evicted = builder.conditions.get("Evicted")
    if not (evicted or workload.evictions):
        return None
    events = builder.owner_graph.list_object_events(workload.uid)
    events = [event for event in events if event.reason.startswith(EVICTION_REASON_PREFIX)]
    preemption_events = [event for event in events if event.reason == EVICTION_REASON_PREFIX + "Preempted"]
    preempted = builder.conditions.get("Preempted")
    preemption_count = max(
        sum(item.count for item in workload.evictions if item.reason == "Preempted"),
        sum(event.count for event in preemption_events),
        1 if preempted or (evicted and evicted.reason == "Preempted") else 0,
    )
    count = max(
        sum(item.count for item in workload.evictions),
        sum(event.count for event in events),
        workload.requeue_count,
        preemption_count,
        1,
    )
    preemptor_uids: set[str] = set()
    has_short_runs = workload.past_execution_seconds < count * _SHORT_RUN_SECONDS
    if preemption_count >= _MIN_REPEATED_COUNT and has_short_runs and not builder.get_true_condition("Finished"):
        reports = [(event.last_seen, event.message) for event in preemption_events]
        reports += [(condition.transitioned_at, condition.message) for condition in filter(None, [preempted])]
        has_passed = builder.store.dependencies.has_passed
        preemptor_uids = {
            parse_preemptor_uid(message) for at, message in reports if not has_passed(at + _LOOP_WINDOW_SECONDS)
        }
    return EvictionHistory(count, preemption_count, tuple(sorted(preemptor_uids - {""})))


def build_repeated_eviction_note(builder: DiagnosisBuilder, workload: Workload) -> Note | None:
    history, run_seconds = builder.evictions, workload.past_execution_seconds
    if history is None or history.count < _MIN_REPEATED_COUNT:
        return None
    if history.count < _FREQUENT_EVICTION_COUNT and run_seconds >= history.count * _SHORT_RUN_SECONDS:
        return None
    is_running = builder.started_at and not builder.causes
    if is_running and builder.store.dependencies.has_passed((builder.started_at or 0) + _RECOVERY_SECONDS):
        return None
    cause_text = ""
    if history.preemption_count:
        is_always = history.preemption_count == history.count
        cause_text = (
            ", each time by preemption" if is_always else f", {history.preemption_count:,} of them by preemption"
        )
    message = join_sentences(
        f"It has been evicted {format_count(history.count, 'time')}{cause_text}.",
        run_seconds
        and f"Those runs held {format_resource_list(builder.requests)} for {format_duration(run_seconds)} in all. "
        "Unless it saves checkpoints, that work is lost.",
    )
    return Note("evicted-repeatedly", message)

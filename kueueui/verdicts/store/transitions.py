"""Dates a job's changes of state by the cluster's timestamps, including the changes that were not observed."""

import math
from typing import NamedTuple

from kueueui.diagnosis.summary import VerdictSummary
from kueueui.records.base import Timestamp, find_condition
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.snapshot import DELETED_OUTCOME
from kueueui.verdicts.models import Admission, TimelineEntry
from kueueui.verdicts.store import timeline
from kueueui.verdicts.store.admissions import AdmissionLog

PENDING_STATES = ("waiting", "blocked")
UNOBSERVED_CAUSE = "not-observed"  # in reports, for an empty `wait_cause`
_MAX_FIRST_VERDICT_DELAY_SECONDS = 5  # a first verdict within this delay has applied since the submission


class TimelineState(NamedTuple):
    changed_at: Timestamp
    state: str
    cause: str = ""
    culprit: str = ""


class TransitionChain:
    """Builds the verdict and deletion entries that follow the state `stored`, which is None for a new job.

    An entry that ends a wait also has that wait's start and cause, so that reports need not pair entries.
    """

    def __init__(self, diagnosis: JobDiagnosis, stored: TimelineState | None, now: Timestamp) -> None:
        self.entries: list[TimelineEntry] = []
        self.earliest_change = math.inf
        self._diagnosis = diagnosis
        self._current = stored
        self._now = now

    @property
    def changed_at(self) -> Timestamp:
        return self._current.changed_at if self._current else self._now

    def add_verdict(
        self, summary: VerdictSummary, culprit: str, log: AdmissionLog | None, previous: JobDiagnosis | None
    ) -> None:
        """Add the starts and evictions that are new in `log`, and then `summary` if it differs.

        `previous` is the stored diagnosis, if it was loaded.
        """
        diagnosis = self._diagnosis
        inferred = _list_new_transitions(log) if log else []
        timestamp = None
        is_active = not (diagnosis.outcome or diagnosis.evicting)
        if inferred and is_active and (inferred[-1].state == "running") == (diagnosis.phase == "reserved"):
            timestamp = inferred.pop().changed_at  # `summary` describes that state in more detail
        for state in inferred:
            if not self._current or self._current.state != state.state:
                self._append_entry(timeline.build_inferred_entry(state.state), state)
        if diagnosis.outcome == DELETED_OUTCOME:
            if not self._current or self._current.state != "finished":
                self.add_deletion(diagnosis.finished_at or self._now, DELETED_OUTCOME)
            return
        verdict = summary.state, next(iter(summary.codes), ""), culprit
        if not self._current or self._current[1:] != verdict:
            state = TimelineState(timestamp or self._get_verdict_time(summary, previous), *verdict)
            self._append_entry(timeline.build_verdict_entry(diagnosis, summary), state)

    def add_deletion(self, timestamp: Timestamp, outcome: str, is_estimated: bool = False) -> None:
        last_state = self._current.state if self._current else "waiting"
        entry = timeline.build_deletion_entry(last_state, outcome, noticed_at=self._now if is_estimated else None)
        self._append_entry(entry, TimelineState(timestamp, "finished"))

    def _get_verdict_time(self, summary: VerdictSummary, previous: JobDiagnosis | None) -> Timestamp:
        """Return the cluster's timestamp for the present verdict, or else the present time."""
        diagnosis, current, now = self._diagnosis, self._current, self._now
        if summary.state == "finished":
            return diagnosis.finished_at or now
        if diagnosis.evicting:
            timestamp = _get_transition_time(diagnosis, "Evicted")
        elif summary.state == "running":
            timestamp = _get_transition_time(diagnosis, "PodsReady") or diagnosis.started_at
        else:
            timestamp = None if diagnosis.started_at else diagnosis.reserved_at
        # The stored verdict still held after a reservation, admission or eviction that its diagnosis had.
        is_outlasted = previous and timestamp in (
            previous.reserved_at,
            previous.started_at,
            _get_transition_time(previous, "Evicted"),
        )
        if timestamp and not is_outlasted and (not current or timestamp > current.changed_at):
            return timestamp
        is_new = not current and now - diagnosis.created_at <= _MAX_FIRST_VERDICT_DELAY_SECONDS
        return diagnosis.created_at if is_new else now

    def _append_entry(self, entry: TimelineEntry, state: TimelineState) -> None:
        diagnosis, previous = self._diagnosis, self._current
        entry.at = max(min(state.changed_at, self._now), previous.changed_at if previous else 0)
        self.earliest_change = min(self.earliest_change, entry.at)
        if previous is None and diagnosis.workload_uid and 0 < diagnosis.created_at < entry.at:
            entry.wait_started_at = min(diagnosis.created_at + diagnosis.past_run_seconds, entry.at)
            self.earliest_change = entry.wait_started_at
        elif previous and previous.state in PENDING_STATES:
            entry.wait_started_at, entry.wait_cause = previous.changed_at, previous.cause
        self.entries.append(entry)
        self._current = state._replace(changed_at=entry.at)


def _list_new_transitions(log: AdmissionLog) -> list[TimelineState]:
    states = []
    for row in log.rows:
        if row.started_at and log.has_new_start(row):
            states.append(TimelineState(row.started_at, "running"))
        if row.ended_at and log.has_new_end(row) and row.ending == Admission.Ending.EVICTED:
            states.append(TimelineState(row.ended_at, "waiting"))
    return states


def _get_transition_time(diagnosis: JobDiagnosis, condition_type: str) -> Timestamp | None:
    condition = find_condition(diagnosis.conditions, condition_type)
    return condition.transitioned_at if condition and condition.status else None

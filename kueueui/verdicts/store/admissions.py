"""Derives a job's `Admission` rows from the successive versions of its Workloads."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from kueueui.bulk_insert import build_row, replace_rows
from kueueui.diagnosis.builder import compute_workload_usage, parse_preemptor_uid
from kueueui.records.base import FlavorResourceQuantities, Timestamp, find_condition
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.jobs import Workload
from kueueui.records.pods import PodSet
from kueueui.records.snapshot import classify_outcome
from kueueui.verdicts.models import Admission
from kueueui.verdicts.store.serialization import format_culprit, sanitize_text

Ending = Admission.Ending
type UsageStep = tuple[Timestamp, FlavorResourceQuantities]

# Kueue truncates both its timestamps and its execution time to seconds.
_TRUNCATION_SECONDS = 2
_decode_usage = msgspec.json.Decoder(FlavorResourceQuantities).decode
_decode_resizes = msgspec.json.Decoder(list[UsageStep]).decode
_get_mutable_columns = attrgetter("started_at", "evicted_at", "ended_at", "ending", "resizes", "preemptor")


class Removal(NamedTuple):
    """When and how a Workload or a job left the cluster."""

    at: Timestamp
    is_observed: bool  # its final version was read
    is_estimated: bool  # `at` is only the last time at which it was known to exist


@lru_cache(maxsize=4096)
def decode_usage(usage_json: str) -> FlavorResourceQuantities:
    usage: FlavorResourceQuantities = _decode_usage(usage_json)
    return usage


def encode_usage(usage: FlavorResourceQuantities) -> str:
    return msgspec.json.encode(usage).decode()


@lru_cache(maxsize=4096)
def decode_pod_sets(pod_sets_json: str) -> tuple[PodSet, ...]:
    return msgspec.json.decode(pod_sets_json or "[]", type=tuple[PodSet, ...])


@lru_cache(maxsize=4096)
def encode_pod_sets(pod_sets: tuple[PodSet, ...]) -> str:
    """Omit the metadata and the images, which a replay does not need."""

    def strip_pod_set(pod_set: PodSet) -> PodSet:
        containers = tuple(replace(container, image="") for container in pod_set.spec.containers)
        return replace(pod_set, spec=replace(pod_set.spec, containers=containers), labels=(), annotations=())

    return msgspec.json.encode([*map(strip_pod_set, pod_sets)]).decode()


def list_usage_steps(reserved_at: Timestamp, usage_json: str, resizes_json: str) -> list[UsageStep]:
    """Return each usage of an admission with the time from which it applies, from the columns of those names."""
    return [(reserved_at, decode_usage(usage_json)), *(_decode_resizes(resizes_json) if resizes_json else ())]


def save_admissions(rows: Sequence[Admission]) -> None:
    """Write new and changed `rows`. A new row replaces another job's, as when a job adopts a prebuilt Workload."""
    replace_rows([row for row in rows if row.id])
    new_rows = {(row.workload_uid, row.reserved_at): row for row in rows if not row.id}
    replace_rows(list(new_rows.values()), unique_columns=("workload_uid", "reserved_at"))


class AdmissionLog:
    """One job's admissions, oldest first. Applying the same versions again changes nothing.

    `find_job` returns the diagnosis of the job that owns the Workload with a UID.
    """

    def __init__(
        self,
        diagnosis: JobDiagnosis,
        stored_rows: Iterable[Admission],
        find_job: Callable[[str], JobDiagnosis | None],
    ) -> None:
        self.rows = sorted(stored_rows, key=attrgetter("reserved_at"))
        self._diagnosis = diagnosis
        self._find_job = find_job
        self._stored_values = {row.id: _get_mutable_columns(row) for row in self.rows}
        self._resized_at = math.inf

    def apply_version(self, workload: Workload) -> None:
        """Apply a version of one of the job's Workloads, which need not be the latest."""
        reserved_at = workload.reserved_at
        released_at = workload.get_transition_time("QuotaReserved", status=False) or 0
        for row in self.rows:
            if row.workload_uid != workload.uid or row.reserved_at == reserved_at:
                continue
            if row.ended_at is None and row.reserved_at <= (reserved_at or released_at):
                self._close_released(row, workload, reserved_at or released_at)
        if reserved_at is not None:
            row = self._find_row(workload) or self._add_row(workload, reserved_at)
            row.started_at = row.started_at or workload.get_transition_time("Admitted")
            self._read_eviction(row, workload)

    def apply_current_version(self, workload: Workload, now: Timestamp) -> None:
        """Apply the version of the job's Workload that the cluster has at `now`."""
        self.apply_version(workload)
        current_row = self._find_row(workload)
        for row in self.rows:
            if row is not current_row and row.ended_at is None and row.workload_uid == workload.uid:
                self._close_released(row, workload, now)  # its status has no time for the release
        if current_row is None:
            return
        if not workload.get_transition_time("Evicted") and current_row.evicted_at:  # admitted again within a second
            current_row.evicted_at = None
            current_row.eviction_reason = current_row.preemptor = current_row.preemptor_tenant = ""
        if (finished_at := workload.get_transition_time("Finished")) is not None:
            _close_row(current_row, finished_at, classify_outcome(self._diagnosis.outcome) or Ending.FAILED)
        elif not workload.active and self._diagnosis.kind == "Workload" and current_row.evicted_at:
            # Kueue has released its quota, but only a job's controller would remove the admission from its status.
            _close_row(current_row, current_row.evicted_at, Ending.EVICTED)
        else:
            current_row.ended_at, current_row.ending, current_row.is_estimated = None, "", False
            self._record_resize(current_row, compute_workload_usage(workload), now)

    def close_removed(self, current_workload: Workload | None, get_removal: Callable[[str], Removal]) -> None:
        """End the admissions of every Workload but `current_workload`. `get_removal` takes a Workload's UID."""
        diagnosis = self._diagnosis
        outcome = classify_outcome(diagnosis.outcome)
        for row in self.rows:
            if row.ended_at is not None or (current_workload and current_workload.uid == row.workload_uid):
                continue
            removal = get_removal(row.workload_uid)
            if outcome in ("succeeded", "failed") and diagnosis.finished_at and not current_workload:
                _close_row(row, diagnosis.finished_at, outcome)
            elif current_workload:
                replaced_at = min(removal.at, current_workload.reserved_at or math.inf)
                _close_row(row, replaced_at, Ending.REPLACED, removal.is_estimated)
            elif row.evicted_at:
                _close_row(row, removal.at, Ending.EVICTED, removal.is_estimated)
            else:
                ending = Ending.DELETED if removal.is_observed else Ending.UNKNOWN
                _close_row(row, removal.at, ending, removal.is_estimated)

    def list_changed_rows(self) -> list[Admission]:
        return [row for row in self.rows if _get_mutable_columns(row) != self._stored_values.get(row.id)]

    def has_new_start(self, row: Admission) -> bool:
        return row.started_at is not None and (not row.id or self._stored_values[row.id][0] is None)

    def has_new_end(self, row: Admission) -> bool:
        return row.ended_at is not None and (not row.id or self._stored_values[row.id][2] is None)

    def find_earliest_change(self) -> Timestamp:
        """Return the earliest time whose usage the changed rows affect, or infinity."""
        timestamps = [self._resized_at]
        for row in self.rows:
            if not row.id:
                timestamps.append(row.reserved_at)
                continue
            started_at, _, ended_at, ending, *_ = self._stored_values[row.id]
            if row.started_at != started_at:
                timestamps.append(row.started_at or math.inf)
            if (row.ended_at, row.ending) != (ended_at, ending):
                timestamps += row.ended_at or math.inf, ended_at or math.inf
        return min(timestamps)

    def sum_run_seconds(self, before: Timestamp) -> float:
        """Return how long the job ran in the admissions that were reserved before the time `before`."""
        rows = (row for row in self.rows if row.reserved_at < before)
        return sum(max(0, row.ended_at - row.started_at) for row in rows if row.started_at and row.ended_at)

    def _find_row(self, workload: Workload) -> Admission | None:
        key = workload.uid, workload.reserved_at
        return next((row for row in self.rows if (row.workload_uid, row.reserved_at) == key), None)

    def _add_row(self, workload: Workload, reserved_at: Timestamp) -> Admission:
        assert workload.admission is not None
        diagnosis = self._diagnosis
        previous = next((row for row in reversed(self.rows) if row.reserved_at <= reserved_at), None)
        if previous:
            queued_at = previous.ended_at or workload.created_at
        else:  # admissions that were not observed are no part of the wait
            queued_at = (diagnosis.created_at or reserved_at) + workload.past_execution_seconds
        row = build_row(
            Admission,
            namespace=diagnosis.namespace,
            workload=sanitize_text(workload.name),
            workload_uid=workload.uid,
            local_queue=sanitize_text(workload.queue),
            cluster_queue=sanitize_text(workload.admission.cluster_queue),
            priority=workload.priority or 0,
            priority_class=sanitize_text(workload.priority_class),
            owner=sanitize_text(diagnosis.owner),
            usage=encode_usage(compute_workload_usage(replace(workload, reclaimable=()))),
            pod_sets=encode_pod_sets(workload.pod_sets),
            is_first=previous is None,
            past_run_seconds=workload.past_execution_seconds,
            queued_at=min(queued_at, reserved_at),
            reserved_at=reserved_at,
        )
        self.rows.append(row)
        self.rows.sort(key=attrgetter("reserved_at"))
        return row

    def _read_eviction(self, row: Admission, workload: Workload) -> None:
        evicted = find_condition(workload.conditions, "Evicted")
        if evicted and evicted.status and evicted.transitioned_at >= row.reserved_at:
            row.evicted_at, row.eviction_reason = evicted.transitioned_at, sanitize_text(evicted.reason)
            if preemptor := self._find_job(parse_preemptor_uid(evicted.message)):
                row.preemptor, row.preemptor_tenant = format_culprit(preemptor.ref), preemptor.tenant

    def _close_released(self, row: Admission, workload: Workload, latest_end: Timestamp) -> None:
        """End `row`, which `workload` no longer has. If versions were missed, `latest_end` is only an upper bound."""
        run_seconds = workload.past_execution_seconds - row.past_run_seconds
        reported_end = row.started_at + run_seconds if row.started_at and run_seconds > 0 else math.inf
        if workload.admission is None and reported_end >= latest_end - _TRUNCATION_SECONDS:
            self._read_eviction(row, workload)
            _close_row(row, latest_end, Ending.EVICTED)
        else:
            # Kueue's total includes any admissions that were missed, so the sum of the hours is right.
            end = reported_end if reported_end < math.inf else row.evicted_at or latest_end
            _close_row(row, min(end, latest_end), Ending.EVICTED, is_estimated=True)

    def _record_resize(self, row: Admission, usage: FlavorResourceQuantities, now: Timestamp) -> None:
        """Record that Kueue reclaimed the quota of finished pods. The Workload has no timestamp for that."""
        if row.resizes or usage != decode_usage(row.usage):
            _, *resizes = steps = list_usage_steps(row.reserved_at, row.usage, row.resizes)
            if usage != steps[-1][1]:
                self._resized_at = max(now, steps[-1][0])
                row.resizes = msgspec.json.encode([*resizes, (self._resized_at, usage)]).decode()


def _close_row(row: Admission, ended_at: Timestamp, ending: str, is_estimated: bool = False) -> None:
    row.ended_at = max(ended_at, row.started_at or row.reserved_at)
    row.ending, row.is_estimated = str(ending), is_estimated

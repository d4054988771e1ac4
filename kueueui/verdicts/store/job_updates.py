"""Builds the next version of a job's row, with its new timeline entries and admissions."""

import math
from collections import defaultdict
from collections.abc import Sequence, Set
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from kueueui.cluster.kinds import find_kind
from kueueui.diagnosis.engine import Engine
from kueueui.diagnosis.summary import summarize_diagnosis
from kueueui.records.base import Timestamp
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.jobs import Workload
from kueueui.records.snapshot import DELETED_OUTCOME, NOT_MIRRORED_OUTCOME, UNKNOWN_OUTCOME, Coverage
from kueueui.verdicts.models import Admission, Job, TimelineEntry
from kueueui.verdicts.store import ended_jobs, timeline
from kueueui.verdicts.store.admissions import AdmissionLog, Removal
from kueueui.verdicts.store.serialization import build_job_row, decode_diagnosis, format_culprit
from kueueui.verdicts.store.transitions import TimelineState, TransitionChain

MAX_OBSERVATION_DELAY_SECONDS = 15  # a change that is read later than this cannot be dated by the read


class Observation(NamedTuple):
    """What the mirror knows about a `Changes` value besides the records. See `ChangeSet` for the first fields."""

    workload_versions: Sequence[Workload] = ()
    deleted_uids: Set[str] = frozenset()
    pruned_uids: Set[str] = frozenset()
    previous_read_at: Timestamp | None = None  # when the stored verdicts last matched the cluster
    gap: tuple[Timestamp, Timestamp] | None = None  # an interval whose watch events were lost


class CachedRow(NamedTuple):
    """The columns of a `Job` row that are needed to compute its next version."""

    id: int
    fingerprint: int
    tenant: str
    phase: str
    changed_at: Timestamp
    state: str
    cause: str
    culprit: str


class JobUpdate(NamedTuple):
    row: Job
    entries: list[TimelineEntry]
    admissions: Sequence[Admission]  # the new and changed ones
    earliest_change: Timestamp  # usage totals that end after this time are out of date


class JobUpdateBuilder:
    """Builds the updates for one `Changes` value, which `engine` has applied.

    With `is_initial`, the engine has just loaded every record, so a stored job that it lacks disappeared unobserved.
    """

    def __init__(self, engine: Engine, observation: Observation, is_initial: bool) -> None:
        self._engine = engine
        self._observation = observation
        self._is_initial = is_initial
        self._stored_diagnoses: dict[int, JobDiagnosis] = {}  # by row id
        self._stored_admissions: dict[int, list[Admission]] = {}
        self.versions_by_key: dict[str, list[Workload]] = defaultdict(list)
        for workload in observation.workload_versions:
            uids = (workload.uid, *(owner.uid for owner in workload.owners))
            if key := next(filter(None, map(engine.find_key, uids)), None):
                self.versions_by_key[key].append(workload)

    def needs_history(self, key: str, cached: CachedRow) -> bool:
        """Return whether the update of a stored job depends on more than `cached`. Most pending jobs' do not."""
        diagnosis = self._engine.diagnoses.get(key)
        if diagnosis is None or diagnosis.outcome or "reserved" in (diagnosis.phase, cached.phase):
            return True
        return key in self.versions_by_key or diagnosis.reserved_at is not None or self._has_lost_job_record(key)

    def load_history(self, row_ids: Sequence[int]) -> None:
        """Load the stored diagnoses and admissions of the jobs for which `needs_history` is true."""
        rows = Job.objects.filter(id__in=row_ids).only("diagnosis")
        self._stored_diagnoses = {row.id: decode_diagnosis(row) for row in rows}
        self._stored_admissions = defaultdict(list)
        for admission in Admission.objects.filter(job_id__in=row_ids):
            self._stored_admissions[admission.job_id].append(admission)

    def build_update(self, key: str, body: bytes, cached: CachedRow | None) -> JobUpdate:
        """Build the update for the engine's diagnosis with `key`, whose JSON is `body`."""
        engine = self._engine
        diagnosis = engine.diagnoses[key]
        previous = self._stored_diagnoses.get(cached.id) if cached else None
        log = None
        if previous or diagnosis.reserved_at or diagnosis.outcome or key in self.versions_by_key:
            diagnosis, log = self._merge_history(diagnosis, previous, cached)
        summary = summarize_diagnosis(diagnosis)
        is_merged = diagnosis is not engine.diagnoses[key]
        row = build_job_row(diagnosis, msgspec.json.encode(diagnosis) if is_merged else body, summary, engine.now)

        chain = TransitionChain(diagnosis, cached and _get_timeline_state(cached), engine.now)
        chain.add_verdict(summary, row.culprit, log, previous)
        row.changed_at = chain.changed_at
        admissions = log.list_changed_rows() if log else []
        evictions = timeline.build_eviction_entries(diagnosis, admissions, self.versions_by_key.get(key, ()))
        if evictions and not evictions[-1].preemptor and (preemptor := self._find_job(diagnosis.preemptor_uid)):
            evictions[-1].preemptor, evictions[-1].preemptor_tenant = format_culprit(preemptor.ref), preemptor.tenant
        earliest_change = min(chain.earliest_change, log.find_earliest_change() if log else math.inf)
        return JobUpdate(row, evictions + chain.entries, admissions, earliest_change)

    def build_deletion(self, cached: CachedRow) -> JobUpdate:
        """Build the final update for a job that the engine no longer has."""
        diagnosis = self._stored_diagnoses[cached.id]
        removal = self._get_removal(diagnosis, diagnosis.uid, diagnosis.workload_uid)
        if not _is_mirrored(diagnosis, self._engine.store.coverage):
            removal, outcome = removal._replace(is_observed=False), NOT_MIRRORED_OUTCOME
        else:
            outcome = DELETED_OUTCOME if removal.is_observed or diagnosis.deleted_at else UNKNOWN_OUTCOME
        log = AdmissionLog(diagnosis, self._stored_admissions[cached.id], self._find_job)
        log.close_removed(None, lambda _: removal._replace(is_observed=outcome == DELETED_OUTCOME))
        diagnosis = ended_jobs.build_ended_diagnosis(diagnosis, diagnosis.outcome or outcome)
        diagnosis = ended_jobs.restore_queue_fields(diagnosis, None, log.rows)

        chain = TransitionChain(diagnosis, _get_timeline_state(cached), self._engine.now)
        chain.add_deletion(removal.at, outcome, removal.is_estimated)
        changed_at = cached.changed_at if cached.state == "finished" else chain.changed_at
        row = build_job_row(diagnosis, msgspec.json.encode(diagnosis), summarize_diagnosis(diagnosis), changed_at)
        row.id, row.tenant, row.deleted_at = cached.id, cached.tenant, chain.changed_at
        earliest_change = min(chain.earliest_change, log.find_earliest_change())
        return JobUpdate(row, chain.entries, log.list_changed_rows(), earliest_change)

    def _merge_history(
        self, diagnosis: JobDiagnosis, previous: JobDiagnosis | None, cached: CachedRow | None
    ) -> tuple[JobDiagnosis, AdmissionLog]:
        """Update the job's admissions, and complete `diagnosis` from them and from the `previous` one."""
        target = self._engine.get_target(diagnosis.key)
        workload = target.workload if target else None
        if previous and target and target.owner:
            diagnosis = ended_jobs.restore_job_fields(diagnosis, previous)
        log = AdmissionLog(diagnosis, self._stored_admissions.get(cached.id, ()) if cached else (), self._find_job)
        for version in self.versions_by_key.get(diagnosis.key, ()):
            log.apply_version(version)
        log.close_removed(workload, partial(self._get_removal, previous))
        if workload:
            log.apply_current_version(workload, self._engine.now)
        is_removed = not self._observation.deleted_uids.isdisjoint((diagnosis.uid, diagnosis.workload_uid))
        if (
            is_removed
            and diagnosis.started_at
            and not diagnosis.evicting
            and log.rows
            and log.has_new_start(log.rows[-1])
        ):
            diagnosis = replace(diagnosis, causes=())  # it started and was deleted unobserved, so its pods are gone
        if diagnosis.outcome:
            diagnosis = ended_jobs.restore_queue_fields(diagnosis, previous, log.rows)
            diagnosis = ended_jobs.resolve_queue_fields(diagnosis, self._engine)
        if (run_seconds := log.sum_run_seconds(before=diagnosis.reserved_at or 0)) > diagnosis.past_run_seconds:
            diagnosis = replace(diagnosis, past_run_seconds=run_seconds)
        return diagnosis, log

    def _has_lost_job_record(self, key: str) -> bool:
        target = self._engine.get_target(key)
        owner = target.owner if target else None
        return owner is not None and owner.is_job and owner.kind not in self._engine.store.coverage.unread

    def _find_job(self, uid: str) -> JobDiagnosis | None:
        key = self._engine.find_key(uid)
        return self._engine.diagnoses[key] if key else None

    def _get_removal(self, stored: JobDiagnosis | None, *uids: str) -> Removal:
        """Date the removal of the objects with `uids`, which belonged to the job whose last diagnosis is `stored`."""
        now, observation = self._engine.now, self._observation
        previous_read_at = min(observation.previous_read_at or now, now)
        is_observed = not self._is_initial and observation.pruned_uids.isdisjoint(uids)
        deleted_at = stored and (stored.deleted_at or (stored.outcome == DELETED_OUTCOME and stored.finished_at))
        if deleted_at:  # a finalizer can keep the object for long after its deletionTimestamp
            return Removal(max(deleted_at, previous_read_at // 1), is_observed, is_estimated=False)
        is_late = now - previous_read_at > MAX_OBSERVATION_DELAY_SECONDS
        return Removal(previous_read_at if is_late else now, is_observed, is_estimated=is_late)


def _get_timeline_state(cached: CachedRow) -> TimelineState:
    return TimelineState(cached.changed_at, cached.state, cached.cause, cached.culprit)


def _is_mirrored(diagnosis: JobDiagnosis, coverage: Coverage) -> bool:
    """Return whether the mirror would have the job or its Workload, if either still existed."""
    if coverage.namespaces is not None and diagnosis.namespace not in coverage.namespaces:
        return False
    if diagnosis.workload and "Workload" not in coverage.unread:
        return True
    return diagnosis.kind not in coverage.unread and find_kind(diagnosis.api_version, diagnosis.kind) is not None

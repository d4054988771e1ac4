"""Compares the states before and after a WhatIf, naming only what one user may see."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter

from msgspec.structs import replace

from kueueui.diagnosis.render.verdict import VerdictRenderer
from kueueui.diagnosis.summary import summarize_diagnosis
from kueueui.records.base import FlavorResource
from kueueui.records.check_result import Change, EvictedJob, QuotaBounds, QuotaChange, TimingDependentJob
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.queue_state import QueueState
from kueueui.simulation.check.what_if import WhatIf

_NO_QUOTA = QuotaBounds(0, 0, 0)
_get_name_order = attrgetter("namespace", "name", "kind")


class ChangeReport:
    """The job lists include hidden jobs, so that they can be counted. The `build_*` and `list_*` methods omit them."""

    def __init__(self, what_if: WhatIf, is_visible: Callable[[str], bool]) -> None:
        self._what_if, self._engine, self._is_visible = what_if, what_if.engine, is_visible
        # Each has the diagnoses from before the change. The last three are ordered by namespace, name and kind.
        self.changed: list[JobDiagnosis] = []  # their state or cause codes differ
        self.newly_blocked: list[JobDiagnosis] = []
        self.started: list[JobDiagnosis] = []
        self.stopped: list[JobDiagnosis] = []
        self.restarted: list[JobDiagnosis] = []
        diagnoses, preemptor_keys = self._engine.diagnoses, what_if.scheduler_run.preemptor_keys
        candidates = (
            job
            for key, job in what_if.diagnoses_before.items()
            if diagnoses.get(key) is not job and job.phase != "finished"
        )
        for before in candidates:
            after = what_if.get_diagnosis_after(before.key)
            old, new = _get_state_and_codes(before), _get_state_and_codes(after) if after else None
            if old != new:
                self.changed.append(before)
            had_quota, has_quota = before.phase == "reserved", after is not None and after.phase == "reserved"
            if has_quota and not had_quota:
                self.started.append(before)
            elif (
                had_quota
                and not (before.evicting or before.outcome)
                and (not has_quota or before.key in preemptor_keys)
            ):
                (self.restarted if has_quota else self.stopped).append(before)
            if new and new[0] == "blocked" != old[0]:
                self.newly_blocked.append(before)
        for jobs in (self.started, self.stopped, self.restarted):
            jobs.sort(key=_get_name_order)

    def filter_visible(self, jobs: Iterable[JobDiagnosis]) -> list[JobDiagnosis]:
        return [job for job in jobs if self._is_visible(job.namespace)]

    def list_most_severe_changes(self, max_count: int) -> list[JobDiagnosis]:
        """List the visible changed jobs so that truncation hides the least: stopped, newly blocked, started, others."""
        severities = {
            job.key: severity
            for severity, jobs in ((3, self.started), (2, self.newly_blocked), (1, self.stopped))
            for job in jobs
        }
        jobs = self.filter_visible(self.changed)
        return heapq.nsmallest(max_count, jobs, key=lambda job: (severities.get(job.key, 4), _get_name_order(job)))

    def build_changes(self, keys: Sequence[str]) -> list[Change]:
        what_if = self._what_if
        what_if.sandbox.finalize_diagnoses(keys)
        renderer_before = VerdictRenderer(what_if.state_before, self._is_visible)
        renderer_after = VerdictRenderer(self._engine.shared_state, self._is_visible)
        positions_after, changes = self._engine.get_positions(), []
        for key in keys:
            old = renderer_before.render_verdict(what_if.diagnoses_before[key], what_if.positions_before.get(key))
            new = None
            if after := what_if.get_diagnosis_after(key):
                # A Workload that the sandbox created has no real name.
                new = replace(renderer_after.render_verdict(after, positions_after.get(key)), workload=old.workload)
            changes.append(Change(old, new))
        return changes

    def list_evicted_jobs(self, jobs: Sequence[JobDiagnosis]) -> tuple[EvictedJob, ...]:
        return tuple(
            EvictedJob(
                job.kind,
                job.namespace,
                job.name,
                reason="preempted" if job.key in self._what_if.scheduler_run.preemptor_keys else "queue-stopped",
                requests={resource: value / 1000 for resource, value in job.requests},
                run_seconds=max(0, self._engine.now - job.started_at) if job.started_at else 0,
            )
            for job in self.filter_visible(jobs)
        )

    def list_timing_dependent_jobs(self) -> tuple[TimingDependentJob, ...]:
        outcomes = self._what_if.timing_outcomes or {}
        jobs = self.filter_visible(map(self._engine.diagnoses.__getitem__, outcomes))
        return tuple(
            TimingDependentJob(job.kind, job.namespace, job.name, outcomes[job.key][0], outcomes[job.key][1:])
            for job in sorted(jobs, key=_get_name_order)
        )

    def iter_quota_changes(self, can_open_queue: Callable[[str], bool]) -> Iterator[QuotaChange]:
        before, after = self._what_if.state_before.queues, self._engine.shared_state.queues
        for name in sorted(filter(can_open_queue, before.keys() | after.keys())):
            if before.get(name) is not after.get(name):
                old, new = _compute_quota_bounds(before.get(name)), _compute_quota_bounds(after.get(name))
                for key in sorted(old.keys() | new.keys()):
                    if old.get(key, _NO_QUOTA) != new.get(key, _NO_QUOTA):
                        yield QuotaChange(name, *key, old.get(key, _NO_QUOTA), new.get(key, _NO_QUOTA))


def _get_state_and_codes(job: JobDiagnosis) -> tuple[str, tuple[str, ...]]:
    """Leave out the wait reasons of a job with a blocking cause, since other jobs change them to no effect."""
    if job.causes and job.causes[0].blocks:
        return "blocked", tuple([cause.code for cause in job.causes])
    summary = summarize_diagnosis(job)
    return summary.state, summary.codes


def _compute_quota_bounds(state: QueueState | None) -> dict[FlavorResource, QuotaBounds]:
    if state is None:
        return {}
    can_always_reclaim = not state.queue.cohort or state.queue.preemption.reclaim_within_cohort == "Any"
    bounds = {}
    for quota in state.quotas:
        unlent = 0 if quota.lending_limit is None else max(0, quota.nominal - quota.lending_limit)
        guarantee = quota.nominal if can_always_reclaim else unlent
        bounds[quota.flavor_resource] = QuotaBounds(quota.nominal / 1000, guarantee / 1000, quota.maximum / 1000)
    return bounds

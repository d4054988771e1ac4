"""Finds the pending jobs that edited queues affect, and groups those that they affect in the same way."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cached_property

from msgspec.structs import replace

from kueueui.diagnosis.feasibility import get_check_controllers
from kueueui.diagnosis.rules.queue_resolution import resolve_queue
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.records.base import find_condition
from kueueui.records.job_diagnosis import JobDiagnosis, ResourceGroupRequest, WorkloadRequest
from kueueui.records.multikueue import MULTIKUEUE_CONTROLLER
from kueueui.records.queue_state import QueueState
from kueueui.scheduler.pod_requests import sum_resources
from kueueui.scheduler.quota_bounds import may_fit
from kueueui.simulation.check.change_dependencies import ChangeDependencies


class _QueueEdit:
    def __init__(self, store: ObjectStore, before: QueueState, after: QueueState, has_edited_reference: bool) -> None:
        old, new = before.queue, after.queue
        has_same_flavors = not has_edited_reference and _get_layout(before) == _get_layout(after)
        self.changes_only_quota = (
            has_same_flavors and before.faults == after.faults and old.namespace_selector == new.namespace_selector
        )
        self.maxima = {quota.flavor_resource: quota.maximum for quota in after.quotas}
        old_maxima = {quota.flavor_resource: quota.maximum for quota in before.quotas}
        self.keeps_requests = has_same_flavors and self.maxima == old_maxima
        # A new fault changes every pending job and keeps it from being scheduled, whatever it requests.
        self.blocks_jobs = bool(after.faults) and after.faults[0].blocks and not before.faults
        self.is_reduced = any(self.maxima.get(key, 0) < maximum for key, maximum in old_maxima.items())
        # Whether MultiKueue can dispatch a job depends on fields that its diagnosis lacks.
        self.may_change_dispatch = (has_edited_reference or old.checks != new.checks) and any(
            MULTIKUEUE_CONTROLLER in get_check_controllers(store, queue) for queue in (old, new)
        )

    @cached_property
    def maxima_by_flavor(self) -> list[dict[str, int]]:
        by_flavor: dict[str, dict[str, int]] = {}
        for (flavor, resource), maximum in self.maxima.items():
            by_flavor.setdefault(flavor, {})[resource] = maximum
        return list(by_flavor.values())

    def may_change_feasibility(self, job: JobDiagnosis) -> bool:
        """Return false only if the job certainly fits the new maxima and the old ones, or certainly exceeds both."""
        request, maxima = job.workload_request, self.maxima
        if request is None:
            return True
        # With several groups, more quota can change the flavor of an earlier group.
        if request.feasible and not self.is_reduced and len(request.groups) == 1:
            return False
        has_placement = request.has_placement
        if not request.feasible:
            was_too_large = any(cause.code == "exceeds-max-quota" for cause in job.causes)
            return has_placement or not was_too_large or bool(request.ruled_out) or may_fit(request, maxima)
        if len(request.groups) == 1 and not has_placement:
            return not may_fit(request, maxima)
        totals = dict(sum_resources(group.requests for group in request.groups))
        quantifier = all if has_placement else any  # only some of the flavors may have nodes for it
        return not all(
            quantifier(
                all(totals[name] <= maxima.get((flavor, name), 0) for name, _ in group.requests)
                for flavor in group.flavors
            )
            for group in request.groups
        )


class QueueEdits:
    def __init__(
        self,
        store: ObjectStore,
        before: Mapping[str, QueueState],
        after: Mapping[str, QueueState],
        dependencies: ChangeDependencies,
    ) -> None:
        self._store, self._local_queues = store, dependencies.edited_local_queues
        self._added_or_deleted_names = before.keys() ^ after.keys()
        self._edits = {
            name: _QueueEdit(store, before[name], after[name], name in dependencies.referring_queue_names)
            for name in before.keys() & after.keys()
        }
        self._changed_edits = {
            name: edit for name, edit in self._edits.items() if not (edit.changes_only_quota and edit.keeps_requests)
        }

    def iter_outdated_jobs(self, jobs: Iterable[JobDiagnosis]) -> Iterator[JobDiagnosis]:
        """Yield the pending ones of `jobs` whose diagnosis the edits can alter."""
        for job in jobs if self._changed_edits or self._added_or_deleted_names or self._local_queues else ():
            if job.phase not in ("unqueued", "queued"):
                continue
            edit = self._changed_edits.get(job.cluster_queue)
            if (
                (edit and (not edit.changes_only_quota or edit.may_change_feasibility(job)))
                or job.cluster_queue in self._added_or_deleted_names
                or (self._local_queues and (job.namespace, job.local_queue) in self._local_queues)
            ):
                yield job

    def get_group(self, job: JobDiagnosis) -> Hashable | None:
        """Return all that decides the cause codes and eligible flavors of `job` after the edits, if that is known."""
        edit, request = self._edits.get(job.cluster_queue), job.workload_request
        resolution = resolve_queue(self._store, job.namespace, job.local_queue)
        if not (edit and request and resolution) or edit.may_change_dispatch or _depends_on_workload_status(job):
            return None
        shape = () if edit.keeps_requests else _get_shape(job, request, edit)
        if shape is None and not edit.blocks_jobs:
            return None
        queue_codes = tuple([cause.code for cause in resolution.causes])
        own_codes = tuple([cause.code for cause in job.causes])
        reported = find_condition(job.conditions, "QuotaReserved") if own_codes else None
        rejection = reported.message if reported and reported.reason != "Pending" else ""
        stage = job.phase, bool(job.workload), job.inadmissible
        return job.cluster_queue, job.kind, stage, queue_codes, own_codes, rejection, shape

    def extrapolate_diagnosis(self, job: JobDiagnosis, sample: JobDiagnosis) -> JobDiagnosis | None:
        request, sample_request = job.workload_request, sample.workload_request
        # Without a blocking cause, a job may get one that depends on its age.
        is_decided = sample.causes[0].blocks if sample.causes else sample.phase == "queued"
        if not (request and sample_request and is_decided):
            return None
        if not (edit := self._edits[job.cluster_queue]).keeps_requests:
            request = _copy_flavors(request, sample_request) or (request if edit.blocks_jobs else None)
        if not request:
            return None
        return replace(
            job, phase=sample.phase, causes=sample.causes, inadmissible=sample.inadmissible, workload_request=request
        )


def _get_layout(state: QueueState) -> tuple[object, ...]:
    groups = state.queue.groups
    return state.queue.checks, [(group.resources, [quotas.flavor for quotas in group.flavors]) for group in groups]


def _depends_on_workload_status(job: JobDiagnosis) -> bool:
    """Return whether the job was drained or is in a backoff, or has a cause that others suppress or that expires."""
    if job.inadmissible and (requeued := find_condition(job.conditions, "Requeued")) and not requeued.status:
        return True
    return bool(job.retry_at or job.stall or (job.causes and not job.causes[-1].blocks))


def _get_shape(job: JobDiagnosis, request: WorkloadRequest, edit: _QueueEdit) -> Hashable | None:
    """Return what decides the job's eligible flavors, and for each flavor the resources of which it needs too much."""
    groups = request.groups
    if not job.constraints_digest or request.min_groups or request.has_placement:
        return None
    totals = groups[0].requests if len(groups) == 1 else sum_resources(group.requests for group in groups)
    excess = tuple(
        [
            (index, name)
            for index, maxima in enumerate(edit.maxima_by_flavor)
            for name, amount in totals
            if amount > maxima.get(name, amount)
        ]
    )
    if excess and len({group.pod_set for group in groups}) > 1:  # its pod sets may fit in different flavors
        return None
    names = tuple([(group.pod_set, name, bool(amount)) for group in groups for name, amount in group.requests])
    return job.constraints_digest, names, len(job.requests), excess


def _copy_flavors(request: WorkloadRequest, sample: WorkloadRequest) -> WorkloadRequest | None:
    """Return `sample` with the amounts of `request`, or None if it has other resources or needs nodes."""
    if len(request.groups) != len(sample.groups):
        return None
    groups = []
    for own, other in zip(request.groups, sample.groups, strict=True):
        if other.placement or [name for name, _ in own.requests] != [name for name, _ in other.requests]:
            return None
        groups.append(ResourceGroupRequest(own.pod_set, own.requests, other.flavors))
    return replace(sample, groups=tuple(groups))

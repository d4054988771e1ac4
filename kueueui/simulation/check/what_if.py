"""Applies changed objects to a Sandbox, and emulates Kueue's response until it reaches a steady state."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter

from msgspec.structs import replace

from kueueui.diagnosis.rules.priority import WORKLOAD_PRIORITY_CLASS_KIND
from kueueui.diagnosis.state.owner_graph import CLUSTER_CONFIG_KINDS
from kueueui.records.base import Record, find_condition
from kueueui.records.check_result import JobOutcome
from kueueui.records.cluster_config import PriorityClass
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.jobs import Workload
from kueueui.records.queue_state import QueueState
from kueueui.records.queues import ClusterQueue, LocalQueue
from kueueui.scheduler.releases import Feature
from kueueui.simulation.check.change_dependencies import ChangeDependencies
from kueueui.simulation.check.extrapolation import Extrapolation, build_priority_extrapolation
from kueueui.simulation.check.queue_edits import QueueEdits
from kueueui.simulation.check.sandbox import Sandbox, can_create_workload
from kueueui.simulation.check.scheduler_run import SchedulerRun
from kueueui.simulation.check.timing import compare_event_orders

_STOPPED_CODES_BY_REASON = {"ClusterQueueStopped": "cluster-queue-stopped", "LocalQueueStopped": "local-queue-stopped"}


class WhatIf:
    """One simulated change. `engine` has the state after it, and the `*_before` attributes have the state before."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.engine = engine = sandbox.engine
        state = engine.shared_state
        self.diagnoses_before = dict(engine.diagnoses)
        self.positions_before = engine.get_positions()
        self.state_before = replace(state, queues=dict(state.queues), cohort_trees=dict(state.cohort_trees))
        self.scheduler_run = SchedulerRun(sandbox)
        self.timing_outcomes: dict[str, tuple[JobOutcome, ...]] | None = {}  # see `compare_event_orders`
        self.sandbox, self._store = sandbox, sandbox.store

    def apply_changes(
        self, changed: Sequence[Record], deleted: Sequence[Record] = (), reconciled_keys: Collection[str] = ()
    ) -> None:
        """`reconciled_keys` are the jobs that Kueue reconciles even if none of their causes changes."""
        with self.engine.defer_wait_reasons():
            self._run_controllers(changed, deleted, reconciled_keys)

    def _run_controllers(
        self, changed: Sequence[Record], deleted: Sequence[Record], reconciled_keys: Collection[str]
    ) -> None:
        sandbox, engine = self.sandbox, self.engine
        config = [item for kind in CLUSTER_CONFIG_KINDS for item in self._store.list_in_all_namespaces(Record, kind)]
        dependencies = ChangeDependencies(config, [*changed, *(replace(item, terminating=True) for item in deleted)])
        sandbox.apply_records(*changed, removed=[record.uid for record in deleted])
        self._update_diagnoses(dependencies)
        classes = (item for item in changed if isinstance(item, PriorityClass))
        self._propagate_priorities(
            {item.name: item.value for item in classes if item.kind == WORKLOAD_PRIORITY_CLASS_KIND}
        )
        sandbox.apply_records(*self._iter_resumed_workloads())
        holders = (job for queue in engine.pending_queues.values() for job in queue.holders.values())
        deleted_queues = {(item.namespace, item.name) for item in deleted if isinstance(item, LocalQueue)}
        drained_holders = [job for job in holders if self._is_drained(job, deleted_queues)]
        sandbox.evict_jobs(drained_holders)
        sandbox.sync_admission_checks(list(self._iter_jobs_with_edited_checks()))

        changed_jobs = [
            job
            for key, job in engine.diagnoses.items()
            if key in reconciled_keys or (job is not self.diagnoses_before.get(key) and self._has_changed(job))
        ]
        sandbox.create_workloads(sorted(filter(can_create_workload, changed_jobs), key=attrgetter("created_at", "key")))
        # A job that leaves a queue can make another its head.
        changed_jobs += [before for job in changed_jobs if (before := self.diagnoses_before.get(job.key))]
        holder_queues = {job.cluster_queue for job in changed_jobs if job.phase == "reserved"}
        resumed_names = {name for name, state in self.state_before.queues.items() if state.faults}
        queue_names = {*dependencies.queue_names, *holder_queues, *self._iter_changed_queues()}

        def run_scheduler(run: SchedulerRun) -> None:
            run.requeue_trees(queue_names, resumed_names, drained_holders)
            run.attempt_jobs(changed_jobs)

        run_scheduler(self.scheduler_run)
        self.timing_outcomes = compare_event_orders(sandbox, self.scheduler_run, run_scheduler)
        self.scheduler_run.commit()

    def get_diagnosis_after(self, key: str) -> JobDiagnosis | None:
        """A job whose pods keep running keeps its causes, since a sandbox may lack the records of those pods."""
        before, after = self.diagnoses_before[key], self.engine.diagnoses.get(key)
        keeps_pods = before.phase == "reserved" and before.started_at and not (before.evicting or before.has_no_pods)
        if after and keeps_pods and after.started_at == before.started_at and not after.evicting:
            return replace(after, causes=before.causes, notes=before.notes)
        return after

    def _update_diagnoses(self, dependencies: ChangeDependencies) -> None:
        """Diagnose the jobs that the change can affect again."""
        jobs, queues_after = self.engine.diagnoses.values(), self.engine.shared_state.queues
        edits = QueueEdits(self._store, self.state_before.queues, queues_after, dependencies)
        affected_jobs = {job.key: job for job in dependencies.list_affected_jobs(jobs)}
        outdated_jobs = [job for job in edits.iter_outdated_jobs(jobs) if job.key not in affected_jobs]
        self.sandbox.load_jobs(affected_jobs.values())
        self.sandbox.update_diagnoses(outdated_jobs, Extrapolation(edits.get_group, edits.extrapolate_diagnosis))

    def _has_changed(self, job: JobDiagnosis) -> bool:
        """Ignore the wait reasons, which other jobs change."""
        before = self.diagnoses_before.get(job.key)
        return before is None or job != replace(before, wait_reasons=job.wait_reasons)

    def _iter_changed_queues(self) -> Iterator[str]:
        """Yield the ClusterQueues whose spec, usage or cohort tree differs from `state_before`."""
        before, after = self.state_before, self.engine.shared_state
        changed_trees = {name for name, tree in after.cohort_trees.items() if tree != before.cohort_trees.get(name)}
        for name, state in after.queues.items():
            previous = before.queues.get(name)
            if (
                state.cohort_tree in changed_trees
                or not previous
                or _get_quota_fields(state) != _get_quota_fields(previous)
            ):
                yield name

    def _propagate_priorities(self, values: Mapping[str, int]) -> None:
        """Give Workloads the new `values` of WorkloadPriorityClasses, by name, as Kueue does from 0.15.3."""
        if not values or Feature.PRIORITY_CLASS_VALUE_PROPAGATION not in self._store.features:
            return
        jobs = [
            job
            for job in self.engine.diagnoses.values()
            if job.workload
            and job.priority_class_kind == WORKLOAD_PRIORITY_CLASS_KIND
            and values.get(job.priority_class, job.priority) != job.priority
        ]
        for job in jobs:
            self.sandbox.add_workload_update(job.key, partial(replace, priority=values[job.priority_class]))
        self.sandbox.update_diagnoses(jobs, build_priority_extrapolation())

    def _iter_resumed_workloads(self) -> Iterator[Workload]:
        """Clear Requeued=False from each drained Workload whose queue is no longer stopped, as Kueue does."""
        for job in self.engine.diagnoses.values():
            requeued = find_condition(job.conditions, "Requeued") if job.inadmissible else None
            if not (requeued and (stopped_code := _STOPPED_CODES_BY_REASON.get(requeued.reason))):
                continue
            if all(cause.code != stopped_code for cause in job.causes) and (workload := self.sandbox.get_workload(job)):
                conditions = tuple(condition for condition in workload.conditions if condition.type != "Requeued")
                yield replace(workload, conditions=conditions)

    def _iter_jobs_with_edited_checks(self) -> Iterator[JobDiagnosis]:
        """Yield the jobs that await admission in a ClusterQueue whose checks have changed, except MultiKueue's."""
        for name, state in self.engine.shared_state.queues.items():
            if (previous := self.state_before.queues.get(name)) and previous.queue.checks != state.queue.checks:
                holders = self.engine.pending_queues[name].holders.values()
                yield from (
                    job for job in holders if not (job.started_at or job.evicting or job.outcome or job.is_dispatched)
                )

    def _is_drained(self, holder: JobDiagnosis, deleted_local_queues: Collection[tuple[str, str]]) -> bool:
        """HoldAndDrain evicts every job. A queue on Hold or being deleted cancels reservations that await admission."""
        if holder.evicting or holder.outcome:
            return False
        if not holder.started_at and (holder.namespace, holder.local_queue) in deleted_local_queues:
            return True
        local_queue = self._store.get_object(LocalQueue, holder.local_queue, holder.namespace)
        for queue in (local_queue, self._store.get_object(ClusterQueue, holder.cluster_queue)):
            if queue is None:
                continue
            is_stopped = queue.stop_policy != "None" or queue.terminating
            if queue.stop_policy == "HoldAndDrain" or (is_stopped and not holder.started_at):
                return True
        return False


def _get_quota_fields(state: QueueState) -> tuple[object, ...]:
    """Return the fields of `state` that do not depend on its pending jobs."""
    return state.queue, state.cohort_tree, state.quotas, state.faults, state.local_queue_usages

"""Finds the pending jobs that Kueue should have admitted by now.

Only the queue scan knows that a job fits, so this runs after it, and the engine then diagnoses those jobs again.
A timeout runs from the last change that could matter. Deletions and edits leave no time in the records, so an engine
that observes changes uses the time at which the job began to fit. Any other uses the times that the records have.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from kueueui.diagnosis.queues.job_table import JobTable
from kueueui.diagnosis.rules.queue_resolution import list_flavor_names
from kueueui.diagnosis.rules.timeouts import EVICTION_TIMEOUT_SECONDS
from kueueui.diagnosis.rules.transient_waits import KUEUE_RESPONSE_SECONDS, KUEUE_SILENCE_TIMEOUT_SECONDS
from kueueui.diagnosis.state.indexer import Indexer
from kueueui.records.base import Record, Timestamp, find_condition
from kueueui.records.job_diagnosis import JobDiagnosis, Stall, WaitReasons
from kueueui.records.jobs import Workload
from kueueui.records.pods import Node
from kueueui.records.queues import LocalQueue, ResourceFlavor
from kueueui.scheduler.queue_order import get_queue_order

_NO_WAIT_REASONS = WaitReasons()


class StallDetector:
    def __init__(self, indexer: Indexer, jobs: JobTable) -> None:
        self.stalls: dict[str, Stall] = {}  # by job key
        self.next_deadline: Timestamp | None = None
        self._indexer, self._jobs, self._store = indexer, jobs, indexer.store
        self._observes_changes = False
        self._fitting_since: dict[str, Timestamp] = {}  # by the key of each queued job that nothing holds back
        self._victims: dict[str, JobDiagnosis] = {}  # by key: preempted, and still holding quota

    def observe_changes(self) -> None:
        """From now on, count a job's timeout from the batch in which it begins to fit."""
        if not self._observes_changes:
            self._fitting_since = self._infer_change_times(self._fitting_since)
            self._observes_changes = True

    def update_stalls(self, changed_keys: Iterable[str]) -> set[str]:
        """Recompute `stalls` after the diagnoses with `changed_keys` changed. Return the keys whose entry changed."""
        diagnoses, now = self._jobs.diagnoses, self._store.dependencies.now
        for key in changed_keys:
            job = diagnoses.get(key)
            if job and job.preemptor_uid and job.phase == "reserved":
                self._victims[key] = job
            elif self._victims:
                self._victims.pop(key, None)
            if not (job and job.wait_reasons == _NO_WAIT_REASONS and _has_no_cause(job)):
                self._fitting_since.pop(key, None)
            elif self._observes_changes:
                self._fitting_since.setdefault(key, max(now, job.queued_at or 0))
            else:
                self._fitting_since[key] = _get_own_change_time(job)

        deadlines = self._get_admission_deadlines() | self._get_preemption_deadlines()
        self.next_deadline = min((deadline for deadline, _ in deadlines.values() if deadline > now), default=None)
        previous, self.stalls = self.stalls, {key: stall for key, (at, stall) in deadlines.items() if at <= now}
        return {key for key, _ in previous.items() ^ self.stalls.items()}

    def _get_admission_deadlines(self) -> dict[str, tuple[Timestamp, Stall]]:
        diagnoses, now = self._jobs.diagnoses, self._store.dependencies.now
        lacks_nodes = bool(self._store.get_coverage_gap("Node"))
        deadlines: dict[str, tuple[Timestamp, Stall]] = {}
        overdue: dict[str, Timestamp] = {}
        for key, since in self._fitting_since.items():
            if lacks_nodes and since < now and _needs_nodes(diagnoses[key]):
                deadlines[key] = since, "unread-nodes"
            elif since + KUEUE_RESPONSE_SECONDS > now:
                deadlines[key] = since + KUEUE_RESPONSE_SECONDS, "silent"
            else:
                overdue[key] = since
        if not self._observes_changes:
            overdue = self._infer_change_times(overdue)
        keys_by_queue = defaultdict(list)
        for key in overdue:
            keys_by_queue[diagnoses[key].cluster_queue].append(key)
        for queue, keys in keys_by_queue.items():
            # While Kueue is admitting the jobs ahead, it is working through a backlog.
            first_order = min(get_queue_order(diagnoses[key]) for key in keys)
            holders = self._jobs.pending_queues[queue].holders.values()
            recent = (job for job in holders if (job.reserved_at or 0) + KUEUE_SILENCE_TIMEOUT_SECONDS > now)
            progress_at = max((job.reserved_at or 0 for job in recent if get_queue_order(job) < first_order), default=0)
            for key in keys:
                since = max(overdue[key], progress_at)
                if _is_refused(diagnoses[key]):
                    deadlines[key] = since + KUEUE_RESPONSE_SECONDS, "refused"
                else:
                    deadlines[key] = since + KUEUE_SILENCE_TIMEOUT_SECONDS, "silent"
        return deadlines

    def _get_preemption_deadlines(self) -> dict[str, tuple[Timestamp, Stall]]:
        deadlines: dict[str, tuple[Timestamp, Stall]] = {}
        for victim in sorted(self._victims.values(), key=lambda victim: victim.preempted_at or 0):
            job = self._jobs.diagnoses.get(self._jobs.find_key(victim.preemptor_uid) or "")
            if job and job.wait_reasons.preempting and _has_no_cause(job):
                deadlines.setdefault(job.key, ((victim.preempted_at or 0) + EVICTION_TIMEOUT_SECONDS, "preempting"))
        return deadlines

    def _infer_change_times(self, own_times: Mapping[str, Timestamp]) -> dict[str, Timestamp]:
        """Raise each job's time to that of the latest release of quota or new configuration in its cohort tree."""
        if not own_times:
            return {}
        store, diagnoses, tree_names = self._store, self._jobs.diagnoses, self._indexer.tree_names
        tree_times: dict[str | None, Timestamp] = defaultdict(lambda: store.config.created_at)
        for job in diagnoses.values():
            if job.finished_at or job.evictions:
                tree_name = tree_names.get(job.cluster_queue)
                released_at = job.finished_at or (_get_own_change_time(job) if job.phase != "reserved" else 0)
                tree_times[tree_name] = max(tree_times[tree_name], released_at)
        for tree_name in {tree_names.get(diagnoses[key].cluster_queue, "") for key in own_times} - {""}:
            queues = self._indexer.trees[tree_name].specs.values()
            flavors = (store.get_object(ResourceFlavor, name) for queue in queues for name in list_flavor_names(queue))
            records: list[Record] = [*queues, *self._indexer.cohorts[tree_name], *filter(None, flavors)]
            times = [record.created_at for record in records]
            times += [queue.active.transitioned_at for queue in queues if queue.active]
            tree_times[tree_name] = max(tree_times[tree_name], *times)
        newest_node_at = max((node.created_at for node in store.list_objects(Node)), default=0)
        change_times = {}
        for key, own_time in own_times.items():
            job = diagnoses[key]
            local_queue = store.get_object(LocalQueue, job.local_queue, job.namespace)
            workload = store.get_object(Workload, job.workload, job.namespace)
            change_times[key] = max(
                own_time,
                (workload and workload.requeue_at) or 0,
                tree_times[tree_names.get(job.cluster_queue)],
                local_queue.created_at if local_queue else 0,
                local_queue.active.transitioned_at if local_queue and local_queue.active else 0,
                newest_node_at if _needs_nodes(job) else 0,
            )
        return change_times


def _has_no_cause(job: JobDiagnosis) -> bool:
    """Return whether `job` is queued, and has no cause other than one that its stall gave it."""
    return job.phase == "queued" and (bool(job.stall) or not job.causes)


def _is_refused(job: JobDiagnosis) -> bool:
    """After an eviction, the condition repeats the eviction's message until Kueue has tried the job again."""
    reserved, evicted = (find_condition(job.conditions, name) for name in ("QuotaReserved", "Evicted"))
    if reserved is None or reserved.status is not False or reserved.reason == "PendingEvaluation":
        return False
    return evicted is None or evicted.message != reserved.message


def _needs_nodes(job: JobDiagnosis) -> bool:
    return job.workload_request is not None and job.workload_request.has_placement


def _get_own_change_time(job: JobDiagnosis) -> Timestamp:
    return max([job.queued_at or 0, *(condition.transitioned_at for condition in job.conditions)])

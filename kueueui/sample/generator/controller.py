"""Simulates Kueue and kube-scheduler: queues each job, runs the product's scheduler, and applies its decisions."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from operator import attrgetter

from kueueui.diagnosis.engine import Engine
from kueueui.diagnosis.feasibility import WorkloadShape, check_feasibility
from kueueui.records.jobs import Workload
from kueueui.records.pods import Node
from kueueui.records.queues import LocalQueue
from kueueui.records.snapshot import Changes, Coverage
from kueueui.sample.generator.cluster_config import POOL_LABEL
from kueueui.sample.generator.jobs import Deactivation, JobSpec, JobState
from kueueui.sample.generator.manifests import build_workload
from kueueui.sample.generator.messages import describe_preemption, describe_refusal
from kueueui.sample.generator.objects import JsonObject
from kueueui.sample.generator.stream import convert_to_record
from kueueui.scheduler.cycle import Entry, Scheduler, Status
from kueueui.scheduler.snapshot import Snapshot, WorkloadInfo


class Controller:
    """`on_eviction` is called before a job is evicted, and also afterwards if it may be admitted again at once."""

    def __init__(self, on_eviction: Callable[[JobState], None]) -> None:
        self.jobs: dict[str, JobState] = {}  # the unfinished ones, by UID
        self._on_eviction = on_eviction
        self._engine = Engine()  # has only the configuration

    def apply_config(self, objects: Iterable[JsonObject], now: int) -> None:
        self._engine.apply_changes(Changes(now, Coverage(), [convert_to_record(item) for item in objects]))

    def submit_job(self, spec: JobSpec, now: int) -> JobState:
        job = self.jobs[spec.uid] = JobState(spec, now)
        if spec.has_workload:
            job.mark_unready(now)
            if spec.refusal and spec.refusal.reason != "Pending":
                job.set_condition("QuotaReserved", False, now, *spec.refusal)
            else:
                job.workload = self._build_workload_info(job)
        return job

    def _build_workload_info(self, job: JobState) -> WorkloadInfo:
        spec, store, workload = job.spec, self._engine.store, convert_to_record(build_workload(job))
        local_queue = store.get_object(LocalQueue, spec.queue, spec.namespace)
        assert local_queue and isinstance(workload, Workload)
        queue, shape = local_queue.cluster_queue, WorkloadShape(spec.namespace, workload.pod_sets)
        request = None if spec.refusal else check_feasibility(store, queue, shape).workload_request
        return WorkloadInfo(spec.uid, workload.uid, queue, workload.priority or 0, job.created_at, request)

    def end_due_jobs(self, now: int) -> list[JobState]:
        """End the runs that are over at `now`, and return their jobs."""
        due_jobs = [job for job in self.jobs.values() if job.ends_at is not None and job.ends_at <= now]
        for job in due_jobs:
            if isinstance(job.spec.ending, Deactivation):
                self._on_eviction(job)
            job.finish_run(now)
            if job.finished_at:
                del self.jobs[job.spec.uid]
        return due_jobs

    def schedule_jobs(self, now: int) -> None:
        """Run the scheduler of each cohort tree that has a pending job, until it is idle."""
        pending_by_tree: dict[str, dict[str, list[WorkloadInfo]]] = defaultdict(lambda: defaultdict(list))
        workloads = [job.workload for job in self.jobs.values() if job.workload and job.is_active and not job.admission]
        for workload in sorted(workloads, key=attrgetter("queue_order")):
            tree_name = self._engine.shared_state.queues[workload.cluster_queue].cohort_tree
            pending_by_tree[tree_name][workload.cluster_queue].append(workload)
        for pending in pending_by_tree.values():
            snapshot = self._engine.build_snapshot(next(iter(pending)))
            for job in self.jobs.values():
                if job.admission and job.admission.cluster_queue in snapshot.workloads:
                    snapshot.add_workload(job.admission)
            scheduler = Scheduler(snapshot, {queue: pending[queue] for queue in snapshot.workloads}, now)
            for entry in scheduler.run_until_idle():
                self._apply_entry(snapshot, entry, now)
            assert not scheduler.looping_keys

    def _apply_entry(self, snapshot: Snapshot, entry: Entry, now: int) -> None:
        job = self.jobs[entry.workload.key]
        if entry.status == Status.ADMITTED:
            job.reserve_quota(entry.workload, now)
            if not snapshot.tree.specs[entry.workload.cluster_queue].checks:
                job.start_pods(self._place_pods(job.spec, entry.workload), now)
        elif entry.status == Status.PREEMPTING:
            for target in entry.assignment.preemption.targets:
                self._on_eviction(victim := self.jobs[target.key])
                victim.mark_preempted(now, *describe_preemption(entry, job.spec, target))
                self._on_eviction(victim)
        elif message := job.spec.refusal.message if job.spec.refusal else describe_refusal(snapshot, entry):
            job.set_condition("QuotaReserved", False, now, "Pending", message)

    def _place_pods(self, spec: JobSpec, admission: WorkloadInfo) -> list[str]:
        """Return each pod's node: from the topology assignment, or else the fullest node that has room."""
        if spec.pod_fault == "Unschedulable":
            return [""] * spec.pod_count
        for usage in admission.usage.topology:
            return [node_name for (node_name,), count in usage.domains for _ in range(count)]
        resource, size = spec.scarce_request
        nodes = (node for node in self._engine.store.list_objects(Node) if node.labels[POOL_LABEL] == spec.pool)
        free = Counter({node.name: dict(node.allocatable)[resource] // 1000 for node in nodes})
        for job in self.jobs.values():
            if job.spec.pool == spec.pool:
                for node_name in job.node_names:
                    free[node_name] -= job.spec.scarce_request[1]
        node_names = []
        for _ in range(spec.pod_count):
            _, node_name = min((amount, name) for name, amount in free.items() if amount >= size)
            free[node_name] -= size
            node_names.append(node_name)
        return node_names

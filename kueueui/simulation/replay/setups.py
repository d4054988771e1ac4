"""A cluster's configuration without its jobs, and what each recorded job requests under it."""

import inspect
from collections import defaultdict
from collections.abc import Sequence

from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.diagnosis.feasibility import WorkloadShape, check_feasibility
from kueueui.diagnosis.rules.priority import WORKLOAD_PRIORITY_CLASS_KIND
from kueueui.diagnosis.rules.queue_resolution import resolve_queue
from kueueui.diagnosis.state.topology_cache import build_topology_snapshot
from kueueui.records.base import Record
from kueueui.records.cluster_config import PriorityClass
from kueueui.records.job_diagnosis import WorkloadRequest
from kueueui.records.queue_state import LocalQueueUsage
from kueueui.records.queues import LocalQueue
from kueueui.records.snapshot import Changes, Coverage, Snapshot
from kueueui.scheduler import snapshot as scheduler_snapshot
from kueueui.scheduler.usage_ledger import UsageLedger
from kueueui.simulation.check.config_manifests import resolve_config_manifests
from kueueui.simulation.estimates.simulated_jobs import build_request_from_usage
from kueueui.simulation.replay.recorded_jobs import RecordedJob, ReplayInput

# The engine would also keep each result's messages and dependencies, which is most of the memory of a long replay.
_check_feasibility_uncached = inspect.unwrap(check_feasibility)


class Setup:
    def __init__(self, replay_input: ReplayInput, manifests: Sequence[Record] = ()) -> None:
        # With unread Workloads, the engine would take the present usage from the ClusterQueues' status.
        unread = {kind: reason for kind, reason in replay_input.coverage.unread.items() if kind != "Workload"}
        coverage = Coverage(unread, from_file=replay_input.coverage.from_file)
        self.engine = engine = diagnose_snapshot(Snapshot(replay_input.config, replay_input.end, coverage))
        engine.pin_release()
        changed, deleted, _ = resolve_config_manifests(engine, manifests)
        engine.apply_changes(Changes(engine.now, coverage, changed, [record.uid for record in deleted]))
        self._priorities = {
            record.name: record.value
            for record in changed
            if isinstance(record, PriorityClass) and record.kind == WORKLOAD_PRIORITY_CLASS_KIND
        }
        self.queue_states = {
            name: state for name, state in engine.shared_state.queues.items() if name in replay_input.queue_names
        }
        self._requests: dict[WorkloadRequest, WorkloadRequest] = {}
        self._requests_by_shape: dict[tuple[str, WorkloadShape], WorkloadRequest | None] = {}  # with the queue

    def get_priority(self, job: RecordedJob) -> int:
        return self._priorities.get(job.priority_class, job.priority)

    def resolve_queue(self, job: RecordedJob) -> tuple[str, bool]:
        """Return the job's ClusterQueue, and whether Kueue would attempt the job. Its LocalQueue may be gone."""
        resolution = resolve_queue(self.engine.store, job.namespace, job.local_queue)
        if resolution and resolution.local_queue.cluster_queue in self.queue_states:
            return resolution.local_queue.cluster_queue, not resolution.causes
        state = self.queue_states.get(job.cluster_queue)
        return job.cluster_queue, state is not None and not state.faults

    def build_request(self, job: RecordedJob, queue: str, is_pinned: bool = False) -> WorkloadRequest | None:
        """Return None if the job can never fit. With `is_pinned`, it requests what it held, in the same flavors."""
        if is_pinned:
            return build_request_from_usage(job.spans[-1].usage) if job.spans else None
        key = queue, WorkloadShape(job.namespace, job.pod_sets)
        try:
            return self._requests_by_shape[key]
        except KeyError:
            request = _check_feasibility_uncached(self.engine.store, *key).workload_request
        # Equal requests are made identical, so that the simulator can compare them by identity.
        interned = self._requests.setdefault(request, request) if request and request.feasible else None
        return self._requests_by_shape.setdefault(key, interned)

    def build_snapshots(self) -> list[scheduler_snapshot.Snapshot]:
        """Return an idle Snapshot for each cohort tree. They share their nodes."""
        store, states = self.engine.store, self.queue_states
        config = scheduler_snapshot.build_scheduler_config(store.config, store.features)
        flavors = (quota.flavor_resource[0] for state in states.values() for quota in state.quotas)
        topology = build_topology_snapshot(store, flavors)
        usages = defaultdict(list)
        for queue in store.list_in_all_namespaces(LocalQueue):
            if queue.cluster_queue in states and states[queue.cluster_queue].queue.usage_based_order:
                usages[queue.cluster_queue].append(LocalQueueUsage(queue.namespace, queue.name, queue.fair_weight))
        snapshots = []
        for name in {state.cohort_tree: name for name, state in states.items()}.values():
            tree, policy = self.engine.get_cohort_tree(name).copy(), store.config.admission_fair_sharing
            tree_usages = {queue: usages[queue] for queue in tree.queues if queue in usages}
            ledger = UsageLedger(policy, tree_usages) if policy and tree_usages else None
            inactive_queues = self.engine.shared_state.filter_inactive_queues(tree.queues)
            snapshots.append(scheduler_snapshot.Snapshot(tree, (), config, topology, ledger, inactive_queues))
        return snapshots

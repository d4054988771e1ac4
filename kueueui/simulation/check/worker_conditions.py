"""What decides the start of a job's copy on a worker, besides the configuration and quota that the manager mirrors."""

from kueueui.diagnosis.cause_factories import build_cause, build_ref
from kueueui.diagnosis.rules.unapplied_config import build_unapplied_config_cause
from kueueui.formatting import format_quoted_list
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.multikueue import QueuePriorities, WorkerStatus
from kueueui.records.queues import ResourceFlavor
from kueueui.records.verdict import Cause
from kueueui.simulation.check.sandbox import Sandbox

_ADVICE = "Run the check against that worker."


class WorkerConditions:
    """Each method returns a cause if its condition holds for `copy`, which was submitted to `worker`."""

    def __init__(self, worker: Sandbox, status: WorkerStatus, copy: JobDiagnosis) -> None:
        self._store, self._status, self._copy = worker.store, status, copy
        self._queue_states = worker.engine.shared_state.queues
        self._queue = self._queue_states[copy.cluster_queue].queue
        self._priorities = dict(status.priorities)

    def check_unapplied_config(self) -> Cause | None:
        edited_at = self._status.unapplied_config_edited_at
        return build_unapplied_config_cause(self._store, edited_at, "") if edited_at else None

    def check_topology(self) -> Cause | None:
        """A copy that lacks quota now may also never fit, if one of its pod sets has only flavors with a Topology."""
        request = self._copy.workload_request  # None once it has quota, for which its placement was checked
        for group in request.groups if request else ():
            placement = group.placement
            flavors = (self._store.get_object(ResourceFlavor, name) for name in group.flavors)
            if placement and not placement.delayed_flavors and all(flavor and flavor.topology for flavor in flavors):
                message = (
                    f"In the flavor {format_quoted_list(group.flavors)}, Kueue admits a job only if the nodes can hold "
                    f"its pods, and the manager does not have a worker's Nodes. {_ADVICE}"
                )
                objects = [build_ref("ResourceFlavor", name) for name in group.flavors]
                return build_cause("unknown", "nobody", "whether the nodes can hold it is not known", message, objects)
        return None

    def check_admission_block(self) -> Cause | None:
        if not self._status.is_admission_blocked:
            return None
        message = "Kueue starts one job at a time (waitForPodsReady.blockAdmission), and another's pods are not ready."
        return build_cause("waiting-for-pods-ready", "nobody", "another job's pods are not ready", message)

    def check_queue_head(self) -> Cause | None:
        name = self._queue.name
        usage, head_priority = dict(self._status.usage).get(name), self._get_priorities(name).head
        is_first = head_priority is not None and (self._copy.priority or 0) > head_priority
        if not (self._queue.strict_fifo and usage and usage.pending) or is_first:
            return None
        message = f'The ClusterQueue "{name}" starts jobs strictly in order, and others are waiting there.'
        return build_cause("behind-queue-head", "nobody", "other jobs are ahead of it", message)

    def check_preemption(self) -> Cause | None:
        policy, own_state = self._queue.preemption, self._queue_states[self._queue.name]
        has_own_usage = any(quota.used for quota in own_state.quotas)
        borrowers = (
            name
            for name, state in self._queue_states.items()
            if state.cohort_tree == own_state.cohort_tree
            and state is not own_state
            and any(quota.used > quota.nominal for quota in state.quotas)
        )
        if not (
            (has_own_usage and self._may_preempt_in(self._queue.name, policy.within_cluster_queue))
            or any(self._may_preempt_in(name, policy.reclaim_within_cohort) for name in borrowers)
        ):
            return None
        message = (
            f'The quota that it needs is in use, but the ClusterQueue "{self._queue.name}" may let it preempt some of '
            f"the jobs that hold it, and the manager does not have a worker's jobs. {_ADVICE}"
        )
        objects = [build_ref("ClusterQueue", self._queue.name)]
        return build_cause("unknown", "nobody", "whether it would preempt other jobs is not known", message, objects)

    def _may_preempt_in(self, queue: str, policy: str) -> bool:
        """A new job is newer than every admitted one, so LowerOrNewerEqualPriority is the same as LowerPriority."""
        min_priority = self._get_priorities(queue).min_admitted
        may_outrank = min_priority is None or min_priority < (self._copy.priority or 0)
        return policy == "Any" or (policy != "Never" and may_outrank)

    def _get_priorities(self, queue: str) -> QueuePriorities:
        return self._priorities.get(queue, QueuePriorities())

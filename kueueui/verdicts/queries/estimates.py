"""The size of the simulation that finds a job's start alternatives."""

from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.store.estimates import (
    select_unfinished_jobs,
)
from kueueui.verdicts.store.queue_state import load_catalog, load_shared_state


def count_competing_jobs(scope: Scope, diagnosis: JobDiagnosis) -> int:
    """Count the unfinished jobs that `list_start_alternatives` may have to load."""
    if not scope.can_see(diagnosis.namespace):
        return 0
    cohort_states = load_shared_state(_get_reachable_queues(diagnosis)).cohort_trees.values()
    return select_unfinished_jobs([queue for state in cohort_states for queue in state.available]).count()


def _get_reachable_queues(diagnosis: JobDiagnosis) -> set[str]:
    """Return the job's ClusterQueue and those that the LocalQueues of its namespace point to."""
    local_queues = (queue for queue in load_catalog().local_queues if queue.namespace == diagnosis.namespace)
    return {diagnosis.cluster_queue, *(queue.cluster_queue for queue in local_queues)}

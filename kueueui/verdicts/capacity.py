"""What would start now, simulated on demand from the stored verdicts. The results name no job."""

from collections.abc import Sequence
from functools import partial

from kueueui.mirror.queries import get_live_objects, load_records, load_records_by_uid
from kueueui.records.capacity import QueueCapacity
from kueueui.records.pods import Node
from kueueui.records.queues import LocalQueue
from kueueui.simulation.capacity.node_loads import NodeLoad, compute_node_loads
from kueueui.simulation.capacity.offers import CapacityQuery, CapacityReporter
from kueueui.simulation.check.sandbox import Sandbox
from kueueui.verdicts.sandbox import SandboxRequest
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.simulation_limits import acquire_simulation_slot
from kueueui.verdicts.simulation_pool import run_simulation
from kueueui.verdicts.store.estimates import select_unfinished_jobs
from kueueui.verdicts.store.queue_state import load_shared_state

MAX_QUEUES = 20  # of one request


def report_capacity(scope: Scope, local_queues: Sequence[LocalQueue], query: CapacityQuery) -> list[QueueCapacity]:
    """Report on those of `local_queues` that are in `scope`. Raises SimulationRefused."""
    local_queues = [queue for queue in local_queues if scope.can_see(queue.namespace)]
    if not local_queues:
        return []
    request = SandboxRequest(namespaces={queue.namespace for queue in local_queues})
    with acquire_simulation_slot(scope) as deadline:
        return run_simulation(partial(_build_reports, local_queues, query), request, deadline)


def _build_reports(local_queues: Sequence[LocalQueue], query: CapacityQuery, sandbox: Sandbox) -> list[QueueCapacity]:
    def load_node_loads() -> dict[str, NodeLoad]:
        holders = [job for queue in sandbox.engine.pending_queues.values() for job in queue.holders.values()]
        nodes = sandbox.store.list_objects(Node)
        return compute_node_loads(nodes, load_records(kinds=["Pod"]), holders, load_records_by_uid)

    reporter = CapacityReporter(sandbox, load_node_loads, query)
    return [reporter.build_report(queue) for queue in local_queues]


def count_loaded_objects(scope: Scope, local_queues: Sequence[LocalQueue]) -> int:
    """Count the jobs and pods that `report_capacity` may have to load."""
    names = {queue.cluster_queue for queue in local_queues if scope.can_see(queue.namespace)}
    tree_queues = [name for state in load_shared_state(names).cohort_trees.values() for name in state.available]
    return select_unfinished_jobs(tree_queues).count() + get_live_objects().filter(kind="Pod").count()

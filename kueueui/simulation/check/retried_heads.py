"""Infers which pending jobs Kueue attempts in every cycle, and where their flavor scans resume."""

from functools import cache, partial
from itertools import islice

from kueueui.diagnosis.engine import Engine
from kueueui.diagnosis.queues.flavor_scans import ScanCycle, find_scan_cycle
from kueueui.records.base import find_condition
from kueueui.scheduler.snapshot import Snapshot

_MAX_JOBS_PER_QUEUE = 10
_SKIP_MESSAGES = ("no longer fits after processing", "overlapping preemption targets")


def find_retried_heads(engine: Engine) -> dict[str, ScanCycle]:
    """Return by job key the StrictFIFO heads with several scan positions, and the retried BestEffortFIFO heads."""
    states = engine.shared_state.queues
    scan_cycles: dict[str, ScanCycle] = {}

    @cache
    def get_snapshot(tree_name: str) -> Snapshot:
        return engine.build_snapshot(next(name for name, state in states.items() if state.cohort_tree == tree_name))

    for name, state in states.items():
        is_strict = state.queue.strict_fifo
        jobs = (engine.diagnoses[key] for key in engine.pending_queues[name].keys if key)
        jobs = (job for job in jobs if not job.inadmissible)
        for job in islice(jobs, 0 if state.faults else 1 if is_strict else _MAX_JOBS_PER_QUEUE):
            if not (condition := find_condition(job.conditions, "QuotaReserved")):
                continue
            is_skipped = any(message in condition.message for message in _SKIP_MESSAGES)
            cycle: ScanCycle = [()] if is_skipped else find_scan_cycle(job, partial(get_snapshot, state.cohort_tree))
            # A BestEffortFIFO head becomes inadmissible when no pod set has flavors left.
            if is_skipped or () not in cycle or (is_strict and len(cycle) > 1):
                scan_cycles[job.key] = cycle
                break
    return scan_cycles

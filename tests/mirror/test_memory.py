"""The state of the background steps must not grow with the number of objects that have ever existed."""

import gc
from collections import Counter
from types import FunctionType, ModuleType

import pytest

from kueueui.mirror import change_stream, store
from kueueui.mirror.status import build_status
from kueueui.mirror.watch_state import WatchState, encode_watch_states
from kueueui.simulation.estimates import accuracy, job_index, run_times
from kueueui.sync.diagnose import VerdictSynchronizer
from kueueui.verdicts.models import Job
from kueueui.verdicts.store import estimate_writer
from tests.builders import (
    NOW,
    build_event,
    build_job,
    build_local_queue,
    build_object,
    build_pod,
    build_pod_set,
    build_records,
)
from tests.estimates.builders import build_gpu_queue, build_pending_workload, build_running_workload


def count_reachable_references(*roots):
    """Return the number of references from the objects that `roots` retain, by the referring object's type."""
    counts, visited_ids, unvisited = Counter(), set(), list(roots)
    while unvisited:
        value = unvisited.pop()
        if id(value) not in visited_ids and not isinstance(value, type | ModuleType | FunctionType):
            visited_ids.add(id(value))
            referents = gc.get_referents(value)
            counts[type(value).__name__] += len(referents)
            unvisited += referents
    return counts


class BackgroundSteps:
    def __init__(self):
        self.synchronizer, self.estimate_writer = VerdictSynchronizer(lambda: None), estimate_writer.EstimateWriter()

    def apply_changes(self, now, changed=(), removed=()):
        with store.open_batch() as batch:
            batch.upsert_records(changed)
            batch.delete_records([record.uid for record in removed])
            state = batch.mirror_state
            state.watch_states = encode_watch_states([WatchState("Workload", state="current", listed_at=now)])
            state.heartbeat_at = state.diagnosed_at = state.stopped_at = now
        self.synchronizer.apply_mirror_changes(state, build_status(state))
        self.estimate_writer.refresh()

    def run_job(self, index):
        """Submit, start, finish and delete one job, in a namespace that is created for it."""
        namespace, name, age = f"team-{index}", f"train-{index}", -1000 * index
        job = build_job(name, build_pod_set(gpu=4), namespace=namespace, age=age)
        fields = {"gpu": 4, "namespace": namespace, "owner": job}
        submitted = build_records(
            build_object("Namespace", namespace),
            build_local_queue(namespace=namespace),
            job,
            build_pending_workload(name, age=age, **fields),
            build_event(job, "Suspended", "Job suspended", age=age),
            base=False,
        )
        pod = build_pod(name, job, {"nodeName": f"node-{index}"}, {"phase": "Running"}, namespace, gpu=4)
        started = build_records(build_running_workload(name, age - 10, **fields), pod, base=False)
        finished = build_records(build_running_workload(name, age - 10, finished_age=age - 600, **fields), base=False)
        for seconds, records in (0, submitted), (10, started), (600, finished):
            self.apply_changes(NOW - age + seconds, records)
        self.apply_changes(NOW - age + 700, removed=[*submitted, *started])


@pytest.mark.django_db
def test_retained_state_is_independent_of_deleted_job_count(monkeypatch):
    # Reach the limit of each bounded table within a few jobs.
    for module in (job_index, run_times):
        monkeypatch.setattr(module, "MAX_RUNS_PER_QUEUE", 2)
    for module in (job_index, change_stream):
        monkeypatch.setattr(module, "_MAX_INTERNED_VALUES", 0)
    monkeypatch.setattr(accuracy, "MAX_RESULTS", 2)
    monkeypatch.setattr(estimate_writer, "MAX_SIMULATIONS", estimate_writer.MIN_SIMULATIONS)
    steps, counts = BackgroundSteps(), []
    steps.apply_changes(NOW, build_records(build_gpu_queue(8), build_running_workload("service", 60, gpu=4)))
    for index in range(1, 9):
        steps.run_job(index)
        counts.append(count_reachable_references(steps))
    assert Job.objects.filter(started_at__isnull=False, deleted_at__isnull=False).count() == 8
    assert counts[-1] == counts[3]

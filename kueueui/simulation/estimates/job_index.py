"""An in-memory index of SimulatedJobs by ClusterQueue, updated incrementally as jobs change."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from kueueui.records.job_diagnosis import ResourceGroupRequest, WorkloadRequest
from kueueui.simulation.estimates.run_times import MAX_RUNS_PER_QUEUE, select_latest_runs
from kueueui.simulation.estimates.simulated_jobs import JobFamily, SimulatedJob

_MAX_INTERNED_VALUES = 100_000
_NO_ORDER = 0, 0, "", ""


class SimulatedJobIndex:
    def __init__(self) -> None:
        # Both are keyed by ClusterQueue name, then by job ID.
        self.unfinished: dict[str, dict[int, SimulatedJob]] = defaultdict(dict)
        self._finished: dict[str, dict[int, SimulatedJob]] = defaultdict(dict)
        self._queue_by_id: dict[int, str] = {}  # unfinished jobs only
        self._interned: dict[Any, Any] = {}

    def put_job(self, job_id: int, job: SimulatedJob | None) -> set[str]:
        """Store `job` under `job_id`, and return the names of the ClusterQueues whose jobs changed.

        A `job` of None removes an unfinished job. Finished jobs are retained as run-time history.
        """
        job = job and self._intern_job(job)
        previous_queue = self._queue_by_id.pop(job_id, None)
        previous = None if previous_queue is None else self.unfinished[previous_queue].pop(job_id)
        if job and job.phase == "finished":
            runs = self._finished[job.cluster_queue]
            previous = previous or runs.get(job_id)
            job = runs[job_id] = self._compact_run(job)
            if len(runs) > 1.1 * MAX_RUNS_PER_QUEUE:
                latest = set(map(id, select_latest_runs(runs.values())))
                self._finished[job.cluster_queue] = {run_id: run for run_id, run in runs.items() if id(run) in latest}
        elif job:
            self.unfinished[job.cluster_queue][job_id] = job
            self._queue_by_id[job_id] = job.cluster_queue
        return set() if job == previous else {version.cluster_queue for version in (job, previous) if version}

    def iter_jobs(self, queues: Sequence[str]) -> Iterator[SimulatedJob]:
        for queue in queues:
            yield from self.unfinished[queue].values()
            yield from self._finished[queue].values()

    def _intern_job(self, job: SimulatedJob) -> SimulatedJob:
        """Intern the fields of `job`. This saves memory, and the simulator compares requests by identity."""
        if len(self._interned) > _MAX_INTERNED_VALUES:
            self._interned.clear()
        intern = self._intern_value
        namespace, name_prefix, image, requests = job.family
        if request := job.workload_request:
            groups, min_groups = self._intern_groups(request.groups), self._intern_groups(request.min_groups)
            request = intern(WorkloadRequest(groups, min_groups, max_pod_reduction=request.max_pod_reduction))
        return replace(
            job,
            cluster_queue=intern(job.cluster_queue),
            local_queue=intern(job.local_queue),
            family=JobFamily(intern(namespace), intern(name_prefix), intern(image), tuple(map(intern, requests))),
            workload_request=request,
        )

    def _compact_run(self, run: SimulatedJob) -> SimulatedJob:
        """Reduce a finished job to a third of its size: the index retains MAX_RUNS_PER_QUEUE of them per queue."""
        intern = self._intern_value
        usage = tuple((intern(flavor_resource), quantity) for flavor_resource, quantity in run.usage)
        return replace(run, family=intern(run.family), usage=intern(usage), order=_NO_ORDER, topology_usage=())

    def _intern_groups(self, groups: Sequence[ResourceGroupRequest]) -> tuple[ResourceGroupRequest, ...]:
        intern = self._intern_value
        return tuple(
            ResourceGroupRequest(
                intern(group.pod_set),
                tuple(map(intern, group.requests)),
                intern(group.flavors),
                intern(group.placement),
            )
            for group in groups
        )

    def _intern_value[T](self, value: T) -> T:
        interned: T = self._interned.setdefault(value, value)
        return interned

"""Runs the sample's period from event to event, and decides when the cluster is observed."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter

from kueueui.records.base import FlavorResource
from kueueui.sample.generator.cluster_config import CHANGE_TIMES, OUTAGE, build_lease, list_config_objects
from kueueui.sample.generator.controller import Controller
from kueueui.sample.generator.incidents import list_incidents
from kueueui.sample.generator.jobs import JobSpec, JobState
from kueueui.sample.generator.manifests import build_job, build_workload, iter_pods
from kueueui.sample.generator.objects import END, MINUTE, START
from kueueui.sample.generator.stream import WatchStream
from kueueui.sample.generator.traffic import list_regular_jobs
from kueueui.time_ranges import DAY, HOUR

# Each observation costs one diagnosis when the sample is loaded, so they are few. A change has no timestamp of its own,
# and is dated only if the cluster was also observed just before it.
_OBSERVATION_TIMES = frozenset(
    [
        *(START, OUTAGE.start, OUTAGE.start + MINUTE, END),
        *(time + offset for time in (*CHANGE_TIMES[1:], OUTAGE.stop) for offset in (-1, 0)),
    ]
)


def _get_max_observation_interval(now: int) -> int:
    return 2 * HOUR if now > END - DAY else 12 * HOUR


def generate_sample() -> bytes:
    """Return the sample as uncompressed JSON Lines."""
    return Simulation(chain(list_regular_jobs(), *list_incidents().values())).run_period()


class Simulation:
    def __init__(self, specs: Iterable[JobSpec]) -> None:
        self._arrivals = deque(sorted(specs, key=attrgetter("submitted_at")))
        self._stream = WatchStream()
        self._controller = Controller(self._stage_evicted_job)
        self._ended_jobs: list[JobState] = []  # since the last observation
        self._has_new_wait = False

    def run_period(self) -> bytes:
        now = observed_at = START
        while now <= END:
            # While Kueue is down, its webhook refuses new jobs. Their submitters retry.
            if now not in OUTAGE:
                self._apply_events(now)
            # A wait has a cause only from its first observation.
            is_due = now in _OBSERVATION_TIMES or now - observed_at >= _get_max_observation_interval(now)
            if is_due or self._has_new_wait:
                self._observe_cluster(now)
                observed_at = now
            now = self._find_next_time(now)
        return b"".join(self._stream.lines)

    def _find_next_time(self, now: int) -> int:
        end_times = (job.ends_at for job in self._controller.jobs.values() if job.ends_at)
        next_arrival = self._arrivals[0].submitted_at if self._arrivals else END
        return min(time for time in (next_arrival, *end_times, *_OBSERVATION_TIMES, END + 1) if time > now)

    def _apply_events(self, now: int) -> None:
        controller = self._controller
        if now in CHANGE_TIMES:
            controller.apply_config(objects := list_config_objects(now), now)
            for item in objects:
                self._stream.stage_object(item)
        self._ended_jobs += controller.end_due_jobs(now)
        new_jobs = []
        while self._arrivals and self._arrivals[0].submitted_at <= now:
            new_jobs.append(controller.submit_job(self._arrivals.popleft(), now))
        controller.schedule_jobs(now)
        self._has_new_wait |= any(job.started_at is None or job.spec.pod_fault for job in new_jobs)

    def _stage_evicted_job(self, job: JobState) -> None:
        """Keep a version that may be gone by the next observation, and that the job's admissions are derived from."""
        self._stream.stage_object(build_workload(job))
        self._has_new_wait = True

    def _observe_cluster(self, now: int) -> None:
        for job in (*self._ended_jobs, *self._controller.jobs.values()):
            self._stream.stage_object(build_job(job))
            if job.spec.has_workload:
                self._stream.stage_object(build_workload(job))
            # The status of a healthy Job says enough about its pods, so only the last observation includes those.
            if now == END or job.spec.pod_fault or job.spec.kind == "StatefulSet":
                for pod in iter_pods(job):
                    self._stream.stage_object(pod)
        if now == END:
            self._stage_queue_totals()
        # In the outage nothing changes, and an observation needs at least one event.
        self._stream.stage_object(build_lease(OUTAGE.start if now in OUTAGE else now), is_forced=True)
        self._stream.flush_events(now)
        self._ended_jobs, self._has_new_wait = [], False

    def _stage_queue_totals(self) -> None:
        reserved: dict[str, Counter[FlavorResource]] = defaultdict(Counter)
        pending_counts: Counter[str] = Counter()
        for job in self._controller.jobs.values():
            if job.admission:
                reserved[job.admission.cluster_queue].update(dict(job.admission.usage.quota))
            elif job.workload and job.is_active:
                pending_counts[job.workload.cluster_queue] += 1
        for item in list_config_objects(END):
            if item["kind"] == "ClusterQueue":
                name = item["metadata"]["name"]
                totals = defaultdict(list)
                for (flavor, resource), amount in reserved[name].items():
                    totals[flavor].append({"name": resource, "total": str(amount // 1000)})
                flavors = [{"name": flavor, "resources": resources} for flavor, resources in totals.items()]
                item["status"] |= {"flavorsReservation": flavors, "pendingWorkloads": pending_counts[name]}
                self._stream.stage_object(item)

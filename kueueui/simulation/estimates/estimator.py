"""Computes start estimates on demand for the jobs of an Engine."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from msgspec.structs import replace

from kueueui.diagnosis.engine import Engine, diagnose_snapshot
from kueueui.diagnosis.state.topology_cache import get_empty_flavors
from kueueui.records.base import Record
from kueueui.records.estimate import Forecast, Sooner
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.snapshot import Snapshot
from kueueui.records.verdict import Note, Verdict
from kueueui.simulation.estimates import messages
from kueueui.simulation.estimates.alternatives import find_alternatives, forecast_job
from kueueui.simulation.estimates.cohort_state import ClusterModel
from kueueui.simulation.estimates.forecast import STEPS_PER_TREE, compute_forecasts, compute_step_budget
from kueueui.simulation.estimates.simulated_jobs import SimulatedJob, build_simulated_job, can_be_estimated

TOTAL_STEP_BUDGET = 2 * STEPS_PER_TREE
MAX_ADVISED_JOBS = 3
_MAX_QUEUES_PER_ANSWER = 20
MAX_DELETED_RECORDS = 10_000  # only the most recent are used


class Estimator:
    """Reads `engine` on first use, and simulates a cohort tree only when an estimate for one of its jobs is requested.

    Deleted jobs extend the run-time history: `deleted_records` are their final records, and `load_past_jobs` returns
    those of the given ClusterQueues. Set `has_all_workloads` if only some namespaces were read, but these include
    every Workload of the relevant cohort trees. `pause` is called frequently while simulating, and may raise to abort.
    """

    def __init__(
        self,
        engine: Engine,
        deleted_records: Sequence[Record] = (),
        has_all_workloads: bool | None = None,
        load_past_jobs: Callable[[Sequence[str]], Iterable[SimulatedJob]] = lambda queues: (),
        pause: Callable[[], None] = lambda: None,
        convert_job: Callable[[JobDiagnosis], SimulatedJob | None] = build_simulated_job,
    ) -> None:
        self._engine, self._pause = engine, pause
        self._load_jobs = _JobLoader(engine, deleted_records, load_past_jobs, convert_job).load_jobs
        self._is_partial = not has_all_workloads and engine.store.coverage.namespaces is not None
        self._forecasts_by_tree: dict[str, dict[str, Forecast]] = {}
        self._single_forecasts: dict[str, Forecast | None] = {}  # by key
        self._advised_count = 0

    def attach_estimate[VerdictT: Verdict](self, diagnosis: JobDiagnosis, verdict: VerdictT) -> VerdictT:
        """Return `verdict` with a start estimate, or with the reason that there is none."""
        now = self._engine.now
        if not can_be_estimated(diagnosis):
            return messages.attach_forecast(verdict, messages.explain_missing_estimate(diagnosis), now)
        tree_name = self._engine.shared_state.queues[diagnosis.cluster_queue].cohort_tree
        if tree_name not in self._forecasts_by_tree:
            queue_counts = self._nonempty_queue_counts
            step_budget = compute_step_budget(queue_counts[tree_name], queue_counts.total(), TOTAL_STEP_BUDGET)
            cohort = self._cluster.build_cohort_model(tree_name)
            self._forecasts_by_tree[tree_name] = compute_forecasts(cohort, step_budget, pause=self._pause)
        return messages.attach_forecast(verdict, self._forecasts_by_tree[tree_name].get(diagnosis.key), now)

    def attach_estimate_and_alternatives[VerdictT: Verdict](
        self, diagnosis: JobDiagnosis, verdict: VerdictT
    ) -> VerdictT:
        """Call `attach_estimate`, and on the first MAX_ADVISED_JOBS calls also add a note for each alternative."""
        self._advised_count += 1
        notes = list(verdict.notes)
        if self._advised_count <= MAX_ADVISED_JOBS:
            for alternative in self.list_alternatives(diagnosis):
                estimate_text = messages.format_estimate(alternative.estimate, self._engine.now)
                notes.append(Note("start-sooner", f"{alternative.text}, a start is {estimate_text}."))
            if forecast := self._forecast_in_large_tree(diagnosis):
                return replace(messages.attach_forecast(verdict, forecast, self._engine.now), notes=tuple(notes))
        return replace(self.attach_estimate(diagnosis, verdict), notes=tuple(notes))

    def _forecast_in_large_tree(self, diagnosis: JobDiagnosis) -> Forecast | None:
        """Forecast only this job, if its cohort tree has too many queues to forecast all of them for one answer."""
        if not can_be_estimated(diagnosis):
            return None
        tree_name = self._engine.shared_state.queues[diagnosis.cluster_queue].cohort_tree
        if self._nonempty_queue_counts[tree_name] <= _MAX_QUEUES_PER_ANSWER:
            return None
        return self._forecast_job(diagnosis)

    def _forecast_job(self, diagnosis: JobDiagnosis) -> Forecast | None:
        if diagnosis.key not in self._single_forecasts:
            job = build_simulated_job(diagnosis)
            self._single_forecasts[diagnosis.key] = forecast_job(self._cluster, job, self._pause) if job else None
        return self._single_forecasts[diagnosis.key]

    def list_alternatives(self, diagnosis: JobDiagnosis) -> tuple[Sooner, ...]:
        """Return the changes that would start a pending job sooner. Expensive: each is simulated separately."""
        if not can_be_estimated(diagnosis):
            return ()
        get_forecast = partial(self._forecast_job, diagnosis)
        return find_alternatives(self._engine, self._cluster, diagnosis, get_forecast, self._pause)

    @cached_property
    def _cluster(self) -> ClusterModel:
        engine = self._engine
        load_flavors = partial(get_empty_flavors, engine.store)
        return ClusterModel(engine.shared_state, engine.now, self._load_jobs, self._is_partial, load_flavors)

    @cached_property
    def _nonempty_queue_counts(self) -> Counter[str]:
        """The number of ClusterQueues with pending jobs, by cohort tree name."""
        queue_states = self._engine.shared_state.queues
        return Counter(
            queue_states[name].cohort_tree
            for name, pending_queue in self._engine.pending_queues.items()
            if name in queue_states and pending_queue
        )


@dataclass
class _JobLoader:
    """Separate from the Estimator, whose ClusterModel would otherwise keep it and the engine in a reference cycle."""

    _engine: Engine
    _deleted_records: Sequence[Record]
    _load_past_jobs: Callable[[Sequence[str]], Iterable[SimulatedJob]]
    _convert_job: Callable[[JobDiagnosis], SimulatedJob | None]

    def load_jobs(self, queues: Sequence[str]) -> Iterable[SimulatedJob]:
        jobs = {job.key: job for job in self._load_past_jobs(queues)}
        for queue in queues:
            for diagnosis in self._diagnoses_by_queue[queue]:
                if job := self._convert_job(diagnosis):
                    jobs[diagnosis.key] = job
        return jobs.values()

    @cached_property
    def _diagnoses_by_queue(self) -> dict[str, list[JobDiagnosis]]:
        deleted_snapshot = Snapshot(self._deleted_records[-MAX_DELETED_RECORDS:], self._engine.now)
        deleted = diagnose_snapshot(deleted_snapshot).diagnoses.values()
        finished = [diagnosis for diagnosis in deleted if diagnosis.phase == "finished"]
        by_queue = defaultdict(list)
        for diagnosis in (*finished, *self._engine.diagnoses.values()):
            by_queue[diagnosis.cluster_queue].append(diagnosis)
        return by_queue

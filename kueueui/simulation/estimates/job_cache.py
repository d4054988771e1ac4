"""Keeps the SimulatedJob of each diagnosis, since converting a large tree's jobs takes longer than one estimate."""

from collections.abc import Iterable

from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.simulation.estimates.simulated_jobs import SimulatedJob, build_simulated_job


class SimulatedJobCache:
    def __init__(self) -> None:
        self._entries: dict[str, tuple[JobDiagnosis, SimulatedJob | None]] = {}  # by key

    def get_job(self, diagnosis: JobDiagnosis) -> SimulatedJob | None:
        entry = self._entries.get(diagnosis.key)
        return entry[1] if entry and entry[0] is diagnosis else build_simulated_job(diagnosis)

    def add_jobs(self, diagnoses: Iterable[JobDiagnosis]) -> None:
        self._entries.update({job.key: (job, build_simulated_job(job)) for job in diagnoses})

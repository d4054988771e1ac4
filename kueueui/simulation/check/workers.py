"""Continues the check of a job that gets quota on a MultiKueue manager, by offering it to each worker in turn.

The manager has a worker's configuration and the usage of its queues, but none of its jobs. `worker_conditions` covers
what that leaves out.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from kueueui.diagnosis.cause_factories import build_cause
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.diagnosis.multikueue.dispatch import build_worker_row, combine_candidates
from kueueui.diagnosis.multikueue.export import describe_quota_wait
from kueueui.diagnosis.multikueue.remote_causes import attribute_to_worker
from kueueui.diagnosis.state.worker_index import build_config_coverage, decode_record
from kueueui.records.check_result import Outlook, Trial
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.jobs import Workload
from kueueui.records.multikueue import WorkerObject, WorkerStatus
from kueueui.records.queues import ClusterQueue
from kueueui.records.snapshot import Snapshot
from kueueui.records.verdict import Cause, WorkerVerdict
from kueueui.simulation.check import messages
from kueueui.simulation.check.sandbox import Sandbox
from kueueui.simulation.check.submission import JobSubmitter
from kueueui.simulation.check.worker_conditions import WorkerConditions


def offer_to_workers(sandbox: Sandbox, trials: Sequence[tuple[str, Trial]]) -> list[tuple[str, Trial]]:
    """Return `trials`, in which each job that would be dispatched has the outcome on its workers."""
    dispatcher = _Dispatcher(sandbox)
    diagnoses = sandbox.engine.diagnoses
    return [
        (
            key,
            dispatcher.dispatch_job(diagnoses[key], trial) if key and _is_dispatched(diagnoses[key], trial) else trial,
        )
        for key, trial in trials
    ]


def _is_dispatched(diagnosis: JobDiagnosis, trial: Trial) -> bool:
    has_worker_cause = any(cause.cluster or cause.code == "unknown" for cause in diagnosis.causes)
    return diagnosis.is_dispatched and has_worker_cause and trial.state != "blocked"


class _Dispatcher:
    def __init__(self, sandbox: Sandbox) -> None:
        self._manager = sandbox
        self._workers: dict[str, Sandbox] = {}

    def dispatch_job(self, diagnosis: JobDiagnosis, trial: Trial) -> Trial:
        # That note is about the manager's own nodes.
        trial = replace(trial, notes=tuple(note for note in trial.notes if note.code != "no-matching-node"))
        rows: list[WorkerVerdict] = []
        pending_copies: list[tuple[Sandbox, str]] = []
        winner = ""
        for row in diagnosis.workers:
            if row.state == "unknown" and not row.cluster_queue:
                row = replace(row, causes=(_build_unread_cause(row.cluster),))
            elif row.state == "waiting" and row.nominated and not winner:
                worker = self._get_worker(row.cluster)
                key, outlook, causes = self._submit_copy(worker, row.cluster, diagnosis)
                attributed = [attribute_to_worker(cause, row.cluster) for cause in causes]
                row = build_worker_row(row.cluster, attributed, row.cluster_queue or "", nominated=True)
                if outlook == "starts":
                    winner = row.cluster
                else:
                    pending_copies.append((worker, key))
            rows.append(row)
        if winner:
            for worker, key in pending_copies:
                worker.delete_jobs([worker.engine.diagnoses[key]])
            if trial.outlook != "starts":  # for a cause that a worker does not clear, such as a scheduling gate
                return replace(trial, workers=tuple(rows))
            causes = next(row.causes for row in rows if row.cluster == winner)
            summary = f'{trial.summary} The worker "{winner}" has room for it.'
            return replace(trial, causes=causes, workers=tuple(rows), summary=summary, outlook="starts")
        # A worker whose answer is unknown may start the job at once, so it outranks one on which the job would wait.
        undecided_rows = [row for row in rows if row.state == "unknown"]
        causes = tuple(combine_candidates(undecided_rows or rows)) if rows else diagnosis.causes
        first = causes[0]
        trial = replace(trial, causes=causes, workers=tuple(rows), who=first.who, stage="checks")
        if first.blocks:
            return replace(trial, state="blocked", outlook="never", summary=f"It would not start: {first.headline}.")
        if first.code == "unknown":
            return replace(trial, outlook="unknown", summary=f"It would get its quota, but {first.headline}.")
        return replace(trial, outlook="waits", summary=f"It would get its quota, and then wait: {first.headline}.")

    def _submit_copy(self, worker: Sandbox, name: str, diagnosis: JobDiagnosis) -> tuple[str, Outlook, Sequence[Cause]]:
        """Return the key, outlook and causes of the job's copy on `worker`."""
        copy = Workload(
            kind="Workload",
            name=f"copy-{diagnosis.key}",
            uid="",
            namespace=diagnosis.namespace,
            queue=diagnosis.local_queue,
            pod_sets=self._manager.engine.get_pod_sets(diagnosis.key),
            priority=diagnosis.priority,
        )
        [(key, trial)] = JobSubmitter(worker, lambda namespace: False, lambda queue: False).submit_jobs([copy])
        copy_diagnosis = worker.engine.diagnoses[key]
        causes = [describe_quota_wait(cause, copy_diagnosis) for cause in trial.causes]
        if trial.outlook not in ("starts", "waits"):
            return key, trial.outlook, causes
        conditions = WorkerConditions(worker, self._get_status(name), copy_diagnosis)
        if unknown := conditions.check_unapplied_config() or conditions.check_topology():
            return key, "unknown", [unknown]
        if wait := conditions.check_admission_block() or conditions.check_queue_head():
            return key, "waits", [wait, *(causes if trial.outlook == "waits" else ())]
        if trial.outlook == "starts":
            return key, "starts", [messages.build_fits_cause()]
        if any(cause.code == "quota-in-use" for cause in causes) and (unknown := conditions.check_preemption()):
            return key, "unknown", [unknown, *causes]
        return key, "waits", causes

    def _get_status(self, name: str) -> WorkerStatus:
        status = self._manager.store.get_object(WorkerStatus, name)
        assert status  # a worker without one has no `waiting` row
        return status

    def _get_worker(self, name: str) -> Sandbox:
        if name not in self._workers:
            store, status = self._manager.store, self._get_status(name)
            usage = dict(status.usage)
            objects = (item for item in store.list_in_all_namespaces(WorkerObject) if item.cluster == name)
            records = [
                replace(record, reported_usage=usage.get(record.name)) if isinstance(record, ClusterQueue) else record
                for record in (decode_record(item.encoded_record) for item in objects)
            ]
            # With no namespace covered, the engine takes each queue's usage from its reported totals.
            coverage = replace(build_config_coverage(status), namespaces=())
            engine = diagnose_snapshot(Snapshot(records, self._manager.engine.now, coverage))
            self._workers[name] = Sandbox(engine, records, check_deadline=self._manager.check_deadline)
        return self._workers[name]


def _build_unread_cause(worker: str) -> Cause:
    headline = f'whether the worker "{worker}" would take it is not known'
    message = f'The job would be offered to the worker cluster "{worker}", which was not read.'
    return build_cause("unknown", "nobody", headline, message, cluster=worker)

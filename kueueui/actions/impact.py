"""Predicts the verdicts after an action, by applying it to a sandbox copy of the diagnosis engine."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from kueueui.actions.base import Task
from kueueui.actions.exceptions import ActionError
from kueueui.mirror.queries import find_record_by_uid
from kueueui.records import jobs
from kueueui.records.base import Record
from kueueui.records.check_result import Change
from kueueui.simulation.check.report import ChangeReport
from kueueui.simulation.check.sandbox import Sandbox
from kueueui.simulation.check.what_if import WhatIf
from kueueui.verdicts.queries.jobs import JobRow
from kueueui.verdicts.sandbox import SandboxRequest
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.simulation_limits import SimulationRefused, acquire_simulation_slot
from kueueui.verdicts.simulation_pool import run_simulation

MAX_OTHER_JOBS = 10


class PreviewRefused(ActionError):
    status, code = 429, "too_many_simulations"


class Impact(NamedTuple):
    jobs: list[Change]
    others: list[Change]  # up to MAX_OTHER_JOBS other jobs in scope whose verdicts would change
    preempts: bool
    is_complete: bool = True  # as in a CheckResult
    depends_on_timing: bool = False


def predict_impact(
    scope: Scope,
    pending_tasks: Sequence[tuple[Task, Record | None]],
    examined_jobs: Sequence[JobRow],
    excluded_keys: Collection[str],
) -> Impact:
    """Return the verdicts of `examined_jobs` before and after `pending_tasks`, and the side effects on other jobs.

    `pending_tasks` pairs each task with its target's current record. `examined_jobs` must be within `scope`. Jobs with
    `excluded_keys` are not reported in `Impact.others`.
    """
    if not examined_jobs:
        return Impact(jobs=[], others=[], preempts=False)
    changed_records = [
        record
        for task, current_record in pending_tasks
        for record in task.action.predict_records(current_record, _find_workload(task))
    ]
    examined_keys = [job.key for job in examined_jobs]
    task_keys = [task.diagnosis.key for task, _ in pending_tasks if task.diagnosis]
    request = SandboxRequest(changed_records, examined_keys)
    try:
        with acquire_simulation_slot(scope) as deadline:
            return run_simulation(partial(_simulate_tasks, request, task_keys, excluded_keys, scope), request, deadline)
    except SimulationRefused as error:
        raise PreviewRefused(str(error)) from None


def _simulate_tasks(
    request: SandboxRequest, task_keys: Sequence[str], excluded_keys: Collection[str], scope: Scope, sandbox: Sandbox
) -> Impact:
    diagnoses = sandbox.engine.diagnoses
    examined_keys = [key for key in request.job_keys if key in diagnoses]
    what_if = WhatIf(sandbox)
    # An action changes a job or its Workload, and the engine needs both.
    sandbox.load_jobs([diagnoses[key] for key in (*examined_keys, *task_keys) if key in diagnoses])
    what_if.apply_changes(request.changed, reconciled_keys=examined_keys)
    report = ChangeReport(what_if, scope.can_see)
    max_count = MAX_OTHER_JOBS + len(excluded_keys) + len(examined_keys)
    changed_keys = (job.key for job in report.list_most_severe_changes(max_count))
    other_keys = (key for key in changed_keys if key not in excluded_keys and key not in examined_keys)
    changes = report.build_changes([*examined_keys, *islice(other_keys, MAX_OTHER_JOBS)])
    return Impact(
        jobs=changes[: len(examined_keys)],
        others=changes[len(examined_keys) :],
        preempts=bool(what_if.scheduler_run.preemptor_keys),
        is_complete=what_if.scheduler_run.is_complete,
        depends_on_timing=bool(what_if.timing_outcomes),
    )


def _find_workload(task: Task) -> jobs.Workload | None:
    record = find_record_by_uid(diagnosis.workload_uid) if (diagnosis := task.diagnosis) else None
    return record if isinstance(record, jobs.Workload) else None

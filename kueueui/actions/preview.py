"""Previews of actions. A preview stores nothing, and sends only dry-run writes to the cluster."""

from collections import Counter
from collections.abc import Sequence
from itertools import batched

from django.conf import settings

from kueueui.actions import executor
from kueueui.actions.action_request import ActionRequest, authorize_any_task, collect_warnings, format_title
from kueueui.actions.base import Task, Write, flatten_tasks
from kueueui.actions.exceptions import ActionError
from kueueui.actions.handlers.create_priority_class import CreatePriorityClass, Rung
from kueueui.actions.impact import predict_impact
from kueueui.actions.preconditions import NOT_PLANNED, build_precondition, encode_plan, load_target_records
from kueueui.actions.requester import Requester
from kueueui.actions.summary import classify_job, summarize_outcomes
from kueueui.formatting import format_count, join_sentences
from kueueui.records.base import Record
from kueueui.records.check_result import INCOMPLETE_MESSAGE, Change
from kueueui.records.verdict import Ref, ResponseStruct
from kueueui.verdicts.queries.filters import select_jobs
from kueueui.verdicts.queries.verdicts import get_progress
from kueueui.verdicts.scope import Scope

MAX_EXAMINED = 50
_QUERY_BATCH_SIZE = 500
PREEMPTION_WARNING = "Kueue would preempt jobs that hold quota now, to make room."
TIMING_WARNING = "Which jobs start or stop depends on timing within Kueue, so the result may differ from this preview."

type _PlanResult = executor.WritePlan | ActionError


class PlannedChange(ResponseStruct, frozen=True):
    action: str
    target: Ref
    writes: list[Write]  # empty if the change is already applied or is refused
    command: str
    refusal: str | None


class Preview(ResponseStruct, frozen=True, kw_only=True, tag="preview"):
    """In a large action only the first objects and jobs are examined."""

    dry_run: bool = True
    action: str
    title: str
    summary: str
    validated: bool  # by a server-side dry run as the actor
    warnings: list[str]
    command: str
    changes: list[PlannedChange]
    total_changes: int
    jobs: list[Change]
    total_jobs: int
    other_jobs: list[Change]  # a sample of the jobs that are affected as a side effect
    classes: list[Rung]  # all priority classes by value, if the action creates one
    up_to: int | None  # pass as `group.up_to` to exclude jobs that changed after the preview
    plan: str | None  # submit it to apply only what this preview covers; None if the dashboard would send nothing
    manual_command: str  # the writes that the dashboard cannot send as the actor


def build_preview(requester: Requester, scope: Scope, request: ActionRequest) -> Preview:
    """Return the preview of `request`, or raise the ActionError that submitting it would raise."""
    revision = get_progress().revision
    tasks = request.build_tasks(scope)
    # With actions disabled, the dashboard's own permissions are irrelevant: the operator only needs the command.
    if settings.KUEUEUI_ACTIONS or not requester.actor.is_operator:
        authorize_any_task(requester.actor, tasks)
    all_tasks = flatten_tasks(tasks)
    mirrored_tasks = list(zip(all_tasks, load_target_records(all_tasks), strict=True))
    # Examine the targets that need a write first, so that those beyond MAX_EXAMINED cannot be the only ones.
    candidates = sorted(
        (
            (task.action.is_applied(record), task)
            for task, record in mirrored_tasks
            if not task.action.is_optional or scope.can_see(task.target.namespace)
        ),
        key=lambda candidate: candidate[0] and len(all_tasks) > MAX_EXAMINED,
    )
    results = _plan_tasks(requester, [task for _, task in candidates[:MAX_EXAMINED]])
    has_unexamined_writes = not all(is_applied for is_applied, _ in candidates[MAX_EXAMINED:])
    plans = [(task, result) for task, result in results if isinstance(result, executor.WritePlan)]
    primary_targets = {task.target for task in tasks}
    if len(tasks) <= MAX_EXAMINED and not any(task.target in primary_targets for task, _ in plans):
        raise next(result for _, result in results if isinstance(result, ActionError))

    affected_ids = {job_id for task in tasks for job_id in task.affected_job_ids}
    visible_keys_by_id = {
        row_id: key
        for ids in batched(affected_ids, _QUERY_BATCH_SIZE, strict=False)
        for row_id, key in select_jobs(scope, {}).filter(id__in=ids).values_list("id", "key")
    }
    planned_ids = dict.fromkeys(job_id for task, _ in plans for job_id in task.affected_job_ids)
    examined_ids = [job_id for job_id in planned_ids if job_id in visible_keys_by_id][:MAX_EXAMINED]
    examined_jobs = list(select_jobs(scope, {}).filter(id__in=examined_ids).order_by("id"))
    pending_tasks = [(task, plan.record) for task, plan in plans if plan.writes]
    impact = predict_impact(scope, pending_tasks, examined_jobs, excluded_keys=set(visible_keys_by_id.values()))

    warnings = collect_warnings(pending_tasks)
    if impact.preempts:
        warnings.append(PREEMPTION_WARNING)
    if impact.depends_on_timing:
        warnings.append(TIMING_WARNING)
    if not impact.is_complete:
        warnings.append(INCOMPLETE_MESSAGE)
    changes = [_build_planned_change(task, result) for task, result in results]
    writes_as_actor = settings.KUEUEUI_ACTIONS and requester.client is not None
    can_apply = settings.KUEUEUI_ACTIONS and (
        any(len(plan.writes) > len(plan.manual_writes) for _, plan in plans)
        or (writes_as_actor and has_unexamined_writes)
    )
    action = tasks[0].action
    return Preview(
        action=request.action_class.slug,
        title=format_title(tasks),
        summary=_format_summary(
            impact.jobs,
            visible_count=len(visible_keys_by_id),
            hidden_count=len(affected_ids) - len(visible_keys_by_id),
            has_writes=bool(pending_tasks) or has_unexamined_writes,
            refused_count=len(results) - len(plans),
        ),
        validated=writes_as_actor,
        warnings=warnings,
        command="\n".join(change.command for change in changes if change.command),
        changes=changes,
        total_changes=len(all_tasks),
        jobs=impact.jobs,
        total_jobs=len(affected_ids),
        other_jobs=impact.others,
        classes=action.rank_classes() if isinstance(action, CreatePriorityClass) else [],
        up_to=revision if request.group else None,
        plan=_encode_plan(mirrored_tasks, results) if can_apply else None,
        manual_command="\n".join(
            task.target.build_kubectl_command(plan.manual_writes) for task, plan in plans if plan.manual_writes
        ),
    )


def _plan_tasks(requester: Requester, tasks: Sequence[Task]) -> list[tuple[Task, _PlanResult]]:
    """Plan each task. If one object of a job is refused, so are its others: a job must not be changed partially."""
    results = [(task, _plan_task(requester, task)) for task in tasks]
    errors_by_job = {task.job: result for task, result in results if task.job and isinstance(result, ActionError)}
    return [
        (task, errors_by_job.get(task.job, result) if task.job and not isinstance(result, ActionError) else result)
        for task, result in results
    ]


def _plan_task(requester: Requester, task: Task) -> _PlanResult:
    try:
        if settings.KUEUEUI_ACTIONS:
            return executor.dry_run_task(requester, task)
        return executor.plan_writes_from_mirror(task)
    except ActionError as error:
        return error


def _encode_plan(
    mirrored_tasks: Sequence[tuple[Task, Record | None]], results: Sequence[tuple[Task, _PlanResult]]
) -> str:
    """Encode the live state of the examined targets, and the mirrored state of the rest."""
    examined = {
        task.target: NOT_PLANNED if isinstance(result, ActionError) else result.precondition for task, result in results
    }
    return encode_plan(
        (task, examined.get(task.target) or build_precondition(task, record)) for task, record in mirrored_tasks
    )


def _build_planned_change(task: Task, result: _PlanResult) -> PlannedChange:
    target = task.target
    writes, error_message = ([], str(result)) if isinstance(result, ActionError) else (result.writes, None)
    return PlannedChange(
        action=task.action.slug,
        target=Ref(target.kind, target.namespace or None, target.name),
        writes=writes,
        command=target.build_kubectl_command(writes),
        refusal=error_message,
    )


def _format_summary(
    jobs: Sequence[Change], visible_count: int, hidden_count: int, has_writes: bool, refused_count: int
) -> str:
    verdicts = (change.after for change in jobs if change.after)
    outcomes = Counter(
        classify_job(verdict.state, verdict.causes[0].code if verdict.causes else "") for verdict in verdicts
    )
    no_writes_summary = (
        "Nothing would be written."
        if refused_count
        else "It is already in the requested state, so nothing would be written."
    )
    return join_sentences(
        summarize_outcomes(outcomes, forecast=True) if has_writes else no_writes_summary,
        refused_count > 0 and not jobs and f"{format_count(refused_count, 'object')} cannot be changed.",
        has_writes and visible_count + hidden_count == 0 and "No job is waiting for this.",
        visible_count > len(jobs) > 0 and f"Not examined: {format_count(visible_count - len(jobs), 'more job')}.",
        hidden_count > 0 and f"It also concerns {format_count(hidden_count, 'job')} in other namespaces.",
    )

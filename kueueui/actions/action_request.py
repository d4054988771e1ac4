"""The registry of actions, and the validation and expansion of an action request into tasks."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from kueueui.accounts.actor import Actor
from kueueui.actions import executor
from kueueui.actions.base import Action, JobAction, Task, flatten_tasks
from kueueui.actions.exceptions import ActionError, InvalidParameters, NotFound
from kueueui.actions.handlers.change_priority_class import ChangePriorityClass
from kueueui.actions.handlers.change_queue import ChangeQueue
from kueueui.actions.handlers.create_local_queue import CreateLocalQueue
from kueueui.actions.handlers.create_priority_class import CreatePriorityClass
from kueueui.actions.handlers.deactivate import Deactivate
from kueueui.actions.handlers.reactivate import Reactivate
from kueueui.actions.handlers.resume_queue import ResumeQueue
from kueueui.actions.parameters import convert_parameters
from kueueui.actions.preconditions import load_target_records
from kueueui.actions.queries import list_job_ids, select_jobs_with_cause
from kueueui.cluster.kinds import resolve_kind_name
from kueueui.formatting import format_count
from kueueui.records.base import FrozenStruct, Record
from kueueui.verdicts.queries.filters import InvalidFilter, select_jobs
from kueueui.verdicts.queries.jobs import decode_diagnosis
from kueueui.verdicts.queries.queue_members import list_queue_heads
from kueueui.verdicts.scope import Scope

MAX_COMMANDS = 50

# Reject blank values: an unset variable in a script must not extend a change to every namespace.
type _OptionalFilter = Annotated[str, msgspec.Meta(pattern=r"[^\s,]")] | None

ACTIONS: dict[str, type[Action]] = {
    action_class.slug: action_class
    for action_class in (
        CreatePriorityClass,
        Reactivate,
        Deactivate,
        ResumeQueue,
        CreateLocalQueue,
        ChangeQueue,
        ChangePriorityClass,
    )
}


class JobGroup(FrozenStruct, frozen=True, forbid_unknown_fields=True):
    """The jobs that have one cause. Each supplies the parameters that name what is to be changed."""

    first_cause: Annotated[str, msgspec.Meta(pattern="^[a-z-]+$")]
    culprit: _OptionalFilter = None
    state: _OptionalFilter = None
    namespace: _OptionalFilter = None
    # The verdict revision of a preview. Jobs that were created or whose verdict changed after it are excluded.
    up_to: Annotated[int, msgspec.Meta(ge=0, le=2**53)] | None = None

    @property
    def filters(self) -> dict[str, str]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value and name != "up_to"}


@dataclass(frozen=True)
class ActionRequest:
    """An action's unvalidated parameters, for one target or for a group of jobs."""

    action_class: type[Action]
    parameters: Mapping[str, Any]
    group: JobGroup | None = None
    from_form: bool = False  # form values are strings, and are coerced to the parameter types
    plan: str | None = None  # from the preview; see `preconditions.py`

    def build_tasks(self, scope: Scope) -> list[Task]:
        """Validate the parameters and return at least one task, or raise ActionError."""
        if "\\u0000" in msgspec.json.encode(self.parameters).decode().replace("\\\\", ""):
            raise InvalidParameters("Parameters must not contain a NUL character (U+0000).")
        if self.group is None:
            return _add_jobs_behind_heads(self._build_action({}).build_tasks(scope), scope)
        if conflicting := [name for name in self.action_class.target_parameters if name in self.parameters]:
            raise InvalidParameters(
                f'"{conflicting[0]}" cannot be combined with "group": each job supplies its own value.'
            )
        if tasks := self._build_group_tasks(self.group, scope):
            return _add_jobs_behind_heads(tasks, scope)
        raise NotFound(f'"group" matches no job that you can access and that {self.action_class.slug} applies to.')

    def _build_group_tasks(self, group: JobGroup, scope: Scope) -> list[Task]:
        try:
            jobs = select_jobs(scope, {name: [value] for name, value in group.filters.items()})
        except InvalidFilter as error:
            raise InvalidParameters(str(error)) from None
        if group.up_to is not None:
            jobs = jobs.filter(revision__lte=group.up_to)
        tasks, seen_actions = [], set()
        for job in jobs.order_by("id"):
            diagnosis = decode_diagnosis(job)
            if (target_parameters := self.action_class.get_target_parameters(diagnosis)) is None:
                continue
            action = self._build_action(target_parameters)
            if isinstance(action, JobAction):
                tasks += action.build_job_tasks(job, diagnosis)
            elif action not in seen_actions:
                seen_actions.add(action)
                tasks += action.build_tasks(scope)
        return tasks

    def _build_action(self, target_parameters: Mapping[str, str]) -> Action:
        parameters = {**target_parameters, **self.parameters}
        if isinstance(kind_name := parameters.get("kind"), str) and (kind := resolve_kind_name(kind_name)):
            parameters["kind"] = kind.name
        return convert_parameters(parameters, self.action_class, strict=not self.from_form)


def _add_jobs_behind_heads(tasks: list[Task], scope: Scope) -> list[Task]:
    """Return `tasks`, where a task on the head of a StrictFIFO queue also affects the jobs behind it."""
    followers = select_jobs_with_cause("behind-queue-head")
    follower_ids: dict[tuple[str, str], tuple[int, ...]] = {}
    for queue_name in {task.job.cluster_queue for task in tasks if task.job}:
        if heads := list_queue_heads(scope, queue_name):
            follower_ids |= dict.fromkeys(heads, list_job_ids(followers.filter(cluster_queue=queue_name)))

    def add_followers(task: Task) -> Task:
        extra_ids = follower_ids.get((task.job.namespace, task.job.workload), ()) if task.job else ()
        return task._replace(affected_job_ids=tuple(dict.fromkeys((*task.affected_job_ids, *extra_ids))))

    return list(map(add_followers, tasks)) if follower_ids else tasks


def authorize_any_task(actor: Actor, tasks: Sequence[Task]) -> None:
    """Raise ActionError if `actor` is authorized for none of `tasks`, checking one task per kind and namespace.

    This only rejects a request early. Each task is authorized again when it is executed.
    """
    errors = []
    representatives = {(task.target.kind, task.target.namespace): task for task in reversed(tasks)}
    for task in representatives.values():
        try:
            return executor.authorize_task(actor, task)
        except ActionError as error:
            errors.append(error)
    raise errors[-1]


def build_kubectl_commands(scope: Scope, tasks: Sequence[Task]) -> str:
    """Return the commands for the first MAX_COMMANDS of `tasks` that have writes, omitting targets outside `scope`."""
    commands: list[str] = []
    all_tasks = flatten_tasks(tasks)
    for task, record in zip(all_tasks, load_target_records(all_tasks), strict=True):
        is_visible = not task.target.namespace or scope.can_see(task.target.namespace)
        if is_visible and not task.action.is_applied(record):
            with suppress(ActionError):
                commands.append(task.target.build_kubectl_command(executor.plan_writes_from_mirror(task).writes))
            if len(commands) == MAX_COMMANDS:
                break
    return "\n".join(commands)


def format_title(tasks: Sequence[Task]) -> str:
    first_task = tasks[0]
    subject_count = len({task.job.id if task.job else task.target for task in tasks})
    if subject_count == 1:
        return first_task.action.describe_change(f"the {first_task.subject}")
    return first_task.action.describe_change(
        format_count(subject_count, "job" if first_task.job else first_task.target.kind)
    )


def collect_warnings(pending_tasks: Iterable[tuple[Task, Record | None]]) -> list[str]:
    """Return the distinct warnings. `pending_tasks` pairs each task that has writes with its current record."""
    warnings: list[str] = []
    for task, record in pending_tasks:
        warnings += task.action.get_warnings(record, task.diagnosis)
        if record and record.managed_by:
            warnings.append(
                f"{record.managed_by} manages the {record.kind} and may undo this change. Make it in the source too."
            )
    return list(dict.fromkeys(warnings))

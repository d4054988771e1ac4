"""Binds the execution of an action to the objects, and the states of those objects, that its preview showed.

A preview returns a plan: an opaque string with one Precondition per target. Submitting the plan restricts the run to
those targets, and every attempt on a target first compares the live object with its Precondition.
"""

import base64
import hashlib
from collections.abc import Iterable, Sequence

import msgspec

from kueueui.actions.base import Precondition, Task, Write
from kueueui.actions.exceptions import InvalidParameters, StalePlan
from kueueui.formatting import format_list
from kueueui.mirror.queries import find_record, load_records_by_uid
from kueueui.records.base import Record

# By the hash of a task's action and target: the state hash and the generation.
type _Plan = dict[int, tuple[int, int]]

# Matches no state. It is given to a target whose change the preview refused.
NOT_PLANNED = Precondition(state_hash=0)


def _compute_hash(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(msgspec.json.encode(values), digest_size=8).digest())


def _compute_task_key(task: Task) -> int:
    return _compute_hash(task.action.slug, task.target.kind, task.target.namespace, task.target.name, task.target.uid)


def build_precondition(task: Task, record: Record | None, generation: int = 0) -> Precondition:
    """Capture the state of `record`, the target of `task`. Omit `generation` for a mirrored record, which has none."""
    return Precondition(_compute_hash(task.action, record and task.action.get_state(record)), generation)


def load_target_records(tasks: Sequence[Task]) -> list[Record | None]:
    """Return the mirrored record of each task's target, in few queries."""
    records_by_uid = {record.uid: record for record in load_records_by_uid({task.target.uid for task in tasks})}
    return [
        records_by_uid.get(target.uid) if target.uid else find_record(target.kind, target.namespace, target.name)
        for target in (task.target for task in tasks)
    ]


def verify_precondition(task: Task, record: Record | None, live: Precondition, writes: Sequence[Write]) -> None:
    """Raise StalePlan if `writes` would change a `record`, whose state is `live`, that `task` was not planned for."""
    expected = task.precondition
    if expected is None or task.action.is_optional:
        return
    if expected == NOT_PLANNED:
        raise StalePlan(f"The preview showed that {task.target} would be left as it is. Preview the action again.")
    may_have_written = bool(expected.resource_version)
    if may_have_written and all(write.subresource for write in writes):
        return  # The task's own spec write changed the state, and only its status writes remain.
    # The versions detect a value that was changed and then restored. Labels do not increment the generation.
    writes_metadata = any(isinstance(write.body, dict) and "metadata" in write.body for write in writes)
    if (
        expected.state_hash != live.state_hash
        or expected.generation not in (0, live.generation)
        or (may_have_written and writes_metadata and expected.resource_version != live.resource_version)
    ):
        state = task.action.get_state(record) if record else {}
        details = format_list(f"{name}: {value}" for name, value in state.items())
        raise StalePlan(
            f"{task.target} changed after this action was planned{f' (now {details})' if details else ''}. "
            "Preview the action again."
        )


def encode_plan(tasks: Iterable[tuple[Task, Precondition]]) -> str:
    plan = {_compute_task_key(task): (value.state_hash, value.generation) for task, value in tasks}
    return base64.urlsafe_b64encode(msgspec.msgpack.encode(plan)).decode()


def restrict_to_plan(tasks: Sequence[Task], encoded_plan: str) -> tuple[list[Task], int]:
    """Return the `tasks` that are in the plan, with their preconditions, and the count of its unmatched targets.

    A job is omitted entirely if any of its required tasks is not in the plan. Raises StalePlan if no task remains.
    """
    try:
        plan = msgspec.msgpack.decode(base64.urlsafe_b64decode(encoded_plan), type=_Plan)
    except ValueError:
        raise InvalidParameters('"plan" must be the unmodified "plan" of a preview.') from None

    def is_planned(task: Task) -> bool:
        required_follow_ups = (follow_up for follow_up in task.follow_ups if not follow_up.action.is_optional)
        return _compute_task_key(task) in plan and all(map(is_planned, required_follow_ups))

    def attach_precondition(task: Task) -> Task:
        return task._replace(
            precondition=Precondition(*plan[_compute_task_key(task)]),
            follow_ups=tuple(map(attach_precondition, filter(is_planned, task.follow_ups))),
        )

    unplanned_job_ids = {task.job.id for task in tasks if task.job and not is_planned(task)}
    planned_tasks = [
        attach_precondition(task)
        for task in tasks
        if is_planned(task) and not (task.job and task.job.id in unplanned_job_ids)
    ]
    if not planned_tasks:
        raise StalePlan(
            "The request no longer selects the objects that its preview showed: they were deleted, replaced or "
            "changed. Preview the action again."
        )
    return planned_tasks, len(plan) - sum(1 + len(task.follow_ups) for task in planned_tasks)

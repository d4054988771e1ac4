"""The change-queue action."""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from kueueui.actions.base import Target, Task, Write, build_workload_target, validate_name
from kueueui.actions.handlers.relabel import RelabelAction, build_label_patch
from kueueui.actions.multikueue import reject_unusable_queue
from kueueui.actions.queries import list_object_names
from kueueui.records.base import QUEUE_LABEL, Record, find_condition
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.jobs import Job, Workload
from kueueui.records.pods import Pod
from kueueui.verdicts.queries.jobs import JobRow
from kueueui.verdicts.scope import Scope


class ChangeQueue(RelabelAction, frozen=True, kw_only=True):
    """Move a pending job to another LocalQueue of its namespace."""

    queue: Annotated[str, Meta(title="New queue", description="A LocalQueue in the job's namespace.")]

    slug = "change-queue"
    title = "Change a job's queue"
    label_key = QUEUE_LABEL
    label_description = "queue"

    def __post_init__(self) -> None:
        validate_name("queue", self.queue, "LocalQueue")

    @classmethod
    def get_suggestions(cls, parameters: Mapping[str, str], scope: Scope) -> dict[str, list[str]]:
        namespace = parameters.get("namespace", "")
        return {"queue": list_object_names("LocalQueue", namespace) if scope.can_see(namespace) else []}

    def describe_change(self, target_description: str) -> str:
        return f'Move {target_description} to the queue "{self.queue}"'

    def build_job_tasks(self, job: JobRow, diagnosis: JobDiagnosis) -> list[Task]:
        *tasks, last_task = super().build_job_tasks(job, diagnosis)
        if self._needs_workload_write(diagnosis):
            # After the labels: if the Workload were admitted first, Kueue's webhook would reject the label change.
            workload_task = Task(self, build_workload_target(job, diagnosis), job, (job.id,))
            last_task = last_task._replace(follow_ups=(workload_task,))
        return [*tasks, last_task]

    def list_required_targets(self, task: Task) -> list[Target]:
        if task.job and (diagnosis := task.diagnosis) and self._needs_workload_write(diagnosis):
            return list(dict.fromkeys([task.target, build_workload_target(task.job, diagnosis)]))
        return [task.target]

    def _needs_workload_write(self, diagnosis: JobDiagnosis) -> bool:
        """Return whether the job has an evicted Workload in another queue. Kueue does not copy the label to it."""
        evicted = find_condition(diagnosis.conditions, "Evicted")
        has_owner = diagnosis.uid != diagnosis.workload_uid
        return bool(evicted and evicted.status) and has_owner and diagnosis.local_queue != self.queue

    def get_value(self, record: Record | None) -> str:
        return record.queue if isinstance(record, Workload) else super().get_value(record)

    def is_applied(self, record: Record | None) -> bool:
        return self.get_value(record) == self.queue

    def plan_writes(self, target: Target, record: Record | None, diagnosis: JobDiagnosis | None) -> list[Write]:
        # A job that was relabelled while evicted can be admitted again in the queue that its Workload still names.
        is_reserved_elsewhere = diagnosis and diagnosis.phase == "reserved" and diagnosis.local_queue != self.queue
        if self.is_applied(record) and not is_reserved_elsewhere:
            return []
        self.require_pending(record, diagnosis)
        self.require_existing("LocalQueue", self.queue, target.namespace)
        reject_unusable_queue(record, self.queue)
        if isinstance(record, Workload):
            return [Write({"spec": {"queueName": self.queue}})]
        return [build_label_patch(QUEUE_LABEL, self.queue)]

    def predict_records(self, record: Record | None, workload: Workload | None) -> list[Record]:
        changed: list[Record] = [replace(workload, queue=self.queue, requests=())] if workload else []
        if isinstance(record, Job | Pod):
            changed.append(replace(record, labels=record.labels | {QUEUE_LABEL: self.queue}))
        return changed

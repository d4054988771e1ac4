"""The create-priority-class action."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta

from kueueui.actions.base import (
    MAX_LABEL_VALUE_LENGTH,
    MAX_OBJECT_NAME_LENGTH,
    Action,
    Target,
    Task,
    Write,
    build_job_target,
    format_current_time,
    validate_name,
)
from kueueui.actions.exceptions import ActionError, InvalidParameters
from kueueui.actions.handlers.touch import Touch
from kueueui.actions.queries import select_jobs_with_cause
from kueueui.diagnosis.rules.priority import POD_PRIORITY_CLASS_KIND, WORKLOAD_PRIORITY_CLASS_KIND
from kueueui.mirror.queries import find_record, load_records
from kueueui.records.base import Record
from kueueui.records.cluster_config import PriorityClass
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.jobs import Workload
from kueueui.records.verdict import Ref, ResponseStruct
from kueueui.verdicts.queries.jobs import decode_diagnosis, join_culprits
from kueueui.verdicts.queries.priority_classes import MISSING_CLASS_CODES
from kueueui.verdicts.queries.triage import STUCK_STATES
from kueueui.verdicts.scope import Scope

MAX_VALUE = 1_000_000_000
MIN_VALUE = -(2**31)


# One priority class in a preview's ranking. The class name is a schema name in the OpenAPI document.
class Rung(ResponseStruct, frozen=True):
    kind: str
    name: str
    value: int
    new: bool = False


class CreatePriorityClass(Action, frozen=True, kw_only=True):
    """Create a class of either kind, and make Kueue retry the jobs that name it at once."""

    kind: Annotated[
        Literal["WorkloadPriorityClass", "PriorityClass"],
        Meta(title="Kind", description="A job's label names the first; a pod's priorityClassName names the second."),
    ] = "WorkloadPriorityClass"
    name: Annotated[str, Meta(title="Name")]
    value: Annotated[int, Meta(title="Value", description="Higher values go first. A job with no class has 0.")]
    description: Annotated[str, Meta(title="Description", max_length=2048)] = ""

    slug = "create-priority-class"
    title = "Create a priority class"
    verb = "create"
    target_parameters = ("name",)

    def __post_init__(self) -> None:
        max_length = MAX_LABEL_VALUE_LENGTH if self.kind == WORKLOAD_PRIORITY_CLASS_KIND else MAX_OBJECT_NAME_LENGTH
        validate_name("name", self.name, self.kind, max_length)
        if self.name.startswith("system-"):
            raise InvalidParameters(f'"name" must not have the reserved prefix "system-", got "{self.name}".')
        if not MIN_VALUE <= self.value <= MAX_VALUE:
            raise InvalidParameters(
                f'"value" must be from {MIN_VALUE:,} to {MAX_VALUE:,}, got {self.value:,}. Higher values are reserved '
                "for system-critical pods."
            )

    def describe_change(self, target_description: str) -> str:
        return f"Create {target_description} with the value {self.value:,}"

    def build_tasks(self, scope: Scope) -> list[Task]:
        rows = select_jobs_with_cause(MISSING_CLASS_CODES[self.kind]).filter(
            culprits__contains=join_culprits([Ref(self.kind, None, self.name)])
        )
        # If the class already exists, its jobs no longer have that cause, but may still wait for Kueue's next retry.
        rows |= select_jobs_with_cause().filter(workload="", priority_class=self.name, state__in=STUCK_STATES)
        blocked_jobs = [(job, diagnosis) for job in rows if self._is_blocking(diagnosis := decode_diagnosis(job))]
        touch = Touch(at=format_current_time("milliseconds"))
        touch_tasks = tuple(Task(touch, build_job_target(job, diagnosis), job) for job, diagnosis in blocked_jobs)
        job_ids = tuple(job.id for job, _ in blocked_jobs)
        return [Task(self, Target(self.kind, "", self.name), affected_job_ids=job_ids, follow_ups=touch_tasks)]

    def _is_blocking(self, diagnosis: JobDiagnosis) -> bool:
        """Return whether the job waits for this class, or for Kueue to retry now that the class exists."""
        references_class = (diagnosis.priority_class_kind, diagnosis.priority_class) == (self.kind, self.name)
        missing_class_cause = MISSING_CLASS_CODES[self.kind], Ref(self.kind, None, self.name)
        awaits_retry = references_class and diagnosis.phase == "unqueued" and not diagnosis.workload
        return awaits_retry or any((cause.code, cause.culprit) == missing_class_cause for cause in diagnosis.causes)

    def plan_writes(self, target: Target, record: Record | None, diagnosis: JobDiagnosis | None) -> list[Write]:
        if record is None:
            optional_fields = {"description": self.description} if self.description else {}
            return [target.build_create_write(value=self.value, **optional_fields)]
        if self.is_applied(record):
            return []
        detail = f" with the value {record.value:,}" if isinstance(record, PriorityClass) else ""
        raise ActionError(
            f'The {self.kind} "{self.name}" already exists{detail}. The console never overwrites a class.'
        )

    def is_applied(self, record: Record | None) -> bool:
        return isinstance(record, PriorityClass) and record.value == self.value

    def predict_records(self, record: Record | None, workload: Workload | None) -> list[Record]:
        return [record or PriorityClass(kind=self.kind, name=self.name, uid=f"new/{self.name}", value=self.value)]

    def get_warnings(self, record: Record | None, diagnosis: JobDiagnosis | None) -> Iterator[str]:
        if record:
            return
        other_kind = (
            POD_PRIORITY_CLASS_KIND if self.kind == WORKLOAD_PRIORITY_CLASS_KIND else WORKLOAD_PRIORITY_CLASS_KIND
        )
        if find_record(other_kind, "", self.name):
            yield f"There is a {other_kind} of the same name. The two are unrelated, which is easy to get wrong."
        if self.kind == POD_PRIORITY_CLASS_KIND:
            preemption_note = " Pods of this class can preempt pods of a lower value." if self.value > 0 else ""
            yield f"The value of a PriorityClass cannot be changed later.{preemption_note}"

    def rank_classes(self) -> list[Rung]:
        """Return the priority classes of both kinds, including the new one, sorted by descending value."""
        classes = (record for record in load_records(kinds=MISSING_CLASS_CODES) if isinstance(record, PriorityClass))
        entries = {(record.kind, record.name): Rung(record.kind, record.name, record.value) for record in classes}
        entries[self.kind, self.name] = Rung(self.kind, self.name, self.value, new=True)
        return sorted(entries.values(), key=lambda entry: (-entry.value, entry.new, entry.name))

"""The change-priority-class action."""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from kueueui.actions.base import Target, Write, validate_name
from kueueui.actions.exceptions import ActionError
from kueueui.actions.handlers.relabel import RelabelAction, build_label_patch
from kueueui.actions.queries import get_served_version, list_object_names
from kueueui.cluster.kinds import KUEUE_GROUP
from kueueui.diagnosis.rules.priority import POD_PRIORITY_CLASS_KIND, WORKLOAD_PRIORITY_CLASS_KIND
from kueueui.mirror.queries import find_record
from kueueui.records.base import KUEUE_PREFIX, PRIORITY_LABEL, Record
from kueueui.records.cluster_config import PriorityClass
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.jobs import Job, Workload
from kueueui.records.pods import Pod
from kueueui.verdicts.scope import Scope


class ChangePriorityClass(RelabelAction, frozen=True, kw_only=True):
    """Give a pending job another WorkloadPriorityClass."""

    priority_class: Annotated[str, Meta(title="New class", description="A WorkloadPriorityClass.")]

    slug = "change-priority-class"
    title = "Change a job's priority class"
    label_key = PRIORITY_LABEL
    label_description = "priority class"

    def __post_init__(self) -> None:
        validate_name("priority_class", self.priority_class, WORKLOAD_PRIORITY_CLASS_KIND)

    @classmethod
    def get_suggestions(cls, parameters: Mapping[str, str], scope: Scope) -> dict[str, list[str]]:
        return {"priority_class": list_object_names(WORKLOAD_PRIORITY_CLASS_KIND)}

    def describe_change(self, target_description: str) -> str:
        return f'Give {target_description} the priority class "{self.priority_class}"'

    def plan_writes(self, target: Target, record: Record | None, diagnosis: JobDiagnosis | None) -> list[Write]:
        if isinstance(record, Workload):
            return self._plan_workload_writes(record, diagnosis)
        ignored_by_workload = bool(
            diagnosis
            and diagnosis.workload
            and diagnosis.priority_class
            and diagnosis.priority_class_kind == POD_PRIORITY_CLASS_KIND
        )
        if self.is_applied(record) and not ignored_by_workload:
            return []
        self.require_pending(record, diagnosis)
        if get_served_version("Workload").endswith("v1beta1"):
            raise ActionError(
                f"The label {PRIORITY_LABEL} is immutable in Kueue releases that serve only v1beta1. Delete the job "
                f'and resubmit it with the class "{self.priority_class}".'
            )
        if diagnosis and ignored_by_workload:
            raise ActionError(
                f'The Workload took its priority from the PriorityClass "{diagnosis.priority_class}", so Kueue would '
                f"ignore the label. Delete the job and resubmit it with the label {PRIORITY_LABEL}."
            )
        self.require_existing(WORKLOAD_PRIORITY_CLASS_KIND, self.priority_class)
        return [build_label_patch(PRIORITY_LABEL, self.priority_class)]

    def get_value(self, record: Record | None) -> str:
        return record.priority_class if isinstance(record, Workload) else super().get_value(record)

    def is_applied(self, record: Record | None) -> bool:
        uses_pod_class = isinstance(record, Workload) and record.priority_class_kind != WORKLOAD_PRIORITY_CLASS_KIND
        return self.get_value(record) == self.priority_class and not uses_pod_class

    def _plan_workload_writes(self, workload: Workload, diagnosis: JobDiagnosis | None) -> list[Write]:
        name = self.priority_class
        if self.is_applied(workload):
            return []
        self.require_pending(workload, diagnosis)
        self.require_existing(WORKLOAD_PRIORITY_CLASS_KIND, name)
        if (value := self._get_class_value()) is None:
            raise ActionError(f'Cannot set spec.priority: the WorkloadPriorityClass "{name}" could not be read.')
        if workload.api_version.endswith("v1beta1"):
            source = KUEUE_PREFIX + "workloadpriorityclass"
            return [Write({"spec": {"priority": value, "priorityClassName": name, "priorityClassSource": source}})]
        reference = {"group": KUEUE_GROUP, "kind": WORKLOAD_PRIORITY_CLASS_KIND, "name": name}
        return [Write({"spec": {"priority": value, "priorityClassRef": reference}})]

    def _get_class_value(self) -> int | None:
        record = find_record(WORKLOAD_PRIORITY_CLASS_KIND, "", self.priority_class)
        return record.value if isinstance(record, PriorityClass) else None

    def predict_records(self, record: Record | None, workload: Workload | None) -> list[Record]:
        name = self.priority_class
        changed: list[Record] = []
        if workload:
            changed.append(
                replace(
                    workload,
                    priority=self._get_class_value(),
                    priority_class=name,
                    priority_class_kind=WORKLOAD_PRIORITY_CLASS_KIND,
                )
            )
        if isinstance(record, Job | Pod):
            changed.append(replace(record, labels=record.labels | {PRIORITY_LABEL: name}))
        return changed

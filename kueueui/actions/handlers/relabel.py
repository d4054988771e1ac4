"""The base class of the actions that change a pending job's queue label or priority class label."""

from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar

from django.db.models import Q
from msgspec import Meta

from kueueui.actions.base import JobAction, Target, Task, Write, build_job_target
from kueueui.actions.exceptions import ActionError
from kueueui.actions.queries import list_object_names, list_pod_group_members
from kueueui.cluster.kinds import resolve_kind_name
from kueueui.diagnosis.state.owner_graph import ADMISSION_GATE
from kueueui.formatting import format_quoted_list, join_sentences
from kueueui.mirror import status
from kueueui.records import jobs
from kueueui.records.base import Record
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.pods import Pod
from kueueui.verdicts.queries.jobs import JobQuerySet, JobRow


class RelabelAction(JobAction, frozen=True, kw_only=True):
    """Patches a label of the job, which Kueue copies to the Workload. A Workload without a job is patched directly."""

    kind: Annotated[str, Meta(title="Kind", description="Such as Job, JobSet or Pod.", max_length=63)]
    name: Annotated[str, Meta(title="Name", max_length=253)]

    target_parameters = ("namespace", "kind", "name")
    label_key: ClassVar[str]
    label_description: ClassVar[str]

    @classmethod
    def get_target_parameters(cls, diagnosis: JobDiagnosis) -> Mapping[str, str]:
        return {"namespace": diagnosis.namespace, "kind": diagnosis.kind, "name": diagnosis.name}

    def filter_jobs(self, jobs: JobQuerySet) -> JobQuerySet:
        by_workload = Q(workload=self.name) & ~Q(workload="") if self.kind == "Workload" else Q()
        return jobs.filter(Q(kind=self.kind.lower(), name=self.name) | by_workload)

    def build_job_tasks(self, job: JobRow, diagnosis: JobDiagnosis) -> list[Task]:
        # Every member of a pod group has the label, and the values must match.
        members = [
            Target("Pod", pod.namespace, pod.name, pod.uid, job.tenant) for pod in list_pod_group_members(diagnosis)
        ]
        return [Task(self, target, job, (job.id,)) for target in members or [build_job_target(job, diagnosis)]]

    def get_value(self, record: Record | None) -> str:
        """Return the label of a job or pod, or the equivalent field of a Workload."""
        return record.labels.get(self.label_key, "") if isinstance(record, jobs.Job | Pod) else ""

    def get_state(self, record: Record) -> dict[str, str]:
        return {self.label_description: self.get_value(record) or "none"}

    def require_pending(self, record: Record | None, diagnosis: JobDiagnosis | None) -> None:
        if diagnosis and diagnosis.phase == "finished":
            raise ActionError(f"The job has ended. Resubmit it with the new {self.label_description}.")
        if isinstance(record, jobs.Workload):
            started = record.admission is not None
        elif isinstance(record, Pod):
            started = ADMISSION_GATE not in record.spec.gates
        else:
            started = not (isinstance(record, jobs.Job) and record.suspended)
        if started or (diagnosis and diagnosis.phase == "reserved"):
            advice = f"Resubmit it with the new {self.label_description}."
            if diagnosis and diagnosis.kind != "Pod":
                advice += " Or deactivate it, which deletes its pods, then make this change and reactivate it."
            raise ActionError(
                f"The job has a quota reservation or has started, and only a pending job's {self.label_description} "
                f"can be changed. {advice}"
            )
        controller_kind = diagnosis.controller.partition("/")[0] if diagnosis else ""
        if (kind := resolve_kind_name(controller_kind)) and kind.owns_pod_groups:
            raise ActionError(
                f"The pods inherit their {self.label_description} from their {controller_kind}. "
                f"Change the label on the {controller_kind} instead."
            )

    def require_existing(self, kind: str, name: str, namespace: str = "") -> None:
        """Raise ActionError if the object does not exist. If `kind` could not be read, assume that it exists."""
        names = list_object_names(kind, namespace)
        if name not in names and kind not in status.get_current_status().coverage.unread:
            location = " in the job's namespace" if namespace else ""
            choices = bool(names) and f"Choose from {format_quoted_list(names)}."
            message = f'{kind} "{name}" not found{location}, so the job could not start.'
            raise ActionError(join_sentences(message, choices))

    def get_warnings(self, record: Record | None, diagnosis: JobDiagnosis | None) -> Iterator[str]:
        if diagnosis and diagnosis.controller:
            controller_kind = diagnosis.controller.partition("/")[0]
            yield f"The next job that its {controller_kind} makes will have the old {self.label_description} again."


def build_label_patch(key: str, value: str) -> Write:
    return Write({"metadata": {"labels": {key: value}}})

"""The deactivate action."""

from collections.abc import Iterator

from msgspec.structs import replace

from kueueui.actions.base import Target, WorkloadAction, Write
from kueueui.actions.exceptions import ActionError
from kueueui.actions.queries import find_pod_owner
from kueueui.diagnosis.render import kubectl
from kueueui.records.base import Record, find_condition
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.jobs import Workload


class Deactivate(WorkloadAction, frozen=True, kw_only=True):
    """Deactivate a Workload, so that it leaves its queue and releases any quota."""

    slug = "deactivate"
    title = "Deactivate a job"

    def describe_change(self, target_description: str) -> str:
        return f"Deactivate {target_description}"

    def plan_writes(self, target: Target, record: Record | None, diagnosis: JobDiagnosis | None) -> list[Write]:
        workload = self.require_unfinished_workload(record, diagnosis)
        if self.is_applied(workload):
            return []
        if diagnosis and _is_admitted(workload):
            _reject_replaceable_pod(diagnosis)
        return [Write({"spec": {"active": False}})]

    def get_state(self, record: Record) -> dict[str, str]:
        if not isinstance(record, Workload):
            return {}
        status = "admitted" if _is_admitted(record) else "quota reserved" if record.admission else "pending"
        return {"active": str(record.active).lower(), "status": status}

    def is_applied(self, record: Record | None) -> bool:
        return isinstance(record, Workload) and not record.active

    def predict_records(self, record: Record | None, workload: Workload | None) -> list[Record]:
        return [replace(workload, active=False, admission=None, conditions=(), checks=())] if workload else []

    def get_warnings(self, record: Record | None, diagnosis: JobDiagnosis | None) -> Iterator[str]:
        # Read `record`, which the precondition is taken from: the diagnosis may not show the admission yet.
        if diagnosis and not diagnosis.orphan and isinstance(record, Workload) and _is_admitted(record):
            if diagnosis.kind == "Pod" and not diagnosis.controller:
                yield "Kueue deletes plain pods to stop them, so there will be nothing to reactivate."
            else:
                yield "The job has been started. Its pods will be deleted, and work that it has not saved is lost."


def _is_admitted(workload: Workload) -> bool:
    admitted = find_condition(workload.conditions, "Admitted")
    return bool(workload.admission and admitted and admitted.status)


def _reject_replaceable_pod(diagnosis: JobDiagnosis) -> None:
    """Raise ActionError for a pod that has its own Workload and a controller, which would replace both."""
    is_pod_group = diagnosis.key != diagnosis.uid
    if diagnosis.kind != "Pod" or is_pod_group or not diagnosis.controller:
        return
    kind, name = find_pod_owner(diagnosis)
    command = kind in ("Deployment", "ReplicaSet") and kubectl.build_kubectl_command(
        "scale", kind.lower(), name, options=["--replicas=0"], namespace=diagnosis.namespace
    )
    raise ActionError(
        f'Deactivating this pod would stop nothing: Kueue would delete it, and the {kind} "{name}" would create '
        f"another with a new, active Workload. Scale down or suspend the {kind} instead.",
        command or "",
    )

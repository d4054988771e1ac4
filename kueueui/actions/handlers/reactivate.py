"""The reactivate action."""

from collections.abc import Iterator

from msgspec.structs import replace

from kueueui.actions.base import Target, WorkloadAction, Write, format_current_time
from kueueui.actions.exceptions import ActionError
from kueueui.actions.multikueue import reject_undispatchable_job
from kueueui.diagnosis.reactivation import build_reactivation_patches, get_deactivation_reason
from kueueui.formatting import format_duration, format_quoted_list
from kueueui.records.base import Record
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.jobs import Workload


class Reactivate(WorkloadAction, frozen=True, kw_only=True):
    """Reactivate a Workload, whether a person or Kueue deactivated it."""

    slug = "reactivate"
    title = "Reactivate a job"
    writes_status = True

    def describe_change(self, target_description: str) -> str:
        return f"Reactivate {target_description}"

    def plan_writes(self, target: Target, record: Record | None, diagnosis: JobDiagnosis | None) -> list[Write]:
        workload = self.require_unfinished_workload(record, diagnosis)
        patches = build_reactivation_patches(workload, format_current_time())
        if patches:
            reject_undispatchable_job(diagnosis)
        # When Kueue releases the quota, it rewrites Requeued=False and the execution time, undoing the reactivation.
        if patches and workload.admission and get_deactivation_reason(workload)[0]:
            raise ActionError(
                f'Kueue is still evicting the job: Workload "{workload.name}" has a quota reservation. Retry after its '
                "pods have terminated."
            )
        return [Write(body, "status" if is_status_patch else "") for body, is_status_patch in patches]

    def get_state(self, record: Record) -> dict[str, str]:
        if not isinstance(record, Workload):
            return {}
        reason = get_deactivation_reason(record)[0]
        return {"active": str(record.active).lower()} | ({"deactivation reason": reason} if reason else {})

    def is_applied(self, record: Record | None) -> bool:
        return isinstance(record, Workload) and not build_reactivation_patches(record)

    def predict_records(self, record: Record | None, workload: Workload | None) -> list[Record]:
        if workload is None:
            return []
        cleared_types = ("DeactivationTarget", "Requeued", *(() if workload.admission else ("Evicted",)))
        conditions = tuple(condition for condition in workload.conditions if condition.type not in cleared_types)
        return [replace(workload, active=True, conditions=conditions, past_execution_seconds=0, requeue_at=None)]

    def get_warnings(self, record: Record | None, diagnosis: JobDiagnosis | None) -> Iterator[str]:
        if not isinstance(record, Workload) or not (reason := get_deactivation_reason(record)[0]):
            return
        if reason == "AdmissionCheck" and record.checks:
            check_names = format_quoted_list(check.name for check in record.checks)
            yield (
                f"The cause may still be there: the job must again pass {check_names}. "
                "Unless the reason for the rejection is fixed, it will be deactivated again."
            )
        elif reason == "RequeuingLimitExceeded":
            yield (
                "The cause may still be there: its pods never became ready. Unless that has been fixed, it will hold "
                "quota through each new attempt and be deactivated again."
            )
        if record.max_execution_seconds and (record.past_execution_seconds or reason == "MaximumExecutionTimeExceeded"):
            yield (
                f"The job gets its whole execution time limit of {format_duration(record.max_execution_seconds)} back. "
                "The limit itself stays, so a run that needs longer will be stopped again."
            )

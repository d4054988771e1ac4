"""The internal touch action, which sets an annotation on a job.

Kueue does not watch priority classes, but it reconciles a job as soon as the job changes.
"""

from kueueui.actions.base import Action, Target, Write
from kueueui.diagnosis.render.kubectl import TOUCH_ANNOTATION
from kueueui.records.base import Record
from kueueui.records.job_diagnosis import JobDiagnosis


class Touch(Action, frozen=True, kw_only=True):
    at: str  # the annotation value; fixed when the task is built, so that a retry is idempotent

    slug = "touch"
    title = "Make Kueue retry"
    is_optional = True
    target_parameters = ()

    def describe_change(self, target_description: str) -> str:
        return f"Make Kueue retry {target_description}"

    def plan_writes(self, target: Target, record: Record | None, diagnosis: JobDiagnosis | None) -> list[Write]:
        return [Write({"metadata": {"annotations": {TOUCH_ANNOTATION: self.at}}})]

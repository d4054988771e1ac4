"""The resume-queue action."""

from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from kueueui.actions.base import Action, Target, Task, Write
from kueueui.actions.exceptions import InvalidParameters, NotFound
from kueueui.actions.queries import (
    get_tenant,
    list_job_ids,
    list_object_names,
    list_visible_cluster_queues,
    select_jobs_with_cause,
)
from kueueui.mirror.queries import find_record
from kueueui.records.base import Record
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.jobs import Workload
from kueueui.records.queues import ClusterQueue, LocalQueue
from kueueui.verdicts.scope import Scope


class ResumeQueue(Action, frozen=True, kw_only=True):
    """Let a ClusterQueue or a LocalQueue that is on hold start jobs again."""

    kind: Annotated[Literal["ClusterQueue", "LocalQueue"], Meta(title="Kind")]
    name: Annotated[str, Meta(title="Name", min_length=1, max_length=253)]
    namespace: Annotated[str, Meta(title="Namespace", description="For a LocalQueue.", max_length=63)] = ""

    slug = "resume-queue"
    title = "Resume a queue"
    target_parameters = ("kind", "name", "namespace")

    def __post_init__(self) -> None:
        if bool(self.namespace) != (self.kind == "LocalQueue"):
            requirement = "is required" if self.kind == "LocalQueue" else "must be empty"
            raise InvalidParameters(f'"namespace" {requirement} when "kind" is {self.kind}.')

    @classmethod
    def get_suggestions(cls, parameters: Mapping[str, str], scope: Scope) -> dict[str, list[str]]:
        if namespace := parameters.get("namespace"):
            return {"name": list_object_names("LocalQueue", namespace) if scope.can_see(namespace) else []}
        return {"name": list_visible_cluster_queues(scope)}

    def describe_change(self, target_description: str) -> str:
        return f"Resume {target_description}"

    def build_tasks(self, scope: Scope) -> list[Task]:
        # A missing queue is reported by plan_writes, after authorization, so that the error cannot reveal queue names.
        queue = find_record(self.kind, self.namespace, self.name)
        if self.namespace:
            stopped_jobs = select_jobs_with_cause("local-queue-stopped").filter(
                namespace=self.namespace, local_queue=self.name
            )
        else:
            stopped_jobs = select_jobs_with_cause("cluster-queue-stopped").filter(cluster_queue=self.name)
        tenant = self.namespace and get_tenant(self.namespace)
        target = Target(self.kind, self.namespace, self.name, queue.uid if queue else "", tenant)
        return [Task(self, target, affected_job_ids=list_job_ids(stopped_jobs))]

    def plan_writes(self, target: Target, record: Record | None, diagnosis: JobDiagnosis | None) -> list[Write]:
        if not isinstance(record, ClusterQueue | LocalQueue):
            raise NotFound(f"{target} not found.")
        return [] if self.is_applied(record) else [Write({"spec": {"stopPolicy": "None"}})]

    def get_state(self, record: Record) -> dict[str, str]:
        return {"stopPolicy": record.stop_policy} if isinstance(record, ClusterQueue | LocalQueue) else {}

    def is_applied(self, record: Record | None) -> bool:
        return isinstance(record, ClusterQueue | LocalQueue) and record.stop_policy == "None"

    def predict_records(self, record: Record | None, workload: Workload | None) -> list[Record]:
        # Clear `active`: the Active condition is stale until Kueue reconciles the queue.
        return [replace(record, stop_policy="None", active=None)] if record else []

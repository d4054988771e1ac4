"""The create-local-queue action."""

from collections.abc import Iterator, Mapping
from typing import Annotated

from msgspec import Meta

from kueueui.actions.base import MAX_OBJECT_NAME_LENGTH, Action, NamespaceParameter, Target, Task, Write, validate_name
from kueueui.actions.exceptions import ActionError, InvalidParameters
from kueueui.actions.queries import get_tenant, list_job_ids, list_visible_cluster_queues, select_jobs_with_cause
from kueueui.diagnosis.rules.workload_creation import NAMESPACE_NAME_LABEL
from kueueui.mirror.queries import find_record
from kueueui.records.base import Record, Selector
from kueueui.records.cluster_config import Namespace
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.jobs import Workload
from kueueui.records.queues import ClusterQueue, LocalQueue
from kueueui.scheduler.label_matching import find_unmet_requirements, is_dns_label
from kueueui.verdicts.scope import Scope


class CreateLocalQueue(Action, frozen=True, kw_only=True):
    """Give a namespace's jobs a way to a ClusterQueue."""

    namespace: NamespaceParameter
    name: Annotated[str, Meta(title="Name")]
    cluster_queue: Annotated[str, Meta(title="ClusterQueue", description="It cannot be changed later.")]

    slug = "create-local-queue"
    title = "Create a LocalQueue"
    verb = "create"
    target_parameters = ("namespace", "name")

    def __post_init__(self) -> None:
        if not is_dns_label(self.namespace):
            raise InvalidParameters(f'"namespace" must be a DNS label, got "{self.namespace}".')
        validate_name("name", self.name, "LocalQueue")
        validate_name("cluster_queue", self.cluster_queue, "ClusterQueue", MAX_OBJECT_NAME_LENGTH)

    @classmethod
    def get_suggestions(cls, parameters: Mapping[str, str], scope: Scope) -> dict[str, list[str]]:
        return {"cluster_queue": list_visible_cluster_queues(scope)}

    def describe_change(self, target_description: str) -> str:
        return f'Create {target_description}, leading to the ClusterQueue "{self.cluster_queue}"'

    def build_tasks(self, scope: Scope) -> list[Task]:
        blocked_jobs = select_jobs_with_cause("local-queue-missing").filter(
            namespace=self.namespace, local_queue=self.name
        )
        target = Target("LocalQueue", self.namespace, self.name, tenant=get_tenant(self.namespace))
        return [Task(self, target, affected_job_ids=list_job_ids(blocked_jobs))]

    def plan_writes(self, target: Target, record: Record | None, diagnosis: JobDiagnosis | None) -> list[Write]:
        if record is None:
            return [target.build_create_write(spec={"clusterQueue": self.cluster_queue})]
        if self.is_applied(record):
            return []
        raise ActionError(f'{target} already exists, and its spec.clusterQueue is not "{self.cluster_queue}".')

    def is_applied(self, record: Record | None) -> bool:
        return isinstance(record, LocalQueue) and record.cluster_queue == self.cluster_queue

    def predict_records(self, record: Record | None, workload: Workload | None) -> list[Record]:
        namespace, name = self.namespace, self.name
        new_queue = LocalQueue(
            kind="LocalQueue",
            namespace=namespace,
            name=name,
            uid=f"new/{namespace}/{name}",
            cluster_queue=self.cluster_queue,
        )
        return [record or new_queue]

    def get_warnings(self, record: Record | None, diagnosis: JobDiagnosis | None) -> Iterator[str]:
        if self.name == "default":
            yield (
                'A LocalQueue named "default" captures every later job of its namespace that names no queue, even one '
                "that would have run without Kueue. Jobs that exist already are left as they are."
            )
        cluster_queue = find_record("ClusterQueue", "", self.cluster_queue)
        if cluster_queue is None:
            yield f'No ClusterQueue "{self.cluster_queue}" is known. The queue will start nothing without it.'
        elif isinstance(cluster_queue, ClusterQueue) and self._is_excluded_by(cluster_queue.namespace_selector):
            yield (
                f'The namespaceSelector of the ClusterQueue "{self.cluster_queue}" does not match the namespace '
                f'"{self.namespace}". The queue will start nothing until an admin changes the selector or the '
                "namespace's labels."
            )

    def _is_excluded_by(self, selector: Selector | None) -> bool:
        """Return whether `selector` is known not to match the namespace. Kueue matches nothing if it is absent."""
        if selector is None:
            return True
        namespace = find_record("Namespace", "", self.namespace)
        labels = namespace.labels if isinstance(namespace, Namespace) else {}
        unmet = find_unmet_requirements(selector, labels | {NAMESPACE_NAME_LABEL: self.namespace})
        # If Namespaces cannot be read, only the name label is known.
        return any(namespace or requirement.key == NAMESPACE_NAME_LABEL for requirement in unmet)

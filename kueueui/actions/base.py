"""Base classes for actions.

An action is an immutable struct of parameters. It expands to one Task per target object, and plans the Writes for each
target from that object's current state. The preview, the kubectl command, the authorization check, the audit entry and
the execution all derive from this one definition, so they cannot disagree.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec
from django.db.models import Q

from kueueui.actions.exceptions import ActionError, InvalidParameters, NotFound
from kueueui.actions.queries import get_served_version
from kueueui.cluster import kinds
from kueueui.diagnosis.render import kubectl
from kueueui.formatting import format_quoted_list
from kueueui.records.base import FrozenStruct, Record
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.jobs import Workload
from kueueui.records.verdict import ResponseStruct
from kueueui.scheduler.label_matching import is_label_value, is_object_name
from kueueui.verdicts.queries.filters import select_jobs
from kueueui.verdicts.queries.jobs import JobQuerySet, JobRow, decode_diagnosis
from kueueui.verdicts.scope import Scope

MAX_LABEL_VALUE_LENGTH = 63
MAX_OBJECT_NAME_LENGTH = 253

NamespaceParameter = Annotated[str, msgspec.Meta(title="Namespace", max_length=63)]


class Write(ResponseStruct, frozen=True):
    """A manifest to create, a merge patch, or, as a list, a JSON patch."""

    body: dict[str, Any] | list[dict[str, Any]]
    subresource: str = ""


class Target(FrozenStruct, frozen=True):
    """Identifies the Kubernetes object that a task creates or patches."""

    kind: str
    namespace: str
    name: str
    uid: str = ""  # from the mirror; empty for an object to create
    tenant: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}" if self.namespace else f"{self.kind} {self.name}"

    def build_kubectl_command(self, writes: Iterable[Write]) -> str:
        """Return the command for `writes`, or "" if there are none or the target's name is not valid for kubectl."""
        return kubectl.join_commands(map(self._build_write_command, writes)) or ""

    def _build_write_command(self, write: Write) -> str | None:
        body = write.body
        if isinstance(body, dict) and not self.uid:
            fields = {key: value for key, value in body.items() if key not in ("apiVersion", "kind", "metadata")}
            return kubectl.build_create_command(body["apiVersion"], self.kind, self.name, self.namespace, **fields)
        resource = kinds.get_kind(self.kind).resource
        return kubectl.build_patch_command(resource, self.name, body, self.namespace, bool(write.subresource))

    def build_create_write(self, **fields: Any) -> Write:
        metadata = {"name": self.name} | ({"namespace": self.namespace} if self.namespace else {})
        return Write({"apiVersion": get_served_version(self.kind), "kind": self.kind, "metadata": metadata, **fields})


class Precondition(FrozenStruct, frozen=True):
    """The state of a target that a task was planned for. See `preconditions.py`."""

    state_hash: int
    generation: int = 0  # metadata.generation; 0 until the live object has been read
    resource_version: str = ""  # stored only when a write is about to be sent


class Task(NamedTuple):
    """One action on one object."""

    action: Action
    target: Target
    job: JobRow | None = None  # the job that the target belongs to
    affected_job_ids: tuple[int, ...] = ()  # primary keys of the jobs whose verdicts should change
    follow_ups: tuple[Task, ...] = ()  # run only after this task succeeds
    precondition: Precondition | None = None

    @property
    def subject(self) -> Target:
        """The object to name in titles: the job that the user submitted, or else the target."""
        diagnosis = self.diagnosis
        return build_job_target(self.job, diagnosis) if self.job and diagnosis else self.target

    @property
    def diagnosis(self) -> JobDiagnosis | None:
        return decode_diagnosis(self.job) if self.job else None


class Action(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base class of all actions. A subclass's fields are its parameters, and its docstring is shown to users."""

    slug: ClassVar[str]
    title: ClassVar[str]
    verb: ClassVar[str] = "patch"
    writes_status: ClassVar[bool] = False  # status writes can be sent without impersonating the actor
    is_optional: ClassVar[bool] = False  # a follow-up that is harmless in any state, and that its run can do without
    target_parameters: ClassVar[tuple[str, ...]]  # identify the target; in a group request, each job supplies them

    def describe_change(self, target_description: str) -> str:
        """Return an imperative title. `target_description` is, for example, "the Job team/train" or "4 Jobs"."""
        raise NotImplementedError

    def build_tasks(self, scope: Scope) -> list[Task]:
        raise NotImplementedError

    def plan_writes(self, target: Target, record: Record | None, diagnosis: JobDiagnosis | None) -> list[Write]:
        """Return the writes that bring `record`, the target's current state, to the desired state.

        Must be idempotent: return no writes if the change is already applied. Raises ActionError if the state of
        `record` rules the change out.
        """
        raise NotImplementedError

    def get_state(self, record: Record) -> dict[str, str]:
        """Return the fields of `record` that determine the action's effect, by display name.

        They are the precondition of the writes, and the previous values in the audit log.
        """
        return {}

    def is_applied(self, record: Record | None) -> bool:
        """Return whether `record` needs no write. Called for every target of a group, so it must not run queries."""
        return False

    def list_required_targets(self, task: Task) -> list[Target]:
        """Return the objects that the actor must be authorized to write before `task` may write to any of them."""
        return [task.target]

    def predict_records(self, record: Record | None, workload: Workload | None) -> list[Record]:
        """Return the changed records after the writes and Kueue's reconciliation. `workload` is the job's Workload."""
        return []

    def get_warnings(self, record: Record | None, diagnosis: JobDiagnosis | None) -> Iterable[str]:
        return ()

    @classmethod
    def get_target_parameters(cls, diagnosis: JobDiagnosis) -> Mapping[str, str] | None:
        """Return the target parameters for one job of a group, or None if the action does not apply to the job."""
        actions = (remedy.action for cause in diagnosis.causes for remedy in cause.remedies)
        return next((action.parameters for action in actions if action and action.name == cls.slug), None)

    @classmethod
    def get_suggestions(cls, parameters: Mapping[str, str], scope: Scope) -> dict[str, list[str]]:
        """Return autocomplete values by parameter name. `parameters` holds the form's current values."""
        return {}


class JobAction(Action, frozen=True, kw_only=True):
    """An action on a job or its Workload. The job is looked up within the actor's scope."""

    namespace: NamespaceParameter

    def filter_jobs(self, jobs: JobQuerySet) -> JobQuerySet:
        raise NotImplementedError

    def build_job_tasks(self, job: JobRow, diagnosis: JobDiagnosis) -> list[Task]:
        raise NotImplementedError

    def build_tasks(self, scope: Scope) -> list[Task]:
        job = self.filter_jobs(select_jobs(scope, {}).filter(namespace=self.namespace)).order_by("-id").first()
        if job is None:
            # The message is constant, so that a job outside the scope is indistinguishable from a missing one.
            raise NotFound("No job matches the parameters in the namespaces that you can access.")
        return self.build_job_tasks(job, decode_diagnosis(job))


class WorkloadAction(JobAction, frozen=True, kw_only=True):
    workload: Annotated[
        str, msgspec.Meta(title="Job", description="Its name, kind/name, or its Workload's name.", max_length=317)
    ]

    target_parameters = ("namespace", "workload")

    @classmethod
    def get_target_parameters(cls, diagnosis: JobDiagnosis) -> Mapping[str, str]:
        return {"namespace": diagnosis.namespace, "workload": diagnosis.workload}

    def filter_jobs(self, jobs: JobQuerySet) -> JobQuerySet:
        kind_name, _, name = self.workload.rpartition("/")
        kind = (resolved.name if (resolved := kinds.resolve_kind_name(kind_name)) else kind_name).lower()
        if kind in ("", "workload") and (matches := jobs.filter(Q(workload=name) & ~Q(workload=""))).exists():
            return matches
        matches = jobs.filter(name=name, **({"kind": kind} if kind else {}))
        if len(matching_kinds := sorted(set(matches.values_list("kind", flat=True)))) > 1:
            choices = format_quoted_list((f"{kind}/{name}" for kind in matching_kinds), conjunction="or")
            raise InvalidParameters(f'"workload" matches jobs of several kinds. Use {choices}.')
        return matches

    def build_job_tasks(self, job: JobRow, diagnosis: JobDiagnosis) -> list[Task]:
        target = build_workload_target(job, diagnosis) if diagnosis.workload else build_job_target(job, diagnosis)
        return [Task(self, target, job, (job.id,))]

    def require_unfinished_workload(self, record: Record | None, diagnosis: JobDiagnosis | None) -> Workload:
        if not isinstance(record, Workload):
            raise ActionError("The job has no Workload, so spec.active cannot be set.")
        if diagnosis and diagnosis.phase == "finished":
            raise ActionError(f'The job of Workload "{record.name}" has ended. Resubmit the job to run it again.')
        return record


def flatten_tasks(tasks: Sequence[Task]) -> list[Task]:
    """Return `tasks`, and then all of their follow-ups."""
    return [*tasks, *(follow_up for task in tasks for follow_up in task.follow_ups)]


def build_job_target(job: JobRow, diagnosis: JobDiagnosis) -> Target:
    return Target(diagnosis.kind, diagnosis.namespace, diagnosis.name, diagnosis.uid, job.tenant)


def build_workload_target(job: JobRow, diagnosis: JobDiagnosis) -> Target:
    return Target("Workload", diagnosis.namespace, diagnosis.workload, diagnosis.workload_uid, job.tenant)


def validate_name(parameter: str, name: str, kind: str, max_length: int = MAX_LABEL_VALUE_LENGTH) -> None:
    """Raise InvalidParameters unless `name`, the value of `parameter`, is a valid name for an object of `kind`.

    By default the name must also be a valid label value, because jobs reference queues and classes by label.
    """
    if not is_object_name(name) or (max_length <= MAX_LABEL_VALUE_LENGTH and not is_label_value(name)):
        raise InvalidParameters(
            f'"{parameter}" must be a valid {kind} name: 1 to {max_length} lower-case letters, digits, "-" and ".", '
            f'starting and ending with a letter or digit. Got "{name}".'
        )


def format_current_time(precision: str = "seconds") -> str:
    """Return the current time as an RFC 3339 timestamp in UTC."""
    return datetime.now(UTC).isoformat(timespec=precision).replace("+00:00", "Z")

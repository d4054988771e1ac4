"""The Integration type, and the structs and Job fields that several frameworks share."""

from typing import Any, NamedTuple

from kueueui.cluster.kinds import Kind, get_kind
from kueueui.cluster.normalize.metadata import (
    Normalizer,
    RecordFields,
    add_metadata_fields,
    convert_time,
    find_true_condition,
)
from kueueui.cluster.schema.base import ApiObject, ApiStruct, ConditionState, Int32, Time
from kueueui.cluster.schema.pods import PodTemplate


class Integration(NamedTuple):
    """One job kind, its allowlist, and the function that converts a decoded object to a record."""

    kind: Kind
    schema: type[ApiObject]
    normalize: Normalizer


def build_job_kind(name: str, group: str, **overrides: Any) -> Kind:
    """Build a job Kind with the conventional plural and framework name. `overrides` sets any other Kind field."""
    defaults: dict[str, Any] = {"plural": f"{name.lower()}s", "framework": f"{group}/{name.lower()}"}
    return Kind(name, group, is_job=True, **defaults | overrides)


class ReplicaSpec(ApiStruct, frozen=True):
    replicas: Int32 = 1
    template: PodTemplate = PodTemplate()


class PodCounts(ApiStruct, frozen=True):
    active: Int32 = 0
    ready: Int32 = 0


class JobStatus(PodCounts, frozen=True):
    """The union of the status fields of Job, JobSet and Kubeflow's kinds, which use the same names."""

    conditions: tuple[ConditionState, ...] = ()
    start_time: Time = None
    completion_time: Time = None
    replicated_jobs_status: tuple[PodCounts, ...] = ()
    replica_statuses: dict[str, PodCounts] = {}


class JobObject(ApiObject, frozen=True):
    """Base class for kinds whose status follows the conventions of the batch Job."""

    status: JobStatus = JobStatus()


def add_job_fields(job: ApiObject, fields: RecordFields) -> RecordFields:
    """Add the Job record's fields that come from the kind and the metadata to `fields`, and return `fields`."""
    kind = get_kind(fields["kind"])
    fields["framework"] = kind.framework
    fields["resource"] = kind.plural
    if deleted_at := job.metadata.deletion_timestamp:
        fields["deleted_at"] = convert_time(deleted_at)
    if kind.queued_unit:
        fields["is_parent"] = True
        fields["queued_unit"] = kind.queued_unit
    if kind.long_running:
        fields["long_running"] = True
    return add_metadata_fields(job.metadata, fields)


def add_job_and_status_fields(job: JobObject, fields: RecordFields) -> RecordFields:
    """Like `add_job_fields`, and also add the outcome, the start and finish times and the pod counts."""
    status = job.status
    terminal = find_true_condition(status.conditions, "Complete", "Completed", "Succeeded", "Failed")
    # A batch Job gets one of these, irreversibly, while its remaining pods terminate.
    if terminal := terminal or find_true_condition(status.conditions, "FailureTarget", "SuccessCriteriaMet"):
        fields["outcome"] = "Failed" if terminal.type in ("Failed", "FailureTarget") else "Succeeded"
        fields["finished_at"] = convert_time(status.completion_time or terminal.last_transition_time)
    if status.start_time:
        fields["started_at"] = convert_time(status.start_time)
    if replica_counts := status.replicated_jobs_status or status.replica_statuses.values():
        fields["active_pods"] = sum(counts.active for counts in replica_counts)
        fields["ready_pods"] = sum(counts.ready for counts in replica_counts)
    elif status.active:
        fields["active_pods"] = status.active
        fields["ready_pods"] = status.ready
    return add_job_fields(job, fields)

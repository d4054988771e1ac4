"""Deployment, StatefulSet and LeaderWorkerSet. Kueue queues their pods, through its pod integration."""

from kueueui.cluster.integrations.base import Integration, ReplicaSpec, add_job_fields, build_job_kind
from kueueui.cluster.normalize.metadata import RecordFields
from kueueui.cluster.normalize.pods import build_pod_set
from kueueui.cluster.schema.base import ApiObject, ApiStruct, Int32
from kueueui.cluster.schema.pods import PodTemplate
from kueueui.records.jobs import Job
from kueueui.records.pods import PodSet


class ReplicatedStatus(ApiStruct, frozen=True):
    ready_replicas: Int32 = 0


class ReplicatedObject(ApiObject, frozen=True):
    """A Deployment or a StatefulSet."""

    spec: ReplicaSpec = ReplicaSpec()
    status: ReplicatedStatus = ReplicatedStatus()


class LeaderWorkerTemplate(ApiStruct, frozen=True):
    size: Int32 = 1
    leader_template: PodTemplate | None = None
    worker_template: PodTemplate = PodTemplate()


class LeaderWorkerSetSpec(ApiStruct, frozen=True):
    replicas: Int32 = 1
    leader_worker_template: LeaderWorkerTemplate = LeaderWorkerTemplate()


class LeaderWorkerSet(ApiObject, frozen=True):
    spec: LeaderWorkerSetSpec = LeaderWorkerSetSpec()


def build_pod_sets(spec: ReplicaSpec) -> tuple[PodSet]:
    return (build_pod_set("main", spec.template, spec.replicas),)


def normalize_replicated_object(parent: ReplicatedObject, fields: RecordFields) -> Job:
    fields["has_ready_replicas"] = parent.status.ready_replicas > 0
    return Job(**add_job_fields(parent, fields), pod_sets=build_pod_sets(parent.spec))


def normalize_leader_worker_set(parent: LeaderWorkerSet, fields: RecordFields) -> Job:
    """The record has the pod sets of one group, because Kueue creates one Workload per group."""
    group = parent.spec.leader_worker_template
    pod_sets: tuple[PodSet, ...]
    if group.leader_template:
        pod_sets = (
            build_pod_set("leader", group.leader_template),
            build_pod_set("worker", group.worker_template, group.size - 1),
        )
    else:
        pod_sets = (build_pod_set("main", group.worker_template, group.size),)
    return Job(**add_job_fields(parent, fields), pod_sets=pod_sets, group_count=parent.spec.replicas)


_DEPLOYMENT = build_job_kind(
    "Deployment",
    "apps",
    framework="deployment",
    short_names=("deploy",),
    queued_unit="Pod",
    intermediate_kind="ReplicaSet",
    long_running=True,
)
_STATEFUL_SET = build_job_kind(
    "StatefulSet", "apps", framework="statefulset", short_names=("sts",), queued_unit="PodGroup", long_running=True
)
_LEADER_WORKER_SET = build_job_kind(
    "LeaderWorkerSet",
    "leaderworkerset.x-k8s.io",
    short_names=("lws",),
    queued_unit="PodGroups",
    intermediate_kind="StatefulSet",
    long_running=True,
)
INTEGRATIONS: tuple[Integration, ...] = (
    Integration(_DEPLOYMENT, ReplicatedObject, normalize_replicated_object),
    Integration(_STATEFUL_SET, ReplicatedObject, normalize_replicated_object),
    Integration(_LEADER_WORKER_SET, LeaderWorkerSet, normalize_leader_worker_set),
)

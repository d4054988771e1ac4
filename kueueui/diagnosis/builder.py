"""Mutable builder for one JobDiagnosis."""

import hashlib
import re

from msgspec import msgpack
from msgspec.structs import replace

from kueueui.diagnosis.attribution import resolve_attribution
from kueueui.diagnosis.registry import RULES_BY_PHASE, RulePhase
from kueueui.diagnosis.render.redaction import (
    redact_other_namespaces,
    redact_queue_suggestion,
    remove_preemption_details,
)
from kueueui.diagnosis.rules.flavors import NodeConstraints
from kueueui.diagnosis.rules.priority import Priority, list_other_classes
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.owner_graph import (
    CLUSTER_CONFIG_KINDS,
    DiagnosisTarget,
    OwnerGraph,
    TargetRecord,
    get_controller,
)
from kueueui.diagnosis.summary import get_cause_rank
from kueueui.records.base import (
    Condition,
    FlavorResource,
    FlavorResourceQuantities,
    MilliQuantity,
    OwnerReference,
    ResourceList,
    Timestamp,
)
from kueueui.records.cluster_config import Namespace
from kueueui.records.job_diagnosis import (
    EvictionHistory,
    JobDiagnosis,
    Phase,
    ReadinessDeadline,
    ScaleUp,
    Stall,
    TopologyUsage,
    WorkloadRequest,
)
from kueueui.records.jobs import Job, Workload
from kueueui.records.pods import PodSet, PodSpec
from kueueui.records.queues import ClusterQueue
from kueueui.records.verdict import Cause, Note, Ref, WorkerVerdict
from kueueui.scheduler.pod_requests import sum_usage_by_resource

# A diagnosis that reads another target depends on the key (TARGET_PREFIX, that target's key).
TARGET_PREFIX = "target"
_PREEMPTOR_UID_PATTERN = re.compile(r"\(UID: ([^,)]+)")


def parse_preemptor_uid(message: str) -> str:
    """Return the UID of the preempting Workload from an Evicted condition's `message`, or ""."""
    match = _PREEMPTOR_UID_PATTERN.search(message)
    return match[1] if match else ""


def compute_workload_usage(workload: Workload) -> FlavorResourceQuantities:
    """Return the quota that `workload` holds: its assigned usage, minus that of its reclaimable pods."""
    reclaimable_counts = dict(workload.reclaimable)
    pod_counts = {pod_set.name: pod_set.count for pod_set in workload.pod_sets}
    usage: dict[FlavorResource, MilliQuantity] = {}
    for assignment in workload.admission.assignments if workload.admission else ():
        name = assignment.pod_set
        pod_count = pod_counts.get(name, 0)
        assigned_count = pod_count if assignment.count is None else assignment.count
        active_count = max(0, pod_count - reclaimable_counts.get(name, 0)) if name in pod_counts else assigned_count
        for flavor_resource, quantity in assignment.usage:
            if active_count < assigned_count:
                quantity = quantity * active_count // assigned_count
            usage[flavor_resource] = usage.get(flavor_resource, 0) + quantity
    return tuple(sorted(usage.items()))


def find_target(store: ObjectStore, owner_graph: OwnerGraph, uid: str) -> DiagnosisTarget | None:
    """Return the target that covers the Workload or pod with `uid`, and make the running diagnosis depend on it."""
    for key in owner_graph.iter_owner_keys(uid):
        store.dependencies.current_reads.add((TARGET_PREFIX, key))
        if target := owner_graph.get_target(key):
            return target
    return None


class DiagnosisBuilder:
    """Accumulates the causes, notes and fields of one target's JobDiagnosis."""

    def __init__(self, store: ObjectStore, owner_graph: OwnerGraph, target: DiagnosisTarget) -> None:
        # All are annotated, since mypy checks the registry's rules before it has inferred their types.
        self.store: ObjectStore = store
        self.owner_graph: OwnerGraph = owner_graph
        self.target: DiagnosisTarget = target
        self.record: TargetRecord = target.record
        workload = target.workload
        self.workload: Workload | None = workload
        self.conditions = {condition.type: condition for condition in workload.conditions} if workload else {}
        self.queue: ClusterQueue | None = None  # the object named by `cluster_queue`, once resolved
        self.pod_sets: tuple[PodSet, ...] = ()
        self.priority: Priority = Priority(None)

        # Each of these becomes the JobDiagnosis field of the same name.
        self.causes: list[Cause] = []
        self.notes: list[Note] = []
        self.phase: Phase = "unqueued"
        self.local_queue = ""
        self.cluster_queue = ""
        self.requests: ResourceList = ()
        self.workload_request: WorkloadRequest | None = None
        self.usage: FlavorResourceQuantities = ()
        self.topology_usage: TopologyUsage = ()
        self.scale_up: ScaleUp | None = None
        self.queued_at: Timestamp | None = None
        self.inadmissible = False
        self.retry_at: Timestamp | None = None
        self.reserved_at: Timestamp | None = None
        self.started_at: Timestamp | None = None
        self.finished_at: Timestamp | None = None
        self.outcome = ""
        self.pods_ready = False
        self.readiness_deadline: ReadinessDeadline | None = None
        self.evicting = False
        self.preempted_at: Timestamp | None = None
        self.preemptor_uid = ""
        self.preemptor: Ref | None = None
        self.evictions: EvictionHistory | None = None
        self.stall: Stall | None = None
        self.orphan = False
        self.has_no_pods = False
        self.is_dispatched = False
        self.workers: tuple[WorkerVerdict, ...] = ()

    def get_true_condition(self, type_: str) -> Condition | None:
        """Return the Workload's condition of type `type_` if its status is True."""
        condition = self.conditions.get(type_)
        return condition if condition and condition.status else None

    def add_causes(self, *causes: Cause | None) -> None:
        """Append `causes`, ignoring None."""
        for cause in causes:
            if cause:
                self.causes.append(cause)

    def run_registered_rules(self, phase: RulePhase) -> None:
        """Append the causes of the rules that the registry lists for `phase`."""
        for rule in RULES_BY_PHASE[phase]:
            if result := rule(self):
                self.causes += [result] if isinstance(result, Cause) else result

    def read_workload(self, workload: Workload) -> None:
        """Set the fields that come directly from the spec and status of `workload`."""
        self.pod_sets = workload.pod_sets
        self.local_queue = workload.queue
        self.priority = Priority(workload.priority or 0, workload.priority_class, workload.priority_class_kind)
        self.queued_at = workload.created_at
        if evicted := self.get_true_condition("Evicted"):
            self._read_eviction(evicted)
        if workload.admission:
            admitted = self.get_true_condition("Admitted")
            self.cluster_queue = workload.admission.cluster_queue
            # Kueue reclaims the quota of each pod that succeeds, but a finished job is described by its whole size.
            is_shrunk = workload.reclaimable and self.get_true_condition("Finished")
            self.usage = compute_workload_usage(replace(workload, reclaimable=()) if is_shrunk else workload)
            self.requests = sum_usage_by_resource(self.usage)
            self.reserved_at = workload.reserved_at
            self.started_at = admitted.transitioned_at if admitted else None

    def _read_eviction(self, evicted: Condition) -> None:
        policy = self.store.config.pods_ready
        requeues_by_eviction_time = not (policy and policy.requeues_by_creation_time)
        if evicted.reason == "AdmissionCheck" or (evicted.reason == "PodsReadyTimeout" and requeues_by_eviction_time):
            self.queued_at = evicted.transitioned_at
        if evicted.reason == "Preempted":
            self.preempted_at = evicted.transitioned_at
            self.preemptor_uid = parse_preemptor_uid(evicted.message)
            if preemptor := find_target(self.store, self.owner_graph, self.preemptor_uid):
                self.preemptor = preemptor.ref

    def _get_time_limit(self, spec: PodSpec | None) -> float | None:
        """Return the smaller of the Workload's remaining execution time and activeDeadlineSeconds, where set."""
        workload, record = self.workload, self.record
        remaining = None
        if workload and workload.max_execution_seconds:
            remaining = workload.max_execution_seconds - workload.past_execution_seconds
        deadline = record.deadline_seconds if isinstance(record, Job) else spec and spec.deadline_seconds
        return min(remaining, deadline) if remaining and deadline else remaining or deadline or None

    def build_diagnosis(self) -> JobDiagnosis:
        target, record, workload, pod_sets = self.target, self.record, self.workload, self.pod_sets
        job = target.owner or record
        controller = None if target.owner else get_controller(record)
        namespace = self.store.get_object(Namespace, record.namespace)
        spec = pod_sets[0].spec if pod_sets else None
        long_running = (
            (job.kind == "Pod" and spec is not None and spec.restarts_always)
            or (isinstance(job, Job | OwnerReference) and job.long_running)
            or (controller is not None and controller.long_running)
        )
        owner, sweep = resolve_attribution(target, pod_sets, controller)
        kind, name = (record is workload and workload.expected_job) or (job.kind, job.name)
        causes = self.causes
        if len(causes) > 1:
            unique_causes = {(cause.code, cause.message): cause for cause in causes}
            causes = sorted(unique_causes.values(), key=lambda cause: get_cause_rank(cause.code, cause.blocks))
        redacted_causes = tuple([_redact_cause(cause, record.namespace) for cause in causes])
        conditions = tuple(map(_remove_message_details, self.conditions.values()))
        redacted_conditions = tuple([_redact_message(condition, record.namespace) for condition in conditions])
        return JobDiagnosis(
            key=target.key,
            kind=kind,
            namespace=record.namespace,
            name=name,
            uid=job.uid,
            api_version=job.api_version,
            tenant=namespace.uid if namespace else record.namespace,
            phase=self.phase,
            created_at=record.created_at,
            labels=record.labels,
            workload=workload.name if workload else "",
            workload_uid=workload.uid if workload else "",
            local_queue=self.local_queue,
            cluster_queue=self.cluster_queue,
            priority=self.priority.value,
            priority_class=self.priority.name,
            priority_class_kind=self.priority.kind,
            other_classes=list_other_classes(record.labels, pod_sets, self.priority),
            causes=redacted_causes,
            unredacted_causes={
                redacted.message: original
                for redacted, original in zip(redacted_causes, map(_remove_message_details, causes), strict=True)
                if redacted != original
            },
            notes=tuple(dict.fromkeys(self.notes)),
            conditions=redacted_conditions,
            unredacted_conditions=() if conditions == redacted_conditions else conditions,
            requests=self.requests,
            pod_count=sum([pod_set.count for pod_set in pod_sets]),
            workload_request=self.workload_request,
            constraints_digest=_digest_constraints(pod_sets) if self.workload_request else "",
            usage=self.usage,
            topology_usage=self.topology_usage,
            scale_up=self.scale_up,
            queued_at=self.queued_at,
            inadmissible=self.inadmissible,
            retry_at=self.retry_at,
            reserved_at=self.reserved_at,
            started_at=self.started_at,
            finished_at=self.finished_at,
            deleted_at=workload.deleted_at if workload else None,
            past_run_seconds=workload.past_execution_seconds if workload else 0,
            outcome=self.outcome,
            pods_ready=self.pods_ready,
            readiness_deadline=self.readiness_deadline,
            evicting=self.evicting,
            preempted_at=self.preempted_at,
            preemptor_uid=self.preemptor_uid,
            preemptor=self.preemptor,
            evictions=self.evictions,
            stall=self.stall,
            orphan=self.orphan,
            has_no_pods=self.has_no_pods,
            is_dispatched=self.is_dispatched,
            worker_cluster=workload.worker_cluster if workload else "",
            workers=self.workers,
            long_running=long_running,
            time_limit=self._get_time_limit(spec),
            generate_name=getattr(record, "generate_name", ""),
            controller=f"{controller.kind}/{controller.name}" if controller else "",
            image=spec.containers[0].image if spec and spec.containers else "",
            owner=owner,
            sweep=sweep,
        )


def _digest_constraints(pod_sets: tuple[PodSet, ...]) -> str:
    constraints = [NodeConstraints.from_spec(pod_set.spec, pod_set.topology) for pod_set in pod_sets]
    return hashlib.blake2b(msgpack.encode(constraints), digest_size=6).hexdigest()


def _remove_message_details[StructT: (Cause, Condition)](struct: StructT) -> StructT:
    message = remove_preemption_details(struct.message)
    return struct if message == struct.message else replace(struct, message=message)


def _redact_cause(cause: Cause, namespace: str) -> Cause:
    """Return `cause` as the readers of `namespace` may see it."""
    if any(
        ref.namespace and ref.namespace != namespace for ref in cause.objects if ref.kind not in CLUSTER_CONFIG_KINDS
    ):
        cause = replace(cause, objects=tuple(ref for ref in cause.objects if ref.namespace in (None, namespace)))
    return redact_queue_suggestion(_redact_message(cause, namespace))


def _redact_message[StructT: (Cause, Condition)](struct: StructT, namespace: str) -> StructT:
    """Return `struct` without the names from namespaces other than `namespace` in its message."""
    message = redact_other_namespaces(struct.message, namespace)
    return struct if message == struct.message else replace(struct, message=message)

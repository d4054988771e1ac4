"""A job as it is submitted, and its state as Kueue's controllers change it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kueueui.sample.generator.objects import GPU, JsonObject, build_condition, build_uid
from kueueui.scheduler.snapshot import WorkloadInfo


class Refusal(NamedTuple):
    """The QuotaReserved condition of a Workload that cannot be admitted. Only a "Pending" one is in its queue."""

    reason: Literal["Pending", "Inadmissible", "AdmissionGated"]
    message: str


class Deactivation(NamedTuple):
    cause: Literal["", "AdmissionCheck", "MaximumExecutionTimeExceeded"]
    message: str


@dataclass(frozen=True)
class JobSpec:
    namespace: str
    name: str
    owner: str
    pool: str = "h100"  # selected by a node label
    pod_count: int = 1
    gpu_count: int = 8  # of each pod
    core_count: int = 0  # of each pod; 0 to derive it from `gpu_count`
    memory_gib: int = 0  # likewise
    required_level: str = ""  # the node label of the topology domain that must hold all pods
    kind: Literal["Job", "StatefulSet", "PyTorchJob"] = "Job"
    queue: str = "batch"
    priority_class: str = "normal"
    pod_priority_class: str = ""
    sweep: str = ""
    image_tag: str = "2026.11"
    tolerates_spot: bool = False
    admission_gate: str = ""
    submitted_at: int = 0
    run_seconds: int | None = None  # from the latest quota reservation to `ending`; None if it outlasts the sample
    ending: Literal["Succeeded", "Failed"] | Deactivation = "Succeeded"
    has_workload: bool = True
    refusal: Refusal | None = None
    pod_fault: Literal["", "ImagePullBackOff", "CrashLoopBackOff", "Unschedulable"] = ""

    @property
    def uid(self) -> str:
        return build_uid(self.kind, self.namespace, self.name)

    @property
    def scarce_request(self) -> tuple[str, int]:
        """The resource that limits the pods on a node, and one pod's amount of it."""
        return (GPU, self.gpu_count) if self.gpu_count else ("cpu", self.core_count)

    @property
    def workload_name(self) -> str:
        return f"{self.kind.lower()}-{self.name}-{self.uid[:5]}"

    @property
    def workload_uid(self) -> str:
        return build_uid("Workload", self.namespace, self.workload_name)


@dataclass(eq=False)
class JobState:
    spec: JobSpec
    created_at: int
    workload: WorkloadInfo | None = None  # None if it is in no ClusterQueue
    conditions: dict[str, JsonObject] = field(default_factory=dict)  # of the Workload, by type
    admission: WorkloadInfo | None = None  # with its usage; a finished Workload keeps it
    node_names: list[str] = field(default_factory=list)  # of its pods
    started_at: int | None = None
    suspended_at: int | None = None  # by the latest eviction
    ends_at: int | None = None
    finished_at: int | None = None
    past_run_seconds: int = 0
    eviction_counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # by reason and underlying cause
    is_active: bool = True

    def set_condition(self, condition_type: str, status: bool, now: int, reason: str, message: str) -> None:
        """As in Kubernetes, the transition time changes only with `status`."""
        previous, condition = (
            self.conditions.get(condition_type),
            build_condition(condition_type, status, now, reason, message),
        )
        if previous and previous["status"] == condition["status"]:
            condition["lastTransitionTime"] = previous["lastTransitionTime"]
        self.conditions[condition_type] = condition

    def mark_unready(self, now: int) -> None:
        self.set_condition("PodsReady", False, now, "WaitForStart", "Not all pods are ready or succeeded")

    def reserve_quota(self, admission: WorkloadInfo, now: int) -> None:
        self.admission = admission
        self.ends_at = None if self.spec.run_seconds is None else now + self.spec.run_seconds
        message = f"Quota reserved in ClusterQueue {admission.cluster_queue}"
        self.set_condition("QuotaReserved", True, now, "QuotaReserved", message)
        for condition_type in ("Evicted", "Preempted"):
            if (previous := self.conditions.get(condition_type)) and previous["status"] == "True":
                self.set_condition(condition_type, False, now, "QuotaReserved", f"Previously: {previous['message']}")

    def start_pods(self, node_names: list[str], now: int) -> None:
        self.node_names, self.started_at = node_names, now
        self.set_condition("Admitted", True, now, "Admitted", "The workload is admitted")
        if not self.spec.pod_fault:
            message = "All pods reached readiness and the workload is running"
            self.set_condition("PodsReady", True, now, "Started", message)

    def finish_run(self, now: int) -> None:
        if isinstance(ending := self.spec.ending, Deactivation):
            reason = f"DeactivatedDueTo{ending.cause}" if ending.cause else "Deactivated"
            self.is_active = False
            self.eviction_counts["Deactivated", ending.cause] += 1
            self._release_quota(now, reason, ending.message, is_requeued=False)
            if ending.cause == "MaximumExecutionTimeExceeded":
                message = ending.message.partition(" due to ")[2]
                self.set_condition("DeactivationTarget", True, now, ending.cause, message)
            return
        self.finished_at, self.ends_at, self.node_names = now, None, []
        has_failed = ending == "Failed"
        message = (
            "Job has reached the specified backoff limit" if has_failed else "Reached expected number of succeeded pods"
        )
        self.set_condition("Finished", True, now, ending, message)

    def mark_preempted(self, now: int, reason: str, message: str) -> None:
        self.eviction_counts["Preempted", reason] += 1
        self.set_condition("Preempted", True, now, reason, message)
        self._release_quota(now, "Preempted", message, is_requeued=True)

    def _release_quota(self, now: int, reason: str, message: str, is_requeued: bool) -> None:
        self.set_condition("Evicted", True, now, reason, message)
        self.set_condition("QuotaReserved", False, now, "Pending", message)
        self.set_condition("Requeued", is_requeued, now, reason, message)
        if self.started_at is not None:
            self.past_run_seconds += now - self.started_at
            self.suspended_at = now
            self.set_condition("Admitted", False, now, "NoReservation", "The workload has no reservation")
            self.mark_unready(now)
        self.admission = self.started_at = self.ends_at = None
        self.node_names = []

"""Groups jobs, pods, Workloads and events into diagnosis targets.

One verdict covers several objects, which arrive in any order and any of which may be unread. Each record is therefore
indexed under an owner key that is computed from that record alone: its owner's UID, or "namespace/name" for a pod
group. A target is assembled from the index on demand.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from kueueui.diagnosis.render.kubectl import WORKLOAD_RESOURCE
from kueueui.records.base import (
    KUEUE_PREFIX,
    POD_GROUP_NAME_KEY,
    QUEUE_LABEL,
    MalformedObject,
    OwnerReference,
    find_condition,
)
from kueueui.records.jobs import Event, Job, Workload
from kueueui.records.pods import Pod
from kueueui.records.verdict import Ref
from kueueui.scheduler.label_matching import is_label_value, is_object_name

type TargetRecord = Job | Pod | Workload | MalformedObject

ADMISSION_GATE = KUEUE_PREFIX + "admission"
SLICE_REPLACEMENT_KEY = KUEUE_PREFIX + "workload-slice-replacement-for"
PREBUILT_WORKLOAD_KEY = KUEUE_PREFIX + "prebuilt-workload-name"
ENDED_PHASES = ("Succeeded", "Failed")  # of a pod
CLUSTER_CONFIG_KINDS = frozenset(
    {"AdmissionCheck", "ClusterQueue", "Cohort", "LocalQueue", "ResourceFlavor", "Topology", "WorkloadPriorityClass"}
    | {"ConfigMap", "Lease", "LimitRange", "Namespace", "Node", "PriorityClass", "ResourceQuota", "RuntimeClass"}
    | {"MultiKueueCluster", "MultiKueueConfig", "WorkerObject", "WorkerStatus"}
    | {"DeviceClass", "ResourceClaimTemplate", "ResourceSlice"}
    | {"ClusterTrainingRuntime", "ProvisioningRequestConfig", "TrainingRuntime"}
)
_MAX_OWNER_DEPTH = 10


@dataclass(slots=True)
class DiagnosisTarget:
    """The records that share one verdict."""

    key: str
    record: TargetRecord  # the job or first pod; the Workload, if the job is not among the records
    owner: OwnerReference | None = None  # the job, if it is not among the records
    workload: Workload | None = None
    queued_pods: list[Pod] = field(default_factory=list)  # set for a plain pod or a pod group

    @property
    def job(self) -> Job | None:
        return self.record if isinstance(self.record, Job) else None

    @property
    def ref(self) -> Ref:
        job = self.owner or self.record
        return Ref(job.kind, self.record.namespace, job.name)

    @property
    def resource(self) -> str:
        """The kubectl resource name of the target's kind, or "" if no command may name it."""
        # Anyone who can create a Workload can make its owner reference name any object, such as a Node.
        if self.owner and not self.owner.is_job:
            return ""
        job = self.owner or self.record
        group = job.api_version.rpartition("/")[0]
        if job.kind == "Workload":
            return WORKLOAD_RESOURCE
        return job.kind.lower() + (f".{group}" if group not in ("", "batch") else "")

    @property
    def parent(self) -> tuple[str, str] | None:
        """The resource and name of the StatefulSet or LeaderWorkerSet that Kueue reads in place of these pods."""
        pod = self.record
        if not isinstance(pod, Pod) or not is_prebuilt_by_kueue(pod) or not (owner := get_controller(pod)):
            return None
        name = pod.labels.get("leaderworkerset.sigs.k8s.io/name")
        return ("leaderworkerset", name) if name else ("statefulset", owner.name)

    @property
    def annotated_object(self) -> tuple[str, str]:
        """The resource and name of the object whose annotations Kueue reads."""
        return self.parent or (self.resource, self.ref.name)


def get_label_or_annotation(record: Job | Pod | Workload, key: str) -> str:
    """Return the value of `key`, for the keys that Kueue accepts as either a label or an annotation."""
    return record.labels.get(key) or record.annotations.get(key, "")


def is_prebuilt_by_kueue(record: Job | Pod) -> bool:
    """Return whether Kueue creates the prebuilt Workload, as for the pods of a StatefulSet or LeaderWorkerSet."""
    return (
        bool(get_label_or_annotation(record, PREBUILT_WORKLOAD_KEY))
        and KUEUE_PREFIX + "pod-suspending-parent" in record.annotations
    )


def get_controller(record: TargetRecord) -> OwnerReference | None:
    for owner in record.owners:
        if owner.controller:
            return owner
    return None


def is_finished(workload: Workload) -> bool:
    finished = find_condition(workload.conditions, "Finished")
    return bool(finished and finished.status)


def is_workload_slice(workload: Workload) -> bool:
    """Return whether `workload` is one of the successive Workloads of an elastic job."""
    return (
        workload.annotations.get(KUEUE_PREFIX + "elastic-job") == "true"
        or SLICE_REPLACEMENT_KEY in workload.annotations
    )


def has_ended(pod: Pod) -> bool:
    return pod.phase in ENDED_PHASES


def _is_queued(pod: Pod) -> bool:
    if ADMISSION_GATE in pod.spec.gates or pod.labels.get(KUEUE_PREFIX + "managed") == "true":
        return True
    return QUEUE_LABEL in pod.labels and not pod.owners


def _get_owner_key(record: TargetRecord | Event) -> str:
    """Return the owner UID or pod group key under which `record` is indexed, or "" if it has neither."""
    if isinstance(record, Event):
        return record.involved_object.uid
    owner = get_controller(record)
    if isinstance(record, Pod) and _is_queued(record):
        group = get_label_or_annotation(record, POD_GROUP_NAME_KEY)
        return f"{record.namespace}/{group}" if group and (is_label_value(group) or is_object_name(group)) else ""
    if record.kind == "Workload" and (owner is None or owner.owns_pod_groups):
        is_group_workload = isinstance(record, Workload) and KUEUE_PREFIX + "is-group-workload" in record.annotations
        if is_group_workload or any(owner.kind == "Pod" or owner.owns_pod_groups for owner in record.owners):
            return f"{record.namespace}/{record.name}"
        return record.labels.get(KUEUE_PREFIX + "job-uid", "")
    return owner.uid if owner else ""


class OwnerGraph:
    """An index of records by owner. `dirty_keys` collects the keys whose target may have changed."""

    def __init__(self) -> None:
        self.dirty_keys: set[str] = set()
        self._records: dict[str, TargetRecord | Event] = {}  # by UID
        self._owner_keys: dict[str, str] = {}  # by UID
        # Both by owner key, then by UID. Workloads are not among the dependents.
        self._workloads: dict[str, dict[str, Workload | MalformedObject]] = defaultdict(dict)
        self._dependents: dict[str, dict[str, TargetRecord | Event]] = defaultdict(dict)

    def put_record(self, record: TargetRecord | Event) -> None:
        uid = record.uid
        self.remove_record(uid)
        self._records[uid] = record
        if owner_key := _get_owner_key(record):
            self._owner_keys[uid] = owner_key
            if record.kind == "Workload":
                self._workloads[owner_key][uid] = record  # type: ignore[assignment]
            else:
                self._dependents[owner_key][uid] = record
        self._mark_dirty(record, owner_key)

    def get_record(self, uid: str) -> TargetRecord | Event | None:
        return self._records.get(uid)

    def remove_record(self, uid: str) -> None:
        if record := self._records.pop(uid, None):
            owner_key = self._owner_keys.pop(uid, "")
            self._mark_dirty(record, owner_key)
            if owner_key:
                index = self._workloads if record.kind == "Workload" else self._dependents
                del index[owner_key][uid]
                if not index[owner_key]:
                    del index[owner_key]

    def _mark_dirty(self, record: TargetRecord | Event, owner_key: str) -> None:
        if record.kind == "Workload" and owner_key:
            # A Workload may replace a sibling as the job's main Workload, and affects whether child jobs are targets.
            self.dirty_keys.update(self._workloads[owner_key])
            self._mark_child_jobs_dirty(owner_key)
        elif not isinstance(record, Event):
            self.dirty_keys.add(record.uid)
            self._mark_child_jobs_dirty(record.uid)
        for _ in range(_MAX_OWNER_DEPTH):
            if not owner_key:
                break
            self.dirty_keys.add(owner_key)
            owner_key = self._owner_keys.get(owner_key, "")

    def _mark_child_jobs_dirty(self, uid: str) -> None:
        if uid in self._dependents:
            self.dirty_keys.update(record.uid for record in self._iter_descendants(uid) if isinstance(record, Job))

    def _iter_descendants(self, uid: str, depth: int = 0) -> Iterator[TargetRecord | Event]:
        for record in self._dependents.get(uid, {}).values():
            yield record
            if record.uid in self._dependents and depth < _MAX_OWNER_DEPTH:
                yield from self._iter_descendants(record.uid, depth + 1)

    def list_pods(self, target: DiagnosisTarget) -> list[Pod]:
        pods = target.queued_pods or (
            record for record in self._iter_descendants(target.key) if isinstance(record, Pod)
        )
        return sorted(pods, key=lambda pod: pod.name)

    def list_events(self, target: DiagnosisTarget) -> list[Event]:
        events = (record for record in self._iter_descendants(target.key) if isinstance(record, Event))
        return sorted(events, key=lambda event: (event.last_seen, event.name))

    def list_object_events(self, uid: str) -> list[Event]:
        """Return the Events about the one object with `uid`, oldest first."""
        events = (record for record in self._dependents.get(uid, {}).values() if isinstance(record, Event))
        return sorted(events, key=lambda event: (event.last_seen, event.name))

    def iter_owner_keys(self, uid: str) -> Iterator[str]:
        """Yield `uid` and its transitive owner keys, nearest first: the possible keys of the record's target."""
        for _ in range(_MAX_OWNER_DEPTH):
            if uid:
                yield uid
                uid = self._owner_keys.get(uid, "")

    def get_target(self, key: str) -> DiagnosisTarget | None:
        """Return the target with `key`, or None. A job is a target even if it is unrelated to Kueue."""
        record = self._records.get(key)
        main_workload = self._find_main_workload(key)
        workload = main_workload if isinstance(main_workload, Workload) else None
        if isinstance(main_workload, MalformedObject):
            return DiagnosisTarget(key, main_workload, owner=get_controller(main_workload))
        if record is None or isinstance(record, Event):
            return self._get_target_without_job(key, workload)
        owner_key = self._owner_keys.get(key, "")
        if record.kind == "Workload":
            workload = record if isinstance(record, Workload) else None
            is_secondary = (
                workload
                and self._find_main_workload(owner_key) is not workload
                and not (is_finished(workload) or is_workload_slice(workload))
            )
            return DiagnosisTarget(key, record, workload=workload) if not owner_key or is_secondary else None
        if isinstance(record, Pod):
            is_plain_pod = workload or (_is_queued(record) and not owner_key)
            return DiagnosisTarget(key, record, workload=workload, queued_pods=[record]) if is_plain_pod else None
        if workload is None and owner_key and self._has_managed_parent(record):
            return None
        return DiagnosisTarget(key, record, workload=workload)

    def list_workloads(self, target: DiagnosisTarget) -> list[Workload]:
        return [item for item in self._workloads.get(target.key, {}).values() if isinstance(item, Workload)]

    def _find_main_workload(self, key: str) -> Workload | MalformedObject | None:
        """Return one Workload of owner `key`, preferring unfinished, then with reserved quota, then newest."""
        workloads = self._workloads.get(key)
        if not workloads or len(workloads) == 1:
            return next(iter(workloads.values())) if workloads else None

        def get_precedence(workload: Workload | MalformedObject) -> tuple[bool, bool, float, str]:
            if isinstance(workload, MalformedObject):
                return False, False, 0, workload.name
            return not is_finished(workload), workload.admission is not None, workload.created_at, workload.name

        return max(workloads.values(), key=get_precedence)

    def _get_target_without_job(self, key: str, workload: Workload | None) -> DiagnosisTarget | None:
        """Return the target for a pod group, or for a Workload whose job is not among the records."""
        if "/" in key and key in self._dependents:
            pods = [record for record in self._dependents[key].values() if isinstance(record, Pod)]
            pods.sort(key=lambda pod: pod.name)
            if pods:
                return DiagnosisTarget(key, pods[0], workload=workload, queued_pods=pods)
        if workload is None:
            return None
        owner = get_controller(workload) or min(workload.owners, key=lambda reference: reference.name, default=None)
        return DiagnosisTarget(key, workload, owner=owner, workload=workload)

    def _has_managed_parent(self, record: TargetRecord) -> bool:
        for _ in range(_MAX_OWNER_DEPTH):
            if (owner := get_controller(record)) is None:
                break
            parent = self._records.get(owner.uid)
            if not isinstance(parent, Job):
                return owner.uid in self._workloads or owner.creates_jobs
            if not parent.is_parent and (
                QUEUE_LABEL in parent.labels or parent.suspended or owner.uid in self._workloads
            ):
                return True
            record = parent
        return False

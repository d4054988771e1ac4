"""Emulates Kueue's controllers on a disposable Engine: creates, admits and evicts Workloads."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count

from msgspec.structs import replace

from kueueui.diagnosis.engine import Engine
from kueueui.diagnosis.feasibility import WorkloadShape, check_feasibility
from kueueui.diagnosis.rules.admission_check_status import passes_at_once
from kueueui.diagnosis.rules.queue_resolution import resolve_queue
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.owner_graph import PREBUILT_WORKLOAD_KEY, get_label_or_annotation
from kueueui.records.base import Condition, FlavorResource, FlavorResourceQuantities, OwnerReference, Record, Timestamp
from kueueui.records.job_diagnosis import JobDiagnosis, WorkloadRequest
from kueueui.records.jobs import Admission, AdmissionCheckState, Job, PodSetAssignment, Workload
from kueueui.records.pods import Pod
from kueueui.records.queues import ClusterQueue, PendingOrder, ReportedUsage
from kueueui.records.snapshot import Changes
from kueueui.scheduler.flavor_assigner import Assignment
from kueueui.simulation.check.extrapolation import (
    Extrapolation,
    build_admission_extrapolation,
    build_eviction_extrapolation,
)
from kueueui.simulation.estimates.job_cache import SimulatedJobCache

type RecordLoader = Callable[[Sequence[JobDiagnosis]], Iterable[Record]]

# Added to the creation time of each new Workload, so that Workloads are queued in submission order.
_CREATION_INTERVAL_SECONDS = 0.001
# Kueue creates no Workload for a job that has one of these causes.
_NO_WORKLOAD_CODES = frozenset(
    {
        "integration-disabled",
        "namespace-not-managed",
        "prebuilt-workload-missing",
        "pod-group-incomplete",
        "queue-label-missing",
        "workload-invalid",
        "gated-but-unmanaged",
        "workload-name-taken",
    }
)


def can_create_workload(diagnosis: JobDiagnosis) -> bool:
    if diagnosis.workload or diagnosis.phase != "unqueued" or diagnosis.priority is None:
        return False
    # A cause whose culprit is Kueue's ConfigMap may hide one of these codes.
    return not any(
        cause.code in _NO_WORKLOAD_CODES
        or (cause.code == "unknown" and cause.culprit and cause.culprit.kind == "ConfigMap")
        for cause in diagnosis.causes
    )


class Sandbox:
    """Applies hypothetical changes to `engine` without advancing its clock."""

    def __init__(
        self,
        engine: Engine,
        records: Iterable[Record],
        load_records: RecordLoader = lambda diagnoses: (),
        check_deadline: Callable[[], None] = lambda: None,
        simulated_jobs: SimulatedJobCache | None = None,
    ) -> None:
        """Only the ClusterQueues in `records` are used.

        Their reported usage accounts for Workloads that could not be read, so it is updated on every change, as Kueue
        would. `load_records` returns the records of jobs that `engine` has only as stored diagnoses. `check_deadline`
        is called frequently, and may raise to abort the simulation.
        """
        self.engine, self.store, self.check_deadline = engine, engine.store, check_deadline
        self.simulated_jobs = simulated_jobs or SimulatedJobCache()
        engine.pin_release()
        engine.observe_changes()
        engine.store.set_derived("is simulation", True)
        self._load_records = load_records
        self._reported_usage = {
            record.name: record.reported_usage
            for record in records
            if isinstance(record, ClusterQueue) and record.reported_usage
        }
        # By ClusterQueue: the changes of reported usage that the engine has yet to receive.
        self._pending_deltas: Counter[str] = Counter()
        self._usage_deltas: dict[str, Counter[FlavorResource]] = defaultdict(Counter)
        self._workload_updates: dict[str, list[Callable[[Workload], Workload]]] = {}  # by key
        self._provisional_keys: set[str] = set()
        self._sequence = count(1)
        # The order from Kueue's visibility API cannot include jobs that exist only in the sandbox.
        self.apply_records(removed=[order.uid for order in self.store.list_objects(PendingOrder)])

    def apply_records(self, *changed: Record, removed: Sequence[str] = ()) -> None:
        """Create or replace the `changed` records, and delete those whose UIDs are in `removed`."""
        self.check_deadline()
        records = [self._attach_reported_usage(record) for record in (*self._pop_outdated_queues(), *changed)]
        if records or removed:
            # Reusing `engine.now` keeps the age of Kueue's Lease unchanged.
            self.engine.apply_changes(Changes(self.engine.now, self.store.coverage, records, removed))

    def load_jobs(self, diagnoses: Collection[JobDiagnosis]) -> None:
        """Replace stored diagnoses by their jobs' records, so that the engine diagnoses them again on each change."""
        records = self._load_missing_records(diagnoses)
        for job in diagnoses:
            self._provisional_keys.discard(job.key)
            for update in self._workload_updates.pop(job.key, ()):
                if workload := self.get_workload(job, records):
                    records[workload.uid] = update(workload)
        if records:
            self.apply_records(*records.values())

    def add_workload_update(self, key: str, update: Callable[[Workload], Workload]) -> None:
        """Apply `update` to the Workload of the job with `key`, when that job is next passed to `load_jobs`."""
        self._workload_updates.setdefault(key, []).append(update)

    def update_diagnoses(self, diagnoses: Iterable[JobDiagnosis], extrapolation: Extrapolation) -> None:
        """Like `load_jobs`, but only the first job of each group is loaded, and the others' results are provisional."""
        groups = defaultdict(list)
        for job in diagnoses:
            groups[None if self._has_records(job) else extrapolation.get_group(job)].append(job)
        self.load_jobs([*groups.pop(None, ()), *(group[0] for group in groups.values())])
        provisional, dissimilar = {}, []
        for first, *others in groups.values():
            sample = self.engine.diagnoses.get(first.key)
            for job in others:
                if result := sample and extrapolation.extrapolate_diagnosis(job, sample):
                    provisional[job.key] = result
                else:
                    dissimilar.append(job)
        self.load_jobs(dissimilar)
        if provisional:
            self._provisional_keys.update(provisional)
            self.engine.replace_diagnoses(provisional)
            self.engine.apply_changes(Changes(self.engine.now, self.store.coverage))

    def finalize_diagnoses(self, keys: Iterable[str]) -> None:
        """Diagnose those of the jobs whose diagnosis is provisional."""
        self.load_jobs([self.engine.diagnoses[key] for key in keys if key in self._provisional_keys])

    def _load_missing_records(self, diagnoses: Iterable[JobDiagnosis]) -> dict[str, Record]:
        """Return the records, by UID, of the jobs that the engine has only as stored diagnoses."""
        unloaded = {job.key: job for job in diagnoses if not self._has_records(job)}
        return {record.uid: record for record in self._load_records(list(unloaded.values()))} if unloaded else {}

    def _has_records(self, diagnosis: JobDiagnosis) -> bool:
        target = self.engine.get_target(diagnosis.key)
        return bool(target and not target.owner and (target.workload or not diagnosis.workload))

    def _attach_reported_usage(self, record: Record) -> Record:
        if isinstance(record, ClusterQueue):
            return replace(record, reported_usage=self._reported_usage.get(record.name))
        return record

    def _update_reported_usage(
        self,
        queue_name: str,
        *,
        pending_delta: int,
        reserved: FlavorResourceQuantities = (),
        released: FlavorResourceQuantities = (),
    ) -> None:
        """Adjust a ClusterQueue's reported usage. The next `apply_records` passes it to the engine."""
        self._pending_deltas[queue_name] += pending_delta
        deltas = self._usage_deltas[queue_name]
        for key, amount in reserved:
            deltas[key] += amount
        for key, amount in released:
            deltas[key] -= amount

    def _pop_outdated_queues(self) -> Iterator[ClusterQueue]:
        """Add the accumulated deltas to the reported usage, and yield the ClusterQueues that they concern."""
        while self._pending_deltas:
            name, pending_delta = self._pending_deltas.popitem()
            previous = self._reported_usage.get(name, ReportedUsage())
            totals = Counter(dict(previous.reserved)) + self._usage_deltas.pop(name)  # drops what is not positive
            pending_count = max(0, previous.pending + pending_delta)
            self._reported_usage[name] = ReportedUsage(tuple(sorted(totals.items())), pending_count)
            if queue := self.store.get_object(ClusterQueue, name):
                yield queue

    def get_workload(self, diagnosis: JobDiagnosis, records: Mapping[str, Record] = {}) -> Workload | None:
        """Look first in `records`, which are by UID and not yet applied."""
        if isinstance(workload := records.get(diagnosis.workload_uid), Workload):
            return workload
        return self.store.get_object(Workload, diagnosis.workload, diagnosis.namespace)

    def delete_jobs(self, diagnoses: Sequence[JobDiagnosis]) -> None:
        """Delete jobs with their Workloads and pods, and release their quota."""
        self.load_jobs(diagnoses)
        removed = []
        for diagnosis in diagnoses:
            self._update_reported_usage(
                diagnosis.cluster_queue,
                pending_delta=-1 if diagnosis.phase == "queued" else 0,
                released=diagnosis.usage if diagnosis.phase == "reserved" else (),
            )
            target = self.engine.get_target(diagnosis.key)
            removed += [
                diagnosis.uid,
                diagnosis.workload_uid,
                *(pod.uid for pod in (target.queued_pods if target else ())),
            ]
        self.apply_records(removed=removed)

    def create_workloads(self, diagnoses: Sequence[JobDiagnosis]) -> None:
        """Create the Workload of each job in order, or let the job adopt its prebuilt Workload."""
        self.load_jobs(diagnoses)
        adopted, created = [], []
        for diagnosis in diagnoses:
            target = self.engine.get_target(diagnosis.key)
            if not (target and isinstance(first := target.record, Job | Pod)):
                continue
            group_name = diagnosis.key.partition("/")[2]
            members: Sequence[Job | Pod] = target.queued_pods or [first]
            owners = tuple(
                OwnerReference(member.kind, member.name, member.uid, member.api_version, controller=not group_name)
                for member in members
            )
            prebuilt_name = get_label_or_annotation(first, PREBUILT_WORKLOAD_KEY)
            if prebuilt := self.store.get_object(Workload, prebuilt_name, diagnosis.namespace):
                adopted.append(replace(prebuilt, owners=owners))
            elif pod_sets := self.engine.get_pod_sets(diagnosis.key):
                sequence_number = next(self._sequence)
                workload = Workload(
                    kind="Workload",
                    name=group_name or f"sandbox/{sequence_number}",
                    uid=f"sandbox-workload-{sequence_number}",
                    namespace=diagnosis.namespace,
                    annotations=first.annotations,
                    owners=owners,
                    queue=diagnosis.local_queue,
                    pod_sets=pod_sets,
                    priority=diagnosis.priority,
                    priority_class=diagnosis.priority_class,
                    priority_class_kind=diagnosis.priority_class_kind,
                )
                created.append(workload)
        self.apply_records(*adopted)
        self.add_workloads(created)

    def add_workloads(self, workloads: Sequence[Workload]) -> None:
        """Add `workloads` in order, with creation times later than that of every existing Workload."""
        now = self.engine.now
        self.apply_records(
            *(replace(item, created_at=now + _CREATION_INTERVAL_SECONDS * next(self._sequence)) for item in workloads)
        )
        for workload in workloads:
            diagnosis = self.engine.diagnoses[self.engine.find_key(workload.uid) or ""]
            if diagnosis.phase == "queued":
                self._update_reported_usage(diagnosis.cluster_queue, pending_delta=1)
        self.apply_records()

    def compute_requeue_request(self, diagnosis: JobDiagnosis) -> WorkloadRequest | None:
        """Return the request with which a job would rejoin its queue after eviction, or None if it would not."""
        if diagnosis.phase != "reserved":
            return diagnosis.workload_request
        workload = self.get_workload(diagnosis, self._load_missing_records([diagnosis]))
        resolution = resolve_queue(self.store, diagnosis.namespace, diagnosis.local_queue)
        is_last_run = diagnosis.outcome or diagnosis.is_deleted_by_eviction
        if not (workload and workload.active and resolution) or resolution.causes or is_last_run:
            return None
        shape = WorkloadShape(workload.namespace, workload.pod_sets, workload.reclaimable)
        return check_feasibility(self.store, diagnosis.cluster_queue, shape).workload_request

    def evict_jobs(self, diagnoses: Sequence[JobDiagnosis]) -> None:
        """Release the quota of jobs, and requeue their Workloads."""
        for job in diagnoses:
            self.add_workload_update(job.key, partial(replace, admission=None, conditions=(), checks=()))
            self._update_reported_usage(job.cluster_queue, pending_delta=1, released=job.usage)
        self.update_diagnoses(diagnoses, build_eviction_extrapolation(self.store, self.engine.shared_state.queues))

    def sync_admission_checks(self, diagnoses: Collection[JobDiagnosis]) -> None:
        """Give each of these jobs, which have quota and await admission, the present checks of its ClusterQueue."""
        for job in diagnoses:
            self.add_workload_update(job.key, partial(_sync_checks, self.store, job, self.engine.now))
        self.load_jobs(diagnoses)

    def admit_jobs(self, assignments: Sequence[tuple[JobDiagnosis, Assignment]]) -> None:
        admissions = {}
        for job, assignment in assignments:
            now = self.engine.now + _CREATION_INTERVAL_SECONDS * next(self._sequence)
            admissions[job.key] = assignment.usage, now
            self.add_workload_update(job.key, partial(_admit_workload, self.store, job, assignment, now))
            self._update_reported_usage(job.cluster_queue, pending_delta=-1, reserved=assignment.usage.quota)
        self.update_diagnoses((job for job, _ in assignments), build_admission_extrapolation(self.store, admissions))


def _list_check_names(store: ObjectStore, queue_name: str, flavors: set[str], workload: Workload) -> list[str]:
    """Return the checks that `workload` must wait for once it has quota in `flavors`."""
    queue = store.get_object(ClusterQueue, queue_name)
    rules = queue.checks if queue else ()
    names = (rule.name for rule in rules if not rule.flavors or flavors.intersection(rule.flavors))
    return [name for name in names if not passes_at_once(store, name, workload)]


def _sync_checks(store: ObjectStore, job: JobDiagnosis, now: Timestamp, workload: Workload) -> Workload:
    """Kueue's `reconcileSyncAdmissionChecks` and `SyncAdmittedCondition`. Once admitted, the pods count as ready."""
    states = {check.name: check for check in workload.checks}
    names = _list_check_names(store, job.cluster_queue, {flavor for (flavor, _), _ in job.usage}, workload)
    checks = tuple(states.get(name) or AdmissionCheckState(name, "Pending", transitioned_at=now) for name in names)
    assignments = workload.admission.assignments if workload.admission else ()
    if any(check.state != "Ready" for check in checks) or any(item.is_topology_delayed for item in assignments):
        return replace(workload, checks=checks)
    added = {name: Condition(name, True, name, transitioned_at=now) for name in ("Admitted", "PodsReady")}
    kept = (condition for condition in workload.conditions if condition.type not in added)
    return replace(workload, checks=checks, conditions=(*kept, *added.values()))


def _admit_workload(
    store: ObjectStore, job: JobDiagnosis, assignment: Assignment, now: Timestamp, workload: Workload
) -> Workload:
    """Reserve quota for `workload`. Its pods count as ready, unless an admission check or a cause prevents that."""
    quantities = tuple(sorted(assignment.usage.quota))
    check_names = _list_check_names(store, job.cluster_queue, set(assignment.flavors), workload)
    condition_types = ["QuotaReserved"]
    if not check_names:
        condition_types += ["Admitted"] if job.causes else ["Admitted", "PodsReady"]
    # The quota is not split by pod set, so each topology assignment has only a zero that names its flavor.
    placed = (
        PodSetAssignment(
            item.pod_set, tuple((key, 0) for key, _ in quantities if key[0] == item.flavor), domains=item.domains
        )
        for item in assignment.usage.topology
    )
    return replace(
        workload,
        admission=Admission(job.cluster_queue, (PodSetAssignment("", quantities), *placed)),
        conditions=tuple(Condition(name, True, name, transitioned_at=now) for name in condition_types),
        checks=tuple(AdmissionCheckState(name, "Pending") for name in check_names),
    )

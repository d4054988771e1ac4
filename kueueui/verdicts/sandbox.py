"""Temporary diagnosis engines over part of the mirror, for simulations. Nothing is stored."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import batched
from typing import NamedTuple

from django.db.models import Q
from msgspec.structs import replace

from kueueui.cluster.integrations.registry import PARENT_KIND_NAMES
from kueueui.diagnosis.engine import Engine
from kueueui.diagnosis.multikueue.export import build_copy_uid
from kueueui.diagnosis.state.owner_graph import CLUSTER_CONFIG_KINDS, PREBUILT_WORKLOAD_KEY, get_label_or_annotation
from kueueui.mirror import status
from kueueui.mirror.index_keys import hash_index_key
from kueueui.mirror.queries import decode_records, find_record, get_live_objects, load_records
from kueueui.mirror.record_cache import RecordCache
from kueueui.records.base import KUEUE_PREFIX, POD_GROUP_NAME_KEY, QUEUE_LABEL, Record
from kueueui.records.cluster_config import INSTALLATION_KIND, Lease
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.pods import Pod
from kueueui.records.snapshot import Changes
from kueueui.simulation.check.change_dependencies import ChangeDependencies
from kueueui.simulation.check.defaulting import is_submission
from kueueui.simulation.check.queue_dependencies import QueueDependencies
from kueueui.simulation.check.sandbox import Sandbox
from kueueui.simulation.estimates.estimator import Estimator
from kueueui.simulation.estimates.job_cache import SimulatedJobCache
from kueueui.streaming import stream_rows
from kueueui.verdicts.models import Job, Progress
from kueueui.verdicts.store.estimates import iter_latest_runs
from kueueui.verdicts.store.queue_state import load_shared_state
from kueueui.verdicts.store.serialization import decode_diagnosis_json, iter_diagnoses, sanitize_text

_BATCH_SIZE = 500  # of a query's parameters, and of the jobs that are loaded between two checks of the deadline
_UNFINISHED_PHASES = "unqueued", "queued", "reserved"
_IS_UNFINISHED = Q(phase__in=_UNFINISHED_PHASES)


class SandboxRequest(NamedTuple):
    """What a simulation concerns. Its sandbox has every cohort tree that these can affect."""

    changed: Sequence[Record] = ()
    job_keys: Collection[str] = ()
    namespaces: Collection[str] = ()  # for the trees that their LocalQueues point to


class RequestExtras(NamedTuple):
    """What one request needs beyond its cohort trees. A SandboxLoader does not keep it."""

    submissions: Sequence[Record]  # for the objects that they refer to
    other_job_ids: list[int]  # of its jobs that are finished or in no ClusterQueue
    needs_parents: bool


def build_sandbox(request: SandboxRequest, check_deadline: Callable[[], None] = lambda: None) -> Sandbox:
    loader = SandboxLoader(check_deadline)
    return loader.build_sandbox(loader.load_trees(request), check_deadline)


def build_estimator(sandbox: Sandbox) -> Estimator:
    """The mirror has no deleted jobs, so past run times come from the stored verdicts."""
    return Estimator(
        sandbox.engine,
        load_past_jobs=iter_latest_runs,
        pause=sandbox.check_deadline,
        convert_job=sandbox.simulated_jobs.get_job,
    )


class SandboxLoader:
    """Keeps an engine equal to the stored state of the cohort trees that were requested so far.

    Jobs are loaded as stored diagnoses, which is much cheaper than diagnosing them. Discard the instance after an
    exception.
    """

    def __init__(self, pause: Callable[[], None] = lambda: None) -> None:
        self._engine = Engine(pause)
        self._config = RecordCache()
        self._pods = RecordCache()
        self._queue_names: set[str] = set()
        self._has_pods = False
        self._revision = 0
        self._diagnoses: dict[str, JobDiagnosis] = {}  # by key, as they are stored
        self._keys: dict[int, str] = {}  # by row id
        self._simulated_jobs = SimulatedJobCache()

    def load_trees(self, request: SandboxRequest) -> RequestExtras:
        """Read what has changed since the previous call, and the trees that `request` adds."""
        revision = Progress.objects.values_list("revision", flat=True).first() or 0
        cluster_state = load_shared_state(()).cluster
        changed, removed = self._config.read_changes(CLUSTER_CONFIG_KINDS | {INSTALLATION_KIND})
        config = self._config.list_records()
        # Only the sync process knows whether an expired Lease means that Kueue stopped or that the mirror did.
        changed = [record for record in changed if not isinstance(record, Lease)] + [
            replace(record, renewed_at=cluster_state.kueue_down_since and record.renewed_at)
            for record in config
            if isinstance(record, Lease)
        ]
        submissions = list(filter(is_submission, request.changed))
        dependencies = ChangeDependencies(config, request.changed)

        affected_jobs = _iter_affected_jobs(dependencies, submissions, request.job_keys)
        queues_by_id = dict(affected_jobs)
        namespaces = {*request.namespaces, *(record.namespace for record in submissions)}
        queue_names = {*queues_by_id.values(), *(summary.cluster_queue for summary in cluster_state.unready)}
        queue_names = dependencies.list_tree_queues(namespaces, queue_names) - {""}

        added = Q(cluster_queue__in=queue_names - self._queue_names)
        self._queue_names |= queue_names
        if not self._has_pods and QueueDependencies([*config, *request.changed], queue_names).uses_topology:
            self._has_pods = True
            added |= Q(phase="reserved")  # other cohort trees can use the same nodes
        if self._has_pods:
            changed_pods, removed_pods = self._pods.read_changes(["Pod"])
            changed += map(_remove_queue_labels, changed_pods)
            removed += removed_pods
        mirror = status.get_current_status()
        changes = Changes(mirror.now, mirror.coverage, changed, removed)
        self._apply_changes(changes, self._read_diagnoses(added))
        self._revision = revision
        other_job_ids = [row_id for row_id in queues_by_id if row_id not in self._keys]
        return RequestExtras(submissions, other_job_ids, bool(dependencies.namespaces or dependencies.class_names))

    def build_sandbox(self, extras: RequestExtras, check_deadline: Callable[[], None]) -> Sandbox:
        """Give the engine to a sandbox for one request. Only a copy of this loader can be used afterwards.

        The sandbox contains other tenants' jobs, so render its results with the user's scope.
        """
        engine = self._engine
        records = [*_load_referenced_records(extras.submissions), *_load_volume_claims(extras.submissions)]
        if extras.needs_parents:
            records += load_records(kinds=PARENT_KIND_NAMES)  # only for their findings
        diagnoses: dict[str, JobDiagnosis | None] = {
            job.key: job
            for ids in batched(extras.other_job_ids, _BATCH_SIZE, strict=False)
            for job in iter_diagnoses(Job.objects.filter(id__in=ids))
        }
        if records or diagnoses:
            self._apply_changes(Changes(engine.now, engine.store.coverage, records), diagnoses)
        load_job_records = partial(_load_job_records, check_deadline)
        return Sandbox(engine, self._config.list_records(), load_job_records, check_deadline, self._simulated_jobs)

    def prepare_estimates(self, should_stop: Callable[[], bool]) -> None:
        """Convert the loaded jobs ahead of a request, until `should_stop` says that it has arrived."""
        for jobs in batched(self._engine.diagnoses.values(), _BATCH_SIZE, strict=False):
            if should_stop():
                return
            self._simulated_jobs.add_jobs(jobs)

    def _read_diagnoses(self, added: Q) -> dict[str, JobDiagnosis | None]:
        """Return the diagnoses that have changed or match `added`, by key. None stands for a job to unload."""
        diagnoses: dict[str, JobDiagnosis | None] = {}
        if self._revision:
            for row_id, deleted_at, body in stream_rows(
                Job.objects.filter(revision__gt=self._revision).values_list("id", "deleted_at", "diagnosis")
            ):
                if key := self._keys.pop(row_id, None):
                    diagnoses.setdefault(key)
                if deleted_at is None and self._should_load(job := decode_diagnosis_json(body)):
                    diagnoses[job.key], self._keys[row_id] = job, job.key
        added_jobs = Job.objects.filter(_IS_UNFINISHED, added, deleted_at=None)
        for row_id, body in stream_rows(added_jobs.values_list("id", "diagnosis")):
            job = decode_diagnosis_json(body)
            diagnoses[job.key], self._keys[row_id] = job, job.key
        return diagnoses

    def _should_load(self, job: JobDiagnosis) -> bool:
        if job.phase == "reserved" and self._has_pods:
            return True
        return job.phase in _UNFINISHED_PHASES and job.cluster_queue in self._queue_names

    def _apply_changes(self, changes: Changes, diagnoses: dict[str, JobDiagnosis | None]) -> None:
        changed_keys = self._engine.apply_changes(changes).diagnoses
        # A pod or Workload without its job's other records gives a partial diagnosis, so restore the stored one.
        self._engine.set_diagnoses(
            {key: self._diagnoses[key] for key in changed_keys & self._diagnoses.keys()} | diagnoses
        )
        for key, job in diagnoses.items():
            if job:
                self._diagnoses[key] = job
            else:
                del self._diagnoses[key]


def _iter_affected_jobs(
    dependencies: ChangeDependencies, submissions: Sequence[Record], job_keys: Collection[str]
) -> Iterator[tuple[int, str]]:
    """Yield the row id and ClusterQueue of each job that is affected directly, or that `submissions` replace."""
    replaced = Q(
        name__in={record.name for record in submissions}, namespace__in={record.namespace for record in submissions}
    )
    affected = Q(namespace__in=dependencies.namespaces) | Q(priority_class__in=dependencies.class_names)
    if dependencies.affects_all_queues:
        affected = Q()
    elif dependencies.class_names:
        affected |= Q(culprits__contains="PriorityClass/") | Q(other_classes__contains="WorkloadPriorityClass/")
    for condition in (Q(key__in=job_keys), replaced, _IS_UNFINISHED & affected):  # together they would use no index
        yield from Job.objects.filter(condition, deleted_at=None).values_list("id", "cluster_queue")


def _load_job_records(check_deadline: Callable[[], None], diagnoses: Sequence[JobDiagnosis]) -> Iterator[Record]:
    for batch in batched(diagnoses, _BATCH_SIZE // 2, strict=False):
        check_deadline()
        uids = [uid for diagnosis in batch for uid in (diagnosis.uid, diagnosis.workload_uid)]
        uids += (build_copy_uid(row.cluster, job) for job in batch for row in job.workers if row.nominated)
        job_records = decode_records(get_live_objects().filter(uid__in=uids))
        yield from (*job_records, *_load_volume_claims(job_records))
        for diagnosis in batch:
            yield from _load_pod_group(diagnosis.namespace, diagnosis.key.partition("/")[2])


def _remove_queue_labels(record: Record) -> Record:
    """Keep a pod's node usage, but prevent the engine from diagnosing it as a job whose Workload is missing."""
    if not isinstance(record, Pod):
        return record
    labels = {key: value for key, value in record.labels.items() if key not in (QUEUE_LABEL, KUEUE_PREFIX + "managed")}
    return replace(record, labels=labels, spec=replace(record.spec, gates=()))


def _load_pod_group(namespace: str, group_name: str) -> list[Record]:
    """A pod of another group can have the same hash, and is harmless."""
    if not group_name:
        return []
    return decode_records(
        get_live_objects().filter(kind="Pod", namespace=namespace, index_key=hash_index_key(group_name))
    )


def _load_volume_claims(records: Sequence[Record]) -> Iterator[Record]:
    """Yield the PersistentVolumeClaims that the jobs, pods and Workloads among `records` mount."""
    keys = {
        (record.namespace, name)
        for record in filter(is_submission, records)
        for spec in ([record.spec] if isinstance(record, Pod) else (pod_set.spec for pod_set in record.pod_sets))
        for name in spec.volume_claims
    }
    claims = (find_record("PersistentVolumeClaim", namespace, sanitize_text(name)) for namespace, name in keys)
    return filter(None, claims)


def _load_referenced_records(submissions: Sequence[Record]) -> Iterator[Record]:
    """Yield the prebuilt Workloads that `submissions` name, and the existing members of their pod groups."""
    for record in filter(is_submission, submissions):
        group_name = get_label_or_annotation(record, POD_GROUP_NAME_KEY) if isinstance(record, Pod) else ""
        yield from _load_pod_group(record.namespace, group_name)
        for name in filter(None, (group_name, get_label_or_annotation(record, PREBUILT_WORKLOAD_KEY))):
            if workload := find_record("Workload", record.namespace, sanitize_text(name)):
                yield workload

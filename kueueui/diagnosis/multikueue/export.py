"""Converts the state of a worker's Engine to the records that the manager's engine consumes."""

from collections import Counter
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from kueueui.diagnosis.cause_factories import build_cause
from kueueui.diagnosis.engine import Engine
from kueueui.diagnosis.multikueue.remote_causes import attribute_to_worker
from kueueui.diagnosis.render.verdict import VerdictRenderer
from kueueui.formatting import format_resource_list
from kueueui.records.base import MilliQuantity, Record, Timestamp
from kueueui.records.cluster_config import INSTALLATION_KIND, Lease, ResourceQuota
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.multikueue import ORIGIN_LABEL, QueuePriorities, RemoteWorkload, WorkerObject, WorkerStatus
from kueueui.records.queue_state import SharedState
from kueueui.records.queues import ClusterQueue, Cohort, LocalQueue, ReportedUsage
from kueueui.records.snapshot import Snapshot
from kueueui.records.verdict import Cause, Ref
from kueueui.scheduler.resource_node import get_resource_quotas

EXPORTED_KINDS = frozenset(
    {"AdmissionCheck", "ClusterQueue", "Cohort", "LocalQueue", "ResourceFlavor", "Topology", INSTALLATION_KIND}
    | {"DeviceClass", "ResourceClaimTemplate"}
    | {"ConfigMap", "LimitRange", "Namespace", "PriorityClass", "ResourceQuota", "RuntimeClass"}
)


def build_exported_uid(worker: str, uid: str) -> str:
    return f"worker/{worker}/{uid}"


def build_copy_uid(worker: str, diagnosis: JobDiagnosis) -> str:
    """`diagnosis` may be the manager's or the worker's, since a copy keeps its Workload's namespace and name."""
    return build_exported_uid(worker, f"{diagnosis.namespace}/{diagnosis.workload}")


def build_remote_workload(worker: str, diagnosis: JobDiagnosis) -> RemoteWorkload | None:
    """Return None unless `diagnosis` is of a dispatched copy."""
    if not (origin := diagnosis.labels.get(ORIGIN_LABEL)) or not diagnosis.workload:
        return None
    # Without the shared state, the renderer can name no other job and quote no amount that an admission changes.
    verdict = VerdictRenderer(SharedState(), lambda namespace: False).render_verdict(diagnosis)
    own_causes = (_build_replacement_cause() if cause.code == "deactivated" else cause for cause in verdict.causes)
    causes = (attribute_to_worker(describe_quota_wait(cause, diagnosis), worker) for cause in own_causes)
    return RemoteWorkload(
        kind="RemoteWorkload",
        namespace=diagnosis.namespace,
        name=f"{worker}/{diagnosis.workload}",
        uid=build_copy_uid(worker, diagnosis),
        origin=origin,
        cluster_queue=diagnosis.cluster_queue,
        causes=tuple(dict.fromkeys(causes)),  # two causes can differ only in what is hidden
        has_ended=bool(diagnosis.outcome),
        preempted_at=diagnosis.preempted_at,
    )


def _build_replacement_cause() -> Cause:
    """The manager deactivates the copy of a job that it evicts, and replaces any copy whose spec differs."""
    message = "Its copy is deactivated. The manager replaces such a copy, normally within seconds."
    return build_cause("awaiting-kueue", "nobody", "the manager has yet to replace its deactivated copy", message)


def describe_quota_wait(cause: Cause, diagnosis: JobDiagnosis) -> Cause:
    """Return `cause`, with a message that quotes only the job's own requests if it is `quota-in-use`."""
    if cause.code != "quota-in-use":
        return cause
    queue = Ref("ClusterQueue", None, diagnosis.cluster_queue)
    message = (
        f'It needs {format_resource_list(diagnosis.requests)} from the ClusterQueue "{queue.name}". Other jobs are '
        "using that quota, or are ahead of it in the queue."
    )
    return replace(cause, message=message, objects=(queue,), remedies=(), culprit=queue)


def build_worker_object(worker: str, record: Record) -> WorkerObject | None:
    """Return None unless `record` is configuration. Its usage is omitted, so that admissions do not change it."""
    if record.kind not in EXPORTED_KINDS:
        return None
    if isinstance(record, ClusterQueue):
        record = replace(record, reported_usage=None)
    elif isinstance(record, LocalQueue):
        record = replace(record, consumed=None)
    elif isinstance(record, ResourceQuota):
        record = replace(record, used=())
    affected_namespace = {"Namespace": record.name, "ConfigMap": ""}.get(record.kind, record.namespace)
    return WorkerObject(
        kind="WorkerObject",
        namespace=affected_namespace,
        name=f"{worker}/{record.kind}/{record.name}",
        uid=build_exported_uid(worker, record.uid),
        cluster=worker,
        encoded_record=msgspec.json.encode(record, order="deterministic").decode(),
    )


def build_empty_status(worker: str) -> WorkerStatus:
    return WorkerStatus(kind="WorkerStatus", name=worker, uid=build_exported_uid(worker, "status"))


def build_worker_status(worker: str, engine: Engine, read_at: Timestamp | None, problem: str = "") -> WorkerStatus:
    store, coverage = engine.store, engine.store.coverage
    leases = (lease for lease in store.list_in_all_namespaces(Lease) if lease.name == store.config.lease_name)
    usage = (
        (
            name,
            ReportedUsage(
                tuple((quota.flavor_resource, quota.used) for quota in state.quotas if quota.used),
                len(engine.pending_queues[name]),
            ),
        )
        for name, state in sorted(engine.shared_state.queues.items())
    )
    return replace(
        build_empty_status(worker),
        read_at=read_at,
        from_file=coverage.from_file,
        problem=problem,
        unread=tuple(sorted(coverage.unread.items())),
        namespaces=coverage.namespaces,
        release=store.release_rules.release.version if not store.release_rules.release.oldest_version else "",
        lease_renewed_at=max(filter(None, (lease.renewed_at for lease in leases)), default=None),
        kueue_down_since=store.kueue_down_since,
        usage=tuple(usage),
        priorities=tuple((name, _find_priorities(engine, name)) for name in sorted(engine.shared_state.queues)),
        is_admission_blocked=bool(engine.shared_state.cluster.unready),
        unapplied_config_edited_at=store.unapplied_config_edited_at,
        accelerators=_sum_accelerators(engine),
    )


def _find_priorities(engine: Engine, queue: str) -> QueuePriorities:
    holders = engine.shared_state.queues[queue].holders
    head_key = next(filter(None, engine.get_pending_keys(queue)), None)
    return QueuePriorities(
        min_admitted=min((priority for summary in holders for priority, _ in summary.by_priority), default=None),
        head=engine.diagnoses[head_key].priority if head_key else None,
    )


def _sum_accelerators(engine: Engine) -> tuple[tuple[str, MilliQuantity, MilliQuantity], ...]:
    """Return the nominal quota and the usage of each extended resource, over all queues and cohorts."""
    nominal: Counter[str] = Counter()
    used: Counter[str] = Counter()
    for state in engine.shared_state.queues.values():
        for quota in state.quotas:
            nominal[quota.flavor_resource[1]] += quota.nominal
            used[quota.flavor_resource[1]] += quota.used
    for cohort in engine.store.list_objects(Cohort):
        for (_, resource), cohort_quota in get_resource_quotas(cohort.groups).items():
            nominal[resource] += cohort_quota.nominal
    return tuple((resource, nominal[resource], used[resource]) for resource in sorted(nominal) if "/" in resource)


def export_snapshot(worker: str, snapshot: Snapshot, engine: Engine) -> Iterator[Record]:
    """Yield every record for `worker`, whose `engine` has diagnosed `snapshot`. They never become stale."""
    yield replace(build_worker_status(worker, engine, snapshot.now), is_static=True)
    yield from filter(None, (build_worker_object(worker, record) for record in snapshot.records))
    yield from filter(None, (build_remote_workload(worker, diagnosis) for diagnosis in engine.diagnoses.values()))

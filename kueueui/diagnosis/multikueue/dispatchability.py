"""Whether a job can run in a ClusterQueue, given its kind and its immutable `spec.managedBy`.

Kueue's webhook sets that field when a job is created in a MultiKueue queue. It makes the job's own controller ignore
the job. MultiKueue rejects a job without it, and a job with it creates no pods in any other queue.
"""

from msgspec.structs import replace

from kueueui.diagnosis.cause_factories import build_cause, build_record_ref, build_resubmit_remedy
from kueueui.diagnosis.multikueue.connections import find_queue_check
from kueueui.diagnosis.state.object_store import ASSUMED_CONFIG, ObjectStore
from kueueui.diagnosis.state.owner_graph import DiagnosisTarget
from kueueui.records.base import QUEUE_LABEL
from kueueui.records.jobs import Job
from kueueui.records.multikueue import MULTIKUEUE_CONTROLLER
from kueueui.records.queues import AdmissionCheck, ClusterQueue, LocalQueue
from kueueui.records.verdict import Cause, Remedy
from kueueui.scheduler.releases import Feature

# The kinds that have a MultiKueue adapter, by whether it requires `managedBy`.
_MANAGED_BY_KINDS = frozenset(
    {"Job", "JobSet", "TrainJob", "AppWrapper", "RayJob", "RayCluster", "RayService"}
    | {"MPIJob", "PyTorchJob", "TFJob", "XGBoostJob", "PaddleJob", "JAXJob"}
)
_POD_KINDS = frozenset({"Pod", "Deployment", "StatefulSet", "LeaderWorkerSet"})
# The values of `managedBy` that Kueue's webhook replaces: none, or that of the kind's own controller.
_DEFAULT_CONTROLLERS = frozenset(
    {"", "kubernetes.io/job-controller", "jobset.sigs.k8s.io/jobset-controller", "ray.io/kuberay-operator"}
    | {"kubeflow.org/mpi-operator", "kubeflow.org/training-operator", "trainer.kubeflow.org/trainjob-controller"}
    | {"workload.codeflare.dev/appwrapper-controller"}
)


def _get_job_kind(target: DiagnosisTarget) -> str:
    """In a check, a CronJob stands for the Job that it creates."""
    return "Job" if target.ref.kind == "CronJob" else target.ref.kind


def _requires_managed_by(store: ObjectStore, kind: str) -> bool:
    if kind in ("Job", "CronJob"):
        return store.has_feature(Feature.MULTIKUEUE_BATCH_JOB_MANAGED_BY)
    return kind in _MANAGED_BY_KINDS


def default_managed_by(store: ObjectStore, job: Job) -> Job:
    """Return `job` as Kueue's webhook leaves it at creation."""
    local_queue = store.get_object(LocalQueue, job.labels.get(QUEUE_LABEL, ""), job.namespace)
    queue = store.get_object(ClusterQueue, local_queue.cluster_queue) if local_queue else None
    if queue and job.managing_controller in _DEFAULT_CONTROLLERS and find_queue_check(store, queue):
        return replace(job, managing_controller=MULTIKUEUE_CONTROLLER) if _requires_managed_by(store, job.kind) else job
    return job


def _lacks_adapter(store: ObjectStore, kind: str) -> bool:
    if kind in ("Pod", "RayJob", "RayCluster"):
        return not store.has_feature(Feature.MULTIKUEUE_POD_AND_RAY_ADAPTERS)
    if kind in _MANAGED_BY_KINDS or kind in _POD_KINDS:
        return False
    config = store.config
    return kind == "Workload" or (config is not ASSUMED_CONFIG and kind not in config.multikueue.external_kinds)


def check_dispatchability(store: ObjectStore, target: DiagnosisTarget, queue: ClusterQueue) -> Cause | None:
    """Return a cause if the job of `target` can never run in `queue`."""
    job, kind = target.job, _get_job_kind(target)
    is_managed_by_multikueue = bool(job and job.managing_controller == MULTIKUEUE_CONTROLLER)
    if not (check := find_queue_check(store, queue)):
        are_checks_known = all(store.get_object(AdmissionCheck, rule.name) for rule in queue.checks)
        return _build_local_queue_cause(kind, queue) if is_managed_by_multikueue and are_checks_known else None
    if _lacks_adapter(store, kind):
        return _build_no_adapter_cause(kind, queue)
    # A snapshot from an earlier kueueui has neither a check's parameters nor `managedBy`.
    if job and not is_managed_by_multikueue and check.parameters_name and _requires_managed_by(store, kind):
        return _build_unmanaged_cause(job, queue)
    return None


def _build_no_adapter_cause(kind: str, queue: ClusterQueue) -> Cause:
    subject = "a Workload that has no job" if kind == "Workload" else f"a {kind}"
    remedies = [Remedy("Use a queue that runs its jobs on this cluster, or submit the job to a worker directly.")]
    if kind != "Workload" and kind not in _MANAGED_BY_KINDS | _POD_KINDS:
        remedies.append(
            Remedy(f"If a {kind} has spec.managedBy, an admin can list it in multiKueue.externalFrameworks.")
        )
    return build_cause(
        "kind-not-dispatchable",
        "submitter",
        f"MultiKueue cannot dispatch {subject}",
        f'The ClusterQueue "{queue.name}" sends its jobs to worker clusters. MultiKueue has no adapter for {subject}, '
        "so it rejects this one.",
        [build_record_ref(queue)],
        remedies,
    )


def _build_unmanaged_cause(job: Job, queue: ClusterQueue) -> Cause:
    actual = f'is "{job.managing_controller}"' if job.managing_controller else "is not set"
    return build_cause(
        "managed-by-mismatch",
        "submitter",
        "it was not created for a MultiKueue queue",
        f'The ClusterQueue "{queue.name}" sends its jobs to worker clusters, and MultiKueue rejects a job unless its '
        f'managedBy is "{MULTIKUEUE_CONTROLLER}". This job\'s {actual}, and the field is immutable. Kueue sets it only '
        "as a job is created, if the job's queue exists and uses MultiKueue at that time.",
        [build_record_ref(queue)],
        [build_resubmit_remedy("in this queue, without managedBy")],
    )


def _build_local_queue_cause(kind: str, queue: ClusterQueue) -> Cause:
    return build_cause(
        "managed-by-mismatch",
        "submitter",
        "it was created for MultiKueue, and its queue does not use MultiKueue",
        f'The job\'s managedBy is "{MULTIKUEUE_CONTROLLER}", so the {kind} controller creates no pods for it, and the '
        f'field is immutable. The ClusterQueue "{queue.name}" sends no jobs to worker clusters, so the job can hold '
        "quota there but never run.",
        [build_record_ref(queue)],
        [build_resubmit_remedy("without managedBy, or in a MultiKueue queue")],
    )


def check_dispatchability_by_name(store: ObjectStore, target: DiagnosisTarget, name: str) -> Cause | None:
    queue = store.get_object(ClusterQueue, name)
    return check_dispatchability(store, target, queue) if queue else None


def check_queue_change(store: ObjectStore, target: DiagnosisTarget, local_queue_name: str) -> Cause | None:
    """Return the cause that the job of `target` would have if it were relabelled to this LocalQueue."""
    local_queue = store.get_object(LocalQueue, local_queue_name, target.record.namespace)
    return check_dispatchability_by_name(store, target, local_queue.cluster_queue) if local_queue else None


def correct_queue_remedies(store: ObjectStore, target: DiagnosisTarget, cause: Cause) -> Cause:
    """Rewrite the remedies of `cause` that would put the job in a queue where it can never run."""

    def correct_remedy(remedy: Remedy) -> Remedy | None:
        if not (action := remedy.action):
            return remedy
        if action.name == "change-queue" and (
            mismatch := check_queue_change(store, target, action.parameters["queue"])
        ):
            if mismatch.code == "kind-not-dispatchable":
                return None
            return build_resubmit_remedy(f'in the queue "{action.parameters["queue"]}", without managedBy')
        if action.name == "create-local-queue":
            mismatch = check_dispatchability_by_name(store, target, action.parameters["cluster_queue"])
            if mismatch and mismatch.code == "managed-by-mismatch":
                return replace(remedy, text=f"{remedy.text} The job must then be deleted and submitted again.")
        return remedy

    remedies = tuple(filter(None, map(correct_remedy, cause.remedies)))
    return cause if remedies == cause.remedies else replace(cause, remedies=remedies)

"""Rules for jobs that are suspended or gated, and for which Kueue's reconciler will never make a Workload."""

import dataclasses
import hashlib

from kueueui.diagnosis.cause_factories import (
    build_cause,
    build_record_ref,
    build_resubmit_remedy,
    build_touch_remedy,
)
from kueueui.diagnosis.render.kubectl import WORKLOAD_RESOURCE, build_kubectl_command, build_patch_command
from kueueui.diagnosis.rules.transient_waits import KUEUE_RESPONSE_SECONDS
from kueueui.diagnosis.rules.workload_creation import POD_BASED_FRAMEWORKS
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.owner_graph import (
    ADMISSION_GATE,
    PREBUILT_WORKLOAD_KEY,
    DiagnosisTarget,
    get_controller,
    get_label_or_annotation,
    is_prebuilt_by_kueue,
)
from kueueui.records.base import KUEUE_PREFIX, POD_GROUP_NAME_KEY, QUEUE_LABEL
from kueueui.records.jobs import Job, Workload
from kueueui.records.pods import Pod
from kueueui.records.verdict import Cause, Remedy

_SUSPENDING_PARENT_ANNOTATION = KUEUE_PREFIX + "pod-suspending-parent"
# By kind: the version that Kueue watches, and those of other operators, which the API server does not convert to it.
_API_VERSIONS = {
    "MPIJob": ("v2beta1", ("v1", "v1alpha1", "v1alpha2")),
    "AppWrapper": ("v1beta2", ("v1beta1",)),
    "JobSet": ("v1alpha2", ("v1alpha1",)),
    "SparkApplication": ("v1beta2", ("v1alpha1", "v1beta1")),
}
_MAX_NAME_PREFIX_LENGTH = 247


def check_job_skipped(store: ObjectStore, target: DiagnosisTarget, record: Job | Pod) -> Cause | None:
    """Return a cause if Kueue skips `record`, which has no Workload, whatever its configuration says."""
    if isinstance(record, Pod):
        return _check_suspending_parent(store, record)
    if record.has_cluster_selector:
        patch = {"metadata": {"labels": {QUEUE_LABEL: None}}, "spec": {"suspend": False}}
        command = build_patch_command(target.resource, record.name, patch, record.namespace)
        return build_cause(
            "gated-but-unmanaged",
            "submitter",
            "Kueue has suspended it, but skips a RayJob with a clusterSelector",
            "The queue label makes Kueue's webhook suspend the RayJob. Kueue then skips it, because it runs on an "
            "existing RayCluster (clusterSelector), so nothing will unsuspend it.",
            remedies=[Remedy("Remove the label and unsuspend it. The RayCluster has its own quota.", command)],
        )
    group, _, version = record.api_version.rpartition("/")
    watched_version, foreign_versions = _API_VERSIONS.get(record.kind, ("", ()))
    if version not in foreign_versions or f"{record.kind}.{version}.{group}" in store.config.external_frameworks:
        return None
    return build_cause(
        "integration-disabled",
        "submitter",
        f"Kueue does not handle version {version} of {record.kind}",
        f"Kueue watches only {group}/{watched_version} of {record.kind}. This one is {record.api_version}, which "
        "belongs to another operator, so Kueue never sees it.",
        remedies=[
            build_resubmit_remedy(f"as {group}/{watched_version}"),
            Remedy("If the cluster does not serve that version, an admin can install its operator."),
        ],
    )


def _check_suspending_parent(store: ObjectStore, pod: Pod) -> Cause | None:
    """Kueue's webhook gates a pod that has the annotation, and leaves its `managed` label to the parent."""
    parent = pod.annotations.get(_SUSPENDING_PARENT_ANNOTATION)
    if parent is None or ADMISSION_GATE not in pod.spec.gates or pod.labels.get(KUEUE_PREFIX + "managed") == "true":
        return None
    if parent in POD_BASED_FRAMEWORKS and not store.dependencies.has_passed(pod.created_at + KUEUE_RESPONSE_SECONDS):
        return None
    return build_cause(
        "gated-but-unmanaged",
        "submitter",
        "Kueue has gated it on behalf of a parent that does not queue it",
        f'The annotation {_SUSPENDING_PARENT_ANNOTATION} ("{parent}") makes Kueue gate the pod and leave it to its '
        "parent's integration. None has taken it over, so it gets no Workload and stays gated.",
        remedies=[build_resubmit_remedy(f"without the annotation {_SUSPENDING_PARENT_ANNOTATION}")],
    )


def check_disowned_workload(target: DiagnosisTarget) -> Cause | None:
    """Return a cause if the Workload that was joined to `target` is one that Kueue no longer uses for it."""
    workload, job = target.workload, target.job
    if workload is None:
        return None
    if job:
        # Only its job-uid label joins it. Kueue finds a job's Workload by the owner reference.
        is_disowned = not workload.owners and job.suspended and not (job.outcome or job.terminating)
        is_disowned = is_disowned and not get_label_or_annotation(job, PREBUILT_WORKLOAD_KEY)
        return _build_name_taken_cause(target, workload, "has lost its owner reference") if is_disowned else None
    if not (later_pods := _list_later_pods(target, workload)):
        return None
    # A new Workload would count the earlier pods too, and Kueue would delete the later ones as excess.
    has_earlier_pods = len(later_pods) < len(target.queued_pods)
    if has_earlier_pods and is_prebuilt_by_kueue(later_pods[0]):
        return None
    return _build_name_taken_cause(target, workload, "is left from earlier pods", has_earlier_pods)


def _list_later_pods(target: DiagnosisTarget, workload: Workload) -> list[Pod]:
    """Return the gated pods of `target` that were created after `workload` had finished."""
    if not target.queued_pods or (finished_at := workload.get_transition_time("Finished")) is None:
        return []
    return [pod for pod in target.queued_pods if ADMISSION_GATE in pod.spec.gates and pod.created_at > finished_at]


def remove_finished_workload(target: DiagnosisTarget, workload: Workload) -> DiagnosisTarget:
    """Return `target` without the disowned `workload` and its pods, which say nothing about the present job."""
    pods = _list_later_pods(target, workload)
    return dataclasses.replace(target, record=pods[0] if pods else target.record, workload=None, queued_pods=pods)


def check_workload_name(store: ObjectStore, target: DiagnosisTarget, record: Job | Pod) -> Cause | None:
    """Return a cause if another Workload has the name that Kueue gives to the Workload of `record`."""
    if get_label_or_annotation(record, PREBUILT_WORKLOAD_KEY):
        return None
    name = get_label_or_annotation(record, POD_GROUP_NAME_KEY) if isinstance(record, Pod) else ""
    workload = store.get_object(Workload, name or _compute_workload_name(record), record.namespace)
    if workload is None:
        return None
    owner = get_controller(workload)
    problem = f'belongs to the {owner.kind} "{owner.name}"' if owner else "has no owner"
    return _build_name_taken_cause(target, workload, problem)


def _compute_workload_name(record: Job | Pod) -> str:
    identity = "\n".join((record.kind, record.api_version.rpartition("/")[0], record.name, record.uid))
    digest = hashlib.sha1(identity.encode(errors="replace"), usedforsecurity=False).hexdigest()
    return f"{f'{record.kind.lower()}-{record.name}'[:_MAX_NAME_PREFIX_LENGTH]}-{digest[:5]}"


def _build_name_taken_cause(
    target: DiagnosisTarget, workload: Workload, problem: str, has_earlier_pods: bool = False
) -> Cause:
    requires_new_name = has_earlier_pods or get_controller(workload) is not None
    if requires_new_name:
        remedies = [build_resubmit_remedy("under another name or pod group name")]
    else:
        command = build_kubectl_command("delete", WORKLOAD_RESOURCE, workload.name, namespace=workload.namespace)
        remedies = [
            Remedy("Delete that Workload.", command),
            build_touch_remedy(target, "Then make Kueue retry the job."),
        ]
    return build_cause(
        "workload-name-taken",
        "submitter" if requires_new_name else "admin",
        "another Workload has the name that its own needs",
        f'Kueue must create the Workload "{workload.name}" for the job, but one of that name exists and {problem}. '
        "Kueue neither reuses nor replaces it.",
        [build_record_ref(workload)],
        remedies,
    )

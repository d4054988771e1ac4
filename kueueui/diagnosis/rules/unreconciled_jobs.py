"""Rules for jobs and pods that have a Workload, and that Kueue's job reconciler will never start."""

from collections.abc import Iterator

from msgspec.structs import replace

from kueueui.diagnosis.cause_factories import build_cause, build_record_ref, build_relabel_remedy
from kueueui.diagnosis.render.kubectl import WORKLOAD_RESOURCE, build_kubectl_command
from kueueui.diagnosis.rules.devices import uses_devices
from kueueui.diagnosis.rules.queue_name import get_queue_name
from kueueui.diagnosis.rules.workload_creation import check_namespace_managed
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.owner_graph import (
    ADMISSION_GATE,
    PREBUILT_WORKLOAD_KEY,
    DiagnosisTarget,
    get_controller,
    get_label_or_annotation,
)
from kueueui.formatting import format_quoted_list, join_sentences
from kueueui.records.base import KUEUE_PREFIX, QUEUE_LABEL, find_condition
from kueueui.records.cluster_config import Namespace
from kueueui.records.jobs import Workload
from kueueui.records.pods import Pod
from kueueui.records.verdict import Cause, Remedy

_JOB_UID_LABEL = KUEUE_PREFIX + "job-uid"
_ROLE_HASH_ANNOTATION = KUEUE_PREFIX + "role-hash"


def check_job_still_managed(store: ObjectStore, target: DiagnosisTarget, workload: Workload) -> Iterator[Cause]:
    """Yield the causes for which Kueue has stopped reconciling a suspended job since it created `workload`.

    The scheduler still admits the Workload, which then holds its quota indefinitely.
    """
    job, config = target.job, store.config
    if not (job and job.suspended and job.framework and _JOB_UID_LABEL in workload.labels):
        return
    if workload.queue and not get_queue_name(store, job) and not config.manage_unlabelled:
        text = f'Set the label to "{workload.queue}" again.'
        yield build_cause(
            "queue-label-missing",
            "submitter",
            "its queue label was removed, so Kueue will not start it",
            f"The job no longer has the label {QUEUE_LABEL}, so Kueue will not unsuspend it. Its Workload stays in "
            f'the queue "{workload.queue}", and keeps any quota that it gets there.',
            remedies=[replace(build_relabel_remedy(target, QUEUE_LABEL, workload.queue, text, "", ""), action=None)],
        )
    # The Workload shows that the namespace was managed, so only a selector and labels that are known can refute that.
    if (
        config.namespace_selector
        and store.get_object(Namespace, job.namespace)
        and (cause := check_namespace_managed(store, target, job))
        and not store.unapplied_config_edited_at
    ):
        yield cause


def check_pod_requeued(store: ObjectStore, target: DiagnosisTarget, workload: Workload) -> Cause | None:
    """Return a cause if Kueue has preempted a plain pod that was still gated, and has set Requeued to False.

    Kueue expects an evicted pod to terminate, but deletes only ungated pods, and never resets that condition.
    """
    pod = target.record
    if not isinstance(pod, Pod) or ADMISSION_GATE not in pod.spec.gates or pod.terminating:
        return None
    requeued = find_condition(workload.conditions, "Requeued")
    if not requeued or requeued.status is not False or requeued.reason not in ("Preempted", "NodeFailures"):
        return None
    if uses_devices(store, pod.spec):  # the reconciler enqueues such a Workload regardless of the condition
        return None
    text = (
        "Delete the pod. Its controller replaces it." if get_controller(pod) else "Delete the pod and create it again."
    )
    return build_cause(
        "gated-but-unmanaged",
        "submitter",
        "Kueue evicted it before it started, and will not queue it again",
        f"Kueue evicted the pod ({requeued.reason}) while it was still gated. Kueue neither deletes such a pod nor "
        "requeues its Workload, whose Requeued condition stays False.",
        [build_record_ref(workload)],
        [Remedy(text, build_kubectl_command("delete", "pod", pod.name, namespace=pod.namespace))],
    )


def check_pod_roles(target: DiagnosisTarget, workload: Workload) -> Cause | None:
    """Return a cause if a gated pod of a pod group has a role hash that names no pod set of `workload`."""
    pods = target.queued_pods
    if len(pods) <= 1 or get_label_or_annotation(pods[0], PREBUILT_WORKLOAD_KEY):
        return None
    roles = {pod_set.name for pod_set in workload.pod_sets}
    unmatched_pods = [
        pod
        for pod in pods
        if ADMISSION_GATE in pod.spec.gates
        and not pod.terminating
        and (role := pod.annotations.get(_ROLE_HASH_ANNOTATION))
        and role not in roles
    ]
    # Kueue replaces a Workload that matches none of the pods.
    if not unmatched_pods or not any(pod.annotations.get(_ROLE_HASH_ANNOTATION) in roles for pod in pods):
        return None
    names = format_quoted_list(pod.name for pod in unmatched_pods)
    problem = f"the pods {names} match" if len(unmatched_pods) > 1 else f"the pod {names} matches"
    delete_command = build_kubectl_command("delete", WORKLOAD_RESOURCE, workload.name, namespace=workload.namespace)
    return build_cause(
        "pod-group-incomplete",
        "submitter",
        f'{problem} no role of the group "{workload.name}"',
        join_sentences(
            f'In the group "{workload.name}", {problem} no role of the Workload. Kueue never ungates a pod whose',
            "requests, ports or scheduling constraints differ from those of the group's first pods.",
            workload.admission is not None and "The group keeps its quota meanwhile.",
        ),
        map(build_record_ref, unmatched_pods),
        [
            Remedy("Delete each such pod, and create any replacement with the spec of the pod that it replaces."),
            Remedy("Or end the group by deleting its Workload, and submit it under another name.", delete_command),
        ],
    )

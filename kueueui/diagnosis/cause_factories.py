"""Factories for object references, causes and common remedies."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from kueueui.diagnosis.render.kubectl import (
    WORKLOAD_RESOURCE,
    build_kubectl_command,
    build_label_command,
    build_logs_command,
    build_patch_command,
    build_touch_command,
)
from kueueui.diagnosis.state.owner_graph import CLUSTER_CONFIG_KINDS, DiagnosisTarget, get_controller
from kueueui.records.base import Record
from kueueui.records.verdict import MAX_OBJECTS, Action, Cause, Ref, Remedy, Who
from kueueui.scheduler.label_matching import is_label_value

_RESUBMIT_PREFIX = "Delete the job and submit it again "
_MAX_QUOTE_LENGTH = 1000


def build_ref(kind: str, name: str, namespace: str = "") -> Ref:
    return Ref(kind, namespace or None, name)


def build_record_ref(record: Record) -> Ref:
    return build_ref(record.kind, record.name, record.namespace)


def build_cause(
    code: str,
    who: Who,
    headline: str,
    message: str,
    objects: Iterable[Ref | None] = (),
    remedies: Iterable[Remedy | None] = (),
    cluster: str | None = None,
) -> Cause:
    """Build a Cause, dropping None and duplicate `objects` and None `remedies`.

    The cause blocks unless `who` is "nobody". Its culprit is the first object that jobs can share: a cluster
    configuration object or a missing prebuilt Workload.
    """
    refs = tuple(dict.fromkeys(filter(None, objects)))[:MAX_OBJECTS]
    culprit = next(
        (ref for ref in refs if ref.kind in CLUSTER_CONFIG_KINDS or code == "prebuilt-workload-missing"), None
    )
    return Cause(
        code=code,
        message=message,
        who=who,
        objects=refs,
        remedies=tuple(filter(None, remedies)),
        blocks=who != "nobody",
        headline=headline,
        culprit=culprit,
        cluster=cluster,
    )


def build_unknown_cause(
    headline: str, evidence: str, advice: str, remedies: Iterable[Remedy | None] = (), objects: Iterable[Ref] = ()
) -> Cause:
    """Build the cause for a wait that has outlasted its timeout. `advice` says who should look, and where."""
    return build_cause("unknown", "nobody", headline, f"{evidence} The cause is not known. {advice}", objects, remedies)


def convert_to_unknown(cause: Cause) -> Cause:
    """Return `cause` with its text and remedies, for when it is not known whether waiting will clear it."""
    return replace(cause, code="unknown", who="nobody", blocks=False)


def quote_message(source: str, message: str) -> str:
    """Return a sentence that attributes `message` to `source`, or "" if `message` is empty."""
    text = message.strip()
    if len(text) > _MAX_QUOTE_LENGTH:
        text = text[:_MAX_QUOTE_LENGTH] + "…"
    return text and f"{source} says: {text}{'' if text.endswith(('.', '…')) else '.'}"


def build_resubmit_remedy(change: str) -> Remedy:
    """Build a remedy for immutable fields, which include most of a pod template. `change` ends its sentence."""
    return Remedy(f"{_RESUBMIT_PREFIX}{change}.")


def redirect_resubmit_remedies(cause: Cause, target: DiagnosisTarget) -> Cause:
    """Rewrite the advice to delete and resubmit a Deployment's pod, whose replacement would be blocked again."""
    if not (deployment := find_deployment_name(target)):
        return cause
    prefix = f'Apply the Deployment "{deployment}" again '
    remedies = (replace(remedy, text=remedy.text.replace(_RESUBMIT_PREFIX, prefix)) for remedy in cause.remedies)
    return replace(cause, remedies=tuple(remedies))


def build_touch_remedy(target: DiagnosisTarget, text: str) -> Remedy:
    return Remedy(text, build_touch_command(*target.annotated_object, target.record.namespace))


def get_deployment_name(controller_kind: str, controller_name: str, pod_labels: Mapping[str, str]) -> str:
    """Return the name of a pod's Deployment, which names each ReplicaSet by its template hash, or "" if it has none."""
    name, _, template_hash = controller_name.rpartition("-")
    return name if controller_kind == "ReplicaSet" and template_hash == pod_labels.get("pod-template-hash") else ""


def find_deployment_name(target: DiagnosisTarget) -> str:
    pod = target.record
    controller = get_controller(pod)
    return (
        get_deployment_name(controller.kind, controller.name, pod.labels) if controller and target.queued_pods else ""
    )


def build_relabel_remedy(
    target: DiagnosisTarget, key: str, value: str, text: str, action_name: str, parameter_name: str
) -> Remedy:
    """Build a remedy that sets the label `key`. `parameter_name` is the action's parameter that takes `value`."""
    job, namespace, labels = target.ref, target.record.namespace, {key: value}
    if parent := target.parent:
        return Remedy(text, build_label_command(parent[0], [parent[1]], labels, namespace))
    if deployment := find_deployment_name(target):
        # Kueue copies a Deployment's labels over its template's, but only if its "deployment" integration is enabled.
        patch = {"metadata": {"labels": labels}, "spec": {"template": {"metadata": {"labels": labels}}}}
        command = build_patch_command("deployment", deployment, patch, namespace) if is_label_value(value) else None
        return Remedy(f'{text} This relabels the Deployment "{deployment}", which then replaces its pods.', command)
    names = [pod.name for pod in target.queued_pods] or [job.name]
    if not (command := build_label_command(target.resource, names, labels, namespace)):
        return Remedy(text)
    parameters = {"namespace": namespace, "kind": job.kind, "name": job.name, parameter_name: value}
    return Remedy(text, command, Action(action_name, parameters))


def build_describe_remedy(target: DiagnosisTarget, text: str) -> Remedy:
    job = target.ref
    return Remedy(text, build_kubectl_command("describe", target.resource, job.name, namespace=job.namespace or ""))


def build_describe_pod_remedy(pod: Record, text: str) -> Remedy:
    return Remedy(text, build_kubectl_command("describe", "pod", pod.name, namespace=pod.namespace))


def build_kueue_log_remedy(kueue_namespace: str) -> Remedy:
    return Remedy("An admin can look for the job in Kueue's log.", build_logs_command(kueue_namespace))


def build_deactivate_remedy(namespace: str, workload: str, text: str, deployment: str = "") -> Remedy:
    """Build a remedy that stops a job. The pod of a `deployment` would be replaced, so that is scaled down instead."""
    if deployment:
        return Remedy(
            f'{text} The Deployment "{deployment}" would replace that pod, so this stops all of its pods.',
            build_kubectl_command("scale", "deployment", deployment, options=["--replicas=0"], namespace=namespace),
        )
    command = build_patch_command(WORKLOAD_RESOURCE, workload, {"spec": {"active": False}}, namespace)
    return Remedy(text, command, Action("deactivate", {"namespace": namespace, "workload": workload}))

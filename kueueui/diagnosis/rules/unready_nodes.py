"""The rule for pods that are bound to a node that is not ready.

Kubernetes gives such a node a NoExecute taint, and deletes each pod once its toleration expires. The pod then stays
Terminating until the kubelet returns, so the job recovers only if its controller replaces terminating pods.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kueueui.diagnosis.builder import DiagnosisBuilder
from kueueui.diagnosis.cause_factories import build_cause, build_record_ref, convert_to_unknown
from kueueui.diagnosis.rules import autoscalers, node_filters, storage
from kueueui.diagnosis.rules.node_health import build_node_remedy
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.owner_graph import get_controller, has_ended
from kueueui.formatting import format_timestamp, join_sentences
from kueueui.records.jobs import Job
from kueueui.records.pods import Node, Pod
from kueueui.records.verdict import Cause, Remedy
from kueueui.scheduler.label_matching import get_toleration_seconds

# The node controller taints one node every 10 s, and none during a large outage.
_CONTROLLER_TIMEOUT_SECONDS = 300
_FORCE_DELETION_REMEDY = Remedy(
    "If the machine is off, taint its Node with node.kubernetes.io/out-of-service:NoExecute, which removes its pods."
)


class _Outlook(NamedTuple):
    recovers: bool | None  # whether the job runs even if the node stays down; None if that is not known
    explanation: str


def find_unready_node(store: ObjectStore, pod: Pod) -> Node | None:
    node = store.get_object(Node, pod.node) if pod.may_have_lost_node else None
    return node if node and not node.ready else None


def check_unready_nodes(builder: DiagnosisBuilder, pods: Sequence[Pod]) -> Cause | None:
    """Return a cause for the pod among `pods` that is least likely to recover from the failure of its node."""
    active_count = sum(not (pod.terminating or has_ended(pod)) for pod in pods)
    lacks_pods = active_count < sum(pod_set.count for pod_set in builder.pod_sets)
    causes = (
        _build_cause(builder, pod, node)
        for pod in pods
        if (node := find_unready_node(builder.store, pod))
        and (not pod.terminating or (lacks_pods and not _predict_replacement(builder, pod).recovers))
    )
    return max(causes, key=lambda cause: (cause.blocks, cause.code == "unknown"), default=None)


def _build_cause(builder: DiagnosisBuilder, pod: Pod, node: Node) -> Cause:
    deletion, replacement = _predict_deletion(builder.store, pod, node), _predict_replacement(builder, pod)
    outlooks = [deletion] if deletion.recovers is False else [deletion, replacement]
    if outlooks[-1].recovers:
        outlooks.append(_predict_placement(builder.store, pod))
    results = {outlook.recovers for outlook in outlooks}
    message = join_sentences(
        f'The job has its quota, but the node "{node.name}" of its pod "{pod.name}" is not ready.',
        *(outlook.explanation for outlook in outlooks),
    )
    cause = build_cause(
        "container-cannot-start",
        "admin" if False in results else "nobody",
        "its node is not ready, and its pod will be replaced" if results == {True} else "its node is not ready",
        message,
        [build_record_ref(node)],
        [build_node_remedy([node]), _FORCE_DELETION_REMEDY if pod.terminating else None],
    )
    return convert_to_unknown(cause) if None in results and not cause.blocks else cause


def _predict_deletion(store: ObjectStore, pod: Pod, node: Node) -> _Outlook:
    if pod.terminating:
        return _Outlook(True, "The pod was deleted, and cannot terminate without its node.")
    since = max(node.unready_since or 0, pod.started_at or pod.created_at)
    taints = [taint for taint in node.taints if taint.effect == "NoExecute"]
    if not taints:
        is_overdue = store.dependencies.has_passed(since + _CONTROLLER_TIMEOUT_SECONDS)
        return _Outlook(False if is_overdue else None, "Kubernetes has not tainted the node to evict its pods.")
    if (seconds := get_toleration_seconds(taints, pod.spec.tolerations)) is None:
        return _Outlook(False, "The pod tolerates that without a time limit, so Kubernetes does not evict it.")
    deadline_text = format_timestamp(since + seconds)
    if store.dependencies.has_passed(since + seconds + _CONTROLLER_TIMEOUT_SECONDS):
        return _Outlook(None, f"Kubernetes should have deleted the pod at {deadline_text}.")
    return _Outlook(True, f"Unless the node recovers, Kubernetes deletes the pod at about {deadline_text}.")


def _predict_replacement(builder: DiagnosisBuilder, pod: Pod) -> _Outlook:
    if (controller := get_controller(pod)) is None:
        return _Outlook(False, "No controller replaces the pod.")
    job = builder.owner_graph.get_record(controller.uid)
    job = job if isinstance(job, Job) and job.kind == "Job" else None
    if controller.kind == "StatefulSet" or (job and job.awaits_pod_termination):
        return _Outlook(False, f"Its {controller.kind} replaces only a pod that has terminated, which needs the node.")
    if job and job.fails_with_first_pod:
        return _Outlook(None, "The deletion fails its Job, whose backoffLimit is 0.")
    if job or controller.kind == "ReplicaSet":
        return _Outlook(True, f"Its {controller.kind} then creates another pod.")
    return _Outlook(None, f"Whether its {controller.kind} replaces a pod that cannot terminate is not known.")


def _predict_placement(store: ObjectStore, pod: Pod) -> _Outlook:
    if node_filters.filter_nodes(store, pod.spec, tuple(storage.iter_bound_volumes(store, pod))).tolerated:
        return _Outlook(True, "")
    return _Outlook(None if autoscalers.has_managed_node_pools(store) else False, "No other present node can run it.")

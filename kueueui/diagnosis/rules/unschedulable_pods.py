"""Explains why kube-scheduler finds no node for an admitted job's pods.

The job is `waiting` only on evidence that waiting helps: its nodes are merely full, or a node is coming.
"""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from kueueui.diagnosis.builder import DiagnosisBuilder
from kueueui.diagnosis.cause_factories import (
    build_cause,
    build_resubmit_remedy,
    convert_to_unknown,
    quote_message,
)
from kueueui.diagnosis.rules import autoscalers, node_filters, storage
from kueueui.diagnosis.rules.assigned_flavors import suggest_idle_flavor
from kueueui.diagnosis.rules.node_obstacles import NodeObstacleFinder
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.formatting import (
    format_count,
    join_sentences,
)
from kueueui.records.pods import Pod, PodSpec
from kueueui.records.verdict import Cause, Remedy

_MAX_SAMPLED_PODS = 5
# The time in which an autoscaler normally answers a new pod.
_AUTOSCALER_RESPONSE_SECONDS = 60


def check_unscheduled_pods(builder: DiagnosisBuilder, pods: Sequence[Pod], job_pods: Sequence[Pod]) -> Cause | None:
    """Diagnose one pod for each of a few distinct specs among `pods`, and return the first cause that blocks."""
    pods_by_spec: dict[PodSpec, list[Pod]] = defaultdict(list)
    pods = list(filter(node_filters.is_rejected, pods)) or pods  # the others may merely be new
    for pod in pods:
        pods_by_spec[pod.spec].append(pod)
    groups = list(pods_by_spec.values())[:_MAX_SAMPLED_PODS]
    causes = filter(None, (_check_equal_pods(builder, group, job_pods, len(pods)) for group in groups))
    return max(causes, key=lambda cause: (cause.blocks, cause.code == "unknown"), default=None)


def _check_equal_pods(
    builder: DiagnosisBuilder, pods: Sequence[Pod], job_pods: Sequence[Pod], unscheduled_count: int
) -> Cause | None:
    pod = pods[0]
    scheduler_message = node_filters.get_scheduler_message(pod)
    cause = storage.check_claims(builder.store, builder.owner_graph, pod, scheduler_message)
    if cause is None:
        if not node_filters.is_rejected(pod):
            return None
        cause = _apply_autoscaler(builder, pods, NodeObstacleFinder(builder, pod, job_pods).find_obstacle())
    message = join_sentences(
        f"The job has its quota, but {format_count(unscheduled_count, 'pod')} cannot be placed on any node.",
        cause.message,
        quote_message("The scheduler", scheduler_message),
    )
    return replace(cause, message=message)


def _apply_autoscaler(builder: DiagnosisBuilder, pods: Sequence[Pod], cause: Cause) -> Cause:
    """Return `cause`, which holds for the present nodes, corrected by what an autoscaler has decided."""
    store, pod = builder.store, pods[0]
    pending_since = max(pod.created_at, builder.started_at or 0)  # a gated pod is older than its admission
    needs_new_node = cause.blocks or cause.code == "unknown"
    events = (event for item in pods for event in builder.owner_graph.list_object_events(item.uid))
    scale_up = autoscalers.find_scale_up(store, events)
    if scale_up and scale_up.who == "nobody":
        return build_cause("pods-unschedulable", "nobody", scale_up.headline, scale_up.explanation)
    if scale_up:
        cause = replace(cause, message=join_sentences(cause.message, scale_up.explanation))
        if needs_new_node and (remedy := _build_refusal_remedy(store, pod, scale_up)):
            cause = build_cause(
                "pods-unschedulable",
                scale_up.who,
                scale_up.headline,
                cause.message,
                cause.objects,
                (remedy, *cause.remedies),
            )
    elif (
        needs_new_node
        and autoscalers.has_managed_node_pools(store)
        and not store.dependencies.has_passed(pending_since + _AUTOSCALER_RESPONSE_SECONDS)
    ):
        message = join_sentences(cause.message, "An autoscaler may add a node, and has not answered yet.")
        return build_cause("pods-unschedulable", "nobody", "no present node takes its pods", message, cause.objects)
    elif needs_new_node and (caveat := autoscalers.describe_unseen_autoscaler(store, pod.spec, pending_since)):
        cause = convert_to_unknown(replace(cause, message=join_sentences(cause.message, caveat)))
    return suggest_idle_flavor(builder, pods, cause)


def _build_refusal_remedy(store: ObjectStore, pod: Pod, refusal: autoscalers.ScaleUp) -> Remedy | None:
    """Return a remedy if the autoscaler's `refusal`, rather than the present nodes, decides who must act."""
    if refusal.who == "admin":
        return Remedy("An admin can check the node pool's size limit, and the cloud's quota and capacity.")
    if refusal.is_pod_too_large and not node_filters.filter_nodes(store, pod.spec, ()).matching:
        # The pool is at zero, which is normal, and adding one of its nodes would not help.
        return build_resubmit_remedy("with smaller pods")
    return None

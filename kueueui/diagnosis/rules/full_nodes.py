"""Explains a pod whose eligible nodes have no room, and names the jobs that occupy them."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from kueueui.diagnosis.builder import DiagnosisBuilder, find_target
from kueueui.diagnosis.cause_factories import build_cause, build_ref, build_resubmit_remedy
from kueueui.diagnosis.render.kubectl import build_kubectl_command
from kueueui.diagnosis.rules.node_filters import get_allocatable_requests
from kueueui.diagnosis.rules.topology import get_node_requests
from kueueui.diagnosis.state.node_capacity import count_fitting_pods, find_quota_excess, get_free_capacity
from kueueui.diagnosis.state.node_usage import get_node_usage
from kueueui.diagnosis.state.owner_graph import has_ended
from kueueui.formatting import format_resource_amount, format_resource_list, join_sentences
from kueueui.records.base import ResourceList
from kueueui.records.pods import Node, OtherPod, Pod
from kueueui.records.verdict import Cause, Ref, Remedy

_MAX_NAMED_HOLDERS = 10


def build_full_nodes_cause(
    builder: DiagnosisBuilder, pod: Pod, nodes: Sequence[Node], job_pods: Sequence[Pod]
) -> Cause:
    """Build the cause for `pod`, for which all of `nodes` are eligible and none has room."""
    store, requests = builder.store, get_allocatable_requests(builder.store, pod.spec)
    own_usage: dict[str, Counter[str]] = defaultdict(Counter)
    for job_pod in job_pods:
        if job_pod.node and not has_ended(job_pod) and not job_pod.terminating:
            own_usage[job_pod.node].update(dict(get_node_requests(job_pod.spec), pods=1000))

    def fits_beside_own_pods(node: Node) -> bool:
        capacity, usage = get_free_capacity(store, node, "daemon pods"), own_usage[node.name]
        return bool(
            count_fitting_pods(requests, {name: max(0, value - usage[name]) for name, value in capacity.items()})
        )

    excess_flavors = [
        flavor
        for (flavor, resource), _ in builder.usage
        if resource in find_quota_excess(store, flavor)
        and not any(
            count_fitting_pods(_select_request(requests, resource), get_free_capacity(store, node)) for node in nodes
        )
    ]
    objects: list[Ref] = [build_ref("ResourceFlavor", name) for name in excess_flavors[:1]]
    quota_text = objects and f'The quotas for the flavor "{excess_flavors[0]}" exceed what its nodes have'
    quota_remedy = None
    if objects:
        command = build_kubectl_command("edit", "clusterqueue", builder.cluster_queue)
        quota_remedy = Remedy("For later jobs, an admin can lower the quota to what the nodes have.", command)

    contested_nodes = [node for node in nodes if node.name not in own_usage or fits_beside_own_pods(node)]
    if not contested_nodes:
        # The pods of a batch Job can end one by one. Those of other kinds wait for each other, or never end.
        is_sequential = builder.target.ref.kind == "Job"
        message = join_sentences(
            "The job's own pods fill every node that it may use.",
            quota_text and f"{quota_text}.",
            is_sequential and "The rest run when those end, which never happens if the pods wait for each other.",
        )
        remedies = [build_resubmit_remedy("with fewer or smaller pods"), Remedy("An admin can add nodes.")]
        headline = "the nodes cannot hold all of its pods at once"
        return build_cause(
            "pods-unschedulable", "nobody" if is_sequential else "submitter", headline, message, objects, remedies
        )

    free_by_node = {node.name: get_free_capacity(store, node) for node in nodes}

    def compute_shortfall(node: Node) -> float:
        free = free_by_node[node.name]
        return sum(max(0, value - free.get(name, 0)) / value for name, value in requests if value)

    closest_node = min(contested_nodes, key=compute_shortfall)
    holders = _find_holders(builder, closest_node, requests)
    priority = builder.priority.value or 0
    outranks_holder = any(value is not None and value < priority for value in holders.values())
    message = join_sentences(
        _describe_shortage(requests, list(free_by_node.values())),
        "It runs when other pods end.",
        quota_text and not outranks_holder and f"{quota_text}, so Kueue admitted more than fits.",
        quota_text
        and outranks_holder
        and f"{quota_text}, so Kueue admitted it beside a job of lower priority instead of preempting that job.",
    )
    headline = "no single node has enough free for one of its pods"
    alternatives = [Remedy("Smaller pods would fit sooner."), quota_remedy]
    return build_cause("pods-unschedulable", "nobody", headline, message, [*holders, *objects], alternatives)


def _select_request(requests: ResourceList, resource: str) -> ResourceList:
    return tuple(item for item in requests if item[0] == resource)


def _find_holders(builder: DiagnosisBuilder, node: Node, requests: ResourceList) -> dict[Ref, int | None]:
    """Return the Workload priority of each other job or pod that uses what `node` lacks, largest first."""
    free = get_free_capacity(builder.store, node)
    lacking = [(name, value) for name, value in requests if value > free.get(name, 0)]

    def compute_share(pod: Pod | OtherPod) -> float:
        pod_requests = dict(get_node_requests(pod.spec))
        return sum(pod_requests.get(name, 0) / value for name, value in lacking) if lacking else 1

    holders: dict[Ref, int | None] = {}
    pods = get_node_usage(builder.store).list_node_pods(node.name)
    for pod in sorted(filter(compute_share, pods), key=lambda pod: (-compute_share(pod), pod.uid)):
        if isinstance(pod, OtherPod):
            if not pod.is_daemon:
                holders[build_ref("Pod", pod.pod_name, pod.pod_namespace)] = None
        elif (target := find_target(builder.store, builder.owner_graph, pod.uid)) is None:
            holders[build_ref("Pod", pod.name, pod.namespace)] = None
        elif target.key != builder.target.key:
            holders[target.ref] = target.workload.priority or 0 if target.workload else None
        if len(holders) == _MAX_NAMED_HOLDERS:
            break
    return holders


def _describe_shortage(requests: ResourceList, free_by_node: Sequence[dict[str, int]]) -> str:
    # The message omits free quantities, which change with every pod in the cluster.
    for name, value in requests:
        quantities = [free.get(name, 0) for free in free_by_node]
        if value > max(quantities):
            is_fragmented = sum(quantities) >= value
            detail = (
                "That much is free in all, but scattered over several nodes" if is_fragmented else "The nodes are full"
            )
            return f"One pod needs {format_resource_amount(name, value)} on a single node. {detail}."
    return f"No node has {format_resource_list(requests)} free at once."

"""Describes nodes that are cordoned, not ready or tainted because of their condition."""

from collections.abc import Sequence

from msgspec.structs import replace

from kueueui.diagnosis.render.kubectl import build_kubectl_command
from kueueui.formatting import format_list
from kueueui.records.pods import Node, Taint
from kueueui.records.verdict import Remedy

# Set by Kubernetes, a cloud provider or an autoscaler because of the node's condition. A job should not tolerate them.
_SYSTEM_TAINT_PREFIXES = (
    *("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", "node.cilium.io/"),
    *("ToBeDeletedByClusterAutoscaler", "karpenter.sh/"),
)


def is_system_taint(taint: Taint) -> bool:
    return taint.key.startswith(_SYSTEM_TAINT_PREFIXES) or taint.key.endswith(
        "/agent-not-ready"
    )  # as CSI drivers name it


def restore_node(node: Node) -> Node:
    """Return `node` as it would be in service."""
    taints = tuple(taint for taint in node.taints if not is_system_taint(taint))
    return replace(node, ready=True, unschedulable=False, taints=taints)


def describe_out_of_service(nodes: Sequence[Node]) -> str:
    def describe_state(node: Node) -> str:
        if not node.ready or node.unschedulable:
            return "is cordoned" if node.ready else "is not ready"
        return f"has the taint {format_list(taint.key for taint in node.taints if is_system_taint(taint))}"

    return format_list(f'"{node.name}" {describe_state(node)}' for node in nodes)


def build_node_remedy(nodes: Sequence[Node]) -> Remedy:
    """Build a read-only remedy: a node is cordoned for a reason, which only its admin knows."""
    node = max(nodes, key=lambda node: (node.ready, node.unschedulable))
    is_cordoned = node.ready and node.unschedulable
    text = "Uncordon the node once its maintenance is over." if is_cordoned else "Find out what is wrong with the node."
    return Remedy(text, build_kubectl_command("describe", "node", node.name))

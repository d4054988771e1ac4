"""Dominant resource shares, and the order that they give to ClusterQueues, as in Kueue's `fair_sharing.go`."""

import math
from collections.abc import Hashable

import msgspec

from kueueui.records.base import FlavorResource, FlavorResourceQuantities, MilliQuantity
from kueueui.scheduler.releases import Feature, Features, get_features
from kueueui.scheduler.resource_node import CohortTree, ResourceNode

FINAL_SHARE_STRATEGY = "LessThanOrEqualToFinalShare"
INITIAL_SHARE_STRATEGY = "LessThanInitialShare"
DEFAULT_STRATEGIES = (FINAL_SHARE_STRATEGY, INITIAL_SHARE_STRATEGY)


class Share(msgspec.Struct, frozen=True, gc=False):
    """Kueue's DRS: how much a ClusterQueue or Cohort borrows, in thousandths of what its parent can lend."""

    weighted: float = 0  # infinite for a borrower with weight 0
    unweighted: float = 0
    dominant_resource: str = ""
    borrowed: frozenset[FlavorResource] = frozenset()

    @property
    def rank(self) -> tuple[float, float]:
        """The sort key that Kueue's `CompareDRS` implies."""
        return self.weighted, self.unweighted if self.weighted == math.inf else 0


_MAX_CACHED_SHARES = 64  # of one node
_ZERO_SHARE = Share()
_LATEST_FEATURES = get_features()


def compute_share(tree: CohortTree, node: ResourceNode, features: Features = _LATEST_FEATURES) -> Share:
    """Compute the dominant resource share of `node` from the usage in `tree`."""
    return compute_share_with(tree, node, "", (), features)


def compute_share_with(
    tree: CohortTree, node: ResourceNode, queue: str, usage: FlavorResourceQuantities, features: Features, sign: int = 1
) -> Share:
    """Compute the share of `node` if `queue`, which is in its subtree, gained (`sign` 1) or lost (-1) `usage`."""
    shares: dict[Hashable, Share] | None = tree.share_cache.get(node)
    if shares is None or len(shares) > _MAX_CACHED_SHARES:
        shares = tree.share_cache[node] = {}
    key = (features, queue, usage, sign) if usage else features
    if (share := shares.get(key)) is None:
        share = shares[key] = _compute_share(tree, node, tree.get_borrowed(node, queue, usage, sign), features)
    return share


def _compute_share(
    tree: CohortTree, node: ResourceNode, borrowed: dict[FlavorResource, MilliQuantity], features: Features
) -> Share:
    if node.parent is None:
        return _ZERO_SHARE
    if not node.fair_weight and Feature.ZERO_WEIGHT_WITHIN_NOMINAL not in features:
        return Share(math.inf)
    if not borrowed:
        return _ZERO_SHARE
    amounts: dict[str, MilliQuantity] = {}
    for (_, resource), excess in borrowed.items():
        amounts[resource] = amounts.get(resource, 0) + excess
    lendable = tree.get_lendable(node.parent)
    ratio, dominant_resource = 0.0, ""
    for resource, amount in sorted(amounts.items()):
        if lendable.get(resource, 0) > 0 and (resource_ratio := amount * 1000 / lendable[resource]) > ratio:
            ratio, dominant_resource = resource_ratio, resource
    if Feature.UNROUNDED_SHARES not in features:
        rounded = int(ratio) * 1000 // max(1, round(node.fair_weight * 1000)) if node.fair_weight else math.inf
        minimum = 1 if Feature.NONZERO_BORROWER_SHARE in features else 0
        return Share(max(minimum, rounded), 0, dominant_resource, frozenset(borrowed))
    weighted = ratio / node.fair_weight if node.fair_weight else math.inf if ratio else 0
    return Share(weighted, ratio, dominant_resource, frozenset(borrowed))


def find_competing_subtrees(first: ResourceNode, second: ResourceNode) -> tuple[ResourceNode, ResourceNode]:
    """Return the children of the two queues' lowest common ancestor that hold them: Kueue's `getAlmostLCAs`."""
    first_by_parent = {node.parent: node for node in first.iter_path_to_root()}
    node = next(node for node in second.iter_path_to_root() if node.parent in first_by_parent)
    return first_by_parent[node.parent], node

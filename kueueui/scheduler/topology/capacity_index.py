"""Finds the leaves that can hold some pods, without a pass over all leaves. Kueue has no counterpart.

Where most jobs differ in their requests, counts by pod shape are seldom reused, and each costs a pass. A set of leaves
is an integer with one bit per leaf, so that an intersection of thousands takes nanoseconds.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from operator import or_

from kueueui.records.base import MilliQuantity

type LeafSet = int
type FreeCapacity = Mapping[str, Sequence[MilliQuantity]]  # by resource, and then by leaf


def build_leaf_set(leaves: Iterable[int]) -> LeafSet:
    """`leaves` must be distinct."""
    return sum(1 << leaf for leaf in leaves)


def list_leaves(leaves: LeafSet) -> list[int]:
    return [leaf for leaf, bit in enumerate(reversed(f"{leaves:b}")) if bit == "1"]


class CapacityIndex:
    """Indexes each resource of `free`, which must not change, on its first use. Requests are one pod's, and nonzero."""

    def __init__(self, free: FreeCapacity) -> None:
        self._free = free
        # By resource: the distinct free amounts in ascending order, and the leaves that have at least each.
        self._thresholds: dict[str, tuple[list[MilliQuantity], list[LeafSet]]] = {}

    def filter_leaves(self, leaves: LeafSet, requests: Mapping[str, MilliQuantity], pod_count: int) -> LeafSet:
        """Return the `leaves` that can each hold `pod_count` pods."""
        for resource, amount in requests.items():
            amounts, leaf_sets = self._thresholds.get(resource) or self._index_resource(resource)
            leaves &= leaf_sets[bisect_left(amounts, amount * pod_count)]
        return leaves

    def find_tightest_leaf(
        self, leaves: LeafSet, requests: Mapping[str, MilliQuantity], pod_count: int
    ) -> tuple[int, int] | None:
        """Return the least capacity of `leaves` that is at least `pod_count` pods, and the first leaf that has it."""
        if not (fitting := self.filter_leaves(leaves, requests, pod_count)):
            return None

        def find_smaller_leaves(capacity: int) -> LeafSet:
            return fitting ^ self.filter_leaves(fitting, requests, capacity + 1)

        low = high = pod_count
        while not find_smaller_leaves(high):
            low, high = high + 1, high * 2
        capacity = low + bisect_left(range(low, high), True, key=lambda count: bool(find_smaller_leaves(count)))
        tightest = find_smaller_leaves(capacity)
        return capacity, (tightest & -tightest).bit_length() - 1

    def _index_resource(self, resource: str) -> tuple[list[MilliQuantity], list[LeafSet]]:
        leaves_by_amount: dict[MilliQuantity, LeafSet] = defaultdict(int)
        for leaf, amount in enumerate(self._free.get(resource, ())):
            leaves_by_amount[amount] |= 1 << leaf
        amounts = sorted(leaves_by_amount)
        leaf_sets = list(accumulate(map(leaves_by_amount.__getitem__, reversed(amounts)), or_, initial=0))
        entry = self._thresholds[resource] = amounts, leaf_sets[::-1]
        return entry

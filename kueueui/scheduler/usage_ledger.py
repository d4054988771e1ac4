"""The LocalQueues' usage under admission fair sharing, as in Kueue's `AfsUsageLedger`.

Kueue keeps an amount for each resource. Every operation on them is linear, so their weighted sum is enough here.
"""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from kueueui.records.base import FlavorResourceQuantities
from kueueui.records.cluster_config import AdmissionFairSharing
from kueueui.records.queue_state import LocalQueueUsage

type LocalQueueKey = tuple[str, str]  # the namespace and name


def sum_weighted_amounts(policy: AdmissionFairSharing, amounts: Iterable[tuple[str, float]]) -> float:
    weights = dict(policy.resource_weights)
    return sum(weights.get(resource, 1) * amount for resource, amount in amounts)


def compute_weighted_usage(policy: AdmissionFairSharing, quota: FlavorResourceQuantities) -> float:
    return sum_weighted_amounts(policy, ((resource, amount / 1000) for (_, resource), amount in quota))


def compute_entry_penalty(policy: AdmissionFairSharing, quota: FlavorResourceQuantities) -> float:
    """An admission counts at once as if the Workload had already run for one sampling interval."""
    requests = tuple(item for item in quota if item[0][1] != "pods")
    return _compute_decay(policy, policy.sampling_seconds) * compute_weighted_usage(policy, requests)


def _compute_decay(policy: AdmissionFairSharing, seconds: float) -> float:
    return 1 - math.pow(0.5, seconds / policy.half_life_seconds) if policy.half_life_seconds else 0


class UsageLedger:
    def __init__(self, policy: AdmissionFairSharing, usages: Mapping[str, Sequence[LocalQueueUsage]]) -> None:
        """`usages` has the LocalQueues of each ClusterQueue that orders by usage."""
        self.policy = policy
        self.cluster_queues = frozenset(usages)
        local_queues = {(item.namespace, item.name): item for items in usages.values() for item in items}
        self._weights = {key: item.weight for key, item in local_queues.items()}
        self._usage = {key: item.usage for key, item in local_queues.items()}

    def __len__(self) -> int:
        return len(self._usage)

    def copy(self) -> Self:
        duplicate = copy.copy(self)
        duplicate._usage = dict(self._usage)
        return duplicate

    def get_weight(self, key: LocalQueueKey) -> float:
        return self._weights.get(key, 1)

    def get_usage(self, key: LocalQueueKey) -> float:
        """Return the usage divided by the LocalQueue's weight. The lowest is admitted first."""
        weight = self.get_weight(key)
        return self._usage.get(key, 0) / weight if weight > 0 else math.inf

    def add_penalty(self, key: LocalQueueKey, quota: FlavorResourceQuantities) -> None:
        if key in self._usage:
            self._usage[key] += compute_entry_penalty(self.policy, quota)

    def apply_decay(self, seconds: float, admitted_usage: Mapping[LocalQueueKey, float]) -> None:
        """Move each usage towards its `admitted_usage`, a `compute_weighted_usage` that held for `seconds`."""
        decay = _compute_decay(self.policy, seconds)
        for key, usage in self._usage.items():
            self._usage[key] += decay * (admitted_usage.get(key, 0) - usage)

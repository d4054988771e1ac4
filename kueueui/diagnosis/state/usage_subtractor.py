"""Subtracts node usage from a flavor's capacity incrementally, since one admission changes few of its leaves."""

from collections.abc import Iterator, Mapping
from itertools import compress
from operator import is_not
from typing import Any

from kueueui.records.pods import DomainId
from kueueui.scheduler.topology.flavor_snapshot import FlavorSnapshot
from kueueui.scheduler.topology.tree import Resources

# By a name and a multiplier: the requests by node name or leaf id. Changed requests must be a new object.
type UsageTerms = dict[tuple[str, int], Mapping[Any, Resources]]


class UsageSubtractor:
    def __init__(self, base: FlavorSnapshot) -> None:
        self._result = base
        self._terms: UsageTerms = {}  # those subtracted in `_result`
        self._leaves: dict[str | DomainId, int] = {
            node.name: leaf for leaf, nodes in enumerate(base.tree.leaf_nodes) for node in nodes
        }
        self._leaves.update(base.tree.leaf_indexes.items())

    def subtract_terms(self, terms: UsageTerms) -> FlavorSnapshot:
        """Return the base minus `terms`. Earlier results stay unchanged, and the caller must not mutate this one."""
        result = self._result.copy()
        result.subtract_resources(self._iter_missing_entries(terms, self._terms, sign=1))
        result.subtract_resources(self._iter_missing_entries(self._terms, terms, sign=-1))
        self._result, self._terms = result, {key: dict(usage) for key, usage in terms.items()}
        return result

    def _iter_missing_entries(
        self, terms: UsageTerms, others: UsageTerms, sign: int
    ) -> Iterator[tuple[int, Resources, int]]:
        """Yield the leaf, requests and multiplier of each entry of `terms` that `others` lacks."""
        for (name, multiplier), usage in terms.items():
            other_requests = map(others.get((name, multiplier), {}).get, usage)
            for key in compress(usage, map(is_not, usage.values(), other_requests, strict=True)):
                if key in self._leaves:
                    yield self._leaves[key], usage[key], sign * multiplier

"""Which admitted Workloads keep a pending one from its nodes. Kueue has no counterpart: it reports only counts."""

from collections.abc import Mapping
from typing import NamedTuple

from kueueui.records.job_diagnosis import TopologyUsage
from kueueui.records.pods import DomainId
from kueueui.scheduler.topology.snapshot import TopologyRequests, TopologySnapshot


class Obstruction(NamedTuple):
    keys: list[str]  # the Workloads without which the requests fit; none of them can be spared
    level: str = ""  # for a single required request: its level, and the value of the domain that it would take
    domain: str = ""


def find_target_leaves(
    current: TopologySnapshot, future: TopologySnapshot, requests: TopologyRequests
) -> set[DomainId]:
    """Return the leaves where `requests` should go once the usage has dropped from `current` to `future`.

    For a single required request, that is the domain which holds the most of its pods already.
    """
    match future.list_placements(requests):
        case [(flavor, _, placement)] if (
            (search := future.create_search(flavor, placement))
            and (domains := search.list_required_domains())
            and (counts := current.flavors[flavor].get_counts(placement))
        ):
            level, index = max(domains, key=lambda domain: counts.pods[domain[0]][domain[1]])
            return {counts.tree.leaf_ids[leaf] for leaf in counts.tree.get_leaves(level, index)}
    return {leaf_id for item in future.find_assignment(requests) or () for leaf_id, _ in item.domains}


def find_obstruction(
    current: TopologySnapshot, requests: TopologyRequests, candidates: Mapping[str, TopologyUsage]
) -> Obstruction | None:
    """Remove all `candidates`, and spare in order each that need not end. Return None if `requests` never fit."""
    snapshot = current.copy()
    for usage in candidates.values():
        snapshot.remove_usage(usage)
    if not snapshot.has_capacity(requests):
        return None
    keys = []
    for key, usage in candidates.items():
        snapshot.add_usage(usage)
        if not snapshot.has_capacity(requests):
            snapshot.remove_usage(usage)
            keys.append(key)
    match snapshot.list_placements(requests):
        case [(flavor, _, placement)] if placement.topology and (level := placement.topology.required):
            tree, assignment = snapshot.flavors[flavor].tree, snapshot.find_assignment(requests) or ()
            for leaf_id, _ in (domain for item in assignment for domain in item.domains):
                return Obstruction(keys, level, tree.values[-1][tree.leaf_indexes[leaf_id]][tree.levels.index(level)])
    return Obstruction(keys)

"""Builds the tree of cohorts and ClusterQueues, and flattens it to rows for templates/queues/tree.html."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import NamedTuple

from kueueui.verdicts.queries.queues import ClusterQueueReport, CohortReport, JobCounts

PAGE_SIZE = 60


@dataclass
class TreeNode:
    report: CohortReport | ClusterQueueReport
    children: list[TreeNode] = field(default_factory=list)
    unfiltered: TreeNode | None = None  # set in a copy from `filter_tree`

    @property
    def is_cohort(self) -> bool:
        return isinstance(self.report, CohortReport)

    @cached_property
    def queues(self) -> list[ClusterQueueReport]:
        """The ClusterQueues in this subtree, which for a leaf is the node's own."""
        if isinstance(self.report, ClusterQueueReport):
            return [self.report]
        return [queue for child in self.children for queue in child.queues]

    @property
    def unhealthy_count(self) -> int:
        return sum(queue.health != "active" for queue in self.queues)

    @property
    def job_counts(self) -> JobCounts:
        """The totals of the whole subtree, like the cohort's quota, even if a filter hides some queues."""
        queues = (self.unfiltered or self).queues
        return JobCounts(
            *(sum(getattr(queue.jobs, state) for queue in queues) for state in JobCounts.__struct_fields__)
        )


class TreeRow(NamedTuple):
    node: TreeNode
    connectors: tuple[bool, ...]  # for each level below the root, down to the node's: whether a sibling follows
    is_expanded: bool  # whether the node's children are the next rows

    @property
    def is_in_cohort_tree(self) -> bool:
        return self.node.is_cohort or bool(self.connectors)


def build_tree(
    cohorts: Iterable[CohortReport], queues: Iterable[ClusterQueueReport]
) -> tuple[list[TreeNode], dict[str, TreeNode]]:
    """Return the root nodes, cohorts first, and the cohort nodes by name."""
    cohort_nodes = {cohort.name: TreeNode(cohort) for cohort in sorted(cohorts, key=lambda cohort: cohort.name)}
    roots: list[TreeNode] = []
    for node in [*cohort_nodes.values(), *map(TreeNode, queues)]:
        parent_name = node.report.parent if isinstance(node.report, CohortReport) else node.report.cohort
        if parent_name in cohort_nodes:
            cohort_nodes[parent_name].children.append(node)
        else:
            roots.append(node)
    # Many queues may have no cohort, so list the unhealthy ones first, then those with waiting jobs.
    roots.sort(key=lambda node: () if node.is_cohort else (not node.unhealthy_count, not node.job_counts.waiting))
    return roots, cohort_nodes


def filter_tree(
    nodes: Iterable[TreeNode], predicate: Callable[[ClusterQueueReport], bool], cohort_query: str = ""
) -> list[TreeNode]:
    """Return a copy that has only the queues that satisfy `predicate`, and their ancestors.

    A cohort whose name contains a non-empty `cohort_query` is kept even if it has no such queue.
    """
    copies = []
    for node in nodes:
        children, report = filter_tree(node.children, predicate, cohort_query), node.report
        if isinstance(report, ClusterQueueReport):
            is_kept = predicate(report)
        else:
            is_kept = bool(children or (cohort_query and cohort_query in report.name))
        if is_kept:
            copies.append(TreeNode(report, children, node.unfiltered or node))
    return copies


def _iter_rows(
    nodes: Sequence[TreeNode], max_depth: float, parent_connectors: tuple[bool, ...] | None = None
) -> Iterator[TreeRow]:
    for node in nodes:
        connectors = () if parent_connectors is None else (*parent_connectors, node is not nodes[-1])
        is_expanded = bool(node.children) and len(connectors) < max_depth
        yield TreeRow(node, connectors, is_expanded)
        if is_expanded:
            yield from _iter_rows(node.children, max_depth, connectors)


def flatten_tree(roots: Sequence[TreeNode], collapse: bool) -> list[TreeRow]:
    """List the rows depth first. With `collapse`, expand only the levels that fit in PAGE_SIZE, but at least one."""
    all_rows = list(_iter_rows(roots, math.inf))
    if not collapse or sum(row.is_in_cohort_tree for row in all_rows) <= PAGE_SIZE:
        return all_rows
    cohort_roots = [root for root in roots if root.is_cohort]
    max_depth = next(depth for depth in count(1) if len(list(_iter_rows(cohort_roots, depth + 1))) > PAGE_SIZE)
    return list(_iter_rows(roots, max_depth))

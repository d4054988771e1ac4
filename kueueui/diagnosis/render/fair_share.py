"""Answers "is this ClusterQueue getting its share?", naming only the queues and cohorts that the reader may see."""

from collections.abc import Callable

from kueueui.diagnosis.queues.fair_shares import Contest, TreeShares, round_share
from kueueui.formatting import format_number, format_resource_name, join_sentences
from kueueui.records.fair_share import QueueFairShare
from kueueui.scheduler.fair_sharing import Share
from kueueui.scheduler.resource_node import ResourceNode


def render_fair_share(shares: TreeShares, queue: str, is_visible: Callable[[ResourceNode], bool]) -> QueueFairShare:
    def format_node(node: ResourceNode) -> str:
        if is_visible(node):
            return f'"{node.name}"' if node.is_queue else f'the cohort "{node.name}"'
        return "another queue" if node.is_queue else "another cohort"

    def get_rank(order: list[str]) -> int | None:
        return order.index(queue) + 1 if queue in order else None

    fair_share = shares.build_fair_share(shares.tree.queues[queue])
    return QueueFairShare(
        fair_share.weight,
        fair_share.share,
        fair_share.dominant_resource,
        standing=shares.get_standing(queue),
        summary=_format_summary(shares, queue, format_node),
        admission_rank=get_rank(shares.admission_order),
        preemption_rank=get_rank(shares.preemption_order),
    )


def _format_summary(shares: TreeShares, queue: str, format_node: Callable[[ResourceNode], str]) -> str:
    share, contest = shares.shares[shares.tree.queues[queue]], shares.contests.get(queue)
    if contest and contest.is_won:
        never_preempts = shares.tree.specs[queue].preemption.reclaim_within_cohort == "Never"
        return join_sentences(
            f"It gets less than its share: {_format_contest(contest, format_node)}.",
            never_preempts and "It never preempts other queues, so it waits for their jobs to end.",
        )
    if deprived := shares.find_deprived_queue(queue):
        resource = format_resource_name(share.dominant_resource) or "quota"
        other = format_node(shares.tree.queues[deprived])
        return f"It gets more than its share: it borrows {resource} while {other} waits with a smaller share."
    if contest:
        return f"It gets its share, although a job waits: {_format_contest(contest, format_node)}."
    if not shares.has_waiting_job(queue):
        return "It gets its share: none of its jobs waits for quota."
    if shares.is_at_own_limit(queue):
        return "It gets its share: its next job waits for its own jobs, since it is at its maximum quota."
    return "It gets its share: no other queue borrows quota that its next job lacks."


def _format_contest(contest: Contest, format_node: Callable[[ResourceNode], str]) -> str:
    subject = "its share" if contest.node.is_queue else f"the share of {format_node(contest.node)}"
    return (
        f"with its next job, {subject} would be {_format_share(contest.new_share)}, "
        f"against {_format_share(contest.rival_share)} for {format_node(contest.rival)}"
    )


def _format_share(share: Share) -> str:
    rounded = round_share(share)
    return "infinite" if rounded is None else format_number(rounded)

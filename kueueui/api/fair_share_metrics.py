"""The Prometheus metrics of fair sharing."""

import math
from collections.abc import Iterator

from kueueui.api.exposition import Metric
from kueueui.records.fair_share import FairShare
from kueueui.verdicts.queries.queues import QueueReader

_STANDING_VALUES = {"below": -1, "fair": 0, "above": 1}


def collect_fair_share_metrics(reader: QueueReader) -> Iterator[Metric]:
    """Return only the metrics that have samples, so none without fair sharing."""
    weight, share, standing, admission_rank, preemption_rank, local_usage, local_rank = metrics = [
        Metric(f"kueueui_fair_share{suffix}", help_text, labels=labels)
        for suffix, help_text, labels in (
            ("_weight", "The fair-sharing weight of a ClusterQueue or Cohort.", ["kind", "name"]),
            ("", "Its weighted share, in thousandths.", ["kind", "name", "dominant_resource"]),
            ("_standing", "-1 if a ClusterQueue gets less than its share, 1 if more, else 0.", ["cluster_queue"]),
            ("_admission_rank", "From 1, for the first queues that wait for shared quota.", ["cluster_queue"]),
            ("_preemption_rank", "From 1, for the queues that another may preempt.", ["cluster_queue"]),
            ("_local_queue_usage", "A LocalQueue's recent usage over its weight.", ["namespace", "local_queue"]),
            ("_local_queue_rank", "From 1, under usage-based admission.", ["namespace", "local_queue"]),
        )
    ]

    def add_share(kind: str, name: str, item: FairShare) -> None:
        weight.add_sample([kind, name], item.weight)
        share.add_sample([kind, name, item.dominant_resource or ""], math.inf if item.share is None else item.share)

    for name, cohort_share in reader.fair_shares.iter_cohort_shares():
        add_share("Cohort", name, cohort_share)
    for name in reader.visible_queues:
        if queue_share := reader.fair_shares.get_queue_share(name):
            add_share("ClusterQueue", name, queue_share)
            standing.add_sample([name], _STANDING_VALUES[queue_share.standing])
            if queue_share.admission_rank:
                admission_rank.add_sample([name], queue_share.admission_rank)
            if queue_share.preemption_rank:
                preemption_rank.add_sample([name], queue_share.preemption_rank)
    for key, local_share in reader.local_queue_shares.items():
        local_usage.add_sample(key, math.inf if local_share.usage is None else local_share.usage)
        local_rank.add_sample(key, local_share.rank)
    return (metric for metric in metrics if metric.samples)

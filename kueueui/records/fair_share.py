"""The fair-sharing status of a ClusterQueue or cohort. docs/queues.md describes each field."""

from typing import Literal

from kueueui.records.verdict import ResponseStruct

type Standing = Literal["below", "fair", "above"]


class FairShare(ResponseStruct, frozen=True):
    weight: float
    share: int | None  # Kueue's weighted share, in thousandths; null for a borrower with weight 0, where it is infinite
    dominant_resource: str | None  # null while nothing is borrowed


class QueueFairShare(FairShare, frozen=True):
    standing: Standing
    summary: str  # answers "is this queue getting its share?"
    admission_rank: int | None  # from 1, for the first few queues of its tree that wait for quota
    preemption_rank: int | None  # from 1, among the queues of its tree whose jobs another queue may preempt


class LocalQueueShare(ResponseStruct, frozen=True):
    """A LocalQueue's position under usage-based admission fair sharing."""

    weight: float
    consumed: dict[str, float]  # the decaying average of its usage, in cores, bytes or units
    usage: float | None  # its weighted sum, with recent admissions, divided by `weight`; null if that is 0
    rank: int  # from 1: the LocalQueue with the least `usage` is admitted first
    queue_count: int

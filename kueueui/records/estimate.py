"""Start time estimates and their accuracy."""

from kueueui.records.base import FrozenStruct, Timestamp
from kueueui.records.verdict import ResponseStruct, StartEstimate


class Forecast(FrozenStruct, frozen=True, array_like=True):
    """A start time estimate. Many jobs far back in a pending queue share one instance."""

    basis: str  # what the estimate depends on, or why there is none; names no job
    times: tuple[Timestamp, Timestamp, Timestamp] | None = None  # the 10th, 50th and 90th percentile


class Sooner(ResponseStruct, frozen=True):
    """A change to a job, and when it would start if it were submitted that way now."""

    text: str
    estimate: StartEstimate


class Accuracy(FrozenStruct, frozen=True):
    """How a ClusterQueue's latest starts compare with the first estimate that each was given."""

    start_count: int
    within_range_ratio: float  # the fraction of starts between `earliest` and `latest`
    median_error: float  # in seconds
    median_wait: float  # from the estimate to the start

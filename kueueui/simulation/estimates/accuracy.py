"""Measures accuracy by comparing each job's first estimate with its actual start time."""

from statistics import fmean, median
from typing import NamedTuple

import msgspec

from kueueui.records.base import Timestamp
from kueueui.records.estimate import Accuracy, Forecast
from kueueui.simulation.estimates.run_times import TIMESTAMP_RESOLUTION
from kueueui.simulation.estimates.simulated_jobs import SimulatedJob

MAX_PREDICTIONS = 200
MAX_RESULTS = 100


class Prediction(NamedTuple):
    """A job's first estimate. Stored as an array, so the field order must not change."""

    made_at: Timestamp
    earliest: Timestamp
    likely: Timestamp
    latest: Timestamp


class AccuracyTracker(msgspec.Struct):
    """The open predictions and latest results of one ClusterQueue. Stored as MessagePack, keyed by field name."""

    # By the ID of a pending job. Existing databases store this field as "promises".
    predictions: dict[int, Prediction] = msgspec.field(default_factory=dict, name="promises")
    results: list[tuple[Prediction, Timestamp]] = []  # (prediction, actual start), oldest first

    def should_track(self, job_id: int, job: SimulatedJob) -> bool:
        """Return whether to record a prediction. Jobs that already fit are excluded: they would inflate accuracy."""
        return len(self.predictions) < MAX_PREDICTIONS and job_id not in self.predictions and not job.fits_now

    def record_prediction(self, job_id: int, forecast: Forecast, now: Timestamp) -> None:
        if forecast.times:
            self.predictions[job_id] = Prediction(now, *forecast.times)

    def resolve_prediction(self, job_id: int, started_at: Timestamp | None) -> None:
        """Close a job's prediction. `started_at` is None for a deleted, moved or blocked job, which is not scored."""
        prediction = self.predictions.pop(job_id, None)
        if prediction and started_at and started_at + TIMESTAMP_RESOLUTION > prediction.made_at:
            self.results = [*self.results, (prediction, started_at)][-MAX_RESULTS:]

    def compute_accuracy(self) -> Accuracy | None:
        results = self.results
        if not results:
            return None
        return Accuracy(
            start_count=len(results),
            within_range_ratio=fmean(
                prediction.earliest <= start <= prediction.latest for prediction, start in results
            ),
            median_error=median(abs(prediction.likely - start) for prediction, start in results),
            median_wait=median(max(0, start - prediction.made_at) for prediction, start in results),
        )

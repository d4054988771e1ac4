from kueueui.verdicts.models.history import ClusterEvent, ConfigObject, Sample, SamplingInterval, Series
from kueueui.verdicts.models.jobs import Job, Progress, SharedDocument, TimelineEntry
from kueueui.verdicts.models.replays import Replay
from kueueui.verdicts.models.usage import Admission, QuotaVersion, UsagePeriod

__all__ = [
    "Admission",
    "ClusterEvent",
    "ConfigObject",
    "Job",
    "Progress",
    "QuotaVersion",
    "Replay",
    "Sample",
    "SamplingInterval",
    "Series",
    "SharedDocument",
    "TimelineEntry",
    "UsagePeriod",
]

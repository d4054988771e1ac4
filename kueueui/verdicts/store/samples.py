"""The storage format of queue history samples, and the time ranges at which they are kept."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import msgspec
from django.conf import settings

from kueueui.records.base import Timestamp
from kueueui.time_ranges import DAY, HOUR

SAMPLE_INTERVAL_SECONDS = 30

PENDING_PREFIX = "pending/"  # followed by a cause code; the value is a job count
USED_PREFIX = "used/"  # followed by "flavor/resource"; the value is in cores, bytes or units
QUOTA_PREFIX = "quota/"  # the same format as USED_PREFIX
SHARE_KEY = "share"  # a ClusterQueue's weighted share under fair sharing
INFINITE_SHARE = 1000  # stored for a borrower with weight 0, since samples are averaged

type Levels = dict[str, float]  # the values of one sample by prefixed key; zeros are omitted
RangeName = Literal["hour", "day", "week", "month"]  # a `type` alias would add a schema to the OpenAPI document


class TimeRange(NamedTuple):
    seconds: int
    step_seconds: int


RANGES: dict[RangeName, TimeRange] = {
    "hour": TimeRange(HOUR, 60),
    "day": TimeRange(DAY, 900),
    "week": TimeRange(7 * DAY, 2 * HOUR),
    "month": TimeRange(30 * DAY, 6 * HOUR),
}
decode_levels = msgspec.json.Decoder(Levels).decode


def encode_levels(levels: Mapping[str, float]) -> str:
    """Encode `levels` as canonical JSON, so that samples can be compared as strings."""
    return msgspec.json.encode({key: round(value, 3) for key, value in sorted(levels.items()) if value}).decode()


def get_retention_cutoff(now: Timestamp) -> Timestamp:
    return now - float(settings.KUEUEUI_RETENTION_DAYS) * DAY

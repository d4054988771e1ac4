"""Shifts or scales the timestamps of a Kubernetes object."""

import json
import re
from datetime import UTC, datetime

_TIMESTAMP_PATTERN = re.compile(r'(?<=")\d{4}-\d\d-\d\dT[\d:.]+Z(?=")')


def map_timestamps(item, transform):
    """Return a copy of `item` with `transform` applied to every RFC 3339 timestamp, as seconds since 1970."""

    def replace_match(match):
        return f"{datetime.fromtimestamp(transform(datetime.fromisoformat(match[0]).timestamp()), UTC):%FT%TZ}"

    return json.loads(_TIMESTAMP_PATTERN.sub(replace_match, json.dumps(item)))

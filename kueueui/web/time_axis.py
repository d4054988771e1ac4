"""The horizontal axis of a chart: its steps, clock labels and events."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from kueueui.records.base import Timestamp
from kueueui.time_ranges import DAY
from kueueui.verdicts.queries.cluster_events import HistoryEvent
from kueueui.web.history_events import format_event_title, format_field_change

_MAX_EVENT_LINES = 6  # per step


class TimeAxis:
    """Step `index` lasts from `boundaries[index]` until the next boundary, and is one unit wide."""

    def __init__(self, boundaries: list[Timestamp], recorded: list[bool], events: Sequence[HistoryEvent] = ()) -> None:
        self.boundaries = boundaries
        self.recorded = recorded
        self.events = events
        self.event_lines: list[list[str]] = [[] for _ in recorded]  # by step
        for event in events:
            start, end = self.get_event_span(event)
            last_index = min(int(end), len(recorded) - 1)
            for index in range(last_index if event.object else int(start), last_index + 1):
                lines = [*self.event_lines[index], format_event_title(event), *map(format_field_change, event.changes)]
                self.event_lines[index] = lines[:_MAX_EVENT_LINES]

    def get_event_span(self, event: HistoryEvent) -> tuple[float, float]:
        end = event.until.timestamp() if event.until else math.inf
        return self._get_position(event.at.timestamp()), self._get_position(end)

    def format_labels(self) -> list[str]:
        """Return the times at the start, the middle and the end, in UTC."""
        boundaries = self.boundaries
        middle = (boundaries[len(boundaries) // 2] + boundaries[(len(boundaries) - 1) // 2]) / 2
        times = [datetime.fromtimestamp(timestamp, UTC) for timestamp in (boundaries[0], middle, boundaries[-1])]
        seconds = boundaries[-1] - boundaries[0]
        if seconds > 300 * DAY:
            return [f"{time:%b %Y}" for time in times]
        if all(boundary % DAY == 0 for boundary in boundaries):  # name the last day, not the midnight that ends it
            times[-1] -= timedelta(days=1)
            return [f"{time.day} {time:%b}" for time in times]
        if seconds > 7 * DAY:
            return [f"{time.day} {time:%b}" for time in times]
        clock_format = "%H:%M:%S" if seconds < 600 else "%H:%M"
        dates = [f"{time.day} {time:%b} " for time in times]
        return [
            f"{'' if index and date == dates[index - 1] else date}{time:{clock_format}}"
            for index, (date, time) in enumerate(zip(dates, times, strict=True))
        ]

    def _get_position(self, timestamp: Timestamp) -> float:
        index = bisect_right(self.boundaries, timestamp) - 1
        if not 0 <= index < len(self.recorded):
            return max(0, index)
        start, end = self.boundaries[index : index + 2]
        return round(index + (timestamp - start) / (end - start), 2)

"""Estimates the API server's clock, which sets every timestamp that the diagnosis compares with the present."""

import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

from kueueui.records.base import Timestamp


class ServerClock:
    def __init__(self) -> None:
        self.offset = 0.0  # server time minus local time, in seconds

    def get_time(self) -> Timestamp:
        return time.time() + self.offset

    def observe_date(self, date_header: str, sent_at: float, received_at: float) -> None:
        """Clamp `offset` to the range that one response allows. `sent_at` and `received_at` are local times.

        The Date header is truncated to seconds, so clamping keeps an accurate offset and converges on a wrong one.
        """
        with suppress(ValueError):  # the header is absent or malformed
            date = parsedate_to_datetime(date_header).timestamp()
            self.offset = min(max(self.offset, date - received_at), date + 1 - sent_at)

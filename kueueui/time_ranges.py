"""Calendar arithmetic in UTC, and the parser of the `from`, `to` and `at` parameters."""

import re
from datetime import UTC, datetime

from kueueui.records.base import Timestamp

HOUR = 3600
DAY = 24 * HOUR
TIME_FORMATS = "2027-01-02T15:04:05Z, 2027-01-02, 2027-01, or an age such as 36h or 7d"

_AGE_UNITS = {"m": 60, "h": HOUR, "d": DAY, "w": 7 * DAY}
_MAX_TIMESTAMP = datetime(9000, 1, 1, tzinfo=UTC).timestamp()


class InvalidTime(ValueError):
    """A time parameter is invalid. The message is meant for the user."""


def get_day_start(timestamp: Timestamp) -> Timestamp:
    return timestamp // DAY * DAY


def get_month_start(timestamp: Timestamp, month_offset: int = 0) -> Timestamp:
    """Return the start of the month that is `month_offset` months after the one that contains `timestamp`."""
    date = datetime.fromtimestamp(timestamp, UTC)
    year, month_index = divmod(date.year * 12 + date.month - 1 + month_offset, 12)
    return datetime(year, month_index + 1, 1, tzinfo=UTC).timestamp()


def parse_time(parameter: str, text: str, now: Timestamp) -> Timestamp | None:
    """Parse `text`, the value of `parameter`, in UTC unless it has an offset. Returns None if it is empty."""
    if not (text := text.strip()):
        return None
    if match := re.fullmatch(r"([0-9]{1,6})([mhdw])", text):
        return max(0, now - int(match[1]) * _AGE_UNITS[match[2]])
    # In a query string, the "+" of an offset that was not escaped arrives as a space.
    text = re.sub(r"(?<=:[0-9]{2}) (?=[0-9]{2}:?[0-9]{2}$)", "+", text)
    try:
        parsed = datetime.fromisoformat(f"{text}-01" if re.fullmatch(r"[0-9]{4}-[0-9]{2}", text) else text)
    except ValueError:
        raise InvalidTime(f'"{parameter}" must be a time such as {TIME_FORMATS}.') from None
    return min(max(0, (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()), _MAX_TIMESTAMP)


def parse_time_range(start_text: str, end_text: str, now: Timestamp) -> tuple[Timestamp | None, Timestamp | None]:
    """Parse the parameters `from` and `to`."""
    start, end = parse_time("from", start_text, now), parse_time("to", end_text, now)
    if start is not None and end is not None and start >= end:
        raise InvalidTime('"from" must be earlier than "to".')
    return start, end

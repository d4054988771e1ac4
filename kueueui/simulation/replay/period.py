"""The period of a replay, as users write it."""

import re

MAX_PERIOD_DAYS = 366
_UNIT_SECONDS = {"m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


class InvalidPeriod(ValueError):
    """The message is a sentence for the user."""


def parse_period(text: str) -> int:
    """Return the seconds of a period such as "7d"."""
    match = re.fullmatch(r"([0-9]{1,6})([mhdw])", text)
    seconds = int(match[1]) * _UNIT_SECONDS[match[2]] if match else 0
    if not 0 < seconds <= MAX_PERIOD_DAYS * _UNIT_SECONDS["d"]:
        raise InvalidPeriod(f"The period must be a number with m, h, d or w, such as 7d, up to {MAX_PERIOD_DAYS}d.")
    return seconds

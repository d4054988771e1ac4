"""Renders HTML <time> elements. static/polling.js keeps their text current, and controls.js adds the local time."""

import time
from datetime import datetime

from django.utils.safestring import SafeString

from kueueui.formatting import format_duration
from kueueui.records.base import Timestamp

JUST_NOW_SECONDS = 10


def _convert_to_timestamp(value: Timestamp | datetime) -> Timestamp:
    return value.timestamp() if isinstance(value, datetime) else value


def format_iso_timestamp(timestamp: Timestamp) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(timestamp))


def render_relative_time(value: Timestamp | datetime, now: Timestamp) -> SafeString:
    """Render `value` relative to `now`, such as "5 min ago" or "in 2 h"."""
    timestamp = _convert_to_timestamp(value)
    age = now - timestamp
    if abs(age) < JUST_NOW_SECONDS:
        text = "just now"
    elif age > 0:
        text = f"{format_duration(age)} ago"
    else:
        text = f"in {format_duration(-age)}"
    return SafeString(f'<time datetime="{format_iso_timestamp(timestamp)}" data-format="relative">{text}</time>')


def render_future_time(value: Timestamp | datetime, now: Timestamp) -> SafeString:
    """Render the time of an event that has not happened, so never in the past tense."""
    timestamp = _convert_to_timestamp(value)
    text = f"in {format_duration(timestamp - now)}" if timestamp - now >= JUST_NOW_SECONDS else "any moment now"
    return SafeString(f'<time datetime="{format_iso_timestamp(timestamp)}" data-format="future">{text}</time>')


def render_elapsed_time(value: Timestamp | datetime, now: Timestamp) -> SafeString:
    """Render the time from `value` to `now`, such as "5 min"."""
    timestamp = _convert_to_timestamp(value)
    text = format_duration(max(0, now - timestamp))
    return SafeString(f'<time datetime="{format_iso_timestamp(timestamp)}" data-format="elapsed">{text}</time>')


def render_absolute_time(value: Timestamp | datetime) -> SafeString:
    timestamp = _convert_to_timestamp(value)
    text = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(timestamp))
    return SafeString(f'<time datetime="{format_iso_timestamp(timestamp)}">{text}</time>')

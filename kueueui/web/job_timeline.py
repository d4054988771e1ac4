"""Builds a job's timeline, with the time that the job spent in each state and cause."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.records.base import Timestamp
from kueueui.records.snapshot import NOT_MIRRORED_OUTCOME, UNKNOWN_OUTCOME
from kueueui.verdicts.queries.jobs import JobRow
from kueueui.verdicts.queries.timeline import (
    EntryType,
    TimelineRow,
    format_entry_message,
    select_timeline_entries,
    sort_timeline,
)
from kueueui.verdicts.scope import Scope

MAX_ENTRIES = 100
EXPANDED_ITEM_COUNT = 8
_MAX_DISCOVERY_DELAY_SECONDS = 60
# The parts of a message that differ between repeats: numbers, and the suffixes of generated names.
_VARIABLE_PARTS = re.compile(r"(?<=-)[a-z0-9]{5}\b|\d+")
_TONES_BY_TYPE = {"eviction": "warn", "preemption": "warn", "action": "info", "deletion": "plain"}
_TITLES_BY_TYPE = {
    "event": "Event",
    "eviction": "Evicted",
    "preemption": "Preempted",
    "action": "Action",
    "deletion": "Deleted",
}


def _format_verdict_title(state: str, code: str) -> str:
    if code in CAUSE_REGISTRY:
        title = CAUSE_REGISTRY[code].title
        return title if title.lower().startswith(state) else f"{state.title()}: {title}"
    return "Waiting: cause not observed" if state == "waiting" else state.title()


class TimelineItem(NamedTuple):
    entry: TimelineRow
    tone: str
    duration: float | None = None  # in seconds; only for a verdict that has been superseded
    is_ongoing: bool = False
    is_discovered_late: bool = False  # the state may have begun before the dashboard first observed the job

    @property
    def title(self) -> str:
        entry = self.entry
        if entry.type == EntryType.VERDICT:
            return _format_verdict_title(entry.state, entry.code)
        if entry.type == EntryType.DELETION and entry.code == NOT_MIRRORED_OUTCOME:
            return "No longer read"
        if entry.type == EntryType.DELETION and entry.code == UNKNOWN_OUTCOME:
            return "Left the cluster unobserved"
        if entry.code and entry.type != EntryType.PREEMPTION:
            return f"{_TITLES_BY_TYPE[entry.type]}: {entry.code}"
        return _TITLES_BY_TYPE[entry.type]

    @property
    def message(self) -> str:
        """The entry's message, or an empty string if it only repeats the title."""
        return "" if self.title.endswith(self.entry.message.rstrip(".")) else self.entry.message


class StateDuration(NamedTuple):
    """The total time spent in one state with one first cause."""

    state: str
    title: str
    seconds: float


class Timeline(NamedTuple):
    items: list[TimelineItem]  # newest first
    durations: list[StateDuration]  # longest first
    total_seconds: float
    is_truncated: bool

    @property
    def last_verdict(self) -> TimelineRow | None:
        """The latest verdict before the job ended.

        A running job loses its pods just before it fails or is deleted, which looks like pods that are starting.
        """
        entries = (item.entry for item in self.items)
        verdicts = [entry for entry in entries if entry.type == EntryType.VERDICT and entry.state != "finished"]
        earlier_verdict = next((entry for entry in verdicts if entry.code != "pods-starting"), None)
        return earlier_verdict if earlier_verdict and earlier_verdict.state == "running" else next(iter(verdicts), None)

    @property
    def expanded_items(self) -> list[TimelineItem]:
        return self.items[:EXPANDED_ITEM_COUNT]

    @property
    def collapsed_items(self) -> list[TimelineItem]:
        return self.items[EXPANDED_ITEM_COUNT:]


def _deduplicate_events(entries: list[TimelineRow]) -> Iterator[TimelineRow]:
    """Drop Events that repeat an adjacent entry's message. Kueue puts one message in an eviction and several Events."""
    for _, group in groupby(entries, lambda entry: entry.message or entry.id):
        duplicates = list(group)
        yield from [entry for entry in duplicates if entry.type != EntryType.EVENT] or duplicates[:1]


def _fold_repeated_events(entries: Iterable[TimelineRow]) -> list[TimelineRow]:
    """Keep the first of the Events that have one reason and message, and add the others to its count."""
    folded: dict[object, TimelineRow] = {}
    for entry in entries:
        key = (entry.code, _VARIABLE_PARTS.sub("", entry.message)) if entry.type == EntryType.EVENT else entry.id
        if (first := folded.setdefault(key, entry)) is not entry:
            first.count += entry.count
    return list(folded.values())


def build_timeline(scope: Scope, job: JobRow, now: Timestamp) -> Timeline:
    entries = sort_timeline(select_timeline_entries(scope).filter(job=job).order_by("-at", "-id")[:MAX_ENTRIES])[::-1]
    transitions = [entry for entry in reversed(entries) if entry.type in (EntryType.VERDICT, EntryType.DELETION)]
    end_times = {entry.id: next_entry.at for entry, next_entry in pairwise(transitions)}
    items = []
    seconds_by_verdict = Counter[tuple[str, str]]()
    if transitions and (first := transitions[0]).wait_started_at and first.state in ("running", "finished", ""):
        seconds_by_verdict["waiting", first.wait_cause] += round(first.at - first.wait_started_at)
    for entry in _fold_repeated_events(_deduplicate_events(entries)):
        entry.message = format_entry_message(scope, entry)
        if entry.type != EntryType.VERDICT:
            default_tone = "warn" if entry.state == "Warning" else "plain"
            items.append(TimelineItem(entry, tone=_TONES_BY_TYPE.get(entry.type, default_tone)))
        elif entry.state == "finished":
            items.append(TimelineItem(entry, tone=entry.state))
        else:
            seconds = max(0, end_times.get(entry.id, now) - entry.at)
            seconds_by_verdict[entry.state, entry.code] += round(seconds)
            is_ongoing = entry.id not in end_times
            is_discovered_late = (
                entry is transitions[0]
                and entry.state != "running"
                and entry.at - job.created_at > _MAX_DISCOVERY_DELAY_SECONDS
            )
            duration = None if is_ongoing else seconds
            items.append(TimelineItem(entry, entry.state, duration, is_ongoing, is_discovered_late))
    durations = [
        StateDuration(state, _format_verdict_title(state, code), seconds)
        for (state, code), seconds in seconds_by_verdict.most_common()
        if seconds
    ]
    return Timeline(items, durations, seconds_by_verdict.total(), is_truncated=len(entries) == MAX_ENTRIES)

"""Suggests corrections for misspelled object names and label keys."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

from kueueui.formatting import format_list
from kueueui.records.verdict import MAX_OBJECTS


def _compute_edit_distance(left: str, right: str) -> int:
    """Count insertions, deletions, substitutions and adjacent transpositions (optimal string alignment distance)."""
    second_previous_row: list[int] = []
    previous_row = list(range(len(right) + 1))
    for i, left_char in enumerate(left, 1):
        row = [i]
        for j, right_char in enumerate(right, 1):
            cost = min(previous_row[j] + 1, row[-1] + 1, previous_row[j - 1] + (left_char != right_char))
            if i > 1 and j > 1 and left_char == right[j - 2] and left[i - 2] == right_char:
                cost = min(cost, second_previous_row[j - 2] + 1)
            row.append(cost)
        second_previous_row, previous_row = previous_row, row
    return previous_row[-1]


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_.]", "", name.lower())


def _are_siblings(left: str, right: str) -> bool:
    """Return whether the names differ in a number or a short identifier, as in tier-1/tier-3 or team-a/team-b."""
    if _normalize_name(left) == _normalize_name(right):
        return False
    if re.findall("[0-9]+", left) != re.findall("[0-9]+", right):
        return True
    left_tokens, right_tokens = (re.findall("[a-z]+", name.lower()) for name in (left, right))
    return len(left_tokens) == len(right_tokens) and any(
        left_token != right_token and max(len(left_token), len(right_token)) <= 2
        for left_token, right_token in zip(left_tokens, right_tokens, strict=True)
    )


def sort_by_similarity(name: str, candidates: Iterable[str]) -> list[str]:
    """Return `candidates`, the most similar to `name` first, so that a truncated list keeps the likeliest ones."""
    return sorted(candidates, key=lambda candidate: (-SequenceMatcher(None, name, candidate).ratio(), candidate))


def format_choices(name: str, candidates: Iterable[str], conjunction: str = "and") -> str:
    """List the MAX_OBJECTS `candidates` that are most similar to `name`, and count the others."""
    return format_list((f'"{choice}"' for choice in sort_by_similarity(name, candidates)), MAX_OBJECTS, conjunction)


def find_close_match(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate that `name` probably misspells: within a small edit distance, and not a sibling."""
    normalized_name = _normalize_name(name)
    max_distance = 0 if len(normalized_name) < 3 else 1 if len(normalized_name) < 8 else 2
    matches = []
    for candidate in candidates:
        normalized_candidate = _normalize_name(candidate)
        # Filter by length and character set first, which is much cheaper than the edit distance.
        if (
            candidate != name
            and abs(len(normalized_candidate) - len(normalized_name)) <= max_distance
            and len({*normalized_candidate} ^ {*normalized_name}) <= 2 * max_distance
            and not _are_siblings(name, candidate)
        ):
            matches.append((_compute_edit_distance(normalized_name, normalized_candidate), candidate))
    distance, best_match = min(matches, default=(max_distance + 1, None))
    return best_match if distance <= max_distance else None


def find_misspelled_key(key: str, labels: Iterable[str]) -> str | None:
    """Return the key in `labels` that is `key` misspelled, with another prefix, or truncated."""
    candidates = [candidate for candidate in labels if candidate != key]
    name = key.rpartition("/")[2]
    same_name = (
        candidate for candidate in candidates if _normalize_name(candidate.rpartition("/")[2]) == _normalize_name(name)
    )
    truncated = (candidate for candidate in candidates if key.startswith(candidate + "-") and "/" in candidate)
    return find_close_match(key, candidates) or next(same_name, None) or next(truncated, None)

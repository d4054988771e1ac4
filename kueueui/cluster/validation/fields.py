"""Field paths in a manifest, and the Violation that refers to one."""

import re
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from kueueui.records.base import ErrorSource

type Json = dict[str, Any]
type FieldPath = tuple[str | int, ...]
type Field = tuple[FieldPath, Any]

_PATH_SEGMENT = re.compile(r"\[([^\]]*)\]|([^.\[\]]+)")
_MAX_KEY_LENGTH = 80


class Violation(NamedTuple):
    path: FieldPath
    message: str  # follows the path in a sentence
    source: ErrorSource = "api-server"
    feature: str = ""  # a feature gate without which the rule does not apply
    unless_feature: str = ""  # a feature gate with which the rule does not apply
    is_complete_message: bool = False  # `message` is the API server's own, so the path is not prepended


def format_path(path: FieldPath) -> str:
    """Format `path` as the API server does: "spec.containers[0].resources.limits[nvidia.com/gpu]"."""
    segments = (str(segment)[:_MAX_KEY_LENGTH] for segment in path)
    return "".join(f".{segment}" if segment.isidentifier() else f"[{segment}]" for segment in segments).lstrip(".")


def parse_path(text: str) -> FieldPath:
    segments = (bracketed or name for bracketed, name in _PATH_SEGMENT.findall(text))
    return tuple(int(segment) if segment.isdecimal() and len(segment) < 10 else segment for segment in segments)


def iter_fields(value: Any, pattern: str, path: FieldPath = ()) -> Iterator[Field]:
    """Yield the path and value of each field of `value` that matches the dotted `pattern`.

    A segment is a key, alternative keys such as "requests|limits", or "*" for every item of a list or mapping.
    """
    if value is None:
        return
    if not pattern:
        yield path, value
        return
    segment, _, remainder = pattern.partition(".")
    children: Iterable[tuple[str | int, Any]] = ()
    if isinstance(value, dict):
        children = value.items() if segment == "*" else ((key, value.get(key)) for key in segment.split("|"))
    elif isinstance(value, list) and segment == "*":
        children = enumerate(value)
    for key, child in children:
        yield from iter_fields(child, remainder, (*path, key))


def get_field(value: Any, pattern: str, default: Any = None) -> Any:
    return next(iter_fields(value, pattern), ((), default))[1]


def remove_nulls(value: Any) -> Any:
    """Remove the null fields of mappings, which Kubernetes treats as absent."""
    if isinstance(value, dict):
        return {key: remove_nulls(item) for key, item in value.items() if item is not None}
    return [remove_nulls(item) for item in value] if isinstance(value, list) else value


def require_unique(fields: Iterable[Field]) -> Iterator[Violation]:
    seen: set[Hashable] = set()
    for path, value in fields:
        if value in seen:
            yield Violation(path, "is a duplicate")
        seen.add(value)


def require_one_of(fields: Iterable[Field], *allowed_values: str) -> Iterator[Violation]:
    """An empty string is valid, because the API server replaces it by the default."""
    for path, value in fields:
        if value and value not in allowed_values:
            yield Violation(path, f"must be one of {', '.join(allowed_values)}")

"""Builds dicts, lists and strings from PyYAML's parser events, with limits on depth and alias expansion.

PyYAML's composer recurses in C without a limit, and allocates a node for every scalar of a large file. Here every
scalar except null stays a string until `decode_json` knows its field's type, so the label `1.10` does not become 1.1.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

lazy import yaml

MAX_DEPTH = 200
MAX_ALIASED_BYTES = 32 * 2**20  # the total size that alias expansion may add to one file
_NULL_SCALARS = {"", "~", "null", "Null", "NULL"}
_NODE_BYTES = 8
# kubectl's YAML 1.1 parser has no base-60 numbers, and reads 1e3 as a number, so PyYAML's resolver would differ.
_BOOLEANS = {
    variant: value
    for words, value in (("y yes true on", True), ("n no false off", False))
    for word in words.split()
    for variant in (word, word.capitalize(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(?:0[xX][0-9a-fA-F]{1,15}|0[bB][01]{1,62}|0[oO][0-7]{1,20}|[1-9][0-9]{0,17})")
_OCTAL_INTEGER = re.compile(r"[-+]?0[0-7]{0,20}")
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?")


class YamlError(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")
        self.line, self.cause = line, cause


def parse_yaml_documents(data: bytes, typed_scalars: bool = False) -> Iterator[tuple[int, Any]]:
    """Yield the first line number and the value of each non-empty document. A YamlError never contains a value.

    With `typed_scalars`, unquoted values become numbers and booleans as they do in kubectl.
    """
    builder = (_TypedDocumentBuilder if typed_scalars else _DocumentBuilder)(data)
    try:
        yield from builder.iter_documents()
    except yaml.MarkedYAMLError as error:
        # The scanner detects an unclosed quote or a missing colon on a later line; context_mark is the token's start.
        is_scanner_error = error.context_mark and "scanning" in (error.context or "")
        mark = error.context_mark if is_scanner_error else error.problem_mark
        cause = " ".join(filter(None, (error.problem, error.context)))
        if "cannot start any token" in cause:
            cause = "YAML does not allow a tab, `, @ or % here"
        raise YamlError(mark.line + 1 if mark else 1, cause) from None
    except yaml.reader.ReaderError as error:
        raise YamlError(data.count(b"\n", 0, error.position) + 1, f"it is not text: {error.reason}") from None


class _DocumentBuilder:
    def __init__(self, data: bytes) -> None:
        loader_class = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        self._get_event = loader_class(data).get_event
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # anchor name -> (value, size in bytes, height)
        self._total_bytes = self._aliased_bytes = self._max_depth = 0

    def iter_documents(self) -> Iterator[tuple[int, Any]]:
        while event := self._get_event():
            if isinstance(event, yaml.NodeEvent) and (value := self._build_value(event, 1)) is not None:
                yield _get_line_number(event), value

    def _build_value(self, event: Any, depth: int) -> Any:
        event_type = type(event)
        if event_type is yaml.AliasEvent:
            return self._resolve_alias(event, depth)
        bytes_before, max_depth_before = self._total_bytes, self._max_depth
        self._max_depth = depth
        self._total_bytes += _NODE_BYTES
        value: Any
        if event_type is yaml.ScalarEvent:
            self._total_bytes += len(event.value)
            value = None if event.implicit[0] and event.value in _NULL_SCALARS else event.value
        elif depth > MAX_DEPTH:
            raise YamlError(_get_line_number(event), f"it is nested more than {MAX_DEPTH} levels deep")
        elif event_type is yaml.MappingStartEvent:
            value = self._build_mapping(depth)
        else:
            value = []
            while type(item := self._get_event()) is not yaml.SequenceEndEvent:
                value.append(self._build_value(item, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = value, self._total_bytes - bytes_before, self._max_depth - depth
        self._max_depth = max(self._max_depth, max_depth_before)
        return value

    _build_key = _build_value

    def _build_mapping(self, depth: int) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while type(event := self._get_event()) is not yaml.MappingEndEvent:
            key = self._build_key(event, depth + 1)
            value = self._build_value(self._get_event(), depth + 1)
            if not isinstance(key, str):
                raise YamlError(_get_line_number(event), "a key is not text; if this is a template, render it first")
            if key == "<<":
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise YamlError(_get_line_number(event), "only mappings can be merged with <<")
                    # An earlier source takes precedence.
                    merged.update((name, item) for name, item in source.items() if name not in merged)
            elif key in entries and depth == 1:
                raise YamlError(
                    _get_line_number(event), f"{key[:40]} is given twice; put a line of --- between documents"
                )
            else:
                entries[key] = value
        return merged | entries if merged else entries

    def _resolve_alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise YamlError(
                _get_line_number(event), "an alias names no finished anchor; quote a value that starts with *"
            )
        value, size, height = self._anchors[event.anchor]
        self._total_bytes += size
        self._aliased_bytes += size
        self._max_depth = max(self._max_depth, depth + height)
        if self._aliased_bytes > MAX_ALIASED_BYTES:
            raise YamlError(_get_line_number(event), f"its aliases expand to more than {MAX_ALIASED_BYTES >> 20} MiB")
        if depth + height > MAX_DEPTH + 1:
            raise YamlError(_get_line_number(event), f"it is nested more than {MAX_DEPTH} levels deep")
        return value


class _TypedDocumentBuilder(_DocumentBuilder):
    def _build_value(self, event: Any, depth: int) -> Any:
        value = super()._build_value(event, depth)
        if type(event) is yaml.ScalarEvent and event.implicit[0] and value is not None:
            value = _resolve_scalar(value)
            if event.anchor:
                self._anchors[event.anchor] = value, *self._anchors[event.anchor][1:]
        return value


def _resolve_scalar(text: str) -> bool | int | float | str:
    if text[0] not in "+-.0123456789":
        return _BOOLEANS.get(text, text)
    digits = text.replace("_", "")
    if _OCTAL_INTEGER.fullmatch(digits):
        return int(digits, 8)
    if _INTEGER.fullmatch(digits):
        return int(digits, 0)
    if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
        return int(number) if number.is_integer() and abs(number) < 2**63 else number
    return text


def _get_line_number(event: Any) -> int:
    return int(event.start_mark.line) + 1

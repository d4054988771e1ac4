"""The nesting limit for JSON input. msgspec has none of its own: it recurses until the C stack is exhausted."""

import re

_CHUNK_BYTES = 2**22
_TO_PARENTHESES = bytes.maketrans(b"[]{}", b"()()")
_NON_STRUCTURAL = bytes(set(range(256)) - set(b'"[]{}'))
_STRING = re.compile(rb'"[^"]*"?')


def exceeds_depth(data: bytes, max_depth: int) -> bool:
    """Whether the arrays and objects in `data` nest more than `max_depth` levels deep. `data` may be truncated."""
    brackets = _extract_brackets(data)
    brackets += b")" * (brackets.count(b"(") - brackets.count(b")"))
    for _ in range(max_depth):
        brackets = brackets.replace(b"()", b"")  # removes the innermost level
    return b"()" in brackets


def _extract_brackets(data: bytes) -> bytes:
    """Return the brackets outside strings, as parentheses. Only bytes methods touch all of `data`, for speed."""
    chunks, start = [], 0
    while start < len(data):
        end = start + _CHUNK_BYTES
        chunk, start = data[start:end], end
        if b"\\" in chunk:  # this search is much faster than those for two bytes
            chunk = chunk.replace(b"\\\\", b"")
            start += chunk.endswith(b"\\")  # a trailing backslash escapes the first byte of the next chunk
            chunk = chunk.replace(b'\\"', b"")
        chunks.append(chunk.translate(_TO_PARENTHESES, _NON_STRUCTURAL).replace(b'""', b""))
    return _STRING.sub(b"", b"".join(chunks))

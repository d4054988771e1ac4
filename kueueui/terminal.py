"""Keeps text from a manifest, a file name or a cluster from acting as terminal control sequences."""

import logging
import re
import sys
from typing import override

# C0 and C1 controls, and the bidirectional overrides that can reorder a line.
CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]+")
# JSON encoders escape C0 controls only.
_UTF8_C1_CONTROL = re.compile(rb"\xc2([\x80-\x9f])")


def escape_controls(text: str) -> str:
    r"""Replace each control character with its Python escape, such as \x1b."""
    return CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_json_controls(encoded_json: bytes) -> bytes:
    return _UTF8_C1_CONTROL.sub(lambda match: rb"\u%04x" % match[1][0], encoded_json)


def print_diagnostic(line: str) -> None:
    """Print one line to standard error."""
    print(escape_controls(line), file=sys.stderr)


class EscapingFormatter(logging.Formatter):
    """Escapes control characters in log records, except for the line breaks of a traceback."""

    @override
    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(escape_controls, super().format(record).split("\n")))

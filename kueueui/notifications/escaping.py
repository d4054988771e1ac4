"""Keeps text from the cluster inert in chat and mail clients.

Apprise escapes markup, but clients also turn plain text into mentions and links, and a webhook may forward it as is.
"""

import re

ZERO_WIDTH_SPACE = "\u200b"
_ANGLE_BRACKETS = str.maketrans("<>", "\u2039\u203a")
_ACTIVE_CHARACTER = re.compile(
    r"""
    [@#](?=\S)  # a mention or a channel, which is @**name** in Zulip
    | [~&](?=\w)  # a Mattermost channel or a character reference
    | \](?=[(\[:])  # a Markdown link
    | :(?=[/\\]|[^\W\d])  # a URL scheme
    | [.\u3002\uff0e\uff61](?=[^\W\d]|\d+\.\d)  # a host name or an IPv4 address
    | [/\\](?=[/\\])  # a scheme-relative URL or a UNC path
    """,
    re.VERBOSE,
)


def escape_text(text: str) -> str:
    """Break every mention and link in `text` with a zero-width space, and keep its appearance."""
    return _ACTIVE_CHARACTER.sub(rf"\g<0>{ZERO_WIDTH_SPACE}", text.translate(_ANGLE_BRACKETS))


def to_single_line(text: str, max_length: int) -> str:
    """Replace line breaks and control characters with spaces, and truncate the result to `max_length`."""
    text = "".join(character if character.isprintable() else " " for character in text[: max_length + 1])
    return text if len(text) <= max_length else text[: max_length - 1] + "…"

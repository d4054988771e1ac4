"""Parser for the label selector syntax of `kubectl -l`."""

import re

from kueueui.records.base import Requirement, Selector

_REQUIREMENT_PATTERN = re.compile(
    r"!\s*(?P<negated_key>[\w./-]+)"
    r"|(?P<key>[\w./-]+)(?:"
    r"\s*(?P<equality_operator>==?|!=)\s*(?P<value>[\w.-]*)"
    r"|\s+(?P<set_operator>in|notin)\s*\((?P<values>[\w.,\s-]*)\)"
    r")?"
)
_SEPARATOR_PATTERN = re.compile(r",(?![^()]*\))")  # a comma outside parentheses


def parse_selector(text: str) -> Selector:
    """Parse `text`. Raises ValueError, with a user-facing message, if a requirement is invalid."""
    terms = _SEPARATOR_PATTERN.split(text) if text.strip() else []
    return tuple(_parse_requirement(term.strip()) for term in terms)


def _parse_requirement(term: str) -> Requirement:
    if not (match := _REQUIREMENT_PATTERN.fullmatch(term)):
        raise ValueError(
            f'"{term}" is not a label selector requirement; write key=value, key!=value, key in (a,b), key or !key.'
        )
    if match["negated_key"]:
        return Requirement(match["negated_key"], "DoesNotExist")
    if operator := match["equality_operator"]:
        return Requirement(match["key"], "NotIn" if operator == "!=" else "In", (match["value"],))
    if operator := match["set_operator"]:
        values = tuple(value.strip() for value in match["values"].split(","))
        return Requirement(match["key"], "NotIn" if operator == "notin" else "In", values)
    return Requirement(match["key"], "Exists")

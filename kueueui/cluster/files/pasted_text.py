"""Recognises the damage that copying from a terminal or a web page does to YAML."""

import re
from contextlib import suppress

lazy import yaml

_SPECIAL_SPACES = "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{FIGURE SPACE}\N{EM SPACE}\N{ZERO WIDTH SPACE}"
# Where YAML needs an ordinary space: in the indentation, and after a key.
_STRUCTURAL_SPACE = re.compile(rf"(?m)^[- ]*+(?:[\w./-]++: *+)?[{_SPECIAL_SPACES}]")
_PROMPT = r"(?:\(\S{1,40}\) )?(?:\[[^\]\n]{1,80}\]|PS [^>\n]{1,200}|\S{0,120}(?: \S{1,80} )?)[$%>\u276f]"
_CAUSES_BY_PATTERN = {
    r"Name: +\S+\r?\n(?:Namespace|Labels|Annotations):": (
        "this is the output of `kubectl describe`, which is not a manifest; use `kubectl get -o yaml`"
    ),
    r"NAME(?:SPACE)? {2,}[A-Z]": "this is a table from `kubectl get`, which is not a manifest; add `-o yaml`",
    rf"{_PROMPT}(?: |\r?$)|\S{{1,80}}@\S{{1,120}}#": "this line is a shell prompt; remove it",
    r"(?:kubectl|oc|helm|cat) |EOF\r?$": "this line is part of a shell command; remove it",
    r"```": "this line is a Markdown code fence; remove it",
    r"//|/\*": "this line is a comment, which neither JSON nor YAML allows in this form; remove it",
}


def find_terminal_text(data: bytes) -> tuple[str, int] | None:
    """Return the cause and line number of the first text in `data` that is terminal output. Call it after a failure."""
    text = data.decode(errors="replace")
    matches = ((re.search(f"(?m)^(?:{pattern})", text), cause) for pattern, cause in _CAUSES_BY_PATTERN.items())
    first = min(((match.start(), cause) for match, cause in matches if match), default=None)
    return first and (first[1], text.count("\n", 0, first[0]) + 1)


def find_special_space(data: bytes) -> tuple[str, int] | None:
    """Return the cause and line number of a space that YAML reads as text, which silently changes the structure."""
    if data.isascii() or not _STRUCTURAL_SPACE.search(text := data.decode(errors="replace")):
        return None
    literal_lines: set[int] = set()
    with suppress(yaml.YAMLError):
        for token in yaml.scan(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            if isinstance(token, yaml.ScalarToken) and not token.plain and token.start_mark and token.end_mark:
                end = token.end_mark
                literal_lines.update(range(token.start_mark.line + 1, end.line + bool(end.column)))
    for index, line in enumerate(text.split("\n")):
        if index not in literal_lines and (match := _STRUCTURAL_SPACE.match(line)):
            character = f"U+{ord(match[0][-1]):04X}"
            name = "a no-break space" if character in ("U+00A0", "U+202F") else "a special space"
            return f"YAML reads {name} ({character}) as text; replace each with an ordinary space", index + 1
    return None

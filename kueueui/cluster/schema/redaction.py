"""Removes the values of a pod spec from the API server's messages."""

import re
from collections.abc import Collection, Iterator

# Validation errors quote the rejected value. A structure has no reliable end, so it matches the rest of the message.
_QUOTED_VALUE = re.compile(r'((?:Invalid|Unsupported|Duplicate) value: )(?:"(?:[^"\\]|\\.)*"|(?![-\d]).*)', re.DOTALL)
# Kueue's errors about a pod set's resources quote only a list of resource names.
_RESOURCE_NAMES = re.compile(
    r'Invalid value: (?:\[\]string)?[\[{]("[-./\w]+"(?:, ?"[-./\w]+")*)[\]}](?=: requests must)'
)
_POD_SPEC_DIFF_MARKER = "pod updates may not change fields"
# What follows is free text from an admission webhook or policy, which may quote any part of the object.
_DENIAL = re.compile(r" denied (?:the )?request: ")
# Kueue's webhook reports only field validation errors, which explain why a job has no Workload.
_KUEUE_WEBHOOK_SUFFIX = 'admission webhook "vworkload.kb.io"'
_SENSITIVE_FIELDS = {"env", "envVars", "command", "args", "arguments", "entrypoint", "runtimeEnvYAML"}
_ARGUMENT_SEPARATOR = re.compile(r"""[\s="']+""")
_MIN_FRAGMENT_LENGTH = 8  # a shorter fragment of a script is usually an ordinary word


def is_denial(message: str) -> bool:
    return " denied " in message and bool(_DENIAL.search(message))


def redact_message(message: str, sensitive_values: Collection[str] | None = None) -> str:
    """Remove the values that `message` quotes from a pod spec.

    The reason of an admission denial is kept only if the object's `sensitive_values` are known, and without them.
    """
    if " denied " in message and (denial := _DENIAL.search(message)):
        prefix, reason = message[: denial.end()], message[denial.end() :]
        if sensitive_values is None and not message.endswith(_KUEUE_WEBHOOK_SUFFIX, 0, denial.start()):
            reason = "…"
        for value in sorted(sensitive_values or (), key=len, reverse=True):
            if value in reason:
                is_short = len(value) < _MIN_FRAGMENT_LENGTH
                reason = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)" if is_short else re.escape(value), "…", reason)
        message = prefix + reason
    if " value: " in message:
        message = _RESOURCE_NAMES.sub(r"\1", message)
        message = _QUOTED_VALUE.sub(r'\1"…"', message)
    return message.partition("\n")[0] if _POD_SPEC_DIFF_MARKER in message else message


def find_sensitive_values(api_object: object) -> set[str]:
    """Return the environment values, commands and arguments in `api_object`, and their long fragments."""
    values = set(_iter_sensitive_strings(api_object, is_sensitive=False)) - {""}
    fragments = (fragment for value in values for fragment in _ARGUMENT_SEPARATOR.split(value))
    return values | {fragment for fragment in fragments if len(fragment) >= _MIN_FRAGMENT_LENGTH}


def _iter_sensitive_strings(value: object, is_sensitive: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in ("name", "valueFrom"):
                yield from _iter_sensitive_strings(item, is_sensitive or key in _SENSITIVE_FIELDS)
    elif isinstance(value, list):
        for item in value:
            yield from _iter_sensitive_strings(item, is_sensitive)
    elif is_sensitive and isinstance(value, str):
        yield value

"""Converts request parameters to structs, with error messages that name the parameter and its requirement."""

import json
import re
from collections.abc import Mapping

import msgspec

from kueueui.actions.exceptions import InvalidParameters

_MAX_QUOTED_LENGTH = 60
# Patterns of msgspec's messages, and the requirement that each means.
_REQUIREMENTS = (
    (r"Expected `str` of length <= (\d+)", r"must have at most \1 characters"),
    (r"Expected `str` of length >=", "must not be empty"),
    (r"Expected `int` ([<>]= -?\d+)", r"must be \1"),
    (r"Expected `int\b[^`]*`, got", "must be a whole number"),
    (r"Expected `str\b[^`]*`, got", "must be a string"),
    (r"Expected `bool\b[^`]*`, got", "must be true or false"),
    (r"Expected `object\b[^`]*`, got", "must be an object"),
    (r"Invalid enum value", "must be one of its listed choices"),
)


def convert_parameters[ValueT](parameters: object, result_type: type[ValueT], strict: bool = True) -> ValueT:
    """Convert `parameters` to `result_type`, or raise InvalidParameters that names the invalid field."""
    try:
        return msgspec.convert(parameters, result_type, strict=strict)
    except msgspec.ValidationError as error:
        raise InvalidParameters(_format_validation_error(str(error), parameters)) from None


def _format_validation_error(message: str, parameters: object) -> str:
    location = re.search(r" - at `\$\.([\w.]+)`$", message)
    path = location[1].split(".") if location else []
    if field := re.match(r"Object (missing required|contains unknown) field `(.*?)`( - at |$)", message, re.DOTALL):
        problem = "is required" if field[1] == "missing required" else "is not a parameter of this action"
        return f'"{".".join([*path, field[2][:_MAX_QUOTED_LENGTH]])}" {problem}.'
    value = parameters
    for name in path:
        value = value.get(name) if isinstance(value, Mapping) else None
    matches = (match.expand(text) for pattern, text in _REQUIREMENTS if (match := re.match(pattern, message)))
    quoted_value = json.dumps(value, ensure_ascii=False)
    if len(quoted_value) > _MAX_QUOTED_LENGTH:
        quoted_value = quoted_value[:_MAX_QUOTED_LENGTH] + "..."
    return f'"{".".join(path)}" {next(matches, "is blank or has an invalid format")}, got {quoted_value}.'

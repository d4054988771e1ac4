"""Validates a manifest's field names and types, as `kubectl apply` does with strict field validation."""

from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any
lazy from difflib import get_close_matches

import msgspec
lazy import jsonschema_rs

from kueueui.cluster.validation.custom_schemas import ALLOWS_NEW_FIELDS, RENAMED_FIELDS, build_custom_schema
from kueueui.cluster.validation.fields import FieldPath, Json, Violation
from kueueui.formatting import format_list

_TYPE_NAMES = {"object": "a mapping", "array": "a list", "integer": "an integer", "boolean": "true or false"}
# No supported cluster serves a version of these groups that the newest release lacks.
_STABLE_GROUPS = ("", "apps", "batch", "node.k8s.io", "scheduling.k8s.io")
_MAX_UNKNOWN_FIELDS = 50  # of one mapping, since each is compared with every known name
_MISSPELLING_RATIO = 0.85


@cache
def _load_definitions() -> Json:
    """Load the newest Kubernetes release's schemas from kubernetes-validate, whose import alone takes far longer."""
    package = find_spec("kubernetes_validate")
    assert package and package.origin
    paths = Path(package.origin).parent.glob("kubernetes-json-schema/v1.*-local-strict/_definitions.json")
    newest = max(paths, key=lambda path: int(path.parent.name.split(".")[1]))
    definitions: Json = msgspec.json.decode(newest.read_bytes())["$defs"]
    return definitions


@cache
def _get_built_in_kinds() -> dict[tuple[str, str], dict[str, str]]:
    """Return the definitions' names by API group and kind, and then by version."""
    names: dict[tuple[str, str], dict[str, str]] = {}
    for name, definition in _load_definitions().items():
        for entry in definition.get("x-kubernetes-group-version-kind", ()):
            names.setdefault((entry["group"], entry["kind"]), {})[entry["version"]] = name
    return names


@lru_cache(maxsize=128)
def _compile_schema(definition_name: str, kind: str, version: str) -> tuple[Json, jsonschema_rs.Validator]:
    root = {"$ref": f"#/$defs/{definition_name}"} if definition_name else build_custom_schema(kind, version)
    schema = root | {"$defs": _load_definitions()}
    return schema, jsonschema_rs.Draft202012Validator(schema)


def validate_schema(manifest: Json) -> Iterator[Violation]:
    group, _, version = manifest["apiVersion"].rpartition("/")
    definition_names = _get_built_in_kinds().get((group, manifest["kind"]), {})
    if definition_names and version not in definition_names and group in _STABLE_GROUPS:
        yield Violation(("apiVersion",), f"must be {f'{group}/'.lstrip('/')}{min(definition_names)}")
        return
    schema, validator = _compile_schema(definition_names.get(version, ""), manifest["kind"], version)
    # Unknown fields come first: a misspelled field also causes a missing one.
    for error in sorted(validator.iter_errors(manifest), key=lambda error: error.kind.name != "additionalProperties"):
        path = _resolve_path(manifest, error.instance_path)
        parent: Any = schema
        for segment in error.schema_path[:-1]:
            parent = parent[segment]
        match error.kind.name:
            case "additionalProperties":
                yield from _describe_unknown_fields(path, error.instance, parent)
            case "required":
                yield Violation((*path, error.kind.as_dict()["property"]), "is required")
            case "enum":
                yield Violation(path, f"must be one of {', '.join(parent['enum'])}")
            case "minItems":
                yield Violation(path, "must not be empty")
            case _:
                yield Violation(path, _describe_wrong_type(error.instance, parent))


def _resolve_path(value: Any, segments: list[str | int]) -> FieldPath:
    """The validator reports a numeric key of a mapping as an index."""
    path: list[str | int] = []
    for segment in segments:
        path.append(str(segment) if isinstance(value, dict) else segment)
        value = value.get(path[-1]) if isinstance(value, dict) else value and value[segment]
    return tuple(path)


def _describe_unknown_fields(path: FieldPath, instance: Any, schema: Json) -> Iterator[Violation]:
    known_names = {name.lower(): name for name in schema.get("properties", ())}
    unknown_names = [name for name in instance if name not in schema.get("properties", ())]
    for name in unknown_names[:_MAX_UNKNOWN_FIELDS]:
        if new_name := schema.get(RENAMED_FIELDS, {}).get(name):
            yield Violation((*path, name), f"is not a field of this apiVersion; use {new_name}")
        elif matches := get_close_matches(name[:100].lower(), known_names, 1, _MISSPELLING_RATIO):
            yield Violation((*path, name), f"is an unknown field; did you mean {known_names[matches[0]]}?")
        elif not schema.get(ALLOWS_NEW_FIELDS):
            yield Violation((*path, name), "is an unknown field; check its spelling and indentation")


def _describe_wrong_type(instance: object, schema: Json) -> str:
    declared = [option.get("type", []) for option in schema.get("oneOf", [schema])]
    types = [name for names in declared for name in ([names] if isinstance(names, str) else names) if name != "null"]
    if not types:
        return "is not valid"
    expected = format_list((_TYPE_NAMES.get(name, f"a {name}") for name in types), conjunction="or")
    if "string" in types and isinstance(instance, int | float):
        return f"must be {expected}; put the value in quotes"
    is_quoted_scalar = isinstance(instance, str) and (instance.isdecimal() or instance in ("true", "false"))
    return f"must be {expected}" + ("; remove the quotes" if is_quoted_scalar else "")

"""Lenient decoding of JSON into the allowlist's structs."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import msgspec
from msgspec import inspect

_YAML_BOOLEANS = {"yes": True, "on": True, "y": True, "no": False, "off": False, "n": False}
_get_type_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)
get_decoder: Callable[[Any], msgspec.json.Decoder[Any]] = cache(partial(msgspec.json.Decoder, strict=False))


def decode_json[T](raw: bytes | msgspec.Raw, schema: type[T]) -> T:
    """Decode `raw` as `schema`. Raises msgspec.DecodeError, whose message names the field but never its value."""
    try:
        return get_decoder(schema).decode(raw)  # type: ignore[no-any-return]
    except msgspec.ValidationError:
        return msgspec.convert(_coerce_value(msgspec.json.decode(raw), _get_type_info(schema)), schema, strict=False)


def _coerce_value(value: Any, type_info: inspect.Type) -> Any:
    """Drop nulls, which Kubernetes treats as absent, and convert each scalar to the type of its field."""
    match type_info, value:
        case inspect.UnionType(types=(first_type, *_)), _:
            return _coerce_value(value, first_type)
        case inspect.StructType(fields=fields), dict():
            present_fields = (field for field in fields if value.get(field.encode_name) is not None)
            return {field.encode_name: _coerce_value(value[field.encode_name], field.type) for field in present_fields}
        case inspect.DictType(value_type=item_type), dict():
            return {key: _coerce_value(item, item_type) for key, item in value.items() if item is not None}
        case inspect.VarTupleType(item_type=item_type), list():
            return [_coerce_value(item, item_type) for item in value if item is not None]
        case inspect.StrType(), bool() | int() | float():
            return msgspec.json.encode(value).decode()
        case inspect.BoolType(), str():
            return _YAML_BOOLEANS.get(value.lower(), value)
    return value

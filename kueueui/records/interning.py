"""Interning of records' fields, to reduce memory use."""

from typing import Any

from msgspec.structs import astuple, force_setattr

from kueueui.records.base import Record
from kueueui.records.cluster_config import KueueConfig

_SCALAR_TYPES = frozenset({int, float, bool, type(None)})


class Interner:
    """Replaces equal values with one instance. A job and its Workload, and the jobs of a sweep, share most fields."""

    def __init__(self) -> None:
        self._instances: dict[Any, Any] = {}
        self._empty_dict: dict[Any, Any] = {}

    def __len__(self) -> int:
        return len(self._instances)

    def intern_record[RecordT: Record](self, record: RecordT) -> RecordT:
        """Intern the fields of `record` in place, and return it."""
        if not isinstance(record, KueueConfig):  # its Decimals equal integers, and must not replace them
            self._intern_fields(record)
        return record

    def _intern_fields(self, struct: Any) -> None:
        instances = self._instances
        for name, value in zip(struct.__struct_fields__, astuple(struct), strict=True):
            value_type = value.__class__
            if not value:
                if value_type is dict:
                    force_setattr(struct, name, self._empty_dict)
            elif value_type is str:  # the most common case, so it makes no call
                force_setattr(struct, name, instances.setdefault(value, value))
            elif value_type not in _SCALAR_TYPES:
                force_setattr(struct, name, self._intern_value(value))

    def _intern_value(self, value: Any) -> Any:
        instances, value_type = self._instances, value.__class__
        if value_type is str:
            return instances.setdefault(value, value)
        if value_type is dict:
            pairs = (dict, *value.items())
            if (instance := instances.get(pairs)) is None:
                intern_value = self._intern_value
                instance = instances[pairs] = {intern_value(key): intern_value(item) for key, item in value.items()}
            return instance
        if (instance := instances.get(value)) is not None:
            return instance
        if value_type is tuple:
            value = tuple([item if item.__class__ in _SCALAR_TYPES else self._intern_value(item) for item in value])
        elif hasattr(value, "__struct_fields__"):
            self._intern_fields(value)
        instances[value] = value
        return value

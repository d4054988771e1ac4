"""The storage format of usage totals, and their sums.

A period's totals are compressed, columnar tables at three levels of detail. A report decodes the coarsest level that
has its dimensions, and adds the numbers without creating an object for each row.
"""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Buffer, Collection, Iterable, Sequence
from compression import zstd
from itertools import compress
from typing import NamedTuple

import msgspec

# The parts of a group's key. An idle quota's key has only a queue and a flavor.
DIMENSIONS = ("tenant", "namespace", "queue", "cohort", "flavor", "priority_class", "owner")
SUMMARY_DIMENSIONS = ("queue", "cohort", "flavor", "priority_class")

# Measures. Each prefix but the last is followed by a resource, and its values are unit-seconds.
JOB_COUNT = "jobs"  # of the jobs that started for the first time
HELD_PREFIX = "held/"
BORROWED_PREFIX = "borrowed/"
EVICTED_PREFIX = "evicted/"
ESTIMATED_PREFIX = "estimated/"
NOMINAL_PREFIX = "nominal/"
IDLE_PREFIX = "idle/"
WAIT_PREFIX = "wait/"  # followed by a cause code, which is empty if the cause was not observed; in seconds

_SEPARATOR, _AFTER_SEPARATOR = "\0", "\1"


def join_key(values: Iterable[str]) -> str:
    return _SEPARATOR.join([value.replace(_SEPARATOR, "") for value in values])


def split_key(key: str) -> list[str]:
    return key.split(_SEPARATOR)


class Table(msgspec.Struct, frozen=True, array_like=True):
    keys: list[str]  # sorted
    waits: list[str]  # for each key, the sorted characters from `encode_wait`
    columns: dict[str, tuple[bytes, bytes]]  # by measure: an array of indexes into `keys`, and one of their values


type KeyedTable = tuple[Table, Sequence[str | None]]  # with the key to add each row under


class Projection(dict[str, str | None]):
    """Maps the key of a group to that of its sum by `dimensions`, or to None unless it has `allowed_values`."""

    def __init__(self, dimensions: Sequence[str], **allowed_values: Collection[str] | None) -> None:
        self.allowed_values = {name: values for name, values in allowed_values.items() if values is not None}
        self.used_dimensions = {*dimensions, *self.allowed_values}
        self._indexes = list(map(DIMENSIONS.index, dimensions))
        self._filters = [(DIMENSIONS.index(name), values) for name, values in self.allowed_values.items()]

    def __missing__(self, key: str) -> str | None:
        projected_key = self[key] = self.project_values(key.split(_SEPARATOR))
        return projected_key

    def project_values(self, values: Sequence[str]) -> str | None:
        """Return the key of the sum for a group with `values`, one for each of DIMENSIONS."""
        for index, allowed_values in self._filters:
            if values[index] not in allowed_values:
                return None
        if len(self._indexes) == 1:  # the usual case
            return values[self._indexes[0]].replace(_SEPARATOR, "")
        return join_key([values[index] for index in self._indexes])

    def project_keys(self, keys: Sequence[str]) -> list[str | None]:
        """Project the `keys` of a table, which are sorted."""
        if (tenants := self.allowed_values.get("tenant")) is None:
            return list(map(self.__getitem__, keys)) if self.used_dimensions else [""] * len(keys)
        projected_keys: list[str | None] = [None] * len(keys)
        for tenant in tenants:  # it is the first dimension, so its keys are adjacent
            start, end = (bisect_left(keys, tenant + suffix) for suffix in (_SEPARATOR, _AFTER_SEPARATOR))
            projected_keys[start:end] = map(self.__getitem__, keys[start:end])
        return projected_keys


class Totals:
    """Sums by measure and key, and wait distributions by key."""

    def __init__(self) -> None:
        self.sums: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self.waits: dict[str, list[str]] = defaultdict(list)  # each string is sorted

    def add_tables(self, tables: Iterable[KeyedTable]) -> None:
        """Add each row of each table under its item of the accompanying keys. None omits the row."""
        tables = list(tables)
        # Adding to a list by position is several times faster than to a dict by key.
        sum_keys = list(set().union(*(keys for _, keys in tables)))
        positions_by_key = {key: position for position, key in enumerate(sum_keys)}
        sums_by_measure: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(sum_keys))
        wait_lists = [[] if key is None else self.waits[key] for key in sum_keys]
        for table, keys in tables:
            positions = list(map(positions_by_key.__getitem__, keys))
            for position, waits in compress(zip(positions, table.waits, strict=True), table.waits):
                wait_lists[position].append(waits)
            for measure, (index_bytes, value_bytes) in table.columns.items():
                sums = sums_by_measure[measure]
                for index, value in zip(array("I", index_bytes), array("d", value_bytes), strict=True):
                    sums[positions[index]] += value
        for key, wait_list in zip(sum_keys, wait_lists, strict=True):
            if key is not None and not wait_list:
                del self.waits[key]
        for measure, sums in sums_by_measure.items():
            sums_by_key = self.sums[measure]
            for key, value in compress(zip(sum_keys, sums, strict=True), sums):
                if key is not None:
                    sums_by_key[key] += value

    def add_totals(self, other: Totals) -> None:
        for measure, other_sums in other.sums.items():
            sums = self.sums[measure]
            for key, value in other_sums.items():
                sums[key] += value
        for key, waits in other.waits.items():
            self.waits[key] += waits

    def merge_groups(self) -> Totals:
        """Return the totals of all groups together, under the empty key."""
        merged = Totals()
        for measure, sums in self.sums.items():
            if sums:
                merged.sums[measure][""] = sum(sums.values())
        for waits in self.waits.values():
            merged.waits[""] += waits
        return merged

    def list_keys(self) -> list[str]:
        return sorted(set(self.waits).union(*self.sums.values()))

    def build_table(self) -> Table:
        keys = self.list_keys()
        indexes = {key: index for index, key in enumerate(keys)}
        columns = {}
        for measure, sums in self.sums.items():
            values = {indexes[key]: value for key, value in sums.items() if value}
            columns[measure] = array("I", values).tobytes(), array("d", values.values()).tobytes()
        return Table(keys, ["".join(sorted("".join(self.waits.get(key, ())))) for key in keys], columns)


class PeriodTables(NamedTuple):
    groups: Table
    idle: Table


def _summarize_key(key: str) -> str:
    pairs = zip(DIMENSIONS, split_key(key), strict=True)
    return _SEPARATOR.join([value if name in SUMMARY_DIMENSIONS else "" for name, value in pairs])


def merge_tables(tables: Iterable[KeyedTable]) -> Table:
    totals = Totals()
    totals.add_tables(tables)
    return totals.build_table()


class PeriodSummary(msgspec.Struct, frozen=True, array_like=True):
    """The `summary` column of a `UsagePeriod`. Each field is the input of `decode_table`, as is the `body` column."""

    overall: bytes  # all groups together, under the empty key
    groups: bytes  # by SUMMARY_DIMENSIONS
    idle: bytes


decode_summary = msgspec.msgpack.Decoder(PeriodSummary).decode


def encode_tables(tables: PeriodTables) -> tuple[bytes, bytes]:
    """Return the `summary` and `body` columns of a `UsagePeriod`."""
    groups = merge_tables([(tables.groups, list(map(_summarize_key, tables.groups.keys)))])
    overall = merge_tables([(groups, [""] * len(groups.keys))])
    summary = PeriodSummary(*map(_encode_table, (overall, groups, tables.idle)))
    return msgspec.msgpack.encode(summary), _encode_table(tables.groups)


def _encode_table(table: Table) -> bytes:
    return zstd.compress(msgspec.msgpack.encode(table))


def decode_table(data: Buffer) -> Table:
    return msgspec.msgpack.decode(zstd.decompress(data), type=Table)

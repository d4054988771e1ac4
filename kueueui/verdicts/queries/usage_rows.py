"""Builds the rows of a usage report from summed totals. A page builds only the rows that it shows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from kueueui.records.usage import IdleRow, UsageRow
from kueueui.time_ranges import HOUR
from kueueui.verdicts.store import usage_totals
from kueueui.verdicts.store.transitions import UNOBSERVED_CAUSE
from kueueui.verdicts.store.usage_totals import Totals, split_key
from kueueui.verdicts.store.wait_distribution import compute_percentiles

type _Sums = dict[str, float]  # by group key

_AMOUNT_PREFIXES = (
    usage_totals.HELD_PREFIX,
    usage_totals.BORROWED_PREFIX,
    usage_totals.EVICTED_PREFIX,
    usage_totals.ESTIMATED_PREFIX,
)


class UsageGroups:
    """The groups of `totals`, whose keys have `dimensions`. `date_keys` are the day or month that they share."""

    def __init__(self, totals: Totals, dimensions: Sequence[str], date_keys: dict[str, str]) -> None:
        self.totals, self._dimensions, self._date_keys = totals, dimensions, date_keys
        self._wait_sums = _select_measures(totals, usage_totals.WAIT_PREFIX)
        prefixes = usage_totals.HELD_PREFIX, usage_totals.EVICTED_PREFIX
        self.resources = sorted({resource for prefix in prefixes for resource in _select_measures(totals, prefix)})
        self._amount_sums = {
            resource: [totals.sums[prefix + resource] for prefix in _AMOUNT_PREFIXES] for resource in self.resources
        }

    @cached_property
    def keys(self) -> list[str]:
        return self.totals.list_keys()

    def sort_keys_by_hours(self, resource: str) -> list[str]:
        """Return the keys of the groups that held the most of `resource`, and then waited longest, first."""
        held = self.totals.sums[usage_totals.HELD_PREFIX + resource]
        wait_seconds: _Sums = defaultdict(float)
        for sums in self._wait_sums.values():
            for key, seconds in sums.items():
                wait_seconds[key] += seconds
        return sorted(self.keys, key=lambda key: (-_to_hours(held.get(key, 0)), -wait_seconds[key]))

    def get_max_hours(self, resource: str) -> float:
        return _to_hours(max(self.totals.sums[usage_totals.HELD_PREFIX + resource].values(), default=0))

    def build_row(self, key: str, resource: str) -> UsageRow:
        """Build the row of one group for `resource`, which has no hours if the group held none of it."""
        amounts = [sums.get(key, 0) for sums in self._amount_sums.get(resource, [{}] * len(_AMOUNT_PREFIXES))]
        return _build_row(self._build_group_fields(key), resource, *amounts)

    def iter_rows(self) -> Iterator[UsageRow]:
        """Yield a row for each resource that each group used, or one row for a group that only waited."""
        for key in self.keys:
            fields, has_rows = self._build_group_fields(key), False
            for resource, (held, borrowed, evicted, estimated) in self._amount_sums.items():
                if key in held or key in evicted:
                    has_rows = True
                    amounts = held.get(key, 0), borrowed.get(key, 0), evicted.get(key, 0), estimated.get(key, 0)
                    yield _build_row(fields, resource, *amounts)
            if not has_rows:
                yield _build_row(fields, "", 0, 0, 0, 0)

    def _build_group_fields(self, key: str) -> dict[str, Any]:
        """Return the fields that all rows of one group share."""
        median, p90 = compute_percentiles(self.totals.waits.get(key, ()))
        waits = sorted([(sums[key], cause) for cause, sums in self._wait_sums.items() if key in sums], reverse=True)
        return {
            **self._date_keys,
            **{name: value or None for name, value in zip(self._dimensions, split_key(key), strict=False)},
            "jobs": round(self.totals.sums[usage_totals.JOB_COUNT].get(key, 0)),
            "median_wait_seconds": median,
            "p90_wait_seconds": p90,
            "wait_hours_by_cause": {cause or UNOBSERVED_CAUSE: _to_hours(seconds) for seconds, cause in waits},
        }


def build_idle_rows(totals: Totals, selected_resource: str | None = None) -> list[IdleRow]:
    """Build a row for each quota in `totals`, or only for those of `selected_resource`."""
    measures = [
        (resource, nominal, totals.sums[usage_totals.IDLE_PREFIX + resource])
        for resource, nominal in _select_measures(totals, usage_totals.NOMINAL_PREFIX).items()
        if selected_resource in (None, resource)
    ]
    rows: list[IdleRow] = []
    for key in totals.list_keys():
        queue, flavor = split_key(key)
        for resource, nominal, idle in measures:
            if key in nominal:
                rows.append(IdleRow(queue, flavor, resource, _to_hours(nominal[key]), _to_hours(idle.get(key, 0))))
    return rows


def _build_row(
    group_fields: dict[str, Any], resource: str, held: float, borrowed: float, evicted: float, estimated: float
) -> UsageRow:
    return UsageRow(
        **group_fields,
        resource=resource or None,
        hours=_to_hours(held),
        within_quota_hours=_to_hours(held - borrowed),
        borrowed_hours=_to_hours(borrowed),
        evicted_hours=_to_hours(evicted),
        estimated_hours=_to_hours(estimated),
    )


def _select_measures(totals: Totals, prefix: str) -> dict[str, _Sums]:
    """Return the sums of the measures that start with `prefix` and have any group, by the rest of their names."""
    measures = sorted(name for name, sums in totals.sums.items() if sums and name.startswith(prefix))
    return {name.removeprefix(prefix): totals.sums[name] for name in measures}


def _to_hours(seconds: float) -> float:
    return round(seconds * (1e6 / HOUR)) / 1e6  # several times faster than round(value, 6)

"""Compresses each table of a usage period separately with Zstandard, and adds the table of all groups together."""

from array import array
from compression import zlib, zstd
from typing import Any

from django.db import migrations
from msgspec import msgpack


def _merge_groups(table: list[Any]) -> list[Any]:
    keys, waits, columns = table
    if not keys:
        return table
    merged_columns = {
        measure: (array("I", [0]).tobytes(), array("d", [sum(array("d", values))]).tobytes())
        for measure, (_, values) in columns.items()
        if values
    }
    return [[""], ["".join(sorted("".join(waits)))], merged_columns]


def convert_periods(apps: Any, schema_editor: Any) -> None:
    periods = apps.get_model("verdicts", "UsagePeriod").objects.filter(group_count__isnull=False)
    for period_id in list(periods.values_list("id", flat=True)):  # one at a time, since the rows are large
        period = periods.get(id=period_id)
        groups, idle = msgpack.decode(zlib.decompress(period.summary))
        tables = _merge_groups(groups), groups, idle
        period.summary = msgpack.encode([zstd.compress(msgpack.encode(table)) for table in tables])
        period.body = zstd.compress(zlib.decompress(period.body))
        period.save()


class Migration(migrations.Migration):
    dependencies = [("verdicts", "0016_listing_id")]
    # A restore reverses it on empty tables, to load an older backup.
    operations = [migrations.RunPython(convert_periods, migrations.RunPython.noop)]

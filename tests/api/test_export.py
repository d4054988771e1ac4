import csv
import io
import json
from datetime import UTC, datetime
from operator import itemgetter

import msgspec
import pytest
from django.db import connection
from hypothesis import given, settings
from hypothesis import strategies as st

from kueueui.api.downloads import stream_download
from kueueui.api.export import COLUMNS
from kueueui.api.pagination import MAX_PAGE_SIZE, Page
from kueueui.records.snapshot import Changes
from kueueui.verdicts.models import Job
from kueueui.verdicts.queries.verdicts import VerdictReader
from kueueui.verdicts.scope import ALL_NAMESPACES
from tests.accounts.clients import create_operator_client
from tests.api.tenants import iter_results
from tests.builders import NOW
from tests.stored import read_recording, store_snapshot


def parse_csv_rows(response):
    return list(csv.DictReader(io.StringIO(response.getvalue().decode("utf-8-sig"), newline="")))


class NamedResult(msgspec.Struct):
    name: str


def duplicate_job_row(name, total):
    """Copy the job `name` with SQL until there are `total` rows, which is much faster than diagnosing that many."""
    columns = [field.column for field in Job._meta.concrete_fields if not field.primary_key]
    overrides = dict.fromkeys(["key", "name"], "'copy-' || n")
    overrides["diagnosis"] = f"""replace("diagnosis", '"name":"{name}"', '"name":"copy-' || n || '"')"""
    with connection.cursor() as cursor:
        cursor.execute(
            f"""INSERT INTO verdicts_job ({", ".join(f'"{column}"' for column in columns)})
            WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < %s)
            SELECT {", ".join(overrides.get(column, f'"{column}"') for column in columns)}
            FROM numbers, verdicts_job WHERE name = %s""",
            [total - Job.objects.count(), name],
        )


def test_csv_export_of_50000_jobs_matches_paginated_list(operator):
    duplicate_job_row("second", 50_000)
    paginated_names, url = [], f"/api/v1/jobs?page_size={MAX_PAGE_SIZE}"
    while url:
        page = msgspec.json.decode(operator.get(url).content, type=Page[NamedResult])
        paginated_names, url = paginated_names + [result.name for result in page.results], page.next
    chunks = [chunk.decode("utf-8-sig").splitlines() for chunk in operator.get("/api/v1/export").streaming_content]
    assert max(map(len, chunks)) == MAX_PAGE_SIZE
    assert [row["name"] for row in csv.DictReader(line for chunk in chunks for line in chunk)] == paginated_names
    assert len(set(paginated_names)) == 50_000


@pytest.mark.parametrize("query", ["", "state=blocked,waiting&namespace=team", "q=nothing"])
def test_ndjson_export_matches_paginated_list(operator, query):
    lines = operator.get(f"/api/v1/export?format=ndjson&{query}").getvalue().splitlines()
    assert [json.loads(line) for line in lines] == list(iter_results(operator, f"/api/v1/jobs?page_size=2&{query}"))


def test_csv_export_has_the_fields_of_the_whole_verdicts(db):
    store_snapshot(read_recording())
    verdicts = VerdictReader(ALL_NAMESPACES).render_verdicts(list(Job.objects.order_by("id")))
    assert any(verdict.summary.startswith("Waiting for") for verdict in verdicts)
    expected = stream_download("jobs", "csv", [verdicts], COLUMNS).getvalue()
    assert create_operator_client().get("/api/v1/export").getvalue() == expected


def test_export_includes_wait_time_of_deleted_job(operator, writer):
    writer.apply(Changes(NOW, removed=["Workload.team.mine"]))
    (row,) = parse_csv_rows(operator.get("/api/v1/export?deleted=only"))
    assert (row["name"], row["state"], float(row["wait_seconds"]), float(row["cpus"])) == ("mine", "finished", 3540, 4)
    assert row["deleted_at"] == "2027-01-15 08:00:00"


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        *((text, f"'{text}") for text in ("=1+1", "+1", "-1+1", "@SUM(A1)", " =1", "\t1", "\r=1", "\n=1", "\uff1d1")),
        ('é, "quoted"\nand more', 'é, "quoted"\nand more'),
        (-5, "-5"),
        (None, ""),
        ({"a": [1]}, '{"a":[1]}'),
        (datetime(2026, 5, 4, 13, 30, 0, 5, UTC), "2026-05-04 13:30:00"),
    ],
)
def test_csv_cell_escapes_formulas_and_formats_values(value, cell):
    assert parse_csv_rows(stream_download("x", "csv", [[value]], {"cell": lambda item: item})) == [{"cell": cell}]
    among_others = parse_csv_rows(stream_download("x", "csv", [["a", value, None]], {"cell": lambda item: item}))
    assert [row["cell"] for row in among_others] == ["a", cell, ""]


CELL_TEXTS = st.text('a é,"\r\n\0').map("x{}".format) | st.sampled_from(["", None])


@settings(max_examples=50)
@given(st.lists(st.tuples(CELL_TEXTS, st.none() | st.integers() | st.floats(), CELL_TEXTS | st.booleans())))
def test_csv_equals_that_of_the_standard_library(rows):
    columns = {name: itemgetter(index) for index, name in enumerate(["text", "number", 'a "mixed", column'])}
    expected = io.StringIO()
    csv.writer(expected).writerows([columns, *rows])
    assert stream_download("x", "csv", [rows], columns).getvalue().decode("utf-8-sig") == expected.getvalue()


def test_csv_starts_with_utf8_bom():
    assert stream_download("x", "csv", [["é"]], {"a": str}).getvalue() == "\ufeffa\r\né\r\n".encode()

"""Data that a released format version stored opens whole."""

import base64
import gzip
import json
import re
import sqlite3
import subprocess
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import msgspec
import psycopg
import pytest
from django.core.management import call_command
from msgspec import inspect

from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.queue_state import Catalog, ClusterState, CohortState, QueueState
from kueueui.verdicts.store.serialization import join_culprits
from tests.deploy.history_scenario import JOB_NAME, read_job_history
from tests.harness import Process, build_product_environment, find_free_port, run_kueueui
from tests.harness.dashboard import SCRIPTS_DIRECTORY, HttpClient
from tests.harness.environment import SECRET_KEY

FORMATS = Path(__file__).parent / "formats"
NAMESPACE = "archive"
DOCUMENT_TYPES = {"queue": QueueState, "cohort-tree": CohortState, "cluster": ClusterState, "catalog": Catalog}
# Each table of version 1, and its name now.
TABLES = {
    "verdicts_job": "verdicts_job",
    "verdicts_entry": "verdicts_timelineentry",
    "verdicts_digest": "verdicts_shareddocument",
    "verdicts_progress": "verdicts_progress",
    "verdicts_series": "verdicts_series",
    "verdicts_sample": "verdicts_sample",
    "verdicts_stretch": "verdicts_samplinginterval",
    "actions_run": "actions_run",
    "actions_auditentry": "actions_auditentry",
    "actions_concern": "actions_affectedjob",
    "warnings_notice": "warnings_warningevent",
}
COLUMNS = {
    "case": "diagnosis",
    "created": "created_at",
    "since": "changed_at",
    "gone_at": "deleted_at",
    "judged_jobs": "diagnosed_jobs",
    "after_id": "depends_on_id",
    "tried": "attempted",
}
PHASES = {"holding": "reserved", "outside": "unqueued"}


def read_fixture(name):
    return gzip.decompress((FORMATS / "1" / name).read_bytes()).decode()


class Database:
    """An empty SQLite file or PostgreSQL database, and the settings that select it."""

    def __init__(self, directory, url=None):
        self.directory, self.url, self.file = directory, url, directory / "old.sqlite3"
        location = {"DATABASE_URL": url} if url else {"KUEUEUI_SQLITE_FILE": self.file}
        self.settings = location | {"KUEUEUI_SECRET_KEY": SECRET_KEY}
        self.environment = build_product_environment(directory, self.settings)

    def connect(self):
        return closing(psycopg.connect(self.url, autocommit=True) if self.url else sqlite3.connect(self.file))

    def load_dump(self, name):
        statements = re.sub(r"(?m)^\\(un)?restrict .*", "", read_fixture(name))  # commands of psql, not SQL
        with self.connect() as connection:
            (connection.execute if self.url else connection.executescript)(statements)

    def read_rows(self, table):
        with self.connect() as connection:
            cursor = connection.execute(f"SELECT * FROM {table}")
            return [dict(zip([column[0] for column in cursor.description], row, strict=True)) for row in cursor]


def read_backup_rows():
    """Return the backup's rows by table, with the column names of version 1."""
    tables = defaultdict(list)
    for row in map(json.loads, read_fixture("backup.gz").splitlines()[1:]):
        table, foreign_keys = row["model"].replace(".", "_"), ("job", "series", "run", "after", "entry")
        columns = {f"{name}_id" if name in foreign_keys else name: value for name, value in row["fields"].items()}
        columns[{"verdicts_digest": "key", "warnings_notice": "name"}.get(table, "id")] = row["pk"]
        if "body" in columns:
            columns["body"] = base64.b64decode(columns["body"])
        tables[table].append(columns)
    return tables


@pytest.fixture(
    scope="module", params=["sqlite-minimal", "sqlite", "postgresql", "backup to sqlite", "backup to postgresql"]
)
def upgraded(request, tmp_path_factory):
    """The upgraded database, and its rows as version 1 stored them."""
    url = request.getfixturevalue("postgresql").create_database() if "postgresql" in request.param else None
    database = Database(tmp_path_factory.mktemp("upgrade"), url)
    if request.param.startswith("backup"):
        result = run_kueueui("restore", FORMATS / "1/backup.gz", home=database.directory, env=database.settings)
        assert result.returncode == 0, result.stderr
        return database, read_backup_rows()
    database.load_dump(f"{request.param}.sql.gz")
    old_rows = {table: database.read_rows(table) for table in TABLES}
    command = [SCRIPTS_DIRECTORY / "django-admin", "migrate", "--settings=kueueui.settings"]
    subprocess.run(command, env=database.environment, check=True)
    return database, old_rows


def list_values(value):
    """Return the scalars of a JSON value in order, without the field names."""
    if isinstance(value, dict | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in list_values(item)]
    return [value]


def load_without_nulls(text):
    """A Cause encodes every field, so one that was added later appears as null."""
    return json.loads(text, object_pairs_hook=lambda pairs: {key: value for key, value in pairs if value is not None})


def assert_json_converted(old_json, new_json, struct_type):
    """Every old value is still there, and `struct_type` has a field for each."""
    assert [PHASES.get(value, value) for value in list_values(json.loads(old_json))] == list_values(
        json.loads(new_json)
    )
    encoded = msgspec.json.encode(msgspec.json.decode(new_json, type=struct_type))
    assert load_without_nulls(encoded) == load_without_nulls(new_json)


def normalize_value(column, value):
    """Remove the differences between the two databases and a backup."""
    if column == "warnings" and isinstance(value, str):
        return json.loads(value)
    return str(value).replace("-", "") if column in ("id", "run_id") else value


def test_every_column_keeps_its_value(upgraded):
    database, old_tables = upgraded
    for old_table, table in TABLES.items():
        key = {"verdicts_digest": "key", "warnings_notice": "name"}.get(old_table, "id")
        rows = {normalize_value(key, row[key]): row for row in database.read_rows(table)}
        assert len(rows) == len(old_tables[old_table]), table
        for old in map(dict, old_tables[old_table]):
            if old_table == "verdicts_digest":
                old["key"] = re.sub("^line/", "pending/", re.sub("^pool/", "cohort-tree/", old["key"]))
            row = rows[normalize_value(key, old[key])]
            if old_table == "verdicts_job":
                old["phase"] = PHASES.get(old["phase"], old["phase"])
                assert_json_converted(old.pop("case"), row["diagnosis"], JobDiagnosis)
            elif old_table == "verdicts_digest" and (struct_type := DOCUMENT_TYPES.get(old["key"].partition("/")[0])):
                assert_json_converted(old.pop("body"), row["body"], struct_type)
            for column, value in old.items():
                assert normalize_value(column, row[COLUMNS.get(column, column)]) == normalize_value(column, value)
    assert database.read_rows("verdicts_progress")[0]["format_version"] == 2


def test_renamed_json_fields_hold_the_values_of_their_old_names(upgraded):
    database, old_tables = upgraded
    rows = {row["id"]: row for row in database.read_rows("verdicts_job")}
    for old_row in old_tables["verdicts_job"]:
        old, row = json.loads(old_row["case"]), rows[old_row["id"]]
        new = msgspec.json.decode(row["diagnosis"], type=JobDiagnosis)
        turn, reasons = old.get("turn", {}), new.wait_reasons
        assert (new.created_at, new.generate_name) == (old["created"], old.get("name_stem", ""))
        assert new.controller == old.get("made_by", "")
        assert [new.inadmissible, new.evicting, new.has_no_pods, new.long_running] == [
            name in old for name in ("parked", "leaving", "podless", "endless")
        ]
        assert [reasons.insufficient_quota, reasons.waiting_for_pods_ready, reasons.topology_full] == [
            name in turn for name in ("short", "held_for_pods", "no_room")
        ]
        assert [item.transitioned_at for item in new.conditions] == [
            item["since"] for item in old.get("conditions", ())
        ]
        if request := new.workload_request:
            assert [dict(group.requests) for group in request.groups] == [
                dict(n["amounts"]) for n in old["demand"]["needs"]
            ]
            assert len(request.min_groups) == len(old["demand"].get("least", ()))
            assert request.feasible == old["demand"].get("possible", True)
        assert row["culprits"] == join_culprits(cause.culprit for cause in new.causes)


def test_admissions_are_derived_from_stored_jobs(upgraded):
    database, _ = upgraded
    admissions = {(row["job_id"], row["reserved_at"]): row for row in database.read_rows("verdicts_admission")}
    for job in database.read_rows("verdicts_job"):
        diagnosis = json.loads(job["diagnosis"])
        if "usage" in diagnosis:
            row = admissions.pop((job["id"], diagnosis["reserved_at"]))
            assert (json.loads(row["usage"]), row["tenant"]) == (diagnosis["usage"], job["tenant"])
            expected_end = None if job["phase"] == "reserved" else job["finished_at"] or job["deleted_at"]
            assert (row["started_at"], row["ended_at"]) == (job["started_at"], expected_end)
    assert all(row["is_estimated"] and row["ending"] == "evicted" for row in admissions.values())


def test_upgraded_database_serves_its_history(upgraded):
    database, old_tables = upgraded
    client = HttpClient(find_free_port())
    # The cluster no longer exists, so only the web process runs: it shows only what the old release stored.
    command = [SCRIPTS_DIRECTORY / "waitress-serve", f"--listen=127.0.0.1:{client.port}", "kueueui.wsgi:application"]
    with Process(command, database.directory / "log", env=database.environment) as server:
        server.wait_until(lambda: client.get("/healthz").ok)
        timeline, audit = read_job_history(client, NAMESPACE)
        assert "workload-priority-class-missing" in [entry["code"] for entry in timeline]
        assert ("create-priority-class", "done") in [(entry["action"], entry["result"]) for entry in audit]
        export = client.get("/api/v1/export?format=ndjson&deleted=include").text
        assert len(export.splitlines()) == len(old_tables["verdicts_job"])
        for page in ("/", "/jobs/", f"/jobs/{NAMESPACE}/job/{JOB_NAME}/", "/queues/", "/console/", "/usage/"):
            assert client.get(page).status_code == 200, page
        if any(row["key"] == "scores/archive" for row in old_tables["verdicts_digest"]):
            assert client.get("/api/v1/queues/archive/history?range=month").ok
            usage_rows = client.get(f"/api/v1/usage?namespace={NAMESPACE}").json()["results"]
            assert any(row["hours"] and row["jobs"] >= 12 for row in usage_rows)
            assert "1 start" in " ".join(client.get("/queues/archive/").text.split())


def test_released_snapshot_gives_its_verdicts(tmp_path):
    result = run_kueueui("explain", "--from", FORMATS / "1/snapshot.json.gz", "--all", "-o", "json", home=tmp_path)
    jobs = {job["name"]: job for job in json.loads(result.stdout)["jobs"] if job["namespace"] == NAMESPACE}
    assert {name: (job["state"], [cause["code"] for cause in job["causes"]]) for name, job in jobs.items()} == {
        **{f"train-{index}": ("finished", []) for index in range(12)},
        "train-13": ("running", []),
        "train-14": ("blocked", ["deactivated", "quota-in-use"]),
        "train-15": ("blocked", ["deactivated", "quota-in-use"]),
    }


def test_database_of_a_later_format_version_is_refused(tmp_path):
    database = Database(tmp_path)
    arguments = "restore", "--replace", FORMATS / "1/backup.gz"
    assert run_kueueui(*arguments, home=tmp_path, env=database.settings).returncode == 0
    with database.connect() as connection, connection:
        connection.execute("UPDATE verdicts_progress SET format_version = 99")
    result = run_kueueui(*arguments, home=tmp_path, env=database.settings)
    assert (result.returncode, "format version 99" in result.stderr) == (2, True)


def list_field_names(type_info):
    """Return "Struct.field" for each field that is reachable from `type_info`."""
    if isinstance(type_info, inspect.StructType):
        names = {f"{type_info.cls.__name__}.{field.encode_name}" for field in type_info.fields}
        return names.union(*(list_field_names(field.type) for field in type_info.fields))
    children = [getattr(type_info, name, None) for name in ("item_type", "value_type")]
    children += [*getattr(type_info, "types", ()), *getattr(type_info, "item_types", ())]
    return set().union(*map(list_field_names, filter(None, children)))


def test_no_stored_field_is_renamed_within_a_format_version():
    types = inspect.multi_type_info([JobDiagnosis, *DOCUMENT_TYPES.values()])
    assert set((FORMATS / "stored_fields.txt").read_text().split()) == set().union(*map(list_field_names, types))


def test_migrations_match_models(db):
    call_command("makemigrations", "--check", "--dry-run")

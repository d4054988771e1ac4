"""The migrations that redact the messages which earlier releases stored."""

import json
import subprocess

from tests.deploy.test_upgrade import Database
from tests.harness.dashboard import SCRIPTS_DIRECTORY

DENIAL = 'admission webhook "policy.example.com" denied the request: '
REDACTED_BY_STORED = {
    f"{DENIAL}env TOKEN=hunter2 is not allowed": f"{DENIAL}…",
    "Preempted workload (a job in another namespace) in ClusterQueue private": (
        "Preempted workload (a job in another namespace)"
    ),
    'It names "privat", which does not exist. Was "private" meant?': 'It names "privat", which does not exist.',
    "Admitted by ClusterQueue pool": "Admitted by ClusterQueue pool",
}
# By kind and stored message. The last has the prefix of a release that redacts before it stores.
REDACTED_BY_AUDIT_ENTRY = {
    ("Job", f"The cluster will not accept the change: {DENIAL}env TOKEN=hunter2"): (
        f"The cluster will not accept the change: {DENIAL}…"
    ),
    ("PriorityClass", f"{DENIAL}the value is too high"): f"{DENIAL}the value is too high",
    ("Job", f"The API server rejected the change: {DENIAL}env TOKEN=…"): (
        f"The API server rejected the change: {DENIAL}env TOKEN=…"
    ),
}


def test_upgrade_redacts_timelines_audit_entries_and_the_conditions_of_stored_jobs(tmp_path):
    database = Database(tmp_path)
    database.load_dump("sqlite.sql.gz")
    job = database.read_rows("verdicts_job")[0]
    entry_ids = [row["id"] for row in database.read_rows("verdicts_entry")[: len(REDACTED_BY_STORED)]]
    diagnosis = json.loads(job["case"])
    diagnosis["conditions"][0]["message"] = next(iter(REDACTED_BY_STORED))
    with database.connect() as connection, connection:
        connection.execute('UPDATE verdicts_job SET "case" = ? WHERE id = ?', (json.dumps(diagnosis), job["id"]))
        connection.executemany(
            "UPDATE verdicts_entry SET message = ? WHERE id = ?", zip(REDACTED_BY_STORED, entry_ids, strict=True)
        )
        connection.executemany(
            "UPDATE actions_auditentry SET kind = ?, message = ? WHERE id = ?",
            [(*entry, entry_id) for entry_id, entry in enumerate(REDACTED_BY_AUDIT_ENTRY, 1)],
        )

    command = [SCRIPTS_DIRECTORY / "django-admin", "migrate", "--settings=kueueui.settings"]
    subprocess.run(command, env=database.environment, check=True)

    messages = {row["id"]: row["message"] for row in database.read_rows("verdicts_timelineentry")}
    assert [messages[entry_id] for entry_id in entry_ids] == list(REDACTED_BY_STORED.values())
    [stored_diagnosis] = [row["diagnosis"] for row in database.read_rows("verdicts_job") if row["id"] == job["id"]]
    assert json.loads(stored_diagnosis)["conditions"][0]["message"] == f"{DENIAL}…"
    audit_messages = {row["id"]: row["message"] for row in database.read_rows("actions_auditentry")}
    assert audit_messages == dict(enumerate(REDACTED_BY_AUDIT_ENTRY.values(), 1))

import codecs
import gzip
import io
import json
import re
import signal
import tracemalloc

import pytest
from django.contrib.sessions.models import Session

from kueueui.actions.models import AuditEntry, Run
from kueueui.cli import backup_format
from kueueui.cli.errors import CommandError
from kueueui.mirror.models import MirroredObject
from kueueui.verdicts.models import Job, TimelineEntry
from tests.deploy.history_scenario import create_job_history, read_job_history
from tests.harness import OPERATOR_TOKEN, ROOT, run_kueueui
from tests.harness.environment import SECRET_KEY
from tests.stored import read_recording, store_snapshot

pytestmark = pytest.mark.django_db(transaction=True)


def test_backup_of_running_dashboard_restores_history_into_postgresql(cluster, postgresql, serve, tmp_path):
    settings = {"KUBECONFIG": cluster.write_kubeconfig(), "KUEUEUI_EVENTS": "false", "KUEUEUI_SECRET_KEY": SECRET_KEY}
    old, namespace, file = serve(env=settings, home=tmp_path), cluster.create_namespace(), tmp_path / "backup"
    create_job_history(cluster, old, namespace)
    session_key = get_session_cookie(old).value

    assert run_kueueui("backup", file, home=tmp_path, env=old.env).returncode == 0
    assert b"sessions.session" not in gzip.decompress(file.read_bytes())
    assert file.stat().st_mode & 0o777 == 0o600
    in_use = run_kueueui("restore", "--replace", file, home=tmp_path, env=old.env)
    assert (in_use.returncode, "Stop it" in in_use.stderr) == (2, True)
    history = read_job_history(old, namespace)
    old.stop(signal.SIGTERM)

    settings["DATABASE_URL"] = postgresql.create_database()
    restored = run_kueueui("restore", "-", home=tmp_path, env=settings, input=file.read_bytes(), text=False)
    assert restored.returncode == 0, restored.stderr
    new = serve(env=settings)
    assert all(history)
    assert read_job_history(new, namespace) == history
    cookie = get_session_cookie(new).name
    assert new.get("/api/v1/jobs", token=None, cookies={cookie: session_key}).status_code == 401
    create_job_history(cluster, new, cluster.create_namespace())  # New rows do not collide with the restored ones.


def get_session_cookie(dashboard):
    cookies = dashboard.get(f"/?token={OPERATOR_TOKEN}", token=None).cookies
    return next(cookie for cookie in cookies if "session" in cookie.name)


def test_backup_of_unmigrated_database_keeps_existing_file(tmp_path):
    (tmp_path / "backup").write_text("the last one")
    result = run_kueueui("backup", "backup", home=tmp_path, env={"KUEUEUI_SQLITE_FILE": tmp_path / "mistyped"})
    assert (result.returncode, "never served" in result.stderr) == (2, True)
    assert (tmp_path / "backup").read_text() == "the last one"


def create_backup():
    file = io.BytesIO()
    backup_format.write_backup(file)
    return file.getvalue()


def list_job_rows():
    return list(Job.objects.order_by("id").values())


@pytest.fixture
def backup():
    store_snapshot(read_recording("configured"))
    return create_backup()


def test_restore_into_nonempty_database_requires_replace(backup):
    before = list_job_rows()
    Job.objects.update(name="changed")
    with pytest.raises(CommandError, match="--replace"):
        backup_format.restore_backup(io.BytesIO(backup), replace=False)
    backup_format.restore_backup(io.BytesIO(backup), replace=True)
    assert list_job_rows() == before
    assert not MirroredObject.objects.exists()


def rewrite_lines(backup, change):
    return gzip.compress(b"".join(change(gzip.decompress(backup).splitlines(keepends=True))))


def test_restore_accepts_what_editors_add(backup):
    def edit_lines(lines):
        edited = (re.sub(rb'("\w+": -?\d{17,}),', rb"\1.0,", line).replace(b"\n", b"\r\n") for line in lines)
        return [codecs.BOM_UTF8, b"\n", *(line + b" \r\n" for line in edited)]

    before = list_job_rows()
    backup_format.restore_backup(io.BytesIO(rewrite_lines(backup, edit_lines)), replace=True)
    assert list_job_rows() == before


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        (b"# comment", "line 3: JSON is malformed"),
        (b'{"model": "verdicts.progress", "pk": 1, "fields": {"bad": 1}}', 'line 3: the field "bad" is unknown'),
        (b'{"model": "verdicts.progress", "pk": 1, "fields": {}}', 'line 3: the field "\\w+" is missing'),
    ],
)
def test_invalid_row_is_rejected_with_its_line(line, expected_message):
    backup = rewrite_lines(create_backup(), lambda lines: [lines[0], b"\n", line])
    with pytest.raises(CommandError, match=expected_message):
        backup_format.restore_backup(io.BytesIO(backup), replace=True)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda backup: b"",
        lambda backup: b"plain text",
        lambda backup: backup[:-10],
        lambda backup: backup[:200] + bytes(50) + backup[250:],
        lambda backup: rewrite_lines(backup, lambda lines: lines[1:]),
        lambda backup: rewrite_lines(backup, lambda lines: [*lines, b"[]\n"]),
        lambda backup: rewrite_lines(backup, lambda lines: [*lines, lines[-1]]),
        lambda backup: rewrite_lines(backup, lambda lines: [line for line in lines if b'"verdicts.job"' not in line]),
    ],
    ids=["empty", "not gzip", "truncated", "overwritten", "no header", "not a row", "a row twice", "rows missing"],
)
def test_corrupt_backup_changes_nothing(backup, corrupt):
    before = list_job_rows()
    with pytest.raises(CommandError, match="not a whole kueueui backup"):
        backup_format.restore_backup(io.BytesIO(corrupt(backup)), replace=True)
    assert list_job_rows() == before


@pytest.mark.parametrize("convert", [gzip.decompress, lambda backup: backup.decode("cp437").encode("utf-16")])
def test_decompressed_or_reencoded_backup_is_rejected_with_its_cause(convert):
    backup = gzip.compress(b'{"kueueui": "0.1.0", "migrations": []}')
    with pytest.raises(CommandError, match="it is not gzipped"):
        backup_format.restore_backup(io.BytesIO(convert(backup)), replace=False)


def test_backup_with_unknown_migration_names_its_release():
    header = json.dumps({"kueueui": "7.0", "migrations": [["verdicts", "0042_later"]]})
    with pytest.raises(CommandError, match=r"kueueui 7\.0 made this"):
        backup_format.restore_backup(io.BytesIO(gzip.compress(header.encode())), replace=False)


def test_restore_marks_pending_action_as_failed():
    run = Run.objects.create(id="00000000-0000-0000-0000-000000000001", at=1)
    AuditEntry.objects.create(run=run, at=1, action="deactivate", due_at=1)
    backup_format.restore_backup(io.BytesIO(create_backup()), replace=True)
    assert list(AuditEntry.objects.values_list("result", "due_at")) == [("failed", None)]


def test_memory_does_not_grow_with_the_database(backup, monkeypatch):
    monkeypatch.setattr(backup_format, "_BATCH_SIZE", 10)
    job, message = Job.objects.first(), "x" * 100_000
    TimelineEntry.objects.bulk_create(
        TimelineEntry(job=job, source=str(index), at=1, message=message) for index in range(400)
    )
    tracemalloc.start()
    try:
        backup_format.restore_backup(io.BytesIO(create_backup()), replace=True)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert TimelineEntry.objects.filter(message=message).count() == 400
    assert peak < 400 * len(message) / 3


def test_released_backup_restores_without_its_sessions():
    released_backup = (ROOT / "tests/deploy/formats/1/backup.gz").read_bytes()
    fields = {"session_data": "", "expire_date": "2999-01-01T00:00:00Z"}
    row = json.dumps({"model": "sessions.session", "pk": "k" * 32, "fields": fields}).encode() + b"\n"
    backup = rewrite_lines(released_backup, lambda lines: [lines[0], row, *lines[1:]])
    backup_format.restore_backup(io.BytesIO(backup), replace=True)
    assert (Job.objects.exists(), Session.objects.exists()) == (True, False)

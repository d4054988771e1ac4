"""The dashboard behind PgBouncer in transaction mode, where consecutive transactions use different connections."""

import gzip
import subprocess
import sys

import psycopg
import pytest

from tests.deploy.history_scenario import create_job_history, read_job_history
from tests.deploy.test_upgrade import Database
from tests.harness import run_kueueui
from tests.harness.environment import SECRET_KEY
from tests.harness.stores import PgBouncer

MIGRATE_SCRIPT = "from kueueui.drivers import bootstrap; bootstrap.set_up_for_cluster(); bootstrap.migrate_database()"


@pytest.fixture(scope="module")
def pgbouncer(postgresql):
    with PgBouncer(postgresql) as server:
        yield server


def test_concurrent_upgrades_succeed_and_leave_no_lock(postgresql, pgbouncer, tmp_path):
    direct_url = postgresql.create_database()
    Database(tmp_path, direct_url).load_dump("postgresql.sql.gz")
    database = Database(tmp_path, pgbouncer.open_pool(direct_url))
    processes = [subprocess.Popen([sys.executable, "-c", MIGRATE_SCRIPT], env=database.environment) for _ in range(3)]
    try:
        assert [process.wait(90) for process in processes] == [0, 0, 0]
    finally:
        for process in processes:
            process.kill()
    assert database.read_rows("verdicts_progress")[0]["format_version"] > 1
    with psycopg.connect(direct_url) as connection:
        assert connection.execute("SELECT * FROM pg_locks WHERE locktype = 'advisory'").fetchall() == []


def test_serve_backup_and_restore(cluster, postgresql, pgbouncer, serve, tmp_path):
    first_url, second_url = (pgbouncer.open_pool(postgresql.create_database()) for _ in range(2))
    settings = {"KUBECONFIG": cluster.write_kubeconfig(), "KUEUEUI_EVENTS": "false", "KUEUEUI_SECRET_KEY": SECRET_KEY}
    dashboard, namespace = serve(env=settings | {"DATABASE_URL": first_url}), cluster.create_namespace()
    create_job_history(cluster, dashboard, namespace)
    assert all(read_job_history(dashboard, namespace))
    for path in ("/", "/jobs/", "/classes/", "/api/v1/export"):
        assert dashboard.get(path).status_code == 200
    assert "cursor" not in dashboard.log
    commands = [("backup", "first", first_url), ("restore", "first", second_url), ("backup", "second", second_url)]
    for command, file_name, url in commands:
        result = run_kueueui(command, file_name, home=tmp_path, env=settings | {"DATABASE_URL": url})
        assert result.returncode == 0, result.stderr
    first, second = (gzip.decompress((tmp_path / name).read_bytes()).splitlines() for name in ("first", "second"))
    assert sorted(first) == sorted(second)


def test_queries_return_every_row_when_each_fetch_could_reach_another_connection(postgresql, pgbouncer, tmp_path):
    script = f"""{MIGRATE_SCRIPT}
from kueueui.streaming import stream_rows
from kueueui.verdicts.models import SharedDocument
documents = SharedDocument.objects.all()
documents.bulk_create(SharedDocument(key=index, revision=0, body=b"") for index in range(5000))
print(len(list(documents.iterator())), len(list(stream_rows(documents))))
"""
    environment = Database(tmp_path, pgbouncer.open_pool(postgresql.create_database())).environment
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "5000 5000\n"

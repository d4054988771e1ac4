"""The commands name a corrupt SQLite file, and `restore --replace` replaces it."""

import pytest

from tests.harness import ROOT, run_kueueui

BACKUP = ROOT / "tests/deploy/formats/1/backup.gz"


@pytest.fixture(scope="module")
def intact_database(tmp_path_factory):
    home = tmp_path_factory.mktemp("intact")
    assert run_kueueui("restore", BACKUP, home=home, env={"KUEUEUI_SQLITE_FILE": home / "database"}).returncode == 0
    return (home / "database").read_bytes()


@pytest.fixture
def run_command(tmp_path):
    return lambda *arguments: run_kueueui(*arguments, home=tmp_path, env={"KUEUEUI_SQLITE_FILE": tmp_path / "database"})


def test_serve_names_the_corrupt_file_and_the_remedy(cluster, tmp_path, run_command):
    (tmp_path / "database").write_text("not a database" * 100)
    result = run_command("serve", "--port", 0, "--kubeconfig", cluster.write_kubeconfig())
    assert (result.returncode, f"{tmp_path}/database is corrupt" in result.stderr) == (2, True)
    assert "restore --replace" in result.stderr


def test_failed_restore_keeps_the_corrupt_file(intact_database, tmp_path, run_command):
    (tmp_path / "database").write_bytes(intact_database[:20_000])
    (tmp_path / "truncated").write_bytes(BACKUP.read_bytes()[:-10])
    assert "is corrupt" in run_command("restore", BACKUP).stderr
    assert "Nothing was changed" in run_command("restore", "--replace", "truncated").stderr
    assert (tmp_path / "database").read_bytes() == intact_database[:20_000]


@pytest.mark.parametrize("is_header_intact", [False, True])
def test_restore_replaces_a_corrupt_file(intact_database, tmp_path, run_command, is_header_intact):
    offset = len(intact_database) // 2 if is_header_intact else 0
    content = intact_database[:offset] + b"\xff" * 50_000 + intact_database[offset + 50_000 :]
    (tmp_path / "database").write_bytes(content)
    restored = run_command("restore", "--replace", BACKUP)
    assert restored.returncode == 0, restored.stderr
    assert (tmp_path / "database.corrupt").read_bytes() == content
    assert (tmp_path / "database").stat().st_mode & 0o777 == 0o600
    assert run_command("backup", "copy").stderr.replace("Saved", "Restored") in restored.stderr

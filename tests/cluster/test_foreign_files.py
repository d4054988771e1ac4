"""Directories with unrelated files, archives, and other input that is not a dump of Kueue's objects."""

import bz2
import gzip
import json
import lzma
import shutil
from compression import zstd

import pytest

from kueueui.cluster.files import InputError, read_manifest_files, read_snapshot
from tests.harness import ROOT

JOB = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train", "namespace": "vision", "uid": "1"}}
JOB_LIST = json.dumps({"apiVersion": "batch/v1", "kind": "JobList", "items": [JOB]})
FOREIGN_FILES = {
    "etcd_info/member_list.json": '{"header": {"cluster_id": 1}, "members": []}',
    "etcd_info/endpoint_health.json": '[{"endpoint": "a", "health": true}]',
    "monitoring/alerts.json": '{"at": "noon", "items": [1, 2], "kind": 7}',
    "monitoring/failed.json": "error: unable to upgrade connection\n",
    "monitoring/truncated.json": '{"status": "success", "data": {',
    "monitoring/null.json": "null",
    "audit.jsonl": '{"verb": "get", "involved": {"apiVersion": "v1", "kind": "Pod"}}\n',
    "config.yaml": "log: debug\n---\n- 1\n",
    "template.yaml": "{{ .Values }}: {{ x }}\n",
    "binary.json": "\0\1\2\3\4",
}


@pytest.fixture
def directory(tmp_path):
    for name, text in (FOREIGN_FILES | {"namespaces/vision/batch/jobs.yaml": JOB_LIST}).items():
        (tmp_path / "gather" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "gather" / name).write_text(text)
    return tmp_path / "gather"


def test_foreign_files_in_a_directory_are_skipped(directory):
    assert [record.name for record in read_snapshot([directory]).records] == ["train"]


def test_foreign_file_is_an_error_by_name_or_among_manifests(directory):
    with pytest.raises(InputError, match=r"member_list\.json, line 1: expected a Kubernetes object"):
        read_snapshot([directory, directory / "etcd_info/member_list.json"])
    with pytest.raises(InputError, match="expected a Kubernetes object"):
        read_manifest_files([directory / "etcd_info"], "default")


@pytest.mark.parametrize(
    "content",
    [
        JOB_LIST[:-9].encode(),
        JOB_LIST.encode("utf-16")[:-9],
        b"kind: Job\nmetadata: {name: a}\n",
        b"note: x\n---\napiVersion: batch/v1\nkind: Job\n",
        json.dumps({"kind": "List", "items": [1, JOB]}).encode(),
        json.dumps({"at": "noon", "type": "ADDED", "object": JOB}).encode(),
    ],
)
def test_broken_file_of_mirrored_objects_in_a_directory_is_an_error(directory, content):
    (directory / "broken.json").write_bytes(content)
    with pytest.raises(InputError, match=r"broken\.json"):
        read_snapshot([directory])


@pytest.mark.parametrize(("archive_format", "cause"), [("tar", "tar"), ("gztar", "tar"), ("zip", "ZIP")])
def test_archive_error_names_the_format(directory, archive_format, cause):
    (directory / "large.log").write_bytes(bytes(5 * 2**20))  # above the limit for a manifest
    archive = shutil.make_archive(directory.with_name("archive"), archive_format, directory)
    with pytest.raises(InputError, match=f"a {cause} archive; extract it"):
        read_snapshot([archive])
    with pytest.raises(InputError, match=f"a {cause} archive; extract it"):
        read_manifest_files([archive], "default")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (bz2.compress(b"{}"), "bzip2"),
        (lzma.compress(b"{}"), "xz"),
        (zstd.compress(b"{}"), "Zstandard"),
        (gzip.compress(b"SQLite format 3\0", mtime=0), "SQLite database"),
        ((ROOT / "tests/deploy/formats/1/backup.gz").read_bytes(), "kueueui restore"),
    ],
    ids=["bzip2", "xz", "zstd", "sqlite", "backup"],
)
def test_other_format_error_names_the_format(tmp_path, content, cause):
    (tmp_path / "input").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_snapshot([tmp_path / "input"])


@pytest.mark.parametrize("output_format", ["json", "yaml"])
def test_cluster_info_dump_error_names_the_command(cluster, tmp_path, output_format):
    namespace = cluster.create_namespace()
    spec = {"containers": [{"name": "main", "image": "busybox"}]}
    cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a", "namespace": namespace}, "spec": spec})
    for name, namespaces in {"with-logs": namespace, "without-logs": cluster.create_namespace()}.items():
        command = "cluster-info", "dump", "--namespaces", namespaces, "-o", output_format
        (tmp_path / name).write_text(cluster.run_kubectl(*command, check=True).stdout)
    cluster.run_kubectl(*command, "--output-directory", tmp_path / "directory", check=True)
    for name in ("with-logs", "without-logs", "directory"):
        with pytest.raises(InputError, match="`kubectl cluster-info dump`"):
            read_snapshot([tmp_path / name])

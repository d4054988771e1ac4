"""No output of a command passes control characters through from its input."""

import json
import logging
import re

import pytest
from django.conf import settings
from django.utils.module_loading import import_string

from tests.harness import get_recording_path

ESCAPES = "\x1b]0;title\x07\x9b2J\r\u202e"
RAW_CONTROL = re.compile("[\x1b\x07\x9b\r\u202e]")
DUMP = get_recording_path("configured", "cluster.json.gz")
POD_SPEC = {"containers": [{"name": "main", "image": "busybox"}]}


def build_job(name="train", queue="main", **spec):
    metadata = {"name": name, "namespace": "default", "labels": {"kueue.x-k8s.io/queue-name": queue}}
    spec |= {"suspend": True, "template": {"spec": POD_SPEC}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


@pytest.mark.parametrize(
    "manifest",
    [
        build_job(f"a{ESCAPES}", parallelism="many"),
        {"apiVersion": f"v1{ESCAPES}", "kind": "Job"},
        {"apiVersion": "v1", "kind": f"Secret{ESCAPES}"},
    ],
)
def test_manifest_error_shows_escaped_controls(run_cli, tmp_path, manifest):
    (tmp_path / "job.json").write_text(json.dumps(manifest))
    result = run_cli("check", "-f", tmp_path / "job.json", "--from", DUMP)
    assert (result.status, RAW_CONTROL.search(result.err)) == (2, None)
    assert r"\x1b]0;title\x07\x9b2J\r\u202e" in result.err


def test_file_name_and_argument_errors_show_escaped_controls(run_cli, tmp_path, capsys):
    (tmp_path / f"{ESCAPES}.yaml").write_text("kind: [")
    assert r"\x1b]0;title" in run_cli("check", "-f", tmp_path, "--from", DUMP).err
    with pytest.raises(SystemExit):
        run_cli("check", "-f", tmp_path, ESCAPES)
    assert r"unrecognized arguments: \x1b]0;title" in capsys.readouterr().err


@pytest.mark.parametrize("output_format", ["text", "wide", "json", "yaml"])
def test_verdict_output_has_no_terminal_controls(run_cli, tmp_path, output_format):
    queue = ESCAPES.removesuffix("\u202e")
    (tmp_path / "job.json").write_text(json.dumps(build_job(queue=queue)))
    result = run_cli("explain", "train", "--from", DUMP, "--from", tmp_path / "job.json", "-o", output_format)
    assert ("title" in result.out, RAW_CONTROL.search(result.out)) == (True, None)
    if output_format == "json":
        assert queue in [job["local_queue"] for job in result.jobs]


def test_log_lines_show_escaped_controls():
    formatter = import_string(settings.LOGGING["formatters"]["plain"]["class"])()
    assert formatter.format(logging.makeLogRecord({"msg": "job \x1b[2J"})) == r"job \x1b[2J"

"""Offline validation of manifests, and its agreement with a real API server."""

import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from kueueui.cluster.files import InputError, read_manifests
from kueueui.cluster.schema.yaml import parse_yaml_documents
from kueueui.cluster.validation.fields import format_path
from tests.cluster.invalid_manifests import (
    BUILT_IN_CASES,
    CRON_JOB,
    CUSTOM_RESOURCE_CASES,
    FLAVOR,
    JOB,
    JOB_SET,
    QUEUE,
    InvalidCase,
)
from tests.cluster.test_pod_sets import MANIFESTS

CASES = BUILT_IN_CASES | CUSTOM_RESOURCE_CASES
MISSPELLED_JOB = BUILT_IN_CASES["misspelled field"].build_manifest()
COMPANION = FLAVOR | {"metadata": {"name": "companion"}}


def list_errors(text):
    manifests = read_manifests(text.encode(), "input")
    return [
        *manifests.rejected,
        *(error for item in manifests.records for error in getattr(item, "creation_errors", ())),
    ]


def list_messages(manifest):
    return [error.message for error in list_errors(json.dumps([manifest, COMPANION]))]


@pytest.mark.parametrize("case_name", CASES)
def test_invalid_manifest_has_expected_error_and_its_original_has_none(case_name):
    case = CASES[case_name]
    assert list_messages(case.original) == []
    messages = list_messages(case.build_manifest())
    assert messages
    assert all(case.expected_message in message for message in messages), messages


def test_api_server_rejects_each_invalid_built_in_manifest(cluster):
    namespace = cluster.create_namespace()
    for case in BUILT_IN_CASES.values():
        case.assert_rejected_by(cluster, namespace)


def wrap_in_list(*items):
    return {"apiVersion": "v1", "kind": "List", "items": list(items)}


@pytest.mark.parametrize(
    "text",
    [
        "# comment\n---\n" + yaml.safe_dump_all([COMPANION, MISSPELLED_JOB]),
        yaml.safe_dump(wrap_in_list(COMPANION, MISSPELLED_JOB)),
        yaml.safe_dump([COMPANION, MISSPELLED_JOB]).replace("\n", "\r\n"),
        json.dumps(wrap_in_list(COMPANION, MISSPELLED_JOB), indent=2),
        json.dumps(COMPANION, indent="\t") + "\n" + json.dumps(MISSPELLED_JOB, indent="\t"),
    ],
    ids=["documents", "YAML list", "CRLF array", "JSON list", "JSON stream"],
)
def test_error_has_line_of_its_field(text):
    (error,) = list_errors(text)
    assert text.split("\n")[error.line - 1].strip().replace('"', "") == "resource: {}"


def test_missing_field_has_line_of_its_parent():
    text = yaml.safe_dump(BUILT_IN_CASES["no image"].build_manifest())
    assert text.split("\n")[list_errors(text)[0].line - 1].strip() == "- name: main"


def test_unquoted_scalars_have_kubectl_types():
    text = "[1.10, 1e3, 0644, 0x10, 1_000, yes, n, Off, '1', !!str 2, 1:30, 500m, 1.2.3, 2027-01-02, &a 7, *a, {on: 1}]"
    expected = [1.1, 1000, 420, 16, 1000, True, False, False, "1", "2", "1:30", "500m", "1.2.3", "2027-01-02", 7, 7]
    assert list(parse_yaml_documents(text.encode(), typed_scalars=True)) == [(1, [*expected, {"on": 1}])]


def test_operator_kind_may_have_field_of_newer_release():
    assert list_messages(InvalidCase(JOB_SET, "spec.gangPolicy", {}, "").build_manifest()) == []


def test_removed_api_version_is_rejected():
    assert list_messages(CRON_JOB | {"apiVersion": "batch/v1beta1"}) == ["apiVersion must be batch/v1"]


def test_invalid_pod_template_of_operator_kind_is_pod_creation_error():
    path = "spec.replicatedJobs[0].template.spec.template.spec.containers[0].resources.requests[nvidia.com/gpu]"
    (error,) = list_errors(json.dumps(InvalidCase(JOB_SET, path, 1, "").build_manifest()))
    assert (error.source, error.message.split()[0]) == ("pod-creation", path)


def test_message_does_not_quote_value():
    path = "spec.template.spec.containers[0].env"
    (message,) = list_messages(InvalidCase(JOB, path, [{"name": "PIN", "value": 31337}], "").build_manifest())
    assert "31337" not in message


def test_allowlisted_objects_carry_their_validation_result():
    valid_job = CRON_JOB | {"metadata": {"name": "valid"}}
    original = read_manifests(yaml.safe_dump_all([MISSPELLED_JOB, valid_job, QUEUE]).encode(), "job.yaml")
    assert b"@daily" not in original.objects[1]
    assert read_manifests(b"\n".join(original.objects), "request").records == original.records


def iter_paths(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from iter_paths(child, (*path, key))


@settings(max_examples=400)
@given(st.data())
def test_any_field_of_wrong_type_gives_result_or_input_error(data):
    manifest = data.draw(st.sampled_from([*MANIFESTS, *(case.build_manifest() for case in CASES.values())]))
    path = data.draw(st.sampled_from([path for path in iter_paths(manifest) if "2" not in path]))
    value = data.draw(st.sampled_from([None, "", "a", 1, -1, 0.5, 10**30, True, [], [None], [1], [{}], {}, {"a": {}}]))
    with suppress(InputError):
        assert read_manifests(
            json.dumps(InvalidCase(manifest, format_path(path), value, "").build_manifest()).encode(), "input"
        ).records

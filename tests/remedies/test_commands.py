"""A tenant's text never becomes an option, a category or a second target of a kubectl command."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kueueui.diagnosis.render import kubectl
from tests.builders import build_object, build_pod_set, build_workload, diagnose_objects, get_cause_codes

INVALID_NAMES = ["--all", "-A", "-lapp", "a,b", "job/victim", "a=b", "a-", "a b", "a\nb", "A", "", "x" * 254]
BUILDERS = {
    "describe": lambda resource, name, namespace: kubectl.build_kubectl_command(
        "describe", resource, name, namespace=namespace
    ),
    "label": lambda resource, name, namespace: kubectl.build_label_command(resource, [name], {"a": "b"}, namespace),
    "patch": lambda resource, name, namespace: kubectl.build_patch_command(resource, name, {}, namespace),
    "touch": kubectl.build_touch_command,
    "create": lambda resource, name, namespace: kubectl.build_create_command("v1", resource, name, namespace),
}


@pytest.mark.parametrize("build_command", BUILDERS.values(), ids=BUILDERS)
def test_builder_returns_none_for_invalid_target(build_command):
    assert build_command("job", "train.v2", "team")
    assert [name for name in INVALID_NAMES if build_command("job", name, "team")] == []
    assert [
        name for name in ("all", "pod,job", "--all", "job/victim", "") if build_command(name, "train", "team")
    ] == []
    assert [name for name in ("--all-namespaces", "a.b", "a b") if build_command("job", "train", name)] == []


@given(key=st.text("ab-=,/ .", max_size=5), value=st.none() | st.text("ab-=,/ .", max_size=5))
def test_label_is_one_argument_that_is_not_an_option(key, value):
    if command := kubectl.build_label_command("job", ["train"], {key: value}):
        _, _, _, _, assignment, _ = shlex.split(command)
        assert not assignment.startswith("-")
        assert assignment.split("=") == ([f"{key}-"] if value is None else [key, value])


def test_chain_is_omitted_if_any_step_is_invalid():
    assert kubectl.join_commands(["first", "second"]) == "first &&\nsecond"
    assert kubectl.join_commands(["first", None]) is None


@pytest.mark.parametrize(
    ("api_version", "kind", "name", "expected"),
    [
        ("batch/v1", "Job", "train", "kubectl -n team label job train kueue.x-k8s.io/queue-name=batch --overwrite"),
        ("batch/v1", "Job", "--all", None),
        ("batch/v1", "Job", "train victim", None),
        ("v1", "all", "train", None),
        ("v1", "Pod,Job", "train", None),
        ("v1", "Node", "train", None),
        ("v1", "Namespace", "train", None),
        ("example.com/v1", "Job", "train", None),
    ],
)
def test_owner_reference_gets_a_command_only_if_it_names_a_job(api_version, kind, name, expected):
    owner = build_object(kind, name, "team", version=api_version)
    verdict = diagnose_objects(build_workload("w", build_pod_set(), queue="btach", owner=owner), name=name)
    assert get_cause_codes(verdict) == ["local-queue-missing"]
    remedy = verdict.causes[0].remedies[0]
    assert (remedy.text, remedy.command) == ('Move it to the queue "batch".', expected)
    assert bool(remedy.action) == bool(expected)

import csv

import pytest

from kueueui.cluster.attribution import get_attribution_keys
from kueueui.mirror.schema_version import get_schema_version
from kueueui.verdicts.queries.filters import select_jobs
from kueueui.verdicts.scope import ALL_NAMESPACES
from tests.accounts.clients import create_operator_client, create_scoped_client
from tests.builders import (
    NOW,
    build_admitted_workload,
    build_engine,
    build_job,
    build_object,
    build_pod_set,
    build_workload,
)
from tests.web.helpers import OTHER_TENANT_OBJECTS, TEAM_TENANTS, get_page_text, store_objects


def get_attribution(*objects):
    [verdict] = build_engine(*objects).iter_verdicts()
    return verdict.owner, verdict.sweep


@pytest.mark.parametrize(
    ("options", "expected_owner"),
    [
        ({}, None),
        ({"labels": {"owner": "vision", "user": "Alice"}}, "alice"),
        (
            {"labels": {"skypilot-user": "aexampleorg"}, "annotations": {"skypilot-user": "a@example.org"}},
            "a@example.org",
        ),
        ({"labels": {"workflows.argoproj.io/creator-email": "a.at.example.org"}}, "a@example.org"),
        ({"annotations": {"notebooks.kubeflow.org/creator": "a@example.org"}}, "a@example.org"),
        ({"pod_set": build_pod_set(metadata={"labels": {"user": "bob"}})}, "bob"),
        ({"pod_set": build_pod_set(metadata={"labels": {"user": "bob"}}), "labels": {"owner": "eve"}}, "eve"),
        ({"annotations": {"kueueui/owner": "a\nb", "user": "a,b", "owner": "x" * 101}}, None),
        ({"annotations": {"user": "\0"}, "labels": {"user": "bob"}}, "bob"),
    ],
)
def test_owner_is_read_from_the_first_valid_key(options, expected_owner):
    assert get_attribution(build_job(**options)) == (expected_owner, None)


@pytest.mark.parametrize(
    ("name", "options", "expected_sweep"),
    [
        ("train-17", {}, "train"),
        ("train-x7k2p", {}, "train"),
        ("train-final", {}, None),
        ("train-17", {"labels": {"sweep": "LR"}}, "LR"),
        ("train-17", {"owner": build_object("CronJob", "nightly-2", "team")}, "nightly-2"),
        ("a", {"owner": build_object("Trial", "tune-lr-abcdefgh", "team", version="kubeflow.org/v1")}, "tune-lr"),
    ],
)
def test_sweep_is_the_label_or_the_parent_or_the_name_stem(name, options, expected_sweep):
    assert get_attribution(build_job(name, **options)) == (None, expected_sweep)


def test_generate_name_is_the_stem_even_if_the_suffix_resembles_a_word():
    job = build_job("tune-abcde")
    job["metadata"]["generateName"] = "tune-"
    assert get_attribution(job) == (None, "tune")


def test_workload_of_an_unread_job_uses_its_pod_template_and_the_name_of_the_job():
    pod_set = build_pod_set(metadata={"annotations": {"user": "bob"}})
    assert get_attribution(build_workload("job-tune-3-1a2b3", pod_set, owner=build_job("tune-3"))) == ("bob", "tune")


def test_configured_keys_replace_the_defaults_and_force_a_relist(monkeypatch, settings, request):
    default_version = get_schema_version()
    settings.KUEUEUI_OWNER_KEYS = "example.org/by, author"
    monkeypatch.setenv("KUEUEUI_OWNER_KEYS", settings.KUEUEUI_OWNER_KEYS)
    get_attribution_keys.cache_clear()
    request.addfinalizer(get_attribution_keys.cache_clear)
    assert get_attribution(build_job(labels={"user": "bob"}, annotations={"author": "eve"})) == ("eve", None)
    assert get_schema_version() != default_version


def test_owner_is_filtered_exported_and_shown_only_with_a_visible_job(db, time_machine):
    time_machine.move_to(NOW)
    store_objects(
        *OTHER_TENANT_OBJECTS,
        build_admitted_workload("holder", cpu=2, meta={"labels": {"user": "holly"}}),
        build_admitted_workload("hidden", cpu=2, meta={"labels": {"user": "mallory"}, "namespace": "secret-team"}),
        build_workload("first", build_pod_set(cpu=4), labels={"user": "oscar"}, namespace="secret-team", age=9000),
        build_workload("second", build_pod_set(cpu=4), labels={"user": "sam"}, age=8000),
        build_workload("mine", build_pod_set(cpu=4)),
    )
    assert [row.name for row in select_jobs(ALL_NAMESPACES, {"owner": ["SAM,none"]}).order_by("name")] == [
        "mine",
        "second",
    ]
    submitter = create_scoped_client(TEAM_TENANTS)
    for path in ("/jobs/", "/jobs/team/workload/mine/", "/queues/pool/"):
        text = get_page_text(submitter.get(path))
        assert "holly" in text and "sam" in text and "mallory" not in text and "oscar" not in text
        text = get_page_text(create_operator_client().get(path))
        assert "mallory" in text and "oscar" in text
    [row] = csv.DictReader(submitter.get("/api/v1/export?owner=holly").getvalue().decode().splitlines())
    assert (row["name"], row["owner"], row["sweep"]) == ("holder", "holly", "")

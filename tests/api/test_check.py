import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import yaml

from kueueui.verdicts import simulation_limits
from kueueui.verdicts.check import MAX_MANIFEST_BYTES
from kueueui.verdicts.models import Job
from kueueui.verdicts.scope import ALL_NAMESPACES, Scope
from tests.api.tenants import build_tenant_snapshot, create_tenant_client
from tests.builders import (
    KUEUE_PREFIX,
    build_admitted_workload,
    build_cluster_queue,
    build_job,
    build_local_queue,
    build_object,
    build_pod_set,
    build_resource_group,
    build_workload,
)
from tests.harness import wait_until
from tests.stored import store_snapshot

SECRET = "canary-do-not-store"


def dump_manifest(*objects):
    for kube_object in objects:
        del kube_object["metadata"]["uid"], kube_object["metadata"]["creationTimestamp"]
    return yaml.safe_dump_all(objects)


def build_three_job_manifest():
    job_with_secret = build_job("small")
    job_with_secret["spec"]["template"]["spec"]["containers"][0]["env"] = [{"name": "KEY", "value": SECRET}]
    return dump_manifest(
        job_with_secret, build_job("medium", build_pod_set(cpu=6)), build_job("huge", build_pod_set(cpu=99))
    )


def post_check(client, body, query="", content_type="application/yaml"):
    return client.post(f"/api/v1/check{query}", body, content_type=content_type)


# The second content type is curl's default.
@pytest.mark.parametrize("content_type", ["application/yaml", "application/x-www-form-urlencoded"])
def test_check_returns_outlook_per_job_and_stores_nothing(writer, content_type):
    row_count = Job.objects.count()
    response = post_check(
        create_tenant_client("team"), build_three_job_manifest().encode("utf-16"), content_type=content_type
    )
    assert [job["outlook"] for job in response.json()["jobs"]] == ["starts", "waits", "never"]
    assert Job.objects.count() == row_count
    assert SECRET not in response.text and "rival" not in response.text


def test_namespace_parameter_is_default_for_objects_without_namespace(operator):
    body = json.dumps(build_job(namespace=None))
    (verdict,) = post_check(operator, body, "?namespace=team", "application/json").json()["jobs"]
    assert (verdict["namespace"], verdict["outlook"]) == ("team", "starts")


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        ("kind: Job\nspec: [", 400, "bad_manifest"),
        ("", 400, "bad_manifest"),
        (dump_manifest(build_job(namespace="te\0am")), 400, "bad_manifest"),
        (dump_manifest(build_job("tr\0ain")), 400, "bad_manifest"),
        (dump_manifest(build_job(namespace="rival")), 403, "forbidden"),
        ("#" * (MAX_MANIFEST_BYTES + 1), 413, "too_large"),
    ],
    ids=["broken", "empty", "nul-namespace", "nul-name", "hidden", "large"],
)
def test_invalid_forbidden_or_oversized_manifest_is_rejected(writer, body, status, code):
    response = post_check(create_tenant_client("team"), body)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)


def test_manifest_at_size_limit_is_accepted(operator):
    assert post_check(operator, dump_manifest(build_job()).ljust(MAX_MANIFEST_BYTES, "#")).status_code == 200


@pytest.mark.parametrize("headers", [{}, {"HX-Request": "true"}])
def test_check_page_shows_outlooks_without_echoing_manifest(writer, headers):
    page = create_tenant_client("team").post("/check/", {"manifest": build_three_job_manifest()}, headers=headers).text
    assert all(phrase in page for phrase in ("Would start now", "Would wait", "Would never start", "Too big"))
    assert SECRET not in page and "rival" not in page
    assert ("<html" in page) != bool(headers)


def test_check_page_lists_jobs_unblocked_by_new_priority_class(operator):
    page = operator.post(
        "/check/", {"manifest": dump_manifest(build_object("WorkloadPriorityClass", "urgnet", value=1))}
    ).text
    assert "1 existing job would change" in page and "/jobs/team/job/typo/" in page


def test_check_page_shows_line_number_of_syntax_error(operator):
    assert "Line 2:" in operator.post("/check/", {"manifest": "kind: Job\nname: a: b\n"}).text


def test_check_page_escapes_html_in_manifest(operator):
    page = operator.post(
        "/check/",
        {"manifest": dump_manifest(build_job(labels={KUEUE_PREFIX + "priority-class": "<i>x"})), "namespace": '"><i>'},
    )
    assert page.status_code == 200 and "<i>" not in page.text


@pytest.mark.parametrize(
    "build_manifest",
    [
        lambda name: build_local_queue("probe", name),
        lambda name: build_cluster_queue(name),
        lambda name: build_cluster_queue("pool", cohortName=name),
        lambda name: build_object("Cohort", "research", spec={"parentName": name}),
    ],
)
def test_tenant_cannot_route_a_check_to_a_hidden_queue_or_cohort(db, build_manifest):
    store_snapshot(build_tenant_snapshot(build_cluster_queue("private", cohortName="private")))
    client, errors = create_tenant_client("team"), set()
    for name in ("private", "privat", "absent"):
        response = post_check(client, dump_manifest(build_manifest(name), build_job(queue="probe")))
        errors.add((response.status_code, response.json()["error"]["message"].replace(f'"{name}"', "NAME")))
    ((status, _),) = errors
    assert status == 403


def test_tenant_what_if_counts_hidden_jobs_without_naming_them_or_their_queues(writer):
    queue = build_cluster_queue(
        "pool", build_resource_group(standard={"cpu": 1}), cohortName="research", stopPolicy="HoldAndDrain"
    )
    response = post_check(create_tenant_client("team"), dump_manifest(queue))
    result = response.json()
    assert [job["name"] for job in result["would_stop"]] == ["mine"]
    assert result["failures"][0] == "2 running jobs would stop."
    assert [change["cluster_queue"] for change in result["quota_changes"]] == ["pool"]
    assert "rival" not in response.text and "lender" not in response.text


def test_check_page_lists_jobs_that_a_drain_would_stop(operator):
    queue = build_cluster_queue("pool", cohortName="research", stopPolicy="HoldAndDrain")
    page = operator.post("/check/", {"manifest": dump_manifest(queue)}).text
    assert all(text in page for text in ("The check fails:", "2 jobs would stop", "workload/rival-holder"))


def build_job_set(name, pod_set_count):
    template = {"spec": {"template": build_pod_set()["template"]}}
    replicated_jobs = [{"name": f"part-{index}", "template": template} for index in range(pod_set_count)]
    return build_object("JobSet", name, "team", spec={"replicatedJobs": replicated_jobs})


@pytest.mark.parametrize(
    ("objects", "expected_message"),
    [
        ([build_job_set("wide", 3000)], "has 3,000 pod sets"),
        ([build_job_set(f"set-{index}", 100) for index in range(51)], "has 5,100 containers"),
        ([build_job(), build_job()], "is given 2 times"),
    ],
    ids=["pod-sets", "containers", "duplicate"],
)
def test_oversized_or_duplicate_input_is_rejected(operator, objects, expected_message):
    response = post_check(operator, json.dumps(objects))
    assert response.status_code == 400 and expected_message in response.json()["error"]["message"]


@contextmanager
def occupy_simulation_slots(scopes):
    """Start one blocked simulation for each of `scopes`."""
    released = threading.Event()

    def block_in_slot(scope):
        with simulation_limits.acquire_simulation_slot(scope):
            released.wait()

    with ThreadPoolExecutor(len(scopes)) as executor:
        try:
            futures = [executor.submit(block_in_slot, scope) for scope in scopes]
            wait_until(lambda: len(simulation_limits._active_scopes) == len(scopes))
            yield
        finally:
            released.set()
    assert [future.exception() for future in futures] == [None] * len(scopes)


@pytest.mark.parametrize(
    "scopes",
    [
        [ALL_NAMESPACES] * simulation_limits.MAX_REQUESTS_PER_SCOPE,
        [Scope({str(index): ""}) for index in range(simulation_limits.MAX_REQUESTS)],
    ],
    ids=["per-scope", "per-process"],
)
def test_simulations_beyond_the_limit_are_refused_without_waiting(operator, scopes):
    body = dump_manifest(build_job())
    with occupy_simulation_slots(scopes):
        started_at = time.monotonic()
        response = post_check(operator, body)
        assert (response.status_code, response.json()["error"]["code"]) == (429, "too_many_simulations")
        assert "Too many simulations" in operator.post("/check/", {"manifest": body}).text
        assert "Too many simulations" in operator.get("/jobs/team/workload/second/sooner/").text
        assert time.monotonic() - started_at < simulation_limits.TIMEOUT_SECONDS / 2
    assert post_check(operator, body).status_code == 200


def test_simulation_is_aborted_after_the_timeout(operator, monkeypatch):
    monkeypatch.setattr(simulation_limits, "TIMEOUT_SECONDS", 0)
    response = post_check(operator, dump_manifest(build_job()))
    assert response.status_code == 429 and "did not finish" in response.json()["error"]["message"]


def test_job_page_and_check_do_not_name_a_hidden_holders_queue(db):
    holder = build_admitted_workload("lent", "lender-pool", cpu=3, meta={"namespace": "lender"})
    store_snapshot(build_tenant_snapshot(holder, build_workload("large", build_pod_set(cpu=10))))
    assert "lender-pool" in create_tenant_client("team", "lender").get("/jobs/team/workload/large/").text
    client = create_tenant_client("team")
    page = client.get("/jobs/team/workload/large/").text
    assert "in another ClusterQueue" in page and "lender" not in page
    assert "lender" not in post_check(client, dump_manifest(build_job(pod_set=build_pod_set(cpu=10)))).text

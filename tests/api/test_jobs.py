from base64 import urlsafe_b64encode

import msgspec
import pytest
from django.db import OperationalError, connection

from kueueui.records.snapshot import Changes
from tests.accounts.clients import create_operator_client
from tests.api.tenants import create_tenant_client, iter_results, list_result_names
from tests.builders import NOW, build_job, build_records
from tests.stored import read_recording, store_snapshot

JOBS_URL = "/api/v1/jobs"


def test_list_and_detail_endpoints_match_engine_verdicts(db):
    engine, client = store_snapshot(read_recording()).engine, create_operator_client()

    def extract_key_fields(verdicts):
        return sorted(
            (verdict["uid"], verdict["summary"], verdict["position"], verdict["causes"]) for verdict in verdicts
        )

    listed = list(iter_results(client, f"{JOBS_URL}?page_size=40"))
    assert extract_key_fields(listed) == extract_key_fields(
        msgspec.json.decode(msgspec.json.encode(list(engine.iter_verdicts())))
    )
    for verdict in {verdict["kind"]: verdict for verdict in listed}.values():
        assert (
            client.get(f"{JOBS_URL}/{verdict['namespace']}/{verdict['kind'].lower()}/{verdict['name']}").json()
            == verdict
        )


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("state=blocked", {"typo", "rival-typo"}),
        ("state=blocked&namespace=team", {"typo"}),
        ("state=waiting,running&queue=batch", {"mine", "second"}),
        ("cause=workload-priority-class-missing&q=rival&page_size=1", {"rival-typo"}),
        ("namespace=rival&namespace=lender&kind=workload&page_size=1", {"rival-holder", "rival-first"}),
        ("label=app=typo", {"typo"}),
    ],
)
def test_filters_apply_to_every_page(operator, query, expected):
    assert set(list_result_names(operator, f"{JOBS_URL}?{query}")) == expected


def test_pagination_is_stable_under_inserts_and_deletes(operator, writer):
    all_jobs = list(iter_results(operator, JOBS_URL))
    first_page = operator.get(f"{JOBS_URL}?page_size=2").json()
    deleted_uids = [all_jobs[0]["uid"], all_jobs[2]["uid"]]  # a job on the first page, and the job at the cursor
    older = build_records(build_job("older-than-all", age=10**6), base=False)
    writer.apply(Changes(NOW + 1, changed=older, removed=deleted_uids))
    paginated_names = [verdict["name"] for verdict in first_page["results"]] + list_result_names(
        operator, first_page["next"]
    )
    assert paginated_names == [verdict["name"] for verdict in all_jobs[:2] + all_jobs[3:]] + ["older-than-all"]


def test_deleted_job_retains_verdict_and_timeline(operator, writer):
    writer.apply(Changes(NOW + 5, removed=["Job.team.typo"]))
    assert "typo" not in list_result_names(operator, JOBS_URL)
    assert list_result_names(operator, f"{JOBS_URL}?deleted=only") == ["typo"]
    assert operator.get(f"{JOBS_URL}/team/job/typo").json()["deleted_at"]
    timeline = iter_results(operator, f"{JOBS_URL}/team/job/typo/timeline?page_size=1")
    assert [(entry["type"], entry["code"]) for entry in timeline] == [
        ("event", "Suspended"),
        ("verdict", "workload-priority-class-missing"),
        ("deletion", None),
    ]
    events = list(iter_results(operator, "/api/v1/events?namespace=team"))
    assert [(event["job"]["name"], event["message"]) for event in events] == [("typo", "Job suspended")]
    assert list(iter_results(operator, "/api/v1/events?namespace=rival")) == []


def test_etag_matches_until_response_changes(operator, writer):
    etag_header = {"If-None-Match": operator.get(JOBS_URL)["ETag"]}
    unchanged = operator.get(JOBS_URL, headers=etag_header)
    assert (unchanged.status_code, unchanged.content, unchanged["Kueueui-Data"]) == (304, b"", "syncing")
    assert create_tenant_client("team").get(JOBS_URL, headers=etag_header).status_code == 200
    writer.apply(Changes(NOW + 1, removed=["Job.team.typo"]))
    assert operator.get(JOBS_URL, headers=etag_header).status_code == 200


def test_forbidden_and_absent_jobs_return_identical_404(writer):
    client = create_tenant_client("team")
    for suffix in ("", "/timeline"):
        hidden, absent = (client.get(f"{JOBS_URL}/rival/job/{name}{suffix}") for name in ("rival-typo", "nothing"))
        assert (hidden.status_code, hidden.content) == (404, absent.content)


@pytest.mark.parametrize(
    "path",
    [
        *("jobs", "jobs/team/workload/second", "events?type=verdict", "export", "export?format=ndjson", "triage"),
        *("findings", "priority-classes", "status", "queues", "queues/pool/history", "cohorts", "local-queues"),
    ],
)
def test_response_omits_names_of_other_tenants(writer, path):
    response = create_tenant_client("team").get(f"/api/v1/{path}")
    assert response.status_code == 200
    assert not [word for word in (b"rival", b"lender") if word in response.getvalue()]


def test_triage_group_filters_select_the_grouped_jobs(operator):
    groups = list(iter_results(operator, "/api/v1/triage"))
    assert sum(group["jobs"] for group in groups) == 4
    for group in groups:
        assert len(operator.get(JOBS_URL, group["filters"]).json()["results"]) == group["jobs"]


@pytest.mark.parametrize("path", ["triage", "local-queues"])
def test_pages_of_one_result_equal_the_whole_list_while_time_passes(operator, time_machine, path):
    time_machine.move_to(NOW, tick=False)
    expected = operator.get(f"/api/v1/{path}").json()
    assert expected["next"] is None
    pages = [operator.get(f"/api/v1/{path}?page_size=1").json()]
    while pages[-1]["next"]:
        time_machine.shift(120)
        pages.append(operator.get(pages[-1]["next"]).json())
    assert len(pages) > 1
    assert [page["results"] for page in pages] == [[result] for result in expected["results"]]


def test_priority_class_list_includes_missing_classes(operator):
    classes = {usage["name"]: usage["value"] for usage in iter_results(operator, "/api/v1/priority-classes")}
    assert classes == {"urgent": 100, "urgnet": None, "rival-class": None}


@pytest.mark.parametrize(
    ("method", "path", "status", "code"),
    [
        ("GET", "v1/jobs?sate=blocked", 400, "unknown_parameter"),
        ("GET", "v1/jobs/team/job/typo?namespace=team", 400, "unknown_parameter"),
        ("GET", "v1/export?page_size=1", 400, "unknown_parameter"),
        ("GET", "v1/status?request=1", 400, "unknown_parameter"),
        ("GET", "v1/jobs?state=stuck", 400, "bad_request"),
        ("GET", "v1/export?state=stuck", 400, "bad_request"),
        ("GET", "v1/export?format=xlsx", 400, "bad_request"),
        ("GET", "v1/jobs?page_size=1001", 400, "bad_request"),
        ("GET", "v1/jobs?page_size=1&page_size=2", 400, "bad_request"),
        ("GET", "v1/jobs?cursor=cD1hYmM=", 400, "bad_request"),
        ("GET", "v1/triage?cursor=é", 400, "bad_request"),
        ("GET", "v1/triage?cursor=" + urlsafe_b64encode(b"[1e308,true,0,0,0,0]").decode(), 400, "bad_request"),
        ("GET", "v1/local-queues?cursor=" + urlsafe_b64encode(b"[1,2]").decode(), 400, "bad_request"),
        ("GET", "v1/local-queues?cluster_queue=%00", 400, "bad_request"),
        ("GET", "v1/jobs?" + "q=a&" * 2000, 400, "bad_request"),
        ("GET", "v1/queues/a%00b", 400, "bad_request"),
        ("GET", "v1/jobs/", 404, "not_found"),
        ("GET", "v1/", 404, "not_found"),
        ("POST", "v2/jobs", 404, "not_found"),
        ("DELETE", "v1/jobs", 405, "method_not_allowed"),
        ("POST", "v1/openapi.json", 405, "method_not_allowed"),
        ("GET", "v1/check", 405, "method_not_allowed"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_all_errors_use_the_same_json_format(db, method, path, status, code):
    response = create_operator_client().generic(method, f"/api/{path}")
    (error,) = response.json().values()
    assert (response.status_code, error["code"], list(error)) == (status, code, ["code", "message"])
    assert ("Allow" in response) == (status == 405)


def test_database_error_returns_503(operator):
    def raise_database_error(execute, sql, *arguments):
        raise OperationalError("disk I/O error")

    with connection.execute_wrapper(raise_database_error):
        response = operator.get(JOBS_URL)
    assert (response.status_code, response.json()["error"]["code"]) == (503, "database_unavailable")

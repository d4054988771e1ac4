"""Sweeps in the job list, on the home page and on their own page, and the person's own jobs."""

import re
from datetime import UTC, datetime

import pytest

from kueueui.accounts.identity import list_owner_names
from kueueui.records.snapshot import Changes
from kueueui.records.verdict import StartEstimate
from kueueui.simulation.estimates.run_times import fit_family_distribution
from kueueui.simulation.estimates.sweep_finish import UnfinishedJob, estimate_last_finish
from kueueui.verdicts.store.estimate_writer import EstimateWriter
from tests import builders
from tests.builders import NOW, build_condition
from tests.web.helpers import (
    OTHER_TENANT_OBJECTS,
    build_job_with_missing_class,
    get_links,
    get_page_text,
    store_objects,
)

SWEEP_URL = "/jobs/team/sweep/?name=tune&owner=reader"
OWNED = {"labels": {"user": "reader"}}


def build_started_workload(name, started_age, finished_age=None, outcome="Succeeded", age=7200):
    workload = builders.build_admitted_workload(name, meta=OWNED | {"age": age}, cpu=4)
    conditions = [build_condition(type_, age=started_age) for type_ in ("QuotaReserved", "Admitted", "PodsReady")]
    conditions += [build_condition("Finished", reason=outcome, age=finished_age)] if finished_age else []
    workload["status"]["conditions"] = conditions
    return workload


@pytest.fixture
def writer(db):
    """Each job of the sweep runs for an hour, two at a time. Two have run for half of that, and four wait."""
    return store_objects(
        *OTHER_TENANT_OBJECTS,
        *(build_started_workload(f"tune-{index}", 5400 + index, 1800 + index) for index in range(6)),
        build_started_workload("tune-6", 5400, 5395, "Failed"),
        *(build_started_workload(f"tune-{index}", 1800) for index in (7, 8)),
        *(builders.build_workload(f"tune-{index}", builders.build_pod_set(cpu=4), **OWNED) for index in range(9, 13)),
        build_job_with_missing_class("tune-13", annotations={"user": "reader"}),
        build_started_workload("tune-99", 90_000, 86_400, age=90_000),
        build_job_with_missing_class("tune-1", annotations={"user": "bob"}),
        build_job_with_missing_class("single", age=60),
        build_job_with_missing_class("secret", namespace="secret-team", annotations={"user": "reader"}),
    )


def test_job_list_shows_a_sweep_as_one_row(writer, submitter):
    response = submitter.get("/jobs/?group=sweep")
    text = get_page_text(response)
    assert "tune 15 jobs of a sweep in team · reader Blocked" in text
    assert "1 blocked · 4 waiting · 2 running · 8 finished" in text and "3 of 3 rows" in text
    assert {SWEEP_URL, "/jobs/team/job/tune-1/", "/jobs/team/job/single/"} <= set(get_links(response))
    assert "4 jobs of a sweep" in get_page_text(submitter.get("/jobs/?group=sweep&state=waiting"))


@pytest.mark.parametrize(
    ("sort", "expected_names"),
    [("name", "single tune tune-1"), ("-created", "single tune-1 tune"), ("owner", "single tune-1 tune")],
)
def test_grouped_list_is_sorted(writer, submitter, sort, expected_names):
    html = submitter.get(f"/jobs/?group=sweep&sort={sort}").text
    names = re.findall(r'<a class="name"[^>]*>([^<]+)', html)
    assert " ".join(names) == expected_names


@pytest.mark.parametrize("sort", ["-state", "namespace", "queue", "-cause", "priority", "-gpus"])
def test_grouped_list_accepts_every_sort(writer, submitter, sort):
    assert "3 of 3 rows" in get_page_text(submitter.get(f"/jobs/?group=sweep&sort={sort}"))


def test_sweep_page_counts_deleted_jobs_of_the_latest_run_and_lists_causes(writer, submitter):
    writer.apply(Changes(NOW, removed=["Workload.team.tune-0", "Workload.team.tune-99", "Workload.team.tune-12"]))
    text = get_page_text(submitter.get(SWEEP_URL))
    assert "13 jobs of reader" in text
    assert "Done 7 1 failed Running 2 Waiting 3 for their turn Blocked 1" in text
    assert text.index("1 job blocked") < text.index("3 jobs waiting")
    assert "since a waiting job has none of its start" in text


def test_sweep_page_estimates_the_end_of_its_last_job(writer, submitter):
    EstimateWriter(lambda: None).refresh()
    text = get_page_text(submitter.get(SWEEP_URL))
    # Half an hour for the running jobs, and then two rounds of an hour.
    assert 2.2 <= float(re.search(r"last job is likely in ([\d.]+) h", text)[1]) <= 3.5
    assert "run times of 7 jobs of this sweep. It leaves out 1 blocked job." in text


def test_finish_estimate_respects_time_limits_and_start_estimates():
    distribution = fit_family_distribution([3600] * 50)
    start = StartEstimate(*(datetime.fromtimestamp(NOW + seconds, UTC) for seconds in (1000, 2000, 4000)))
    estimate = estimate_last_finish([UnfinishedJob(NOW - 60, 120), UnfinishedJob(start, 600)], distribution, NOW)
    times = [time.timestamp() - NOW for time in (estimate.earliest, estimate.likely, estimate.latest)]
    assert times == pytest.approx([1600, 2600, 4600], rel=0.03)


@pytest.mark.parametrize("query", ["", "name=absent", "name=tune", "name=%00", "name=tune&owner=%00"])
def test_unknown_sweep_is_not_found(writer, submitter, query):
    assert submitter.get(f"/jobs/team/sweep/?{query}").status_code == 404


def test_home_opens_on_own_jobs_in_visible_namespaces(writer, submitter, admin):
    response = submitter.get("/")
    own_jobs, _, rest = get_page_text(response).partition("See all of my jobs")
    assert "My jobs Notify me" in own_jobs and "15 jobs of a sweep" in own_jobs
    assert "secret" not in own_jobs + rest and "single" not in own_jobs
    assert "5 jobs of a sweep" in rest and "single" in rest
    assert "/jobs/?owner=reader&group=sweep" in get_links(response)
    assert "My jobs" not in get_page_text(admin.get("/"))


def test_owner_names_cover_the_forms_of_an_account_in_a_label():
    assert list_owner_names("system:serviceaccount:team:ci", "") == ("ci", "system:serviceaccount:team:ci")
    names = set(list_owner_names("sso:Alice@example.org"))
    assert names >= {"alice", "alice@example.org", "alice-example.org", "alice.at.example.org", "aliceexampleorg"}

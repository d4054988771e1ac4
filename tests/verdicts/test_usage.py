"""The usage report, over REST, on its page and from stored totals."""

import csv
import random
import statistics
from compression import zlib
from importlib import import_module
from itertools import pairwise
from unittest.mock import Mock

import pytest
from django.apps import apps
from msgspec import msgpack

from kueueui.mirror.status import get_current_status
from kueueui.records.usage import USAGE_KEYS
from kueueui.sync.replay import _ReplayLease
from kueueui.sync.retention import DELETION_INTERVAL_SECONDS, run_retention_step
from kueueui.time_ranges import DAY, HOUR, get_month_start
from kueueui.verdicts.models import Admission, Job, UsagePeriod
from kueueui.verdicts.queries import usage
from kueueui.verdicts.store.usage_periods import RECENT_PERIOD_STEP_SECONDS, SETTLE_SECONDS
from kueueui.verdicts.store.usage_totals import decode_summary, decode_table
from kueueui.verdicts.store.wait_distribution import compute_percentiles, encode_wait
from tests import builders
from tests.accounts.clients import create_scoped_client
from tests.api.tenants import create_tenant_client
from tests.verdicts.lifecycle import START, JobObjects, format_time
from tests.web.helpers import TEAM_TENANTS, get_page_text

HOUR_FIELDS = ("hours", "within_quota_hours", "borrowed_hours", "evicted_hours")


def get_report(client, query=""):
    response = client.get(f"/api/v1/usage?{query}")
    assert response.status_code == 200, response.text
    return response.json()


def get_hours(client, query="", key="namespace"):
    rows = get_report(client, f"by={key}&{query}")["results"]
    return {row[key]: tuple(row[field] for field in HOUR_FIELDS) for row in rows if row["resource"]}


def run_retention():
    run_retention_step(_ReplayLease("retention"))


@pytest.fixture
def contended_mirror(mirror):
    """For two hours "team" holds 4 CPU. For the second, "rival" holds 12 more, and is then evicted."""
    first = JobObjects("first", START, labels={"owner": "ada"})
    second = JobObjects("second", START + 1800, cpu=12, namespace="rival")
    mirror.apply_changes(START + 1, first.admit(START))
    mirror.apply_changes(START + 1800, second)
    mirror.apply_changes(START + HOUR, second.admit(START + HOUR))
    mirror.apply_changes(START + 2 * HOUR, [*first.finish(START + 2 * HOUR), *second.evict(START + 2 * HOUR)])
    mirror.put_objects(second.release(START + 2 * HOUR)).diagnose(START + 2 * HOUR)
    mirror.diagnose(START + 3 * HOUR)
    return mirror


def test_hours_are_split_into_within_quota_borrowed_and_lost(contended_mirror, operator):
    assert get_hours(operator) == {"rival": (12, 6, 6, 12), "team": (8, 6, 2, 0)}
    for key, value in {"queue": "pool", "cohort": "research", "flavor": "standard", "priority_class": None}.items():
        assert get_hours(operator, key=key) == {value: (20, 12, 8, 12)}
    assert get_hours(operator, f"from={format_time(START + 5400)}&to={format_time(START + 6300)}") == {
        "rival": (3, 1.5, 1.5, 0),
        "team": (1, 0.5, 0.5, 0),
    }
    report = get_report(operator)
    rival, team = report["results"]
    assert (rival["jobs"], rival["median_wait_seconds"], team["p90_wait_seconds"]) == (1, pytest.approx(1800, 0.01), 0)
    assert sum(rival["wait_hours_by_cause"].values()) == 1.5
    assert "queue" not in rival
    idle = {row["queue"]: (row["nominal_hours"], row["idle_hours"]) for row in report["idle"]}
    assert idle == {"pool": (24, 4 + 0 + 8), "lender": (24, 24)}


@pytest.mark.parametrize("is_stored", [False, True])
def test_tenant_sees_only_its_own_usage_and_queues(contended_mirror, is_stored):
    if is_stored:
        run_retention()
    tenant = create_tenant_client("team")
    assert get_hours(tenant) == {"team": (8, 6, 2, 0)}
    assert get_hours(tenant, key="queue") == {"pool": (8, 6, 2, 0)}
    assert [(row["queue"], row["idle_hours"]) for row in get_report(tenant)["idle"]] == [("pool", 12)]
    assert get_hours(tenant, "namespace=rival") == {}
    assert get_report(create_tenant_client())["results"] == get_report(create_tenant_client())["idle"] == []
    text = get_page_text(tenant.get("/usage/"))
    assert "8 CPU-hours" in text and "rival" not in text and "lender" not in text


def test_borrowing_and_cohort_follow_the_queues_spec_at_the_time(mirror, operator):
    mirror.apply_changes(START + 1, JobObjects("train", START, cpu=8).admit(START))
    smaller_queue = builders.build_cluster_queue(
        "pool", builders.build_resource_group(standard={"cpu": 2}), cohortName="new"
    )
    mirror.apply_changes(START + HOUR, [smaller_queue])
    mirror.diagnose(START + 2 * HOUR)
    assert get_hours(operator, key="cohort") == {"research": (8, 8, 0, 0), "new": (8, 2, 6, 0)}


def test_stored_totals_equal_the_records_and_outlive_them(mirror, operator, settings):
    rng, now = random.Random(3), START
    for index in range(25):
        job = JobObjects(f"job-{index}", now, cpu=rng.randint(1, 14), namespace=rng.choice(["team", "rival"]))
        mirror.put_objects(job).diagnose(now)
        mirror.put_objects(job.admit(now := now + rng.randrange(DAY))).diagnose(now)
        if index % 3 == 0:
            mirror.put_objects(job.evict(now := now + rng.randrange(DAY))).put_objects(job.release(now)).put_objects(
                job.admit(now + 60)
            )
        mirror.apply_changes(now := now + 90 + rng.randrange(4 * DAY), job.finish(now), deleted=job)
    month = format_time(get_month_start(START, 1))[:7]
    queries = [
        "",
        "by=day,namespace",
        "by=month,queue",
        f"from={month}&by=flavor",
        f"from={month}-07&to={month}-27",
        f"to={month}-11&from={format_time(START + 3 * DAY)[:10]}",
    ]

    def read_reports():
        return [(report["results"], report["idle"]) for report in (get_report(operator, query) for query in queries)]

    def assert_reports_equal(actual, expected):
        for actual_tables, expected_tables in zip(actual, expected, strict=True):
            for actual_row, row in zip(sum(actual_tables, []), sum(expected_tables, []), strict=True):  # noqa: RUF017
                waits = actual_row.pop("wait_hours_by_cause", {})
                assert waits == pytest.approx(row.get("wait_hours_by_cause", {}), abs=1e-5)
                assert actual_row == pytest.approx({key: row[key] for key in actual_row}, abs=1e-5)

    expected_reports = read_reports()
    settings.KUEUEUI_RETENTION_DAYS = 0.001
    run_retention()
    assert (
        set(Job.objects.values_list("name", flat=True))
        == {row.job.name for row in Admission.objects.all()}
        == {"job-24"}
    )
    merged_ranges = UsagePeriod.objects.filter(is_month=True).values_list("start", "end")
    assert {(format_time(start)[:10], (end - start) / DAY) for start, end in merged_ranges} >= {
        (f"{month}-01", (get_month_start(START, 2) - get_month_start(START, 1)) / DAY),
        (f"{month}-09", 8),
        (f"{month}-17", 8),
    }
    assert_reports_equal(read_reports(), expected_reports)

    # Only whole days remain, so a range that cuts one is extended, and says so.
    noon = START + 5 * DAY + 11 * HOUR
    report = get_report(operator, f"from={format_time(noon)}&to={format_time(noon + 60)}")
    assert (report["from"], report["to"]) == (format_time(noon - 12 * HOUR), format_time(noon + 12 * HOUR))

    total_hours = get_hours(operator)
    mirror.diagnose(get_month_start(START, 14) - 60)
    run_retention()
    assert get_hours(operator) == total_hours
    mirror.diagnose(get_month_start(START, 14) + 60)
    run_retention()
    assert min(get_hours(operator, key="month")) == month


def test_late_record_invalidates_stored_totals(contended_mirror, operator):
    run_retention()
    assert UsagePeriod.objects.filter(is_stale=False).count() == 2  # the day until this hour, and this hour
    late_job = JobObjects("late", START, cpu=2, queue="lender").admit(START).finish(START + HOUR)
    contended_mirror.put_objects(late_job).diagnose(START + 3 * HOUR + 1)
    assert get_hours(operator)["team"] == (10, 8, 2, 0)
    run_retention()
    assert list(UsagePeriod.objects.values_list("is_stale", flat=True)) == [False] * 2
    assert get_hours(operator)["team"] == (10, 8, 2, 0)


@pytest.mark.parametrize("by", ["", *USAGE_KEYS, "namespace,owner,flavor"])
def test_report_is_the_same_whichever_periods_are_stored(contended_mirror, operator, by):
    clients, lease, midnight = [operator, create_tenant_client("rival")], _ReplayLease("retention"), START + 23 * HOUR

    def read_reports():
        return [get_report(client, f"by={by}&{query}") for client in clients for query in ("", "queue=pool")]

    for index, now in enumerate([midnight - 900, midnight - 300, midnight + 200, midnight + HOUR + 300]):
        job = JobObjects(f"job-{index}", now - 36, cpu=9, namespace="rival", labels={"owner": f"user-{index}"})
        contended_mirror.apply_changes(now - 36, job.admit(now - 36) if index % 2 else job)
        contended_mirror.diagnose(now)
        run_retention_step(lease)
        ranges = list(UsagePeriod.objects.filter(is_month=False).order_by("start").values_list("start", "end"))
        assert all(earlier[1] == later[0] for earlier, later in pairwise(ranges))
        assert now - ranges[-1][1] <= SETTLE_SECONDS + RECENT_PERIOD_STEP_SECONDS
    reports = read_reports()
    UsagePeriod.objects.all().delete()
    assert reports == read_reports()
    assert all(report["results"] and report["idle"] for report in reports)


def test_report_computes_only_the_time_after_the_stored_periods(contended_mirror, operator, monkeypatch):
    run_retention()
    compute_totals = Mock(wraps=usage.compute_totals)
    monkeypatch.setattr(usage, "compute_totals", compute_totals)
    assert "20 CPU-hours" in get_page_text(operator.get("/usage/"))
    assert [call.args[0] for call in compute_totals.call_args_list] == [START + 3 * HOUR - RECENT_PERIOD_STEP_SECONDS]


def test_expired_jobs_are_deleted_less_often_than_totals_are_stored(mirror, settings):
    settings.KUEUEUI_RETENTION_DAYS, lease = 0.001, _ReplayLease("retention")
    run_retention_step(lease)
    job = JobObjects("train", START).admit(START + 1).finish(START + 5)
    mirror.apply_changes(START + 5, job, deleted=job)
    for elapsed_seconds, expected_count in ((DELETION_INTERVAL_SECONDS - 1, 1), (DELETION_INTERVAL_SECONDS, 0)):
        mirror.diagnose(START + elapsed_seconds)
        run_retention_step(lease)
        assert Job.objects.count() == expected_count


def test_outage_adds_no_hours_to_jobs_that_may_have_ended(mirror, operator, time_machine):
    job = JobObjects("train", START)
    mirror.apply_changes(START + HOUR, job.admit(START))
    time_machine.move_to(START + 50 * DAY, tick=False)
    assert get_current_status().stale
    run_retention()
    assert get_hours(operator)["team"][0] == pytest.approx(4)
    mirror.put_objects(job.finish(START + 2 * HOUR)).restart()
    mirror.diagnose(START + 50 * DAY)
    run_retention()
    assert get_hours(operator)["team"][0] == pytest.approx(8)


def test_csv_has_the_keys_and_the_rows(contended_mirror, operator):
    def read_csv(query):
        content = b"".join(operator.get(f"/api/v1/usage?format=csv&{query}").streaming_content)
        return list(csv.reader(content.decode("utf-8-sig").splitlines()))

    header, first_row, _ = read_csv("by=day&by=namespace")
    assert header[:4] == ["day", "namespace", "resource", "hours"]
    assert first_row[:4] == [format_time(START)[:10], "rival", "cpu", "12.0"]
    assert read_csv("table=idle&queue=pool")[1:] == [["pool", "standard", "cpu", "24.0", "12.0"]]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("by=team", '"by" cannot be "team"'),
        ("from=yesterday", '"from" must be a time'),
        ("from=2027-02&to=2027-01", "earlier"),
    ],
)
def test_invalid_parameter_is_reported(operator, query, message):
    assert message in operator.get(f"/api/v1/usage?{query}").json()["error"]["message"]
    assert message in get_page_text(operator.get(f"/usage/?{query}"), status=400)


@pytest.mark.parametrize(
    "query", ["from=&to=&by=", "from=0001-01-01", "to=9999-12-31", "from=9999-01", "to=1970-01-01", "from=999999w"]
)
def test_extreme_range_is_accepted(contended_mirror, operator, query):
    get_report(operator, query)
    assert operator.get(f"/usage/?{query}").status_code == operator.get(f"/queues/pool/?{query}").status_code == 200


def test_oversized_daily_report_is_refused(contended_mirror, operator, monkeypatch):
    run_retention()
    monkeypatch.setattr(usage, "MAX_DAILY_GROUP_COUNT", 1)
    assert "the limit is 1" in operator.get("/api/v1/usage?by=day,namespace").json()["error"]["message"]
    assert get_hours(operator, key="day")
    tenant = create_scoped_client(TEAM_TENANTS)
    assert get_hours(tenant, key="day")
    monkeypatch.setattr(usage, "MAX_TENANT_DAY_COUNT", 0)
    expected_message = 'This report is too large. Give at most 0 days, or use "month".'
    assert tenant.get("/api/v1/usage?by=day").json()["error"]["message"] == expected_message


def test_long_holders_are_services_old_jobs_and_jobs_without_pods(mirror, operator):
    now = START + 8 * DAY
    deployment = builders.build_object("Deployment", "notebook", "team")
    labels = {builders.KUEUE_PREFIX + "managed": "true"}
    pod = builders.build_pod("notebook-0", deployment, {"restartPolicy": "Always"}, {"phase": "Running"}, labels=labels)
    service, stuck = JobObjects("service", now).admit(now - 60), JobObjects("stuck", START, cpu=1, namespace="rival")
    service.workload["metadata"]["ownerReferences"] = builders.build_object("Workload", "", owner=pod)["metadata"][
        "ownerReferences"
    ]
    stuck.admit(now - HOUR).set_conditions(now - HOUR, PodsReady=False)
    stuck.job["status"] = {}
    jobs = [*JobObjects("old", START).admit(START), *JobObjects("recent", now).admit(now - DAY), *stuck]
    mirror.apply_changes(now - 700, [*jobs, pod, service.workload])
    mirror.diagnose(now)
    holders = operator.get("/api/v1/usage/long-holders").json()["results"]
    assert [(holder["job"]["name"], holder["reason"]) for holder in holders] == [
        ("old", "over-a-week"),
        ("stuck", "no-running-pods"),
        ("notebook-0", "service"),
    ]
    assert "stuck" not in create_tenant_client("team").get("/api/v1/usage/long-holders").text


def test_percentiles_are_within_one_percent():
    rng = random.Random(1)
    for count in (1, 2, 10, 101, 102, 1001, 5000):
        waits = sorted(round(rng.lognormvariate(6, 3)) for _ in range(count))
        expected = statistics.median(waits), waits[-(count // 10) - 1]
        encoded = "".join(map(encode_wait, waits))
        assert compute_percentiles(list(encoded)) == pytest.approx(expected, rel=0.011)
        for run_count in (1, 3, 100):
            runs = [encoded[offset::run_count] for offset in range(run_count)]
            assert compute_percentiles(runs) == compute_percentiles(list(encoded))


@pytest.mark.parametrize("count", [2, 102, 4000])
def test_percentiles_span_a_gap_between_waits(count):
    runs = [encode_wait(seconds) * (count // 2) for seconds in (50, 0)]
    assert compute_percentiles(runs) == compute_percentiles(runs[::-1]) == (25, 50)


def test_migration_converts_stored_totals_to_the_current_format(contended_mirror, operator):
    run_retention()
    queries = ["", "by=day", "by=queue"]
    expected_reports = [get_report(operator, query) for query in queries]
    for period in UsagePeriod.objects.all():
        summary = decode_summary(period.summary)
        period.summary = zlib.compress(msgpack.encode([decode_table(summary.groups), decode_table(summary.idle)]))
        period.body = zlib.compress(msgpack.encode(decode_table(period.body)))
        period.save()
    UsagePeriod.objects.create(start=START - DAY, end=START, is_month=True)  # its totals were never written
    import_module("kueueui.verdicts.migrations.0017_usage_tables").convert_periods(apps, None)
    assert [get_report(operator, query) for query in queries] == expected_reports

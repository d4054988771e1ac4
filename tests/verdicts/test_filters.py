import pytest
import time_machine
from django.http import QueryDict

from kueueui.records.snapshot import Changes, Snapshot
from kueueui.verdicts.queries.filters import InvalidFilter, select_jobs, sort_jobs
from kueueui.verdicts.scope import ALL_NAMESPACES, Scope
from tests.builders import KUEUE_PREFIX, NOW, build_job, build_pod_set, build_records, build_workload
from tests.stored import store_snapshot


@pytest.fixture(autouse=True)
def store_jobs(db):
    objects = [
        build_job("big", build_pod_set(cpu=9), labels={"run": "A", KUEUE_PREFIX + "priority-class": "low"}, age=7200),
        build_job("new_1", labels={"run": "a"}, age=5),
        build_workload("lost", queue="nowhere", namespace="other", age=600),
        build_job("removed"),
    ]
    store_snapshot(Snapshot(build_records(*objects), NOW)).apply(Changes(NOW, removed=["Job.team.removed"]))
    with time_machine.travel(NOW):
        yield


def select_names(query, scope=ALL_NAMESPACES, sort="name"):
    return " ".join(row.name for row in sort_jobs(select_jobs(scope, dict(QueryDict(query).lists())), sort))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("state=&q=", "big lost new_1"),
        ("state=blocked,waiting&namespace=team", "big new_1"),
        ("cause=exceeds-max-quota", "big"),
        ("first_cause=exceeds-max-quota", ""),
        ("culprit=WorkloadPriorityClass//low", "big"),
        ("queue=pool&queue=nowhere", "big lost new_1"),
        ("kind=Workload", "lost"),
        ("label=run=a", "new_1"),
        ("label=run!=a", "big lost"),
        ("label=run in (a,A),app!=big", "new_1"),
        ("label=!run", "lost"),
        ("older_than=5m&newer_than=1h", "lost"),
        ("q=_", "new_1"),
        ("q=BI", "big"),
        ("q=job.batch/big", "big"),
        ("q=team/jobs/bi", "big"),
        ("q=team/", "big new_1"),
        ("q=other/big", ""),
        ("q=jobset/big", ""),
        ("q=workload.kueue.x-k8s.io/lost", "lost"),
        ("deleted=only", "removed"),
        ("deleted=include&namespace=team", "big new_1 removed"),
    ],
)
def test_filter_selects_matching_jobs(query, expected):
    assert select_names(query) == expected


@pytest.mark.parametrize(
    "query", ["colour=red", "state=stuck", "older_than=soon", "label=a=b=c", "q=%00", "q=" + "a," * 101]
)
def test_invalid_filter_is_rejected(query):
    with pytest.raises(InvalidFilter):
        select_names(query)


def test_selection_is_restricted_to_scope():
    assert select_names("deleted=include", Scope({"other": "other"})) == "lost"
    assert select_names("", Scope({})) == ""


def test_jobs_are_sorted_and_unknown_sort_is_rejected():
    assert (select_names("", sort="state"), select_names("", sort="-created")) == ("big lost new_1", "new_1 lost big")
    with pytest.raises(InvalidFilter):
        select_names("", sort="case")

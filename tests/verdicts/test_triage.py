"""Grouping and ranking of stuck jobs."""

import pytest

from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.records.verdict import Action
from kueueui.verdicts.queries import triage
from kueueui.verdicts.queries.filters import select_jobs
from kueueui.verdicts.queries.verdicts import VerdictReader
from kueueui.verdicts.scope import ALL_NAMESPACES, Scope
from tests import builders
from tests.stored import read_recording, store_snapshot
from tests.web.helpers import OTHER_TENANT_OBJECTS, TEAM_TENANTS, build_job_with_missing_class, store_objects

pytestmark = pytest.mark.django_db


def list_groups(scope, now):
    return triage.build_groups(VerdictReader(scope), triage.aggregate_groups(scope, now))


def test_groups_are_ranked_by_gpu_hours_and_then_cpu_hours():
    store_objects(
        *OTHER_TENANT_OBJECTS,
        build_job_with_missing_class("a", "gold", pod_set=builders.build_pod_set(2, cpu=1, gpu=2), age=3600),
        build_job_with_missing_class(
            "b", "gold", pod_set=builders.build_pod_set(cpu=1, gpu=1), age=7200, namespace="secret-team"
        ),
        build_job_with_missing_class("c", "silver", pod_set=builders.build_pod_set(cpu=1), age=36000),
        build_job_with_missing_class("d", "bronze", pod_set=builders.build_pod_set(cpu=8), age=7200),
    )
    groups = list_groups(ALL_NAMESPACES, builders.NOW)
    assert [(group.summary, group.gpu_hours, group.cpu_hours) for group in groups] == [
        ('2 jobs in 2 namespaces need the missing priority class "gold"', 6, 4),
        ('1 job in team needs the missing priority class "bronze"', 0, 16),
        ('1 job in team needs the missing priority class "silver"', 0, 10),
    ]
    tenant_group = list_groups(Scope(TEAM_TENANTS), builders.NOW)[0]
    assert (tenant_group.jobs, tenant_group.namespaces, tenant_group.gpu_hours) == (1, 1, 4)


def test_per_job_action_becomes_bulk_action_with_group_filters():
    store_objects(
        *(builders.build_workload(name, spec={"active": False}) for name in "ab"),
        *(builders.build_job(name, queue="bacth") for name in "cd"),
    )
    groups = {group.cause: group for group in list_groups(ALL_NAMESPACES, builders.NOW)}
    assert groups["deactivated"].actions == (Action("reactivate", groups["deactivated"].filters),)
    missing_queue_group = groups["local-queue-missing"]
    assert missing_queue_group.actions[0] == Action("change-queue", {"queue": "batch"} | missing_queue_group.filters)


def test_every_stuck_job_is_in_one_group_whose_filters_select_it():
    snapshot = read_recording()
    store_snapshot(snapshot)
    groups = list_groups(ALL_NAMESPACES, snapshot.now)
    assert sum(group.jobs for group in groups) == select_jobs(ALL_NAMESPACES, {"state": triage.STUCK_STATES}).count()
    for group in groups:
        assert (
            select_jobs(ALL_NAMESPACES, {name: [value] for name, value in group.filters.items()}).count() == group.jobs
        )


def test_every_cause_has_a_group_summary_whose_only_placeholder_is_culprit():
    for definition in CAUSE_REGISTRY.values():
        summary = definition.group_summary.format(culprit="name")
        assert " " in summary, f"{definition.code}: group_summary needs a verb and a complement"

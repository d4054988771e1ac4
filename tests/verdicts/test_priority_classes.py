import pytest

from kueueui.verdicts.queries.priority_classes import list_class_usage
from kueueui.verdicts.scope import ALL_NAMESPACES, Scope
from tests.accounts.clients import create_operator_client
from tests.builders import build_job, build_object, build_pod_set
from tests.web.helpers import (
    OTHER_TENANT_OBJECTS,
    TEAM_TENANTS,
    build_job_with_missing_class,
    get_linked_job_names,
    get_links,
    get_page_text,
    store_objects,
)

pytestmark = pytest.mark.django_db
WORKLOAD_CLASS, POD_CLASS = "WorkloadPriorityClass", "PriorityClass"


def summarize_usage(scope=ALL_NAMESPACES):
    return [(usage.kind, usage.name, usage.value, usage.blocked + usage.waiting) for usage in list_class_usage(scope)]


def test_classes_are_sorted_by_value_and_keyed_by_kind_and_name():
    classes = [
        (WORKLOAD_CLASS, "high", 10),
        (POD_CLASS, "high", 10),
        (POD_CLASS, "top", 99),
        (WORKLOAD_CLASS, "idle", -5),
    ]
    jobs_with_pod_class = (build_job(name, build_pod_set(spec={"priorityClassName": "high"})) for name in "ab")
    store_objects(
        *(build_object(kind, name, value=value) for kind, name, value in classes),
        *jobs_with_pod_class,
        build_job_with_missing_class("c", "high"),
    )
    assert summarize_usage() == [
        (POD_CLASS, "top", 99, 0),
        (POD_CLASS, "high", 10, 2),
        (WORKLOAD_CLASS, "high", 10, 1),
        (WORKLOAD_CLASS, "idle", -5, 0),
    ]


def test_missing_classes_are_listed_first_including_secondary_causes():
    job_missing_both_classes = build_job_with_missing_class(
        "a", "gold", pod_set=build_pod_set(spec={"priorityClassName": "silver"})
    )
    store_objects(
        *OTHER_TENANT_OBJECTS,
        job_missing_both_classes,
        build_job_with_missing_class("b", "gold"),
        build_job_with_missing_class("c", "secret", namespace="secret-team"),
    )
    assert summarize_usage(Scope(TEAM_TENANTS)) == [(WORKLOAD_CLASS, "gold", None, 2), (POD_CLASS, "silver", None, 1)]
    assert list_class_usage(ALL_NAMESPACES)[0].create.parameters == {"kind": WORKLOAD_CLASS, "name": "gold"}


def test_class_with_a_close_match_can_still_be_created():
    store_objects(build_object(WORKLOAD_CLASS, "urgent", value=1), build_job_with_missing_class("a", "urgnet"))
    assert list_class_usage(ALL_NAMESPACES)[0].create.parameters == {"kind": WORKLOAD_CLASS, "name": "urgnet"}


def test_missing_class_in_cron_job_template_is_listed_without_jobs():
    job = build_job_with_missing_class("nightly", "gold")
    template = {"metadata": {"labels": job["metadata"]["labels"]}, "spec": job["spec"]}
    store_objects(build_object("CronJob", "nightly", "team", spec={"jobTemplate": template}))
    [usage] = list_class_usage(ALL_NAMESPACES)
    assert (usage.name, usage.value, usage.blocked, [controller.name for controller in usage.makers]) == (
        "gold",
        None,
        0,
        ["nightly"],
    )


def test_existing_classes_list_the_visible_cron_jobs_that_name_them():
    job = build_job_with_missing_class("nightly", "gold", pod_set=build_pod_set(spec={"priorityClassName": "silver"}))
    spec = {"jobTemplate": {"metadata": {"labels": job["metadata"]["labels"]}, "spec": job["spec"]}}
    store_objects(
        *OTHER_TENANT_OBJECTS,
        build_object(WORKLOAD_CLASS, "gold", value=2),
        build_object(POD_CLASS, "silver", value=1),
        build_object("CronJob", "nightly", "team", spec=spec),
        build_object("CronJob", "hidden", "secret-team", spec=spec),
    )
    for usage in list_class_usage(Scope(TEAM_TENANTS)):
        assert ([parent.name for parent in usage.makers], usage.namespaces) == (["nightly"], ("team",))
    assert get_page_text(create_operator_client().get("/classes/")).count("CronJob team/nightly") == 2


@pytest.mark.parametrize("path", ["/classes/", "/console/"])
def test_job_counts_for_both_kinds_of_class_and_each_link_selects_one_kind(path):
    pod_set = build_pod_set(spec={"priorityClassName": "high"})
    store_objects(
        build_object(WORKLOAD_CLASS, "high", value=2),
        build_object(POD_CLASS, "high", value=1),
        build_job_with_missing_class("both", "high", pod_set=pod_set),
        build_job_with_missing_class("label", "high"),
        build_job("pod", pod_set),
    )
    assert summarize_usage() == [(WORKLOAD_CLASS, "high", 2, 2), (POD_CLASS, "high", 1, 2)]
    client = create_operator_client()
    links = [link for link in get_links(client.get(path)) if "priority_class=" in link]
    assert [sorted(get_linked_job_names(client.get(link))) for link in links] == [["both", "label"], ["both", "pod"]]

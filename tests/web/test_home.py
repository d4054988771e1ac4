"""The home page: search, triage and stuck jobs."""

import pytest

from kueueui.records.snapshot import Changes
from tests import builders
from tests.web.helpers import (
    OTHER_TENANT_OBJECTS,
    build_job_with_missing_class,
    get_linked_job_names,
    get_links,
    get_page_text,
    store_objects,
)


@pytest.fixture
def search_dataset(db):
    job = builders.build_job("train-vit", suspend=False)
    job_set = builders.build_object(
        "JobSet", "sweep", "team", labels={builders.KUEUE_PREFIX + "queue-name": "batch"}, spec={"replicatedJobs": []}
    )
    child_job = builders.build_job("sweep-workers-0", owner=job_set, queue="")
    pod_group_labels = {builders.KUEUE_PREFIX + "queue-name": "batch", builders.KUEUE_PREFIX + "pod-group-name": "ring"}
    other_tenant_job = builders.build_job("train-secret", namespace="secret-team")
    return store_objects(
        *OTHER_TENANT_OBJECTS,
        *(
            job,
            builders.build_workload("job-train-vit-0a1b2", owner=job),
            builders.build_pod("unrelated-name", owner=job),
        ),
        *(
            job_set,
            child_job,
            builders.build_pod("sweep-pod", owner=child_job),
            build_job_with_missing_class("train-vit-large"),
            builders.build_job("pending"),
        ),
        *(
            builders.build_pod(
                name, labels=pod_group_labels, annotations={builders.KUEUE_PREFIX + "pod-group-total-count": "3"}
            )
            for name in ("leader", "worker")
        ),
        *(other_tenant_job, builders.build_pod("secret-pod", owner=other_tenant_job, namespace="secret-team")),
    )


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("train-vit", "train-vit train-vit-large"),
        ("  Job.batch/train-vit created\n", "train-vit"),
        ("team/train-vit", "train-vit"),
        ('kubectl -n team describe job "train-vit"', "train-vit"),
        ("http://dashboard/jobs/team/job/train-vit/", "train-vit"),
        ("workload.kueue.x-k8s.io/job-train-vit-0a1b2", "train-vit"),
        ("pod/unrelated-name", "train-vit"),
        ("team   unrelated-name   0/1   Pending   0   5m", "train-vit"),
        ("sweep-pod", "sweep"),
        ("sweep-workers-0", "sweep"),
        ("worker", "leader"),
        ("train-vit-large-x7k2p", "train-vit-large"),
        ("team/vit-lar", "train-vit-large"),
        ("pending", "pending"),
        ("secret-pod", ""),
        ("train-secret", ""),
        ("%_\0/", ""),
    ],
)
def test_search_finds_job_from_pasted_text(submitter, search_dataset, query, expected):
    assert get_linked_job_names(submitter.get("/", {"q": query})) == expected.split()


@pytest.mark.parametrize(
    ("query", "expected_name"),
    [
        ("train-vit-large-v2", "train-vit-large"),
        ("train-vit-lar", "train-vit-large"),
        ("secret-team/train-vit", "train-vit"),
        ("absent/train-vit", "train-vit"),
        ("kubectl get job train-vit --namespace=secret-team", "train-vit"),
        ("kubectl -n secret-team logs unrelated-name", "train-vit"),
        ("secret-team   train-vit   Suspended   0/1", "train-vit"),
        ("/jobs/secret-team/job/train-vit/", "train-vit"),
        ("secret-team/job-train-vit-0a1b2", "train-vit"),
        ("jobset.jobset.x-k8s.io/train-vit", "train-vit"),
        ("kubectl describe job sweep", "sweep"),
    ],
)
def test_search_does_not_report_another_job_as_found(submitter, search_dataset, query, expected_name):
    response = submitter.get("/", {"q": query})
    assert "No exact match" in get_page_text(response)
    assert "found" not in get_page_text(response)
    assert get_linked_job_names(response) == [expected_name]


@pytest.mark.parametrize(
    "query",
    [
        "train-vit",
        "job.batch/train-vit created",
        "team/train-vit",
        'jobs.batch "train-vit"',
        "kubectl -n team describe job train-vit",
        "team   job.batch/train-vit   Suspended   0/1",
        "wl/job-train-vit-0a1b2",
        "pod/unrelated-name",
        "https://dashboard/jobs/team/job/train-vit/",
    ],
)
def test_search_counts_only_exact_matches(submitter, search_dataset, query):
    assert "1 job found" in get_page_text(submitter.get("/", {"q": query}))


def test_search_prefers_named_namespace_and_includes_deleted_jobs(admin):
    team_job, other_tenant_job = builders.build_job(), builders.build_job(namespace="secret-team")
    store_objects(*OTHER_TENANT_OBJECTS, team_job, other_tenant_job).apply(
        Changes(builders.NOW, removed=[other_tenant_job["metadata"]["uid"]])
    )
    assert get_linked_job_names(admin.get("/?q=train")) == ["train", "train"]
    response = admin.get("/?q=secret-team/train")
    assert "1 job found Deleted train Job in secret-team" in get_page_text(response)


def test_submitter_home_lists_own_stuck_jobs_blocked_first(submitter):
    store_objects(
        *OTHER_TENANT_OBJECTS,
        builders.build_admitted_workload("full", cpu=8),
        builders.build_workload("old", age=9000),
        build_job_with_missing_class("new"),
        builders.build_job(namespace="secret-team"),
    )
    response = submitter.get("/")
    assert get_linked_job_names(response) == ["new", "old"]
    assert "secret" not in response.text


def test_admin_home_shows_triage_groups_idle_quota_and_findings(admin):
    idle_queue = builders.build_cluster_queue("spare", builders.build_resource_group(standard={"cpu": 16, "gpu": 4}))
    blocked_jobs = [
        build_job_with_missing_class("a"),
        build_job_with_missing_class("b"),
        build_job_with_missing_class("c", namespace="secret-team"),
    ]
    store_objects(
        *OTHER_TENANT_OBJECTS,
        *blocked_jobs,
        idle_queue,
        builders.build_admitted_workload("full", cpu=8),
        builders.build_workload("next", builders.build_pod_set(cpu=3)),
        builders.build_local_queue("x", "gone"),
    )
    response = admin.get("/")
    text = get_page_text(response)
    assert '3 jobs in 2 namespaces need the missing priority class "low"' in text
    assert "/console/actions/create-priority-class/?kind=WorkloadPriorityClass&name=low" in get_links(response)
    assert sorted(
        get_linked_job_names(admin.get(next(link for link in get_links(response) if "first_cause" in link)))
    ) == list("abc")
    assert "CPU spare 4 16 Waiting demand" in text
    assert "CPU pool 1 job 0 3" in text
    assert 'the ClusterQueue "gone", which does not exist' in text


@pytest.mark.parametrize(("cpu", "is_offered"), [(1, True), (99, False)])
def test_triage_offers_reactivation_only_if_no_job_has_another_cause(admin, cpu, is_offered):
    store_objects(
        builders.build_cluster_queue(queueingStrategy="StrictFIFO"),
        builders.build_workload("head", builders.build_pod_set(cpu=cpu), spec={"active": False}),
        builders.build_workload("small", spec={"active": False}),
    )
    assert any("/reactivate/" in link for link in get_links(admin.get("/"))) == is_offered


def test_idle_quota_excludes_lent_quota(admin):
    store_objects(
        builders.build_cluster_queue(cohortName="all"),
        builders.build_cluster_queue("lender", cohortName="all"),
        builders.build_admitted_workload("big", cpu=14),
    )
    assert "CPU lender 0 2 Waiting demand" in get_page_text(admin.get("/"))


def test_group_limit_is_applied_per_responsible_role(admin):
    queues = [
        queue
        for index in range(12)
        for queue in (builders.build_cluster_queue(f"q{index}"), builders.build_local_queue(f"q{index}", f"q{index}"))
    ]
    store_objects(
        *queues,
        *(builders.build_job(f"huge-{index}", builders.build_pod_set(cpu=10**6), f"q{index}") for index in range(12)),
        build_job_with_missing_class("small"),
    )
    assert get_linked_job_names(admin.get("/"))[0] == "small"
    assert "4 of 12 groups" in get_page_text(admin.get("/"))
    assert len(set(get_linked_job_names(admin.get("/?all=submitter")))) == 13

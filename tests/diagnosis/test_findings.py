"""Findings about the cluster configuration."""

import pytest

from tests.builders import (
    KUEUE_PREFIX,
    build_admitted_workload,
    build_cluster_queue,
    build_engine,
    build_flavor,
    build_job,
    build_local_queue,
    build_node,
    build_object,
    build_pod_set,
    build_resource_group,
)

QUEUE_LABELS = {KUEUE_PREFIX + "queue-name": "batch"}


def build_cron_job(labels):
    template = {"metadata": {"labels": labels}, "spec": {"template": build_pod_set()["template"]}}
    return build_object("CronJob", "nightly", "team", spec={"jobTemplate": template})


def build_deployment(labels, **spec):
    return build_object(
        "Deployment", "serve", "team", labels=labels, spec={"template": build_pod_set(spec=spec)["template"]}
    )


CASES = {
    "valid configuration": ([build_cron_job(QUEUE_LABELS), build_deployment(QUEUE_LABELS), build_node("a", cpu=8)], []),
    "missing ClusterQueue": ([build_local_queue(cluster_queue="missing")], [("cluster-queue-missing", "batch")]),
    "missing flavor": (
        [build_cluster_queue("pool", build_resource_group(missing={"cpu": 1}))],
        [("flavor-missing", "pool")],
    ),
    "missing Topology": ([build_flavor("standard", topologyName="missing")], [("topology-missing", "pool")]),
    "cohort cycle without a ClusterQueue": (
        [build_object("Cohort", "a", spec={"parentName": "a"})],
        [("cohort-cycle", "a")],
    ),
    "CronJob with a missing class": (
        [build_cron_job(QUEUE_LABELS | {KUEUE_PREFIX + "priority-class": "low"})],
        [("workload-priority-class-missing", "nightly")],
    ),
    "Deployment with a missing queue and pod class": (
        [build_deployment({KUEUE_PREFIX + "queue-name": "bacth"}, priorityClassName="gold")],
        [("local-queue-missing", "serve"), ("priority-class-missing", "serve")],
    ),
    "unmanaged Deployment": ([build_deployment({}, priorityClassName="gold")], []),
    "quota above node capacity": ([build_node("a", cpu=4)], [("quota-above-nodes", "standard")]),
    "holder without an owner": ([build_admitted_workload("orphan", cpu=1)], [("quota-held-idle", "orphan")]),
    "holder with a deleted owner": (
        [build_admitted_workload("w", cpu=1, meta={"owner": build_job()})],
        [("quota-held-idle", "train")],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_catalog_reports_expected_findings(case):
    objects, expected = CASES[case]
    assert [
        (finding.code, finding.subject.name) for finding in build_engine(*objects).build_catalog().findings
    ] == expected


@pytest.mark.parametrize("kind", ["ClusterQueue", "ResourceFlavor", "WorkloadPriorityClass"])
def test_unread_kind_produces_no_findings(kind):
    priority_class = build_object("WorkloadPriorityClass", "low", value=1)
    cron_job = build_cron_job(QUEUE_LABELS | {KUEUE_PREFIX + "priority-class": "low"})
    engine = build_engine(cron_job, priority_class, unread={kind: "forbidden"})
    assert engine.build_catalog().findings == ()

"""A test cluster in which two tenants share a ClusterQueue and a third lends quota to it, and REST helpers."""

from kueueui.records.snapshot import Coverage, Snapshot
from tests.accounts.clients import create_scoped_client
from tests.builders import (
    KUEUE_PREFIX,
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_event,
    build_job,
    build_local_queue,
    build_object,
    build_pod_set,
    build_records,
    build_resource_group,
    build_workload,
)


def build_tenant_snapshot(*extra_objects, **coverage):
    typo_job = build_job("typo", labels={KUEUE_PREFIX + "priority-class": "urgnet"})
    objects = [
        *(build_object("Namespace", name) for name in ("rival", "lender")),
        build_object("WorkloadPriorityClass", "urgent", value=100),
        build_cluster_queue("pool", build_resource_group(standard={"cpu": 8}), cohortName="research"),
        build_cluster_queue("lender-pool", build_resource_group(standard={"cpu": (6, None, 4)}), cohortName="research"),
        build_local_queue("rival-queue", namespace="rival"),
        build_local_queue("lender-queue", "lender-pool", "lender"),
        build_admitted_workload("mine", cpu=4),
        build_admitted_workload("rival-holder", cpu=7, meta={"namespace": "rival"}, spec={"queueName": "rival-queue"}),
        build_workload("rival-first", build_pod_set(cpu=5), queue="rival-queue", namespace="rival", priority=10),
        build_workload("second", build_pod_set(cpu=3)),
        typo_job,
        build_event(typo_job, "Suspended", "Job suspended"),
        build_job(
            "rival-typo",
            queue="rival-queue",
            namespace="rival",
            labels={KUEUE_PREFIX + "priority-class": "rival-class"},
        ),
        *extra_objects,
    ]
    records = [record for record in build_records(*objects) if record.kind not in coverage.get("unread", ())]
    return Snapshot(records, NOW, Coverage(**coverage))


def create_tenant_client(*namespaces):
    return create_scoped_client({name: f"Namespace.None.{name}" for name in namespaces})


def iter_results(client, url):
    """Yield the results of every page, starting at `url`."""
    while url:
        page = client.get(url).json()
        yield from page["results"]
        url = page["next"]


def list_result_names(client, url):
    return [result["name"] for result in iter_results(client, url)]

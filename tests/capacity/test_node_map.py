"""The map of a flavor's nodes, and the closest domain of a waiting job."""

import pytest

from kueueui.records.base import KUEUE_PREFIX
from tests.accounts.clients import create_operator_client
from tests.api.tenants import create_tenant_client
from tests.builders import (
    GPU,
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_job,
    build_object,
    build_pod,
    build_resource_group,
)
from tests.capacity.clusters import RACK, build_gang, build_gpu_node, build_gpu_pool, build_placed_workload
from tests.web.helpers import OTHER_TENANT_OBJECTS, get_linked_job_names, get_links, get_page_text, store_objects

pytestmark = pytest.mark.django_db
MAP_PATH, GANG_PATH = "/capacity/nodes/standard/", "/jobs/team/workload/gang/nodes/"


@pytest.fixture(autouse=True)
def _frozen_clock(time_machine):
    time_machine.move_to(NOW, tick=False)


def store_racks(*extra_objects):
    """Store four racks of two nodes, of which none can hold the job "gang"."""
    store_objects(
        *OTHER_TENANT_OBJECTS,
        *build_gpu_pool(64),
        *map(build_gpu_node, range(6)),
        build_gpu_node(6, spec={"unschedulable": True}),
        build_gpu_node(7, ready=False),
        build_placed_workload("large", 0, 8),
        build_placed_workload("half", 1, 4),
        build_placed_workload("secret-job", 2, 1, namespace="secret-team"),
        build_pod("unqueued", spec={"nodeName": "n4"}, status={"phase": "Running"}, gpu=2),
        build_gang("gang", 2, 8, {"required": RACK}),
        *extra_objects,
    )


def test_map_totals_and_drill_down():
    store_racks()
    client = create_operator_client()
    text = get_page_text(client.get(MAP_PATH))
    assert "8 nodes, by block and rack" in text
    assert "Used 15 of 64 Free 33 on schedulable nodes Stranded 17" in text
    assert "r3 0 free, 8 cordoned, 8 not ready" in text
    rack = client.get(f"{MAP_PATH}?domain=b0&domain=r0")
    assert get_linked_job_names(rack) == ["large", "half"]
    assert "n4 2 / 8 Pods outside Kueue 2 GPUs" in get_page_text(client.get(f"{MAP_PATH}?domain=b1"))
    for path in (f"{MAP_PATH}?domain=r0", "/capacity/nodes/absent/", "/capacity/nodes/%00/"):
        assert client.get(path).status_code == 404


def test_racks_are_in_numeric_order():
    store_racks(build_gpu_node(20, block_size=20), build_gpu_node(18, block_size=18))
    text = get_page_text(create_operator_client().get(MAP_PATH))
    assert text.index(" r9 ") < text.index(" r10 ")


def test_assigned_pod_is_counted_once():
    owner = build_object("Job", "other", "team")
    annotations = {"kueue.x-k8s.io/workload": "half"}
    store_racks(build_pod("half-0", owner, {"nodeName": "n1"}, {"phase": "Running"}, annotations=annotations, gpu=4))
    assert "n1 4 / 8 team/half 4 GPUs" in get_page_text(create_operator_client().get(MAP_PATH))


def test_closest_domain_is_the_one_that_the_verdict_names():
    store_racks()
    client = create_operator_client()
    job_page = client.get("/jobs/team/workload/gang/")
    assert GANG_PATH in get_links(job_page)
    assert "r1" in get_page_text(job_page)
    text = get_page_text(client.get(GANG_PATH))
    assert "The closest rack: b0 / r1 It could hold 1 of the job's 2 pods now" in text
    assert "secret-team/secret-job 1 GPU" in text


def test_tenant_sees_only_the_closest_domain_without_other_names():
    store_racks()
    client = create_tenant_client("team")
    response = client.get(GANG_PATH)
    assert "A job in another namespace 1 GPU" in get_page_text(response)
    assert "secret" not in response.text
    assert client.get(MAP_PATH).status_code == 403
    assert create_tenant_client("secret-team").get(GANG_PATH).status_code == 404


def test_running_job_has_no_closest_domain():
    store_racks()
    assert "No domain comes close" in get_page_text(create_operator_client().get("/jobs/team/workload/half/nodes/"))


def test_map_without_a_topology_totals_pods_and_names_the_jobs_on_its_nodes():
    def build_bound_pod(name, node, gpu, phase="Running", **options):
        return build_pod(name, spec={"nodeName": node}, status={"phase": phase}, gpu=gpu, **options)

    store_objects(
        *map(build_gpu_node, range(2)),
        build_cluster_queue("gpus", build_resource_group(standard={"cpu": 8, GPU: 16})),
        build_admitted_workload("train"),
        *(build_bound_pod(name, "n0", 2, annotations={KUEUE_PREFIX + "workload": "train"}) for name in ("a", "b")),
        build_bound_pod("ended", "n0", 4, "Succeeded"),
        build_bound_pod("unqueued", "n1", 8),
        build_bound_pod("elsewhere", "absent", 8),
    )
    text = get_page_text(create_operator_client().get(MAP_PATH))
    assert "Used 12 of 16 Free 4 on schedulable nodes Stranded 4" in text
    assert "n0 4 / 8 team/train 4 GPUs n1 8 / 8 Pods outside Kueue 8 GPUs" in text


def test_pod_is_attributed_to_its_owner_and_not_to_a_job_of_the_same_name():
    jobs = [build_job("train", namespace=namespace, suspend=False) for namespace in ("team", "secret-team")]
    store_objects(
        *OTHER_TENANT_OBJECTS,
        build_gpu_node(0),
        build_cluster_queue("gpus", build_resource_group(standard={"cpu": 8, GPU: 16})),
        *jobs,
        *(
            build_admitted_workload("job-train", meta={"owner": job, "namespace": job["metadata"]["namespace"]})
            for job in jobs
        ),
        build_pod("train-0", jobs[0], {"nodeName": "n0"}, {"phase": "Running"}, gpu=2),
    )
    assert get_page_text(create_operator_client().get(MAP_PATH)).rstrip().endswith("n0 2 / 8 team/train 2 GPUs")

"""Builders for clusters with GPU nodes, with and without a Topology."""

from tests.builders import (
    KUEUE_PREFIX,
    build_admitted_workload,
    build_cluster_queue,
    build_flavor,
    build_node,
    build_object,
    build_pod_set,
    build_resource_group,
    build_workload,
)

BLOCK, RACK, HOSTNAME = "example.com/topology-block", "example.com/topology-rack", "kubernetes.io/hostname"


def build_gpu_pool(gpu_quota=32, has_topology=True, **spec):
    """Return the flavor "standard", which selects the GPU nodes, and the ClusterQueue "pool"."""
    return [
        build_object("Topology", "racks", spec={"levels": [{"nodeLabel": name} for name in (BLOCK, RACK, HOSTNAME)]}),
        build_flavor("standard", nodeLabels={"pool": "gpu"}, **({"topologyName": "racks"} if has_topology else {})),
        build_cluster_queue("pool", build_resource_group(standard={"gpu": gpu_quota}), **spec),
    ]


def build_gpu_node(index, rack_size=2, block_size=4, **options):
    labels = {"pool": "gpu", BLOCK: f"b{index // block_size}", RACK: f"r{index // rack_size}"}
    return build_node(f"n{index}", labels, gpu=8, **options)


def build_placed_workload(name, node_index, gpu_count, queue="pool", **meta):
    """Return an admitted Workload whose one pod Kueue has assigned to a node."""
    workload = build_admitted_workload(name, queue, gpu=gpu_count, meta=meta)
    workload["apiVersion"] = KUEUE_PREFIX + "v1beta1"
    assignment = {"levels": [HOSTNAME], "domains": [{"values": [f"n{node_index}"], "count": 1}]}
    workload["status"]["admission"]["podSetAssignments"][0]["topologyAssignment"] = assignment
    return workload


def build_gang(name, pod_count, gpu_count, level=None, spec=None, **options):
    extra = {"topologyRequest": level} if level else None
    return build_workload(name, build_pod_set(pod_count, spec, extra=extra, gpu=gpu_count), **options)

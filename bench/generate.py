"""Write a generated cluster as one List, in the format of `kubectl get -o json`."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from bench import manifests
from bench.manifests import KUEUE_API_VERSION, build_condition, build_manifest, format_quantities, format_quantity
from bench.plan import (
    BLOCK_LABEL,
    FLAVORS,
    GPU,
    HOSTNAME_LABEL,
    NODE_CAPACITY,
    PRIORITIES,
    RACK_LABEL,
    SHAPES,
    Plan,
    Queue,
)

_RESOURCES = ("cpu", "memory", GPU)
EVENT_TTL_SECONDS = 3600
CONFIG_AGE_SECONDS = 30 * 86_400


def iter_objects(plan: Plan) -> Iterator[dict]:
    yield from iter_config_objects(plan, created_at=plan.now - CONFIG_AGE_SECONDS)
    for job in plan.jobs:
        yield manifests.build_batch_job(job)
        if job.state != "class-missing":
            yield manifests.build_workload(job)
        yield from manifests.build_pods(job)
        if job.created_at > plan.now - EVENT_TTL_SECONDS:
            yield manifests.build_event(job)


def write_dump(plan: Plan, path: Path) -> None:
    with path.open("w") as file:
        file.write('{"apiVersion": "v1", "kind": "List", "items": [')
        for version, item in enumerate(iter_objects(plan), 1):
            item["metadata"]["resourceVersion"] = str(version)
            file.write(("\n" if version == 1 else ",\n") + json.dumps(item))
        file.write("\n]}\n")


def iter_config_objects(plan: Plan, created_at: int) -> Iterator[dict]:
    for name in ("kueue-system", *plan.namespaces):
        labels = {"labels": {"kubernetes.io/metadata.name": name}}
        yield build_manifest("v1", "Namespace", name, created_at, labels, status={"phase": "Active"})
    configuration = {"apiVersion": "config.kueue.x-k8s.io/v1beta2", "kind": "Configuration"}
    if plan.is_hard:
        configuration["fairSharing"] = {"preemptionStrategies": ["LessThanOrEqualToFinalShare", "LessThanInitialShare"]}
        levels = [{"nodeLabel": label} for label in (BLOCK_LABEL, RACK_LABEL, HOSTNAME_LABEL)]
        yield build_manifest(KUEUE_API_VERSION, "Topology", "racks", created_at, spec={"levels": levels})
    data = {"controller_manager_config.yaml": json.dumps(configuration)}
    yield build_manifest(
        "v1", "ConfigMap", "kueue-manager-config", created_at, {"namespace": "kueue-system"}, data=data
    )
    yield build_manifest("scheduling.k8s.io/v1", "PriorityClass", "services", created_at, value=10_000)
    for name, value in PRIORITIES.items():
        yield build_manifest(KUEUE_API_VERSION, "WorkloadPriorityClass", name, created_at, value=value)
    for flavor in FLAVORS:
        spec = {"nodeLabels": {"accelerator": flavor}} | ({"topologyName": "racks"} if plan.is_hard else {})
        yield build_manifest(KUEUE_API_VERSION, "ResourceFlavor", flavor, created_at, spec=spec)
    for name, flavor in plan.nodes.items():
        labels = {"labels": {"accelerator": flavor, HOSTNAME_LABEL: name} | plan.get_topology_labels(name)}
        ready = build_condition("Ready", True, "KubeletReady", created_at)
        status = {
            "capacity": format_quantities(NODE_CAPACITY),
            "allocatable": format_quantities(NODE_CAPACITY),
            "conditions": [ready],
        }
        yield build_manifest("v1", "Node", name, created_at, labels, spec={}, status=status)
    for name, parent in plan.cohort_parents.items():
        yield build_manifest(
            KUEUE_API_VERSION, "Cohort", name, created_at, spec={"parentName": parent} if parent else {}
        )
    active = {"conditions": [build_condition("Active", True, "Ready", created_at, "Can admit new workloads")]}
    for queue in plan.queues:
        yield build_cluster_queue(plan, queue, created_at) | {"status": active}
    for namespace, queue in plan.namespaces.items():
        spec = {"clusterQueue": queue.name}
        yield build_manifest(
            KUEUE_API_VERSION, "LocalQueue", "batch", created_at, {"namespace": namespace}, spec=spec, status=active
        )


def build_cluster_queue(plan: Plan, queue: Queue, created_at: int) -> dict:
    flavors = [
        {
            "name": flavor,
            "resources": [
                {"name": resource, "nominalQuota": format_quantity(resource, quota[resource])}
                for resource in _RESOURCES
            ],
        }
        for flavor, quota in queue.quota.items()
    ]
    spec = {
        "cohortName": queue.cohort,
        "namespaceSelector": {},
        "queueingStrategy": "StrictFIFO" if queue.strict_fifo else "BestEffortFIFO",
        "preemption": {"withinClusterQueue": "LowerPriority" if queue.allows_preemption else "Never"}
        | ({"reclaimWithinCohort": "Any"} if plan.is_hard else {}),
        "resourceGroups": [{"coveredResources": _RESOURCES, "flavors": flavors}],
    }
    return build_manifest(KUEUE_API_VERSION, "ClusterQueue", queue.name, created_at, spec=spec)


def build_plan_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--jobs", type=int, default=50_000, help="the number of jobs (default: %(default)s)")
    shape_help = "; ".join(f"{shape}: {description}" for shape, description in SHAPES.items())
    parser.add_argument("--shape", choices=SHAPES, default="mixed", help=f"{shape_help} (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1)
    return parser


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench.generate", description=__doc__, parents=[build_plan_parser()]
    )
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    write_dump(Plan(options.jobs, options.shape, options.seed), options.file)


if __name__ == "__main__":
    main()

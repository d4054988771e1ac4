"""The configuration of the fictional company's cluster at any time: its nodes, queues, classes and namespaces."""

import json
from collections.abc import Iterator
from itertools import product
from typing import Any

from kueueui.cluster.installation import DEPLOYMENT_LABELS
from kueueui.records.pods import HOSTNAME_LABEL
from kueueui.sample.generator.objects import (
    GPU,
    INSTALLED_AT,
    KUEUE_API,
    LAST_MIDNIGHT,
    MINUTE,
    START,
    JsonObject,
    build_condition,
    build_object,
    format_rfc3339,
)
from kueueui.time_ranges import DAY, HOUR

POOL_LABEL, BLOCK_LABEL, RACK_LABEL = "example.com/pool", "example.com/block", "example.com/rack"
TOPOLOGY = "datacenter"
SPOT_TAINT = {"key": "spot", "value": "true", "effect": "NoSchedule"}
BUDGET_CHECK = "budget-approval"
PRIORITIES = {"low": 10, "normal": 100, "high": 500, "production": 1000}
PARENT_COHORTS = {
    "research": "company",
    "product": "company",
    **dict.fromkeys(("language", "vision", "speech"), "research"),
    **dict.fromkeys(("ranking", "data-platform"), "product"),
}

RACK_ADDED_AT = LAST_MIDNIGHT - 9 * DAY + 10 * HOUR  # vision and speech get its quota
V100_STOPPED_AT = LAST_MIDNIGHT - 2 * DAY + 9 * HOUR
ROBOTICS_ADDED_AT = LAST_MIDNIGHT - DAY + 11 * HOUR
NODE_CORDONED_AT = LAST_MIDNIGHT + 6 * HOUR + 40 * MINUTE
NOTEBOOK_QUOTA_RAISED_AT = LAST_MIDNIGHT + 9 * HOUR + 15 * MINUTE  # taken from ranking
BACKFILL_STOPPED_AT = LAST_MIDNIGHT + 10 * HOUR + 30 * MINUTE
CHANGE_TIMES = (
    *(START, RACK_ADDED_AT, V100_STOPPED_AT, ROBOTICS_ADDED_AT),
    *(NODE_CORDONED_AT, NOTEBOOK_QUOTA_RAISED_AT, BACKFILL_STOPPED_AT),
)
OUTAGE = range(LAST_MIDNIGHT + 3 * HOUR + 10 * MINUTE, LAST_MIDNIGHT + 3 * HOUR + 55 * MINUTE)

_LEASE_NAME = "c1f6bfd2.kueue.x-k8s.io"
_CORES_PER_GPU, _GIB_PER_GPU = 12, 96  # of nodes and quotas; jobs request less, so GPUs are the scarce resource
_RECLAIM = {"withinClusterQueue": "LowerPriority", "reclaimWithinCohort": "Any"}
# By namespace, and then by the name of the LocalQueue.
_CLUSTER_QUEUES = {
    "llm-pretraining": {"batch": "language", "cloud": "cloud-burst"},
    "llm-finetuning": {"batch": "language", "evals": "evaluation"},
    "vision": {"batch": "vision", "cloud": "cloud-burst", "shared": "language"},
    "speech": {"batch": "speech", "v100": "legacy-v100"},
    "ranking": {"batch": "ranking", "experiments": "ranking-experiments"},
    "data-platform": {"batch": "data-platform", "backfill": "data-platform"},
    "notebooks": {"default": "notebooks"},
    "robotics": {"batch": "robotics"},
}


def list_config_objects(now: int) -> list[JsonObject]:
    queues = {queue["metadata"]["name"]: queue for queue in _iter_cluster_queues(now)}
    return [*_iter_kueue_objects(), *_iter_nodes(now), *queues.values(), *_iter_namespace_objects(now, queues)]


def build_lease(renewed_at: int) -> JsonObject:
    spec = {"renewTime": format_rfc3339(renewed_at), "leaseDurationSeconds": 15}
    return build_object("coordination.k8s.io/v1", "Lease", _LEASE_NAME, "kueue-system", spec=spec)


def _iter_kueue_objects() -> Iterator[JsonObject]:
    config = {
        "apiVersion": "config.kueue.x-k8s.io/v1beta2",
        "leaderElection": {"leaderElect": True, "resourceName": _LEASE_NAME},
        "integrations": {"frameworks": ["batch/job", "pod", "deployment", "statefulset"]},
        "fairSharing": {"preemptionStrategies": ["LessThanOrEqualToFinalShare", "LessThanInitialShare"]},
    }
    data = {"controller_manager_config.yaml": json.dumps(config)}
    yield build_object("v1", "ConfigMap", "kueue-manager-config", "kueue-system", data=data)
    template = {"spec": {"containers": [{"name": "manager", "image": "registry.example.com/kueue:v0.19.2"}]}}
    yield build_object(
        *("apps/v1", "Deployment", "kueue-controller-manager", "kueue-system"),
        metadata={"labels": DEPLOYMENT_LABELS},
        spec={"template": template},
        status={"readyReplicas": 1},
    )
    for name, value in PRIORITIES.items():
        yield build_object(KUEUE_API, "WorkloadPriorityClass", name, value=value)
    for name, value in (("system-cluster-critical", 2_000_000_000), ("system-node-critical", 2_000_001_000)):
        yield build_object("scheduling.k8s.io/v1", "PriorityClass", name, value=value)
    levels = [{"nodeLabel": label} for label in (BLOCK_LABEL, RACK_LABEL, HOSTNAME_LABEL)]
    yield build_object(KUEUE_API, "Topology", TOPOLOGY, spec={"levels": levels})
    flavors: dict[str, JsonObject] = {"h100": {"topologyName": TOPOLOGY}, "spot-h100": {"nodeTaints": [SPOT_TAINT]}}
    for name in ("h100", "l4", "v100", "cpu", "spot-h100"):
        spec = {"nodeLabels": {POOL_LABEL: name}} | flavors.get(name, {})
        yield build_object(KUEUE_API, "ResourceFlavor", name, spec=spec)
    yield build_object(
        *(KUEUE_API, "AdmissionCheck", BUDGET_CHECK),
        spec={"controllerName": "example.com/budget"},
        status=_build_active_status(True, INSTALLED_AT, "Active", "The budget service is reachable"),
    )
    for name, weight in (("company", 1), ("research", 2), ("product", 1)):
        spec = {"parentName": PARENT_COHORTS.get(name, ""), "fairSharing": {"weight": weight}}
        yield build_object(KUEUE_API, "Cohort", name, spec=spec)


def _iter_nodes(now: int) -> Iterator[JsonObject]:
    for block, rack, index in product("ab", (1, 2, 3), (1, 2, 3, 4)):
        name, created_at = f"h100-{block}{rack}-{index}", RACK_ADDED_AT if (block, rack) == ("b", 3) else INSTALLED_AT
        if now >= created_at:
            labels = {BLOCK_LABEL: f"block-{block}", RACK_LABEL: f"rack-{block}{rack}"}
            is_cordoned = name == "h100-b2-3" and now >= NODE_CORDONED_AT
            yield _build_node(name, "h100", _build_gpu_resources(8), labels, created_at, is_cordoned)
    for pool, count, resources in (
        ("l4", 8, _build_gpu_resources(4)),
        ("v100", 2, _build_gpu_resources(4)),
        ("cpu", 6, _build_cpu_resources(64)),
    ):
        for index in range(1, count + 1):
            zone = {"topology.kubernetes.io/zone": f"zone-{'ba'[index % 2]}"}
            yield _build_node(f"{pool}-{index}", pool, resources, zone)


def _build_node(
    name: str,
    pool: str,
    resources: JsonObject,
    labels: JsonObject,
    created_at: int = INSTALLED_AT,
    is_cordoned: bool = False,
) -> JsonObject:
    taints = [{"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}] if is_cordoned else []
    return build_object(
        *("v1", "Node", name),
        created_at=created_at,
        metadata={"labels": {HOSTNAME_LABEL: name, POOL_LABEL: pool} | labels},
        spec={"unschedulable": is_cordoned, "taints": taints},
        status={"allocatable": resources | {"pods": "110"}, "conditions": [build_condition("Ready", True, created_at)]},
    )


def _build_gpu_resources(gpu_count: int) -> JsonObject:
    return {GPU: str(gpu_count), "cpu": str(gpu_count * _CORES_PER_GPU), "memory": f"{gpu_count * _GIB_PER_GPU}Gi"}


def _build_cpu_resources(core_count: int) -> JsonObject:
    return {"cpu": str(core_count), "memory": f"{core_count * 4}Gi"}


def _iter_cluster_queues(now: int) -> Iterator[JsonObject]:
    has_new_rack, has_moved_quota = now >= RACK_ADDED_AT, now >= NOTEBOOK_QUOTA_RAISED_AT
    language_teams = {"matchLabels": {"team": "llm"}}
    yield _build_queue("language", {"h100": 96}, weight=2, preemption=_RECLAIM, namespaceSelector=language_teams)
    yield _build_queue("vision", {"h100": 48 if has_new_rack else 24, "l4": 4}, preemption=_RECLAIM)
    yield _build_queue("speech", {"h100": 24 if has_new_rack else 16, "l4": 8}, preemption=_RECLAIM)
    yield _build_queue("ranking", {"h100": 24, "l4": 8 if has_moved_quota else 10}, preemption=_RECLAIM)
    yield _build_queue("data-platform", {"cpu": 384}, queueingStrategy="StrictFIFO")
    yield _build_queue("evaluation", {"l4": 4}, queueingStrategy="StrictFIFO")
    yield _build_queue("notebooks", {"l4": 8 if has_moved_quota else 6})
    checks = {"admissionChecks": [{"name": BUDGET_CHECK}]}
    yield _build_queue("cloud-burst", {"spot-h100": 64}, admissionChecksStrategy=checks)
    legacy = _build_queue("legacy-v100", {"v100": 8})
    if now >= V100_STOPPED_AT:
        legacy["spec"]["stopPolicy"] = "Hold"
        legacy["status"] = _build_active_status(
            False, V100_STOPPED_AT, "Stopped", "Can't admit new workloads: is stopped."
        )
    yield legacy
    if now >= ROBOTICS_ADDED_AT:
        message = "Can't admit new workloads: references missing ResourceFlavor(s): l40s."
        status = _build_active_status(False, ROBOTICS_ADDED_AT, "FlavorNotFound", message)
        yield _build_queue("robotics", {"l40s": 8}, created_at=ROBOTICS_ADDED_AT) | {"status": status}


def _build_queue(
    name: str, sizes: dict[str, int], weight: int = 1, created_at: int = INSTALLED_AT, **spec: Any
) -> JsonObject:
    """`sizes` has the GPUs of each flavor, or the cores of the flavor "cpu"."""
    build_resources = _build_cpu_resources if "cpu" in sizes else _build_gpu_resources
    flavors = [
        {
            "name": flavor,
            "resources": [{"name": key, "nominalQuota": quota} for key, quota in build_resources(size).items()],
        }
        for flavor, size in sizes.items()
    ]
    defaults = {
        "cohortName": PARENT_COHORTS.get(name, ""),
        "namespaceSelector": {},
        "queueingStrategy": "BestEffortFIFO",
        "resourceGroups": [{"coveredResources": list(build_resources(0)), "flavors": flavors}],
        "fairSharing": {"weight": weight},
    }
    status = _build_active_status(True, created_at, "Ready", "Can admit new workloads")
    return build_object(KUEUE_API, "ClusterQueue", name, created_at=created_at, spec=defaults | spec, status=status)


def _iter_namespace_objects(now: int, queues: dict[str, JsonObject]) -> Iterator[JsonObject]:
    for namespace, queue_names in _CLUSTER_QUEUES.items():
        created_at = ROBOTICS_ADDED_AT if namespace == "robotics" else INSTALLED_AT
        if now < created_at:
            continue
        labels = {"kubernetes.io/metadata.name": namespace, "team": namespace.partition("-")[0]}
        yield build_object("v1", "Namespace", namespace, created_at=created_at, metadata={"labels": labels})
        for name, queue_name in queue_names.items():
            spec, status = {"clusterQueue": queue_name}, _build_local_queue_status(queues.get(queue_name))
            if name == "backfill" and now >= BACKFILL_STOPPED_AT:
                spec["stopPolicy"] = "Hold"
                status = _build_active_status(False, BACKFILL_STOPPED_AT, "Stopped", "LocalQueue is stopped")
            yield build_object(KUEUE_API, "LocalQueue", name, namespace, created_at, spec=spec, status=status)
    default = {"memory": "16Gi"}
    limits = [{"type": "Container", "max": {"memory": "256Gi"}, "default": default, "defaultRequest": default}]
    yield build_object("v1", "LimitRange", "container-limits", "speech", spec={"limits": limits})


def _build_local_queue_status(cluster_queue: JsonObject | None) -> JsonObject:
    refusal = "Can't submit new workloads to clusterQueue"
    if cluster_queue is None:
        return _build_active_status(False, INSTALLED_AT, "ClusterQueueDoesNotExist", refusal)
    [active] = cluster_queue["status"]["conditions"]
    if active["status"] == "True":
        return {"conditions": [active | {"message": "Can submit new workloads to localQueue"}]}
    return {"conditions": [active | {"reason": "ClusterQueueIsInactive", "message": refusal}]}


def _build_active_status(is_active: bool, timestamp: int, reason: str, message: str) -> JsonObject:
    return {"conditions": [build_condition("Active", is_active, timestamp, reason, message)]}

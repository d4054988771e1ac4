"""Seeded random cohort trees and jobs."""

import random

from tests.harness.crds import KUEUE_GROUP, get_minor_version

FLAVORS = ("first", "second", "third")
PRIORITY_CLASSES = {"low": 1, "medium": 50, "high": 900}
_RESOURCES = ("cpu", "memory")


class TreeGenerator:
    """Builds the objects of one namespace. Two generators with equal seeds differ only in `namespace`."""

    def __init__(self, cluster, namespace: str, seed: str, fair_sharing: bool) -> None:
        self.namespace = namespace
        self._cluster, self._fair_sharing = cluster, fair_sharing
        self._minor_version = get_minor_version(cluster.release)
        self._random = random.Random(seed)
        self._flavors = FLAVORS[: self._random.randint(1, len(FLAVORS))]
        self._local_queues = [f"queue-{index}" for index in range(self._random.randint(2, 4))]

    def build_queue_objects(self) -> list[dict]:
        build_object, objects, cohorts = self._cluster.build_kueue_object, [], [self.namespace]
        if self._minor_version >= 13:  # earlier releases serve Cohort only as v1alpha1
            for index in range(self._random.randint(0, 2)):
                spec = {"parentName": self._random.choice(cohorts), **self._build_weight()}
                if self._random.random() < 0.3:
                    spec["resourceGroups"] = [self._build_resource_group()]
                cohorts.append(f"{self.namespace}-cohort-{index}")
                objects.append(build_object("Cohort", cohorts[-1], spec=spec))
        for local_queue in self._local_queues:
            name = f"{self.namespace}-{local_queue}"
            spec = {
                "cohortName" if self._minor_version >= 15 else "cohort": self._random.choice(cohorts),
                "namespaceSelector": {},
                "queueingStrategy": "StrictFIFO" if self._random.random() < 0.2 else "BestEffortFIFO",
                "resourceGroups": [self._build_resource_group()],
                "preemption": self._build_preemption(),
                "flavorFungibility": self._build_fungibility(),
                **self._build_weight(),
            }
            objects.append(build_object("ClusterQueue", name, spec=spec))
            objects.append(build_object("LocalQueue", local_queue, self.namespace, spec={"clusterQueue": name}))
        return objects

    def build_job(self, round_index: int) -> dict:
        """Early jobs favour the first queue and low priorities, so that later ones find borrowers to preempt."""
        rng, is_early = self._random, round_index < 3
        labels = {
            f"{KUEUE_GROUP}/queue-name": rng.choice(self._local_queues[: 1 if is_early else None]),
            f"{KUEUE_GROUP}/priority-class": rng.choice(list(PRIORITY_CLASSES)[: 2 if is_early else None]),
        }
        pod_count = rng.randint(1, 3)
        is_partial = pod_count > 1 and rng.random() < 0.2
        annotations = {f"{KUEUE_GROUP}/job-min-parallelism": "1"} if is_partial else {}
        requests = {"cpu": str(rng.randint(1, 3)), "memory": str(rng.randint(1, 2))}
        pod = {"restartPolicy": "Never", "containers": [{"name": "main", "image": "runner"}]}
        pod["containers"][0]["resources"] = {"requests": requests}
        if rng.random() < 0.15:
            pod["nodeSelector"] = {"flavor": rng.choice(self._flavors)}
        metadata = {"name": f"job-{round_index}", "namespace": self.namespace}
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": metadata | {"labels": labels, "annotations": annotations},
            "spec": {"suspend": True, "parallelism": pod_count, "completions": pod_count, "template": {"spec": pod}},
        }

    def _build_weight(self) -> dict:
        weight = self._random.choice(["0", "750m", "1", "1", "1", "2", "4"])
        return {"fairSharing": {"weight": weight}} if self._fair_sharing else {}

    def _build_resource_group(self) -> dict:
        flavors = [{"name": name, "resources": list(map(self._build_quota, _RESOURCES))} for name in self._flavors]
        return {"coveredResources": list(_RESOURCES), "flavors": flavors}

    def _build_quota(self, resource: str) -> dict:
        nominal = self._random.randint(0, 7) if resource == "cpu" else self._random.randint(2, 12)
        limits = {"borrowingLimit": self._random.randint(0, 8), "lendingLimit": self._random.randint(0, nominal)}
        limits = {field: limit for field, limit in limits.items() if self._random.random() < 0.15}
        return {"name": resource, "nominalQuota": nominal, **limits}

    def _build_preemption(self) -> dict:
        rng = self._random
        preemption = {
            "withinClusterQueue": rng.choice(["Never", "LowerPriority", "LowerOrNewerEqualPriority"]),
            "reclaimWithinCohort": rng.choices(["Never", "LowerPriority", "Any"], [1, 2, 3])[0],
        }
        if preemption["reclaimWithinCohort"] != "Never" and rng.random() < 0.35:
            threshold = rng.choice([None, PRIORITY_CLASSES["low"]])
            preemption["borrowWithinCohort"] = {"policy": "LowerPriority", "maxPriorityThreshold": threshold}
        return preemption

    def _build_fungibility(self) -> dict:
        is_v1beta2 = self._minor_version >= 15
        fungibility = {
            field: self._random.choice(["TryNextFlavor", "MayStopSearch" if is_v1beta2 else v1beta1_value])
            for field, v1beta1_value in (("whenCanBorrow", "Borrow"), ("whenCanPreempt", "Preempt"))
        }
        if is_v1beta2 and set(fungibility.values()) == {"TryNextFlavor"}:
            preferences = [None, "BorrowingOverPreemption", "PreemptionOverBorrowing"]
            fungibility["preference"] = self._random.choice(preferences)
        return fungibility

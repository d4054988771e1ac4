"""Generates continuous job creations, admissions, completions and deletions, as a cluster with Kueue would."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import requests

from tests.harness import ApiError, make_unique_name, wait_until

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
PRIORITY_CLASS_LABEL = "kueue.x-k8s.io/priority-class"
CONTAINER = {"name": "main", "image": "busybox", "resources": {"requests": {"cpu": "1"}}}
POD_TEMPLATE = {"spec": {"restartPolicy": "Never", "containers": [CONTAINER]}}


def build_true_conditions(*condition_types: str) -> list[dict]:
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return [
        {"type": name, "status": "True", "reason": name, "message": "", "lastTransitionTime": now}
        for name in condition_types
    ]


def build_object_reference(item: dict) -> dict:
    metadata = item["metadata"]
    return {"apiVersion": item["apiVersion"], "kind": item["kind"], "name": metadata["name"], "uid": metadata["uid"]}


class Tenant:
    """A namespace with its own LocalQueue and ClusterQueue, which has a quota of 2 CPUs."""

    def __init__(self, cluster) -> None:
        self.cluster = cluster
        self.name = cluster.create_namespace()
        flavors = [{"name": self.name, "resources": [{"name": "cpu", "nominalQuota": "2"}]}]
        spec = {"namespaceSelector": {}, "resourceGroups": [{"coveredResources": ["cpu"], "flavors": flavors}]}
        cluster.create(cluster.build_kueue_object("ResourceFlavor", self.name))
        self.cluster_queue = cluster.create(cluster.build_kueue_object("ClusterQueue", self.name, spec=spec))
        cluster.create(cluster.build_kueue_object("LocalQueue", "main", self.name, spec={"clusterQueue": self.name}))

    def create_job(self, name: str, priority_class: str = "") -> dict:
        labels = {QUEUE_LABEL: "main"} | ({PRIORITY_CLASS_LABEL: priority_class} if priority_class else {})
        metadata = {"name": name, "namespace": self.name, "labels": labels}
        spec = {"suspend": True, "template": POD_TEMPLATE}
        return self.cluster.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})

    def create_workload(self, job: dict, **spec) -> dict:
        spec |= {"queueName": "main", "podSets": [{"name": "main", "count": 1, "template": POD_TEMPLATE}]}
        workload = self.cluster.build_kueue_object("Workload", f"job-{job['metadata']['name']}", self.name, spec=spec)
        workload["metadata"]["ownerReferences"] = [build_object_reference(job) | {"controller": True}]
        return self.cluster.create(workload)

    def create_pod(self, name: str, **metadata) -> dict:
        metadata |= {"name": name, "namespace": self.name}
        spec = POD_TEMPLATE["spec"] | {"nodeName": "node"}
        return self.cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})

    def create_event(self, involved_object: dict) -> dict:
        metadata = {"name": make_unique_name("event"), "namespace": self.name}
        fields = {"type": "Warning", "reason": "Noticed", "message": "Something happened."}
        reference = build_object_reference(involved_object) | {"namespace": self.name}
        return self.cluster.create(
            {"apiVersion": "v1", "kind": "Event", "metadata": metadata, "involvedObject": reference, **fields}
        )

    def admit_workload(self, workload: dict) -> None:
        assignment = {"name": "main", "count": 1, "flavors": {"cpu": self.name}, "resourceUsage": {"cpu": "1"}}
        admission = {"clusterQueue": self.name, "podSetAssignments": [assignment]}
        self.cluster.set_status(
            workload, {"admission": admission, "conditions": build_true_conditions("QuotaReserved", "Admitted")}
        )

    def finish_workload(self, workload: dict) -> None:
        self.cluster.set_status(
            workload, {"conditions": build_true_conditions("QuotaReserved", "Admitted", "Finished")}
        )


class TrafficGenerator:
    """Cycles jobs through their lifecycle. It reuses 12 names, so objects are often recreated with a new UID."""

    def __init__(self, cluster) -> None:
        self.tenant = Tenant(cluster)
        self.change_count = 0
        self._random = random.Random(0)
        self._lifecycles = {}

    @contextmanager
    def generate_changes(self):
        """Apply changes in a background thread, starting before the block and ending after it."""
        stopped = threading.Event()

        def apply_changes():
            while not stopped.wait(0.04):
                self._apply_next_change()

        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(apply_changes)
            try:
                self.wait_for_changes()
                yield
                self.wait_for_changes()
            finally:
                stopped.set()
                future.result()

    def wait_for_changes(self, count: int = 8) -> None:
        expected_count = self.change_count + count
        wait_until(lambda: self.change_count >= expected_count)

    def _apply_next_change(self) -> None:
        name = f"train-{self._random.randrange(12)}"
        lifecycle = self._lifecycles.pop(name, None) or self._iter_lifecycle(name)
        with suppress(StopIteration, ApiError, requests.RequestException):
            next(lifecycle)
            self._lifecycles[name] = lifecycle
            self.change_count += 1

    def _iter_lifecycle(self, name: str):
        """Take job `name` from creation to completion, with one change per iteration."""
        tenant, cluster = self.tenant, self.tenant.cluster
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "namespace": tenant.name}}
        for predecessor in filter(
            cluster.exists, [cluster.build_kueue_object("Workload", f"job-{name}", tenant.name), job]
        ):
            cluster.delete(predecessor)
        job = tenant.create_job(name)
        yield
        workload = tenant.create_workload(job)
        yield
        tenant.create_event(job)
        yield
        tenant.admit_workload(workload)
        yield
        tenant.finish_workload(workload)
        yield

"""Submits random jobs to a real Kueue, and records its decisions.

Kueue's result can depend on map iteration order and on races between its controllers. So each tree is built in two
namespaces, and is dropped once they differ.
"""

import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime

from tests.differential.generator import FLAVORS, PRIORITY_CLASSES, TreeGenerator
from tests.harness.crds import get_kueue_api_version

_STABLE_SECONDS = 3  # above Kueue's batching period for requeueing inadmissible Workloads
_STEADY_STATE_TIMEOUT_SECONDS = 30
_PREEMPTOR_UID = re.compile(r"accommodate a workload \(UID: ([\w-]+)")
_KUEUE_KINDS = ("ResourceFlavor", "WorkloadPriorityClass", "Cohort", "ClusterQueue", "LocalQueue", "Workload")
_OTHER_KINDS = (("v1", "Namespace"), ("v1", "ConfigMap"), ("apps/v1", "Deployment"), ("batch/v1", "Job"))


def _get_job_name(workload: dict) -> str:
    return workload["metadata"]["ownerReferences"][0]["name"]


def _is_condition_true(workload: dict, condition_type: str) -> bool:
    conditions = workload.get("status", {}).get("conditions", ())
    return any(item["type"] == condition_type and item["status"] == "True" for item in conditions)


def _get_assignments(workload: dict) -> list[dict]:
    return workload.get("status", {}).get("admission", {}).get("podSetAssignments", [])


class Recorder:
    def __init__(self, cluster, seed: int, tree_count: int, fair_sharing: bool) -> None:
        self._cluster = cluster
        self._pairs = [
            [TreeGenerator(cluster, f"{role}-{index}", f"{seed}:{index}", fair_sharing) for role in ("tree", "copy")]
            for index in range(tree_count)
        ]
        self._jobs: dict[tuple[str, str], dict] = {}  # by namespace and name
        self._workloads: dict[str, dict[str, dict]] = {}  # by namespace and job name
        self._unsteady_namespaces: set[str] = set()

    def record_rounds(self, round_count: int) -> Iterator[dict]:
        """Each round submits one job to every tree, and then deletes the pending jobs."""
        self._create_queues()
        for round_index in range(round_count):
            items, taken_at = self._list_objects(), datetime.now(UTC).isoformat()
            jobs = {tree.namespace: tree.build_job(round_index) for pair in self._pairs for tree in pair}
            for namespace, job in jobs.items():
                self._jobs[namespace, job["metadata"]["name"]] = self._cluster.create(job)
            self._wait_for_steady_state()
            victims = self._list_victims()
            cases = []
            for pair in self._pairs:
                decision, other_decision = (self._get_decision(jobs[tree.namespace], victims) for tree in pair)
                if decision and decision == other_decision:
                    cases.append({"object": jobs[pair[0].namespace], **decision})
            if cases:
                yield {"at": taken_at, "items": items, "cases": cases}
            self._pairs = list(filter(self._is_consistent, self._pairs))
            self._delete_pending_jobs()

    def _create_queues(self) -> None:
        cluster = self._cluster
        for name in FLAVORS:
            cluster.create(cluster.build_kueue_object("ResourceFlavor", name, spec={"nodeLabels": {"flavor": name}}))
        for name, value in PRIORITY_CLASSES.items():
            cluster.create(cluster.build_kueue_object("WorkloadPriorityClass", name, value=value))
        for tree in (tree for pair in self._pairs for tree in pair):
            cluster.create_namespace(tree.namespace)
            for item in tree.build_queue_objects():
                cluster.create(item)
        cluster.wait_for_kueue()

    def _list_objects(self) -> list[dict]:
        kueue_kinds = [(get_kueue_api_version(self._cluster.release, kind), kind) for kind in _KUEUE_KINDS]
        items = [item for kind in (*_OTHER_KINDS, *kueue_kinds) for item in self._cluster.list_objects(*kind)]
        for item in items:
            item["metadata"].pop("managedFields", None)
        excluded_prefixes = ("copy-", "kube-")
        return [
            item
            for item in items
            if not item["metadata"].get("namespace", item["metadata"]["name"]).startswith(excluded_prefixes)
        ]

    def _wait_for_steady_state(self) -> None:
        """Wait until no Workload changes. A namespace that still changes at the timeout is in a preemption loop."""
        started_at = time.monotonic()
        changed_at, states = dict.fromkeys(self._workloads, started_at), {}
        while True:
            self._workloads = defaultdict(dict)
            for workload in self._cluster.list_objects(self._cluster.api_version, "Workload"):
                self._workloads[workload["metadata"]["namespace"]][_get_job_name(workload)] = workload
            now = time.monotonic()
            for namespace in {*self._workloads, *(namespace for namespace, _ in self._jobs)}:
                workloads = self._workloads[namespace]
                state = json.dumps({name: item.get("status", {}).get("conditions") for name, item in workloads.items()})
                is_complete = workloads.keys() == {name for other, name in self._jobs if other == namespace}
                is_evicting = any(_get_assignments(w) and _is_condition_true(w, "Evicted") for w in workloads.values())
                if state != states.get(namespace) or is_evicting or not is_complete:
                    states[namespace], changed_at[namespace] = state, now
            unsteady = {namespace for namespace, at in changed_at.items() if now - at < _STABLE_SECONDS}
            if not unsteady or now - started_at > _STEADY_STATE_TIMEOUT_SECONDS:
                self._unsteady_namespaces |= unsteady
                return
            time.sleep(0.5)

    def _list_victims(self) -> dict[str, set[str]]:
        """Return the names of the preempted Workloads by the UID of their preemptor."""
        victims = defaultdict(set)
        for event in self._cluster.list_objects("v1", "Event", fieldSelector="reason=Preempted"):
            if match := _PREEMPTOR_UID.search(event["message"]):
                victims[match[1]].add(event["involvedObject"]["name"])
        return victims

    def _get_decision(self, job: dict, victims: dict[str, set[str]]) -> dict | None:
        """Return None if the steady state does not show the job's first admission."""
        namespace = job["metadata"]["namespace"]
        workloads = self._workloads[namespace]
        workload = workloads.get(job["metadata"]["name"])
        if not workload or namespace in self._unsteady_namespaces:
            return None
        if any(item["type"] == "Evicted" for item in workload.get("status", {}).get("conditions", ())):
            return None
        victim_names = victims[workload["metadata"]["uid"]]
        if not (assignments := _get_assignments(workload)):
            return None if victim_names else {"starts": False}
        return {
            "starts": True,
            "flavors": {item["name"]: sorted(set(item["flavors"].values())) for item in assignments},
            "partial": assignments[0]["count"] < job["spec"]["parallelism"],
            "victims": sorted(name for name, item in workloads.items() if item["metadata"]["name"] in victim_names),
        }

    def _is_consistent(self, pair: list[TreeGenerator]) -> bool:
        first, second = (
            {name: _get_assignments(workload) for name, workload in self._workloads[tree.namespace].items()}
            for tree in pair
        )
        return first == second and not any(tree.namespace in self._unsteady_namespaces for tree in pair)

    def _delete_pending_jobs(self) -> None:
        """Also delete every job of a dropped tree, which ends its preemption loop."""
        namespaces = {tree.namespace for pair in self._pairs for tree in pair}
        for namespace, name in list(self._jobs):
            if namespace not in namespaces or not _get_assignments(self._workloads[namespace][name]):
                path = self._cluster.get_object_path(self._jobs.pop((namespace, name)))
                self._cluster.request("DELETE", path, params={"propagationPolicy": "Background"})
        self._wait_for_steady_state()
        self._pairs = list(filter(self._is_consistent, self._pairs))

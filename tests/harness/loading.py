"""Loads a recording into a running API server."""

import copy
import gzip
import json
import time
from pathlib import Path

from tests.harness.environment import ROOT

# Owners are created before their dependents. Limits come last, or they would mutate or reject the recorded pods.
_FIRST_KINDS = ("CustomResourceDefinition", "Namespace", "PriorityClass", "RuntimeClass")
_LAST_KINDS = ("ReplicaSet", "Job", "Pod", "Workload", "Event", "LimitRange", "ResourceQuota")
_JOB_UID = "kueue.x-k8s.io/job-uid"


def get_recording_path(name: str, file: str = "cluster.json.gz") -> Path:
    return ROOT / "tests/recordings" / name / file


def read_items(path: Path) -> list[dict]:
    return json.loads(gzip.decompress(path.read_bytes()))["items"]


def load_objects(cluster, items: list[dict], preserve_queue_order: bool = False) -> None:
    """Create the objects, with their statuses and owners. They get new UIDs and creation times.

    A Lease is left out: nothing would renew it, so Kueue would seem to have stopped. Creation times have a resolution
    of one second, so `preserve_queue_order` waits that long between the Workloads of a namespace.
    """
    order = (*_FIRST_KINDS, None, *_LAST_KINDS)

    def get_creation_order(item: dict) -> tuple[int, str]:
        kind = item["kind"] if item["kind"] in order else None
        return order.index(kind), item["metadata"].get("creationTimestamp", "")

    new_uids: dict[str, str] = {}
    last_workload_times: dict[str, float] = {}  # by namespace
    for item in sorted(items, key=get_creation_order):
        is_ordered = preserve_queue_order and item["kind"] == "Workload"
        if is_ordered:
            time.sleep(max(0, last_workload_times.get(item["metadata"]["namespace"], 0) + 1 - time.time()))
        if item["kind"] != "Lease" and not (item["kind"] in _FIRST_KINDS and cluster.exists(item)):
            created = cluster.create(_prepare_for_creation(item, new_uids))
            new_uids[item["metadata"].get("uid")] = created["metadata"]["uid"]
        if is_ordered:
            last_workload_times[item["metadata"]["namespace"]] = time.time()


def _prepare_for_creation(recorded: dict, new_uids: dict[str, str]) -> dict:
    item = copy.deepcopy(recorded)
    metadata = item["metadata"]
    for server_field in ("uid", "resourceVersion", "managedFields", "deletionTimestamp", "deletionGracePeriodSeconds"):
        metadata.pop(server_field, None)
    uid_fields = [(owner, "uid") for owner in metadata.get("ownerReferences", [])]
    uid_fields += [(item.get("involvedObject", {}), "uid"), (metadata.get("labels", {}), _JOB_UID)]
    for container, field in uid_fields:
        if field in container:
            container[field] = new_uids.get(container[field], container[field])
    if item["kind"] == "Job" and "selector" in item["spec"]:
        item["spec"]["manualSelector"] = True  # The recorded selector names the old UID.
    if item["kind"] in _FIRST_KINDS:
        item.pop("status", None)
    return item

"""Removes each recorded job from its cluster, checks its manifest, and compares the causes with the recording."""

import json
from datetime import datetime

import pytest
import yaml

from kueueui.cluster.files import read_manifests, read_snapshot
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.records.snapshot import Snapshot
from kueueui.simulation.check.runner import run_check
from tests.harness import ROOT, read_items

# Pre-admission causes, which depend only on the manifest and the cluster's configuration.
PREDICTABLE_CODES = set(
    """
    workload-priority-class-missing priority-class-missing queue-label-missing namespace-not-managed
    integration-disabled pod-group-incomplete prebuilt-workload-missing workload-invalid local-queue-missing
    local-queue-stopped cluster-queue-missing cluster-queue-stopped flavor-missing admission-check-missing
    admission-check-inactive topology-missing cohort-cycle namespace-not-allowed limit-range-violated
    requests-exceed-limits resource-not-covered exceeds-max-quota flavor-taint-untolerated flavor-selector-mismatch
    topology-no-fit admission-gated kueue-not-running
    """.split()  # noqa: SIM905
)
POD_GROUP_LABEL = "kueue.x-k8s.io/pod-group-name"


def get_labels(item):
    return item["metadata"].get("labels", {})


def find_manifests(expected_job, items):
    """Return the object that `expected_job` names or, for a pod group, all of the group's pods."""
    kind, namespace = expected_job["kind"], expected_job["namespace"]
    candidates = [item for item in items if (item["kind"], item["metadata"].get("namespace")) == (kind, namespace)]
    job = next(item for item in candidates if item["metadata"]["name"] == expected_job["name"])
    if POD_GROUP_LABEL not in get_labels(job):
        return [job]
    return [item for item in candidates if get_labels(item).get(POD_GROUP_LABEL) == get_labels(job)[POD_GROUP_LABEL]]


@pytest.mark.parametrize("name", ["defaults", "old-release", "configured", "controller-down", "random-trees"])
def test_check_predicts_recorded_causes(name):
    directory = ROOT / "tests/recordings" / name
    expected = yaml.load((directory / "expected.yaml").read_text(), yaml.CSafeLoader)
    items = read_items(directory / "cluster.json.gz")
    cluster = read_snapshot(
        [directory / "cluster.json.gz"], datetime.fromisoformat(expected["recorded_at"]).timestamp()
    )
    predictable_jobs = [job for job in expected["jobs"] if PREDICTABLE_CODES.intersection(job.get("causes", ()))]
    assert predictable_jobs
    for expected_job in predictable_jobs[:: 10 if name == "random-trees" else 1]:
        objects = find_manifests(expected_job, items)
        removed_uids = {item["metadata"]["uid"] for item in objects}
        remaining = [
            record
            for record in cluster.records
            if record.uid not in removed_uids
            and removed_uids.isdisjoint(owner.uid for owner in getattr(record, "owners", ()))
        ]
        manifests = read_manifests(json.dumps(objects).encode(), "job.json").records
        (verdict,) = run_check(
            diagnose_snapshot(Snapshot(remaining, cluster.now, cluster.coverage)), remaining, manifests
        ).jobs
        actual_codes = PREDICTABLE_CODES.intersection(cause.code for cause in verdict.causes)
        required_codes = PREDICTABLE_CODES.intersection(expected_job["causes"])
        if verdict.local_queue == "default" and "queue-label-missing" in required_codes:
            assert 'the queue "default"' in verdict.defaults[0]
            required_codes.remove("queue-label-missing")
        assert required_codes <= actual_codes <= required_codes.union(expected_job.get("also", ())), expected_job[
            "case"
        ]
        assert (verdict.kind, verdict.name) == (expected_job["kind"], expected_job["name"])

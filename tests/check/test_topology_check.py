"""Checks of jobs whose flavor has a Topology."""

from tests.builders import KUEUE_PREFIX, build_cluster_queue, build_job, build_object, build_pod_set, get_cause_codes
from tests.check.test_runner import check_job, check_manifests
from tests.diagnosis.test_topology import CLUSTER, QUOTA, RACK, build_holder


def build_rack_job(name="train", count=2, gpu=4, labels=None):
    metadata = {"annotations": {KUEUE_PREFIX + "podset-required-topology": RACK}}
    return build_job(name, build_pod_set(count, metadata=metadata, gpu=gpu), labels=labels)


def test_job_preempts_for_nodes_although_quota_is_free():
    queue = build_cluster_queue("pool", QUOTA, preemption={"withinClusterQueue": "LowerPriority"})
    protected = build_holder("protected", "r0-a")
    protected["spec"]["priority"] = 1000
    job = build_rack_job(labels={KUEUE_PREFIX + "priority-class": "high"})
    holders = [protected, build_holder("useless", "r0-b"), build_holder("victim", "r1-a")]
    verdict = check_job(job, *CLUSTER, queue, build_object("WorkloadPriorityClass", "high", value=100), *holders)
    assert (verdict.outlook, [ref.name for ref in verdict.preempts]) == ("starts", ["victim"])


def test_small_job_takes_best_fit_and_leaves_whole_rack():
    jobs = [build_rack_job("small", 1, 2), build_rack_job("first"), build_rack_job("second")]
    result = check_manifests(jobs, *CLUSTER, build_holder("holder", "r1-a"))
    assert [job.outlook for job in result.jobs] == ["starts", "starts", "waits"]
    assert get_cause_codes(result.jobs[2]) == ["topology-no-fit"]


def test_outlook_is_unknown_without_nodes():
    verdict = check_job(build_rack_job(), *CLUSTER, unread={"Node": "listing them is forbidden"})
    assert (verdict.outlook, get_cause_codes(verdict)) == ("unknown", ["unknown"])
    assert "Nodes that were not read" in verdict.summary

"""The check on what the API server and kube-scheduler do with a new job: namespaces, object counts and gates."""

import pytest

from tests.builders import build_job, build_local_queue, build_object, build_pod, build_pod_set, get_cause_codes
from tests.check.test_manifests import CONFIG, build_job_set, build_replicated, get_note
from tests.check.test_runner import QUEUE_LABELS, check_job, check_manifests, get_outlooks

GATED_SPEC = {"schedulingGates": [{"name": "example.com/license"}]}


def build_quota(key, hard, used=0, **spec):
    return build_object(
        "ResourceQuota", "counts", "team", spec={"hard": {key: hard}, **spec}, status={"used": {key: used}}
    )


def build_queued_pod(name="train", **options):
    return build_pod(name, labels=QUEUE_LABELS, **options)


@pytest.mark.parametrize(
    ("manifest", "key", "hard", "used", "expected_outlook", "expected_code"),
    [
        (build_job(), "count/jobs.batch", 5, 4, "starts", "awaiting-kueue"),
        (build_job(), "count/jobs.batch", 5, 5, "never", "manifest-invalid"),
        (build_job(queue=None, suspend=False), "count/jobs.batch", 0, 0, "never", "manifest-invalid"),
        (build_job(), "count/cronjobs.batch", 0, 0, "starts", "awaiting-kueue"),
        (build_job(), "count/workloads.kueue.x-k8s.io", 2, 2, "never", "workload-invalid"),
        (build_job(), "count/pods", 2, 2, "waits", "pod-creation-forbidden"),
        (build_job_set(), "count/jobsets.jobset.x-k8s.io", 1, 1, "never", "manifest-invalid"),
        (build_job_set(), "count/jobs.batch", 1, 1, "never", "pod-creation-forbidden"),
        (build_job_set(3), "pods", 4, 1, "starts", "awaiting-kueue"),
        (build_job_set(3), "pods", 4, 2, "waits", "pod-creation-forbidden"),
        (build_queued_pod(), "pods", 2, 1, "starts", "awaiting-kueue"),
        (build_queued_pod(), "pods", 2, 2, "never", "manifest-invalid"),
        (build_queued_pod(), "pods", 0, 0, "never", "pod-creation-forbidden"),
    ],
)
def test_object_count_quota_applies_to_the_job_and_its_objects(
    manifest, key, hard, used, expected_outlook, expected_code
):
    verdict = check_job(manifest, build_quota(key, hard, used))
    assert (verdict.outlook, get_cause_codes(verdict)) == (expected_outlook, [expected_code])


@pytest.mark.parametrize(
    ("key", "expected_outlook"), [("count/jobs.batch", "never"), ("pods", "waits"), ("requests.cpu", "waits")]
)
def test_earlier_manifests_consume_resource_quota(key, expected_outlook):
    manifests = [build_job(name) for name in "abc"]
    assert get_outlooks(manifests, build_quota(key, 3, used=1)) == ["starts", "starts", expected_outlook]


def test_deployment_counts_as_one_object_and_its_pods_wait_for_room():
    deployment = build_replicated("Deployment", replicas=3)
    assert get_outlooks([deployment], CONFIG, build_quota("pods", 2)) == ["starts", "starts", "waits"]
    assert get_outlooks([deployment], CONFIG, build_quota("count/deployments.apps", 1)) == ["starts"] * 3
    assert get_outlooks([deployment], CONFIG, build_quota("count/deployments.apps", 0)) == ["never"] * 3


def test_replaced_job_and_scoped_quota_do_not_limit_the_object_count():
    assert check_job(build_job(), build_job(), build_quota("count/jobs.batch", 1, 1)).outlook == "starts"
    assert check_job(build_job(), build_quota("count/jobs.batch", 0, scopes=["NotTerminating"])).outlook == "starts"


def test_job_that_would_run_with_some_of_its_pods_has_a_note():
    verdict = check_job(build_job(pod_set=build_pod_set(4)), build_quota("pods", 3, used=1))
    assert verdict.outlook == "starts"
    assert "only 2 of its 4 pods" in get_note(verdict, "pods-limited")


@pytest.mark.parametrize(
    "manifest", [build_job(namespace="taem"), build_job(queue=None, suspend=False, namespace="taem")]
)
def test_job_in_missing_namespace_never_starts(manifest):
    verdict = check_job(manifest)
    assert (verdict.outlook, verdict.causes[0].code) == ("never", "manifest-invalid")
    assert 'the namespace "taem" does not exist. Did you mean "team"?' in verdict.causes[0].message
    assert '"team"' not in check_job(manifest, is_visible=lambda name: name == "taem").causes[0].message


def test_namespace_is_missing_only_on_evidence():
    unmanaged_job, queue = build_job(queue=None, suspend=False, namespace="new"), build_local_queue(namespace="new")
    assert get_outlooks([unmanaged_job], unread={"Namespace": "forbidden"}) == ["starts"]
    assert get_outlooks([unmanaged_job], namespaces=("team",)) == ["starts"]
    assert get_outlooks([unmanaged_job], queue) == ["starts"]
    assert get_outlooks([queue, unmanaged_job]) == ["never"]
    assert get_outlooks([build_object("Namespace", "new"), queue, build_job(namespace="new")]) == ["starts"]


def test_job_in_terminating_namespace_never_starts():
    namespace = build_object("Namespace", "team")
    namespace["metadata"]["deletionTimestamp"] = namespace["metadata"]["creationTimestamp"]
    assert 'the namespace "team" is being deleted' in check_job(build_job(), namespace).summary


@pytest.mark.parametrize(
    "manifest",
    [
        build_job(pod_set=build_pod_set(spec=GATED_SPEC)),
        build_job(pod_set=build_pod_set(spec=GATED_SPEC), queue=None, suspend=False),
        build_job_set(pod_spec=GATED_SPEC),
        build_queued_pod(spec=GATED_SPEC),
    ],
)
def test_job_waits_for_a_scheduling_gate_that_is_not_kueues(manifest):
    verdict = check_job(manifest)
    assert (verdict.outlook, get_cause_codes(verdict)) == ("waits", ["pods-gated"])
    assert "example.com/license" in verdict.summary


def test_gated_job_holds_its_quota_and_reports_the_gate_behind_other_causes():
    manifests = [build_job(name, build_pod_set(cpu=8, spec=GATED_SPEC)) for name in "ab"]
    codes = list(map(get_cause_codes, check_manifests(manifests).jobs))
    assert codes == [["pods-gated"], ["quota-in-use", "pods-gated"]]

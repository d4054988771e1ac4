"""Devices, elastic jobs and usage-based order under a real Kueue, which the differential tests do not generate."""

import time

import pytest

from kueueui.diagnosis.feasibility import WorkloadShape, check_feasibility
from tests.builders import KUEUE_PREFIX, build_resource_group
from tests.harness import wait_until
from tests.harness.crds import get_minor_version
from tests.harness.environment import KUEUE_RELEASE
from tests.remedies.live import LiveCluster

DEVICE_API = "resource.k8s.io/v1"
EXTENDED_RESOURCE = "example.com/card"


@pytest.fixture(scope="module")
def live(module_start_kueue):
    if get_minor_version(KUEUE_RELEASE) < 19:
        pytest.skip("KUEUE_RELEASE is older than 0.19, which turns the last of these features on")
    config = {
        "resources": {"deviceClassMappings": [{"name": "cards", "deviceClassNames": ["card.example.com"]}]},
        "admissionFairSharing": {"usageHalfLifeTime": "10m", "usageSamplingInterval": "2s"},
    }
    cluster = module_start_kueue(config=config, flags=["--feature-gates=DRAExtendedResource=true"])
    cluster.create_node()
    return LiveCluster(cluster)


def create_device_job(cluster, namespace, name, request=None, claim=None, resources=None):
    """Create a Job that claims the template `name`, which has `request` if that is given."""
    if request:
        metadata, devices = {"name": name, "namespace": namespace}, {"requests": [{"name": "device", **request}]}
        template = {"metadata": metadata, "spec": {"spec": {"devices": devices}}}
        cluster.create({"apiVersion": DEVICE_API, "kind": "ResourceClaimTemplate", **template})
    spec = {
        "restartPolicy": "Never",
        "containers": [{"name": "main", "image": "runner", "resources": resources}],
    }
    if not resources:
        spec["resourceClaims"] = [{"name": "device", **(claim or {"resourceClaimTemplateName": name})}]
    return cluster.create_job(namespace, name, template={"spec": spec})


def test_devices_are_charged_and_refused_as_predicted(live):
    cluster, namespace = live.cluster, live.cluster.create_namespace()
    for name, spec in {"card.example.com": {"extendedResourceName": EXTENDED_RESOURCE}, "link.acme.io": {}}.items():
        cluster.create({"apiVersion": DEVICE_API, "kind": "DeviceClass", "metadata": {"name": name}, "spec": spec})
    cluster.create(cluster.build_kueue_object("ResourceFlavor", "cards"))
    cluster.create_queue(namespace, resourceGroups=[build_resource_group(cards={"cards": 4})])
    card = {"deviceClassName": "card.example.com"}
    holder = create_device_job(cluster, namespace, "holder", {"exactly": card | {"count": 3}})
    cluster.wait_for_workload(holder, Admitted=True)
    verdict = live.wait_for_verdict(namespace, "holder", "blocked", "pods-unschedulable")
    assert "no ResourceSlice publishes" in verdict.causes[0].message
    selectors = [{"cel": {"expression": 'device.driver == "absent.example.com"'}}]
    two_cards = {EXTENDED_RESOURCE: "2"}
    cases = {
        "claim": ({"request": {"exactly": card | {"count": 2}}}, "waiting", "quota-in-use"),
        "extended": ({"resources": {"limits": two_cards, "requests": two_cards}}, "waiting", "quota-in-use"),
        "large": ({"request": {"exactly": card | {"count": 5}}}, "blocked", "exceeds-max-quota"),
        "unmapped": ({"request": {"exactly": {"deviceClassName": "link.acme.io"}}}, "blocked", "device-class-unmapped"),
        "all": ({"request": {"exactly": card | {"allocationMode": "All"}}}, "blocked", "device-claim-unsupported"),
        "first": ({"request": {"firstAvailable": [card | {"name": "a"}]}}, "blocked", "device-claim-unsupported"),
        "shared": ({"claim": {"resourceClaimName": "shared"}}, "blocked", "device-claim-unsupported"),
        "missing": ({}, "blocked", "claim-template-missing"),
        "selected": ({"request": {"exactly": card | {"selectors": selectors}}}, "blocked", "devices-unavailable"),
    }
    for name, (options, state, code) in cases.items():
        workload = cluster.wait_for_workload(
            create_device_job(cluster, namespace, name, **options), QuotaReserved=False
        )
        (condition,) = (item for item in workload["status"]["conditions"] if item["type"] == "QuotaReserved")
        verdict = live.wait_for_verdict(namespace, name, state, code)
        assert code.startswith(("device", "claim")) == (condition["reason"] == "Inadmissible"), name
        if condition["reason"] != "Inadmissible":
            assert verdict.requests == {"cards": int(workload["status"]["resourceRequests"][0]["resources"]["cards"])}

    job = create_device_job(cluster, namespace, "limited", resources={"limits": two_cards})
    (reported,) = cluster.wait_for_workload(job, QuotaReserved=False)["status"]["resourceRequests"]
    engine = live.diagnose_namespace(namespace)
    shape = WorkloadShape(namespace, engine.get_pod_sets(job["metadata"]["uid"]))
    assert [name for name, _ in check_feasibility(engine.store, "", shape).requests] == list(reported["resources"])


def test_elastic_job_is_charged_the_difference(live):
    cluster, namespace = live.cluster, live.cluster.create_namespace()
    cluster.create_queue(namespace, cpu=6, queueingStrategy="StrictFIFO")
    holder = cluster.create_job(namespace, "holder", cpu=2)
    cluster.wait_for_workload(holder, Admitted=True)
    metadata = {"name": "elastic", "namespace": namespace, "labels": {KUEUE_PREFIX + "queue-name": "batch"}}
    metadata["annotations"] = {KUEUE_PREFIX + "elastic-job": "true"}
    container = {"name": "main", "image": "runner", "resources": {"requests": {"cpu": "1"}}}
    template = {"spec": {"restartPolicy": "Never", "containers": [container]}}
    spec = {"parallelism": 3, "completions": 100, "template": template}
    job = cluster.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})
    live.wait_for_verdict(namespace, "elastic", "running")

    cluster.patch(job, {"spec": {"parallelism": 5}})
    cluster.wait_for_workload(job, QuotaReserved=False)
    time.sleep(1)  # creation times have a resolution of one second, and a tie could put the follower first
    follower = cluster.create_job(namespace, "follower")
    cluster.wait_for_workload(follower)
    wait_until(lambda: live.wait_for_verdict(namespace, "follower", "waiting", "behind-queue-head").position == 2, 30)
    assert [note.code for note in live.wait_for_verdict(namespace, "elastic", "running").notes] == ["scale-up-waiting"]
    assert [verdict.name for verdict in live.list_verdicts(namespace)] == ["elastic", "follower", "holder"]

    cluster.patch(cluster.wait_for_workload(holder), {"spec": {"active": False}})
    cluster.wait_for_workload(follower, Admitted=True)
    verdict = live.wait_for_verdict(namespace, "elastic", "running")
    assert (verdict.requests, verdict.notes) == ({"cpu": 5}, ())


def test_first_position_is_admitted_first_under_usage_based_order(live):
    cluster, namespace = live.cluster, live.cluster.create_namespace()
    scope = {"admissionMode": "UsageBasedAdmissionFairSharing"}
    queue = cluster.create_queue(namespace, "heavy", cpu=2, admissionScope=scope)
    spec = {"clusterQueue": queue["metadata"]["name"]}
    cluster.create(cluster.build_kueue_object("LocalQueue", "light", namespace, spec=spec))
    holder = cluster.wait_for_workload(cluster.create_job(namespace, "holder", "heavy", cpu=2), Admitted=True)
    jobs = {}
    for name in "heavy", "light":
        jobs[name] = cluster.create_job(namespace, name, name, cpu=2)
        cluster.wait_for_workload(jobs[name])

    def get_positions():
        return {verdict.name: verdict.position for verdict in live.list_verdicts(namespace)}

    wait_until(lambda: get_positions() == {"holder": None, "light": 1, "heavy": 2}, 60, interval=0.5)
    cluster.patch(holder, {"spec": {"active": False}})
    cluster.wait_for_workload(jobs["light"], Admitted=True)
    # The position is withheld until the ClusterQueue's count of pending Workloads has caught up.
    wait_until(lambda: live.wait_for_verdict(namespace, "heavy", "waiting", "quota-in-use").position == 1, 30)


def test_jobs_of_a_held_queue_are_not_preempted(live):
    cluster, namespace = live.cluster, live.cluster.create_namespace()
    lender = cluster.create_queue(namespace, cpu=4, cohortName=namespace, preemption={"reclaimWithinCohort": "Any"})
    group = build_resource_group(**{lender["metadata"]["name"]: {"cpu": 0}})
    borrower = cluster.create_queue(namespace, "guest", cohortName=namespace, resourceGroups=[group])
    loan = cluster.create_job(namespace, "loan", "guest", cpu=4)
    cluster.wait_for_workload(loan, Admitted=True)
    cluster.patch(borrower, {"spec": {"stopPolicy": "Hold"}})
    probe = cluster.create_job(namespace, "probe", "guest", cpu=1)
    cluster.wait_for_workload(probe, QuotaReserved=False)

    owner = cluster.create_job(namespace, "owner", cpu=4)
    cluster.wait_for_workload(owner, QuotaReserved=False)
    assert live.wait_for_verdict(namespace, "owner", "waiting", "quota-in-use").preempts == ()
    assert live.wait_for_verdict(namespace, "loan", "running").evictions == 0

    cluster.patch(borrower, {"spec": {"stopPolicy": "None"}})
    cluster.wait_for_workload(owner, Admitted=True)

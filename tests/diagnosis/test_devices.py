"""Requests that depend on dynamic resource allocation."""

import pytest

from tests.builders import (
    GPU,
    assert_verdict,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_config,
    build_container,
    build_engine,
    build_installation,
    build_job,
    build_node,
    build_object,
    build_pod_set,
    build_resource_group,
    build_workload,
    diagnose_objects,
    get_cause_codes,
    get_verdict_text,
)
from tests.check.test_runner import check_job

CLASS_NAME = "gpu.example.com"
MAPPING = {"name": "accelerator", "deviceClassNames": [CLASS_NAME]}
UNREAD = dict.fromkeys(["DeviceClass", "ResourceClaimTemplate", "ResourceSlice"], "reading them is forbidden")


def build_device_class(name=CLASS_NAME, expression='device.driver == "gpu.example.com"', age=3600, **spec):
    return build_object("DeviceClass", name, age=age, spec={"selectors": [{"cel": {"expression": expression}}], **spec})


def build_slice(node="node-a", device_count=8, driver="gpu.example.com", **device):
    devices = [{"name": f"device-{index}", **device} for index in range(device_count)]
    return build_object(
        "ResourceSlice", f"{node}-{driver}", spec={"driver": driver, "nodeName": node, "devices": devices}
    )


def build_template(count=1, claim=None, request=None, **exactly):
    request = request or {"exactly": {"deviceClassName": CLASS_NAME, "count": count, **exactly}}
    devices = {"requests": [{"name": "device", **request}], **(claim or {})}
    return build_object("ResourceClaimTemplate", "devices", "team", spec={"spec": {"devices": devices}})


def build_claiming_pod_set(count=1, **claim):
    claims = [{"name": "device", **(claim or {"resourceClaimTemplateName": "devices"})}]
    return build_pod_set(count, spec={"resourceClaims": claims}, cpu=1)


def build_rejected_workload(message):
    conditions = [build_condition(name, False, "Inadmissible", message) for name in ("QuotaReserved", "Requeued")]
    return build_workload("train", build_claiming_pod_set(), status={"conditions": conditions})


def build_reported_workload(resource):
    status = {"resourceRequests": [{"name": "main", "resources": {resource: "1"}}]}
    return build_workload("train", build_pod_set(gpu=1), status=status)


CLUSTER = [
    build_installation("0.19.2"),
    build_config(resources={"deviceClassMappings": [MAPPING]}),
    build_cluster_queue("pool", build_resource_group(standard={"cpu": 100, "accelerator": 4})),
    build_device_class(extendedResourceName=GPU),
    build_slice(),
]
CLAIMING_JOB = build_job(pod_set=build_claiming_pod_set())
CLAIMING_WORKLOAD = build_workload("train", build_claiming_pod_set())


@pytest.mark.parametrize(("pod_count", "expected_outlook"), [(1, "starts"), (2, "waits"), (3, "never")])
def test_claim_template_is_charged_for_each_pod(pod_count, expected_outlook):
    holder = build_admitted_workload("holder", accelerator=1)
    verdict = check_job(build_job(pod_set=build_claiming_pod_set(pod_count)), *CLUSTER, holder, build_template(2))
    assert (verdict.outlook, verdict.requests["accelerator"]) == (expected_outlook, 2 * pod_count)


def test_v1beta1_template_has_its_fields_on_the_request():
    template = build_template(request={"deviceClassName": CLASS_NAME, "count": 3})
    template["apiVersion"] = "resource.k8s.io/v1beta1"
    assert diagnose_objects(*CLUSTER, template, CLAIMING_WORKLOAD).requests["accelerator"] == 3


def test_extended_resource_is_charged_under_its_mapped_name_despite_exclusions():
    config = build_config(resources={"deviceClassMappings": [MAPPING], "excludeResourcePrefixes": ["nvidia.com"]})
    pod_set = build_pod_set(spec={"initContainers": [build_container("setup", sidecar=True, gpu=1)]}, gpu=2)
    assert diagnose_objects(*CLUSTER, config, build_workload("train", pod_set)).requests == {"accelerator": 2}


@pytest.mark.parametrize(
    "change",
    [build_device_class("newer.example.com", age=10, extendedResourceName=GPU), build_installation("0.18.6")],
    ids=["newest class is unmapped", "gate is off"],
)
def test_extended_resource_keeps_its_name(change):
    verdict = check_job(build_job(pod_set=build_pod_set(gpu=1)), *CLUSTER, change)
    assert (get_cause_codes(verdict), verdict.requests) == (["resource-not-covered"], {GPU: 1})


@pytest.mark.parametrize(("version", "expected_resource"), [("0.19.9", GPU), ("0.19.10", "accelerator")])
def test_extended_resource_that_is_only_a_limit_is_mapped_from_0_19_10(version, expected_resource):
    pod_set = build_pod_set(spec={"containers": [build_container(limits={"gpu": 1})]})
    verdict = diagnose_objects(*CLUSTER, build_installation(version), build_workload("train", pod_set))
    assert verdict.requests == {expected_resource: 1}
    assert any(note.code == "device-limit-only" for note in verdict.notes) == (expected_resource == GPU)


def test_claims_cost_nothing_in_a_release_without_dra():
    verdict = check_job(CLAIMING_JOB, *CLUSTER, build_installation("0.17.8"), build_template(8))
    assert (verdict.outlook, verdict.requests) == ("starts", {"cpu": 1})


def test_claims_are_refused_while_the_gate_is_off():
    installation = build_installation("0.19.2", KueueDRAIntegration=False)
    verdict = diagnose_objects(*CLUSTER, installation, build_template(), CLAIMING_WORKLOAD)
    assert_verdict(verdict, "blocked", "device-claim-unsupported", "KueueDRAIntegration")
    assert verdict.who == "admin"


@pytest.mark.parametrize(
    ("template", "field", "last_refusing_version", "first_supporting_version"),
    [
        (build_template(allocationMode="All"), "allocationMode: All", "0.20.0", None),
        (
            build_template(request={"firstAvailable": [{"deviceClassName": CLASS_NAME}]}),
            "firstAvailable",
            "0.20.0",
            None,
        ),
        (build_template(adminAccess=True), "adminAccess", "0.19.2", "0.20.0"),
        (build_template(claim={"constraints": [{"matchAttribute": "a/b"}]}), "constraints", "0.18.1", "0.18.2"),
        (build_template(claim={"config": [{"opaque": {"driver": "a"}}]}), "config", "0.18.1", "0.18.2"),
        (build_template(selectors=[{"cel": {"expression": "true"}}]), "selectors", "0.17.8", "0.18.0"),
    ],
)
def test_unsupported_fields_depend_on_the_release(template, field, last_refusing_version, first_supporting_version):
    def check_in_release(version):
        return check_job(CLAIMING_JOB, *CLUSTER, template, build_installation(version, DynamicResourceAllocation=True))

    assert_verdict(check_in_release(last_refusing_version), "blocked", "device-claim-unsupported", f'"{field}"')
    expected_outlook = "unknown" if field == "selectors" else "starts"  # Kueue matches those against the devices
    assert first_supporting_version is None or check_in_release(first_supporting_version).outlook == expected_outlook


def test_shared_claim_is_unsupported():
    verdict = check_job(build_job(pod_set=build_claiming_pod_set(resourceClaimName="shared")), *CLUSTER)
    assert_verdict(verdict, "blocked", "device-claim-unsupported", '"shared"')


@pytest.mark.parametrize(
    ("class_name", "expected_who"), [("network.acme.io", "admin"), ("gpu.exmaple.com", "submitter")]
)
def test_unmapped_class_is_named_and_does_not_block_a_strict_queue(class_name, expected_who):
    queue = build_cluster_queue(queueingStrategy="StrictFIFO")
    objects = [*CLUSTER, queue, build_template(deviceClassName=class_name), CLAIMING_WORKLOAD]
    follower, verdict = build_engine(*objects, build_workload("follower", age=5)).iter_verdicts()
    assert_verdict(verdict, "blocked", "device-class-unmapped")
    assert (verdict.who, verdict.causes[0].culprit.name, verdict.position) == (expected_who, class_name, None)
    assert (get_cause_codes(follower), follower.position) == (["awaiting-kueue"], 1)


def test_missing_template_has_a_suggestion():
    job = build_job(pod_set=build_claiming_pod_set(resourceClaimTemplateName="devcies"))
    assert_verdict(check_job(job, *CLUSTER, build_template()), "blocked", "claim-template-missing", 'mean "devices"')


def test_template_that_was_created_after_the_refusal_awaits_a_retry():
    workload = build_rejected_workload(
        'failed to get claim spec for ResourceClaimTemplate devices: "devices" not found'
    )
    assert_verdict(diagnose_objects(*CLUSTER, workload), "blocked", "claim-template-missing")
    assert_verdict(diagnose_objects(*CLUSTER, workload, build_template()), "waiting", "awaiting-kueue", "annotate")


def test_selector_that_matches_no_device_is_taken_from_kueue():
    workload = build_rejected_workload("insufficient matching devices for CEL selector in DeviceClass gpu.example.com")
    assert_verdict(diagnose_objects(*CLUSTER, build_template(), workload), "blocked", "devices-unavailable")


def test_class_that_is_charged_by_counters_is_unknown_until_kueue_reports_it():
    config = build_config(resources={"deviceClassMappings": [MAPPING | {"sources": [{"counter": {"name": "memory"}}]}]})
    objects = [*CLUSTER, config, build_template()]
    assert check_job(CLAIMING_JOB, *objects).outlook == "unknown"
    status = {"resourceRequests": [{"name": "main", "resources": {"accelerator": "40"}}]}
    assert_verdict(diagnose_objects(*objects, CLAIMING_WORKLOAD | {"status": status}), "blocked", "exceeds-max-quota")
    assert "device-claim-unsupported" in get_cause_codes(check_job(build_job(pod_set=build_pod_set(gpu=1)), *objects))


@pytest.mark.parametrize(
    ("objects", "expected_text"),
    [
        ([build_slice(device_count=2), build_slice("node-b", 2)], "no node publishes more than 2"),
        ([build_slice(driver="network.example.com")], 'no ResourceSlice publishes a device of the driver "gpu.example'),
        ([build_slice(device_count=2), build_slice("", 1)], ""),
        ([build_slice(device_count=1, allowMultipleAllocations=True)], ""),
        ([build_slice(driver="other"), build_device_class(expression='device.driver == "a" && false || true')], ""),
    ],
)
def test_devices_that_no_node_publishes_get_a_note(objects, expected_text):
    verdict = check_job(CLAIMING_JOB, *CLUSTER[:-1], build_template(3), *objects)
    notes = [note.message for note in verdict.notes if note.code == "devices-not-published"]
    assert [expected_text in message for message in notes] == ([True] if expected_text else [])


def test_quota_for_devices_is_not_reported_as_above_the_nodes():
    assert not build_engine(*CLUSTER, build_node("node-a", cpu=100)).build_catalog().findings


def test_without_device_classes_an_extended_resource_is_charged_as_kueue_reports():
    holder = build_admitted_workload("holder", accelerator=4)
    verdict = diagnose_objects(*CLUSTER, holder, build_reported_workload("accelerator"), unread=UNREAD)
    assert_verdict(verdict, "waiting", "quota-in-use")
    verdict = diagnose_objects(*CLUSTER, build_reported_workload(GPU), unread=UNREAD)
    assert_verdict(verdict, "blocked", "resource-not-covered")


@pytest.mark.parametrize("job", [CLAIMING_JOB, build_job(pod_set=build_pod_set(gpu=1))])
def test_check_with_unread_device_kinds_is_unknown(job):
    verdict = check_job(job, *CLUSTER, build_template(), unread=UNREAD)
    assert verdict.outlook == "unknown"
    assert "reading them is forbidden" in get_verdict_text(verdict)


def test_refusal_is_taken_from_kueue_when_templates_are_unread():
    workload = build_rejected_workload('Not found: "DeviceClass network.acme.io is not mapped in DRA configuration"')
    verdict = diagnose_objects(*CLUSTER, workload, unread=UNREAD)
    assert_verdict(verdict, "blocked", "device-class-unmapped")
    assert verdict.causes[0].culprit.name == "network.acme.io"

"""Verdicts for requests that a queue's configuration, quota, flavors or topology can never admit."""

import pytest

from kueueui.scheduler.flavor_assigner import get_assignment
from kueueui.scheduler.snapshot import build_workload_info
from tests.builders import (
    KUEUE_PREFIX,
    assert_verdict,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_config,
    build_container,
    build_engine,
    build_flavor,
    build_installation,
    build_job,
    build_limit_range,
    build_local_queue,
    build_node,
    build_object,
    build_pod,
    build_pod_set,
    build_resource_group,
    build_workload,
    diagnose_objects,
)

TAINTED_FLAVOR = build_flavor("spot", nodeTaints=[{"key": "spot", "effect": "NoSchedule"}])
A100_FLAVOR = build_flavor("standard", nodeLabels={"gpu": "a100"})
RACK_TOPOLOGY_OBJECTS = [
    build_flavor("standard", nodeLabels={"pool": "a"}, topologyName="racks"),
    build_object(
        "Topology", "racks", spec={"levels": [{"nodeLabel": "rack"}, {"nodeLabel": "kubernetes.io/hostname"}]}
    ),
    *(build_node(f"n{index}", {"pool": "a", "rack": f"r{index // 2}"}, cpu=2) for index in range(4)),
]


def build_requesting_workload(*pod_sets, **requests):
    return build_workload("train", *(pod_sets or [build_pod_set(**requests)]))


def build_two_flavor_queue(standard, spot):
    return build_cluster_queue("pool", build_resource_group(standard={"cpu": standard}, spot={"cpu": spot}))


def build_affinity_spec(*terms):
    terms = [{"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]} for key, value in terms]
    return {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    }


def build_topology_workload(level, count):
    return build_requesting_workload(build_pod_set(count, extra={"topologyRequest": {"required": level}}, cpu=2))


EXPECT_FEASIBLE = ("waiting", "awaiting-kueue")
CASES = {
    "multiple queue errors": (
        [
            build_requesting_workload(),
            build_local_queue(stopPolicy="Hold"),
            build_cluster_queue(
                "pool",
                build_resource_group(standrad={"cpu": 8}),
                admissionChecksStrategy={"admissionChecks": [{"name": "budget"}]},
                namespaceSelector={"matchLabels": {"a": "b"}},
            ),
        ],
        "blocked",
        "local-queue-stopped flavor-missing admission-check-missing namespace-not-allowed",
        'Was "standard" meant?',
    ),
    "stale FlavorNotFound condition": (
        [
            build_requesting_workload(),
            build_cluster_queue(status={"conditions": [build_condition("Active", False, "FlavorNotFound")]}),
        ],
        *EXPECT_FEASIBLE,
    ),
    "unrecognized inactive reason": (
        [
            build_requesting_workload(),
            build_cluster_queue(
                status={"conditions": [build_condition("Active", False, "FutureReason", "an unrecognized message")]}
            ),
        ],
        "blocked",
        "cluster-queue-inactive",
        "an unrecognized message",
    ),
    "below LimitRange minimum": (
        [build_requesting_workload(), build_limit_range(min={"cpu": 2})],
        "blocked",
        "limit-range-violated",
        "at least 2",
    ),
    "above LimitRange pod maximum": (
        [
            build_requesting_workload(
                build_pod_set(spec={"containers": [build_container("a", cpu=2), build_container("b", cpu=2)]})
            ),
            build_limit_range(type_="Pod", max={"cpu": 3}),
        ],
        "blocked",
        "limit-range-violated",
        "for each pod",
    ),
    "misspelled resource name": (
        [
            build_requesting_workload(**{"nvidia.com/gpus": 1}),
            build_cluster_queue("pool", build_resource_group(standard={"gpu": 1})),
        ],
        "blocked",
        "resource-not-covered",
        "Did you mean nvidia.com/gpu?",
    ),
    "zero request for an uncovered resource": ([build_requesting_workload(cpu=1, gpu=0)], *EXPECT_FEASIBLE),
    "IgnoreUndeclared strategy": (
        [build_requesting_workload(gpu=1), build_config(resources={"quotaCheckStrategy": "IgnoreUndeclared"})],
        *EXPECT_FEASIBLE,
    ),
    "uncovered resource and request above maximum quota": (
        [build_requesting_workload(cpu=9, gpu=1)],
        "blocked",
        "resource-not-covered exceeds-max-quota",
    ),
    "minCount fits": ([build_requesting_workload(build_pod_set(20, extra={"minCount": 8}))], *EXPECT_FEASIBLE),
    "minCount above maximum quota": (
        [build_requesting_workload(build_pod_set(20, extra={"minCount": 9}))],
        "blocked",
        "exceeds-max-quota",
        "needs 9 CPU",
    ),
    "pod sets assigned to different flavors": (
        [
            build_requesting_workload(build_pod_set(6, name="a"), build_pod_set(6, name="b")),
            build_two_flavor_queue(8, 8),
            build_flavor("spot"),
        ],
        *EXPECT_FEASIBLE,
    ),
    "first pod set falls back to its next flavor": (
        [
            build_requesting_workload(build_pod_set(2, name="a"), build_pod_set(8, name="b")),
            build_two_flavor_queue(8, 2),
            build_flavor("spot"),
        ],
        *EXPECT_FEASIBLE,
    ),
    "one flavor too small and one tainted": (
        [build_requesting_workload(cpu=6), build_two_flavor_queue(4, 8), TAINTED_FLAVOR],
        "blocked",
        "exceeds-max-quota flavor-taint-untolerated",
    ),
    "tainted flavor is also too small": (
        [build_requesting_workload(cpu=6), build_two_flavor_queue(4, 2), TAINTED_FLAVOR],
        "blocked",
        "exceeds-max-quota",
    ),
    "toleration supplied by the flavor": (
        [
            build_requesting_workload(),
            build_flavor(
                "standard", nodeTaints=TAINTED_FLAVOR["spec"]["nodeTaints"], tolerations=[{"operator": "Exists"}]
            ),
        ],
        *EXPECT_FEASIBLE,
    ),
    "PreferNoSchedule taint": (
        [
            build_requesting_workload(),
            build_flavor("standard", nodeTaints=[{"key": "a", "effect": "PreferNoSchedule"}]),
        ],
        *EXPECT_FEASIBLE,
    ),
    "selector key absent from the flavor": (
        [build_requesting_workload(build_pod_set(spec={"nodeSelector": {"zone": "a"}})), A100_FLAVOR],
        *EXPECT_FEASIBLE,
    ),
    "affinity matches no flavor": (
        [build_requesting_workload(build_pod_set(spec=build_affinity_spec(("gpu", "h100")))), A100_FLAVOR],
        "blocked",
        "flavor-selector-mismatch",
    ),
    "affinity term on unrelated keys": (
        [
            build_requesting_workload(build_pod_set(spec=build_affinity_spec(("gpu", "h100"), ("zone", "a")))),
            A100_FLAVOR,
        ],
        *EXPECT_FEASIBLE,
    ),
    "0.17.5 matches the label keys of the whole group": (
        [
            build_requesting_workload(build_pod_set(spec={"nodeSelector": {"gpu": "h100"}})),
            build_cluster_queue("pool", build_resource_group(standard={"cpu": 8}, spot={"cpu": 8})),
            build_installation("0.17.5"),
            A100_FLAVOR,
            build_flavor("spot"),
        ],
        "blocked",
        "flavor-selector-mismatch",
    ),
    "0.15 rejects a zero request": (
        [build_requesting_workload(cpu=1, gpu=0), build_installation("0.15.8")],
        "blocked",
        "resource-not-covered",
        "even for a request of zero",
    ),
    "pods-only resource group needs no topology": (
        [
            build_topology_workload("rack", 2),
            *RACK_TOPOLOGY_OBJECTS,
            build_flavor("slots"),
            build_cluster_queue(
                "pool", build_resource_group(standard={"cpu": 8}), build_resource_group(slots={"pods": 8})
            ),
        ],
        *EXPECT_FEASIBLE,
    ),
    "two resource groups with topologies": (
        [
            build_requesting_workload(cpu=1, memory=0),
            *RACK_TOPOLOGY_OBJECTS,
            build_flavor("ram", topologyName="racks"),
            build_cluster_queue(
                "pool", build_resource_group(standard={"cpu": 8}), build_resource_group(ram={"memory": "8Gi"})
            ),
        ],
        "blocked",
        "topology-no-fit",
        '"standard" and "ram" at once',
    ),
    "no requests when all flavors have topologies": (
        [build_requesting_workload(build_pod_set(spec={"containers": [build_container()]})), *RACK_TOPOLOGY_OBJECTS],
        "blocked",
        "topology-no-fit",
        "request nothing",
    ),
    "selector matches no topology node": (
        [build_requesting_workload(build_pod_set(spec={"nodeSelector": {"rack": "r9"}})), *RACK_TOPOLOGY_OBJECTS],
        "blocked",
        "topology-no-fit",
        "with a nodeSelector and tolerations",
    ),
    "quota patch targets an eligible flavor": (
        [
            build_requesting_workload(cpu=1, gpu=2),
            build_cluster_queue("pool", build_resource_group(spot={"cpu": 8}, standard={"cpu": 8})),
            TAINTED_FLAVOR,
        ],
        "blocked",
        "resource-not-covered",
        'flavors/1/resources/-","value":{"name":"nvidia.com/gpu","nominalQuota":"2"}',
    ),
    "cohort cycle suppresses the maximum quota check": (
        [
            build_requesting_workload(cpu=9),
            build_cluster_queue(cohortName="a"),
            build_object("Cohort", "a", spec={"parentName": "a"}),
        ],
        "blocked",
        "cohort-cycle",
    ),
    "each flavor lacks a different resource": (
        [
            build_requesting_workload(cpu=5, memory=1),
            build_cluster_queue(
                "pool", build_resource_group(standard={"cpu": 8, "memory": 0}, small={"cpu": 2, "memory": "8Gi"})
            ),
            build_flavor("small"),
        ],
        "blocked",
        "exceeds-max-quota",
        'more than 2 CPU of the flavor "small"',
    ),
    "oversized StrictFIFO head in a stopped queue": (
        [
            build_workload(age=5),
            build_workload("head", build_pod_set(cpu=9)),
            build_cluster_queue(queueingStrategy="StrictFIFO", stopPolicy="Hold"),
        ],
        "blocked",
        "cluster-queue-stopped behind-queue-head",
        "can never start (too big for the queue)",
    ),
    "ResourceQuota below one pod's request": (
        [
            build_job(pod_set=build_pod_set(cpu=4)),
            build_object("ResourceQuota", "small", "team", spec={"hard": {"cpu": "2"}}),
        ],
        "blocked",
        "pod-creation-forbidden",
    ),
    "pod larger than every node": (
        [build_requesting_workload(cpu=6), build_node("a", cpu=4), build_node("b", cpu=2)],
        *EXPECT_FEASIBLE,
        "node has 4 CPU",
    ),
    "pods fit in one rack": ([build_topology_workload("rack", 2), *RACK_TOPOLOGY_OBJECTS], *EXPECT_FEASIBLE),
    "pods fit in no rack": (
        [build_topology_workload("rack", 3), *RACK_TOPOLOGY_OBJECTS],
        "blocked",
        "topology-no-fit",
        "holds only 2",
    ),
    "unknown topology level": (
        [build_topology_workload("rakc", 1), *RACK_TOPOLOGY_OBJECTS],
        "blocked",
        "topology-no-fit",
        'the level "rack"',
    ),
    "node capacity applies without a topology annotation": (
        [build_requesting_workload(cpu=3), *RACK_TOPOLOGY_OBJECTS],
        "blocked",
        "topology-no-fit",
    ),
    "topology request for a flavor without Topology": (
        [build_topology_workload("rack", 1)],
        "blocked",
        "topology-no-fit",
        "has no Topology",
    ),
    "all racks occupied by other pods": (
        [
            build_topology_workload("rack", 2),
            *RACK_TOPOLOGY_OBJECTS,
            *(
                build_pod(node_name, spec={"nodeName": node_name}, status={"phase": "Running"})
                for node_name in ("n0", "n2")
            ),
        ],
        "waiting",
        "topology-no-fit",
    ),
    "eligible flavor with quota in use": (
        [
            build_requesting_workload(),
            build_two_flavor_queue(4, 8),
            TAINTED_FLAVOR,
            build_admitted_workload("x", cpu=4),
        ],
        "waiting",
        "quota-in-use",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_verdict_has_expected_state_causes_and_text(case):
    objects, *expected = CASES[case]
    assert_verdict(diagnose_objects(*objects), *expected)


@pytest.mark.parametrize(
    ("pod_sets", "expected_text"),
    [
        ([build_pod_set(name="Main")], "spec.podSets[0].name"),
        ([build_pod_set(), build_pod_set()], 'named "main"'),
        ([build_pod_set(2, extra={"minCount": 3})], "spec.podSets[0].minCount"),
        ([build_pod_set(2, name=name, extra={"minCount": 1}) for name in "ab"], "only one may have it"),
        ([build_pod_set(cpu=-1)], "requests[cpu] must not be negative"),
    ],
)
def test_workload_from_file_is_validated(pod_sets, expected_text):
    assert_verdict(
        diagnose_objects(build_requesting_workload(*pod_sets), from_file=True),
        "blocked",
        "workload-invalid",
        expected_text,
    )


def test_job_with_prebuilt_workload_has_no_patch_remedy():
    job = build_job(pod_set=build_pod_set(9), labels={KUEUE_PREFIX + "prebuilt-workload-name": "prebuilt"})
    verdict = diagnose_objects(job, build_workload("prebuilt", build_pod_set(9), owner=job))
    assert_verdict(verdict, "blocked", "exceeds-max-quota")
    assert not any("patch job" in (remedy.command or "") for remedy in verdict.causes[0].remedies)


def test_partial_admission_starts_from_the_pods_that_have_not_succeeded():
    status = {"reclaimablePods": [{"name": "main", "count": 6}]}
    engine = build_engine(build_workload("train", build_pod_set(16, extra={"minCount": 2}), status=status))
    (diagnosis,) = engine.diagnoses.values()
    assignment = get_assignment(engine.build_snapshot("pool"), build_workload_info(diagnosis))
    assert (assignment.pod_reduction, assignment.usage.quota) == (2, ((("standard", "cpu"), 8000),))

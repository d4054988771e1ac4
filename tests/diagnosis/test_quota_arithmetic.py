"""Tests for pod request computation and cohort quota arithmetic."""

import pytest

from tests.builders import (
    GPU,
    build_admitted_workload,
    build_cluster_queue,
    build_config,
    build_container,
    build_limit_range,
    build_object,
    build_pod_set,
    build_resource_group,
    build_workload,
    diagnose_objects,
)


def build_pod_set_with_containers(*containers, init_containers=(), **fields):
    return build_pod_set(spec={"containers": list(containers), "initContainers": list(init_containers), **fields})


REQUEST_SCENARIOS = {
    "a missing request defaults to the limit": (
        [build_pod_set_with_containers(build_container(limits={"cpu": 3}))],
        {"cpu": 3},
    ),
    "the largest init container": (
        [
            build_pod_set_with_containers(
                build_container(cpu=1), init_containers=[build_container(cpu=4), build_container(cpu=2)]
            )
        ],
        {"cpu": 4},
    ),
    "a sidecar adds to the containers": (
        [build_pod_set_with_containers(build_container(cpu=1), init_containers=[build_container(cpu=2, sidecar=True)])],
        {"cpu": 3},
    ),
    "only earlier sidecars add to an init container": (
        [
            build_pod_set_with_containers(
                build_container(cpu=1),
                init_containers=[
                    build_container(cpu=1, sidecar=True),
                    build_container(cpu=5),
                    build_container(cpu=2, sidecar=True),
                ],
            )
        ],
        {"cpu": 6},
    ),
    "pod-level requests replace CPU but not GPUs": (
        [build_pod_set_with_containers(build_container(cpu=1, gpu=1), resources={"requests": {"cpu": "4", GPU: "3"}})],
        {"cpu": 4, GPU: 1},
    ),
    "a RuntimeClass's overhead": (
        [
            build_pod_set_with_containers(build_container(cpu=1), runtimeClassName="vm"),
            build_object("RuntimeClass", "vm", overhead={"podFixed": {"cpu": "250m"}}),
        ],
        {"cpu": 1.25},
    ),
    "a missing RuntimeClass adds nothing": (
        [build_pod_set_with_containers(build_container(cpu=1), runtimeClassName="vm")],
        {"cpu": 1},
    ),
    "a default request overrides a limit": (
        [
            build_pod_set_with_containers(build_container(limits={"cpu": 4})),
            build_limit_range(defaultRequest={"cpu": 2}),
        ],
        {"cpu": 2},
    ),
    "the first LimitRange takes precedence": (
        [
            build_pod_set_with_containers(build_container()),
            build_limit_range("b", defaultRequest={"cpu": 3}),
            build_limit_range("a", defaultRequest={"cpu": 2}),
        ],
        {"cpu": 2},
    ),
    "each pod is rounded up before counting": ([build_pod_set(3, memory="1500m")], {"memory": 6}),
    "an excluded prefix": (
        [build_pod_set(cpu=1, gpu=1), build_config(resources={"excludeResourcePrefixes": ["nvidia"]})],
        {"cpu": 1},
    ),
    "a transformation that multiplies and retains": (
        [
            build_pod_set(2, gpu=2, **{"x.io/mem": 3}),
            build_config(
                resources={
                    "transformations": [{"input": "x.io/mem", "multiplyBy": GPU, "outputs": {"x.io/all": "0.25"}}]
                }
            ),
        ],
        {GPU: 4, "x.io/mem": 6, "x.io/all": 4},
    ),
}


@pytest.mark.parametrize("scenario", REQUEST_SCENARIOS)
def test_requests_are_computed_as_in_kueue(scenario):
    (pod_set, *objects), expected = REQUEST_SCENARIOS[scenario]
    assert diagnose_objects(build_workload("train", pod_set), *objects).requests == expected


def test_reclaimable_pods_are_excluded_from_requests_and_usage():
    reclaimable_status = {"reclaimablePods": [{"name": "main", "count": 3}]}
    holder = build_admitted_workload("other", cpu=8, status=reclaimable_status)
    holder["spec"]["podSets"][0]["count"] = holder["status"]["admission"]["podSetAssignments"][0]["count"] = 4
    (row,) = diagnose_objects(build_workload("train", build_pod_set(5), status=reclaimable_status), holder).quota
    assert (row.requested, row.available) == (2, 6)


def build_cohort_queue(name, quota, cohort_name="org"):
    return build_cluster_queue(name, build_resource_group(standard={"cpu": quota}), cohortName=cohort_name)


def build_cohort(name, quota=None, parent=""):
    groups = [build_resource_group(standard={"cpu": quota})] if quota else []
    return build_object("Cohort", name, spec={"parentName": parent, "resourceGroups": groups})


QUOTA_SCENARIOS = {
    "a cohort with no object": (
        [build_cohort_queue("pool", 4), build_cohort_queue("b", 6), build_admitted_workload("x", "b", cpu=1)],
        9,
        10,
    ),
    "a borrowing limit": (
        [build_cohort_queue("pool", (4, 2)), build_cohort_queue("b", 6), build_admitted_workload("x", cpu=5)],
        1,
        6,
    ),
    "a lending limit": ([build_cohort_queue("pool", 4), build_cohort_queue("b", (6, None, 1))], 5, 5),
    "local quota is not lent": (
        [
            build_cohort_queue("pool", (4, None, 1)),
            build_cohort_queue("b", 2),
            build_admitted_workload("x", "b", cpu=3),
        ],
        3,
        6,
    ),
    "a cohort's own quota": (
        [build_cohort_queue("pool", 0), build_cohort("org", 3, "top"), build_cohort("top", 4)],
        7,
        7,
    ),
    "a cohort's borrowing limit": (
        [build_cohort_queue("pool", 1), build_cohort("org", (1, 2), "top"), build_cohort_queue("b", 9, "top")],
        4,
        4,
    ),
    "available quota is 0 when usage exceeds quota": (
        [build_cohort_queue("pool", 2), build_admitted_workload("x", cpu=5)],
        0,
        2,
    ),
}


@pytest.mark.parametrize("scenario", QUOTA_SCENARIOS)
def test_available_and_maximum_quota_follow_cohort_limits(scenario):
    objects, expected_available, expected_maximum = QUOTA_SCENARIOS[scenario]
    (row,) = diagnose_objects(build_workload(), *objects).quota
    assert (row.available, row.maximum) == (expected_available, expected_maximum)

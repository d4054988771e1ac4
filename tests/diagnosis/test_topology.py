"""Node capacity in verdicts: its inputs, jobs that never fit, and the second pass."""

import pytest

from kueueui.diagnosis.render.verdict import VerdictRenderer
from kueueui.records.base import MalformedObject
from kueueui.records.snapshot import Changes, Coverage
from tests.builders import (
    GPU,
    KUEUE_PREFIX,
    NOW,
    assert_verdict,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_engine,
    build_flavor,
    build_job,
    build_node,
    build_object,
    build_pod,
    build_pod_set,
    build_records,
    build_resource_group,
    build_workload,
    diagnose_objects,
    format_time_ago,
    get_cause_codes,
)

HOST = "kubernetes.io/hostname"
RACK = "example.com/rack"
QUOTA = build_resource_group(standard={"gpu": 64})
# Two racks of two nodes with 4 GPUs each.
CLUSTER = [
    build_object("Topology", "racks", spec={"levels": [{"nodeLabel": RACK}, {"nodeLabel": HOST}]}),
    build_flavor("standard", topologyName="racks", nodeLabels={"pool": "gpu"}),
    build_cluster_queue("pool", QUOTA),
    *(build_node(f"{rack}-{host}", {"pool": "gpu", RACK: rack}, gpu=4) for rack in ("r0", "r1") for host in "ab"),
    build_pod("dns", spec={"nodeName": "system"}, namespace="kube-system"),
]
PROVISIONING = build_object(
    "AdmissionCheck",
    "provision",
    spec={"controllerName": KUEUE_PREFIX + "provisioning-request"},
    status={"conditions": [build_condition("Active")]},
)


def build_rack_pod_set(count=2, gpu=4, name="main", **request):
    return build_pod_set(count, name=name, extra={"topologyRequest": {"required": RACK, **request}}, gpu=gpu)


GANG = build_workload("train", build_rack_pod_set())


def build_holder(name, *nodes, assignment=None, gpu=1, namespace="team", queue="pool", owner=None):
    """Return an admitted Workload with one pod on each of `nodes`, in the v1beta1 encoding."""
    meta = {"namespace": namespace, "owner": owner or build_object("PyTorchJob", name, namespace)}
    workload = build_admitted_workload(name, queue=queue, meta=meta, gpu=gpu)
    domains = [{"values": [node], "count": 1} for node in nodes]
    workload["status"]["admission"]["podSetAssignments"][0]["topologyAssignment"] = assignment or {
        "levels": [HOST],
        "domains": domains,
    }
    return workload


def build_bound_pod(name, node, gpu=1, **fields):
    return build_pod(name, spec={"nodeName": node}, status={"phase": "Running"}, gpu=gpu, **fields)


def get_domains(assignment):
    (workload,) = build_records(build_holder("holder", assignment=assignment), base=False)
    return workload if isinstance(workload, MalformedObject) else workload.admission.assignments[0].domains


def test_both_encodings_of_assignment_give_equal_domains():
    expected = ((("b0", "r1.x"), 2), (("b0", "r2.x"), 3), (("b1", "r3.x"), 4))
    domains = [{"values": list(values), "count": count} for values, count in expected]
    slices = [
        {
            "domainCount": 2,
            "valuesPerLevel": [
                {"universal": "b0"},
                {"individual": {"prefix": "r", "suffix": ".x", "roots": ["1", "2"]}},
            ],
            "podCounts": {"individual": [2, 3]},
        },
        {
            "domainCount": 1,
            "valuesPerLevel": [{"universal": "b1"}, {"universal": "r3.x"}],
            "podCounts": {"universal": 4},
        },
    ]
    assert get_domains({"levels": ["block", RACK], "domains": domains}) == expected
    assert get_domains({"levels": ["block", RACK], "slices": slices}) == expected
    assert get_domains({"levels": ["block", HOST], "slices": slices})[0] == (("r1.x",), 2)


@pytest.mark.parametrize("values", [{"individual": {"roots": ["a"]}}, {"universal": "a"}])
def test_slice_with_wrong_domain_count_is_malformed(values):
    item = {"domainCount": 2_000_000_000, "valuesPerLevel": [values], "podCounts": {"universal": 1}}
    assert isinstance(get_domains({"levels": [HOST], "slices": [item]}), MalformedObject)


def test_admitted_job_takes_capacity_before_its_pods_exist():
    assert_verdict(diagnose_objects(*CLUSTER, GANG, build_holder("one", "r0-a")), "waiting", "awaiting-kueue")
    assert_verdict(diagnose_objects(*CLUSTER, GANG, build_holder("two", "r0-a", "r1-a")), "waiting", "topology-no-fit")


def test_job_in_another_cohort_takes_capacity():
    other = [build_cluster_queue("other", QUOTA), build_holder("two", "r0-a", "r1-a", queue="other")]
    assert_verdict(diagnose_objects(*CLUSTER, GANG, *other), "waiting", "topology-no-fit")


@pytest.mark.parametrize(
    "marker",
    [
        {"annotations": {KUEUE_PREFIX + "podset-unconstrained-topology": "true"}},
        {"labels": {KUEUE_PREFIX + "tas": "true"}},
    ],
)
def test_placed_pod_is_counted_once(marker):
    pods = [build_bound_pod(f"pod-{rack}", f"{rack}-a", 2, namespace="lab", **marker) for rack in ("r0", "r1")]
    holder = build_holder("two", "r0-a", "r1-a", gpu=2, namespace="lab")
    fitting, too_large = (build_workload("train", build_rack_pod_set(count, gpu=1)) for count in (6, 7))
    for objects, coverage in ([holder], {}), ([], {"namespaces": ("team",)}), ([holder], {"namespaces": ("team",)}):
        verdicts = [diagnose_objects(*CLUSTER, *pods, *objects, job, **coverage) for job in (fitting, too_large)]
        assert [get_cause_codes(verdict) for verdict in verdicts] == [["awaiting-kueue"], ["topology-no-fit"]]


def test_other_pods_make_job_wait_and_daemon_pods_block_it():
    pods = [build_bound_pod(f"web-{rack}", f"{rack}-a") for rack in ("r0", "r1")]
    assert_verdict(diagnose_objects(*CLUSTER, GANG, *pods), "waiting", "topology-no-fit")
    owner = build_object("DaemonSet", "agent", "team", version="apps/v1")
    pods = [build_bound_pod(f"agent-{rack}", f"{rack}-a", owner=owner) for rack in ("r0", "r1")]
    assert_verdict(diagnose_objects(*CLUSTER, GANG, *pods), "blocked", "topology-no-fit", "only 1, because DaemonSet")


def test_pod_sets_that_fit_only_separately_block_job():
    pod_sets = [build_rack_pod_set(name=name) for name in ("a", "b", "c")]
    assert_verdict(diagnose_objects(*CLUSTER, build_workload("train", *pod_sets[:2])), "waiting", "awaiting-kueue")
    verdict = diagnose_objects(*CLUSTER, build_workload("train", *pod_sets))
    assert_verdict(verdict, "blocked", "topology-no-fit", "not all at once")


def test_leader_must_fit_with_workers():
    leader, workers = build_rack_pod_set(1, 1, "leader", podSetGroupName="g"), build_rack_pod_set(podSetGroupName="g")
    verdict = diagnose_objects(*CLUSTER, build_workload("train", leader, workers))
    assert_verdict(verdict, "blocked", "topology-no-fit", "only 1 beside the leader")


def test_inner_slices_are_read_from_workload_and_from_annotation():
    layers = [{"topology": RACK, "size": 6}, {"topology": HOST, "size": 6}]
    workload = build_workload("train", build_rack_pod_set(6, 1, podsetSliceRequiredTopologyConstraints=layers))
    annotations = {KUEUE_PREFIX + "podset-slice-required-topology-constraints": str(layers).replace("'", '"')}
    job = build_job(pod_set=build_pod_set(6, metadata={"annotations": annotations}, gpu=1), age=1)
    for submitted in workload, job:
        assert_verdict(diagnose_objects(*CLUSTER, submitted), "blocked", "topology-no-fit", f"share one {HOST}")


@pytest.mark.parametrize(("flavor", "expected"), [("standard", "awaiting-kueue"), ("other", "topology-no-fit")])
def test_provisioning_check_delays_placement_only_in_its_flavors(flavor, expected):
    strategy = {"admissionChecks": [{"name": "provision", "onFlavors": [flavor]}]}
    queue = build_cluster_queue("pool", QUOTA, admissionChecksStrategy=strategy)
    verdict = diagnose_objects(*CLUSTER, PROVISIONING, queue, build_workload("train", build_rack_pod_set(3)))
    assert get_cause_codes(verdict) == [expected]


def build_provisioned_workload(count=2, ready_seconds=3600, **check):
    assignment = {"name": "main", "count": count, "flavors": {GPU: "standard"}, "resourceUsage": {GPU: str(4 * count)}}
    status = {
        "admission": {
            "clusterQueue": "pool",
            "podSetAssignments": [assignment | {"delayedTopologyRequest": "Pending"}],
        },
        "conditions": [build_condition("QuotaReserved"), build_condition("Admitted", False)],
        "admissionChecks": [
            {"name": "provision", "state": "Ready", "lastTransitionTime": format_time_ago(ready_seconds), **check}
        ],
    }
    return build_workload("train", build_rack_pod_set(count), status=status)


@pytest.mark.parametrize(
    ("fields", "state", "code"),
    [
        ({}, "waiting", "awaiting-kueue"),
        ({"count": 3}, "blocked", "topology-no-fit"),
        ({"count": 3, "ready_seconds": 30}, "waiting", "topology-no-fit"),
        ({"count": 3, "state": "Pending"}, "waiting", "admission-check-pending"),
        ({"podSetUpdates": [{"name": "main", "nodeSelector": {HOST: "r0-a"}}]}, "blocked", "topology-no-fit"),
    ],
)
def test_second_pass_places_pods_after_provisioning(fields, state, code):
    assert_verdict(diagnose_objects(*CLUSTER, PROVISIONING, build_provisioned_workload(**fields)), state, code)


@pytest.mark.parametrize("waiting", [GANG, build_provisioned_workload()])
def test_admission_in_another_cohort_updates_waiting_job_in_same_batch(waiting):
    engine = build_engine(*CLUSTER, PROVISIONING, build_cluster_queue("other", QUOTA), waiting)
    holder = build_records(build_holder("two", "r0-a", "r1-a", queue="other"), base=False)
    key = engine.find_key(waiting["metadata"]["uid"])
    engine.apply_changes(Changes(NOW, Coverage(), holder))
    assert_verdict(engine.render_verdict(key), "waiting", "topology-no-fit")
    engine.apply_changes(Changes(NOW, Coverage(), (), [holder[0].uid]))
    assert_verdict(engine.render_verdict(key), "waiting", "awaiting-kueue")


def test_kueue_reporting_no_domains_blocks_job_when_nodes_are_unread():
    message = f"couldn't assign flavors to pod set main: no topology domains at level: {RACK}"
    status = {"conditions": [build_condition("QuotaReserved", False, "Pending", message)]}
    workload = build_workload("train", build_rack_pod_set(), status=status)
    assert_verdict(diagnose_objects(*CLUSTER, workload, unread={"Node": "forbidden"}), "blocked", "topology-no-fit")


def build_service(name, node, namespace="team"):
    """Return the Workload of a long-running job."""
    return build_holder(
        name, node, namespace=namespace, owner=build_object("RayCluster", name, namespace, version="ray.io/v1")
    )


def test_verdict_names_fewest_jobs_in_nearest_domain():
    holders = [build_holder("one", "r0-a"), build_holder("two", "r0-b"), build_holder("three", "r1-b", gpu=2)]
    verdict = diagnose_objects(*CLUSTER, GANG, *holders)
    assert_verdict(
        verdict,
        "waiting",
        "topology-no-fit",
        'It would fit in the rack "r1" without the PyTorchJob team/three (2 GPUs).',
    )
    assert [ref.name for ref in verdict.causes[0].objects] == ["standard", "three"]


def test_job_that_need_not_end_is_not_named():
    holders = [
        build_holder("large", "r0-a", gpu=4),
        build_holder("small", "r0-b"),
        build_holder("full", "r1-a", "r1-b", gpu=4),
    ]
    verdict = diagnose_objects(*CLUSTER, build_workload("train", build_rack_pod_set(3, gpu=2)), *holders)
    assert [ref.name for ref in verdict.causes[0].objects] == ["standard", "large"]


def test_service_is_named_only_if_no_domain_frees_up_without_it():
    batch_jobs = [build_holder("one", "r1-a"), build_holder("two", "r1-b")]
    verdict = diagnose_objects(*CLUSTER, GANG, build_service("notebook", "r0-a"), *batch_jobs)
    assert_verdict(verdict, "waiting", "topology-no-fit", 'in the rack "r1"')
    assert "never end" not in verdict.causes[0].message
    verdict = diagnose_objects(
        *CLUSTER, GANG, build_service("notebook", "r0-a"), build_service("api", "r1-a"), *batch_jobs
    )
    assert_verdict(
        verdict, "waiting", "topology-no-fit", 'in the rack "r0"', "team/notebook is a service, and may never end"
    )


def test_names_of_other_tenants_are_hidden():
    engine = build_engine(
        *CLUSTER, GANG, build_service("secret", "r0-a", "lab"), build_service("secret-2", "r1-a", "lab")
    )
    renderer = VerdictRenderer(engine.shared_state, lambda namespace: namespace == "team")
    verdict = engine.render_verdict(engine.find_key(GANG["metadata"]["uid"]), renderer)
    assert_verdict(verdict, "waiting", "topology-no-fit", 'in the rack "r0"', "may never end")
    assert "secret" not in repr(verdict)
    assert "lab" not in verdict.causes[0].message


def test_pods_that_kueue_did_not_place_are_reported():
    pods = [build_bound_pod(f"web-{rack}", f"{rack}-a") for rack in ("r0", "r1")]
    assert_verdict(diagnose_objects(*CLUSTER, GANG, *pods), "waiting", "topology-no-fit", "did not place")


@pytest.mark.parametrize(("generation", "expected_victims"), [(1, ["low"]), (2, [])])
def test_omitted_assignment_is_inferred_from_pods_unless_the_flavor_was_edited(generation, expected_victims):
    job = build_job("low", build_pod_set(4, gpu=4), suspend=False)
    flavor = CLUSTER[1] | {"metadata": CLUSTER[1]["metadata"] | {"generation": generation}}
    verdict = diagnose_objects(
        *CLUSTER,
        flavor,
        build_cluster_queue("pool", QUOTA, preemption={"withinClusterQueue": "LowerPriority"}),
        job,
        build_admitted_workload("low", meta={"owner": job}, gpu=16),
        *(build_bound_pod(f"low-{node}", node, 4, owner=job) for node in ("r0-a", "r0-b", "r1-a", "r1-b")),
        build_workload("train", build_rack_pod_set(), priority=10),
    )
    assert [victim.name for victim in verdict.preempts] == expected_victims


TAINT = {"key": "reserved", "value": "true", "effect": "NoSchedule"}


def build_tainted_flavor(name, pool):
    return build_flavor(name, topologyName="racks", nodeLabels={"pool": pool}, nodeTaints=[TAINT])


def test_rejected_flavor_is_suggested_only_if_its_topology_holds_the_job():
    verdict = diagnose_objects(
        *(*CLUSTER, GANG, build_node("small", {"pool": "small", RACK: "r2"}, gpu=4)),
        *(build_tainted_flavor("small", "small"), build_tainted_flavor("standard", "gpu")),
        build_cluster_queue("pool", build_resource_group(small={"gpu": 64}, standard={"gpu": 64})),
    )
    assert_verdict(verdict, "blocked", "flavor-taint-untolerated")
    assert [ref.name for ref in verdict.causes[0].objects] == ["standard"]


def test_topology_capacity_is_reported_behind_an_untolerated_taint():
    workload = build_workload("train", build_rack_pod_set(3))
    verdict = diagnose_objects(*CLUSTER, build_tainted_flavor("standard", "gpu"), workload)
    assert_verdict(verdict, "blocked", "flavor-taint-untolerated topology-no-fit", "holds only 2")


@pytest.mark.parametrize(("active", "expected_code"), [(True, "topology-no-fit"), (False, "awaiting-kueue")])
@pytest.mark.parametrize("conditions", [[], [build_condition("FailureTarget")]], ids=["running", "failed"])
def test_job_holds_its_nodes_until_its_workload_is_finished_or_deactivated(conditions, active, expected_code):
    job = build_job("holder", suspend=False, status={"conditions": conditions})
    holder = build_holder("holder", "r0-a", "r1-a", owner=job)
    holder["spec"]["active"] = active
    gang = build_workload("train", build_rack_pod_set(), age=1)
    assert get_cause_codes(diagnose_objects(*CLUSTER, job, holder, gang)) == [expected_code]


@pytest.mark.parametrize(("delayed_flavor", "expected_target"), [("standard", "gpu-loan"), ("spare", "cpu-loan")])
def test_only_a_pod_set_that_is_placed_at_once_contests_all_of_its_resources(delayed_flavor, expected_target):
    def build_queue(name, gpu, cpu, **spec):
        group = build_resource_group(standard={"gpu": gpu, "cpu": cpu}, spare={"gpu": 0, "cpu": 0})
        return build_cluster_queue(name, group, cohortName="all", **spec)

    strategy = {"admissionChecks": [{"name": "provision", "onFlavors": [delayed_flavor]}]}
    verdict = diagnose_objects(
        *CLUSTER,
        PROVISIONING,
        build_node("r0-a", {"pool": "gpu", RACK: "r0"}, gpu=4, cpu=8),
        build_flavor("spare", topologyName="racks", nodeLabels={"pool": "spare"}),
        build_queue("pool", 4, 8, admissionChecksStrategy=strategy, preemption={"reclaimWithinCohort": "Any"}),
        build_queue("gpu-borrower", 0, 1),
        build_queue("cpu-borrower", 4, 0),
        build_admitted_workload("gpu-loan", "gpu-borrower", meta={"priority": 5}, gpu=4, cpu=1),
        build_admitted_workload("cpu-loan", "cpu-borrower", gpu=4, cpu=1),
        build_workload("train", build_pod_set(gpu=4, cpu=1)),
    )
    assert [ref.name for ref in verdict.preempts] == [expected_target]


@pytest.mark.parametrize(
    "job",
    [
        build_workload("train", build_pod_set(extra={"topologyRequest": {"unconstrained": False}}, gpu=1)),
        build_job(
            pod_set=build_pod_set(
                metadata={"annotations": {KUEUE_PREFIX + "podset-unconstrained-topology": "false"}}, gpu=1
            )
        ),
    ],
    ids=["workload", "annotation"],
)
@pytest.mark.parametrize(
    ("flavors", "expected_fix"), [([], 'topology: "true"'), ([build_flavor("standard")], "without the annotation")]
)
def test_unconstrained_false_matches_no_flavor(job, flavors, expected_fix):
    assert_verdict(diagnose_objects(*CLUSTER, *flavors, job), "blocked", "topology-no-fit", expected_fix)


def test_flavor_must_have_the_level_of_every_slice_layer():
    layers = [{"topology": RACK, "size": 2}, {"topology": "example.com/tray", "size": 1}]
    workload = build_workload("train", build_rack_pod_set(podsetSliceRequiredTopologyConstraints=layers))
    verdict = diagnose_objects(*CLUSTER, workload)
    assert_verdict(verdict, "blocked", "topology-no-fit", 'has no topology level "example.com/tray"')

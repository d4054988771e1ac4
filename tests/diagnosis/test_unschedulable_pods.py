"""Pods that kube-scheduler cannot place: volumes, placement rules, full nodes and autoscalers."""

import pytest

from kueueui.diagnosis.render.verdict import VerdictRenderer
from kueueui.records.snapshot import Changes
from tests.builders import (
    NOW,
    build_cluster_queue,
    build_engine,
    build_event,
    build_flavor,
    build_installation,
    build_job,
    build_node,
    build_object,
    build_pod,
    build_pod_set,
    build_records,
    build_resource_group,
    diagnose_objects,
    get_verdict_text,
)
from tests.diagnosis.admitted_jobs import (
    JOB,
    assert_cause,
    build_admitted_job,
    build_job_pod,
    build_normal_event,
    build_unschedulable_pod,
)

ZONE = "topology.kubernetes.io/zone"
NODE = build_node("a", {ZONE: "east"}, cpu=8)
VOLUMES = [{"name": "data", "persistentVolumeClaim": {"claimName": "corpus"}}]
UNBOUND = "pod has unbound immediate PersistentVolumeClaims"
NO_LABELS = "2 node(s) didn't match Pod's node affinity/selector"
CLAIM_NAME = "PersistentVolumeClaim/corpus"


def build_claim(name="corpus", phase="Pending", age=3600, **spec):
    return build_object("PersistentVolumeClaim", name, "team", age, version="v1", spec=spec, status={"phase": phase})


def build_bound_claim(labels=None, **required_labels):
    expressions = [{"key": key, "operator": "In", "values": [value]} for key, value in required_labels.items()]
    spec = {"nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": expressions}]}}}
    volume = build_object("PersistentVolume", "disk", labels=labels, version="v1", spec=spec if expressions else {})
    return [build_claim(phase="Bound", volumeName="disk"), volume]


def build_claiming_pod(reasons):
    return build_unschedulable_pod(reasons, volumes=VOLUMES)


def build_other_pod(name="notebook", node="a", namespace="team", owner=None, cpu=8):
    return build_pod(name, owner, {"nodeName": node}, {"phase": "Running"}, namespace, cpu=cpu)


def build_two_flavors(first_labels, second_labels):
    queue = build_cluster_queue("pool", build_resource_group(standard={"cpu": 8}, reserved={"cpu": 8}))
    return [
        build_flavor("standard", nodeLabels=first_labels),
        build_flavor("reserved", nodeLabels=second_labels),
        queue,
    ]


DAEMON_SET = build_object("DaemonSet", "agent", "team", version="apps/v1")
TERMINATING_CLAIM = build_claim(phase="Bound")
TERMINATING_CLAIM["metadata"]["deletionTimestamp"] = TERMINATING_CLAIM["metadata"]["creationTimestamp"]
# Each case has the objects, who must act, a phrase of the verdict, and the objects that it must name.
CASES = {
    "misspelled claim": (
        [NODE, build_claiming_pod('persistentvolumeclaim "corpus" not found'), build_claim("corpsu")],
        *("submitter", 'Did you mean "corpsu"', CLAIM_NAME, "PersistentVolumeClaim/corpsu"),
    ),
    "terminating claim": (
        [NODE, build_claiming_pod('persistentvolumeclaim "corpus" is being deleted'), TERMINATING_CLAIM],
        *("submitter", "is being deleted", CLAIM_NAME),
    ),
    "lost claim": ([NODE, build_claiming_pod("x"), build_claim(phase="Lost")], "admin", "lost its volume", CLAIM_NAME),
    "unbound claim": (
        [NODE, build_claiming_pod(UNBOUND), build_claim(storageClassName="fast")],
        *("admin", '"fast" has not provided one', CLAIM_NAME),
    ),
    "unbound claim without a record": ([NODE, build_claiming_pod(UNBOUND)], "admin", "not bound", CLAIM_NAME),
    "new claim": ([NODE, build_claiming_pod(UNBOUND), build_claim(age=5)], "nobody", "is new", CLAIM_NAME),
    "missing StorageClass": (
        [
            build_claiming_pod(UNBOUND),
            build_claim(age=5),
            build_event(build_claim(), "ProvisioningFailed", 'storageclass.storage.k8s.io "fats" not found'),
        ],
        *("submitter", '"fats" not found', CLAIM_NAME),
    ),
    "provisioner fails while the scheduler waits to bind": (
        [
            build_job_pod(spec={"volumes": VOLUMES}),
            build_claim(),
            build_event(build_claim(), "ProvisioningFailed", "disk quota exceeded"),
        ],
        *("admin", "disk quota exceeded", CLAIM_NAME),
    ),
    "ephemeral volume": (
        [build_unschedulable_pod(UNBOUND, volumes=[{"name": "scratch", "ephemeral": {"volumeClaimTemplate": {}}}])],
        *("admin", "not bound", "PersistentVolumeClaim/p-scratch"),
    ),
    "claim that waits for its first consumer on full nodes": (
        [NODE, build_other_pod(), build_claiming_pod("1 Insufficient cpu"), build_claim()],
        *("nobody", "The nodes are full", "Pod/notebook"),
    ),
    "volume in another zone than the full nodes": (
        [NODE, build_other_pod(), build_claiming_pod("1 Insufficient cpu"), *build_bound_claim(**{ZONE: "west"})],
        *("submitter", f"{ZONE}=west", CLAIM_NAME, "PersistentVolume/disk"),
    ),
    "volume with a deprecated zone label": (
        [NODE, build_claiming_pod("x"), *build_bound_claim({"failure-domain.beta.kubernetes.io/zone": "north__west"})],
        *("submitter", "north, west", "PersistentVolume/disk"),
    ),
    "local volume on a full node": (
        [
            *(NODE, build_node("b", cpu=8), build_other_pod(), *build_bound_claim(**{"kubernetes.io/hostname": "a"})),
            build_claiming_pod("1 Insufficient cpu, 1 node(s) didn't match PersistentVolume's node affinity"),
        ],
        *("nobody", "The nodes are full", "Pod/notebook"),
    ),
    "volume conflict without its records": (
        [NODE, build_claiming_pod("1 node(s) had volume node affinity conflict")],
        *("submitter", "its volume is not where", CLAIM_NAME),
    ),
    "pod affinity": (
        [NODE, build_unschedulable_pod("1 node(s) didn't match pod affinity rules")],
        *("submitter", "no node meets its pod affinity"),
    ),
    "anti-affinity with its own pod": (
        [
            *(NODE, build_job_pod("first", spec={"nodeName": "a"}, phase="Running")),
            build_unschedulable_pod("1 node(s) didn't match pod anti-affinity rules"),
        ],
        *("submitter", "preferred in place of required"),
    ),
    "anti-affinity, and another node is only full": (
        [
            *(NODE, build_node("b", cpu=8), build_other_pod()),
            build_unschedulable_pod("1 Insufficient cpu, 1 node(s) didn't match pod anti-affinity rules"),
        ],
        *("nobody", "Other nodes have room, but are excluded", "Pod/notebook"),
    ),
    "anti-affinity, and another node is too small": (
        [
            *(NODE, build_node("b", cpu=2)),
            build_unschedulable_pod("1 Insufficient cpu, 1 node(s) didn't match pod anti-affinity rules"),
        ],
        *("submitter", "anti-affinity"),
    ),
    "spread": (
        [NODE, build_unschedulable_pod("1 node(s) didn't match pod topology spread constraints")],
        *("submitter", "ScheduleAnyway"),
    ),
    "spread by a missing label": (
        [
            NODE,
            build_unschedulable_pod("1 node(s) didn't match pod topology spread constraints (missing required label)"),
        ],
        *("submitter", "topologyKey"),
    ),
    "host port": (
        [NODE, build_unschedulable_pod("1 node(s) didn't have free ports for the requested pod ports")],
        *("submitter", "hostPort"),
    ),
    "node that has just joined": (
        [NODE | {"metadata": build_object("Node", "a", age=5)["metadata"]}, build_unschedulable_pod(NO_LABELS)],
        *("nobody", "A new node"),
    ),
    "new node with a startup taint": (
        [
            build_node("a", spec={"taints": [{"key": "ebs.csi.aws.com/agent-not-ready", "effect": "NoExecute"}]}, cpu=8)
            | {"metadata": build_object("Node", "a", age=30)["metadata"]},
            build_unschedulable_pod("1 node(s) had untolerated taint(s)"),
        ],
        *("nobody", "is not ready yet"),
    ),
    "cordoned node beside another pool": (
        [
            build_node("a", spec={"unschedulable": True}, cpu=8),
            build_node("b", spec={"taints": [{"key": "gpu", "effect": "NoSchedule"}]}, cpu=8),
            build_unschedulable_pod(),
        ],
        *("admin", '"a" is cordoned', "Node/a"),
    ),
    "disk pressure": (
        [
            build_node(
                "a", spec={"taints": [{"key": "node.kubernetes.io/disk-pressure", "effect": "NoSchedule"}]}, cpu=8
            ),
            build_unschedulable_pod(),
        ],
        *("admin", "disk-pressure", "Node/a"),
    ),
    "DaemonSet leaves too little": (
        [NODE, build_other_pod(owner=DAEMON_SET, cpu=5), build_unschedulable_pod()],
        *("submitter", "3 CPU beside its DaemonSet pods"),
    ),
    "device plugin is not running": (
        [NODE, build_unschedulable_pod(containers=build_pod_set(gpu=1)["template"]["spec"]["containers"])],
        *("admin", "device plugin", "Node/a"),
    ),
    "flavor's labels conflict with the selector": (
        [
            *build_two_flavors({"pool": "cheap"}, {"pool": "fast"}),
            *(build_node("a", {"pool": "cheap"}, cpu=8), build_node("b", {"pool": "fast", "disk": "ssd"}, cpu=8)),
            *build_admitted_job(spec={"nodeSelector": {"disk": "ssd"}}),
            build_unschedulable_pod(NO_LABELS, nodeSelector={"disk": "ssd", "pool": "cheap"}),
        ],
        *("submitter", "with pool=fast in its nodeSelector", "ResourceFlavor/standard", "ResourceFlavor/reserved"),
    ),
    "full flavor beside an idle one that no selector can choose": (
        [
            *build_two_flavors({"spot": "true"}, {"reserved": "true"}),
            *(build_node("a", {"spot": "true"}, cpu=8), build_node("b", {"reserved": "true"}, cpu=8)),
            *(build_other_pod(), build_unschedulable_pod(nodeSelector={"spot": "true"})),
        ],
        *("nobody", 'list "reserved" first', "ResourceFlavor/reserved", "Pod/notebook"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_obstacle_is_named_with_who_must_act(case):
    objects, who, phrase, *object_names = CASES[case]
    verdict = diagnose_objects(*build_admitted_job(), *objects)
    assert_cause(verdict, who, "pods-unschedulable", *object_names)
    assert phrase in get_verdict_text(verdict)


@pytest.mark.parametrize(
    ("reasons", "who"),
    [
        ("1 Insufficient cpu, 1 node(s) had untolerated taint {a: b}", "nobody"),
        ("2 node(s) were unschedulable", "admin"),
        ("2 node(s) didn't match pod affinity rules", "submitter"),
    ],
)
def test_scheduler_message_decides_without_nodes(reasons, who):
    objects = *build_admitted_job(age=1300), build_unschedulable_pod(reasons, age=1300)
    verdict = diagnose_objects(*objects, unread={"Node": "forbidden"})
    assert_cause(verdict, who, "pods-unschedulable")


@pytest.mark.parametrize(("kind", "who"), [("Job", "nobody"), ("JobSet", "submitter")])
def test_nodes_filled_by_own_pods_block_only_a_gang(kind, who):
    job = JOB if kind == "Job" else build_object(kind, "train", "team", spec={})
    bound_pods = [build_job_pod(name, job, spec={"nodeName": "a"}, phase="Running") for name in "xy"]
    verdict = diagnose_objects(*build_admitted_job(job=job), NODE, *bound_pods, build_unschedulable_pod(job=job))
    assert_cause(verdict, who, "pods-unschedulable")
    assert "own pods fill every node" in get_verdict_text(verdict)


def test_holder_of_lower_priority_is_named_only_to_readers_who_may_see_it():
    other_job = build_job("hidden-holder", namespace="other", suspend=False)
    job, workload = build_admitted_job()
    workload["spec"]["priority"] = 100
    engine = build_engine(
        *(job, workload, build_unschedulable_pod(), build_node("a", cpu=4), *build_admitted_job(job=other_job)),
        build_job_pod("hidden-pod", other_job, spec={"nodeName": "a"}, phase="Running"),
    )
    key = job["metadata"]["uid"]
    verdict = engine.render_verdict(key)
    assert_cause(verdict, "nobody", "pods-unschedulable", "Job/hidden-holder", "ResourceFlavor/standard")
    assert "instead of preempting" in get_verdict_text(verdict)
    assert "hidden" not in repr(engine.render_verdict(key, VerdictRenderer(engine.shared_state, "team".__eq__)))


SCALE_UP = "TriggeredScaleUp", "pod triggered scale-up: [{burst 0->1 (max: 8)}]"
MAX_SIZE = "NotTriggerScaleUp", "pod didn't trigger scale-up: 1 max node group size reached"
KARPENTER_FAILURE = "Failed to schedule pod, "


@pytest.mark.parametrize(
    ("events", "who", "phrase"),
    [
        ([], "submitter", "larger than any node"),
        ([(*SCALE_UP, 30)], "nobody", "A node is coming"),
        ([(*SCALE_UP, 1500)], "admin", "has not arrived"),
        ([(*MAX_SIZE, 60), (*SCALE_UP, 30)], "nobody", "A node is coming"),
        ([(*SCALE_UP, 60), (*MAX_SIZE, 30)], "admin", "max node group size"),
        ([(*SCALE_UP, 30), ("FailedScaleUp", "GCE out of resources", 30)], "admin", "out of resources"),
        ([("NotTriggerScaleUp", "pod didn't trigger scale-up: 2 Insufficient cpu", 30)], "submitter", "2 Insufficient"),
        ([("TriggeredScaleUp", "pod triggered scale-up: [{exceeded-quota 0->1}]", 30)], "nobody", "A node is coming"),
        ([("NotTriggerScaleUp", 'Pod didn\'t trigger scale-up: 1 exceeded quota: "gpus"', 30)], "admin", "gpus"),
        *(
            ([("FailedScheduling", f"{KARPENTER_FAILURE}{reason}, requirements=quota In [a]", 30)], who, reason)
            for reason, who in [
                ("no instance type met the scheduling requirements or had a required offering", "submitter"),
                ("no instance type had enough resources or had a required offering", "submitter"),
                ("no instance type has the required offering", "admin"),
                ("nodepool requirements filtered out all available instance types", "admin"),
            ]
        ),
        ([("Nominated", "Pod should schedule on: nodeclaim/gpu-x7", 30)], "nobody", "Karpenter says"),
        (
            [("FailedScheduling", f"{KARPENTER_FAILURE}all available instance types exceed limits for nodepool", 30)],
            *("admin", "exceed limits"),
        ),
        (
            [("FailedScheduling", f"{KARPENTER_FAILURE}no instance type has enough resources", 30)],
            *("submitter", "Karpenter says"),
        ),
    ],
)
def test_latest_autoscaler_event_overrides_present_nodes(events, who, phrase):
    pod = build_unschedulable_pod()
    manifests = [
        (build_event if event[0].startswith("Failed") else build_normal_event)(pod, *event) for event in events
    ]
    verdict = diagnose_objects(*build_admitted_job(), build_node("small", cpu=2), pod, *manifests)
    assert_cause(verdict, who, "pods-unschedulable")
    assert phrase in get_verdict_text(verdict)


def test_full_nodes_still_free_up_when_the_autoscaler_is_at_its_limit():
    pod = build_unschedulable_pod()
    verdict = diagnose_objects(*build_admitted_job(), NODE, build_other_pod(), pod, build_normal_event(pod, *MAX_SIZE))
    assert_cause(verdict, "nobody", "pods-unschedulable", "Pod/notebook")


INSTANCE_TYPE = "node.kubernetes.io/instance-type"


@pytest.mark.parametrize(
    ("labels", "age", "coverage", "expected_who", "expected_code"),
    [
        ({"karpenter.sh/nodepool": "system"}, 10, {}, "nobody", "pods-unschedulable"),
        ({"karpenter.sh/nodepool": "system"}, 100, {}, "nobody", "unknown"),
        ({INSTANCE_TYPE: "m5.large"}, 1100, {}, "nobody", "unknown"),
        ({INSTANCE_TYPE: "m5.large"}, 1300, {}, "submitter", "pods-unschedulable"),
        ({INSTANCE_TYPE: "m5.large"}, 1300, {"lacks_events": True}, "nobody", "unknown"),
        ({INSTANCE_TYPE: "m5.large"}, 3700, {"lacks_events": True}, "submitter", "pods-unschedulable"),
        ({INSTANCE_TYPE: "k3s"}, 100, {}, "submitter", "pods-unschedulable"),
        ({}, 100, {"unread": {"Node": "forbidden", "Event": "forbidden"}}, "nobody", "unknown"),
        ({}, 10, {"unread": {"Node": "forbidden"}}, "nobody", "unknown"),
    ],
)
def test_cloud_may_add_a_node_without_an_event(labels, age, coverage, expected_who, expected_code):
    objects = [*build_admitted_job(age=age), build_node("small", labels, cpu=2)]
    verdict = diagnose_objects(*objects, build_unschedulable_pod(NO_LABELS, age=age), **coverage)
    assert_cause(verdict, expected_who, expected_code)


@pytest.mark.parametrize(
    ("nodes", "node_selector", "expected_who", "expected_code"),
    [
        ([build_node("small", spec={"providerID": "vsphere://4203-a7"}, cpu=2)], {}, "nobody", "unknown"),
        ([build_node("small", spec={"providerID": "ocid1.instance.oc1.a7"}, cpu=2)], {}, "nobody", "unknown"),
        ([build_node("small", cpu=2)], {"karpenter.sh/nodepool": "gpu"}, "nobody", "unknown"),
        ([], {}, "nobody", "unknown"),
        ([build_node("small", spec={"providerID": "kind://docker/a"}, cpu=2)], {}, "submitter", "pods-unschedulable"),
        ([build_node("small", cpu=2)], {}, "submitter", "pods-unschedulable"),
    ],
)
def test_silent_autoscaler_is_possible_without_cloud_labels(nodes, node_selector, expected_who, expected_code):
    verdict = diagnose_objects(*build_admitted_job(), *nodes, build_unschedulable_pod(nodeSelector=node_selector))
    assert_cause(verdict, expected_who, expected_code)


def test_autoscaler_timeout_starts_at_admission_for_a_pod_that_was_gated():
    node = build_node("small", {INSTANCE_TYPE: "m5.large"}, cpu=2)
    verdict = diagnose_objects(*build_admitted_job(age=10), node, build_unschedulable_pod(age=5000))
    assert_cause(verdict, "nobody", "pods-unschedulable")


def test_unrecognized_rejection_is_unknown():
    verdict = diagnose_objects(*build_admitted_job(), NODE, build_unschedulable_pod("1 gang not ready"))
    assert_cause(verdict, "nobody", "unknown")
    assert "gang not ready" in get_verdict_text(verdict)


def test_unbound_claim_that_was_not_read_is_unknown():
    unread = {"PersistentVolumeClaim": "forbidden"}
    verdict = diagnose_objects(*build_admitted_job(), NODE, build_claiming_pod(UNBOUND), unread=unread)
    assert_cause(verdict, "nobody", "unknown", CLAIM_NAME)


def test_claim_event_updates_the_verdict_incrementally():
    engine = build_engine(*build_admitted_job(), build_claiming_pod(UNBOUND), build_claim(age=5))
    event = build_event(build_claim(), "ProvisioningFailed", "disk quota exceeded")
    engine.apply_changes(Changes(NOW, changed=build_records(event, base=False)))
    assert_cause(next(engine.iter_verdicts()), "admin", "pods-unschedulable", CLAIM_NAME)


@pytest.mark.parametrize(
    ("claims", "unread", "expected_codes"),
    [([], {}, ["claim-missing"]), ([build_claim()], {}, []), ([], {"PersistentVolumeClaim": "forbidden"}, [])],
)
def test_missing_claim_is_noted_before_admission(claims, unread, expected_codes):
    verdict = diagnose_objects(build_job(pod_set=build_pod_set(spec={"volumes": VOLUMES})), *claims, unread=unread)
    assert [note.code for note in verdict.notes] == expected_codes


@pytest.mark.parametrize(("reason", "who"), [("1 Insufficient cpu", "submitter"), (NO_LABELS, "admin")])
def test_pool_at_zero_whose_nodes_are_too_small_is_the_submitters_to_fix(reason, who):
    pod = build_unschedulable_pod(NO_LABELS, nodeSelector={"pool": "burst"})
    event = build_normal_event(pod, "NotTriggerScaleUp", f"pod didn't trigger scale-up: {reason}")
    flavor = build_flavor("standard", nodeLabels={"pool": "burst"})
    assert_cause(diagnose_objects(*build_admitted_job(), flavor, NODE, pod, event), who, "pods-unschedulable")


@pytest.mark.parametrize(("node_age", "who"), [(200, "nobody"), (400, "admin")])
def test_new_cloud_node_has_time_to_advertise_its_devices(node_age, who):
    labels = {"cloud.google.com/gke-nodepool": "gpu"}
    node = build_node("a", cpu=8) | {"metadata": build_object("Node", "a", age=node_age, labels=labels)["metadata"]}
    containers = build_pod_set(gpu=1)["template"]["spec"]["containers"]
    pod = build_unschedulable_pod(age=1500, containers=containers, nodeSelector=labels)
    assert_cause(diagnose_objects(*build_admitted_job(age=1500), node, pod), who, "pods-unschedulable")


@pytest.mark.parametrize(
    ("preemption_result", "who"),
    [
        ("2 Preemption is not helpful for scheduling", "submitter"),
        ("1 Preemption is not helpful for scheduling, 1 No preemption victims found for incoming pod", "nobody"),
    ],
)
def test_preemption_result_tells_small_nodes_from_full_ones_without_nodes(preemption_result, who):
    reasons = f"2 Insufficient cpu. preemption: 0/2 nodes are available: {preemption_result}"
    objects = *build_admitted_job(age=1300), build_unschedulable_pod(reasons, age=1300)
    assert_cause(diagnose_objects(*objects, unread={"Node": "forbidden"}), who, "pods-unschedulable")


@pytest.mark.parametrize(("pod_count", "is_suggested"), [(2, True), (3, False)])
def test_idle_flavor_is_suggested_only_if_its_topology_holds_the_job(pod_count, is_suggested):
    job, workload = build_admitted_job()
    workload["spec"]["podSets"][0]["count"] = pod_count
    verdict = diagnose_objects(
        *(job, workload, *build_two_flavors({"pool": "cheap"}, {"pool": "fast"})),
        build_object("Topology", "hosts", spec={"levels": [{"nodeLabel": "kubernetes.io/hostname"}]}),
        build_flavor("reserved", nodeLabels={"pool": "fast"}, topologyName="hosts"),
        *(build_node("a", {"pool": "cheap"}, cpu=8), build_node("b", {"pool": "fast"}, cpu=8)),
        *(build_other_pod(), build_unschedulable_pod(nodeSelector={"pool": "cheap"})),
    )
    assert ('"reserved"' in get_verdict_text(verdict)) == is_suggested


def build_provisioning_event(age):
    return build_normal_event(build_claim(), "Provisioning", "External provisioner is provisioning volume", age)


@pytest.mark.parametrize(
    ("events", "coverage", "expected_who", "expected_code", "expected_phrase"),
    [
        ([build_provisioning_event(290)], {}, "nobody", "pods-unschedulable", "is being provisioned"),
        ([build_provisioning_event(1900)], {}, "nobody", "unknown", "has reported no error"),
        (
            [build_event(build_claim(), "ProvisioningFailed", "rpc error: code = DeadlineExceeded desc = timeout", 99)],
            *({}, "nobody", "unknown", "DeadlineExceeded"),
        ),
        (
            [build_event(build_claim(), "ProvisioningFailed", "disk quota exceeded", 99), build_provisioning_event(5)],
            *({}, "admin", "pods-unschedulable", "disk quota exceeded"),
        ),
        (
            [build_normal_event(build_claim(), "ExternalProvisioning", "Waiting for a volume to be created")],
            *({}, "admin", "pods-unschedulable", "has not provided one"),
        ),
        ([], {"unread": {"Event": "forbidden"}}, "nobody", "unknown", "Events were not read"),
        ([], {"lacks_events": True}, "nobody", "unknown", "Events were not read"),
    ],
)
def test_unbound_claim_follows_its_provisioners_events(events, coverage, expected_who, expected_code, expected_phrase):
    claim = build_claim(age=300, storageClassName="fast")
    verdict = diagnose_objects(*build_admitted_job(), NODE, build_claiming_pod(UNBOUND), claim, *events, **coverage)
    assert_cause(verdict, expected_who, expected_code, CLAIM_NAME)
    assert expected_phrase in get_verdict_text(verdict)


@pytest.mark.parametrize(
    ("pod", "blocking_code"),
    [
        (build_unschedulable_pod(), "pods-unschedulable"),
        (build_job_pod(spec={"nodeName": "a"}), "container-cannot-start"),
    ],
)
@pytest.mark.parametrize("version", ["0.13.4", "0.19.2"])
def test_failed_node_does_not_block_a_job_that_kueue_moves(pod, blocking_code, version):
    job, workload = build_admitted_job()
    slices = [{"domainCount": 1, "valuesPerLevel": [{"universal": "a"}], "podCounts": {"universal": 1}}]
    [assignment] = workload["status"]["admission"]["podSetAssignments"]
    assignment["topologyAssignment"] = {"levels": ["kubernetes.io/hostname"], "slices": slices}
    verdict = diagnose_objects(job, workload, pod, build_node("a", ready=False, cpu=8), build_installation(version))
    assert_cause(verdict, *(("nobody", "unknown") if version == "0.19.2" else ("admin", blocking_code)), "Node/a")

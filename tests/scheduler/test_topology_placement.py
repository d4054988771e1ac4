"""Placement on topology domains. The expected domains follow from Kueue's `findTopologyAssignment`."""

import random
import time
from collections import Counter

import pytest

from kueueui.records.base import Requirement
from kueueui.records.job_diagnosis import PodPlacement, PodSetUsage, ResourceGroupRequest
from kueueui.records.pods import HOSTNAME_LABEL, Node, PodSpec, Taint, Toleration, TopologyRequest
from kueueui.scheduler.releases import LATEST_RELEASE, get_features
from kueueui.scheduler.topology.domain_counts import DomainCounts, resolve_pod_shape
from kueueui.scheduler.topology.domain_search import DomainSearch
from kueueui.scheduler.topology.flavor_snapshot import FlavorSnapshot
from kueueui.scheduler.topology.snapshot import TopologySnapshot
from kueueui.scheduler.topology.tree import TopologyTree

HOST = HOSTNAME_LABEL
LEVELS = ("block", "rack", HOST)
GPU_COUNTS = {"a11": 4, "a12": 4, "a21": 3, "a22": 2, "b11": 1, "b21": 6}


def build_node(name, gpu_count, max_pods=110, **fields):
    """The first character of `name` is the block, and the first two are the rack."""
    labels = {"block": name[0], "rack": name[:2], HOST: name}
    allocatable = (("gpu", gpu_count * 1000), ("pods", max_pods * 1000))
    return Node(kind="Node", name=name, uid=name, labels=labels, allocatable=allocatable, **fields)


def build_snapshot(*nodes, levels=LEVELS, release=LATEST_RELEASE, flavors=("main",), tolerations=(), **gpu_counts):
    nodes += tuple(build_node(name, gpu_count) for name, gpu_count in gpu_counts.items())
    tree = TopologyTree(levels, nodes, tolerations)
    return TopologySnapshot({name: FlavorSnapshot(tree) for name in flavors}, get_features(release))


def build_request(count, gpus=1, name="workers", flavor="main", leader_gpus=None, spec=None, delayed=(), **topology):
    placement = PodPlacement(
        count=count,
        spec=PodSpec(requests=(("gpu", gpus * 1000),), **(spec or {})),
        topology=TopologyRequest(**topology) if topology else None,
        leader_pod_set="" if leader_gpus is None else "leader",
        leader_requests=() if leader_gpus is None else (("gpu", leader_gpus * 1000),),
        delayed_flavors=delayed,
    )
    return ResourceGroupRequest(name, (), (flavor,), placement), flavor


def build_usage(flavor="main", **gpu_counts):
    domains = tuple(((name,), count) for name, count in gpu_counts.items())
    return (PodSetUsage("other", flavor, (("gpu", 1000),), domains),)


def assign_pods(snapshot, *requests):
    """Return each pod set's pod counts by leaf, or None."""
    usage = snapshot.find_assignment(requests)
    assert snapshot.has_capacity(requests) == (usage is not None)
    return usage and {item.pod_set: {leaf_id[-1]: count for leaf_id, count in item.domains} for item in usage}


@pytest.mark.parametrize(
    ("count", "topology", "expected"),
    [
        (5, {"required": "rack"}, {"a21": 3, "a22": 2}),
        (7, {"required": "rack"}, {"a11": 4, "a12": 3}),
        (9, {"required": "rack"}, None),
        (2, {"required": HOST}, {"a22": 2}),
        (7, {"required": HOST}, None),
        (7, {"required": "block"}, {"b11": 1, "b21": 6}),
        (6, {"preferred": "rack"}, {"b21": 6}),
        (10, {"preferred": "rack"}, {"a11": 4, "a12": 4, "a22": 2}),
        (14, {"preferred": "rack"}, {"a11": 4, "a12": 4, "b21": 6}),
        (21, {"preferred": "rack"}, None),
        (3, {"unconstrained": True}, {"a21": 3}),
        (7, {"unconstrained": True}, {"b11": 1, "a22": 2, "a21": 3, "a11": 1}),
        (7, {}, {"b11": 1, "a22": 2, "a21": 3, "a11": 1}),
        (8, {"required": "block", "slice_level": HOST, "slice_size": 4}, {"a11": 4, "a12": 4}),
        (12, {"required": "block", "slice_level": HOST, "slice_size": 4}, None),
        (12, {"slice_level": HOST, "slice_size": 4}, {"a11": 4, "a12": 4, "b21": 4}),
        (5, {"required": "block", "slice_level": "rack", "slice_size": 5}, {"b21": 5}),
        (4, {"required": "rack", "slice_level": "block", "slice_size": 2}, None),
        (4, {"required": "zone"}, None),
    ],
)
def test_request_gets_expected_domains(count, topology, expected):
    assignment = assign_pods(build_snapshot(**GPU_COUNTS), build_request(count, **topology))
    assert assignment == (expected and {"workers": expected})


def test_nodes_below_slice_level_are_filled_smallest_first():
    request = build_request(6, required="rack", slice_level="rack", slice_size=6)
    assert assign_pods(build_snapshot(a11=5, a12=4, a13=1), request) == {"workers": {"a13": 1, "a12": 4, "a11": 1}}


@pytest.mark.parametrize(
    ("release", "topology", "expected"),
    [
        ((14, 0), {"unconstrained": True}, {"b21": 6, "b11": 1}),
        ((10, 0), {"required": "block"}, {"a11": 4, "a12": 3}),
    ],
)
def test_earlier_release_uses_its_own_profile(release, topology, expected):
    snapshot = build_snapshot(release=release, **GPU_COUNTS)
    assert assign_pods(snapshot, build_request(7, **topology)) == {"workers": expected}


def test_inner_slices_round_down_each_node():
    request = build_request(8, required="block", slice_level="rack", slice_size=4, inner_slices=((HOST, 2),))
    assert assign_pods(build_snapshot(a11=3, a12=1, a21=4), request) is None
    assert assign_pods(build_snapshot(a11=3, a12=3, a21=4), request) == {"workers": {"a11": 2, "a12": 2, "a21": 4}}


@pytest.mark.parametrize("inner_slices", [((HOST, 3),), (("block", 2),), (("zone", 2),), ((HOST, 0),)])
def test_invalid_inner_slices_never_fit(inner_slices):
    request = build_request(4, slice_level="rack", slice_size=4, inner_slices=inner_slices)
    assert assign_pods(build_snapshot(a11=12), request) is None


def test_leader_shares_domain_with_workers():
    request = build_request(2, gpus=4, leader_gpus=1, required="rack")
    assert assign_pods(build_snapshot(a11=4, a12=4, a21=1), request) is None
    expected = {"workers": {"a21": 1, "a22": 1}, "leader": {"a22": 1}}
    assert assign_pods(build_snapshot(a11=4, a12=4, a21=4, a22=5), request) == expected


def test_leader_goes_where_it_displaces_no_needed_worker():
    request = build_request(3, gpus=4, leader_gpus=1, preferred="rack")
    expected = {"workers": {"a11": 2, "b11": 1}, "leader": {"c11": 1}}
    assert assign_pods(build_snapshot(a11=8, b11=4, c11=1), request) == expected


def test_pod_sets_are_placed_together_in_order():
    snapshot = build_snapshot(a11=4, a21=2)
    first, second = build_request(2, name="first", required="rack"), build_request(4, name="second", required="rack")
    assert assign_pods(snapshot, first, second) == {"first": {"a21": 2}, "second": {"a11": 4}}
    assert assign_pods(snapshot, build_request(3, name="first", required="rack"), second) is None
    assert assign_pods(snapshot, second) == {"second": {"a11": 4}}


def test_pod_set_with_two_topology_flavors_never_fits():
    snapshot = build_snapshot(a11=4, flavors=("main", "other"))
    assert assign_pods(snapshot, build_request(1), build_request(1, flavor="other")) is None


def test_flavor_without_topology_or_with_delayed_placement_always_fits():
    snapshot = build_snapshot(a11=1)
    assert assign_pods(snapshot, build_request(9, flavor="plain")) == ()
    assert assign_pods(snapshot, build_request(9, delayed=("main",))) == ()


def test_unusable_nodes_are_excluded():
    tainted = build_node("a11", 1, taints=(Taint("repair", effect="NoSchedule"),))
    nodes = tainted, build_node("a12", 1, ready=False), build_node("a13", 1, unschedulable=True)
    tolerations = (Toleration("repair", "Exists"),)
    assert assign_pods(build_snapshot(*nodes), build_request(1)) is None
    assert assign_pods(build_snapshot(*nodes), build_request(1, spec={"tolerations": tolerations}))
    assert assign_pods(build_snapshot(*nodes, tolerations=tolerations), build_request(1))
    assert assign_pods(build_snapshot(*nodes, tolerations=tolerations), build_request(2)) is None
    assert assign_pods(build_snapshot(build_node("a11", 8, max_pods=2)), build_request(3)) is None


@pytest.mark.parametrize(
    "spec", [{"node_selector": (("rack", "a2"),)}, {"node_affinity": ((Requirement("rack", "NotIn", ("a1",)),),)}]
)
def test_node_constraints_apply_only_to_node_leaves(spec):
    request = build_request(1, spec=spec)
    assert assign_pods(build_snapshot(a11=1, a21=2), request) == {"workers": {"a21": 1}}
    assert assign_pods(build_snapshot(a11=1, a21=2, levels=LEVELS[:2]), request) == {"workers": {"a1": 1}}


def test_lowest_level_above_nodes_sums_their_capacity():
    (usage,) = build_snapshot(a11=3, a12=3, levels=LEVELS[:2]).find_assignment([build_request(1, gpus=6)])
    assert usage.domains == ((("a", "a1"), 1),)


@pytest.mark.parametrize(("release", "expected"), [((18, 0), False), ((17, 8), True)])
def test_overlapping_flavors_share_nodes_since_0_18(release, expected):
    snapshot = build_snapshot(a11=4, flavors=("main", "other"), release=release)
    snapshot.add_usage(build_usage("other", a11=1))
    assert snapshot.has_capacity([build_request(4)]) == expected


def test_copy_and_empty_simulation_are_independent_of_usage():
    snapshot, requests = build_snapshot(a11=4), [build_request(2)]
    snapshot.add_usage(build_usage(a11=1))
    copy, assignment = snapshot.copy(), snapshot.find_assignment(requests)
    snapshot.add_usage(build_usage(a11=2))
    assert (snapshot.find_assignment(requests), snapshot.can_fit(assignment)) == (None, False)
    assert (copy.find_assignment(requests), copy.can_fit(assignment)) == (assignment, True)
    assert snapshot.find_assignment(requests, simulate_empty=True) == assignment


def generate_request(rng, name):
    slice_size = rng.choice([1, 1, 2, 4])
    topology = rng.choice([{}, {"required": "rack"}, {"required": "block"}, {"preferred": "rack"}])
    if slice_size > 1:
        inner_slices = rng.choice([(), ((HOST, 2),)])
        topology |= {"slice_level": "rack", "slice_size": slice_size, "inner_slices": inner_slices}
    leader_gpus = rng.choice([None, None, 0, 3]) if name == "workers" else None
    return build_request(slice_size * rng.randint(1, 3), rng.randint(1, 3), name, leader_gpus=leader_gpus, **topology)


@pytest.mark.parametrize("seed", range(10))
def test_incremental_assignments_equal_fresh_ones_and_never_overcommit(seed):
    rng = random.Random(seed)
    gpu_counts = {f"{block}{rack}{host}": rng.choice([2, 4, 8]) for block in "ab" for rack in "123" for host in "12"}
    snapshot, admitted = build_snapshot(**gpu_counts), []
    for _ in range(150):
        if admitted and rng.random() < 0.4:
            snapshot.remove_usage(admitted.pop(rng.randrange(len(admitted))))
        requests = [generate_request(rng, name) for name in ("workers", "extra")[: rng.randint(1, 2)]]
        assert assign_pods(snapshot, *requests) == assign_pods(snapshot.copy(), *requests)
        if usage := snapshot.find_assignment(requests):
            expected = {group.pod_set: group.placement.count for group, _ in requests}
            expected |= {"leader": 1} if requests[0][0].placement.leader_pod_set else {}
            assert {item.pod_set: sum(count for _, count in item.domains) for item in usage} == expected
            snapshot.add_usage(usage)
            admitted.append(usage)
        used = Counter()
        for item in (item for usage in admitted for item in usage):
            used.update({name: count * item.requests[0][1] // 1000 for (name,), count in item.domains})
        assert used <= Counter(gpu_counts)


@pytest.mark.parametrize("release", [(10, 6), (12, 10), LATEST_RELEASE])
def test_indexed_placement_equals_a_search_over_all_leaves(release):
    rng, taint = random.Random(0), Taint("spot", "", "NoSchedule")
    nodes = [
        build_node(f"{rng.choice('ab')}{rng.randrange(9)}{index}", rng.randrange(40), rng.choice([3, 110]), **fields)
        for index, fields in enumerate(rng.choices([{}, {"taints": (taint,)}], [9, 1], k=300))
    ]
    snapshot = build_snapshot(*nodes, release=release)
    tree = snapshot.flavors["main"].tree
    free = {resource: list(column) for resource, column in tree.allocatable.items()}
    for _ in range(200):
        topology = rng.choice([{}, {}, {"required": HOST}, {"preferred": HOST}, {"required": "rack"}])
        request = build_request(rng.choice([1, 2, 5, 12]), rng.choice([0, 1, 4, 9, 41]), **topology)
        placement = request[0].placement
        counts = DomainCounts(tree, resolve_pod_shape(tree, placement))
        counts.recount_leaves(range(len(nodes)), free)
        assigned = DomainSearch(counts, placement, get_features(release)).assign_leaves()
        expected = assigned and {"workers": {tree.leaf_ids[item.domain][0]: item.pod_count for item in assigned}}
        assert assign_pods(snapshot, request) == expected

        for leaf in rng.sample(range(len(nodes)), 4):
            snapshot.add_usage(build_usage(**{tree.leaf_ids[leaf][0]: 1}))
            free["gpu"][leaf] -= 1000
            free["pods"][leaf] -= 1000
        snapshot = snapshot.copy() if rng.random() < 0.1 else snapshot


def test_capacity_check_per_preemption_candidate_is_fast_at_5000_nodes():
    names = [f"{chr(256 + index // 500)}{chr(256 + index // 20 % 25)}{index}" for index in range(5000)]
    snapshot = build_snapshot(*(build_node(name, 8) for name in names))
    candidates = [build_usage(**{name: 8}) for name in names]
    for usage in candidates:
        snapshot.add_usage(usage)
    requests, fit_count, started_at = [build_request(20, gpus=8, required="rack")], 0, time.process_time()
    for usage in candidates:
        snapshot.remove_usage(usage)
        fit_count += snapshot.has_capacity(requests)
    assert fit_count == 5000 - 19
    assert time.process_time() - started_at < 3  # a full recount for each candidate takes several times as long

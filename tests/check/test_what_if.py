"""Tests of configuration changes. Each runs on an engine with every record, and on the stored verdicts."""

import json
import random
import weakref

import msgspec
import pytest

from kueueui.cluster.files import InputError, read_manifests
from kueueui.cluster.files.snapshots import pause_garbage_collection
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.mirror.models import MirrorState
from kueueui.records.snapshot import Snapshot
from kueueui.simulation.check.runner import run_check, run_sandbox_check
from kueueui.simulation.check.tables import build_what_if_tables
from kueueui.verdicts.check import check_manifest
from kueueui.verdicts.sandbox import SandboxRequest, build_sandbox
from kueueui.verdicts.scope import ALL_NAMESPACES
from tests.builders import (
    KUEUE_PREFIX,
    NOW,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_config,
    build_flavor,
    build_installation,
    build_job,
    build_limit_range,
    build_local_queue,
    build_node,
    build_object,
    build_pod_set,
    build_records,
    build_resource_group,
    build_workload,
    format_time_ago,
    get_cause_codes,
)
from tests.capacity.clusters import build_gang, build_gpu_node, build_gpu_pool, build_placed_workload
from tests.scheduler.test_agreement import QUEUES, generate_case
from tests.stored import store_snapshot

ATTEMPTED_STATUS = {"conditions": [build_condition("QuotaReserved", False, "Pending")]}


@pytest.fixture(params=["records", "stored"])
def check(request, db):
    def check_changes(manifests, *cluster):
        snapshot, data = Snapshot(build_records(*cluster), NOW), json.dumps(manifests).encode()
        if request.param == "records":
            return run_check(diagnose_snapshot(snapshot), snapshot.records, read_manifests(data, "input").records)
        store_snapshot(snapshot)
        MirrorState.objects.update(stopped_at=NOW)
        return check_manifest(data, ALL_NAMESPACES)

    return check_changes


def build_team_queue(name, cpu, **spec):
    return build_cluster_queue(name, build_resource_group(standard={"cpu": cpu}), **{"cohortName": "all", **spec})


def build_team(name, cpu, **spec):
    return [build_team_queue(name, cpu, **spec), build_local_queue(name, name)]


def build_holder(name, team, cpu, priority=0):
    return build_admitted_workload(name, team, cpu=cpu, meta={"priority": priority}, spec={"queueName": team})


def build_pending(name, team, cpu, **options):
    return build_workload(name, build_pod_set(cpu=cpu), queue=team, status=ATTEMPTED_STATUS, **options)


def mark_deleted(manifest):
    return manifest | {"metadata": manifest["metadata"] | {"deletionTimestamp": format_time_ago(0)}}


def get_names(jobs):
    return [job.name for job in jobs]


def test_moving_quota_between_teams_evicts_a_third_teams_borrower(check):
    reclaim = {"preemption": {"reclaimWithinCohort": "Any"}}
    cluster = [
        *build_team("a", 8),
        *build_team("b", 0, **reclaim),
        *build_team("c", 0),
        build_holder("borrower", "c", 8),
        build_pending("first", "b", 4),
        build_pending("second", "b", 4),
    ]
    result = check([build_team_queue("a", 0), build_team_queue("b", 8, **reclaim)], *cluster)
    assert get_names(result.would_start) == ["first", "second"]
    assert msgspec.to_builtins(result.would_stop[0]) == {
        "kind": "Workload",
        "namespace": "team",
        "name": "borrower",
        "reason": "preempted",
        "requests": {"cpu": 8},
        "run_seconds": 60,
    }
    assert result.failures == ("1 running job would stop.",)
    assert [(change.before.name, change.after.state) for change in result.changed] == [
        ("borrower", "waiting"),
        ("first", "running"),
        ("second", "running"),
    ]
    bounds = {
        change.cluster_queue: (msgspec.structs.astuple(change.before), msgspec.structs.astuple(change.after))
        for change in result.quota_changes
    }
    assert bounds == {"a": ((8, 0, 8), (0, 0, 8)), "b": ((0, 0, 8), (8, 8, 8))}


def test_higher_quota_starts_jobs_in_queue_order_and_passes(check):
    pending = [build_pending("low", "a", 4), build_pending("high", "a", 4, priority=5)]
    result = check([build_team_queue("a", 12)], *build_team("a", 8), build_holder("full", "a", 8), *pending)
    assert (get_names(result.would_start), result.would_stop, result.failures) == (["high"], (), ())


@pytest.mark.parametrize(
    "manifest",
    [build_team_queue("a", 8, stopPolicy="HoldAndDrain"), build_local_queue("a", "a", stopPolicy="HoldAndDrain")],
)
def test_drain_stops_running_jobs_and_frees_their_quota(check, manifest):
    cluster = [
        *build_team("a", 8),
        *build_team("b", 4),
        build_holder("drained", "a", 12),
        build_pending("next", "b", 4),
    ]
    result = check([manifest], *cluster)
    assert [(job.name, job.reason) for job in result.would_stop] == [("drained", "queue-stopped")]
    assert get_names(result.would_start) == ["next"]


@pytest.mark.parametrize(("version", "expected_name"), [("v0.16.1", "urgent"), ("v0.16.2", "strict-head")])
def test_strict_fifo_head_gets_new_quota_before_a_batched_requeue(check, version, expected_name):
    cluster = [
        build_installation(version),
        *build_team("lender", 4),
        *build_team("a", 0, queueingStrategy="StrictFIFO"),
        *build_team("b", 0),
        build_holder("holder", "lender", 4),
        build_pending("strict-head", "a", 4),
        build_pending("urgent", "b", 4, priority=10),
    ]
    assert get_names(check([build_team_queue("lender", 8)], *cluster).would_start) == [expected_name]


def test_readmitted_victim_is_not_a_loop_once_the_first_victim_has_stopped(check):
    def build_queue(name, cpu, gpu, weight):
        preemption = {"withinClusterQueue": "LowerPriority", "reclaimWithinCohort": "LowerPriority"}
        quota = build_resource_group(standard={"cpu": cpu, "gpu": gpu})
        return build_cluster_queue(name, quota, cohortName="all", preemption=preemption, fairSharing={"weight": weight})

    def build_request(name, team, priority, **requests):
        return build_workload(name, build_pod_set(**requests), queue=team, priority=priority, status=ATTEMPTED_STATUS)

    cluster = [
        build_config(fairSharing={"preemptionStrategies": ["LessThanOrEqualToFinalShare", "LessThanInitialShare"]}),
        *(build_queue("a", 12, 6, 1), build_local_queue("a", "a")),
        *(build_queue("b", 12, 0, 2), build_local_queue("b", "b")),
        build_admitted_workload("kept", "a", cpu=4, gpu=4, meta={"priority": 9}, spec={"queueName": "a"}),
        build_admitted_workload("victim", "a", cpu=2, gpu=1, meta={"priority": 5}, spec={"queueName": "a"}),
        build_request("preemptor", "a", 9, cpu=16, gpu=4),
        build_request("too-large", "b", 9, cpu=3, gpu=6),
        build_request("interloper", "b", 5, cpu=12, gpu=3),
    ]
    result = check([build_queue("a", 16, 8, 1)], *cluster)
    assert (get_names(result.would_start), get_names(result.would_stop)) == (["preemptor"], ["victim"])
    assert not result.preemption_loop


def test_hold_stops_no_running_job(check):
    result = check([build_team_queue("a", 8, stopPolicy="Hold")], *build_team("a", 8), build_holder("kept", "a", 8))
    assert (result.would_stop, result.changed, result.failures) == ((), (), ())


def test_resuming_a_queue_starts_its_drained_jobs(check):
    status = {"conditions": [build_condition("Requeued", False, "ClusterQueueStopped")]}
    cluster = [*build_team("a", 8, stopPolicy="HoldAndDrain"), build_workload("drained", queue="a", status=status)]
    assert get_names(check([build_team_queue("a", 8)], *cluster).would_start) == ["drained"]


def test_resumed_queue_attempts_its_waiting_jobs_before_its_drained_jobs(check):
    conditions = [build_condition(name, name == "Evicted", "ClusterQueueStopped") for name in ("Evicted", "Requeued")]
    drained = build_workload("drained", build_pod_set(cpu=8), queue="a", priority=9, status={"conditions": conditions})
    cluster = [*build_team("a", 8, stopPolicy="HoldAndDrain"), drained, build_pending("waiting", "a", 8)]
    assert get_names(check([build_team_queue("a", 8)], *cluster).would_start) == ["waiting"]


@pytest.mark.parametrize("strategy", ["StrictFIFO", "BestEffortFIFO"])
@pytest.mark.parametrize(("preserves_scan", "expected_started"), [(True, []), (False, ["pair"])])
def test_head_whose_pod_sets_alternate_flavors_keeps_its_scan(check, strategy, preserves_scan, expected_started):
    """In each cycle one pod set resumes its scan at the full "spot", so the two are never assigned "standard"."""

    def build_queue(cpu):
        quota = build_resource_group(standard={"cpu": cpu}, spot={"cpu": 4})
        return build_cluster_queue("pool", quota, queueingStrategy=strategy)

    pod_sets = (build_pod_set(name=name, cpu=2) for name in ("leader", "workers"))
    cluster = [
        build_config(featureGates={"FlavorFungibilityPreserveScanProgress": preserves_scan}),
        *(build_queue(3), build_flavor("spot"), build_admitted_workload("full", flavor="spot", cpu=4)),
        build_workload("pair", *pod_sets, status=ATTEMPTED_STATUS),
    ]
    result = check([build_queue(8)], *cluster)
    assert (get_names(result.would_start), result.timing_dependent) == (expected_started, ())


def get_timing_outcomes(result):
    return {job.name: (job.expected, *job.possible) for job in result.timing_dependent}


RETRY_RACE = [
    *build_team("a", 0),
    *build_team("b", 4, queueingStrategy="StrictFIFO"),
    build_holder("low", "b", 4),
    build_pending("owner", "a", 4),
    build_pending("strict-head", "b", 4, priority=5),
]


def test_race_with_the_batched_retry_is_reported(check):
    result = check([build_team_queue("a", 4)], *RETRY_RACE)
    assert (get_names(result.would_start), result.failures) == (["strict-head"], ())
    assert get_timing_outcomes(result) == {"owner": ("waits", "starts"), "strict-head": ("starts", "waits")}
    table = build_what_if_tables(result)[0]
    assert table.title == "For 2 jobs, the outcome depends on timing within Kueue"
    assert table.rows[0][2:] == ["waits", "starts"]


def test_eviction_in_another_order_fails_the_check(check):
    queue = build_team_queue("b", 4, queueingStrategy="StrictFIFO", preemption={"withinClusterQueue": "LowerPriority"})
    result = check([build_team_queue("a", 4), queue], *RETRY_RACE)
    assert (result.would_stop, get_timing_outcomes(result)["low"]) == ((), ("runs", "stops"))
    assert result.failures == ("1 running job could be evicted, depending on timing within Kueue.",)


def test_timing_dependent_jobs_of_other_tenants_are_not_named():
    snapshot = Snapshot(build_records(*RETRY_RACE), NOW)
    manifests = read_manifests(json.dumps(build_team_queue("a", 4)).encode(), "input").records
    assert run_check(diagnose_snapshot(snapshot), snapshot.records, manifests, "other".__eq__).timing_dependent == ()


def test_simulation_that_is_too_large_to_repeat_reports_timing_as_not_checked(check, monkeypatch):
    monkeypatch.setattr("kueueui.simulation.check.timing._MAX_REPEATED_COST", 0)
    result = check([build_team_queue("a", 4)], *RETRY_RACE)
    assert (result.timing_dependent, "depends on timing" in result.not_checked[0]) == ((), True)


def test_start_depends_on_which_drained_job_stops_first(check):
    cluster = [*build_team("a", 8), *build_team("b", 0), build_holder("first", "a", 4), build_holder("second", "a", 4)]
    cluster += [build_pending("large", "b", 8, priority=5), build_pending("small", "b", 4)]
    result = check([build_team_queue("a", 8, stopPolicy="HoldAndDrain")], *cluster)
    assert get_timing_outcomes(result) == {"large": ("starts", "waits"), "small": ("waits", "starts")}


def test_skipped_head_is_attempted_before_the_batched_retry(check):
    message = "Workload no longer fits after processing another workload"
    status = {"conditions": [build_condition("QuotaReserved", False, "Pending", message)]}
    skipped = build_workload("skipped", build_pod_set(cpu=4), queue="a", status=status)
    cluster = [*build_team("a", 0), *build_team("b", 0), skipped, build_pending("inadmissible", "b", 4, priority=5)]
    assert get_names(check([build_team_queue("b", 4)], *cluster).would_start) == ["skipped"]


def test_exceeded_search_budget_is_reported_and_spares_submitted_jobs(check, monkeypatch):
    monkeypatch.setattr("kueueui.scheduler.search_budget.MAX_SEARCH_COST", 0)
    queue = build_team_queue("a", 8, preemption={"withinClusterQueue": "LowerPriority"})
    cluster = [*build_team("a", 8), build_holder("low", "a", 8), build_pending("high", "a", 8, priority=9)]
    result = check([queue, build_workload("highest", build_pod_set(cpu=8), queue="a", priority=20)], *cluster)
    assert (result.is_complete, result.is_inconclusive, result.would_stop) == (False, True, ())
    assert get_names(result.jobs[0].preempts) == ["low"]


def test_exceeded_failure_budget_is_reported_and_spares_submitted_jobs(check, monkeypatch):
    monkeypatch.setattr("kueueui.simulation.check.scheduler_run._FAILURES_PER_TREE", 0)
    monkeypatch.setattr("kueueui.simulation.check.filtering_heap._EXACT_ATTEMPTS_PER_QUEUE", 0)
    cluster = [*build_team("a", 8), build_holder("low", "a", 8), build_pending("waiting", "a", 4)]
    result = check([build_team_queue("a", 16), build_workload("new", build_pod_set(cpu=4), queue="a")], *cluster)
    assert (result.is_complete, result.would_start, result.jobs[0].outlook) == (False, (), "starts")


def test_victim_that_gets_another_flavor_is_reported_as_restarted(check):
    def build_queue(policy):
        return build_cluster_queue(
            "pool",
            build_resource_group(standard={"cpu": 8}, spot={"cpu": 4}),
            preemption={"withinClusterQueue": policy},
        )

    cluster = [build_queue("Never"), build_flavor("spot"), build_admitted_workload("low", cpu=4)]
    result = check([build_queue("LowerPriority")], *cluster, build_pending("high", "batch", 8, priority=9))
    assert (get_names(result.would_start), result.would_stop, get_names(result.would_restart)) == (
        ["high"],
        (),
        ["low"],
    )
    assert result.failures == ("1 running job would be evicted and restart.",)


def test_lower_quota_blocks_a_job_of_another_queue_in_the_cohort(check):
    cluster = [*build_team("a", 8), *build_team("b", 2), build_holder("small", "b", 2), build_pending("big", "b", 10)]
    result = check([build_team_queue("a", 4)], *cluster)
    assert [(change.after.name, get_cause_codes(change.after)) for change in result.changed] == [
        ("big", ["exceeds-max-quota"])
    ]
    assert result.failures == ("1 existing job would be blocked.",)


def test_joining_another_cohort_counts_its_usage(check):
    cluster = [
        *build_team("a", 8),
        build_holder("holder", "a", 4),
        *build_team("b", 0, cohortName="alone"),
        build_pending("first", "b", 4, age=4000),
        build_pending("second", "b", 4),
    ]
    assert get_names(check([build_team_queue("b", 0)], *cluster).would_start) == ["first"]


def test_cohort_quota_starts_a_job_below_it(check):
    cohort = build_object("Cohort", "root", spec={"resourceGroups": [build_resource_group(standard={"cpu": 4})]})
    cluster = [
        *build_team("a", 0),
        build_object("Cohort", "all", spec={"parentName": "root"}),
        build_pending("x", "a", 4),
    ]
    assert get_names(check([cohort], *cluster).would_start) == ["x"]


@pytest.mark.parametrize(
    ("manifest", "code"),
    [
        (build_flavor("standard", nodeTaints=[{"key": "spot", "effect": "NoSchedule"}]), "flavor-taint-untolerated"),
        (build_limit_range(max={"cpu": 1}), "limit-range-violated"),
        (mark_deleted(build_local_queue()), "local-queue-missing"),
    ],
)
def test_other_kinds_block_pending_jobs(check, manifest, code):
    result = check([manifest], build_admitted_workload("full", cpu=8), build_pending("next", "batch", 2))
    assert [get_cause_codes(change.after)[0] for change in result.changed] == [code]


def test_new_priority_class_starts_the_job_that_names_it(check):
    job = build_job("stuck", labels={KUEUE_PREFIX + "priority-class": "high"})
    result = check([build_object("WorkloadPriorityClass", "high", value=1)], job)
    assert (get_names(result.would_start), result.changed[0].after.workload) == (["stuck"], None)


def test_lower_class_value_lets_a_running_job_be_preempted(check):
    class_ref = {"priorityClassRef": {"kind": "WorkloadPriorityClass", "name": "high"}}
    cluster = [
        build_object("WorkloadPriorityClass", "high", value=100),
        build_cluster_queue(preemption={"withinClusterQueue": "LowerPriority"}),
        build_admitted_workload("demoted", cpu=8, meta={"priority": 100}, spec=class_ref),
        build_pending("medium", "batch", 8, priority=50),
    ]
    result = check([build_object("WorkloadPriorityClass", "high", value=1)], *cluster)
    assert (get_names(result.would_start), get_names(result.would_stop)) == (["medium"], ["demoted"])


def test_flavor_typo_in_idle_queue_is_a_new_finding(check):
    result = check([build_cluster_queue("pool", build_resource_group(standrd={"cpu": 8}))])
    assert [finding.code for finding in result.new_findings] == ["flavor-missing"]
    assert result.failures == ("1 configuration fault would appear.",)


def test_corrected_flavor_clears_the_finding(check):
    result = check([build_cluster_queue()], build_cluster_queue("pool", build_resource_group(standrd={"cpu": 8})))
    assert ([finding.code for finding in result.cleared_findings], result.failures) == (["flavor-missing"], ())


@pytest.mark.parametrize(("node_cpu", "expected_codes"), [(32, ["quota-above-nodes"]), (4, [])])
def test_quota_above_nodes_fails_only_if_new(check, node_cpu, expected_codes):
    queue = build_cluster_queue("pool", build_resource_group(standard={"cpu": 800}))
    result = check([queue], build_node("only", cpu=node_cpu))
    assert [finding.code for finding in result.new_findings] == expected_codes


@pytest.mark.parametrize(
    ("existing_controller", "expected_outlook"), [("example.com/budget", "waits"), ("example.com/other", "unknown")]
)
def test_new_check_is_active_only_if_its_controller_has_activated_another(check, existing_controller, expected_outlook):
    status = {"conditions": [build_condition("Active")]}
    existing = build_object("AdmissionCheck", "old", spec={"controllerName": existing_controller}, status=status)
    queue = build_cluster_queue(admissionChecksStrategy={"admissionChecks": [{"name": "budget"}]})
    manifests = [build_object("AdmissionCheck", "budget", spec={"controllerName": "example.com/budget"}), queue]
    result = check(manifests, existing)
    assert (result.failures, result.is_inconclusive) == ((), expected_outlook == "unknown")
    assert check([*manifests, build_job()], existing).jobs[0].outlook == expected_outlook


@pytest.mark.parametrize(("worker_name", "is_inconclusive"), [("east", False), ("new", True)])
def test_multikueue_check_needs_a_worker_that_is_known_to_connect(check, worker_name, is_inconclusive):
    parameters = {"apiGroup": "kueue.x-k8s.io", "kind": "MultiKueueConfig", "name": "workers"}
    spec = {"controllerName": "kueue.x-k8s.io/multikueue", "parameters": parameters}
    active = {"conditions": [build_condition("Active")]}
    result = check(
        [
            build_object("MultiKueueCluster", "new"),
            build_object("MultiKueueConfig", "workers", spec={"clusters": [worker_name]}),
        ],
        build_object("MultiKueueCluster", "east", status=active),
        build_object("AdmissionCheck", "dispatch", spec=spec, status=active),
        build_cluster_queue(admissionChecksStrategy={"admissionChecks": [{"name": "dispatch"}]}),
    )
    assert (result.failures, result.is_inconclusive) == ((), is_inconclusive)


def test_deleting_a_flavor_in_use_is_blocked_unless_its_queue_is_deleted_too(check):
    manifests = [mark_deleted(build_flavor(name)) for name in ("spot", "standard")]
    manifests.append(mark_deleted(build_cluster_queue("old")))
    result = check(manifests, build_flavor("spot"), build_cluster_queue("old", build_resource_group(spot={"cpu": 1})))
    assert [(finding.code, finding.subject.name) for finding in result.new_findings] == [
        ("deletion-blocked", "standard")
    ]


def test_deleted_queue_keeps_its_running_jobs_and_admits_none(check):
    cluster = [build_admitted_workload("kept", cpu=8), build_pending("next", "batch", 1)]
    result = check([mark_deleted(build_cluster_queue())], *cluster)
    assert result.would_stop == ()
    assert [(change.after.name, change.after.state) for change in result.changed] == [("next", "blocked")]


def test_nothing_starts_while_block_admission_waits_for_another_tree(check):
    cluster = [
        build_config(waitForPodsReady={"timeout": "5m", "blockAdmission": True}),
        build_admitted_workload("unready", cpu=1, conditions=[build_condition("Admitted")]),
        *build_team("a", 0),
        build_pending("next", "a", 4),
    ]
    assert check([build_team_queue("a", 8)], *cluster).would_start == ()


def test_cohort_trees_do_not_both_get_the_same_node(check):
    cluster = [
        build_object("Topology", "nodes", spec={"levels": [{"nodeLabel": "kubernetes.io/hostname"}]}),
        build_flavor("standard", topologyName="nodes", nodeLabels={"pool": "a"}),
        build_node("only", {"pool": "a"}, cpu=4),
        *(item for name in "abc" for item in build_team(name, 0 if name == "a" else 4, cohortName=name)),
        build_pending("existing", "a", 2),
    ]
    jobs = [build_job(name, build_pod_set(cpu=2), queue=name) for name in "bc"]
    result = check([build_team_queue("a", 4, cohortName="a"), *jobs], *cluster)
    assert get_names(result.would_start) == ["existing"]
    assert [(job.outlook, get_cause_codes(job)) for job in result.jobs] == [
        ("starts", ["awaiting-kueue"]),
        ("waits", ["topology-no-fit"]),
    ]


def test_fair_sharing_preemption_loop_fails_the_check(check):
    preemption = {"withinClusterQueue": "LowerPriority", "reclaimWithinCohort": "Any"}
    cluster = [
        build_config(fairSharing={"preemptionStrategies": ["LessThanOrEqualToFinalShare", "LessThanInitialShare"]}),
        *build_team("a", 0),
        *build_team("b", 0),
        build_pending("large", "a", 4, priority=1),
        build_pending("other", "b", 3, priority=2),
        build_pending("small", "a", 2),
    ]
    # "large" preempts "small" by priority, "other" preempts "large" by share, and "small" reclaims its nominal quota.
    result = check([build_team_queue(name, 2, preemption=preemption) for name in "ab"], *cluster)
    assert get_names(result.preemption_loop) == ["large", "other", "small"]
    assert result.failures == ("3 jobs would be in a preemption loop.",)


@pytest.mark.parametrize(
    ("manifest", "path"),
    [
        (build_cluster_queue(queueingStrategy="FIFO"), "queueingStrategy"),
        (build_cluster_queue(preemption={"borrowWithinCohort": {"policy": "Any"}}), "borrowWithinCohort.policy"),
        (build_local_queue(stopPolicy="Drain"), "stopPolicy"),
    ],
)
def test_misspelled_policy_is_rejected(manifest, path):
    with pytest.raises(InputError, match=f"{path} must be one of"):
        read_manifests(json.dumps(manifest).encode(), "input")


def test_job_behind_a_long_backlog_starts(check):
    backlog = [build_pending(f"large-{index}", "a", 5, priority=index) for index in range(1, 100)]
    cluster = [*build_team("a", 8), build_holder("full", "a", 8), *backlog, build_pending("small", "a", 4)]
    assert get_names(check([build_team_queue("a", 12)], *cluster).would_start) == ["small"]


@pytest.mark.parametrize(("gpu_quota", "expected_blocked"), [(64, []), (12, ["large"])])
def test_quota_change_loads_only_the_gangs_that_it_can_block(db, gpu_quota, expected_blocked):
    cluster = [*build_gpu_pool(), *map(build_gpu_node, range(2))]
    cluster += [build_placed_workload(f"holder-{index}", index, 8) for index in range(2)]
    store_snapshot(Snapshot(build_records(*cluster, build_gang("small", 1, 8), build_gang("large", 2, 8)), NOW))
    MirrorState.objects.update(stopped_at=NOW)
    manifests = read_manifests(json.dumps(build_gpu_pool(gpu_quota)[-1]).encode(), "input").records
    sandbox = build_sandbox(SandboxRequest(manifests))
    result = run_sandbox_check(sandbox, manifests)
    loaded = [job.name for key, job in sandbox.engine.diagnoses.items() if sandbox.engine.get_target(key)]
    assert loaded == [item.after.name for item in result.changed if item.after.state == "blocked"] == expected_blocked


def limit_changes(monkeypatch, count):
    for name in ("MAX_CHANGES", "SAMPLE_SIZE"):
        monkeypatch.setattr(f"kueueui.simulation.check.runner.{name}", count)


def check_stored_and_whole(cluster, changes):
    """Return the result from the stored verdicts, that from every record, and how many jobs the former loaded."""
    snapshot = Snapshot(build_records(*cluster), NOW)
    store_snapshot(snapshot)
    MirrorState.objects.update(stopped_at=NOW)
    manifests = read_manifests(json.dumps(changes).encode(), "input").records
    sandbox = build_sandbox(SandboxRequest(manifests))
    result = run_sandbox_check(sandbox, manifests)
    loaded_count = sum(bool(sandbox.engine.get_target(key)) for key in sandbox.engine.diagnoses)
    return result, run_check(diagnose_snapshot(snapshot), snapshot.records, manifests), loaded_count


def test_draining_a_queue_loads_one_job_of_each_group_and_those_that_are_shown(db, monkeypatch):
    limit_changes(monkeypatch, 3)
    cluster = [*build_team("a", 8), *build_team("b", 0), build_pending("oversized", "a", 9)]
    cluster += [build_holder(f"holder-{index}", "a", 1) for index in range(8)]
    cluster += [build_pending(f"{team}-{index}", team, 1 + index % 3) for index in range(20) for team in "ab"]
    changes = [build_team_queue("a", 8, stopPolicy="HoldAndDrain"), build_team_queue("b", 0)]
    result, expected, loaded_count = check_stored_and_whole(cluster, changes)
    assert result == expected
    assert result.failures == ("8 running jobs would stop.", "28 existing jobs would be blocked.")
    assert (len(result.changed), result.changed_count) == (3, 8 + 21 + len(result.would_start))
    assert loaded_count <= 3 + 3  # the groups are the holders, the pending jobs, and the one that is too large


def test_unchanged_objects_and_fair_sharing_settings_load_no_job(db):
    workload_class = build_object("WorkloadPriorityClass", "routine", value=5)
    config = [*build_team("a", 8), build_flavor("standard"), build_limit_range(max={"cpu": 9}), workload_class]
    jobs = [build_holder("full", "a", 8), *(build_pending(f"job-{index}", "a", 1) for index in range(5))]
    changes = [*config, build_config(fairSharing={"preemptionStrategies": ["LessThanInitialShare"]})]
    result, expected, loaded_count = check_stored_and_whole([*config, build_config(), *jobs], changes)
    assert (result, result.changed_count, loaded_count) == (expected, 0, 0)


def generate_pending_workload(rng, index):
    selector = rng.choice([{}, {}, {"type": "spot"}, {"type": "new"}])
    pod_sets = [
        build_pod_set(name=name, gpu=rng.choice([1, 1, 2, 9, 64]), spec={"nodeSelector": selector})
        for name in "ab"[: rng.choice([1, 1, 1, 2])]
    ]
    class_reference = {"group": "kueue.x-k8s.io", "kind": "WorkloadPriorityClass", "name": "routine"}
    spec = {"active": rng.random() < 0.9} | rng.choice([{}, {"priority": 5, "priorityClassRef": class_reference}])
    return build_workload(f"pending-{index}", *pod_sets, queue=rng.choice(QUEUES[:2]), age=index + 1, spec=spec)


def generate_queue_edit(rng):
    quotas = {name: {"gpu": rng.choice([1, 8, 20])} for name in rng.sample(["standard", "spot", "new", "typo"], 2)}
    return rng.choice(
        [
            {"stopPolicy": rng.choice(["Hold", "HoldAndDrain"])},
            {"namespaceSelector": {"matchLabels": {"team": "other"}}},
            {"resourceGroups": [build_resource_group(**quotas)]},
            {"resourceGroups": [build_resource_group(standard={"gpu": 20}, spot={"gpu": 1})]},
        ]
    )


@pytest.mark.parametrize("seed", range(30))
def test_provisional_diagnoses_do_not_change_the_result(db, monkeypatch, seed):
    rng = random.Random(seed)
    limit_changes(monkeypatch, rng.choice([2, 1000]))
    cluster, submission = generate_case(seed)
    cluster = [item for item in cluster if item["metadata"]["name"] != "spot"]
    cluster += [build_flavor(name, nodeLabels={"type": name}) for name in ("spot", "new")]
    cluster += [build_object("WorkloadPriorityClass", "routine", value=5), build_object("Namespace", "team")]
    cluster += [generate_pending_workload(rng, index) for index in range(40)]
    queue = next(item for item in cluster if item["kind"] == "ClusterQueue")
    edited = queue | {"spec": queue["spec"] | generate_queue_edit(rng)}
    if seed % 3 == 0:  # revert the edit instead
        cluster[cluster.index(queue)], edited = edited, queue
    local_queue = build_local_queue(QUEUES[1], QUEUES[1])
    stopped_queue = local_queue | {"spec": local_queue["spec"] | {"stopPolicy": rng.choice(["Hold", "HoldAndDrain"])}}
    if seed % 4 == 0:
        cluster[cluster.index(local_queue)] = stopped_queue
    other_changes = [
        local_queue if seed % 4 == 0 else stopped_queue,
        build_config(fairSharing={"preemptionStrategies": ["LessThanInitialShare"]}),
        submission,
        build_flavor("standard", nodeLabels={"type": "standard"}),
        build_object("WorkloadPriorityClass", "routine", value=rng.choice([-1, 50])),
    ]
    result, expected, _ = check_stored_and_whole(cluster, [edited, *rng.sample(other_changes, rng.randint(0, 3))])
    assert result == expected


def test_check_frees_its_engine_without_a_garbage_collection(db, monkeypatch):
    """Outside Linux, the web process simulates. It rarely collects, so a cycle would retain every loaded job."""
    references = []

    def track_sandbox(*arguments, **options):
        sandbox = build_sandbox(*arguments, **options)
        engine = sandbox.engine
        references.extend(
            map(weakref.ref, (engine, engine.store, engine.store.dependencies, engine.pending_queues["a"]))
        )
        return sandbox

    monkeypatch.setattr("kueueui.verdicts.simulation_pool.build_sandbox", track_sandbox)
    cluster = [*build_team("a", 8), build_holder("low", "a", 8), build_pending("high", "a", 8, priority=9)]
    store_snapshot(Snapshot(build_records(*cluster), NOW))
    manifests = [build_team_queue("a", 8, preemption={"withinClusterQueue": "LowerPriority"}), build_job(queue="a")]
    with pause_garbage_collection():
        result = check_manifest(json.dumps(manifests).encode(), ALL_NAMESPACES)
        assert [reference() for reference in references] == [None] * 4
    assert (get_names(result.would_stop), result.jobs[0].outlook) == (["low"], "waits")


def build_active_check(name, controller="example.com/gate"):
    status = {"conditions": [build_condition("Active")]}
    return build_object("AdmissionCheck", name, spec={"controllerName": controller}, status=status)


def build_checked_queue(*rules):
    group = build_resource_group(standard={"cpu": 8}, spare={"cpu": 0})
    strategy = {"admissionChecksStrategy": {"admissionChecks": list(rules)}} if rules else {}
    return build_cluster_queue("pool", group, **strategy)


AWAITING_CHECK = [
    build_flavor("spare"),
    build_active_check("gate"),
    build_checked_queue({"name": "gate"}),
    build_admitted_workload(
        "reserved", conditions=[], status={"admissionChecks": [{"name": "gate", "state": "Pending"}]}, cpu=8
    ),
]


@pytest.mark.parametrize(
    ("rules", "expected_states"),
    [
        ([], ["running"]),
        ([{"name": "gate", "onFlavors": ["spare"]}], ["running"]),
        ([{"name": "gate", "onFlavors": ["standard"]}], []),
    ],
)
def test_job_that_awaits_a_removed_check_is_admitted(check, rules, expected_states):
    result = check([build_checked_queue(*rules)], *AWAITING_CHECK)
    assert [change.after.state for change in result.changed] == expected_states


def test_deleting_a_local_queue_cancels_reservations_that_await_admission(check):
    cluster = [*AWAITING_CHECK, build_local_queue("other"), build_pending("next", "other", 8)]
    result = check([mark_deleted(build_local_queue())], *cluster)
    assert (get_names(result.would_stop), get_names(result.would_start)) == (["reserved"], ["next"])


@pytest.mark.parametrize(
    ("rules", "version", "expected_phrase"),
    [
        ([{"name": "east"}, {"name": "west"}], "0.19.2", "Kueue allows only one"),
        ([{"name": "east", "onFlavors": ["standard"]}], "0.19.2", "must apply to all of its flavors"),
        ([{"name": "east", "onFlavors": ["standard", "spare"]}], "0.19.2", None),
        ([{"name": "east"}, {"name": "provision"}], "0.19.2", "cannot be combined"),
        ([{"name": "east"}, {"name": "provision"}], "0.15.0", None),
    ],
)
def test_conflicting_multikueue_checks_make_a_queue_inactive(check, rules, version, expected_phrase):
    checks = [build_active_check(name, KUEUE_PREFIX + "multikueue") for name in ("east", "west")]
    checks.append(build_active_check("provision", KUEUE_PREFIX + "provisioning-request"))
    result = check([build_checked_queue(*rules)], build_installation(version), build_flavor("spare"), *checks)
    messages = [finding.message for finding in result.new_findings if finding.code == "cluster-queue-inactive"]
    assert [expected_phrase in message for message in messages] == ([True] if expected_phrase else [])


def test_changed_admission_scope_is_an_uncertainty(check):
    config = build_config(admissionFairSharing={"usageHalfLifeTime": "1h", "usageSamplingInterval": "5m"})
    queue = build_cluster_queue(admissionScope={"admissionMode": "UsageBasedAdmissionFairSharing"})
    (uncertainty,) = check([queue], config).uncertainties
    assert 'order of the ClusterQueue "pool" until it restarts' in uncertainty
    assert not check([queue], config, queue).uncertainties

"""The combination of a manager's diagnosis with its workers'."""

import random
from unittest.mock import Mock

import msgspec
import pytest
from msgspec.structs import replace

from kueueui.actions.events.messages import build_events
from kueueui.diagnosis import engine as engine_module
from kueueui.diagnosis.engine import Engine, diagnose_snapshot
from kueueui.diagnosis.queues.state_updater import StateUpdater
from kueueui.records.multikueue import INCREMENTAL_DISPATCHER, ORIGIN_LABEL
from kueueui.records.snapshot import Changes
from kueueui.simulation.check.runner import run_check
from tests.builders import (
    NOW,
    assert_verdict,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_config,
    build_installation,
    build_job,
    build_local_queue,
    build_node,
    build_object,
    build_pod,
    build_pod_set,
    build_records,
    build_resource_group,
    build_workload,
    diagnose_objects,
    format_time_ago,
    get_verdict_text,
)
from tests.diagnosis.edited_config import build_edited_config, build_lease
from tests.multikueue.builders import (
    COPY_LABELS,
    WORKLOAD_NAME,
    build_assigned_job,
    build_copy,
    build_managed_job,
    build_manager,
    build_manager_snapshot,
    build_offered_job,
    build_pending_job,
    build_reserved_job,
    build_worker_cluster,
    diagnose_on_manager,
    export_worker,
    get_worker_states,
    list_located_codes,
)

MANAGER = build_manager("east", "west")
OFFERED = [*MANAGER, *build_offered_job("east", "west")]
HOLDER = build_admitted_workload("private-job", cpu=8)
STOPPED = build_cluster_queue(stopPolicy="Hold")
SMALL = build_cluster_queue("pool", build_resource_group(standard={"cpu": "500m"}))
DEAD_LEASE = build_object("Lease", "c1f6bfd2.kueue.x-k8s.io", "kueue-system", spec={"renewTime": format_time_ago(600)})
INCREMENTAL = build_config(multiKueue={"dispatcherName": INCREMENTAL_DISPATCHER})


def build_running_copy(pod_status):
    job = build_job(suspend=False, labels=COPY_LABELS)
    meta = {"owner": job, "labels": COPY_LABELS}
    workload = build_admitted_workload(WORKLOAD_NAME, conditions=[build_condition("Admitted")], meta=meta, cpu=1)
    return [job, workload, build_pod("train-x", job, {"nodeName": "a"}, pod_status)]


def test_job_waits_if_one_worker_will_take_it():
    verdict = diagnose_on_manager(*OFFERED, east=[STOPPED, build_copy()], west=[HOLDER, build_copy()])
    assert (verdict.state, verdict.who, list_located_codes(verdict)) == (
        "waiting",
        "nobody",
        [("quota-in-use", "west")],
    )
    assert get_worker_states(verdict) == {"east": "blocked", "west": "waiting"}


def test_job_is_blocked_if_every_worker_is():
    verdict = diagnose_on_manager(*OFFERED, east=[STOPPED, build_copy()], west=[SMALL, build_copy()])
    assert list_located_codes(verdict) == [("cluster-queue-stopped", "east"), ("exceeds-max-quota", "west")]
    assert_verdict(
        verdict,
        "blocked",
        "cluster-queue-stopped exceeds-max-quota",
        "--context east patch clusterqueue pool",
        "a fix on any one is enough",
    )
    assert not any(remedy.action for cause in verdict.causes for remedy in cause.remedies)
    assert verdict.causes[0].culprit.kind == "ClusterQueue@east"


def test_job_is_not_blocked_while_one_worker_is_unread():
    verdict = diagnose_on_manager(*OFFERED, east=[STOPPED, build_copy()])
    assert (verdict.state, list_located_codes(verdict)) == ("waiting", [("unknown", "west")])


def test_dead_kueue_on_a_connected_worker_blocks_the_job():
    verdict = diagnose_on_manager(*OFFERED, east=[DEAD_LEASE, build_copy()], west=[DEAD_LEASE])
    assert verdict.state == "blocked"
    assert list_located_codes(verdict) == [("kueue-not-running", "east"), ("kueue-not-running", "west")]


def test_verdict_names_nothing_else_on_a_worker():
    east = [HOLDER, build_workload("private-pending", age=7200), build_copy()]
    pod_set = build_pod_set(spec={"priorityClassName": "private"})
    west = [build_local_queue("private-queue"), build_object("PriorityClass", "private-class", value=1)]
    west.append(build_workload(WORKLOAD_NAME, pod_set, queue="private", labels=COPY_LABELS))
    verdict = diagnose_on_manager(*OFFERED, east=east, west=west)
    assert [cause.code for cause in verdict.workers[1].causes] == ["priority-class-missing", "local-queue-missing"]
    assert b"private-" not in msgspec.json.encode(verdict)


def test_pod_causes_name_no_other_object_on_a_worker():
    job, workload, _ = build_running_copy(None)
    holder = build_pod("private-pod", spec={"nodeName": "a"}, status={"phase": "Running"}, cpu=1)
    claim = build_object("PersistentVolumeClaim", "private-data", "team", version="v1", spec={})
    volumes = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "privat-data"}}]}
    for spec, other, message in (({}, holder, ""), (volumes, claim, 'persistentvolumeclaim "privat-data" not found')):
        status = {"phase": "Pending", "conditions": [build_condition("PodScheduled", False, "Unschedulable", message)]}
        east = [job, workload, build_pod("train-x", job, spec, status), build_node("a", cpu=1), other]
        assert b"private-" in msgspec.json.encode(diagnose_objects(*east))
        verdict = diagnose_on_manager(*MANAGER, *build_assigned_job("east"), east=east)
        assert list_located_codes(verdict) == [("pods-unschedulable", "east")]
        assert b"private-" not in msgspec.json.encode(verdict)


def test_blocker_on_a_worker_gets_a_warning_event():
    engine = diagnose_snapshot(build_manager_snapshot(*OFFERED, east=[STOPPED, build_copy()], west=[STOPPED]))
    [diagnosis] = engine.diagnoses.values()
    [event] = build_events(diagnosis)
    assert event["reason"] == "ClusterQueueStopped"
    assert all(f'On the worker "{name}"' in event["message"] for name in ("east", "west"))


def test_copy_of_another_manager_is_ignored():
    copy = build_copy(cpu=100, labels={ORIGIN_LABEL: "other"})
    verdict = diagnose_on_manager(*build_manager("east"), *build_offered_job("east"), east=[copy])
    assert_verdict(verdict, "waiting", "unknown", "has no copy of the job", "kueueui/touched")


def test_missing_namespace_is_reported_only_if_namespaces_were_read():
    objects = [*build_manager("east"), *build_offered_job("east")]
    verdict = diagnose_on_manager(*objects, records=export_worker("east", base=False))
    assert_verdict(verdict, "blocked", "worker-namespace-missing", "| kubectl --context east create -f -")
    unread = export_worker("east", base=False, unread={"Namespace": "forbidden", "LocalQueue": "forbidden"})
    assert_verdict(diagnose_on_manager(*objects, records=unread), "waiting", "unknown")
    other_namespace = export_worker("east", base=False, namespaces=("other",))
    assert_verdict(diagnose_on_manager(*objects, records=other_namespace), "waiting", "unknown")


def test_incremental_dispatcher_will_reach_a_later_worker():
    objects = [*MANAGER, INCREMENTAL, *build_offered_job("east")]
    verdict = diagnose_on_manager(*objects, east=[STOPPED, build_copy()], west=[])
    assert_verdict(verdict, "waiting", "awaiting-kueue", 'has yet to reach "west"')
    assert [worker.nominated for worker in verdict.workers] == [True, False]
    verdict = diagnose_on_manager(*objects, east=[STOPPED, build_copy()], west=[SMALL])
    assert_verdict(verdict, "blocked", "cluster-queue-stopped exceeds-max-quota")


def set_reservation_age(objects, age):
    job, workload = objects
    workload["status"]["conditions"] = [build_condition("QuotaReserved", age=age)]
    return [job, workload]


@pytest.mark.parametrize("nominated", [["east"], ["east", "west"]])
def test_incremental_dispatch_has_a_timeout(nominated):
    connections = [build_worker_cluster(name, age=7200) for name in ("east", "west")]
    objects = [*MANAGER, *connections, INCREMENTAL, *set_reservation_age(build_offered_job(*nominated), 700)]
    verdict = diagnose_on_manager(*objects, east=[STOPPED, build_copy()], west=[])
    assert list_located_codes(verdict) == [("unknown", "west")]


@pytest.mark.parametrize(
    ("nominated", "expected_state", "expected_causes"),
    [(["east"], "blocked", [("cluster-queue-stopped", "east")]), ([], "waiting", [("unknown", None)])],
)
def test_later_group_follows_the_worker_of_the_first(nominated, expected_state, expected_causes):
    job, workload = build_offered_job(*nominated)
    workload["metadata"]["annotations"] = {"kueue.x-k8s.io/component-workload-index": "1"}
    verdict = diagnose_on_manager(*MANAGER, job, workload, east=[STOPPED], west=[])
    assert (verdict.state, list_located_codes(verdict)) == (expected_state, expected_causes)


def test_ended_copy_does_not_make_an_unassigned_job_running():
    copy = build_copy(status={"conditions": [build_condition("Finished", reason="OwnerNotFound")]})
    assert diagnose_on_manager(*build_manager("east"), *build_offered_job("east"), east=[copy]).state == "waiting"


def test_job_is_dispatched_before_kueue_has_listed_its_checks():
    objects = [*MANAGER, INCREMENTAL, *set_reservation_age(build_reserved_job(admissionChecks=[]), 5)]
    verdict = diagnose_on_manager(*objects, east=[STOPPED], west=[SMALL])
    assert list_located_codes(verdict) == [("cluster-queue-stopped", "east"), ("exceeds-max-quota", "west")]
    verdict = diagnose_on_manager(*objects, east=[STOPPED], west=[])
    assert_verdict(verdict, "waiting", "awaiting-kueue", "has yet to start its first round")


def test_external_dispatcher_may_never_nominate_a_worker():
    config = build_config(multiKueue={"dispatcherName": "example.com/custom"})
    verdict = diagnose_on_manager(*build_manager("east"), config, *build_offered_job(), east=[])
    assert_verdict(verdict, "waiting", "unknown", '"example.com/custom" has not nominated')


def test_job_without_quota_on_the_manager_shows_what_every_worker_lacks():
    objects = [*MANAGER, build_admitted_workload("other", cpu=8), *build_pending_job()]
    verdict = diagnose_on_manager(*objects, east=[STOPPED], west=[SMALL])
    assert_verdict(verdict, "blocked", "cluster-queue-stopped exceeds-max-quota quota-in-use")
    assert_verdict(diagnose_on_manager(*objects, east=[STOPPED], west=[]), "waiting", "quota-in-use")


def test_missing_pod_priority_class_gets_the_managers_value():
    job = build_managed_job(pod_set=build_pod_set(spec={"priorityClassName": "high"}))
    objects = [
        *build_manager("east"),
        build_object("PriorityClass", "high", value=7),
        *build_offered_job("east", job=job),
    ]
    verdict = diagnose_on_manager(*objects, east=[build_copy(spec={"priorityClassName": "high"})])
    assert verdict.state == "blocked"
    assert '"value":7}\' | kubectl --context east create' in verdict.causes[0].remedies[0].command


def test_worker_state_overrides_the_managers_copy_of_it():
    waiting = {"name": "main", "image": "runner", "state": {"waiting": {"reason": "ImagePullBackOff"}}}
    objects = [*MANAGER, *build_assigned_job("east")]
    verdict = diagnose_on_manager(
        *objects, east=build_running_copy({"phase": "Pending", "containerStatuses": [waiting]})
    )
    assert list_located_codes(verdict) == [("image-pull-failing", "east")]
    assert_verdict(diagnose_on_manager(*objects, east=build_running_copy({"phase": "Running"})), "running", "")


def test_lost_worker_that_the_dashboard_can_read_shows_whether_the_job_runs():
    objects = [*build_manager(disconnected=["east"]), *build_assigned_job("east")]
    verdict = diagnose_on_manager(*objects, east=build_running_copy({"phase": "Running"}))
    assert_verdict(verdict, "blocked", "worker-unreachable", "shows that the job is still running")
    status, *records = export_worker("east", *build_running_copy({"phase": "Running"}))
    verdict = diagnose_on_manager(*objects, records=[replace(status, problem="Connection refused."), *records])
    assert_verdict(verdict, "blocked", "worker-unreachable", "may still be running")


def test_deactivated_copy_does_not_block_the_job():
    copy = build_copy()
    copy["spec"]["active"] = False
    verdict = diagnose_on_manager(*OFFERED, east=[copy], west=[STOPPED, build_copy()])
    assert_verdict(verdict, "waiting", "awaiting-kueue", "The manager replaces such a copy")


def test_each_worker_has_its_own_release():
    copy = build_copy(cpu=1)
    copy["spec"]["podSets"][0]["template"]["spec"]["containers"][0]["resources"]["requests"]["example.com/x"] = "0"
    verdict = diagnose_on_manager(*OFFERED, east=[build_installation("0.15.0"), copy], west=[copy])
    assert get_worker_states(verdict) == {"east": "blocked", "west": "waiting"}


def test_stale_worker_becomes_unknown_without_any_change():
    records = export_worker("east", STOPPED, build_copy())
    records[0] = replace(records[0], is_static=False)
    engine = diagnose_snapshot(
        build_manager_snapshot(*build_manager("east"), *build_offered_job("east"), records=records)
    )
    assert_verdict(next(engine.iter_verdicts()), "blocked", "cluster-queue-stopped")
    engine.apply_changes(Changes(engine.wake_at))
    assert_verdict(next(engine.iter_verdicts()), "waiting", "unknown", "could not be read since 2027-01-15 08:00:00")


def test_heartbeat_and_admissions_on_a_worker_rediagnose_no_job():
    before = export_worker("east", HOLDER, build_copy())
    engine = diagnose_snapshot(build_manager_snapshot(*OFFERED, records=before))
    after = export_worker(
        "east", build_admitted_workload("next", cpu=9), build_workload("ahead", age=7200), build_copy()
    )
    [status] = [record for record in after if record not in before]
    assert not engine.apply_changes(Changes(NOW, changed=[status])).diagnoses


def test_change_on_a_worker_rediagnoses_only_the_pending_jobs_that_it_can_affect(monkeypatch):
    jobs = [build_managed_job(name=f"job-{index}") for index in range(20)]
    before = export_worker("east", build_cluster_queue("unrelated"))
    engine = diagnose_snapshot(build_manager_snapshot(*MANAGER, *jobs, records=before, west=[]))
    spy = Mock(wraps=engine_module.diagnose_job)
    monkeypatch.setattr(engine_module, "diagnose_job", spy)

    def count_diagnoses(records):
        spy.reset_mock()
        engine.apply_changes(Changes(NOW, changed=[record for record in records if record not in before]))
        return spy.call_count

    unrelated = [build_object("ResourceFlavor", "unrelated"), build_object("PriorityClass", "unrelated", value=1)]
    assert count_diagnoses(export_worker("east", build_cluster_queue("unrelated", stopPolicy="Hold"), *unrelated)) == 0
    assert count_diagnoses([replace(before[0], is_static=False, read_at=NOW - 600)]) == 0
    engine.apply_changes(Changes(NOW, changed=before[:1]))
    assert 0 < count_diagnoses(export_worker("east", STOPPED)) < len(jobs)
    assert count_diagnoses(export_worker("west", SMALL)) == len(jobs)
    assert all(get_worker_states(item) == {"east": "blocked", "west": "blocked"} for item in engine.iter_verdicts())


def test_new_wait_on_a_worker_updates_the_job_without_rescanning_the_managers_queue(monkeypatch):
    engine = diagnose_snapshot(build_manager_snapshot(*OFFERED, east=[build_copy()], west=[STOPPED]))
    records = export_worker("east", HOLDER, build_copy())
    monkeypatch.setattr(StateUpdater, "update_queue_state", spy := Mock())
    changed = engine.apply_changes(Changes(NOW, changed=records))
    [verdict] = map(engine.render_verdict, changed.diagnoses)
    assert (list_located_codes(verdict), spy.call_count) == ([("quota-in-use", "east")], 0)


def test_incremental_result_equals_a_fresh_diagnosis():
    worker_options = [[], [STOPPED], [SMALL, build_copy()], [HOLDER, build_copy()], [DEAD_LEASE], None]
    job_options = [
        build_pending_job(),
        build_offered_job("east"),
        build_offered_job("east", "west"),
        build_assigned_job("east"),
    ]
    manager_options = [MANAGER, [*MANAGER, INCREMENTAL], build_manager("west", disconnected=["east"]), []]
    generator, engine, previous = random.Random(1), Engine(), {}
    for _ in range(80):
        workers = {name: items for name in ("east", "west") if (items := generator.choice(worker_options)) is not None}
        snapshot = build_manager_snapshot(*generator.choice(manager_options), *generator.choice(job_options), **workers)
        current = {record.uid: record for record in snapshot.records}
        changed = [record for uid, record in current.items() if previous.get(uid) != record]
        engine.apply_changes(Changes(NOW, changed=changed, removed=list(previous.keys() - current.keys())))
        fresh, previous = diagnose_snapshot(snapshot), current
        assert (engine.diagnoses, engine.build_catalog()) == (fresh.diagnoses, fresh.build_catalog())
        assert engine.shared_state == fresh.shared_state


def test_drift_is_reported_before_any_job_is_submitted():
    objects = [*MANAGER, build_object("PriorityClass", "high", value=7), build_object("Namespace", "lab")]
    objects += [build_local_queue("extra"), build_local_queue(namespace="lab")]
    west = [build_object("PriorityClass", "high", value=7), DEAD_LEASE, *objects[-3:]]
    catalog = diagnose_snapshot(build_manager_snapshot(*objects, east=[], west=west)).build_catalog()
    drift = [finding for finding in catalog.findings if finding.code == "worker-drift"]
    assert [(finding.objects[0].name, finding.objects[1].kind, finding.objects[1].name) for finding in drift] == [
        ("east", "Namespace", "lab"),
        ("east", "LocalQueue", "extra"),
        ("east", "PriorityClass", "high"),
    ]
    assert all("--context east create" in finding.remedies[0].command for finding in drift)
    assert [finding.code for finding in catalog.findings[3:]] == ["worker-kueue-down", "manager-quota-below-workers"]
    assert [(item.resource, item.manager, item.workers) for item in catalog.worker_quotas] == [("cpu", 8, 16)]


def check_jobs(*cpus, objects=MANAGER, pod_spec=None, **workers):
    snapshot = build_manager_snapshot(*objects, **workers)
    manifests = build_records(
        *(build_job(f"new-{index}", build_pod_set(spec=pod_spec, cpu=cpu)) for index, cpu in enumerate(cpus)),
        base=False,
    )
    return run_check(diagnose_snapshot(snapshot), snapshot.records, manifests)


@pytest.mark.parametrize(
    ("workers", "outlook", "causes"),
    [
        ({}, "unknown", [("unknown", "east"), ("unknown", "west")]),
        ({"east": [STOPPED], "west": []}, "starts", [("awaiting-kueue", "west")]),
        ({"east": [STOPPED], "west": [HOLDER]}, "waits", [("quota-in-use", "west")]),
        ({"west": [HOLDER]}, "unknown", [("unknown", "east")]),
        (
            {"east": [STOPPED], "west": [SMALL]},
            "never",
            [("cluster-queue-stopped", "east"), ("exceeds-max-quota", "west")],
        ),
    ],
)
def test_check_follows_a_new_job_to_the_workers(workers, outlook, causes):
    result = check_jobs(1, **workers)
    [trial] = result.jobs
    assert (trial.outlook, list_located_codes(trial)) == (outlook, causes), get_verdict_text(trial)
    assert bool(result.failures) == (outlook == "never")


def test_check_deducts_each_job_from_the_worker_that_takes_it():
    busy = [build_admitted_workload("other", cpu=6)]
    trials = check_jobs(2, 2, 2, east=busy, west=busy).jobs
    assert [(trial.outlook, trial.causes[0].cluster) for trial in trials] == [
        ("starts", "east"),
        ("starts", "west"),
        ("waits", "east"),
    ]


def test_check_counts_the_jobs_ahead_in_a_workers_strict_queue():
    east = [build_cluster_queue(queueingStrategy="StrictFIFO"), build_admitted_workload("other", cpu=6)]
    east.append(build_workload("head", build_pod_set(cpu=4)))
    [trial] = check_jobs(1, objects=build_manager("east"), east=east).jobs
    assert (trial.outlook, list_located_codes(trial)) == ("waits", [("behind-queue-head", "east")])


def build_priority_holder(priority, queue="pool", cpu=8):
    return build_admitted_workload("other", queue, spec={"priority": priority}, cpu=cpu)


def build_reclaiming_cohort(policy):
    queue = build_cluster_queue(cohortName="org", preemption={"reclaimWithinCohort": policy})
    return [queue, build_cluster_queue("peer", build_resource_group(standard={"cpu": 0}), cohortName="org")]


PREEMPTING = build_cluster_queue(preemption={"withinClusterQueue": "LowerPriority"})
TOPOLOGY_OBJECTS = [
    build_object("Topology", "hosts", spec={"levels": [{"nodeLabel": "kubernetes.io/hostname"}]}),
    build_object("ResourceFlavor", "standard", spec={"nodeLabels": {"pool": "a"}, "topologyName": "hosts"}),
    build_node("small", {"pool": "a"}, cpu="500m"),
]
WORKER_CASES = {
    "preemption within the queue": ([PREEMPTING, build_priority_holder(-1)], "unknown", "unknown quota-in-use"),
    "no lower priority": ([PREEMPTING, build_priority_holder(0)], "waits", "quota-in-use"),
    "no preemption policy": ([build_priority_holder(-1)], "waits", "quota-in-use"),
    "reclaim from any borrower": (
        [*build_reclaiming_cohort("Any"), build_priority_holder(9, "peer")],
        *("unknown", "unknown quota-in-use"),
    ),
    "borrower of higher priority": (
        [*build_reclaiming_cohort("LowerPriority"), build_priority_holder(9, "peer")],
        *("waits", "quota-in-use"),
    ),
    "topology with free quota": (TOPOLOGY_OBJECTS, "unknown", "unknown"),
    "topology without free quota": ([*TOPOLOGY_OBJECTS, HOLDER], "unknown", "unknown"),
    "head of lower priority": (
        [
            *(build_cluster_queue(queueingStrategy="StrictFIFO"), build_priority_holder(0, cpu=6)),
            build_workload("head", build_pod_set(cpu=4), priority=-1),
        ],
        *("starts", "awaiting-kueue"),
    ),
    "blockAdmission": (
        [
            build_config(waitForPodsReady={"blockAdmission": True}),
            build_admitted_workload("other", conditions=[build_condition("Admitted")], cpu=1),
        ],
        *("waits", "waiting-for-pods-ready"),
    ),
    "unapplied configuration": ([build_edited_config(), build_lease()], "unknown", "unknown"),
}


@pytest.mark.parametrize("case", WORKER_CASES)
def test_check_accounts_for_what_the_manager_does_not_mirror(case):
    objects, expected_outlook, expected_codes = WORKER_CASES[case]
    [trial] = check_jobs(1, objects=build_manager("east"), east=objects).jobs
    expected_causes = [(code, "east") for code in expected_codes.split()]
    assert (trial.outlook, list_located_codes(trial)) == (expected_outlook, expected_causes), get_verdict_text(trial)


def test_check_keeps_a_scheduling_gate_when_a_worker_has_room():
    [trial] = check_jobs(1, pod_spec={"schedulingGates": [{"name": "example.com/data"}]}, east=[]).jobs
    assert (trial.outlook, list_located_codes(trial)) == ("waits", [("pods-gated", None)])


def test_check_ignores_the_managers_nodes():
    [trial] = check_jobs(
        1, objects=[*MANAGER, build_node("cordoned", spec={"unschedulable": True}, cpu=4)], east=[]
    ).jobs
    assert (trial.outlook, trial.notes) == ("starts", ())

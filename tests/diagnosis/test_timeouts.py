"""Harmless waits end in `unknown`, and Kueue's repeated refusal outranks the arithmetic."""

import pytest

from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.records.snapshot import Changes, Snapshot
from tests.builders import (
    KUEUE_PREFIX,
    NOW,
    assert_verdict,
    build_admitted_workload,
    build_cluster_queue,
    build_condition,
    build_engine,
    build_flavor,
    build_job,
    build_object,
    build_records,
    build_workload,
    diagnose_objects,
    format_time_ago,
    get_cause_codes,
)
from tests.diagnosis.admitted_jobs import build_admitted_job, build_job_pod
from tests.diagnosis.pending_jobs import OLD_CONFIG, build_refused_workload

QUOTA_MESSAGE = "couldn't assign flavors to pod set main: insufficient unused quota for cpu in flavor standard"


def build_finished_workload(age):
    conditions = [build_condition("Admitted", age=900), build_condition("Finished", True, "Succeeded", age=age)]
    return build_admitted_workload("done", cpu=8, conditions=conditions)


def build_checked_workload(state, age, message="", controller="example.com/budget"):
    check_state = {"name": "check", "state": state, "message": message}
    check_state["lastTransitionTime"] = build_condition("", age=age)["lastTransitionTime"]
    workload = build_admitted_workload("train", cpu=1, conditions=[], status={"admissionChecks": [check_state]})
    workload["status"]["conditions"] = [
        build_condition("QuotaReserved", age=age),
        build_condition("Admitted", False, age=age),
    ]
    return [workload, build_object("AdmissionCheck", "check", spec={"controllerName": controller})]


def build_preemption(age):
    evicted = build_condition("Evicted", True, "Preempted", "Preempted (UID: Workload.team.train)", age)
    victim = build_admitted_workload("victim", cpu=8, conditions=[build_condition("Admitted", age=7200), evicted])
    return [victim, build_workload("train", priority=10)]


PROVISIONING = KUEUE_PREFIX + "provisioning-request"
CASES = {
    "refused for a known reason": ([build_refused_workload()], "blocked", "flavor-taint-untolerated", "kept refusing"),
    "refused for quota": ([build_refused_workload(QUOTA_MESSAGE)], "waiting", "quota-in-use", "kept refusing"),
    "refused for a new reason": ([build_refused_workload("a new rule")], "waiting", "unknown", "a new rule", "admin"),
    "refused a moment ago": ([build_refused_workload(age=30)], "waiting", "awaiting-kueue"),
    "quota was just released": ([build_refused_workload(), build_finished_workload(30)], "waiting", "awaiting-kueue"),
    "quota was released long ago": (
        [build_refused_workload(QUOTA_MESSAGE), build_finished_workload(90)],
        *("waiting", "quota-in-use"),
    ),
    "flavor was just created": (
        [build_refused_workload(), build_object("ResourceFlavor", "standard", age=10)],
        *("waiting", "awaiting-kueue"),
    ),
    "backoff has just ended": (
        [build_workload(status={"requeueState": {"count": 1, "requeueAt": format_time_ago(5)}})],
        *("waiting", "awaiting-kueue"),
    ),
    "silent for two minutes": ([build_workload(age=120)], "waiting", "awaiting-kueue"),
    "silent for ten minutes": ([build_workload(age=600)], "waiting", "unknown", "Kueue's log"),
    "Kueue is admitting the jobs ahead": (
        [build_workload(age=600), build_admitted_workload("ahead", cpu=1, meta={"age": 700})],
        *("waiting", "awaiting-kueue"),
    ),
    "Kueue is admitting the jobs behind": (
        [build_workload(age=600), build_admitted_workload("behind", cpu=1, meta={"age": 100})],
        *("waiting", "unknown"),
    ),
    "no Workload within the retry interval": ([build_job(age=600)], "waiting", "awaiting-kueue"),
    "no Workload after it": ([build_job(age=1200)], "waiting", "unknown", "has made no Workload"),
    "passed its checks long ago": (build_checked_workload("Ready", 600), "waiting", "unknown", "is not admitted"),
    "silent check": (build_checked_workload("Pending", 2000), "waiting", "unknown admission-check-pending"),
    "check that gives a reason": (
        build_checked_workload("Pending", 2000, "queued"),
        "waiting",
        "admission-check-pending",
    ),
    "check stays in Retry": (build_checked_workload("Retry", 2000), "waiting", "unknown requeue-backoff"),
    "PodTemplate is refused": (
        build_checked_workload("Pending", 5, 'Error creating PodTemplate "x": exceeded quota', PROVISIONING),
        *("blocked", "admission-check-pending", "no node is coming", "exceeded quota"),
    ),
    "admission gate": (
        [build_workload(age=4000, annotations={KUEUE_PREFIX + "admission-gated-by": "example.com/x"})],
        *("waiting", "unknown admission-gated"),
    ),
    "scheduling gate": (
        [*build_admitted_job(age=4000), build_job_pod(age=4000, spec={"schedulingGates": [{"name": "example.com/x"}]})],
        *("waiting", "unknown pods-gated"),
    ),
    "eviction does not complete": (
        [*build_admitted_job(build_condition("Evicted", True, "Preempted", age=700)), build_job_pod(phase="Running")],
        *("waiting", "unknown preemption-in-progress", "finalizer"),
    ),
    "victim is stopping": (build_preemption(30), "waiting", "preemption-in-progress quota-in-use"),
    "victim does not stop": (build_preemption(700), "waiting", "unknown preemption-in-progress quota-in-use"),
}


@pytest.mark.parametrize("case", CASES)
def test_verdict_depends_on_the_time_since_the_last_change(case):
    objects, *expected = CASES[case]
    assert_verdict(diagnose_objects(*objects, OLD_CONFIG), *expected)


def test_observing_engine_counts_from_a_deletion_and_wakes_at_the_timeout():
    holder = build_admitted_workload("holder", cpu=8)
    engine = build_engine(OLD_CONFIG, holder, build_refused_workload(QUOTA_MESSAGE))
    engine.observe_changes()

    def apply_changes(now, **changes):
        changed_keys = engine.apply_changes(Changes(now, **changes)).diagnoses
        counts = [jobs.count for jobs in engine.build_catalog().disagreements]
        return (
            get_cause_codes(engine.render_verdict("Workload.team.train")),
            counts,
            "Workload.team.train" in changed_keys,
        )

    assert apply_changes(NOW, removed=[holder["metadata"]["uid"]]) == (["awaiting-kueue"], [], True)
    assert engine.wake_at == NOW + 60
    assert apply_changes(NOW + 59) == (["awaiting-kueue"], [], False)
    assert apply_changes(NOW + 60) == (["quota-in-use"], [1], True)
    assert apply_changes(NOW + 61, changed=build_records(holder, base=False)) == (["quota-in-use"], [], True)
    assert "kept refusing" not in repr(engine.render_verdict("Workload.team.train"))


def test_fit_that_depends_on_unread_nodes_is_unknown_at_once():
    topology = build_object("Topology", "racks", spec={"levels": [{"nodeLabel": "rack"}]})
    objects = topology, build_flavor("standard", topologyName="racks"), build_workload(age=1)
    assert_verdict(
        diagnose_objects(*objects, unread={"Node": "forbidden"}), "waiting", "unknown", "Nodes were not read"
    )


def test_what_if_that_frees_quota_is_no_disagreement():
    engine = diagnose_snapshot(Snapshot(build_records(OLD_CONFIG, build_refused_workload(cpu=9)), NOW))
    engine.observe_changes()
    queue = build_cluster_queue()
    queue["spec"]["resourceGroups"][0]["flavors"][0]["resources"][0]["nominalQuota"] = "9"
    engine.apply_changes(Changes(NOW, changed=build_records(queue, base=False)))
    assert_verdict(next(engine.iter_verdicts()), "waiting", "awaiting-kueue")

"""The scheduling cycle over several queues: what a head reserves, and when preemption targets stop."""

import random

from kueueui.diagnosis.render.verdict import VerdictRenderer
from kueueui.records.queues import ClusterQueue, Cohort, FlavorQuotas, Quota, ResourceGroup
from kueueui.scheduler import cycle
from kueueui.scheduler.cycle import Scheduler, Status
from kueueui.scheduler.fair_sharing import compute_share, compute_share_with
from kueueui.scheduler.releases import get_features
from kueueui.scheduler.resource_node import CohortTree
from kueueui.scheduler.search_budget import MAX_SEARCH_COST, SearchBudget
from kueueui.scheduler.snapshot import build_workload_info
from tests.builders import (
    assert_verdict,
    build_admitted_workload,
    build_engine,
    build_job,
    build_local_queue,
    build_pod_set,
    build_workload,
    get_verdict_text,
)
from tests.check.test_runner import check_job
from tests.scheduler.test_cycle_releases import build_pending
from tests.scheduler.test_release_rules import (
    FAIR_SHARING,
    RECLAIM,
    WITHIN_QUEUE,
    build_cohort,
    build_holder,
    build_queue,
    predict_job,
)

RESERVING_LENDER = [
    build_queue("pool", 0),
    build_queue("lender", 4, queueingStrategy="StrictFIFO"),
    build_local_queue("lender", "lender", "other-team"),
    build_admitted_workload("running", "lender", meta={"namespace": "other-team"}, cpu=1),
    build_workload("head", build_pod_set(cpu=4), queue="lender", namespace="other-team"),
]


def test_borrower_is_told_which_head_keeps_the_free_quota():
    engine = build_engine(*RESERVING_LENDER, build_workload("train", build_pod_set(cpu=2)))
    key = engine.get_pending_keys("pool")[0]
    for verdict in engine.render_verdict(key), check_job(build_job(pod_set=build_pod_set(cpu=2)), *RESERVING_LENDER):
        assert_verdict(verdict, "waiting", "quota-in-use", "keeps the free quota for the Workload other-team/head")
        assert [ref.name for ref in verdict.causes[0].objects] == ["head", "lender"]
    redacted = engine.render_verdict(key, VerdictRenderer(engine.shared_state, lambda namespace: namespace == "team"))
    assert not redacted.causes[0].objects
    assert not {"other-team", "lender"} & set(get_verdict_text(redacted).replace("/", " ").split())


def build_scheduler(*objects):
    engine = build_engine(*objects)
    snapshot = engine.build_snapshot("pool")
    pending = {
        name: [build_workload_info(engine.diagnoses[key]) for key in engine.get_pending_keys(name)]
        for name in snapshot.tree.queues
    }
    return Scheduler(snapshot, pending, engine.now, prepare_requeue=lambda workload: None)


def test_target_stops_before_a_long_queue_has_been_attempted_in_full():
    scheduler = build_scheduler(
        build_queue("pool", 4, preemption=WITHIN_QUEUE),
        build_queue("other", 0),
        *(build_local_queue(name, name) for name in ("pool", "other")),
        build_holder("low", "pool", 4),
        build_pending("preemptor", "pool", 4, priority=5),
        *(build_pending(f"job-{index}", "other", 1, priority=-index) for index in range(100)),
    )
    keys = [entry.workload.key for entry in scheduler.run_until_idle()]
    assert keys[-1] == "Workload.team.job-99"
    assert "Workload.team.preemptor" in scheduler.snapshot.workloads["pool"]
    assert keys.count("Workload.team.preemptor") < 100


def test_beyond_the_budget_a_strict_head_is_attempted_again_only_when_a_target_has_stopped():
    scheduler = build_scheduler(
        build_queue("pool", 8, preemption=WITHIN_QUEUE),
        build_queue("other", 4, queueingStrategy="StrictFIFO", preemption={"reclaimWithinCohort": "Any"}),
        *(build_local_queue(name, name) for name in ("pool", "other")),
        build_holder("low", "pool", 12),
        build_pending("too-large", "pool", 13, priority=9),
        build_pending("preemptor", "pool", 4, priority=5),
        build_pending("head", "other", 4),
    )
    budget = scheduler.snapshot.search_budget = SearchBudget(100, {"Workload.team.preemptor"})
    budget.remaining_cost = 0
    statuses = [entry.status for entry in scheduler.run_until_idle() if entry.workload.key == "Workload.team.head"]
    assert statuses == [Status.INADMISSIBLE, Status.ADMITTED]
    assert list(scheduler.snapshot.workloads["pool"]) == ["Workload.team.preemptor"]


def test_preemptor_searches_until_its_own_budget_is_exceeded():
    budget = SearchBudget(100)
    budget.preemptor_keys.add("preemptor")
    budget.remaining_cost = 0
    assert (budget.request_search("preemptor"), budget.request_search("other")) == (True, False)
    budget.remaining_cost = -MAX_SEARCH_COST
    assert not budget.request_search("preemptor")


def test_target_keeps_its_quota_while_other_queues_are_attempted():
    scheduler = build_scheduler(
        build_queue("pool", 0, preemption=WITHIN_QUEUE | RECLAIM | {"borrowWithinCohort": {"policy": "LowerPriority"}}),
        build_queue("other", 0),
        build_queue("lender", 4),
        *(build_local_queue(name, name) for name in ("pool", "other")),
        build_holder("low", "pool", 4),
        build_pending("preemptor", "pool", 4, priority=5),
        build_pending("too-large", "other", 5, priority=9, age=200),
        build_pending("rival", "other", 4, priority=9, age=100),
    )
    admitted = [entry.workload.key for entry in scheduler.run_until_idle() if entry.status == Status.ADMITTED]
    assert admitted == ["Workload.team.preemptor"]


def test_preemptor_decides_again_after_one_of_its_targets_stops():
    """Once "large" has stopped, "pool" is below its nominal quota, so Kueue first tries to avoid borrowing."""
    objects = [
        build_queue("pool", 4, preemption=WITHIN_QUEUE | {"reclaimWithinCohort": "LowerPriority"}),
        build_queue("other", 4),
        build_queue("lender", 4),
        build_holder("small", "pool", 1),
        build_holder("large", "pool", 3, priority=1),
        build_holder("added", "pool", 2, priority=2),
        build_holder("borrower", "other", 4),
        build_holder("protected", "other", 2, priority=50),
    ]
    assert sorted(victim.name for victim in predict_job(objects, 4).preempts) == ["added", "large", "small"]


def test_fair_sharing_order_computes_a_linear_number_of_shares(monkeypatch):
    rng, names = random.Random(0), ["pool", *(f"queue-{index}" for index in range(59))]
    objects = [FAIR_SHARING, build_queue("lender", 10_000), *(build_cohort(f"team-{index}") for index in range(3))]
    for name in names:
        objects += [build_queue(name, 0, cohort=f"team-{rng.randrange(3)}"), build_local_queue(name, name)]
        objects.append(build_pending(f"job-{name}", name, rng.randint(1, 100)))
    scheduler = build_scheduler(*objects)
    calls, compute_share = [], cycle.compute_share_with
    monkeypatch.setattr(cycle, "compute_share_with", lambda *arguments: calls.append(1) or compute_share(*arguments))
    assert [entry.status for entry in scheduler.schedule()] == [Status.ADMITTED] * len(names)
    assert len(calls) <= 3 * len(names)


def test_shortcuts_equal_a_change_of_usage_in_random_trees():
    rng, cpu = random.Random(0), ("standard", "cpu")

    def build_fields(name):
        quota = Quota("cpu", rng.randint(0, 8), *(rng.choice([None, rng.randint(0, 4)]) for _ in range(2)))
        return {
            "kind": "",
            "name": name,
            "uid": name,
            "groups": (ResourceGroup((), (FlavorQuotas("standard", (quota,)),)),),
        }

    for _ in range(300):
        cohorts = [Cohort(**build_fields("team"), parent="division"), Cohort(**build_fields("division"), parent="root")]
        queues = [ClusterQueue(**build_fields(name), cohort=rng.choice(["team", "division"])) for name in "abc"]
        tree, usage = CohortTree(queues, cohorts), ((cpu, rng.randint(1, 8)),)
        for name in tree.queues:
            tree.add_usage(name, ((cpu, rng.randint(0, 10)),))
        queue, changed_tree = tree.queues["a"], tree.copy()
        changed_tree.add_usage("a", usage)
        assert changed_tree.is_overcommitted(queue, cpu) == (usage[0][1] > tree.get_available_quota(queue, cpu))
        for node in queue.iter_path_to_root():
            assert compute_share_with(tree, node, "a", usage, get_features()) == compute_share(changed_tree, node)
            assert compute_share_with(changed_tree, node, "a", usage, get_features(), -1) == compute_share(tree, node)

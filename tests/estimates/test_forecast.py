"""Tests of start estimates, on synthetic histories with known results."""

import pytest
from msgspec.structs import replace

from kueueui.diagnosis.attribution import strip_run_suffix
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.records.snapshot import Snapshot
from kueueui.simulation.estimates import messages
from kueueui.simulation.estimates.estimator import Estimator
from kueueui.simulation.estimates.simulated_jobs import build_simulated_job
from tests.builders import (
    NOW,
    build_cluster_queue,
    build_condition,
    build_engine,
    build_local_queue,
    build_object,
    build_records,
    build_resource_group,
    format_time_ago,
)
from tests.estimates.builders import (
    build_finished_workloads,
    build_gpu_queue,
    build_pending_workload,
    build_running_workload,
    estimate_objects,
    get_wait_seconds,
)
from tests.stored import read_recording

HOUR = 3600
HOUR_LONG_RUNS = build_finished_workloads("train", [HOUR + 10 * index for index in range(-10, 10)])
SERVICE_METADATA = {"owner": build_object("RayService", "serve", "team", version="ray.io/v1")}


def get_likely_wait(verdict):
    return get_wait_seconds(verdict)[1]


def estimate_next_job(*objects, **fields):
    """Add a pending Workload named "next", built with `fields`, to `objects` and return its verdict."""
    return estimate_objects(*objects, build_pending_workload("next", **fields))["next"]


def find_next_job(engine):
    """Return the diagnosis and verdict of the job named "next"."""
    return next(
        (diagnosis, verdict) for diagnosis, verdict in engine.iter_diagnoses_with_verdicts() if diagnosis.name == "next"
    )


def approx_seconds(seconds, tolerance=0.1):
    return pytest.approx(seconds, rel=tolerance)


def test_jobs_start_sequentially_after_holder_ends():
    verdicts = estimate_objects(
        *HOUR_LONG_RUNS,
        build_running_workload("train-50", 600),
        build_pending_workload("train-51", age=9),
        build_pending_workload("train-52"),
    )
    assert get_likely_wait(verdicts["train-51"]) == approx_seconds(HOUR - 600)
    assert get_likely_wait(verdicts["train-52"]) == approx_seconds(2 * HOUR - 600)
    assert "for running jobs to end and for any job ahead of it." in verdicts["train-52"].estimate_basis
    assert (verdicts["train-50"].start_estimate, verdicts["train-50"].estimate_basis) == (None, None)


def test_higher_priority_job_starts_first():
    verdicts = estimate_objects(
        *HOUR_LONG_RUNS,
        build_running_workload("train-50", 600),
        build_pending_workload("train-51", age=9),
        build_pending_workload("train-52", priority=5),
    )
    assert get_likely_wait(verdicts["train-52"]) < HOUR < get_likely_wait(verdicts["train-51"])


@pytest.mark.parametrize(("strategy", "expected_wait"), [("BestEffortFIFO", 600), ("StrictFIFO", 3000 + HOUR)])
def test_small_job_overtakes_large_job_unless_strict_fifo(strategy, expected_wait):
    holders = [build_running_workload("train-50", 600, gpu=4), build_running_workload("train-51", 3000, gpu=4)]
    pending = [build_pending_workload("train-52", age=9), build_pending_workload("train-53", gpu=4)]
    verdicts = estimate_objects(build_gpu_queue(8, queueingStrategy=strategy), *HOUR_LONG_RUNS, *holders, *pending)
    assert get_likely_wait(verdicts["train-53"]) == approx_seconds(expected_wait, 0.2)


def build_cohort(quota):
    """Return two ClusterQueues in one cohort, each with a running job. The sibling has `quota` GPUs."""
    return [
        build_gpu_queue(8, cohortName="both"),
        build_cluster_queue("sibling", build_resource_group(standard={"gpu": quota}), cohortName="both"),
        build_running_workload("train-50", 60),
        build_running_workload("train-60", 3000, queue="sibling"),
    ]


@pytest.mark.parametrize(("quota", "expected_wait"), [(8, 600), ((8, None, 0), HOUR)])
def test_job_borrows_released_quota_within_lending_limit(quota, expected_wait):
    verdict = estimate_next_job(*build_cohort(quota), *HOUR_LONG_RUNS)
    assert get_likely_wait(verdict) == approx_seconds(expected_wait, 0.2)


def test_preemptor_starts_immediately_and_victim_requeues():
    queue = build_gpu_queue(8, preemption={"withinClusterQueue": "LowerPriority"})
    verdicts = estimate_objects(
        queue,
        *HOUR_LONG_RUNS,
        build_running_workload("train-50", 600),
        build_pending_workload("train-51", priority=9),
        build_pending_workload("train-52"),
    )
    assert get_likely_wait(verdicts["train-51"]) <= 1
    assert "lower-priority jobs to be preempted" in verdicts["train-51"].estimate_basis
    assert get_likely_wait(verdicts["train-52"]) == approx_seconds(2 * HOUR)


def build_periodic_runs(interval, priority, count=200):
    """Return one-hour jobs that arrived `interval` seconds apart."""
    ages = (600 + interval * index for index in range(1, count))
    return [build_running_workload(f"train-{age}", age, finished_age=age - HOUR, priority=priority) for age in ages]


def test_higher_priority_arrivals_delay_start():
    workloads = [
        build_running_workload("train-1", 600),
        *(build_pending_workload(f"train-{index}", age=50 - index) for index in range(2, 8)),
    ]
    same_priority, higher_priority = (
        estimate_objects(*build_periodic_runs(2 * HOUR, priority), *workloads)["train-7"] for priority in (0, 9)
    )
    assert get_likely_wait(same_priority) == approx_seconds(6 * HOUR - 600)
    assert get_likely_wait(higher_priority) > 1.5 * get_likely_wait(same_priority)
    assert "higher-priority jobs" in higher_priority.estimate_basis


def test_no_estimate_when_higher_priority_arrivals_saturate_queue():
    high_priority = [build_pending_workload(f"train-{index}", priority=9, age=HOUR * index) for index in range(2, 100)]
    verdicts = estimate_objects(
        *build_periodic_runs(HOUR, 9, 100),
        build_running_workload("train-1", 600, priority=9),
        *high_priority,
        build_pending_workload("next"),
    )
    assert verdicts["next"].estimate_basis == messages.SATURATED.basis


def test_run_time_comes_from_family_or_falls_back_to_queue():
    history = [*HOUR_LONG_RUNS, *build_finished_workloads("lint", [100] * 10)]
    lint, train, new = (
        estimate_objects(*history, build_running_workload(f"{prefix}-50", 5), build_pending_workload("next"))
        for prefix in ("lint", "train", "new")
    )
    assert (get_likely_wait(lint["next"]), get_likely_wait(train["next"])) == (approx_seconds(95), approx_seconds(HOUR))
    earliest, _, latest = get_wait_seconds(new["next"])
    assert earliest < 150 and latest > HOUR


def test_small_sample_widens_range():
    def get_range_width(durations):
        earliest, _, latest = get_wait_seconds(
            estimate_next_job(*build_finished_workloads("train", durations), build_running_workload("train-500", 5))
        )
        return latest - earliest

    assert get_range_width([3400, 3800]) > 2 * get_range_width([3400, 3800] * 50)


def test_run_time_is_conditioned_on_elapsed_time():
    history = build_finished_workloads("train", [60] * 30 + [10 * HOUR] * 10)
    verdict = estimate_next_job(*history, build_running_workload("train-50", HOUR))
    assert get_likely_wait(verdict) == approx_seconds(9 * HOUR, 0.3)


def test_holder_beyond_all_observed_run_times_gets_long_tail():
    assert get_likely_wait(estimate_next_job(*HOUR_LONG_RUNS, build_running_workload("train-50", 20 * HOUR))) > 5 * HOUR


def test_time_limit_caps_run_time():
    holder = build_running_workload("train-50", 600, spec={"maximumExecutionTimeSeconds": 900})
    assert get_wait_seconds(estimate_next_job(*HOUR_LONG_RUNS, holder)) == [300, pytest.approx(300, abs=1), 301]


def test_job_starts_after_requeue_backoff():
    status = {
        "requeueState": {"count": 1, "requeueAt": format_time_ago(-HOUR)},
        "conditions": [build_condition("Requeued", False)],
    }
    verdict = estimate_next_job(*HOUR_LONG_RUNS, status=status)
    assert get_likely_wait(verdict) == approx_seconds(HOUR)
    assert "backoff" in verdict.estimate_basis


def test_admission_delay_is_learned_from_history():
    ages = [2_000_000 - index * (HOUR + 900) for index in range(12)]
    history = [
        build_running_workload(f"train-{age}", age, queued_age=2_000_001, finished_age=age - HOUR) for age in ages
    ]
    verdict = estimate_next_job(*history, build_running_workload("train-1", 600))
    assert get_likely_wait(verdict) == approx_seconds(HOUR - 600 + 900)


def test_fitting_job_starts_immediately_unless_overdue():
    assert get_wait_seconds(estimate_next_job())[:2] == [0, 0]
    assert estimate_next_job(age=HOUR).estimate_basis == messages.OVERDUE.basis


@pytest.mark.parametrize(
    ("objects", "coverage", "expected"),
    [
        ([*HOUR_LONG_RUNS, build_pending_workload("next", gpu=9)], {}, messages.BLOCKED),
        ([build_running_workload("train-50", 5), build_pending_workload("next")], {}, messages.INSUFFICIENT_HISTORY),
        (
            [HOUR_LONG_RUNS[0], build_running_workload("train-50", 5), build_pending_workload("next")],
            {},
            messages.INSUFFICIENT_HISTORY,
        ),
        (
            [
                *HOUR_LONG_RUNS,
                build_running_workload("serve", 5, gpu=1, **SERVICE_METADATA),
                build_pending_workload("next"),
            ],
            {},
            messages.HELD_INDEFINITELY,
        ),
        (
            [
                *HOUR_LONG_RUNS,
                build_running_workload("train-50", 5),
                build_pending_workload("serve", gpu=1, age=9, **SERVICE_METADATA),
                build_pending_workload("next"),
            ],
            {},
            messages.HELD_INDEFINITELY,
        ),
        (
            [
                build_gpu_queue(8, queueingStrategy="StrictFIFO"),
                *HOUR_LONG_RUNS,
                build_running_workload("serve", 5, gpu=1, **SERVICE_METADATA),
                build_pending_workload("head", age=9),
                build_pending_workload("next", gpu=1),
            ],
            {},
            messages.HEAD_HELD_INDEFINITELY,
        ),
        (
            [*HOUR_LONG_RUNS, build_running_workload("train-50", 5), build_pending_workload("next")],
            {"namespaces": ("team",)},
            messages.PARTIAL_COVERAGE,
        ),
    ],
)
def test_missing_estimate_reports_reason(objects, coverage, expected):
    verdict = estimate_objects(*objects, **coverage)["next"]
    assert (verdict.start_estimate, verdict.estimate_basis) == (None, expected.basis)


def test_job_gets_estimate_when_service_leaves_enough_quota():
    holders = [
        build_running_workload("serve", 5, gpu=4, **SERVICE_METADATA),
        build_running_workload("train-50", 600, gpu=4),
    ]
    assert get_likely_wait(estimate_next_job(*HOUR_LONG_RUNS, *holders, gpu=4)) == approx_seconds(HOUR - 600)


def test_deleted_records_extend_history():
    engine = build_engine(build_gpu_queue(8), build_running_workload("train-50", 600), build_pending_workload("next"))
    diagnosis, verdict = find_next_job(engine)
    verdict = Estimator(engine, build_records(*HOUR_LONG_RUNS, base=False)).attach_estimate(diagnosis, verdict)
    assert get_likely_wait(verdict) == approx_seconds(HOUR - 600)


def test_estimates_are_independent_of_record_order():
    records = build_records(
        build_gpu_queue(8),
        *HOUR_LONG_RUNS,
        build_running_workload("train-50", 60, gpu=4),
        build_running_workload("lint", 9, gpu=4),
        build_pending_workload("next"),
    )

    def compute_estimates(ordered):
        engine = diagnose_snapshot(Snapshot(ordered, NOW))
        return [
            Estimator(engine).attach_estimate(diagnosis, verdict).start_estimate
            for diagnosis, verdict in engine.iter_diagnoses_with_verdicts()
        ]

    assert any(compute_estimates(records))
    assert compute_estimates(records) == compute_estimates(records[::-1])


def test_only_cohort_tree_of_requested_job_is_simulated(monkeypatch):
    other_tree = [
        build_gpu_queue(8, "isolated"),
        build_local_queue("other", "isolated"),
        build_pending_workload("unrelated", queue="other"),
    ]
    engine = build_engine(
        build_gpu_queue(8),
        *HOUR_LONG_RUNS,
        build_running_workload("train-50", 5),
        build_pending_workload("next"),
        *other_tree,
    )
    simulated_queues = []

    def record_queues(cohort, step_budget, **options):
        simulated_queues.extend(cohort.pending_queues)
        return {}

    monkeypatch.setattr("kueueui.simulation.estimates.estimator.compute_forecasts", record_queues)
    Estimator(engine).attach_estimate(*find_next_job(engine))
    assert simulated_queues == ["pool"]


@pytest.mark.parametrize("sibling_count", [0, 60])
def test_back_of_long_queue_gets_analytical_estimate(sibling_count):
    """Eight one-hour jobs run concurrently. With 60 busy sibling queues, each queue is simulated separately."""
    objects = [build_gpu_queue(8, cohortName="all"), *HOUR_LONG_RUNS]
    objects += [build_running_workload(f"train-{100 + index}", 450 * index + 1, gpu=1) for index in range(8)]
    objects += [build_pending_workload(f"train-{1000 + index}", gpu=1, age=5000 - index) for index in range(2000)]
    for name in (f"other-{index}" for index in range(sibling_count)):
        objects += [
            build_gpu_queue(8, name, cohortName="all"),
            build_local_queue(name, name),
            *build_finished_workloads(name, [HOUR] * 5, queue=name),
        ]
        objects += [
            build_running_workload(f"{name}-50", 60, queue=name),
            build_pending_workload(f"{name}-51", queue=name),
        ]
    verdicts = estimate_objects(*objects)
    front, back = verdicts["train-1003"], verdicts["train-2999"]
    assert ("rough" in front.estimate_basis, "rough" in back.estimate_basis) == (False, True)
    assert (get_likely_wait(front), get_likely_wait(back)) == (
        approx_seconds(HOUR / 2, 0.2),
        approx_seconds(250 * HOUR),
    )
    assert get_wait_seconds(back)[0] < 250 * HOUR < get_wait_seconds(back)[2]


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("score-t5-zgtpl", "score-t5"),
        ("train-resnet50-x7k2p", "train-resnet50"),
        ("nightly-29412345", "nightly"),
        ("etl-2026-03-01", "etl"),
        ("build-3f9a1c07", "build"),
        ("sweep-", "sweep"),
        ("train-llama", "train-llama"),
        ("train-t5", "train-t5"),
    ],
)
def test_strip_run_suffix_removes_generated_parts(name, prefix):
    assert strip_run_suffix(name) == prefix


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        ((600, 1500, 3600), "likely in 25 min (10 min to 1 h)"),
        ((-30, 120, 300), "likely in 2 min (within 5 min)"),
        ((-30, -5, 40), "likely any moment now (within 40 s)"),
        ((300, 301, 302), "likely in 5 min"),
    ],
)
def test_format_estimate_shows_likely_start_and_range(seconds, text):
    forecast = replace(messages.NOT_COMPUTED_YET, times=tuple(NOW + offset for offset in seconds))
    assert messages.format_estimate(messages.build_start_estimate(forecast, NOW), NOW) == text


def test_analytical_estimate_includes_lent_quota(monkeypatch):
    monkeypatch.setattr("kueueui.simulation.estimates.estimator.TOTAL_STEP_BUDGET", 0)
    cohort = [
        build_gpu_queue(8, cohortName="both"),
        build_gpu_queue(0, "sibling", cohortName="both"),
        build_running_workload("train-60", 60, queue="sibling"),
    ]
    earliest, _, latest = get_wait_seconds(
        estimate_objects(*cohort, *HOUR_LONG_RUNS, build_pending_workload("train-61"))["train-61"]
    )
    assert HOUR / 10 < earliest < HOUR - 60 < latest


def test_analytical_estimate_uses_a_lowered_quota(monkeypatch):
    """Four GPUs run 40 one-hour jobs in about 10 hours, although the present holders use 16."""
    monkeypatch.setattr("kueueui.simulation.estimates.estimator.TOTAL_STEP_BUDGET", 0)
    holders = [build_running_workload(f"train-{100 + index}", 1800, gpu=1) for index in range(16)]
    pending = [build_pending_workload(f"train-{200 + index}", gpu=1, age=100 - index) for index in range(41)]
    verdicts = estimate_objects(build_gpu_queue(4), *HOUR_LONG_RUNS, *holders, *pending)
    assert get_likely_wait(verdicts["train-240"]) == approx_seconds(10 * HOUR, tolerance=0.2)


def test_no_estimate_beyond_max_wait():
    status = {"requeueState": {"requeueAt": format_time_ago(-20 * 365 * 24 * HOUR)}}
    assert estimate_next_job(*HOUR_LONG_RUNS, status=status).estimate_basis == messages.BEYOND_MAX_WAIT.basis


@pytest.mark.parametrize("step_budget", [0, 100_000])
@pytest.mark.parametrize("name", ["defaults", "random-trees", "configured", "block-admission"])
def test_estimates_satisfy_invariants_on_recordings(name, step_budget, monkeypatch):
    monkeypatch.setattr("kueueui.simulation.estimates.estimator.TOTAL_STEP_BUDGET", step_budget)
    engine = diagnose_snapshot(read_recording(name))
    holders = (
        build_simulated_job(diagnosis) for diagnosis in engine.diagnoses.values() if diagnosis.phase == "reserved"
    )
    history = [
        replace(
            job, key=f"{job.key}/{age}", phase="finished", queued_at=start, reserved_at=start, ended_at=start + 90 * age
        )
        for job in holders
        for age, start in ((age, engine.now - 1000 * age) for age in range(1, 6))
    ]
    estimator = Estimator(engine, load_past_jobs=lambda queues: [job for job in history if job.cluster_queue in queues])
    verdicts = [
        estimator.attach_estimate_and_alternatives(diagnosis, verdict)
        for diagnosis, verdict in engine.iter_diagnoses_with_verdicts()
    ]
    for verdict in verdicts:
        if estimate := verdict.start_estimate:
            assert verdict.state == "waiting"
            assert engine.now - 1 < estimate.earliest.timestamp()
            assert estimate.earliest <= estimate.likely <= estimate.latest
        elif verdict.position:
            assert verdict.estimate_basis.startswith("No estimate: ")
    assert name not in ("defaults", "random-trees") or any(verdict.start_estimate for verdict in verdicts)


def test_lent_quota_is_not_granted_to_a_queue_that_avoids_borrowing():
    fungibility = {"whenCanBorrow": "TryNextFlavor"}
    verdict = estimate_next_job(
        build_gpu_queue(8, cohortName="org", flavorFungibility=fungibility),
        build_gpu_queue(0, "borrower", cohortName="org"),
        *HOUR_LONG_RUNS,
        *build_finished_workloads("long", [10 * HOUR + index for index in range(20)], queue="borrower"),
        build_running_workload("long-50", 60, queue="borrower"),
    )
    assert get_likely_wait(verdict) == approx_seconds(10 * HOUR)


@pytest.mark.parametrize(("stop_policy", "expected_wait"), [("None", 0), ("Hold", 10 * HOUR)])
def test_lent_quota_is_reclaimed_only_from_an_active_queue(stop_policy, expected_wait):
    verdict = estimate_next_job(
        build_gpu_queue(8, cohortName="org", preemption={"reclaimWithinCohort": "Any"}),
        build_gpu_queue(0, "borrower", cohortName="org", stopPolicy=stop_policy),
        *HOUR_LONG_RUNS,
        *build_finished_workloads("long", [10 * HOUR + index for index in range(20)], queue="borrower"),
        build_running_workload("long-50", 60, queue="borrower"),
    )
    assert get_likely_wait(verdict) == pytest.approx(expected_wait, rel=0.1, abs=1)


@pytest.mark.parametrize(("owner_kind", "expected_wait"), [("Job", 2 * HOUR), ("Pod", HOUR)])
def test_preempted_plain_pod_does_not_rejoin_its_queue(owner_kind, expected_wait):
    owner = build_object(owner_kind, "train-50", "team")
    verdict = estimate_next_job(
        build_gpu_queue(8, preemption={"withinClusterQueue": "LowerPriority"}),
        *HOUR_LONG_RUNS,
        build_running_workload("train-50", 60, owner=owner),
        build_pending_workload("train-51", priority=10),
    )
    assert get_likely_wait(verdict) == approx_seconds(expected_wait)

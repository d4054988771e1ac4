"""The company's regular jobs: seeded arrivals that follow the working day, scheduled pipelines, and notebooks."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import NamedTuple

from kueueui.sample.generator.cluster_config import BLOCK_LABEL, NOTEBOOK_QUOTA_RAISED_AT, RACK_LABEL
from kueueui.sample.generator.jobs import JobSpec
from kueueui.sample.generator.objects import END, MINUTE, START
from kueueui.time_ranges import DAY, HOUR

SEED = 5
_FAILURE_RATE = 0.05
_RUN_TIME_SIGMA = 0.25  # of the logarithm
_WEEKEND_RATE = 0.25  # relative to a working day


class SubmissionPattern(NamedTuple):
    """A kind of job that a team submits repeatedly."""

    template: JobSpec
    median_hours: float
    daily_count: float = 0  # the mean number of submissions on a working day
    schedule: tuple[float, ...] = ()  # for a pipeline: the hours of the day at which it is submitted
    sweep_size: int = 1


PRETRAINING = JobSpec("llm-pretraining", "", "pretraining@example.com")
FINETUNING = JobSpec("llm-finetuning", "", "finetuning@example.com")
VISION = JobSpec("vision", "", "vision@example.com")
SPEECH = JobSpec("speech", "", "speech@example.com")
RANKING = JobSpec("ranking", "", "ranking-pipeline", priority_class="production")
DATA = JobSpec("data-platform", "", "etl-scheduler", "cpu", gpu_count=0, core_count=16, memory_gib=64)

PATTERNS = (
    SubmissionPattern(
        replace(PRETRAINING, name="pretrain-8b", pod_count=6, required_level=BLOCK_LABEL, priority_class="high"),
        34,
        0.6,
    ),
    SubmissionPattern(replace(PRETRAINING, name="ablation", pod_count=4, required_level=RACK_LABEL), 13, 2),
    SubmissionPattern(replace(FINETUNING, name="instruct-tune"), 5, 4),
    SubmissionPattern(
        replace(FINETUNING, name="nightly-eval", owner="eval-runner", queue="evals", pool="l4", gpu_count=2),
        2,
        schedule=(22,),
    ),
    SubmissionPattern(replace(VISION, name="train-segmenter", pod_count=2, required_level=RACK_LABEL), 14, 2),
    SubmissionPattern(
        replace(VISION, name="detector-lr", owner="sweep-controller", priority_class="low"), 5, 0.8, sweep_size=8
    ),
    SubmissionPattern(replace(SPEECH, name="asr-finetune", gpu_count=4), 9, 3),
    SubmissionPattern(replace(SPEECH, name="transcribe", pool="l4", gpu_count=4), 6, 2),
    SubmissionPattern(
        replace(RANKING, name="retrain-ranker", pod_count=3, required_level=BLOCK_LABEL), 4, schedule=(1, 13)
    ),
    SubmissionPattern(replace(RANKING, name="embed-catalog", pool="l4", pod_count=2, gpu_count=4), 3, schedule=(6,)),
    SubmissionPattern(replace(DATA, name="clickstream-etl", pod_count=12), 2, schedule=(2,), sweep_size=3),
    SubmissionPattern(replace(DATA, name="build-features", owner="analytics@example.com", pod_count=8), 3, 3),
)


def list_regular_jobs(seed: int = SEED) -> list[JobSpec]:
    recurring_jobs = (job for pattern in PATTERNS for job in _iter_recurring_jobs(pattern, seed))
    return [*recurring_jobs, *_iter_notebooks(), *_iter_backlog()]


def _iter_recurring_jobs(pattern: SubmissionPattern, seed: int) -> Iterator[JobSpec]:
    template = pattern.template
    random = Random(f"{seed}/{template.name}")  # a change to one pattern leaves the others' jobs unchanged
    for run_number, submitted_at in enumerate(_list_submission_times(pattern, random), random.randrange(20, 300)):
        run_name = f"{template.name}-{run_number}"
        for index in range(1, pattern.sweep_size + 1):
            run_seconds = pattern.median_hours * HOUR * random.lognormvariate(0, _RUN_TIME_SIGMA)
            job = replace(template, name=run_name, submitted_at=submitted_at, run_seconds=round(run_seconds))
            if random.random() < _FAILURE_RATE:
                job = replace(job, ending="Failed", run_seconds=round(run_seconds * random.uniform(0.05, 0.5)))
            yield replace(job, name=f"{run_name}-{index}", sweep=run_name) if pattern.sweep_size > 1 else job


def _list_submission_times(pattern: SubmissionPattern, random: Random) -> list[int]:
    times: list[float] = []
    for midnight in range(START, END, DAY):
        times += (midnight + hour * HOUR for hour in pattern.schedule)
        is_weekend = (midnight // DAY + 3) % 7 >= 5  # 1970-01-01 was a Thursday
        mean_count = pattern.daily_count * (_WEEKEND_RATE if is_weekend else 1)
        count = int(mean_count + random.random())
        times += (midnight + random.triangular(7, 20, 13) * HOUR for _ in range(count))
    return sorted(round(time) for time in times if time < END - 30 * MINUTE)


def _iter_notebooks() -> Iterator[JobSpec]:
    for name, owner, gpu_count, submitted_at in (
        ("tokenizer-analysis", PRETRAINING.owner, 1, START + 9 * HOUR),
        ("label-review", VISION.owner, 2, START + DAY + 14 * HOUR),
        ("error-analysis", SPEECH.owner, 1, START + 7 * DAY + 11 * HOUR),
        ("ab-test-report", "analytics@example.com", 1, START + 12 * DAY + 16 * HOUR),
        ("prompt-lab", FINETUNING.owner, 2, NOTEBOOK_QUOTA_RAISED_AT + 12 * MINUTE),
    ):
        spec = JobSpec("notebooks", name, owner, "l4", gpu_count=gpu_count, kind="StatefulSet", queue="default")
        yield replace(spec, submitted_at=submitted_at)


def _iter_backlog() -> Iterator[JobSpec]:
    """Yield the last hours' extra jobs, which leave the GPU queues and the StrictFIFO queue with jobs that wait."""
    patterns = {pattern.template.name: pattern for pattern in PATTERNS}
    for pattern_name, sweep, age_minutes, count in (
        ("detector-lr", "detector-lr-final", 170, 12),
        ("ablation", "ablation-long-context", 75, 2),
        ("clickstream-etl", "clickstream-etl-rerun", 50, 3),
        ("build-features", "build-features-weekly", 35, 2),
    ):
        pattern = patterns[pattern_name]
        for index in range(1, count + 1):
            yield replace(
                pattern.template,
                name=f"{sweep}-{index}",
                sweep=sweep,
                submitted_at=END - age_minutes * MINUTE,
                run_seconds=round(pattern.median_hours * HOUR * (0.75 + index % 4 / 6)),
            )

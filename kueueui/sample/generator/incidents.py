"""The jobs that are stuck at the sample's end. Their Workloads have the messages that Kueue 0.19 gives."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from kueueui.sample.generator.cluster_config import BUDGET_CHECK, RACK_LABEL, TOPOLOGY
from kueueui.sample.generator.jobs import Deactivation, JobSpec, Refusal
from kueueui.sample.generator.messages import NO_FLAVOR_PREFIX
from kueueui.sample.generator.objects import END, GPU, MINUTE
from kueueui.sample.generator.traffic import DATA, FINETUNING, PRETRAINING, RANKING, SPEECH, VISION
from kueueui.time_ranges import HOUR

type Incident = tuple[str, JobSpec]  # with the code of its first cause

_DEACTIVATED = "The workload is deactivated"
_BUDGET_REJECTION = Deactivation(
    "AdmissionCheck",
    f'{_DEACTIVATED} due to AdmissionCheck in Rejected state: "{BUDGET_CHECK}" (the monthly budget is spent)',
)
_TIME_LIMIT = Deactivation(
    "MaximumExecutionTimeExceeded", f"{_DEACTIVATED} due to exceeding the maximum execution time"
)
_LIMIT_RANGE_MESSAGE = (
    "resources didn't satisfy LimitRange constraints: spec.podSets[0].template.spec.containers[0]: "
    'Invalid value: ["memory"]: requests must not be above the limitRange max'
)
_MAX_QUOTA_MESSAGE = (
    f"{NO_FLAVOR_PREFIX}insufficient quota for {GPU} in flavor l4, "
    "previously considered podsets requests (0) + current podset request (6) > maximum capacity (4)"
)

_ROBOTICS = JobSpec("robotics", "", "robotics@example.com", "l40s", gpu_count=2)
_RANKING_L4 = replace(RANKING, owner="ranking@example.com", priority_class="normal", pool="l4", gpu_count=1)
_VISION_L4 = replace(VISION, pool="l4", gpu_count=1)
_SPEECH_L4 = replace(SPEECH, pool="l4", gpu_count=2)
_EVALUATION = replace(FINETUNING, queue="evals", pool="l4", gpu_count=2)
_CLOUD = replace(PRETRAINING, queue="cloud", pool="spot-h100", tolerates_spot=True)


def list_incidents() -> dict[str, list[JobSpec]]:
    """Return the jobs by the code of the first cause that each must be diagnosed with."""
    jobs_by_code: dict[str, list[JobSpec]] = defaultdict(list)
    for code, job in chain(_iter_without_workload(), _iter_outside_queue(), _iter_refused(), _iter_reserved()):
        jobs_by_code[code].append(job)
    return jobs_by_code


def _build_job(template: JobSpec, name: str, age_hours: float, **fields: Any) -> JobSpec:
    return replace(template, name=name, submitted_at=END - round(age_hours * HOUR), **fields)


def _iter_without_workload() -> Iterator[Incident]:
    build_job = partial(_build_job, has_workload=False)
    for index in range(1, 7):
        job = build_job(_VISION_L4, f"augment-search-{index}", 21, priority_class="overnight", sweep="augment-search")
        yield "workload-priority-class-missing", job
    yield "workload-priority-class-missing", build_job(FINETUNING, "safety-tune", 3.2, priority_class="hihg")
    yield "priority-class-missing", build_job(DATA, "export-logs", 5.5, priority_class="", pod_priority_class="etl")
    yield "queue-label-missing", build_job(_SPEECH_L4, "diarize", 6.1, queue="")
    yield "integration-disabled", build_job(VISION, "video-pretrain", 4.4, kind="PyTorchJob", pod_count=2)


def _iter_outside_queue() -> Iterator[Incident]:
    def build_job(template: JobSpec, name: str, age_hours: float, message: str, **fields: Any) -> JobSpec:
        return _build_job(template, name, age_hours, refusal=Refusal("Inadmissible", message), **fields)

    message = "LocalQueue bacth doesn't exist"
    yield "local-queue-missing", build_job(FINETUNING, "reward-model", 2.3, message, queue="bacth")
    message = "LocalQueue backfill is inactive"
    yield "local-queue-stopped", build_job(DATA, "backfill-october", 4.1, message, queue="backfill", pod_count=4)
    message = "ClusterQueue ranking-experiments doesn't exist"
    yield "cluster-queue-missing", build_job(_RANKING_L4, "two-tower", 27, message, queue="experiments")
    for index in (1, 2):
        message = "ClusterQueue legacy-v100 is inactive"
        job = build_job(SPEECH, f"wake-word-{index}", 30, message, queue="v100", pool="v100", gpu_count=1)
        yield "cluster-queue-stopped", job
    for index in (1, 2, 3):
        yield "flavor-missing", build_job(_ROBOTICS, f"grasp-policy-{index}", 25, "ClusterQueue robotics is inactive")
    gate = "example.com/data-staging"
    refusal = Refusal("AdmissionGated", f"Admission is gated by: {gate}")
    yield "admission-gated", _build_job(_RANKING_L4, "session-model", 0.7, admission_gate=gate, refusal=refusal)


def _iter_refused() -> Iterator[Incident]:
    def build_job(template: JobSpec, name: str, age_hours: float, message: str, **fields: Any) -> JobSpec:
        return _build_job(template, name, age_hours, refusal=Refusal("Pending", message), **fields)

    message = "workload namespace doesn't match ClusterQueue selector"
    yield "namespace-not-allowed", build_job(VISION, "caption-images", 1.9, message, queue="shared")
    yield "limit-range-violated", build_job(_SPEECH_L4, "language-id", 1.2, _LIMIT_RANGE_MESSAGE, memory_gib=320)
    yield "exceeds-max-quota", build_job(_EVALUATION, "full-benchmark", 5, _MAX_QUOTA_MESSAGE, pod_count=3)
    yield "behind-queue-head", _build_job(_EVALUATION, "toxicity-eval", 3.6)
    yield "behind-queue-head", _build_job(_EVALUATION, "math-eval", 1.4)
    message = NO_FLAVOR_PREFIX + "untolerated taint {spot true NoSchedule <nil>} in flavor spot-h100"
    yield "flavor-taint-untolerated", build_job(_CLOUD, "data-mix", 2.7, message, tolerates_spot=False)
    message = NO_FLAVOR_PREFIX + "flavor h100 doesn't match node affinity"
    yield "flavor-selector-mismatch", build_job(FINETUNING, "support-bot", 7.3, message, pool="a100", gpu_count=4)
    message = NO_FLAVOR_PREFIX + f'topology "{TOPOLOGY}" allows to fit only 4 out of 5 pod(s)'
    yield "topology-no-fit", build_job(PRETRAINING, "moe-router", 4.8, message, pod_count=5, required_level=RACK_LABEL)


def _iter_reserved() -> Iterator[Incident]:
    """Yield the jobs that get quota, and then lose it or cannot use it."""
    yield "admission-check-pending", _build_job(_CLOUD, "scaling-law", 1.1, pod_count=4)
    job = _build_job(_CLOUD, "distill-backbone", 8, namespace="vision", owner=VISION.owner)
    yield "admission-check-rejected", replace(job, run_seconds=40 * MINUTE, ending=_BUDGET_REJECTION)
    ending = Deactivation("", _DEACTIVATED)
    yield "deactivated", _build_job(_RANKING_L4, "query-rewriter", 23, run_seconds=2 * HOUR, ending=ending)
    job = _build_job(_SPEECH_L4, "align-subtitles", 19, run_seconds=8 * HOUR, ending=_TIME_LIMIT)
    yield "execution-time-exceeded", job
    # These are younger than the 30 minutes after which Kueue evicts a job whose pods are not ready.
    job = _build_job(_VISION_L4, "export-onnx", 0.3, image_tag="2026.12", pod_fault="ImagePullBackOff")
    yield "image-pull-failing", job
    yield "container-crashing", _build_job(_RANKING_L4, "build-index", 0.25, memory_gib=8, pod_fault="CrashLoopBackOff")
    yield "pods-unschedulable", _build_job(_RANKING_L4, "rerank-eval", 0.2, core_count=64, pod_fault="Unschedulable")

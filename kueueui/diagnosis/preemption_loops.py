"""Finds jobs that keep preempting each other."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping

from kueueui.diagnosis.cause_factories import build_deactivate_remedy, build_ref
from kueueui.diagnosis.render.kubectl import build_kubectl_command
from kueueui.formatting import format_count, format_duration, format_quoted_list, join_sentences
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.verdict import MAX_OBJECTS, Finding, Remedy

# A job with this many preemptions and runs this short is in a loop even if its preemptor is not preempted.
_THRASHING_COUNT = 10
_THRASHING_RUN_SECONDS = 60

type _Edge = tuple[str, str]


def find_preemption_loops(
    victims: Collection[JobDiagnosis], find_job: Callable[[str], JobDiagnosis | None], tree_names: Mapping[str, str]
) -> Iterator[Finding]:
    """Yield a finding for each cohort tree in which the preemptions of `victims` form a cycle.

    `victims` are the jobs with `recent_preemptor_uids`, and `find_job` resolves those. Being preempted often is no
    loop by itself: that is what a low priority is for.
    """
    preemptions: dict[_Edge, list[tuple[JobDiagnosis, JobDiagnosis]]] = defaultdict(list)
    for victim in victims:
        assert victim.evictions
        count = victim.evictions.preemption_count
        is_thrashing = count >= _THRASHING_COUNT and victim.past_run_seconds < count * _THRASHING_RUN_SECONDS
        for preemptor in filter(None, map(find_job, victim.evictions.recent_preemptor_uids)):
            # Between queues, the jobs that take part can change from one round to the next.
            if is_thrashing:
                edge = victim.key, victim.key
            elif victim.cluster_queue != preemptor.cluster_queue:
                edge = victim.cluster_queue, preemptor.cluster_queue
            else:
                edge = victim.key, preemptor.key
            preemptions[edge].append((victim, preemptor))
    jobs_by_tree: dict[str, dict[str, JobDiagnosis]] = defaultdict(dict)
    for edge in _find_cyclic_edges(set(preemptions)):
        for victim, preemptor in preemptions[edge]:
            jobs_by_tree[tree_names.get(victim.cluster_queue, "")] |= {victim.key: victim, preemptor.key: preemptor}
    for _, jobs in sorted(jobs_by_tree.items()):
        yield _build_finding(jobs.values())


def _find_cyclic_edges(edges: set[_Edge]) -> set[_Edge]:
    """Remove the edges that start at a source or end at a sink, until only those on or between cycles remain."""
    while True:
        starts, ends = {start for start, _ in edges}, {end for _, end in edges}
        remaining = {(start, end) for start, end in edges if start in ends and end in starts}
        if remaining == edges:
            return edges
        edges = remaining


def _build_finding(loop_jobs: Collection[JobDiagnosis]) -> Finding:
    def count_preemptions(job: JobDiagnosis) -> int:
        return job.evictions.preemption_count if job.evictions else 0

    jobs = sorted(loop_jobs, key=lambda job: (-count_preemptions(job), job.namespace, job.name, job.key))
    names = sorted({job.cluster_queue for job in jobs} - {""})
    queues = [build_ref("ClusterQueue", name) for name in names or [""]]
    lost_seconds = sum(job.past_run_seconds for job in jobs)
    message = join_sentences(
        f"Jobs in the ClusterQueue{'s' if len(names) > 1 else ''} {format_quoted_list(names)}",
        "keep preempting each other:",
        f"{format_count(sum(map(count_preemptions, jobs)), 'preemption')} among {format_count(len(jobs), 'job')}.",
        bool(lost_seconds) and f"The runs that were cut short add up to {format_duration(lost_seconds)}.",
    )
    first_job = jobs[0]
    remedies = (
        Remedy(
            "Review the queues' preemption policies, borrowing limits and weights.",
            build_kubectl_command("describe", "clusterqueue", *names),
        ),
        build_deactivate_remedy(
            first_job.namespace,
            first_job.workload,
            f'To break the loop now, deactivate a job, such as "{first_job.name}".',
        ),
    )
    objects = (*queues, *(job.ref for job in jobs[: max(0, MAX_OBJECTS - len(queues))]))
    return Finding("preemption-loop", message, queues[0], objects, remedies)

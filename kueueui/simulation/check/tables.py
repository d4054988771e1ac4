"""Formats the what-if part of a CheckResult as tables, which the terminal, Markdown and the page share."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kueueui.formatting import (
    format_amount,
    format_count,
    format_duration,
    format_list,
    format_number,
    format_object_name,
    format_resource_list,
    format_resource_name,
    is_gpu,
)
from kueueui.records.check_result import CheckResult, EvictedJob, QuotaChange, TimingDependentJob
from kueueui.records.verdict import Finding, Ref


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    omitted_count: int = 0
    jobs: Sequence[Ref] = ()  # the existing job of each row, whose name is in the second column

    def truncate_rows(self, max_rows: int) -> Table:
        omitted_count = self.omitted_count + max(0, len(self.rows) - max_rows)
        return self._replace(rows=self.rows[:max_rows], omitted_count=omitted_count)


def build_what_if_tables(result: CheckResult) -> list[Table]:
    """Return the non-empty tables, most harmful first."""
    return [table for table in _iter_tables(result) if table.rows]


def _iter_tables(result: CheckResult) -> Iterator[Table]:
    rows = [
        [f"{item.file}, line {item.line}" if item.line else "", format_object_name(item.kind, item.name), item.message]
        for item in result.rejected
    ]
    yield Table("Invalid objects, which are left out", ["Location", "Object", "Error"], rows)
    yield _build_eviction_table(result.would_stop, "would stop")
    yield _build_eviction_table(result.would_restart, "would be evicted and restart")
    yield _build_job_table(result.preemption_loop, "would preempt each other in a loop")
    yield _build_timing_table(result.timing_dependent)
    yield _build_finding_table(result.new_findings, "would appear")
    yield _build_job_table(result.would_start, "would start")
    yield _build_finding_table(result.cleared_findings, "would be cleared")
    header = ["ClusterQueue", "Flavor", "Resource", "Nominal", "Guarantee", "Maximum"]
    yield Table("Quotas that would change", header, list(map(_build_quota_row, result.quota_changes)))


def _build_job_table(jobs: Sequence[Ref], predicate: str) -> Table:
    rows = [[job.namespace or "", format_object_name(job.kind, job.name)] for job in jobs]
    return Table(f"{format_count(len(jobs), 'job')} {predicate}", ["Namespace", "Name"], rows, jobs=jobs)


def _build_timing_table(jobs: Sequence[TimingDependentJob]) -> Table:
    rows = [
        [job.namespace or "", format_object_name(job.kind, job.name), job.expected, " or ".join(job.possible)]
        for job in jobs
    ]
    title = f"For {format_count(len(jobs), 'job')}, the outcome depends on timing within Kueue"
    return Table(title, ["Namespace", "Name", "Expected", "Also possible"], rows, jobs=jobs)


def _build_eviction_table(jobs: Sequence[EvictedJob], predicate: str) -> Table:
    jobs = sorted(jobs, key=lambda job: -job.run_seconds)
    rows = [
        [
            job.namespace or "",
            format_object_name(job.kind, job.name),
            job.reason,
            format_duration(job.run_seconds),
            format_resource_list(tuple((name, round(value * 1000)) for name, value in job.requests.items())),
        ]
        for job in jobs
    ]
    title = f"{format_count(len(jobs), 'job')} {predicate}{_format_lost_work(jobs)}"
    return Table(title, ["Namespace", "Name", "Reason", "Running for", "Requests"], rows, jobs=jobs)


def _format_lost_work(jobs: Sequence[EvictedJob]) -> str:
    """Return a clause with the GPU-hours and CPU-hours since admission, or "" if they round to zero."""
    hours: dict[str, float] = defaultdict(float)
    for job in jobs:
        for resource, amount in job.requests.items():
            if is_gpu(resource) or resource == "cpu":
                hours[resource] += amount * job.run_seconds / 3600
    amounts = [
        f"{format_number(value, 1)} {format_resource_name(resource)}-hours"
        for resource, value in sorted(hours.items(), key=lambda item: item[0] == "cpu")
        if round(value, 1)
    ]
    return f", losing up to {format_list(amounts)}" if amounts else ""


def _build_finding_table(findings: Sequence[Finding], predicate: str) -> Table:
    rows = [[format_object_name(item.subject.kind, item.subject.name), item.code, item.message] for item in findings]
    title = f"{format_count(len(findings), 'configuration fault')} {predicate}"
    return Table(title, ["Object", "Code", "Message"], rows)


def _build_quota_row(change: QuotaChange) -> list[str]:
    def format_transition(before: float, after: float) -> str:
        texts = (format_amount(change.resource, round(value * 1000)) for value in (before, after))
        return " to ".join(dict.fromkeys(texts))

    before, after = change.before, change.after
    return [
        change.cluster_queue,
        change.flavor,
        change.resource,
        format_transition(before.nominal, after.nominal),
        format_transition(before.guarantee, after.guarantee),
        format_transition(before.maximum, after.maximum),
    ]

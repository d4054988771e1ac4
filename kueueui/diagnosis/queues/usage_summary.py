"""Bounded summaries of the jobs that hold quota, for QueueState and CohortState."""

import heapq
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache

from kueueui.diagnosis.cause_factories import get_deployment_name
from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.records.base import FlavorResource, MilliQuantity
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.queue_state import Holders, JobSummary
from kueueui.records.verdict import MAX_OBJECTS
from kueueui.scheduler.snapshot import WorkloadInfo, build_workload_info


def build_job_summary(diagnosis: JobDiagnosis) -> JobSummary:
    usage, request = diagnosis.usage, diagnosis.workload_request
    if request:
        usage = tuple(
            ((group.flavors[0] if group.flavors else "", resource), quantity)
            for group in request.groups
            for resource, quantity in group.requests
        )
    # A pending job blocks other jobs only through its requests, so its causes from other stages are ignored.
    blocking_codes = (
        cause.code
        for cause in diagnosis.causes
        if cause.blocks and (not request or CAUSE_REGISTRY[cause.code].stage == "quota")
    )
    deployment = ""
    if diagnosis.kind == "Pod" and diagnosis.phase == "reserved" and diagnosis.started_at:
        controller_kind, _, controller_name = diagnosis.controller.partition("/")
        deployment = get_deployment_name(controller_kind, controller_name, diagnosis.labels)
    return JobSummary(
        job=diagnosis.ref,
        cluster_queue=diagnosis.cluster_queue,
        workload=diagnosis.workload,
        usage=usage,
        priority=diagnosis.priority or 0,
        long_running=diagnosis.long_running,
        orphan=diagnosis.orphan,
        blocking_code=next(blocking_codes, ""),
        deployment=deployment,
        owner=diagnosis.owner,
    )


class HolderIndex:
    """The holders of one ClusterQueue, kept sorted so that a summary does not read them all."""

    def __init__(self) -> None:
        self.diagnoses: dict[str, JobDiagnosis] = {}  # by key
        self.workloads: dict[str, WorkloadInfo] = {}  # the same jobs, as the scheduler reads them
        # Quantities are negated, so that the entries sort by descending usage and then by name.
        self._entries: dict[FlavorResource, list[tuple[MilliQuantity, str, str, str]]] = defaultdict(list)
        self._usage_by_priority: dict[FlavorResource, Counter[int]] = defaultdict(Counter)
        self._summaries: tuple[Holders, ...] | None = None

    def add_holder(self, holder: JobDiagnosis) -> None:
        self.diagnoses[holder.key], self.workloads[holder.key] = holder, build_workload_info(holder)
        self._summaries = None
        for flavor_resource, quantity in holder.usage:
            if quantity:
                insort(self._entries[flavor_resource], (-quantity, holder.namespace, holder.name, holder.key))
                self._usage_by_priority[flavor_resource][holder.priority or 0] += quantity

    def remove_holder(self, key: str) -> None:
        holder = self.diagnoses.pop(key)
        del self.workloads[key]
        self._summaries = None
        for flavor_resource, quantity in holder.usage:
            if quantity:
                entries, by_priority = self._entries[flavor_resource], self._usage_by_priority[flavor_resource]
                del entries[bisect_left(entries, (-quantity, holder.namespace, holder.name, key))]
                by_priority[holder.priority or 0] -= quantity
                if not by_priority[holder.priority or 0]:
                    del by_priority[holder.priority or 0]

    def get_summaries(self) -> tuple[Holders, ...]:
        """Return one summary per flavor resource, with its MAX_OBJECTS largest holders and its usage by priority."""
        if self._summaries is None:
            get_job_summary = cache(lambda key: build_job_summary(self.diagnoses[key]))
            self._summaries = tuple(
                Holders(
                    flavor_resource,
                    largest=tuple([(-negated, get_job_summary(key)) for negated, _, _, key in entries[:MAX_OBJECTS]]),
                    count=len(entries),
                    by_priority=tuple(sorted(self._usage_by_priority[flavor_resource].items())),
                )
                for flavor_resource, entries in sorted(self._entries.items())
                if entries
            )
        return self._summaries


def get_total_usage(summary: Holders) -> MilliQuantity:
    return sum(quantity for _, quantity in summary.by_priority)


def merge_holders(summaries: Iterable[Holders]) -> tuple[Holders, ...]:
    """Merge the `summaries` of several ClusterQueues into one per flavor resource."""
    grouped: dict[FlavorResource, list[Holders]] = defaultdict(list)
    for summary in summaries:
        grouped[summary.flavor_resource].append(summary)
    return tuple(_merge_summaries(flavor_resource, group) for flavor_resource, group in sorted(grouped.items()))


def _merge_summaries(flavor_resource: FlavorResource, summaries: list[Holders]) -> Holders:
    by_priority: dict[int, MilliQuantity] = defaultdict(int)
    for summary in summaries:
        for priority, quantity in summary.by_priority:
            by_priority[priority] += quantity
    # Only a summary whose largest holder is among the top MAX_OBJECTS can contribute to the result.
    top_summaries = heapq.nsmallest(MAX_OBJECTS, summaries, key=lambda summary: _get_usage_order(summary.largest[0]))
    entries = (entry for summary in top_summaries for entry in summary.largest)
    return Holders(
        flavor_resource=flavor_resource,
        largest=tuple(heapq.nsmallest(MAX_OBJECTS, entries, key=_get_usage_order)),
        count=sum(summary.count for summary in summaries),
        by_priority=tuple(sorted(by_priority.items())),
    )


def _get_usage_order(entry: tuple[MilliQuantity, JobSummary]) -> tuple[MilliQuantity, str | None, str]:
    quantity, holder = entry
    return -quantity, holder.job.namespace, holder.job.name

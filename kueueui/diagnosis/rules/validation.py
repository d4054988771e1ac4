"""Workload validation, mirroring the checks of the CRD schema and of Kueue's webhook."""

import re
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from kueueui.diagnosis.cause_factories import build_cause
from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.diagnosis.state.owner_graph import DiagnosisTarget
from kueueui.formatting import capitalize_first, format_count, join_sentences
from kueueui.records.base import KUEUE_PREFIX
from kueueui.records.jobs import Workload
from kueueui.records.pods import Container, PodSet, PodSpec
from kueueui.records.verdict import Cause, Remedy
from kueueui.scheduler.label_matching import is_dns_label, is_label_key, is_label_value, is_object_name
from kueueui.scheduler.releases import Feature

_NAME_RULE = 'may have only lower-case letters, digits and "-"'


@memoize_rule
def validate_pod_sets(store: ObjectStore, pod_sets: tuple[PodSet, ...]) -> tuple[str, ...]:
    return tuple(_validate_pod_sets(pod_sets, _get_max_pod_sets(store, len(pod_sets))))


def _get_max_pod_sets(store: ObjectStore, pod_set_count: int) -> int:
    limits = {Feature.EIGHTEEN_POD_SETS: 18, Feature.TEN_POD_SETS: 10}
    # The limit only decides the result for a `pod_set_count` that some releases allow and others reject.
    is_enabled = store.has_feature if 8 < pod_set_count <= max(limits.values()) else store.features.__contains__
    return next((limit for feature, limit in limits.items() if is_enabled(feature)), 8)


def _validate_pod_sets(pod_sets: tuple[PodSet, ...], max_pod_sets: int) -> Iterator[str]:
    if not 1 <= len(pod_sets) <= max_pod_sets:
        yield f"spec.podSets has {len(pod_sets)} entries (one for each kind of pod), and must have 1 to {max_pod_sets}"
    for name, count in Counter(pod_set.name for pod_set in pod_sets).items():
        if count > 1:
            yield f'spec.podSets has {count} entries named "{name}", and names must differ'
    if sum(pod_set.min_count is not None for pod_set in pod_sets) > 1:
        yield "spec.podSets has several entries with a minCount, and only one may have it"
    for index, pod_set in enumerate(pod_sets):
        path = f"spec.podSets[{index}]"
        if not is_dns_label(pod_set.name):
            yield f'{path}.name "{pod_set.name}" {_NAME_RULE}, 63 at most'
        if pod_set.count < 0:
            yield f"{path}.count must not be negative"
        if pod_set.min_count is not None and not 1 <= pod_set.min_count <= pod_set.count:
            yield f"{path}.minCount is {pod_set.min_count}, and must be from 1 to the count, {pod_set.count}"
        for key, value in pod_set.labels:
            if not is_label_key(key) or not is_label_value(value):
                yield f'{path}.template.metadata.labels has "{key}", whose key or value is not a valid label'
        for key, _ in pod_set.annotations:
            if not is_label_key(key.lower()):
                yield f'{path}.template.metadata.annotations has "{key}", which is not a valid key'
        yield from _validate_resources(pod_set.spec, f"{path}.template.spec")


def _validate_resources(spec: PodSpec, path: str) -> Iterator[str]:
    owners: list[tuple[str, Container | PodSpec]] = [(path, spec)]
    for field, containers in (("containers", spec.containers), ("initContainers", spec.init_containers)):
        owners += [(f"{path}.{field}[{index}]", container) for index, container in enumerate(containers)]
    for owner_path, owner in owners:
        for field, quantities in (("requests", owner.requests), ("limits", owner.limits)):
            for resource, value in quantities:
                if resource == "pods":
                    yield f'{owner_path}.resources.{field} names "pods", which is reserved for Kueue\'s own count'
                elif value < 0:
                    yield f"{owner_path}.resources.{field}[{resource}] must not be negative"


def validate_spec_fields(queue: str, max_execution_seconds: int | None) -> Iterator[str]:
    if queue and not is_object_name(queue):
        yield f'spec.queueName "{queue}" {_NAME_RULE} or "."'
    if max_execution_seconds is not None and max_execution_seconds < 1:
        yield "spec.maximumExecutionTimeSeconds must be at least 1"


def validate_workload(store: ObjectStore, workload: Workload) -> Iterator[str]:
    """Yield the validation errors of a Workload from a file. The API server has validated those in a cluster."""
    yield from validate_pod_sets(store, workload.pod_sets)
    yield from validate_spec_fields(workload.queue, workload.max_execution_seconds)
    if workload.priority_class and not is_object_name(workload.priority_class):
        yield f'the priority class name "{workload.priority_class}" {_NAME_RULE} or "."'
    if workload.priority_class and workload.priority is None:
        yield "spec.priority must be set when a priority class is named"
    pod_counts = {pod_set.name: pod_set.count for pod_set in workload.pod_sets}
    for name, count in workload.reclaimable:
        if count > pod_counts.get(name, -1):
            yield f'status.reclaimablePods for "{name}" must name a pod set and not exceed its count'
    if workload.admission is None:
        return
    if len(workload.admission.assignments) != len(pod_counts):
        yield "status.admission.podSetAssignments must have one entry for each pod set"
    for index, assignment in enumerate(workload.admission.assignments):
        path = f"status.admission.podSetAssignments[{index}]"
        if assignment.pod_set not in pod_counts:
            yield f'{path}.name "{assignment.pod_set}" is not one of the pod sets'
        for (_, resource), value in assignment.usage if assignment.count else ():
            if (value if resource == "cpu" else value // 1000) % (assignment.count or 1):
                yield f"{path}.resourceUsage[{resource}] must divide evenly among {assignment.count} pods"


def check_workload_valid(store: ObjectStore, target: DiagnosisTarget, pod_sets: tuple[PodSet, ...]) -> Cause | None:
    """Validate a Workload that has no job, or the one that Kueue would create for a job that has none."""
    record, workload = target.record, target.workload
    if workload:
        return check_file_workload(store, workload) if record is workload else None
    time_limit_label = record.labels.get(KUEUE_PREFIX + "max-exec-time-seconds", "")
    max_execution_seconds = int(time_limit_label) if re.fullmatch("[0-9]{1,18}", time_limit_label) else None
    errors = [
        *(validate_pod_sets(store, pod_sets) if pod_sets else ()),
        *validate_spec_fields("", max_execution_seconds),
    ]
    return build_invalid_workload_cause(errors, made_by_kueue=True) if errors else None


def check_file_workload(store: ObjectStore, workload: Workload) -> Cause | None:
    if not store.coverage.from_file:
        return None
    if store.get_derived("is simulation"):  # a simulated admission is not split by pod set
        workload = replace(workload, admission=None)
    errors = list(validate_workload(store, workload))
    return build_invalid_workload_cause(errors, made_by_kueue=False) if errors else None


def build_invalid_workload_cause(errors: list[str], made_by_kueue: bool) -> Cause:
    """Build the cause for `errors`. `made_by_kueue` means that the Workload is the one Kueue would create for a job."""
    return build_cause(
        "workload-invalid",
        "submitter",
        "the Workload that Kueue would make for it is not valid" if made_by_kueue else "it is not a valid Workload",
        join_sentences(
            "Kueue cannot queue the job, since its Workload would be rejected."
            if made_by_kueue
            else "Kubernetes would refuse this Workload.",
            *(
                f"{error if error.startswith(('spec', 'status')) else capitalize_first(error)}."
                for error in errors[:10]
            ),
            len(errors) > 10 and f"Not shown: {format_count(len(errors) - 10, 'more error')}.",
        ),
        remedies=[Remedy("Correct that part of the manifest and submit it again.")],
    )

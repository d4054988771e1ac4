"""Usage of WorkloadPriorityClasses and PriorityClasses, including referenced classes that do not exist."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache

from django.db.models import Count
from msgspec.structs import astuple

from kueueui.cluster.integrations.registry import PARENT_KIND_NAMES
from kueueui.diagnosis.findings import get_child_labels
from kueueui.diagnosis.rules.priority import (
    POD_PRIORITY_CLASS_KIND,
    WORKLOAD_PRIORITY_CLASS_KIND,
    Priority,
    list_other_classes,
)
from kueueui.mirror.queries import load_records
from kueueui.records.jobs import Job
from kueueui.records.verdict import Action, Ref, Remedy, ResponseStruct
from kueueui.verdicts.queries.filters import select_jobs
from kueueui.verdicts.queries.jobs import select_unfinished_rows
from kueueui.verdicts.queries.verdicts import list_visible_findings
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.store.queue_state import load_catalog
from kueueui.verdicts.store.serialization import decode_diagnosis_json, parse_culprit

MISSING_CLASS_CODES = {
    WORKLOAD_PRIORITY_CLASS_KIND: "workload-priority-class-missing",
    POD_PRIORITY_CLASS_KIND: "priority-class-missing",
}

_CLASS_COLUMNS = ("priority_class_kind", "priority_class", "other_classes")

type _ClassKey = tuple[str, str]  # kind, name


class ClassUse(ResponseStruct, frozen=True, kw_only=True):
    """A priority class, or a name that jobs give as one. Only the caller's jobs are counted."""

    kind: str
    name: str
    value: int | None  # None if the class does not exist
    description: str
    global_default: bool
    blocked: int
    waiting: int
    running: int
    namespaces: tuple[str, ...]
    makers: tuple[Ref, ...]  # controllers, such as Deployments and CronJobs, whose templates refer to the class
    create: Action | None  # set for a missing class if the diagnosis recommends creating it


@dataclass
class _References:
    """The jobs and controllers that refer to one priority class."""

    job_counts: Counter[str] = field(default_factory=Counter)  # by state
    namespaces: set[str] = field(default_factory=set)
    controllers: set[Ref] = field(default_factory=set)
    create_action: Action | None = None

    def add_reference(self, namespace: str, remedies: tuple[Remedy, ...] = ()) -> None:
        self.namespaces.add(namespace)
        for remedy in remedies:
            if remedy.action and remedy.action.name == "create-priority-class":
                self.create_action = remedy.action


def list_class_usage(scope: Scope) -> list[ClassUse]:
    """List the missing classes by descending blocked job count, then the existing classes by descending value."""
    classes = {(record.kind, record.name): record for record in load_catalog().classes}
    references_by_class = _collect_references(scope)
    usages = []
    for kind, name in classes.keys() | references_by_class.keys():
        record, references = classes.get((kind, name)), references_by_class[kind, name]
        usages.append(
            ClassUse(
                kind=kind,
                name=name,
                value=record.value if record else None,
                description=record.description if record else "",
                global_default=bool(record and record.global_default),
                blocked=references.job_counts["blocked"],
                waiting=references.job_counts["waiting"],
                running=references.job_counts["running"],
                namespaces=tuple(sorted(references.namespaces)),
                makers=tuple(sorted(references.controllers, key=astuple)),
                create=None if record else references.create_action,
            )
        )
    return sorted(usages, key=_get_sort_key)


def _get_sort_key(usage: ClassUse) -> tuple[bool, int, str, str]:
    rank = usage.blocked if usage.value is None else usage.value
    return usage.value is not None, -rank, usage.name, usage.kind


def _collect_references(scope: Scope) -> defaultdict[_ClassKey, _References]:
    references = defaultdict[_ClassKey, _References](_References)

    @cache
    def get_references(kind: str, name: str, other_classes: str) -> dict[_ClassKey, _References]:
        return {key: references[key] for key in _list_class_keys(kind, name, other_classes)}

    # Grouping by the leading columns of `unfinished_by_tenant` needs no sort.
    groups = select_unfinished_rows(scope).values_list("tenant", "namespace", "local_queue", "state", *_CLASS_COLUMNS)
    for _, namespace, _, state, kind, name, other_classes, job_count in groups.annotate(job_count=Count("*")):
        for class_references in get_references(kind, name, other_classes).values():
            class_references.job_counts[state] += job_count
            class_references.namespaces.add(namespace)

    # Only the causes, which always block, have the remedy that creates a missing class.
    blocked_jobs = select_jobs(scope, {"state": ["blocked"], "cause": list(MISSING_CLASS_CODES.values())})
    for body, *class_columns in blocked_jobs.values_list("diagnosis", *_CLASS_COLUMNS).iterator():
        diagnosis = decode_diagnosis_json(body)
        remedies_by_class = {
            (cause.culprit.kind, cause.culprit.name): cause.remedies
            for cause in diagnosis.causes
            if cause.culprit and cause.code in MISSING_CLASS_CODES.values() and not cause.cluster
        }
        for key, remedies in remedies_by_class.items():
            references[key].add_reference(diagnosis.namespace, remedies)
            if key not in get_references(*class_columns):  # otherwise the job is counted above
                references[key].job_counts["blocked"] += 1

    for finding in list_visible_findings(scope):
        if finding.code in MISSING_CLASS_CODES.values():
            key = finding.objects[0].kind, finding.objects[0].name
            references[key].controllers.add(finding.subject)
            references[key].add_reference(finding.subject.namespace or "", finding.remedies)

    for parent in _load_parents(scope):
        for ref in list_other_classes(get_child_labels(parent), parent.pod_sets, Priority(None)):
            references[ref.kind, ref.name].controllers.add(Ref(parent.kind, parent.namespace, parent.name))
            references[ref.kind, ref.name].add_reference(parent.namespace)
    return references


def _list_class_keys(kind: str, name: str, other_classes: str) -> list[_ClassKey]:
    """List the class `name` that sets a job's priority, if there is one, and those in `other_classes`."""
    keys = [(ref.kind, ref.name) for ref in map(parse_culprit, other_classes.split("\n")) if ref]
    return [(kind or POD_PRIORITY_CLASS_KIND, name), *keys] if name else keys


def _load_parents(scope: Scope) -> list[Job]:
    """Load the CronJobs, Deployments and other parents in `scope`. Their next job needs the classes that they name."""
    records = load_records(PARENT_KIND_NAMES, None if scope.tenants is None else list(scope.tenants))
    return [record for record in records if isinstance(record, Job) and scope.can_see(record.namespace)]

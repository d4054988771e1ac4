"""Rules for WorkloadPriorityClasses and pod PriorityClasses."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kueueui.diagnosis.cause_factories import (
    build_cause,
    build_ref,
    build_relabel_remedy,
    build_resubmit_remedy,
    build_touch_remedy,
)
from kueueui.diagnosis.render.kubectl import build_create_command, build_kubectl_command
from kueueui.diagnosis.render.suggestions import find_close_match, find_misspelled_key, format_choices
from kueueui.diagnosis.rules.deployment_labels import add_scale_down
from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.diagnosis.state.owner_graph import DiagnosisTarget
from kueueui.formatting import join_sentences
from kueueui.records.base import PRIORITY_LABEL
from kueueui.records.cluster_config import PriorityClass
from kueueui.records.jobs import Job, Workload
from kueueui.records.pods import Pod, PodSet
from kueueui.records.verdict import MAX_OBJECTS, Action, Cause, Note, Ref, Remedy
from kueueui.scheduler.label_matching import is_object_name
from kueueui.scheduler.releases import Feature, get_kueue_api_version

WORKLOAD_PRIORITY_CLASS_KIND = "WorkloadPriorityClass"
POD_PRIORITY_CLASS_KIND = "PriorityClass"
SYSTEM_CRITICAL_PRIORITY = 2_000_000_000


class Priority(NamedTuple):
    """A priority value with the name and kind of its class. `value` is None if the class is missing."""

    value: int | None
    name: str = ""
    kind: str = ""


def find_priority_class(store: ObjectStore, kind: str, name: str) -> PriorityClass | None:
    return store.get_object(PriorityClass, name, kind=kind)


def find_default_class(store: ObjectStore) -> PriorityClass | None:
    """Return the globalDefault PriorityClass with the lowest value.

    Rules read the result as a derived value, so that adding any other class invalidates no diagnosis.
    """
    defaults = (priority_class for priority_class in store.list_objects(PriorityClass) if priority_class.global_default)
    return min(defaults, key=lambda priority_class: priority_class.value, default=None)


def resolve_priority(store: ObjectStore, record: Job | Pod, pod_sets: Sequence[PodSet]) -> Priority:
    """Return the priority that Kueue would give the job's Workload. A missing class has no fallback."""
    name, kind = record.labels.get(PRIORITY_LABEL, ""), WORKLOAD_PRIORITY_CLASS_KIND
    if not name:
        pod_class_names = (pod_set.spec.priority_class for pod_set in pod_sets)
        scheduling_class = record.scheduling_class if isinstance(record, Job) else ""
        name = scheduling_class or next(filter(None, pod_class_names), "")
        kind = POD_PRIORITY_CLASS_KIND
    priority_class = find_priority_class(store, kind, name) if name else store.get_derived("default class")
    if priority_class:
        return Priority(priority_class.value, priority_class.name, kind)
    return Priority(None, name, kind) if name else Priority(0)


def list_other_classes(labels: dict[str, str], pod_sets: Sequence[PodSet], priority: Priority) -> tuple[Ref, ...]:
    """List the classes that `labels` and `pod_sets` name, except the class of `priority`."""
    keys = [(POD_PRIORITY_CLASS_KIND, name) for pod_set in pod_sets if (name := pod_set.spec.priority_class)]
    if label := labels.get(PRIORITY_LABEL):
        keys.append((WORKLOAD_PRIORITY_CLASS_KIND, label))
    if not keys:
        return ()
    excluded_key = priority.kind or POD_PRIORITY_CLASS_KIND, priority.name
    return tuple(build_ref(*key) for key in dict.fromkeys(keys) if key != excluded_key)


def build_create_class_remedy(store: ObjectStore, kind: str, name: str) -> Remedy | None:
    """Build a remedy that creates the class, or return None if `name` is invalid or reserved."""
    if not is_object_name(name) or (kind == POD_PRIORITY_CLASS_KIND and name.startswith("system-")):
        return None
    api_version = (
        get_kueue_api_version(store.features) if kind == WORKLOAD_PRIORITY_CLASS_KIND else "scheduling.k8s.io/v1"
    )
    return Remedy(
        f'An admin can create the {kind} "{name}". This gives it the value 0; higher values go first.',
        build_create_command(api_version, kind, name, value=0),
        Action("create-priority-class", {"kind": kind, "name": name}),
    )


class _ClassSuggestion(NamedTuple):
    close_match: str | None
    hint: str
    objects: tuple[Ref, ...]
    create_remedy: Remedy | None
    list_remedy: Remedy | None


@memoize_rule
def _suggest_class(store: ObjectStore, kind: str, name: str) -> _ClassSuggestion:
    """Suggest alternatives to the missing class `name`. The result is shared by all jobs that name that class."""
    names = [priority_class.name for priority_class in store.list_objects(PriorityClass, kind=kind)]
    close_match = find_close_match(name, names)
    other_kind = POD_PRIORITY_CLASS_KIND if kind == WORKLOAD_PRIORITY_CLASS_KIND else WORKLOAD_PRIORITY_CLASS_KIND
    other_kind_class = find_priority_class(store, other_kind, name)
    other_field = (
        "a pod's priorityClassName" if other_kind == POD_PRIORITY_CLASS_KIND else f"the job's label {PRIORITY_LABEL}"
    )
    usable_names = [class_name for class_name in names if not class_name.startswith("system-")]
    hint = join_sentences(
        not is_object_name(name) and 'No class can have that name: only lower-case letters, digits, "-" and "." can.',
        other_kind_class
        and f"There is a {other_kind} of that name, but it is a different kind of class, for use as {other_field}.",
        f'Did you mean "{close_match}"?'
        if close_match
        else bool(usable_names) and f"You can use {format_choices(name, usable_names, 'or')}.",
    )
    objects = (
        build_ref(kind, name),
        close_match and build_ref(kind, close_match),
        other_kind_class and build_ref(other_kind, name),
    )
    create_remedy, list_remedy = build_create_class_remedy(store, kind, name), None
    if close_match and create_remedy:
        create_remedy = replace(create_remedy, text=f'If "{name}" is not a typo: {create_remedy.text}')
    if not close_match and len(usable_names) > MAX_OBJECTS:
        list_remedy = Remedy(f"List all {len(usable_names):,} classes.", build_kubectl_command("get", kind.lower()))
    return _ClassSuggestion(close_match, hint, tuple(ref for ref in objects if ref), create_remedy, list_remedy)


def _order_class_remedies(target: DiagnosisTarget, suggestion: _ClassSuggestion, change: Remedy) -> list[Remedy | None]:
    """Return `change`, which selects another class, and the steps that create the class. The likelier fix is first."""
    touch_remedy = build_touch_remedy(
        target, "Once the class exists, make Kueue retry the job, or it can take 17 minutes."
    )
    creation = [suggestion.create_remedy, touch_remedy] if suggestion.create_remedy else []
    return [change, *creation] if suggestion.close_match else [*creation, change, suggestion.list_remedy]


def build_workload_class_missing_cause(store: ObjectStore, target: DiagnosisTarget, name: str) -> Cause:
    suggestion = _suggest_class(store, WORKLOAD_PRIORITY_CLASS_KIND, name)
    close_match, hint, objects, create_remedy, _ = suggestion
    change_class = build_resubmit_remedy("with a class that exists")
    # If the release is unknown, give the remedy that works in all of them.
    if close_match and not store.release_rules.is_certainly_on(Feature.MUTABLE_SUSPENDED_PRIORITY_LABEL):
        change_class = Remedy(
            f"Submit the job again with {PRIORITY_LABEL}={close_match}; before Kueue 0.12, it is immutable."
        )
    elif close_match:
        change_class = build_relabel_remedy(
            target,
            PRIORITY_LABEL,
            close_match,
            f'Use the class "{close_match}".',
            "change-priority-class",
            "priority_class",
        )
        change_class = add_scale_down(store, target, PRIORITY_LABEL, change_class)
    return build_cause(
        "workload-priority-class-missing",
        "admin" if create_remedy and not close_match else "submitter",
        f'there is no priority class named "{name}"',
        join_sentences(
            f'The label {PRIORITY_LABEL} names "{name}", but there is no WorkloadPriorityClass of that name, so Kueue',
            "will not start the job." if target.workload else "has not put the job in any queue.",
            hint,
        ),
        objects,
        _order_class_remedies(target, suggestion, change_class),
    )


def build_pod_class_missing_cause(
    store: ObjectStore, target: DiagnosisTarget, name: str, blocks_workload_creation: bool
) -> Cause:
    suggestion = _suggest_class(store, POD_PRIORITY_CLASS_KIND, name)
    close_match, hint, objects, create_remedy, _ = suggestion
    change_class = build_resubmit_remedy(
        f'with priorityClassName "{close_match}"' if close_match else "with a class that exists, or with none"
    )
    return build_cause(
        "priority-class-missing",
        "admin" if create_remedy and not close_match else "submitter",
        f'there is no pod priority class named "{name}"',
        join_sentences(
            f'The job asks for the PriorityClass "{name}" (priorityClassName), which does not exist, so',
            "Kueue has not put it in any queue."
            if blocks_workload_creation
            else "Kubernetes will refuse to create its pods.",
            hint,
        ),
        objects,
        _order_class_remedies(target, suggestion, change_class),
    )


def _get_changed_label(target: DiagnosisTarget, workload: Workload) -> str:
    """Return the job's priority class label if `workload` has another class or none, or else ""."""
    # Pods keep their original label when their parent's label changes, and Kueue reads only the parent's.
    label = "" if target.record is workload or target.parent else target.record.labels.get(PRIORITY_LABEL, "")
    return "" if label == workload.priority_class else label


def _must_apply_label(store: ObjectStore, target: DiagnosisTarget, workload: Workload) -> bool:
    """Return whether Kueue starts the job only after it has copied a changed class label to `workload`.

    A Workload keeps its priority when its class is deleted, and a pod PriorityClass is never replaced.
    """
    if not _get_changed_label(target, workload) or workload.priority_class_kind == POD_PRIORITY_CLASS_KIND:
        return False
    # Releases that allow the change only while the job is suspended start an admitted job before they read the label.
    return store.has_feature(Feature.MUTABLE_RUNNING_PRIORITY_LABEL) and bool(
        workload.priority_class or not store.has_feature(Feature.SKIP_PRIORITY_LABEL_AFTER_RESERVATION)
    )


def check_workload_class(store: ObjectStore, target: DiagnosisTarget) -> Cause | None:
    """Return a cause if the label of a job that has not created its pods yet names a missing WorkloadPriorityClass."""
    record, workload = target.record, target.workload
    label = "" if isinstance(record, Workload) else record.labels.get(PRIORITY_LABEL, "")
    if (
        label
        and not find_priority_class(store, WORKLOAD_PRIORITY_CLASS_KIND, label)
        and (not workload or _must_apply_label(store, target, workload))
    ):
        return build_workload_class_missing_cause(store, target, label)
    return None


def check_pod_classes(
    store: ObjectStore, target: DiagnosisTarget, pod_sets: Sequence[PodSet], priority: Priority
) -> Iterator[Cause]:
    """Yield a cause for each missing PriorityClass of a job that has not created its pods yet."""
    if isinstance(target.record, Job):
        priority_source = priority.name if not target.workload and priority.kind == POD_PRIORITY_CLASS_KIND else ""
        for name in dict.fromkeys((priority_source, *(pod_set.spec.priority_class for pod_set in pod_sets))):
            if name and not find_priority_class(store, POD_PRIORITY_CLASS_KIND, name):
                yield build_pod_class_missing_cause(store, target, name, name == priority_source)


def build_priority_notes(store: ObjectStore, target: DiagnosisTarget, pod_sets: Sequence[PodSet]) -> Iterator[Note]:
    workload, labels = target.workload, target.record.labels
    if workload and (name := workload.priority_class):
        kind = workload.priority_class_kind or POD_PRIORITY_CLASS_KIND
        if not find_priority_class(store, kind, name) and not store.get_coverage_gap(
            kind, name, since=workload.created_at
        ):
            yield Note(
                "priority-class-deleted",
                f'Its {kind} "{name}" no longer exists. This job keeps its priority of {workload.priority or 0:,}, '
                "but a new job that names the class will not start.",
            )
    if workload and (label := _get_changed_label(target, workload)) and not _must_apply_label(store, target, workload):
        is_missing = not find_priority_class(store, WORKLOAD_PRIORITY_CLASS_KIND, label) and not store.get_coverage_gap(
            WORKLOAD_PRIORITY_CLASS_KIND, label
        )
        if is_missing or workload.admission or workload.priority_class_kind == POD_PRIORITY_CLASS_KIND:
            reason = "does not exist" if is_missing else "came after its Workload had a priority"
            message = (
                f'The class "{label}" in its label {reason}, so the job keeps the priority {workload.priority or 0:,}.'
            )
            yield Note("priority-label-ignored", message)
    for pod_set in pod_sets:
        value, name = pod_set.spec.priority, pod_set.spec.priority_class
        if value is None and name and (priority_class := find_priority_class(store, POD_PRIORITY_CLASS_KIND, name)):
            value = priority_class.value
        if value is not None and value >= SYSTEM_CRITICAL_PRIORITY:
            yield Note(
                "critical-priority",
                f"Its pods have the priority {value:,}, which is meant for the cluster's own critical services. "
                "They can preempt any ordinary pod.",
            )
            break
    if PRIORITY_LABEL not in labels and (label_error := _describe_ignored_label(target, pod_sets)):
        yield Note("priority-label-ignored", f"{label_error}, so it has no effect on the job's place in the queue.")


def _describe_ignored_label(target: DiagnosisTarget, pod_sets: Sequence[PodSet]) -> str:
    """Describe a misspelled or misplaced priority class label, or return "" if there is none."""
    labels = target.record.labels
    candidate_keys = [label_key for label_key in labels if "prio" in label_key and "/" in label_key]
    if candidate_keys and (key := find_misspelled_key(PRIORITY_LABEL, candidate_keys)):
        return f"The label {key} is not {PRIORITY_LABEL}"
    if target.job and any(key == PRIORITY_LABEL for pod_set in pod_sets for key, _ in pod_set.labels):
        return f"The label {PRIORITY_LABEL} is on the pod template and not on the {target.job.kind}"
    return ""
